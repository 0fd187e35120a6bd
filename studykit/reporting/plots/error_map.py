"""The location of the errors within an output tensor."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.ticker import MaxNLocator

from ...errors import InputError
from ...results.row import ResultRow
from ...results.table import ResultTable
from .common import label_axes, prepare_axes

_LEVEL_COLOURS = {
    "0": "#ffffff",
    "≤ 1/4": "#deebf7",
    "≤ 1": "#9ecae1",
    "≤ 16": "#fdd0a2",
    "≤ 1,024": "#fd8d3c",
    "more": "#a63603",
    "NaN, ∞": "#000000",
}


def error_map(result: ResultTable | dict[str, Any], ax: Axes | None = None) -> Axes:
    """Plot the ratio of error to budget across one output. Blue is within the budget.

    Args:
        result: A row from `Results.verdict`, or results, whose worst row is used.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        InputError: If the row has no error map. Maps are stored for flagged rows, and for every row of `check`.
    """
    row = (
        result.find_worst_row()
        if isinstance(result, ResultTable)
        else ResultRow.from_items(({"error_map": None} | result).items())
    )
    if row.error_map is None or not len(row.error_map) or row.shape is None:
        raise InputError("this row has no error map: it needs a result that was compared, and in a study a flagged one")
    ax, shape = prepare_axes(None, ax), [int(n) for n in row.shape] or [1]
    levels = np.reshape(row.error_map[1:], (-1, int(row.error_map[0])))
    norm = BoundaryNorm([-129, -127.5, -1.5, 0.5, 4.5, 10.5, 126.5, 128], len(_LEVEL_COLOURS))
    extent = (-0.5, shape[-1] - 0.5, math.prod(shape[:-1]) - 0.5, -0.5)
    image = ax.imshow(
        levels,
        cmap=ListedColormap(list(_LEVEL_COLOURS.values())),
        norm=norm,
        aspect="auto",
        extent=extent,
        interpolation="nearest",
    )
    colour_bar = ax.figure.colorbar(image, ax=ax, ticks=(norm.boundaries[1:] + norm.boundaries[:-1]) / 2)
    colour_bar.set_ticklabels(list(_LEVEL_COLOURS), fontsize=8)
    colour_bar.set_label("error / budget", fontsize=9)
    colour_bar.ax.minorticks_off()
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    ax.grid(False)
    ax.spines[:].set_visible(True)
    y_label = f"index over the axes {shape[:-1]}" if len(shape) > 1 else ""
    output_text = f" (data set {row.dataset}, output {row.output})" if row.dataset else ""
    return label_axes(
        ax,
        f"{row.case}{output_text} on {row.provider}: {row.verdict}",
        "index on the last axis",
        y_label,
        show_legend=False,
    )
