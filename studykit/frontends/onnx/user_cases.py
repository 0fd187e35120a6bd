"""Load user-supplied cases: models with their arrays, case directories, and directories of those."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import onnx

from ...case import Case
from ...errors import InputError
from ...file_writer import expand_user_path
from . import test_data
from .array_binding import ArraySource
from .load_warnings import LoadWarnings
from .model_loader import LoadedModel
from .test_data import UnreadableCase

CaseLocation = str | PathLike[str] | onnx.ModelProto


def to_list(value: Any) -> list[Any]:
    """Return `value` as a list: empty for None, its items for a list, tuple or iterator, else `[value]`."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | Iterator) else [value]


def load_single_model(target: CaseLocation) -> LoadedModel:
    """Load the model that `target` names; raise `InputError` if it names several."""
    location, *other_locations = find_case_locations(target, has_arrays=False)
    if other_locations:
        raise InputError(f"{target}: --original names one model, and this directory has several")
    if isinstance(location, Path) and location.is_dir():
        location = test_data.find_model_file(location)
    return LoadedModel.load(location)


def find_case_locations(target: CaseLocation, has_arrays: bool) -> Sequence[Path | onnx.ModelProto]:
    """Return `[target]` for a model or a file, or else the case directories at or below the directory `target`.

    `has_arrays` says that the user gave --inputs or --outputs, which need a single model. Raise `InputError` if there
    is no location, or several with `has_arrays`.
    """
    if isinstance(target, onnx.ModelProto):
        return [target]
    path = expand_user_path(target)
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if not path.is_dir():
        return [path]
    directories = test_data.find_case_directories(path)
    if has_arrays and len(directories) > 1:
        raise InputError(f"{path}: --inputs and --outputs go with one model, and this directory has several")
    return directories


@dataclass
class UserCaseSource:
    """The user-supplied cases of one call. They are read lazily, so only one is in memory at a time."""

    locations: Sequence[Path | onnx.ModelProto]
    inputs: Sequence[ArraySource]
    outputs: Sequence[ArraySource]
    needs_outputs: bool  # whether the saved outputs are needed
    notes: LoadWarnings
    original: LoadedModel | None
    attaches_stored_outputs: bool = False  # whether each case gets its directory's outputs as the recorded ones
    _location_indices_by_name: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))

    @property
    def has_multiple_locations(self) -> bool:
        """Whether there is more than one model or case directory."""
        return len(self.locations) > 1

    @cached_property
    def _disambiguated_names(self) -> dict[int, str]:
        """The names, by index, of locations that share a name: their paths from the common parent directory."""
        paths_by_name: dict[str, dict[int, Path]] = defaultdict(dict)
        for index, location in enumerate(self.locations):
            if isinstance(location, Path):
                has_data = (
                    not location.is_dir()
                    and not (self.inputs or self.outputs)
                    and test_data.list_data_sets(location.parent)
                )
                path = location.absolute().parent if has_data else location.absolute()
                paths_by_name[_get_case_name(path)][index] = Path(os.path.normpath(path))
        names: dict[int, str] = {}
        for paths in (paths for paths in paths_by_name.values() if len(set(paths.values())) > 1):
            common_root = os.path.commonpath([path.parent for path in paths.values()])
            names |= {index: path.relative_to(common_root).as_posix() for index, path in paths.items()}
        return names

    def read_cases(self) -> Iterator[Case | UnreadableCase]:
        """Yield every case. An invalid one raises `InputError`, or with several locations is yielded as unreadable."""
        for index in range(len(self.locations)):
            yield from self._read_location(index)

    def read_valid_cases(self) -> Iterator[Case]:
        """Yield every case that can be read. With a single location, an invalid case raises `InputError`."""
        return (case for case in self.read_cases() if isinstance(case, Case))

    def read_named_cases(self, names: Collection[str]) -> Iterator[Case]:
        """Yield all readable cases again from the locations that produced any of `names` in an earlier read."""
        for index in sorted({index for name in names for index in self._location_indices_by_name[name]}):
            yield from (case for case in self._read_location(index) if isinstance(case, Case))

    def _read_location(self, index: int) -> Iterator[Case | UnreadableCase]:
        """Yield the cases of location `index`, with disambiguated names, stored outputs and the original attached.

        Their names are recorded for `read_named_cases`. With a single location, an unreadable case raises `InputError`.
        """
        for case in self._read_or_report(self.locations[index]):
            if isinstance(case, UnreadableCase) and not self.has_multiple_locations:
                raise InputError(case.message)
            if name := self._disambiguated_names.get(index):
                case = replace(case, name=name)
            self._location_indices_by_name[case.name].add(index)
            if self.attaches_stored_outputs and isinstance(case, Case):
                case = replace(case, recorded_outputs=case.read_saved_outputs())
            yield test_data.attach_original(case, self.original) if self.original and isinstance(case, Case) else case

    def _read_or_report(self, location: Path | onnx.ModelProto) -> Iterator[Case | UnreadableCase]:
        """Yield the cases at `location`, or an unreadable-case record if reading raises."""
        try:
            yield from self._load_cases(location)
        except (InputError, OSError) as error:
            yield UnreadableCase(_get_case_name(location), str(error))

    def _load_cases(self, location: Path | onnx.ModelProto) -> Iterator[Case | UnreadableCase]:
        """Return an iterator over the cases of the model or case directory `location`.

        Saved data sets are used only if `inputs` and `outputs` are both empty. Raise `InputError` if `needs_outputs` is
        set but there are neither `outputs` nor data sets to use.
        """
        if isinstance(location, Path):
            is_directory = location.is_dir()
            location = test_data.find_model_file(location) if is_directory else location
            if not (self.inputs or self.outputs) and (is_directory or test_data.list_data_sets(location.parent)):
                return test_data.load_directory_cases(location, self.needs_outputs, self.notes)
        model = LoadedModel.load(location)
        if self.needs_outputs and not self.outputs:
            raise InputError(f"{model.source_label}: the provider recorded needs the outputs; give --outputs")
        return test_data.load_model_cases(model, self.inputs, self.outputs, self.notes)


def _get_case_name(location: Path | onnx.ModelProto) -> str:
    """Return the case name for `location`: the directory's name, the file's stem, or "model"."""
    if isinstance(location, onnx.ModelProto):
        return "model"
    return location.resolve().name if location.is_dir() else location.stem


def make_single_case_source(target: CaseLocation, inputs: Any, needs_outputs: bool) -> UserCaseSource:
    """Return a case source for `target` with `inputs`; raise `InputError` if it names several models."""
    locations = find_case_locations(target, has_arrays=False)
    if len(locations) > 1:
        raise InputError(f"{target}: name one case, and not a directory of {len(locations):,}")
    return UserCaseSource(locations, to_list(inputs), (), needs_outputs, LoadWarnings(), None)


def load_prerequisite_cases(location: Path | onnx.ModelProto) -> list[Case]:
    """Return the cases `earlier_1.onnx`, `earlier_2.onnx`, … that the reproducer directory `location` runs first.

    The list is empty if there are none, or `location` is a model in memory.
    """
    cases: list[Case] = []
    while isinstance(location, Path) and (file := location / f"earlier_{len(cases) + 1}.onnx").is_file():
        input_count = len(list(file.with_suffix("").glob("input_*.pb")))
        input_paths = [file.with_suffix("") / f"input_{index}.pb" for index in range(input_count)]
        case = next(test_data.load_model_cases(LoadedModel.load(file), input_paths, ()))
        cases.append(replace(case, dataset=None))
    return cases
