"""Run the CLI in a fork of a server that has only imported studykit, which saves seconds on each call."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_FORK_CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
_PRELOADED_MODULES = [
    "pandas",
    "numba.core.cpu",
    "studykit.cli",
    "studykit.workflows.check",
    "studykit.workflows.study",
]


def _run_cli_in_child(arguments, directory, environment, stream_paths):
    """Run the CLI with `arguments` in `directory`, with stdout and stderr redirected to `stream_paths`."""
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(stream_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["studykit", *arguments]
    sys.path.insert(0, os.getcwd())
    runpy.run_module("studykit", run_name="__main__")


def run_forked(command, cwd):
    """Run the `python -m studykit ...` `command` in a fork, and return what `subprocess.run` would."""
    multiprocessing.set_forkserver_preload(_PRELOADED_MODULES)
    with tempfile.TemporaryDirectory() as temporary_directory:
        stream_paths = [Path(temporary_directory) / name for name in ("out", "err")]
        process = _FORK_CONTEXT.Process(
            target=_run_cli_in_child, args=(command[3:], cwd or Path.cwd(), dict(os.environ), stream_paths)
        )
        process.start()
        process.join()
        return subprocess.CompletedProcess(
            command, process.exitcode, *(path.read_text("utf-8") for path in stream_paths)
        )
