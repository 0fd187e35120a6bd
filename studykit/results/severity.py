"""The severity of a failure. It only orders findings, and never changes a verdict."""

import math
from enum import StrEnum

from ..formats import FORMATS, FloatFormat
from ..ops.input_distributions import is_edge_domain
from ..verdicts import Verdict
from .row import ResultRow

# A function that is accurate only in absolute terms errs by a few ULP of 1; WGSL and OpenCL allow up to 16.
_MAX_SMALL_ERROR_EPS = 16
_MAX_ORDINARY_MAGNITUDE = 2**6  # activations seldom lie further than this factor from 1
REQUIRED_COLUMNS = (
    *("verdict", "domain", "dtype", "precision", "recipe"),
    *("exhaustive", "outside", "elements", "worst_inputs"),
    *("mismatched", "envelope", "binades", "worst_exact", "max_ulp"),
)


class Severity(StrEnum):
    """The severity of a failure, from most to least severe."""

    CRASH = "crash"  # on any input, since it terminates the caller's process
    WRONG = "wrong result"
    LOST_DIGITS = "lost digits"
    ERROR = "error"  # the provider raises one, so nobody is misled
    SMALL_RESULTS = "small results"  # digits are lost only in results far below the others
    EXTREME_INPUTS = "extreme inputs"

    @property
    def rank(self) -> int:
        """The position in the severity order; 0 is the most severe."""
        return list(Severity).index(self)

    @property
    def is_collapsed(self) -> bool:
        """Whether summaries only count findings of this severity instead of listing them."""
        return self in (Severity.SMALL_RESULTS, Severity.EXTREME_INPUTS)


def classify_severity(row: ResultRow) -> Severity:
    """Return the severity of the failing `row`; the first of these rules that applies decides.

    A crash or a timeout is `CRASH`, a row for which `is_extreme_case` holds `EXTREME_INPUTS`, a `failed` row `ERROR`,
    and a `wrong` row `WRONG`. Any other is `SMALL_RESULTS` if `compute_error_magnitude` is at most
    `_MAX_SMALL_ERROR_EPS` epsilons of its least precise format, and else `LOST_DIGITS`.
    """
    if row.verdict in (Verdict.CRASHED, Verdict.TIMEOUT):
        return Severity.CRASH
    if is_extreme_case(row):
        return Severity.EXTREME_INPUTS
    if row.verdict == Verdict.FAILED:
        return Severity.ERROR
    if row.verdict == Verdict.WRONG:
        return Severity.WRONG
    narrowest_format = _get_narrowest_format(row)
    if narrowest_format and compute_error_magnitude(row) <= _MAX_SMALL_ERROR_EPS * narrowest_format.eps:
        return Severity.SMALL_RESULTS
    return Severity.LOST_DIGITS


def is_extreme_case(row: ResultRow) -> bool:
    """Return True if the inputs of `row` are extreme, or its results exceed the range of its least precise format.

    Inputs are extreme if `is_edge_domain` holds for their domain. A row that covers all inputs and has elements outside
    the error bound is treated differently: it gives False if over half are outside, and else True if the magnitude of a
    worst input is not within the factor `_MAX_ORDINARY_MAGNITUDE` of 1. The range is checked only for generated or
    exhaustive cases with a float output; a NaN as the worst exact result exceeds it.
    """
    if row.covers_all_inputs and row.outside:  # every input of a type, the ordinary ones among them
        inputs = () if row.worst_inputs is None else row.worst_inputs
        if row.outside > (row.elements or 0) / 2:
            return False
        if not all(1 / _MAX_ORDINARY_MAGNITUDE <= abs(x) <= _MAX_ORDINARY_MAGNITUDE for x in inputs):
            return True
    elif is_edge_domain(row.domain):
        return True
    narrowest_format = _get_narrowest_format(row)
    if not (row.recipe or row.exhaustive) or not narrowest_format or row.worst_exact is None:
        return False
    largest_result = max(abs(row.worst_exact), 0 if row.covers_all_inputs else _estimate_largest_result(row))
    return not largest_result <= narrowest_format.max_finite  # true for NaN too


def compute_error_magnitude(row: ResultRow) -> float:
    """Return the maximum absolute error of `row` divided by max(largest result, 1).

    Return infinity if `row` has no error statistics, or has a mismatched NaN or infinity.
    """
    if row.envelope is None or row.mismatched:
        return math.inf
    largest_error = float(row.envelope[-1]) if len(row.envelope) else 0.0
    return largest_error / max(_estimate_largest_result(row), 1.0)


def _estimate_largest_result(row: ResultRow) -> float:
    """Return the largest result magnitude of `row`, rounded down to a power of two; 0 if it is unknown."""
    return math.ldexp(1.0, int(row.binades[-1])) if row.binades is not None and len(row.binades) else 0.0


def _get_narrowest_format(row: ResultRow) -> FloatFormat | None:
    """Return the less precise of the output format and the compute format of `row`; None for an integer output."""
    if row.dtype not in FORMATS:
        return None
    formats = [FORMATS[name] for name in (row.dtype, row.precision) if name in FORMATS]
    return max(formats, key=lambda float_format: float_format.eps)
