"""Kill a worker and its descendants when the kit dies without stopping them.

The kit runs this file as a small process beside each worker. It cannot be a thread of the worker, which native
code that holds the GIL would stop. Linux's parent-death signal would not do either: it fires when the starting
thread ends, and reaches no grandchild. The watchdog waits on a pipe from the kit, which every system closes when
a process dies. It imports nothing of the kit, and psutil only when there is work, so that it starts quickly.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

_POLL_SECONDS = 0.5  # between checks of the parent's pid; only a forked kit needs them
_GRACE_SECONDS = 1.0  # for an idle worker to close its browser, which then removes its temporary profile


def list_process_tree(worker_pid: int) -> "list[psutil.Process]":
    """Return the process `worker_pid` and its descendants; empty if it has exited.

    This includes descendants that have left its process group, as browsers do.
    """
    import psutil

    try:
        process = psutil.Process(worker_pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def kill_processes(worker_pid: int, processes: "Sequence[psutil.Process]") -> None:
    """Kill `processes` and the process group of `worker_pid`, which also contains its orphaned descendants."""
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(worker_pid, signal.SIGKILL)


def _wait_for_parent_exit() -> None:
    """Block until the parent process exits: the stdin pipe closes, or the parent's pid changes."""
    parent_pid = os.getppid()
    reader = threading.Thread(target=os.read, args=(sys.stdin.fileno(), 1), daemon=True)
    reader.start()
    # A fork of the kit holds the pipe open after the kit's death. Where there are forks, the parent then changes.
    while reader.is_alive() and os.getppid() == parent_pid:
        reader.join(_POLL_SECONDS)


def main(worker_pid: int) -> None:
    """Wait for the parent to exit, then, after a grace period, kill the process `worker_pid` and its descendants.

    This process ignores SIGTERM.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # whoever terminates the kit's children still needs this done
    _wait_for_parent_exit()
    initial_processes = list_process_tree(worker_pid)
    time.sleep(_GRACE_SECONDS)
    kill_processes(worker_pid, [*initial_processes, *list_process_tree(worker_pid)])


if __name__ == "__main__":
    main(int(sys.argv[1]))
