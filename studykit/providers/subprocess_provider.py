"""A provider whose back end runs in a worker process."""

import contextlib
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..arithmetic import ArithmeticModel
from ..case import Case
from ..errors import InputError, resolve_choice
from .base import Outcome, Provider, ProviderUnavailableError, RunStage, RunStatus
from .releases import Download, list_python_releases
from .spec import ProviderSpec
from .worker import protocol
from .worker_process import Worker, WorkerError

OPTIMIZATION_LEVELS = ("off", "basic", "extended", "all")
_START_TIMEOUT_SECONDS = 120
# Some runtimes leak memory with every session. A worker that grows this much is replaced.
_MAX_MEMORY_GROWTH_BYTES = 300 * 2**20


@dataclass(frozen=True)
class WorkerReply:
    """The outcome of one request to a worker, with the header of the worker's message."""

    outcome: Outcome
    header: dict[str, Any] = field(default_factory=dict)


class SubprocessProvider(Provider):
    """A provider that runs cases in a worker process. Subclasses choose the back end and its settings."""

    runs_in_subprocess = True
    shutdown_timeout_seconds = 0.0  # for the worker to clean up

    def __init__(self, spec: ProviderSpec, arithmetic_model: ArithmeticModel | None = None) -> None:
        """Parse the options `python`, `optimization` and `timeout` of `spec`. No worker is started yet."""
        super().__init__(spec, arithmetic_model)
        self.python = self.options.pop("python", "")
        level = self.options.pop("optimization", "")
        self.optimization_level = level and resolve_choice("optimization level", level, OPTIMIZATION_LEVELS)
        self.timeout = self.pop_positive_option("timeout", self.timeout)
        self.environment: dict[str, str] = {}
        self._worker: Worker | None = None
        self._is_closed = False
        self._run_count = self._baseline_memory_bytes = 0
        self._model_cache: tuple[Any, bytes] = (None, b"")
        self._cached_case: Case | None = None  # keeps alive the objects whose ids are in the cache key

    def pop_positive_option(self, option: str, default: float) -> float:
        """Remove `option` from the options and return it as a positive number, or `default` if it is absent.

        Raises InputError if it is not a positive decimal number.
        """
        text = self.options.pop(option, str(default))
        if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
            raise InputError(f"the provider option {option} needs a positive number, not {text[:80]!r}")
        return float(text)

    def get_download(self) -> Download | None:
        """Return None here: this environment suffices. A subclass returns the package to install in the worker's own.

        Nothing is installed if the user names a Python interpreter.
        """
        return None

    def check_installable(self, download: Download) -> None:
        """Do nothing here. A subclass raises ProviderUnavailableError if `download` must not be installed."""

    def get_interpreter(self) -> str:
        """Return the path of the Python that runs the worker, installing its environment first if necessary."""
        download = None if self.python else self.get_download()
        if download is None:
            return self.python or sys.executable
        self.check_installable(download)
        return download.ensure_environment()

    def list_releases(self) -> list[str]:
        """Return the versions of `release_package` that have a wheel for this Python, oldest first.

        The list is empty if `release_package` is None.
        """
        return list_python_releases(self.release_package) if self.release_package else []

    def describe_pending_download(self) -> str | None:
        """Return the package and version that `get_download` names, or None if there is none or it is cached.

        Raises ProviderUnavailableError if `check_installable` rejects it.
        """
        download = self.get_download()
        if download is None or download.is_cached:
            return None
        self.check_installable(download)
        return f"{download.package} {download.release}"

    def get_reproducer_interpreter(self) -> str:
        """Return the worker's interpreter, after installing onnx there if the kit made that environment."""
        download = None if self.python else self.get_download()
        return download.ensure_environment_with_onnx() if download else self.get_interpreter()

    def get_optimization_level(self, case: Case) -> str:
        """Return the option `optimization` if set; otherwise "all" if `case` has `optimize_graph`, else "off"."""
        return self.optimization_level or ("all" if case.options.optimize_graph else "off")

    def get_worker_settings(self) -> tuple[dict[str, Any], list[bytes]]:
        """Return the header and buffers of the worker's first message, which selects and configures its back end.

        Subclasses must implement this.
        """
        raise NotImplementedError

    def start(self) -> None:
        """Start the worker unless it is running; raise ProviderUnavailableError if it cannot start.

        Installs the worker's environment if necessary, and sets `release` and, if it is empty, `device`. A closed
        provider cannot start.
        """
        if self._worker:
            return
        if self.python and not shutil.which(self.python):
            raise ProviderUnavailableError(f"{self.label}: there is no Python at {self.python}")
        settings, buffers = self.get_worker_settings()
        python = self.get_interpreter()
        # Another environment must not see this one's packages.
        isolation_variables = {} if python == sys.executable else {"PYTHONPATH": ""}
        self._worker = worker = Worker(python, self.environment | isolation_variables)
        try:
            reply, _ = worker.send_request(settings, buffers, _START_TIMEOUT_SECONDS)
        except WorkerError as worker_error:
            last_log_line = "".join(worker.read_log().strip().splitlines()[-1:])
            reply = {"status": worker_error.status, "message": last_log_line or str(worker_error)}
        if reply["status"] != RunStatus.OK or self._is_closed:
            self.restart()
            raise ProviderUnavailableError(
                f"{self.label} cannot start: {normalize_error_message(reply.get('message', 'stopped'))}"
            )
        self.release, self.device = reply["release"], self.device or reply["device"]
        self._run_count = self._baseline_memory_bytes = 0

    def identify_build(self) -> None:
        """Start the worker and set `self.build` to its fingerprint of the code that it has loaded.

        `self.build` is unchanged if the worker crashes or times out.
        """
        self.start()
        assert self._worker
        with contextlib.suppress(WorkerError):  # its rows are then never reused
            self.build = self._worker.send_request({"identify": True}, [], _START_TIMEOUT_SECONDS)[0]["build"]

    def run(self, case: Case) -> Outcome:
        """Run `case` in the worker and return its outcome."""
        return self.send_request(case).outcome

    def send_request(self, case: Case, **request: Any) -> WorkerReply:
        """Run `case` in the worker, with `request` as extra header fields, and return the reply.

        The worker is restarted after a crash, a timeout or too much memory growth. It is started if necessary; if that
        fails or the provider is closed, the outcome is `failed`. Non-numeric inputs give `unsupported`. The timeout
        grows in proportion for a case of over 2**24 elements.
        """
        if self._is_closed:
            return WorkerReply(Outcome(status=RunStatus.FAILED, message="The provider was stopped."))
        try:
            tensors = {name: protocol.from_array(array) for name, array in case.inputs.items()}
            self.start()
        except protocol.UnsupportedError as error:
            return WorkerReply(Outcome(status=RunStatus.UNSUPPORTED, message=normalize_error_message(str(error))))
        except ProviderUnavailableError as error:
            return WorkerReply(Outcome(status=RunStatus.FAILED, message=str(error)))
        worker = self._worker
        assert worker
        request = {
            "file": case.model_path and str(case.model_path.absolute()),
            "inputs": [[name, element_type, list(shape)] for name, (element_type, shape, _) in tensors.items()],
            "level": self.get_optimization_level(case),
            "threads": 0 if case.model_path or case.size > 2**21 else 1,  # a thread pool costs more than a small case
            **request,
        }
        try:
            buffers = [
                self._serialize_model(case),
                *(data for _, _, data in tensors.values()),
            ]
            reply, data = worker.send_request(request, buffers, self.timeout * max(1, case.size / 2**24))
        except WorkerError as worker_error:
            self.restart()
            return WorkerReply(Outcome(status=worker_error.status, message=str(worker_error)))
        if reply.get("restart") or self._check_memory_growth(worker):
            self.restart()
        if reply["status"] != RunStatus.OK:
            status, stage = RunStatus(reply["status"]), RunStage(reply["stage"])
            message = normalize_error_message(reply["message"])
            return WorkerReply(Outcome(status=status, message=message, stage=stage), reply)
        outputs = [
            protocol.to_array((*type_and_shape, buffer))
            for type_and_shape, buffer in zip(reply["outputs"], data, strict=True)
        ]
        return WorkerReply(Outcome(outputs), reply)

    def _serialize_model(self, case: Case) -> bytes:
        """Return the serialized model of `case`, or b"" if the worker reads it from `case.model_path`.

        The last result is reused for a case with the same graph objects, input types and shapes.
        """
        if case.model_path:
            return b""
        inputs = [(name, array.dtype, array.shape) for name, array in case.inputs.items()]
        key = (
            id(case.nodes),
            id(case.source_model),
            inputs,
            case.outputs,
            case.opset,
            [id(array) for array in case.constants.values()],
        )
        if key != self._model_cache[0]:
            self._model_cache = key, case.to_model().SerializeToString()
            self._cached_case = case
        return self._model_cache[1]

    def _check_memory_growth(self, worker: Worker) -> bool:
        """Count a run; return True if the resident memory of `worker` has grown by over `_MAX_MEMORY_GROWTH_BYTES`.

        It is measured after the first run, which gives the baseline, and every 8th run from then on. Other runs give
        False.
        """
        self._run_count += 1
        if self._run_count % 8 != 1:
            return False
        memory_bytes = worker.get_resident_bytes()
        self._baseline_memory_bytes = self._baseline_memory_bytes or memory_bytes
        return memory_bytes - self._baseline_memory_bytes > _MAX_MEMORY_GROWTH_BYTES

    def read_log(self) -> str:
        """Return what the worker has printed since the last call. It is empty if there is no worker."""
        return self._worker.read_log() if self._worker else ""

    def list_loaded_files(self) -> list[str]:
        """Return the paths of the files that the running worker has mapped.

        The list is empty if there is no worker.
        """
        return self._worker.list_loaded_files() if self._worker else []

    def restart(self) -> None:
        """Stop the worker, if any. The next run starts a new one."""
        worker, self._worker = self._worker, None
        if worker:
            worker.close(self.shutdown_timeout_seconds)

    def reopen(self) -> Provider:
        """Allow runs again after `close`, and return the provider."""
        self._is_closed = False
        return self

    def close(self) -> None:
        """Stop the worker, and fail later runs until `reopen` is called."""
        self._is_closed = True
        self.restart()


