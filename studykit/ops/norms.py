"""Normalization ops. Each computes its own statistics, followed by the same affine step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..case import to_numpy_dtype
from ..formats import get_float_format
from . import tiling_rules
from .definition import (
    VECTOR_TAIL_LENGTHS,
    Config,
    Formula,
    Op,
    add_initializer_configs,
    define_accepted_variant,
    define_faulty_variant,
    define_lossy_variant,
    make_config,
    make_core_config,
    round_to_storage_dtype,
    set_dtype,
)
from .pools import compute_lp_norm
from .reductions import Axes, compute_mean
from .sliding_windows import SlidingWindows
from .tiling_rules import NodeLayout, Tile, Window

MomentsFunction = Callable[[Arithmetic, Value, Axes], tuple[Value, Value]]
AffineFunction = Callable[[Arithmetic, Value, Value, Value, Value, Value | None, float], Value]


_STAGED_DESCRIPTION = "ONNX's two stages, the second in the tensor's own type"
_EPSILON_OUTSIDE_DESCRIPTION = "epsilon added outside the square root"


def _compute_two_pass_moments(arithmetic: Arithmetic, x: Value, axes: Axes) -> tuple[Value, Value]:
    """Return the mean of `x` over `axes` and its variance, computed as mean((x − mean)²)."""
    mean_value = compute_mean(arithmetic, x, axes)
    return mean_value, compute_mean(arithmetic, arithmetic.square(x - mean_value), axes)


def _compute_one_pass_moments(arithmetic: Arithmetic, x: Value, axes: Axes) -> tuple[Value, Value]:
    """Return the mean of `x` over `axes` and its variance, computed as mean(x²) − mean(x)², which can cancel."""
    mean_value = compute_mean(arithmetic, x, axes)
    return mean_value, compute_mean(arithmetic, arithmetic.square(x), axes) - arithmetic.square(mean_value)


def _compute_unbiased_moments(arithmetic: Arithmetic, x: Value, axes: Axes) -> tuple[Value, Value]:
    """Return the mean of `x` over `axes` and its variance divided by n − 1 instead of n. The divisor is at least 1."""
    mean_value, variance = _compute_two_pass_moments(arithmetic, x, axes)
    count = x.data.size / max(mean_value.data.size, 1)
    return mean_value, variance * (count / max(count - 1, 1))


def _normalize_by_definition(
    arithmetic: Arithmetic, x: Value, mean_value: Value, variance: Value, scale: Value, bias: Any, epsilon: float
) -> Value:
    """Compute (x − mean) / sqrt(variance + epsilon) · scale + bias, in that order. `bias` may be None."""
    y = (x - mean_value) / arithmetic.sqrt(variance + epsilon) * scale
    return y if bias is None else y + bias


def _normalize_with_combined_scale(
    arithmetic: Arithmetic, x: Value, mean_value: Value, variance: Value, scale: Value, bias: Any, epsilon: float
) -> Value:
    """Compute (x − mean)·s + bias, where s = scale / sqrt(variance + epsilon)."""
    y = (x - mean_value) * (scale / arithmetic.sqrt(variance + epsilon))
    return y if bias is None else y + bias


def _normalize_with_late_division(
    arithmetic: Arithmetic, x: Value, mean_value: Value, variance: Value, scale: Value, bias: Any, epsilon: float
) -> Value:
    """Compute scale·(x − mean) / sqrt(variance + epsilon) + bias, multiplying before dividing."""
    y = scale * (x - mean_value) / arithmetic.sqrt(variance + epsilon)
    return y if bias is None else y + bias


def _normalize_with_folded_offset(
    arithmetic: Arithmetic, x: Value, mean_value: Value, variance: Value, scale: Value, bias: Any, epsilon: float
) -> Value:
    """Compute x·s + (bias − mean·s), where s = scale / sqrt(variance + epsilon)."""
    factor = scale / arithmetic.sqrt(variance + epsilon)
    offset = -(mean_value * factor.without_error()) if bias is None else bias - mean_value * factor.without_error()
    return arithmetic.propagate_error(x * factor.without_error() + offset, factor, x.data - mean_value.data)


def _normalize_in_two_stages(
    arithmetic: Arithmetic, x: Value, mean_value: Value, variance: Value, scale: Value, bias: Any, epsilon: float
) -> Value:
    """Normalize `x`, round it to its own type, then apply `scale` and `bias` in that type."""
    y = round_to_storage_dtype(arithmetic, (x - mean_value) / arithmetic.sqrt(variance + epsilon), x.dtype) * scale
    return y if bias is None else round_to_storage_dtype(arithmetic, y, x.dtype) + bias


def _normalize_with_rounded_statistics(
    arithmetic: Arithmetic, x: Value, mean_value: Value, variance: Value, scale: Value, bias: Any, epsilon: float
) -> Value:
    """Compute x·s + (bias − mean·s), where s = scale·r and r = 1 / sqrt(variance + epsilon), with r and mean rounded.

    They are rounded to the type of `x`. If that type is unknown or no narrower than the arithmetic's format, the result
    is that of `_normalize_by_definition` instead.
    """
    # If no precision is lost, this variant must not match as a fault.
    if x.dtype is None or get_float_format(x.dtype).eps <= arithmetic.fmt.eps:
        return _normalize_by_definition(arithmetic, x, mean_value, variance, scale, bias, epsilon)
    factor = round_to_storage_dtype(arithmetic, 1 / arithmetic.sqrt(variance + epsilon), x.dtype) * scale
    offset = -(round_to_storage_dtype(arithmetic, mean_value, x.dtype) * factor.without_error())
    y = x * factor.without_error() + (offset if bias is None else offset + bias)
    return arithmetic.propagate_error(y, factor, x.data - mean_value.data)


def _normalize_with_epsilon_outside(
    arithmetic: Arithmetic, x: Value, mean_value: Value, variance: Value, scale: Value, bias: Any, epsilon: float
) -> Value:
    """Normalize `x` with the fault of dividing by sqrt(variance) + epsilon."""
    shifted_variance = arithmetic.square(arithmetic.sqrt(variance) + epsilon)
    return _normalize_by_definition(arithmetic, x, mean_value, shifted_variance, scale, bias, 0.0)


def _align_to_channels(arithmetic: Arithmetic, x: Value, **parameters: Value) -> list[Value]:
    """Return each of the per-channel `parameters` shaped to broadcast along the channel axis of `x`."""
    return [
        arithmetic.broadcast_along_axis(f"the {name}", value, x.shape, min(1, x.ndim - 1))
        for name, value in parameters.items()
    ]


def _make_batch_norm_formula(compute_moments: MomentsFunction, apply_affine: AffineFunction) -> Formula:
    """Return the formula of BatchNormalization that uses `compute_moments` and `apply_affine`."""

    def compute_outputs(
        arithmetic: Arithmetic, x: Value, scale: Value, bias: Value, mean_value: Value, variance: Value, **attrs: Any
    ) -> list[Value]:
        """Return the normalized `x` and, in training mode, the updated running mean and variance.

        In training mode, `x` is normalized with its own statistics instead of `mean_value` and `variance`.
        """
        if not attrs.get("spatial", 1) and scale.ndim > 1:  # before opset 9: a parameter for each activation
            return [apply_affine(arithmetic, x, mean_value, variance, scale, bias, attrs["epsilon"])]
        channel_scale, offset, *statistics = _align_to_channels(
            arithmetic, x, scale=scale, bias=bias, mean=mean_value, variance=variance
        )
        if not attrs.get("training_mode"):
            return [apply_affine(arithmetic, x, statistics[0], statistics[1], channel_scale, offset, attrs["epsilon"])]
        batch_statistics = compute_moments(arithmetic, x, (0, *range(2, x.ndim)))
        momentum = attrs["momentum"]
        running_statistics = [
            set_dtype(running_value * momentum + batch_value.reshape(-1) * (1 - momentum), running_value.dtype)
            for running_value, batch_value in zip((mean_value, variance), batch_statistics, strict=True)
        ]
        y = apply_affine(arithmetic, x, *batch_statistics, channel_scale, offset, attrs["epsilon"])
        return [y, *running_statistics]

    return compute_outputs


def _make_instance_norm_formula(compute_moments: MomentsFunction, apply_affine: AffineFunction) -> Formula:
    """Return the formula of InstanceNormalization that uses `compute_moments` and `apply_affine`."""

    def compute_output(arithmetic: Arithmetic, x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
        """Normalize `x` over its spatial axes, and apply the per-channel `scale` and `bias`."""
        channel_scale, offset = _align_to_channels(arithmetic, x, scale=scale, bias=bias)
        mean_value, variance = compute_moments(arithmetic, x, tuple(range(2, x.ndim)))
        return apply_affine(arithmetic, x, mean_value, variance, channel_scale, offset, epsilon)

    return compute_output


def _make_group_norm_formula(compute_moments: MomentsFunction, apply_affine: AffineFunction) -> Formula:
    """Return the formula of GroupNormalization that uses `compute_moments` and `apply_affine`."""

    def compute_output(
        arithmetic: Arithmetic, x: Value, scale: Value, bias: Value, *, num_groups: int, **attrs: Any
    ) -> Value:
        """Normalize `x` within each of `num_groups` channel groups, and apply `scale` and `bias`.

        Those have one element per group before opset 21, and one per channel from then on.
        """
        group_indices = np.arange(x.shape[1]) // (x.shape[1] // num_groups)
        if arithmetic.opset < 21:  # one parameter per group
            scale, bias = scale[group_indices], bias[group_indices]
        mean_value, variance = (
            statistic[:, group_indices].reshape(*x.shape[:2], *[1] * (x.ndim - 2))
            for statistic in compute_moments(arithmetic, x.reshape(x.shape[0], num_groups, -1), (2,))
        )
        channel_scale, offset = _align_to_channels(arithmetic, x, scale=scale, bias=bias)
        return apply_affine(arithmetic, x, mean_value, variance, channel_scale, offset, attrs["epsilon"])

    return compute_output


def _make_group_norm_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return the GroupNormalization tile for `window`, widened to whole groups and all spatial positions."""
    group_size = layout.output_shape[1] // layout.attrs["num_groups"]
    groups = range(window[1].start // group_size, -(-window[1].stop // group_size))
    channels = range(groups.start * group_size, groups.stop * group_size)
    data_window = (window[0], channels, *tiling_rules.make_full_window(layout.output_shape[2:]))
    parameter_window = (groups if layout.opset < 21 else channels,)
    return Tile([data_window, parameter_window, parameter_window], data_window, {"num_groups": len(groups)})


def _align_to_last_axis(arithmetic: Arithmetic, name: str, parameter: Value, x: Value) -> Value:
    """Return a 1-D `parameter` aligned with the last axis of `x`; one of another rank is returned unchanged."""
    return arithmetic.broadcast_along_axis(f"the {name}", parameter, x.shape, -1) if parameter.ndim == 1 else parameter


def get_trailing_axes(axis: int, x: Value) -> Axes:
    """Return the axes of `x` from `axis`, which may be negative, to the last one."""
    return tuple(range(np.lib.array_utils.normalize_axis_index(axis, x.ndim), x.ndim))


def _make_layer_norm_formula(compute_moments: MomentsFunction, apply_affine: AffineFunction) -> Formula:
    """Return the formula of LayerNormalization that uses `compute_moments` and `apply_affine`."""

    def compute_outputs(
        arithmetic: Arithmetic,
        x: Value,
        scale: Value,
        bias: Value | None = None,
        *,
        axis: int,
        epsilon: float,
        stash_type: int,
    ) -> list[Value]:
        """Return `x` normalized over the axes from `axis` and, if requested, the mean and reciprocal deviation.

        `scale` and `bias` apply to the first result; the statistics have the type `stash_type`.
        """
        mean_value, variance = compute_moments(arithmetic, x, get_trailing_axes(axis, x))
        offset = None if bias is None else _align_to_last_axis(arithmetic, "bias", bias, x)
        aligned_scale = _align_to_last_axis(arithmetic, "scale", scale, x)
        y = apply_affine(arithmetic, x, mean_value, variance, aligned_scale, offset, epsilon)
        statistics = [mean_value, 1 / arithmetic.sqrt(variance + epsilon)] if arithmetic.output_count > 1 else []
        return [y, *(set_dtype(statistic, to_numpy_dtype(stash_type)) for statistic in statistics)]

    return compute_outputs


def _make_rms_norm_formula(rounds_before_scale: bool = False, adds_epsilon_outside: bool = False) -> Formula:
    """Return the formula of RMSNormalization.

    `rounds_before_scale` rounds the normalized value to the scale's type. `adds_epsilon_outside` is the fault of
    adding epsilon after the square root.
    """

    def compute_output(
        arithmetic: Arithmetic, x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int
    ) -> Value:
        """Divide `x` by its root mean square over the axes from `axis`, and multiply by `scale`.

        The result has the type of `scale`, and `stash_type` is ignored.
        """
        mean_square = compute_mean(arithmetic, arithmetic.square(x), get_trailing_axes(axis, x))
        rms = arithmetic.sqrt(mean_square) + epsilon if adds_epsilon_outside else arithmetic.sqrt(mean_square + epsilon)
        normalized = x / rms
        if rounds_before_scale:
            normalized = round_to_storage_dtype(arithmetic, normalized, scale.dtype)
        return set_dtype(normalized * _align_to_last_axis(arithmetic, "scale", scale, x), scale.dtype)

    return compute_output


def _compute_lp_normalization(arithmetic: Arithmetic, x: Value, *, axis: int, p: int) -> Value:
    """Divide `x` by its `p`-norm along `axis`, giving 0 where the norm is 0."""
    norm = compute_lp_norm(arithmetic, x, (axis,), p)
    return arithmetic.where(Value(arithmetic, norm.data == 0), 0.0, x / norm)


def _compute_lrn(arithmetic: Arithmetic, x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    """Compute local response normalization of `x` over windows of `size` adjacent channels."""
    windows = SlidingWindows.from_attributes([x.shape[1]], [size], pads=[(size - 1) // 2, size // 2])
    squares = arithmetic.square(x).reshape(*x.shape[:2], -1).transpose(0, 2, 1)
    square_sum = arithmetic.sum(windows.gather_patches(squares), -1)[..., 0].transpose(0, 2, 1).reshape(*x.shape)
    return x / arithmetic.call("pow", bias + alpha / size * square_sum, arithmetic.to_value(beta))


def _define_normalization_op(
    name: str, make_formula: Any, grid: Sequence[Config], domains: Sequence[str], **op_options: Any
) -> Op:
    """Define the normalization op `name` and its variants from `make_formula(compute_moments, apply_affine)`."""
    variants = [
        define_accepted_variant(
            "folded",
            "the folded algorithm, x·s + (b − mean·s)",
            make_formula(_compute_two_pass_moments, _normalize_with_folded_offset),
        ),
        define_accepted_variant(
            "scaled",
            "the form (x − mean)·s + b",
            make_formula(_compute_two_pass_moments, _normalize_with_combined_scale),
        ),
        define_accepted_variant(
            "late",
            "the form that scales before it divides",
            make_formula(_compute_two_pass_moments, _normalize_with_late_division),
        ),
        define_faulty_variant(
            "outside",
            _EPSILON_OUTSIDE_DESCRIPTION,
            make_formula(_compute_two_pass_moments, _normalize_with_epsilon_outside),
        ),
    ]
    if name in ("LayerNormalization", "GroupNormalization"):
        variants.append(
            define_accepted_variant(
                "staged", _STAGED_DESCRIPTION, make_formula(_compute_two_pass_moments, _normalize_in_two_stages)
            )
        )
    if name != "BatchNormalization":
        variants += [
            define_lossy_variant(
                "onepass",
                "a one-pass variance, mean(x²) − mean(x)²",
                make_formula(_compute_one_pass_moments, _normalize_by_definition),
            ),
            define_lossy_variant(
                "statistics",
                "the mean and the reciprocal deviation kept in the tensor's type",
                make_formula(_compute_two_pass_moments, _normalize_with_rounded_statistics),
            ),
            define_faulty_variant(
                "unbiased",
                "a variance divided by n − 1",
                make_formula(_compute_unbiased_moments, _normalize_by_definition),
            ),
        ]
    return Op(
        name, make_formula(_compute_two_pass_moments, _normalize_by_definition), grid, domains, variants, **op_options
    )


def _make_per_channel_config(shape: Sequence[int], parameter_count: int, is_core: bool = False, **attrs: Any) -> Config:
    """Return a configuration with an input of `shape` and `parameter_count` per-channel parameter vectors."""
    return Config([shape, *[[shape[1] if len(shape) > 1 else 1]] * parameter_count], attrs, core=is_core)


def _get_batch_norm_axes(layout: NodeLayout) -> Sequence[int]:
    """Return the axes that BatchNormalization reduces: batch and spatial in training mode, otherwise none."""
    return [0, *tiling_rules.get_spatial_axes(layout)] if layout.attrs.get("training_mode") else []


def _prepare_variance(inputs: list[Any], *_: Any) -> None:
    """Make BatchNormalization's variance, `inputs[4]`, non-negative in place."""
    inputs[4] = np.abs(inputs[4])


_CHANNEL_COUNTS = (1, 2, 3, 4, 5, 6, 8, 16, 17)
_DOMAINS = (
    "normal(0, 1)",
    "uniform(-100, 100)",
    "normal(1000, 1); normal(0, 1)",
    "normal(0, 0.001); normal(0, 1)",
    "special; normal(0, 1)",
)
_LAYER_NORM_GRID = [
    *add_initializer_configs(*(make_core_config([2048 // n, n], [n], [n]) for n in (16, 256, 2048))),
    *(make_config([3, n], [n], [n]) for n in VECTOR_TAIL_LENGTHS[1:]),
    *(make_config([4, 4, 4], [4] * (3 - axis % 3), [4] * (3 - axis % 3), axis=axis) for axis in (0, 1, -2, -1)),
    *(make_config([2, 3, 8], [8], [8], epsilon=epsilon) for epsilon in (1e-3, 0.1)),
]

OPS = [
    _define_normalization_op(
        "BatchNormalization",
        _make_batch_norm_formula,
        [
            *add_initializer_configs(_make_per_channel_config([2, 8, 8, 8], 4, is_core=True)),
            *(
                _make_per_channel_config([3, c, *spatial_shape], 4)
                for c in _CHANNEL_COUNTS
                for spatial_shape in ([], [4], [2, 3])
            ),
            *add_initializer_configs(_make_per_channel_config([4, 4], 4), _make_per_channel_config([4, 4, 4, 4], 4)),
            *(_make_per_channel_config([2, 4, 2, n], 4) for n in (1, 2, 4, 5)),
            *(_make_per_channel_config([2, 4, 3, 4], 4, epsilon=epsilon) for epsilon in (1e-3, 0.1)),
            _make_per_channel_config([1, 3, 2, 3, 4], 4),
            _make_per_channel_config([6], 4),
        ],
        (
            "normal(0, 1); normal(0, 1); normal(0, 1); normal(0, 1); uniform(0.5, 2)",
            "uniform(-100, 100)",
            "normal(100, 1); normal(0, 1); normal(0, 1); normal(100, 1); uniform(0.5, 2)",
            "normal(0, 0.01); normal(0, 1); normal(0, 1); normal(0, 0.01); loguniform(1e-6, 0.001)",
            "special; uniform(0.5, 2)",
        ),
        prepare_inputs=_prepare_variance,
        tiling=tiling_rules.make_per_channel_rule(_get_batch_norm_axes),
    ),
    _define_normalization_op(
        "InstanceNormalization",
        _make_instance_norm_formula,
        [
            *add_initializer_configs(
                _make_per_channel_config([2, 4, 12, 12], 2, is_core=True), _make_per_channel_config([4, 4, 4, 4], 2)
            ),
            *(
                _make_per_channel_config([2, c, *spatial_shape], 2)
                for c in _CHANNEL_COUNTS
                for spatial_shape in ([8], [3, 5])
            ),
            *(_make_per_channel_config([2, 4, 3, 4], 2, epsilon=epsilon) for epsilon in (1e-3, 0.1)),
            _make_per_channel_config([1, 3, 2, 3, 4], 2),
        ],
        _DOMAINS,
        tiling=tiling_rules.make_per_channel_rule(tiling_rules.get_spatial_axes),
    ),
    _define_normalization_op(
        "GroupNormalization",
        _make_group_norm_formula,
        [
            *add_initializer_configs(_make_per_channel_config([2, 8, 8, 8], 2, is_core=True, num_groups=2)),
            *(
                _make_per_channel_config([2, c, 4, 4], 2, num_groups=g)
                for c, g in ((4, 1), (4, 2), (4, 4), (6, 3), (15, 5))
            ),
            *(_make_per_channel_config([2, 4, 7], 2, num_groups=2, epsilon=epsilon) for epsilon in (1e-3, 0.1)),
        ],
        _DOMAINS,
        required_attributes=lambda shapes: {"num_groups": 1},
        tiling=_make_group_norm_tile,
    ),
    _define_normalization_op(
        "LayerNormalization",
        _make_layer_norm_formula,
        [*_LAYER_NORM_GRID, make_config([5, 8], [8])],
        _DOMAINS,
        tiling=tiling_rules.make_full_axes_rule(tiling_rules.get_axes_from_attribute),
    ),
    Op(
        "RMSNormalization",
        _make_rms_norm_formula(),
        [Config(config.shapes[:2], config.attrs, config.core, config.constant) for config in _LAYER_NORM_GRID],
        _DOMAINS,
        [
            define_accepted_variant("staged", _STAGED_DESCRIPTION, _make_rms_norm_formula(rounds_before_scale=True)),
            define_faulty_variant(
                "outside", _EPSILON_OUTSIDE_DESCRIPTION, _make_rms_norm_formula(adds_epsilon_outside=True)
            ),
        ],
        opset=23,
        tiling=tiling_rules.make_full_axes_rule(tiling_rules.get_axes_from_attribute),
    ),
    Op(
        "LpNormalization",
        _compute_lp_normalization,
        [
            *(make_core_config([2048 // n, n]) for n in (16, 256)),
            *(make_config([3, n]) for n in VECTOR_TAIL_LENGTHS),
            *(make_config([4, 4, 4], axis=axis, p=p) for axis in (0, 1, -1) for p in (1, 2)),
        ],
        ("normal(0, 1)", "normal(100, 1)", "wide", "halves(-0.5, 0.5)"),
        tiling=tiling_rules.make_full_axes_rule(lambda layout: [layout.attrs["axis"]]),
    ),
    Op(
        "LRN",
        _compute_lrn,
        [
            make_core_config([2, 16, 6, 6], size=5),
            *(make_config([2, c, 3, 3], size=3, alpha=0.5, beta=0.6, bias=2.0) for c in _CHANNEL_COUNTS),
            *(make_config([1, 8, 4, 4], size=size, alpha=0.5) for size in (1, 4, 7)),
        ],
        ("normal(0, 1)", "uniform(-100, 100)"),
        required_attributes=lambda shapes: {"size": 5},
        tiling=tiling_rules.make_full_axes_rule(lambda layout: [1]),
    ),
]
