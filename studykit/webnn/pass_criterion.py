"""WPT's own pass criterion, which differs from studykit's verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..formats import Array, is_float, widen_array
from ..results.extra_columns import WptMetric
from ..ulp import ulp_distance
from .subtest import TranslatedSubtest


@dataclass(frozen=True)
class WptCheckResult:
    """The result of WPT's check of some outputs. WPT stops at the first failing element and reports it."""

    max_distance: float  # over every element checked
    distance: float | None = None  # of the first failing element; None if all pass
    actual: float = 0.0
    expected: float = 0.0


def compute_wpt_distances(actual: Array, expected: Array) -> Array:
    """Return WPT's ULP distances between `actual` and `expected`; an infinity is one past the largest finite value.

    Two NaNs have distance 0, and a NaN and a number have an infinite one.
    """
    if not is_float(actual.dtype):
        return ulp_distance(actual, expected).astype(float)

    def to_ordinal(values: Array) -> Array:
        """Return the signed index of each float in `values` among the representable numbers, with both zeros at 0."""
        bits = np.ascontiguousarray(values).view(f"i{values.itemsize}").astype(np.int64)
        return np.where(bits < 0, -(bits & (2 ** (8 * values.itemsize - 1) - 1)), bits)

    is_actual_nan = np.isnan(actual)
    is_expected_nan = np.isnan(expected)
    nan_distances = np.where(is_actual_nan & is_expected_nan, 0, np.inf)
    return np.where(is_actual_nan | is_expected_nan, nan_distances, np.abs(to_ordinal(actual) - to_ordinal(expected)))


def find_first_failure(
    subtest: TranslatedSubtest, outputs: Sequence[Array], tolerance: float | None = None
) -> WptCheckResult:
    """Return WPT's result for `outputs`: the largest distance, and the values of the first element beyond `tolerance`.

    The result's `distance` is None if all pass. The metric is that of `subtest`, whose own tolerance is the default. A
    shape or dtype mismatch gives infinite distances and NaN values.
    """
    expected_specs = [(shape, expected.dtype) for expected, _, shape in subtest.expected_outputs]
    if [(output.shape, output.dtype) for output in outputs] != expected_specs:
        return WptCheckResult(np.inf, np.inf, np.nan, np.nan)
    if tolerance is None:
        tolerance = subtest.tolerance
    max_distance = 0.0
    first_failure_values = None
    for output, (expected, unrounded, _) in zip(outputs, subtest.expected_outputs, strict=True):
        actual = output.ravel()[: expected.size]
        distances = compute_wpt_distances(actual, expected)
        if subtest.metric == WptMetric.ATOL:
            with np.errstate(invalid="ignore"):
                errors = np.abs(widen_array(actual) - unrounded)
                distances = np.where(np.isfinite(errors), errors, np.where(distances, np.inf, 0))
        failing_indices = np.flatnonzero(distances > tolerance)
        max_distance = max(max_distance, float(distances.max(initial=0)))
        if failing_indices.size and not first_failure_values:
            index = failing_indices[0]
            first_failure_values = (
                float(distances[index]),
                float(widen_array(actual)[index]),
                float(widen_array(unrounded)[index]),
            )
    return WptCheckResult(max_distance, *(first_failure_values or ()))
