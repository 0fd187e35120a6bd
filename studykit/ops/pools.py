"""Pooling ops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..formats import get_integer_range
from . import tiling_rules
from .definition import (
    AlgorithmVariant,
    Config,
    Formula,
    Op,
    define_faulty_variant,
    make_config,
    make_core_config,
    set_dtype,
)
from .reductions import compute_max, compute_mean
from .sliding_windows import SlidingWindows, make_sliding_window_tile

_DOMAINS = ("uniform(-1, 1)", "uniform(0, 1)", "normal(100, 1)", "uniform(-2, -1)", "special")


def compute_lp_norm(arithmetic: Arithmetic, x: Value, axes: tuple[int, ...], p: float) -> Value:
    """Compute the `p`-norm of `x` over `axes`, which remain with length 1."""
    if p == 1:
        return arithmetic.sum(abs(x), axes)
    if p == 2:
        return arithmetic.sqrt(arithmetic.sum(arithmetic.square(x), axes))
    power_sum = arithmetic.sum(arithmetic.call("pow", abs(x), arithmetic.to_value(float(p))), axes)
    return arithmetic.call("pow", power_sum, arithmetic.to_value(1 / p))


def _squeeze_kernel_axes(windows: SlidingWindows, reduced: Value) -> Value:
    """Remove the kernel axes of `windows`, which have length 1, from the pooled value `reduced`."""
    return reduced.map_arrays(lambda array: array.squeeze(windows.kernel_axes))


def _make_average_pool_formula(get_divisor_weights: Callable[[int], tuple[int, int]]) -> Formula:
    """Return a formula for AveragePool, whose divisor `get_divisor_weights` determines.

    `get_divisor_weights(count_include_pad)` returns two weights, 1 to count an element in the divisor or 0 not to. The
    first is for the padding, and the second for the elements beyond it that `ceil_mode` adds.
    """

    def compute_output(arithmetic: Arithmetic, x: Value, *, count_include_pad: int = 0, **attrs: Any) -> Value:
        """Average `x` over each window. A window whose divisor is 0 is unspecified."""
        windows = SlidingWindows.from_attributes(x.shape[2:], **attrs)
        padding_weight, overhang_weight = get_divisor_weights(count_include_pad)
        ones = Value(arithmetic, np.ones((1, 1, *x.shape[2:])))
        divisor = windows.gather_patches(ones, overhang_weight, padding_weight).data.sum(windows.kernel_axes)
        window_sums = _squeeze_kernel_axes(windows, arithmetic.sum(windows.gather_patches(x), windows.kernel_axes))
        return arithmetic.mark_unspecified(window_sums / divisor, divisor == 0)

    return compute_output


def _compute_edge_padded_average(
    arithmetic: Arithmetic, x: Value, *, count_include_pad: int = 0, **attrs: Any
) -> Value:
    """Compute AveragePool with the fault of padding with the edge's values."""
    windows = SlidingWindows.from_attributes(x.shape[2:], **attrs)
    patches = windows.gather_edge_padded_patches(x)
    return _squeeze_kernel_axes(windows, compute_mean(arithmetic, patches, windows.kernel_axes))


def _compute_max_pool(arithmetic: Arithmetic, x: Value, *, storage_order: int = 0, **attrs: Any) -> list[Value]:
    """Return MaxPool's maxima and, if requested, their flat indices, which are unspecified for ties.

    A maximum is unspecified if it is NaN or −∞, or its window holds only padding. All indices are unspecified if `x`
    has an error bound. `storage_order` makes the indices column-major over the spatial axes.
    """
    windows = SlidingWindows.from_attributes(x.shape[2:], **attrs)
    patches = windows.gather_patches(x, get_integer_range(x.data.dtype)[0] if x.is_integer else -np.inf)
    in_bounds_mask = windows.gather_patches(Value(arithmetic, np.ones((1, 1, *x.shape[2:]), bool)), False).data
    window_max = compute_max(arithmetic, patches, windows.kernel_axes)
    maxima = _squeeze_kernel_axes(windows, window_max)
    # A maximum of −∞, or of padding alone, comes out as −∞ or as the lowest finite value.
    y = arithmetic.mark_unspecified(maxima, ~in_bounds_mask.any(windows.kernel_axes) | (maxima.data == -np.inf))
    if arithmetic.output_count < 2:
        return [y]
    axis_order = (0, 1, *range(x.ndim - 1, 1, -1)) if storage_order else tuple(range(x.ndim))
    flat_indices = np.arange(x.data.size).reshape([x.shape[axis] for axis in axis_order]).transpose(axis_order)
    is_maximum = (patches.data == window_max.data) & in_bounds_mask
    first_maximum = is_maximum.reshape(*y.shape, -1).argmax(-1)[..., None]
    window_indices = windows.gather_patches(Value(arithmetic, flat_indices)).data.reshape(*y.shape, -1)
    index = np.take_along_axis(window_indices, first_maximum, -1)[..., 0]
    ambiguous_mask = (is_maximum.sum(windows.kernel_axes) != 1) | (x.error_bound is not None)
    return [y, set_dtype(arithmetic.mark_unspecified(Value(arithmetic, index), ambiguous_mask), np.int64)]


def _compute_zero_padded_max_pool(arithmetic: Arithmetic, x: Value, *, storage_order: int = 0, **attrs: Any) -> Value:
    """Compute MaxPool with the fault of treating the padding as zeros."""
    windows = SlidingWindows.from_attributes(x.shape[2:], **attrs)
    return _squeeze_kernel_axes(windows, compute_max(arithmetic, windows.gather_patches(x), windows.kernel_axes))


