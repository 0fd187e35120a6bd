"""Time each job and its baseline in the same run: python -m benchmarks.speed [JOB ...]

Each job runs in a separate process, so that its peak memory is measured separately. `JOBS` lists the job names.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import studykit
from benchmarks import sizes
from benchmarks.timing import Timing, measure_best_time, measure_process_time
from studykit.reporting.tables import Table

REPOSITORY_ROOT = Path(__file__).parent.parent
_STUDY_PLOTS = ("histogram", "exceedance", "magnitude", "growth", "sample_size", "heatmap", "error_map", "separation")
_POLYGRAPHY_SCRIPT = "import sys; from polygraphy.tools._main import main; sys.exit(main())"
_BASELINE_LOOP_SCRIPT = """
import sys, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1])
max_error = 0.0
function = getattr(np, sys.argv[2].lower())
np.seterr(all="ignore")
for start in range(0, 2**32, 2**20):
    x = np.arange(start, start + 2**20, dtype=np.uint32).view(np.float32)
    exact = function(x.astype(np.float64))
    error = np.abs(session.run(None, {"X": x})[0] - exact) / np.spacing(np.abs(exact).astype(np.float32))
    max_error = max(max_error, np.max(error, where=np.isfinite(error), initial=0))
"""


def build_unary_model(op: str, size: int) -> bytes:
    """Return a serialized ONNX model that applies `op` to a float32 vector of `size` elements."""
    from studykit.case import Case, Node

    case = Case(op, [Node(op, ["X"], ["Y"])], {"X": np.zeros(size, np.float32)}, ["Y"], opset=13)
    return case.to_model().SerializeToString()


def time_ulp_functions() -> Iterator[Timing]:
    """Yield the timings of `ulp_distance` and `ulp_error` against their numpy equivalents."""
    from numpy.testing._private.utils import nulp_diff

    for dtype, size, goal in (("float32", 2**24, 30), ("float16", 2**24, 30), ("float32", 24, 2), ("float16", 24, 2)):
        exact = np.random.default_rng(0).normal(size=size)
        a = exact.astype(dtype)
        b = (exact * 1.000001).astype(dtype)
        call_count = 1 if size > 24 else 2000
        seconds = measure_best_time(partial(studykit.ulp_distance, a, b), call_count)
        baseline_seconds = measure_best_time(partial(nulp_diff, a, b), call_count)
        yield Timing(f"ulp_distance, {size:,} {dtype}", seconds, "numpy nulp_diff", baseline_seconds, f"{goal}x")
        if size > 24:
            seconds = measure_best_time(partial(studykit.ulp_error, a, exact))
            baseline_seconds = measure_best_time(
                lambda a=a, exact=exact: (a - exact) / np.spacing(np.abs(exact).astype(a.dtype))
            )
            yield Timing(f"ulp_error, {size:,} {dtype}", seconds, "plain numpy", baseline_seconds, "5x")


def time_exhaustive_runs() -> Iterator[Timing]:
    """Yield the timings of exhaustive float32 runs of Exp and Tanh against a numpy and onnxruntime loop."""
    # A short run compiles the kernels.
    measure_process_time("-m", "studykit", "exhaustive", "Exp", "--dtype", "float32", "--low", 1, "--high", 2)
    for op, goal in ("Exp", "8x"), ("Tanh", "5x"):
        with tempfile.TemporaryDirectory() as directory:
            model_path = Path(directory) / "model.onnx"
            model_path.write_bytes(build_unary_model(op, 2**20))
            baseline_seconds = measure_process_time("-c", _BASELINE_LOOP_SCRIPT, model_path, op)
        seconds = measure_process_time("-m", "studykit", "exhaustive", op, "--dtype", "float32")
        yield Timing(f"all float32 inputs of {op}", seconds, "numpy + onnxruntime loop", baseline_seconds, goal)


def time_study_cases() -> Iterator[Timing]:
    """Yield the time per judged Tanh case of a study against Polygraphy's Comparator."""
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    for size, sample_count, goal in (1024, 2000, "2x"), (2**20, 100, "4x"):
        grid = {"shapes": [[[size]]], "domains": ["uniform(-4, 4)"], "draws": sample_count}
        study = studykit.Study(dtypes="float32", providers="cpu", op={"Tanh": grid})
        model = build_unary_model("Tanh", size)

        def run_polygraphy(model: bytes = model, size: int = size) -> None:
            """Run `model` twice with Polygraphy on a random input of `size` elements, and compare the outputs."""
            runners = [OnnxrtRunner(SessionFromOnnx(model), name=name) for name in "ab"]
            feed = {"X": np.random.default_rng().uniform(-4, 4, size).astype(np.float32)}
            Comparator.compare_accuracy(Comparator.run(runners, data_loader=[feed]))

        seconds = measure_best_time(partial(studykit.run, study), repeat=2) / sample_count
        baseline_seconds = measure_best_time(run_polygraphy, 10)
        yield Timing(f"a judged Tanh case, {size:,} elements", seconds, "Polygraphy Comparator", baseline_seconds, goal)


