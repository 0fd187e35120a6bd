"""Load saved cases: directories in ONNX's test-data layout, or a model with its inputs and outputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

from ...arithmetic import Arithmetic
from ...case import Case, CaseOptions
from ...errors import InputError, check_size
from ...formats import Array, is_float, round_to_dtype
from ...graph import evaluate_graph
from ...ops import MissingFormulaError, input_distributions
from .array_binding import ArraySource, BoundEntries, bind_arrays, bind_directory, list_numbered_files
from .array_coercion import BindingTarget, coerce_dtype, coerce_input_shape, restore_output_shape
from .array_loader import ArrayEntry
from .load_warnings import LoadWarnings, format_names
from .model_loader import Dimensions, LoadedModel, get_declared_dimensions, get_declared_dtype
from .raw_dumps import RawDump, decode_dump

_SYMBOLIC_DIM_SIZE = 8  # the length of a symbolic axis in generated inputs, other than the first


@dataclass(frozen=True)
class UnreadableCase:
    """A placeholder for a case that cannot be loaded, so that other cases still run."""

    name: str
    message: str


def find_case_directories(path: Path) -> list[Path]:
    """Return the directories at or below `path` that hold a model or a test data set.

    Raise `InputError` if there are none.
    """
    case_directories = set()
    for entry in path.rglob("*"):
        if _is_model_file(entry) or _is_data_set_directory(entry):
            case_directories.add(entry.parent)
    if not case_directories:
        raise InputError(f"{path}: no .onnx model in this directory or below it")
    return sorted(case_directories)


def _is_model_file(path: Path) -> bool:
    """Return True if `path` is a non-hidden .onnx file."""
    return path.suffix.lower() == ".onnx" and not path.name.startswith(".") and not path.is_dir()


def _is_data_set_directory(path: Path) -> bool:
    """Return True if `path` is a directory named `test_data_set*`."""
    return path.name.lower().startswith("test_data_set") and path.is_dir()


def find_model_file(directory: Path) -> Path:
    """Return the model file in the case `directory`: model.onnx, or else its only .onnx file.

    Raise `InputError` if there is none, or several without a model.onnx.
    """
    models = [path for path in directory.iterdir() if _is_model_file(path)]
    if not models:
        raise InputError(f"{directory}: it holds test data, but no .onnx model")
    if directory / "model.onnx" in models:
        return directory / "model.onnx"
    if len(models) > 1:
        raise InputError(f"{directory}: it holds several models; name the one to check model.onnx")
    return models[0]


def list_data_sets(directory: Path) -> list[Path]:
    """Return the `test_data_set*` subdirectories of `directory`, in numeric order.

    If it has none, return `[directory]` if that holds `*put_*.pb` files itself, and otherwise an empty list.
    """
    data_directories = [path for path in directory.iterdir() if _is_data_set_directory(path)]
    if not data_directories and any(directory.glob("*put_*.pb")):
        return [directory]
    return sorted(data_directories, key=lambda path: (len(path.name), path.name))


def load_directory_cases(
    model_path: Path, needs_outputs: bool, load_warnings: LoadWarnings
) -> Iterator[Case | UnreadableCase]:
    """Yield a case for each data set next to `model_path`; with `needs_outputs`, the saved outputs are required.

    An invalid data set yields an `UnreadableCase`. Without data sets, a model that has no inputs gets one case, and any
    other raises `InputError`.
    """
    model = LoadedModel.load(model_path)
    directory = model_path.parent
    name = directory.resolve().name
    data_directories = list_data_sets(directory)
    if not data_directories and model.inputs:
        raise InputError(f"{directory}: the inputs are missing; expected test_data_set_0/input_0.pb")
    for data_directory in data_directories or [directory]:
        labels = {"dataset": data_directory.name} if len(data_directories) > 1 else {}
        try:
            inputs = bind_directory(data_directory, model.inputs, "input", model.template.constants)
            outputs = bind_directory(data_directory, model.template.outputs, "output") if needs_outputs else None
            input_arrays = _load_inputs(model, name, inputs, load_warnings)
            case = replace(
                _make_case(model, name, input_arrays, outputs, labels, load_warnings), dataset=data_directory.name
            )
        except InputError as error:
            yield UnreadableCase(name, str(error))
            continue
        yield replace(case, saved_output_reader=cache(partial(_read_stored_outputs, model, case, data_directory)))


def _read_stored_outputs(model: LoadedModel, case: Case, data_directory: Path) -> dict[str, Array]:
    """Return the outputs of `case` in `data_directory`, by name.

    Those saved in a wider float type are rounded to the output's dtype. Outputs without a file are omitted, so the
    result may be empty.
    """
    if not list_numbered_files(data_directory, "output"):
        return {}
    entries = bind_directory(data_directory, case.outputs, "output", allows_missing=True)
    inferred_outputs = _infer_output_types(case)
    for name, entry in entries.items():
        dtype = model.get_dtype(name) or get_declared_dtype(inferred_outputs[name])
        if dtype is None or isinstance(entry, RawDump):
            continue
        array = entry.load_array()
        if is_float(dtype) and is_float(array.dtype) and array.itemsize > dtype.itemsize:
            entries[name] = ArrayEntry.from_array(entry.name, entry.source_label, round_to_dtype(array, dtype))
    names = [name for name in case.outputs if name in entries]
    arrays = _load_recorded_outputs(model, replace(case, outputs=names), inferred_outputs, entries, LoadWarnings())
    return dict(zip(names, arrays, strict=True))


def load_model_cases(
    model: LoadedModel,
    inputs: Sequence[ArraySource],
    outputs: Sequence[ArraySource],
    load_warnings: LoadWarnings | None = None,
) -> Iterator[Case]:
    """Yield a case of `model` for each set in `inputs`, or one with generated inputs if there is none.

    `outputs` become the recorded outputs, with one case per runner that computed them. Raise `InputError` unless they
    are empty or each runner has one set per input set.
    """
    load_warnings = load_warnings or LoadWarnings()
    name = model.template.name
    if model.inputs and not inputs:
        if outputs:
            raise InputError("give one set of outputs for each set of inputs; there are no inputs")
        load_warnings.add("No inputs were given, so they were generated: normal floats, and integers of 0 or 1.")
        case = _make_case(model, name, _generate_inputs(model), None, {}, load_warnings)
        yield replace(case, domain="generated", dataset="generated")
        return

    bound_outputs = bind_arrays(outputs, model.template.outputs, "output", load_warnings)
    input_sets = bind_arrays(inputs, model.inputs, "input", load_warnings)
    if not input_sets:  # the model needs none
        input_sets = [{} for _ in bound_outputs] or [{}]
    sets_by_runner = _group_by_runner(bound_outputs, len(input_sets))
    for index, input_set in enumerate(input_sets):
        arrays = _load_inputs(model, name, input_set, load_warnings)
        for runner, output_sets in sets_by_runner.items():
            dataset = f"{index} on {runner}" if len(sets_by_runner) > 1 else str(index)
            labels = {"dataset": dataset} if len(input_sets) * len(sets_by_runner) > 1 else {}
            output_set = output_sets[index] if output_sets else None
            yield replace(_make_case(model, name, arrays, output_set, labels, load_warnings), dataset=dataset)


def _group_by_runner(output_sets: Sequence[BoundEntries], input_set_count: int) -> dict[str, list[BoundEntries]]:
    """Return `output_sets` by the runner that computed them, or `{"": []}` if there are none.

    Raise `InputError` unless each runner has `input_set_count` sets.
    """
    groups: dict[str, list[BoundEntries]] = {}
    for output_set in output_sets:
        groups.setdefault(next(iter(output_set.values())).runner, []).append(output_set)
    for group in groups.values():
        if len(group) != input_set_count:
            raise InputError(f"give one set of outputs for each set of inputs, not {len(group)} for {input_set_count}")
    return groups or {"": []}


def attach_original(case: Case, original: LoadedModel) -> Case:
    """Return `case` with `original`, the model that it was converted from, attached.

    The inputs are cast to the dtypes of `original`. Raise `InputError` if `case` lacks one of its inputs or has another
    number of outputs.
    """
    template = original.template
    if not set(original.inputs) <= case.inputs.keys() or len(template.outputs) != len(case.outputs):
        description = f"the inputs {format_names(original.inputs)} and {len(template.outputs)} output(s)"
        raise InputError(f"{original.source_label} is not the original of {case.name}: it has {description}")
    inputs = {
        name: case.inputs[name].astype(original.get_dtype(name) or case.inputs[name].dtype) for name in original.inputs
    }
    outputs = case.outputs if set(case.outputs) == set(template.outputs) else template.outputs
    return replace(case, original_case=replace(template, inputs=inputs, outputs=outputs))


def _load_inputs(
    model: LoadedModel, case_name: str, entries: BoundEntries, load_warnings: LoadWarnings
) -> dict[str, Array]:
    """Return the arrays to feed from `entries`, coerced to the types and shapes that `model` declares.

    An entry that differs from an overridable weight is fed too. Other differing weights and unknown names are dropped,
    with a warning in `load_warnings`.
    """
    weights = model.template.constants
    changed_weights = [
        name for name in entries if name in weights and not _equals_weight(entries[name].load_array(), weights[name])
    ]
    feed_names = [*model.inputs, *(name for name in changed_weights if name in model.overridable_weights)]
    if ignored_weights := [name for name in changed_weights if name not in model.overridable_weights]:
        load_warnings.add(
            f"{case_name}: the given {format_names(ignored_weights)} differ from the model's own weights, "
            "which were used instead."
        )
    if unused_names := [name for name in entries if name not in model.value_infos and name not in weights]:
        load_warnings.add(
            f"{case_name}: the model has no input named {format_names(unused_names)}, so that was left out."
        )

    arrays = {}
    symbol_sizes: dict[str, int] = {}
    # Raw dumps are read last, since the other inputs may determine their shapes.
    for name in sorted(feed_names, key=lambda name: isinstance(entries[name], RawDump)):
        target = BindingTarget("input", name, entries[name].source_label, case_name, load_warnings)
        dimensions = model.get_dimensions(name)
        resolved_dims = dimensions and [
            symbol_sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in dimensions
        ]
        array = _read_entry(entries[name], model.get_dtype(name), _get_static_shape(resolved_dims), target)
        arrays[name] = coerce_input_shape(array, dimensions, symbol_sizes, target)
    return {name: arrays[name] for name in feed_names}


def _read_entry(
    entry: ArrayEntry, dtype: np.dtype | None, shape: tuple[int, ...] | None, target: BindingTarget
) -> Array:
    """Return the array of `entry` in the model's `dtype`. `shape`, if it is known, tells how to read a raw dump.

    A raw dump whose file name has no dtype records a warning on `target`.
    """
    if not isinstance(entry, RawDump):
        return coerce_dtype(entry.load_array(), dtype, target)
    array = decode_dump(entry, dtype, None if shape is None else math.prod(shape))
    if entry.dtype is None:
        caveat = "; a dynamic axis hides whether it has that type" if shape is None and not entry.is_native else ""
        target.add_warning(f"is a raw dump, and was read as little-endian {array.dtype.name}{caveat}")
    return coerce_dtype(array, dtype, target)


def _equals_weight(array: Array, weight: Array) -> bool:
    """Return True if `array` has the shape and values of the model's `weight`.

    A float `array` is first rounded to a float weight's dtype. Equal dtypes, and an untyped `array`, are compared bit
    for bit.
    """
    if array.shape != weight.shape:
        return False
    if is_float(array.dtype) and is_float(weight.dtype):
        with np.errstate(all="ignore"):
            array = array.astype(weight.dtype, copy=False)
    if array.dtype == weight.dtype or array.dtype.type is np.void:
        return array.tobytes() == weight.tobytes()
    return np.array_equal(array, weight)


def _generate_inputs(model: LoadedModel) -> dict[str, Array]:
    """Return random inputs for `model`: normal floats, and integers of 0 or 1, which suit masks and indices.

    The seed is fixed. A symbolic axis has length 1 if it is the first, otherwise `_SYMBOLIC_DIM_SIZE`. Raise
    `InputError` if an input lacks a declared shape or dtype, or is too large.
    """
    rng = np.random.default_rng(0)
    inputs = {}
    symbol_sizes: dict[str, int] = {}
    for name in model.inputs:
        dimensions, dtype = model.get_dimensions(name), model.get_dtype(name)
        if dimensions is None or dtype is None:
            raise InputError(f"{model.source_label}: the input {name!r} has no declared shape, so give --inputs")
        shape = []
        for index, axis in enumerate(dimensions):
            if isinstance(axis, str):
                axis = symbol_sizes.setdefault(axis or f"{name} {index}", _SYMBOLIC_DIM_SIZE if index else 1)
            shape.append(axis)
        check_size(f"{model.source_label}: {name!r}", shape)
        if is_float(dtype):
            inputs[name] = input_distributions.sample_input("normal(0, 1)", 0, shape, dtype, rng)
        else:
            inputs[name] = rng.integers(0, 2, shape).astype(dtype)
    return inputs


def _make_case(
    model: LoadedModel,
    name: str,
    inputs: dict[str, Array],
    outputs: BoundEntries | None,
    labels: dict[str, str],
    load_warnings: LoadWarnings,
) -> Case:
    """Return the case `name` of `model` on `inputs`, with `outputs` as its recorded outputs unless None.

    The case enables `optimize_graph` and `explain_correct_results`. Raise `InputError` if a tensor is too large.
    """
    constants = {key: array for key, array in model.template.constants.items() if key not in inputs}
    case = replace(
        model.template,
        name=name,
        inputs=inputs,
        constants=constants,
        labels=labels,
        options=CaseOptions(optimize_graph=True, explain_correct_results=True),
    )
    inferred_outputs = _infer_output_types(case)
    if outputs is None:
        return case
    return replace(case, recorded_outputs=_load_recorded_outputs(model, case, inferred_outputs, outputs, load_warnings))


def _infer_output_types(case: Case) -> dict[str, onnx.ValueInfoProto]:
    """Return the shape-inferred value info of each output of `case`; raise `InputError` if a tensor is too large.

    If shape inference fails, every value info is empty.
    """
    try:
        return {value.name: value for value in case.infer_model_shapes().graph.output}
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, TypeError):
        return {name: onnx.ValueInfoProto() for name in case.outputs}  # validity is for the oracle and the provider


def _load_recorded_outputs(
    model: LoadedModel,
    case: Case,
    inferred_outputs: dict[str, onnx.ValueInfoProto],
    entries: BoundEntries,
    load_warnings: LoadWarnings,
) -> list[Array]:
    """Return a device's outputs from `entries`, coerced to the types and shapes of the outputs of `case`."""
    has_unit_batch = any(array.shape[:1] == (1,) for array in case.inputs.values())
    arrays = []
    for name in case.outputs:
        target = BindingTarget("output", name, entries[name].source_label, case.name, load_warnings)
        dtype = model.get_dtype(name)
        if dtype is None:
            dtype = get_declared_dtype(inferred_outputs[name])
        inferred_dims = get_declared_dimensions(inferred_outputs[name])
        get_shape = cache(partial(_resolve_output_shape, case, name, inferred_dims, model.get_dimensions(name)))
        is_raw = isinstance(entries[name], RawDump)
        array = _read_entry(entries[name], dtype, get_shape(None) if is_raw else None, target)
        shape = get_shape(None if is_raw else array.ndim)
        if shape is not None:
            array = restore_output_shape(array, shape, has_unit_batch, target)
        arrays.append(array)
    return arrays


def _resolve_output_shape(
    case: Case, name: str, inferred_dims: Dimensions | None, declared_dims: Dimensions | None, saved_rank: int | None
) -> tuple[int, ...] | None:
    """Return the shape to restore output `name` of `case` to, or None if it is unknown or not needed.

    That is `inferred_dims` if they are all static. Otherwise it is None if their rank equals `saved_rank`, the saved
    array's rank (None for a raw dump). Otherwise the oracle computes it; if it lacks a formula, static `declared_dims`
    are used.
    """
    if (shape := _get_static_shape(inferred_dims)) is not None:
        return shape
    if inferred_dims is not None and len(inferred_dims) == saved_rank:
        return None  # no axis was lost, so skip the oracle's evaluation
    try:
        (output,) = evaluate_graph(replace(case, outputs=[name]), Arithmetic())
    except MissingFormulaError:
        return _get_static_shape(declared_dims)
    return tuple(output.value.shape)


def _get_static_shape(dimensions: Dimensions | None) -> tuple[int, ...] | None:
    """Return `dimensions` as a shape, or None if the rank or any axis is dynamic."""
    if dimensions is None or any(isinstance(axis, str) for axis in dimensions):
        return None
    return tuple(int(axis) for axis in dimensions)
