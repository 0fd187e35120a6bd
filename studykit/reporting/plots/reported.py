"""The ULP distances in a conformance report, compared with their tolerances and with correct algorithms."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from ...errors import InputError
from ...results.extra_columns import PRECISION_CATEGORY, WptMetric
from ...results.schema import Row
from ...results.table import ResultTable
from .common import configure_ulp_axis, escape_label, label_axes, prepare_axes

_MAX_SUBTESTS = 20


def reported(results: ResultTable, audit: Sequence[Row] | None = None, ax: Axes | None = None) -> Axes:
    """Plot the ULP distance and the tolerance of each subtest that fails on precision, up to 20 subtests.

    Args:
        results: The results of `triage` or `wpt`.
        audit: The table from `wpt_audit`, which adds the distances that correct algorithms reach.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        InputError: If no subtest fails by a ULP distance.
    """
    results.require_rows()
    all_rows = results.columns("case", "op", "dtype", "distance", "limit", "metric", "category", "verdict")
    failing_rows = [row for row in all_rows if row.category == PRECISION_CATEGORY and row.metric != WptMetric.ATOL]
    rows = [row for row in failing_rows if row.distance is not None][:_MAX_SUBTESTS]
    if not rows:
        raise InputError("no subtest here fails by a ULP distance")
    ax = prepare_axes(results, ax, height=1.7 + 0.3 * len(rows))
    positions = range(len(rows))
    if correct_distance_by_key := {(row["op"], row["dtype"]): row["honest"] for row in audit or ()}:
        correct_distances = [correct_distance_by_key.get((row.op, row.dtype)) or 0 for row in rows]
        ax.barh(positions, correct_distances, 0.5, color="#9ecae1", label="correct algorithms")
    ax.plot(
        np.array([row.limit for row in rows], float), positions, "|", color="black", markersize=16, label="tolerance"
    )
    ax.plot([min(row.distance or 0, 2.0**64) for row in rows], positions, "o", color="#D55E00", label="reported")
    ax.set_yticks(positions, [escape_label(f"{row.case[:40]}: {row.verdict}") for row in rows], fontsize=8)
    configure_ulp_axis(ax, "x", ax.get_xlim()[1] * 4)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    title_prefix = f"The first {len(rows)} failures" if len(failing_rows) > _MAX_SUBTESTS else "Failures"
    return label_axes(ax, f"{title_prefix} on precision", "ULP distance", "")
