"""Real and function providers: availability, failure isolation, batching and the known faults of pinned releases."""

import subprocess
import sys
import threading
import types
from contextlib import closing

import kernels
import numpy as np
import psutil
import pytest
from int8_saturation import find_wrong_cases_excluding_saturation
from support import ROOT, WEBNN_PROVIDER, draw_normal, make_single_node_case, require_providers, run_cli, run_cli_json

import studykit
from studykit import InputError, Study
from studykit.case import Case, CaseOptions, Node
from studykit.generators.study_cases import StudyCaseGenerator
from studykit.providers import make_provider

KERNELS_PATH = ROOT / "tests" / "kernels.py"


def run_study(ops, provider, dtypes="float32", **study_keys):
    """Run a study of `ops` on `provider`, with one draw by default; skip if the provider is unavailable."""
    require_providers(provider)
    return studykit.run(
        Study(ops=ops, dtypes=dtypes, providers=[provider], evidence=False, **{"draws": 1} | study_keys)
    )


@pytest.mark.parametrize(
    "provider",
    [
        "cpu",
        "reference",
        "webgpu",
        "qnn",
        "openvino",
        "cpu@1.26.0",
        "cpu@1.17.3",
        "wasm",
        "webgpu-browser",
        WEBNN_PROVIDER,
    ],
)
@pytest.mark.slow
def test_real_providers_give_correct_results(provider):
    grids = {"Add": {"shapes": [[[64], [64]]]}, "MatMul": {"shapes": [[[8, 32], [32, 8]]]}}
    frame = run_study(
        "Add,MatMul", provider, op={op: grid | {"domains": "uniform(-1, 1)"} for op, grid in grids.items()}
    ).frame
    assert list(frame.verdict) == ["rounding"] * 2
    assert frame.device.all()
    assert provider.partition("@")[2] in frame.release[0]


@pytest.mark.slow
def test_providers_lists_the_missing_step():
    rows = {row["name"]: row for row in run_cli_json("providers", expected_status=0)}
    assert rows["cpu"]["available"]
    assert "not hardware" in rows["emulated"]["device"]
    assert all(row["available"] != bool(row["missing"]) for row in rows.values())


@pytest.mark.parametrize(
    "provider, expected_text",
    [
        ("cpu@1.99.7", "no release 1.99.7"),
        ("CANN", "has no CANNExecutionProvider"),
        ("cpu:python=/no/such", "no Python at"),
    ],
)
def test_a_missing_provider_is_rejected_and_never_replaced(provider, expected_text, tmp_path):
    process = run_cli("run", "--ops", "Exp", "--providers", provider, cwd=tmp_path)
    assert process.returncode == 2
    assert expected_text in process.stderr


def test_a_crash_a_hang_or_an_exception_affects_one_case():
    frame = run_study("Abs", f"python:function={KERNELS_PATH}:run_with_size_failures,timeout=3").frame
    failed_rows = frame[frame.verdict != "rounding"]
    assert list(failed_rows.verdict) == ["crashed", "timeout", "failed", "failed", "unsupported"]
    assert len(frame) > 15
    assert "not this size" in failed_rows.cause.iloc[2]


def test_falling_back_to_the_cpu_is_unsupported():
    require_providers("webgpu", "webgpu-browser")
    folded = Case(
        "folded",
        [Node("Exp", ["x"], ["y"])],
        {},
        ["y"],
        {"x": draw_normal(4)},
        options=CaseOptions(optimize_graph=True),
    )
    for name, case in (
        ("webgpu", make_single_node_case("Det", draw_normal(3, 3))),
        ("webgpu", folded),
        ("webgpu-browser", make_single_node_case("Det", draw_normal(3, 3))),
    ):
        provider = make_provider(name)
        assert provider.run(case).status == "unsupported"
        provider.close()


def test_a_browser_never_gives_zeros_for_float16():
    frame = run_study(
        "Exp", "webgpu-browser:jsep=1", "float16", op={"Exp": {"shapes": [[[8]]], "domains": "uniform(0, 1)"}}
    ).frame
    assert frame.verdict[0] == "rounding" or (frame.verdict[0] == "unsupported" and "shader-f16" in frame.cause[0])


