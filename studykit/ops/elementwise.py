"""Elementwise mathematics."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, stack
from ..formats import FORMATS, Array, get_float_format, get_integer_range
from . import tiling_rules
from .definition import (
    VECTOR_TAIL_LENGTHS,
    AlgorithmVariant,
    Config,
    Formula,
    Op,
    add_initializer_configs,
    define_accepted_variant,
    define_faulty_variant,
    define_lossy_variant,
    define_spec_alternative,
    make_config,
    make_core_config,
    mark_nan_unspecified,
    replace_zero_divisors,
)

EDGE_DOMAINS = ("subnormal", "huge", "special")
UNARY_GRID = (
    make_core_config([1024]),
    *(make_config([n]) for n in VECTOR_TAIL_LENGTHS),
    make_config([]),
    make_config([2, 3, 5]),
    make_config([2, 4, 4, 4]),
)
BINARY_GRID = (
    make_core_config([1024], [1024]),
    *(make_config([n], [n]) for n in VECTOR_TAIL_LENGTHS),
    *add_initializer_configs(make_config([4, 4], [4]), make_config([3, 17], []), make_config([2, 4, 4, 4], [4, 1, 1])),
    make_config([4, 4], [4, 1]),
    make_config([5, 1, 3], [2, 1]),
    make_config([], [9]),
)
_POSITIVE_DOMAINS = ("uniform(0.5, 2)", "loguniform(0.0001, 10000)")
_SIGNED_DOMAINS = ("uniform(-4, 4)", "signed(0.0001, 1000)")
_NEAR_ZERO_DOMAIN = "signed(1e-6, 0.01)"
_LOG1P_OPSET = 29  # the opset that introduced Expm1 and Log1p


def define_unary_op(
    name: str, formula: Formula, *domains: str, variants: Sequence[AlgorithmVariant] = (), **op_options: Any
) -> Op:
    """Define a pointwise op of one input, tested on the default sizes, on `domains` and on the edge domains.

    `op_options` are further `Op` fields; a `grid` among them extends the default grid.
    """
    grid = (*UNARY_GRID, *op_options.pop("grid", ()))
    return Op(
        name, formula, grid, (*domains, *EDGE_DOMAINS), variants, tiling=tiling_rules.make_pointwise_tile, **op_options
    )


def define_binary_op(
    name: str, formula: Formula, *domains: str, variants: Sequence[AlgorithmVariant] = (), **op_options: Any
) -> Op:
    """Define a pointwise op of two inputs that broadcast, tested on `domains` and on the edge domains.

    `op_options` are further `Op` fields; a `grid` among them replaces the default grid.
    """
    return Op(
        name,
        formula,
        op_options.pop("grid", BINARY_GRID),
        (*domains, *EDGE_DOMAINS),
        variants,
        tiling=tiling_rules.make_pointwise_tile,
        **op_options,
    )


def _approximate_erf_by_tanh(arithmetic: Arithmetic, x: Value) -> Value:
    """Compute what the tanh form of Gelu uses in place of erf(`x`), where `x` is Gelu's input over √2."""
    return arithmetic.call("tanh", 2 / math.sqrt(math.pi) * (x + 2 * 0.044715 * (arithmetic.square(x) * x)))


def _define_math_function_op(
    name: str, *domains: str, textbook_formula: Formula | None = None, **op_options: Any
) -> Op:
    """Define the unary op `name`, which calls the math library function of that name in lowercase.

    `textbook_formula`, if given, is a form that cancels or overflows for some inputs. It becomes the variant
    "textbook", with the verdict `inaccurate`.
    """
    variants = []
    if textbook_formula:
        variants.append(define_lossy_variant("textbook", "the form through exp or log", textbook_formula))
    return define_unary_op(
        name, lambda arithmetic, x: arithmetic.call(name.lower(), x), *domains, variants=variants, **op_options
    )


