"""Each export in its consumer. tests/consumers has those that are too heavy for CI."""

import csv
import io
import json
import re
import subprocess
import sys
import types
import unittest
from collections import defaultdict

import kernels
import numpy as np
import onnx
import pytest
from support import (
    draw_normal,
    judge_outputs,
    make_single_node_case,
    run_cli,
    run_cli_json,
    save_case_directory,
    skip_or_fail,
)

import studykit
from studykit import InputError, Study, Tolerances
from studykit.providers import make_provider
from studykit.tolerances.exports.registry import BUILT_IN_FORMATS
from studykit.tolerances.suite_defaults import get_default_tolerance

INJECTION_TEXT = '=HYPERLINK("x")|<b>*/ \\\n"); __import__("os") ??/ $x$ @all'


@pytest.fixture(scope="module")
def injection_table(small_results):
    """A tolerance table with markup and code in every user-supplied text field."""
    table = small_results.tolerances().select(op="Exp", provider="cpu", domain="uniform(-4, 4)")
    rows = [row | dict.fromkeys(("provider", "domain", "worst_case"), INJECTION_TEXT) for row in table.rows]
    return Tolerances([*rows, rows[0] | {"op": INJECTION_TEXT}])


def test_user_text_is_escaped_in_csv_and_markdown(injection_table, tmp_path):
    injection_table.export(tmp_path / "t.csv")
    rows = csv.reader(io.StringIO(injection_table.render("csv")[0]))
    assert not any(cell.startswith(("=", "+", "@")) for row in rows for cell in row)
    assert Tolerances.load(tmp_path / "t.csv").rows[0]["provider"] == INJECTION_TEXT
    from nbconvert.filters import markdown2html

    page = markdown2html(injection_table.render("markdown", detail=True)[0])
    assert "<b>" not in page
    assert "<em>" not in page
    assert page.count("<td") == 3 * page.count("<th ") + 3 * page.count("<th>")


