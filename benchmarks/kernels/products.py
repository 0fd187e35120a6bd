"""MatMul and Gemm."""

from functools import partial

import numpy as np

from .arithmetic import KernelArithmetic
from .assembly import ProblemSpec, make_node, round_float_attribute
from .draws import ProblemSampler


def swap_last_rows(matrix: np.ndarray) -> np.ndarray:
    """Return a copy of `matrix` with its last two rows swapped, as a packing fault would leave it."""
    swapped = matrix.copy()
    swapped[..., [-2, -1], :] = matrix[..., [-1, -2], :]
    return swapped


def make_matmul_spec(sampler: ProblemSampler, min_length: int, max_length: int) -> ProblemSpec:
    """Return a random MatMul problem with an inner dimension from `min_length` to `max_length`, and its variants."""
    length = sampler.draw_length(max_length, min_length)
    side = int(np.clip(np.sqrt(2**15 / length), 2, 20))
    a = sampler.draw_data(side, length)
    b = sampler.draw_weights(length, side, fan_in=length)

    def compute_matmul(arithmetic: KernelArithmetic, right: np.ndarray = b) -> np.ndarray:
        """Return the product of the input `a` and `right`."""
        return arithmetic.dot(arithmetic.load_data(a), arithmetic.load_weight(right))

    wrong = {
        "two rows of B swapped": partial(compute_matmul, right=swap_last_rows(b)),
        "B read column-major": partial(compute_matmul, right=b.reshape(side, length).T),
    }
    nodes = [make_node("MatMul", "a b")]
    return ProblemSpec(
        f"MatMul of {length}", nodes, {"a": a, "b": b}, compute_matmul, ["sum", "dot", "weight"], wrong=wrong
    )


def make_batched_matmul_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random batched MatMul problem with its kernel variants."""
    length = sampler.draw_length(512)
    a = sampler.draw_data(2, 3, 4, length)
    b = sampler.draw_weights(3, length, 5, fan_in=length)

    def compute_batched_matmul(arithmetic: KernelArithmetic, right: np.ndarray = b) -> np.ndarray:
        """Return the batched product of the input `a` and `right`."""
        return arithmetic.dot(arithmetic.load_data(a), arithmetic.load_weight(right))

    wrong = {"batch stride of B is zero": partial(compute_batched_matmul, right=b[:1])}
    nodes = [make_node("MatMul", "a b")]
    return ProblemSpec(
        f"batched MatMul of {length}",
        nodes,
        {"a": a, "b": b},
        compute_batched_matmul,
        ["sum", "dot", "weight"],
        wrong=wrong,
    )


def make_gemm_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random Gemm problem with its kernel variants."""
    length = sampler.draw_length(4096)
    side = int(np.clip(np.sqrt(2**15 / length), 3, 16))
    a = sampler.draw_data(side, length)
    b = sampler.draw_weights(side, length, fan_in=length)
    c = sampler.draw_bias(side)
    alpha = round_float_attribute(sampler.choose_option([1, 0.7, 1.3]))
    beta = round_float_attribute(sampler.choose_option([1, 0.9, 0.25]))

    def compute_gemm(arithmetic: KernelArithmetic, bias_scale: float = beta, bias: np.ndarray = c) -> np.ndarray:
        """Return alpha * a·bᵀ + `bias_scale` * `bias`."""
        product = arithmetic.dot(arithmetic.load_data(a), arithmetic.load_weight(b).T)
        return alpha * product + bias_scale * arithmetic.load_weight(bias)

    def accumulate_onto_bias(arithmetic: KernelArithmetic) -> np.ndarray:
        """Return the Gemm result by adding each product in turn to an accumulator that starts at the bias."""
        total = beta * arithmetic.load_weight(c)
        for k in range(length):
            total = total + alpha * arithmetic.load_data(a[:, k, None]) * arithmetic.load_weight(b[:, k])
        return total

    return ProblemSpec(
        f"Gemm of {length}",
        [make_node("Gemm", "a b c", alpha=alpha, beta=beta, transB=1)],
        {"a": a},
        compute_gemm,
        ["sum", "dot", "weight"],
        {"b": b, "c": c},
        correct={
            "alpha folded into B": lambda arithmetic: (
                arithmetic.dot(arithmetic.load_data(a), alpha * arithmetic.load_weight(b).T)
                + beta * arithmetic.load_weight(c)
            ),
            "accumulates onto the bias": accumulate_onto_bias,
        },
        wrong={
            "beta ignored": partial(compute_gemm, bias_scale=1.0),
            "alpha scales the bias too": partial(compute_gemm, bias_scale=alpha * beta),
            "bias added by both halves": partial(compute_gemm, bias_scale=2 * beta),
            "bias along rows": partial(compute_gemm, bias=c[:, None]),
        },
    )
