"""Correct and faulty kernels in plain numpy. Nothing here uses studykit's arithmetic.

A kernel takes the inputs, already converted to its internal dtype, and computes in that dtype.
"""

import math
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from studykit.case import Case, Node

erf = np.vectorize(math.erf, otypes=[float])
MODES = {
    "float32": (np.float32, np.float32),
    "float16, float32 inside": (np.float16, np.float32),
    "float16, float16 inside": (np.float16, np.float16),
}


def sum_sequentially(terms, accumulator_dtype=None):
    """Sum the last axis of `terms` in order, in `accumulator_dtype` or else their own."""
    accumulator_dtype = accumulator_dtype or terms.dtype
    partial_sums = np.cumsum(terms.astype(accumulator_dtype), -1, dtype=accumulator_dtype)
    return partial_sums[..., -1].astype(terms.dtype)


def sum_pairwise(terms):
    """Sum the last axis of `terms` as a binary tree."""
    while terms.shape[-1] > 1:
        if terms.shape[-1] % 2:
            terms = np.concatenate([terms, np.zeros_like(terms[..., :1])], -1)
        terms = terms[..., 0::2] + terms[..., 1::2]
    return terms[..., 0]


def sum_in_lanes(terms, width=6):
    """Sum the last axis of `terms` in `width` interleaved lanes."""
    return sum_sequentially(
        np.stack([sum_sequentially(terms[..., i::width]) for i in range(min(width, terms.shape[-1]))], -1)
    )


CORRECT_SUMS = {
    "sequential": sum_sequentially,
    "backward": lambda terms: sum_sequentially(terms[..., ::-1]),
    "pairwise": sum_pairwise,
    "six lanes": sum_in_lanes,
    "by size": lambda terms: sum_sequentially(np.take_along_axis(terms, np.argsort(np.abs(terms), -1), -1)),
}
FAULTY_SUMS = {
    "dropped tail": lambda terms: sum_pairwise(terms[..., :-1]),
    "first counted twice": lambda terms: sum_pairwise(terms) + terms[..., 0],
    "float16 accumulator": lambda terms: sum_sequentially(terms, np.float16),
    "bfloat16 accumulator": lambda terms: sum_sequentially(terms, ml_dtypes.bfloat16),
}


def truncate_to_dtype(values, dtype):
    """Round `values` toward zero to `dtype`."""
    nearest = values.astype(dtype)
    return np.where(np.abs(nearest.astype(float)) > np.abs(values), np.nextafter(nearest, dtype(0)), nearest)


