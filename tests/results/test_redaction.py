"""Stored results contain no absolute path and no value of a user's tensor."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from minimal_study import MINIMAL_RUN_ARGUMENTS, write_kernel_files
from support import draw_normal, make_single_node_case, run_cli

import studykit
from studykit.case import Case, Node

PRIVATE_VALUE = np.float32(1234.5677)
PRIVATE_SPELLINGS = ("1234.5", float(PRIVATE_VALUE).hex()[:8])


def read_shared_files(directory):
    """Return the text of all that a result directory holds once `cases/` is deleted."""
    shutil.rmtree(directory / "cases", ignore_errors=True)
    tables = [str(pq.read_table(path).to_pylist()) for path in directory.glob("*.parquet")]
    export = run_cli("export", directory, "--format", "csv").stdout
    page = studykit.report(studykit.load(directory), directory / "page.html").read_text()
    return " ".join([*tables, export, page])


@pytest.mark.parametrize("op", ["Sqrt", "Relu"])
@pytest.mark.parametrize("options", [{}, {"outputs": {"y": np.zeros(8, np.float32)}}, {"layers": True}], ids=list)
def test_stored_rows_have_no_value_of_a_users_tensor(op, options, tmp_path):
    case = make_single_node_case(op, np.full(8, PRIVATE_VALUE))
    results = studykit.check(case.to_model(), case.inputs, **options)
    results.save(tmp_path)
    text = read_shared_files(tmp_path) + results.tolerances().render("csv")[0]
    assert [spelling for spelling in PRIVATE_SPELLINGS if spelling in text] == []


def test_the_error_of_a_zeroed_element_does_not_reveal_it(tmp_path):
    x = np.array([5, 123456789, -7])
    case = make_single_node_case("Abs", x)
    studykit.check(case.to_model(), case.inputs, {"y": np.array([5, 0, 7])}).save(tmp_path)
    assert "123456789" not in read_shared_files(tmp_path).replace(",", "")


def test_an_overflowing_activation_is_stored_with_three_digits(tmp_path):
    case = make_single_node_case("Mul", np.full(8, 1234, np.float16), np.full(8, 567, np.float16))
    results = studykit.check(case.to_model(), case.inputs, provider="cpu", layers=True)
    assert {row.get("overflow") for row in results.records()} - {None} == {1234 * 567}
    results.save(tmp_path)
    assert "699678" not in read_shared_files(tmp_path).replace(",", "")


def test_a_stored_cause_does_not_quote_a_scalar_input(tmp_path):
    x = draw_normal(64)
    nodes = [Node("Add", ["x", "offset"], ["sum"]), Node("Sin", ["sum"], ["y"])]
    case = Case("scalar", nodes, {"x": x}, ["y"], {"offset": np.array(0.4321, np.float32)})
    results = studykit.check(case.to_model(), case.inputs, {"y": np.sin(x + np.float32(0.44))})
    assert "0.4321" in results.verdict()["cause"]
    results.save(tmp_path)
    assert "0.4321" not in studykit.load(tmp_path).verdict()["cause"]


def test_a_studys_rows_keep_their_drawn_values(small_results, tmp_path):
    small_results.save(tmp_path)
    assert studykit.load(tmp_path).select(op="Exp").verdict()["worst_inputs"] is not None


def test_no_absolute_path_is_stored(tmp_path):
    write_kernel_files(tmp_path)
    provider = f"python:function={tmp_path / 'mine.py'}:run"
    assert run_cli("run", *MINIMAL_RUN_ARGUMENTS, "--providers", provider, "--out", tmp_path / "out").returncode == 0
    (part,) = (tmp_path / "out").glob("*.parquet")
    table = pq.read_table(part)
    texts = [(tmp_path / "out" / name).read_text() for name in ("tolerances.csv", "report.html")]
    assert not any(tmp_path.name in text for text in (*texts, str(table.to_pydict()), str(table.schema.metadata)))
    assert len(studykit.load(tmp_path / "out").select(provider=provider))
