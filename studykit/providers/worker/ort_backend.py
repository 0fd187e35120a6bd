"""onnxruntime, with any execution provider: built in, or a plugin."""

from __future__ import annotations

import ctypes
import importlib
import importlib.metadata
import os
import re
from typing import Any

import numpy as np
import onnxruntime as ort
from protocol import NUMPY_TYPES, Tensor, UnsupportedError, from_array, to_array

CPU_PROVIDER = "CPUExecutionProvider"
_OPTIMIZATION_LEVELS = {
    "off": "DISABLE_ALL",
    "basic": "ENABLE_BASIC",
    "extended": "ENABLE_EXTENDED",
    "all": "ENABLE_ALL",
}
_UNSUPPORTED_PATTERN = re.compile(
    r"NOT_IMPLEMENTED|not all nodes are supported|fallback to CPU EP|INVALID_GRAPH|Unsupported model IR|official support"
)


class Backend:
    """Runs models with one execution provider of onnxruntime, reusing the last session where possible."""

    def __init__(self, settings: dict[str, Any], buffers: list[Any]) -> None:
        """Load the libraries and the execution provider that `settings` names, and identify its device.

        Restricts onnxruntime's default logger to errors. Raises UnsupportedError if this build lacks the provider.
        """
        self.name, self.options = settings["provider"], dict(settings["options"])
        self.release = f"onnxruntime {ort.__version__}"
        self.device = "CPU"
        self.plugin_devices: list[Any] = []
        self.files = [self.options["backend_path"]] if "backend_path" in self.options else []
        self.session_cache: tuple[Any, Any] = (None, None)
        self.placements: Any = None  # the last session's nodes on the provider and on the CPU, if fallback was allowed
        ort.set_default_logger_severity(3)
        for library in settings.get("preload", ()):
            ctypes.CDLL(library)
        if settings.get("cuda") and hasattr(ort, "preload_dlls"):
            ort.preload_dlls()  # the loader does not look for libraries that pip installed
        if settings.get("plugin") or settings.get("library"):
            self._register_plugin(settings)
        elif self.name not in ort.get_available_providers():
            raise UnsupportedError(f"{self.release} has no {self.name}; install a build that has it")
        elif self.name != CPU_PROVIDER:
            device_type = self.options.get("device_type")
            self.device = device_type or self._describe_devices(self._get_selected_devices()) or self.name

    def _list_devices(self) -> list[Any]:
        """Return onnxruntime's devices for this execution provider; empty if the release cannot list them."""
        all_devices = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else []
        return [device for device in all_devices if device.ep_name == self.name]

    def _get_selected_devices(self) -> list[Any]:
        """Return a list with the device at the index `device_id` (an option, default 0); empty if there is none."""
        index = self.options.get("device_id", "0")
        return self._list_devices()[int(index) :][:1] if index.isdecimal() else []

    def _describe_devices(self, devices: list[Any]) -> str:
        """Return the distinct descriptions of `devices`, joined by " or "."""
        hardware_devices = [device.device for device in devices]
        descriptions = [
            f"{hardware.metadata.get('Description') or hardware.vendor} {hardware.type.name}"
            for hardware in hardware_devices
        ]
        return " or ".join(dict.fromkeys(descriptions))

    def _register_plugin(self, settings: dict[str, Any]) -> None:
        """Register the plugin library that `settings` names, and select one of its devices, preferring non-CPU ones.

        Updates `name`, `device`, `release`, `files` and `options`, from which it consumes the index `device`. Raises
        UnsupportedError if the plugin adds no device.
        """
        library = settings.get("library")
        if not library:
            plugin = importlib.import_module(settings["plugin"])
            library = plugin.get_library_path()
            self.release += f", {settings['package']} {importlib.metadata.version(settings['package'])}"
            if hasattr(plugin, "get_qnn_htp_path") and "backend_type" not in self.options:
                self.options.setdefault("backend_path", plugin.get_qnn_htp_path())
        self.files.append(library)
        existing_providers = {device.ep_name for device in ort.get_ep_devices()}
        ort.register_execution_provider_library(self.name or "plugin", library)
        added_devices = [device for device in ort.get_ep_devices() if device.ep_name not in existing_providers]
        if not added_devices:
            raise UnsupportedError(f"{os.path.basename(library)} finds no device to run on")
        added_devices.sort(key=lambda device: device.device.type.name == "CPU")
        self.plugin_devices = [added_devices[int(self.options.pop("device", 0))]]
        self.name = self.plugin_devices[0].ep_name
        self.device = self._describe_devices(added_devices if settings.get("picks_device") else self.plugin_devices)

    def _create_session(self, model: Any, request: dict[str, Any]) -> Any:
        """Create the inference session for `model` with the options in `request`, and record where its nodes run.

        Raises UnsupportedError if fallback is not allowed and the execution provider was not assigned the whole graph.
        Raises RuntimeError if the provider did not start. `placements` is None unless fallback is allowed.
        """
        options = ort.SessionOptions()
        level_name = "ORT_" + _OPTIMIZATION_LEVELS[request["level"]]
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level_name)
        options.log_severity_level = 0 if request.get("verbose") else 3
        options.intra_op_num_threads = request["threads"]
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.optimized_model_filepath = request.get("save", "")
        has_assignment_api = hasattr(ort.InferenceSession, "get_provider_graph_assignment_info")
        can_report_placement = self.name != CPU_PROVIDER and has_assignment_api
        allows_fallback = can_report_placement and request.get("fallback")
        if self.name != CPU_PROVIDER:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "0" if allows_fallback else "1")
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if self.plugin_devices:
            options.add_provider_for_devices(self.plugin_devices, self.options)
        session = ort.InferenceSession(
            model,
            options,
            providers=None if self.plugin_devices else [(self.name, self.options)],
            enable_fallback=0,
            disabled_optimizers=set(request.get("disabled", ())),
        )
        session.disable_fallback()
        if self.name not in session.get_providers():
            raise RuntimeError(f"{self.name} did not start, and the session fell back to the CPU")
        assignments = session.get_provider_graph_assignment_info() if can_report_placement else []
        self.placements = {"provider": [], "cpu": []} if allows_fallback else None
        for assignment in assignments if allows_fallback else ():
            side = "provider" if assignment.ep_name == self.name else "cpu"
            self.placements[side] += [[node.name, node.op_type] for node in assignment.get_nodes()]
        assigned_providers = {assignment.ep_name for assignment in assignments}
        if can_report_placement and not allows_fallback and assigned_providers != {self.name}:
            raise UnsupportedError(f"{self.name} was not given the graph: it was folded away or left to the CPU")
        return session

    def run(self, model: Any, feeds: dict[str, Tensor], request: dict[str, Any]) -> list[Tensor]:
        """Run `model` (a path or bytes) on the tensors `feeds` with the options in `request`; return the outputs.

        The last session is reused if `model` and the options match. An error in creating one gets the `stage`
        "session", and becomes an UnsupportedError if it matches `_UNSUPPORTED_PATTERN`.
        """
        key = model, *(request.get(name) for name in ("level", "disabled", "verbose", "fallback", "save"))
        if key != self.session_cache[0]:
            self.session_cache = (None, None)
            try:
                self.session_cache = key, self._create_session(model, request)
            except Exception as error:
                session_error: Any = UnsupportedError(str(error)) if _UNSUPPORTED_PATTERN.search(str(error)) else error
                session_error.stage = "session"
                raise session_error from None
        session = self.session_cache[1]
        has_narrow_output = any(
            re.search("bfloat|float[84]|int[42]\\)", output.type) for output in session.get_outputs()
        )
        if not has_narrow_output and all(element_type in NUMPY_TYPES for element_type, _, _ in feeds.values()):
            return [from_array(y) for y in session.run(None, {k: to_array(v) for k, v in feeds.items()})]
        # numpy's bridge rejects or corrupts the narrow types, so they go through an OrtValue's own bytes.
        values = {name: _to_ort_value(tensor) for name, tensor in feeds.items()}
        return [_from_ort_value(value) for value in session.run_with_ort_values(None, values)]

    def close(self) -> None:
        """Release the cached session."""
        self.session_cache = (None, None)