def test_cpp_compiles_and_sets_the_tolerance(injection_table, tmp_path):
    injection_table.export(tmp_path / "limits.h")
    (tmp_path / "main.cc").write_text(
        '#include <cstdio>\n#include "limits.h"\n'
        'struct T { void SetOutputTolerance(float a, float r) { printf("%g %g", a, r); } };\n'
        'int main() { T t; return !SetStudiedTolerance(t, "Exp", "float32") || SetStudiedTolerance(t, "Abs", "float32")'
        ' || !(StudiedRmsLimit("Exp", "float32") > 0) || StudiedRmsLimit("Abs", "float32") >= 0; }'
    )
    try:
        subprocess.run(["g++", "-std=c++17", "-Wall", "-Werror", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    except FileNotFoundError:
        skip_or_fail("no g++")
    row = injection_table.rows[1]
    assert list(map(float, subprocess.check_output(tmp_path / "main").split())) == [row["atol"], row["rtol"]]


def test_cpp_follows_the_error_growth_fit(small_results, tmp_path):
    table = small_results.tolerances().select(op="MatMul", dtype="float32")
    table.export(tmp_path / "limits.h")
    (tmp_path / "main.cc").write_text(
        '#include <cstdio>\n#include "limits.h"\n'
        'struct T { void SetOutputTolerance(float a, float) { printf("%g ", a); } };\n'
        'int main() { T t; for (int k : {16, 256, 4096, 4097}) SetStudiedTolerance(t, "MatMul", "float32", k); }'
    )
    subprocess.run(["g++", "-std=c++17", "-Wall", "-Werror", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    atols = map(float, subprocess.check_output(tmp_path / "main").split())
    for atol, length in zip(atols, (16, 256, 4096), strict=True):
        assert 0.999 < atol / table.row("MatMul", "float32", domain="uniform(-1, 1)", length=length)["atol"] < 3


def test_pytorch_module_runs(injection_table, small_results, monkeypatch):
    torch_stub = types.SimpleNamespace(float16="f16", float32="f32", tol=dict, toleranceOverride=dict)
    for name in ("torch", "torch.testing", "torch.testing._internal", "torch.testing._internal.common_device_type"):
        monkeypatch.setitem(sys.modules, name, torch_stub)
    text, notes = injection_table.render("pytorch")
    exec(text, module := {})
    assert module["OVERRIDES"] == {"exp": {}}
    assert "its own default" in " ".join(notes)
    assert "no such op" in " ".join(notes)
    exec(small_results.tolerances().render("pytorch")[0], module)
    short_atol, long_atol = (module["override"]("bmm", k)["f32"]["atol"] for k in (16, 4096))
    assert 50 * short_atol < module["OVERRIDES"]["mm"]["f32"]["atol"] <= long_atol
    assert module["RMS"]["batch_norm"] == module["RMS"]["nn.functional.batch_norm"]
    assert (
        module["RMS"]["exp"]["f16"] == small_results.tolerances().row("Exp", "float16", domain="uniform(-4, 4)")["rms"]
    )


@pytest.mark.parametrize("format", ["ort-cpp", "pytorch", "polygraphy"])
def test_exports_name_the_rows_that_they_leave_out(small_results, format):
    table = small_results.tolerances().select(op="Exp", dtype="float32")
    leading_row = table.row("Exp", "float32", domain="uniform(-4, 4)")
    rows = [
        leading_row,
        leading_row | {"provider": "cpu"},
        leading_row | {"precision": "float16"},
        leading_row | {"algorithm": "exp2"},
        leading_row | {"domain": "huge"},
        leading_row | {"op": "Log", "provider": "webgpu", "atol": 1e-3},
    ]
    text, notes = Tolerances(rows).render(format)
    for expected_text in "--provider): Exp float32 (cpu)", "(float16)", "(exp2)", "(huge)":
        assert expected_text in " ".join(notes)
    assert "Log float32 on webgpu" in text
    assert "RMS" in " ".join(notes)


def test_onnxs_node_tests_apply_the_exported_test_kwargs(small_results, tmp_path):
    from onnx.backend import base
    from onnx.backend.test import BackendTest

    class Backend(base.Backend):
        @classmethod
        def prepare(cls, model, device="CPU", **_):
            return types.SimpleNamespace(run=lambda inputs: [np.exp(inputs[0]) * np.float32(1.0001)])

    def count_failures(test_kwargs):
        """Return the number of failures of ONNX's Exp node test under `test_kwargs`."""
        test_class = BackendTest(Backend, test_kwargs=test_kwargs).test_cases["OnnxBackendNodeModelTest"]
        return len(test_class("test_exp_cpu").run().failures)

    for op in "Exp", "Sigmoid":
        small_results.tolerances().select(op=op).export(tmp_path, "onnx")
    assert count_failures({}) == 0
    assert count_failures(json.loads((tmp_path / "test_kwargs.json").read_text())) == 1


@pytest.mark.parametrize(
    "op, dtype, expected",
    [
        ("Log", "float32", {"ulp": 8}),
        ("Log", "float16", {"ulp": 8}),
        ("Sin", "float16", {"atol": 2**-7}),
        ("Cos", "float16", {"atol": 2**-7}),
        ("Sin", "float32", {"atol": 2**-10}),
    ],
)
def test_default_wpt_tolerances_have_the_published_values(op, dtype, expected):
    tolerance = get_default_tolerance("wpt", op, dtype)
    assert {name: getattr(tolerance, name) for name in expected} == expected


def test_onnx_backend_runner_reads_its_file(small_results, tmp_path):
    from onnx.backend import base
    from onnx.backend.test import BackendTest
    from onnx.backend.test.loader import load_model_tests

    a, b = draw_normal(8, 200), draw_normal(200, 8)
    for name in "dropped", "right", "zeros":
        save_case_directory(tmp_path / "mine" / f"test_{name}", make_single_node_case("MatMul", a, b), a @ b)
    small_results.tolerances().export(tmp_path / "mine", "onnx")
    tolerance = json.loads((tmp_path / "mine" / "test_right" / "data.json").read_text())
    assert tolerance["rtol"] < 1e-5
    assert tolerance["atol"] < 1e-3
    # The runner takes the tests in the order of their names.
    backend_outputs = iter(
        [
            a[:, 1:] @ b[1:],
            kernels.run_correct(make_single_node_case("MatMul", a, b).to_model(), {"x0": a, "x1": b})[0],
            a @ b * 0,
        ]
    )

    class Backend(base.Backend):
        @classmethod
        def prepare(cls, model, device="CPU", **_):
            return types.SimpleNamespace(run=lambda inputs: [next(backend_outputs)])

    class Runner(BackendTest):
        def __init__(self):
            self.backend, self._parent_module, self._test_kwargs = Backend, __name__, {}
            self._include_patterns = set()
            self._exclude_patterns = set()
            self._xfail_patterns = set()
            self._test_items = defaultdict(dict)
            for test in load_model_tests(str(tmp_path), "mine"):
                self._add_model_test(test, "Mine")

    result = unittest.TestResult()
    Runner().include("_cpu$").test_suite.run(result)
    assert not result.errors
    failed_names = [test.id().rpartition(".")[2] for test, _ in result.failures]
    assert failed_names == ["test_dropped_cpu", "test_zeros_cpu"]


def read_overrides(text):
    """Parse the JSON `text` after removing its // comments."""
    return json.loads("\n".join(line.split("//")[0] for line in text.splitlines()))


def test_overrides_pass_the_node_tests_and_fail_zeros():
    from studykit.tolerances.node_tests import generate_node_test_cases

    ops = "Exp,Gelu,MatMul,Gemm,Conv,Softmax,LayerNormalization,BatchNormalization,ReduceMean,Resize,Attention"
    table = studykit.run(Study(ops=ops, dtypes="float32", providers="cpu", draws=1)).tolerances()
    overrides = read_overrides(table.render("ort-overrides")[0])
    cpu = make_provider("cpu")
    passed_count = 0
    for case, _, _ in generate_node_test_cases(ops.split(",")):
        outputs = cpu.run(case).outputs if case.name in overrides["atol_overrides"] else None
        if outputs and judge_outputs(case, *outputs).verdict == "rounding":
            tolerances = {kind: overrides[f"{kind}_overrides"][case.name] for kind in ("atol", "rtol")}
            for y, expected in zip(outputs, case.recorded_outputs, strict=True):
                np.testing.assert_allclose(expected, y, **tolerances, err_msg=case.name)
            assert not case.recorded_outputs[0].any() or not np.allclose(0, case.recorded_outputs[0], **tolerances), (
                case.name
            )
            passed_count += 1
    cpu.close()
    assert passed_count > 100


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_overrides_are_merged_into_the_users_file(small_results, newline, tmp_path):
    user_text = """{
    "rtol_default": 2e-3,
    // "atol_overrides": { of an old note
    "atol_overrides": {
        "test_exp": 0.25, // why
        "test_other": 1e-3
    },
    "rtol_overrides": {}
}
""".replace("\n", newline)
    (path := tmp_path / "overrides.jsonc").write_bytes(user_text.encode())
    small_results.tolerances().select(op="Exp").export(path)
    small_results.tolerances().select(op="MatMul").export(path)
    merged_text = path.read_bytes().decode()
    merged = read_overrides(merged_text)
    assert merged["rtol_default"] == 2e-3
    assert merged["atol_overrides"]["test_exp"] == 0.25
    assert {"test_exp_example", "test_matmul_2d"} <= merged["rtol_overrides"].keys()
    assert "test_exp" not in merged["rtol_overrides"]
    assert set(user_text.split(newline)) - set(merged_text.split(newline)) == {'    "rtol_overrides": {}'}
    small_results.tolerances().select(op="Exp").export(path)
    assert path.read_bytes().decode() == merged_text
    path.write_text("my notes")
    with pytest.raises(InputError, match="not an overrides file"):
        small_results.tolerances().export(path)
    assert path.read_text() == "my notes"


def test_the_runner_gets_a_file_for_each_node_test(small_results, tmp_path):
    small_results.tolerances().export(tmp_path / "tests", "ort-runner")
    tolerances = dict(
        line.split(":") for line in (tmp_path / "tests" / "test_exp" / "config.txt").read_text().splitlines()
    )
    assert float(tolerances["relative_per_sample_tolerance"]) < 1e-5


def test_polygraphy_reads_its_arguments(small_results, tmp_path):
    from polygraphy.comparator import RunResults
    from polygraphy.json import save_json

    a, b = np.tanh(draw_normal(8, 200)), np.tanh(draw_normal(200, 8))
    onnx.save(onnx.shape_inference.infer_shapes(make_single_node_case("MatMul", a, b).to_model()), tmp_path / "m.onnx")
    save_json([{"x0": a, "x1": b}], str(tmp_path / "in.json"))
    text, _ = small_results.tolerances().select(op="MatMul", dtype="float32", length=200).render("polygraphy")
    _, arguments = map(str.split, text.splitlines())
    for y, status in (a.astype(float) @ b, 0), (a[:, 1:] @ b[1:], 1), (np.zeros((8, 8)), 1):
        golden = RunResults()
        golden.add([{"y": y.astype(np.float32)}], runner_name="golden")
        golden.save(str(tmp_path / "out.json"))
        command = [
            sys.executable,
            "-c",
            "import sys; from polygraphy.tools._main import main; sys.exit(main())",
            "run",
            "m.onnx",
        ]
        process = subprocess.run(
            [*command, "--onnxrt", "--load-inputs", "in.json", "--load-outputs", "out.json", *arguments],
            cwd=tmp_path,
            capture_output=True,
        )
        assert process.returncode == status, process.stdout


def test_the_export_command_handles_formats_and_filters(small_results, tmp_path):
    small_results.save(tmp_path / "r")
    assert len(run_cli("export", "r", cwd=tmp_path).stdout.splitlines()) == 1 + 6 + 2 * 3
    rows = run_cli_json("export", "r", cwd=tmp_path)
    assert {"op", "dtype", "provider", "domain", "ulp", "atol", "rtol"} <= rows[0].keys()
    process = run_cli("export", "r", "--format", "polygraphy", "--op", "exp", "--out", "args.txt", cwd=tmp_path)
    assert process.returncode == 0
    assert (tmp_path / "args.txt").read_text().count("--atol") == 2
    assert "wpt CHECKOUT --limits" in run_cli("export", "r", "--out", "wpt.js", cwd=tmp_path).stderr
    assert "did you mean 'pytorch'" in run_cli("export", "r", "--format", "torch", cwd=tmp_path).stderr
    unwrapped_help = re.sub(r"-\n +", "-", run_cli("export", "--help").stdout)
    assert set(BUILT_IN_FORMATS) <= set(re.findall(r"[\w-]+", unwrapped_help))


def test_a_files_suffix_overrides_the_printed_format(small_results, tmp_path):
    small_results.select(op="Exp").save(tmp_path / "r")
    printed = run_cli_json("export", "r", "--out", "t.csv", cwd=tmp_path, expected_status=0)
    written = list(csv.DictReader(io.StringIO((tmp_path / "t.csv").read_text())))
    assert [row["domain"] for row in written] == [row["domain"] for row in printed]


def test_a_joined_table_keeps_each_rows_own_evidence(small_results):
    exp, sigmoid = (small_results.tolerances().select(op=op) for op in ("Exp", "Sigmoid"))
    assert {group.op for group in Tolerances.joined([exp, sigmoid]).select(op="Sigmoid").groups} == {"Sigmoid"}
    mixed = Tolerances.joined([Tolerances(exp.rows), sigmoid])
    assert mixed.select(op="Sigmoid").rows == sigmoid.rows
    assert mixed.select(op="Exp").groups == []
