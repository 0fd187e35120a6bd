"""Measure false alarms on correct tensors against the claimed rates: python -m benchmarks.false_alarms [N]

Each tensor is the output of a plain numpy kernel on new inputs. Equal outputs for one input count once.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from studykit import Table
from studykit.arithmetic import ArithmeticModel
from studykit.bounds.thresholds import FALSE_POSITIVE_RATE
from studykit.case import Case, Node
from studykit.diagnosis.thresholds import FALSE_FAULT_RATE
from studykit.formats import Array
from studykit.verdict import CaseJudge
from studykit.verdicts import FLAGGED

DEFAULT_TENSOR_COUNT = 1_000_000
TENSORS_PER_JOB = 5_000
# The statistical checks also run at larger levels than studykit's, so that the sample can show their rates.
SIGNIFICANCE_LEVELS = (1e-2, 1e-3, 1e-4, 1e-5, FALSE_POSITIVE_RATE)
TEST_COUNT = 2  # RMS and bias
ORDER_COUNT = 24  # random orders of summation for each input
# (tensor dtype, internal dtype); the jobs cycle through these.
MODES = ((np.float32, np.float32), (np.float16, np.float16), (np.float32, np.float32), (np.float16, np.float32))
SumFunction = Callable[[Array], Array]


def generate_sum_functions(rng: np.random.Generator, length: int) -> Iterator[SumFunction]:
    """Yield `ORDER_COUNT` functions that sum `length` terms, each in a random order with 1 to 8 lanes."""
    for _ in range(ORDER_COUNT):
        order = rng.permutation(length)
        lane_count = int(rng.integers(1, min(length, 8) + 1))

        def sum_in_lanes(terms: Array, order: Array = order, lane_count: int = lane_count) -> Array:
            """Sum the last axis of `terms`, permuted by `order`, in `lane_count` sequential lanes."""
            lane_sums = [np.cumsum(terms[..., order[i::lane_count]], -1)[..., -1] for i in range(lane_count)]
            return np.cumsum(lane_sums, 0)[-1]

        yield sum_in_lanes


def draw_problem(rng: np.random.Generator, dtype: type) -> tuple[Case, Callable[..., Array]]:
    """Return (a random case in `dtype`, its kernel, which takes a sum function and the inputs)."""
    row_count = int(rng.choice([1, 4, 16]))
    length = int(rng.choice([5, 17, 64, 250]))
    low = float(rng.choice([-1, 0]))
    x = rng.uniform(low, 1, (row_count, length)).astype(dtype)
    w = rng.uniform(low, 1, (length, 4)).astype(dtype)

    def compute_softmax(sum_function: SumFunction, x: Array) -> Array:
        """Return the softmax of the rows of `x`, summed with `sum_function`."""
        exponentials = np.exp(x - x.max(-1, keepdims=True))
        return exponentials / sum_function(exponentials)[:, None]

    def compute_layer_norm(sum_function: SumFunction, x: Array, scale: Array) -> Array:
        """Return the layer normalization of the rows of `x`, summed with `sum_function`."""
        centred = x - (sum_function(x) / length)[:, None]
        return centred / np.sqrt(sum_function(centred * centred) / length + 1e-5)[:, None] * scale

    axes = np.array([1])
    choices: list[tuple[str, list[Array], Callable[..., Array]]] = [
        ("ReduceSum", [x, axes], lambda sum_function, x, _: sum_function(x)[:, None]),
        ("ReduceMean", [x, axes], lambda sum_function, x, _: sum_function(x)[:, None] * x.dtype.type(1 / length)),
        ("ReduceL2", [x, axes], lambda sum_function, x, _: np.sqrt(sum_function(x * x))[:, None]),
        ("MatMul", [x, w], lambda sum_function, a, b: sum_function(a[:, None] * b.T)),
        ("Softmax", [x * 3], compute_softmax),
        ("LayerNormalization", [x, w[:, 0]], compute_layer_norm),
    ]
    op, inputs, kernel = choices[rng.integers(len(choices))]
    named_inputs = {f"x{i}": array for i, array in enumerate(inputs)}
    return Case(op, [Node(op, list(named_inputs), ["y"])], named_inputs, ["y"]), kernel


def count_false_alarms(seed: int) -> Counter[Any]:
    """Judge `TENSORS_PER_JOB` correct tensors; return counts by verdict, and of failed checks by level."""
    rng = np.random.default_rng([1, seed])
    counts = Counter[Any]()
    dtype, internal_dtype = MODES[seed % len(MODES)]
    arithmetic_model = ArithmeticModel(np.dtype(internal_dtype).name)
    while counts["tensors"] < TENSORS_PER_JOB:
        case, kernel = draw_problem(rng, dtype)
        inputs = [x.astype(internal_dtype) if x.dtype == dtype else x for x in case.inputs.values()]
        sum_functions = generate_sum_functions(rng, inputs[0].shape[-1])
        outputs = (kernel(sum_function, *inputs).astype(dtype) for sum_function in sum_functions)
        judge = CaseJudge(case)
        for output in {output.tobytes(): output for output in outputs}.values():
            judgement = judge([output], arithmetic_model)
            counts.update(["tensors", judgement.verdict.value])
            for significance_level in SIGNIFICANCE_LEVELS:
                if not judgement.comparisons[0].find_failed_statistical_check(significance_level):
                    break
                counts[significance_level] += 1
    return counts


if __name__ == "__main__":
    requested_count = int(sys.argv[1]) if sys.argv[1:] else DEFAULT_TENSOR_COUNT
    seeds = range(requested_count // TENSORS_PER_JOB)
    with ProcessPoolExecutor() as pool:
        total_counts = sum(pool.map(count_false_alarms, seeds), Counter[Any]())
    tensor_count = total_counts["tensors"]
    rows: list[dict[str, Any]] = [
        {
            "test": f"RMS and bias, each at {significance_level:g}",
            "at most": TEST_COUNT * significance_level,
            "alarms": total_counts[significance_level],
        }
        for significance_level in SIGNIFICANCE_LEVELS
    ]
    flagged_count = sum(total_counts[verdict] for verdict in FLAGGED)
    rows.append(
        {
            "test": "the whole verdict",
            "at most": TEST_COUNT * FALSE_POSITIVE_RATE + FALSE_FAULT_RATE,
            "alarms": flagged_count,
        }
    )
    print(
        f"{tensor_count:,} correct tensors, of which {total_counts['rounding']:,} are rounding "
        f"and {total_counts['undecided']:,} undecided"
    )
    print(Table([row | {"rate": row["alarms"] / tensor_count} for row in rows]))
