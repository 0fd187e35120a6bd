"""WebNN conformance suites: loading, running, triage of reports and the tolerance audit."""

import json
import math
import re
import shutil
import subprocess
from collections import Counter
from operator import attrgetter

import numpy as np
import pytest
from support import ROOT, SHARED_DIRECTORY, WEBNN_PROVIDER, needs_shared, require_providers, run_cli, run_cli_json

import studykit
from studykit import InputError
from studykit.reporting.tables import Table
from studykit.webnn import suites
from studykit.webnn.pass_criterion import compute_wpt_distances
from studykit.webnn.report import parse_report

REPORT_PATH = SHARED_DIRECTORY / "reports" / "directml-webnn-failures.md"
EXAMPLE_DIRECTORY = ROOT / "data" / "webnn-example"
HARNESS_SOURCE = """'use strict';
let minimumDataTypeSet;
const variant = new URLSearchParams(location.search).get('device') || location.search.substring(1);
const perTerm = (graph, between) => ({metricType: 'ULP', value: 2 * between.flat.shape[0]});
function isMinimumTest(test) { return minimumDataTypeSet.types.includes(test.graph.inputs.x.descriptor.dataType); }
const webnn_conformance_test = () => { throw new Error('needs a browser'); };
function buildAndExecuteGraph() {}
"""
SUITE_SOURCE = """// META: script=../resources/utils.js
'use strict';
const make = (dataType, data, sum) => ({name: `sum ${dataType}`, graph: {
  inputs: {x: {data, descriptor: {shape: [2, 2], dataType}}},
  operators: [
    {name: 'reshape', arguments: [{input: 'x'}, {newShape: [4]}], outputs: 'flat'},
    {name: 'reduceSum', arguments: [{input: 'flat'}], outputs: 'y'}],
  expectedOutputs: {y: {data: sum, descriptor: {shape: [], dataType}}}}});
const tests = [make('float32', [1, -0, 2, Infinity], Infinity), make('int64', [1n, 2n, 3n, 4n], 10n)];
promise_test(async () => {}, 'a scripted test');
"""


@pytest.fixture
def suite_directory(tmp_path):
    (tests_directory := tmp_path / "webnn" / "conformance_tests").mkdir(parents=True)
    (resources_directory := tmp_path / "webnn" / "resources").mkdir()
    (resources_directory / "utils.js").write_text(HARNESS_SOURCE)
    (resources_directory / "minimum_datatype_set.json").write_text('// a comment\n{"types": ["float32"]}')
    return tests_directory


@pytest.mark.parametrize(
    "call",
    [
        "webnn_conformance_test(tests, buildAndExecuteGraph, perTerm);",
        "tests.forEach(t => webnn_conformance_test(buildAndExecuteGraph, perTerm, t, true));",
        "webnn_conformance_test(structuredClone(tests), buildAndExecuteGraph, perTerm, test);",
    ],
)
def test_javascript_suites_use_their_own_harness(suite_directory, call):
    (suite_directory / "sum.https.any.js").write_bytes(
        b"\xef\xbb\xbf" + (SUITE_SOURCE + call).replace("\n", "\r\n").encode()
    )
    rows = studykit.wpt(suite_directory.parent.parent).records()
    assert [(row["suite"], row["case"], row["passed"], row["limit"], row["required"]) for row in rows] == [
        ("sum", "a scripted test", False, None, None),
        ("sum", "sum float32", True, 8, True),
        ("sum", "sum int64", True, 8, False),
    ]
    assert rows[0]["cause"].startswith("Not mapped")


@pytest.mark.parametrize(
    "script, expected_text",
    [
        ("while (true) {}", "ran for over"),
        ("const all = []; while (true) all.push(new Array(1e6).fill(1.5));", "took over"),
        ("new Float64Array(2 ** 30)", "too large"),
        ("require('fs')", "require is not defined"),
        ("fetch('x')", "fetch is not defined"),
        ("const = ;", "SyntaxError"),
    ],
)
def test_scripts_are_confined(suite_directory, script, expected_text, monkeypatch):
    monkeypatch.setattr(suites, "SCRIPT_TIMEOUT_SECONDS", 1 if "ran" in expected_text else 20)
    monkeypatch.setattr(suites, "MAX_HEAP_BYTES", 2**27)
    (suite_directory / "bad.https.any.js").write_text(script)
    with pytest.raises(InputError, match=f"bad.https.any.js.*{expected_text}"):
        studykit.wpt(suite_directory)


