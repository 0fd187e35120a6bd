"""A small, mergeable description of the distribution of real kernels' errors, to which tolerances are fitted.

The variance model says how the error varies between elements. An emulated error divided by its modelled deviation is a
*score*, and the scores say how large errors really are, and how fast their tail falls.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np

from ..bounds.expectation import Expectation
from ..bounds.kernel_errors import KernelErrors
from ..formats import Array, compute_ulps, get_float_format, is_float
from ..jit import compile_cached
from .summary import merge_envelopes

_STANDARD_NORMAL = NormalDist()
_TAIL_LENGTH = 64  # the largest scores that are kept; their mean gives the tail's slope within an eighth
_MAX_TAIL_FRACTION = 1 / 8  # of all scores; beyond it they belong to the body of the distribution
MIN_SCORE_COUNT = int(_TAIL_LENGTH / _MAX_TAIL_FRACTION)  # fewer scores do not show a tail
_HALF_NORMAL_MEAN, _HALF_NORMAL_DEVIATION = math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi)
MIN_INDEPENDENT_COUNT = 12  # fewer independent errors cannot correct the variance model
# Fewer results may lack those near zero. If terms cancel, such a result is assumed to err as a typical one does.
MIN_RESULT_COUNT = 2**8
_MIN_DECIDING_COUNT = 8  # if fewer deviations are near their envelope, other inputs may have far larger ones
_MAX_MAGNITUDE_GROWTH = 1.5  # a sample reaches about 4 deviations of its results, and a large test 6
_SAMPLED_EVENT_COUNT = 1 / 16  # an event that a sample holds more rarely lies beyond its largest score
_LEVEL_RATIO, _LEVEL_COUNT = 2 ** (-1 / 4), 7  # deviations under a third of the envelope decide nothing
_BOUND_SLACK = 1.01  # a bound is of first order, and an error can reach it
_BIN_SHIFT = 49  # a float64 without these bits has eight values in each binade
_BIN_COUNT = 2 ** (63 - _BIN_SHIFT)


@dataclass(frozen=True)
class _ExponentialTail:
    """Scores whose excess over `threshold` has an exponential distribution with the mean `slope`."""

    threshold: float
    slope: float
    threshold_probability: float  # with which a score exceeds `threshold`
    max_score: float  # of the sample
    sample_count: float

    def compute_quantile(self, probability: float) -> float:
        """Return the score that is exceeded with `probability`."""
        quantile = self.threshold + self.slope * max(math.log(self.threshold_probability / probability), 0)
        return max(quantile, self.max_score) if probability * self.sample_count < _SAMPLED_EVENT_COUNT else quantile


@dataclass(frozen=True)
class ErrorProfile:
    """The errors of one algorithm's kernels. Each field is a column, which docs/results.md describes."""

    deviation: Array  # the envelope of the modelled deviations, as (|expected|, deviation) pairs
    kernel_bound: Array  # the envelope of the modelled bounds
    level_counts: Array  # the elements whose deviation is 0, 1, 2 and so on steps of _LEVEL_RATIO below the envelope
    rounding_ulps: float  # what the roundings of the output and of the expected values add to an error
    score_tail: Array  # the largest scores, descending
    score_count: float
    score_sum: float
    score_squares: float
    independent_count: float  # the errors that are independent; fewer than `score_count` if elements share some
    result_squares: float  # the sum of the squares of the exact results
    internal_squares: float  # that of the errors before the output's rounding, in the kernel where it is largest
    modelled_squares: float  # the sum of the modelled variances
    rounding_squares: float  # that of the errors which the roundings add
    group_sum: float  # over the groups of elements that share an error, the sum of their mean square score
    group_squares: float  # the sum of its square
    exceeds_bound: bool  # whether an emulated error is beyond its modelled bound

    def compute_envelope_factor(self, probability: float) -> float:
        """Return the multiple of the envelope `deviation` that an element's error exceeds with `probability`.

        Few elements have a deviation near the envelope, so each level of deviations needs only the score that is rare
        enough among its own; one level dominates the probability. One more element is assumed to lie a level above the envelope, for other inputs.
        """
        counts = [1, *self.level_counts.tolist()]
        total_count = sum(counts)
        return max(
            _LEVEL_RATIO ** (level - 1) * self.compute_score_quantile(probability * total_count / count)
            for level, count in enumerate(counts)
            if count
        )

    def compute_score_quantile(self, probability: float) -> float:
        """Return the score that an element's error exceeds with `probability`.

        The largest scores are continued as an exponential tail, which long sums have. Where they may all stem from
        one shared error, a normal tail with the scores' mean and deviation is a lower limit. With too few errors to show
        a tail, the variance model is one too.
        """
        normal_quantile = _compute_normal_quantile(probability)
        if not self.score_count:
            return normal_quantile
        quantile = self._tail.compute_quantile(probability)
        if self.has_shared_errors:
            mean = self.score_sum / self.score_count
            deviation = math.sqrt(max(self.score_squares / self.score_count - mean * mean, 0))
            group_quantile = _compute_normal_quantile(probability * self.score_count / self.independent_count)
            shared_quantile = mean + deviation * (group_quantile - _HALF_NORMAL_MEAN) / _HALF_NORMAL_DEVIATION
            quantile = max(quantile, shared_quantile * self.sampling_margin)
        is_measurable = self.independent_count >= MIN_INDEPENDENT_COUNT and self.score_count >= MIN_SCORE_COUNT
        return quantile if is_measurable else max(quantile, normal_quantile)

    @cached_property
    def _tail(self) -> _ExponentialTail:
        """The tail that the largest scores give. There must be a score."""
        length = min(len(self.score_tail) - 1, math.ceil(_MAX_TAIL_FRACTION * self.score_count))
        largest_scores = self.score_tail[: length + 1].tolist()
        slope = sum(largest_scores[:length]) / length - largest_scores[length] if length else 0.0
        return _ExponentialTail(
            largest_scores[length], slope, max(length, 1) / self.score_count, largest_scores[0], self.score_count
        )

    @property
    def has_shared_errors(self) -> bool:
        """Whether one error, such as that of a row's sum, reaches many elements."""
        return self.independent_count < self.score_count

    @property
    def is_decided_by_outliers(self) -> bool:
        """Whether a few elements have far larger deviations than the rest, as those near a pole do."""
        return bool(self.level_counts[:-1].sum() < _MIN_DECIDING_COUNT < _MAX_TAIL_FRACTION * self.score_count)

    @property
    def shared_fraction(self) -> float:
        """The part of a group's mean square error that varies as one error does; 1 if that is not known.

        The square of one normal error has a relative variance of 2, and the mean of many has none.
        """
        if self.independent_count < MIN_INDEPENDENT_COUNT or not 0 < self.group_sum < math.inf:
            return 1.0
        relative_variance = self.group_squares * self.independent_count / self.group_sum**2 - 1
        return min(math.sqrt(max(relative_variance, 0) / 2) * self.sampling_margin**2, 1.0)

    @property
    def sampling_margin(self) -> float:
        """The factor by which the errors' scale may exceed its estimate: 1.4 standard errors."""
        return 1 + 1 / math.sqrt(max(self.independent_count, 1))


