"""No child process outlives studykit or its worker, however either terminates."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from support import ROOT, draw_normal, make_single_node_case

from studykit.providers import make_provider

pytestmark = pytest.mark.skipif(os.name == "nt", reason="these send POSIX signals")
CASE = make_single_node_case("Neg", draw_normal(2))
KERNELS_SOURCE = """
import ctypes, os, pathlib, subprocess, time

def start_children(detach=True):
    plain = subprocess.Popen(["sleep", "60"])
    detached = subprocess.Popen(["sleep", "60"], start_new_session=detach)
    orphan = int(subprocess.check_output("sleep 60 > /dev/null & echo $!", shell=True))
    pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()} {plain.pid} {detached.pid} {orphan} ")

def idle(model, inputs):
    start_children()
    return -inputs["x0"]

def hang(model, inputs):
    start_children()
    ctypes.PyDLL(None).sleep(60)  # native code that keeps the GIL

def crash(model, inputs):
    start_children(detach=False)
    if not os.fork():  # a fork keeps the pipe to studykit open
        time.sleep(60)
    os._exit(3)
"""
PARENT_SOURCE = """
import os, sys, time
import numpy as np
from studykit.case import Case, Node
from studykit.providers import make_provider

provider = make_provider(sys.argv[1])
provider.start()
if sys.argv[2] == "fork" and not os.fork():
    time.sleep(60)
    os._exit(0)
provider.run(Case("c", [Node("Neg", ["x0"], ["y"])], {"x0": np.ones(2, np.float32)}, ["y"]))
time.sleep(60)
"""


@pytest.fixture
def kernels_provider(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS_SOURCE)
    return f"python:function={tmp_path / 'kernels.py'}"


def wait_for_worker_pids(directory):
    """Wait until the kernel has written the pids of the worker and its children into `directory`; return them."""
    deadline = time.monotonic() + 60
    while not ((directory / "pids").exists() and (directory / "pids").read_text().endswith(" ")):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return [int(pid) for pid in (directory / "pids").read_text().split()]


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def kill_remaining_processes(pids):
    """Wait up to 8 s for `pids` to exit, then kill and return those that remain."""
    deadline = time.monotonic() + 8
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    remaining_pids = list(filter(is_alive, pids))
    for pid in remaining_pids:
        os.kill(pid, signal.SIGKILL)
    return remaining_pids


@pytest.mark.parametrize(
    "kernel, termination", [("hang", "terminate"), ("hang", "group"), ("hang", "fork"), ("idle", "kill")]
)
def test_no_process_outlives_the_parent(tmp_path, kernels_provider, kernel, termination):
    parent = subprocess.Popen(
        [sys.executable, "-c", PARENT_SOURCE, f"{kernels_provider}:{kernel}", termination],
        cwd=ROOT,
        start_new_session=True,
    )
    try:
        pids = wait_for_worker_pids(tmp_path)
        pids += [child.pid for child in psutil.Process(parent.pid).children() if os.getpgid(child.pid) != parent.pid]
        time.sleep(0.2)
        if termination == "group":
            os.killpg(parent.pid, signal.SIGKILL)
        else:
            parent.send_signal(signal.SIGTERM if termination == "terminate" else signal.SIGKILL)
        assert kill_remaining_processes(pids) == []
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(parent.pid, signal.SIGKILL)
        parent.wait()


def test_the_children_of_a_crashed_worker_are_killed(tmp_path, kernels_provider):
    with contextlib.closing(make_provider(f"{kernels_provider}:crash,timeout=10")) as provider:
        outcome = provider.run(CASE)
    assert (outcome.status, outcome.message) == ("crashed", "The provider's process died with exit status 3.")
    assert kill_remaining_processes(wait_for_worker_pids(tmp_path)) == []


def test_a_worker_outlives_the_thread_that_started_it_and_no_more(tmp_path, kernels_provider):
    before = set(psutil.Process().children())
    with contextlib.closing(make_provider(f"{kernels_provider}:idle")) as provider:
        provider.shutdown_timeout_seconds = 5
        thread = threading.Thread(target=provider.start)
        thread.start()
        thread.join()
        time.sleep(2)
        assert provider.run(CASE).status == "ok"
    assert kill_remaining_processes(wait_for_worker_pids(tmp_path)) == []
    assert set(psutil.Process().children()) <= before
