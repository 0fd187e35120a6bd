"""Measure whether derived tolerances pass real kernels, and how closely: python -m benchmarks.limits RECORDINGS

It runs PyTorch's CPU kernels. RECORDINGS is the directory that benchmarks.recordings takes. Each correct result is
compared with the tolerance for its inputs and its algorithm. The slack is the factor by which that tolerance could be
divided before the result fails against the exact one.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

import studykit
from benchmarks.recordings import load_recorded_case
from studykit.arithmetic import Arithmetic
from studykit.arithmetic.real_kernels import MAX_UNSPLIT_PRODUCT_LENGTH
from studykit.bounds.kernel_algorithms import USUAL
from studykit.case import Case
from studykit.formats import DTYPES, Array, round_to_dtype, widen_array
from studykit.frontends.declaration import make_call_case, make_declared_model
from studykit.frontends.tensor_conversion import to_array
from studykit.graph import evaluate_graph
from studykit.ops import OPS, input_distributions
from studykit.results.fit_target import FitTarget
from studykit.tolerances.closeness import ElementErrors
from studykit.tolerances.tolerance import Tolerance
from studykit.workflows.facades.derived_tolerance import DerivedTolerance
from studykit.workflows.tolerance_samples import list_case_samples

ELEMENT_COUNT = 200_000
SCALE_FAULT = 1.05
UNARY_KERNELS = {
    **{op: getattr(torch, op.lower()) for op in ("Exp", "Log", "Sqrt", "Erf", "Sin", "Cos", "Tanh", "Sigmoid")},
    **{op: getattr(F, op.lower()) for op in ("Gelu", "Mish", "Elu", "Softplus", "Softsign")},
    "HardSwish": F.hardswish,
}
ShapeFunction = Callable[[int], list[list[int]]]
REDUCING_KERNELS: dict[str, tuple[Callable[..., Any], ShapeFunction]] = {
    "MatMul": (torch.matmul, lambda k: [[128, k], [k, 128]]),
    "Gemm": (lambda a, b, c: torch.addmm(c, a, b), lambda k: [[128, k], [k, 128], [128]]),
    "Conv": (F.conv2d, lambda k: [[1, k // 9, 16, 16], [32, k // 9, 3, 3], [32]]),
    "ReduceSum": (lambda x: x.sum(-1, True), lambda k: [[512, k]]),
    "ReduceMean": (lambda x: x.mean(-1, True), lambda k: [[512, k]]),
    "ReduceL2": (lambda x: x.norm(dim=-1, keepdim=True), lambda k: [[512, k]]),
    "Softmax": (lambda x: x.softmax(-1), lambda k: [[128, k]]),
    "LogSoftmax": (lambda x: x.log_softmax(-1), lambda k: [[128, k]]),
    "LayerNormalization": (lambda x, g, b: F.layer_norm(x, g.shape, g, b), lambda k: [[128, k], [k], [k]]),
    "RMSNormalization": (lambda x, g: F.rms_norm(x, g.shape, g, 1e-5), lambda k: [[128, k], [k]]),
    "Attention": (F.scaled_dot_product_attention, lambda k: [[1, 2, 64, 64], *[[1, 2, k, 64]] * 2]),
}
# Words in a recording's description of its arithmetic, and the algorithm that they declare.
RECORDED_ALGORITHMS = {"fft": "fft", "winograd": "winograd 4x3"}


@dataclass(frozen=True)
class ToleranceCheck:
    """The result of comparing one kernel output with its derived tolerance."""

    name: str
    source: str
    dtype: str
    passes: bool  # `assert_close`, and the test of each element against the exact result
    slack: float
    passes_scaled: bool  # whether the output times SCALE_FAULT passes the tolerance of the usual algorithms
    seconds: float  # to derive the tolerance


def is_close(tolerance: DerivedTolerance, y: Array, exact: Array) -> bool:
    """Return True if `y` passes `tolerance.assert_close`, without the search for advice that a failure starts."""
    errors = ElementErrors.measure(y, round_to_dtype(exact, y.dtype))
    return not errors.describe_failure(Tolerance(tolerance.atol or 0, tolerance.rtol or 0, rms=tolerance.rms))


def check_output(
    name: str, source: str, case: Case, y: Array, algorithm: str = USUAL, precision: Any = None, unit: Any = None
) -> ToleranceCheck:
    """Derive the tolerance of `case` for the declared options, and compare its output `y` with the exact one."""
    start = time.perf_counter()
    (samples,) = list_case_samples(case, make_declared_model([y.dtype], precision, None, None, unit))
    tolerance = DerivedTolerance(samples, algorithm, FitTarget(), "")
    seconds = time.perf_counter() - start
    assert tolerance.atol is not None
    assert tolerance.rtol is not None
    exact = evaluate_graph(case, Arithmetic())[0].value.data
    errors = np.abs(widen_array(y) - exact)
    slack = 1 / np.max(errors / (tolerance.atol + tolerance.rtol * np.abs(exact)), where=errors > 0, initial=0)
    usual_tolerance = tolerance if algorithm == USUAL else DerivedTolerance(samples, USUAL, FitTarget(), "")
    passes_scaled = is_close(usual_tolerance, round_to_dtype(SCALE_FAULT * widen_array(y), y.dtype), exact)
    passes = slack >= 1 and is_close(tolerance, y, exact)
    return ToleranceCheck(name, source, y.dtype.name, passes, slack, passes_scaled, seconds)


def check_pytorch_kernels() -> Iterator[ToleranceCheck]:
    """Yield a tolerance check for each PyTorch CPU kernel and dtype, skipping outputs that are flagged."""
    rng = np.random.default_rng(1)
    jobs: list[tuple[str, Any, Any, int | None]] = [
        (op, kernel, [[ELEMENT_COUNT]], None) for op, kernel in UNARY_KERNELS.items()
    ]
    jobs += [(op, kernel, shapes(k), k) for op, (kernel, shapes) in REDUCING_KERNELS.items() for k in (72, 1152)]
    torch.exp(torch.zeros(ELEMENT_COUNT))  # on the first call, one thread's share can have only 11 correct bits
    for dtype in "float32", "float16", "bfloat16":
        for op, kernel, shapes, length in jobs:
            inputs = [
                input_distributions.sample_input(OPS[op].domains[0], index, shape, DTYPES[dtype], rng)
                for index, shape in enumerate(shapes)
            ]
            y = to_array(kernel(*(torch.from_numpy(widen_array(x)).to(getattr(torch, dtype)) for x in inputs)), op)
            attributes = {"axes": [-1]} if op.startswith("Reduce") else {}
            case = make_call_case(op, inputs, attributes, [y.dtype])
            check = check_output(f"{op} {dtype} {length or ''}", "PyTorch's CPU kernels", case, y)
            try:
                if not check.passes:  # a tolerance need not admit a kernel that is flagged
                    studykit.assert_rounding(y, op, *inputs, **attributes)
                yield check
            except AssertionError as error:
                print(f"Not correct: {str(error).splitlines()[0]}")


def select_algorithm(entry: dict[str, Any]) -> str:
    """Return the algorithm of the recording `entry`. Its products in plain float32 have one accumulator."""
    is_long_product = entry["op"] == "MatMul" and entry["inputs"][0]["shape"][-1] > MAX_UNSPLIT_PRODUCT_LENGTH
    if is_long_product and entry["arithmetic"] == "float32":
        return "sequential"
    return next((name for word, name in RECORDED_ALGORITHMS.items() if word in entry["arithmetic"]), USUAL)


def check_recordings(directory: Path) -> Iterator[ToleranceCheck]:
    """Yield a tolerance check for each recording in `directory` that is labelled `rounding`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        subprocess.run([sys.executable, directory / "unpack.py", temporary_directory], check=True, capture_output=True)
        for entry in json.loads((directory / "index.json").read_text()):
            if entry["expect"] == "rounding":
                case = load_recorded_case(Path(temporary_directory) / entry["case"])
                assert case.recorded_outputs
                unit = "hopper" if "tensor cores" in entry["arithmetic"] else None
                declarations = select_algorithm(entry), entry["precision"], unit
                yield check_output(entry["case"], "recordings", case, case.recorded_outputs[0], *declarations)


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        checks = [*check_pytorch_kernels(), *check_recordings(Path(sys.argv[1]))]
    rows = []
    for dtype_name in "float32", "float16", "bfloat16":
        for source_name in "both", "recordings", "PyTorch's CPU kernels":
            selected = [
                check for check in checks if check.dtype == dtype_name and source_name in ("both", check.source)
            ]
            median, high = np.percentile([check.slack for check in selected], [50, 90])
            rows.append(
                {
                    "dtype": dtype_name,
                    "results": source_name,
                    "pass": f"{sum(check.passes for check in selected)} of {len(selected)}",
                    "median slack": float(median),
                    "90th percentile": float(high),
                    "scaled outputs that pass": sum(check.passes_scaled for check in selected),
                    "median s": float(np.median([check.seconds for check in selected])),
                    "failing": "; ".join(check.name for check in selected if not check.passes),
                }
            )
    print(studykit.Table(rows).whole())
