"""From a finding to a reproducer directory: findings, save, shrink and bisect."""

import json
import shutil
import subprocess
import sys

import kernels
import numpy as np
import onnx
import pytest
from support import (
    ROOT,
    draw_normal,
    make_single_node_case,
    require_providers,
    run_cli,
    run_cli_json,
    save_case_directory,
    skip_or_fail,
)

import studykit
from benchmarks.speed import download_minilm
from studykit import Study
from studykit.case import Case, Node
from studykit.frontends.onnx.model_loader import LoadedModel
from studykit.providers.onnxruntime import browser

PINNED_CPU = "cpu@1.32.0"  # its integer Div crashes, and its Sigmoid loses relative precision
SIGMOID_TAIL_INPUTS = np.linspace(-20, 0, 50, dtype=np.float32)


def make_kernel_spec(name):
    """Return the provider specification for the function `name` in kernels.py."""
    return f"python:function={ROOT / 'tests' / 'kernels.py'}:{name}"


def run_reproducer(directory, *arguments, pinned=False):
    """Run reproduce.py in `directory` and return (exit status, last line); `pinned` uses the releases it names."""
    python = [sys.executable, "-m", "uv", "run", "--python", sys.executable] if pinned else [sys.executable]
    process = subprocess.run([*python, directory / "reproduce.py", *arguments], capture_output=True, encoding="utf-8")
    assert "Traceback" not in process.stderr
    return process.returncode, process.stdout.splitlines()[-1]


def list_node_ops(directory):
    """Return the op type of each node of the model in `directory`."""
    return [node.op_type for node in onnx.load(directory / "model.onnx").graph.node]


@pytest.fixture(scope="module")
def stored_study(tmp_path_factory):
    """The result directory of a small study with three findings, and the command's stdout."""
    directory = tmp_path_factory.mktemp("study")
    require_providers(PINNED_CPU)
    options = "--ops", "Sigmoid,Softmax,Div", "--dtypes", "float32,float16,int32", "--draws", 1
    process = run_cli("run", *options, "--providers", f"{PINNED_CPU},reference", "--out", directory)
    return directory, process.stdout


def test_findings_are_root_causes_in_order_of_severity(stored_study):
    directory, stdout = stored_study
    summaries = [(row["harm"], row["provider"], row["op"], row["dtype"]) for row in run_cli_json("findings", directory)]
    assert summaries == [
        ("crash", PINNED_CPU, "Div", "int32"),
        ("wrong result", "reference", "Softmax", "float16, float32"),
        ("small results", PINNED_CPU, "Sigmoid", "float16, float32"),
    ]
    rows = studykit.load(directory).findings()
    assert all(row["confirmed"] and row["id"] in stdout for row in rows)
    assert "opset 11" in rows[1]["shared"]
    assert rows[2]["id"] not in run_cli("findings", directory).stdout
    assert rows[2]["id"] in run_cli("findings", directory, "--all").stdout


def test_an_id_does_not_depend_on_the_types_or_the_seed(stored_study):
    other = studykit.run(Study(ops="Softmax", dtypes="float16", providers="reference", seed=5, draws=1))
    assert other.findings()[0]["id"] == studykit.load(stored_study[0]).findings()[1]["id"]


@pytest.mark.parametrize("index", range(3))
def test_save_takes_an_id_and_shrinks(stored_study, tmp_path, index):
    finding = studykit.load(stored_study[0]).findings()[index]
    (row,) = run_cli_json("save", stored_study[0], finding["id"].upper(), "--out", tmp_path / "bug", expected_status=0)
    assert (row["provider"], row["verdict"]) == (finding["provider"], finding["verdict"])
    assert row["input_elements"] <= 2
    assert run_reproducer(tmp_path / "bug", pinned=finding["provider"] == PINNED_CPU)[0] == 1
    text = (tmp_path / "bug" / "issue.md").read_text("utf-8")
    assert f"= {finding['op']}" in text
    assert "## Versions" in text
    assert "## Expected and actual" in text
    assert ("Why this is not rounding" in text) == (finding["verdict"] != "crashed")
    assert not any(str(ROOT) in path.read_text("utf-8") for path in (tmp_path / "bug").glob("*.[pjm][ysd]*"))


