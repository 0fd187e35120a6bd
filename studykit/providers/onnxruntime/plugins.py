"""Execution providers in a shared library: `plugin:library=PATH`, WebGPU and QNN."""

import importlib.metadata
import importlib.util
import platform
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...arithmetic import ArithmeticModel
from ...case import Case, Node
from ...errors import InputError
from ...graph.rewrites import is_fully_quantized
from ..base import ProviderUnavailableError
from ..releases import Download
from ..spec import ProviderSpec
from . import vulkan
from .base import OrtProvider, has_onnxruntime

# Without a SoC, QNN's emulator computes float32 in float32, which no device does. This is a Snapdragon X Elite.
DEFAULT_SOC_MODEL = "60"
_QNN_BATCH_SIZE = 128  # a session costs 46 ms
# WebGPU's option enableMatmulFp32Accumulation applies to these ops, and before release 0.6 only to the first.
_FLOAT32_ACCUMULATING_OPS = ("com.microsoft.MatMulNBits", "MatMul", "Gemm")
_RELEASES_WITHOUT_FLOAT32_MATMUL = re.compile(r"onnxruntime-ep-webgpu 0\.[0-5]\.")
_MAX_NAIVE_KERNEL_TERMS = 8  # a product with no more terms may take a kernel that ignores that option


class PluginProvider(OrtProvider):
    """An execution provider that onnxruntime loads from a shared library."""

    module = ""

    def __init__(
        self, spec: ProviderSpec, execution_provider: str = "", arithmetic_model: ArithmeticModel | None = None
    ) -> None:
        """Initialize from `spec`, and consume its option `library`, the path of the plugin's file."""
        super().__init__(spec, execution_provider, arithmetic_model)
        self.library = self.options.pop("library", "")
        self.preload_libraries: list[str] = []

    @property
    def is_installed(self) -> bool:
        """Whether the plugin's Python module is installed in this environment."""
        return importlib.util.find_spec(self.module) is not None

    def get_download(self) -> Download | None:
        """Return the plugin's release to install, or None if it and onnxruntime are installed and `spec` pins none.

        For the user's own `library`, return only the onnxruntime download that `OrtProvider` would.
        """
        if not self.package or (self.library and not self.spec.release):
            return super().get_download()
        if not self.spec.release and self.is_installed and has_onnxruntime():
            return None
        default_release = importlib.metadata.version(self.package) if self.is_installed else self.default_release
        return Download(self.package, self.spec.release or default_release, ("onnxruntime",))

    @property
    def release_package(self) -> str | None:
        """The plugin's package, or None for a library that the user built."""
        return self.package or None

    @property
    def runtime_package(self) -> str:
        """The standard onnxruntime package, into which the plugin is loaded."""
        return "onnxruntime"

    def get_path_options(self) -> dict[str, str]:
        """Return the runtime options that are absolute paths, and the plugin's `library` if the user named one."""
        library_path = {"library": str(Path(self.library).resolve())} if self.library else {}
        return super().get_path_options() | library_path

    def get_plugin_launch_settings(self) -> dict[str, Any]:
        """Return the settings with the module that locates the plugin's library."""
        return super().get_plugin_launch_settings() | {"plugin": self.module}

    def check_installable(self, download: Download) -> None:
        """Raise ProviderUnavailableError if the provider was not requested (`is_optional`) and needs a download.

        It passes if the plugin is installed, `download` is cached, or `spec` names a release.
        """
        if self.is_optional and self.package and not (self.is_installed or self.spec.release or download.is_cached):
            raise ProviderUnavailableError(
                f"{self.label} is not installed; name it as a provider once, and the kit installs it"
            )

    def get_backend_settings(self) -> dict[str, object]:
        """Return the worker settings that locate the plugin's library; raise if that is not named or does not exist."""
        if not self.package and not self.library:
            raise ProviderUnavailableError("name the plugin's file: plugin:library=PATH")
        if self.library and not Path(self.library).is_file():
            raise ProviderUnavailableError(f"{self.library}: no such file")
        library = self.library and str(Path(self.library).resolve())
        return {"plugin": self.module, "package": self.package, "library": library, "preload": self.preload_libraries}


