"""Reductions, Softmax and LogSoftmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import sums
from .arithmetic import KernelArithmetic
from .assembly import ProblemSpec, make_node
from .draws import MAX_FLOAT16_LENGTH, ProblemSampler
from .problem import FLOAT64


def make_reduction_spec(sampler: ProblemSampler, op: str, x: np.ndarray, **spec_fields: Any) -> ProblemSpec:
    """Return the problem in which `op` reduces the rows of `x`; half the time the model receives `x` transposed."""
    axis = sampler.choose_option([0, 1])
    model_input = x if axis else np.ascontiguousarray(x.T)
    nodes = [make_node(op, "x axes", keepdims=0)]
    constants = {"axes": np.array([axis], np.int64)}
    return ProblemSpec(f"{op} of {x.shape[1]}", nodes, {"x": model_input}, constants=constants, **spec_fields)


def make_reduce_sum_spec(sampler: ProblemSampler, min_length: int, max_length: int) -> ProblemSpec:
    """Return a random ReduceSum problem with from `min_length` to `max_length` terms in each sum."""
    max_float16_length = 4096 if sampler.distribution == "normal" else MAX_FLOAT16_LENGTH
    length = sampler.draw_length(max_length, min_length, max_float16_length)
    x = sampler.draw_data(sampler.get_row_count(length), length, scale=min(1, 4096 / length))
    return make_reduction_spec(
        sampler, "ReduceSum", x, kernel=lambda arithmetic: arithmetic.sum(arithmetic.load_data(x)), uses=["sum"]
    )


def make_reduce_mean_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random ReduceMean problem with its kernel variants."""
    length = sampler.draw_length(2**17)
    x = sampler.draw_data(sampler.get_row_count(length), length)

    def compute_row_means(arithmetic: KernelArithmetic, count_offset: int = 0) -> np.ndarray:
        """Return the mean of each input row, with `count_offset` added to the divisor."""
        return arithmetic.mean(arithmetic.load_data(x), count_offset)[:, 0]

    correct = {"scaled before adding": lambda arithmetic: sums.sum_in_lanes(arithmetic.load_data(x) * (1 / length), 8)}
    wrong = {
        "divides by n - 1": partial(compute_row_means, count_offset=-1),
        "counts padding": partial(compute_row_means, count_offset=-length % 8),
    }
    return make_reduction_spec(
        sampler, "ReduceMean", x, kernel=compute_row_means, uses=["sum", "divide"], correct=correct, wrong=wrong
    )


def make_reduce_l2_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random ReduceL2 problem with its kernel variants."""
    length = sampler.draw_length(2**16)
    x = sampler.draw_data(sampler.get_row_count(length), length)

    def compute_l2_norm(arithmetic: KernelArithmetic, epsilon: float = 0.0) -> np.ndarray:
        """Return the L2 norm of each input row, with `epsilon` added under the square root."""
        return np.sqrt(arithmetic.sum(np.square(arithmetic.load_data(x))) + epsilon)

    def compute_rescaled_l2_norm(arithmetic: KernelArithmetic) -> np.ndarray:
        """Return the L2 norm of each input row, computed on the row divided by its largest magnitude."""
        max_magnitude = np.maximum(np.abs(arithmetic.load_data(x)).max(axis=-1), 1e-3)
        return max_magnitude * np.sqrt(arithmetic.sum(np.square(arithmetic.load_data(x) / max_magnitude[:, None])))

    correct = {"scaled by the largest": compute_rescaled_l2_norm}
    wrong = {"guarded by 1e-3": partial(compute_l2_norm, epsilon=1e-3)}
    return make_reduction_spec(
        sampler, "ReduceL2", x, kernel=compute_l2_norm, uses=["sum"], correct=correct, wrong=wrong
    )


def compute_online_exp_sum(
    arithmetic: KernelArithmetic, x: np.ndarray, rescale: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return (maximum, sum of shifted exponentials) for each row of `x`, in one pass over up to 16 tiles.

    `rescale=False` omits the correction of the running sum when the maximum grows.
    """
    row_max = x[..., :1]
    total = np.zeros_like(row_max)
    for tile in np.array_split(x, min(16, x.shape[-1]), axis=-1):
        new_max = np.maximum(row_max, tile.max(axis=-1, keepdims=True))
        if rescale:
            total = total * arithmetic.exp(row_max - new_max)
        total = total + arithmetic.sum(arithmetic.exp(tile - new_max))[..., None]
        row_max = new_max
    return row_max, total


