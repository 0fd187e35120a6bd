"""Format explanations as sentences. This is the last step, and nothing parses the sentences again."""

from collections.abc import Sequence
from functools import singledispatch

import numpy as np

from ..arithmetic.arithmetic_model import UNFUSED
from ..bounds.comparison import FailedCheck
from ..bounds.oracle import Variant
from ..diagnosis.approximation import CoarseApproximation
from ..diagnosis.bit_exact_match import BitExactMatch
from ..diagnosis.cancelled_constants import CancelledConstants
from ..diagnosis.correlation import CorrelatedError, GroupError, GroupPattern
from ..diagnosis.error_summary import AxisBlocks, Discrepancy, Unexplained
from ..diagnosis.explanation import (
    CorrectlyRounded,
    EmptyOutput,
    Explanation,
    LargeDeclaredError,
    MissingReference,
    OutputElement,
    ShapeMismatch,
    TensorSpec,
    UnspecifiedResult,
    VacuousBound,
    WithinBudget,
)
from ..diagnosis.fault_match import MatchedFault
from ..diagnosis.lost_updates import LostUpdates
from ..diagnosis.outliers import NoisyGroup, Outlier
from ..diagnosis.output_precision import ReducedOutputPrecision
from ..diagnosis.overflow import IntermediateOverflow
from ..diagnosis.parameter_fit import ParameterMismatch
from ..diagnosis.parameters import FormulaParameter, ParameterKind
from ..diagnosis.partial_sums import SplitSumMatch
from ..diagnosis.precision_loss import NegligibleTailLoss, TotalPrecisionLoss
from ..diagnosis.residual import Region
from ..diagnosis.stagnation import Stagnation
from ..diagnosis.statistical_match import StatisticalMatch
from ..diagnosis.truncated_accumulation import TruncatedAccumulation
from ..diagnosis.truncation import TruncatedOutput
from ..diagnosis.unwritten_output import UnwrittenOutput
from ..diagnosis.whole_model import BeyondNoise, NodeOverflow, ReorderedOutput, WithinNoise
from ..diagnosis.winograd import WinogradPrecisionLoss
from ..errors import format_name_list
from ..formats import is_float, round_to_dtype
from ..ulp import ulp_distance
from ..verdict.option_suggestion import OptionSuggestion

_DIGITS_BY_ITEMSIZE = {8: 17, 4: 8}  # significant digits that distinguish two numbers of a format
_NARROW_DIGITS = 5
_UNTESTED_STRUCTURE_TEXT = "The model is too large for the structure tests, so a small bug could then pass."


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, with an "s" unless `count` is 1."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_option_suggestion(suggested_option: OptionSuggestion) -> str:
    """Return a sentence that tells the user how to declare `suggested_option` if the behaviour is intended."""
    flag = f"--precision {suggested_option.value} or " if suggested_option.is_precision else ""
    advice = f"If that is intended, declare it with {flag}the provider's option {suggested_option}."
    return advice if suggested_option.is_structure_tested else f"{advice} {_UNTESTED_STRUCTURE_TEXT}"


def format_argument_suggestion(suggested_option: OptionSuggestion) -> str:
    """Return a sentence that tells the user which argument of `assert_rounding` declares `suggested_option`."""
    is_unfused = suggested_option.value == UNFUSED
    condition = "the kernel is meant to round after each step" if is_unfused else "that is intended"
    advice = f"If {condition}, pass {suggested_option.option}={suggested_option.value!r}."
    return advice if suggested_option.is_structure_tested else f"{advice} {_UNTESTED_STRUCTURE_TEXT}"


def format_element(element: OutputElement) -> str:
    """Return a phrase with the coordinates, actual value and exact value of `element`, and their ULP distance.

    The distance is omitted for non-float dtypes and non-finite values.
    """
    if not is_float(element.dtype):
        return f"element {list(element.coordinates)} is {element.actual} for {element.exact}"
    digits = _DIGITS_BY_ITEMSIZE.get(element.dtype.itemsize, _NARROW_DIGITS)
    text = f"element {list(element.coordinates)} is {element.actual:.{digits}g} for {element.exact:.{digits}g}"
    pair = round_to_dtype([element.actual, element.exact], element.dtype)
    if not np.isfinite(pair.astype(float)).all():
        return text
    return f"{text} (a ULP distance of {ulp_distance(pair[0], pair[1]):,})"


