"""The explorer and the progress bar, in JupyterLab in a real browser."""

import json
import secrets
import socket
import subprocess
import sys
import time

import nbformat
import pytest
from support import require_providers

from studykit.providers.onnxruntime.browser import find_browser

pytestmark = pytest.mark.slow

CELL_SOURCE = """
import time
import studykit
from studykit.execution.progress import make_progress_bar

with make_progress_bar(3):
    time.sleep(2)
studykit.explore(studykit.load("results"), "limit.json")
"""


@pytest.mark.parametrize("width", [1280, pytest.param(400, marks=pytest.mark.extended)])
def test_explorer_exports_a_chosen_tolerance_in_jupyterlab(small_results, tmp_path, width):
    require_providers("wasm")
    from playwright.sync_api import expect, sync_playwright

    small_results.select(op=["Exp", "MatMul"], dtype="float32").save(tmp_path / "results")
    cell = nbformat.v4.new_code_cell(CELL_SOURCE)
    notebook = nbformat.v4.new_notebook(
        cells=[cell], metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    )
    nbformat.write(notebook, tmp_path / "n.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}"]
    options += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--LabApp.extension_manager=readonly", f"--LabApp.workspaces_dir={tmp_path}", "--expose-app-in-browser"]
    lab = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, stderr=subprocess.DEVNULL)
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=find_browser()).new_page(
                viewport={"width": width, "height": 1100}
            )
            page.set_default_timeout(120_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/n.ipynb?token={token}")
            page.get_by_text("| Idle").wait_for()
            page.evaluate("jupyterapp.shell.collapseLeft()")
            page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")  # without waiting for its end
            page.get_by_text("0/3").wait_for(timeout=30_000)  # the progress bar
            page.get_by_label("op", exact=True).select_option("MatMul")
            expect(page.get_by_label("size", exact=True)).to_contain_text("K <=", timeout=60_000)
            page.get_by_text("False alarms: 0 of").wait_for()
            page.locator(".noUi-base").click(position={"x": 2, "y": 2})
            expect(page.get_by_text("False alarms: 0 of")).to_have_count(0, timeout=60_000)
            for name in ("Add to the table", "Export the table (1 row)"):
                button = page.get_by_role("button", name=name)
                button.click()
                box = page.locator(".jp-OutputArea-output").last.bounding_box()
                assert box["x"] + box["width"] <= width
            page.get_by_text("Wrote limit.json").wait_for()
            expect(page.get_by_text("0/3")).to_have_count(0)
            page.screenshot(path=tmp_path / "explorer.png")
    finally:
        lab.terminate()
        lab.wait()
    (row,) = json.loads((tmp_path / "limit.json").read_text())
    assert row["op"] == "MatMul"
    assert "chosen by hand" in row["note"]
    assert not row["held_out"]
