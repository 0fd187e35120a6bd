"""Evaluation of one node in one arithmetic: operand rounding, the formula, and the formats of the results."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..arithmetic.matrix_units import OperandFormats
from ..case import Case, Node
from ..formats import DTYPES, FORMATS, Array, get_dtype_name, is_float
from ..ops import OPS, MissingFormulaError, get_op_signature
from ..ops.data_movement import DATA_MOVEMENT_OPS
from ..ops.tiling_rules import TILE_ATTRIBUTE_PREFIX
from ..verdicts import Verdict
from .inlining import INLINING_FAILED_OP

MIN_OPSET = 7  # earlier opsets have different broadcasting rules
_ALL_INPUT_INDICES = range(2**31)
_HALF_FORMATS = ("float16", "bfloat16")
_WIDENING_OPS = ("Cast", "CastLike", "DequantizeLinear")


@dataclass(frozen=True)
class AttributeOverride:
    """A replacement value for an attribute, applied to each node of `op` whose value has the repr `old_repr`."""

    op: str
    attribute: str
    old_repr: str  # the `repr` of the value, since lists cannot be hashed
    new_value: Any = None  # None drops it, which leaves ONNX's default


@dataclass(frozen=True)
class TensorScaling:
    """A factor by which the named tensors are multiplied."""

    tensor_names: frozenset[str]
    factor: float


@dataclass(frozen=True)
class EvaluationOptions:
    """Options for evaluating a graph. The default evaluates it as written."""

    variant_name: str | None = None  # ops that have an algorithm variant of this name use it
    use_widest_bound: bool = False  # each op gets the widest budget among its accepted algorithms
    folded_constants: frozenset[str] = frozenset()  # constants that an optimizer has rounded again
    attribute_override: AttributeOverride | None = None
    tensor_scaling: TensorScaling | None = None
    rewrite: Callable[[Case], Case] | None = None  # a fault that changes the graph; the oracle applies it
    unquantized_tensors: frozenset[str] = frozenset()  # a fault: tensors of 8-bit or narrower floats left unrounded
    quantizes_eagerly: bool = False  # a float of 8 bits or fewer is rounded by its producer, and not by its readers


DEFAULT_EVALUATION_OPTIONS = EvaluationOptions()


@dataclass(frozen=True)
class RowCenteredNoise:
    """A model's noise after subtracting each row's mean error, which dominates in logits and would hide the rest."""

    variance: Array
    effective_sample_size: float


@dataclass
class Tensor:
    """A tensor of the graph. Rounding to its type is deferred until a node computes with it.

    So a node that only moves data changes no budget and no emulation.
    """

    value: Value
    dtype: np.dtype
    effective_format: str  # the format whose rounding errors the value already includes
    stored_value: Value | None = field(default=None, repr=False)  # rounded to storage, once a node has read it
    source_format: str | None = None  # the narrow format that it was widened from, by a Cast or a DequantizeLinear
    row_centered_noise: RowCenteredNoise | None = None  # only for a model's output

    def is_finer_than(self, format_name: str) -> bool:
        """Return True if this float tensor is more precise than `format_name`, so rounding to that can change it."""
        return is_float(self.dtype) and FORMATS[self.effective_format].eps < FORMATS[format_name].eps


def get_attributes(node: Node, opset: int) -> dict[str, Any]:
    """Return the attributes of `node`, completed with ONNX's defaults for `opset`."""
    return {**get_op_signature(node.op, opset).defaults, **node.attrs}


def load_graph_tensor(arithmetic: Arithmetic, array: Array, name: str) -> Tensor:
    """Wrap `array`, the graph input or constant `name`, as a Tensor in `arithmetic`."""
    return Tensor(arithmetic.load_tensor(array, name), array.dtype, get_dtype_name(array.dtype))


