"""The size and the false-alarm rate of the test that a tolerance is for, and the RMS limit that follows from them."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from .binade_bounds import FALSE_ALARM_PROBABILITY
from .error_profile import MIN_INDEPENDENT_COUNT, ErrorProfile

DEFAULT_MAX_ELEMENTS = 2**20  # few tests compare more, and a thousand times as many need only a third more
# A smaller tensor is covered by the allowance that the RMS test makes for one element.
_DEFAULT_RMS_ELEMENT_COUNT = 256
_RMS_RATE_SHARE = 1 / 4  # of the false alarms; the test of each element has the rest
_KERNEL_MARGIN = 1.4  # real kernels of one algorithm differ by this much in their RMS error
_ROUNDING_MARGIN = 1.1  # the variance of a rounding to nearest is known, up to the results' places in their binades
_MAX_ROUNDING_RATIO = 3  # no rounding error's square exceeds its variance by more


@dataclass(frozen=True)
class FitTarget:
    """A test that a correct tensor may fail with the probability `false_alarm_rate`."""

    false_alarm_rate: float = FALSE_ALARM_PROBABILITY
    element_count: int | None = None  # of the tensor; None is any number up to DEFAULT_MAX_ELEMENTS

    @property
    def max_elements(self) -> int:
        """The size of the largest tensor for which the rate holds."""
        return self.element_count or DEFAULT_MAX_ELEMENTS

    @property
    def element_probability(self) -> float:
        """The probability with which one element may exceed the tolerance."""
        return (1 - _RMS_RATE_SHARE) * self.false_alarm_rate / self.max_elements

    def compute_variance_ratio(self, independent_count: float) -> float:
        """Return the most by which the mean square of `independent_count` normal errors exceeds their variance.

        This is Wilson and Hilferty's approximation of the χ² quantile, at the RMS test's share of the rate.
        """
        quantile = -NormalDist().inv_cdf(_RMS_RATE_SHARE * self.false_alarm_rate)
        spread = 2 / (9 * max(independent_count, 1))
        return (1 - spread + quantile * math.sqrt(spread)) ** 3

    @property
    def rounding_variance_ratio(self) -> float:
        """The most by which the mean square of the errors of rounding the tensor exceeds their variance."""
        variance_ratio = self.compute_variance_ratio(self.element_count or _DEFAULT_RMS_ELEMENT_COUNT)
        return min(_ROUNDING_MARGIN**2 * variance_ratio, _MAX_ROUNDING_RATIO)

    def compute_rms_limit(self, profile: ErrorProfile, internal_squares: float) -> float:
        """Return the limit on the relative RMS error of kernels like those of `profile`.

        `internal_squares` replaces the profile's. Where elements share errors, a tensor of unknown size may be one row,
        and so have only one such error.
        """
        element_count = self.element_count or _DEFAULT_RMS_ELEMENT_COUNT
        internal_ratio = self.compute_variance_ratio(element_count)
        if profile.has_shared_errors:
            group_count = (self.element_count or 0) * profile.independent_count / profile.score_count
            internal_ratio += profile.shared_fraction * (self.compute_variance_ratio(group_count) - internal_ratio)
        internal_squares *= (_KERNEL_MARGIN * profile.sampling_margin) ** 2
        if profile.independent_count < MIN_INDEPENDENT_COUNT:
            internal_squares = max(internal_squares, profile.modelled_squares)
        error_squares = internal_ratio * internal_squares + self.rounding_variance_ratio * profile.rounding_squares
        return math.sqrt(error_squares / profile.result_squares) if profile.result_squares else math.nan