def _compute_lp_pool(arithmetic: Arithmetic, x: Value, *, p: float, **attrs: Any) -> Value:
    """Compute the `p`-norm of `x` over each window."""
    windows = SlidingWindows.from_attributes(x.shape[2:], **attrs)
    return _squeeze_kernel_axes(windows, compute_lp_norm(arithmetic, windows.gather_patches(x), windows.kernel_axes, p))


_SQUARE_KERNEL_ATTRS: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2]}
_GRID = [
    make_core_config([1, 4, 12, 12], kernel_shape=[3, 3]),
    make_core_config([1, 4, 16, 16], kernel_shape=[7, 7], strides=[3, 3], pads=[3, 3, 3, 3]),
    *(make_config([1, c, 5, 5], kernel_shape=[2, 2]) for c in (1, 2, 3, 4, 5, 8, 17)),
    *(
        make_config([2, 3, 6, 8], **_SQUARE_KERNEL_ATTRS, pads=p, ceil_mode=c)
        for p in ([0] * 4, [1] * 4, [1, 0, 0, 0])
        for c in (0, 1)
    ),
    # Only from opset 22 does ONNX say that a window which would start in the padding is dropped.
    Config([[1, 2, 5, 5]], {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}, opset=22),
    *(make_config([1, 2, 9, 8], kernel_shape=[2, 3], dilations=[3, 2], pads=[p] * 4) for p in (0, 1)),
    *(make_config([1, 2, 6, 7], **_SQUARE_KERNEL_ATTRS, auto_pad=pad) for pad in ("SAME_UPPER", "SAME_LOWER", "VALID")),
    make_config([2, 3, 17], kernel_shape=[4], strides=[3], ceil_mode=1),
    make_config([1, 2, 4, 5, 6], kernel_shape=[2, 3, 2], pads=[1, 0, 1, 0, 1, 1]),
]
_GLOBAL_POOL_GRID = [
    make_core_config([2, 16, 7, 7]),
    make_core_config([1, 8, 32, 32]),
    *(make_config([2, c, 3, 3]) for c in (1, 2, 3, 4, 5, 8, 17)),
    make_config([2, 3, 17]),
    make_config([1, 2, 3, 4, 5]),
]
_PER_CHANNEL_TILING = tiling_rules.make_reduction_rule(tiling_rules.get_spatial_axes)


def _override_attributes(grid: Sequence[Config], **attrs: Any) -> list[Config]:
    """Return non-core copies of the configurations in `grid`, with `attrs` added."""
    return [replace(config, attrs=config.attrs | attrs, core=False) for config in grid]


def _define_pool_op(name: str, formula: Formula, extra_configs: Sequence[Config], *variants: AlgorithmVariant) -> Op:
    """Define the sliding-window pool `name`, tested on the shared grid and on `extra_configs`."""
    return Op(
        name,
        formula,
        [*_GRID, *extra_configs],
        _DOMAINS,
        variants,
        tiling=make_sliding_window_tile,
        workspace_size=lambda layout: tiling_rules.WorkspaceSize(
            computed_count=math.prod((*layout.output_shape, *layout.attrs["kernel_shape"])) // 2
        ),
        required_attributes=lambda shapes: {"kernel_shape": [2] * (len(shapes[0]) - 2)},
    )


def _get_spatial_axes(x: Value) -> tuple[int, ...]:
    """Return the axes of `x` after the batch and channel axes."""
    return tuple(range(2, x.ndim))


OPS = [
    _define_pool_op(
        "AveragePool",
        _make_average_pool_formula(lambda include: (include, 0)),
        _override_attributes(_GRID[9:], count_include_pad=1),
        define_faulty_variant(
            "padding", "a divisor that counts the padding", _make_average_pool_formula(lambda _: (1, 0))
        ),
        define_faulty_variant(
            "overhang", "a divisor that counts cells beyond the padding", _make_average_pool_formula(lambda _: (1, 1))
        ),
        define_faulty_variant("edge", "padding that repeats the edge", _compute_edge_padded_average),
    ),
    _define_pool_op(
        "MaxPool",
        _compute_max_pool,
        [],
        define_faulty_variant("padding", "padding counted as zeros", _compute_zero_padded_max_pool),
    ),
    _define_pool_op(
        "LpPool", _compute_lp_pool, [*_override_attributes(_GRID[9:13], p=1), *_override_attributes(_GRID[9:13], p=3)]
    ),
    Op(
        "GlobalAveragePool",
        lambda arithmetic, x: compute_mean(arithmetic, x, _get_spatial_axes(x)),
        _GLOBAL_POOL_GRID,
        _DOMAINS,
        tiling=_PER_CHANNEL_TILING,
    ),
    Op(
        "GlobalMaxPool",
        lambda arithmetic, x: compute_max(arithmetic, x, _get_spatial_axes(x)),
        _GLOBAL_POOL_GRID,
        _DOMAINS,
        tiling=_PER_CHANNEL_TILING,
        is_selection=True,
    ),
    Op(
        "GlobalLpPool",
        lambda arithmetic, x, *, p: compute_lp_norm(arithmetic, x, _get_spatial_axes(x), p),
        [
            *_GLOBAL_POOL_GRID,
            *_override_attributes(_GLOBAL_POOL_GRID[:1], p=1),
            *_override_attributes(_GLOBAL_POOL_GRID[:1], p=3),
        ],
        _DOMAINS,
        tiling=_PER_CHANNEL_TILING,
        workspace_size=tiling_rules.compute_reduction_workspace,
    ),
]