_MESSAGE_SUBSTITUTIONS: Sequence[tuple[str, str]] = (
    (r"\x1b\[[\d;]*m", ""),
    (r"^\w+: \[ONNXRuntimeError\] : \d+ : |\[ONNXRuntimeError\] : \d+ : ", ""),
    (r"\S*[/\\](\w+\.(?:cc|h|cpp|cu):\d+) .*?\)(?: const)?(?: \[with [^\]]*\])? ", r"\1 "),  # a C++ signature
    (r"(?<![\w.:/])(?:[A-Za-z]:)?(?:[/\\][\w.+@-]+){2,}[/\\]", ""),  # directories are uninformative, and may be private
    (r"\s+", " "),
)


def is_fallback_error(message: str) -> bool:
    """Return True if `message` is onnxruntime's error for a node that needs the disabled CPU fallback."""
    return "fallback to CPU EP" in message


def normalize_error_message(message: str) -> str:
    """Return a runtime's error `message` as one line of at most 300 characters, without build paths.

    onnxruntime's error for the disabled CPU fallback is replaced by a fixed sentence.
    """
    if is_fallback_error(message):
        return "The provider declines a node, and falling back to the CPU is refused."
    message = message[:2000]
    for pattern, replacement in _MESSAGE_SUBSTITUTIONS:
        message = re.sub(pattern, replacement, message)
    return message.strip()[:300]
