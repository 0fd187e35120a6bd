"""How error builds up through a model."""

from matplotlib.axes import Axes

from ...errors import InputError
from ...results.table import ResultTable
from ...verdicts import FLAGGED
from .common import generate_provider_series, label_axes, prepare_axes, set_plain_tick_labels

_MAX_MARKERS = 40  # along one line; more would hide it


def drift(results: ResultTable, ax: Axes | None = None) -> Axes:
    """Plot each layer's relative RMS distance from the exact forward pass. Flagged nodes are circled.

    Zero and infinite distances are clamped to the limits of the axis.

    Args:
        results: The results of `check(..., layers=True)`.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        InputError: If the results have no layer rows.
    """
    results.require_rows()
    if not results.has("drift"):
        raise InputError("the drift plot needs the results of check(..., layers=True)")
    ax = prepare_axes(results, ax)
    finite_drifts = [value for value in results.values("drift") if value and value < float("inf")]
    floor = min(finite_drifts, default=1e-8) / 5
    ceiling = max(finite_drifts, default=1) * 5
    for rows, style in generate_provider_series(results, ax, "layer", "drift"):
        layer_rows = sorted((row for row in rows if row.drift is not None), key=lambda row: row.layer or 0)
        heights = [min(max(row.drift or 0, floor), ceiling) for row in layer_rows]
        ax.plot(
            [row.layer or 0 for row in layer_rows],
            heights,
            markevery=max(len(layer_rows) // _MAX_MARKERS, 1),
            clip_on=False,
            **style,
        )
        flagged_points = [(row.layer, y) for row, y in zip(layer_rows, heights, strict=True) if row.verdict in FLAGGED]
        if flagged_points:
            ax.plot(
                *zip(*flagged_points, strict=True),
                "o",
                markersize=13,
                fillstyle="none",
                color="black",
                label=None if "flagged node" in ax.get_legend_handles_labels()[1] else "flagged node",
            )
    ax.set_yscale("log")
    ax.set_ylim(floor, ceiling)
    ax.locator_params("x", integer=True)
    set_plain_tick_labels(ax.yaxis)
    return label_axes(
        ax,
        "Error built up, layer by layer",
        "node, in the graph's order",
        "relative RMS error\n(on the floor: none)",
    )
