"""Rule out the rounding sites that a kernel has skipped, since its output lacks their errors.

The pattern under test is removed from every error first, since it is the part whose origin is in question.
"""

import numpy as np

from ..bounds.noise_model import ALL_SITES, NoiseModel, Sites
from ..formats import Array
from .residual import MIN_FIT_SIZE, Residual
from .thresholds import STRUCTURE_FALSE_ALARM_RATE

_VISIBLE_DEVIATIONS = 3.0  # an emulated error of this many of the output's own deviations could not be overlooked
# A kernel with the same roundings errs by over a third as much on half of those elements. One without them does so
# only where its own errors happen to be large.
_MIN_SIMILAR_FRACTION = 0.25
_MAX_ROW_ENERGY_RATIO = 1 / 16  # two forms of one rounding differ by up to a binade, so by 4 in the squared error


def select_possible_sites(change: Array, residual: Residual, noise: NoiseModel) -> Sites:
    """Return the sites of `noise` that the output's errors, apart from the pattern `change`, do not rule out."""
    single_sites = [range(index, index + 1) for index in range(noise.site_count)]
    indices = {
        sites.start for sites in single_sites if is_possible_result(noise.emulate_sites(sites), change, residual)
    }
    return frozenset(indices) if len(indices) < noise.site_count else ALL_SITES


def is_possible_result(result: Array, change: Array, residual: Residual) -> bool:
    """Return False if a kernel that rounds as the one that gives `result` would err far more than the output does."""
    scales = np.sqrt(residual.weights)
    direction = change * scales / np.linalg.norm(change * scales)
    errors = (error * scales for error in (residual.error, residual.measure_error(result)))
    actual, emulated = (error - direction * (direction @ error) for error in errors)
    return not _lacks_element_errors(actual, emulated, residual) and not _lacks_row_errors(
        actual, emulated, direction, residual
    )


def _lacks_element_errors(actual: Array, emulated: Array, residual: Residual) -> bool:
    """Return True if the standardized errors `actual` are small on most elements where `emulated` stands out."""
    is_visible = np.abs(emulated) > _VISIBLE_DEVIATIONS
    if np.unique(residual.exact[is_visible]).size < MIN_FIT_SIZE:
        return False
    is_similar = np.abs(actual[is_visible]) > np.abs(emulated[is_visible]) / _VISIBLE_DEVIATIONS
    return bool(is_similar.mean() < _MIN_SIMILAR_FRACTION)


def _lacks_row_errors(actual: Array, emulated: Array, direction: Array, residual: Residual) -> bool:
    """Return True if the rows of `emulated` differ far more along `direction` than those of `actual` do.

    This sees a row's shared error, such as a rounded reciprocal, although it is small in each element. It is an F-test.
    """
    from scipy.special import fdtr

    rows = direction.reshape(-1, residual.comparison.expected.shape[-1])
    norms = np.linalg.norm(rows, axis=1)
    actual_parts, emulated_parts = (
        (error.reshape(rows.shape) * rows).sum(1)[norms > 0] / norms[norms > 0] for error in (actual, emulated)
    )
    emulated_energy = float(emulated_parts @ emulated_parts)
    if not emulated_energy:
        return False
    effective_count = min(
        np.abs(emulated_parts).sum() ** 2 / emulated_energy * np.pi / 2, np.unique(emulated_parts).size
    )
    ratio = float(actual_parts @ actual_parts) / emulated_energy
    if effective_count < 2 or ratio > _MAX_ROW_ENERGY_RATIO:
        return False
    return bool(fdtr(effective_count - 1, effective_count - 1, ratio) < STRUCTURE_FALSE_ALARM_RATE)
