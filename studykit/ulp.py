"""Distances between numbers, in units in the last place (ULP)."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from .errors import InputError
from .formats import (
    DTYPES,
    Array,
    FloatFormat,
    compute_ulp,
    get_float_format,
    is_float,
    round_scalar,
    round_to_dtype,
    widen_array,
)
from .jit import compile_cached

ATTENTION_MASK_THRESHOLD = 1e30  # attention masks use magnitudes beyond this for irrelevant positions
_MIN_PARALLEL_SIZE = 2**20  # the element count from which threads are faster


def ulp_distance(a: ArrayLike, b: ArrayLike) -> Array:
    """Count the representable steps between `a` and `b`, element by element.

    +0 and −0 are 0 apart, and steps count through zero. Two NaNs are 0 apart, and so are equal infinities.
    Any other pair with a NaN or an infinity gets the result type's maximum. Integers give their absolute
    difference.

    Args:
        a: An array or a scalar in a float or integer format.
        b: An array or a scalar in the same format, broadcastable with `a`.

    Returns:
        The distances, as unsigned integers as wide as the format; a scalar if both arguments are scalars.

    Raises:
        InputError: If `a` and `b` have different formats, or theirs is not a supported number format.
    """
    a, b = _to_native_byte_order(a), _to_native_byte_order(b)
    if a.dtype != b.dtype:
        raise InputError(f"mixed formats {a.dtype} and {b.dtype}: round one side to the other's first")
    if a.shape != b.shape:
        a, b = np.broadcast_arrays(a, b)
    layout = _get_bit_layout(a.dtype)
    out = np.empty(a.shape, layout.dtype)
    _run_kernel(_distance_kernel, a.ravel().view(layout.dtype), b.ravel().view(layout.dtype), layout, out)
    return out if out.ndim else out[()]


def ulp_error(actual: ArrayLike, exact: ArrayLike) -> Array:
    """Return `actual − exact` in ULP of the format of `actual`, taken in the binade of `exact`.

    A correctly rounded result is within ±0.5. Two NaNs, equal infinities, and an infinity that `exact`
    rounds to, give 0. Any other pair with a NaN or an infinity gives an infinity, never NaN.

    Args:
        actual: The computed array or scalar, in a floating-point format.
        exact: The reference values, broadcastable with `actual`. They are converted to float64.

    Returns:
        The signed errors in float64; a scalar if both arguments are scalars.

    Raises:
        InputError: If `actual` is not in a floating-point format.
    """
    actual, exact = _to_native_byte_order(actual), round_to_dtype(exact, np.float64)
    if not is_float(actual.dtype):
        raise InputError(f"ulp_error needs a floating-point format, not {actual.dtype}; use ulp_distance")
    fmt = get_float_format(actual.dtype)
    if actual.itemsize < 4:
        actual = _decode_to_float32(actual)
    if actual.shape != exact.shape:
        actual, exact = np.broadcast_arrays(actual, exact)
    out = np.empty(actual.shape)
    _run_kernel(_error_kernel, actual.ravel(), exact.ravel(), fmt, out)
    return out if out.ndim else out[()]


def _to_native_byte_order(values: ArrayLike) -> Array:
    """Return `values` as an array in the host's byte order."""
    array = np.asarray(values)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


@cache
def _build_float32_table(dtype: np.dtype) -> Array:
    """Return the float32 value of every bit pattern of the narrow float `dtype`, indexed by pattern."""
    return round_to_dtype(np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype), np.float32)


def _decode_to_float32(narrow_values: Array) -> Array:
    """Convert the 8-bit or 16-bit floats `narrow_values` to float32 with a lookup table."""
    out = np.empty(narrow_values.shape, np.float32)
    bits = narrow_values.ravel().view(f"u{narrow_values.itemsize}")
    _run_kernel(_lookup_kernel, bits, bits, _build_float32_table(narrow_values.dtype), out)
    return out


@cache
def _get_bit_layout(dtype: np.dtype) -> Array:
    """Return the masks and codes that `_distance_kernel` needs to order the bit patterns of `dtype`.

    They are the sign bit, the magnitude mask, the bit to flip in a signed integer, the codes of the largest
    finite value and of infinity, and whether −0 encodes NaN. Raise InputError if `dtype` is not in DTYPES.
    """
    if dtype not in DTYPES.values():
        raise InputError(f"{dtype} is not a number format")
    unsigned_dtype = np.dtype(f"u{dtype.itemsize}")

    def encode_value(value: float) -> int:
        """Return the bit pattern of `value` in the dtype, as an integer."""
        return int(round_to_dtype(value, dtype).view(unsigned_dtype))

    if not is_float(dtype):
        bits = 8 if dtype.kind == "b" else ml_dtypes.iinfo(dtype).bits
        mask = 2**bits - 1
        sign_flip = 2 ** (bits - 1) if dtype.name.startswith("int") else 0
        return np.array([0, mask, sign_flip, mask, mask, 0], unsigned_dtype)
    info = ml_dtypes.finfo(dtype)
    sign = 2 ** (info.bits - 1) if float(info.min) < 0 else 0
    max_finite_code = encode_value(float(info.max))
    infinity_code = encode_value(np.inf) if np.isinf(widen_array(round_to_dtype(np.inf, dtype))) else max_finite_code
    nan_at_minus_zero = sign and np.isnan(widen_array(np.array(sign, unsigned_dtype).view(dtype)))
    return np.array(
        [sign, (sign or 2**info.bits) - 1, 0, max_finite_code, infinity_code, nan_at_minus_zero], unsigned_dtype
    )


