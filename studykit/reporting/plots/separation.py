"""The errors of correct results and of faults on either side of a tolerance."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...errors import InputError
from ...results.table import ResultTable
from ...tolerances.grading import Grade
from ...tolerances.grouping import format_lane_label
from ...tolerances.table import ToleranceTable, get_fitted_table
from ..palette import get_lane_colour
from ..tables import format_cell
from .common import escape_label, label_axes, prepare_axes

_ZERO_POSITION = 10**-3.7
_MIN_RATIO = 1e-3
_MAX_RATIO = 1e6
_NON_FINITE_POSITION = 10**7.4


def separation(table: ToleranceTable | ResultTable | Grade, ax: Axes | None = None) -> Axes:
    """Plot each tensor's worst error as a multiple of one row's tolerance, for correct results and for faults.

    Args:
        table: A fitted tolerance table, or results to fit one to. Of several rows, the portable one with the most
            tensors is used. A grade is plotted against the tolerance that it grades.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        InputError: If no row has a tolerance that was fitted from results.
    """
    if isinstance(table, ResultTable):
        table.require_rows()
        table = get_fitted_table(table)
    all_groups = [table.group] if isinstance(table, Grade) else table.groups
    groups = [group for group in all_groups if group.manual_tolerance or not group.no_tolerance_reason]
    if not groups:
        raise InputError("the separation plot needs a row with a tolerance that was fitted from results")
    group = max(
        groups,
        key=lambda candidate: (candidate.is_portable, bool(candidate.measured_rows), len(candidate.correct_tensors)),
    )
    lanes = group.compute_separation()
    ax = prepare_axes(None, ax, height=1.5 + 0.24 * len(lanes))
    for y, (kind, name, ratios) in enumerate(lanes):
        positions = np.where(
            ratios == 0,
            _ZERO_POSITION,
            np.where(ratios == np.inf, _NON_FINITE_POSITION, np.clip(ratios, _MIN_RATIO, _MAX_RATIO)),
        )
        lane_color = get_lane_colour(kind, name)
        jitter = (np.arange(len(positions)) * 0.618 % 1 - 0.5) * 0.5 * (len(positions) > 1)
        ax.plot(
            positions,
            y + jitter,
            "o" if kind.must_pass else "x",
            color=lane_color,
            markersize=4,
            alpha=0.75,
        )
    correct_lane_count = sum(kind.must_pass for kind, _, _ in lanes)
    ax.axhspan(-0.6, correct_lane_count - 0.5, color="#eef5fa", zorder=0)
    ax.axvline(1, color="black", linewidth=1.2)
    ax.set_yticks(range(len(lanes)), [escape_label(format_lane_label(kind, name)) for kind, name, _ in lanes])
    ax.set_ylim(len(lanes) - 0.4, -0.6)
    ax.set_xscale("log")
    ax.set_xlim(_ZERO_POSITION / 2.5, _NON_FINITE_POSITION * 5)
    ax.set_xticks(
        [_ZERO_POSITION, 0.01, 1, 100, 1e4, _MAX_RATIO, _NON_FINITE_POSITION],
        ["0", "0.01", "tolerance", "100", "10,000", "≥1e6", "NaN, ∞"],
    )
    ax.minorticks_off()
    tolerance_text = f"atol {format_cell(float(group.tolerance.atol))}, rtol {format_cell(float(group.tolerance.rtol))}"
    tolerance_text += f", rms {format_cell(group.tolerance.rms)}" if group.tolerance.rms else ""
    precision_text = (
        "" if group.dtype == group.precision == "float32" else f"\nfor kernels that compute in {group.precision}"
    )
    return label_axes(
        ax,
        f"{group.op}, {group.dtype}, {group.domain}: {tolerance_text}{precision_text}",
        "each tensor's worst error (multiples of the tolerance)",
        "",
        show_legend=False,
    )


def render_separation_png(table: ToleranceTable | Grade) -> bytes:
    """Return the separation plot of the one-row `table`, or of a grade, as a PNG image."""
    (group,) = [table.group] if isinstance(table, Grade) else table.groups
    figure = Figure(figsize=(7.2, 1.5 + 0.24 * len(group.compute_separation())), layout="constrained")
    separation(table, ax=figure.subplots())
    figure.savefig(png_buffer := io.BytesIO(), format="png", dpi=100)
    return png_buffer.getvalue()