def _to_ort_value(tensor: Tensor) -> Any:
    """Convert the wire `tensor` to an OrtValue, copying raw bytes for the types that numpy lacks.

    Raises UnsupportedError if this onnxruntime cannot take such a type.
    """
    element_type, shape, data = tensor
    if element_type in NUMPY_TYPES:
        return ort.OrtValue.ortvalue_from_numpy(to_array(tensor))
    if not hasattr(ort.OrtValue, "tensor_size_in_bytes"):
        raise UnsupportedError(f"onnxruntime {ort.__version__} cannot be fed ONNX type {element_type} from Python")
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(shape), element_type)
    ctypes.memmove(value.data_ptr(), np.asarray(data).tobytes(), min(len(data), value.tensor_size_in_bytes()))
    return value


def _from_ort_value(value: Any) -> Tensor:
    """Convert the OrtValue `value` to a wire tensor, copying raw bytes for the types that numpy lacks.

    Raises UnsupportedError if this onnxruntime cannot return such a type.
    """
    if value.element_type() in NUMPY_TYPES:
        return from_array(value.numpy().copy())
    if not hasattr(value, "tensor_size_in_bytes"):
        raise UnsupportedError(f"onnxruntime {ort.__version__} cannot return {value.data_type()} to Python")
    return (
        value.element_type(),
        value.shape(),
        ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()),
    )
