"""The distribution of ULP distances."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from ...formats import Array
from ...results.row import SummaryRow
from ...results.summary import HISTOGRAM_EDGES, merge_histograms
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


def _merge_counts(rows: list[SummaryRow]) -> tuple[Array, int]:
    """Return the merged ULP histogram of `rows`, and their number of wrong NaNs and infinities."""
    return merge_histograms(row.histogram for row in rows), sum(row.mismatched for row in rows)


def histogram(results: ResultTable, limits: Mapping[str, float] | None = None, ax: Axes | None = None) -> Axes:
    """Plot the fraction of elements at each ULP distance, by provider. Wrong NaNs and infinities get the last bar.

    Args:
        results: The rows of one op and dtype.
        limits: ULP tolerances to draw, by name. By default the proposed portable tolerance and WPT's.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    ax = prepare_axes(results, ax)
    series = [(*_merge_counts(rows), style) for rows, style in generate_provider_series(results, ax, "histogram")]
    tolerances = get_ulp_tolerances(results, limits)
    max_distance = max(
        [2, *(HISTOGRAM_EDGES[len(counts)] - 1 for counts, _, _ in series), *(value or 0 for _, value in tolerances)]
    )
    base = 2 ** max(1, int(np.ceil(np.log2(max_distance) / 9)))
    upper_edges = np.array(
        [0, 1, *(float(base) ** k for k in range(1, int(np.ceil(np.log(max_distance) / np.log(base))) + 1))]
    )
    has_mismatches = any(count for _, count, _ in series)
    for index, (counts, mismatch_count, style) in enumerate(series):
        bar_indices = np.minimum(np.searchsorted(upper_edges, HISTOGRAM_EDGES[: len(counts)]), len(upper_edges) - 1)
        bars = np.bincount(bar_indices, counts, len(upper_edges))
        bars = np.append(bars, [mismatch_count] * has_mismatches) / max(counts.sum() + mismatch_count, 1)
        offset = (index - (len(series) - 1) / 2) * 0.8 / len(series)
        ax.bar(np.arange(len(bars)) + offset, bars, 0.8 / len(series), color=style["color"], label=style["label"])
    tick_labels = [
        "0",
        "1",
        *(
            f"≤{upper_edge:,.0f}" if upper_edge < 1e4 else f"≤2$^{{{np.log2(upper_edge):.0f}}}$"
            for upper_edge in upper_edges[2:]
        ),
    ]
    ax.set_xticks(range(len(upper_edges) + has_mismatches), [*tick_labels, *["NaN, ∞"] * has_mismatches])
    draw_tolerance_lines(
        ax, tolerances, lambda value: np.interp(value, upper_edges, np.arange(len(upper_edges))) + 0.45
    )
    ax.set_yscale("log")
    ax.set_ylim(top=1.5)
    ax.grid(False, axis="x")
    set_plain_tick_labels(ax.yaxis)
    return label_axes(
        ax, format_plot_title(results), "ULP distance (steps from the correctly rounded result)", "share of elements"
    )


def exceedance(results: ResultTable, limits: Mapping[str, float] | None = None, ax: Axes | None = None) -> Axes:
    """Plot the fraction of elements that each ULP tolerance would fail. Wrong NaNs and infinities always fail.

    Args:
        results: The rows of one op and dtype.
        limits: ULP tolerances to draw, by name. By default the proposed portable tolerance and WPT's.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    ax = prepare_axes(results, ax)
    series = list(generate_provider_series(results, ax, "histogram", "max_distance"))
    floor = 0.3 / max([1, *(sum(row.elements for row in rows) for rows, _ in series)])
    for rows, style in series:
        counts, mismatch_count = _merge_counts(rows)
        total = max(counts.sum() + mismatch_count, 1)
        exceeding_fractions = np.maximum((total - np.cumsum(counts)) / total, floor)
        last_index = [max(len(counts) - 1, 0)]
        ax.plot(
            np.minimum(HISTOGRAM_EDGES[1 : len(counts) + 1] - 1, max(row.max_distance for row in rows)),
            exceeding_fractions,
            drawstyle="steps-post",
            markevery=last_index,
            clip_on=False,
            **style,
        )
    draw_tolerance_lines(ax, get_ulp_tolerances(results, limits))
    configure_ulp_axis(ax, "x", max(ax.get_xlim()[1] * 2, 10))
    ax.set_yscale("log")
    ax.set_ylim(floor, 1.5)
    set_plain_tick_labels(ax.yaxis)
    return label_axes(
        ax,
        format_plot_title(results),
        "tolerance on the ULP distance",
        "share of elements beyond it\n(a marker on the floor: none)",
    )