def format_discrepancy(discrepancy: Discrepancy) -> str:
    """Return a clause, without a full stop, on where the errors of `discrepancy` are and how large they are."""
    if discrepancy.failed_check is FailedCheck.RMS:
        return f"No element is outside its budget, but the RMS error is {discrepancy.rms:.2g} times what rounding gives"
    if discrepancy.failed_check is FailedCheck.ROWS:
        return f"No element is outside its budget, but within rows the RMS error is {discrepancy.rms:.2g} times what rounding gives"
    if discrepancy.failed_check is FailedCheck.BIAS:
        direction = "away from" if discrepancy.bias > 0 else "toward"
        return f"No element is outside its budget, but errors are biased {direction} zero by {abs(discrepancy.bias):.2g} deviations"
    verb = "is" if discrepancy.violation_count == 1 else "are"
    parts = [
        f"{discrepancy.violation_count:,} of {format_count(discrepancy.element_count, 'element')} {verb} outside the budget"
    ]
    if discrepancy.is_at_tail:
        parts.append("at the tail of the tensor")
    elif discrepancy.affected_indices:
        parts.append(
            f"all at index {', '.join(map(str, discrepancy.affected_indices.indices))} of axis {discrepancy.affected_indices.axis}"
        )
    elif discrepancy.affected_blocks:
        parts.append(f"all in {_format_blocks(discrepancy.affected_blocks)}")
    if discrepancy.value_pattern:
        parts.append(discrepancy.value_pattern.value)
    return f"{', '.join(parts)}: {format_element(discrepancy.worst_element)}"


def _format_blocks(blocks: AxisBlocks) -> str:
    """Return a noun phrase for `blocks`, such as "every other block of 16 indices of axis 1, from index 16"."""
    start = blocks.block_indices[0] * blocks.length
    size_text = f"{blocks.length} indices of axis {blocks.axis}"
    if blocks.period:
        period_text = "every other block" if blocks.period == 2 else f"one block in {blocks.period}"
        return f"{period_text} of {size_text}, from index {start}"
    return f"{format_count(len(blocks.block_indices), 'block')} of {size_text}, from index {start}"


