"""Diagnose results that are the exact ones truncated toward zero. That is under one ULP, so most budgets pass."""

from dataclasses import dataclass

import numpy as np

from ..bounds.comparison import IN_STATISTICS, INEXACT
from ..formats import RoundingMode, compute_ulps, get_float_format, round_to_precision
from ..verdicts import Verdict
from .context import DiagnosisContext
from .explanation import Explanation
from .thresholds import REJECTION_BITS

_ULP_BIN_COUNT = 1024  # bins per ULP; results whose discarded fractions share a bin may share one error
_MIN_DISTINCT_BINS = 4  # with fewer, one constant that is rounded down also truncates every result
_MAX_MISMATCH_FRACTION = 1 / 100  # a kernel truncates its own result, which has a small error itself


@dataclass(frozen=True)
class TruncatedOutput(Explanation):
    """The output is the exact result rounded toward zero instead of to nearest."""

    VERDICT = Verdict.INACCURATE
    MECHANISM = "truncation"
    evidence_bits: float


def diagnose_output_truncation(context: DiagnosisContext) -> TruncatedOutput | None:
    """Return an explanation if the output is the exact result truncated toward zero, else None.

    A correct result falls on either side of the exact one, so each truncated result is one bit of evidence. Up to
    _MAX_MISMATCH_FRACTION of the results may differ. Always None for integers, with selection bias, or where faithful
    rounding or a bias offset allows truncation.
    """
    comparison = context.comparison
    if (
        not context.is_float
        or comparison.observed.has_selection_bias
        or not comparison.has_flag(INEXACT)
        or comparison.bias >= 0
    ):
        return None
    if context.oracle.arithmetic_model.faithful_rounding or comparison.expected.has_bias_offset:
        return None  # such a provider is allowed to truncate its results
    if np.count_nonzero(comparison.z > 0) > _MAX_MISMATCH_FRACTION * comparison.sample_count:
        return None
    fmt = get_float_format(comparison.expected.dtype)
    statistics_mask = comparison.get_mask(IN_STATISTICS)
    exact, actual = comparison.exact[statistics_mask], comparison.actual[statistics_mask]
    truncated = round_to_precision(exact, fmt, RoundingMode.TOWARD_ZERO)
    is_match = actual == truncated
    if np.count_nonzero(~is_match) > _MAX_MISMATCH_FRACTION * exact.size:
        return None
    fractions = np.abs(exact - truncated)[is_match] / compute_ulps(exact[is_match], fmt)
    bins = np.ceil(fractions * _ULP_BIN_COUNT)
    # A shared error can truncate many elements identically, so only different fractions count.
    distinct_keys = bins if comparison.expected.effective_sample_size < np.inf else exact[is_match]
    # Results that one shared error takes to the same output count once too.
    inexact_count = min(np.unique(distinct_keys[bins > 0]).size, np.unique(actual[is_match]).size)
    misrounded_count = np.unique(distinct_keys[bins > _ULP_BIN_COUNT / 2]).size
    # Results that are also the nearest would be given by a perfect kernel, so they may be no more than half.
    evidence_bits = min(inexact_count, 2 * misrounded_count + 1) if np.unique(bins).size >= _MIN_DISTINCT_BINS else 0
    return TruncatedOutput(evidence_bits) if evidence_bits >= REJECTION_BITS else None