def truncate_to_tf32(x):
    """Return `x` with its significand truncated to tf32's."""
    return (x.astype(np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32).astype(x.dtype)


@dataclass
class Problem:
    op: str
    inputs: list
    correct: dict  # the first, given float64, is also the reference
    faults: dict = field(default_factory=dict)
    attrs: dict = field(default_factory=dict)
    constants: dict = field(default_factory=dict)

    def make_case(self, dtype):
        """Return the one-node case with inputs in `dtype`."""
        inputs = {f"x{i}": x.astype(dtype) for i, x in enumerate(self.inputs)}
        node = Node(self.op, [*inputs, *self.constants], ["y"], self.attrs)
        return Case(self.op, [node], inputs, ["y"], self.constants)

    def compute_outputs(self, dtype, internal_dtype):
        """Return (the float64 reference, the correct outputs by name, the faulty outputs by name)."""
        internal_inputs = [x.astype(dtype).astype(internal_dtype) for x in self.inputs]
        reference_kernel = next(iter(self.correct.values()))
        exact = reference_kernel(*(x.astype(float) for x in internal_inputs))
        correct = {name: kernel(*internal_inputs).astype(dtype) for name, kernel in self.correct.items()}
        faulty = {name: kernel(*internal_inputs).astype(dtype) for name, kernel in self.faults.items()}
        unwritten_last = correct[next(iter(correct))].copy()
        unwritten_last.flat[-1] = 0
        faulty |= {
            "bfloat16 inputs": reference_kernel(
                *(x.astype(ml_dtypes.bfloat16).astype(internal_dtype) for x in internal_inputs)
            ).astype(dtype),
            "tf32 inputs": reference_kernel(*map(truncate_to_tf32, internal_inputs)).astype(dtype),
            "truncated output": truncate_to_dtype(exact, dtype),
            "last output unwritten": unwritten_last,
            "scaled by 1.01": (exact * 1.01).astype(dtype),
        }
        return exact, correct, faulty


def make_summing_problem(op, inputs, formula, extra_faults=None, **problem_fields):
    """Return a problem whose `formula` takes a sum function as its first argument."""

    def bind_sum_functions(sums):
        """Return, by name, `formula` with each of `sums` bound as its first argument."""
        return {
            name: (lambda *x, sum_function=sum_function: formula(sum_function, *x))
            for name, sum_function in sums.items()
        }

    return Problem(
        op,
        inputs,
        bind_sum_functions(CORRECT_SUMS),
        bind_sum_functions(FAULTY_SUMS) | (extra_faults or {}),
        **problem_fields,
    )


def generate_elementwise_problems(rng):
    """Yield random problems for elementwise ops."""
    n = int(rng.choice([24, 257, 2000]))
    x = rng.uniform(-3, 3, n)
    y = rng.uniform(-3, 3, n)
    positive = rng.uniform(0.05, 30, n)

    def compute_gelu(x):
        return 0.5 * x * (1 + erf(x * 0.5**0.5).astype(x.dtype))

    def compute_tanh_gelu(x):
        return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))

    yield Problem("Exp", [x * 2], {"libm": np.exp, "exp2": lambda x: np.exp2(x * math.log2(math.e))})
    yield Problem("Log", [positive], {"libm": np.log, "log2": lambda x: np.log2(x) * math.log(2)})
    yield Problem("Tanh", [x], {"libm": np.tanh}, {"Padé": lambda x: x * (27 + x * x) / (27 + 9 * x * x)})
    yield Problem(
        "Sigmoid",
        [x * 2],
        {"plain": lambda x: 1 / (1 + np.exp(-x)), "ratio": lambda x: np.exp(x) / (1 + np.exp(x))},
    )
    yield Problem("Gelu", [x], {"erf": compute_gelu}, {"tanh form": compute_tanh_gelu})
    yield Problem("Add", [x, y], {"plain": np.add})
    yield Problem("Div", [x, positive], {"plain": np.divide, "reciprocal": lambda a, b: a * (1 / b)})
    yield Problem(
        "LeakyRelu",
        [x],
        {"plain": lambda x: np.where(x < 0, x * float(np.float32(0.2)), x)},
        {"alpha ignored": lambda x: np.where(x < 0, x * 0.01, x)},
        {"alpha": float(np.float32(0.2))},
    )


def generate_reduction_problems(rng):
    """Yield random problems for reductions, Softmax and MatMul."""
    k, low = int(rng.choice([7, 33, 200, 1000])), float(rng.choice([-1, 0]))
    row_count = int(rng.choice([4, 24]))
    x, w = rng.uniform(low, 1, (row_count, k)), rng.uniform(low, 1, (k, 12))
    last_axis_fields = {"constants": {"axes": np.array([1])}, "attrs": {"keepdims": 0}}

    def compute_softmax(sum_function, x):
        exponentials = np.exp(x - x.max(-1, keepdims=True))
        return exponentials / sum_function(exponentials)[:, None]

    yield make_summing_problem("ReduceSum", [x], lambda sum_function, x: sum_function(x), **last_axis_fields)
    yield make_summing_problem(
        "ReduceMean",
        [x],
        lambda sum_function, x: sum_function(x) / k,
        {"n - 1": lambda x: sum_pairwise(x) / (k - 1)},
        **last_axis_fields,
    )
    yield make_summing_problem(
        "ReduceL2", [x], lambda sum_function, x: np.sqrt(sum_function(x * x)), **last_axis_fields
    )
    yield make_summing_problem(
        "Softmax", [x * 3], compute_softmax, {"wrong axis": lambda x: compute_softmax(sum_pairwise, x.T).T}
    )
    product = make_summing_problem("MatMul", [x, w], lambda sum_function, a, b: sum_function(a[:, None, :] * b.T))
    product.correct["BLAS"] = np.matmul
    yield product


def generate_window_problems(rng):
    """Yield random Conv and AveragePool problems."""
    c = int(rng.choice([3, 8]))
    x = rng.normal(size=(1, c, 7, 7))
    w = rng.normal(size=(5, c, 3, 3))
    b = rng.normal(size=5)

    def extract_windows(x):
        """Return the 3×3 windows of `x` padded by one."""
        return np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))

    def compute_conv(sum_function, x, w, b):
        """Return the unpadded convolution of `x` with `w`, plus `b`."""
        patches = extract_windows(x)[:, :, 1:-1, 1:-1].transpose(0, 2, 3, 1, 4, 5).reshape(1, 1, 5, 5, -1)
        return sum_function(patches * w.reshape(1, 5, 1, 1, -1)) + b[:, None, None]

    def compute_average_pool(sum_function, x, count=None):
        """Return the 3×3 window sums of `x` divided by `count`, or by default the unpadded element count."""
        divisor = count or extract_windows(np.ones_like(x)).sum((-1, -2))
        return sum_function(extract_windows(x).reshape(*x.shape, 9)) / divisor

    bias_faults = {"bias along the width": lambda x, w, b: compute_conv(sum_pairwise, x, w, b * 0) + b}
    yield make_summing_problem("Conv", [x, w, b], compute_conv, bias_faults)
    padding_faults = {"padding counted": lambda x: compute_average_pool(sum_pairwise, x, 9)}
    yield make_summing_problem(
        "AveragePool", [x], compute_average_pool, padding_faults, attrs={"kernel_shape": [3, 3], "pads": [1] * 4}
    )


