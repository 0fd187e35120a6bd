"""Grade a tolerance that someone else chose, on the evidence behind a fitted one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from numbers import Real
from typing import Any

import numpy as np

from ..errors import InputError
from ..formats import DTYPES, FORMATS, is_float
from .grouping import ToleranceGroup
from .tolerance import Tolerance

MAX_LOOSENESS = 4  # a tolerance that allows more times the fitted error is too loose, even if no listed fault passes
# A tolerance is too tight if the modelled errors reach it in this share of tests. The model errs upward by about a
# quarter, which makes that a few percent of real tests.
_TIGHT_FALSE_ALARM_RATE = 1 / 2
_MIN_GROUPED_FACTOR, _MAX_GROUPED_FACTOR = 1e3, 1e9  # factors between these are written with thousands separators


class Rating(StrEnum):
    """How a tolerance compares with the errors of correct kernels and of faults."""

    TOO_TIGHT = "too tight"
    TOO_LOOSE = "too loose"
    ABOUT_RIGHT = "about right"


@dataclass(frozen=True)
class Grade:
    """The rating of a tolerance, with its evidence."""

    tolerance: Tolerance
    group: ToleranceGroup  # the evidence, with `tolerance` in place of the fitted one
    tensor_count: int  # the correct tensors that it was tried on
    failed_count: int  # those that it rejects
    max_error_ratio: float  # their largest error, as a multiple of the tolerance
    max_elements: int  # the size of the test
    expected_error_ratio: float  # that multiple as extrapolated to a correct tensor of `max_elements`
    passing_faults: Sequence[str]  # those that the fitted atol and rtol catch, and it does not
    looseness: float  # its allowed error over the fitted one, as a geometric mean; infinite for an exact result

    @property
    def rating(self) -> Rating:
        """The rating. What was observed on tensors decides before what is extrapolated."""
        if self.failed_count:
            return Rating.TOO_TIGHT
        if self.passing_faults:
            return Rating.TOO_LOOSE
        if self.expected_error_ratio > 1:
            return Rating.TOO_TIGHT
        return Rating.TOO_LOOSE if self.looseness > MAX_LOOSENESS else Rating.ABOUT_RIGHT

    def __str__(self) -> str:
        """Return the rating, the tolerance and the reasons."""
        tolerance = self.tolerance
        reasons, opposite_reasons = self._list_tightness_reasons(), self._list_looseness_reasons()
        opposite_rating = Rating.TOO_LOOSE
        if self.rating is Rating.TOO_LOOSE:
            reasons, opposite_reasons, opposite_rating = opposite_reasons, reasons, Rating.TOO_TIGHT
        if opposite_reasons:
            reasons.append(f"it is also {opposite_rating}: {'; '.join(opposite_reasons)}")
        description = (
            f"atol {tolerance.atol:.3g}, rtol {tolerance.rtol:g}" if tolerance.ulp is None else f"{tolerance.ulp} ULP"
        )
        return f"{self.rating} ({description})" + (f": {'; '.join(reasons)}" if reasons else "")

    __repr__ = __str__

    def _list_tightness_reasons(self) -> list[str]:
        """Return the evidence that the tolerance is too tight, if there is any."""
        if self.failed_count:
            counts = f"{self.failed_count} of {self.tensor_count}"
            amount = f", by up to {_format_factor(self.max_error_ratio)}" if self.max_error_ratio < np.inf else ""
            return [f"it fails {counts} correct tensor{'s' * (self.tensor_count > 1)}{amount}"]
        if self.expected_error_ratio > 1:
            amount = f" by {_format_factor(self.expected_error_ratio)}" if self.expected_error_ratio < np.inf else ""
            size_text = f"{self.max_elements:,} element{'s' * (self.max_elements > 1)}"
            return [f"no sampled tensor fails, but a correct one of {size_text} is expected to exceed it{amount}"]
        return []

    def _list_looseness_reasons(self) -> list[str]:
        """Return the evidence that the tolerance is too loose, if there is any."""
        reasons = []
        if self.looseness > MAX_LOOSENESS:
            is_exact = self.looseness == np.inf
            amount = f"{_format_factor(self.looseness)} the error of the fitted tolerance at a typical result"
            reasons.append("the result is exact" if is_exact else f"it allows {amount}")
        if self.passing_faults:
            reasons.append(f"it passes the faults {', '.join(self.passing_faults)}")
        return reasons


def _format_factor(factor: float) -> str:
    """Return `factor` with three significant digits and an "x"."""
    rounded = float(f"{factor:.3g}")
    return f"{rounded:,.0f}x" if _MIN_GROUPED_FACTOR <= rounded < _MAX_GROUPED_FACTOR else f"{rounded:g}x"


def parse_tolerance(atol: Any, rtol: Any) -> Tolerance:
    """Return the tolerance of a user's `atol` and `rtol`; raise `InputError` unless they are finite and not negative."""
    for name, value in ("atol", atol), ("rtol", rtol):
        if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
            raise InputError(f"{name} must be a finite number that is not negative, not {value!r}")
    return Tolerance(float(atol), float(rtol))


