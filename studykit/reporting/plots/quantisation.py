"""A quantized kernel's own error, compared with the inherent quantization noise."""

from matplotlib.axes import Axes

from ...errors import InputError
from ...results.kind import ResultKind
from ...results.table import ResultTable
from ..qdq import build_op_table
from .common import escape_label, label_axes, prepare_axes

_BARS = {"noise": ("quantisation noise", "#777777", -0.2), "kernel": ("the kernel's own error", "#D55E00", 0.2)}


def quantisation(results: ResultTable, ax: Axes | None = None) -> Axes:
    """Plot, for each op, the RMS quantization noise and the kernel's own error, in steps of the output.

    Args:
        results: The results of `qdq`.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        InputError: If the results are not from `qdq`.
    """
    results.require_rows()
    if results.kind is not ResultKind.QDQ:
        raise InputError("the quantisation plot needs the results of qdq")
    lines = build_op_table(results)
    ax = prepare_axes(results, ax, height=1.6 + 0.34 * len(lines))
    for column, (label, bar_colour, offset) in _BARS.items():
        bars = ax.barh(
            [y + offset for y in range(len(lines))],
            [line[column] or 0 for line in lines],
            0.4,
            color=bar_colour,
            label=label,
        )
        ax.bar_label(
            bars, ["" if line[column] is None else f"{line[column]:.2g}" for line in lines], padding=3, fontsize=7
        )
    label_columns = [
        key for key in ("op", "scheme", "provider") if key == "op" or len({line[key] for line in lines}) > 1
    ]
    names = [", ".join(line[key] for key in label_columns) for line in lines]
    verdict_suffixes = [f" ({line['verdicts']})" if line["kernel"] is None else "" for line in lines]
    ax.set_yticks(
        range(len(lines)), [escape_label(name + suffix) for name, suffix in zip(names, verdict_suffixes, strict=True)]
    )
    ax.invert_yaxis()
    ax.grid(False, axis="y")
    ax.margins(x=0.1)
    return label_axes(ax, f"QDQ ops on {', '.join(results.values('provider'))}", "RMS error (steps of the output)", "")
