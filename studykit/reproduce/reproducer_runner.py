"""Run a reproducer once, as its recipient would."""

import json
import os
import subprocess
import sys
from pathlib import Path

from ..providers import Provider
from ..providers.launch import LaunchConfig, LaunchKind, ReproductionResult, ReproductionStatus
from ..providers.spec import shorten_paths

_PRELOADED_MODULES = {LaunchKind.ONNXRUNTIME: ["onnxruntime"], LaunchKind.REFERENCE: ["onnx.reference"]}


class ReproducerRunner:
    """Runs reproducers, keeping one fork server for each interpreter and launch kind until it is closed."""

    def __init__(self) -> None:
        self._fork_servers: dict[tuple[str, LaunchKind], subprocess.Popen[str]] = {}

    def run_reproducer(self, directory: Path, provider: Provider, launch: LaunchConfig) -> ReproductionResult:
        """Run the reproducer in `directory` for `provider`, and return the status and reason that it reports.

        If `provider.run_reproducer` gives a result, as for a web page, that is returned. Otherwise reproduce.py runs in
        a new process. If it prints no status that matches its exit code, the result is CANNOT_RUN with the end of its
        output.
        """
        if page_result := provider.run_reproducer(directory, launch):
            return page_result
        interpreter = sys.executable if launch.kind is LaunchKind.RECORDED else provider.get_reproducer_interpreter()
        fork_server = self._get_fork_server(interpreter, launch.kind)
        assert fork_server.stdin
        assert fork_server.stdout
        fork_server.stdin.write(json.dumps([str(directory.resolve() / "reproduce.py"), launch.environment]) + "\n")
        fork_server.stdin.flush()
        exit_code, log = json.loads(fork_server.stdout.readline() or '[2, ""]')
        for status in ReproductionStatus:
            _, status_line, reason = log.rpartition(f"\n{status.capitalize()}: ")
            if status_line and exit_code == list(ReproductionStatus).index(status):
                return ReproductionResult(status, shorten_paths(" ".join(reason.split())))
        log_tail = shorten_paths(" ".join(log.split())[-300:])
        return ReproductionResult(ReproductionStatus.CANNOT_RUN, log_tail or "the script died")

    def _get_fork_server(self, python: str, kind: LaunchKind) -> "subprocess.Popen[str]":
        """Return the fork server for the interpreter `python` and the launch `kind`, starting it on first use."""
        if (python, kind) not in self._fork_servers:
            isolation_variables = {} if python == sys.executable else {"PYTHONPATH": ""}
            server_code = Path(__file__).with_name("fork_server.py").read_text("utf-8")
            self._fork_servers[python, kind] = subprocess.Popen(
                [python, "-c", server_code, *_PRELOADED_MODULES.get(kind, ())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                encoding="utf-8",
                env={**os.environ, **isolation_variables, "OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"},
            )
        return self._fork_servers[python, kind]

    def close(self) -> None:
        """Kill all fork servers and wait for them."""
        for fork_server in self._fork_servers.values():
            fork_server.kill()
            fork_server.communicate()
