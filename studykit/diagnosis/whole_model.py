"""Diagnose a whole model's output that exceeds its rounding noise, using a few more evaluations of the model."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic import Arithmetic, FaultInjection, Narrowing
from ..arithmetic.arithmetic_model import TF32
from ..bounds.accepted_algorithms import compare_with_bounds
from ..bounds.comparison import IN_STATISTICS, VIOLATION, compare_output
from ..formats import FORMATS, Array, get_dtype_name, is_float, round_to_dtype
from ..graph import EvaluationOptions, GraphInterpreter, Tensor
from ..verdicts import Verdict
from .context import DiagnosisContext
from .error_summary import Discrepancy
from .explanation import Explanation, OutputElement
from .match_score import measure_candidate_errors
from .narrow_arithmetic import can_round_operands
from .overflow import find_matching_failures
from .parameter_fit import ParameterMismatch
from .parameters import FormulaParameter, ParameterKind, standardize_errors
from .statistical_match import StatisticalMatch, find_narrowest_format
from .thresholds import CLOSE_MATCH_FRACTION, REJECTION_BITS, SIMILARITY_FACTOR

_FACTOR_DIGITS = (1, 2, 3, 4, 7)
_MIN_ELEMENT_COUNT = 4  # some scale factor or narrow format would fit any fewer


@dataclass(frozen=True)
class ReorderedOutput(Explanation):
    """The output has the correct values in a different order."""

    VERDICT = Verdict.WRONG
    MECHANISM = "order"
    axis: int | None  # None if the values are not permuted along a single axis
    is_reversed: bool


@dataclass(frozen=True)
class NodeOverflow(Explanation):
    """An intermediate tensor of a model overflows its format."""

    VERDICT = Verdict.INACCURATE
    MECHANISM = "overflow"
    node_name: str
    format_name: str
    extreme_value: float  # of that node's exact results
    example: OutputElement


@dataclass(frozen=True)
class BeyondNoise(Explanation):
    """A model's error exceeds its rounding noise, and no cause was found. Both are relative RMS values."""

    VERDICT = Verdict.WRONG
    discrepancy: Discrepancy
    relative_error: float
    relative_noise: float
    is_float: bool


@dataclass(frozen=True)
class WithinNoise(Explanation):
    """A model's error is consistent with its rounding noise. Both are relative RMS values."""

    VERDICT = Verdict.ROUNDING
    MECHANISM = "noise"
    relative_error: float
    relative_noise: float
    internal_precision: str
    is_float: bool


def _is_within_bound(context: DiagnosisContext, values: Array) -> bool:
    """Return True if `values`, rounded to the output's type, pass the checks against the output's expectation."""
    comparison = context.comparison
    observed = replace(comparison.observed, values=round_to_dtype(values, context.values.dtype))
    return compare_output(observed, comparison.expected).is_within_bound


def diagnose_reordering(context: DiagnosisContext) -> ReorderedOutput | None:
    """Return an explanation if reversing or permuting the output brings it within the noise, else None.

    Always None for an integer output.
    """
    values = context.comparison.actual.reshape(context.values.shape)
    exact = context.comparison.expected.exact
    if not context.is_float:
        return None
    axes = [axis for axis in reversed(range(values.ndim)) if values.shape[axis] > 1]
    for axis in axes:
        if _is_within_bound(context, np.flip(values, axis)):
            return ReorderedOutput(axis, is_reversed=True)
    for sort_axis in *axes, None:
        # Sorting brings any two samples of one distribution close, so the residual must be far below the error.
        sorted_actual = np.sort(values, sort_axis)
        sorted_exact = np.sort(exact, sort_axis)
        median_gap = (
            np.median(np.abs(np.diff(sorted_exact, axis=-1 if sort_axis is None else sort_axis)))
            if values.size > 1
            else 0
        )
        is_resolvable = median_gap > np.median(context.comparison.deviation) or sort_axis is not None
        ranks = np.argsort(np.argsort(exact, sort_axis), sort_axis)
        rearranged = np.take_along_axis(sorted_actual, ranks, sort_axis).reshape(values.shape)
        if (
            is_resolvable
            and measure_candidate_errors(context.comparison, values - rearranged + exact).unexplained_fraction
            <= CLOSE_MATCH_FRACTION**2
            and _is_within_bound(context, rearranged)
        ):
            return ReorderedOutput(sort_axis, is_reversed=False)
    return None


