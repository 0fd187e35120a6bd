"""Build an op's configuration for any reduction length K, with few enough outputs to run quickly."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..errors import InputError
from ..ops import OPS, Config, Op

MAX_REDUCTION_LENGTH = 2**22  # terms; a language model's longest sums have a hundredth of that
_TARGET_ELEMENT_COUNT = 2**16  # of an input, where the length allows
_TARGET_PRODUCT_COUNT = 2**20
_TARGET_SCORE_COUNT = 2**21  # of an attention; a row of scores has one independent error
_MIN_ROW_COUNT = 2
_HEAD_SIZE = 64  # the usual size of an attention head
_BLOCK_SIZE = 32  # of 4-bit weights

Layout = tuple[Sequence[Sequence[int] | None], dict[str, Any]]  # the first shapes, and the attributes that change


def _get_row_count(k: int) -> int:
    """Return how many rows of length `k` give an input of about `_TARGET_ELEMENT_COUNT` elements.

    The result is at least `_MIN_ROW_COUNT`.
    """
    return max(_TARGET_ELEMENT_COUNT // k, _MIN_ROW_COUNT)


def _get_output_side(k: int) -> int:
    """Return the side n, from `_MIN_ROW_COUNT` to 32, at which n·n·`k` is about `_TARGET_PRODUCT_COUNT`."""
    return min(max(math.isqrt(_TARGET_PRODUCT_COUNT // k), _MIN_ROW_COUNT), 32)


def _make_row_layout(parameter_count: int = 0) -> Callable[[int], Layout]:
    """Return a function from k to (shapes, no attributes): one [rows, k] input, then `parameter_count` of [k]."""
    return lambda k: ([[_get_row_count(k), k], *[[k]] * parameter_count], {})


def _make_skip_norm_layout(parameter_count: int) -> Callable[[int], Layout]:
    """Return a function from k to (shapes, no attributes): two [1, rows, k] inputs, then `parameter_count` of [k]."""
    return lambda k: ([*[[1, _get_row_count(k), k]] * 2, *[[k]] * parameter_count], {})


def _get_conv_layout(k: int) -> Layout:
    """Return Conv's shapes and attributes for about `k` terms per sum.

    Filters are 3×3, which has the most algorithms, unless `k` is under 9.
    """
    kernel_size = 3 if k >= 9 else 1
    channel_count, output_size = math.ceil(k / kernel_size**2), 4 if k > 2**12 else 8
    input_shape = [1, channel_count, output_size + 2, output_size + 2]
    weight_shape = [4, channel_count, kernel_size, kernel_size]
    return [input_shape, weight_shape, [4]], {"pads": [0] * 4}


def _get_matmul_nbits_layout(k: int) -> Layout:
    """Return MatMulNBits' shapes and attributes for reduction length `k`."""
    block_count, n = math.ceil(k / _BLOCK_SIZE), _get_output_side(k)
    return [[n, k], [n, block_count, _BLOCK_SIZE // 2], [n, block_count]], {"K": k, "N": n}


_LAYOUTS: dict[str, Callable[[int], Layout]] = {
    **{name: _make_row_layout() for name in OPS if name.startswith("Reduce") and not OPS[name].is_selection},
    **dict.fromkeys(("CumSum", "Softmax", "LogSoftmax", "LpNormalization"), _make_row_layout()),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization"), _make_row_layout(1)),
    **dict.fromkeys(("GlobalAveragePool", "GlobalLpPool"), lambda k: ([[1, _get_row_count(k), k]], {})),
    **dict.fromkeys(("AveragePool", "LpPool"), lambda k: ([[1, _get_row_count(k), k]], {"kernel_shape": [k]})),
    **dict.fromkeys(("MatMul", "MatMulInteger"), lambda k: ([[_get_output_side(k), k], [k, _get_output_side(k)]], {})),
    **dict.fromkeys(
        ("Gemm", "com.microsoft.FusedGemm"),
        lambda k: ([[_get_output_side(k), k], [k, _get_output_side(k)], [_get_output_side(k)]], {}),
    ),
    **dict.fromkeys(("Einsum", "com.microsoft.FusedMatMul"), lambda k: ([[1, _get_output_side(k), k]] * 2, {})),
    **dict.fromkeys(("Conv", "com.microsoft.FusedConv"), _get_conv_layout),
    "ConvTranspose": lambda k: (
        [[1, k, _get_output_side(k)], [k, _get_output_side(k), 1], [_get_output_side(k)]],
        {"strides": [1]},
    ),
    "QLinearMatMul": lambda k: ([[_get_output_side(k), k], [], [], [k, _get_output_side(k)]], {}),
    "com.microsoft.MatMulNBits": _get_matmul_nbits_layout,
    "LayerNormalization": _make_row_layout(2),
    "com.microsoft.SkipLayerNormalization": _make_skip_norm_layout(3),
    "com.microsoft.SkipSimplifiedLayerNormalization": _make_skip_norm_layout(2),
    "InstanceNormalization": lambda k: ([[1, _get_row_count(k), k], *[[_get_row_count(k)]] * 2], {}),
    "GroupNormalization": lambda k: (
        [[1, _get_row_count(k), k], *[[_get_row_count(k)]] * 2],
        {"num_groups": _get_row_count(k)},
    ),
    "Attention": lambda k: (
        [[1, 1, min(max(_TARGET_SCORE_COUNT // k, _MIN_ROW_COUNT), 32), _HEAD_SIZE], *[[1, 1, k, _HEAD_SIZE]] * 2],
        {"is_causal": 0},
    ),
    "DFT": lambda k: ([[_MIN_ROW_COUNT, k, 2]], {}),
}


_PLAIN_SUM_OPS = frozenset(
    (
        *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "MatMulInteger", "QLinearMatMul", "CumSum", "DFT"),
        *(f"com.microsoft.{name}" for name in ("FusedGemm", "FusedMatMul", "FusedConv", "MatMulNBits")),
        *("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
    )
)


def has_reduction_length(op: str) -> bool:
    """Return True if `op`, or any of several op names joined by "+", can be resized to a reduction length (`_LAYOUTS`)."""
    return any(name in _LAYOUTS for name in op.split("+"))


def has_growing_error(op: str) -> bool:
    """Return True if a longer sum of `op` has a larger absolute error. It does not where the result is normalized."""
    return op in _PLAIN_SUM_OPS


def make_length_configs(op: Op, length: int) -> list[Config]:
    """Return the first core configuration of the reducing `op` for each set of input types, resized to `length`.

    Raise `InputError` unless `length` is from 1 to `MAX_REDUCTION_LENGTH`.
    """
    if not 1 <= length <= MAX_REDUCTION_LENGTH:
        raise InputError(f"the length must be from 1 to {MAX_REDUCTION_LENGTH:,}, not {length}")
    shapes, attrs = _LAYOUTS[op.name](length)
    first_config_by_types = {tuple(config.types): config for config in reversed(op.grid) if config.core}
    return [
        replace(config, shapes=[*shapes, *config.shapes[len(shapes) :]], attrs=config.attrs | attrs)
        for config in op.grid
        if config is first_config_by_types.get(tuple(config.types))
    ]
