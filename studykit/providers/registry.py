"""Which providers there are, and which of them can run here."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

from ..errors import InputError, resolve_choice
from ..extensions import list_entry_points
from .base import Provider
from .emulated import EmulatedProvider
from .extension import ENTRY_POINT_GROUP, make_extension_provider
from .function import FunctionProvider
from .onnxruntime import browser
from .onnxruntime.base import CpuProvider, OrtProvider, list_installed_providers
from .onnxruntime.builtin_providers import (
    CoreMlProvider,
    CudaProvider,
    DirectMlProvider,
    MiGraphXProvider,
    OpenVinoProvider,
    TensorRtProvider,
)
from .onnxruntime.plugins import PluginProvider, QnnProvider, WebGpuProvider
from .recorded import RecordedProvider
from .reference import ReferenceProvider
from .spec import FUNCTION_PROVIDER_NAME, ProviderSpec, split_provider_list

DEFAULT_PROVIDERS = ("cpu", "reference", "webgpu", "qnn")  # a study that names none uses those that can run
PROVIDER_FACTORIES: dict[str, Callable[[ProviderSpec], Provider]] = {
    "cpu": CpuProvider,
    "reference": ReferenceProvider,
    "webgpu": WebGpuProvider,
    "qnn": QnnProvider,
    "openvino": OpenVinoProvider,
    "cuda": CudaProvider,
    "tensorrt": TensorRtProvider,
    "directml": DirectMlProvider,
    "coreml": CoreMlProvider,
    "migraphx": MiGraphXProvider,
    "wasm": browser.BrowserProvider,
    "webgpu-browser": browser.BrowserProvider,
    "webnn": browser.BrowserProvider,
    "emulated": EmulatedProvider,
    "recorded": RecordedProvider,
    "plugin": PluginProvider,
    FUNCTION_PROVIDER_NAME: FunctionProvider,
}
_OTHER_EXECUTION_PROVIDERS = "ACL CANN Dnnl Nnapi NvTensorRTRTX Rknpu ROCM VitisAI VSINPU Xnnpack"
_SUFFIX = "ExecutionProvider"
_ALIASES = {"dml": "directml", "dmlexecutionprovider": "directml"}
_USER_CODE_PROVIDERS = ("plugin", FUNCTION_PROVIDER_NAME)  # they cannot start without an option that names the code


def make_provider(provider: str | Callable[..., Any]) -> Provider:
    """Return the provider for a specification string or a Python function, validated but not started."""
    if callable(provider):
        return FunctionProvider.from_callable(provider)
    spec = ProviderSpec.parse(provider)
    built_in_names = {name.lower(): name for name in _OTHER_EXECUTION_PROVIDERS.split()}
    short_name = _ALIASES.get(spec.name.lower()) or spec.name.removesuffix(_SUFFIX)
    # Any execution provider may be named as onnxruntime names it.
    if short_name != spec.name and short_name.lower() not in PROVIDER_FACTORIES:
        return OrtProvider(spec, spec.name)
    is_built_in = short_name.lower() in PROVIDER_FACTORIES or short_name.lower() in built_in_names
    extension_names = [] if is_built_in else list(list_entry_points(ENTRY_POINT_GROUP))
    spec = replace(
        spec, name=resolve_choice("provider", short_name, [*PROVIDER_FACTORIES, *built_in_names, *extension_names])
    )
    if spec.name in built_in_names:
        return OrtProvider(spec, built_in_names[spec.name] + _SUFFIX)
    instance = PROVIDER_FACTORIES.get(spec.name, make_extension_provider)(spec)
    if spec.release and not instance.release_package:
        raise InputError(f"the provider {spec.name} has no releases")
    return instance


def make_providers(provider_specs: Any, precision: str | None = None) -> list[Provider]:
    """Return the providers for `provider_specs`, with the requested `precision` applied.

    `provider_specs` is a comma-separated string, a function, or a list of either.
    """
    providers: list[Provider] = []
    for provider_spec in provider_specs if isinstance(provider_specs, list | tuple) else [provider_specs]:
        if isinstance(provider_spec, str):
            providers += map(make_provider, split_provider_list(provider_spec))
        else:
            providers.append(make_provider(provider_spec))
    if not providers:
        raise InputError("name at least one provider")
    for provider in providers:
        provider.set_requested_precision(precision)
    return providers


def survey_providers() -> list[dict[str, Any]]:
    """Return one row per provider: whether it can run here, and its release and device or the missing setup step."""
    installed_names = [name.removesuffix(_SUFFIX) for name in list_installed_providers()]
    extra_names = [
        name + _SUFFIX for name in installed_names if name.lower() not in (*PROVIDER_FACTORIES, *_ALIASES, "azure")
    ]
    extra_names += [name for name in list_entry_points(ENTRY_POINT_GROUP) if name not in PROVIDER_FACTORIES]
    built_in_names = [name for name in PROVIDER_FACTORIES if name not in _USER_CODE_PROVIDERS]
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(_check_availability, [*built_in_names, *extra_names]))


def _check_availability(name: str) -> dict[str, Any]:
    """Start the provider `name`, unless that needs a download, and return its row for `survey_providers`."""
    row = {"name": name, "available": False, "release": "", "device": "", "missing": ""}
    try:
        with closing(make_provider(name)) as provider:
            if pending_download := provider.describe_pending_download():
                return row | {"missing": f"use it once: the kit then installs {pending_download}"}
            provider.start()
            return row | {"available": True, "release": provider.release, "device": provider.device}
    except InputError as error:
        return row | {"missing": str(error)}
