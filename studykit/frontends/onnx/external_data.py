"""Validate the locations of ONNX external data, and read it."""

import math
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper

from ...case import to_numpy_dtype
from ...errors import InputError
from ...formats import Array
from ...providers.worker.protocol import NUMPY_TYPES


def iterate_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yield every tensor in the protobuf `message`: initializers, attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    if isinstance(message, onnx.ValueInfoProto):
        return
    for field, value in message.ListFields():
        if not field.message_type:
            continue
        children = [value] if hasattr(value, "ListFields") else value
        for child in children:
            yield from iterate_tensors(child)


def list_data_locations(model: onnx.ModelProto) -> set[str]:
    """Return the external data locations that `model` refers to."""
    return {
        _get_location(tensor) for tensor in iterate_tensors(model) if external_data_helper.uses_external_data(tensor)
    }


def _get_location(tensor: onnx.TensorProto) -> str:
    """Return the external data location of `tensor`, or "" if it has none."""
    return {entry.key: entry.value for entry in tensor.external_data}.get("location", "")


def resolve_location(location: str, owner_path: Path, source_label: str) -> Path:
    """Return the real path of the external data `location` that the file `owner_path` refers to.

    Raise `InputError` unless it is a file in that file's directory, or in the blob store that it links into.
    """
    outside_error = InputError(f"{source_label}: the external data {location!r} lies outside the model's directory")
    relative_path = PurePath(os.path.normpath(location))
    if relative_path.anchor or ".." in relative_path.parts:
        raise outside_error
    real_path = Path(os.path.realpath(owner_path.parent / location))
    if not real_path.is_relative_to(owner_path.parent.resolve()) and not _is_in_blob_store(owner_path, real_path):
        raise outside_error
    if not real_path.is_file():
        raise InputError(f"{source_label}: the external data {location!r} is missing")
    return real_path


def _is_in_blob_store(owner_path: Path, real_path: Path) -> bool:
    """Return True if `owner_path` is a symlink and `real_path` is in the directory of its target.

    If that directory is CACHE/REPOSITORY/blobs, as in the Hugging Face cache, anything under CACHE/blobs counts too.
    """
    if not owner_path.is_symlink():
        return False
    store_directory = (owner_path.parent / owner_path.readlink()).parent.resolve()
    if real_path.parent == store_directory:
        return True
    # CACHE/REPOSITORY/blobs may itself hold links into CACHE/blobs, which all repositories share.
    return store_directory.name == "blobs" and real_path.is_relative_to(store_directory.parent.parent / "blobs")


def map_tensor_data(tensor: onnx.TensorProto, owner_path: Path, source_label: str) -> Array | None:
    """Return the external data of `tensor` as a read-only memory-mapped array.

    Return None if it has no external data, is empty, has a type that numpy lacks (other than bfloat16), or has a
    misaligned offset or a length that does not fit. The location is relative to the file `owner_path`.
    """
    if not external_data_helper.uses_external_data(tensor):
        return None
    dtype, shape = to_numpy_dtype(tensor.data_type), tuple(tensor.dims)
    if dtype.name not in NUMPY_TYPES.values() and dtype.name != "bfloat16":
        return None
    real_path = resolve_location(_get_location(tensor), owner_path, source_label)
    info = external_data_helper.ExternalDataInfo(tensor)
    offset = info.offset or 0
    byte_count = math.prod(shape) * dtype.itemsize
    file_stat = real_path.stat()
    matches_length = info.length in (None, byte_count)
    is_within_file = offset + byte_count <= file_stat.st_size
    if not byte_count or offset % dtype.itemsize or not matches_length or not is_within_file:
        return None  # onnx reads it, or reports the error
    file_bytes = _map_file(real_path, file_stat.st_ino, file_stat.st_mtime_ns)
    return file_bytes[offset : offset + byte_count].view(dtype).reshape(shape)


@lru_cache(maxsize=1)
def _map_file(path: Path, *_version: int) -> Array:
    """Return the bytes of `path`, memory-mapped; `_version` only keys the cache.

    All tensors of a file share one mapping, since each mapping holds a file descriptor.
    """
    return np.asarray(np.memmap(path, np.uint8, "r"))


def embed_all_tensors(message: Any, owner_path: Path, source_label: str) -> None:
    """Load the external data of every tensor in the protobuf `message` into that tensor."""
    for tensor in iterate_tensors(message):
        embed_tensor(tensor, owner_path, source_label)


def embed_tensor(tensor: onnx.TensorProto, owner_path: Path, source_label: str) -> None:
    """Load the external data of `tensor`, if it has any, into the tensor."""
    if not external_data_helper.uses_external_data(tensor):
        return
    real_path = resolve_location(_get_location(tensor), owner_path, source_label)
    for entry in tensor.external_data:
        if entry.key == "location":
            entry.value = real_path.name  # onnx follows no link
    external_data_helper.load_external_data_for_tensor(tensor, str(real_path.parent))