def test_a_failure_that_does_not_recur_is_no_finding(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_MARKER_PATH", str(tmp_path / "fault_marker"))
    results = studykit.run(Study(ops="Exp", dtypes="float32", providers=[kernels.run_with_one_time_fault], draws=1))
    assert results.flagged == 1
    assert not results.findings()
    assert not results.clean
    assert "1 failure did not recur in a fresh process" in " ".join(results.notes)
    name = results.select(verdict="wrong").values("case")[0]
    with pytest.raises(studykit.InputError, match="does not recur"):
        results.save_case(name, tmp_path / "bug")
    assert not (tmp_path / "bug").exists()


@pytest.mark.extended
@pytest.mark.slow
def test_a_stale_kernel_reproducer_includes_its_prerequisite_case(tmp_path):
    provider = make_kernel_spec("run_with_stale_epsilon")
    options = "--ops", "InstanceNormalization", "--dtypes", "float32", "--draws", 1
    run_cli("run", *options, "--provider", provider, cwd=tmp_path)
    finding = next(row for row in studykit.load(tmp_path / "results").findings() if row["verdict"] == "wrong")
    assert "earlier case" in finding["shared"]
    assert run_cli("save", "results", finding["id"], "--out", "bug", cwd=tmp_path).returncode == 0
    assert run_reproducer(tmp_path / "bug")[0] == 1
    assert (tmp_path / "bug" / "earlier_1.onnx").is_file()
    assert studykit.shrink(tmp_path / "bug", provider).verdict()["verdict"] == "wrong"
    settings_file = tmp_path / "bug" / "settings.json"
    settings_file.write_text(json.dumps(json.loads(settings_file.read_text()) | {"earlier": 0}))
    assert run_reproducer(tmp_path / "bug")[0] == 0


def test_a_check_directory_is_enough_to_save_from(tmp_path):
    case = make_single_node_case("MatMul", draw_normal(4, 9), draw_normal(9, 3))
    correct_output = case.inputs["x0"] @ case.inputs["x1"]
    save_case_directory(tmp_path / "case", case, correct_output * np.float32(1.01))
    providers = ["recorded", kernels.run_without_last_term]
    studykit.check(tmp_path / "case", provider=providers).save(tmp_path / "first")
    shutil.rmtree(tmp_path / "case")
    assert run_cli("merge", "first", "--out", "results", cwd=tmp_path).returncode == 0
    shutil.rmtree(tmp_path / "first")
    results = studykit.load(tmp_path / "results")
    assert len(results.findings()) == 2
    for finding in results.findings():
        directory = results.save_case(finding["id"], tmp_path / finding["id"])
        status, last_line = run_reproducer(directory)
        assert status == 1
        assert "Nothing was run" in last_line
        onnx.save_tensor(onnx.numpy_helper.from_array(correct_output, "y"), directory / "actual" / "output_0.pb")
        assert run_reproducer(directory)[0] == 0


def test_code_that_only_a_result_directory_names_is_not_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def run(model, inputs):\n    open('ran', 'w')\n    return [-inputs['x0']]\n")
    case = make_single_node_case("Abs", np.ones(5, np.float32))
    studykit.check(case.to_model(), case.inputs, provider="python:function=mine.py:run").save("results")
    (tmp_path / "ran").unlink()
    monkeypatch.setenv("STUDYKIT_CACHE", str(tmp_path / "another user"))
    results = studykit.load("results")
    results.save_case("model", "untrusted")
    assert not (tmp_path / "ran").exists()
    assert run_reproducer(tmp_path / "untrusted")[0] == 1
    results.save_case("model", "trusted", "python:function=mine.py:run")
    assert (tmp_path / "ran").exists()
    assert (tmp_path / "trusted" / "kernel.py").is_file()


def test_a_script_detects_a_different_release(tmp_path):
    require_providers("cpu@1.26.0")
    case = make_single_node_case("Erf", np.array([0.5, np.nan, 2], np.float32))
    results = studykit.shrink(case.to_model(), "cpu@1.26.0", tmp_path / "bug", inputs=case.inputs)
    assert results.reproduces
    assert '"onnxruntime==1.26.0"' in (tmp_path / "bug" / "reproduce.py").read_text()
    status, last_line = run_reproducer(tmp_path / "bug")
    assert status == 2
    assert last_line.startswith("Cannot run")
    assert "1.26.0" in last_line
    assert run_reproducer(tmp_path / "bug", "--any-release")[0] == 0
    assert run_reproducer(tmp_path / "bug", pinned=True)[0] == 1


def test_a_webgpu_crash_is_distinguished_from_a_missing_device(tmp_path):
    require_providers("webgpu@0.5.0")
    case = make_single_node_case("MatMul", draw_normal(3, 0), draw_normal(0, 5))
    assert studykit.shrink(case.to_model(), "webgpu@0.5.0", tmp_path / "bug", inputs=case.inputs).reproduces
    assert run_reproducer(tmp_path / "bug", pinned=True) == (1, "Reproduced: the process died with SIGSEGV")
    settings_file = tmp_path / "bug" / "settings.json"
    settings_file.write_text(settings_file.read_text().replace("onnxruntime_ep_webgpu", "absent_plugin"))
    assert run_reproducer(tmp_path / "bug", pinned=True)[0] == 2


def test_a_fault_within_the_budget_reproduces(tmp_path):
    case = make_single_node_case("ReduceSum", np.abs(draw_normal(4000, 16)), np.array([1]))
    biased_output = (case.inputs["x0"].sum(1, float, keepdims=True) * (1 - 2.0**-22)).astype(np.float32)
    results = studykit.check(case.to_model(), case.inputs, {"y": biased_output})
    assert results.flagged
    assert results.verdict()["outside"] == 0
    (directory,) = results.save_flagged(tmp_path)
    assert run_reproducer(directory)[0] == 1
    shutil.copy(directory / "test_data_set_0" / "output_0.pb", directory / "actual")
    assert run_reproducer(directory)[0] == 0


@pytest.mark.slow
def test_the_reproducer_page_lists_its_requirements_when_opened_as_a_file(tmp_path):
    require_providers("wasm")
    from playwright.sync_api import sync_playwright

    case = make_single_node_case("Sigmoid", SIGMOID_TAIL_INPUTS)
    assert studykit.shrink(case.to_model(), "wasm", tmp_path, inputs=case.inputs).reproduces
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser.find_browser()).new_page()
        page.goto((tmp_path / "reproduce.html").as_uri())
        assert page.inner_text("#result").startswith("Cannot run")
        assert page.get_by_text("npm install").is_visible()


