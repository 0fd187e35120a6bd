"""Bind user-supplied arrays to a model's inputs or outputs."""

import re
from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...errors import InputError
from ...file_writer import expand_user_path
from .array_files import SINGLE_TENSOR_SUFFIXES, ArrayBundle, list_array_files, read_array_file, read_single_tensor
from .array_loader import ArrayEntry
from .load_warnings import LoadWarnings, format_names

ArraySource = str | PathLike[str] | Mapping[str, Any] | np.ndarray
Role = Literal["input", "output"]
BoundEntries = dict[str, ArrayEntry]  # one set, by the model's names, with any further entries under their own


def bind_arrays(
    sources: Sequence[ArraySource], names: Sequence[str], role: Role, load_warnings: LoadWarnings
) -> list[BoundEntries]:
    """Return the sets of arrays in `sources`, each keyed by the model's input or output `names`.

    A bundle of named arrays is a complete set; single arrays are grouped into sets. Raise `InputError` if the arrays do
    not fit `names`, or if there are several `names` and `sources` mixes bundles with single arrays.
    """
    items = [item for source in sources for item in _read_source(source, names, role)]
    single_entries = [item for item in items if isinstance(item, ArrayEntry)]
    if single_entries and not names:
        raise InputError(f"the model has no {role}s")
    if single_entries and len(names) > 1:
        if len(single_entries) < len(items):
            raise InputError(f"give the {role}s either as files of whole sets or as one file each, not as both")
        return _bind_single_entries(single_entries, names, role, load_warnings)
    return [{names[0]: item} if isinstance(item, ArrayEntry) else _bind_bundle(item, names, role) for item in items]


def _read_source(source: ArraySource, names: Sequence[str], role: Role) -> list[ArrayEntry | ArrayBundle]:
    """Return the single tensors and the bundles in one file, directory, dictionary or array.

    If any single tensor in a directory identifies one of `names`, only such tensors are returned.
    """
    source_label = f"the {role}s"
    if isinstance(source, Mapping):
        entries = [ArrayEntry(name, source_label, _make_array_loader(source, name)) for name in source]
        return [ArrayBundle(source_label, entries)]
    if not isinstance(source, str | PathLike):
        return [ArrayEntry.from_array("", source_label, np.asarray(source))]
    path = expand_user_path(source)
    if not path.is_dir():
        return read_array_file(path)
    items = [item for file in list_array_files(path) for item in read_array_file(file)]
    matching_items: list[ArrayEntry | ArrayBundle] = [
        item for item in items if isinstance(item, ArrayEntry) and _infer_tensor_name(item, names)
    ]
    return matching_items or items  # a tool may dump other tensors into the same directory


def _bind_bundle(bundle: ArrayBundle, names: Sequence[str], role: Role) -> BoundEntries:
    """Bind the arrays of `bundle` to `names` by name; those that numpy saved unnamed (`arr_0`, …) bind in order.

    Extra arrays keep their own names. Raise `InputError` if one of `names` stays unbound.
    """
    bound_entries = {entry.name: entry for entry in bundle.entries}
    missing_names = [name for name in names if name not in bound_entries]
    if not missing_names:
        return bound_entries
    default_names = {name for name in bound_entries if re.fullmatch(r"arr_\d+", str(name))}
    if default_names != {f"arr_{index}" for index in range(len(missing_names))}:
        available_names = format_names(bound_entries) or "none"
        raise InputError(f"{bundle.source_label}: the {role} {missing_names[0]!r} is missing; found {available_names}")
    for index, name in enumerate(missing_names):
        bound_entries[name] = bound_entries.pop(f"arr_{index}")
    return bound_entries


def _make_array_loader(arrays: Mapping[str, Any], name: str) -> Any:
    """Return a function that loads `arrays[name]` as a numpy array."""
    return lambda: np.asarray(arrays[name])


def _bind_single_entries(
    entries: Sequence[ArrayEntry], names: Sequence[str], role: Role, load_warnings: LoadWarnings
) -> list[BoundEntries]:
    """Group `entries` into sets that each have one entry for each of `names`.

    They are grouped by name if every entry's tensor or file name identifies one of `names`, and otherwise in
    consecutive runs of `len(names)`. Raise `InputError` if they do not form complete sets.
    """
    inferred_names = [_infer_tensor_name(entry, names) for entry in entries]
    if all(inferred_names):
        return _group_by_name(entries, inferred_names, names, role)
    if len(entries) % len(names):
        raise InputError(f"the model has {len(names)} {role}s ({format_names(names)}), but {len(entries)} were given")
    starts = range(0, len(entries), len(names))
    return [_bind_entry_set(entries[start : start + len(names)], names, role, load_warnings) for start in starts]


