"""Error against the size of the input or the output."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ...errors import InputError, resolve_choice
from ...results.summary import ZERO_BINADE, merge_binades
from ...results.table import ResultTable
from .common import configure_ulp_axis, format_plot_title, generate_provider_series, label_axes, prepare_axes

_MAX_MARKERS = 12  # along one line; more would hide it


def magnitude(results: ResultTable, of: str = "output", ax: Axes | None = None) -> Axes:
    """Plot the largest ULP error in each binade of the exact result or of the input.

    Args:
        results: The rows of one op and dtype.
        of: "output" for binades of |exact result|, or "input" for those of a unary op's |input|.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        InputError: If `of` is invalid, or is "input" for an op that is not unary.
    """
    is_by_output = resolve_choice("axis", of, ("input", "output")) == "output"
    keys = ("binades", "binade_ulp") if is_by_output else ("input_binades", "input_ulp")
    ax, series = prepare_axes(results, ax), []
    for rows, style in generate_provider_series(results, ax, *keys):
        summarized_rows = [row for row in rows if getattr(row, keys[0]) is not None]
        if not summarized_rows:
            raise InputError("the error by input is kept only for unary ops")
        binade_lists, errors = ([getattr(row, key) for row in summarized_rows] for key in keys)
        series.append((*merge_binades(binade_lists, errors, np.maximum), style))
    nonzero_binades = np.concatenate([np.zeros(0), *(binades[binades != ZERO_BINADE] for binades, _, _ in series)])
    low, high = (nonzero_binades.min(), nonzero_binades.max()) if nonzero_binades.size else (0, 1)
    zero_position = low - max(2, (high - low) / 10)  # an exact zero has no binade, so it stands apart
    ceiling = 3 * max([1, *(ulps[ulps < np.inf].max(initial=0) for _, ulps, _ in series)])
    for binades, ulps, style in series:
        nonzero_mask = binades != ZERO_BINADE
        ax.plot(
            binades[nonzero_mask],
            np.where(ulps < np.inf, ulps, np.nan)[nonzero_mask],
            markevery=max(len(binades) // _MAX_MARKERS, 1),
            **style,
        )
        ax.plot(
            [zero_position] * (~nonzero_mask).sum(),
            np.minimum(ulps[~nonzero_mask], ceiling),
            " ",
            color=style["color"],
            marker=style["marker"],
            markersize=4,
        )
        ax.plot(
            binades[nonzero_mask & (ulps == np.inf)],
            [ceiling] * (nonzero_mask & (ulps == np.inf)).sum(),
            "x",
            color=style["color"],
            markersize=4,
        )
    if any((ulps == np.inf).any() for _, ulps, _ in series):
        ax.plot([], [], "x", color="black", markersize=4, label="a wrong NaN or ∞")
    ticks = [tick for tick in MaxNLocator(7, integer=True).tick_values(low, high) if low <= tick <= high]
    ax.set_xticks([*[zero_position] * any(ZERO_BINADE in binades for binades, _, _ in series), *ticks])
    ax.xaxis.set_major_formatter(
        FuncFormatter(lambda value, _: "0" if value == zero_position else f"2$^{{{value:.0f}}}$")
    )
    configure_ulp_axis(ax, "y", ceiling * 1.5)
    return label_axes(
        ax,
        format_plot_title(results),
        f"|{'exact result' if is_by_output else 'input'}|",
        "largest ULP error\n(from the exact result)",
    )