def test_a_sum_shrinks_to_the_shortest_that_fails(tmp_path):
    case = make_single_node_case("MatMul", draw_normal(64, 300), draw_normal(300, 48))
    row = studykit.shrink(case.to_model(), kernels.run_without_last_term, tmp_path, inputs=case.inputs).verdict()
    assert (row["verdict"], row["input_elements"], row["original_elements"]) == ("wrong", 10, case.size)
    inputs = [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in tmp_path.glob("*/input_*.pb")]
    assert all(set(x.ravel()) <= {0, 1} for x in inputs)


def make_mlp_case():
    """Return a four-layer MLP case with one odd-width MatMul and one Relu."""
    nodes, constants, previous_output = [], {}, "x"
    for i, width in enumerate((8, 8, 7, 8)):
        row_count = constants[f"w{i - 1}"].shape[1] if i else 8
        constants |= {f"w{i}": draw_normal(row_count, width, seed=i), f"b{i}": draw_normal(width, seed=i)}
        nodes += [Node("MatMul", [previous_output, f"w{i}"], [f"p{i}"]), Node("Add", [f"p{i}", f"b{i}"], [f"s{i}"])]
        nodes.append(Node("Relu" if i == 1 else "Tanh", [f"s{i}"], [previous_output := f"y{i}"]))
    return Case("layers", nodes, {"x": draw_normal(4, 8)}, [previous_output], constants)


@pytest.mark.parametrize(
    ("kernel", "verdict", "ops"),
    [("abort_on_odd_matmul_width", "crashed", ["MatMul"]), ("run_with_faulty_fusion", "wrong", ["Add", "Relu"])],
)
def test_a_model_shrinks_to_the_nodes_that_fail(tmp_path, kernel, verdict, ops):
    save_case_directory(tmp_path / "model", make_mlp_case())
    (row,) = run_cli_json(
        "shrink", "model", "--provider", make_kernel_spec(kernel), "--out", "bug", cwd=tmp_path, expected_status=0
    )
    assert (row["verdict"], list_node_ops(tmp_path / "bug")) == (verdict, ops)
    assert row["input_elements"] <= 2
    assert run_reproducer(tmp_path / "bug")[0] == 1


