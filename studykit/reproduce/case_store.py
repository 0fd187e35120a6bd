"""Store failing cases in a result directory, when they cannot be regenerated from their rows."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from pydantic import BaseModel, ValidationError

from ..case import Case, CaseOptions
from ..errors import InputError, read_text
from ..file_writer import write_atomically
from ..formats import Array
from ..frontends.onnx.model_loader import LoadedModel
from ..results.row import ResultRow

CASES_DIRECTORY = "cases"


class _StoredCaseMetadata(BaseModel):
    """The contents of a stored case's case.json."""

    name: str
    domain: str
    optimize: bool
    selected: bool
    dataset: str | None
    inputs: list[str]


def _get_case_directory(results_directory: Path, row: ResultRow) -> Path:
    """Return the directory under `results_directory` that stores the case of `row`."""
    return results_directory / CASES_DIRECTORY / f"{row.digest:016x}"


def _get_output_prefix(row: ResultRow) -> str:
    """Return the file name prefix of the outputs of `row`, which is distinct for each provider and build."""
    return "output-" + hashlib.sha256(f"{row.provider} {row.build}".encode()).hexdigest()[:8]


def has_case(results_directory: Path, row: ResultRow) -> bool:
    """Return True if `results_directory` stores the case of `row`."""
    return (_get_case_directory(results_directory, row) / "case.json").is_file()


def store_case(results_directory: Path, row: ResultRow, case: Case, outputs: Sequence[Array]) -> None:
    """Store `case`, the case of `row`, in `results_directory` unless it is there, and store `outputs` with it.

    `outputs` are those of the row's provider, if that provider cannot be run again.
    """
    case_directory = _get_case_directory(results_directory, row)
    if not has_case(results_directory, row):
        case_directory.mkdir(parents=True, exist_ok=True)
        write_atomically(case_directory / "graph.pb", case.to_model().SerializeToString())
        _write_tensors(case_directory, "input", list(case.inputs.values()))
        metadata = _StoredCaseMetadata.model_validate(
            vars(case) | {"inputs": list(case.inputs), "optimize": case.options.optimize_graph}
        )
        write_atomically(case_directory / "case.json", metadata.model_dump_json().encode())
    _write_tensors(case_directory, _get_output_prefix(row), outputs)


def _write_tensors(case_directory: Path, prefix: str, arrays: Sequence[Array]) -> None:
    """Write each of `arrays` to `case_directory` as <prefix>_<index>.pb."""
    for index, array in enumerate(arrays):
        write_atomically(case_directory / f"{prefix}_{index}.pb", numpy_helper.from_array(array).SerializeToString())


def _read_tensors(case_directory: Path, prefix: str) -> list[Array]:
    """Return the arrays in the files <prefix>_<index>.pb of `case_directory`, in index order."""
    count = len(list(case_directory.glob(f"{prefix}_*.pb")))
    return [numpy_helper.to_array(onnx.load_tensor(case_directory / f"{prefix}_{index}.pb")) for index in range(count)]


def load_case(results_directory: Path, row: ResultRow) -> Case:
    """Load the case of `row` from `results_directory`, with its provider's stored outputs as the recorded ones.

    Raises InputError if its metadata or inputs are damaged.
    """
    case_directory = _get_case_directory(results_directory, row)
    try:
        metadata = _StoredCaseMetadata.model_validate_json(read_text(case_directory / "case.json"))
        inputs = dict(zip(metadata.inputs, _read_tensors(case_directory, "input"), strict=True))
    except (ValidationError, ValueError, TypeError, DecodeError) as error:
        raise InputError(f"{case_directory} is damaged; store the results again") from error
    template = LoadedModel.load(case_directory / "graph.pb").template
    constants = {name: x for name, x in template.constants.items() if name not in inputs}
    fields: dict[str, Any] = metadata.model_dump(exclude={"optimize"}) | {"inputs": inputs, "constants": constants}
    options = CaseOptions(optimize_graph=metadata.optimize)
    recorded_outputs = _read_tensors(case_directory, _get_output_prefix(row))
    return replace(template, **fields, options=options, recorded_outputs=recorded_outputs or None)


def copy_case(source: Path, target: Path, row: ResultRow) -> None:
    """Copy the stored case of `row` from the result directory `source` to `target`, unless they are the same."""
    if source.resolve() != target.resolve():
        shutil.copytree(_get_case_directory(source, row), _get_case_directory(target, row), dirs_exist_ok=True)
