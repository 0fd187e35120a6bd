"""A resumed study reuses the stored rows that are current, and recomputes the others."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from minimal_study import MINIMAL_RUN_ARGUMENTS, STUDY, write_kernel_files
from support import ROOT, draw_normal, make_single_node_case, require_providers, run_cli, save_case_directory

import studykit
from studykit import InputError, Study
from studykit.providers.onnxruntime import base
from studykit.results import judge_version


@pytest.mark.parametrize("function_path", ["mine:run", "mine.py:run"])
def test_a_changed_import_of_the_users_kernel_is_detected(function_path, tmp_path):
    command = "run", "--strict", *MINIMAL_RUN_ARGUMENTS, "--providers", f"python:function={function_path}"
    write_kernel_files(tmp_path)
    assert run_cli(*command, cwd=tmp_path).returncode == 0
    row_count = len(studykit.load(tmp_path / "results"))
    write_kernel_files(tmp_path, "size = lambda x: x + 1\n")
    process = run_cli(*command, cwd=tmp_path)
    assert process.returncode == 1
    assert "Reused 0 rows" in process.stdout
    stored = studykit.load(tmp_path / "results")
    assert len(stored) == row_count
    assert stored.flagged > row_count / 2


def test_a_rebuilt_plugin_runs_again(tmp_path):
    require_providers("qnn")
    import onnxruntime_qnn as plugin

    study = STUDY.with_(providers=f"qnn:library={plugin.get_library_path()},backend_path={plugin.get_qnn_htp_path()}")
    studykit.run(study, tmp_path)
    assert "Reused 0 rows" in studykit.run(study, tmp_path).notes[0]


def test_installed_providers_are_reused_with_a_note(tmp_path):
    first = studykit.run(STUDY, tmp_path)
    assert studykit.run(STUDY, tmp_path).notes == [
        f"Reused {len(first)} rows from the directory, and made 0 of its rows again."
    ]


def test_crashed_cases_are_retried(tmp_path):
    require_providers("cpu@1.32.0")  # its integer Div crashes
    study = Study(ops="Div", dtypes="int32", providers="cpu@1.32.0", draws=1)
    crashed_count = studykit.run(study, tmp_path).verdict_counts["crashed"]
    assert crashed_count
    assert f"made {crashed_count} of its rows again" in studykit.run(study, tmp_path).notes[0]


def test_check_replaces_its_stored_row(tmp_path):
    case = make_single_node_case("Abs", draw_normal(9))
    save_case_directory(tmp_path / "case", case)
    for helper, verdict in ("size = abs\n", "rounding"), ("size = lambda x: x + 1\n", "wrong"):
        write_kernel_files(tmp_path, helper)
        run_cli("check", "case", "--provider", "python:function=mine:run", "--out", "checked", cwd=tmp_path)
        assert [row["verdict"] for row in studykit.load(tmp_path / "checked").records()] == [verdict]


def test_missing_evidence_is_completed(tmp_path):
    study = Study(ops="Softmax", dtypes="float16", providers="cpu", draws=1)
    without_evidence = studykit.run(study.with_(evidence=False), tmp_path).tolerances()
    assert "No emulation was measured" in without_evidence.select(provider="any").rows[0]["note"]
    ulp_tolerances = [[row["ulp"] for row in studykit.run(study, out).tolerances().rows] for out in (tmp_path, None)]
    assert sorted(ulp_tolerances[0], key=str) == sorted(ulp_tolerances[1], key=str)


def test_an_upgrade_recomputes_only_the_rows_that_it_outdates(tmp_path):
    shutil.copytree(ROOT / "studykit", tmp_path / "studykit")

    def rerun_study(file=None, addition=""):
        """Append `addition` to the copied source `file`, rerun the study, and return (stderr, rows)."""
        if file:
            with (tmp_path / "studykit" / file).open("a") as source:
                source.write(addition)
        # With `timeout`, run_cli starts a new interpreter, which imports the copy.
        options = "--ops", "Abs,Cast", "--providers", "cpu", "--json"
        process = run_cli("run", *MINIMAL_RUN_ARGUMENTS, *options, cwd=tmp_path, timeout=300)
        rows = json.loads(process.stdout)
        assert len(rows) == len(studykit.load(tmp_path / "results"))
        return process.stderr, rows

    _, rows = rerun_study()
    cast_count = sum(row["op"] == "Cast" for row in rows)
    assert f"Reused {len(rows)} rows" in rerun_study("ops/elementwise.py", "# a comment\n")[0]
    assert f"Reused {len(rows) - cast_count} rows" in rerun_study("ops/cast.py", "CHANGED = 1\n")[0]
    assert "Reused 0 rows" in rerun_study("formats.py", "CHANGED = 1\n")[0]


def test_rerun_version_1_rows_are_replaced_and_others_preserved(tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path / "out")
    before = studykit.load(tmp_path / "out")
    study = Study(**before.provenances[0].study).with_(ops="MatMul", providers="emulated")
    studykit.run(study, tmp_path / "out")
    after = studykit.load(tmp_path / "out")
    assert after.select(provider=before.values("provider")).frame.equals(before.frame)
    assert "Several versions" in after.notes[0]
    assert after.case(before.values("case")[0]).op == "Sigmoid"


def test_a_new_recording_replaces_the_old_one_and_shows_in_a_diff(tmp_path):
    case = make_single_node_case("Abs", draw_normal(9))
    good, bad = (studykit.check(case.to_model(), case.inputs, {"y": abs(draw_normal(9)) + offset}) for offset in (0, 1))
    for results in good, bad:
        results.save(tmp_path)
    assert studykit.load(tmp_path).values("verdict") == ["wrong"]
    assert [row["change"] for row in studykit.diff(good, tmp_path)] == ["verdict"]


def test_rows_of_an_earlier_build_keep_a_directory_from_being_clean(tmp_path):
    command = "run", *MINIMAL_RUN_ARGUMENTS, "--providers", "python:function=mine:run"
    (tmp_path / "mine.py").write_text("def run(model, inputs):\n    return abs(inputs['X'])\n")
    run_cli(*command, cwd=tmp_path)
    (tmp_path / "mine.py").write_text("def run(model, inputs):\n    return -inputs['X']\n")
    assert "from an earlier build" in run_cli(*command, "--ops", "Neg", cwd=tmp_path).stdout
    stored = studykit.load(tmp_path / "results")
    assert stored.values("verdict") == ["rounding"]
    assert not stored.clean
    assert studykit.diff(stored, stored)
    run_cli(*command, cwd=tmp_path)
    assert studykit.load(tmp_path / "results").finished


def test_a_study_resumes_alongside_history_rows(tmp_path):
    first = studykit.run(STUDY, tmp_path)
    history = studykit.history("Abs")
    history.save(tmp_path)
    studykit.run(STUDY, tmp_path)
    assert len(history) == studykit.load(tmp_path).frame.history.count()
    assert len(studykit.load(tmp_path)) >= len(first)


@pytest.mark.parametrize(
    ("file", "outdates"),
    [("results/large.py", True), ("generators/worst_case_search.py", True), ("cli/ci_options.py", False)],
)
def test_rows_are_outdated_by_the_code_that_computed_their_numbers(file, outdates):
    assert any(Path(file).match(pattern) for pattern in judge_version._JUDGING_SOURCE_PATTERNS.split()) is outdates


def test_rows_of_another_arithmetic_model_are_not_reused(tmp_path, monkeypatch):
    study = Study(ops="Exp", dtypes="float16", providers="cpu", draws=1, evidence=False)
    studykit.run(study, tmp_path)
    initialize = base.CpuProvider.__init__

    def initialize_as_native(provider, spec):
        initialize(provider, spec)
        provider.arithmetic_model = replace(provider.arithmetic_model, precision="native")

    monkeypatch.setattr(base.CpuProvider, "__init__", initialize_as_native)
    studykit.run(study, tmp_path)
    assert studykit.load(tmp_path).values("precision") == ["float16"]


def test_resuming_adds_only_what_is_missing_and_never_mixes(tmp_path):
    study = Study(ops="Abs", dtypes="float32", providers="cpu", draws=2)
    first = studykit.run(study, tmp_path)
    (parquet_path,) = tmp_path.glob("*.parquet")
    assert studykit.run(study, tmp_path).frame.equals(first.frame)
    assert list(tmp_path.glob("*.parquet")) == [parquet_path]
    extended = studykit.run(study.with_(providers="cpu,reference", draws=3), tmp_path)
    assert len(studykit.load(tmp_path)) == len(extended) > 2 * len(first)
    for change, expected_text in (({"seed": 1}, "seed 0"), ({"op": {"Abs": {"shapes": [[[3]]]}}}, "another grid")):
        with pytest.raises(InputError, match=expected_text):
            studykit.run(study.with_(**change), tmp_path)
    assert len(studykit.load(tmp_path)) == len(extended)
