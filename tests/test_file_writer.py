"""No input file, and no output file that was edited, is replaced without --force."""

import onnx
import pytest
from support import ROOT, draw_normal, make_single_node_case, run_cli

import studykit
from studykit import InputError, Study

SUITES = ROOT / "data" / "webnn-example"


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STUDYKIT_CACHE", str(tmp_path_factory.mktemp("cache")))


def run_study(directory, op, *extra_arguments):
    """Run a one-draw study of `op` into `directory`, assert success, and return its stdout."""
    options = "--dtypes", "float32", "--providers", "cpu", "--draws", 1
    process = run_cli("run", "--ops", op, *options, "--out", directory, *extra_arguments)
    assert process.returncode == 0
    return process.stdout


def read_table_ops(table_path):
    """Return the ops in the tolerance file `table_path`."""
    return {row["op"] for row in studykit.Tolerances.load(table_path).rows}


def test_a_directorys_table_and_report_cover_all_its_rows(tmp_path):
    run_study(tmp_path / "a", "Abs")
    run_study(tmp_path / "a", "Neg")
    assert read_table_ops(tmp_path / "a" / "tolerances.csv") == {"Abs", "Neg"}
    run_study(tmp_path / "b", "Relu")
    assert run_cli("merge", "a", "b", "--out", "a", cwd=tmp_path).returncode == 0
    assert read_table_ops(tmp_path / "a" / "tolerances.csv") == {"Abs", "Neg", "Relu"}
    assert "Relu" in (tmp_path / "a" / "report.html").read_text()


def test_a_run_preserves_edited_and_unrelated_files(tmp_path):
    run_study(tmp_path, "Abs")
    user_paths = [tmp_path / name for name in ("tolerances.csv", ".download.partial", "results-mine.parquet")]
    for path in user_paths:
        path.write_text("mine")
    assert "tolerances-2.csv" in run_study(tmp_path, "Neg")
    assert [path.read_text() for path in user_paths] == ["mine"] * 3
    assert read_table_ops(tmp_path / "tolerances-2.csv") == {"Abs", "Neg"}
    run_study(tmp_path, "Neg", "--force")
    assert read_table_ops(tmp_path / "tolerances.csv") == {"Abs", "Neg"}


@pytest.mark.parametrize("option", ["--markdown", "--wptreport"])
def test_a_report_is_not_written_over_its_input(option, tmp_path):
    run_cli("wpt", SUITES, option, "report", cwd=tmp_path)
    written = (tmp_path / "report").read_text()
    process = run_cli("wpt", SUITES, "--report", "report", option, tmp_path / "report", cwd=tmp_path)
    assert process.returncode == 2
    assert "an input too" in process.stderr
    assert (tmp_path / "report").read_text() == written


def test_an_edited_study_needs_force(tmp_path):
    onnx.save(make_single_node_case("Exp", draw_normal(8)).to_model(), tmp_path / "m.onnx")
    command = "check", "m.onnx", "--layers", "--study", "s.toml"
    assert [run_cli(*command, cwd=tmp_path).returncode for _ in range(2)] == [0, 0]
    (tmp_path / "s.toml").write_text("# mine")
    assert run_cli(*command, cwd=tmp_path).returncode == 2
    assert (tmp_path / "s.toml").read_text() == "# mine"
    assert run_cli(*command, "--force", cwd=tmp_path).returncode == 0
    assert "Exp" in (tmp_path / "s.toml").read_text()


def test_library_calls_replace_only_what_they_wrote(tmp_path):
    results = studykit.run(Study(ops="Abs", dtypes="float32", providers="cpu", draws=1))
    writers = {"t.csv": results.tolerances().export, "r.html": lambda *a, **k: studykit.report(results, *a, **k)}
    for name, write in writers.items():
        (tmp_path / name).write_text("mine")
        with pytest.raises(InputError, match="not as studykit wrote it"):
            write(tmp_path / name)
        write(tmp_path / name, force=True)
        write(tmp_path / name)
        assert "Abs" in (tmp_path / name).read_text()


def test_the_explorer_keeps_its_earlier_export(small_results, tmp_path):
    explorer = studykit.explore(small_results, str(tmp_path / "limit.json"))
    for factor in (1, 10):
        explorer.slider.value = factor
        explorer.button.click()
    first, second = (studykit.Tolerances.load(tmp_path / name).rows[0] for name in ("limit.json", "limit-2.json"))
    assert second["rtol"] > 5 * first["rtol"]
