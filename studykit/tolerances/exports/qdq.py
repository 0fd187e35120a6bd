"""`QDQTolerance` values for the tests of onnxruntime's QNN provider."""

from collections.abc import Sequence

from ...errors import InputError
from ..row import ToleranceRow
from .series import ToleranceSeries

_FILE_HEADER = "// Written by studykit. Each value admits correct kernels; a flagged result never widens it.\n"
_VACUOUS_TOLERANCE = 1 / 2  # of the output's range, which holds zero: some result is at least this far from it


def render_qdq_tolerances(table: Sequence[ToleranceRow]) -> str:
    """Return C++ `QDQTolerance` constants for the per-provider rows of `table`; raise `InputError` if it has none.

    A `qdq_tolerance` of at least `_VACUOUS_TOLERANCE` gets a comment instead of a constant.
    """
    rows = [row for row in table if row.qdq_tolerance and not row.is_portable]
    if not rows:
        raise InputError("the format qdq needs the results of `studykit qdq`")
    text = _FILE_HEADER
    for index, row in enumerate(rows):
        comment = ToleranceSeries(row.op, row.dtype, [row]).format_comment()
        text += f"// {comment}; observed {row.qdq_needed:g}{', flagged' * bool(row.flagged)}\n"
        if (row.qdq_tolerance or 0) < _VACUOUS_TOLERANCE:
            text += f"const auto kTolerance{index} = QDQTolerance({row.qdq_tolerance!r}f);\n"
        else:
            text += "// It has no tolerance, since zeros would pass one that admits correct kernels.\n"
    return text
