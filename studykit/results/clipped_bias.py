"""Find the biases of a quantized model that do not fit their integer type, by comparison with its original's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic import Arithmetic
from ..case import Case, Node
from ..formats import Array, get_integer_range, widen_array
from ..graph import GraphInterpreter, Tensor
from ..graph.topological_sort import get_input_names, remove_dead_nodes, sort_topologically
from ..ulp import compute_relative_error

_BIASED_OPS = ("Conv", "ConvTranspose", "Gemm", "InstanceNormalization", "LayerNormalization")
_BIAS_INDEX = 2  # among the inputs of each of those ops
_PRODUCT_OPS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "QLinearMatMul", "QGemm", "QLinearConv")
_CONVERSION_OPS = ("QuantizeLinear", "DequantizeLinear")
_QLINEAR_BIAS_INDICES = {"QLinearConv": 8, "QGemm": 6}  # the scale of these is the product of inputs 1 and 4
# A smaller loss, as a fraction of the largest element of the bias, is one that rounding the bias to 8 bits makes too.
_MIN_LOST_FRACTION = 2**-8
_SCALE_TOLERANCE = 2**-7  # relative; the epsilon of bfloat16, the least precise type of a scale
# Calibration puts the two extremes of a narrower tensor at its limits, so only other codes identify its original.
_MIN_INTERIOR_CODE_COUNT = 2


@dataclass(frozen=True)
class ClippedBias:
    """A quantized bias with elements whose original values lie outside the range that its scale gives its type."""

    name: str  # in the quantized model
    original_name: str
    dtype: np.dtype
    clipped_count: int
    element_count: int
    # These are of the element that loses most.
    scale: float
    value: float
    original_value: float


@dataclass(frozen=True)
class _FloatBias:
    """A bias of the original model, flattened."""

    name: str
    values: Array
    gemm_beta: float


@dataclass(frozen=True)
class _BiasInput:
    """The input of a node that takes the codes of a bias, and the tensors that dequantize them."""

    node: Node
    index: int
    scale_names: Sequence[str]  # their product is the scale
    zero_point_name: str = ""


@dataclass(frozen=True)
class _QuantizedBias:
    """The codes of a bias, with the scale and the zero point of each. All are flattened, and `shape` is the codes'."""

    source: _BiasInput
    shape: tuple[int, ...]
    codes: Array
    scales: Array
    zero_points: Array

    @property
    def values(self) -> Array:
        """The dequantized values."""
        return np.asarray((self.codes - self.zero_points) * self.scales)


@dataclass(frozen=True)
class _Clipping:
    """A clipped bias, with the real-valued codes that would give the original's values."""

    bias: ClippedBias
    source: _BiasInput
    unclipped_codes: Array


def find_clipped_biases(quantized: Case, original: Case) -> dict[str, tuple[ClippedBias, ...]]:
    """Return the clipped biases of `quantized`, the largest loss first, for each output that the clipping harms.

    It harms an output if undoing it brings the exact result nearer to that of `original`, or if either has no
    reference. So a clipped negative bias of a channel that a Relu always zeroes is not reported. The graphs are
    evaluated only if a bias is clipped.
    """
    saturated_biases = list(_generate_saturated_biases(quantized))
    float_biases = list(_generate_float_biases(original)) if saturated_biases else []
    clippings = [clipping for bias in saturated_biases if (clipping := _find_clipping(bias, float_biases))]
    if not clippings:
        return {}
    biases = list(dict.fromkeys(clipping.bias for clipping in clippings))
    biases.sort(key=lambda bias: abs(bias.original_value - bias.value), reverse=True)
    outputs = map(_compute_exact_outputs, (original, quantized, _undo_clipping(quantized, clippings)))
    return {
        name: tuple(biases)
        for name, expected, clipped, unclipped in zip(quantized.outputs, *outputs, strict=True)
        if _is_harmed(expected, clipped, unclipped)
    }


def _get_op_type(node: Node) -> str:
    """Return the op of `node` without its domain."""
    return node.op.rpartition(".")[2]


def _get_input_name(node: Node, index: int) -> str:
    """Return the name of input `index` of `node`, or "" if it is omitted."""
    return node.inputs[index] if index < len(node.inputs) else ""


