"""Diagnose an intermediate overflow or underflow that destroys a result that its type can represent."""

from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic import ArithmeticModel, KernelConfig
from ..arithmetic.bound_variants import OverflowTracker
from ..arithmetic.exact import Primitive
from ..bounds.comparison import PRECISION_LOST, UNSPECIFIED, VIOLATION, Comparison
from ..bounds.oracle import BoundAssumptions, Variant
from ..formats import FORMATS, Array, compare_equal, get_float_format, round_to_dtype, widen_array
from ..graph import EvaluationOptions
from ..ops import AlgorithmVariant
from ..verdicts import Verdict
from .context import DiagnosisContext
from .explanation import Explanation, OutputElement
from .thresholds import CLOSE_MATCH_FRACTION

# With these and multiplications alone, an underflow leads to no infinity.
_SUM_PRIMITIVES = {Primitive.SUM, Primitive.DOT, Primitive.CUMSUM}


@dataclass(frozen=True)
class IntermediateOverflow(Explanation):
    """An intermediate value overflowed, or underflowed and then caused an infinity or a NaN."""

    VERDICT = Verdict.INACCURATE
    format_name: str | None  # None for an underflow, which flushing also causes in a wider format
    example: OutputElement
    is_underflow: bool = False  # a value became zero, and then caused an infinity or a NaN
    # Set if this variant's cancellation, not underflow, is the cause, as with a negative variance.
    cancelling_variant: AlgorithmVariant | None = None

    @property
    def mechanism(self) -> str:
        """The name of the cancelling variant if there is one, else "underflow" or "overflow"."""
        if self.cancelling_variant:
            return self.cancelling_variant.name
        return "underflow" if self.is_underflow else "overflow"


def diagnose_overflow(context: DiagnosisContext, failing_mask: Array | None = None) -> IntermediateOverflow | None:
    """Return an explanation if an intermediate overflow or underflow accounts for all failing elements, else None.

    Try the declared arithmetic model, then one that computes in float16. `failing_mask` defaults to the
    elements outside the budget. Always None for an integer output, or if no element fails.
    """
    if not context.is_float:
        return None
    declared_model = context.oracle.arithmetic_model
    for arithmetic_model in dict.fromkeys([declared_model, replace(declared_model, precision="float16")]):
        if (
            failing_mask is None
            and context.tile_context is not context
            and not _match_overflow(context.tile_context, arithmetic_model, None)
        ):
            continue
        if explanation := _match_overflow(context, arithmetic_model, failing_mask):
            return explanation
    return None


