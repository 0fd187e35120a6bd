"""Comparison of one output with one expectation, element by element and statistically."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import numpy as np

from ..formats import (
    Array,
    FloatFormat,
    compute_ulp,
    compute_ulps,
    flatten_readonly,
    get_float_format,
    is_float,
    round_scalar,
    widen_array,
)
from ..jit import compile_cached
from ..ulp import ulp_distance
from .expectation import Expectation, Observation
from .ranking_ties import resolve_ties
from .thresholds import (
    FALSE_POSITIVE_RATE,
    MAX_VECTOR_WIDTH,
    PRECISION_LOSS_FRACTION,
    compute_bias_threshold,
    compute_rms_threshold,
)

# Bit flags that classify an element. Compiled code sets them, so they are plain integers.
VIOLATION = 1  # beyond its budget
INEXACT = 2  # not the correctly rounded result
UNSPECIFIED = 4  # ONNX defines no result, or the budget is unbounded
FLUSHED = 8  # a subnormal result returned as zero
INFORMATIVE = 16  # correctly rounded, or a zero would be outside the budget
VACUOUS = 32  # not the correctly rounded result, and a zero would pass too
PRECISION_LOST = 64  # a normal result of which no digit is correct
IN_STATISTICS = 128  # takes part in the RMS and bias tests

_MIN_VIOLATION_RATIO = 1.001  # the smallest error ratio assigned to an element outside its budget
_PREDECESSOR_FACTOR = 1 - 2.0**-53  # takes a power of two to the binade below


class FailedCheck(Enum):
    """The check that an output fails."""

    BUDGET = "budget"
    RMS = "rms"
    BIAS = "bias"
    ROWS = "rows"


@compile_cached(inline="always", error_model="numpy")
def _compute_half_ulp(actual: float, exact: float, fmt: FloatFormat) -> float:
    """Return the largest error of the final rounding of `actual` to `fmt`.

    If `actual` is a power of two above `exact` in magnitude, the smaller spacing below it applies. If `actual` is NaN,
    the spacing at `exact` applies.
    """
    magnitude = abs(actual) * _PREDECESSOR_FACTOR if abs(actual) > abs(exact) else abs(actual)
    return compute_ulp(magnitude if magnitude == magnitude else exact, fmt) / 2


@compile_cached(inline="always", error_model="numpy")
def _compute_error_ratio(
    error: float, budget: float, bound: float, is_correctly_rounded: bool, overflows: bool
) -> float:
    """Return one element's `error` divided by its `budget`; above 1 means a violation.

    A non-finite `error` gives 0 if `is_correctly_rounded` or `overflows`, else infinity. Otherwise the ratio is at most
    1 if `is_correctly_rounded`, and above 1 for any other error if `bound` is 0. `bound` is the error bound before the
    output's final rounding. `overflows` says that the output is an infinity that this bound can reach.
    """
    if not error < np.inf:
        return 0.0 if is_correctly_rounded | overflows else np.inf
    if error == 0:
        return 0.0
    if is_correctly_rounded:  # a correctly rounded result is never outside
        return min(error / budget, 1.0)
    if bound == 0:  # nothing rounds before the end, so a tie must go to even
        return max(error / budget, _MIN_VIOLATION_RATIO)
    return error / budget


@compile_cached(nogil=True, error_model="numpy")
def _compare_floats(
    actual: Array,
    exact: Array,
    bounds: Array,
    variances: Array,
    fmt: FloatFormat,
    has_final_rounding: bool,
    may_flush: bool,
    out: Array,
    flags: Array,
) -> None:
    """Compare the flat arrays `actual` and `exact`, writing each element's classification to `flags`.

    The four rows of `out` receive the budget, the error over the budget, the standard deviation, and the
    signed error in standard deviations. The budget is written as 0 where `bounds` is 0. The ratio is 0 for unspecified
    and flushed elements, and the signed error is 0 outside IN_STATISTICS. With `has_final_rounding`, the budget is the
    bound plus half a ULP; otherwise it is the larger of the two. With `may_flush`, a zero is accepted for a result that
    may be subnormal.
    """
    for i in range(actual.size):
        a, e, bound = actual[i], exact[i], bounds[i]
        magnitude = abs(e)
        error = abs(a - e)
        nearest = round_scalar(e, fmt, False)
        is_correctly_rounded = (a == nearest) | ((a != a) & (e != e))
        farthest = round_scalar(e + math.copysign(bound, e), fmt, False)
        overflows = (a == farthest) & (abs(a) == np.inf)

        half_ulp = _compute_half_ulp(a, e, fmt)
        budget = bound + half_ulp if has_final_rounding else max(bound, half_ulp)
        variance = (
            variances[i] + half_ulp * half_ulp / 3 if has_final_rounding else max(variances[i], half_ulp * half_ulp / 3)
        )
        deviation = math.sqrt(variance)
        ratio = _compute_error_ratio(error, budget, bound, is_correctly_rounded, overflows)

        is_unspecified = bound == np.inf
        is_flushed = may_flush & (a == 0) & (ratio > 1) & (magnitude - bound < fmt.min_normal) & (not is_unspecified)
        is_judged = (not is_unspecified) & (not is_flushed)
        is_representable = (nearest != 0) & (abs(nearest) < np.inf)
        is_vacuous = is_flushed | (
            is_judged & is_representable & (budget >= magnitude) & (bound > 0) & (not is_correctly_rounded)
        )
        is_informative = is_judged & (nearest != 0) & (not is_vacuous)
        is_precision_lost = (
            is_representable
            & (magnitude >= fmt.min_normal)
            & (not error < PRECISION_LOSS_FRACTION * magnitude)
            & (not overflows)
        )
        in_statistics = is_judged & (error < np.inf) & (magnitude > 0) & (bound > 0) & (deviation > 0)
        signed_error = a - e if e > 0 else e - a

        out[0, i] = budget if bound > 0 else 0.0
        out[1, i] = ratio if is_judged else 0.0
        out[2, i] = deviation
        out[3, i] = signed_error / deviation if in_statistics else 0.0
        element_flags = VIOLATION if is_judged & (ratio > 1) else 0
        element_flags |= 0 if is_correctly_rounded else INEXACT
        element_flags |= UNSPECIFIED if is_unspecified else 0
        element_flags |= FLUSHED if is_flushed else 0
        element_flags |= INFORMATIVE if is_informative else 0
        element_flags |= VACUOUS if is_vacuous else 0
        element_flags |= PRECISION_LOST if is_precision_lost else 0
        element_flags |= IN_STATISTICS if in_statistics else 0
        flags[i] = element_flags


@compile_cached(nogil=True, fastmath={"reassoc"})
def _sum_statistics(z: Array, flags: Array) -> tuple[float, float, int, int]:
    """Return the sum of `z`, its sum of squares, the number of IN_STATISTICS elements, and the OR of all `flags`."""
    total, sum_of_squares, count, combined_flags = 0.0, 0.0, 0, 0
    for i in range(z.size):
        total += z[i]
        sum_of_squares += z[i] * z[i]
        count += flags[i] // IN_STATISTICS
        combined_flags |= flags[i]
    return total, sum_of_squares, count, combined_flags


@dataclass
class Comparison:
    """The result of comparing an output with its error budget. The arrays are flat."""

    observed: Observation
    expected: Expectation
    actual: Array  # converted to float64 or a wide integer type
    budget: Array  # 0 where the result must be exact
    error_ratio: Array  # error over budget
    deviation: Array  # of the rounding error, including the output's final rounding
    z: Array  # error in deviations, positive away from zero
    flags: Array
    tied_rank_count: int = 0  # the number of ranks that more than one candidate may take

    def __post_init__(self) -> None:
        """Compute the sample count, the mean (`bias`) and the RMS of the standardized errors `z`.

        Only IN_STATISTICS elements count; without any, all three are 0.
        """
        total, sum_of_squares, self.sample_count, self._combined_flags = _sum_statistics(self.z, self.flags)
        self.bias = total / max(self.sample_count, 1)
        self.rms = math.sqrt(sum_of_squares / max(self.sample_count, 1))

    @cached_property
    def exact(self) -> Array:
        """The exact result, flattened."""
        return flatten_readonly(self.expected.exact)

    @property
    def output_rounding_bound(self) -> Array:
        """The largest error of rounding each exact result to the output's type. Non-finite bounds become 0."""
        return np.nan_to_num(compute_ulps(self.exact, get_float_format(self.expected.dtype)) / 2, posinf=0)

    @cached_property
    def max_error_ratio(self) -> float:
        """The largest ratio of an element's error to its budget. 0 for an empty output."""
        return float(self.error_ratio.max(initial=0))

    @cached_property
    def worst_index(self) -> int:
        """The flat index of the largest budget violation or, if there is none, of the largest standardized error."""
        return int(self.error_ratio.argmax() if self.has_flag(VIOLATION) else np.abs(self.z).argmax())

    def has_flag(self, flag: int) -> bool:
        """Return True if any element has a bit of `flag` set."""
        return bool(self._combined_flags & flag)

    def get_mask(self, flag: int) -> Array:
        """Return a flat boolean mask of the elements that have a bit of `flag` set."""
        return self.flags & flag != 0

    def count_flagged(self, flag: int) -> int:
        """Return the number of elements that have a bit of `flag` set."""
        return int(np.count_nonzero(self.flags & flag)) if self.has_flag(flag) else 0

    @property
    def is_vacuous(self) -> bool:
        """Whether the budget is too wide for a pass to be meaningful. Always False if no element is VACUOUS.

        True if VACUOUS elements (inexact, and a zero would pass too) outnumber INFORMATIVE ones, or if
        `_has_inconsistent_flushing`. For floats with `expected.has_normwise_error`, the test is instead whether the RMS
        of the exact results, in standard deviations, is at most the RMS threshold plus `rms`.
        """
        if not self.has_flag(VACUOUS):
            return False
        if self.expected.has_normwise_error and is_float(self.expected.dtype):
            signal_to_noise = (self.exact / self.deviation)[self.get_mask(IN_STATISTICS)]
            if not signal_to_noise.size:
                return True
            signal_rms = math.sqrt(np.mean(signal_to_noise * signal_to_noise))
            return signal_rms <= compute_rms_threshold(self.expected.effective_sample_size, allows_bias=True) + self.rms
        return self.count_flagged(VACUOUS) > self.count_flagged(INFORMATIVE) or self._has_inconsistent_flushing()

    def _has_inconsistent_flushing(self) -> bool:
        """Return True if many subnormal results are zero while many smaller ones are preserved.

        Hardware that flushes a result flushes the smaller ones too, except in a scalar loop tail. Each count must
        exceed MAX_VECTOR_WIDTH. False unless `expected.may_flush`. Only zeros with the flag `VACUOUS` count, and their
        exact magnitudes are compared with the median of the preserved ones.
        """
        if not self.expected.may_flush:
            return False
        magnitude = np.abs(self.exact)
        is_subnormal = (magnitude > 0) & (magnitude < get_float_format(self.expected.dtype).min_normal)
        preserved_magnitudes = magnitude[is_subnormal & (self.actual != 0)]
        zeroed_magnitudes = magnitude[is_subnormal & (self.actual == 0) & self.get_mask(VACUOUS)]
        return (
            preserved_magnitudes.size > MAX_VECTOR_WIDTH
            and int(np.count_nonzero(zeroed_magnitudes > np.median(preserved_magnitudes))) > MAX_VECTOR_WIDTH
        )

    @property
    def unspecified_count(self) -> int:
        """The number of elements that differ from the oracle where the result is unspecified or unbounded."""
        if not self.has_flag(UNSPECIFIED):
            return 0
        return int(np.count_nonzero(self.get_mask(UNSPECIFIED) & self.get_mask(INEXACT)))

    @property
    def is_within_bound(self) -> bool:
        """Whether the output passes the element-wise check and all statistical checks."""
        return self.failed_check is None

    @property
    def is_conclusive_pass(self) -> bool:
        """Whether all checks pass, the bound is not vacuous, and no unspecified element differs from the oracle."""
        return self.is_within_bound and not self.is_vacuous and not self.unspecified_count

    @cached_property
    def failed_check(self) -> FailedCheck | None:
        """The first check that the output fails, in the order BUDGET, ROWS, RMS, BIAS; or None."""
        if self.has_flag(VIOLATION):
            return FailedCheck.BUDGET
        if row_noise := self.expected.row_centered_noise:
            threshold = compute_rms_threshold(row_noise.effective_sample_size, allows_bias=False)
            if self.row_centered_rms > threshold:
                return FailedCheck.ROWS
        return self.find_failed_statistical_check()

    @cached_property
    def row_centered_rms(self) -> float:
        """The RMS error after subtracting each row's mean, in standard deviations of the remaining noise.

        0 if there is no `row_centered_noise` or no IN_STATISTICS element.
        """
        row_noise = self.expected.row_centered_noise
        in_statistics = self.get_mask(IN_STATISTICS)
        if row_noise is None or not in_statistics.any():
            return 0.0
        error = np.where(in_statistics, self.actual - self.exact, 0).reshape(self.expected.shape)
        centered_error = (error - error.mean(-1, keepdims=True)).ravel()
        variance = row_noise.variance.ravel() + self.output_rounding_bound**2 / 3
        return math.sqrt(np.mean(centered_error[in_statistics] ** 2 / variance[in_statistics]))

    def find_failed_statistical_check(self, false_positive_rate: float = FALSE_POSITIVE_RATE) -> FailedCheck | None:
        """Return the RMS or bias check that the output fails at `false_positive_rate` per check, or None.

        Always None if the elements were selected for their large errors, or are all correctly rounded. A failure is
        confirmed by a second test, in which equal exact results count once and correctly rounded elements have no
        error.
        """
        if (
            self.observed.has_selection_bias
            or not self.has_flag(INEXACT)
            or not self._run_statistical_checks(self.sample_count, self.bias, self.rms, false_positive_rate)
        ):
            return None
        # Equal results repeat one error, and a correctly rounded result is no evidence of a fault.
        in_statistics = self.get_mask(IN_STATISTICS)
        _, distinct_indices = np.unique(self.exact[in_statistics], return_index=True)
        z = np.where(self.get_mask(INEXACT), self.z, 0)[in_statistics][distinct_indices]
        return self._run_statistical_checks(z.size, float(z.mean()), math.sqrt(np.mean(z * z)), false_positive_rate)

    def _run_statistical_checks(
        self, sample_count: int, bias: float, rms: float, false_positive_rate: float
    ) -> FailedCheck | None:
        """Return the check that `rms` or `bias`, measured on `sample_count` errors, fails; None if both pass.

        Also None if `sample_count` is 0. The bias check is skipped if the expectation allows bias.
        """
        expected = self.expected
        if not sample_count:
            return None
        rms_sample_count = min(sample_count, expected.effective_sample_size) * self.observed.tile_count
        if rms > compute_rms_threshold(rms_sample_count, expected.allows_bias, false_positive_rate):
            return FailedCheck.RMS
        bias_sample_count = min(sample_count, expected.bias_sample_count)
        if not expected.allows_bias and abs(bias) > compute_bias_threshold(bias_sample_count, rms, false_positive_rate):
            return FailedCheck.BIAS
        return None


