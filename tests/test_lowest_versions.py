"""studykit works with the lowest dependency versions that pyproject.toml allows."""

import os
import subprocess
import sys

import numpy as np
import pytest
import uv
from support import ROOT, draw_normal, make_single_node_case, save_case_directory

COMMANDS = [
    "--help",
    "check --help",
    "run --ops Exp,MatMul --draws 1 --providers cpu --expect known.toml --update --junit junit.xml",
    "export results --out tolerances.json",
    "check case --out checked",
    "findings checked",
]


@pytest.mark.extended
@pytest.mark.slow
def test_a_small_study_runs_on_the_lowest_versions(tmp_path):
    python = tmp_path / "environment" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    subprocess.run([uv.find_uv_bin(), "venv", "-q", "--python", sys.executable, python.parent.parent], check=True)
    install = [uv.find_uv_bin(), "pip", "install", "-q", "--python", python, "--resolution", "lowest-direct"]
    subprocess.run([*install, f"{ROOT}[cpu]"], check=True)
    x = draw_normal(64)
    save_case_directory(tmp_path / "case", make_single_node_case("Exp", x), np.exp(x))
    for command in COMMANDS:
        process = subprocess.run(
            [python, "-m", "studykit", *command.split()], cwd=tmp_path, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
