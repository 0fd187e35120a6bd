"""Choose the reader for a file of arrays by its suffix."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import InputError
from .array_loader import ArrayEntry, read_npy_or_pb, read_npz_entries
from .model_loader import PICKLE_SUFFIXES
from .polygraphy_json import read_polygraphy_json
from .raw_dumps import RAW_SUFFIXES, open_raw_dump
from .safetensors_file import read_safetensors

SINGLE_TENSOR_SUFFIXES = (".pb", ".npy", *RAW_SUFFIXES)
_BUNDLE_SUFFIXES = (".npz", ".safetensors", ".json")
UNNAMED_TENSOR = "arr_0"  # numpy's name for an array that was saved without one
_PICKLE_CONVERSION = (  # for a tensor, or a dictionary or a sequence that holds tensors
    "import sys, torch, safetensors.torch as st; t = torch.load(sys.argv[1], weights_only=True); "
    "t = [t] if torch.is_tensor(t) else t; "
    't = t if isinstance(t, dict) else {f"arr_{i}": v for i, v in enumerate(t)}; '
    "st.save_file({k: v.cpu().contiguous().clone() for k, v in t.items() if torch.is_tensor(v)}, sys.argv[2])"
)


@dataclass(frozen=True)
class ArrayBundle:
    """Named arrays that together form one input set or output set."""

    source_label: str  # for messages
    entries: Sequence[ArrayEntry]


def read_single_tensor(path: Path) -> ArrayEntry:
    """Return the entry of the file `path`, whose suffix is in `SINGLE_TENSOR_SUFFIXES`."""
    return open_raw_dump(path) if path.suffix.lower() in RAW_SUFFIXES else read_npy_or_pb(path)


def read_array_file(path: Path) -> list[ArrayEntry | ArrayBundle]:
    """Return the one tensor or the bundles in the file `path`. An unknown suffix is read as .npz.

    Raise `InputError` for a PyTorch pickle.
    """
    suffix = path.suffix.lower()
    if suffix in PICKLE_SUFFIXES:
        arguments = [_PICKLE_CONVERSION, str(path), str(path.with_suffix(".safetensors"))]
        raise InputError(
            f"{path}: a PyTorch file is a pickle, which is never loaded. Convert it: python -c {shlex.join(arguments)}"
        )
    if suffix in SINGLE_TENSOR_SUFFIXES:
        return [read_single_tensor(path)]
    if suffix == ".json":
        return [ArrayBundle(str(path), entries) for entries in read_polygraphy_json(path)]
    if suffix != ".safetensors":
        return [ArrayBundle(str(path), read_npz_entries(path))]
    entries = read_safetensors(path)
    if [entry.name for entry in entries] == [UNNAMED_TENSOR]:  # it goes by its file's name, as an .npy file does
        return [replace(entries[0], name="")]
    return [ArrayBundle(str(path), entries)]


def list_array_files(directory: Path) -> list[Path]:
    """Return the array files in the `Result_*` subdirectories of `directory`, or if those hold nothing, in `directory`.

    Numbers in paths sort numerically. Raise `InputError` if there is no array file.
    """
    paths = list(directory.glob("Result_*/*")) or list(directory.iterdir())
    files = [path for path in paths if path.suffix.lower() in (*SINGLE_TENSOR_SUFFIXES, *_BUNDLE_SUFFIXES)]
    if not files:
        raise InputError(f"{directory}: no file of arrays in this directory")
    return sorted(
        files, key=lambda path: [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]
    )
