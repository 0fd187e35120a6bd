"""Activation ops. Where ONNX's definition cancels, the oracle is a stable form and the definition is a variant."""

import math

import numpy as np

from ..arithmetic import Arithmetic, Value
from .definition import (
    AlgorithmVariant,
    Config,
    Formula,
    Op,
    add_initializer_configs,
    define_accepted_variant,
    define_faulty_variant,
    define_lossy_variant,
    make_config,
    make_core_config,
    mark_nan_unspecified,
)
from .elementwise import BINARY_GRID, define_binary_op, define_unary_op

_DEFAULT_DOMAINS = ("uniform(-4, 4)", "uniform(-20, 20)", "signed(1e-6, 0.01)")
_NEGATIVE_TAIL_DOMAIN = "uniform(-180, -20)"


def _define_spec_formula_variant(formula: Formula) -> AlgorithmVariant:
    """Return an accepted variant named "definition" for `formula`, the formula as ONNX writes it."""
    return define_accepted_variant("definition", "the definition", formula)


def _compute_sigmoid(arithmetic: Arithmetic, x: Value) -> Value:
    """Compute sigmoid(x) from exp(−|x|), which cannot overflow."""
    exp_negative_abs = arithmetic.exp(-abs(x))
    # Both branches agree at 0, so an uncertain sign adds no error.
    numerator = arithmetic.where(x.without_error() < 0, exp_negative_abs, 1.0)
    return numerator / (1 + exp_negative_abs)


def _compute_softplus(arithmetic: Arithmetic, x: Value) -> Value:
    """Compute softplus(x) in the stable form max(x, 0) + log1p(exp(−|x|))."""
    return arithmetic.maximum(x, 0.0) + arithmetic.call("log1p", arithmetic.exp(-abs(x)))


def _compute_naive_softplus(arithmetic: Arithmetic, x: Value) -> Value:
    """Compute softplus(x) by its definition, log(1 + exp(x))."""
    return arithmetic.log(1 + arithmetic.exp(x))


def _compute_gelu_tanh_argument(arithmetic: Arithmetic, x: Value) -> Value:
    """Compute √(2/π)·(x + 0.044715·x³), the argument of tanh in Gelu's approximation."""
    return math.sqrt(2 / math.pi) * (x + 0.044715 * (arithmetic.square(x) * x))


def _compute_gelu(arithmetic: Arithmetic, x: Value, *, approximate: str) -> Value:
    """Compute Gelu without cancellation: through sigmoid if `approximate` is "tanh", otherwise through erfc."""
    if approximate == "tanh":
        return x * _compute_sigmoid(arithmetic, 2 * _compute_gelu_tanh_argument(arithmetic, x))
    return 0.5 * x * arithmetic.call("erfc", -x * math.sqrt(0.5))


def _compute_naive_gelu(arithmetic: Arithmetic, x: Value, *, approximate: str) -> Value:
    """Compute Gelu by its definition ½·x·(1 + f), where f is tanh if `approximate` is "tanh", otherwise erf."""
    if approximate == "tanh":
        odd_term = arithmetic.call("tanh", _compute_gelu_tanh_argument(arithmetic, x))
    else:
        odd_term = arithmetic.call("erf", x / math.sqrt(2))
    return 0.5 * x * (1 + odd_term)


def _make_fixed_gelu_formula(approximate: str) -> Formula:
    """Return a Gelu formula that always uses `approximate`, ignoring the node's own attribute."""
    return lambda arithmetic, x, **_: _compute_naive_gelu(arithmetic, x, approximate=approximate)


