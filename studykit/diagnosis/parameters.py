"""The numeric parameters that a kernel can get wrong, and the direction in which each changes the output."""

import math
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum

import numpy as np

from ..bounds.comparison import IN_STATISTICS
from ..formats import Array, is_float, widen_array
from ..graph import AttributeOverride, EvaluationOptions, TensorScaling
from ..graph.node_evaluation import get_attributes
from ..ops import OPS
from .context import DiagnosisContext
from .fault_catalogue import MAX_OP_INPUT_COUNT
from .thresholds import SIMILARITY_FACTOR

FINITE_DIFFERENCE_STEP = 1e-4  # relative; its square is under float32's eps, and it is far above float64's


class ParameterKind(Enum):
    """Where a formula parameter comes from."""

    ATTRIBUTE = "attribute"
    CONSTANT = "constant"
    INPUT = "input"
    OUTPUT = "output"


@dataclass(frozen=True)
class FormulaParameter:
    """A real attribute, a scalar of the graph, or a factor of 1 on one of its first inputs or on its output."""

    kind: ParameterKind
    name: str
    value: float
    op: str = ""  # of an attribute
    tensor_names: frozenset[str] = frozenset()  # for the other kinds
    declared_value: float | None = None  # an attribute as the node has it; None or 0 where the op implies its value

    def make_options(self, value: float) -> EvaluationOptions:
        """Return the evaluation options that replace this parameter's value with `value`."""
        if self.kind is ParameterKind.ATTRIBUTE:
            return EvaluationOptions(
                attribute_override=AttributeOverride(self.op, self.name, repr(self.declared_value), value)
            )
        return EvaluationOptions(tensor_scaling=TensorScaling(self.tensor_names, value / self.value))


def list_parameters(context: DiagnosisContext) -> list[FormulaParameter]:
    """Return the parameters of the case in `context` that a kernel could get wrong.

    In order, they are the float attributes, the finite nonzero float scalars (the first tensor with each value), a
    factor on the output, and a factor on each of the first MAX_OP_INPUT_COUNT non-scalar float inputs and constants. An
    attribute stands for all nodes with the same op and value, as a kernel's mistake would affect them all.
    """
    case, trace = context.oracle.case, context.oracle.trace
    parameters = []
    for node in (node for node in case.nodes if node.op in OPS):
        declared_attributes = get_attributes(node, case.opset)
        get_implied_attributes = OPS[node.op].implied_attributes
        shapes = [trace.shapes.get(name, ()) for name in node.inputs]
        attributes = declared_attributes
        if get_implied_attributes and node.outputs[0] in trace.shapes:
            attributes = declared_attributes | get_implied_attributes(shapes, declared_attributes)
        for key, value in attributes.items():
            if isinstance(value, float):
                parameters.append(
                    FormulaParameter(
                        ParameterKind.ATTRIBUTE, key, value, node.op, declared_value=declared_attributes.get(key)
                    )
                )
    scalars = defaultdict(list)
    for name, values in trace.small_values.items():
        if values.size == 1 and is_float(trace.dtypes[name]) and 0 < abs(values.item()) < np.inf:
            scalars[values.item()].append(name)
    for value, (name, *_) in scalars.items():
        if name not in case.outputs:
            parameters.append(FormulaParameter(ParameterKind.CONSTANT, name, value, tensor_names=frozenset([name])))
    output_name = case.outputs[context.output_index]
    parameters.append(FormulaParameter(ParameterKind.OUTPUT, output_name, 1.0, tensor_names=frozenset([output_name])))
    input_names = [
        name for name, tensor in (case.inputs | case.constants).items() if is_float(tensor.dtype) and tensor.size > 1
    ]
    for name in input_names[:MAX_OP_INPUT_COUNT]:
        parameters.append(FormulaParameter(ParameterKind.INPUT, name, 1.0, tensor_names=frozenset([name])))
    return list(dict.fromkeys(parameters))


def standardize_errors(context: DiagnosisContext, result: Array) -> Array:
    """Return `result` minus the exact result, in standard deviations, for the elements in the statistical tests.

    NaN and infinite errors become 0.
    """
    comparison = context.comparison
    statistics_mask = comparison.get_mask(IN_STATISTICS)
    errors = result.ravel()[statistics_mask].astype(np.float64) - comparison.exact[statistics_mask]
    return np.nan_to_num(errors / comparison.deviation[statistics_mask], posinf=0, neginf=0)


def compute_output_shift(context: DiagnosisContext, parameter: FormulaParameter, value: float) -> Array | None:
    """Return the standardized change of the output if `parameter` had `value`, or None if that is invalid."""
    results = context.oracle.compute_exact_outputs(parameter.make_options(value))
    if results is None or results[context.output_index].shape != context.values.shape:
        return None
    return standardize_errors(context, results[context.output_index])


def compute_output_slope(
    context: DiagnosisContext, parameter: FormulaParameter, value: float, current_shift: Array | float = 0.0
) -> Array | None:
    """Return the forward-difference derivative of `compute_output_shift` with respect to `parameter` at `value`.

    `current_shift` must be that function's result at `value`. Return None if the evaluation fails.
    """
    step = FINITE_DIFFERENCE_STEP * (abs(value) or FINITE_DIFFERENCE_STEP)
    next_shift = compute_output_shift(context, parameter, value + step)
    return None if next_shift is None else (next_shift - current_shift) / step


def compute_residual_fractions(context: DiagnosisContext, errors: list[Array]) -> list[float]:
    """For each vector in `errors`, return the fraction of its norm that no change of the parameters accounts for.

    All fractions are 1 if no parameter has a finite nonzero slope; otherwise a zero vector gives 0.
    """
    slopes = [compute_output_slope(context, parameter, parameter.value) for parameter in list_parameters(context)]
    directions = [
        slope / np.linalg.norm(slope) for slope in slopes if slope is not None and 0 < np.linalg.norm(slope) < np.inf
    ]
    if not directions:
        return [1.0 for _ in errors]
    basis, targets = np.transpose(directions), np.transpose(errors)
    # Slopes that differ only by the error of a finite difference are one direction.
    residuals = targets - basis @ np.linalg.lstsq(basis, targets, rcond=10 * FINITE_DIFFERENCE_STEP)[0]
    return np.nan_to_num(np.linalg.norm(residuals, axis=0) / np.linalg.norm(targets, axis=0)).tolist()


def is_as_unstructured_as(context: DiagnosisContext, emulated: Array) -> bool:
    """Return True unless parameter changes account for the output's error far better than for that of `emulated`.

    The output's fraction from `compute_residual_fractions` must be at least 1/√SIMILARITY_FACTOR of that of `emulated`.
    If it is smaller, the two errors are of different kinds.
    """
    actual_fraction, emulated_fraction = compute_residual_fractions(
        context, [standardize_errors(context, widen_array(result)) for result in (context.values, emulated)]
    )
    return actual_fraction >= emulated_fraction / math.sqrt(SIMILARITY_FACTOR)