def _make_overflow_checked_formula(operation: Callable[[Any, Any], Any]) -> Formula:
    """Return a formula that applies the binary `operation` and marks integer overflow as unspecified."""

    def compute_output(arithmetic: Arithmetic, a: Value, b: Value) -> Value:
        """Apply `operation` to `a` and `b`, marking integer results that overflow as unspecified."""
        result = operation(a, b)
        if not result.is_integer:
            return result
        return arithmetic.mark_integer_overflow(result, operation(a.data * 1.0, b.data * 1.0))

    return compute_output


def compute_division(arithmetic: Arithmetic, a: Value, b: Value) -> Value:
    """Compute `a` / `b`. Integers divide toward zero.

    ONNX defines neither an integer divisor of zero nor the minimum integer divided by −1. Those quotients are
    unspecified, as are those of integers with a nonzero error bound.
    """
    if not a.is_integer:
        return a / b
    quotient = Value(arithmetic, np.asarray((a.data - np.fmod(a.data, b.data)) // b.data))
    overflow_mask = (a.data == get_integer_range(a.data.dtype)[0]) & (b.data.astype(np.int64) == -1) & (a.data != 0)
    return arithmetic.mark_unspecified(quotient, (b.data == 0) | overflow_mask | _compute_uncertain_mask(a, b))


def _compute_uncertain_mask(*values: Value) -> Any:
    """Return a mask of the elements where any of `values` has a nonzero error bound; False if none has bounds."""
    return functools.reduce(operator.or_, (x.error_bound is not None and x.error_bound > 0 for x in values))


def _compute_mod(arithmetic: Arithmetic, a: Value, b: Value, *, fmod: int) -> Value:
    """Compute the remainder of `a` / `b`, with the sign of `a` if `fmod` is set, otherwise that of `b`.

    A remainder is exact, but it jumps by the divisor where an uncertain quotient crosses an integer. An integer
    remainder is unspecified where `b` is 0 or an operand has a nonzero error bound.
    """
    result = Value(arithmetic, np.asarray(np.fmod(a.data, b.data) if fmod else np.mod(a.data, b.data)))
    if result.is_integer:
        return arithmetic.mark_unspecified(result, (b.data == 0) | _compute_uncertain_mask(a, b))
    if np.any(_compute_uncertain_mask(a, b)):
        inherited_bound: Any = _compute_mod_by_division(arithmetic, a, b, fmod=fmod).error_bound
        result = arithmetic.add_error_bound(result, np.where(_compute_uncertain_mask(a, b), inherited_bound, 0))
    return result if fmod else result + 0.0  # the adjustment to the divisor's sign rounds


def _compute_mod_by_division(arithmetic: Arithmetic, a: Value, b: Value, *, fmod: int) -> Value:
    """Compute the remainder as a − b·trunc(a/b), or with floor in place of trunc if `fmod` is 0."""
    a, b = arithmetic.to_float(a), arithmetic.to_float(b)
    return a - b * arithmetic.apply_step_function(np.trunc if fmod else np.floor, a / b)


def _compute_pow(arithmetic: Arithmetic, x: Value, y: Value) -> Value:
    """Compute `x` to the power `y`. For an integer `x` the result is truncated, and overflow is unspecified.

    If both are integers, it is also unspecified where either has a nonzero error bound.
    """
    if not x.is_integer:
        return arithmetic.call("pow", x, Value(arithmetic, y.data * 1.0, y.error_bound, y.error_variance))
    float_power = np.power(x.data * 1.0, y.data * 1.0)
    if not y.is_integer:
        truncated = arithmetic.apply_step_function(np.trunc, arithmetic.call("pow", arithmetic.to_float(x), y))
        result = Value(arithmetic, truncated.data.astype(x.data.dtype), truncated.error_bound, truncated.error_variance)
        return arithmetic.mark_integer_overflow(result, float_power)
    power = np.power(x.data.astype(np.int64), np.abs(y.data).astype(np.int64))
    result = Value(arithmetic, np.where((y.data < 0) & (np.abs(x.data) != 1), 0, power).astype(x.data.dtype))
    result = arithmetic.mark_integer_overflow(result, float_power)
    return arithmetic.mark_unspecified(result, _compute_uncertain_mask(x, y))


def _compute_pow_by_log(arithmetic: Arithmetic, x: Value, y: Value) -> Value:
    """Compute `x` to the power `y` as ±exp(y·log|x|).

    Elements where `x` is 0, or the power or x·y is not finite, get numpy's power instead, as kernels special-case them.
    An integer `x` is passed to `_compute_pow`.
    """
    if x.is_integer:
        return _compute_pow(arithmetic, x, y)
    magnitude = arithmetic.exp(arithmetic.to_float(y) * arithmetic.log(abs(x)))
    power = np.power(x.data, y.data)
    # Kernels special-case the elements outside this mask.
    regular_mask = np.isfinite(power) & np.isfinite(x.data * y.data) & (x.data != 0)
    signed_power = arithmetic.where(Value(arithmetic, power < 0), -magnitude, magnitude)
    return arithmetic.where(Value(arithmetic, regular_mask), signed_power, power)


def _make_clip_formula(has_finite_defaults: bool) -> Formula:
    """Return Clip's formula. With `has_finite_defaults`, an omitted bound is the float type's finite limit.

    That is what ONNX's text says, and it clips infinities. Otherwise, as in ONNX's function body, an omitted bound does
    not clip.
    """

    def compute_output(arithmetic: Arithmetic, x: Value, low: Any = None, high: Any = None, **attrs: float) -> Value:
        """Clip `x` to [`low`, `high`], or to the `min` and `max` attributes.

        NaN results are unspecified. An attribute at float32's largest magnitude or beyond counts as omitted.
        """
        bounds = [attrs.get("min", low), attrs.get("max", high)]  # attributes before opset 11
        max_magnitude = get_float_format(x.dtype).max_finite if has_finite_defaults and not x.is_integer else np.inf
        sides = ((arithmetic.maximum, -max_magnitude), (arithmetic.minimum, max_magnitude))
        for bound, (apply_bound, default_bound) in zip(bounds, sides, strict=True):
            if bound is None or (isinstance(bound, float) and abs(bound) >= FORMATS["float32"].max_finite):
                bound = None if x.is_integer else Value(arithmetic, np.array(default_bound))
            if bound is not None:
                x = apply_bound(x, bound)
        return mark_nan_unspecified(arithmetic, x)

    return compute_output


def _compute_sum(arithmetic: Arithmetic, *terms: Value) -> Value:
    """Add `terms` elementwise. More than two are summed as a reduction, in any order."""
    if len(terms) <= 2:
        return functools.reduce(operator.add, terms)
    return arithmetic.sum(stack(terms), 0)[0]


def _define_step_op(name: str, step_function: Callable[[Array], Array], *variants: AlgorithmVariant) -> Op:
    """Define the unary op `name` that applies a piecewise constant `step_function`, such as floor."""
    domains = "uniform(-8, 8)", "halves(-100, 100)", "wide"
    return define_unary_op(
        name, lambda arithmetic, x: arithmetic.apply_step_function(step_function, x), *domains, variants=variants
    )


def _prepare_divisor(inputs: list[Any], *_: Any) -> None:
    """Replace the zeros of an integer divisor, `inputs[1]`, with 1, in place. A float divisor is unchanged."""
    inputs[1] = replace_zero_divisors(inputs[1])


_INTEGER_DIVISION_DOMAINS = ("uniform(-100, 100)", "wide; uniform(-1000, 1000)", "special")
_MOD_GRID = [Config(config.shapes, {"fmod": 1}, config.core, config.constant) for config in BINARY_GRID]
_VARIADIC_GRID = (*BINARY_GRID, make_config([17], [17], [17]), make_config([3, 4], [4], [3, 1], []))
_TIES_AWAY_VARIANT = define_faulty_variant(
    "away",
    "rounding ties away from zero",
    lambda arithmetic, x: arithmetic.apply_step_function(lambda v: np.trunc(v + np.copysign(0.5, v)), x),
)

OPS = [
    _define_math_function_op("Exp", "uniform(-4, 4)", "uniform(-10, 10)", "uniform(-87, 88)", _NEAR_ZERO_DOMAIN),
    _define_math_function_op("Log", *_POSITIVE_DOMAINS, "uniform(0.99, 1.01)"),
    _define_math_function_op(
        "Expm1",
        "uniform(-4, 4)",
        _NEAR_ZERO_DOMAIN,
        textbook_formula=lambda arithmetic, x: arithmetic.exp(x) - 1,
        opset=_LOG1P_OPSET,
    ),
    _define_math_function_op(
        "Log1p",
        "uniform(-0.9, 4)",
        _NEAR_ZERO_DOMAIN,
        textbook_formula=lambda arithmetic, x: arithmetic.log(1 + x),
        opset=_LOG1P_OPSET,
    ),
    _define_math_function_op("Sqrt", *_POSITIVE_DOMAINS),
    define_unary_op(
        "Erf",
        lambda arithmetic, x: arithmetic.call("erf", x),
        "uniform(-4, 4)",
        _NEAR_ZERO_DOMAIN,
        variants=[define_faulty_variant("tanh", "the tanh form of Gelu in place of erf", _approximate_erf_by_tanh)],
    ),
    *(
        _define_math_function_op(name, "uniform(-3.14, 3.14)", "uniform(-100, 100)", _NEAR_ZERO_DOMAIN)
        for name in ("Sin", "Cos", "Tan")
    ),
    *(_define_math_function_op(name, "uniform(-1, 1)", _NEAR_ZERO_DOMAIN) for name in ("Asin", "Acos")),
    _define_math_function_op("Atan", *_SIGNED_DOMAINS),
    _define_math_function_op(
        "Sinh",
        "uniform(-10, 10)",
        _NEAR_ZERO_DOMAIN,
        textbook_formula=lambda arithmetic, x: (arithmetic.exp(x) - arithmetic.exp(-x)) * 0.5,
    ),
    _define_math_function_op(
        "Cosh",
        "uniform(-10, 10)",
        _NEAR_ZERO_DOMAIN,
        textbook_formula=lambda arithmetic, x: (arithmetic.exp(x) + arithmetic.exp(-x)) * 0.5,
    ),
    _define_math_function_op(
        "Tanh",
        "uniform(-4, 4)",
        "uniform(-20, 20)",
        _NEAR_ZERO_DOMAIN,
        textbook_formula=lambda arithmetic, x: 1 - 2 / (arithmetic.exp(2 * x) + 1),
    ),
    _define_math_function_op(
        "Asinh", *_SIGNED_DOMAINS, textbook_formula=lambda arithmetic, x: arithmetic.log(x + arithmetic.sqrt(x * x + 1))
    ),
    _define_math_function_op(
        "Acosh",
        "uniform(1, 4)",
        "loguniform(1, 10000)",
        textbook_formula=lambda arithmetic, x: arithmetic.log(x + arithmetic.sqrt(x * x - 1)),
    ),
    _define_math_function_op(
        "Atanh",
        "uniform(-1, 1)",
        _NEAR_ZERO_DOMAIN,
        textbook_formula=lambda arithmetic, x: arithmetic.log((1 + x) / (1 - x)) * 0.5,
    ),
    define_unary_op("Abs", lambda arithmetic, x: abs(x), *_SIGNED_DOMAINS, is_selection=True),
    define_unary_op("Neg", lambda arithmetic, x: -x, *_SIGNED_DOMAINS, is_selection=True),
    define_unary_op("Reciprocal", lambda arithmetic, x: 1.0 / x, *_SIGNED_DOMAINS),
    define_unary_op(
        "Sign",
        lambda arithmetic, x: arithmetic.mark_unspecified(arithmetic.apply_step_function(np.sign, x), x.data != x.data),
        "halves(-4, 4)",
    ),
    _define_step_op("Floor", np.floor),
    _define_step_op("Ceil", np.ceil),
    _define_step_op("Round", np.rint, _TIES_AWAY_VARIANT),
    define_binary_op(
        "Add", _make_overflow_checked_formula(operator.add), *_SIGNED_DOMAINS, "uniform(1, 2); uniform(-2, -1)"
    ),
    define_binary_op("Sub", _make_overflow_checked_formula(operator.sub), *_SIGNED_DOMAINS, "uniform(1, 2)"),
    define_binary_op(
        "Mul",
        _make_overflow_checked_formula(operator.mul),
        *_SIGNED_DOMAINS,
        integer_domains=("uniform(-100, 100)", "wide; uniform(-9, 9)"),
    ),
    define_binary_op(
        "Div",
        compute_division,
        *_SIGNED_DOMAINS,
        integer_domains=_INTEGER_DIVISION_DOMAINS,
        prepare_inputs=_prepare_divisor,
    ),
    define_binary_op(
        "Mod",
        _compute_mod,
        "uniform(-100, 100); uniform(-4, 4)",
        "signed(0.001, 1000)",
        variants=[define_lossy_variant("division", "the remainder a − b·trunc(a/b)", _compute_mod_by_division)],
        grid=[*_MOD_GRID, *(Config([[n], [n]], {"fmod": 0}, n > 17, integers=True) for n in (7, 17, 1024))],
        integer_domains=_INTEGER_DIVISION_DOMAINS,
        prepare_inputs=_prepare_divisor,
    ),
    define_binary_op(
        "Pow",
        _compute_pow,
        "uniform(0.1, 4); uniform(-3, 3)",
        "uniform(-4, 4); halves(-4, 4)",
        variants=[define_accepted_variant("log", "the form exp(y·log x)", _compute_pow_by_log)],
        integer_domains=("uniform(-9, 9); uniform(0, 5)", "uniform(-40, 40); uniform(0, 11)"),
    ),
    define_binary_op(
        "Max",
        lambda arithmetic, *xs: mark_nan_unspecified(arithmetic, functools.reduce(arithmetic.maximum, xs)),
        "uniform(-4, 4)",
        grid=_VARIADIC_GRID,
        is_selection=True,
    ),
    define_binary_op(
        "Min",
        lambda arithmetic, *xs: mark_nan_unspecified(arithmetic, functools.reduce(arithmetic.minimum, xs)),
        "uniform(-4, 4)",
        grid=_VARIADIC_GRID,
        is_selection=True,
    ),
    define_binary_op("Sum", _compute_sum, *_SIGNED_DOMAINS, grid=_VARIADIC_GRID),
    define_binary_op(
        "Mean",
        lambda arithmetic, *xs: _compute_sum(arithmetic, *xs) / float(len(xs)),
        *_SIGNED_DOMAINS,
        grid=_VARIADIC_GRID,
    ),
    Op(
        "Clip",
        _make_clip_formula(has_finite_defaults=True),
        [
            make_core_config([1024], min=-2, max=3),
            *(make_config([n], min=-2, max=3) for n in VECTOR_TAIL_LENGTHS),
            make_config([17], min=0),
            make_config([17], max=1),
            make_config([17], min=2, max=1),
            *add_initializer_configs(make_config([4, 5], [], [])),
        ],
        ("uniform(-4, 4)", *EDGE_DOMAINS),
        [
            define_spec_alternative(
                "unbounded",
                "an omitted bound that lets infinities through",
                _make_clip_formula(has_finite_defaults=False),
            )
        ],
        tiling=tiling_rules.make_pointwise_tile,
    ),
]
