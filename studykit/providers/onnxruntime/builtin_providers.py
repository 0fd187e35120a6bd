"""The execution providers that only some builds of onnxruntime have, each with its default arithmetic model."""

import ctypes
import os
import re
import sys
from dataclasses import replace

from ...arithmetic import ArithmeticModel
from ..base import ProviderUnavailableError
from ..releases import Download
from ..spec import ProviderSpec
from .base import DEFAULT_ORT_RELEASE, OrtProvider, list_installed_providers

_FIRST_RELEASE_WITH_CUDA_EXTRAS = (1, 21)  # of onnxruntime-gpu; it can also preload those extras
_FIRST_CUDA_13_RELEASE, _LAST_CUDA_12_RELEASE = (1, 27), "1.26.0"  # of onnxruntime-gpu, by its wheels' requirements
_FIRST_CUDA_12_RELEASE = (1, 19)
# The CUDA kernels of these ops compute each step in the tensor's type (activations_impl.cu).
_CUDA_NATIVE_OPS = ("Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Selu", "Softsign")
_STRONGLY_TYPED_TENSORRT = ArithmeticModel("native", operands="tf32")
_FIRST_TENSORRT_WITHOUT_FLAGS = 11  # onnxruntime passes trt_fp16_enable and trt_bf16_enable only to earlier versions
_TENSORRT_LIBRARY = re.compile(r"nvinfer(?:\.so\.|_)(\d+)")


def read_driver_cuda_version() -> int | None:
    """Return the major version of the newest CUDA that the NVIDIA driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None  # it is 1000·major + 10·minor, and stays 0 in the toolkit's stub library


def _get_required_cuda_version(download: Download) -> int:
    """Return the major version of CUDA for which this release of onnxruntime-gpu is built."""
    if download.major_minor >= _FIRST_CUDA_13_RELEASE:
        return 13
    return 12 if download.major_minor >= _FIRST_CUDA_12_RELEASE else 11


class SeparateBuildProvider(OrtProvider):
    """A provider whose package replaces onnxruntime, so it gets its own environment unless it is installed."""

    def get_download(self) -> Download | None:
        """Return the package release to install, or None if the installed onnxruntime has this provider.

        A release that `spec` names is always returned.
        """
        if not self.spec.release and self.execution_provider in list_installed_providers():
            return None
        return Download(self.package, self.spec.release or self.default_release)


class CudaProvider(SeparateBuildProvider):
    """onnxruntime's CUDA execution provider, which uses tf32 operands by default."""

    package, default_release = "onnxruntime-gpu", DEFAULT_ORT_RELEASE

    def __init__(
        self,
        spec: ProviderSpec,
        provider: str = "CUDAExecutionProvider",
        arithmetic_model: ArithmeticModel | None = None,
    ) -> None:
        """Initialize for `provider`; the default `arithmetic_model` has tf32 operands unless `use_tf32` is off."""
        operands = "tf32" if spec.is_option_enabled("use_tf32", default=True) else ""
        super().__init__(
            spec, provider, arithmetic_model or ArithmeticModel(operands=operands, native_ops=_CUDA_NATIVE_OPS)
        )

    def get_download(self) -> Download | None:
        """Return the release to install, with its CUDA and cuDNN extras if it has them; None if it is installed."""
        download = super().get_download()
        if download is None or download.major_minor < _FIRST_RELEASE_WITH_CUDA_EXTRAS:
            return download
        return replace(download, extra_requirements=(f"{self.package}[cuda,cudnn]",))

    def check_installable(self, download: Download) -> None:
        """Raise ProviderUnavailableError unless the NVIDIA driver supports the CUDA version that `download` needs."""
        supported_version = read_driver_cuda_version()
        if supported_version is None:
            raise ProviderUnavailableError(f"{self.label} needs an NVIDIA GPU, and this machine has no NVIDIA driver")
        required_version = _get_required_cuda_version(download)
        if supported_version < required_version:
            alternative = f", or use {self.spec.name}@{_LAST_CUDA_12_RELEASE}" if supported_version == 12 else ""
            raise ProviderUnavailableError(
                f"{download.package} {download.release} needs an NVIDIA driver for CUDA {required_version}, and this "
                f"one supports CUDA {supported_version}; update the driver{alternative}"
            )

    def get_backend_settings(self) -> dict[str, object]:
        """Return the setting that makes the worker preload the CUDA libraries."""
        return {"cuda": True}


