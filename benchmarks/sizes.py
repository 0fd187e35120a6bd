"""The jobs of `benchmarks.speed` that are as large as real models' nodes. Each judges onnxruntime's output."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import studykit
from benchmarks.timing import Timing, measure_best_time
from studykit.case import Case, Node
from studykit.formats import Array
from studykit.providers import make_provider


@dataclass(frozen=True)
class SizedWorkload:
    """An op with the input shapes, dtype and attributes to benchmark."""

    op: str
    shapes: Sequence[tuple[int, ...]]
    dtype: str = "float32"
    attributes: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.op} of {' and '.join('×'.join(map(str, shape)) for shape in self.shapes[:2])} {self.dtype}"

    def run_on_cpu(self) -> tuple[Case, Array]:
        """Return (a case with random inputs, its output from the cpu provider)."""
        rng = np.random.default_rng(0)
        arrays = (rng.standard_normal(shape, np.float32).astype(self.dtype, copy=False) for shape in self.shapes)
        inputs = {f"x{index}": x for index, x in enumerate(arrays)}
        case = Case(self.op, [Node(self.op, list(inputs), ["y"], self.attributes)], inputs, ["y"], opset=23)
        cpu = make_provider("cpu")
        (y,) = cpu.run(case).outputs
        cpu.close()
        return case, y


def _time_check(case: Case, y: Array, expected_verdict: str) -> float:
    """Return the seconds that `studykit.check` takes on the output `y`; exit unless it gives `expected_verdict`."""
    model = case.to_model()
    start = time.perf_counter()
    row = studykit.check(model, case.inputs, {"y": y}).verdict()
    if row["verdict"] != expected_verdict:
        raise SystemExit(f"{case.name} is {row['verdict']}: {row['cause']}")
    return time.perf_counter() - start


def _warm_up_kernels() -> None:
    """Judge a small case so that the compiled kernels are loaded before timing."""
    _time_check(*SizedWorkload("MatMul", [(2048, 8), (8, 1024)]).run_on_cpu(), "rounding")


def _compute_numpy_attention(q: Array, k: Array, v: Array) -> None:
    """Compute attention in numpy one head at a time, so that the baseline does not inflate peak memory."""
    for head in np.ndindex(q.shape[:2]):
        scores = q[head] @ k[head].T / np.sqrt(q.shape[-1])
        exponentials = np.exp(scores - scores.max(-1, keepdims=True))
        (exponentials / exponentials.sum(-1, keepdims=True)) @ v[head]


def time_large_workload(workload: SizedWorkload, baseline: Callable[..., Any] | None = None) -> Iterator[Timing]:
    """Yield the time to judge `workload`, compared with the float64 numpy `baseline` if there is one."""
    _warm_up_kernels()
    case, y = workload.run_on_cpu()
    studykit_seconds = _time_check(case, y, "rounding")
    if baseline is None:
        yield Timing(f"judging {workload}", studykit_seconds, goal="2 GB")
        return
    baseline_seconds = measure_best_time(partial(baseline, *(x.astype(float) for x in case.inputs.values())), repeat=1)
    yield Timing(f"judging {workload}", studykit_seconds, "the op in float64 numpy", baseline_seconds, "0.25x, 2 GB")


def time_flagged_workloads() -> Iterator[Timing]:
    """Yield the time to judge each workload with a corrupted output, compared with its correct output.

    The fault affects half of the last row and is not in the catalogue, so every diagnosis is tried.
    """
    _warm_up_kernels()
    for workload in (
        SizedWorkload("MatMul", [(32, 256), (256, 32)]),
        SizedWorkload("MatMul", [(512, 512), (512, 512)]),
        SizedWorkload("MatMul", [(2048, 4096), (4096, 2048)], "float16"),
        SizedWorkload("Conv", [(1, 64, 270, 480), (64, 64, 3, 3)], attributes={"pads": [1] * 4}),
        SizedWorkload("Softmax", [(64, 128_256)]),
        SizedWorkload("Attention", [(1, 4, 2048, 64)] * 3),
        SizedWorkload("Exp", [(4096, 4096)]),
    ):
        case, y = workload.run_on_cpu()
        corrupted = y.copy()
        corrupted.reshape(-1)[-y.shape[-1] // 2 :] *= 1.1
        clean_seconds = min(_time_check(case, y, "rounding") for _ in range(2))
        studykit_seconds = min(_time_check(case, corrupted, "wrong") for _ in range(2))
        yield Timing(f"a flagged {workload}", studykit_seconds, "the same when clean", clean_seconds, "0.33x")


def time_saving_flagged_cases() -> Iterator[Timing]:
    """Yield the time to save the reproducers of 200 and of 600 flagged cases."""
    for count in 200, 600:
        grid = {"shapes": [[[64]]], "domains": ["uniform(-4, 4)"], "draws": count}
        study = studykit.Study(
            dtypes="float32", evidence=False, op={"Exp": grid}, providers=[lambda _, inputs: [*inputs.values()]]
        )
        results = studykit.run(study)
        with tempfile.TemporaryDirectory() as directory:
            start = time.perf_counter()
            results.save_flagged(Path(directory) / "saved")
            yield Timing(f"saving {results.flagged} flagged cases", time.perf_counter() - start)


# The keys are the job names of the command line and of docs/benchmarks.md.
JOBS: dict[str, Callable[[], Iterator[Timing]]] = {
    "matmul": partial(time_large_workload, SizedWorkload("MatMul", [(4096, 4096)] * 2, "float16"), np.matmul),
    "attention": partial(
        time_large_workload, SizedWorkload("Attention", [(1, 32, 2048, 128)] * 3), _compute_numpy_attention
    ),
    "conv": partial(
        time_large_workload, SizedWorkload("Conv", [(1, 64, 540, 960), (64, 64, 3, 3)], attributes={"pads": [1] * 4})
    ),
    "softmax": partial(time_large_workload, SizedWorkload("Softmax", [(512, 128_256)])),
    "exp": partial(time_large_workload, SizedWorkload("Exp", [(2**26,)])),
    "flagged": time_flagged_workloads,
    "saving": time_saving_flagged_cases,
}
