"""Result directories: merging, corrupted files, earlier format versions and regenerated cases."""

from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from support import ROOT, run_cli, summarize_rows

import studykit
from studykit import InputError, Study
from studykit.ops import OPS


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda data: data[:500], lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:]]
)
def test_a_corrupted_file_is_named_and_recomputed(tmp_path, corrupt_bytes, capsys):
    study = Study(ops="Exp", providers="cpu", draws=1)
    before = summarize_rows(studykit.run(study, tmp_path))
    (parquet_path,) = tmp_path.glob("*.parquet")
    parquet_path.write_bytes(corrupt_bytes(parquet_path.read_bytes()))
    with pytest.raises(InputError, match=f"{parquet_path.name} is damaged"):
        studykit.load(tmp_path)
    studykit.run(study, tmp_path)
    assert parquet_path.name in capsys.readouterr().err
    assert summarize_rows(studykit.load(tmp_path)) == before


def test_directories_merge_without_double_counting(tmp_path):
    for directory, ops in (("a", "Abs,Neg"), ("b", "Neg,Relu")):
        studykit.run(Study(ops=ops, dtypes="float32", providers="cpu", draws=1), tmp_path / directory)
    assert run_cli("merge", "a", "b", "a", "--out", "c", cwd=tmp_path).returncode == 0
    merged = studykit.load(tmp_path / "c").frame
    assert set(merged.op) == {"Abs", "Neg", "Relu"}
    assert merged.case.is_unique


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_stored_results_load_every_column(version):
    stored_directory = ROOT / "tests" / "stored" / version
    results = studykit.load(stored_directory)
    assert len(results) == 32
    assert results.values("op") == ["Sigmoid", "MatMul"]
    assert results.flagged
    assert results.verdict()["histogram"].sum() > 0
    assert len(results.tolerances())
    parquet_table = pq.read_table(next(stored_directory.glob("*.parquet")))
    for column in parquet_table.column_names:
        assert str(results.table[column].to_pylist()) == str(parquet_table[column].to_pylist()), column


def test_a_case_is_regenerated_after_its_grid_changes(tmp_path, monkeypatch):
    results = studykit.run(Study(ops="Gemm", dtypes="float32", providers="cpu", draws=1, evidence=False), tmp_path)
    monkeypatch.setitem(OPS, "Gemm", replace(OPS["Gemm"], grid=OPS["Gemm"].grid[:1]))
    stored = studykit.load(tmp_path)
    assert [stored.case(row["case"]).digest for row in results.records()] == list(results.frame.digest)
