"""Reductions and running sums."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..formats import Array
from . import tiling_rules
from .definition import (
    VECTOR_TAIL_LENGTHS,
    Formula,
    Op,
    define_accepted_variant,
    make_config,
    make_core_config,
    mark_nan_unspecified,
)
from .elementwise import compute_division
from .tiling_rules import NodeLayout

Axes = tuple[int, ...]
ReduceFunction = Callable[[Arithmetic, Value, Axes], Value]

GRID = (
    *(make_core_config([32, n], axes=[1]) for n in (16, 256)),
    make_core_config([8, 4096], axes=[1]),
    *(make_config([3, n], axes=[-1], keepdims=0) for n in VECTOR_TAIL_LENGTHS),
    *(make_config([4, 4, 4], axes=[axis]) for axis in (0, 1, 2, -3)),
    *(make_config([2, 3, 5, 7], axes=axes, keepdims=0) for axes in ([0], [-2], [1, 3], [2, 3])),
    make_config([1024, 5], axes=[0]),
    make_config([5, 17]),
    make_config([5, 17], noop_with_empty_axes=1),
    make_config([3, 0], axes=[1]),
)
DOMAINS = ("uniform(-1, 1)", "uniform(0, 1)", "normal(100, 1)", "wide", "subnormal", "special")


def compute_mean(arithmetic: Arithmetic, x: Value, axes: Axes) -> Value:
    """Compute the mean of `x` over `axes`, which remain with length 1. The mean of no elements is undefined.

    An integer mean is truncated toward zero.
    """
    count = math.prod(x.shape[axis] for axis in axes)
    total = arithmetic.sum(x, axes)
    if x.is_integer:
        return compute_division(arithmetic, total, arithmetic.to_value(np.array(count).astype(x.data.dtype)))
    return arithmetic.mark_unspecified(total / float(count), np.array(count == 0))


def compute_max(arithmetic: Arithmetic, x: Value, axes: Axes) -> Value:
    """Compute the maximum of `x` over `axes`. It is unspecified where there is a NaN."""
    return mark_nan_unspecified(arithmetic, arithmetic.amax(x, axes))


def subtract_max(arithmetic: Arithmetic, x: Value, axes: Axes) -> tuple[Value, Value]:
    """Return `x` minus its maximum over `axes`, and that shift, which is 0 where the maximum is not finite."""
    maximum = arithmetic.amax(x.without_error(), axes).data
    shift = Value(arithmetic, np.where(np.isfinite(maximum), maximum, 0))
    return x - shift, shift


def compute_log_sum_exp(arithmetic: Arithmetic, x: Value, axes: Axes) -> Value:
    """Compute log(sum(exp(x))) over `axes`, shifted by the maximum so that nothing overflows."""
    shifted, shift = subtract_max(arithmetic, x, axes)
    return arithmetic.log(arithmetic.sum(arithmetic.exp(shifted), axes)) + shift


def compute_min(arithmetic: Arithmetic, x: Value, axes: Axes) -> Value:
    """Compute the minimum of `x` over `axes`. It is unspecified where there is a NaN."""
    if not x.is_integer:
        return -compute_max(arithmetic, -x, axes)
    # The bitwise complement reverses the order and never overflows.
    complement_max = arithmetic.amax(Value(arithmetic, ~x.data, x.error_bound, x.error_variance), axes)
    return Value(
        arithmetic, np.asarray(~complement_max.data), complement_max.error_bound, complement_max.error_variance
    )


def _compute_sum_square(arithmetic: Arithmetic, x: Value, axes: Axes) -> Value:
    """Compute the sum of x² over `axes`. Integer overflow is unspecified."""
    total = arithmetic.sum(arithmetic.square(x), axes)
    if not x.is_integer:
        return total
    return arithmetic.mark_integer_overflow(total, np.square(x.data * 1.0).sum(axes, keepdims=True))


def _wrap_float_reduction(reduce: ReduceFunction) -> ReduceFunction:
    """Return a reduction that runs `reduce` on floats and, for an integer input, truncates the result."""

    def reduce_as_float(arithmetic: Arithmetic, x: Value, axes: Axes) -> Value:
        """Apply `reduce` to `x` as floats, and truncate the result back to the type of an integer `x`.

        Integer results that overflow or are not finite are unspecified.
        """
        y = reduce(arithmetic, arithmetic.to_float(x), axes)
        if not x.is_integer:
            return y
        y = arithmetic.apply_step_function(np.trunc, y)
        truncated = Value(arithmetic, np.nan_to_num(y.data).astype(x.data.dtype), y.error_bound, y.error_variance)
        return arithmetic.mark_unspecified(arithmetic.mark_integer_overflow(truncated, y.data), ~np.isfinite(y.data))

    return reduce_as_float


def _resolve_axes(rank: int, axes_input: Array | None, axes: Sequence[int], noop_with_empty_axes: int) -> Axes:
    """Return the axes to reduce: `axes_input` or else `axes`; if empty, all unless `noop_with_empty_axes`."""
    explicit_axes = tuple(axes if axes_input is None else axes_input.ravel().tolist())
    if explicit_axes or noop_with_empty_axes:
        return explicit_axes
    return tuple(range(rank))


def _get_reduced_axes(layout: NodeLayout) -> Axes:
    """Return the axes that the Reduce node described by `layout` reduces."""
    axes_input = layout.values[1] if len(layout.values) > 1 else None
    return _resolve_axes(
        len(layout.shapes[0]), axes_input, layout.attrs.get("axes", ()), layout.attrs.get("noop_with_empty_axes", 0)
    )


def _get_cumsum_axis(layout: NodeLayout) -> Axes:
    """Return the axis of the CumSum node described by `layout`, as a 1-tuple."""
    axis = layout.values[1]
    assert axis is not None
    return (int(axis.item()),)


def _make_reduction_formula(reduce: ReduceFunction) -> Formula:
    """Return the formula of the Reduce op that applies `reduce(arithmetic, x, axes)`."""

    def compute_output(
        arithmetic: Arithmetic,
        x: Value,
        axes_input: Value | None = None,
        *,
        keepdims: int,
        axes: Sequence[int] = (),
        noop_with_empty_axes: int = 0,
    ) -> Value:
        """Reduce `x` over `axes_input` or `axes`, and drop those axes unless `keepdims` is set."""
        reduced_axes = _resolve_axes(
            x.ndim, None if axes_input is None else axes_input.data, axes, noop_with_empty_axes
        )
        y = reduce(arithmetic, x, reduced_axes)
        return y if keepdims else y.map_arrays(lambda array: array.squeeze(reduced_axes))

    return compute_output


def _define_reduction_op(name: str, reduce: ReduceFunction, domains: Sequence[str] = DOMAINS, **op_options: Any) -> Op:
    """Define the op Reduce`name` that applies `reduce`; `op_options` are further `Op` fields."""
    return Op(
        f"Reduce{name}",
        _make_reduction_formula(reduce),
        GRID,
        domains,
        tiling=tiling_rules.make_reduction_rule(_get_reduced_axes),
        workspace_size=tiling_rules.compute_reduction_workspace,
        **op_options,
    )


def _compute_cumsum(arithmetic: Arithmetic, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    """Compute the cumulative sum of `x` along `axis`, with ONNX's `exclusive` and `reverse` options."""
    axis_index = int(axis.data.item())
    direction_slice = slice(None, None, -1 if reverse else 1)
    rows = x.map_arrays(lambda array: np.swapaxes(array, axis_index, -1)[..., direction_slice])
    if exclusive:
        rows = rows.pad([(0, 0)] * (x.ndim - 1) + [(1, 0)])[..., :-1]
    return arithmetic.cumsum(rows).map_arrays(lambda array: np.swapaxes(array[..., direction_slice], axis_index, -1))


