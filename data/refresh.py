"""Measure everything in data/ again. It needs every provider that the studies name."""

import shutil
import tempfile
from pathlib import Path

import faults
import webnn_example

import studykit
from studykit.ops import OPS

DATA_DIRECTORY = Path(__file__).parent
EXPORT_FORMAT_BY_FILE = {
    "overview.md": "markdown",
    "onnx_backend_test_series_overrides.jsonc": "ort-overrides",
    "tolerances.h": "ort-cpp",
    "tolerances_pytorch.txt": "pytorch",
    "polygraphy.txt": "polygraphy",
}
SAMPLE_COUNT = 300  # this many cases without a failure bound the false alarm rate by 1%, with 95% confidence


def replace_stored_results(results: studykit.Results, name: str) -> None:
    """Replace the directory data/`name` with `results`, but only after they have been saved completely."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        results.save(temporary_directory)
        shutil.rmtree(DATA_DIRECTORY / name, ignore_errors=True)
        shutil.copytree(temporary_directory, DATA_DIRECTORY / name, ignore=shutil.ignore_patterns(".lock"))


def make_many_draws_study() -> studykit.Study:
    """Return a study of ONNX's float ops with SAMPLE_COUNT samples of their default inputs.

    It has too many rows to store in the repository, so only the tables derived from it are stored.
    """
    ops = [op for op in OPS.values() if op.grid and not op.is_quantized and "." not in op.name]
    grids = {op.name: {"domains": op.domains[0], "draws": SAMPLE_COUNT} for op in ops}
    return studykit.Study(dtypes="float32,float16", providers="cpu", evidence=False, op=grids)


def export_tables() -> None:
    """Fit tolerances to the stored results, and write data/tables and docs/separation.png."""
    table = studykit.load([DATA_DIRECTORY / "results", DATA_DIRECTORY / "many-draws"]).tolerances()
    plotted_rows = table.select(op="MatMul", dtype="float32", domain="uniform(-1, 1)", precision="float32", length=256)
    studykit.plots.separation(plotted_rows).figure.savefig(DATA_DIRECTORY.parent / "docs" / "separation.png", dpi=110)
    table.select(provider="any").export(DATA_DIRECTORY / "tables" / "portable.csv", force=True)
    for file_name, export_format in EXPORT_FORMAT_BY_FILE.items():
        (DATA_DIRECTORY / "tables" / file_name).unlink(missing_ok=True)
        table.export(DATA_DIRECTORY / "tables" / file_name, export_format)


def regenerate_results() -> None:
    """Run the studies behind the stored results and the notebooks, and write them and docs/faults.md again."""
    webnn_example.write_example_files(DATA_DIRECTORY / "webnn-example")
    for name in ("lengths", "releases", "qlinearconv"):
        replace_stored_results(studykit.run(DATA_DIRECTORY / "studies" / f"{name}.toml"), f"notebook-results/{name}")
    replace_stored_results(studykit.history("InstanceNormalization", "webgpu"), "notebook-results/history")
    qdq_results = studykit.qdq(provider="qnn", types="uint8,uint16")
    replace_stored_results(qdq_results, "notebook-results/qdq")
    qdq_results.tolerances().export(DATA_DIRECTORY / "tables" / "qdq.h", "qdq", force=True)
    replace_stored_results(studykit.run(DATA_DIRECTORY / "studies" / "catalogue.toml"), "results")
    faults.write_page()


if __name__ == "__main__":
    regenerate_results()
    studykit.run(make_many_draws_study(), DATA_DIRECTORY / "many-draws")
    export_tables()
