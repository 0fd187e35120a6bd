"""What every execution provider of onnxruntime shares, and the CPU provider."""

import importlib.util
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...arithmetic import Arithmetic, ArithmeticModel
from ...case import Case, Node, to_onnx_type
from ...errors import InputError
from ...formats import Array
from ...graph import evaluate_graph
from ...graph.model_editing import declare_interface
from ...ops import MissingFormulaError
from .. import batch
from ..base import OptimizerAttribution, Outcome, ProviderUnavailableError, RunStage, RunStatus
from ..launch import LaunchConfig, LaunchKind
from ..releases import Download
from ..spec import ProviderSpec
from ..subprocess_provider import SubprocessProvider, is_fallback_error
from . import cpu_fallback, optimizer_attribution
from .cpu_fallback import PlacedNode

CPU_PROVIDER = "CPUExecutionProvider"
DEFAULT_ORT_RELEASE = "1.32.0"  # of onnxruntime, for an environment that has none
_ABSOLUTE_PATH = re.compile(r"([A-Za-z]:)?[/\\].*")
_PROBE_CASE = Case("probe", [Node("Add", ["x", "x"], ["y"])], {"x": np.ones((2, 2), np.float32)}, ["y"], opset=13)


def has_onnxruntime() -> bool:
    """Return True if onnxruntime is installed. Its packages overwrite each other, so the kit depends on none."""
    return importlib.util.find_spec("onnxruntime") is not None


@cache
def list_installed_providers() -> list[str]:
    """Return the execution providers of this environment's onnxruntime; empty if it is not installed."""
    if not has_onnxruntime():
        return []
    import onnxruntime

    return list(getattr(onnxruntime, "get_available_providers", list)())


def _declare_output_types(case: Case) -> Case | None:
    """Return a generated `case` with its outputs' types and shapes declared; None if that does not apply or fails.

    They are otherwise left to the runtime, which cannot infer them for every op. That must not count as its error.
    """
    if case.source_model or case.op == batch.BATCH_OP:
        return None
    try:
        outputs = evaluate_graph(case, Arithmetic())
    except (InputError, MissingFormulaError):
        return None
    declarations = [
        onnx.helper.make_tensor_value_info(name, to_onnx_type(output.dtype), output.value.shape)
        for name, output in zip(case.outputs, outputs, strict=True)
    ]
    return replace(case, source_model=declare_interface(case.to_model(), declarations))