def test_wpt_counts_infinity_as_one_more_step():
    float16 = np.float16
    actual = float16([np.inf, np.inf, -0.0, np.nan, -6e-8])
    expected = float16([65504, 289, 0, np.nan, 6e-8])
    assert compute_wpt_distances(actual, expected).tolist() == [1, 8060, 0, 0, 2]


@pytest.mark.parametrize("provider", ["cpu", "webgpu", WEBNN_PROVIDER])
def test_written_reports_read_back(provider, tmp_path):
    require_providers(provider)
    rows = run_cli_json(
        "wpt", EXAMPLE_DIRECTORY, "--provider", provider, "--markdown", "r.md", "--wptreport", "r.json", cwd=tmp_path
    )
    assert len(rows) > sum(not row["passed"] for row in rows)
    assert "wrong" not in {row["verdict"] for row in rows}
    failing = [(row["suite"], row["case"], row["category"], row["required"]) for row in rows if not row["passed"]]
    assert failing or provider != "cpu"
    for name in ("r.md", "r.json") if failing else ():
        triaged_rows = studykit.triage(tmp_path / name, EXAMPLE_DIRECTORY).records()
        assert [(row["suite"], row["case"], row["category"], row["required"]) for row in triaged_rows] == failing


def test_both_wordings_of_a_precision_failure_are_parsed():
    messages = [
        "x actual 1.5 should be close enough to expected -2e-7 by ULP distance: expected a number less than or equal to 6n but got 12n",
        "x actual 1.5 should be close enough to expected -2e-7 by the acceptable 6 ULP distance, but they have 12 ULP distance",
        None,
    ]
    subtests = [{"name": "[optional] a", "status": "FAIL", "message": message} for message in messages]
    text = json.dumps(
        {
            "results": [
                {"test": "/webnn/x/add.https.any.html?gpu", "subtests": [*subtests, {"name": "b", "status": "PASS"}]}
            ]
        }
    )
    get_fields = attrgetter("suite", "name", "required", "distance", "tolerance", "actual", "expected")
    assert [get_fields(failure) for failure in parse_report(text, "r")] == [
        *[("add", "a", False, 12, 6, 1.5, -2e-7)] * 2,
        ("add", "a", False, None, None, None, None),
    ]


def test_a_distance_that_no_emulation_gives_is_wrong(tmp_path):
    name = json.loads((EXAMPLE_DIRECTORY / "batch_normalization.json").read_text())[0]["name"]
    (tmp_path / "r.md").write_text(
        f"| Subtest | Error |\n|---|---|\n| {name} | ULP distance 1234567 (expected <=6) |\n"
    )
    (row,) = studykit.triage(tmp_path / "r.md", EXAMPLE_DIRECTORY).records()
    assert row["verdict"] == "wrong"
    assert row["cause"].startswith("No replay gives")


@needs_shared
@pytest.mark.slow
def test_no_subtest_of_the_full_suite_is_wrong_on_cpu():
    frame = studykit.wpt(SHARED_DIRECTORY / "wpt").frame
    mapped = frame[frame.mechanism != "unmapped"]
    recurrent = frame[frame.op.isin(["gru", "gruCell", "lstm", "lstmCell"])]
    assert len(frame) == 2079
    assert frame.passed.mean() >= 0.92
    assert "wrong" not in set(frame.verdict)
    assert len(mapped) == len(frame)
    assert len(recurrent) == 35
    assert set(recurrent.verdict) == {"rounding"}
    # docs/wpt.md explains these: the expected values themselves are inaccurate.
    oracle_failures = mapped[~mapped.oracle_passed.astype(bool)].case
    assert all(re.search(r"l2Pool2d.*roundingType|axis=0 \+ gelu", name) for name in oracle_failures)
    assert mapped[mapped.verdict == "unsupported"].cause.str.contains("NOT_IMPLEMENTED").all()
    assert set(mapped[~mapped.passed].verdict) <= {"rounding", "inaccurate", "unsupported"}