def time_qnn_batching() -> Iterator[Timing]:
    """Yield the timing of batched cases on the QNN provider against one session per case."""
    from studykit.generators.study_cases import StudyCaseGenerator
    from studykit.providers import make_provider

    study = studykit.Study(ops="Exp,Add,Softmax,Sigmoid", dtypes="float32", evidence=False)
    cases = list(StudyCaseGenerator(study))
    outputs = []
    seconds = []
    for provider_spec, is_batched in ("qnn", True), ("qnn:batch=1", False):
        provider = make_provider(provider_spec)
        provider.start()
        start = time.perf_counter()
        if is_batched:
            outcomes = provider.run_cases(cases)
        else:
            # Disabling a different, unknown optimizer for each case keeps the worker from reusing a session.
            outcomes = [provider.run(case, disabled=[str(i)]) for i, case in enumerate(cases)]
        seconds.append(time.perf_counter() - start)
        outputs.append([y.tobytes() for outcome in outcomes for y in outcome.outputs])
        provider.close()
    agreement = "bit-identical" if outputs[0] == outputs[1] else "OUTPUTS DIFFER"
    yield Timing(f"{len(cases)} cases on qnn, {agreement}", seconds[0], "one session per case", seconds[1], "10x")


def time_judging() -> Iterator[Timing]:
    """Yield the timings of judging a large MatMul and a Conv against computing them in float64 numpy."""
    from studykit.case import Case, Node
    from studykit.verdict import CaseJudge

    def compute_conv(x: Any, w: Any) -> Any:
        """Return the 3×3 convolution of the NCHW input `x` with the filters `w`, with a padding of 1."""
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
        return np.tensordot(windows, w, ((1, 4, 5), (1, 2, 3))).transpose(0, 3, 1, 2)

    rng = np.random.default_rng(0)
    for name, node, function, shapes in (
        ("1024×1024×1024 MatMul", Node("MatMul", "ab", "y"), np.matmul, [(1024, 1024)] * 2),
        (
            "64×56×56 3×3 Conv",
            Node("Conv", "ab", "y", {"pads": [1] * 4}),
            compute_conv,
            [(1, 64, 56, 56), (64, 64, 3, 3)],
        ),
    ):
        a, b = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
        case = Case(name, [node], {"a": a, "b": b}, ["y"])
        actual = np.ascontiguousarray(function(a, b))
        assert CaseJudge(case)([actual]).verdict == "rounding"
        seconds = measure_best_time(lambda case=case, actual=actual: CaseJudge(case)([actual]), repeat=9)
        baseline_seconds = measure_best_time(partial(function, a.astype(float), b.astype(float)), repeat=9)
        yield Timing(f"judging a {name}", seconds, "the op in float64 numpy", baseline_seconds, "0.2x")


def time_matrix_unit_emulation() -> Iterator[Timing]:
    """Yield the timings of the emulated Hopper matrix unit against a numpy implementation."""
    from studykit.case import Case, Node
    from studykit.providers import make_provider

    def emulate_hopper_in_numpy(a: Any, b: Any) -> Any:
        """Return `a @ b` as Hopper's matrix unit computes it, one block of 16 terms at a time."""
        a = a.astype(float)
        b = b.astype(float)
        total = np.zeros((len(a), b.shape[1]))
        powers_a, powers_b = (np.where(x == 0, 0, np.maximum(2.0 ** (np.frexp(x)[1] - 1), 2.0**-14)) for x in (a, b))
        for k in range(0, len(b), 16):
            block = slice(k, k + 16)
            max_power = np.maximum((powers_a[:, block, None] * powers_b[block]).max(1), 2.0 ** (np.frexp(total)[1] - 1))
            step = max_power * 2.0**-25
            total = (np.trunc(a[:, block, None] * b[block] / step[:, None]).sum(1) + np.trunc(total / step)) * step
            fraction, exponent = np.frexp(total)
            total = np.ldexp(np.trunc(fraction * 2**24), exponent - 24)
        return total

    rng = np.random.default_rng(0)
    hopper = make_provider("emulated:unit=hopper")
    for m, k, n in (32, 4096, 32), (16, 16384, 16), (300, 1000, 500):
        a, b = (rng.normal(size=shape).astype(np.float16) for shape in ((m, k), (k, n)))
        case = Case("product", [Node("MatMul", "ab", "y")], {"a": a, "b": b}, ["y"])
        seconds = measure_best_time(partial(hopper.run, case), repeat=9)
        baseline_seconds = measure_best_time(partial(emulate_hopper_in_numpy, a, b), repeat=2)
        nanoseconds_per_product = seconds / (m * k * n) * 1e9
        description = f"Hopper's unit, {m}×{k}×{n}: {nanoseconds_per_product:.2f} ns a product"
        yield Timing(description, seconds, "numpy", baseline_seconds, "1 ns")