def compare_output(observed: Observation, expected: Expectation) -> Comparison:
    """Compare `observed` with the budget in `expected`. Their shapes and types must match.

    Ties in a TopK or ArgMax result are resolved first. Elements outside `observed.known_mask` or in
    `expected.padding_mask` get no flags, and those in `expected.excused_mask` count as vacuous.
    """
    tied_rank_count = int(np.count_nonzero(expected.bound == np.inf)) if expected.ranked else 0
    expected = resolve_ties(observed.values, expected)
    if expected.padding_mask is not None:
        known_mask = True if observed.known_mask is None else observed.known_mask
        observed = replace(observed, known_mask=~expected.padding_mask & known_mask)
    actual = flatten_readonly(widen_array(observed.values))
    centred = _shift_to_nearest_centre(actual, expected)
    if is_float(expected.dtype):
        out, flags = np.empty((4, actual.size)), np.empty(actual.size, np.uint8)
        arrays = flatten_readonly(centred.exact), flatten_readonly(expected.bound), flatten_readonly(expected.variance)
        _compare_floats(
            actual,
            *arrays,
            get_float_format(expected.dtype),
            expected.has_final_rounding,
            expected.may_flush,
            out,
            flags,
        )
    else:
        out, flags = _compare_integers(actual, centred)
    if expected.excused_mask is not None:
        excused_mask = expected.excused_mask.ravel()
        flags[excused_mask] = flags[excused_mask] & ~np.uint8(INFORMATIVE) | VACUOUS
    if observed.known_mask is not None:
        unknown_mask = ~observed.known_mask.ravel()
        flags[unknown_mask] = out[1, unknown_mask] = out[3, unknown_mask] = 0
    budget, error_ratio, deviation, z = out
    return Comparison(observed, expected, actual, budget, error_ratio, deviation, z, flags, tied_rank_count)


