"""Take the values of a user's own tensors out of rows, before those rows are written to a file."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ..case import Case
from ..verdicts import Verdict
from . import schema

# An output element can equal an input, as after a Relu, so these hold a user's values too.
_VALUE_COLUMNS = ("worst_inputs", "worst_actual", "worst_exact", "layer_values", "layer_grid")
# The error of an element that a faulty kernel has zeroed is that element's value, so errors keep few digits.
_ERROR_COLUMNS = ("max_ulp", "max_distance", "error_sum", "error_squares", "over_budget", "rms", "bias")
_MAGNITUDE_COLUMNS = ("overflow", "exact_squares")  # of exact values, of which a reader needs only the magnitude
_ERROR_DIGITS = 3  # as many as a table shows
_NUMBER = r"(?:-?(?:\d[\d.]*(?<!\.)(?:e[+-]?\d+)?|inf|nan)|True|False)"
# The phrases of explanation messages that quote an element or a scalar input, each with its replacement.
_VALUE_PHRASES = (
    (re.compile(rf"(element \[[\d, ]*\]) is {_NUMBER} for {_NUMBER}(?: \(a ULP distance of [\d,]+\))?"), r"\1 differs"),
    (re.compile(rf"the graph with {_NUMBER} for (.+?) instead of {_NUMBER}"), r"the graph with another value for \1"),
    (re.compile(rf"( rounded to \w+): {_NUMBER} for {_NUMBER}"), r"\1"),
    (re.compile(r"(starts here), where the exact results reach -?[\d,]{5,}"), r"\1"),  # shorter ones have 3 digits
)


def redact_user_values(table: pa.Table) -> pa.Table:
    """Return `table` without the tensor values in the rows of a user's own cases, or `table` itself if it has none.

    In such rows that are not `rounding`, the error columns are also rounded to `_ERROR_DIGITS` digits, and so are
    the `_MAGNITUDE_COLUMNS` in all such rows.
    """
    is_user_row = pc.fill_null(pc.equal(table["domain"], Case.domain), False)
    if "dataset" in table.column_names:
        is_user_row = pc.or_(is_user_row, pc.is_valid(table["dataset"]))
    if not pc.any(is_user_row).as_py():
        return table
    causes = [
        _redact_cause(cause) if is_private and cause else cause
        for cause, is_private in zip(table["cause"].to_pylist(), is_user_row.to_pylist(), strict=True)
    ]
    table = schema.replace_column(table, "cause", causes)
    for index, name in enumerate(table.column_names):
        if name in _VALUE_COLUMNS:
            table = table.set_column(
                index, name, pc.if_else(is_user_row, pa.scalar(None, table[name].type), table[name])
            )
    table = _round_columns(table, [name for name in _MAGNITUDE_COLUMNS if name in table.column_names], is_user_row)
    is_not_rounding = pc.not_equal(table["verdict"], Verdict.ROUNDING.value)
    return _round_columns(table, _ERROR_COLUMNS, pc.and_(is_user_row, is_not_rounding))


def _round_columns(table: pa.Table, names: Sequence[str], is_selected: pa.ChunkedArray) -> pa.Table:
    """Return `table` with the columns `names` rounded to `_ERROR_DIGITS` digits where `is_selected` is true."""
    selection = is_selected.to_pylist()
    for name in names:
        errors = [
            float(f"{error:.{_ERROR_DIGITS}g}") if is_private and error else error
            for error, is_private in zip(table[name].to_pylist(), selection, strict=True)
        ]
        table = schema.replace_column(table, name, errors)
    return table


def _redact_cause(cause: str) -> str:
    """Return the message `cause` with each phrase in `_VALUE_PHRASES` reworded so that it quotes no tensor value."""
    for pattern, replacement in _VALUE_PHRASES:
        cause = pattern.sub(replacement, cause)
    return cause
