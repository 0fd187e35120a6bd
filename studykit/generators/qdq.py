"""Pairs of a float graph and its QDQ form, for the three-way accuracy study."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic import Arithmetic
from ..case import Case, CaseOptions, Node
from ..errors import InputError
from ..formats import DTYPES, Array, get_dtype_name, get_integer_range, is_float, widen_array
from ..graph import evaluate_graph
from ..ops import Op
from .study_cases import generate_grid_points

QUANTIZED_DTYPES = ("uint8", "int8", "uint16")
# The ops whose second input is weights, with the axis of their output channels.
_WEIGHT_CHANNEL_AXES = {"Conv": 0, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1}


@dataclass
class QdqPair:
    """A float case, its QDQ form, and each output's quantization step and range."""

    float_case: Case
    quantized_case: Case
    steps: Sequence[Array]
    ranges: Sequence[Array]

    @classmethod
    def from_cases(cls, float_case: Case, quantized_case: Case) -> "QdqPair":
        """Return the pair, reading each output's quantization from the DequantizeLinear node that produces it.

        Raise `InputError` if an output has no such node with a known scale, or is quantized to a float type.
        """
        steps, ranges = [], []
        for index, name in enumerate(quantized_case.outputs):
            node = next((node for node in quantized_case.nodes if name in node.outputs), None)
            if (
                not node
                or node.op.rpartition(".")[2] != "DequantizeLinear"
                or node.inputs[1] not in quantized_case.tensors
            ):
                raise InputError(
                    f"{quantized_case.name}: the output {name!r} is not from a DequantizeLinear with a constant scale"
                )
            step = widen_array(quantized_case.tensors[node.inputs[1]])
            if step.size > 1:
                rank = evaluate_graph(float_case, Arithmetic())[index].value.ndim
                step = step.reshape([-1 if axis == node.attrs.get("axis", 1) % rank else 1 for axis in range(rank)])
            zero_point = quantized_case.tensors.get(node.inputs[2]) if len(node.inputs) > 2 else None
            quantized_dtype = DTYPES["uint8"] if zero_point is None else zero_point.dtype
            if is_float(quantized_dtype):
                raise InputError(
                    f"{quantized_case.name}: the output {name!r} is quantized to {get_dtype_name(quantized_dtype)}, "
                    "and onnxruntime's rule needs an integer type; judge this model with `studykit check`"
                )
            low, high = get_integer_range(quantized_dtype)
            steps.append(step)
            ranges.append(step * (high - low))
        return cls(float_case, quantized_case, steps, ranges)


def generate_qdq_pairs(
    op: Op, quantized_dtype: str, per_channel: bool, sample_count: int, seed: int, domain: str | None
) -> Iterator[QdqPair]:
    """Yield `sample_count` (float, quantized) pairs per configuration of `op`, each calibrated on its own tensors.

    Only the first two configurations with `core` set and no axis over 1024 are used. `per_channel` gives weights one
    scale per output channel, and a `domain` of None means the op's first. Raise `InputError` if `op` is not a float op.
    """
    if (
        not op.grid
        or op.grid[0].types
        or not op.select_opset("float32")
        or op.name in ("Cast", "DynamicQuantizeLinear")
    ):
        raise InputError(f"{op.name} is not a float op, so it has no QDQ form")
    core_configs = [
        config for config in op.grid if config.core and max(max(shape or [1]) for shape in config.shapes) <= 1024
    ]
    configs = [replace(config, constant=not op.is_pointwise) for config in core_configs[:2]]
    is_per_channel = per_channel and op.name in _WEIGHT_CHANNEL_AXES
    for point in generate_grid_points(op, ["float32"], configs):
        for index in range(sample_count):
            float_case = point.draw_case(domain or op.domains[0], seed, index)
            float_case = replace(float_case, opset=max(float_case.opset, 21), options=CaseOptions(optimize_graph=True))
            yield QdqPair.from_cases(float_case, quantize_case(float_case, DTYPES[quantized_dtype], is_per_channel))