def time_fingerprints() -> Iterator[Timing]:
    """Yield the timing of `studykit fingerprint` for several ops on the CPU."""
    for op in ("MatMul", "Conv", "ReduceSum", "Softmax", "LayerNormalization"):
        seconds = measure_process_time("-m", "studykit", "fingerprint", "--ops", op, repeat=2)
        yield Timing(f"studykit fingerprint, {op} on cpu", seconds, goal="10 s")


def download_minilm(directory: Path) -> tuple[Path, dict[str, Any]]:
    """Download all-MiniLM-L6-v2 from Hugging Face into `directory`; return its path and a padded input batch."""
    from huggingface_hub import hf_hub_download

    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_dir=directory))
    mask = (np.arange(32) < np.array([[32], [20], [9], [5]])).astype(np.int64)
    token_ids = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
    return model, {"input_ids": token_ids, "attention_mask": mask, "token_type_ids": 0 * mask}


def time_model_check() -> Iterator[Timing]:
    """Yield the timing of `studykit check` on MiniLM."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        path, inputs = download_minilm(directory)
        np.savez(directory / "inputs.npz", **inputs)
        seconds = measure_process_time("-m", "studykit", "check", path, "--inputs", directory / "inputs.npz", repeat=2)
        yield Timing("a verdict and a tolerance for MiniLM", seconds, goal="5 s")


def time_layer_check() -> Iterator[Timing]:
    """Yield the timing of `studykit check --layers` on MiniLM against Polygraphy's comparison of all outputs."""
    from polygraphy.json import save_json

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        model, inputs = download_minilm(directory)
        np.savez(directory / "inputs.npz", **inputs)
        save_json([inputs], str(directory / "inputs.json"))
        seconds = measure_process_time(
            "-m", "studykit", "check", model, "--inputs", directory / "inputs.npz", "--layers", repeat=2
        )
        # Polygraphy compares two runs: one saves every tensor, and the next loads and compares them.
        polygraphy_command = ["-c", _POLYGRAPHY_SCRIPT, "run", model, "--onnxrt"]
        polygraphy_command += ["--onnx-outputs", "mark", "all", "--load-inputs", directory / "inputs.json"]
        baseline_seconds = measure_process_time(*polygraphy_command, "--save-outputs", directory / "out.json")
        baseline_seconds += measure_process_time(*polygraphy_command, "--load-outputs", directory / "out.json")
        yield Timing("every layer of MiniLM", seconds, "polygraphy run, all outputs", baseline_seconds, "4x")


def time_test_helpers() -> Iterator[Timing]:
    """Yield the timings of `assert_rounding` and `tolerance`.

    The baseline computes the formula in float64, and compares with a fixed tolerance.
    """

    def compute_softmax(x: Any) -> Any:
        """Return the softmax of `x` along its last axis."""
        exponentials = np.exp(x - x.max(-1, keepdims=True))
        return exponentials / exponentials.sum(-1, keepdims=True)

    for row_count in 8, 8192:
        x = np.random.default_rng(0).normal(size=(row_count, 128)).astype(np.float32)
        y = compute_softmax(x)
        goal = "2 ms" if row_count == 8 else ""
        baseline_seconds = measure_best_time(
            lambda x=x, y=y: np.testing.assert_allclose(y, compute_softmax(x.astype(float)), rtol=1e-5)
        )
        for name, op in ("by name", "Softmax"), ("as a formula", compute_softmax):
            seconds = measure_best_time(partial(studykit.assert_rounding, y, op, x), repeat=9)
            description = f"assert_rounding, Softmax of {x.size:,} {name}"
            yield Timing(description, seconds, "assert_allclose in float64", baseline_seconds, goal)
    for op, length in ("MatMul", 11008), ("Attention", 4096), ("Gelu", None), ("LSTM", None):
        seconds = measure_best_time(partial(studykit.tolerance, op, "float16", length=length), repeat=2)
        yield Timing(f"tolerance of {op}", seconds, goal="1 s")


