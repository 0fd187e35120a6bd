"""onnxruntime's fused activations: Gelu with a bias, and its approximations."""

from collections.abc import Callable

from ..arithmetic import Arithmetic, Value
from . import elementwise, tiling_rules
from .definition import (
    VECTOR_TAIL_LENGTHS,
    Formula,
    add_initializer_configs,
    make_config,
    make_core_config,
    round_to_float32,
    round_to_storage_dtype,
)
from .fusion import define_fused_bias_op, define_fused_op

_QUICK_GELU_ALPHA = round_to_float32(1.702)


def _make_gelu_adapter(approximate: str) -> Callable[..., Formula]:
    """Return a function that wraps a Gelu formula as Gelu(X + bias) with the given `approximate` mode.

    The function also takes `rounds_sum`, to round X + bias to the tensor's type, and `adds_bias`, false to omit the
    bias.
    """

    def adapt_formula(gelu: Formula, rounds_sum: bool = False, adds_bias: bool = True) -> Formula:
        """Return a formula that applies `gelu` to X + bias; `rounds_sum` rounds that sum to the tensor's type.

        A false `adds_bias` omits the bias.
        """

        def compute_output(arithmetic: Arithmetic, X: Value, bias: Value | None = None) -> Value:
            """Compute Gelu of `X` plus the optional `bias`."""
            if bias is not None and adds_bias:
                X = X + arithmetic.broadcast_along_axis("the bias", bias, X.shape, -1)
            total = round_to_storage_dtype(arithmetic, X, arithmetic.dtype) if rounds_sum else X
            return gelu(arithmetic, total, approximate=approximate)

        return compute_output

    return adapt_formula


def _make_split_gelu_formula(gelu: Formula, rounds_sum: bool = False, adds_bias: bool = True) -> Formula:
    """Return BiasSplitGelu's formula from `gelu`; `rounds_sum` rounds X + bias to the tensor's type.

    A false `adds_bias` omits the bias.
    """

    def compute_output(arithmetic: Arithmetic, X: Value, bias: Value) -> Value:
        """Split `X` + `bias` in two along the last axis, and multiply the first half by Gelu of the second."""
        total = X + bias if adds_bias else X
        total = round_to_storage_dtype(arithmetic, total, arithmetic.dtype) if rounds_sum else total
        half_width = X.shape[-1] // 2
        return total[..., :half_width] * gelu(arithmetic, total[..., half_width:], approximate="none")

    return compute_output


def _make_quick_gelu_formula(sigmoid: Formula) -> Formula:
    """Return QuickGelu's formula from the formula `sigmoid`."""

    def compute_output(arithmetic: Arithmetic, X: Value, *, alpha: float = _QUICK_GELU_ALPHA) -> Value:
        """Compute X·sigmoid(`alpha`·X)."""
        return X * sigmoid(arithmetic, X * alpha)

    return compute_output


_GELU_DOMAINS = ("uniform(-4, 4)", "uniform(-10, 10)")
_BIAS_GRID = [
    make_core_config([8, 128], [128]),
    *(make_config([3, n], [n]) for n in VECTOR_TAIL_LENGTHS),
    *add_initializer_configs(make_config([4, 4, 4], [4])),
]

OPS = [
    define_fused_op(
        "com.microsoft.Gelu",
        "Gelu",
        _make_gelu_adapter("none"),
        elementwise.UNARY_GRID,
        _GELU_DOMAINS,
        tiling=tiling_rules.make_pointwise_tile,
    ),
    define_fused_bias_op(
        "com.microsoft.BiasGelu",
        "Gelu",
        _make_gelu_adapter("none"),
        _BIAS_GRID,
        _GELU_DOMAINS,
        tiling=tiling_rules.make_pointwise_tile,
    ),
    define_fused_bias_op(
        "com.microsoft.FastGelu",
        "Gelu",
        _make_gelu_adapter("tanh"),
        [*_BIAS_GRID, make_config([17])],
        _GELU_DOMAINS,
        tiling=tiling_rules.make_pointwise_tile,
    ),
    define_fused_bias_op(
        "com.microsoft.BiasSplitGelu",
        "Gelu",
        _make_split_gelu_formula,
        [make_core_config([1, 2, 2560], [2560])],
        _GELU_DOMAINS,
    ),
    define_fused_op(
        "com.microsoft.QuickGelu",
        "Sigmoid",
        _make_quick_gelu_formula,
        [*elementwise.UNARY_GRID, make_config([64], alpha=1.0)],
        _GELU_DOMAINS,
        tiling=tiling_rules.make_pointwise_tile,
    ),
]