def diagnose_scale_factor(context: DiagnosisContext) -> ParameterMismatch | None:
    """Return an explanation if the output is the correct result times a constant factor, such as −1; else None.

    Always None for integers, for a factor of 0, or with fewer than _MIN_ELEMENT_COUNT samples.
    """
    comparison = context.comparison
    if not context.is_float or comparison.sample_count < _MIN_ELEMENT_COUNT:
        return None
    statistics_mask = comparison.get_mask(IN_STATISTICS)
    exact, actual = (
        array[statistics_mask] / comparison.deviation[statistics_mask]
        for array in (comparison.exact, comparison.actual)
    )
    for digits in _FACTOR_DIGITS:
        factor = float(f"{actual @ exact / (exact @ exact):.{digits}g}")
        candidate_errors = measure_candidate_errors(comparison, comparison.expected.exact * factor)
        if (
            factor
            and candidate_errors.unexplained_fraction <= CLOSE_MATCH_FRACTION
            and _is_within_bound(context, context.values.astype(float) / factor)
        ):
            return ParameterMismatch(
                FormulaParameter(ParameterKind.OUTPUT, context.oracle.case.outputs[context.output_index], 1.0),
                factor,
                candidate_errors.compute_evidence(),
            )
    return None


def diagnose_node_overflow(context: DiagnosisContext) -> NodeOverflow | None:
    """Return the node whose overflow accounts for most failing elements, or None.

    The model is evaluated again with every value beyond its format's range replaced by an infinity. The first node with
    a positive overflow is named, else the first with any. Always None for an integer output.
    """
    arithmetic_model = context.oracle.arithmetic_model
    interpreter = GraphInterpreter(context.oracle.case, Arithmetic())
    overflows = []
    for index, node in enumerate(interpreter.nodes if context.is_float else ()):
        interpreter.run_node(index)
        for tensor in (interpreter.live_tensors.get(output_name) for output_name in node.outputs):
            if isinstance(tensor, Tensor) and is_float(tensor.dtype) and tensor.dtype.itemsize > 1:
                format_names = (
                    arithmetic_model.get_storage_format(tensor.dtype),
                    arithmetic_model.get_compute_format(tensor.dtype),
                )
                format_name = min(format_names, key=lambda candidate_format: FORMATS[candidate_format].max_finite)
                values = tensor.value.data
                overflow_mask = np.isfinite(values) & (np.abs(values) > FORMATS[format_name].max_finite)
                if overflow_mask.any():
                    tensor.value = replace(tensor.value, data=np.where(overflow_mask, values * np.inf, values))
                    extreme_element = values[overflow_mask][np.abs(values[overflow_mask]).argmax()]
                    overflows.append((node.name or node.op, format_name, float(extreme_element)))
        interpreter.release_tensors(index)
    result = interpreter.get_output(context.oracle.case.outputs[context.output_index]) if overflows else None
    is_violation = context.comparison.get_mask(VIOLATION)
    if not isinstance(result, Tensor) or result.value.shape != context.values.shape or not is_violation.any():
        return None
    is_match = find_matching_failures(context.comparison, round_to_dtype(result.value.data, result.dtype))
    if 2 * np.count_nonzero(is_match & is_violation) <= np.count_nonzero(is_violation):
        return None
    # An attention mask that overflows to −inf is harmless, so a positive overflow is the likelier cause.
    node_name, format_name, extreme_value = min(overflows, key=lambda overflow: overflow[2] < 0)
    return NodeOverflow(
        node_name,
        format_name,
        extreme_value,
        OutputElement.from_comparison(context.comparison, context.comparison.worst_index),
    )