def _compute_quantization_parameters(values: Array, quantized_dtype: np.dtype, axis: int | None) -> tuple[Array, Array]:
    """Return the (scale, zero point) in `quantized_dtype` that cover `values` and zero.

    If `axis` is None there is one asymmetric pair; otherwise one scale per index of `axis`, with zero points of 0.
    Non-finite values are ignored. The scale is 1 for an all-zero range, and is clipped to [1e-30, 1e30].
    """
    finite_values = np.where(np.isfinite(values), values, 0)
    reduced_axes = None if axis is None else tuple(i for i in range(values.ndim) if i != axis)
    minimum = finite_values.min(reduced_axes, initial=0)
    maximum = finite_values.max(reduced_axes, initial=0)
    low, high = get_integer_range(quantized_dtype)
    step = (maximum - minimum) / (high - low) if axis is None else np.maximum(maximum, -minimum) / high
    scale = np.clip(np.where(step > 0, step, 1), 1e-30, 1e30).astype(np.float32)
    zero_point = np.clip(np.rint(low - minimum / scale), low, high) if axis is None else np.zeros(scale.shape)
    return np.asarray(scale), np.asarray(zero_point).astype(quantized_dtype)


def quantize_case(float_case: Case, quantized_dtype: np.dtype, per_channel: bool) -> Case:
    """Return the one-node `float_case` with QuantizeLinear and DequantizeLinear nodes, as onnxruntime's quantizer does.

    Inputs and the output use `quantized_dtype`. Weights are stored in 8 bits, with a scale per output channel if
    `per_channel`, and the bias of a convolution or product in int32.
    """
    (node,) = float_case.nodes
    nodes = []
    constants = dict[str, Array]()
    scales = list[Array]()

    def add_qdq_nodes(source: str, target: str, values: Array) -> None:
        """Add QuantizeLinear and DequantizeLinear from `source` to `target`, calibrated on `values`."""
        names = [f"{target}_scale", f"{target}_zero"]
        constants.update(zip(names, _compute_quantization_parameters(values, quantized_dtype, None), strict=True))
        nodes.append(Node("QuantizeLinear", [source, *names], [f"{target}_q"]))
        nodes.append(Node("DequantizeLinear", [f"{target}_q", *names], [target]))

    def add_quantized_constant(target: str, values: Array, scale: Array, zero_point: Array, axis: int | None) -> None:
        """Store `values` as a quantized constant, and add the DequantizeLinear node that yields `target`."""
        shape = [-1 if i == axis else 1 for i in range(values.ndim)]
        steps = np.rint(values / scale.reshape(shape)) + zero_point.reshape(shape)
        names = [f"{target}_q", f"{target}_scale", f"{target}_zero"]
        quantized_values = np.asarray(np.clip(steps, *get_integer_range(zero_point.dtype))).astype(zero_point.dtype)
        constants.update(zip(names, (quantized_values, scale, zero_point), strict=True))
        nodes.append(Node("DequantizeLinear", names, [target], {} if axis is None else {"axis": axis}))

    inputs = []
    for input_index, name in enumerate(node.inputs):
        target = f"{name}_dq"
        values = widen_array(float_case.tensors[name]) if name else np.zeros(0, int)
        if name in float_case.inputs:
            add_qdq_nodes(name, target, values)
        elif values.dtype.kind != "f" or node.op in ("Resize", "Clip"):  # these are control inputs, not data
            target = name
            constants.update({name: float_case.constants[name]} if name else {})
        elif input_index == 2 and node.op in _WEIGHT_CHANNEL_AXES:  # a bias is int32, in units of the products
            scale = np.asarray(scales[0] * scales[1])
            add_quantized_constant(target, values, scale, np.zeros(scale.shape, np.int32), 0 if scale.ndim else None)
        else:
            axis = _WEIGHT_CHANNEL_AXES[node.op] if per_channel else None
            weight_dtype = DTYPES["int8" if per_channel or quantized_dtype.kind == "i" else "uint8"]
            add_quantized_constant(target, values, *_compute_quantization_parameters(values, weight_dtype, axis), axis)
        inputs.append(target)
        scales.append(constants.get(f"{target}_scale", np.ones(())))
    nodes.append(replace(node, inputs=inputs, outputs=["unquantized"]))
    add_qdq_nodes("unquantized", float_case.outputs[0], evaluate_graph(float_case, Arithmetic())[0].value.data)
    scheme = f"QDQ {quantized_dtype.name} per channel" if per_channel else f"QDQ {quantized_dtype.name}"
    return replace(
        float_case,
        name=f"{float_case.name} {scheme}",
        nodes=nodes,
        generator_spec=None,
        constants=constants,
        domain=f"{float_case.domain}, {scheme}",
    )