class WebGpuProvider(PluginProvider):
    """onnxruntime's native WebGPU plugin, on a GPU or on a software Vulkan driver."""

    package = "onnxruntime-ep-webgpu"
    module = "onnxruntime_ep_webgpu"
    default_release = "0.5.0"

    def __init__(self, spec: ProviderSpec) -> None:
        """Initialize with the WGSL profile, `preserveDevice` on by default, and the Vulkan loader's log enabled.

        The option `enableMatmulFp32Accumulation` makes `_FLOAT32_ACCUMULATING_OPS` float32 in the arithmetic model.
        """
        arithmetic_model = ArithmeticModel().apply_options("native", "wgsl")
        if spec.is_option_enabled("enableMatmulFp32Accumulation"):
            arithmetic_model = replace(arithmetic_model, float32_ops=_FLOAT32_ACCUMULATING_OPS)
        super().__init__(spec, "WebGpuExecutionProvider", arithmetic_model)
        self.set_default_option("preserveDevice", "1")  # or each session waits 110 ms for a device
        self.environment = dict(vulkan.LOADER_DEBUG_ENVIRONMENT)
        self.is_software_adapter = False

    def get_backend_settings(self) -> dict[str, object]:
        """Return the plugin's worker settings, marking that the plugin chooses its own device."""
        return super().get_backend_settings() | {"picks_device": True}  # Dawn does, whichever onnxruntime is given

    def get_plugin_launch_settings(self) -> dict[str, Any]:
        """Return the settings, which also say whether the adapter is a software Vulkan driver."""
        return super().get_plugin_launch_settings() | {"software_vulkan": self.is_software_adapter}

    def start(self) -> None:
        """Start the worker on a GPU if there is one, and otherwise on the software driver.

        That fallback exists only on Linux, and removes the matrix units from the arithmetic model. Raises
        ProviderUnavailableError if neither starts.
        """
        if not self._is_probed:
            self.get_interpreter()  # a failed installation is no reason to try another driver
        try:
            super().start()
        except ProviderUnavailableError as error:
            if self.is_software_adapter or sys.platform != "linux":
                raise
            driver = vulkan.find_software_driver()
            if not driver:
                raise ProviderUnavailableError(f"{self.label} finds no GPU; {vulkan.INSTALL_HINT}") from error
            environment, self.preload_libraries, self.device = driver
            self.environment |= environment
            self._mark_software_adapter()
            super().start()

    def run_probe(self) -> None:
        """Run the probe graph, and record the Vulkan adapter that it used as the device.

        The device is kept if the log names no adapter or a software driver is already selected. A newly detected
        software adapter removes the matrix units from the arithmetic model.
        """
        super().run_probe()
        adapter = vulkan.parse_adapter_name(self.read_log())
        if adapter and not self.is_software_adapter:
            self.device = adapter
            if vulkan.is_software_adapter(adapter):
                self.device = f"{adapter} software Vulkan, not a GPU"
                self._mark_software_adapter()

    def get_arithmetic_model(self, case: Case) -> ArithmeticModel:
        """Return the arithmetic model, without the `float32_ops` that may accumulate in float16 in `case`.

        An op is removed if any of its nodes fails `_has_float32_kernel`. MatMul and Gemm are also removed for
        `_RELEASES_WITHOUT_FLOAT32_MATMUL`.
        """
        if not self.arithmetic_model.float32_ops:
            return self.arithmetic_model
        float16_ops = {node.op for node in case.nodes if not _has_float32_kernel(node, case)}
        if _RELEASES_WITHOUT_FLOAT32_MATMUL.search(self.release):
            float16_ops |= {"MatMul", "Gemm"}
        float32_ops = tuple(op for op in self.arithmetic_model.float32_ops if op not in float16_ops)
        return replace(self.arithmetic_model, float32_ops=float32_ops)

    def _mark_software_adapter(self) -> None:
        """Record that the adapter is a software driver, and remove the matrix units from the arithmetic model."""
        self.is_software_adapter = True
        self.arithmetic_model = replace(self.arithmetic_model, matrix_units=())


