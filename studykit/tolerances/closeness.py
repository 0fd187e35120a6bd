"""Compare a result with its expected values under a tolerance."""

from dataclasses import dataclass

import numpy as np

from ..formats import Array, is_float, widen_array
from ..ulp import ulp_distance
from .tolerance import Tolerance


@dataclass(frozen=True)
class ElementErrors:
    """The errors of a result's elements, flattened. An error is infinite where a NaN or an infinity differs."""

    shape: tuple[int, ...]
    actual: Array
    expected: Array
    ulp_distances: Array
    errors: Array

    @classmethod
    def measure(cls, actual: Array, expected: Array) -> "ElementErrors":
        """Return the errors of `actual` from `expected`, which has the same shape and dtype."""
        ulp_distances = np.ravel(ulp_distance(actual, expected))
        actual_values, expected_values = widen_array(actual).ravel(), widen_array(expected).ravel()
        with np.errstate(all="ignore"):
            errors = np.abs(actual_values - expected_values) if is_float(actual.dtype) else ulp_distances * 1.0
        errors = np.where(ulp_distances == 0, 0, np.where(errors < np.inf, errors, np.inf))
        return cls(actual.shape, actual_values, expected_values, ulp_distances, errors)

    def describe_failure(self, tolerance: Tolerance) -> str | None:
        """Return how the errors exceed `tolerance`, or None if they pass its test of each element and its RMS limit."""
        with np.errstate(all="ignore"):
            magnitudes = np.nan_to_num(np.abs(self.expected * 1.0), posinf=0)
            allowed_errors = tolerance.compute_allowed_error(magnitudes)
            error_ratios = np.where(self.errors == 0, 0, self.errors / allowed_errors)
            return self._describe_element_failure(error_ratios, allowed_errors) or self._describe_rms_failure(
                tolerance, magnitudes
            )

    def _describe_element_failure(self, error_ratios: Array, allowed_errors: Array) -> str | None:
        """Return how many of `error_ratios` exceed 1, and the worst element; None if none does."""
        index = int(error_ratios.argmax())
        if error_ratios[index] <= 1:
            return None
        coordinates = [int(n) for n in np.unravel_index(index, self.shape)]
        distance = f"{self.ulp_distances[index]:,} ULP" if self.errors[index] < np.inf else "a NaN or an infinity"
        return (
            f"{np.sum(error_ratios > 1):,} of {error_ratios.size:,} elements exceed the tolerance.\n"
            f"  worst: element {coordinates} is {self.actual[index]}, expected {self.expected[index]}: {distance}, "
            f"an error of {self.errors[index]:.3g} where {allowed_errors[index]:.3g} is allowed"
        )

    def _describe_rms_failure(self, tolerance: Tolerance, magnitudes: Array) -> str | None:
        """Return the relative RMS error if it exceeds the limit of `tolerance`; the results have `magnitudes`."""
        scale = magnitudes.max()  # so that no square overflows
        if tolerance.rms is None or not scale:
            return None
        error_squares, exact_squares = (np.square(values / scale).sum() for values in (self.errors, magnitudes))
        scaled_tolerance = Tolerance(tolerance.atol / scale, tolerance.rtol)
        worst_magnitude = magnitudes[self.errors.argmax()] / scale
        if scaled_tolerance.compute_relative_rms(error_squares, exact_squares, worst_magnitude) <= tolerance.rms:
            return None
        return (
            f"the relative RMS error is {np.sqrt(error_squares / exact_squares):.3g}, where {tolerance.rms:g} is allowed, "
            "although each element is within the tolerance."
        )