@needs_shared
def test_the_directml_report_is_categorized_and_explained():
    rows = run_cli_json("wpt", SHARED_DIRECTORY / "wpt", "--report", REPORT_PATH, expected_status=1)
    assert Counter(row["category"] for row in rows) == {
        "session creation": 21,
        "precision": 15,
        "data type support": 14,
        "context lost": 3,
        "API gap": 1,
    }
    for row in (row for row in rows if row["category"] == "precision"):
        if "uantize" in row["case"]:
            assert row["verdict"] == "wrong"
            assert "last axis" in row["cause"]
        elif "l2Pool2d" in row["case"]:
            assert row["verdict"] == "inaccurate"
            assert "overflow" in row["cause"]
        else:
            assert row["verdict"] == "rounding"
            assert row["max_ulp"] != 12 or "folded" in row["cause"]
    rows_without_suites = run_cli_json("wpt", "--report", REPORT_PATH)
    assert [row["category"] for row in rows_without_suites] == [row["category"] for row in rows]


@needs_shared
def test_pasted_variants_of_a_report_give_the_same_rows(tmp_path):
    text = REPORT_PATH.read_text(encoding="utf-8")
    one_line = re.sub(r"\| Subtest \|\nError \|\n", "| Subtest | Error |\n|---|---|\n", text)
    one_line = re.sub(r"^((?:\[|test graph).*) \|\n(.*) \|$", r"| `\1` | \2 |", one_line, flags=re.MULTILINE)
    one_line = re.sub(r"^(\d+\. )(\w+)", r"\n### \1**\2**", one_line, flags=re.MULTILINE)
    for variant in (text.replace("\n", "\r\n"), one_line, "\ufeff# Title\n\nSee a | b.\n\n" + text + "\n\nThanks!\n"):
        (tmp_path / "r.md").write_text(variant, encoding="utf-8", newline="")
        assert studykit.triage(tmp_path / "r.md").records() == studykit.triage(REPORT_PATH).records()


@needs_shared
def test_the_audit_classifies_wpt_tolerances(tmp_path):
    files = [SHARED_DIRECTORY / "wpt" / f"{name}.json.gz" for name in ("batch_normalization", "erf", "div")]
    rows = {(row["op"], row["dtype"]): row for row in run_cli_json("wpt", *files, "--audit", expected_status=0)}
    assert [rows[op, "float32"]["audit"] for op in ("batchNormalization", "erf", "div")] == [
        "too tight",
        "too loose",
        "sound",
    ]
    assert "name a checkout" in run_cli("wpt", *files, "--limits", tmp_path / "l.patch").stderr
    assert run_cli("wpt").returncode == 2


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_patch_scales_a_tolerance_that_depends_on_the_length(suite_directory, newline):
    tests = []
    for length in 8, 64:
        data = np.random.default_rng(length).normal(size=(32, length)).astype(np.float32)
        x = {"data": data.ravel().tolist(), "descriptor": {"shape": [32, length], "dataType": "float32"}}
        y = {"data": data.sum(1, float).tolist(), "descriptor": {"shape": [32], "dataType": "float32"}}
        operator = {"name": "reduceSum", "arguments": [{"input": "x"}, {"options": {"axes": [1]}}], "outputs": "y"}
        graph = {"inputs": {"x": x}, "operators": [operator], "expectedOutputs": {"y": y}}
        tests.append({"name": f"sum {length}", "graph": graph})
    script = f"""const tests = {json.dumps(tests)};
const byLength = (graph) => ({{metricType: 'ULP', value: graph.inputs.x.descriptor.shape[1] / 8}});
tests.forEach((test) => webnn_conformance_test(buildAndExecuteGraph, byLength, test));"""
    (suite_directory / "sum.https.any.js").write_bytes(script.replace("\n", newline).encode())
    root = suite_directory.parent.parent
    assert not any(row["passed"] for row in studykit.wpt(root).records())
    (row,) = run_cli_json("wpt", root, "--limits", "l.patch", cwd=root, expected_status=0)
    subprocess.run(["git", "apply", "l.patch"], cwd=root, check=True)
    tolerances = {(result_row["passed"], result_row["limit"]) for result_row in studykit.wpt(root).records()}
    assert tolerances == {(True, math.ceil(row["factor"])), (True, row["proposed"])}
    assert not studykit.wpt_audit(root).proposals


