"""Tolerances against the reduction length of an op."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle

from matplotlib.axes import Axes

from ...errors import InputError
from ...results.table import ResultTable
from ...tolerances.table import ToleranceTable, get_fitted_table
from ..palette import PROVIDER_COLOURS
from .common import escape_label, label_axes, prepare_axes, set_plain_tick_labels


def limits(tables: ResultTable | ToleranceTable | Sequence[ToleranceTable], ax: Axes | None = None) -> Axes:
    """Plot the portable atol at each reduction length, with a line for each op, dtype and internal precision.

    Rows whose atol is zero or None are omitted, as are those of other algorithms beside the usual ones.

    Args:
        tables: Results to fit tolerances to, a tolerance table, or a list of tables.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        InputError: If no portable row has an atol.
    """
    if isinstance(tables, ResultTable):
        tables.require_rows()
        tables = get_fitted_table(tables)
    rows = [row for table in ([tables] if isinstance(tables, ToleranceTable) else tables) for row in table.typed_rows]
    has_usual_rows = any(row.is_usual for row in rows)
    lines = defaultdict(list)
    for row in (row for row in rows if row.is_portable and row.atol and (row.is_usual or not has_usual_rows)):
        lines[f"{row.op}, {row.dtype}, {row.precision} inside" + (f", {row.algorithm}" if row.declare else "")].append(
            (row.max_length, row.atol)
        )
    if not lines:
        raise InputError("no portable row here has an atol")
    ax = prepare_axes(None, ax)
    for (name, points), line_colour, marker in zip(lines.items(), cycle(PROVIDER_COLOURS.values()), cycle("osD^v")):
        ax.plot(
            *zip(*sorted(points), strict=True),
            color=line_colour,
            marker=marker,
            markerfacecolor="none",
            label=escape_label(name),
        )
    ax.set_xscale("log", base=2)
    ax.set_yscale("log")
    ax.set_ylim(ax.get_ylim()[0] / 4, ax.get_ylim()[1] * 4)
    set_plain_tick_labels(ax.xaxis)
    set_plain_tick_labels(ax.yaxis)
    return label_axes(ax, "Portable tolerances", "length of the op's longest sum (terms)", "atol")
