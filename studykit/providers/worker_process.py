"""A worker process: start it, exchange messages with it, and handle its crashes and timeouts."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from . import watchdog
from .base import RunStatus
from .worker import protocol

# On Windows, a console's Ctrl-C or closing ends every process in it. The watchdog gets a hidden console of its own.
_HIDDEN_CONSOLE_FLAG = getattr(subprocess, "CREATE_NO_WINDOW", 0)


class WorkerError(Exception):
    """The worker process crashed or timed out. `status` is the verdict: crashed or timeout."""

    def __init__(self, status: RunStatus, message: str) -> None:
        """Initialize with the run's `status` and the error `message`."""
        super().__init__(message)
        self.status = status


def _create_shared_buffer_file() -> str:
    """Create the file that `protocol.Channel` maps as shared memory; return its path, or "" if the disk is full."""
    handle, path = tempfile.mkstemp(prefix="studykit-")
    try:
        with open(handle, "wb") as file:
            file.write(bytes(2**23))  # really written: touching a hole on a full disk would kill the process
    except OSError:
        os.remove(path)
        return ""
    return path


class Worker:
    """A process that runs the `worker` package, in any Python environment."""

    def __init__(self, python: str, environment: Mapping[str, str]) -> None:
        """Start the worker with the interpreter `python` and the extra `environment` variables.

        Also start a watchdog process that kills it if this process dies, and a thread that enforces request timeouts.
        """
        self._log_file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._shared_buffer_path = _create_shared_buffer_file()
        # The shared buffer is mapped before the worker removes its file.
        self._channel = protocol.Channel(None, None, self._shared_buffer_path)
        self._process = subprocess.Popen(
            [python, str(Path(protocol.__file__).parent), self._shared_buffer_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log_file,
            # The kit already keeps the cores busy, and idle BLAS threads spin.
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **environment, "ORT_DISABLE_TELEMETRY": "1"},
            start_new_session=True,  # so that its children can be found, even after it has crashed
        )
        self._watchdog = subprocess.Popen(
            [sys.executable, "-P", watchdog.__file__, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # a signal to the kit's whole group must spare it
            creationflags=_HIDDEN_CONSOLE_FLAG,
        )
        self._kill_lock = threading.Lock()
        self._channel.outgoing, self._channel.incoming = self._pipes
        self._deadline, self._timed_out = float("inf"), False
        self._stopped = threading.Event()
        threading.Thread(target=self._monitor_process, daemon=True).start()

    @property
    def _pipes(self) -> tuple[Any, Any]:
        """The worker's stdin and stdout."""
        return self._process.stdin, self._process.stdout

    def _monitor_process(self) -> None:
        """Poll until stopped, and kill the worker's processes when the deadline passes or the worker exits."""
        while not self._stopped.wait(0.1):
            if time.monotonic() > self._deadline:
                self._timed_out = True
                self.kill()
            elif self._process.poll() is not None:
                self.kill()  # a child that it forked may hold the pipe open

    def send_request(
        self, header: dict[str, Any], buffers: Sequence[Any], timeout: float
    ) -> tuple[dict[str, Any], list[Any]]:
        """Send `header` and `buffers`, and return the reply's header and buffers.

        Raises WorkerError if the worker crashes or does not reply within `timeout` seconds. Its processes are then
        killed.
        """
        self._deadline = time.monotonic() + timeout
        try:
            self._channel.send(header, buffers)
            return self._channel.receive()
        except (EOFError, OSError, ValueError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            self.kill()
            if self._timed_out:
                raise WorkerError(RunStatus.TIMEOUT, f"No answer within {timeout:g} s.") from None
            raise WorkerError(RunStatus.CRASHED, self._describe_exit()) from None
        finally:
            self._deadline = float("inf")

    def _describe_exit(self) -> str:
        """Wait for the process to exit, and return a sentence that names its signal or exit status."""
        exit_code = self._process.wait()
        signal_names = {-number.value: number.name for number in signal.Signals}
        return f"The provider's process died with {signal_names.get(exit_code, f'exit status {exit_code}')}."

    def read_log(self) -> str:
        """Return what the process has printed since the last call."""
        self._log_file.seek(0)
        text = self._log_file.read().decode(errors="replace")
        self._log_file.seek(0)
        self._log_file.truncate()
        return text

    def get_resident_bytes(self) -> int:
        """Return the process's resident memory in bytes, or 0 if it cannot be read."""
        try:
            return int(psutil.Process(self._process.pid).memory_info().rss)
        except psutil.Error:
            return 0

    def list_loaded_files(self) -> list[str]:
        """Return the paths of the files that the process has mapped, its libraries among them. macOS lists none."""
        try:
            return [mapping.path for mapping in psutil.Process(self._process.pid).memory_maps()]
        except (psutil.Error, AttributeError):
            return []

    def kill(self) -> None:
        """Kill the process, its watchdog and its descendants, such as a browser. A second call does nothing."""
        with self._kill_lock:
            if self._stopped.is_set():
                return  # its pid may have been reused by now
            self._stopped.set()
            is_running = self._process.poll() is None
            processes = watchdog.list_process_tree(self._process.pid) if is_running else []
            watchdog.kill_processes(self._process.pid, processes)
            for process in (self._process, self._watchdog):
                process.kill()
                process.wait()

    def close(self, shutdown_timeout_seconds: float = 0) -> None:
        """Kill the process and release its resources; an idle one first gets `shutdown_timeout_seconds` to clean up."""
        is_idle = self._deadline == float("inf") and not self._stopped.is_set()
        if shutdown_timeout_seconds and is_idle:
            with contextlib.suppress(WorkerError):
                self.send_request({"close": True}, (), shutdown_timeout_seconds)
        self.kill()
        streams: list[Any] = [*self._pipes, self._watchdog.stdin, self._log_file]
        for stream in streams:
            with contextlib.suppress(OSError):
                stream.close()
        self._channel.shared_buffer = self._channel.shared_buffer[:0].copy()
        with contextlib.suppress(OSError):
            os.remove(self._shared_buffer_path)
