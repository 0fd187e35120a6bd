"""A tolerance, and the comparison of error summaries with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numba.extending import register_jitable

from ..formats import Array
from ..jit import compile_cached
from ..preferred_numbers import round_up_to_two_digits
from ..results.row import SummaryRow
from ..results.summary import BIN_RATIO, ZERO_BINADE

ENVELOPE_ROUNDING_FACTOR = 1.03  # an envelope's errors are rounded up, to 6 bits


@register_jitable
def _compute_allowed_error(magnitude: Any, atol: float, rtol: float, uses_max: bool) -> Any:
    """Return `atol` + `rtol`·`magnitude`, or the larger of the two terms if `uses_max` is true."""
    return np.maximum(atol, rtol * magnitude) if uses_max else atol + rtol * magnitude


@dataclass(frozen=True)
class Tolerance:
    """The criterion |actual − expected| ≤ atol + rtol·|expected|; `ulp`, if set, is an alternative ULP distance.

    `rms`, if set, also limits the relative RMS error, as `compute_relative_rms` measures it.
    """

    atol: float
    rtol: float
    ulp: int | None = None
    uses_max: bool = False  # Polygraphy's rule: an element passes if it is within atol or within rtol
    rms: float | None = None

    def compute_allowed_error(self, magnitude: Any) -> Any:
        """Return the absolute error that is allowed where |expected| equals `magnitude`."""
        return _compute_allowed_error(magnitude, self.atol, self.rtol, self.uses_max)

    def scale(self, factor: float) -> "Tolerance":
        """Return this tolerance with each limit multiplied by `factor`, and rounded up to two digits or to whole ULP."""
        atol, rtol = (round_up_to_two_digits(limit * factor) for limit in (self.atol, self.rtol))
        rms = self.rms and round_up_to_two_digits(self.rms * factor)
        return Tolerance(atol, rtol, self.ulp and round(self.ulp * factor), self.uses_max, rms)

    def compute_relative_rms(self, error_squares: float, exact_squares: float, worst_magnitude: float) -> float:
        """Return the RMS error over the RMS result, from the sums of their squares; 0 if that is not finite.

        One error as large as the tolerance allows at `worst_magnitude`, the result with the largest error, is left out.
        That keeps a tensor of a few elements from failing by chance, and changes nothing in a large one.
        """
        allowed_error = self.atol + self.rtol * worst_magnitude
        excess_squares = error_squares - allowed_error * allowed_error
        return math.sqrt(excess_squares / exact_squares) if 0 < excess_squares < math.inf and exact_squares else 0.0

    def accepts_zeros(self, max_magnitude: float | None) -> bool:
        """Return True if an all-zero output passes when the largest expected result has `max_magnitude`.

        Return False if `max_magnitude` is 0 or None.
        """
        return bool(max_magnitude and self.compute_allowed_error(max_magnitude) >= max_magnitude)


def merge_tolerances(tolerances: Sequence[Tolerance]) -> Tolerance:
    """Return the largest of each limit among `tolerances`; `ulp` and `rms` are None unless all have one.

    `tolerances` must not be empty, and `uses_max` is not carried over.
    """
    ulps = [tolerance.ulp for tolerance in tolerances if tolerance.ulp is not None]
    atol = max(tolerance.atol for tolerance in tolerances)
    rtol = max(tolerance.rtol for tolerance in tolerances)
    rms_limits = [tolerance.rms for tolerance in tolerances if tolerance.rms is not None]
    rms = max(rms_limits) if len(rms_limits) == len(tolerances) else None
    return Tolerance(atol, rtol, max(ulps) if len(ulps) == len(tolerances) else None, rms=rms)


@compile_cached(error_model="numpy")
def _accumulate_error_ratios(
    magnitudes: Array,
    errors: Array,
    tensor_indices: Array,
    atol: float,
    rtol: float,
    uses_max: bool,
    magnitude_factor: float,
    tolerance_factor: float,
    out: Array,
) -> None:
    """Set `out[t]` to the maximum of itself and the error-to-tolerance ratios of the points with `tensor_indices` t.

    The tolerance is evaluated at `magnitudes` times `magnitude_factor`, and multiplied by `tolerance_factor`.
    `uses_max` takes the larger of its two terms instead of their sum.
    """
    for i in range(magnitudes.size):
        allowed_error = (
            _compute_allowed_error(magnitudes[i] * magnitude_factor, atol, rtol, uses_max) * tolerance_factor
        )
        out[tensor_indices[i]] = max(out[tensor_indices[i]], errors[i] / allowed_error)


class TensorSummaries:
    """The error summaries of several tensors, laid out so that a tolerance is tested on all at once."""

    def __init__(self, rows: Sequence[SummaryRow]) -> None:
        """Wrap the result `rows`, one for each tensor."""
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def envelope_points(self) -> tuple[Array, Array, Array]:
        """Three arrays with the |expected|, the error and the tensor index of every envelope point."""
        envelopes = [row.envelope for row in self.rows]
        flat_points = np.concatenate([np.zeros(0), *envelopes])
        return (
            flat_points[0::2],
            flat_points[1::2],
            np.repeat(np.arange(len(self)), [len(envelope) // 2 for envelope in envelopes]),
        )

    @cached_property
    def typical_max_abs(self) -> float:
        """The largest |expected| of the median tensor, rounded down to a power of two; 0 if all results are zero.

        All-zero and empty tensors are excluded from the median.
        """
        max_binades = sorted(int(row.binades[-1]) for row in self.rows if len(row.binades))
        max_binades = [binade for binade in max_binades if binade != ZERO_BINADE]
        return 2.0 ** min(max_binades[len(max_binades) // 2], 1023) if max_binades else 0.0

    @cached_property
    def max_distances(self) -> Array:
        """The largest ULP distance of each tensor."""
        return np.array([row.max_distance for row in self.rows], float)

    @cached_property
    def mismatch_mask(self) -> Array:
        """For each tensor, whether it differs from the expected result in a NaN or an infinity."""
        return np.array([bool(row.mismatched) for row in self.rows], bool)

    @cached_property
    def _rms_terms(self) -> list[tuple[float, float, float]]:
        """The arguments of `Tolerance.compute_relative_rms` for each tensor."""
        return [
            (
                row.error_squares or 0,
                row.exact_squares or 0,
                float(row.envelope[-2]) * BIN_RATIO if len(row.envelope) else math.inf,
            )
            for row in self.rows
        ]

    def compute_relative_rms(self, tolerance: Tolerance) -> Array:
        """Return each tensor's relative RMS error as `tolerance` measures it; 0 where that is not stored or not finite."""
        return np.array([tolerance.compute_relative_rms(*terms) for terms in self._rms_terms])

    def compute_error_ratios(self, tolerance: Tolerance, use_lower_bound: bool = False) -> Array:
        """Return each tensor's largest ratio of error to `tolerance`, or to its RMS limit; a ratio above 1 fails.

        Envelopes are coarse, so the ratios are upper bounds, or lower bounds if `use_lower_bound` is true.
        """
        ratios = np.zeros(len(self.rows))
        factors = (BIN_RATIO, ENVELOPE_ROUNDING_FACTOR) if use_lower_bound else (1.0, 1.0)
        _accumulate_error_ratios(
            *self.envelope_points, float(tolerance.atol), float(tolerance.rtol), tolerance.uses_max, *factors, ratios
        )
        return np.maximum(ratios, self.compute_relative_rms(tolerance) / tolerance.rms) if tolerance.rms else ratios

    def compute_rejection_mask(self, tolerance: Tolerance, by_ulp: bool = False) -> Array:
        """Return a mask of the tensors that certainly fail `tolerance`; its ULP distance applies if `by_ulp` is true.

        A tensor with a NaN or infinity mismatch always fails. With `by_ulp`, a `ulp` of None counts as 0.
        """
        exceeds_tolerance = (
            self.max_distances > (tolerance.ulp or 0)
            if by_ulp
            else self.compute_error_ratios(tolerance, use_lower_bound=True) > 1
        )
        return exceeds_tolerance | self.mismatch_mask


@cache
def compute_failure_rate_bound(failure_count: int, trial_count: int, confidence_level: float = 0.95) -> float:
    """Return the one-sided Clopper–Pearson upper bound on the failure rate at `confidence_level`.

    `failure_count` of `trial_count` trials failed. Return 1 if all failed, or there were none.
    """
    if failure_count >= trial_count:
        return 1.0
    if not failure_count:
        return 1 - (1 - confidence_level) ** (1 / trial_count)
    from scipy.special import betaincinv  # its import takes a third of a second

    return float(betaincinv(failure_count + 1, trial_count - failure_count, confidence_level))
