"""WebNN's batch, instance and layer normalization, as ONNX nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .builder import SubtestGraphBuilder, get_layout_permutation, parse_float32


def _get_affine_parameters(
    builder: SubtestGraphBuilder, x: str, shape: Sequence[int], scale: str | None, bias: str | None
) -> list[str]:
    """Return [`scale`, `bias`], with constants of ones and zeros of `shape` for those omitted."""
    return [
        scale or builder.add_constant(np.ones(shape), builder.get_dtype(x)),
        bias or builder.add_constant(np.zeros(shape), builder.get_dtype(x)),
    ]


def translate_batch_norm(
    builder: SubtestGraphBuilder,
    x: str,
    mean: str,
    variance: str,
    scale: Any = None,
    bias: Any = None,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> str:
    """Add the nodes for WebNN's batchNormalization of `x`, whose channels lie along `axis`."""
    shape = builder.get_shape(x)
    parameters = [*_get_affine_parameters(builder, x, [shape[axis]], scale, bias), mean, variance]
    if len(shape) == 1:
        batched = builder.add_reshape(x, [1, *shape])
        y = builder.add_node("BatchNormalization", batched, *parameters, epsilon=parse_float32(epsilon))
        return builder.add_reshape(y, shape)
    permutation = [other_axis for other_axis in range(len(shape)) if other_axis != axis]
    permutation.insert(1, axis)
    x = builder.add_transpose(x, permutation)
    y = builder.add_node("BatchNormalization", x, *parameters, epsilon=parse_float32(epsilon))
    return builder.add_transpose(y, np.argsort(permutation).tolist())


def translate_instance_norm(
    builder: SubtestGraphBuilder,
    x: str,
    scale: Any = None,
    bias: Any = None,
    layout: str = "nchw",
    epsilon: float = 1e-5,
) -> str:
    """Add the nodes for WebNN's instanceNormalization of `x` in `layout`."""
    parameters = _get_affine_parameters(builder, x, [builder.get_shape(x)[layout.index("c")]], scale, bias)
    x = builder.add_transpose(x, get_layout_permutation(layout, "nchw"))
    y = builder.add_node("InstanceNormalization", x, *parameters, epsilon=parse_float32(epsilon))
    return builder.add_transpose(y, get_layout_permutation("nchw", layout))


def translate_layer_norm(
    builder: SubtestGraphBuilder, x: str, scale: Any = None, bias: Any = None, axes: Any = None, epsilon: float = 1e-5
) -> str:
    """Add the nodes for WebNN's layerNormalization of `x` over `axes`; None means all but the first."""
    shape = builder.get_shape(x)
    axes = list(range(1, len(shape))) if axes is None else axes
    parameters = _get_affine_parameters(builder, x, [shape[axis] for axis in axes], scale, bias)
    if not axes:
        parameters = [builder.add_reshape(parameter, [1]) for parameter in parameters]
        unsqueezed = builder.add_reshape(x, [*shape, 1])
        y = builder.add_node("LayerNormalization", unsqueezed, *parameters, epsilon=parse_float32(epsilon))
        return builder.add_reshape(y, shape)
    permutation = [axis for axis in range(len(shape)) if axis not in axes] + axes
    x = builder.add_transpose(x, permutation)
    y = builder.add_node("LayerNormalization", x, *parameters, axis=-len(axes), epsilon=parse_float32(epsilon))
    return builder.add_transpose(y, np.argsort(permutation).tolist())