def _compute_normal_quantile(probability: float) -> float:
    """Return the magnitude that a standard normal variable exceeds with `probability`, or 0 if that is 1 or more."""
    return -_STANDARD_NORMAL.inv_cdf(min(probability, 1) / 2)


PROFILE_COLUMNS = tuple(field.name for field in fields(ErrorProfile))


def merge_profiles(profiles: Sequence[ErrorProfile]) -> ErrorProfile:
    """Return the profile of all the cases behind `profiles`, which must not be empty."""
    if len(profiles) == 1:
        return profiles[0]
    return ErrorProfile(
        deviation=merge_envelopes(profile.deviation for profile in profiles),
        kernel_bound=merge_envelopes(profile.kernel_bound for profile in profiles),
        level_counts=np.add.reduce([profile.level_counts for profile in profiles]),
        rounding_ulps=max(profile.rounding_ulps for profile in profiles),
        score_tail=_select_largest(np.concatenate([profile.score_tail for profile in profiles])),
        score_count=sum(profile.score_count for profile in profiles),
        score_sum=sum(profile.score_sum for profile in profiles),
        score_squares=sum(profile.score_squares for profile in profiles),
        independent_count=sum(profile.independent_count for profile in profiles),
        result_squares=sum(profile.result_squares for profile in profiles),
        internal_squares=sum(profile.internal_squares for profile in profiles),
        modelled_squares=sum(profile.modelled_squares for profile in profiles),
        rounding_squares=sum(profile.rounding_squares for profile in profiles),
        group_sum=sum(profile.group_sum for profile in profiles),
        group_squares=sum(profile.group_squares for profile in profiles),
        exceeds_bound=any(profile.exceeds_bound for profile in profiles),
    )