@compile_cached(nogil=True)
def _distance_kernel(a: Array, b: Array, layout: Array, out: Array) -> None:
    """Write the ULP distance between the bit patterns `a` and `b`, described by `layout`, to `out`."""
    unsigned_type = out.dtype.type  # numba widens to 64 bits unless told not to, which costs the vector lanes
    sign = layout[0]
    mask = layout[1]
    sign_flip = layout[2]
    max_finite_code = layout[3]
    infinity_code = layout[4]
    nan_at_minus_zero = layout[5] != 0
    for i in range(out.size):
        x, y = a[i], b[i]
        magnitude_x = unsigned_type((x & mask) ^ sign_flip)
        magnitude_y = unsigned_type((y & mask) ^ sign_flip)
        nan_x = (magnitude_x > infinity_code) | (nan_at_minus_zero & (x == sign))
        nan_y = (magnitude_y > infinity_code) | (nan_at_minus_zero & (y == sign))
        max_magnitude = max(magnitude_x, magnitude_y)
        distance = (
            unsigned_type(magnitude_x + magnitude_y)
            if unsigned_type((x ^ y) & sign)
            else unsigned_type(max_magnitude - min(magnitude_x, magnitude_y))
        )
        non_finite_result = unsigned_type(0) if (nan_x & nan_y) | (x == y) else unsigned_type(-1)
        out[i] = non_finite_result if nan_x | nan_y | (max_magnitude > max_finite_code) else distance


@compile_cached(nogil=True, error_model="numpy")
def _error_kernel(actual: Array, exact: Array, fmt: FloatFormat, out: Array) -> None:
    """Write `actual − exact` in ULP of `fmt` to `out`, treating non-finite values as `ulp_error` documents."""
    all_finite = True
    for i in range(out.size):
        error = (actual[i] - exact[i]) / compute_ulp(exact[i], fmt)
        all_finite &= abs(error) < np.inf
        out[i] = error
    if all_finite:
        return
    for i in range(out.size):
        a, e = np.float64(actual[i]), exact[i]
        scaled_difference = a / compute_ulp(e, fmt) - e / compute_ulp(e, fmt)  # a − e itself can overflow float64
        is_correctly_rounded = (a == round_scalar(e, fmt, False)) | ((a != a) & (e != e))
        non_finite_result = (
            0.0 if is_correctly_rounded else (scaled_difference if scaled_difference == scaled_difference else np.inf)
        )
        out[i] = out[i] if abs(out[i]) < np.inf else non_finite_result


@compile_cached(nogil=True)
def _lookup_kernel(bits: Array, _: Array, table: Array, out: Array) -> None:
    """Write `table[bits]` to `out`. The second parameter is unused; it matches the signature of the other kernels."""
    for i in range(out.size):
        out[i] = table[bits[i]]


def _run_kernel(kernel: Callable[..., None], a: Array, b: Array, constants: Any, out: Array) -> None:
    """Call `kernel(a, b, constants, out)`; from `_MIN_PARALLEL_SIZE` elements, on slices in up to 8 threads."""
    out = out.ravel()
    if out.size < _MIN_PARALLEL_SIZE:
        kernel(a, b, constants, out)
        return
    thread_count = min(os.cpu_count() or 1, 8)
    with ThreadPoolExecutor(thread_count) as pool:
        parts = [np.array_split(vector, thread_count) for vector in (a, b, out)]
        list(pool.map(lambda x, y, z: kernel(x, y, constants, z), *parts))


def compute_relative_error(actual: Array, exact: Array) -> float:
    """Return the RMS of `actual − exact` divided by the RMS of `exact`.

    Elements beyond ATTENTION_MASK_THRESHOLD are excluded, since attention masks put such values in irrelevant
    positions. The result is infinite if the error is NaN, or is nonzero while `exact` is all zero. Elements where
    `exact` is NaN are excluded too, and the result is 0 if none remain.
    """
    actual, exact = widen_array(actual).ravel(), widen_array(exact).ravel()
    exact_norm_squared = float(exact @ exact)
    if not exact_norm_squared < ATTENTION_MASK_THRESHOLD**2:
        is_unmasked = np.abs(exact) < ATTENTION_MASK_THRESHOLD
        actual, exact = actual[is_unmasked], exact[is_unmasked]
        exact_norm_squared = float(exact @ exact)
    squared_error = float((actual - exact) @ (actual - exact))
    if not squared_error:
        return 0.0
    if not exact_norm_squared or squared_error != squared_error:
        return float("inf")
    return (squared_error / exact_norm_squared) ** 0.5