def _define_exponential_unit(name: str, formula: Formula, *grid: Config) -> Op:
    """Define the op `name` (Elu, Selu or Celu), with `grid` added to the default configurations.

    The first argument of `formula` is a function that computes exp(x) − 1. The op's formula passes expm1, and its
    accepted variant passes the subtraction that ONNX writes.
    """

    def compute_with_expm1(arithmetic: Arithmetic, x: Value, **attrs: float) -> Value:
        """Evaluate `formula` with expm1, which does not cancel near zero."""
        return formula(lambda t: arithmetic.call("expm1", t), arithmetic, x, **attrs)

    def compute_with_exp(arithmetic: Arithmetic, x: Value, **attrs: float) -> Value:
        """Evaluate `formula` with exp(x) − 1, as ONNX defines it."""
        return formula(lambda t: arithmetic.exp(t) - 1, arithmetic, x, **attrs)

    return define_unary_op(
        name,
        compute_with_expm1,
        *_DEFAULT_DOMAINS,
        variants=[_define_spec_formula_variant(compute_with_exp)],
        description="the form with expm1",
        grid=grid,
    )


def _compute_hard_sigmoid(arithmetic: Arithmetic, x: Value, *, alpha: float, beta: float) -> Value:
    """Compute `alpha`·x + `beta`, clipped to [0, 1]. The result for NaN is unspecified."""
    return mark_nan_unspecified(arithmetic, arithmetic.minimum(arithmetic.maximum(alpha * x + beta, 0.0), 1.0))


def _compute_prelu(arithmetic: Arithmetic, x: Value, slope: Value) -> Value:
    """Compute PRelu: x·`slope` where `x` is negative, otherwise `x`. Integer overflow is unspecified."""
    non_unit_axes = [axis - slope.ndim for axis, n in enumerate(slope.shape) if n > 1]
    if len(non_unit_axes) == 1 and slope.ndim <= x.ndim and x.shape[non_unit_axes[0]] > 1:
        slope = arithmetic.broadcast_along_axis("the slope", slope, x.shape, non_unit_axes[0])
    scaled = x * slope
    is_negative = x < 0
    if x.is_integer:
        scaled = arithmetic.mark_integer_overflow(scaled, x.data * 1.0 * slope.data)
    return arithmetic.where(is_negative, scaled, x)


def _compute_shrink(arithmetic: Arithmetic, x: Value, *, lambd: float, bias: float) -> Value:
    """Compute ONNX's Shrink: x + `bias` below −`lambd`, x − `bias` above `lambd`, otherwise 0.

    The result is cast to the type of `x`.
    """
    x_float = arithmetic.to_float(x)
    y = arithmetic.where(x_float < -lambd, x_float + bias, arithmetic.where(x_float > lambd, x_float - bias, 0.0))
    return Value(arithmetic, y.data.astype(x.data.dtype), y.error_bound, y.error_variance)


