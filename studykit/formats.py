"""Number formats: their precision and range, and rounding to them."""

from collections.abc import Sequence
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .errors import resolve_choice
from .jit import compile_cached

Array = NDArray[Any]

_ML_DTYPE_PREFIXES = ("bfloat", "float8", "float6", "float4", "int2", "int4", "uint2", "uint4")
_NUMPY_DTYPE_NAMES = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"
DTYPES: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in _NUMPY_DTYPE_NAMES.split()},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in ml_dtypes.__all__ if name.startswith(_ML_DTYPE_PREFIXES)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_FLOAT_DTYPES = frozenset(dtype for name, dtype in DTYPES.items() if "float" in name)


class FloatFormat(NamedTuple):
    """The precision and range of a floating-point format."""

    eps: float  # the spacing at 1
    min_subnormal: float  # the smallest positive value
    min_normal: float  # the smallest normal value
    max_finite: float


class RoundingMode(StrEnum):
    """How a number that a format cannot represent is rounded."""

    NEAREST = "nearest"  # ties to even
    TIES_AWAY = "ties away"
    TOWARD_ZERO = "toward zero"


def parse_dtype(name: str) -> np.dtype:
    """Return the dtype called `name`; raise InputError, suggesting the closest name, if there is none."""
    return DTYPES[resolve_choice("dtype", name, DTYPES)]


def get_dtype_name(dtype: np.dtype) -> str:
    """Return `dtype.name` from a lookup table, which is microseconds faster than numpy's property."""
    return _DTYPE_NAMES.get(dtype) or dtype.name


def is_float(dtype: np.dtype) -> bool:
    """Return True if `dtype` is a floating-point type, including those of ml_dtypes, whose numpy kind is 'V'."""
    return dtype in _FLOAT_DTYPES


@cache
def get_float_format(dtype: DTypeLike) -> FloatFormat:
    """Return the precision and range of the floating-point `dtype`."""
    info = ml_dtypes.finfo(dtype)
    limits = info.eps, info.smallest_subnormal, info.smallest_normal, info.max
    return FloatFormat(*(float(limit) for limit in limits))


@cache
def get_integer_range(dtype: DTypeLike) -> tuple[int, int]:
    """Return the minimum and maximum values of the integer `dtype`."""
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


TF32_FORMAT = FloatFormat(2.0**-10, 2.0**-136, 2.0**-126, (2 - 2.0**-10) * 2.0**127)
BLOCK_INT8 = "block_int8"  # 8-bit integers that share a scale in blocks; its step is that at a block's largest element
_FORMATS_WITHOUT_DTYPE = {"tf32": TF32_FORMAT, BLOCK_INT8: TF32_FORMAT._replace(eps=2.0**-6)}
FORMATS = _FORMATS_WITHOUT_DTYPE | {name: get_float_format(dtype) for name, dtype in DTYPES.items() if is_float(dtype)}


def round_to_dtype(values: ArrayLike, dtype: DTypeLike) -> Array:
    """Convert `values` to `dtype` with a single rounding to nearest even, without overflow warnings."""
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype, copy=False)


_MIN_LOOKUP_SIZE = 2**12  # from this size, a table converts a narrow float several times faster than a cast


@cache
def _build_decoding_table(dtype: np.dtype) -> Array:
    """Return the float64 value of every bit pattern of the 8-bit or 16-bit float `dtype`, indexed by pattern."""
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float64)


@compile_cached(nogil=True)
def _decode_with_table(table: Array, codes: Array, out: Array) -> None:
    """Write `table[codes]` to `out`."""
    for i in range(codes.size):
        out[i] = table[codes[i]]


def widen_array(values: Array) -> Array:
    """Return `values` in a dtype that numpy can compute in: float64 for floats, else a native integer type.

    `values` itself, not a copy, is returned if it is float64 or has any other non-float numpy dtype.
    """
    if values.dtype.char == "d":
        return values
    if values.itemsize <= 2 and values.size >= _MIN_LOOKUP_SIZE and values.dtype in _FLOAT_DTYPES:
        out = np.empty(values.shape)
        codes = flatten_readonly(values.view(f"u{values.itemsize}"))
        _decode_with_table(_build_decoding_table(values.dtype), codes, out.reshape(-1))
        return out
    if values.dtype in _FLOAT_DTYPES:
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return values.astype(np.float64, copy=False)
    return values.astype(np.int8) if values.dtype.kind == "V" else values