class OrtProvider(SubprocessProvider):
    """An execution provider that is compiled into onnxruntime."""

    package = default_release = ""  # where it comes from, and the release that the kit installs
    unbatched_ops: tuple[str, ...] = ()  # ops that it rejects alone but accepts in a batch, which would hide that

    def __init__(
        self, spec: ProviderSpec, execution_provider: str, arithmetic_model: ArithmeticModel | None = None
    ) -> None:
        """Initialize for onnxruntime's `execution_provider`, and consume the option `batch` as `batch_size`.

        Raises InputError if `spec` has an option both with and without the prefix `ep.`.
        """
        super().__init__(spec, arithmetic_model)
        self.execution_provider = execution_provider
        self.batch_size = int(self.pop_positive_option("batch", 1))
        self._is_probed = execution_provider == CPU_PROVIDER
        for name in self.options:
            if f"ep.{name}" in self.options:
                raise InputError(f"the provider option {name!r} is given twice, with and without the prefix ep.")

    def get_download(self) -> Download | None:
        """Return the onnxruntime release to install if one was requested or none is installed; otherwise None."""
        if self.spec.release or not has_onnxruntime():
            return Download("onnxruntime", self.spec.release or DEFAULT_ORT_RELEASE)
        return None

    @property
    def release_package(self) -> str | None:
        """The package that contains the execution provider."""
        return self.package or "onnxruntime"

    @property
    def runtime_package(self) -> str:
        """The package that installs the module `onnxruntime`."""
        return self.package or "onnxruntime"

    def get_launch_config(self, case: Case, release: str) -> LaunchConfig:
        """Return a configuration that creates an onnxruntime session like the worker's.

        A path is private and has no meaning elsewhere, so the script reads each from an environment variable.
        """
        versions = self.parse_release(release)
        paths = self.get_path_options()
        variables = {key: "REPRODUCE_" + re.sub(r"\W", "_", key).upper() for key in paths}
        settings = {
            "releases": versions,
            "provider": self.execution_provider,
            "options": {key: value for key, value in self.get_runtime_options().items() if key not in paths},
            "paths": variables,
            "level": self.get_optimization_level(case),
            "fallback": len(case.nodes) > 1,  # shape arithmetic stays on the CPU
            **self.get_plugin_launch_settings(),
        }
        requirements = ["numpy", self.runtime_package]
        if "onnxruntime" in versions:
            requirements = Download(self.runtime_package, versions["onnxruntime"]).requirements
        requirements += [f"{name}=={version}" for name, version in versions.items() if name != "onnxruntime"]
        environment = {variables[key]: value for key, value in paths.items()}
        environment |= {key: value for key, value in self.environment.items() if key == "VK_ICD_FILENAMES"}
        return LaunchConfig(LaunchKind.ONNXRUNTIME, settings, requirements, environment=environment)

    def get_path_options(self) -> dict[str, str]:
        """Return the runtime options whose values are absolute paths."""
        return {key: value for key, value in self.get_runtime_options().items() if _ABSOLUTE_PATH.fullmatch(value)}

    def get_plugin_launch_settings(self) -> dict[str, Any]:
        """Return the reproducer's settings for no plugin module and no software Vulkan driver. Plugins set those."""
        return {"plugin": None, "software_vulkan": False}

    def start(self) -> None:
        """Start the worker and, the first time, check the execution provider with the probe graph.

        The CPU provider is never probed. Raises ProviderUnavailableError if either step fails.
        """
        super().start()
        if not self._is_probed:
            self._is_probed = True
            self.run_probe()

    def run_probe(self) -> None:
        """Run a trivial graph, and raise ProviderUnavailableError if the execution provider cannot.

        Many providers detect a missing device or library only when they are given a graph. An `unsupported` outcome
        passes if the provider has no `package`. After a failure, the worker is stopped and the next `start` probes
        again.
        """
        outcome = self.send_request(_PROBE_CASE, fallback=True).outcome
        # A provider that the kit does not know may simply lack the probe's op.
        if not outcome.succeeded and (self.package or outcome.status is not RunStatus.UNSUPPORTED):
            missing_dependencies = re.findall(
                r"\S+: cannot open shared object file|\S+ which is missing|CUDA failure [^;]+", self.read_log()
            )
            self.restart()
            self._is_probed = False
            raise ProviderUnavailableError(
                f"{self.label} cannot run: {missing_dependencies[0] if missing_dependencies else outcome.message}"
            )

    def run(self, case: Case, **request: Any) -> Outcome:
        """Run `case`, with `request` as extra header fields, and check which nodes ran on the execution provider.

        A graph of several nodes may fall back to the CPU, and `apply_fallback_policy` then decides whether the outcome
        is `unsupported`. A single node that needs the CPU is always `unsupported`. If session creation fails for a
        generated case, it is retried once with its output types declared.
        """
        allows_fallback = len(case.nodes) > 1 and case.op != batch.BATCH_OP
        reply = self.send_request(case, fallback=allows_fallback, **request)
        failed_in_session = reply.outcome.status is RunStatus.FAILED and reply.outcome.stage is RunStage.SESSION
        if failed_in_session and (typed_case := _declare_output_types(case)):
            reply = self.send_request(typed_case, fallback=allows_fallback, **request)
        if placements := reply.header.get("placed"):
            cpu_nodes = [PlacedNode(*node) for node in placements["cpu"]]
            provider_nodes = [PlacedNode(*node) for node in placements["provider"]]
            return cpu_fallback.apply_fallback_policy(case, reply.outcome, cpu_nodes, provider_nodes)
        if len(case.nodes) == 1 and is_fallback_error(reply.header.get("message", "")):
            return cpu_fallback.make_unsupported_outcome([PlacedNode(case.nodes[0].name, case.nodes[0].op)])
        return reply.outcome

    def get_runtime_options(self) -> dict[str, str]:
        """Return the options to pass to the execution provider, without their `ep.` prefix.

        The prefix passes on an option whose name the kit also uses, such as OpenVINO's `precision`.
        """
        return {key.removeprefix("ep."): value for key, value in self.options.items()}

    def set_default_option(self, name: str, value: str) -> None:
        """Pass `name=value` to the runtime, unless the user has given `name` or `ep.name`."""
        if name not in self.get_runtime_options():
            self.options[name] = value

    def get_worker_settings(self) -> tuple[dict[str, Any], list[bytes]]:
        """Return the worker's settings for this execution provider, and no buffers."""
        extra_settings = self.get_backend_settings()
        settings = {"backend": "ort", "provider": self.execution_provider, "options": self.get_runtime_options()}
        return settings | extra_settings, []

    def get_backend_settings(self) -> dict[str, object]:
        """Return no settings here. A subclass returns the additional worker settings that its execution provider needs."""
        return {}

    def run_cases(self, cases: Sequence[Case]) -> list[Outcome]:
        """Run `cases` in batches of at most `self.batch_size`, and return their outcomes in order."""
        return batch.run_in_batches(self.run, cases, self.batch_size, self.unbatched_ops)

    def uses_graph_optimization(self, case: Case) -> bool:
        """Return True if `case` runs with graph optimization: by the provider's option, or else by the case's flag."""
        return self.optimization_level != "off" if self.optimization_level else case.options.optimize_graph

    def find_faulty_optimizer(
        self, case: Case, is_flagged: Callable[[Sequence[Array]], bool]
    ) -> OptimizerAttribution | None:
        """Find the optimizer pass that makes `is_flagged(outputs)` true for `case`, by disabling passes.

        Returns None if the result is also flagged, or missing, without optimization. If disabling passes does not fix
        it, the attribution names only the lowest optimization level that fails.
        """

        def is_unflagged_with(**request: Any) -> bool:
            """Return True if the case, run with the `request` fields, gives outputs that are not flagged."""
            outcome = self.run(case, **request)
            return outcome.succeeded and not is_flagged(outcome.outputs)

        def list_applied_passes(disabled_passes: Sequence[str]) -> list[str]:
            """Run the case without `disabled_passes`, and return the passes that the log says modified the graph.

            The worker's earlier log is discarded.
            """
            self.read_log()
            self.run(case, verbose=True, disabled=list(disabled_passes))
            return list(dict.fromkeys(re.findall(r"GraphTransformer (\w+) modified: 1", self.read_log())))

        if not is_unflagged_with(level="off"):
            return None
        passes = optimizer_attribution.find_faulty_passes(
            list_applied_passes, lambda disabled_passes: is_unflagged_with(disabled=list(disabled_passes))
        )
        if not passes:
            level = next((level for level in ("basic", "extended") if not is_unflagged_with(level=level)), "all")
            return OptimizerAttribution(f"several optimisers of level {level}")
        faulty_model = self._export_optimized_model(case)
        correct_model = self._export_optimized_model(case, disabled=passes)
        if not faulty_model or not correct_model:
            return OptimizerAttribution(passes[0], tuple(passes[1:]))
        removed_nodes = optimizer_attribution.list_missing_nodes(correct_model.graph, faulty_model.graph)
        added_nodes = optimizer_attribution.list_missing_nodes(faulty_model.graph, correct_model.graph)
        return OptimizerAttribution(passes[0], tuple(passes[1:]), removed_nodes, added_nodes)

    def get_optimized_model(self, case: Case) -> onnx.ModelProto | None:
        """Return the graph of `case` as optimized at the level "extended", or "basic" if the provider's option says so.

        Return None if it runs unoptimized or onnxruntime saves nothing. The level "all" is omitted: it only changes
        layouts, to ones in which no node can be run alone.
        """
        if not self.uses_graph_optimization(case):
            return None
        return self._export_optimized_model(case, level="basic" if self.optimization_level == "basic" else "extended")

    def _export_optimized_model(self, case: Case, **request: Any) -> onnx.ModelProto | None:
        """Run `case` with the `request` fields and return the optimized model that onnxruntime saves, or None."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "optimised.onnx"
            self.run(case, save=str(path), **request)
            return onnx.load(path, load_external_data=False) if path.is_file() and path.stat().st_size else None


class CpuProvider(OrtProvider):
    """onnxruntime's CPU execution provider."""

    runs_on_cpu = True

    def __init__(self, spec: ProviderSpec) -> None:
        """Initialize from `spec`; raise InputError for an unknown option, since none is passed to the runtime."""
        super().__init__(spec, CPU_PROVIDER)
        self.reject_unknown_options(("python", "optimization", "timeout", "batch"))
