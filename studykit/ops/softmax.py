"""Softmax and LogSoftmax."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..arithmetic import Arithmetic, Value
from . import tiling_rules
from .definition import (
    VECTOR_TAIL_LENGTHS,
    Config,
    Formula,
    Op,
    define_accepted_variant,
    define_faulty_variant,
    define_lossy_variant,
    make_config,
    make_core_config,
)
from .reductions import compute_log_sum_exp, subtract_max
from .tiling_rules import NodeLayout

SoftmaxRule = Callable[[Arithmetic, Value, tuple[int, ...]], Value]
_MAX_RESCALING_ERROR = 2.0**-8  # the relative error allowed in a running softmax's sum; more affects the third digit
_MAX_PROBABILITY_ERROR = 1 + 2.0**-4  # the range [0, 1], and 8 ULP of bfloat16 for an approximate reciprocal


def _make_formula(rule: SoftmaxRule, swaps_axis_rule: bool = False) -> Formula:
    """Return a formula that applies `rule(arithmetic, x, axes)` over the axes that `axis` and the opset select.

    From opset 13 that is `axis` alone; before, it is `axis` and all later axes. `swaps_axis_rule` injects the fault of
    exchanging those two conventions.
    """

    def compute_output(arithmetic: Arithmetic, x: Value, *, axis: int) -> Value:
        """Apply `rule` to `x` along `axis`. Rows with a NaN or +∞ are unspecified."""
        axis = np.lib.array_utils.normalize_axis_index(axis, x.ndim)
        axes = tuple(range(axis, x.ndim)) if (arithmetic.opset < 13) != swaps_axis_rule else (axis,)
        # With a NaN or +∞ in a row, the definition and the shifted form disagree.
        return arithmetic.mark_unspecified(rule(arithmetic, x, axes), ~(x.data < np.inf).all(axes, keepdims=True))

    return compute_output


def _compute_unshifted_softmax(arithmetic: Arithmetic, x: Value, axes: tuple[int, ...]) -> Value:
    """Compute exp(x) / sum(exp(x)) over `axes`, without subtracting the maximum."""
    exponentials = arithmetic.exp(x)
    return exponentials / arithmetic.sum(exponentials, axes)


def _compute_softmax(arithmetic: Arithmetic, x: Value, axes: tuple[int, ...]) -> Value:
    """Compute the softmax of `x` over `axes`, after subtracting the maximum.

    If `x` has error bounds, those of the result are capped at `_MAX_PROBABILITY_ERROR`, and a row in which an input's
    bound is infinite is unspecified.
    """
    probabilities = _compute_unshifted_softmax(arithmetic, subtract_max(arithmetic, x, axes)[0], axes)
    if x.error_bound is None:
        return probabilities
    has_unbounded_input = np.isinf(x.error_bound).any(axes, keepdims=True)
    probabilities = arithmetic.limit_error(probabilities, _MAX_PROBABILITY_ERROR)
    return arithmetic.mark_unspecified(probabilities, has_unbounded_input)


def _compute_online_softmax(arithmetic: Arithmetic, x: Value, axes: tuple[int, ...]) -> Value:
    """Compute softmax with the error bound of a one-pass kernel, which rescales its sum at each new maximum.

    Each new maximum adds eps / 4 to the sum's relative error bound, up to `_MAX_RESCALING_ERROR`. They add linearly
    because, in a sorted row, the errors of the rescaling factors can all have the same sign.
    """
    exponentials = arithmetic.exp(subtract_max(arithmetic, x, axes)[0])
    denominator = arithmetic.sum(exponentials, axes)
    rescale_count = np.sum(np.diff(np.maximum.accumulate(x.data, axes[-1]), axis=axes[-1]) > 0, axes, keepdims=True)
    # Each rescaling factor is just under 1, where half a ULP is eps / 4.
    relative_error = np.minimum(rescale_count * arithmetic.fmt.eps / 4, _MAX_RESCALING_ERROR)
    return exponentials / arithmetic.add_error_bound(denominator, np.nan_to_num(relative_error * denominator.data))


def _compute_log_softmax(arithmetic: Arithmetic, x: Value, axes: tuple[int, ...]) -> Value:
    """Compute the log-softmax of `x` over `axes` with log1p.

    The largest term is exactly 1, so omitting it from the sum preserves the precision of the other terms.
    """
    shifted_x, _ = subtract_max(arithmetic, x, axes)
    is_maximum = shifted_x.data == 0
    terms = arithmetic.where(
        Value(arithmetic, is_maximum), arithmetic.call("expm1", shifted_x), arithmetic.exp(shifted_x)
    )
    remaining_sum = arithmetic.sum(terms, axes)
    extra_maximum_count = arithmetic.sum(Value(arithmetic, is_maximum * 1), axes).data - 1.0
    return shifted_x - arithmetic.call("log1p", remaining_sum + extra_maximum_count)


def _compute_shifted_log_softmax(arithmetic: Arithmetic, x: Value, axes: tuple[int, ...]) -> Value:
    """Compute s − log(sum(exp(s))) over `axes`, where s is `x` minus its maximum."""
    shifted_x, _ = subtract_max(arithmetic, x, axes)
    return shifted_x - arithmetic.log(arithmetic.sum(arithmetic.exp(shifted_x), axes))


def _get_softmax_axes(layout: NodeLayout) -> Sequence[int]:
    """Return the axes that the Softmax node described by `layout` normalizes over, at its opset."""
    return tiling_rules.get_axes_from_attribute(layout) if layout.opset < 13 else [layout.attrs["axis"]]


def _define_softmax_op(
    name: str, rule: SoftmaxRule, description: str, *alternatives: tuple[str, str, SoftmaxRule]
) -> Op:
    """Define the op `name` from `rule`; `alternatives` are accepted variants as (name, description, rule).

    The faulty variant "opset" is added, and for Softmax the lossy variant "logsumexp".
    """
    variants = [
        define_accepted_variant(variant_name, variant_description, _make_formula(variant_rule))
        for variant_name, variant_description, variant_rule in alternatives
    ]
    variants.append(
        define_faulty_variant("opset", "the axis rule of another opset", _make_formula(rule, swaps_axis_rule=True))
    )
    if name == "Softmax":
        log_sum_exp_formula = _make_formula(
            lambda arithmetic, x, axes: arithmetic.exp(x - compute_log_sum_exp(arithmetic, x, axes))
        )
        variants.append(
            define_lossy_variant(
                "logsumexp", "the form exp(x − logsumexp x), with the maximum added back", log_sum_exp_formula
            )
        )
    grid = [
        *(make_core_config([math.ceil(2048 / n), n]) for n in (16, 256, 2048)),
        *(make_config([3, n]) for n in VECTOR_TAIL_LENGTHS),
        *(make_config([4, 4, 4], axis=axis) for axis in (0, 1, 2, -2)),
        make_config([2, 3, 5, 7], axis=1),
        *(Config([[2, 3, 4]], {"axis": axis}, opset=11) for axis in (0, 1, 2)),
    ]
    return Op(
        name,
        _make_formula(rule),
        grid,
        ("uniform(-4, 4)", "normal(0, 10)", "normal(100, 1)", "special"),
        variants,
        description=description,
        tiling=tiling_rules.make_full_axes_rule(_get_softmax_axes),
    )


OPS = [
    _define_softmax_op(
        "Softmax",
        _compute_softmax,
        "the form shifted by the maximum",
        ("unshifted", "the definition", _compute_unshifted_softmax),
        ("running", "the form with a running maximum", _compute_online_softmax),
        (
            "log",
            "the shifted form exp(x − logsumexp x)",
            lambda arithmetic, x, axes: arithmetic.exp(_compute_shifted_log_softmax(arithmetic, x, axes)),
        ),
    ),
    _define_softmax_op(
        "LogSoftmax",
        _compute_log_softmax,
        "the form with log1p",
        ("shifted", "the form shifted by the maximum", _compute_shifted_log_softmax),
        (
            "definition",
            "the definition",
            lambda arithmetic, x, axes: arithmetic.log(_compute_softmax(arithmetic, x, axes)),
        ),
        (
            "subtracted",
            "the form x − logsumexp x",
            lambda arithmetic, x, axes: x - compute_log_sum_exp(arithmetic, x, axes),
        ),
    ),
]