def _infer_tensor_name(entry: ArrayEntry, names: Sequence[str]) -> str | None:
    """Return the member of `names` that the tensor name or file name of `entry` identifies, or None.

    An exact match takes precedence. Otherwise exactly one of `names` must match, ignoring case and punctuation.
    """
    if entry.name in names:
        return entry.name
    stem = Path(entry.source_label).stem
    if stem in names:
        return stem
    spellings = {_normalize_name(stem), _normalize_name(entry.name or stem)}
    matching_names = [name for name in names if _normalize_name(name) in spellings]
    return matching_names[0] if len(matching_names) == 1 else None


def _normalize_name(name: str) -> str:
    """Return `name` in lower case with punctuation as underscores, since file names cannot hold "/" or ":"."""
    return re.sub(r"[\W_]+", "_", name).strip("_").lower()


def _group_by_name(
    entries: Sequence[ArrayEntry], inferred_names: Sequence[str | None], names: Sequence[str], role: Role
) -> list[BoundEntries]:
    """Return sets in which set i holds the i-th of `entries` for each of `names`, according to `inferred_names`.

    Raise `InputError` if the names have different numbers of entries.
    """
    by_name: dict[str | None, list[ArrayEntry]] = {name: [] for name in names}
    for entry, inferred_name in zip(entries, inferred_names, strict=True):
        by_name[inferred_name].append(entry)
    set_count = max(len(group) for group in by_name.values())
    for name in names:
        if len(by_name[name]) < set_count:
            raise InputError(
                f"the {role} {name!r} is missing: it has {len(by_name[name])} file(s), and needs {set_count}"
            )
    return [{name: by_name[name][index] for name in names} for index in range(set_count)]


def _bind_entry_set(
    entries: Sequence[ArrayEntry], names: Sequence[str], role: Role, load_warnings: LoadWarnings
) -> BoundEntries:
    """Return `entries`, one for each of `names`, keyed by name.

    If the files are `<role>_0` to `<role>_N` and no tensor name is in `names`, they bind by number. Otherwise entries
    bind to the name that they identify, and the rest in order, with a warning in `load_warnings` if there are several.
    Raise `InputError` if two entries match one name.
    """
    file_numbers = [_parse_file_number(Path(entry.source_label), role) for entry in entries]
    if set(file_numbers) == set(range(len(names))) and not any(entry.name in names for entry in entries):
        return {names[index]: entries[file_numbers.index(index)] for index in range(len(names))}

    bound_entries: BoundEntries = {}
    unnamed_entries = []
    for entry in entries:
        inferred_name = _infer_tensor_name(entry, names)
        if inferred_name is None:
            unnamed_entries.append(entry)
        elif inferred_name in bound_entries:
            first_label = bound_entries[inferred_name].source_label
            raise InputError(f"{first_label} and {entry.source_label} both hold the {role} {inferred_name!r}")
        else:
            bound_entries[inferred_name] = entry
    unbound_names = [name for name in names if name not in bound_entries]
    if len(unbound_names) > 1:
        load_warnings.add(
            f"The {role}s without a name of the model's were taken in order, as {format_names(unbound_names)}."
        )
    return bound_entries | dict(zip(unbound_names, unnamed_entries, strict=True))


def _parse_file_number(path: Path, role: Role) -> int | None:
    """Return N if the stem of `path` is `<role>_N` or `<role>N`, in any letter case; otherwise None."""
    name_match = re.fullmatch(rf"{role}_?(\d+)", path.stem, re.IGNORECASE)
    return int(name_match[1]) if name_match else None


def list_numbered_files(directory: Path, role: Role) -> dict[int, Path]:
    """Return the files `<role>_N` in `directory` by N. Ties go to the earlier of `SINGLE_TENSOR_SUFFIXES`."""
    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in SINGLE_TENSOR_SUFFIXES)
    files: dict[int, Path] = {}
    for path in sorted(paths, key=lambda path: SINGLE_TENSOR_SUFFIXES.index(path.suffix.lower())):
        if (number := _parse_file_number(path, role)) is not None:
            files.setdefault(number, path)
    return files


def bind_directory(
    directory: Path, names: Sequence[str], role: Role, optional: Collection[str] = (), allows_missing: bool = False
) -> BoundEntries:
    """Bind the files `<role>_N` in `directory` to `names`: by tensor name if all of those match, or else by N.

    Tensors may also have the names in `optional`. A name without a file raises `InputError` unless `allows_missing`. A
    file number beyond `names` also raises when binding by N.
    """
    entries = {number: read_single_tensor(path) for number, path in list_numbered_files(directory, role).items()}
    bound_entries = {entry.name: entry for entry in entries.values()}
    are_all_named = len(bound_entries) == len(entries) and all(
        name in names or name in optional for name in bound_entries
    )
    if not are_all_named:
        max_number = max(entries)
        if max_number >= len(names):
            raise InputError(f"{entries[max_number].source_label}: the model has only {len(names)} {role}(s)")
        bound_entries = {names[number]: entry for number, entry in entries.items()}
    for number, name in enumerate(names):
        if name not in bound_entries and not allows_missing:
            raise InputError(f"{directory / f'{role}_{number}.pb'}: the {role} {name!r} is missing")
    return bound_entries