def _find_product_names(case: Case) -> set[str]:
    """Return the tensors of `case` that hold the result of a matrix product or a convolution, quantized or not."""
    names = set()
    for node in sort_topologically(case):
        op_type = _get_op_type(node)
        if op_type in _PRODUCT_OPS or (op_type in _CONVERSION_OPS and node.inputs[0] in names):
            names.add(node.outputs[0])
    return names


def _list_bias_names(node: Node, product_names: set[str]) -> list[str]:
    """Return the inputs of the float op `node` that are biases if constant. An Add must add to one of `product_names`."""
    if node.op == "Add":
        return list(node.inputs) if product_names.intersection(node.inputs) else []
    return list(node.inputs[_BIAS_INDEX : _BIAS_INDEX + 1]) if node.op in _BIASED_OPS else []


class _ConstantFolder:
    """Computes the tensors of a case that depend on no input, such as a Cast of a Constant node."""

    def __init__(self, case: Case) -> None:
        """Find the constant tensors of `case`."""
        self.case = case
        self.nodes = sort_topologically(case)
        self.constant_names = set(case.constants)
        for node in self.nodes:
            if self.constant_names.issuperset(filter(None, get_input_names(node))):
                self.constant_names.update(filter(None, node.outputs))

    def compute_constant(self, name: str) -> Array | None:
        """Return the tensor `name`, or None if it depends on an input or on an op without a formula."""
        if name not in self.constant_names:
            return None
        if name in self.case.constants:
            return self.case.constants[name]
        nodes = remove_dead_nodes(self.nodes, [name])
        read_names = {input_name for node in nodes for input_name in get_input_names(node)}
        constants = {key: self.case.constants[key] for key in read_names & self.case.constants.keys()}
        subgraph = Case(name, nodes, {}, [name], constants, self.case.opset)
        (output,) = GraphInterpreter(subgraph, Arithmetic()).run()
        return output.value.data.astype(output.dtype) if isinstance(output, Tensor) else None


def _generate_float_biases(original: Case) -> Iterator[_FloatBias]:
    """Yield the constant biases of `original`."""
    constant_folder = _ConstantFolder(original)
    product_names = _find_product_names(original)
    for node in original.nodes:
        for name in _list_bias_names(node, product_names):
            values = constant_folder.compute_constant(name)
            if values is not None:
                yield _FloatBias(name, widen_array(values).ravel(), node.attrs.get("beta", 1.0))


def _generate_bias_inputs(quantized: Case) -> Iterator[_BiasInput]:
    """Yield the node inputs of `quantized`, in QDQ or QLinear form, that take the codes of a bias if they are constant."""
    product_names = _find_product_names(quantized)
    bias_names = {name for node in quantized.nodes for name in _list_bias_names(node, product_names)}
    for node in quantized.nodes:
        op_type = _get_op_type(node)
        if op_type == "DequantizeLinear" and node.outputs[0] in bias_names:
            yield _BiasInput(node, 0, node.inputs[1:2], _get_input_name(node, 2))
        elif op_type == "QLinearAdd" and product_names.intersection(node.inputs):
            yield _BiasInput(node, 0, node.inputs[1:2], _get_input_name(node, 2))
            yield _BiasInput(node, 3, node.inputs[4:5], _get_input_name(node, 5))
        elif op_type in _QLINEAR_BIAS_INDICES:
            yield _BiasInput(node, _QLINEAR_BIAS_INDICES[op_type], [node.inputs[1], node.inputs[4]])


def _get_limit_mask(codes: Array) -> Array:
    """Return a mask of the `codes` at either end of their type's range, or of its symmetric part."""
    low, high = get_integer_range(codes.dtype)
    return np.asarray((codes <= low + 1) | (codes == high))


def _generate_saturated_biases(quantized: Case) -> Iterator[_QuantizedBias]:
    """Yield the biases of `quantized` that have a code at a limit, and constant scales per tensor or per element."""
    constant_folder = _ConstantFolder(quantized)
    for source in _generate_bias_inputs(quantized):
        codes = constant_folder.compute_constant(_get_input_name(source.node, source.index))
        if codes is None or codes.dtype.kind not in "iu" or not _get_limit_mask(codes).any():
            continue
        arrays = [constant_folder.compute_constant(name) for name in source.scale_names]
        arrays.append(
            constant_folder.compute_constant(source.zero_point_name) if source.zero_point_name else np.zeros(1)
        )
        parameters = [
            np.broadcast_to(array.astype(float).ravel(), codes.size)
            for array in arrays
            if array is not None and array.size in (1, codes.size)
        ]
        if len(parameters) < len(arrays):
            continue
        *scale_factors, zero_points = parameters
        scales = np.prod(scale_factors, axis=0) * source.node.attrs.get("alpha", 1.0)  # QGemm scales its bias too
        yield _QuantizedBias(source, codes.shape, codes.ravel(), scales, zero_points)