def time_commands() -> Iterator[Timing]:
    """Yield the timings of command startup, and of loading, fitting, reporting, exporting and plotting results."""
    from matplotlib import pyplot as plt

    from studykit.tolerances.exports.registry import BUILT_IN_FORMATS

    results_directory = REPOSITORY_ROOT / "data" / "results"
    seconds = measure_process_time("-m", "studykit", "--help", repeat=5)
    yield Timing("studykit --help", seconds, goal="0.3 s")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        small_results = studykit.run(studykit.Study(ops="MatMul", dtypes="float32", providers="cpu", draws=1))
        small_results.save_case(small_results.values("case")[0], directory / "case")
        seconds = measure_process_time("-m", "studykit", "check", directory / "case", repeat=5)
        yield Timing("studykit check, one small case", seconds, goal="1.5 s")

        seconds = measure_best_time(lambda: studykit.load(results_directory).frame, repeat=2)
        yield Timing("load data/results", seconds)

        seconds = measure_best_time(lambda: studykit.load(results_directory).tolerances(), repeat=1)
        yield Timing("fit its tolerances", seconds, goal="2 s")

        results = studykit.load(results_directory)
        tolerances = results.tolerances()
        seconds = measure_best_time(lambda: studykit.report(results, directory / "report.html", force=True), repeat=1)
        yield Timing("write its report", seconds)

        # The excluded formats take all rows at once.
        export_formats = [name for name in BUILT_IN_FORMATS if name not in ("qdq", "onnx", "ort-runner")]
        export_seconds = {
            name: measure_best_time(partial(tolerances.render, name), repeat=1) for name in export_formats
        }
        slowest_format = max(export_seconds, key=export_seconds.__getitem__)
        yield Timing(f"its slowest export ({slowest_format})", export_seconds[slowest_format])

        matmul_results = results.focus("MatMul", "float32")

        def render_plot(plot: str) -> None:
            """Create and render the plot named `plot`, then close its figure."""
            plot_data = {"heatmap": results, "error_map": results, "separation": tolerances}.get(plot, matmul_results)
            getattr(studykit.plots, plot)(plot_data).figure.canvas.draw()
            plt.close()

        plot_seconds = {plot: measure_best_time(partial(render_plot, plot), repeat=2) for plot in _STUDY_PLOTS}
        slowest_plot = max(plot_seconds, key=plot_seconds.__getitem__)
        yield Timing(f"its slowest plot ({slowest_plot})", plot_seconds[slowest_plot], goal="1 s")


def time_default_study(sample_count: int) -> Iterator[Timing]:
    """Yield the timing of the default study on the CPU with `sample_count` input samples per configuration."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        case_count = len(studykit.run(studykit.Study(providers="cpu", draws=sample_count), directory))
    yield Timing(f"the default study on cpu, {case_count:,} cases", time.perf_counter() - start)


# The keys are the job names of the command line and of docs/benchmarks.md.
JOBS: dict[str, Callable[[], Iterator[Timing]]] = {
    "distances": time_ulp_functions,
    "exhaustive": time_exhaustive_runs,
    "sweep": time_study_cases,
    "qnn": time_qnn_batching,
    "judging": time_judging,
    "units": time_matrix_unit_emulation,
    "fingerprints": time_fingerprints,
    "model": time_model_check,
    "layers": time_layer_check,
    "in_tests": time_test_helpers,
    "commands": time_commands,
    **sizes.JOBS,
    "study": partial(time_default_study, 8),
    "tenfold": partial(time_default_study, 104),
}


def run_job(name: str) -> Iterator[dict[str, Any]]:
    """Run the job `name` in a new process, and yield a table row for each of its timings.

    The peak memory covers that process and all its descendants.
    """
    with tempfile.TemporaryFile() as output_file:
        process = psutil.Popen(
            [sys.executable, "-m", __spec__.name, "--child", name], stdout=output_file, cwd=REPOSITORY_ROOT
        )
        peak_bytes = 0
        while process.poll() is None:
            try:
                processes = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            except psutil.Error:
                continue
            time.sleep(0.1)
        if process.returncode:
            raise SystemExit(f"the job {name} failed")
        output_file.seek(0)
        for line in output_file:
            timing = Timing(*json.loads(line))
            yield {
                "job": timing.description,
                "ms": timing.seconds * 1e3,
                "peer": timing.baseline_name,
                "peer ms": timing.baseline_seconds * 1e3,
                "speed-up": timing.baseline_seconds / timing.seconds,
                "goal": timing.goal,
                "peak MB": peak_bytes >> 20,
            }


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        timings = list(JOBS[sys.argv[2]]())
        print("\n".join(map(json.dumps, timings)))
    else:
        from studykit.providers import get_processor_name

        print(f"{get_processor_name()}, {psutil.cpu_count()} cores. Peak memory is of a group of jobs, peers included.")
        print(Table([row for name in sys.argv[1:] or JOBS for row in run_job(name)]).whole())
