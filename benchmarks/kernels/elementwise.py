"""Elementwise functions and activations."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from .arithmetic import KernelArithmetic, erf, round_significand
from .assembly import ProblemSpec, make_node, round_float_attribute
from .draws import ProblemSampler
from .problem import FLOAT32, FLOAT64

SHAPE = (7, 75)


def draw_arguments(sampler: ProblemSampler, max_magnitude: float = 9) -> np.ndarray:
    """Return a randomly scaled input tensor, clipped to ±`max_magnitude`."""
    values = sampler.draw_float64(*SHAPE) * sampler.choose_option([0.05, 1, 1, 3])
    return sampler.cast_to_tensor_dtype(np.clip(values, -max_magnitude, max_magnitude))


def draw_positive_arguments(sampler: ProblemSampler) -> np.ndarray:
    """Return a randomly scaled input tensor whose values are at least 0.01."""
    magnitudes = np.abs(sampler.draw_float64(*SHAPE)) * sampler.choose_option([0.1, 1, 20])
    return sampler.cast_to_tensor_dtype(magnitudes + 0.01)


def interpolate_from_table(
    arithmetic: KernelArithmetic, x: np.ndarray, function: Callable, sampler: ProblemSampler
) -> np.ndarray:
    """Return `function` of `x` by linear interpolation in a table too coarse for the tensor dtype."""
    grid = np.linspace(-16, 16, 2049 if sampler.tensor_dtype == FLOAT32 else 65)
    return np.interp(x.astype(FLOAT64), grid, function(grid)).astype(arithmetic.dtype)


def make_exp_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random Exp problem with its kernel variants."""
    x = draw_arguments(sampler)
    wrong = {"input clamped at 4": lambda arithmetic: arithmetic.exp(np.minimum(arithmetic.load_data(x), 4))}
    return ProblemSpec(
        "Exp",
        [make_node("Exp", "x")],
        {"x": x},
        lambda arithmetic: arithmetic.exp(arithmetic.load_data(x)),
        ["exp"],
        wrong=wrong,
    )


def make_log_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random Log problem with its kernel variants."""
    x = draw_positive_arguments(sampler)
    return ProblemSpec(
        "Log",
        [make_node("Log", "x")],
        {"x": x},
        lambda arithmetic: np.log(arithmetic.load_data(x)),
        correct={"by log2": lambda arithmetic: np.log2(arithmetic.load_data(x)) * math.log(2)},
        wrong={
            "guarded by 1e-4": lambda arithmetic: np.log(arithmetic.load_data(x) + 1e-4),
            "log(2) typed as 0.69": lambda arithmetic: np.log2(arithmetic.load_data(x)) * 0.69,
        },
    )


def make_sqrt_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random Sqrt problem with its kernel variants."""
    x = draw_positive_arguments(sampler)
    bits = 12 if sampler.tensor_dtype == FLOAT32 else 5
    return ProblemSpec(
        "Sqrt",
        [make_node("Sqrt", "x")],
        {"x": x},
        lambda arithmetic: np.sqrt(arithmetic.load_data(x)),
        correct={"x times rsqrt": lambda arithmetic: arithmetic.load_data(x) * (1 / np.sqrt(arithmetic.load_data(x)))},
        lossy={
            "rsqrt estimate": lambda arithmetic: (
                arithmetic.load_data(x) * round_significand(1 / np.sqrt(arithmetic.load_data(x)), bits)
            )
        },
        wrong={"guarded by 1e-5": lambda arithmetic: np.sqrt(arithmetic.load_data(x) + 1e-5)},
    )


def make_tanh_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random Tanh problem with its kernel variants."""
    x = draw_arguments(sampler)

    def compute_tanh_by_expm1(arithmetic: KernelArithmetic) -> np.ndarray:
        """Return tanh of the input from expm1(-2|x|), which cannot overflow."""
        decay = np.expm1(-2 * np.abs(arithmetic.load_data(x)))
        return np.copysign(decay / (decay + 2), arithmetic.load_data(x))

    return ProblemSpec(
        "Tanh",
        [make_node("Tanh", "x")],
        {"x": x},
        lambda arithmetic: np.tanh(arithmetic.load_data(x)),
        correct={"by expm1": compute_tanh_by_expm1},
        lossy={"coarse table": partial(interpolate_from_table, x=x, function=np.tanh, sampler=sampler)},
        wrong={"saturates at 2.5": lambda arithmetic: np.tanh(np.clip(arithmetic.load_data(x), -2.5, 2.5))},
    )


def make_sigmoid_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random Sigmoid problem with its kernel variants."""
    x = draw_arguments(sampler)
    return ProblemSpec(
        "Sigmoid",
        [make_node("Sigmoid", "x")],
        {"x": x},
        lambda arithmetic: arithmetic.sigmoid(arithmetic.load_data(x)),
        ["exp", "divide"],
        correct={"textbook form": lambda arithmetic: 1 / (1 + arithmetic.exp(-arithmetic.load_data(x)))},
        lossy={
            "coarse table": partial(
                interpolate_from_table, x=x, function=lambda t: 1 / (1 + np.exp(-t)), sampler=sampler
            )
        },
        wrong={"hard sigmoid": lambda arithmetic: np.clip(0.2 * arithmetic.load_data(x) + 0.5, 0, 1)},
    )