def _select_largest(scores: Array) -> Array:
    """Return the `_TAIL_LENGTH` largest `scores` and one more, descending."""
    first_index = max(scores.size - _TAIL_LENGTH - 1, 0)
    return np.sort(np.partition(scores, first_index)[first_index:] if first_index else scores)[::-1]


def find_usable_elements(expected: Expectation) -> Array:
    """Return the mask of the elements of the output `expected` that are finite results with a bound."""
    usable_mask = expected.bound < np.inf
    if is_float(expected.dtype):
        usable_mask &= np.abs(expected.exact) <= get_float_format(expected.dtype).max_finite
    return np.asarray(usable_mask if expected.padding_mask is None else usable_mask & ~expected.padding_mask)


@compile_cached(nogil=True, error_model="numpy")
def _list_bin_corners(magnitudes: Array, errors: Array) -> Array:
    """Return a (magnitude, error) point for each bin of `magnitudes`, such that a tolerance above it covers the bin.

    It is where the bin's largest relative error reaches its largest absolute error.
    """
    max_errors, max_ratios = np.zeros(_BIN_COUNT), np.zeros(_BIN_COUNT)
    for i in range(magnitudes.size):
        if 0 < errors[i] < np.inf:
            index = np.float64(magnitudes[i]).view(np.int64) >> _BIN_SHIFT
            max_errors[index] = max(max_errors[index], errors[i])
            max_ratios[index] = max(max_ratios[index], errors[i] / magnitudes[i])
    indices = np.flatnonzero(max_errors)
    return np.stack((max_errors[indices] / max_ratios[indices], max_errors[indices]), 1).ravel()


def _count_levels(magnitudes: Array, deviations: Array, envelope: Array) -> Array:
    """Return how many `deviations` at `magnitudes` lie each number of levels below `envelope`; the last takes the rest."""
    if not envelope.size:
        return np.zeros(_LEVEL_COUNT, np.int64)
    points = np.concatenate([np.zeros(2 if envelope[0] else 0), envelope]).reshape(-1, 2)
    levels = np.log(deviations / np.interp(magnitudes, *points.T)) / math.log(_LEVEL_RATIO)
    return np.bincount(np.clip(np.nan_to_num(levels), 0, _LEVEL_COUNT - 1).astype(int), minlength=_LEVEL_COUNT)


def _continue_envelope(corners: Array) -> Array:
    """Return the envelope of `corners`, with the last error continued in proportion to its result."""
    continued_corner = corners[-2:] * _MAX_MAGNITUDE_GROWTH
    return merge_envelopes([corners, continued_corner if np.isfinite(continued_corner).all() else corners[:0]])


