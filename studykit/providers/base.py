"""The interface of every provider."""

import platform
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from pathlib import Path

import onnx

from ..arithmetic import ArithmeticModel
from ..arithmetic.arithmetic_model import ALL_MATRIX_UNITS, OPERAND_FORMATS
from ..case import Case, compute_digest
from ..errors import InputError, resolve_choice
from ..formats import Array
from .launch import LaunchConfig, LaunchKind, ReproductionResult
from .spec import ProviderSpec, make_public_label

ARITHMETIC_MODEL_OPTIONS = ("precision", "profile", "unit", "operands", "accumulator")  # in `apply_options`'s order
# The options that name the user's files.
USER_CODE_OPTIONS = {"function", "library", "python", "package", "backend_path"}
_PACKAGE_AND_VERSION = re.compile(r"([\w-]+) (\d[\w.+-]*)")


@cache
def get_processor_name() -> str:
    """Return the name of this machine's CPU, with its architecture and operating system."""
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    return f"{name or platform.processor()} ({platform.machine()}, {platform.system()})".strip()


@cache
def _hash_arithmetic_model(arithmetic_model: ArithmeticModel) -> str:
    """Return a 16-digit hexadecimal hash of the repr of `arithmetic_model`."""
    return f"{compute_digest(repr(arithmetic_model)):016x}"


class ProviderUnavailableError(InputError):
    """A provider cannot run on this machine. The message names the missing setup step."""


class RunStatus(StrEnum):
    """How a run ended. Each value but OK is also the verdict of that run."""

    OK = "ok"
    UNSUPPORTED = "unsupported"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMEOUT = "timeout"


class RunStage(StrEnum):
    """The stage at which a provider reported an error."""

    UNKNOWN = ""
    SESSION = "session"
    RUN = "run"


@dataclass
class Outcome:
    """The result of running one case on a provider: its outputs, or the status and message of its failure."""

    outputs: Sequence[Array] = ()
    status: RunStatus = RunStatus.OK
    message: str = ""
    stage: RunStage = RunStage.UNKNOWN
    cpu_fallback_nodes: tuple[str, ...] = ()  # the nodes that were left to the CPU, other than shape arithmetic
    is_batched: bool = False  # it ran in one model with other cases

    @property
    def succeeded(self) -> bool:
        """Whether the provider returned outputs."""
        return self.status is RunStatus.OK


@dataclass(frozen=True)
class Platform:
    """The provider, release and hardware that produced a result."""

    provider: str  # its label
    release: str
    device: str
    cpu: str | None = None
    build: str | None = None  # a fingerprint of the code that ran, if one was taken
    own_code: bool = False  # whether that is the user's own, which may change under one release
    arithmetic: str | None = None  # a hash of the arithmetic model that its results are judged by


@dataclass(frozen=True)
class OptimizerAttribution:
    """The optimizer pass without which a graph's result is not flagged, and what it did to the graph."""

    name: str  # of the pass
    equivalent_passes: tuple[str, ...] = ()  # other passes that do the same once it is disabled
    removed_nodes: tuple[str, ...] = ()
    added_nodes: tuple[str, ...] = ()