def _shift_to_nearest_centre(actual: Array, expected: Expectation) -> Expectation:
    """Return `expected` with each exact value replaced by `actual` clipped to `expected.centre_range`.

    Nothing changes without a `centre_range`, or where `actual` is NaN.
    """
    if expected.centre_range is None:
        return expected
    nearest = np.clip(actual.reshape(expected.shape), *expected.centre_range).astype(expected.exact.dtype)
    return replace(expected, exact=np.where(nearest == nearest, nearest, expected.exact))


def _compare_integers(actual: Array, expected: Expectation) -> tuple[Array, Array]:
    """Compare the flat integer array `actual` with `expected`.

    Return the four rows and the flags that `_compare_floats` writes for floats. The signed errors are all 0, so
    integers take no part in the statistical checks.
    """
    exact = flatten_readonly(expected.exact).astype(actual.dtype)
    distance = ulp_distance(actual, exact)
    budget = np.floor(flatten_readonly(expected.bound))
    is_unspecified = budget == np.inf
    is_violation = distance > budget
    if expected.result_range:
        low, high = (flatten_readonly(np.broadcast_to(endpoint, expected.shape)) for endpoint in expected.result_range)
        is_violation |= ((actual < low) | (actual > high)) & ~is_unspecified
    ratio = distance / np.maximum(budget, 0.5)
    ratio = np.where(is_violation, np.maximum(ratio, _MIN_VIOLATION_RATIO), ratio)
    # Any tie can differ by 1, so that does not make a budget vacuous, unless the result is boolean.
    vacuous_threshold = 1 if actual.dtype.kind == "b" else np.maximum(np.abs(exact * 1.0), 2)
    is_vacuous = (budget >= vacuous_threshold) & ~is_unspecified & (distance > 0)
    flags = np.zeros(actual.size, np.uint8)
    for flag, mask in (
        (VIOLATION, is_violation),
        (INEXACT, distance > 0),
        (UNSPECIFIED, is_unspecified),
        (VACUOUS, is_vacuous),
    ):
        flags[mask] |= flag
    flags[~is_vacuous & ~is_unspecified] |= INFORMATIVE
    return np.stack([budget, ratio, np.maximum(budget, 0.5) / math.sqrt(3), np.zeros(actual.size)]), flags
