"""Make the record of a judged case."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..arithmetic import ArithmeticModel
from ..bounds.comparison import FLUSHED, INEXACT, UNSPECIFIED, VIOLATION, Comparison, compare_output
from ..bounds.expectation import Expectation
from ..bounds.oracle import Oracle
from ..case import Case
from ..formats import Array, flatten_readonly, get_dtype_name, is_float, widen_array
from ..ops import OPS
from ..ops.tiling_rules import make_full_window
from ..providers import Platform
from ..ulp import compute_relative_error
from ..verdict import CaseJudge, Judgement
from ..verdicts import FLAGGED
from . import error_map
from .conversion import check_conversion
from .extra_columns import ConversionErrorDetails
from .output_bounds import compute_output_bounds
from .record import BoundStatistics, CaseMetadata, Record, is_model_layer
from .summary import Summary, summarize_errors

_MAX_ATTRIBUTE_FEATURES = 12


def make_case_metadata(
    case: Case, oracle: Oracle | None, outputs: Sequence[Array] = (), output_name: str | None = None
) -> CaseMetadata:
    """Return the metadata of `case` for the output `output_name`, by default the first that `oracle` covers.

    If `oracle` is None or does not cover that output, the dtype is that of the provider's output in `outputs`, or else
    of the first constant or input, and the precision, length and shape are None.
    """
    output_name = output_name or next(
        iter(oracle.case.outputs if oracle and oracle.baseline_bounds else case.outputs), ""
    )
    if oracle is None or output_name not in oracle.case.outputs:
        tensor = dict(zip(case.outputs, outputs, strict=False)).get(
            output_name, next(iter(case.tensors.values()), None)
        )
        return CaseMetadata.from_case(case, "" if tensor is None else get_dtype_name(tensor.dtype), output_name)
    expected = oracle.baseline_bounds[oracle.case.outputs.index(output_name)]
    reduction_length = oracle.graph_statistics.reduction_length
    return CaseMetadata.from_case(
        case,
        get_dtype_name(expected.dtype),
        output_name,
        precision=oracle.internal_precision,
        length=reduction_length,
        shape=expected.shape,
    )


def build_record(
    judge: CaseJudge,
    oracle: Oracle | None,
    platform: Platform,
    arithmetic_model: ArithmeticModel,
    judgement: Judgement,
    outputs: Sequence[Array],
    output_name: str | None = None,
) -> Record:
    """Return the result record of `judge.case`, with the verdict and the error statistics from `judgement`.

    The statistics are those of `output_name`; if it is None, of the flagged output, or else of the first. The maximum
    error ratio and the flag counts cover all outputs. The record has no statistics if `oracle` is None, the selected
    output was not compared, or the case has `known_output_masks`. Binade bounds and conversion details are added only
    if the case has a dataset and is not a model's layer.
    """
    case = judge.case
    is_flagged = judgement.verdict in FLAGGED
    requested_name = output_name
    output_index = judgement.output_index if is_flagged or output_name else 0
    if oracle and output_index in judgement.comparisons:
        output_name = oracle.case.outputs[output_index]
    metadata = replace(make_case_metadata(case, oracle, outputs, output_name), traits=extract_case_features(case))
    record = Record(
        metadata, platform, arithmetic_model, judgement.explanation, suggested_option=judgement.suggested_option
    )
    if oracle is None or output_index not in judgement.comparisons or case.known_output_masks:
        return record
    comparison = judgement.comparisons[output_index]
    all_comparisons = judgement.comparisons.values()
    # The statistics are in the oracle's own units, so that they compare between providers and releases.
    baseline_expectation = oracle.baseline_bounds[output_index]
    baseline_comparison = (
        comparison
        if comparison.expected is baseline_expectation
        else compare_output(comparison.observed, baseline_expectation)
    )
    bound_statistics = BoundStatistics(
        over_budget=max(map(compute_max_error_ratio, all_comparisons)),
        rms=None if case.selected else baseline_comparison.rms,
        bias=None if case.selected else baseline_comparison.bias,
        outside=sum(output_comparison.count_flagged(VIOLATION) for output_comparison in all_comparisons),
        flushed=sum(output_comparison.count_flagged(FLUSHED) for output_comparison in all_comparisons),
        open=sum(output_comparison.count_flagged(UNSPECIFIED) for output_comparison in all_comparisons),
        error_map=_build_error_map(comparison) if case.options.explain_correct_results or is_flagged else None,
    )
    record = replace(
        record, summary=summarize_comparison(case, comparison, baseline_expectation), bound_statistics=bound_statistics
    )
    if not case.dataset or is_model_layer(case):
        return record
    if case.original_case:
        record = replace(record, details=(check_conversion(judge, oracle, requested_name),))
    original_output = judge.original_exact_outputs.get(output_name or "")
    if (
        original_output is None
        or original_output.shape != baseline_expectation.shape
        or not is_float(baseline_expectation.dtype)
    ):
        return replace(record, binade_bounds=compute_output_bounds(oracle, output_index))
    values, exact = comparison.observed.values * 1.0, baseline_expectation.exact * 1.0
    conversion_errors = ConversionErrorDetails(
        from_original=compute_relative_error(values, original_output * 1.0),
        conversion_error=compute_relative_error(exact, original_output * 1.0),
        from_exact=compute_relative_error(values, exact),
    )
    binade_bounds = compute_output_bounds(oracle, output_index, original_output)
    return replace(record, binade_bounds=binade_bounds, details=(*record.details, conversion_errors))


def summarize_comparison(case: Case, comparison: Comparison, baseline_expectation: Expectation) -> Summary:
    """Return the error summary of `comparison`, one output of `case`, without unspecified and padding elements.

    Errors are measured from the values of `baseline_expectation`, whichever reference the verdict used.
    """
    node = case.nodes[0] if len(case.nodes) == 1 and case.nodes[0].op in OPS else None
    operands = [case.tensors[name] for name in node.inputs if name] if node else []
    is_float_output = is_float(baseline_expectation.dtype)
    budget = flatten_readonly(comparison.expected.bound) if is_float_output else comparison.budget
    # Other inputs may land on a tie, even if these did not.
    if baseline_expectation.result_range and not is_float_output:
        budget = np.maximum(budget, 1)
    exact = comparison.exact if baseline_expectation.ranked else flatten_readonly(baseline_expectation.exact)
    arrays = [flatten_readonly(comparison.observed.values), comparison.actual, exact, budget]
    if node and OPS[node.op].is_unary and is_float(operands[0].dtype):
        arrays.append(flatten_readonly(widen_array(operands[0])))
    judged_mask = ~comparison.get_mask(UNSPECIFIED)
    if baseline_expectation.padding_mask is not None:
        judged_mask = judged_mask & ~flatten_readonly(baseline_expectation.padding_mask)
    judged_indices = None if judged_mask.all() else np.flatnonzero(judged_mask)
    summary = summarize_errors(*(array if judged_indices is None else array[judged_indices] for array in arrays))
    if not summary.elements:
        return summary
    index = int(summary.worst_index if judged_indices is None else judged_indices[summary.worst_index])
    inputs = _get_element_inputs(node.op, operands, baseline_expectation.shape, index) if node else None
    return replace(summary, worst_index=index, worst_inputs=inputs, cancels=comparison.expected.has_cancellation)


def _get_element_inputs(op: str, operands: Sequence[Array], shape: tuple[int, ...], index: int) -> list[float] | None:
    """Return the value of each of `operands` that goes into the output element at flat `index` of `shape`.

    Return None unless `op` is pointwise or BatchNormalization.
    """
    coordinates = np.unravel_index(index, shape)
    if op == "BatchNormalization" and len(shape) > 1 and operands[0].shape == shape:
        return [float(operands[0][coordinates]), *(float(x[coordinates[1 : 1 + x.ndim]]) for x in operands[1:])]
    if OPS[op].is_pointwise:
        return [float(x[coordinates] if x.shape == shape else np.broadcast_to(x, shape)[coordinates]) for x in operands]
    return None


def compute_max_error_ratio(comparison: Comparison) -> float:
    """Return the largest error-to-bound ratio among the elements of `comparison` that are not correctly rounded.

    A correctly rounded element can use its whole bound without indicating any error in the provider. NaN ratios are
    ignored, and the result is 0 if no element remains.
    """
    return float(np.fmax.reduce(comparison.error_ratio * comparison.get_mask(INEXACT), initial=0))


def _build_error_map(comparison: Comparison) -> Array:
    """Return the encoded error map of `comparison`; an empty array for an empty output."""
    shape = comparison.expected.shape
    if not comparison.error_ratio.size:
        return np.zeros(0, np.int8)
    return error_map.encode_error_map(
        error_map.compute_cell_maxima(comparison.error_ratio, make_full_window(shape), shape)
    )


def extract_case_features(case: Case) -> list[str]:
    """Return short descriptions of the features of a one-node `case` (opset, attributes, dtypes, shape).

    Findings use them to determine what failing cases have in common. On a tie the earlier feature is reported,
    so the more specific ones come first. Return an empty list for any other case. At most `_MAX_ATTRIBUTE_FEATURES`
    attributes are described.
    """
    if len(case.nodes) != 1 or not case.tensors:
        return []
    node, tensors = case.nodes[0], case.tensors
    operands = {name: tensors[name] for name in node.inputs if name in tensors}
    shape = next(iter(operands.values())).shape if operands else ()
    dtype_names = [get_dtype_name(x.dtype) for x in operands.values()]
    features = [f"opset {case.opset}"]
    if 0 in shape:
        features.append("an empty input")
    attribute_features = [
        f"{key}={value}" for key, value in node.attrs.items() if isinstance(value, int | float | str | list)
    ]
    features += attribute_features[:_MAX_ATTRIBUTE_FEATURES]
    if "Linear" in node.op:
        features += [f"per-axis {name}" for name, x in operands.items() if "scale" in name and x.size > 1]
    features += dict.fromkeys(f"{name} input" for name in dtype_names)
    if any(name.endswith("int4") for name in dtype_names):
        features.append("4-bit input")
    features.append(f"rank {len(shape)}")
    for name, lengths in ("channel count", shape[1:2]), ("last axis", shape[-1:]):
        for n in lengths:
            features.append(f"odd {name}" if n % 2 else f"even {name}")
            features.append(f"{name} not a multiple of 4" if n % 4 else f"{name} a multiple of 4")
            features.append(f"{name} of 1" if n == 1 else f"{name} above 1")
    if len(operands) > 1:
        features.append("constant parameters" if case.constants else "parameters as inputs")
    return features
