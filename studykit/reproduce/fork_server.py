"""Run reproducers, each in a new process. It reads a job from each line of its input, and answers with a line.

The kit runs this file in the provider's own Python, so it imports nothing of the kit. On Linux it imports the
libraries once and then forks, which saves most of a script's time. No model has run in it, so each fork is fresh.
"""

import contextlib
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile


def _run_in_fork(script: str, environment: dict[str, str], log_descriptor: int) -> int:
    """Run `script` in a forked process with `environment` added and its output in `log_descriptor`.

    Returns its exit code, or the negated number of the signal that killed it. An uncaught exception, or a script that
    does not call `sys.exit`, gives 2.
    """
    child_pid = os.fork()
    if child_pid:
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    status = 2
    try:
        for stream in 1, 2:
            os.dup2(log_descriptor, stream)
        os.environ.update(environment)
        sys.argv = [script]
        runpy.run_path(script, run_name="__main__")
    except SystemExit as exit_request:
        status = int(exit_request.code or 0)
    finally:
        os._exit(status)


def main() -> None:
    """Preload the modules named in argv, then run the [script, environment] job on each line of stdin.

    Prints a JSON line [exit code, output] for each job.
    """
    for module in ("numpy", "onnx", *sys.argv[1:]):
        with contextlib.suppress(Exception):  # the script says what is missing
            importlib.import_module(module)
    for line in sys.stdin:
        script, environment = json.loads(line)
        with tempfile.TemporaryFile() as log:
            if sys.platform == "linux":
                status = _run_in_fork(script, environment, log.fileno())
            else:
                command = [sys.executable, script]
                status = subprocess.run(command, env=os.environ | environment, stdout=log, stderr=log).returncode
            log.seek(0)
            print(json.dumps([status, log.read().decode(errors="replace")]), flush=True)


if __name__ == "__main__":
    main()
