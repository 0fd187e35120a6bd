"""Problems for layer, instance, RMS and batch normalization."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .arithmetic import KernelArithmetic
from .assembly import Kernel, ProblemSpec, make_node, round_float_attribute
from .draws import ProblemSampler

Moments = tuple[np.ndarray, np.ndarray]
NORM_PRIMITIVES = ("sum", "divide", "weight")


def compute_two_pass_moments(arithmetic: KernelArithmetic, x: np.ndarray, count_offset: int = 0) -> Moments:
    """Return (mean, variance) of the rows of `x`; `count_offset` is added to the variance's divisor."""
    mean = arithmetic.mean(x)
    return mean, arithmetic.mean(np.square(x - mean), count_offset)


def compute_one_pass_moments(arithmetic: KernelArithmetic, x: np.ndarray) -> Moments:
    """Return (mean, variance) of the rows of `x` as E[x²] - E[x]², which cancels on offset data."""
    mean = arithmetic.mean(x)
    return mean, np.maximum(arithmetic.mean(x * x) - mean * mean, 0)


def compute_welford_moments(arithmetic: KernelArithmetic, x: np.ndarray) -> Moments:
    """Return (mean, variance) of the rows of `x` by Welford's algorithm."""
    mean = np.zeros(x.shape[:-1], arithmetic.dtype)
    squares = np.zeros_like(mean)
    for count, value in enumerate(np.moveaxis(x, -1, 0), start=1):
        delta = value - mean
        mean = mean + delta / count
        squares = squares + delta * (value - mean)
    return mean[..., None], squares[..., None] / x.shape[-1]


def compute_stale_moments(arithmetic: KernelArithmetic, x: np.ndarray) -> Moments:
    """Return (mean, variance) of the rows of `x`, with a fault: the last row reuses the previous row's variance."""
    mean, variance = compute_two_pass_moments(arithmetic, x)
    variance[..., -1, :] = variance[..., -2, :]
    return mean, variance


def make_normalization_spec(op: str, x: np.ndarray, sampler: ProblemSampler, per_row: bool) -> ProblemSpec:
    """Return the LayerNormalization or InstanceNormalization problem `op` on `x`, with its kernel variants.

    With `per_row`, the gain and bias have one value for each row instead of each column.
    """
    node_epsilon = round_float_attribute(sampler.choose_option([1e-5, 1e-5, 1e-3]))
    shape = (-1, 1) if per_row else (-1,)
    gain = sampler.draw_gain(x.shape[1])
    bias = sampler.draw_bias(x.shape[1])

    def compute_normalization(
        arithmetic: KernelArithmetic,
        moments: Callable = compute_two_pass_moments,
        inner_epsilon: float = node_epsilon,
        outer_epsilon: float = 0.0,
        fold: bool = False,
    ) -> np.ndarray:
        """Return the normalized input, with `inner_epsilon` inside the square root and `outer_epsilon` outside it."""
        values = arithmetic.load_data(x)
        scale = arithmetic.load_weight(gain).reshape(shape)
        shift = arithmetic.load_weight(bias).reshape(shape)
        mean, variance = moments(arithmetic, values)
        deviation = np.sqrt(variance + inner_epsilon) + outer_epsilon
        if fold:
            scale = scale / deviation
            return values * scale + (shift - mean * scale)
        return arithmetic.divide(values - mean, deviation) * scale + shift

    correct: dict[str, Kernel] = {"Welford": partial(compute_normalization, moments=compute_welford_moments)}
    if per_row:
        correct["folded to a scale and a shift"] = partial(compute_normalization, fold=True)
    lossy = {}
    if sampler.distribution == "offset":
        lossy["one-pass variance"] = partial(compute_normalization, moments=compute_one_pass_moments)
    return ProblemSpec(
        f"{op} of {x.shape[-1]}",
        [make_node(op, "x gain bias", epsilon=node_epsilon)],
        {"x": x},
        compute_normalization,
        NORM_PRIMITIVES,
        {"gain": gain, "bias": bias},
        correct=correct,
        lossy=lossy,
        wrong={
            "unbiased variance": partial(
                compute_normalization, moments=partial(compute_two_pass_moments, count_offset=-1)
            ),
            "epsilon outside the root": partial(compute_normalization, inner_epsilon=0.0, outer_epsilon=node_epsilon),
            "epsilon ten times too large": partial(compute_normalization, inner_epsilon=10 * node_epsilon),
            "stale variance in the last row": partial(compute_normalization, moments=compute_stale_moments),
        },
    )