class TensorRtProvider(CudaProvider):
    """onnxruntime's TensorRT execution provider.

    It may use tf32 by default. With a 16-bit type enabled, it picks that for any layer where it is faster.
    """

    def __init__(self, spec: ProviderSpec) -> None:
        """Initialize with the precision that `trt_bf16_enable`, or else `trt_fp16_enable`, enables in `spec`."""
        arithmetic_model = _STRONGLY_TYPED_TENSORRT
        if spec.is_option_enabled("trt_bf16_enable"):
            arithmetic_model = ArithmeticModel("bfloat16")
        elif spec.is_option_enabled("trt_fp16_enable"):
            arithmetic_model = ArithmeticModel("float16")
        super().__init__(spec, "TensorrtExecutionProvider", arithmetic_model)

    def run_probe(self) -> None:
        """Run the probe graph, then correct the arithmetic model if the loaded TensorRT ignores the 16-bit options.

        From version `_FIRST_TENSORRT_WITHOUT_FLAGS` on, the precision and operands become those of
        `_STRONGLY_TYPED_TENSORRT`, unless the user set a precision.
        """
        super().run_probe()
        libraries = filter(None, map(_TENSORRT_LIBRARY.search, self.list_loaded_files()))
        major_version = max((int(library[1]) for library in libraries), default=0)
        if major_version >= _FIRST_TENSORRT_WITHOUT_FLAGS and not self.has_explicit_precision:
            strongly_typed_model = _STRONGLY_TYPED_TENSORRT
            self.arithmetic_model = replace(
                self.arithmetic_model, precision=strongly_typed_model.precision, operands=strongly_typed_model.operands
            )


class MiGraphXProvider(OrtProvider):
    """onnxruntime's MIGraphX execution provider.

    It computes in the tensors' types, unless exactly one of its 16-bit flags converts float32 tensors too.
    """

    def __init__(self, spec: ProviderSpec) -> None:
        """Initialize with float16 or bfloat16 precision if exactly one `migraphx_*_enable` option is on, else "native".

        An ORT_ environment variable overrides the option of the same name in `spec`.
        """

        def is_enabled(flag: str) -> bool:
            """Return True if the option `flag` is on, as set by its ORT_ environment variable or else by `spec`."""
            override = os.environ.get(f"ORT_{flag.upper()}")  # the provider prefers the variable to the option
            return override != "0" if override else spec.is_option_enabled(flag)

        flags = {"float16": "migraphx_fp16_enable", "bfloat16": "migraphx_bf16_enable"}
        enabled = [precision for precision, flag in flags.items() if is_enabled(flag)]
        precision = enabled[0] if len(enabled) == 1 else "native"
        super().__init__(spec, "MIGraphXExecutionProvider", ArithmeticModel(precision))


class OsSpecificProvider(SeparateBuildProvider):
    """A provider that runs on only one operating system."""

    runtime_name = sys_platform = os_name = ""

    def __init__(self, spec: ProviderSpec) -> None:
        """Initialize for the execution provider `runtime_name`, with the precision that `spec` implies."""
        super().__init__(spec, self.runtime_name, ArithmeticModel(self.get_default_precision(spec)))

    def get_default_precision(self, spec: ProviderSpec) -> str:
        """Return "native", in which 16-bit tensors keep their type. A subclass may derive the precision from `spec`."""
        return "native"

    def check_installable(self, download: Download) -> None:
        """Raise ProviderUnavailableError unless this is the provider's operating system."""
        if sys.platform != self.sys_platform:
            raise ProviderUnavailableError(f"{self.label} runs only on {self.os_name}")


class DirectMlProvider(OsSpecificProvider):
    """onnxruntime's DirectML execution provider, on Windows."""

    package, default_release = "onnxruntime-directml", "1.24.4"
    runtime_name, sys_platform, os_name = "DmlExecutionProvider", "win32", "Windows"


class CoreMlProvider(OsSpecificProvider):
    """onnxruntime's Core ML execution provider, on macOS."""

    package, default_release = "onnxruntime", DEFAULT_ORT_RELEASE
    runtime_name, sys_platform, os_name = "CoreMLExecutionProvider", "darwin", "macOS"

    def get_default_precision(self, spec: ProviderSpec) -> str:
        """Return "native" if `spec` selects the MLProgram format; otherwise float32 for CPUOnly, and else float16."""
        if spec.get_runtime_option("ModelFormat") == "MLProgram":
            return "native"
        return "float32" if spec.get_runtime_option("MLComputeUnits") == "CPUOnly" else "float16"


class OpenVinoProvider(SeparateBuildProvider):
    """onnxruntime's OpenVINO execution provider, on the CPU device by default."""

    package, default_release = "onnxruntime-openvino", "1.24.1"

    def __init__(self, spec: ProviderSpec) -> None:
        """Initialize with the precision that `spec` implies, and with "CPU" as the default `device_type`."""
        super().__init__(spec, "OpenVINOExecutionProvider", ArithmeticModel(_get_openvino_precision(spec)))
        self.set_default_option("device_type", "CPU")


def _get_openvino_precision(spec: ProviderSpec) -> str:
    """Return the precision that `spec` implies: float16 on an NPU, and on a GPU unless another is requested.

    The request is the option `ep.precision`, or a suffix of the device as in `GPU_FP32`. Other devices give float32
    unless FP16 is requested. AUTO counts as a GPU.
    """
    devices, _, suffix = spec.get_runtime_option("device_type", "CPU").upper().partition("_")
    requested = spec.options.get("ep.precision", suffix).upper()
    if "NPU" in devices or requested == "FP16":
        return "float16"
    if "GPU" not in devices and devices != "AUTO":
        return "float32"
    return {"FP32": "float32", "ACCURACY": "native"}.get(requested, "float16")