_SMALL_INTEGER_DOMAINS = ("uniform(-100, 100)",)
_UNSHIFTED_LOG_SUM_EXP = _make_reduction_formula(
    _wrap_float_reduction(lambda arithmetic, x, axes: arithmetic.log(arithmetic.sum(arithmetic.exp(x), axes)))
)

OPS = [
    _define_reduction_op("Sum", lambda arithmetic, x, axes: arithmetic.sum(x, axes)),
    _define_reduction_op("Mean", compute_mean),
    _define_reduction_op("L1", lambda arithmetic, x, axes: arithmetic.sum(abs(x), axes)),
    _define_reduction_op("SumSquare", _compute_sum_square, integer_domains=_SMALL_INTEGER_DOMAINS),
    _define_reduction_op(
        "L2",
        _wrap_float_reduction(lambda arithmetic, x, axes: arithmetic.sqrt(_compute_sum_square(arithmetic, x, axes))),
        integer_domains=_SMALL_INTEGER_DOMAINS,
    ),
    _define_reduction_op(
        "LogSum",
        _wrap_float_reduction(lambda arithmetic, x, axes: arithmetic.log(arithmetic.sum(x, axes))),
        ("uniform(0, 1)", "normal(100, 1)", "loguniform(0.0001, 1000)", "special"),
        integer_domains=("uniform(1, 100)",),
    ),
    _define_reduction_op(
        "LogSumExp",
        _wrap_float_reduction(compute_log_sum_exp),
        ("uniform(-4, 4)", "normal(100, 1)", "normal(-100, 1)", "special"),
        variants=[define_accepted_variant("unshifted", "the definition", _UNSHIFTED_LOG_SUM_EXP)],
        description="the form shifted by the maximum",
        integer_domains=("uniform(-10, 10)",),
    ),
    _define_reduction_op(
        "Prod",
        lambda arithmetic, x, axes: arithmetic.prod(x, axes),
        ("uniform(0.9, 1.1)", "signed(0.5, 2)", "special"),
        integer_domains=("uniform(-3, 3)",),
    ),
    _define_reduction_op("Max", compute_max, ("uniform(-1, 1)", "uniform(-2, -1)", "special"), is_selection=True),
    _define_reduction_op("Min", compute_min, ("uniform(-1, 1)", "uniform(1, 2)", "special"), is_selection=True),
    Op(
        "CumSum",
        _compute_cumsum,
        [
            *(make_core_config([8, n], axis=1) for n in (16, 256)),
            *(make_config([3, n], axis=-1) for n in VECTOR_TAIL_LENGTHS),
            *(
                make_config([4, 4, 4], axis=a, exclusive=e, reverse=r)
                for a in (0, 1, -1)
                for e in (0, 1)
                for r in (0, 1)
            ),
        ],
        DOMAINS,
        tiling=tiling_rules.make_full_axes_rule(_get_cumsum_axis),
        required_attributes=lambda shapes: {"axis": -1},
    ),
]