@pytest.mark.parametrize("provider", ["cpu", "emulated:fault=lane", "emulated:fault=bfloat16 inputs"])
@pytest.mark.parametrize("includes_values", [True, False])
def test_a_pasted_failure_gets_the_verdict_of_its_live_run(provider, includes_values, tmp_path):
    x = np.linspace(-17, -6, 24, dtype=np.float32)
    descriptor = {"shape": [24], "dataType": "float32"}
    graph = {
        "inputs": {"x": {"data": x.tolist(), "descriptor": descriptor}},
        "operators": [{"name": "sigmoid", "arguments": [{"input": "x"}], "outputs": "y"}],
        "expectedOutputs": {"y": {"data": (1 / (1 + np.exp(-x.astype(float)))).tolist(), "descriptor": descriptor}},
    }
    (tmp_path / "sigmoid.json").write_text(
        json.dumps([{"name": "tail", "graph": graph, "tolerance": {"metric": "ULP", "value": 34}}])
    )
    paths = [tmp_path / "sigmoid.json", EXAMPLE_DIRECTORY / "batch_normalization.json"]
    live = studykit.wpt(paths, provider).select(category="precision")
    report = (
        live.wptreport()
        if includes_values
        else re.sub(r"actual \S+ should be close enough to expected \S+", "", live.wptreport())
    )
    (tmp_path / "report.txt").write_text(report)
    pasted = studykit.triage(tmp_path / "report.txt", paths, precision="float32")
    assert len(live)
    assert Table(pasted.columns("case", "verdict")) == Table(live.columns("case", "verdict"))


def test_a_pasted_failure_of_an_absolute_tolerance_is_judged(tmp_path):
    (suite,) = json.loads((EXAMPLE_DIRECTORY / "tanh.json").read_text())[:1]
    (tmp_path / "tanh.json").write_text(json.dumps([suite | {"tolerance": {"metric": "ATOL", "value": 1e-5}}]))
    live = studykit.wpt(tmp_path / "tanh.json", "emulated:fault=bfloat16 inputs")
    (tmp_path / "report.txt").write_text(live.wptreport())
    assert studykit.triage(tmp_path / "report.txt", tmp_path / "tanh.json").values("verdict") == ["inaccurate"]


@needs_shared
def test_the_audit_proposes_tolerances_for_recurrent_operators():
    rows = {(row["vectors"], row["dtype"]): row for row in studykit.wpt_audit(SHARED_DIRECTORY / "wpt" / "gru.json.gz")}
    assert rows["WPT", "float32"]["subtests"] == 12
    assert "correct emulations" in rows["WPT", "float32"]["evidence"]
    for dtype, max_factor in ("float16", 40), ("float32", 64):
        drawn_row = rows["drawn", dtype]
        # An emulation rounds tanh correctly, and the tolerance allows it 5 ULP in float32.
        assert drawn_row["honest"] < drawn_row["proposed"] < max_factor * drawn_row["honest"]
        assert not drawn_row["passing_faults"]


@pytest.mark.parametrize("option", ["--out", "--markdown", "--wptreport"])
def test_an_audit_refuses_the_files_that_it_would_not_write(option, tmp_path):
    process = run_cli("wpt", EXAMPLE_DIRECTORY, "--audit", option, tmp_path / "new")
    assert process.returncode == 2
    assert option in process.stderr


@pytest.mark.parametrize("mode", [["--audit"], ["--report", "failures.md"]])
def test_a_provider_is_rejected_where_none_would_run(mode):
    process = run_cli("wpt", EXAMPLE_DIRECTORY, *mode, "--provider", "webgpu")
    assert process.returncode == 2
    assert "no --provider" in process.stderr


def test_suites_and_reports_are_found_in_the_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    shutil.copytree(EXAMPLE_DIRECTORY, tmp_path / "suites")
    results = studykit.wpt("~/suites", "emulated:precision=bfloat16")
    (tmp_path / "report.json").write_text(results.wptreport())
    assert studykit.triage("~/report.json", ["~/suites"]).values("category") == ["precision"]
