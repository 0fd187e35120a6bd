"""Run the notebooks and store their outputs: python notebooks/refresh.py [NOTEBOOK ...]"""

import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK_DIRECTORY = Path(__file__).parent
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


def is_static_output(output: nbformat.NotebookNode) -> bool:
    """Return True unless the cell `output` is a widget, standard error, or the empty text that a progress bar leaves."""
    data = output.get("data", {})
    return WIDGET_MIME_TYPE not in data and output.get("name") != "stderr" and data != {"text/plain": ""}


def refresh_notebook(path: Path) -> None:
    """Run the notebook at `path`, overwrite it with its static outputs, and print the time and the file size."""
    notebook = nbformat.read(path, 4)
    start = time.monotonic()
    client = NotebookClient(
        notebook,
        timeout=300,
        record_timing=False,
        store_widget_state=False,
        resources={"metadata": {"path": NOTEBOOK_DIRECTORY}},
    )
    client.execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if is_static_output(output)]
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    nbformat.write(notebook, path)
    print(f"{path.name}: {time.monotonic() - start:.0f} s, {path.stat().st_size // 1000} KB")


if __name__ == "__main__":
    for notebook_path in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")):
        refresh_notebook(notebook_path)