def test_a_correct_case_is_not_shrunk(tmp_path):
    save_case_directory(tmp_path / "model", make_mlp_case())
    process = run_cli("shrink", "model", "--out", "bug", cwd=tmp_path)
    assert process.returncode == 1
    assert "nothing to shrink" in process.stdout
    assert not (tmp_path / "bug").exists()


@pytest.mark.extended
@pytest.mark.slow
def test_a_fault_in_minilm_shrinks_to_its_node(tmp_path):
    try:
        model, inputs = download_minilm(tmp_path)
    except OSError as error:
        skip_or_fail(f"cannot download MiniLM: {error}")
    results = studykit.shrink(model, kernels.run_with_one_wrong_layer, tmp_path / "bug", inputs=inputs)
    assert results.verdict()["input_elements"] <= 4
    (node,) = LoadedModel.load(tmp_path / "bug" / "model.onnx").template.nodes
    assert "layer.3/attention/output/Add" in node.name


def test_an_incomplete_directory_cannot_run_and_a_kernel_pins_its_imports(tmp_path):
    case = make_single_node_case("MatMul", draw_normal(2, 9), draw_normal(9, 2))
    studykit.shrink(case.to_model(), make_kernel_spec("run_without_last_term"), tmp_path, inputs=case.inputs)
    assert '"onnxruntime==' in (tmp_path / "reproduce.py").read_text()
    (tmp_path / "test_data_set_0" / "output_0.pb").unlink()
    assert run_reproducer(tmp_path) == (2, "Cannot run: this directory lacks test_data_set_0/output_0.pb")


def test_a_layer_and_its_model_are_one_finding():
    case = make_mlp_case()
    results = studykit.check(case.to_model(), case.inputs, provider=kernels.abort_on_odd_matmul_width, layers=True)
    (finding,) = results.findings()
    assert (finding["cases"], finding["example"]) == (2, "MatMul_6")


def test_a_fault_in_a_branch_shrinks_to_its_node(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (bool c, float[12] x) => (float[12] y) {
            y = If(c) <then_branch = a () => (float[12] s) { n = Neg(x)  s = Sigmoid(n) },
                       else_branch = b () => (float[12] e) { e = Exp(x) }>
        }""")
    inputs = {"c": np.array(True), "x": np.linspace(10, 20, 12, dtype=np.float32)}
    assert studykit.shrink(model, "cpu", tmp_path, inputs=inputs).reproduces
    assert list_node_ops(tmp_path) == ["Sigmoid"]


def test_stored_outputs_of_int8_activations_can_be_saved_from(tmp_path):
    packed = np.random.default_rng(0).integers(0, 256, (4, 2, 16), np.uint8)
    attrs = {"K": 64, "N": 4, "block_size": 32, "accuracy_level": 4}
    case = make_single_node_case(
        "com.microsoft.MatMulNBits", draw_normal(3, 64), packed, np.ones(8, np.float32), **attrs
    )
    results = studykit.check(case.to_model(), case.inputs, provider=lambda *_: [np.full((3, 4), 1e3, np.float32)])
    assert (results.verdict()["verdict"], results.verdict()["precision"]) == ("wrong", "block_int8")
    results.save(tmp_path / "results")
    directory = studykit.load(tmp_path / "results").save_case(results.findings()[0]["id"], tmp_path / "bug")
    assert run_reproducer(directory)[0] == 1


def test_any_row_becomes_a_reproducer_that_does_not_import_studykit(tmp_path):
    results = studykit.run(Study(ops="Sigmoid", dtypes="float32", providers="cpu,reference", draws=1), tmp_path / "out")
    name = results.findings()[0]["example"]
    for provider, status in (("cpu", 1), ("reference", 0)):
        assert run_cli("save", "out", name, "--provider", provider, "--out", provider, cwd=tmp_path).returncode == 0
        script = tmp_path / provider / "reproduce.py"
        assert "studykit" not in script.read_text()
        assert subprocess.run([sys.executable, script], capture_output=True).returncode == status
    assert list(studykit.check(tmp_path / "cpu", provider="cpu,recorded").frame.verdict) == ["inaccurate", "rounding"]
