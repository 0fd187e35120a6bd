"""Read raw dumps: files that hold only a tensor's little-endian bytes, as qnn-net-run and trtexec write them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from ...errors import InputError, check_file, check_size
from ...formats import DTYPES, FORMATS, Array, get_dtype_name, is_float
from .array_loader import MAX_ARRAY_FILE_BYTES, ArrayEntry

RAW_SUFFIXES = (".raw", ".bin", ".dat")
_TRTEXEC_STEM = re.compile(r"(?P<name>.+)\.(?:input|output)\.(?P<shape>[\d.]*)\.(?P<dtype>[a-z]\w*)", re.IGNORECASE)
_TRTEXEC_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}
_QNN_NATIVE_SUFFIX = "_native"  # qnn-net-run --use_native_output_files; without that option it writes float32
_CONTAINER_SIGNATURES = (b"PK\x03\x04", b"\x93NUMPY")  # a zip file, as torch.save writes one, and an .npy file
_MIN_SAMPLE_COUNT = 8  # float32 words; in fewer, the halves of 16-bit numbers can show float32's pattern by chance
_MIN_SHARE_DIFFERENCE = 1 / 4  # midway between that of 16-bit numbers, 0, and that of the halves of float32, 1/2


@dataclass(frozen=True)
class RawDump(ArrayEntry):
    """An entry whose `load_array` returns bytes. `decode_dump` gives them their type."""

    shape: tuple[int, ...] | None = None  # if the file's name has it
    dtype: np.dtype | None = None  # likewise
    is_native: bool = False  # whether the file's name says that it has the model's type


def open_raw_dump(path: Path) -> RawDump:
    """Return a lazily read entry for the raw dump `path`, with the fields that its file name gives.

    A trtexec file name gives the tensor's name, shape and dtype. A stem that ends in `_QNN_NATIVE_SUFFIX` gives the
    name and sets `is_native`.
    """
    check_file(path, MAX_ARRAY_FILE_BYTES)

    def read_bytes() -> Array:
        """Return the bytes of `path`; raise `InputError` if it is a zip or .npy file."""
        data = np.fromfile(path, np.uint8)
        if data[:8].tobytes().startswith(_CONTAINER_SIGNATURES):
            raise InputError(f"{path}: a zip or .npy file, and not a raw dump; give it its own suffix")
        return data

    if match := _TRTEXEC_STEM.fullmatch(path.stem):
        dtype_name = _TRTEXEC_DTYPES.get(match["dtype"].lower(), match["dtype"].lower())
        shape = tuple(int(length) for length in match["shape"].split(".") if length)
        return RawDump(match["name"], str(path), read_bytes, shape=shape, dtype=DTYPES.get(dtype_name))
    is_native = path.stem.lower().endswith(_QNN_NATIVE_SUFFIX)
    name = path.stem[: -len(_QNN_NATIVE_SUFFIX)] if is_native else ""
    return RawDump(name, str(path), read_bytes, is_native=is_native)


def decode_dump(dump: RawDump, model_dtype: np.dtype | None, element_count: int | None) -> Array:
    """Return the elements of `dump`, in the shape that its name has, or else flat.

    `element_count` is what the model needs, or None if an axis is dynamic. The type is the one in the file's name,
    or `model_dtype`, or float32 if only that gives a float tensor `element_count` elements. Raise `InputError` if the
    type is unknown, ambiguous or under 8 bits, or if the byte count does not fit.
    """
    data, dtype = dump.load_array(), dump.dtype or model_dtype
    if dtype is None:
        raise InputError(f"{dump.source_label}: a raw dump has no type, and the model declares none for it")
    if _count_bits(dtype) < 8:
        raise InputError(f"{dump.source_label}: a raw dump of {dtype.name} may be packed or not; save it as a .pb file")
    if dump.shape is not None:
        element_count = math.prod(dump.shape)
    if dump.dtype is None and not dump.is_native and is_float(dtype):
        dtype = _choose_float_dtype(dump, data, dtype, element_count)

    if data.size % dtype.itemsize or element_count not in (None, data.size // dtype.itemsize):
        required = f"a multiple of {dtype.itemsize}" if element_count is None else f"{element_count * dtype.itemsize:,}"
        raise InputError(
            f"{dump.source_label}: it has {data.size:,} bytes, and this {dtype.name} tensor needs {required}"
        )
    check_size(dump.source_label, [data.size // dtype.itemsize])
    return data.view(dtype).reshape(-1 if dump.shape is None else dump.shape)


def _count_bits(dtype: np.dtype) -> int:
    """Return the number of bits in one element of `dtype`."""
    if dtype.kind != "V":
        return 8 * dtype.itemsize
    return int((ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)).bits)


def _choose_float_dtype(dump: RawDump, data: Array, model_dtype: np.dtype, element_count: int | None) -> np.dtype:
    """Return float32 if `data` has the size of `element_count` float32 values, otherwise `model_dtype`.

    If `element_count` is None, return `model_dtype`, or raise `InputError` if that has 16 bits and `data` resembles
    float32.
    """
    float32 = DTYPES["float32"]
    if element_count is not None:
        return float32 if data.size == element_count * float32.itemsize else model_dtype
    if model_dtype.itemsize == 2 and _resembles_float32(data, model_dtype):
        raise InputError(
            f"{dump.source_label}: it may hold float32 in place of the model's {model_dtype.name}, "
            "and a dynamic axis hides that. "
            f"Save it as an .npy file, or end its name in {_QNN_NATIVE_SUFFIX}.raw if it is {model_dtype.name}"
        )
    return model_dtype


def _resembles_float32(data: Array, dtype: np.dtype) -> bool:
    """Return True if the bytes `data` are more likely float32 values than values of the 16-bit `dtype`.

    Each 4-byte word is split into halves. If the low bits that widening from `dtype` would clear are zero in every low
    half, the result is whether any high half has them set. Otherwise the high halves must have an exponent of ordinary
    size more often than the low halves, by over `_MIN_SHARE_DIFFERENCE`. Return False unless `data` is a whole number
    of at least `_MIN_SAMPLE_COUNT` words.
    """
    if data.size % 4 or data.size < 4 * _MIN_SAMPLE_COUNT:
        return False
    low_halves, high_halves = data.view(np.uint16).reshape(-1, 2).T
    widened_mask = round(FORMATS[get_dtype_name(dtype)].eps / FORMATS["float32"].eps) - 1
    if not (low_halves & widened_mask).any():
        return bool((high_halves & widened_mask).any())
    # Bits 14 and 13 lead the exponent. Numbers of ordinary size have 01 or 10 there, and random bits half of the time.
    is_nonzero = high_halves != 0
    low_share, high_share = (
        np.isin(halves[is_nonzero] >> 13 & 3, (1, 2)).mean() for halves in (low_halves, high_halves)
    )
    return bool(high_share - low_share > _MIN_SHARE_DIFFERENCE)
