"""Write probes as case directories for a remote device, and read them back with its outputs."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import numpy_helper

from ..case import Case
from ..errors import InputError
from ..formats import DTYPES, are_tensors_equal
from ..frontends.onnx import test_data
from ..frontends.onnx.load_warnings import LoadWarnings
from ..generators.probes import PROBE_FAMILIES, ProbeSet


def write_probes(probe_sets: Iterable[ProbeSet], directory: Path) -> int:
    """Write each probe of `probe_sets` into `directory` in ONNX's test-data layout, and return their count.

    Probes with the same name are written once. Raise InputError if `directory` is a file or is not empty.
    """
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is not empty; name a new directory")
    written_names = set()
    for probe_set in probe_sets:
        for case in probe_set.build_all_probes():
            if case.name not in written_names:
                written_names.add(case.name)
                _write_probe(case, directory / case.name)
    return len(written_names)


def _write_probe(case: Case, directory: Path) -> None:
    """Write the model and inputs of `case` into `directory`.

    The directory is created, and must not have a `test_data_set_0` yet.
    """
    data_directory = directory / "test_data_set_0"
    data_directory.mkdir(parents=True)
    onnx.save(onnx.shape_inference.infer_shapes(case.to_model()), directory / "model.onnx")
    for index, (name, array) in enumerate(case.inputs.items()):
        onnx.save_tensor(numpy_helper.from_array(array, name), data_directory / f"input_{index}.pb")


def find_saved_probe_sets(directory: Path) -> list[ProbeSet]:
    """Return a probe set for each op and dtype that `directory` has probes for.

    Raise InputError if `directory` is missing or has no probes.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    names = {path.name for path in directory.iterdir()}
    probe_sets = [
        ProbeSet(op, DTYPES[name]) for op in PROBE_FAMILIES for name in DTYPES if f"{op}_{name}_fresh" in names
    ]
    if not probe_sets:
        raise InputError(f"{directory}: it has no probes; write them with studykit fingerprint --save")
    return probe_sets


def attach_saved_outputs(case: Case, directory: Path) -> Case:
    """Return the probe `case` with the outputs saved for it under `directory`; its saved inputs must match.

    Raise InputError if the probe is missing or unreadable, or if its inputs differ.
    """
    case_directory = directory / case.name
    if not case_directory.is_dir():
        raise InputError(f"{case_directory}: this probe is missing")
    for stored_case in test_data.load_directory_cases(test_data.find_model_file(case_directory), True, LoadWarnings()):
        if isinstance(stored_case, test_data.UnreadableCase):
            raise InputError(stored_case.message)
        if are_tensors_equal(list(stored_case.inputs.values()), list(case.inputs.values())):
            return replace(case, recorded_outputs=stored_case.recorded_outputs)
    raise InputError(f"{case_directory}: its inputs are not this probe's; write the probes again with --save")