def _join_with_and(names: Sequence[str]) -> str:
    """Join `names` as in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _format_flushed_clause(flushed_count: int) -> str:
    """Return a clause on `flushed_count` subnormal results that were flushed to zero; "" if there are none."""
    return f", apart from {format_count(flushed_count, 'subnormal result')} flushed to zero" if flushed_count else ""


def _format_tensor_specs(specs: tuple[TensorSpec, ...]) -> str:
    """Return the dtypes and shapes in `specs`, as in "float32[2, 3]"; "missing" if it is empty."""
    return ", ".join(f"{spec.dtype.name}{list(spec.shape)}" for spec in specs) or "missing"


@singledispatch
def format_explanation(explanation: Explanation) -> str:
    """Return the sentence for `explanation` that a row shows as its cause. It dispatches on the explanation's class.

    Raises `NotImplementedError` for a class that is not registered.
    """
    raise NotImplementedError(type(explanation).__name__)


@format_explanation.register
def _describe_exact_result(explanation: CorrectlyRounded) -> str:
    """Return the sentence for an output whose elements are all exact or correctly rounded."""
    tie_text = (
        f", or an admissible choice for one of the {format_count(explanation.tied_rank_count, 'place')} in doubt"
        * bool(explanation.tied_rank_count)
    )
    return f"Every element is {'correctly rounded' if explanation.is_float else 'exact'}{tie_text}{_format_flushed_clause(explanation.flushed_count)}."


@format_explanation.register
def _describe_within_budget(explanation: WithinBudget) -> str:
    """Return the sentence for an output that is within the error budget of an accepted algorithm."""
    return f"Within the budget of {explanation.description}, in {explanation.internal_precision}{_format_flushed_clause(explanation.flushed_count)}."


@format_explanation.register
def _describe_bit_exact_match(explanation: BitExactMatch) -> str:
    """Return the sentence for an output that is bit-identical to the emulation of a correct algorithm."""
    large_error_text = (
        f" That algorithm errs much on these inputs: {format_element(explanation.worst_violation)}."
        if explanation.worst_violation
        else ""
    )
    scope_text = (
        f", on the {explanation.checked_element_count:,} elements tried" if explanation.checked_element_count else ""
    )
    equivalent_units_text = (
        f" The tensor cores of {_join_with_and(explanation.equivalent_architectures)} give the same bits."
        if explanation.equivalent_architectures
        else ""
    )
    return f"Bit-identical to {explanation.description}, in {explanation.internal_precision}{scope_text}.{equivalent_units_text}{large_error_text}"


@format_explanation.register
def _describe_vacuous_bound(explanation: VacuousBound) -> str:
    """Return the sentence for an output whose passing shows nothing.

    Either an output of zeros would be within the error bound too, or many elements pass only if subnormals are flushed.
    """
    if explanation.requires_flushing:
        return "So many of these results are within budget only if subnormals are flushed that they show nothing."
    return "Within the budget, but on these inputs the budget is so loose that zeros would pass too."


@format_explanation.register
def _describe_unspecified_result(explanation: UnspecifiedResult) -> str:
    """Return the sentence for differing elements that have no error bound, as where ONNX or WGSL specifies no result."""
    example = f": {format_element(explanation.example)}" if explanation.example else ""
    if explanation.is_due_to_non_finite:
        return f"WGSL promises nothing near a NaN or an infinity, as for {format_count(explanation.unspecified_count, 'element')}{example}."
    return (
        f"ONNX or the budget leaves {format_count(explanation.unspecified_count, 'differing element')} open{example}."
    )


@format_explanation.register
def _describe_empty_output(_: EmptyOutput) -> str:
    """Return the sentence for an output that has no elements."""
    return "The output has the right type and shape, and no elements to compare."


@format_explanation.register
def _describe_missing_reference(explanation: MissingReference) -> str:
    """Return the sentence for outputs that cannot be judged because the oracle has no formula for them."""
    if not explanation.passed_output_count:
        return f"The oracle lacks {explanation.description}."
    other_outputs_text = (
        "The other output is"
        if explanation.passed_output_count == 1
        else f"The other {explanation.passed_output_count:,} outputs are"
    )
    return f"The oracle lacks {explanation.description}, so it cannot judge {format_name_list([repr(name) for name in explanation.affected_outputs])}. {other_outputs_text} within budget."


@format_explanation.register
def _describe_shape_mismatch(explanation: ShapeMismatch) -> str:
    """Return the sentence for an output with the wrong shape or dtype."""
    fault_text = f", and matches {explanation.fault_description}" if explanation.fault_description else ""
    return f"The output's shape or type is {_format_tensor_specs(explanation.actual)} instead of {_format_tensor_specs(explanation.expected)}{fault_text}."


@format_explanation.register
def _describe_fault(explanation: MatchedFault) -> str:
    """Return the sentence for an output that matches, or nearly matches, a known fault."""
    if explanation.reproduces_output:
        return f"The output matches {explanation.description}."
    explained_fraction = min(1 - explanation.evidence.unexplained_fraction, 0.99)
    return f"The output nearly matches {explanation.description}, which accounts for {explained_fraction:.0%} of its squared error."


@format_explanation.register
def _describe_truncated_result(_: TruncatedOutput) -> str:
    """Return the sentence for an output that equals the exact result truncated toward zero."""
    return "The output matches the exact result truncated toward zero, not rounded."


@format_explanation.register
def _describe_reduced_precision(explanation: ReducedOutputPrecision) -> str:
    """Return the sentence for an output whose trailing zero bits show that it passed through a narrower format."""
    return f"The output keeps only {explanation.effective_significand_bits} significant bits, so it has passed through a narrower format."


@format_explanation.register
def _describe_parameter_mismatch(explanation: ParameterMismatch) -> str:
    """Return the sentence for an output that matches a different attribute, constant, input scale or output scale."""
    parameter, value = explanation.parameter, f"{explanation.fitted_value:.7g}"
    if explanation.rounded_format:
        return f"The output matches {parameter.name!r} rounded to {explanation.rounded_format}: {value} for {parameter.value:.7g}."
    return f"The output matches {_describe_parameter_value(parameter, value)}."


def _describe_parameter_value(parameter: FormulaParameter, value: str) -> str:
    """Return a noun phrase for the computation in which `parameter` has `value`."""
    match parameter.kind:
        case ParameterKind.ATTRIBUTE:
            return f"{parameter.op} with a stale {parameter.name} of {value} instead of {parameter.value:.6g}"
        case ParameterKind.CONSTANT:
            return f"the graph with {value} for {parameter.name!r} instead of {parameter.value:.6g}"
        case ParameterKind.INPUT:
            return f"the input {parameter.name!r} multiplied by {value}"
        case ParameterKind.OUTPUT:
            return f"the right result multiplied by {value}"


@format_explanation.register
def _describe_correlated_error(explanation: CorrelatedError) -> str:
    """Return the sentence for an error that correlates with the change that a fault or a parameter makes."""
    cause = explanation.cause
    if isinstance(cause, Variant):
        description = cause.full_description
    else:
        value = cause.value + explanation.coefficient
        digit_count = 2 + max(int(np.log10(abs(value / explanation.coefficient) or 1)), 0)
        description = _describe_parameter_value(cause, f"{value:.{digit_count}g}")
    fraction_text = (
        f"{min(explanation.explained_fraction, 0.99):.0%}" if explanation.explained_fraction >= 0.01 else "under 1%"
    )
    return f"The error correlates with {description}, by {explanation.deviations:.0f} deviations. That accounts for {fraction_text} of the squared error."


def _format_region(region: Region) -> str:
    """Return `region` as an index expression, such as "[3, :, 16:32]"."""
    slices = (
        ":" if indices is None else str(indices.start) if len(indices) == 1 else f"{indices.start}:{indices.stop}"
        for indices in region.ranges
    )
    return f"[{', '.join(slices)}]"


@format_explanation.register
def _describe_group_error(explanation: GroupError) -> str:
    """Return the sentence for a group of elements whose errors share an offset or a factor."""
    if explanation.pattern is GroupPattern.OFFSET:
        error_text = f"too {'high' if explanation.coefficient > 0 else 'low'} by {abs(explanation.coefficient):.2g}"
    else:
        error_text = f"too {'large' if explanation.coefficient > 0 else 'small'} by {abs(explanation.coefficient):.2g} of their size"
    return f"The elements {_format_region(explanation.region)} are on average {error_text}, which is {explanation.deviations:.0f} deviations more than rounding gives."


@format_explanation.register
def _describe_outlier(explanation: Outlier) -> str:
    """Return the sentence for elements whose errors stand out of the others'."""
    subject = "1 element errs" if explanation.count == 1 else f"{explanation.count:,} elements err"
    return f"{subject} far more than the rest, by up to {explanation.deviations:.0f} deviations: {format_element(explanation.element)}."


