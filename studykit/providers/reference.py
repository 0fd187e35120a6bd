"""onnx's ReferenceEvaluator, as a provider to test."""

from typing import Any

from ..arithmetic import ArithmeticModel
from ..case import Case
from .launch import LaunchConfig, LaunchKind
from .releases import Download
from .spec import ProviderSpec
from .subprocess_provider import SubprocessProvider


class ReferenceProvider(SubprocessProvider):
    """Runs cases with onnx's ReferenceEvaluator in a worker process."""

    runs_on_cpu = True

    def __init__(self, spec: ProviderSpec) -> None:
        """Initialize with native precision by default; raise InputError for an unknown option in `spec`."""
        super().__init__(spec, ArithmeticModel("native"))  # numpy computes float16 in float16
        self.reject_unknown_options(("python", "timeout"))

    def get_download(self) -> Download | None:
        """Return the requested release of onnx, or None to use the installed one."""
        return Download("onnx", self.spec.release) if self.spec.release else None

    def get_worker_settings(self) -> tuple[dict[str, Any], list[bytes]]:
        """Return the worker settings that select the reference back end, and no buffers."""
        return {"backend": "reference"}, []

    @property
    def release_package(self) -> str:
        """The package that contains the ReferenceEvaluator."""
        return "onnx"

    def get_launch_config(self, case: Case, release: str) -> LaunchConfig:
        """Return a configuration that runs the ReferenceEvaluator of the onnx version in `release`."""
        versions = self.parse_release(release)
        requirements = Download("onnx", versions.get("onnx", "")).requirements
        return LaunchConfig(LaunchKind.REFERENCE, {"releases": versions}, requirements)