@pytest.mark.slow
def test_a_killed_browser_fails_only_one_case():
    require_providers("wasm")
    provider, case = make_provider("wasm"), make_single_node_case("Exp", draw_normal(4))
    assert provider.run(case).status == "ok"
    for child in psutil.Process().children(recursive=True):
        if "--type=renderer" in " ".join(child.cmdline()):
            child.kill()
    assert [provider.run(case).status == "ok" for _ in range(2)] == [False, True]
    provider.close()


def test_telemetry_is_off(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    provider = make_provider(kernels.report_telemetry_setting)
    assert provider.run(make_single_node_case("Identity", np.float32([1]))).outputs[0] == 1
    provider.close()
    code = "import studykit, os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "1"


def test_a_custom_interpreter_a_plugin_and_a_closure_are_providers():
    require_providers("qnn")
    import onnxruntime_qnn as qnn

    factor = np.float32(1.5)
    plugin = f"plugin:library={qnn.get_library_path()},backend_path={qnn.get_qnn_htp_path()}"
    providers = [f"cpu:python={sys.executable}", plugin, lambda model, inputs: np.exp(inputs["x0"]) * factor]
    case = make_single_node_case("Exp", draw_normal(64))
    results = studykit.check(case.to_model(), case.inputs, provider=providers)
    assert list(results.frame.verdict) == ["rounding", "rounding", "wrong"]


def test_emulations_are_labelled_as_such():
    frame = run_study("BatchNormalization", "emulated:precision=float16,algorithm=folded,fma=1", "float16").frame
    assert set(frame.device) == {"an emulation, not hardware"}
    assert "wrong" not in set(frame.verdict)
    with pytest.raises(InputError, match="did you mean 'pairwise'"):
        make_provider("emulated:order=pairwize")


def test_batches_are_bit_identical():
    require_providers("qnn")
    cases = list(StudyCaseGenerator(Study(ops="Softmax", dtypes="float16", draws=1)))[:12]
    outputs = []
    for name in ("qnn", "qnn:batch=1"):
        provider = make_provider(name)
        outputs.append([outcome.outputs[0].tobytes() for outcome in provider.run_cases(cases)])
        provider.close()
    assert outputs[0] == outputs[1]


@pytest.mark.extended
@pytest.mark.slow
def test_2000_qnn_cases_stay_within_2_gb():
    require_providers("qnn")
    memory_samples, stop = [0], threading.Event()

    def sample_child_memory():
        """Record the child processes' total RSS every 0.2 s until `stop` is set."""
        while not stop.wait(0.2):
            sizes = [
                process.info["memory_info"].rss
                for process in psutil.process_iter(["ppid", "memory_info"])
                if process.info["ppid"] == psutil.Process().pid
            ]
            memory_samples.append(sum(sizes))

    threading.Thread(target=sample_child_memory, daemon=True).start()
    grid = {"shapes": [[[n]] for n in range(1, 201)], "domains": "uniform(-1, 1)"}
    results = run_study("Exp", "qnn:batch=8", op={"Exp": grid}, draws=10)
    stop.set()
    assert len(results) == 2000
    assert results.clean
    assert 0 < max(memory_samples) < 1.5 * 2**30


# Faults of particular releases, which each op's own grid must find: provider, op, dtype, verdict, expected text.
KNOWN_FAULTS = [
    ("webgpu@0.5.0:preferredLayout=NCHW", "BatchNormalization", "float32", "wrong", "rank 2, even channel count"),
    ("webgpu@0.5.0", "ReduceMean", "float16", "inaccurate", "overflow"),
    ("webgpu@0.5.0", "ReduceL2", "float16", "inaccurate", "overflow"),
    ("webgpu@0.5.0", "ReduceLogSumExp", "float32", "inaccurate", "overflow"),
    ("webgpu@0.5.0", "MatMul", "float32", "crashed", "an empty input"),
    ("qnn@2.9.0", "MatMul", "float32", "crashed", "SIGFPE"),
    ("qnn@2.9.0:soc_model=0", "MatMul", "float32", "wrong", "rank 5"),
    ("qnn@2.9.0", "Softplus", "float16", "wrong", "uniform(-180, -20)"),
    ("qnn@2.9.0", "ReduceL2", "float16", "inaccurate", "overflow"),
    ("qnn@2.9.0", "PRelu", "int64", "wrong", "wide"),
    ("openvino@1.24.1", "PRelu", "int64", "wrong", "wide"),
    ("cpu@1.32.0", "Div", "int32", "crashed", "SIGFPE"),
    ("cpu@1.32.0", "Sigmoid", "float32", "inaccurate", "absolute accuracy"),
    ("cpu@1.20.1", "BatchNormalization", "float32", "crashed", "rank 1"),
    ("cpu@1.26.0", "QuantizeLinear", "float16", "wrong", "truncates"),
    ("reference@1.17.0", "QLinearConv", "float32", "failed", "per-axis w_scale"),
    ("reference@1.17.0", "QLinearConv", "float32", "wrong", "w_scale applied along the last axis"),
    (WEBNN_PROVIDER.replace("webnn", "webnn@1.21.0", 1), "DequantizeLinear", "int8", "failed", "axis"),
]


@pytest.mark.parametrize("provider, op, dtype, verdict, expected_text", KNOWN_FAULTS)
@pytest.mark.extended
@pytest.mark.slow
def test_the_grids_find_known_faults(provider, op, dtype, verdict, expected_text):
    results = run_study(op, provider, dtype, draws=2)
    rows = results.frame[results.frame.verdict == verdict]
    finding_texts = [
        f"{finding['shared']} {finding['cause']}" for finding in results.findings() if finding["verdict"] == verdict
    ]
    assert any(expected_text in text for text in [*finding_texts, *rows.case, *rows.cause]), results.findings()


def test_the_same_grids_pass_correct_providers():
    results = run_study("BatchNormalization,QLinearConv", "cpu", "float32,float16")
    assert not find_wrong_cases_excluding_saturation(results)
    assert not run_study("QLinearConv", "reference").flagged


@pytest.mark.extended
@pytest.mark.slow
def test_an_uncaught_browser_error_does_not_cause_a_timeout():
    """WebNN rejects a constant this large, and onnxruntime-web then never responds."""
    large = np.ones((6000, 6000), np.float32)
    require_providers(WEBNN_PROVIDER)
    with closing(make_provider(WEBNN_PROVIDER)) as provider:
        outcome_too_large = provider.run(Case("large", [Node("Add", "ab", "y")], {"a": large[0]}, ["y"], {"b": large}))
        assert outcome_too_large.status == "failed"
        assert "limit" in outcome_too_large.message
        assert provider.run(Case("small", [Node("Add", "aa", "y")], {"a": large[0]}, ["y"])).status == "ok"


@pytest.mark.extended
@pytest.mark.slow
def test_the_per_axis_grid_runs_on_webnn():
    frame = run_study("DequantizeLinear,QuantizeLinear", WEBNN_PROVIDER, "int8").frame
    per_axis = frame[frame.case.str.contains("axis") & ~frame.case.str.contains("block")]
    assert (per_axis.verdict == "rounding").sum() >= 30


def test_a_function_has_another_release_once_a_number_in_it_is_edited(tmp_path, monkeypatch):
    def get_kernel_version(factor):
        """Return the provider version of a kernel whose source multiplies by `factor`."""
        file = tmp_path / "edited.py"
        file.write_text(f"def kernel(model, inputs):\n    return inputs['x0'] * {factor}\n")
        module = types.ModuleType("edited")
        exec(compile(file.read_text(), file, "exec"), vars(module))
        monkeypatch.setitem(sys.modules, "edited", module)
        settings, _ = make_provider(module.kernel).get_worker_settings()
        return settings["version"]

    assert get_kernel_version("2.0") == get_kernel_version("2.0") != get_kernel_version("2.25")