def compute_gelu_erf(x: np.ndarray) -> np.ndarray:
    """Return the exact Gelu of `x`, using erf."""
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def compute_gelu_tanh(x: np.ndarray, cubic: float = 0.044715) -> np.ndarray:
    """Return the tanh approximation of Gelu of `x`, with `cubic` as the coefficient of x³."""
    inner = math.sqrt(2 / math.pi) * (x + cubic * x * x * x)
    return 0.5 * x * (1 + np.tanh(inner))


def make_gelu_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random Gelu problem, in the erf or tanh form, with its kernel variants."""
    x = draw_arguments(sampler)
    approximation, correct_gelu, other_gelu = sampler.choose_option(
        [("none", compute_gelu_erf, compute_gelu_tanh), ("tanh", compute_gelu_tanh, compute_gelu_erf)]
    )
    return ProblemSpec(
        f"Gelu approximate={approximation}",
        [make_node("Gelu", "x", approximate=approximation)],
        {"x": x},
        lambda arithmetic: correct_gelu(arithmetic.load_data(x)),
        lossy={"coarse table": partial(interpolate_from_table, x=x, function=correct_gelu, sampler=sampler)},
        wrong={
            "the other form": lambda arithmetic: other_gelu(arithmetic.load_data(x)),
            "quick Gelu": lambda arithmetic: (
                arithmetic.load_data(x) * arithmetic.sigmoid(1.702 * arithmetic.load_data(x))
            ),
            "cubic term mistyped": lambda arithmetic: compute_gelu_tanh(arithmetic.load_data(x), 0.04715),
        },
    )


def make_softplus_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random Softplus problem with its kernel variants."""
    x = draw_arguments(sampler)

    def compute_softplus(arithmetic: KernelArithmetic, linear_above: float = math.inf) -> np.ndarray:
        """Return the overflow-safe Softplus of the input, or the input itself where it exceeds `linear_above`."""
        values = arithmetic.load_data(x)
        curve = np.maximum(values, 0) + np.log1p(arithmetic.exp(-np.abs(values)))
        return np.where(values > linear_above, values, curve)

    correct = {"log1p of exp": lambda arithmetic: np.log1p(arithmetic.exp(arithmetic.load_data(x)))}
    wrong = {"linear above 3": partial(compute_softplus, linear_above=3)}
    return ProblemSpec(
        "Softplus", [make_node("Softplus", "x")], {"x": x}, compute_softplus, ["exp"], correct=correct, wrong=wrong
    )


def make_elu_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random Elu problem with its kernel variants."""
    x = draw_arguments(sampler)
    node_alpha = round_float_attribute(sampler.choose_option([0.9, 1.1, 1.67326]))

    def compute_elu(arithmetic: KernelArithmetic, alpha: float = node_alpha, expm1: Callable = np.expm1) -> np.ndarray:
        """Return Elu of the input, computing the negative branch as `alpha * expm1(x)`."""
        values = arithmetic.load_data(x)
        return np.where(values < 0, alpha * expm1(values), values)

    correct = {"exp minus one, as specified": partial(compute_elu, expm1=lambda t: np.exp(t) - 1)}
    wrong = {"alpha ignored": partial(compute_elu, alpha=1.0), "leaky Relu": partial(compute_elu, expm1=np.asarray)}
    return ProblemSpec(
        "Elu", [make_node("Elu", "x", alpha=node_alpha)], {"x": x}, compute_elu, correct=correct, wrong=wrong
    )


def make_hard_swish_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random HardSwish problem with its kernel variants."""
    x = draw_arguments(sampler)

    def compute_hard_swish(arithmetic: KernelArithmetic, slope: float = 1 / 6) -> np.ndarray:
        """Return HardSwish of the input, with `slope` in the hard sigmoid."""
        return arithmetic.load_data(x) * np.clip(arithmetic.load_data(x) * slope + 0.5, 0, 1)

    correct = {"by Relu6": lambda arithmetic: arithmetic.load_data(x) * np.clip(arithmetic.load_data(x) + 3, 0, 6) / 6}
    wrong = {
        "slope 0.2": partial(compute_hard_swish, slope=0.2),
        "slope 0.167": partial(compute_hard_swish, slope=0.167),
    }
    return ProblemSpec(
        "HardSwish", [make_node("HardSwish", "x")], {"x": x}, compute_hard_swish, correct=correct, wrong=wrong
    )


def make_div_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random Div problem with its kernel variants."""
    x = draw_arguments(sampler)
    divisor = sampler.draw_gain(SHAPE[-1])

    def compute_quotient(arithmetic: KernelArithmetic, denominator: np.ndarray = divisor) -> np.ndarray:
        """Return the input divided by `denominator`."""
        return arithmetic.divide(arithmetic.load_data(x), arithmetic.load_data(denominator))

    wrong = {
        "tail reuses one divisor": partial(compute_quotient, denominator=divisor[np.minimum(np.arange(SHAPE[-1]), 72)])
    }
    return ProblemSpec(
        "Div", [make_node("Div", "x d")], {"x": x, "d": divisor}, compute_quotient, ["divide"], wrong=wrong
    )