def compute_two_pass_exp_sum(
    arithmetic: KernelArithmetic, x: np.ndarray, padding: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return (maximum, sum of shifted exponentials) for each row of `x`, with `padding` unmasked zeros appended."""
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])
    row_max = x.max(axis=-1, keepdims=True)
    return row_max, arithmetic.sum(arithmetic.exp(x - row_max))[..., None]


def compute_softmax(arithmetic: KernelArithmetic, x: np.ndarray) -> np.ndarray:
    """Return the two-pass softmax of the rows of `x`."""
    row_max, total = compute_two_pass_exp_sum(arithmetic, x)
    return arithmetic.divide(arithmetic.exp(x - row_max), total)


def make_softmax_family_spec(sampler: ProblemSampler, op: str) -> ProblemSpec:
    """Return a random problem for `op`: Softmax, LogSoftmax or ReduceLogSumExp, which differ in their last step."""
    length = sampler.draw_length(2**14)
    x = sampler.draw_data(sampler.get_row_count(length), length, scale=sampler.choose_option([0.3, 1, 3]))

    def compute_output(
        arithmetic: KernelArithmetic, scan: Callable = compute_two_pass_exp_sum, logits: np.ndarray = x
    ) -> np.ndarray:
        """Return `op` of the rows of `logits`, taking each row's maximum and exponential sum from `scan`."""
        values = arithmetic.load_data(logits)
        row_max, total = scan(arithmetic, values)
        if op == "Softmax":
            return arithmetic.divide(arithmetic.exp(values - row_max), total)
        if op == "LogSoftmax":
            return values - row_max - np.log(total)
        return (row_max + np.log(total))[:, 0]

    correct = {"online": partial(compute_output, scan=compute_online_exp_sum)}
    wrong = {
        "online, not rescaled": partial(compute_output, scan=partial(compute_online_exp_sum, rescale=False)),
        "one padded zero unmasked": partial(compute_output, scan=partial(compute_two_pass_exp_sum, padding=1)),
        "logits clipped at 6": partial(compute_output, logits=np.clip(x.astype(FLOAT64), -6, 6)),
    }
    uses = ["sum", "exp", "divide"] if op == "Softmax" else ["sum", "exp"]
    if op == "ReduceLogSumExp":
        return make_reduction_spec(sampler, op, x, kernel=compute_output, uses=uses, correct=correct, wrong=wrong)
    wrong["wrong axis"] = lambda arithmetic: compute_output(arithmetic, logits=x.T).T
    return ProblemSpec(
        f"{op} of {length}", [make_node(op, "x", axis=-1)], {"x": x}, compute_output, uses, correct=correct, wrong=wrong
    )


def make_cumsum_spec(sampler: ProblemSampler) -> ProblemSpec:
    """Return a random CumSum problem with its kernel variants."""
    length = sampler.draw_length(4096)
    x = sampler.draw_data(sampler.get_row_count(length), length)

    def compute_sequential_cumsum(arithmetic: KernelArithmetic) -> np.ndarray:
        """Return the cumulative sums of each input row, added from first to last."""
        return np.add.accumulate(arithmetic.load_data(x), axis=-1)

    def compute_parallel_scan(arithmetic: KernelArithmetic, skipped_level_count: int = 0) -> np.ndarray:
        """Return the cumulative sums by a doubling scan that omits its last `skipped_level_count` levels."""
        values = arithmetic.load_data(x)
        for level in range((length - 1).bit_length() - skipped_level_count):
            step = 2**level
            values[:, step:] = values[:, step:] + values[:, :-step]
        return values

    lossy = {}
    if sampler.tensor_dtype != sampler.internal_dtype:
        lossy["accumulates in the output"] = lambda arithmetic: np.add.accumulate(x, axis=-1)
    return ProblemSpec(
        f"CumSum of {length}",
        [make_node("CumSum", "x axis")],
        {"x": x},
        compute_sequential_cumsum,
        constants={"axis": np.array(1, np.int64)},
        correct={"parallel scan": compute_parallel_scan},
        lossy=lossy,
        wrong={
            "exclusive": lambda arithmetic: compute_sequential_cumsum(arithmetic) - arithmetic.load_data(x),
            "last level missing": partial(compute_parallel_scan, skipped_level_count=1),
        },
    )
