"""Read .npy, .npz and .pb files, with a precise error for each kind of unusable file."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ...errors import MAX_ELEMENTS, MAX_TENSOR_BYTES, InputError, check_file, check_size
from ...formats import DTYPES, Array
from . import external_data

MAX_ARRAY_FILE_BYTES = 4 * MAX_TENSOR_BYTES  # numpy's files lack protobuf's limit, and an .npz holds several tensors
_HEADER_BYTES = 1024  # more than the header of any array of numbers
# numpy writes this code for float8_e5m2, alone among the narrow types, and then cannot read it back.
_E5M2_DESCRIPTOR = b"'descr': '<f1'"
_RAW_BYTE_DESCRIPTOR = b"'descr': '|V1'"
_CORRUPT_FILE_ERRORS = (
    ValueError,
    EOFError,
    SyntaxError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class ArrayEntry:
    """One user-supplied array, loaded only if the model needs it."""

    name: str  # empty if it has none
    source_label: str  # for messages
    load_array: Callable[[], Array]
    runner: str = ""  # what computed it, where one file holds the outputs of several runtimes

    @classmethod
    def from_array(cls, name: str, source_label: str, array: Array) -> "ArrayEntry":
        """Return an entry for `array`, which is already in memory."""
        return cls(name, source_label, lambda: array)


def read_npy_or_pb(path: Path) -> ArrayEntry:
    """Return the entry for the single array in the .npy or .pb file `path`.

    Raise `InputError` if the file is unreadable, invalid or too large.
    """
    if path.suffix.lower() == ".pb":
        return _read_tensor_proto(path)
    check_file(path, MAX_ARRAY_FILE_BYTES)
    with translate_read_errors(path, ".npy"), path.open("rb") as stream:
        return ArrayEntry.from_array("", str(path), read_npy(stream, str(path)))


def read_npz_entries(path: Path) -> list[ArrayEntry]:
    """Return a lazily loaded entry for each array in the .npz file `path`.

    Raise `InputError` if the file is unreadable, invalid or too large.
    """
    check_file(path, MAX_ARRAY_FILE_BYTES)
    with translate_read_errors(path, ".npz"), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    return [
        ArrayEntry(member.removesuffix(".npy"), str(path), partial(_read_npz_member, path, member))
        for member in members
    ]


def _read_npz_member(path: Path, member: str) -> Array:
    """Return the array stored as `member` in the .npz file `path`."""
    with translate_read_errors(path, ".npz"), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        return read_npy(stream, f"{path}: {member.removesuffix('.npy')!r}")


@contextmanager
def translate_read_errors(path: Path, file_type: str) -> Iterator[None]:
    """Convert `OSError` and `_CORRUPT_FILE_ERRORS` in the `with` block to an `InputError` about `path`.

    `file_type` names the expected format in the message.
    """
    try:
        yield
    except InputError:
        raise
    except PermissionError:
        raise InputError(f"{path}: no permission to read it") from None
    except (*_CORRUPT_FILE_ERRORS, OSError):
        raise InputError(f"{path}: not a usable {file_type} file: it is damaged or of another kind") from None


def read_npy(stream: IO[bytes], description: str) -> Array:
    """Read one numeric array in .npy format from the start of the seekable `stream`.

    Before allocating, raise `InputError`, citing `description`, for Python objects, oversized items or too many
    elements.
    """
    header = stream.read(_HEADER_BYTES).partition(b"\n")[0]
    stream.seek(0)
    is_e5m2 = _E5M2_DESCRIPTOR in header
    if is_e5m2:
        content = stream.read(_HEADER_BYTES + MAX_ELEMENTS)
        stream = io.BytesIO(content.replace(_E5M2_DESCRIPTOR, _RAW_BYTE_DESCRIPTOR, 1))

    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    if dtype.hasobject:
        raise InputError(f"{description} holds Python objects, which are never loaded; save plain arrays")
    if dtype.itemsize > np.dtype(np.complex128).itemsize:
        raise InputError(f"{description} holds text or records, not numbers")
    check_size(description, shape)

    stream.seek(0)
    array = np.lib.format.read_array(stream, allow_pickle=False)
    return array.view(DTYPES["float8_e5m2"]) if is_e5m2 else array


def _read_tensor_proto(path: Path) -> ArrayEntry:
    """Return the entry for the ONNX TensorProto file `path`, including any external data.

    Raise `InputError` if the file is unreadable, invalid or too large.
    """
    check_file(path, MAX_TENSOR_BYTES)
    try:
        tensor = onnx.load_tensor(path, format="protobuf")
        check_size(f"{path}: {tensor.name!r}", tensor.dims)
        external_data.embed_tensor(tensor, path, str(path))
        return ArrayEntry.from_array(tensor.name, str(path), numpy_helper.to_array(tensor))
    except InputError:
        raise
    except PermissionError:
        raise InputError(f"{path}: no permission to read it") from None
    except (DecodeError, ValueError, TypeError, KeyError, onnx.checker.ValidationError):
        raise InputError(f"{path}: not an ONNX tensor, or truncated") from None