def _match_overflow(
    context: DiagnosisContext, arithmetic_model: ArithmeticModel, failing_mask: Array | None
) -> IntermediateOverflow | None:
    """Return an explanation if overflow under `arithmetic_model` accounts for all of `failing_mask`, else None.

    Each failing element must match an emulation that overflows, or be one that can overflow in some order. If
    `failing_mask` is None, use the violations under `arithmetic_model` and the non-finite outputs with an unbounded
    budget. Return None if no element fails.
    """
    comparison = context.compare_under_assumptions(
        BoundAssumptions(arithmetic_model=arithmetic_model, flush_subnormals=arithmetic_model.flush_subnormals)
    )
    if comparison is None:
        return None
    destroyed_mask = (
        comparison.get_mask(UNSPECIFIED) & comparison.get_mask(PRECISION_LOST) & ~np.isfinite(comparison.actual)
    )
    unexplained_mask = comparison.get_mask(VIOLATION) | destroyed_mask if failing_mask is None else failing_mask
    if not unexplained_mask.any():
        return None
    example_index = int(np.where(unexplained_mask, context.comparison.error_ratio, -1).argmax())
    example = OutputElement.from_comparison(context.comparison, example_index)
    used_primitives = context.oracle.graph_statistics.used_primitives
    algorithms = [
        algorithm
        for algorithm in context.oracle.algorithm_variants
        if algorithm.verdict is not Verdict.WRONG and not algorithm.changes_exact_result
    ]
    overflow_format = None
    is_underflow = False
    cancelling_variant = None
    initial_mask = unexplained_mask
    for algorithm in [None, *algorithms]:
        options = EvaluationOptions(algorithm.name if algorithm else None)
        variant = Variant(
            "", Verdict.INACCURATE, "", options, kernel_config=KernelConfig(), arithmetic_model=arithmetic_model
        )
        emulation = context.oracle.emulate_variant(variant)
        if emulation is None or emulation.outputs[context.output_index].shape != context.values.shape:
            continue
        match_mask = unexplained_mask & find_matching_failures(comparison, emulation.outputs[context.output_index])
        if match_mask.any() if emulation.overflow_format else not np.isfinite(comparison.actual[match_mask]).all():
            overflow_format = overflow_format or emulation.overflow_format
            is_underflow = not overflow_format and bool(used_primitives - _SUM_PRIMITIVES)
            unexplained_mask = unexplained_mask & ~match_mask
            expectation = None
            if is_underflow and algorithm:
                expectation = context.compute_expectation(BoundAssumptions(options, arithmetic_model=arithmetic_model))
            cancelling_variant = algorithm if expectation and not expectation.has_underflow else None
    # A narrower internal format handles out-of-range values in an unspecified way.
    if unexplained_mask.any() and _has_narrower_internal_range(context):
        overflow_bounds = context.compute_expectation(
            BoundAssumptions(EvaluationOptions(), arithmetic_class=OverflowTracker)
        )
        if overflow_bounds:
            unexplained_mask = unexplained_mask & (overflow_bounds.bound.ravel() < np.inf)
        is_underflow = is_underflow and bool(unexplained_mask.any())
    # Whether a sum overflows depends on its order, and some hardware saturates instead.
    if unexplained_mask.any() and {Primitive.SUM, Primitive.CUMSUM} & used_primitives:
        overflow_bounds = context.compute_expectation(
            BoundAssumptions(EvaluationOptions(), arithmetic_model=arithmetic_model, arithmetic_class=OverflowTracker)
        )
        if overflow_bounds:
            is_unbounded = overflow_bounds.bound.ravel() == np.inf
            may_overflow = is_unbounded & (destroyed_mask | ~comparison.get_mask(UNSPECIFIED))
            # An overflow can give many elements one value, such as a normalisation's bias.
            is_repeated_value = np.isin(comparison.actual, comparison.actual[initial_mask & ~unexplained_mask])
            has_overflow_symptom = _find_collapsed_elements(comparison, unexplained_mask) | is_repeated_value
            unexplained_mask = unexplained_mask & ~(may_overflow & has_overflow_symptom)
    if unexplained_mask.any():
        return None
    if is_underflow:
        return IntermediateOverflow(None, example, is_underflow=True, cancelling_variant=cancelling_variant)
    format_name = overflow_format or arithmetic_model.get_compute_format(context.values.dtype, context.oracle.case.op)
    return IntermediateOverflow(format_name, example)


def _has_narrower_internal_range(context: DiagnosisContext) -> bool:
    """Return True if the declared model computes in float16 while the output's type has a wider range."""
    return (
        context.oracle.internal_precision == "float16"
        and get_float_format(context.values.dtype).max_finite > FORMATS["float16"].max_finite
    )


def find_matching_failures(comparison: Comparison, emulated: Array) -> Array:
    """Return a flat mask of the elements where the output in `comparison` fails in the same way as `emulated`.

    A finite element matches if its distance from `emulated` is at most CLOSE_MATCH_FRACTION of its error. A NaN or an
    infinity matches wherever `emulated` is also non-finite and differs from the rounded exact result.
    """
    emulated_values = widen_array(emulated).ravel()
    actual_error = np.abs(comparison.actual - comparison.exact)
    is_near = np.abs(emulated_values - comparison.actual) <= CLOSE_MATCH_FRACTION * actual_error
    rounded_exact = round_to_dtype(comparison.exact, emulated.dtype)
    is_wrong_non_finite = ~np.isfinite(emulated_values) & ~compare_equal(emulated_values, rounded_exact)
    return np.where(np.isfinite(comparison.actual), is_near, is_wrong_non_finite)


def _find_collapsed_elements(comparison: Comparison, failing_mask: Array) -> Array:
    """Return a flat mask of the output elements that are not finite, are zero, or are saturated.

    The nonzero elements of `failing_mask` that are smaller in magnitude than their exact results count as saturated if
    there are at least two and all have the same magnitude.
    """
    actual = comparison.actual
    is_too_small = failing_mask & (np.abs(actual) < np.abs(comparison.exact)) & (actual != 0)
    is_saturated = is_too_small.sum() > 1 and np.unique(np.abs(actual[is_too_small])).size == 1
    return ~np.isfinite(actual) | (actual == 0) | (is_too_small & is_saturated)
