"""Diagnose an accepted algorithm that leaves no correct digit in a well-conditioned result."""

from dataclasses import dataclass

import numpy as np

from ..arithmetic import FaultInjection
from ..arithmetic.bound_variants import ConditioningBound
from ..bounds.comparison import PRECISION_LOST, VIOLATION, Comparison, compare_output
from ..bounds.oracle import BoundAssumptions
from ..bounds.thresholds import WELL_CONDITIONED_FRACTION
from ..formats import Array, get_float_format, widen_array
from ..graph import EvaluationOptions
from ..verdicts import Verdict
from . import overflow
from .context import DiagnosisContext
from .explanation import Explanation, OutputElement

_NEGLIGIBLE_ULPS = 8  # a formula such as 1 + erf(x) errs by a few ULP of 1 wherever it is evaluated
_ORDINARY_QUANTILE = 0.9  # an activation's output is half tail, so its median is not ordinary
_SCALE_SAMPLE_SIZE = 2**16


@dataclass(frozen=True)
class TotalPrecisionLoss(Explanation):
    """Some well-conditioned results have no correct significant bit."""

    VERDICT = Verdict.INACCURATE
    element_count: int
    example: OutputElement
    algorithm_description: str | None  # None for the defining formula, where only underflow can cause this
    internal_precision: str

    @property
    def mechanism(self) -> str:
        """The name "no digit" if an alternative algorithm causes the loss, else "underflow"."""
        return "no digit" if self.algorithm_description else "underflow"


@dataclass(frozen=True)
class NegligibleTailLoss(Explanation):
    """Some results have no correct digit, but their errors are below the rounding errors of the other results."""

    VERDICT = Verdict.ROUNDING
    MECHANISM = "negligible tail"
    element_count: int
    example: OutputElement
    algorithm_description: str


def diagnose_precision_loss(context: DiagnosisContext, algorithm_description: str | None) -> Explanation | None:
    """Return an explanation if well-conditioned results within the budget have no correct digit, else None.

    `algorithm_description` describes the algorithm that admits the output; None means the defining formula. That
    formula is examined only if an intermediate result underflows. Losses from accepted input flushing are ignored, and
    an overflow explanation takes precedence.
    """
    comparison = context.comparison
    if not comparison.has_flag(PRECISION_LOST) or not (algorithm_description or comparison.expected.has_underflow):
        return None
    conditioning = context.compute_expectation(
        BoundAssumptions(EvaluationOptions(), arithmetic_class=ConditioningBound)
    )
    if conditioning is None:
        return None
    is_well_conditioned = conditioning.bound.ravel() <= WELL_CONDITIONED_FRACTION * np.abs(comparison.exact)
    lost_mask = comparison.get_mask(PRECISION_LOST) & is_well_conditioned
    if lost_mask.any() and context.oracle.arithmetic_model.flush_subnormals and context.oracle.has_subnormals:
        # Reading a subnormal input as zero is accepted, whatever that does to a result.
        flushed_expectation = context.compute_expectation(
            BoundAssumptions(fault_injection=FaultInjection(flushes_inputs=True), flush_subnormals=True)
        )
        if flushed_expectation:
            lost_mask &= compare_output(comparison.observed, flushed_expectation).get_mask(PRECISION_LOST | VIOLATION)
    if not lost_mask.any():
        return None
    example = OutputElement.from_comparison(comparison, int(lost_mask.argmax()))
    if intermediate_overflow := overflow.diagnose_overflow(context, lost_mask):
        return intermediate_overflow
    if algorithm_description and _is_negligible(comparison, lost_mask):
        return NegligibleTailLoss(int(lost_mask.sum()), example, algorithm_description)
    return TotalPrecisionLoss(int(lost_mask.sum()), example, algorithm_description, context.oracle.internal_precision)


def _is_negligible(comparison: Comparison, lost_mask: Array) -> bool:
    """Return True if the errors in `lost_mask` are within _NEGLIGIBLE_ULPS of the ordinary results of the whole output.

    An ordinary result is one at the _ORDINARY_QUANTILE of the magnitudes, so a few large results excuse nothing.
    """
    whole_output = comparison.observed.whole_output
    values = comparison.observed.values if whole_output is None else whole_output
    sample = widen_array(values.flat[:: 1 + values.size // _SCALE_SAMPLE_SIZE])
    scale = np.quantile(np.nan_to_num(np.abs(sample), posinf=0), _ORDINARY_QUANTILE)
    max_error = np.abs(comparison.actual[lost_mask] - comparison.exact[lost_mask]).max()
    return bool(max_error <= _NEGLIGIBLE_ULPS * get_float_format(values.dtype).eps * scale)
