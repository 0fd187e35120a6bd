"""Helper functions for the plots."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from ...results.row import ResultRow, SummaryRow, has_element_count
from ...results.table import ResultTable
from ...tolerances.suite_defaults import Suite, get_default_tolerance
from ...tolerances.table import get_fitted_table
from ..palette import assign_provider_colours
from ..tables import format_cell
from ..tolerance_tables import list_overview_rows
from ..verdict_counts import describe_unavailable_providers

_MARKERS = "osD^vPX*<>"
_MIN_LOG_AXIS_RATIO = 10  # the ratio of a logarithmic axis's ends


def escape_label(text: Any, width: int = 0) -> str:
    """Return `text` escaped so that matplotlib shows it verbatim, wrapped to `width` characters if that is not 0.

    Dollar signs do not start mathematics, and a leading underscore does not hide a legend entry. Wrapped text is
    truncated to three lines.
    """
    line = format_cell(text)
    line = textwrap.fill(line, width, max_lines=3, placeholder=" …") if width else line
    return ("\u200b" if line.startswith("_") else "") + line.replace("$", r"\$")


def prepare_axes(results: ResultTable | None, ax: Axes | None, height: float = 3.4, width: float = 7.2) -> Axes:
    """Return `ax`, or new Axes of `width` by `height` inches, in the common style.

    Raises `InputError` if `results` is not None and has no rows.
    """
    if results is not None:
        results.require_rows()
    ax = ax or plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#e8e8e8", linewidth=0.6)
    ax.set_axisbelow(True)
    ax.tick_params(labelsize=9)
    return ax


def set_plain_tick_labels(axis: Any) -> None:
    """Label the ticks of `axis` as 1,000 or 1e-6 instead of powers of ten, and hide the minor labels.

    A logarithmic range whose ends differ by less than the factor `_MIN_LOG_AXIS_RATIO` is widened by that factor.
    """
    axis.set_major_formatter(FuncFormatter(lambda value, _: _format_tick(value)))
    axis.set_minor_formatter(NullFormatter())
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and 0 < high < _MIN_LOG_AXIS_RATIO * low:  # so narrow a range may hold no tick
        getattr(axis.axes, f"set_{axis.axis_name}lim")(low / _MIN_LOG_AXIS_RATIO**0.5, high * _MIN_LOG_AXIS_RATIO**0.5)


def _format_tick(value: float) -> str:
    """Return the label of a tick at `value`: with thousands separators from 1, in exponent notation from 1e5."""
    if value >= 1e5:
        return f"{value:.3g}".replace("e+0", "e").replace("e+", "e")
    return f"{value:,.0f}" if value >= 1 else format_cell(float(value))


def configure_ulp_axis(ax: Axes, axis_name: str, upper_limit: float) -> None:
    """Give the axis `axis_name` ("x" or "y") of `ax` a symlog scale from zero to `upper_limit`.

    The step from 0 to 1 stays visible, however many decades follow.
    """
    getattr(ax, f"set_{axis_name}scale")("symlog", linthresh=1, linscale=max(0.5, math.log10(max(upper_limit, 1)) / 12))
    getattr(ax, f"set_{axis_name}lim")(-0.1 * (axis_name == "y"), upper_limit)
    ax.locator_params(axis_name, numticks=8)  # type: ignore[arg-type]
    set_plain_tick_labels(getattr(ax, f"{axis_name}axis"))


def format_plot_title(results: ResultTable) -> str:
    """Return a title with the op, dtype and domain of `results`, or their counts where there are several."""
    parts = []
    for column, plural_noun in (("op", "ops"), ("dtype", "types"), ("domain", "domains")):
        values = results.values(column)
        parts.append(f"{len(values)} {plural_noun}" if len(values) != 1 else values[0])
    return ", ".join(filter(None, parts))


def label_axes(ax: Axes, title: str, x_label: str, y_label: str, show_legend: bool = True) -> Axes:
    """Set the title and the axis labels of `ax`, put its legend under it if `show_legend` is true, and return it."""
    width_inches = ax.get_position().width * ax.figure.get_figwidth()  # type: ignore[union-attr]
    ax.set_title(escape_label(title, max(int(width_inches * 13), 24)), loc="left", fontsize=10)
    ax.set_xlabel(x_label, fontsize=9)
    ax.set_ylabel(y_label, fontsize=9)
    labels = ax.get_legend_handles_labels()[1]
    if show_legend and labels:
        column_count = max(1, min(4, int(width_inches * 15 / (max(map(len, labels)) + 6))))
        legend_transform = ax.transAxes + plt.matplotlib.transforms.ScaledTranslation(
            0, -0.5, ax.figure.dpi_scale_trans
        )
        ax.legend(
            loc="upper left",
            bbox_to_anchor=(0, 0),
            bbox_transform=legend_transform,
            ncols=column_count,
            frameon=False,
            fontsize=8,
            borderaxespad=0,
        )
    return ax


def generate_provider_series(
    results: ResultTable, ax: Axes, *columns: str
) -> Iterator[tuple[list[SummaryRow], dict[str, Any]]]:
    """Yield (rows that have error statistics, matplotlib style) for each provider of `results`.

    The rows include `columns`. The style's label counts the provider's rows without statistics and its wrong NaNs and
    infinities. A provider that has no such row, or could not start, is not yielded, and gets only a legend entry on
    `ax`.
    """
    groups: dict[str, list[ResultRow]] = {}
    for row in results.columns("provider", "verdict", "elements", "mismatched", *columns):
        groups.setdefault(row.provider, []).append(row)
    provider_colours = assign_provider_colours(list(groups))
    for index, (provider, provider_rows) in enumerate(groups.items()):
        rows = [row for row in provider_rows if has_element_count(row)]
        missing_counts = Counter(row.verdict for row in provider_rows if row.elements is None)
        remarks = [f"{count:,} {verdict}" for verdict, count in missing_counts.items()]
        if mismatch_count := sum(row.mismatched or 0 for row in rows):
            remarks.append(f"{mismatch_count:,} wrong NaN or ∞")
        label = escape_label(provider, 60)
        if remarks:
            label += f" ({', '.join(remarks)})"
        if rows:
            # Each line is thinner than the one under it, and its hollow markers smaller, so that equal ones all show.
            thickness = (len(groups) - 1 - index) / max(len(groups) - 1, 1) * min(len(groups) - 1, 3) / 3
            sizes = {"linewidth": 1 + 3 * thickness, "markersize": 4 + 6 * thickness, "markerfacecolor": "none"}
            marker = _MARKERS[index % len(_MARKERS)]
            yield rows, {"label": label, "color": provider_colours[provider], "marker": marker, **sizes}
        else:
            ax.plot([], [], " ", label=f"{label}: no result")
    for note in describe_unavailable_providers(results):
        ax.plot([], [], " ", label=escape_label(note, 70))


def get_ulp_tolerances(
    results: ResultTable, tolerances: Mapping[str, float] | None
) -> Sequence[tuple[str, float | None]]:
    """Return the (name, ULP distance) pairs to draw; a distance is None if no ULP tolerance holds.

    They are `tolerances` if given. Otherwise they are the portable tolerance fitted to `results` (of several sizes,
    that of the longest reduction) and WPT's, if it has one in ULP. The list is empty if `results` has several ops or
    dtypes, or gives no tolerance row.
    """
    if tolerances is not None:
        return list(tolerances.items())
    ops, dtypes = results.values("op"), results.values("dtype")
    if len(ops) != 1 or len(dtypes) != 1 or not (overview := list_overview_rows(get_fitted_table(results))):
        return []
    longest_line = max(overview, key=lambda line: line.max_length or 0)
    wpt_tolerance = get_default_tolerance(Suite.WPT, ops[0], dtypes[0], longest_line.max_length or 0)
    return [
        ("proposed", longest_line.ulp),
        *([("WPT", wpt_tolerance.ulp)] if wpt_tolerance and wpt_tolerance.ulp is not None else []),
    ]


def draw_tolerance_lines(
    ax: Axes, tolerances: Sequence[tuple[str, float | None]], to_position: Any = float, is_vertical: bool = True
) -> None:
    """Draw a labelled line on `ax` for each (name, ULP distance) of `tolerances`, at `to_position(distance)`.

    A distance of None gets only a legend entry.
    """
    for (name, value), style in zip(tolerances, cycle(["-", "--", ":", "-."])):
        if value is None:
            ax.plot([], [], " ", label=f"{escape_label(name)}: no ULP tolerance holds")
        else:
            draw_line = ax.axvline if is_vertical else ax.axhline
            draw_line(
                to_position(value),
                color="black",
                linestyle=style,
                linewidth=1,
                label=f"{escape_label(name)}: {value:,g} ULP",
            )
