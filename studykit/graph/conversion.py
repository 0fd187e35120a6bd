"""Relate a converted graph to its original: whether it is quantized, and which weights have only changed type."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx

from ..case import Case, Node
from ..formats import Array, compare_equal, get_float_format, is_float, round_to_dtype

_QUANTIZED_OP_MARKERS = ("Quant", "QLinear", "QGemm", "QAttention", "Integer", "NBits")
# Converters to float16 clamp a weight that is out of range to this magnitude or more; onnxconverter-common uses 1e4.
_MIN_CLAMPED_MAGNITUDE = 1e4
# Folding or transposing a weight changes nearly all its elements. One with fewer changes is the same weight, edited.
_MIN_MATCHING_FRACTION = 1 / 2


def is_quantized(converted: Case, dtypes: Iterable[np.dtype], original_dtypes: Iterable[np.dtype]) -> bool:
    """Return True if `converted` has a quantized op, or `dtypes` has a one-byte type that `original_dtypes` lacks.

    An op is quantized if its name contains one of _QUANTIZED_OP_MARKERS. bool does not count as a one-byte type.
    """
    if any(marker in node.op for node in converted.nodes for marker in _QUANTIZED_OP_MARKERS):
        return True
    return any(dtype.itemsize == 1 and dtype.kind != "b" for dtype in set(dtypes) - set(original_dtypes))


def substitute_converted_weights(original: Case, converted: Case, narrow_dtype: np.dtype) -> Case | None:
    """Return `original` with the values that its weights have in `converted`, where their type is `narrow_dtype`.

    The result is None if such a weight has no counterpart of the same name, or may be inside a subgraph. A counterpart
    must be the same weight according to `_round_like`, which also reverts edited elements.
    """
    if any(isinstance(value, onnx.GraphProto) for node in converted.nodes for value in node.attrs.values()):
        return None
    original_weights, substitutes = _collect_weights(original), {}
    for name, weight in _collect_weights(converted).items():
        if weight.dtype != narrow_dtype:
            continue
        substitute = _round_like(original_weights[name], weight) if name in original_weights else None
        if substitute is None:
            return None
        substitutes[name] = substitute

    def substitute_value(node: Node) -> Node:
        """Return `node` with its `value` attribute replaced, if its output has a substitute."""
        name = node.outputs[0]
        return replace(node, attrs=node.attrs | {"value": substitutes[name]}) if name in substitutes else node

    constants = {name: substitutes.get(name, weight) for name, weight in original.constants.items()}
    return replace(original, constants=constants, nodes=list(map(substitute_value, original.nodes)))


def _collect_weights(case: Case) -> dict[str, Array]:
    """Return the initializers, and the values of Constant and ConstantOfShape nodes, by tensor name."""
    values = {node.outputs[0]: node.attrs.get("value") for node in case.nodes}
    return case.constants | {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _round_like(original: Array, weight: Array) -> Array | None:
    """Return `original` rounded to the type of `weight`, its converted copy, but stored in its own dtype.

    An element of `weight` matches if it equals that rounding or, where `original` is outside the normal range of the
    type, is a clamped value, which the result then keeps. Return None if the shapes differ, if `original` is not a
    float, or if less than _MIN_MATCHING_FRACTION of the nonzero elements match.
    """
    if weight.shape != original.shape or not is_float(original.dtype):
        return None
    rounded = round_to_dtype(original, weight.dtype)
    magnitudes = np.abs(original)
    fmt = get_float_format(weight.dtype)
    values = weight.astype(original.dtype)
    is_clamped_up = (magnitudes < fmt.min_normal) & (np.abs(values) <= fmt.min_normal)
    is_clamped_down = (magnitudes > fmt.max_finite) & (values * np.sign(original) >= _MIN_CLAMPED_MAGNITUDE)
    is_match = compare_equal(weight, rounded) | is_clamped_up | is_clamped_down
    is_nonzero = (original != 0) | (values != 0)  # zeros survive any scaling, so they show nothing
    if np.count_nonzero(is_match & is_nonzero) < _MIN_MATCHING_FRACTION * np.count_nonzero(is_nonzero):
        return None
    return np.where(is_match, values, rounded.astype(original.dtype))
