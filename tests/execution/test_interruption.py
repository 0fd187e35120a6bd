"""Runs that are interrupted, killed, out of disk space or locked out by another run."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from support import ROOT, require_providers, run_cli, summarize_rows

import studykit
from studykit import Study

pytestmark = pytest.mark.skipif(os.name == "nt", reason="these send POSIX signals")
KERNELS_PROVIDER = f"python:function={ROOT / 'tests' / 'kernels.py'}"
OPS = "Abs,Neg,Relu,Floor,Ceil,Sign,Round,Sqrt,Exp,Log,Sin,Cos"
SLOW_RUN_ARGUMENTS = ["--ops", OPS, "--dtypes", "float32", "--providers", f"{KERNELS_PROVIDER}:run_with_delay"]


def start_run(directory, *args):
    """Start `studykit run` into `directory` with `args`, in a new session, and return the process."""
    command = [sys.executable, "-m", "studykit", "run", "--out", directory, *args]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True)


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` until its result is truthy and return that; fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def wait_for_exit(processes):
    """Return True once all `processes` have exited; fail after 10 s."""

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return wait_until(lambda: not any(map(is_alive, processes)), 10)


@pytest.fixture(scope="module")
def uninterrupted_rows():
    return summarize_rows(
        studykit.run(Study(ops=OPS, dtypes="float32", providers=f"{KERNELS_PROVIDER}:run_with_delay"))
    )


def test_sigint_stops_the_run_and_all_child_processes(tmp_path):
    require_providers("wasm")
    process = start_run(tmp_path, "--providers", f"wasm,{KERNELS_PROVIDER}:run_with_hang")
    wait_until((tmp_path / ".lock").exists)
    time.sleep(1)
    descendants = process.children(recursive=True)
    assert any("chrom" in child.name() for child in descendants)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(10) == 130
    assert "Traceback" not in process.stderr.read()
    assert wait_for_exit(descendants)


def test_a_notebook_interrupt_stops_all_child_processes():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=str(ROOT / "tests"))
    try:
        client.execute_interactive("import studykit, kernels; studykit.run", timeout=120)
        kernel = psutil.Process(manager.provisioner.pid)
        client.execute("studykit.run(studykit.Study(providers=[kernels.run_with_hang, 'cpu']))")
        wait_until(lambda: len(kernel.children()) == 4)
        time.sleep(2)
        descendants = kernel.children()
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=20)["content"]["ename"] == "KeyboardInterrupt"
        assert wait_for_exit(descendants)
    finally:
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_run_resumes_after_sigkill_at_any_moment(tmp_path, uninterrupted_rows):
    counts = []
    for delay in (0, 0.3, 1.1):
        before = set(tmp_path.glob("*.parquet"))
        process = start_run(tmp_path, *SLOW_RUN_ARGUMENTS)
        wait_until(
            lambda before=before, process=process: (
                set(tmp_path.glob("*.parquet")) - before or process.poll() is not None
            )
        )
        time.sleep(delay)
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants = process.children()
            process.kill()
            assert wait_for_exit([process, *descendants])
        counts.append(len(studykit.load(tmp_path)))
    assert 0 < counts[0] < len(uninterrupted_rows)
    assert counts == sorted(counts)
    assert run_cli("run", "--out", tmp_path, *SLOW_RUN_ARGUMENTS).returncode == 0
    assert summarize_rows(studykit.load(tmp_path)) == uninterrupted_rows


@pytest.mark.slow
def test_a_full_disk_preserves_the_finished_rows(tmp_path, uninterrupted_rows):
    import resource

    assert run_cli("run", "--out", tmp_path, *SLOW_RUN_ARGUMENTS, "--ops", "Abs").returncode == 0
    before = summarize_rows(studykit.load(tmp_path))
    completed = run_cli(
        "run",
        "--out",
        tmp_path,
        *SLOW_RUN_ARGUMENTS,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
    )
    assert completed.returncode == 2
    assert str(tmp_path) in completed.stderr
    assert not list(tmp_path.glob(".*partial"))
    assert summarize_rows(studykit.load(tmp_path)) == before
    assert run_cli("run", "--out", tmp_path, *SLOW_RUN_ARGUMENTS).returncode == 0
    assert summarize_rows(studykit.load(tmp_path)) == uninterrupted_rows


def test_a_second_run_into_one_directory_is_rejected(tmp_path):
    process = start_run(tmp_path, "--providers", f"{KERNELS_PROVIDER}:run_with_hang")
    try:
        wait_until((tmp_path / ".lock").exists)
        completed = run_cli("run", "--out", tmp_path, "--providers", "cpu")
        assert completed.returncode == 2
        assert "another run is writing" in completed.stderr
    finally:
        process.kill()


@pytest.mark.extended
@pytest.mark.slow
def test_a_study_survives_a_killed_dask_worker(dask_client, tmp_path, uninterrupted_rows):
    worker_pid = next(iter(dask_client.run(os.getpid).values()))
    kill_thread = threading.Thread(
        target=lambda: wait_until(lambda: list(tmp_path.glob("*.parquet"))) and os.kill(worker_pid, signal.SIGKILL)
    )
    kill_thread.start()
    results = studykit.run(
        Study(ops=OPS, dtypes="float32", providers=f"{KERNELS_PROVIDER}:run_with_delay"),
        tmp_path,
        scheduler=dask_client,
    )
    kill_thread.join()
    assert summarize_rows(results) == uninterrupted_rows == summarize_rows(studykit.load(tmp_path))