def summarize_kernel_errors(errors: KernelErrors) -> ErrorProfile:
    """Return the profile of `errors`. For an integer output, only the sums of squares have a meaning."""
    expected = errors.expected
    usable_mask = find_usable_elements(expected)
    magnitudes, variance = np.abs(expected.exact[usable_mask] * 1.0), expected.variance[usable_mask]
    internal_errors = np.nan_to_num([kernel_errors[usable_mask] for kernel_errors in errors.internal_errors], posinf=0)
    bound = expected.bound[usable_mask]
    deviations = _compute_deviations(variance, bound)
    is_inexact = deviations > 0
    max_errors = internal_errors.max(0, initial=0)
    scores = max_errors[is_inexact] / deviations[is_inexact]
    independent_count = min(expected.effective_sample_size, scores.size)
    deviation = merge_envelopes([_list_bin_corners(magnitudes, deviations)])
    lacks_small_results = expected.has_cancellation and 0 < magnitudes.size < MIN_RESULT_COUNT
    zero_points = [np.array([0, np.median(values)] if lacks_small_results else []) for values in (deviations, bound)]
    kernel_squares = np.square(internal_errors).sum(-1)
    worst_errors = errors.internal_errors[int(kernel_squares.argmax())]
    group_sum, group_squares = _sum_group_errors(worst_errors, expected, independent_count)
    return ErrorProfile(
        deviation=merge_envelopes([deviation, zero_points[0]]),
        level_counts=_count_levels(magnitudes[is_inexact], deviations[is_inexact], deviation),
        kernel_bound=merge_envelopes([_continue_envelope(_list_bin_corners(magnitudes, bound)), zero_points[1]]),
        rounding_ulps=1.0 if expected.has_final_rounding else 0.5,
        score_tail=_select_largest(scores),
        score_count=scores.size,
        score_sum=float(scores.sum()),
        score_squares=float(scores @ scores),
        independent_count=independent_count,
        result_squares=float(magnitudes @ magnitudes),
        internal_squares=float(kernel_squares.max()),
        modelled_squares=float(variance.sum()),
        rounding_squares=_sum_rounding_squares(expected, magnitudes, max_errors),
        group_sum=group_sum,
        group_squares=group_squares,
        exceeds_bound=bool(np.any(max_errors > _BOUND_SLACK * bound)),
    )


def _sum_group_errors(errors: Array, expected: Expectation, group_count: float) -> tuple[float, float]:
    """Return the fields `group_sum` and `group_squares` for one kernel's `errors` in the output `expected`.

    They are NaN unless the leading axes of the output make `group_count` groups, as the rows of a softmax do.
    """
    if group_count not in np.cumprod([1, *expected.shape[:-1]]) or not expected.exact.size:
        return math.nan, math.nan
    squares = np.nan_to_num(np.square(errors) / expected.variance, posinf=0)
    mean_squares = squares.reshape(int(group_count), -1).mean(1)
    return float(mean_squares.sum()), float(mean_squares @ mean_squares)


def add_modelled_errors(profile: ErrorProfile, expected: Expectation) -> ErrorProfile:
    """Return `profile` with its envelopes widened to the modelled errors of `expected`, an output for other inputs."""
    usable_mask = find_usable_elements(expected)
    magnitudes, bound = np.abs(expected.exact[usable_mask]), expected.bound[usable_mask]
    deviations = _compute_deviations(expected.variance[usable_mask], bound)
    return replace(
        profile,
        deviation=merge_envelopes([profile.deviation, _list_bin_corners(magnitudes, deviations)]),
        kernel_bound=merge_envelopes([profile.kernel_bound, _list_bin_corners(magnitudes, bound)]),
    )


def _compute_deviations(variance: Array, bound: Array) -> Array:
    """Return the roots of `variance`; where that left float64's range, the deviation of an error uniform in `bound`."""
    return np.where((variance > 0) & (variance < np.inf), np.sqrt(variance), bound / math.sqrt(3))


def _sum_rounding_squares(expected: Expectation, magnitudes: Array, internal_errors: Array) -> float:
    """Return the squared error that rounding the output and the expected values adds to `internal_errors`, summed.

    Two roundings of values that differ by e disagree with the probability e/ULP, so they add no more than e·ULP.
    """
    if not is_float(expected.dtype):
        return 0.0
    ulps = np.where(magnitudes > 0, compute_ulps(magnitudes, get_float_format(expected.dtype)), 0)
    uniform_variance = ulps * ulps / 12
    second_variance = np.minimum(uniform_variance, ulps * internal_errors)
    return float((second_variance + uniform_variance * expected.has_final_rounding).sum())
