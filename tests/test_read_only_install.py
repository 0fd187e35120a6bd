"""studykit works when its installation directory and the home directory are read-only."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it relies on Linux's default cache directories")
PROGRAM = "import numpy as np, studykit; print(studykit.ulp_distance(np.float32(1), np.float32(2)))"


@pytest.fixture
def run_without_writable_directories(tmp_path):
    """Put files where the caches' directories would be. Unlike permissions, that also stops the root user."""
    shutil.copytree(ROOT / "studykit", tmp_path / "studykit", ignore=shutil.ignore_patterns("__pycache__"))
    for path in tmp_path / "studykit/__pycache__", tmp_path / "home":
        path.touch()
    (tmp_path / "tmp").mkdir()
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}
    command = [sys.executable, "-c", PROGRAM]
    return lambda: subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


def test_compiled_code_is_cached_among_the_temporary_files(run_without_writable_directories, tmp_path):
    assert run_without_writable_directories().stdout == f"{2**23}\n"
    assert list((tmp_path / f"tmp/studykit-{os.getuid()}").rglob("*.nbi"))


def test_a_temporary_cache_that_others_can_write_is_not_used(run_without_writable_directories, tmp_path):
    world_writable_directory = tmp_path / f"tmp/studykit-{os.getuid()}"
    world_writable_directory.mkdir()
    world_writable_directory.chmod(0o777)
    assert run_without_writable_directories().stdout == f"{2**23}\n"
    assert not list(world_writable_directory.iterdir())
