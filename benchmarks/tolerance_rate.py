"""Count how often correct tensors fail their tolerance: python -m benchmarks.tolerance_rate [TENSORS]

Each problem's tolerance is derived once, for the size of its test. TENSORS fresh tensors, by default 100,000 in all, are
then computed by numpy's and onnxruntime's kernels, and compared as `assert_close` does.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime
from scipy.special import erf

import studykit
from studykit.formats import Array, round_to_dtype, widen_array
from studykit.frontends.declaration import make_call_case
from studykit.ops import input_distributions

Kernel = Callable[..., Array]


@dataclass(frozen=True)
class Problem:
    """A computation, its inputs, and the kernel that is tested."""

    op: Any  # a name or a formula
    dtype: Any
    shapes: Sequence[Sequence[int]]
    domain: str
    reference: Kernel  # it computes in the type of its inputs
    length: int | None = None  # with it, the tolerance is derived by name; otherwise from one set of inputs
    kernel: Kernel | None = None  # by default onnxruntime's float32 kernel, or `reference` in float32 for a formula
    options: Mapping[str, Any] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)


def compute_softmax(x: Any) -> Any:
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def compute_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + float(np.float32(1e-5))) * weight + bias


def compute_attention(query: Any, key: Any, value: Any) -> Any:
    return compute_softmax(query @ key.mT * query.shape[-1] ** -0.5) @ value


def run_flash_attention(query: Array, key: Array, value: Array) -> Array:
    """Return attention in float32, with the weights rounded to bfloat16 before the second product."""
    scores = query @ key.mT * np.float32(query.shape[-1] ** -0.5)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights.astype(ml_dtypes.bfloat16).astype(np.float32) @ value / weights.sum(-1, keepdims=True)


def compute_swiglu(gate: Any, up: Any) -> Any:
    return gate / (1 + np.exp(-gate)) * up


def run_unfused_swiglu(gate: Array, up: Array) -> Array:
    """Return `compute_swiglu` with every step rounded to float16."""
    return compute_swiglu(gate.astype(np.float16), up.astype(np.float16))


def run_sequential_sum(x: Array) -> Array:
    """Return the sums of the rows of `x`, each in one accumulator."""
    return np.cumsum(x, -1)[..., -1:]


def compute_row_sums(x: Any) -> Any:
    return x.sum(-1, keepdims=True)


NORMAL, MIXED, POSITIVE = "normal(0, 1)", "uniform(-1, 1)", "uniform(0, 1)"
LAST_AXIS, ATTENTION_SHAPES = {"axes": [-1]}, [[1, 1, 8, 64], *[[1, 1, 128, 64]] * 2]
PROBLEMS = [
    Problem("MatMul", np.float32, [[32, 16], [16, 32]], NORMAL, np.matmul, 16),
    Problem("MatMul", np.float32, [[32, 256], [256, 32]], MIXED, np.matmul, 256),
    Problem("MatMul", np.float32, [[32, 256], [256, 32]], NORMAL, np.matmul),
    Problem("MatMul", np.float32, [[16, 200], [200, 16]], POSITIVE, np.matmul),
    Problem("MatMul", np.float32, [[2, 64], [64, 2]], NORMAL, np.matmul),
    Problem("MatMul", np.float16, [[32, 128], [128, 32]], NORMAL, np.matmul, 128),
    Problem("ReduceSum", np.float32, [[64, 256]], MIXED, compute_row_sums, 256, attributes=LAST_AXIS),
    Problem(
        "ReduceSum",
        np.float32,
        [[16, 1000]],
        POSITIVE,
        compute_row_sums,
        None,
        run_sequential_sum,
        {"algorithm": "sequential"},
        LAST_AXIS,
    ),
    Problem("Softmax", np.float32, [[16, 100]], NORMAL, compute_softmax, 100),
    Problem("Softmax", np.float32, [[1, 1000]], "normal(0, 3)", compute_softmax),
    Problem("Softmax", np.float16, [[16, 16]], NORMAL, compute_softmax, 16),
    Problem("LayerNormalization", np.float32, [[16, 32], [32], [32]], NORMAL, compute_layer_norm, 32),
    Problem(compute_layer_norm, np.float32, [[8, 256], [256], [256]], NORMAL, compute_layer_norm),
    Problem(compute_layer_norm, ml_dtypes.bfloat16, [[8, 256], [256], [256]], NORMAL, compute_layer_norm),
    Problem("Attention", np.float32, ATTENTION_SHAPES, NORMAL, compute_attention, 128, compute_attention),
    Problem("Attention", ml_dtypes.bfloat16, ATTENTION_SHAPES, NORMAL, compute_attention, 128, run_flash_attention),
    Problem("Attention", ml_dtypes.bfloat16, ATTENTION_SHAPES, NORMAL, compute_attention, None, run_flash_attention),
    Problem(lambda x: x.mean(), np.float32, [[1024]], NORMAL, lambda x: x.mean()),
    Problem(lambda x: x.cumsum(), np.float32, [[1000]], NORMAL, lambda x: x.cumsum()),
    Problem(lambda a, b, c: a * b + c, np.float32, [[16]] * 3, NORMAL, lambda a, b, c: a * b + c),
    Problem("MatMul", np.float32, [[8, 4096], [4096, 8]], NORMAL, np.matmul, 4096),
    Problem("Tanh", np.float32, [[2048]], NORMAL, np.tanh),
    Problem("Gelu", np.float32, [[2048]], NORMAL, lambda x: x / 2 * (1 + erf(x / 2**0.5))),
    Problem(compute_swiglu, np.float32, [[2048]] * 2, NORMAL, compute_swiglu),
    Problem(
        compute_swiglu,
        np.float16,
        [[2048]] * 2,
        NORMAL,
        compute_swiglu,
        None,
        run_unfused_swiglu,
        {"precision": "unfused"},
    ),
]


def draw_inputs(problem: Problem, rng: np.random.Generator) -> list[Array]:
    """Return one set of inputs for `problem`."""
    return [
        input_distributions.sample_input(problem.domain, index, shape, np.dtype(problem.dtype), rng)
        for index, shape in enumerate(problem.shapes)
    ]


def make_kernel(problem: Problem, inputs: Sequence[Array]) -> Kernel:
    """Return the kernel of `problem`, which takes float32 tensors like `inputs`."""
    if problem.kernel or callable(problem.op):
        return problem.kernel or problem.reference
    case = make_call_case(
        problem.op, [x.astype(np.float32) for x in inputs], problem.attributes, [np.dtype(np.float32)]
    )
    case.opset = min(case.opset, 21)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(case.to_model().SerializeToString(), options)
    return lambda *tensors: session.run(None, case.inputs | dict(zip(case.inputs, tensors, strict=False)))[0]


def count_failures(problem: Problem, tensor_count: int) -> dict[str, Any]:
    """Return a row with the tolerance of `problem`, and how many of `tensor_count` correct tensors fail it."""
    rng = np.random.default_rng(2027)
    inputs = draw_inputs(problem, rng)
    kernel = make_kernel(problem, inputs)
    element_count = problem.reference(*map(widen_array, inputs)).size
    source: dict[str, Any] = {"inputs": inputs, **problem.attributes}
    if problem.length:
        source = {"length": problem.length, "domain": problem.domain, "elements": element_count}
    tolerance = studykit.tolerance(problem.op, problem.dtype, **source, **problem.options)
    failure_count = 0
    for _ in range(tensor_count):
        inputs = draw_inputs(problem, rng)
        y = round_to_dtype(kernel(*(x.astype(np.float32) for x in inputs)), np.dtype(problem.dtype))
        try:
            tolerance.assert_close(y, problem.reference(*map(widen_array, inputs)))
        except AssertionError:
            failure_count += 1
    return {
        "op": tolerance.op,
        "dtype": tolerance.dtype,
        "shape": str(list(problem.shapes[0])),
        "derived from": f"K = {problem.length}" if problem.length else "one input set",
        "algorithm": tolerance.algorithm,
        "failures": failure_count,
        "tensors": tensor_count,
    }


if __name__ == "__main__":
    total_count = int(sys.argv[1]) if sys.argv[1:] else 100_000
    rows = [count_failures(problem, total_count // len(PROBLEMS)) for problem in PROBLEMS]
    print(studykit.Table(rows).whole())
    failures, tensors = (sum(row[column] for row in rows) for column in ("failures", "tensors"))
    print(
        f"{failures} of {tensors:,} correct tensors fail, which is {failures / tensors:.2g}; the stated rate is 0.001."
    )