class Provider:
    """The base class of everything that runs cases. `release` and `device` are known once it has started."""

    runs_on_cpu = False  # the CPU has no matrix unit that truncates its sums
    returns_stored_outputs = False  # whether it runs nothing, and returns the outputs that a case carries
    runs_in_subprocess = False  # whether `restart` gives it a new process
    is_user_function = False  # whether it calls a user's Python function, which a later process may not have
    is_restorable = True  # whether a later process can construct it again from `spec`
    timeout = 60.0  # seconds that one case may take

    def __init__(
        self, spec: ProviderSpec, arithmetic_model: ArithmeticModel | None = None, options: dict[str, str] | None = None
    ) -> None:
        """Initialize from `spec`, whose options, or else `options`, override the default `arithmetic_model`.

        Unless `runs_on_cpu`, the default also permits all matrix units, and rounding a product before its bias is added
        (`separate_bias`). Raises InputError if an arithmetic option is invalid, or gives a CPU provider a matrix unit.
        """
        self.spec, self.label = spec, make_public_label(str(spec))
        # Subclasses remove their own options; the rest go to the runtime.
        self.options = dict(spec.options if options is None else options)
        arithmetic_model = arithmetic_model or ArithmeticModel()
        if self.runs_on_cpu:
            arithmetic_model = replace(arithmetic_model, is_cpu=True)
        else:
            arithmetic_model = replace(arithmetic_model, matrix_units=ALL_MATRIX_UNITS, separate_bias=True)
        option_values = [self.options.pop(key, None) for key in ARITHMETIC_MODEL_OPTIONS]
        self.arithmetic_model = arithmetic_model.apply_options(*option_values)
        if self.runs_on_cpu and self.arithmetic_model.matrix_units:
            raise InputError(f"{spec.name} computes on the processor, so it has no matrix unit")
        self.has_explicit_precision = "precision" in spec.options
        self.requested_precision: str | None = None  # from a command's `--precision`
        self.release = self.device = ""
        self.is_optional = False  # the user did not request it, so it does not justify a large download
        self.build: str | None = None
        self.runs_user_code = any(map(spec.get_runtime_option, USER_CODE_OPTIONS)) or spec.is_python_function

    def set_requested_precision(self, precision: str | None) -> None:
        """Apply a command's `--precision` to the arithmetic model, unless the provider has its own such option.

        The provider's own option takes precedence because it is part of the label. Only the first call with a
        `precision` has an effect, but every call validates it.
        """
        arithmetic_model = self.arithmetic_model.apply_options(precision)
        if precision and not self.has_explicit_precision:
            self.arithmetic_model = arithmetic_model
            operands = self.spec.options.get("operands", "").strip().lower()
            if operands in OPERAND_FORMATS:  # `precision` has reset it
                self.arithmetic_model = arithmetic_model.apply_options(operands=operands)
            self.has_explicit_precision = True
            self.requested_precision = precision

    def get_arithmetic_model(self, case: Case) -> ArithmeticModel:
        """Return `arithmetic_model`, by which results are judged. Subclasses may adjust it for `case`."""
        return self.arithmetic_model

    @property
    def platform(self) -> Platform:
        """The provider's label, release, hardware, build fingerprint and arithmetic model hash."""
        model_hash = _hash_arithmetic_model(self.arithmetic_model)
        return Platform(
            self.label, self.release, self.device, get_processor_name(), self.build, self.runs_user_code, model_hash
        )

    def get_platform(self, case: Case) -> Platform:
        """Return `platform`. Subclasses may adjust it for `case`."""
        return self.platform

    def identify_build(self) -> None:
        """Set `self.build` to a fingerprint of the code that the provider runs. By default that is `self.release`."""
        self.build = self.release

    def start(self) -> None:
        """Do nothing here. A subclass prepares to run cases, once, or raises ProviderUnavailableError."""

    def run(self, case: Case) -> Outcome:
        """Run `case` and return its outcome; subclasses must implement this.

        Failures, crashes and timeouts are returned, not raised.
        """
        raise NotImplementedError

    def run_cases(self, cases: Sequence[Case]) -> list[Outcome]:
        """Run `cases` and return their outcomes in the same order."""
        return [self.run(case) for case in cases]

    def uses_graph_optimization(self, case: Case) -> bool:
        """Return False here. A subclass returns True if `case` runs with graph optimization that can be disabled."""
        return False

    def find_faulty_optimizer(
        self, case: Case, is_flagged: Callable[[Sequence[Array]], bool]
    ) -> OptimizerAttribution | None:
        """Return None here. A subclass returns the optimizer pass that makes `is_flagged(outputs)` true for `case`."""
        return None

    def get_optimized_model(self, case: Case) -> onnx.ModelProto | None:
        """Return None here. A subclass returns the optimized graph that it runs for `case`, if it can save one."""
        return None

    @property
    def release_package(self) -> str | None:
        """The package whose version `name@release` selects. None, as here, means that the provider has no releases."""
        return None

    def list_releases(self) -> list[str]:
        """Return an empty list here. A subclass returns the installable versions of `release_package`, oldest first."""
        return []

    def parse_release(self, release: str) -> dict[str, str]:
        """Return the version of each runtime package in `release`, a text such as "onnxruntime 1.32.0".

        Only `release_package` and packages whose names start with "onnx" count.
        """
        pairs = _PACKAGE_AND_VERSION.findall(release)
        return {name: version for name, version in pairs if name.startswith("onnx") or name == self.release_package}

    def describe_pending_download(self) -> str | None:
        """Return None here. A subclass returns the package and version that `start` would download, if any.

        It raises ProviderUnavailableError if the provider could not be installed or could not run on this machine.
        """
        return None

    def get_launch_config(self, case: Case, release: str) -> LaunchConfig:
        """Return how a reproducer starts this provider for `case`, pinned to the versions in `release`.

        By default the reproducer starts nothing, and checks the faulty outputs that its directory contains.
        """
        return LaunchConfig(LaunchKind.RECORDED)

    def get_reproducer_interpreter(self) -> str:
        """Return the Python that runs a reproducer's script: `sys.executable`, unless a subclass has its own."""
        return sys.executable

    def run_reproducer(self, directory: Path, launch: LaunchConfig) -> ReproductionResult | None:
        """Return None here, so that the caller runs `reproduce.py` in `directory`.

        A subclass whose reproducer is not a Python script runs it with `launch`, and returns its result.
        """
        return None

    def reopen(self) -> "Provider":
        """Return the provider. A subclass first makes it usable again after `close`."""
        return self

    def restart(self) -> None:
        """Do nothing here. A subclass discards all state left by earlier runs."""

    def close(self) -> None:
        """Do nothing here. A subclass stops all of its processes, and must accept the call from any thread."""

    def reject_unknown_options(self, known_options: Sequence[str] = ()) -> None:
        """Raise InputError if any option is unconsumed, for a provider that passes none on to its runtime.

        `known_options` are the provider's option names, which the error message suggests.
        """
        for key in self.options:
            resolve_choice("provider option", key, (*ARITHMETIC_MODEL_OPTIONS, *known_options))
            raise InputError(f"write the provider option {key!r} in lower case")