def grade_tolerance(group: ToleranceGroup, tolerance: Tolerance) -> Grade:
    """Return the grade of `tolerance` on the evidence of `group`. Its ULP distance applies if it has one."""
    by_ulp, correct_tensors = tolerance.ulp is not None, group.correct_tensors
    fitted = replace(group.tolerance, rms=None)  # atol and rtol cannot be blamed for what only the RMS limit catches
    error_ratios = (
        correct_tensors.max_distances / max(tolerance.ulp or 0, 1)
        if by_ulp
        else correct_tensors.compute_error_ratios(tolerance)
    )
    is_exact = not fitted.atol and not fitted.rtol
    return Grade(
        tolerance,
        replace(group, manual_tolerance=tolerance),
        tensor_count=len(correct_tensors),
        failed_count=group.count_false_alarms(tolerance, by_ulp),
        max_error_ratio=float(error_ratios.max(initial=0)),
        max_elements=group.target.max_elements,
        expected_error_ratio=0.0 if is_exact else _extrapolate_error_ratio(group, tolerance),
        passing_faults=sorted(group.find_caught_faults(fitted) - group.find_caught_faults(tolerance, by_ulp)),
        looseness=(
            (np.inf if tolerance.atol or tolerance.rtol else 1.0)
            if is_exact
            else group.fit.distribution.compute_looseness(tolerance, fitted)
        ),
    )


def _extrapolate_error_ratio(group: ToleranceGroup, tolerance: Tolerance) -> float:
    """Return the largest error of a typical correct tensor of the target size of `group`, over `tolerance`.

    It is 0 where nothing is extrapolated: for single roundings, exhaustive results, and a tolerance that covers the fitted one.
    """
    fitted = group.tolerance
    if tolerance.ulp is not None:
        is_covered = fitted.ulp is not None and tolerance.ulp >= fitted.ulp
    else:
        is_covered = tolerance.atol >= fitted.atol and tolerance.rtol >= fitted.rtol
    if is_covered or group.is_exhaustive:
        return 0.0
    if not is_float(DTYPES[group.dtype]):  # a result near a tie may be a step off
        return math.inf if tolerance.compute_allowed_error(1) < 1 and not tolerance.ulp else 0.0
    if group.fit.is_single_rounding:
        return 0.0
    fmt, ratios = FORMATS[group.dtype], []
    # The expected value's own rounding matters only where the output's can go the other way.
    is_flipped = group.fit.rounding_ulps == 1 and group.fit.may_round_differently(group.target.max_elements)
    rounding_ulps = group.fit.rounding_ulps - (0 if is_flipped else 1 / 2)
    for envelope in group.fit.list_error_envelopes(replace(group.target, false_alarm_rate=_TIGHT_FALSE_ALARM_RATE)):
        magnitudes, errors = envelope.reshape(-1, 2).T
        # A test of that size has no result below its share of the typical magnitude.
        magnitudes = np.maximum(magnitudes, group.basis_tensors.typical_max_abs / group.target.max_elements)
        errors = errors + rounding_ulps * fmt.eps * magnitudes
        with np.errstate(divide="ignore"):
            ratios.append(np.max(errors / tolerance.compute_allowed_error(magnitudes), initial=0))
    return float(min(ratios))
