"""The largest error of correct results in each binade of one output, to which a test tolerance is fitted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..bounds.comparison import UNSPECIFIED, Comparison
from ..formats import (
    Array,
    FloatFormat,
    compute_abs_difference,
    compute_ulp,
    flatten_readonly,
    get_float_format,
    is_float,
)
from ..jit import compile_cached

FALSE_ALARM_PROBABILITY = 1e-3  # the probability that any element of a correct run exceeds its bound
_EXPONENT_COUNT = 2048  # of float64


@dataclass(frozen=True)
class ErrorBoundByBinade:
    """The error bounds of one output. Each array has an entry for each binade of the expected results."""

    min_magnitudes: Array
    mean_magnitudes: Array
    counts: Array
    max_errors: Array  # the largest distance of a correct result from the expected one
    rms: float  # of the expected results
    max_magnitude: float
    unspecified_count: int  # the number of elements without a bound
    is_integer: bool
    allowed_error_squares: float = math.nan  # the limit on the sum of the squared errors; NaN if there is none
    reference_error_squares: float = 0.0  # that sum between the exact and the expected results


@compile_cached(nogil=True, error_model="numpy")
def _accumulate_binade_bounds(
    vectors: tuple[Array, ...],
    usable_mask: Array,
    fmt: FloatFormat,
    sigma_count: float,
    out: Array,
) -> float:
    """Accumulate into `out`, per binade: the count, sum and minimum of the expected magnitudes, and the largest error.

    `vectors` holds the flat exact and expected values, error bounds, standard deviations and bias bounds. An
    element's error is the most by which a correct result may miss its expected value. That is its error bound, or, if
    `sigma_count` and the bound are nonzero, the lesser of the bound and `sigma_count` standard deviations, plus half a
    ULP of `fmt`. It is raised to the bias bound, and |exact − expected| is added.

    Return the sum of squares of the expected values; `out[-1, 3]` receives their maximum magnitude. Elements outside
    `usable_mask` or with a non-finite expected value are skipped.
    """
    exact, expected_values, budget, deviation, bias_bounds = vectors
    sum_of_squares = max_magnitude = 0.0
    for i in range(expected_values.size):
        magnitude = abs(expected_values[i])
        if not (usable_mask[i] and magnitude < np.inf):
            continue
        error = budget[i]
        if sigma_count and error > 0:  # the test's own expected values round once too
            error = min(error, sigma_count * deviation[i]) + compute_ulp(exact[i], fmt) / 2
        error = max(error, bias_bounds[i] if bias_bounds.size else 0.0)
        reference_offset = abs(exact[i] - expected_values[i])
        error += reference_offset if reference_offset == reference_offset else np.inf
        row = out[np.float64(magnitude).view(np.int64) >> 52]
        row[0] += 1
        row[1] += magnitude
        row[2] = min(row[2], magnitude)
        row[3] = max(row[3], error)
        sum_of_squares += magnitude * magnitude
        max_magnitude = max(max_magnitude, magnitude)
    out[-1, 3] = max_magnitude  # no finite magnitude has that exponent
    return sum_of_squares


def compute_binade_bounds(
    comparison: Comparison, reference: Array | None = None, element_count: int = 0
) -> ErrorBoundByBinade | None:
    """Return the per-binade error bounds of the output in `comparison`, or None if no element is usable.

    The observed values are ignored. The expected results are
    `reference`, or the exact results if it is None. For a tile, `element_count` is the size of the whole output. An
    element is usable if it is specified and known, and its expected result is finite.
    """
    expected = comparison.expected
    known_mask = comparison.observed.known_mask
    is_float_output = is_float(comparison.expected.dtype)
    usable_mask = ~comparison.get_mask(UNSPECIFIED)
    if known_mask is not None:
        usable_mask = usable_mask & known_mask.ravel()
    # By the Gaussian tail bound, none of n elements is likely to exceed this many standard deviations.
    sigma_count = (
        math.sqrt(2 * math.log(2 * max(element_count or usable_mask.size, 1) / FALSE_ALARM_PROBABILITY))
        if is_float_output
        else 0.0
    )
    bias_bounds = [
        comparison.budget + compute_abs_difference(centre.ravel(), comparison.exact)
        for centre in expected.centre_range or ()
    ]
    expected_values = comparison.exact if reference is None else reference
    arrays = (
        comparison.exact,
        expected_values,
        comparison.budget,
        comparison.deviation,
        np.maximum(*bias_bounds) if bias_bounds else [],
    )
    vectors = tuple(flatten_readonly(np.asarray(array, np.float64)) for array in arrays)
    binade_statistics = np.tile([0.0, 0.0, np.inf, 0.0], (_EXPONENT_COUNT, 1))
    sum_of_squares = _accumulate_binade_bounds(
        vectors,
        usable_mask,
        get_float_format(expected.dtype if is_float_output else np.float64),
        sigma_count,
        binade_statistics,
    )
    counts, totals, min_magnitudes, max_errors = binade_statistics[binade_statistics[:, 0] > 0].T
    if not counts.size:
        return None
    return ErrorBoundByBinade(
        min_magnitudes=min_magnitudes,
        mean_magnitudes=totals / counts,
        counts=counts,
        max_errors=max_errors,
        rms=math.sqrt(sum_of_squares / counts.sum()),
        max_magnitude=float(binade_statistics[-1, 3]),
        unspecified_count=usable_mask.size - int(np.count_nonzero(usable_mask)) + comparison.tied_rank_count,
        is_integer=not is_float_output,
        reference_error_squares=0.0 if reference is None else float(np.nansum(np.square(vectors[0] - vectors[1]))),
    )


def merge_binade_bounds(tiles: Sequence[ErrorBoundByBinade]) -> ErrorBoundByBinade | None:
    """Return the per-binade error bounds of a whole output from those of its `tiles`; None if there are none."""
    if not tiles:
        return None
    min_magnitudes, mean_magnitudes, counts, errors = (
        np.concatenate([getattr(tile, field_name) for tile in tiles])
        for field_name in ("min_magnitudes", "mean_magnitudes", "counts", "max_errors")
    )
    exponents = np.where(min_magnitudes > 0, np.frexp(min_magnitudes)[1], np.iinfo(np.int32).min)
    binades = np.unique(exponents, return_inverse=True)[1]
    totals = np.bincount(binades, counts)
    merged_minima, max_errors = np.full(totals.size, np.inf), np.zeros(totals.size)
    np.minimum.at(merged_minima, binades, min_magnitudes)
    np.maximum.at(max_errors, binades, errors)
    sum_of_squares = sum(tile.rms**2 * tile.counts.sum() for tile in tiles)
    return ErrorBoundByBinade(
        min_magnitudes=merged_minima,
        mean_magnitudes=np.bincount(binades, mean_magnitudes * counts) / totals,
        counts=totals,
        max_errors=max_errors,
        rms=math.sqrt(sum_of_squares / counts.sum()),
        max_magnitude=max(tile.max_magnitude for tile in tiles),
        unspecified_count=sum(tile.unspecified_count for tile in tiles),
        is_integer=tiles[0].is_integer,
        allowed_error_squares=sum(tile.allowed_error_squares for tile in tiles),
    )