@compile_cached(inline="always")
def compute_ulp(x: float, fmt: FloatFormat) -> float:
    """Return the spacing of the numbers of `fmt` at the magnitude of `x`, which is one ULP.

    It is at least `fmt.min_subnormal`. Beyond `fmt.max_finite`, it is the spacing at that value.
    """
    bits = np.float64(min(abs(x), fmt.max_finite)).view(np.int64)
    return max(np.int64(bits & 0x7FF0000000000000).view(np.float64) * fmt.eps, fmt.min_subnormal)


@compile_cached(inline="always", error_model="numpy")
def round_scalar(x: float, fmt: FloatFormat, truncate: bool = False) -> float:
    """Round `x` to `fmt`: toward zero if `truncate`, else to nearest even. Overflow gives an infinity.

    This is for compiled loops, which cannot call ml_dtypes. Tests check that the two agree.
    """
    ulp = compute_ulp(x, fmt)
    ulp_count = np.trunc(x / ulp) if truncate else np.rint(x / ulp)
    rounded = ulp_count * ulp
    return rounded if abs(rounded) <= fmt.max_finite else rounded * np.inf


@compile_cached(nogil=True, error_model="numpy")
def _round_array_kernel(values: Array, fmt: FloatFormat, truncate: bool, out: Array) -> None:
    """Write `round_scalar` of each of the flat `values` to `out`."""
    for i in range(values.size):
        out[i] = round_scalar(values[i], fmt, truncate)


@compile_cached(nogil=True)
def _ulp_array_kernel(values: Array, fmt: FloatFormat, out: Array) -> None:
    """Write one ULP of `fmt` at each of the flat `values` to `out`."""
    for i in range(values.size):
        out[i] = compute_ulp(values[i], fmt)


def compute_ulps(values: Array, fmt: FloatFormat) -> Array:
    """Return one ULP of `fmt` at each of the float64 `values`."""
    out = np.empty(np.shape(values))
    _ulp_array_kernel(flatten_readonly(values), fmt, out.reshape(-1))
    return out


def round_to_precision(values: Array, fmt: FloatFormat, rounding: RoundingMode = RoundingMode.NEAREST) -> Array:
    """Round the float64 `values` to the precision and range of `fmt` in the mode `rounding`; return float64."""
    if rounding is RoundingMode.TIES_AWAY:
        values = values + np.copysign(compute_ulps(values, fmt) / 2, values)
    out = np.empty(np.shape(values))
    _round_array_kernel(flatten_readonly(values), fmt, rounding is not RoundingMode.NEAREST, out.reshape(-1))
    return out


def compute_abs_difference(a: Array, b: Array) -> Array:
    """Return |a − b| in float64. Two NaNs or equal infinities give 0; any other non-finite pair gives infinity."""
    with np.errstate(invalid="ignore"):
        distance = np.abs(np.subtract(a, b, dtype=np.float64))
    if distance.max(initial=0) < np.inf:
        return distance
    distance = np.where(np.isnan(distance), np.inf, distance)
    return np.where(compare_equal(a, b), 0, distance)


def compare_equal(a: Array, b: Array) -> Array:
    """Return the element-wise equality mask of `a` and `b`, with NaN equal to NaN."""
    a, b = widen_array(np.asarray(a)), widen_array(np.asarray(b))
    return (a == b) | ((a != a) & (b != b))


def are_tensors_equal(first: Sequence[Array], second: Sequence[Array]) -> bool:
    """Return True if the tensors in `first` and `second` have the same shapes and values, with NaN equal to NaN."""
    if [a.shape for a in first] != [b.shape for b in second]:
        return False
    return all(compare_equal(a, b).all() for a, b in zip(first, second, strict=True))


def flatten_readonly(values: ArrayLike) -> Array:
    """Return `values` as a contiguous read-only vector, the one array type that each kernel is compiled for."""
    vector = np.asarray(values).ravel()
    vector.setflags(write=False)
    return vector