def _prepare_operand(arithmetic: Arithmetic, tensor: Tensor) -> Value:
    """Return `tensor` as a node's operand: rounded to its storage format, then to the node's internal format.

    The first rounding is cached in `tensor.stored_value`. The result has no `result_range` or `padding_mask`.
    """
    value = tensor.value
    storage_format = arithmetic.arithmetic_model.get_storage_format(tensor.dtype) if is_float(tensor.dtype) else None
    if storage_format and tensor.is_finer_than(storage_format):
        if tensor.stored_value is None:
            if tensor.dtype.itemsize == 1:
                tensor.stored_value = arithmetic.quantize_to_float(value, tensor.dtype)
            else:
                tensor.stored_value = arithmetic.round_for_storage(value, storage_format)
        value = tensor.stored_value
    if (
        storage_format
        and tensor.is_finer_than(arithmetic.internal_precision)
        and FORMATS[storage_format].eps < arithmetic.fmt.eps
    ):
        value = arithmetic.round(value, arithmetic.internal_precision)
    return replace(arithmetic.forward_value(value), dtype=tensor.dtype, result_range=None, padding_mask=None)


def _validate_node(node: Node, opset: int) -> None:
    """Raise if `node` has no formula at `opset`, or has attributes or inputs that its formula does not accept.

    An attribute that ONNX's schema lacks raises ValueError; everything else raises MissingFormulaError.
    """
    if node.op not in OPS and node.op not in DATA_MOVEMENT_OPS:
        raise MissingFormulaError(node.attrs["why"] if node.op == INLINING_FAILED_OP else node.op)
    if opset < MIN_OPSET and {"broadcast", "consumed_inputs", "is_test"} & node.attrs.keys():
        raise MissingFormulaError(f"{node.op} at opset {opset}")
    signature = get_op_signature(node.op, opset)
    extra_attributes = node.attrs.keys() - signature.attributes
    if unknown_attributes := [key for key in extra_attributes if not key.startswith(TILE_ATTRIBUTE_PREFIX)]:
        if signature.is_onnx_schema:
            raise ValueError(f"it has no attribute {min(unknown_attributes)!r} at opset {opset}")
        raise MissingFormulaError(f"the attribute {min(unknown_attributes)} of {node.op}")
    if not signature.is_onnx_schema and any(node.inputs[signature.max_input_count :]):
        raise MissingFormulaError(f"{node.op} with over {signature.max_input_count} inputs")


def _get_compute_dtype(node: Node, inputs: Sequence[Tensor], opset: int) -> np.dtype:
    """Return the dtype that determines the internal format of `node`.

    It is that of the first float input wider than 8 bits. It is float32 if there is none, or if that input is
    float64 and the node's `stash_type` is float32.
    """
    float_dtypes = [x.dtype for x in inputs if is_float(x.dtype) and x.dtype.itemsize > 1]
    if not float_dtypes or (float_dtypes[0].itemsize == 8 and get_attributes(node, opset).get("stash_type") == 1):
        return DTYPES["float32"]
    return float_dtypes[0]


def _get_passthrough_inputs(op: str) -> Container[int]:
    """Return the indices of the inputs whose elements `op` moves or selects without computing with them."""
    if op in DATA_MOVEMENT_OPS:
        return DATA_MOVEMENT_OPS[op].data_inputs
    return _ALL_INPUT_INDICES if OPS[op].is_selection else ()


def _get_original_format(tensor: Tensor) -> str | None:
    """Return the name of the float format of 16 bits or fewer that `tensor` has or was widened from, or None.

    An 8-bit source takes precedence over a 16-bit type. Integers of 8 bits or fewer count as float16, since they fit
    either 16-bit format.
    """
    if not is_float(tensor.dtype):
        return "float16" if tensor.dtype.itemsize == 1 else None
    format_name = get_dtype_name(tensor.dtype)
    if tensor.dtype.itemsize == 1:
        return format_name
    if format_name in _HALF_FORMATS and tensor.source_format in (None, *_HALF_FORMATS):
        return format_name
    return tensor.source_format