def diagnose_lower_precision(context: DiagnosisContext) -> StatisticalMatch | None:
    """Return an explanation for the first of tf32, float16 and bfloat16 whose budget admits the output, or None.

    The format must be narrower than the declared one and pass `_has_format_evidence`, and the RMS error must be at
    least 1/SIMILARITY_FACTOR² of its noise. Always None for integers, or with fewer than _MIN_ELEMENT_COUNT samples.
    """
    oracle, comparison = context.oracle, context.comparison
    if not context.is_float or comparison.sample_count < _MIN_ELEMENT_COUNT:
        return None
    for format_name in TF32, "float16", "bfloat16":
        is_narrower = FORMATS[format_name].eps > FORMATS[oracle.internal_precision].eps
        is_possible = format_name != TF32 or (can_round_operands(oracle, TF32) and not oracle.arithmetic_model.is_cpu)
        if not is_narrower or not is_possible or not _has_format_evidence(context, format_name):
            continue
        narrow_oracle = oracle.with_arithmetic_model(oracle.arithmetic_model.apply_options(format_name))
        narrow_comparison = compare_with_bounds(narrow_oracle, context.output_index, comparison.observed).comparison
        if narrow_comparison.is_within_bound and narrow_comparison.rms >= 1 / SIMILARITY_FACTOR**2:
            if format_name == TF32:
                name, description = f"{format_name} inputs", "products of operands rounded to tf32"
            else:
                name, description = f"{format_name} inside", f"{format_name} arithmetic at every step"
            return StatisticalMatch(name, description, Discrepancy.from_comparison(comparison), format_name)
    return None


def _has_format_evidence(context: DiagnosisContext, format_name: str) -> bool:
    """Return True if there is evidence that the provider used `format_name`.

    It suffices that a tensor has that type, or that it is the output's `find_narrowest_format`. Otherwise rounding the
    inputs and weights to it must give errors that correlate with the output's, with REJECTION_BITS of evidence. For
    tf32, the output must also be float32 and fit no narrower format.
    """
    if (
        format_name in map(get_dtype_name, context.oracle.trace.dtypes.values())
        or find_narrowest_format(context.values) == format_name
    ):
        return True
    if format_name == TF32 and (find_narrowest_format(context.values) or context.values.dtype != np.float32):
        return False
    rounded = context.oracle.compute_exact_outputs(
        EvaluationOptions(), FaultInjection(input_narrowing=Narrowing(format_name))
    )
    if rounded is None or rounded[context.output_index].shape != context.values.shape:
        return False
    actual_errors, rounding_errors = (
        standardize_errors(context, result) for result in (context.comparison.actual, rounded[context.output_index])
    )
    correlation = float(
        np.nan_to_num(actual_errors @ rounding_errors / np.linalg.norm(actual_errors) / np.linalg.norm(rounding_errors))
    )
    # Unrelated errors with n independent parts correlate this much with probability under exp(−n·correlation²/2).
    sample_count = min(context.comparison.expected.effective_sample_size, actual_errors.size)
    return correlation > 0 and sample_count * correlation**2 / 2 >= REJECTION_BITS * math.log(2)


def _compute_relative_error_and_noise(context: DiagnosisContext) -> tuple[float, float]:
    """Return the norms of the output's error and of its expected noise, each divided by the exact result's norm.

    For floats, only IN_STATISTICS elements count. The results are not finite if the exact norm is 0.
    """
    comparison = context.comparison
    statistics_mask = comparison.get_mask(IN_STATISTICS) if context.is_float else np.ones(comparison.actual.size, bool)
    exact_norm = np.linalg.norm(comparison.exact[statistics_mask] * 1.0)
    error = np.linalg.norm(comparison.actual[statistics_mask] * 1.0 - comparison.exact[statistics_mask])
    return float(error / exact_norm), float(np.linalg.norm(comparison.deviation[statistics_mask]) / exact_norm)


def make_within_noise(context: DiagnosisContext) -> WithinNoise:
    """Return the explanation for a model output whose error is consistent with its rounding noise."""
    return WithinNoise(*_compute_relative_error_and_noise(context), context.oracle.internal_precision, context.is_float)


def make_beyond_noise(context: DiagnosisContext) -> BeyondNoise:
    """Return the explanation for a model output whose error exceeds its rounding noise for no known cause."""
    return BeyondNoise(
        Discrepancy.from_comparison(context.comparison), *_compute_relative_error_and_noise(context), context.is_float
    )
