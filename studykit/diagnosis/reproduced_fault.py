"""Confirm a fault by reproducing the output with it, roundings included.

A fault that is about as large as rounding does not stand out on average among few rows or few distinct inputs. But a
kernel that rounds at known sites is predictable, and so is the effect of the fault on it.
"""

import numpy as np

from ..arithmetic import FaultInjection
from ..bounds.noise_model import ALL_SITES, NoiseModel, Sites
from ..bounds.oracle import Variant
from ..formats import Array
from ..graph import EvaluationOptions
from .residual import Residual

_MAX_MISMATCH_FRACTION = 1 / 100  # of the elements; float32 errors move a few across a tie
_MIN_CHANGED_FRACTION = 1 / 4  # of a row's elements, when a value that they share moves to its neighbour
# Another correct algorithm moves a row's shared value to the same neighbour with a probability of 1/4 at most. So six
# rows leave 2⁻¹², for the few kernels that have the formula's last steps and none of its choices of sites.
_MIN_CHANGED_ROW_COUNT = 6
_MIN_CHANGED_ELEMENT_COUNT = 32  # each is a bit of evidence; this is over twice what rejecting an output needs


def is_reproduced_by_fault(fault: Variant, residual: Residual, noise: NoiseModel) -> bool:
    """Return True if some choice of sites gives the output with `fault`, and cannot do so by coincidence."""
    if not noise.site_count or (fault.options, fault.fault_injection) == (EvaluationOptions(), FaultInjection()):
        return False
    if noise.oracle.is_pointwise:
        return _reproduces_elements(fault, residual, noise)
    return _reproduces_rows(fault, residual, noise)


def _reproduces_elements(fault: Variant, residual: Residual, noise: NoiseModel) -> bool:
    """Return True if `fault` gives the output with one site or none, and changes many of its elements to do so."""
    for sites in range(0), *(range(index, index + 1) for index in range(noise.site_count)):
        if _reproduces(noise.emulate_fault(fault, sites), residual):
            is_changed = _find_mismatches(noise.emulate_sites(sites), residual).ravel()
            change_count = np.unique(residual.exact[is_changed]).size
            return change_count >= max(_MIN_CHANGED_ELEMENT_COUNT, 4 * _MAX_MISMATCH_FRACTION * residual.mask.sum())
    return False


def _reproduces_rows(fault: Variant, residual: Residual, noise: NoiseModel) -> bool:
    """Return True if rounding at every site gives the output with `fault`, and no tried choice of sites does without."""
    correct_mismatches = _find_mismatches(noise.emulate_sites(ALL_SITES), residual)
    is_changed = correct_mismatches.mean(1) >= _MIN_CHANGED_FRACTION
    distinct_rows = np.unique(residual.exact.reshape(correct_mismatches.shape)[is_changed], axis=0)
    if len(distinct_rows) < _MIN_CHANGED_ROW_COUNT or not _reproduces(noise.emulate_fault(fault, ALL_SITES), residual):
        return False
    indices = frozenset(range(noise.site_count))
    choices: list[Sites] = [indices - {index} for index in indices]
    choices += [range(index, noise.site_count) for index in indices]
    return not any(_reproduces(noise.emulate_sites(sites), residual) for sites in choices)


def _find_mismatches(result: Array, residual: Residual) -> Array:
    """Return the mask, with one row for each of the output's, of the elements where `result` differs from it."""
    is_different = (result != residual.comparison.actual) & residual.mask
    return np.asarray(is_different.reshape(-1, residual.comparison.expected.shape[-1]))


def _reproduces(result: Array, residual: Residual) -> bool:
    """Return True if `result` equals the output in nearly every element."""
    return bool(_find_mismatches(result, residual).sum() <= _MAX_MISMATCH_FRACTION * residual.mask.sum())
