"""Coerce user-supplied arrays to the model's declared types and shapes, where that is unambiguous."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ...errors import InputError
from ...formats import DTYPES, Array, is_float, round_to_dtype, widen_array
from .array_binding import Role
from .load_warnings import LoadWarnings
from .model_loader import Dimensions

_NUMERIC_DTYPES = frozenset(DTYPES.values())


@dataclass(frozen=True)
class BindingTarget:
    """The model input or output that an array is bound to."""

    role: Role
    name: str
    source_label: str  # the array's file, for messages
    case_name: str
    load_warnings: LoadWarnings

    def make_error(self, problem: str) -> InputError:
        """Return an `InputError` stating that the array bound to this target has `problem`."""
        return InputError(f"{self.source_label}: {self.role} {self.name!r} {problem}")

    def add_warning(self, change: str) -> None:
        """Record a warning that the array bound to this target underwent `change`."""
        self.load_warnings.add(f"{self.case_name}: the {self.role} {self.name!r} {change}.")


def coerce_dtype(array: Array, expected_dtype: np.dtype | None, target: BindingTarget) -> Array:
    """Return `array` converted to `expected_dtype` (None if undeclared), or raise `InputError`.

    Only a float input may be rounded; everything else must convert exactly. A conversion records a warning on `target`.
    Raw bytes are reinterpreted, and the byte order becomes native.
    """
    if array.dtype.type is np.void:
        return _reinterpret_raw_bytes(array, expected_dtype, target)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if expected_dtype is None or array.dtype == expected_dtype:
        return array

    mismatch = f"has dtype {array.dtype.name}, but the model declares {expected_dtype.name}"
    if array.dtype not in _NUMERIC_DTYPES or expected_dtype not in _NUMERIC_DTYPES:
        raise target.make_error(mismatch)
    if _may_hold_bit_patterns(array.dtype, expected_dtype):
        raise target.make_error(
            f"{mismatch}; it may hold bits or values, so save it as {expected_dtype.name} or as a wider float"
        )

    values = widen_array(array)
    converted = round_to_dtype(values, expected_dtype)
    if _are_values_equal(values, widen_array(converted)):
        target.add_warning(f"was converted exactly from {array.dtype.name} to {expected_dtype.name}")
        return converted
    if target.role == "output" or not is_float(array.dtype) or not is_float(expected_dtype):
        raise target.make_error(f"{mismatch}, which cannot hold its values exactly")
    if _has_overflowed(values, converted):
        raise target.make_error(f"{mismatch}, whose range is too small for its values")
    target.add_warning(f"was rounded from {array.dtype.name} to {expected_dtype.name}")
    return converted


def _reinterpret_raw_bytes(array: Array, expected_dtype: np.dtype | None, target: BindingTarget) -> Array:
    """Return the void-typed `array` viewed as `expected_dtype`, or raise `InputError` if they are incompatible.

    numpy saves bfloat16 and most narrower types as untyped bytes, so only the model identifies the type. A one-byte
    type records a warning on `target`.
    """
    problem = f"holds raw {array.itemsize}-byte values, which is how numpy saves bfloat16, float8 and int4"
    if array.dtype.names:
        raise target.make_error("holds records, not numbers")
    if expected_dtype is None:
        raise target.make_error(f"{problem}, and the model does not declare its type")
    is_saved_as_void = expected_dtype.kind == "V"
    if not is_saved_as_void or expected_dtype.itemsize != array.itemsize:
        raise target.make_error(f"{problem}, but the model declares {expected_dtype.name}")
    if array.itemsize == 1:  # bfloat16 is the only nameless type of two bytes, while many have one
        type_info = ml_dtypes.finfo(expected_dtype) if is_float(expected_dtype) else ml_dtypes.iinfo(expected_dtype)
        bit_count = type_info.bits
        if array.view(np.uint8).max(initial=0) >= 2**bit_count:
            raise target.make_error(f"holds raw bytes that use more than the {bit_count} bits of {expected_dtype.name}")
        target.add_warning(
            f"holds raw bytes whose type the file does not name; they were read as {expected_dtype.name}"
        )
    return array.view(expected_dtype)


def _may_hold_bit_patterns(actual_dtype: np.dtype, expected_dtype: np.dtype) -> bool:
    """Return True if `actual_dtype` is an integer type with the item size of the float type `expected_dtype`.

    Programs that lack a float type store its bits in such an integer. Signed integers do not count for float32 or
    float64.
    """
    if not is_float(expected_dtype) or actual_dtype.itemsize != expected_dtype.itemsize:
        return False
    is_standard_float = expected_dtype in (DTYPES["float32"], DTYPES["float64"])
    return actual_dtype.kind == "u" or (actual_dtype.kind == "i" and not is_standard_float)


def _are_values_equal(first: Array, second: Array) -> bool:
    """Return True if `first` and `second`, which may differ in dtype, hold exactly the same values.

    A direct comparison would round large integers, and a round trip alone would miss a wrapped sign.
    """
    round_tripped = round_to_dtype(second, first.dtype)
    same_signs = np.array_equal(first < 0, second < 0)
    same_nans = np.array_equal(np.isnan(first), np.isnan(second))
    return same_signs and same_nans and np.array_equal(first, round_tripped, equal_nan=True)


def _has_overflowed(values: Array, converted: Array) -> bool:
    """Return True if an element is finite in only one of `values` and `converted`, or is far out of range.

    Far out of range means a finite magnitude over twice the largest finite value of `converted.dtype`. This detects
    types that saturate instead of giving an infinity; saturation of a smaller value counts as rounding.
    """
    if not np.array_equal(np.isfinite(values), np.isfinite(converted)):
        return True
    # The types without an infinity or a NaN saturate instead. Below twice the largest value, that is rounding.
    max_finite = float(ml_dtypes.finfo(converted.dtype).max)
    return bool(np.any(np.isfinite(values) & (np.abs(values) / 2 > max_finite)))


def coerce_input_shape(
    array: Array, expected_dims: Dimensions | None, symbol_sizes: dict[str, int], target: BindingTarget
) -> Array:
    """Return `array` in the shape `expected_dims`, adding a batch axis or unflattening it if needed.

    `symbol_sizes` holds the sizes of symbolic dimensions, which inputs share, and is updated in place. If
    `expected_dims` is None, `array` is unchanged. A reshape records a warning on `target`; a mismatch raises
    `InputError`.
    """
    if expected_dims is None:
        return array
    resolved_dims = [symbol_sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in expected_dims]
    if _matches_dims(array.shape, resolved_dims):
        reshaped = array
    elif _matches_dims((1, *array.shape), resolved_dims):
        reshaped = _add_batch_axis(array, target)
    elif array.ndim == 1 and (shape := _infer_unique_shape(array.size, resolved_dims)) is not None:
        reshaped = _unflatten_array(array, shape, target)
    else:
        display_dims = [dim if dim != "" else "?" for dim in resolved_dims]
        raise target.make_error(f"has shape {list(array.shape)}, but the model needs {display_dims}")
    for dim, length in zip(resolved_dims, reshaped.shape, strict=True):
        if isinstance(dim, str) and dim:
            symbol_sizes[dim] = length
    return reshaped


def _matches_dims(shape: tuple[int, ...], expected_dims: Dimensions) -> bool:
    """Return True if `shape` matches `expected_dims`, with equal lengths for equal symbols.

    The symbol "" matches any length.
    """
    if len(shape) != len(expected_dims):
        return False
    symbol_sizes: dict[str, int] = {}
    for length, dim in zip(shape, expected_dims, strict=True):
        if dim == "":
            continue
        expected_length = dim if isinstance(dim, int) else symbol_sizes.setdefault(dim, length)
        if length != expected_length:
            return False
    return True


def _infer_unique_shape(size: int, expected_dims: Dimensions) -> tuple[int, ...] | None:
    """Return the shape with `size` elements that matches `expected_dims`, or None unless exactly one does.

    The result is always None if `expected_dims` has several symbolic axes or an axis of length 0.
    """
    fixed_dims = [dim for dim in expected_dims if isinstance(dim, int)]
    if len(expected_dims) - len(fixed_dims) > 1 or 0 in fixed_dims:
        return None
    free_length = size // math.prod(fixed_dims)
    shape = tuple(dim if isinstance(dim, int) else free_length for dim in expected_dims)
    return shape if math.prod(shape) == size else None


def restore_output_shape(array: Array, shape: tuple[int, ...], has_unit_batch: bool, target: BindingTarget) -> Array:
    """Return `array` in `shape` if it only lacks a leading axis of 1 or was flattened; otherwise unchanged.

    Any other difference comes from the device, and is reported when the output is judged. The leading axis is added
    only with `has_unit_batch`, which says that an input has one. A reshape records a warning on `target`.
    """
    if array.shape == shape:
        return array
    if has_unit_batch and (1, *array.shape) == shape:
        return _add_batch_axis(array, target)
    if array.ndim == 1 and array.size == math.prod(shape):
        return _unflatten_array(array, shape, target)
    return array


def _add_batch_axis(array: Array, target: BindingTarget) -> Array:
    """Return `array` with a leading axis of length 1, and record a warning on `target`."""
    target.add_warning("was given a batch axis of 1")
    return array[np.newaxis]


def _unflatten_array(array: Array, shape: tuple[int, ...], target: BindingTarget) -> Array:
    """Return the flat `array` reshaped to `shape`, and record a warning on `target`."""
    target.add_warning(f"is flat, and was given the shape {list(shape)} in row-major order")
    return array.reshape(shape)
