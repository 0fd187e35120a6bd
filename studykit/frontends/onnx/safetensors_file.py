"""Read the tensors of a safetensors file: an 8-byte length, a JSON header of that length, and the tensors' bytes."""

import math
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper
from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError

from ...errors import InputError, check_file, check_size
from ...formats import DTYPES, Array
from .array_loader import MAX_ARRAY_FILE_BYTES, ArrayEntry

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_PACKED_FLOAT4 = "F4"  # two elements in each byte, the first in the low bits, as in ONNX
_DTYPE_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    _PACKED_FLOAT4: "float4_e2m1fn",
}


class _TensorHeader(BaseModel):
    """The entry of one tensor in a safetensors header."""

    dtype: str
    shape: list[NonNegativeInt] = Field(max_length=64)  # numpy's largest rank
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


_HEADER = TypeAdapter(dict[str, _TensorHeader | dict[str, str] | None])  # the second is the entry __metadata__


def read_safetensors(path: Path) -> list[ArrayEntry]:
    """Return an entry for each tensor in the file `path`. A tensor's bytes are read when its entry is.

    Raise `InputError` if the header is invalid or the file is too large.
    """
    check_file(path, MAX_ARRAY_FILE_BYTES)
    corrupt_file_error = InputError(f"{path}: not a usable .safetensors file: it is damaged or of another kind")
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if header_size > _MAX_HEADER_BYTES:
            raise corrupt_file_error
        try:
            header = _HEADER.validate_json(file.read(header_size))
        except ValidationError:
            raise corrupt_file_error from None
    data_start = _LENGTH_BYTES + header_size
    return [
        ArrayEntry(name, str(path), partial(_read_tensor, path, name, tensor, data_start))
        for name, tensor in header.items()
        if isinstance(tensor, _TensorHeader)
    ]


def _read_tensor(path: Path, name: str, tensor: _TensorHeader, data_start: int) -> Array:
    """Read the tensor `name` from `path`; the offsets in its header `tensor` count from `data_start`.

    Raise `InputError` if its type is unsupported, it is too large, or its offsets do not fit.
    """
    description = f"{path}: {name!r}"
    if tensor.dtype not in _DTYPE_NAMES:
        raise InputError(f"{description} has the unsupported type {tensor.dtype[:20]!r}")
    check_size(description, [max(length, 1) for length in tensor.shape])
    dtype, element_count = DTYPES[_DTYPE_NAMES[tensor.dtype]], math.prod(tensor.shape)
    is_packed = tensor.dtype == _PACKED_FLOAT4
    byte_count = (element_count + 1) // 2 if is_packed else element_count * dtype.itemsize
    start, end = tensor.data_offsets
    if end - start != byte_count or data_start + end > path.stat().st_size:
        raise InputError(f"{description} needs {byte_count:,} bytes, which the file lacks; is it truncated?")
    data = np.fromfile(path, np.uint8, byte_count, offset=data_start + start)
    if is_packed:
        packed = TensorProto(data_type=TensorProto.FLOAT4E2M1, dims=tensor.shape, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)
    return data.view(dtype).reshape(tensor.shape)
