"""WebNN's quantizeLinear and dequantizeLinear, as ONNX nodes."""

from collections.abc import Sequence

import numpy as np

from ..formats import get_integer_range
from .builder import SubtestGraphBuilder, Translator


def _pad_shape(shape: Sequence[int], rank: int) -> list[int]:
    """Return `shape` with leading ones added, so that it has `rank` axes."""
    return [1] * (rank - len(shape)) + list(shape)


def _expand_to_shape(builder: SubtestGraphBuilder, x: str, shape: Sequence[int]) -> str:
    """Return `x` expanded to `shape` by repeating its elements along each shorter axis."""
    for axis, (current_length, length) in enumerate(zip(builder.get_shape(x), shape, strict=True)):
        x = builder.add_repeat(x, axis, length) if current_length < length else x
    return x


def _quantize_to_32_bits(builder: SubtestGraphBuilder, x: str, scale: str, zero_point: str) -> str:
    """Add QuantizeLinear's formula on `x` as separate nodes, since the ONNX op has no 32-bit output."""
    quotient = builder.add_node("Div", builder.add_cast(x, np.float32), builder.add_cast(scale, np.float32))
    steps = builder.add_node("Round", quotient)
    step_bounds = [builder.add_constant(bound, np.float32) for bound in (-(2**40), 2**40)]
    steps = builder.add_cast(builder.add_node("Clip", steps, *step_bounds), np.int64)
    total = builder.add_node("Add", steps, builder.add_cast(zero_point, np.int64))
    dtype = builder.get_dtype(zero_point)
    dtype_bounds = [builder.add_constant(bound) for bound in get_integer_range(dtype)]
    return builder.add_cast(builder.add_node("Clip", total, *dtype_bounds), dtype)


def make_quantization_translator(op: str) -> Translator:
    """Return a translator to `op`, which is QuantizeLinear or DequantizeLinear.

    WebNN's scale has the input's rank and may be blocked on every axis; ONNX's on at most one.
    """

    def translate_quantization(builder: SubtestGraphBuilder, x: str, *parameters: str) -> str:
        """Add the per-tensor, per-axis or blocked `op` on `x`; `parameters` are the scale and zero point.

        QuantizeLinear to a 32-bit type is expanded into separate nodes.
        """
        input_shape = builder.get_shape(x)
        unpadded_scale_shape = builder.get_shape(parameters[0])
        rank = max(len(input_shape), len(unpadded_scale_shape))
        scale_shape = _pad_shape(unpadded_scale_shape, rank)
        x = builder.add_reshape(x, _pad_shape(input_shape, rank))
        shape = list(map(max, _pad_shape(input_shape, rank), scale_shape))
        x = _expand_to_shape(builder, x, shape)

        def expand_parameters(target_shape: Sequence[int]) -> list[str]:
            """Return the scale and the zero point, expanded to `target_shape`."""
            return [
                _expand_to_shape(builder, builder.add_reshape(name, scale_shape), target_shape) for name in parameters
            ]

        if op == "QuantizeLinear" and builder.get_dtype(parameters[-1]).itemsize == 4:
            return _quantize_to_32_bits(builder, x, *expand_parameters(shape))
        varying_axes = [axis for axis in range(rank) if scale_shape[axis] > 1]
        if not varying_axes:
            return builder.add_node(op, x, *(builder.add_reshape(name, []) for name in parameters))
        if len(varying_axes) == 1 and scale_shape[varying_axes[0]] == shape[varying_axes[0]]:
            vectors = [builder.add_reshape(name, [shape[varying_axes[0]]]) for name in parameters]
            return builder.add_node(op, x, *vectors, axis=varying_axes[0])
        block_axis = next((axis for axis in varying_axes if scale_shape[axis] < shape[axis]), varying_axes[-1])
        parameter_shape = [scale_shape[axis] if axis == block_axis else length for axis, length in enumerate(shape)]
        expanded_parameters = expand_parameters(parameter_shape)
        block_size = shape[block_axis] // scale_shape[block_axis]
        return builder.add_node(op, x, *expanded_parameters, axis=block_axis, block_size=block_size)

    return translate_quantization