def _get_source_format(node: Node, inputs: Sequence[Tensor | None]) -> str | None:
    """Return the format of 16 bits or fewer that the output of `node` was widened from, or None.

    For _WIDENING_OPS it is the original format of the first of `inputs`. A data movement op passes on the
    `source_format` of its data inputs if they all agree. Other ops give None.
    """
    if node.op in _WIDENING_OPS:
        return _get_original_format(inputs[0]) if inputs[0] else None
    if node.op not in DATA_MOVEMENT_OPS:
        return None
    data_inputs = DATA_MOVEMENT_OPS[node.op].data_inputs
    sources = {x.source_format for input_index, x in enumerate(inputs) if x and input_index in data_inputs}
    return sources.pop() if len(sources) == 1 else None


def _get_matrix_unit_format(tensor: Tensor, arithmetic: Arithmetic) -> str | None:
    """Return the format of 16 bits or fewer in which a matrix unit could take the operand `tensor`, or None.

    It is the format that `tensor` has or was widened from, else a 16-bit storage or internal format. Always None for an
    integer `tensor`, or if the node computes in float64.
    """
    if not is_float(tensor.dtype) or arithmetic.internal_precision == "float64":
        return None
    storage_format = arithmetic.arithmetic_model.get_storage_format(tensor.dtype)
    half_formats = (name for name in (storage_format, arithmetic.internal_precision) if name in _HALF_FORMATS)
    return _get_original_format(tensor) or next(half_formats, None)


def compute_node_outputs(
    node: Node, inputs: Sequence[Tensor | None], arithmetic: Arithmetic, options: EvaluationOptions
) -> dict[str, Tensor]:
    """Evaluate `node` on `inputs` in `arithmetic`, and return its output tensors by name.

    This sets the current-node state of `arithmetic`. Raise MissingFormulaError if the node or one of its outputs has no
    formula, and ValueError for an attribute that ONNX's schema lacks.
    """
    _validate_node(node, arithmetic.opset)
    present_inputs = [x for x in inputs if x is not None]
    arithmetic.begin_node(_get_compute_dtype(node, present_inputs, arithmetic.opset), node.op)
    if node.op in OPS and OPS[node.op].is_matrix_product:
        left, right = (_get_matrix_unit_format(tensor, arithmetic) for tensor in (present_inputs * 2)[:2])
        arithmetic.begin_matrix_product(OperandFormats(left, right) if left and right else None)
    arithmetic.output_count = len(node.outputs)
    operands: list[Value | None] = []
    passthrough_formats = []  # of the floats that the node passes on unchanged
    for input_index, tensor in enumerate(inputs):
        if tensor is None:
            operands.append(None)
        elif input_index in _get_passthrough_inputs(node.op):
            operands.append(replace(tensor.value, dtype=tensor.dtype, unrounded_product=None))
            passthrough_formats += [tensor.effective_format] if is_float(tensor.dtype) else []
        else:
            operands.append(_prepare_operand(arithmetic, tensor))
    while operands and operands[-1] is None:
        operands.pop()
    results = _evaluate_formulas(node, operands, arithmetic, options)
    if len(results) < max(i + 1 for i, name in enumerate(node.outputs) if name):
        raise MissingFormulaError(f"all the outputs of {node.op}")
    outputs = {}
    for name, value in zip(node.outputs, results, strict=False):
        dtype = value.dtype or present_inputs[0].dtype
        if passthrough_formats:
            effective_format = min(passthrough_formats, key=lambda format_name: FORMATS[format_name].eps)
        elif node.op in OPS or node.op == "CastLike":
            effective_format = arithmetic.internal_precision
        else:
            effective_format = get_dtype_name(dtype)
        if name in options.unquantized_tensors:
            effective_format = get_dtype_name(dtype)
        elif (
            options.quantizes_eagerly
            and is_float(dtype)
            and dtype.itemsize == 1
            and effective_format != get_dtype_name(dtype)
        ):
            value = arithmetic.quantize_to_float(value, dtype)
            effective_format = get_dtype_name(dtype)
        outputs[name] = Tensor(value, dtype, effective_format, source_format=_get_source_format(node, inputs))
    outputs.pop("", None)
    return outputs


