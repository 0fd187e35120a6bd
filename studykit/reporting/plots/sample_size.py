"""The maximum error against the size of the sample."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from ...results.table import ResultTable
from .common import (
    configure_ulp_axis,
    draw_tolerance_lines,
    format_plot_title,
    generate_provider_series,
    get_ulp_tolerances,
    label_axes,
    prepare_axes,
    set_plain_tick_labels,
)


def sample_size(results: ResultTable, limits: Mapping[str, float] | None = None, ax: Axes | None = None) -> Axes:
    """Plot the running maximum of the ULP distance as tensors are added, from the smallest up.

    If it keeps rising, no ULP tolerance holds.

    Args:
        results: The rows of one op and dtype.
        limits: ULP tolerances to draw, by name. By default the proposed portable tolerance and WPT's.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    ax = prepare_axes(results, ax)
    for rows, style in generate_provider_series(results, ax, "max_distance"):
        rows.sort(key=lambda row: row.elements)
        sample_sizes = np.maximum(np.cumsum([row.elements for row in rows]), 1)
        running_maxima = np.maximum.accumulate([row.max_distance for row in rows])
        increase_indices = np.flatnonzero(np.diff(running_maxima, prepend=-1)).tolist()
        ax.plot(sample_sizes, running_maxima, drawstyle="steps-post", markevery=increase_indices, **style)
    draw_tolerance_lines(ax, get_ulp_tolerances(results, limits), is_vertical=False)
    ax.set_xscale("log")
    configure_ulp_axis(ax, "y", max(ax.get_ylim()[1] * 3, 10))
    set_plain_tick_labels(ax.xaxis)
    return label_axes(ax, format_plot_title(results), "elements sampled", "largest ULP distance so far")