def _find_clipping(bias: _QuantizedBias, float_biases: Sequence[_FloatBias]) -> _Clipping | None:
    """Return how `bias` is clipped, or None if it is not, or if its original is not among `float_biases`.

    Quantizers rename tensors, so the original is identified by its values: each must give its code or, where that is at
    a limit, exceed the range. Among several such, one that needs no clipping is preferred, and then one whose name is
    part of the name of `bias`.
    """
    limit_mask = _get_limit_mask(bias.codes)
    if bias.codes.itemsize < np.dtype(np.int32).itemsize and np.count_nonzero(~limit_mask) < _MIN_INTERIOR_CODE_COUNT:
        return None
    name = bias.source.node.inputs[bias.source.index]
    low, high = ((limit - bias.zero_points) * bias.scales for limit in get_integer_range(bias.codes.dtype))
    clippings = []
    for float_bias in float_biases:
        if float_bias.values.size != bias.codes.size:
            continue
        has_folded_beta = _get_op_type(bias.source.node) == "QGemm"
        expected = float_bias.values * (float_bias.gemm_beta if has_folded_beta else 1.0)
        losses = np.abs(expected - bias.values)
        differs = ~(losses <= np.abs(bias.scales) + _SCALE_TOLERANCE * np.abs(expected))
        is_clipped = differs & limit_mask & ((expected < low) | (expected > high))
        if np.any(differs & ~is_clipped):
            continue
        if not np.any(is_clipped & (losses > _MIN_LOST_FRACTION * np.abs(expected).max())):
            return None
        worst_index = np.argmax(losses * is_clipped)
        clipped_bias = ClippedBias(
            name,
            float_bias.name,
            bias.codes.dtype,
            clipped_count=int(is_clipped.sum()),
            element_count=bias.codes.size,
            scale=float(bias.scales[worst_index]),
            value=float(bias.values[worst_index]),
            original_value=float(expected[worst_index]),
        )
        with np.errstate(all="ignore"):  # a scale may have underflowed to zero
            unclipped_codes = np.where(is_clipped, expected / bias.scales + bias.zero_points, bias.codes)
        clippings.append(_Clipping(clipped_bias, bias.source, unclipped_codes.reshape(bias.shape)))
    return max(clippings, key=lambda clipping: _score_name_match(clipping.bias), default=None)


def _score_name_match(bias: ClippedBias) -> int:
    """Return the length of the original's name if the quantized name of `bias` contains it, or else 0."""
    return len(bias.original_name) if bias.original_name in bias.name else 0


def _undo_clipping(quantized: Case, clippings: Sequence[_Clipping]) -> Case:
    """Return `quantized` with the real-valued codes of `clippings`. Only the exact arithmetic can evaluate it."""
    constants = dict(quantized.constants)
    input_names = {id(node): list(node.inputs) for node in quantized.nodes}
    for index, clipping in enumerate(clippings):
        name = f"{clipping.bias.name} (unclipped {index})"
        constants[name] = clipping.unclipped_codes
        input_names[id(clipping.source.node)][clipping.source.index] = name
    nodes = [replace(node, inputs=input_names[id(node)]) for node in quantized.nodes]
    return replace(quantized, nodes=nodes, constants=constants, source_model=None)


def _compute_exact_outputs(case: Case) -> list[Array | None]:
    """Return the exact outputs of `case` in float64, with None for each that has no reference."""
    outputs = GraphInterpreter(case, Arithmetic()).run()
    return [output.value.data.astype(float) if isinstance(output, Tensor) else None for output in outputs]


def _is_harmed(expected: Array | None, clipped: Array | None, unclipped: Array | None) -> bool:
    """Return True unless the output `clipped` is known to be at least as near to `expected` as `unclipped` is."""
    if expected is None or clipped is None or unclipped is None or expected.shape != clipped.shape:
        return True
    if np.array_equal(clipped, unclipped, equal_nan=True):
        return False
    return not compute_relative_error(clipped, expected) <= compute_relative_error(unclipped, expected)
