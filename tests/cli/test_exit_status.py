"""Exit statuses for invalid input and for flagged, unjudged or unfinished results."""

import shutil

import pytest
from minimal_study import MINIMAL_RUN_ARGUMENTS, STUDY
from support import count_junit_problems, run_cli

import studykit
from studykit.results import store


def test_an_unknown_op_exits_2(tmp_path):
    process = run_cli("run", "--ops", "Sofmax", cwd=tmp_path)
    assert process.returncode == 2
    assert process.stdout == ""
    assert process.stderr.count("\n") == 1
    assert "'Softmax'" in process.stderr


UNSUPPORTED_KERNEL_SOURCE = "def run(model, inputs):\n    raise NotImplementedError\n"


@pytest.mark.parametrize(
    "command",
    [["run", *MINIMAL_RUN_ARGUMENTS], ["history", "--ops", "Abs"], ["exhaustive", "Abs"], ["qdq", "--ops", "Abs"]],
)
def test_nothing_judged_exits_1(command, tmp_path):
    (tmp_path / "none.py").write_text(UNSUPPORTED_KERNEL_SOURCE)
    process = run_cli(*command, "--provider", "python:function=none.py:run", cwd=tmp_path)
    assert process.returncode == 1
    assert "No findings" not in process.stdout


def test_strict_needs_every_provider_judged(tmp_path):
    (tmp_path / "none.py").write_text(UNSUPPORTED_KERNEL_SOURCE)
    command = "run", *MINIMAL_RUN_ARGUMENTS, "--providers", "cpu,python:function=none.py:run"
    assert [run_cli(*command, *strict, cwd=tmp_path).returncode for strict in ([], ["--strict"])] == [0, 1]


def test_exhaustive_exits_by_its_verdict():
    statuses = [
        run_cli("exhaustive", "Gelu", "--provider", name).returncode for name in ("emulated:fault=quick", "emulated")
    ]
    assert statuses == [1, 0]


def test_an_unfinished_study_is_not_exported_as_finished(tmp_path):
    all_results = studykit.run(STUDY)
    subset = all_results.select(case=all_results.values("case")[:3])
    store.save_results(
        tmp_path, store.StoredResults(subset.table, [all_results.provenances[0].model_copy(update={"finished": False})])
    )
    process = run_cli("export", tmp_path, "--format", "csv")
    assert (process.returncode, process.stdout) == (2, "")
    assert "unfinished" in process.stderr
    assert "unfinished" in run_cli("export", tmp_path, "--format", "csv", "--partial").stdout
    assert not studykit.load(tmp_path).clean
    studykit.run(STUDY.with_(ops="Abs,Neg"), tmp_path)
    assert run_cli("export", tmp_path, "--format", "csv").returncode == 0


KERNEL_TEMPLATE = """
def run(model, inputs):
    op, (x,) = model.graph.node[0].op_type, inputs.values()
    if {condition}:
        raise NotImplementedError
    return abs(x) if op == "Abs" else -x
"""
RUN_ARGUMENTS = (
    "run",
    "--ops",
    "Abs,Neg",
    "--dtypes",
    "float32",
    "--draws",
    1,
    "--providers",
    "python:function=kernel.py:run",
)


def run_with_partial_kernel(directory, condition, *options):
    """Run the study into a new result directory, as CI does, with a kernel that is unsupported if `condition` holds."""
    (directory / "kernel.py").write_text(KERNEL_TEMPLATE.format(condition=condition))
    shutil.rmtree(directory / "results", ignore_errors=True)
    return run_cli(*RUN_ARGUMENTS, *options, cwd=directory)


@pytest.mark.parametrize("gate", [["--strict"], ["--expect", "known.toml"]], ids=str)
def test_a_newly_unsupported_case_fails_the_gate(gate, tmp_path):
    (tmp_path / "known.toml").touch()
    assert run_with_partial_kernel(tmp_path, "False", *gate).returncode == 0
    assert run_with_partial_kernel(tmp_path, "x.size == 7", *gate, "--junit", "j.xml").returncode == 1
    assert count_junit_problems(tmp_path / "j.xml") > 0


def test_unsupported_cases_can_be_listed_as_known(tmp_path):
    run_with_partial_kernel(tmp_path, "x.size == 7", "--expect", "known.toml", "--update")
    assert run_with_partial_kernel(tmp_path, "x.size == 7", "--expect", "known.toml").returncode == 0
    assert run_with_partial_kernel(tmp_path, "x.size < 8", "--expect", "known.toml").returncode == 1


def test_a_named_op_without_a_judged_row_fails_despite_expected_failures(tmp_path):
    process = run_with_partial_kernel(tmp_path, "op == 'Neg'", "--expect", "known.toml", "--update")
    assert process.returncode == 1
    assert "No case of Neg was judged." in process.stdout


def test_strict_fails_for_a_named_op_without_any_case(tmp_path):
    options = "--ops", "Abs,Exp", "--dtypes", "int32", "--draws", 1, "--providers", "cpu"
    assert run_cli("run", "--strict", *options, cwd=tmp_path).returncode == 1