@format_explanation.register
def _describe_noisy_group(explanation: NoisyGroup) -> str:
    """Return the sentence for a group of elements whose RMS error stands out of the other groups'."""
    others_text = f", and {format_count(explanation.group_count - 1, 'more such group')} too" * (
        explanation.group_count > 1
    )
    return f"The elements {_format_region(explanation.region)} err {explanation.rms_ratio:.2g} times as much as the rest{others_text}."


@format_explanation.register
def _describe_split_sum(explanation: SplitSumMatch) -> str:
    """Return the sentence for a product whose partial sums pass through a 16-bit format."""
    split_sum = explanation.split_sum
    if split_sum.is_interleaved:
        parts_text = f"a convolution whose {split_sum.part_count} taps"
    else:
        parts_text = f"a sum in {split_sum.part_count} parts of {split_sum.part_length:,} terms, which"
    return f"Bit-identical, apart from near ties, to {parts_text} are {split_sum.reduction.value.format(split_sum.format_name)}."


@format_explanation.register
def _describe_unwritten_output(explanation: UnwrittenOutput) -> str:
    """Return the sentence for an output that is all zeros or a copy of an input."""
    state_text = f"equals the input {explanation.input_name!r}" if explanation.input_name else "is all zeros"
    return f"The output {state_text}, as if the kernel had not computed it."


@format_explanation.register
def _describe_cancelled_constants(explanation: CancelledConstants) -> str:
    """Return the sentence for constants that lose digits because they are derived from a float32 number near 1."""
    return f"The output matches a kernel that gets {explanation.beta:.6g} in float32, so that 1 − {explanation.beta:.6g} cancels and loses digits."


@format_explanation.register
def _describe_tail_loss(explanation: NegligibleTailLoss) -> str:
    """Return the sentence for results in a function's tail that lose every digit, but are too small to matter."""
    count_text = format_count(explanation.element_count, "result")
    return f"Within the budget of {explanation.algorithm_description}. It leaves no correct digit of {count_text} in the tail, which is negligible beside the other results: element {list(explanation.example.coordinates)} is {explanation.example.actual:.3g} for {explanation.example.exact:.3g}."


@format_explanation.register
def _describe_large_declared_error(explanation: LargeDeclaredError) -> str:
    """Return the sentence for an error that declared 16-bit sums admit, although it is as large as a bug's."""
    return f"The relative error is {explanation.relative_error:.2g}, which long sums in {explanation.format_name} can have too. Declare a precision only for a kernel whose sums are that narrow."


@format_explanation.register
def _describe_overflow(explanation: IntermediateOverflow) -> str:
    """Return the sentence for a result that an intermediate overflow, underflow or cancellation destroys."""
    if explanation.cancelling_variant:
        return f"Cancellation in {explanation.cancelling_variant.description} destroys the result: {format_element(explanation.example)}."
    format_text = f" in {explanation.format_name}" if explanation.format_name else ""
    return f"An intermediate {explanation.mechanism}{format_text} destroys the result: {format_element(explanation.example)}."


