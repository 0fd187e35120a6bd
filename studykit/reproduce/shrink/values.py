"""Simplify a case's values: ones and zeros where they do not matter, and few digits where they do."""

from collections.abc import Iterator

import numpy as np

from ...formats import Array, is_float, round_to_dtype, widen_array
from .state import ShrinkState, replace_tensors

_MAX_CHUNK_COUNT = 32  # smaller tensors are simplified element by element, larger ones in this many chunks
_SIGNIFICANT_DIGIT_COUNTS = (1, 2, 3, 4)  # with more, a number is no simpler than it was


def simplify_values(state: ShrinkState) -> None:
    """Replace the values in the case of `state` by ones, zeros or numbers with fewer digits, where it still fails.

    Text tensors and int64 constants, which hold axes and shapes, are not changed.
    """
    for name, x in state.case.tensors.items():
        if x.size and x.dtype.kind not in "OSU" and not (x.dtype == np.int64 and name in state.case.constants):
            _simplify_elements(state, name, np.arange(x.size), is_whole_tensor=True)


def _simplify_elements(state: ShrinkState, name: str, flat_indices: Array, is_whole_tensor: bool = False) -> None:
    """Try simpler values at `flat_indices` of the tensor `name`, then recurse into each half of those indices.

    Ones and zeros are always tried; fewer digits only for a single element or if `is_whole_tensor` is true. It does not
    recurse if one repeated value was accepted, a replacement changes nothing, or `state` has timed out. Nor does it if
    `flat_indices` is one element or at most 1/`_MAX_CHUNK_COUNT` of the tensor, or the tensor has more than
    `_MAX_CHUNK_COUNT`² elements.
    """
    x = state.case.tensors[name]
    constants_only = not is_whole_tensor and flat_indices.size > 1
    for simpler_values in _generate_simpler_values(x.ravel()[flat_indices], constants_only):
        candidate = x.copy().ravel()
        candidate[flat_indices] = simpler_values
        if candidate.tobytes() == x.tobytes():
            return
        if state.try_candidate(replace_tensors(state.case, {name: candidate.reshape(x.shape)})):
            if np.unique(widen_array(simpler_values)).size == 1:
                return
            break
    can_split = flat_indices.size > max(x.size // _MAX_CHUNK_COUNT, 1) and x.size <= _MAX_CHUNK_COUNT**2
    if can_split and not state.is_timed_out:
        for half_indices in np.array_split(flat_indices, 2):
            _simplify_elements(state, name, half_indices)


def _generate_simpler_values(values: Array, constants_only: bool) -> Iterator[Array]:
    """Yield replacements for `values`, simplest first: ones, zeros and, unless `constants_only`, fewer digits.

    Ones come before zeros, which would cause unrelated faults as a divisor or a scale. A single zero is not replaced by
    one. Integers are rounded only to one digit, and only if that fits their type.
    """
    if values.size > 1 or widen_array(values)[0] != 0:
        yield np.ones_like(values)
    yield np.zeros_like(values)
    if constants_only:
        return
    float64_values = widen_array(values).astype(float)
    for digit_count in _SIGNIFICANT_DIGIT_COUNTS if is_float(values.dtype) else _SIGNIFICANT_DIGIT_COUNTS[:1]:
        with np.errstate(all="ignore"):
            step = 10.0 ** (np.floor(np.log10(np.abs(float64_values))) - digit_count + 1)
            rounded = np.where(
                np.isfinite(float64_values / step),
                np.trunc(float64_values / step + np.copysign(0.5, float64_values)) * step,
                float64_values,
            )
        if is_float(values.dtype):
            rounded_values = round_to_dtype(rounded, values.dtype)
            yield np.where(np.isfinite(widen_array(rounded_values)), rounded_values, values)
        elif np.array_equal(rounded.astype(values.dtype).astype(float), rounded):
            yield rounded.astype(values.dtype)
