"""Diagnose an output whose low significand bits are all zero, because it passed through a narrower format."""

from dataclasses import dataclass

import numpy as np

from ..bounds.comparison import VIOLATION
from ..formats import FORMATS, Array, compute_ulps, get_float_format, is_float, round_to_dtype, widen_array
from ..verdicts import Verdict
from .context import DiagnosisContext
from .explanation import Explanation
from .match_score import get_comparable_mask
from .thresholds import ATTRIBUTION_BITS, REJECTION_BITS

_MIN_SIGNIFICAND_BITS = 4  # of the narrowest format that computes anything, float8_e4m3fn


@dataclass(frozen=True)
class ReducedOutputPrecision(Explanation):
    """Every output element has at most `effective_significand_bits` significant bits."""

    VERDICT = Verdict.INACCURATE
    MECHANISM = "narrow output"
    effective_significand_bits: int
    evidence_bits: float

    @property
    def narrower_format(self) -> str | None:
        """The narrowest 16-bit format with enough significand bits for the output, or None."""
        max_eps = 2.0 ** (1 - self.effective_significand_bits)
        return next((name for name in ("bfloat16", "float16") if FORMATS[name].eps <= max_eps), None)


def diagnose_output_precision(context: DiagnosisContext) -> ReducedOutputPrecision | None:
    """Return an explanation if trailing zero bits show that the output was stored in a narrower format, else None.

    Each low bit that is zero in the output, but not always zero in the correct result, is one bit of evidence. Return
    None if the graph or arithmetic model declares that format, or if it leaves a violation unexplained. It needs
    REJECTION_BITS of evidence for an output within its budget, and otherwise ATTRIBUTION_BITS.
    """
    comparison = context.comparison
    if not context.is_float or not comparison.actual.size or not _has_zero_last_bits(context.values):
        return None
    fmt = get_float_format(comparison.expected.dtype)
    is_usable = get_comparable_mask(comparison)
    is_normal = (
        is_usable & (np.abs(comparison.actual) >= fmt.min_normal) & np.isfinite(comparison.actual + comparison.exact)
    )
    actual, exact = comparison.actual[is_normal], comparison.exact[is_normal]
    if not actual.size:
        return None
    ulps = compute_ulps(actual, fmt)
    significands = np.abs(actual / ulps).astype(np.int64)
    step_ulps = int(np.bitwise_or.reduce(significands))
    step_ulps &= -step_ulps  # the lowest bit that any element has set
    significand_bits = round(1 - np.log2(fmt.eps * step_ulps))
    # The coarser steps must account for every element that is outside its budget.
    is_explained = np.abs(actual - exact) <= comparison.budget[is_normal] + step_ulps * ulps
    if (
        significand_bits < _MIN_SIGNIFICAND_BITS
        or not is_explained.all()
        or (comparison.get_mask(VIOLATION) & ~is_normal).any()
    ):
        return None
    # A format that the graph or the arithmetic model declares is not a fault.
    dtypes = filter(is_float, context.oracle.trace.dtypes.values())
    arithmetic_model = context.oracle.arithmetic_model
    known_epsilons = [
        FORMATS[name].eps
        for dtype in dtypes
        for name in (arithmetic_model.get_storage_format(dtype), context.oracle.internal_precision)
    ]
    if fmt.eps * step_ulps <= max(known_epsilons):
        return None
    needs_low_bits = widen_array(round_to_dtype(exact, comparison.expected.dtype)) % (step_ulps * ulps) != 0
    if comparison.is_within_bound:
        # Cancellation gives correct results trailing zeros too, but fewer for larger results. So only the
        # results below the top binade count, and only if the coarse steps shrink with them.
        needs_low_bits &= ulps < ulps.max()
        if np.all(actual % (step_ulps * ulps.max()) == 0) or comparison.expected.has_cancellation:
            return None
    evidence_bits = np.unique(actual[needs_low_bits]).size * np.log2(step_ulps)
    required_bits = REJECTION_BITS if comparison.is_within_bound else ATTRIBUTION_BITS
    return ReducedOutputPrecision(significand_bits, evidence_bits) if evidence_bits >= required_bits else None


def _has_zero_last_bits(values: Array) -> bool:
    """Return True if the last bit of every element of `values` is zero. This is a cheap precheck."""
    bits = np.ascontiguousarray(values).view(f"u{values.itemsize}")
    return not np.bitwise_or.reduce(bits, axis=None) & 1