def generate_normalization_problems(rng):
    """Yield random BatchNormalization and LayerNormalization problems."""
    epsilon, magnitude = float(np.float32(0.01)), float(rng.choice([1, 30]))
    x = rng.uniform(-magnitude, magnitude, (2, 4, 3, 4))
    parameters = [*rng.uniform(-magnitude, magnitude, (3, 4)), rng.uniform(0.1, 1, 4) * magnitude]

    def compute_batch_norm(x, *parameters, shape=(4, 1, 1), epsilon=epsilon, folded=False):
        """Return the batch normalization of `x`, optionally `folded` into one scale and shift."""
        scale, bias, mean, var = (p.reshape(shape) for p in parameters)
        if folded:
            factor = scale * (1 / np.sqrt(var + epsilon))
            return x * factor + (bias - mean * factor)
        return (x - mean) / np.sqrt(var + epsilon) * scale + bias

    faults = {
        "wrong axis": lambda *x: compute_batch_norm(*x, shape=(4,)),
        "first lane": lambda x, scale, *other_parameters: compute_batch_norm(x, scale[[0, 0, 0, 0]], *other_parameters),
        "vector index": lambda x, scale, *other_parameters: compute_batch_norm(
            x, scale[[0, 0, 1, 1]], *other_parameters
        ),
        "stale epsilon": lambda *x: compute_batch_norm(*x, epsilon=0.1),
        "epsilon ignored": lambda *x: compute_batch_norm(*x, epsilon=1e-5),
    }
    correct = {"plain": compute_batch_norm, "folded": lambda *x: compute_batch_norm(*x, folded=True)}
    yield Problem("BatchNormalization", [x, *parameters], correct, faults, {"epsilon": epsilon})

    k = int(rng.choice([8, 48, 384]))

    def compute_layer_norm(sum_function, x, scale, bias, epsilon=epsilon, count=k):
        """Return the layer normalization of `x`, with `count` as the variance's divisor."""
        centred = x - (sum_function(x) / k)[:, None]
        return centred / np.sqrt(sum_function(centred * centred) / count + epsilon)[:, None] * scale + bias

    faults = {
        "n - 1": lambda *x: compute_layer_norm(sum_pairwise, *x, count=k - 1),
        "epsilon ignored": lambda *x: compute_layer_norm(sum_pairwise, *x, epsilon=1e-5),
    }
    inputs = [rng.normal(rng.choice([0, 3]), 1, (6, k)), *rng.normal(size=(2, k))]
    yield make_summing_problem("LayerNormalization", inputs, compute_layer_norm, faults, attrs={"epsilon": epsilon})


def generate_trials(seed, mode):
    """Yield (case, kernel name, output, float64 reference, whether it is a fault), skipping faults in the noise.

    A fault exceeds rounding noise if its largest absolute error is over three times that of every correct
    kernel. A truncated float16 output counts if that changes ten elements, however small the error.
    """
    rng, (dtype, internal_dtype) = np.random.default_rng(seed), MODES[mode]
    for generate_problems in (
        generate_elementwise_problems,
        generate_reduction_problems,
        generate_window_problems,
        generate_normalization_problems,
    ):
        for problem in generate_problems(rng):
            with np.errstate(all="ignore"):
                exact, correct, faulty = problem.compute_outputs(dtype, internal_dtype)
            case = problem.make_case(dtype)
            noise = max(np.abs(y - exact).max() for y in correct.values())
            yield from ((case, name, y, exact, False) for name, y in correct.items())
            for name, y in faulty.items():
                changed_count = np.count_nonzero(y != exact.astype(dtype))
                is_truncation_visible = name == "truncated output" and dtype is np.float16 and changed_count >= 10
                if is_truncation_visible or not np.abs(y - exact).max() <= 3 * noise:
                    yield case, name, y, exact, True
