"""Detect errors that are periodic along an axis, as in Winograd's tiles, by analysis of variance of log errors."""

import math
from dataclasses import dataclass

import numpy as np

from ..formats import Array, compute_ulps, get_float_format
from .comparison import Comparison

PERIODICITY_FALSE_POSITIVE_RATE = 1e-3
_PERIODS = range(3, 10)  # the sides of the tiles that libraries use, above the smallest
# The rows of such a tile err differently: their logarithms have a deviation of 0.4 or more, against 1.1 within a
# row. That gives a χ² of 66 from this many elements, along each of two axes, where the threshold is under 40.
_MIN_SAMPLE_COUNT = 500
_MIN_IMAGE_SIDE = 4  # a narrower image may contain only the low-error positions of a tile


@dataclass(frozen=True)
class Periodicity:
    """How error magnitude depends on the position along one axis, for one period."""

    is_significant: bool
    periodic_fraction: float  # the fraction of that dependence that is periodic
    phase_error_ratio: float  # the factor between the typical errors of the best phase and the worst


def compute_log_errors(comparison: Comparison) -> Array:
    """Return the log of each absolute error in `comparison`; NaN where the result is not finite or is zero.

    A quarter of a ULP is added to each error first.
    """
    # A quarter of a ULP is the mean error of a correctly rounded result.
    error_floor = compute_ulps(comparison.exact, get_float_format(comparison.expected.dtype)) / 4
    log_errors = np.log(np.abs(comparison.actual - comparison.exact) + error_floor)
    is_valid = np.isfinite(log_errors) & (comparison.exact != 0)
    return np.where(is_valid, log_errors, np.nan).reshape(comparison.expected.shape)


def measure_periodicity(log_errors: Array, axis: int, period: int) -> Periodicity:
    """Test whether `log_errors` repeat with `period` along `axis`, and measure the strength of that pattern.

    NaN elements are ignored.
    """
    lines = np.moveaxis(log_errors, axis, -1).reshape(-1, log_errors.shape[axis])
    known_mask = ~np.isnan(lines)
    means = np.nansum(lines, -1, keepdims=True) / np.maximum(known_mask.sum(-1, keepdims=True), 1)
    lines = np.where(known_mask, lines - means, 0)
    counts, totals = known_mask.sum(0), lines.sum(0)
    position_means = totals / np.maximum(counts, 1)
    phases = np.arange(position_means.size) % period
    phase_means = (np.bincount(phases, totals) / np.maximum(np.bincount(phases, counts), 1))[phases]
    noise_variation = float(np.sum((lines - position_means) ** 2, where=known_mask))
    noise_variance = noise_variation / max(int(counts.sum()) - len(lines), 1)
    periodic_variation = float(counts @ phase_means**2)
    residual_variation = float(counts @ (position_means - phase_means) ** 2)
    aperiodic_variation = max(residual_variation - noise_variance * max(position_means.size - period, 0), 0)
    t, degrees_of_freedom = -math.log(PERIODICITY_FALSE_POSITIVE_RATE), period - 1
    # Laurent and Massart's bound on χ², as for the RMS test.
    threshold = degrees_of_freedom + 2 * math.sqrt(degrees_of_freedom * t) + 2 * t
    return Periodicity(
        periodic_variation > noise_variance * threshold,
        periodic_variation / (periodic_variation + aperiodic_variation or 1),
        math.exp(np.ptp(phase_means)),
    )


def lacks_tile_pattern(comparison: Comparison) -> bool:
    """Return True if the errors in `comparison` repeat with none of _PERIODS along axis 2 or 3.

    Always False unless the output could reveal such a pattern: it must be a 4-dimensional float32 tensor with at least
    _MIN_SAMPLE_COUNT finite nonzero results and sides of at least _MIN_IMAGE_SIDE.
    """
    if len(comparison.expected.shape) != 4 or comparison.expected.dtype != np.float32:
        return False  # a narrower type's own rounding hides the pattern
    log_errors = compute_log_errors(comparison)
    if np.count_nonzero(~np.isnan(log_errors)) < _MIN_SAMPLE_COUNT or min(log_errors.shape[2:]) < _MIN_IMAGE_SIDE:
        return False
    return not any(
        measure_periodicity(log_errors, axis, period).is_significant for axis in (2, 3) for period in _PERIODS
    )
