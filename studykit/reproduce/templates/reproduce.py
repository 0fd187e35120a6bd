"""Run model.onnx as settings.json says, and see whether the failure that it describes is still there.

    uv run reproduce.py                  # with the releases that it was found in
    python reproduce.py --any-release    # with those of this environment

Exit status: 1 if the failure is reproduced, 0 if it is not, and 2 if the case cannot run here.
In test_data_set_0, output_N.pb is the right answer, and budget_N.npy how far rounding may move each element.
"""

import ctypes
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import runpy
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

NOT_REPRODUCED, REPRODUCED, CANNOT_RUN = 0, 1, 2
SCRIPT_DIRECTORY = Path(__file__).resolve().parent
DATA_DIRECTORY = SCRIPT_DIRECTORY / "test_data_set_0"
OPTIMIZATION_LEVELS = {
    "off": "DISABLE_ALL",
    "basic": "ENABLE_BASIC",
    "extended": "ENABLE_EXTENDED",
    "all": "ENABLE_ALL",
}
MAX_PRINTED_ELEMENTS = 5  # elements of each output
# A result shows the fault if its distances to the faulty and expected outputs have a smaller ratio than this.
MAX_DISTANCE_RATIO = 1 / 2
RunModel = Callable[[Any, dict[str, Any]], list[Any]]  # from a model's path and its inputs to its outputs
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def exit_with_status(status: int, reason: str) -> NoReturn:
    """Print the outcome that the exit `status` stands for, with `reason`, and exit with that status."""
    print(f"{('Not reproduced', 'Reproduced', 'Cannot run')[status]}: {reason}", flush=True)
    sys.exit(status)


try:
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    SETTINGS = json.loads((SCRIPT_DIRECTORY / "settings.json").read_text(encoding="utf-8"))
except (ImportError, OSError, ValueError) as error:
    exit_with_status(CANNOT_RUN, f"{error}. `uv run reproduce.py` installs what it needs.")


def load_tensors(directory: Path, prefix: str) -> dict[str, Any]:
    """Load the files <prefix>_N.pb in `directory`, in numerical order, as arrays by tensor name."""
    paths = sorted(directory.glob(f"{prefix}_*.pb"), key=lambda path: int(path.stem.partition("_")[2]))
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in map(onnx.load_tensor, paths)}


# Starting the provider. This and the runs happen in a child process, so that a crash can be reported.


def check_releases() -> None:
    """Raise RuntimeError if an installed package is not at the recorded release, unless --any-release is given."""
    for package, expected_version in SETTINGS.get("releases", {}).items():
        is_runtime = package in ("onnx", "onnxruntime")  # several packages install the module onnxruntime
        installed_version = (
            importlib.import_module(package).__version__ if is_runtime else importlib.metadata.version(package)
        )
        if installed_version != expected_version and "--any-release" not in sys.argv:
            hint = "`uv run reproduce.py` installs that, and --any-release tries this one"
            raise RuntimeError(f"it was found in {package} {expected_version}, and this is {installed_version}; {hint}")


def use_software_vulkan() -> None:
    """Select Mesa's lavapipe driver: from VK_ICD_FILENAMES, from a conda environment, or from the system.

    Always sets ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER. If a driver is found, sets VK_ICD_FILENAMES to the first and loads
    the Vulkan loader from its prefix, if there is one.
    """
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    configured_paths = [Path(path) for path in os.environ.get("VK_ICD_FILENAMES", "").split(os.pathsep) if path]
    prefixes = [
        Path(prefix) for prefix in (sys.prefix, sys.base_prefix, os.environ.get("CONDA_PREFIX"), "/usr") if prefix
    ]
    drivers = [
        *configured_paths,
        *(path for prefix in prefixes for path in prefix.glob("share/vulkan/icd.d/lvp_icd*.json")),
    ]
    if drivers:
        os.environ["VK_ICD_FILENAMES"] = str(drivers[0])
        for loader in drivers[0].parent.parent.parent.parent.glob("lib/libvulkan.so.1"):
            ctypes.CDLL(str(loader))


