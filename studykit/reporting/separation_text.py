"""The separation plot as text, for a terminal."""

import math

import numpy as np

from ..tolerances.grouping import ToleranceGroup, format_lane_label

_MIN_DECADE, _MAX_DECADE = -2, 3  # of the ratio of error to tolerance; ratios beyond them are drawn at the ends
_DECADE_WIDTH = 8  # characters
_TICK_LABELS = {-2: "0.01", -1: "0.1", 0: "1", 1: "10", 2: "100", 3: "1000"}


def _get_column(ratio: float) -> int:
    """Return the column of `ratio`. Only the tolerance itself has the column of 1, so each mark is on its own side."""
    offset = _DECADE_WIDTH * min(max(math.log10(ratio) if ratio else _MIN_DECADE, _MIN_DECADE), _MAX_DECADE)
    return -_MIN_DECADE * _DECADE_WIDTH + (max(round(offset), 1) if ratio > 1 else min(round(offset), -1))


def format_separation(group: ToleranceGroup) -> str:
    """Return a line for the correct kernels of `group` and for each fault, with a mark at each tensor's worst error."""
    lanes = group.compute_separation()
    labels = [format_lane_label(kind, name) for kind, name, _ in lanes]
    label_width = max(map(len, labels)) + 2
    ticks = "".join(label.ljust(_DECADE_WIDTH) for label in _TICK_LABELS.values()).rstrip()
    lines = [
        "Each tensor's worst error, as a multiple of the tolerance; those left of | pass:",
        " " * label_width + ticks,
    ]
    for label, (kind, _, ratios) in zip(labels, lanes, strict=True):
        cells = np.full((_MAX_DECADE - _MIN_DECADE) * _DECADE_WIDTH + 1, " ")
        cells[-_MIN_DECADE * _DECADE_WIDTH] = "|"
        cells[list(map(_get_column, ratios.tolist()))] = "o" if kind.must_pass else "x"
        lines.append((label.ljust(label_width) + "".join(cells)).rstrip())
    return "\n".join(lines)