def _has_float32_kernel(node: Node, case: Case) -> bool:
    """Return False if `node` of `case` may accumulate in float16 despite enableMatmulFp32Accumulation.

    That is a MatMul or Gemm with `alpha` other than 1, `beta` other than 0 or 1, at most `_MAX_NAIVE_KERNEL_TERMS`
    terms per sum, or a term count that `case.tensors` does not show. Any other op gives True.
    """
    if node.op not in ("MatMul", "Gemm"):
        return True
    if node.attrs.get("alpha", 1) != 1 or node.attrs.get("beta", 1) not in (0, 1):  # those products are in float16
        return False
    left, right = (case.tensors.get(name) for name in node.inputs[:2])
    if left is not None and left.ndim:
        return left.shape[0 if node.attrs.get("transA") else -1] > _MAX_NAIVE_KERNEL_TERMS
    if right is not None and right.ndim > 1:
        return right.shape[-1 if node.attrs.get("transB") else -2] > _MAX_NAIVE_KERNEL_TERMS
    return False


class QnnProvider(PluginProvider):
    """Qualcomm's QNN plugin. On x86 its HTP back end is emulated."""

    package, module, default_release = "onnxruntime-qnn", "onnxruntime_qnn", "2.9.0"
    unbatched_ops = ("QuantizeLinear", "DequantizeLinear")

    def __init__(self, spec: ProviderSpec) -> None:
        """Initialize with QNN's default options, and a precision of float16 for the HTP back end, otherwise "native".

        HTP emulated with `soc_model` 0 is "native" too, and `htp_bf16_enable` selects bfloat16. Batching is on by
        default, and an emulated HTP gets `DEFAULT_SOC_MODEL` unless `spec` names a `soc_model`. Raises InputError if
        that is not a number.
        """
        backend = spec.get_runtime_option("backend_type") or Path(spec.get_runtime_option("backend_path", "htp")).name
        uses_htp = "htp" in backend.lower()
        is_emulated = uses_htp and platform.machine().lower() in ("x86_64", "amd64")
        soc_model = spec.get_runtime_option("soc_model", DEFAULT_SOC_MODEL)
        if not soc_model.isdecimal():
            raise InputError(
                f"soc_model needs QNN's number for the SoC, such as {DEFAULT_SOC_MODEL}, not {soc_model[:80]!r}"
            )
        precision = "float16" if uses_htp and (soc_model != "0" or not is_emulated) else "native"
        if spec.is_option_enabled("htp_bf16_enable"):
            precision = "bfloat16"
        super().__init__(spec, "QNNExecutionProvider", ArithmeticModel(precision))
        self.set_default_option("offload_graph_io_quantization", "0")  # or the CPU quantizes in and out
        self.batch_size = self.batch_size if "batch" in spec.options else _QNN_BATCH_SIZE
        if is_emulated:
            self.set_default_option("soc_model", soc_model)
            soc_description = "no SoC" if soc_model == "0" else f"soc_model {soc_model}"
            self.device = f"HTP emulated on x86 with {soc_description}, not hardware"

    def get_arithmetic_model(self, case: Case) -> ArithmeticModel:
        """Return the arithmetic model for `case`, with native precision if the graph is fully quantized.

        HTP runs quantized nodes in integers, where float16's error bound would admit dozens of 16-bit steps. An
        explicit precision is kept.
        """
        if self.has_explicit_precision or not is_fully_quantized(case):
            return self.arithmetic_model
        return self.arithmetic_model.apply_options("native")