@format_explanation.register
def _describe_precision_loss(explanation: TotalPrecisionLoss) -> str:
    """Return the sentence for well-conditioned results that lose every digit to rounding or to an underflow."""
    cause_text = (
        f"Rounding as in {explanation.algorithm_description}"
        if explanation.algorithm_description
        else f"An intermediate underflow in {explanation.internal_precision}"
    )
    count_text = format_count(explanation.element_count, "well-determined result")
    return f"{cause_text} leaves no correct digit of {count_text}: {format_element(explanation.example)}."


@format_explanation.register
def _describe_stagnation(explanation: Stagnation) -> str:
    """Return the sentence for a sum whose accumulator has so few bits that adding further terms does not change it."""
    if explanation.unit_description:
        match_text = "Bit-identical to" if explanation.is_bit_exact else "The error is like that of"
        return f"{match_text} {explanation.unit_description}, whose sums keep too few bits for so many terms: {format_element(explanation.example)}."
    return f"A {explanation.internal_precision} accumulator stagnates, since its terms are too small to count: {format_element(explanation.example)}."


@format_explanation.register
def _describe_lost_updates(explanation: LostUpdates) -> str:
    """Return the sentence for sums that lack some of their updates, as in a data race."""
    return f"{format_discrepancy(explanation.discrepancy)}; these sums have lost some of their updates, as in a race."


@format_explanation.register
def _describe_statistical_match(explanation: StatisticalMatch) -> str:
    """Return the sentence for errors whose statistics match those of a less precise algorithm."""
    return f"{format_discrepancy(explanation.discrepancy)}; {explanation.description} would err like this."


@format_explanation.register
def _describe_truncated_sums(explanation: TruncatedAccumulation) -> str:
    """Return the sentence for errors like those of a matrix unit that truncates its sums."""
    return f"{format_discrepancy(explanation.discrepancy)}; a matrix unit that truncates these sums toward zero would err like this."


@format_explanation.register
def _describe_periodic_error(explanation: WinogradPrecisionLoss) -> str:
    """Return the sentence for errors that repeat periodically, like those of a Winograd convolution."""
    pattern_text = f"the error repeats every {explanation.tile_size} results, like that of {explanation.description} in {explanation.format_name}"
    return f"{format_discrepancy(explanation.discrepancy)}; {pattern_text}."


@format_explanation.register
def _describe_approximation(explanation: CoarseApproximation) -> str:
    """Return the sentence for errors that an inaccurate math function explains."""
    if explanation.library is None:
        reason = "rounding the input once more would err this much"
    elif explanation.library.format:
        reason = f"the function is only as accurate as one for {explanation.library.format}"
    else:
        reason = "the function has only absolute accuracy"
    return f"{format_discrepancy(explanation.discrepancy)}; {reason}."


@format_explanation.register
def _describe_within_noise(explanation: WithinNoise) -> str:
    """Return the sentence for a model output whose error is within the estimated rounding noise."""
    error_text = f": the relative RMS error is {explanation.relative_error:.2g}, and the estimated noise {explanation.relative_noise:.2g}"
    return f"Within the model's own noise in {explanation.internal_precision}{error_text if explanation.is_float and explanation.relative_noise > 0 else ''}."


@format_explanation.register
def _describe_beyond_noise(explanation: BeyondNoise) -> str:
    """Return the sentence for a model output whose error exceeds the estimated rounding noise."""
    error_text = f" The relative RMS error is {explanation.relative_error:.2g}, and the estimated noise {explanation.relative_noise:.2g}."
    return f"{format_discrepancy(explanation.discrepancy)}.{error_text if explanation.is_float and explanation.relative_noise > 0 else ''}"


@format_explanation.register
def _describe_reordered_output(explanation: ReorderedOutput) -> str:
    """Return the sentence for an output that holds the right values in the wrong order."""
    axis_text = "" if explanation.axis is None else f" along axis {explanation.axis}"
    return f"The output holds the right values, {'reversed' if explanation.is_reversed else 'in another order'}{axis_text}."


@format_explanation.register
def _describe_node_overflow(explanation: NodeOverflow) -> str:
    """Return the sentence for a result that an overflow at one node of a model destroys."""
    subject_text = f"An overflow in {explanation.format_name} at {explanation.node_name}, whose exact results reach {explanation.extreme_value:.3g},"
    return f"{subject_text} destroys the result: {format_element(explanation.example)}."


@format_explanation.register
def _describe_unexplained(explanation: Unexplained) -> str:
    """Return the sentence for a discrepancy that has no known cause."""
    return f"{format_discrepancy(explanation.discrepancy)}."
