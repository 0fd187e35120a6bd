"""Write a reproducer: the case in ONNX's test-data layout, the expected and actual outputs, and a script or page."""

import base64
import json
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..bounds.comparison import UNSPECIFIED, VIOLATION, compare_output
from ..bounds.expectation import Observation
from ..case import Case, to_onnx_type
from ..formats import Array, compute_abs_difference, get_dtype_name, round_to_dtype, widen_array
from ..providers.launch import LaunchConfig, LaunchKind
from ..providers.worker import protocol
from ..results.findings import strip_variable_text
from ..verdicts import FLAGGED
from .annotations import remove_annotations
from .judged_run import REPRODUCTION_RUN_COUNT, JudgedRun

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
_ERROR_SUFFIX_WORD_COUNT = 8  # the script recognizes an error by this many of its last words
DATA_DIRECTORY = "test_data_set_0"


@dataclass(frozen=True)
class FailureDescription:
    """The description of a failure that is stored in a reproducer's settings."""

    case: str
    provider: str
    release: str
    device: str
    verdict: str
    cause: str


@dataclass(frozen=True)
class ExpectedOutput:
    """One output that the oracle computes, with its error bound and the provider's result."""

    index: int  # among the case's outputs
    name: str
    expected: Array
    budget: Array  # how far each element may be from `expected`
    actual: Array | None  # the provider's, if it gave one


def compute_expected_outputs(judged_run: JudgedRun) -> list[ExpectedOutput]:
    """Return the expected value and error bound of each output of `judged_run` that the oracle computes.

    Each bound admits every correct result. Unless the judgement was made on a tile of the case, it is also widened to
    admit each element of this run that the judge accepted. Unspecified elements get an infinite bound.
    """
    oracle = judged_run.judge.get_oracle(judged_run.arithmetic_model)
    expected_outputs = []
    actual_outputs = dict(zip(judged_run.case.outputs, judged_run.outcome.outputs, strict=False))
    for oracle_index, (name, expectation) in enumerate(zip(oracle.case.outputs, oracle.widest_bounds, strict=True)):
        rounded = round_to_dtype(expectation.exact, expectation.dtype)
        ideal_comparison = compare_output(Observation(rounded), expectation)
        # The error bound is around the exact value, but the file holds the rounded one.
        rounding_error = np.nan_to_num(
            compute_abs_difference(ideal_comparison.actual * 1.0, ideal_comparison.exact * 1.0), posinf=0
        )
        budget = np.where(ideal_comparison.budget > 0, ideal_comparison.budget + rounding_error, 0)
        budget[ideal_comparison.get_mask(UNSPECIFIED)] = np.inf
        judgement = judged_run.judgement
        if not judgement.diagnosed_tile and (comparison := judgement.comparisons.get(oracle_index)):
            error = compute_abs_difference(comparison.actual * 1.0, ideal_comparison.actual * 1.0)
            budget = np.where(comparison.get_mask(VIOLATION), budget, np.fmax(budget, error))
        index = list(judged_run.case.outputs).index(name)
        expected_outputs.append(
            ExpectedOutput(index, name, rounded, budget.reshape(rounded.shape), actual_outputs.get(name))
        )
    return expected_outputs


def build_model(case: Case, expected_outputs: Sequence[ExpectedOutput]) -> onnx.ModelProto:
    """Return the model of `case` without annotations, and with untyped outputs typed from `expected_outputs`.

    Tools reject a model whose outputs have no type.
    """
    model = case.to_model()
    remove_annotations(model)
    for expected_output in expected_outputs:
        output = model.graph.output[expected_output.index]
        if not output.type.HasField("tensor_type"):
            output_type = to_onnx_type(expected_output.expected.dtype)
            output.CopyFrom(helper.make_tensor_value_info(output.name, output_type, expected_output.expected.shape))
    return model


def write_reproducer(
    directory: Path,
    judged_run: JudgedRun,
    expected_outputs: Sequence[ExpectedOutput],
    failure: FailureDescription,
    launch: LaunchConfig,
    timeout_seconds: float,
) -> None:
    """Write the reproducer of `judged_run` into `directory`: models, tensors, settings, and a script or page.

    `launch` says how to start the provider, and `timeout_seconds` how long it may take.
    """
    onnx.save(build_model(judged_run.case, expected_outputs), directory / "model.onnx")
    _save_inputs(directory / DATA_DIRECTORY, judged_run.case)
    for expected_output in expected_outputs:
        output_path = directory / DATA_DIRECTORY / f"output_{expected_output.index}.pb"
        _save_tensor(output_path, expected_output.name, expected_output.expected)
        np.save(directory / DATA_DIRECTORY / f"budget_{expected_output.index}.npy", expected_output.budget)
    for index, (name, array) in enumerate(zip(judged_run.case.outputs, judged_run.outcome.outputs, strict=False)):
        _save_tensor(directory / "actual" / f"output_{index}.pb", name, array)
    for number, case in enumerate(judged_run.prerequisite_cases, 1):
        onnx.save(build_model(case, ()), directory / f"earlier_{number}.onnx")
        _save_inputs(directory / f"earlier_{number}", case)
    error_words = strip_variable_text(judged_run.outcome.message or failure.cause).split()
    settings = {
        "found": asdict(failure),
        "kind": launch.kind.value,
        **launch.settings,
        "earlier": len(judged_run.prerequisite_cases),
        "runs": REPRODUCTION_RUN_COUNT,
        "files": sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()),
        "seconds": timeout_seconds,
        "error_words": error_words[-_ERROR_SUFFIX_WORD_COUNT:],
        "within_budget": failure.verdict in FLAGGED and not any(map(has_violation, expected_outputs)),
    }
    if launch.kind is LaunchKind.BROWSER:
        settings |= _make_page_settings(judged_run, expected_outputs)
        shutil.copyfile(_TEMPLATE_DIRECTORY / "reproduce.html", directory / "reproduce.html")
    else:
        (directory / "reproduce.py").write_text(_render_script(launch), encoding="utf-8")
    if launch.source_file:
        shutil.copyfile(launch.source_file, directory / launch.settings["place"])
    (directory / "settings.json").write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")


