"""Error against reduction length."""

from collections import defaultdict

from matplotlib.axes import Axes

from ...formats import FORMATS
from ...results.table import ResultTable
from .common import format_plot_title, generate_provider_series, label_axes, prepare_axes, set_plain_tick_labels

_MAX_PLOTTED_ERROR = 1e60  # past any float32, and short of what overflows a logarithmic axis


def growth(results: ResultTable, ax: Axes | None = None) -> Axes:
    """Plot the largest absolute error at each reduction length, with the bound derived for each precision.

    Values are capped at 1e60, and zeros are drawn at the bottom of the axis.

    Args:
        results: The rows of one op and dtype.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    ax = prepare_axes(results, ax)
    bounds: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    series = []
    for rows, style in generate_provider_series(
        results, ax, "length", "envelope", "bound", "precision", "dtype", "binades"
    ):
        errors: dict[int, float] = defaultdict(float)
        for row in rows:
            # An envelope rises, so its last point is its highest.
            error, bound = (hull[-1] if len(hull) else 0.0 for hull in (row.envelope, row.bound))
            if bound and row.dtype in FORMATS and len(row.binades):  # add the output's own rounding
                bound += FORMATS[row.dtype].eps * 2.0 ** int(row.binades[-1])
            error, bound = min(error, _MAX_PLOTTED_ERROR), min(bound, _MAX_PLOTTED_ERROR)
            errors[row.length] = max(errors[row.length], error)
            bounds[row.precision][row.length] = max(bounds[row.precision][row.length], bound)
        series.append((sorted(errors.items()), style))
    positive_values = [error for points, _ in series for _, error in points if error]
    positive_values += [value for bound_by_length in bounds.values() for value in bound_by_length.values() if value]
    floor = min(positive_values, default=1) / 5
    for points, style in series:
        ax.plot(
            [k for k, _ in points],
            [max(error, floor) for _, error in points],
            clip_on=False,
            **style,
        )
    for (precision, bound_by_length), dashes in zip(
        sorted(bounds.items(), reverse=True), ("--", ":", "-.", "-"), strict=False
    ):
        lengths = sorted(bound_by_length)
        ax.plot(
            lengths,
            [max(bound_by_length[k], floor) for k in lengths],
            dashes,
            color="black",
            linewidth=1,
            marker="_" if len(lengths) == 1 else "",
            markersize=40,
            label=f"bound, {precision} inside",
        )
    ax.set_xscale("log", base=2)
    ax.set_yscale("log")
    ax.set_ylim(bottom=floor)
    set_plain_tick_labels(ax.xaxis)
    set_plain_tick_labels(ax.yaxis)
    zero_note = "\n(on the floor: none)" * any(not error for points, _ in series for _, error in points)
    return label_axes(
        ax, format_plot_title(results), "reduction length (terms)", f"largest |actual − expected|{zero_note}"
    )