def register_plugin(ort: Any, options: dict[str, str]) -> Any:
    """Register the plugin's library with the module `ort`, and return the device to run on.

    The keys `library` and `device` are removed from `options`. For QNN, a default `backend_path` is added. Raises
    RuntimeError if the plugin adds no device.
    """
    library = options.pop("library", None)
    if not library:
        plugin = importlib.import_module(SETTINGS["plugin"])
        library = plugin.get_library_path()
        if hasattr(plugin, "get_qnn_htp_path") and "backend_type" not in options:
            options.setdefault("backend_path", plugin.get_qnn_htp_path())
    existing_providers = {device.ep_name for device in ort.get_ep_devices()}
    ort.register_execution_provider_library(SETTINGS["provider"] or "plugin", library)
    devices = [device for device in ort.get_ep_devices() if device.ep_name not in existing_providers]
    if not devices:
        raise RuntimeError("the plugin finds no device; software Vulkan needs Mesa's lavapipe")
    devices.sort(key=lambda device: device.device.type.name == "CPU")
    return devices[int(options.pop("device", 0))]


def start_onnxruntime() -> RunModel:
    """Set up the execution provider in the settings, and return a function that runs a model on it.

    Raises RuntimeError if a path option's environment variable is unset, or this onnxruntime lacks the provider.
    """
    if SETTINGS["software_vulkan"]:
        use_software_vulkan()
    import onnxruntime as ort

    name, provider_options = SETTINGS["provider"], dict(SETTINGS["options"])
    for option, variable in SETTINGS["paths"].items():
        if variable not in os.environ:
            raise RuntimeError(f"set {variable} to the path of the provider's {option}")
        provider_options[option] = os.environ[variable]
    if name in ("CUDAExecutionProvider", "TensorrtExecutionProvider") and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    device = None if SETTINGS["plugin"] is None else register_plugin(ort, provider_options)
    if not device and name not in ort.get_available_providers():
        raise RuntimeError(f"this onnxruntime has no {name}")
    name = device.ep_name if device else name

    def run_model(model: Any, inputs: dict[str, Any]) -> list[Any]:
        """Run `model` (a path or bytes) on `inputs` in a new session, and return its outputs.

        CPU fallback is disabled for a path unless the settings allow it. Raises RuntimeError if the provider does not
        start.
        """
        options = ort.SessionOptions()
        options.log_severity_level = 3
        level_name = "ORT_" + OPTIMIZATION_LEVELS[SETTINGS["level"]]
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level_name)
        if name != "CPUExecutionProvider" and not SETTINGS["fallback"] and not isinstance(model, bytes):
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        if device:
            options.add_provider_for_devices([device], provider_options)
        providers = None if device else [(name, provider_options)]
        session = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
        session.disable_fallback()
        if name not in session.get_providers():
            raise RuntimeError(f"{name} did not start")
        narrow_types = ("bfloat", "float8", "float4", "int4)", "int2)")
        graph_values = (*session.get_inputs(), *session.get_outputs())
        if not any(type_name in graph_value.type for graph_value in graph_values for type_name in narrow_types):
            return list(session.run(None, inputs))
        values = {key: to_ort_value(ort, array) for key, array in inputs.items()}
        return [from_ort_value(value) for value in session.run_with_ort_values(None, values)]

    return run_model


def to_ort_value(ort: Any, array: Any) -> Any:
    """Convert `array` to an OrtValue through its raw bytes, since the numpy bridge lacks the narrow types."""
    tensor = numpy_helper.from_array(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def from_ort_value(value: Any) -> Any:
    """Convert the OrtValue `value` to a numpy array through its raw bytes."""
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data))


def start_reference() -> RunModel:
    """Return a function that runs a model with onnx's ReferenceEvaluator."""
    from onnx.reference import ReferenceEvaluator

    return lambda model, inputs: list(ReferenceEvaluator(onnx.load(model)).run(None, inputs))


def start_function() -> RunModel:
    """Load the user's function that the settings name, and return a function that runs a model with it."""
    module_path = SETTINGS["place"]
    if module_path.endswith(".py"):
        namespace = runpy.run_path(str(SCRIPT_DIRECTORY / module_path))
    else:
        namespace = vars(importlib.import_module(module_path))
    function = namespace[SETTINGS["function"]]

    def run_model(model: Any, inputs: dict[str, Any]) -> list[Any]:
        """Call the user's function with the model at the path `model` and `inputs`; return its outputs as a list."""
        proto = onnx.load(model)
        outputs = function(proto, inputs)
        if isinstance(outputs, dict):
            return [outputs[output.name] for output in proto.graph.output]
        return list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]

    return run_model