OPS = [
    define_unary_op(
        "Relu",
        lambda arithmetic, x: mark_nan_unspecified(arithmetic, arithmetic.maximum(x, np.zeros((), x.data.dtype))),
        "uniform(-4, 4)",
        is_selection=True,
    ),
    define_unary_op(
        "Sigmoid",
        _compute_sigmoid,
        *_DEFAULT_DOMAINS,
        _NEGATIVE_TAIL_DOMAIN,
        variants=[
            _define_spec_formula_variant(lambda arithmetic, x: 1 / (1 + arithmetic.exp(-x))),
            define_accepted_variant(
                "ratio",
                "the form exp(x) / (1 + exp(x))",
                lambda arithmetic, x: arithmetic.exp(x) / (1 + arithmetic.exp(x)),
            ),
            define_lossy_variant(
                "tanh",
                "the form ½ + ½·tanh(x/2)",
                lambda arithmetic, x: 0.5 + 0.5 * arithmetic.call("tanh", x * 0.5),
            ),
        ],
        description="the form with exp(−|x|)",
    ),
    define_unary_op(
        "Softplus",
        _compute_softplus,
        *_DEFAULT_DOMAINS,
        _NEGATIVE_TAIL_DOMAIN,
        variants=[_define_spec_formula_variant(_compute_naive_softplus)],
        description="the form with log1p",
    ),
    define_unary_op("Softsign", lambda arithmetic, x: x / (1 + abs(x)), *_DEFAULT_DOMAINS),
    define_unary_op(
        "Gelu",
        _compute_gelu,
        *_DEFAULT_DOMAINS,
        variants=[
            _define_spec_formula_variant(_compute_naive_gelu),
            define_faulty_variant("tanh", "the tanh form of Gelu", _make_fixed_gelu_formula("tanh")),
            define_faulty_variant(
                "erf",
                "the erf form of Gelu, though the tanh form was asked for",
                _make_fixed_gelu_formula("none"),
            ),
            define_faulty_variant(
                "quick",
                "the form x·sigmoid(1.702·x)",
                lambda arithmetic, x, **_: x * _compute_sigmoid(arithmetic, 1.702 * x),
            ),
        ],
        description="the form without cancellation",
        grid=[make_config([n], approximate="tanh") for n in (7, 16, 1024)],
    ),
    define_unary_op(
        "Mish",
        lambda arithmetic, x: x * arithmetic.call("tanh", _compute_softplus(arithmetic, x)),
        *_DEFAULT_DOMAINS,
        variants=[
            _define_spec_formula_variant(
                lambda arithmetic, x: x * arithmetic.call("tanh", _compute_naive_softplus(arithmetic, x))
            )
        ],
        description="the form with log1p",
    ),
    define_unary_op(
        "Swish",
        lambda arithmetic, x, *, alpha: x * _compute_sigmoid(arithmetic, alpha * x),
        *_DEFAULT_DOMAINS,
        opset=24,
        grid=[make_config([64], alpha=1.5)],
    ),
    _define_exponential_unit(
        "Elu",
        lambda expm1, arithmetic, x, *, alpha: arithmetic.where(x < 0, alpha * expm1(x), x),
        make_config([64], alpha=0.3),
    ),
    _define_exponential_unit(
        "Selu",
        lambda expm1, arithmetic, x, *, alpha, gamma: gamma * arithmetic.where(x > 0, x, alpha * expm1(x)),
        make_config([64], alpha=2.0, gamma=3.0),
    ),
    _define_exponential_unit(
        "Celu",
        lambda expm1, arithmetic, x, *, alpha: mark_nan_unspecified(
            arithmetic, arithmetic.where(x < 0, alpha * expm1(x / alpha), x)
        ),
        make_config([64], alpha=2.5),
    ),
    define_unary_op(
        "LeakyRelu",
        lambda arithmetic, x, *, alpha: arithmetic.where(x < 0, alpha * x, x),
        *_DEFAULT_DOMAINS,
        grid=[make_config([64], alpha=alpha) for alpha in (0.2, -3.0)],
    ),
    define_unary_op(
        "ThresholdedRelu",
        lambda arithmetic, x, *, alpha: arithmetic.where(x > alpha, x, 0.0),
        "halves(-4, 4)",
        grid=[make_config([64], alpha=2.5)],
    ),
    define_unary_op(
        "Shrink", _compute_shrink, "uniform(-4, 4)", integer_domains=(), grid=[make_config([64], lambd=1.5, bias=0.25)]
    ),
    define_unary_op(
        "HardSigmoid", _compute_hard_sigmoid, *_DEFAULT_DOMAINS, grid=[make_config([64], alpha=0.5, beta=0.6)]
    ),
    define_unary_op(
        "HardSwish",
        lambda arithmetic, x: x * (arithmetic.minimum(arithmetic.maximum(x + 3, 0.0), 6.0) / 6),
        *_DEFAULT_DOMAINS,
        variants=[
            _define_spec_formula_variant(
                lambda arithmetic, x: x * _compute_hard_sigmoid(arithmetic, x, alpha=1 / 6, beta=0.5)
            )
        ],
        description="the form x·clip(x + 3, 0, 6)/6",
    ),
    define_binary_op(
        "PRelu",
        _compute_prelu,
        "uniform(-4, 4)",
        grid=[
            make_core_config([1024], [1024]),
            *BINARY_GRID[1:-2],
            *add_initializer_configs(make_config([2, 3, 5], [3, 1])),
        ],
        integer_domains=("uniform(-100, 100)", "wide; uniform(-9, 9)"),
    ),
]