def _evaluate_formulas(
    node: Node, operands: Sequence[Value | None], arithmetic: Arithmetic, options: EvaluationOptions
) -> list[Value]:
    """Return the results of the formula of `node` on `operands`, or of its variant `options.variant_name`.

    With `options.use_widest_bound`, each bound covers all accepted variants that have the same exact result. The
    results are unspecified if an index operand has a nonzero error bound. A compute node's format is recorded in
    `arithmetic`.
    """

    def call_formula(formula: Any, attrs: dict[str, Any]) -> list[Value]:
        """Call `formula` on the node's operands with `attrs`, and return its results as a list."""
        results = formula(arithmetic, *operands, **attrs)
        return [results] if isinstance(results, Value) else list(results)

    if node.op in DATA_MOVEMENT_OPS:
        return call_formula(DATA_MOVEMENT_OPS[node.op].formula, node.attrs)
    arithmetic.record_compute_format(
        arithmetic.arithmetic_model.operands if arithmetic.may_round_operands else arithmetic.internal_precision
    )
    op, attrs = OPS[node.op], get_attributes(node, arithmetic.opset)
    results = call_formula(op.get_formula(options.variant_name), attrs)
    for variant in op.variants if options.use_widest_bound else ():
        if variant.verdict is Verdict.ROUNDING and not variant.changes_exact_result:
            arithmetic.is_optional_algorithm = True
            variant_results = call_formula(variant.formula, attrs)
            if op.is_pointwise and any(x and x.error_bound is not None for x in operands):
                exact_operands = [x and replace(x.without_error(), dtype=x.dtype) for x in operands]
                result_on_exact_inputs = variant.formula(arithmetic, *exact_operands, **attrs)
                variant_results = [_cap_inherited_error(results[0], variant_results[0], result_on_exact_inputs)]
            arithmetic.is_optional_algorithm = False
            results = list(map(_merge_error_bounds, results, variant_results))
    index_operands = [
        x for input_index, x in enumerate(operands) if x and input_index in op.index_inputs and x.is_integer
    ]
    if any(x.error_bound is not None and x.error_bound.any() for x in index_operands):
        return [replace(arithmetic.mark_unspecified(y, True), dtype=y.dtype) for y in results]
    return results


def _cap_inherited_error(baseline: Value, variant: Value, variant_on_exact_inputs: Value) -> Value:
    """Cap the error of the result `variant` at that of `baseline` plus that of `variant_on_exact_inputs`.

    All variants propagate input errors equally, but the bound of one such as eˣ/(1 + eˣ) counts them twice. An integer
    or error-free `variant` is returned unchanged.
    """
    if variant.error_bound is None or variant.error_variance is None or variant.is_integer:
        return variant
    error_bound, error_variance = (
        baseline_error + local_error
        for baseline_error, local_error in zip(baseline.error_terms, variant_on_exact_inputs.error_terms, strict=True)
    )
    return replace(
        variant,
        error_bound=np.fmin(variant.error_bound, error_bound),
        error_variance=np.fmin(variant.error_variance, error_variance),
    )


def _merge_error_bounds(baseline: Value, variant: Value) -> Value:
    """Return `baseline` with the larger error terms of the two, wherever `variant` is finite and bounded.

    `result_range` is cleared, unless `variant` has no error terms.
    """
    if variant.error_bound is None or variant.error_variance is None:
        return baseline
    is_valid = np.isfinite(variant.data) & np.isfinite(baseline.data) & (variant.error_bound < np.inf)
    error_bound = np.maximum(np.where(is_valid, variant.error_bound, 0), baseline.error_terms[0])
    error_variance = np.maximum(np.where(is_valid, variant.error_variance, 0), baseline.error_terms[1])
    return replace(baseline, error_bound=error_bound, error_variance=error_variance, result_range=None)