def find_violations(expected_output: ExpectedOutput) -> Array:
    """Return the flat indices at which the provider's result in `expected_output` exceeds its error bound.

    Equal values, two NaNs and elements with an infinite bound never count. `expected_output.actual` must not be None.
    """
    assert expected_output.actual is not None
    actual = widen_array(expected_output.actual).ravel()
    expected = widen_array(expected_output.expected).ravel()
    budget = expected_output.budget.ravel()
    if expected.dtype.kind != "f":
        actual, expected = actual.astype(object), expected.astype(object)
    with np.errstate(invalid="ignore"):
        within_bound_mask = (
            (abs(actual - expected) <= budget) | (actual == expected) | ((actual != actual) & (expected != expected))
        )
    return np.flatnonzero(~within_bound_mask.astype(bool) & (budget < np.inf))


def is_comparable(expected_output: ExpectedOutput) -> bool:
    """Return True if the provider gave a result for `expected_output`, with the expected shape and dtype."""
    actual, expected = expected_output.actual, expected_output.expected
    return actual is not None and (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


def has_violation(expected_output: ExpectedOutput) -> bool:
    """Return True if the provider's result for `expected_output` is not comparable or exceeds its error bound."""
    return not is_comparable(expected_output) or find_violations(expected_output).size > 0


def _save_tensor(path: Path, name: str, array: Array) -> None:
    """Save `array` at `path` as a TensorProto called `name`, creating the parent directory."""
    path.parent.mkdir(exist_ok=True)
    onnx.save_tensor(numpy_helper.from_array(array, name), path)


def _save_inputs(directory: Path, case: Case) -> None:
    """Create `directory` and save each input of `case` in it as input_<index>.pb."""
    directory.mkdir()
    for index, (name, array) in enumerate(case.inputs.items()):
        _save_tensor(directory / f"input_{index}.pb", name, array)


def _render_script(launch: LaunchConfig) -> str:
    """Return the text of reproduce.py, with inline metadata (PEP 723) for the requirements of `launch`.

    An old release has no wheels for a new Python, so a pinned release pins the Python version too.
    """
    has_pinned_release = any("==" in requirement for requirement in launch.requirements)
    python_version = f"=={sys.version_info.major}.{sys.version_info.minor}.*" if has_pinned_release else ">=3.10"
    dependencies = launch.requirements if launch.kind is LaunchKind.REFERENCE else [*launch.requirements, "onnx"]
    header = (
        f'# /// script\n# requires-python = "{python_version}"\n# dependencies = {json.dumps(dependencies)}\n# ///\n'
    )
    return header + (_TEMPLATE_DIRECTORY / "reproduce.py").read_text("utf-8")


def _make_page_settings(judged_run: JudgedRun, expected_outputs: Sequence[ExpectedOutput]) -> dict[str, Any]:
    """Return the input and output tensors of `judged_run` as JSON settings, since a page cannot read protobuf."""

    def encode_base64(array: Array) -> str:
        """Return the raw bytes of `array` in base64."""
        return base64.b64encode(bytes(protocol.from_array(array)[2])).decode()

    def serialize_tensor(array: Array) -> dict[str, Any]:
        """Return the type, shape and base64 data of `array` as a dictionary."""
        return {"type": get_dtype_name(array.dtype), "shape": array.shape, "data": encode_base64(array)}

    def serialize_output(expected_output: ExpectedOutput) -> dict[str, Any]:
        """Return the name and the expected, bound and actual tensors of `expected_output` as a dictionary."""
        actual = serialize_tensor(expected_output.actual) if expected_output.actual is not None else None
        return {
            "name": expected_output.name,
            "right": serialize_tensor(expected_output.expected),
            "budget": serialize_tensor(expected_output.budget),
            "actual": actual,
        }

    cases = (*judged_run.prerequisite_cases, judged_run.case)
    inputs = [{name: serialize_tensor(x) for name, x in case.inputs.items()} for case in cases]
    return {"inputs": inputs, "outputs": list(map(serialize_output, expected_outputs))}