def make_layer_norm_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random LayerNormalization problem with its kernel variants."""
    length = sampler.draw_length(4096, min_length=4)
    x = sampler.draw_nonconstant_rows(sampler.get_row_count(length), length)
    return make_normalization_spec("LayerNormalization", x, sampler, per_row=False)


def make_instance_norm_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random InstanceNormalization problem with its kernel variants."""
    length = sampler.draw_length(4096, min_length=4)
    x = sampler.draw_nonconstant_rows(2, 3, length)
    return make_normalization_spec("InstanceNormalization", x, sampler, per_row=True)


def make_rms_norm_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random RMSNormalization problem with its kernel variants."""
    length = sampler.draw_length(2**14)
    x = sampler.draw_data(sampler.get_row_count(length), length, scale=sampler.choose_option([1, 1, 0.1]))
    gain = sampler.draw_gain(length)
    node_epsilon = round_float_attribute(sampler.choose_option([1e-5, 1e-3]))

    def compute_rms_norm(
        arithmetic: KernelArithmetic, epsilon: float = node_epsilon, count_offset: int = 0, centre: bool = False
    ) -> np.ndarray:
        """Return the RMS-normalized input; `count_offset` changes the divisor, and `centre` subtracts the mean first."""
        values = arithmetic.load_data(x)
        if centre:
            values = values - arithmetic.mean(values)
        rms = np.sqrt(arithmetic.mean(values * values, count_offset) + epsilon)
        return arithmetic.divide(values, rms) * arithmetic.load_weight(gain)

    wrong = {
        "epsilon fixed at 1e-6": partial(compute_rms_norm, epsilon=1e-6),
        "divides by n - 1": partial(compute_rms_norm, count_offset=-1),
        "subtracts the mean": partial(compute_rms_norm, centre=True),
    }
    nodes = [make_node("RMSNormalization", "x gain", epsilon=node_epsilon)]
    return ProblemSpec(
        f"RMSNormalization of {length}", nodes, {"x": x}, compute_rms_norm, NORM_PRIMITIVES, {"gain": gain}, wrong=wrong
    )


def make_batch_norm_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random BatchNormalization problem with its kernel variants."""
    x = sampler.draw_data(2, 6, 40)
    data_mean = x.astype(np.float64).mean()
    constants = {
        "gain": sampler.draw_gain(6),
        "bias": sampler.draw_bias(6),
        "mean": sampler.cast_to_tensor_dtype(sampler.rng.normal(data_mean, 0.1, 6)),
        "variance": sampler.cast_to_tensor_dtype(10 ** sampler.rng.uniform(-2, 0.5, 6)),
    }
    node_epsilon = round_float_attribute(sampler.choose_option([1e-5, 1e-3]))

    def compute_batch_norm(
        arithmetic: KernelArithmetic,
        inner_epsilon: float = node_epsilon,
        outer_epsilon: float = 0.0,
        fold: bool = False,
    ) -> np.ndarray:
        """Return the batch-normalized input, with `inner_epsilon` inside the square root and `outer_epsilon` outside."""
        gain, bias, mean, variance = (arithmetic.load_weight(values)[:, None] for values in constants.values())
        deviation = np.sqrt(variance + inner_epsilon) + outer_epsilon
        if fold:
            scale = gain / deviation
            return arithmetic.load_data(x) * scale + (bias - mean * scale)
        return arithmetic.divide(arithmetic.load_data(x) - mean, deviation) * gain + bias

    return ProblemSpec(
        "BatchNormalization",
        [make_node("BatchNormalization", "x gain bias mean variance", epsilon=node_epsilon)],
        {"x": x},
        compute_batch_norm,
        ["divide", "weight"],
        constants,
        correct={"folded to a scale and a shift": partial(compute_batch_norm, fold=True)},
        wrong={
            "epsilon left out": partial(compute_batch_norm, inner_epsilon=0.0),
            "epsilon outside the root": partial(compute_batch_norm, inner_epsilon=0.0, outer_epsilon=node_epsilon),
        },
    )