def run_probe(run_model: RunModel) -> None:
    """Run a trivial model with `run_model`. If that fails too, the environment is at fault, not the case."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 2]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    run_model(model.SerializeToString(), {"x": np.ones((2, 2), np.float32)})


def run_child_process(pipe: Any, is_probe: bool) -> None:
    """Start the provider, run the earlier cases and the model, and send each (event, content) through `pipe`.

    With `is_probe`, only a trivial model is run. An earlier case's error is only printed; any other is sent as the
    event "failed".
    """
    try:
        check_releases()
        start_functions = {"onnxruntime": start_onnxruntime, "reference": start_reference, "function": start_function}
        run_model = start_functions[SETTINGS["kind"]]()
        if is_probe:
            run_probe(run_model)
        pipe.send(("started", None))
        for number in range(1, 0 if is_probe else SETTINGS["earlier"] + 1):
            try:
                run_model(
                    str(SCRIPT_DIRECTORY / f"earlier_{number}.onnx"),
                    load_tensors(SCRIPT_DIRECTORY / f"earlier_{number}", "input"),
                )
            except Exception as error:
                print(f"The earlier case {number} raised an error: {error}")
        for _ in range(0 if is_probe else SETTINGS["runs"]):
            outputs = run_model(str(SCRIPT_DIRECTORY / "model.onnx"), load_tensors(DATA_DIRECTORY, "input"))
            pipe.send(("outputs", [np.asarray(y) for y in outputs]))
        pipe.send(("done", None))
    except Exception as error:
        pipe.send(("failed", f"{type(error).__name__}: {error}"))


def generate_child_events(is_probe: bool = False) -> Any:
    """Start a child process and yield its (event, content) messages, then ("crashed", reason) or ("timeout", reason).

    Any exit of the child gives "crashed", so callers stop at "done" or "failed". With `is_probe`, the child only runs a
    trivial model. It gets at least 120 s to start, and is killed when the generator ends or is closed.
    """
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_child_process, args=(sender, is_probe))
    process.start()
    sender.close()
    try:
        timeout_seconds = max(SETTINGS["seconds"], 120)  # to start
        while receiver.poll(timeout_seconds):
            yield receiver.recv()
            timeout_seconds = SETTINGS["seconds"]
        yield "timeout", f"no answer within {timeout_seconds:g} s"
    except EOFError:
        process.join()
        signal_names = {-number.value: number.name for number in signal.Signals}
        exit_description = signal_names.get(process.exitcode, f"exit status {process.exitcode}")
        yield "crashed", f"the process died with {exit_description}"
    finally:
        process.kill()


# Comparing


def flatten_for_comparison(array: Any) -> Any:
    """Flatten `array` to float64, or to Python objects if it holds integers or booleans, which stay exact."""
    return array.ravel().astype(object if array.dtype.kind in "iub" else float)


def report_violations(outputs: dict[str, Any]) -> bool:
    """Print how `outputs` differ from the expected outputs, and return True if they show the fault.

    They do if an output is missing, has another shape or dtype, or has an element outside its error bound. With the
    setting `within_budget`, an output that `find_fault_matches` matches to the recorded faulty one counts too.
    """
    faulty_outputs = load_tensors(SCRIPT_DIRECTORY / "actual", "output")
    has_fault = False
    for path in sorted(DATA_DIRECTORY.glob("output_*.pb")):
        tensor = onnx.load_tensor(path)
        name, expected = tensor.name, numpy_helper.to_array(tensor)
        actual = outputs.get(name)
        if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            description = "missing" if actual is None else f"{actual.dtype}{list(actual.shape)}"
            print(f"{name} is {description}, and should be {expected.dtype}{list(expected.shape)}")
            has_fault = True
            continue
        budget = np.load(DATA_DIRECTORY / f"budget_{path.stem.partition('_')[2]}.npy").ravel()
        actual = flatten_for_comparison(actual)
        expected = flatten_for_comparison(expected)
        with np.errstate(all="ignore"):
            equal_mask = ((actual == expected) | ((actual != actual) & (expected != expected))).astype(bool)
            within_bound_mask = (abs(actual - expected) <= budget).astype(bool)
            violation_indices = np.flatnonzero(~equal_mask & ~within_bound_mask & (budget < np.inf))
            print(f"{name}: {violation_indices.size} of {expected.size} elements are outside the budget")
            if not violation_indices.size and SETTINGS["within_budget"] and name in faulty_outputs:
                faulty = flatten_for_comparison(faulty_outputs[name])
                violation_indices = find_fault_matches(actual, expected, faulty, budget, equal_mask)
        for index in violation_indices[:MAX_PRINTED_ELEMENTS]:
            print(f"  flat index {index}: {actual[index]}, should be {expected[index]} +- {budget[index]:.2g}")
        has_fault |= violation_indices.size > 0
    return has_fault


def find_fault_matches(actual: Any, expected: Any, faulty: Any, budget: Any, equal_mask: Any) -> Any:
    """Return the indices where `equal_mask` is false if `actual` matches `faulty`; otherwise an empty array.

    It matches if its distance to `faulty` is below `MAX_DISTANCE_RATIO` times its distance to `expected`. This detects
    faults that stay within the error bound `budget`, as a bias does. A match is also printed. `equal_mask` is true
    where `actual` equals `expected`.
    """
    scale = np.where(budget > 0, np.minimum(budget, abs(expected).astype(float) + budget * 2**-24), 1)

    def compute_distance(other: Any) -> float:
        """Return the Euclidean distance from `actual` to `other`, with each element divided by `scale`.

        Two NaNs match; any other NaN or infinite difference counts as 1.
        """
        match_mask = (actual == other) | ((actual != actual) & (other != other))
        scaled_differences = np.where(match_mask, 0, abs(actual - other)).astype(float) / scale
        return float(np.sqrt(np.sum(np.nan_to_num(scaled_differences, nan=1.0, posinf=1.0) ** 2)))

    if not compute_distance(faulty) < MAX_DISTANCE_RATIO * compute_distance(expected):
        return np.zeros(0, int)
    print("  but it matches the faulty output in the directory actual, and not the right one")
    return np.flatnonzero(~equal_mask)


def exit_for_failed_run(event: str, message: str) -> NoReturn:
    """Exit after a run that ended in `event` (failed, crashed or timeout): as reproduced if that was recorded.

    The status is CANNOT_RUN if `event` or the error `message` is not the recorded one, or if onnxruntime also fails on
    a trivial model.
    """
    if event != SETTINGS["found"]["verdict"]:
        exit_with_status(CANNOT_RUN, f"it gives no result here, for another reason than was found: {message}")
    if event == "failed" and not all(word in message for word in SETTINGS["error_words"]):
        exit_with_status(CANNOT_RUN, f"it raises another error than was found: {message}")
    if SETTINGS["kind"] == "onnxruntime":
        state, reason = next(generate_child_events(is_probe=True))
        if state != "started":
            exit_with_status(CANNOT_RUN, f"the provider fails on a trivial model too: {reason}")
    exit_with_status(REPRODUCED, message)


def main() -> None:
    """Run the case, compare its outputs with the expected ones, and exit with the resulting status."""
    print(*(f"{key}: {value}" for key, value in SETTINGS["found"].items()), sep="\n", flush=True)
    if missing_files := [name for name in SETTINGS["files"] if not (SCRIPT_DIRECTORY / name).is_file()]:
        exit_with_status(CANNOT_RUN, f"this directory lacks {', '.join(missing_files)}")
    if SETTINGS["kind"] == "recorded":
        if not (SCRIPT_DIRECTORY / "actual").is_dir():
            exit_with_status(CANNOT_RUN, "this script cannot start that provider, and it gave no outputs")
        reason = "by the outputs in the directory actual. Nothing was run: to test a fix, put new outputs there."
        exit_with_status(int(report_violations(load_tensors(SCRIPT_DIRECTORY / "actual", "output"))), reason)
    output_names = [output.name for output in onnx.load(SCRIPT_DIRECTORY / "model.onnx").graph.output]
    child_events = generate_child_events()
    state, reason = next(child_events)
    if state != "started":
        exit_with_status(CANNOT_RUN, reason)
    for event, content in child_events:
        if event == "done":
            exit_with_status(NOT_REPRODUCED, f"{SETTINGS['runs']} runs gave results that do not show this failure.")
        if event != "outputs":
            exit_for_failed_run(event, content)
        if report_violations(dict(zip(output_names, content, strict=False))):
            if SETTINGS["found"]["verdict"] in ("failed", "crashed", "timeout"):
                exit_with_status(CANNOT_RUN, "that failure is gone, but the result is not right either")
            exit_with_status(REPRODUCED, "the result is not the right one.")


if __name__ == "__main__":
    try:
        main()
    except Exception as error:  # Python's own status for it is 1, which would read as reproduced
        exit_with_status(CANNOT_RUN, f"{type(error).__name__}: {error}")
