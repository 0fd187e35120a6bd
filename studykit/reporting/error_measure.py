"""Choose the measure of error that is displayed beside a verdict."""

from collections.abc import Sequence

from ..results.row import ResultRow
from ..verdicts import Verdict

ULP_COLUMN, BUDGET_COLUMN = "max_ulp", "over_budget"
REQUIRED_COLUMNS = (ULP_COLUMN, BUDGET_COLUMN, "verdict", "cancels", "flushed", "worst_actual", "worst_exact")
_FAITHFUL_ULPS = 1  # a smaller error means that every result is a neighbour of the exact one, whatever cancels
_TOTAL_LOSS_ERROR = 1 / 2  # a relative error at which not even the first bit is right


def is_ulp_misleading(row: ResultRow) -> bool:
    """Return True if the ULP error of `row` only shows how near to zero its worst element is.

    That is so if terms cancel, if subnormals are flushed, or if the budget admits a worst element with no correct bit,
    as in the tail of Gelu.
    """
    if row.max_ulp is None or row.max_ulp < _FAITHFUL_ULPS:
        return False
    if row.cancels or row.flushed:
        return True
    if row.verdict != Verdict.ROUNDING or row.worst_actual is None or row.worst_exact is None:
        return False
    return abs(row.worst_actual - row.worst_exact) >= _TOTAL_LOSS_ERROR * abs(row.worst_exact)


def select_error_column(rows: Sequence[ResultRow]) -> str:
    """Return the column that shows the errors of `rows`: in ULP, or relative to the budget if ULP misleads in any."""
    return BUDGET_COLUMN if any(map(is_ulp_misleading, rows)) else ULP_COLUMN
