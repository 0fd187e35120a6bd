"""Measure how well a candidate result accounts for an output's error, and how unlikely that is by chance.

If the error is unrelated to the candidate, its direction among n elements is random, and the probability
that it falls within a fraction ρ of its own length from a given point is at most ρⁿ. So a match provides
n·log2(1/ρ) bits of evidence.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..bounds.comparison import UNSPECIFIED, VIOLATION, Comparison
from ..formats import Array, compare_equal, compute_ulps, get_float_format, is_float, round_to_dtype, widen_array
from ..ulp import ulp_distance
from .thresholds import MAX_UNEXPLAINED_FRACTION

_UNIFORM_ROUNDING_STD = 1 / math.sqrt(12)  # the standard deviation of one rounding, in ULP
# The distance of a wrong NaN or infinity, in deviations: more than any finite float32 error.
_NON_FINITE_DISTANCE = 2.0**30


@dataclass(frozen=True)
class MatchEvidence:
    """The strength of the evidence for a fault."""

    unexplained_fraction: float  # of the squared error
    bits: float


@dataclass(frozen=True)
class CandidateErrors:
    """An output's distances from the exact and a candidate result, in standard deviations of correct rounding.

    The arrays hold only the comparable elements.
    """

    error: Array  # from the exact result
    residual: Array  # from the candidate result
    output_rounding: Array  # the output's own rounding, which no explanation removes
    scale_direction: Array  # the direction in which a common factor would move it
    changed_mask: Array  # where the two results differ
    exact: Array

    @property
    def unexplained_fraction(self) -> float:
        """The fraction of the squared error that the candidate leaves unexplained. 1 if there is no error."""
        squared_error = float(self.error @ self.error)
        return float(self.residual @ self.residual) / squared_error if squared_error else 1.0

    @property
    def explains_most_error(self) -> bool:
        """Whether the squared residual is at most MAX_UNEXPLAINED_FRACTION of the squared error.

        That must hold both for their sums and for their maxima.
        """
        if not self.unexplained_fraction <= MAX_UNEXPLAINED_FRACTION:
            return False
        return bool(np.max(self.residual**2) <= MAX_UNEXPLAINED_FRACTION * np.max(self.error**2))

    @property
    def is_nearer_for_most_elements(self) -> bool:
        """Whether at least half of the elements that the candidate changes are nearer to it than to the exact result."""
        is_nearer = np.abs(self.residual[self.changed_mask]) <= np.abs(self.error[self.changed_mask])
        return 2 * int(is_nearer.sum()) >= is_nearer.size

    def compute_evidence(self, max_sample_count: float = math.inf, fitted_parameter_count: int = 0) -> MatchEvidence:
        """Return the evidence for the candidate, counting at most `max_sample_count` independent errors.

        Each of `fitted_parameter_count` fitted parameters removes one of them.
        """
        error, residual, rounding = (
            array[self.changed_mask] for array in (self.error, self.residual, self.output_rounding)
        )
        sample_count = min(self._count_independent_errors(), max_sample_count) - fitted_parameter_count
        return MatchEvidence(self.unexplained_fraction, _compute_evidence_bits(sample_count, error, residual, rounding))

    def compute_scale_free_evidence(self, max_sample_count: float = math.inf) -> MatchEvidence:
        """Return the evidence for the candidate, counting any common scale factor as only one element.

        Correct rounding errors may share such a factor. At most `max_sample_count` independent errors count. Without a
        scale direction, as for integers, this equals `compute_evidence`.
        """
        direction_norm_squared = float(self.scale_direction @ self.scale_direction)
        if not direction_norm_squared or not self.changed_mask.any():
            return self.compute_evidence(max_sample_count)
        scale_error, scale_residual = (
            self.scale_direction * (self.scale_direction @ array) / direction_norm_squared
            for array in (self.error, self.residual)
        )
        error, residual = self.error - scale_error, self.residual - scale_residual
        sample_count = min(self._count_independent_errors(error), max_sample_count) - 1
        bits = _compute_evidence_bits(sample_count, error, residual, self.output_rounding)
        bits += _compute_evidence_bits(1, scale_error, scale_residual, self.output_rounding)
        squared_error = float(error @ error)
        return MatchEvidence(float(residual @ residual) / squared_error if squared_error else 1.0, bits)

    def _count_independent_errors(self, error: Array | None = None) -> float:
        """Return the effective number of independent elements in `error` (default: the output's error).

        It is (Σ|e|)² / Σe², so that dominant errors hide the others, and at most the number of distinct exact results.
        Only elements in `changed_mask` count; the result is 0 if they have no error.
        """
        magnitudes = np.abs(self.error if error is None else error)[self.changed_mask]
        if not magnitudes.any():
            return 0.0
        effective_count = float(magnitudes.sum() ** 2 / (magnitudes @ magnitudes))
        return min(effective_count, np.unique(self.exact[self.changed_mask]).size)


def _compute_evidence_bits(sample_count: float, error: Array, residual: Array, rounding: Array) -> float:
    """Return `sample_count` × log2(‖`error`‖ / ‖`residual`‖): the evidence that a match is not chance.

    The residual's norm counts as no smaller than that of the output's own `rounding`. The result is 0 unless that norm
    is positive and below the error's, and `sample_count` is positive.
    """
    squared_residual = max(float(residual @ residual), float(rounding @ rounding))
    squared_error = float(error @ error)
    if not squared_error > squared_residual > 0:
        return 0.0
    return max(sample_count, 0) * math.log2(squared_error / squared_residual) / 2


def get_comparable_mask(comparison: Comparison) -> Array:
    """Return a flat mask of the elements of `comparison` that are known and have a specified result.

    An infinity that the budget admits for a finite result is excluded, since many roundings produce it.
    """
    is_admitted_infinity = np.isinf(comparison.actual) & np.isfinite(comparison.exact) & ~comparison.get_mask(VIOLATION)
    is_usable = ~comparison.get_mask(UNSPECIFIED) & ~is_admitted_infinity
    known_mask = comparison.observed.known_mask
    return is_usable if known_mask is None else is_usable & known_mask.ravel()


def measure_candidate_errors(comparison: Comparison, candidate: Array) -> CandidateErrors:
    """Return the distances of the output in `comparison` from the exact result and from `candidate`.

    Only comparable elements are included. A wrong NaN or infinity has the distance _NON_FINITE_DISTANCE.
    """
    is_usable, dtype = get_comparable_mask(comparison), comparison.expected.dtype
    actual = comparison.actual[is_usable]
    exact = comparison.exact[is_usable]
    candidate = widen_array(candidate).ravel()[is_usable]
    if not is_float(dtype):
        exact, candidate = exact.astype(actual.dtype), candidate.astype(actual.dtype)
        error, residual = (ulp_distance(actual, reference) / _UNIFORM_ROUNDING_STD for reference in (exact, candidate))
        return CandidateErrors(error, residual, np.ones(error.size), np.zeros(error.size), exact != candidate, exact)
    max_magnitude = np.nan_to_num(np.abs([actual, exact, candidate]), posinf=0).max(0)
    rounding = np.maximum(
        compute_ulps(max_magnitude, get_float_format(dtype)) * _UNIFORM_ROUNDING_STD, np.finfo(float).tiny
    )
    scale = np.fmax(comparison.deviation[is_usable], rounding)

    def compute_distance(result: Array) -> Array:
        """Return the output's signed distance from `result`, in deviations; a wrong NaN or infinity is very large."""
        distances = (actual - result) / scale
        if np.isfinite(distances).all():
            return distances
        non_finite_distances = np.where(compare_equal(actual, round_to_dtype(result, dtype)), 0, _NON_FINITE_DISTANCE)
        return np.where(np.isfinite(distances), distances, non_finite_distances)

    scale_direction = np.nan_to_num(exact / scale, posinf=0, neginf=0)
    return CandidateErrors(
        compute_distance(exact),
        compute_distance(candidate),
        rounding / scale,
        scale_direction,
        ~compare_equal(exact, candidate),
        exact,
    )


def compute_max_evidence_bits(comparison: Comparison) -> float:
    """Return the evidence that a perfect match would give: one that leaves only the output's own rounding.

    It is 0 if no element of `comparison` is in the statistical tests.
    """
    if not comparison.sample_count:
        return 0.0
    ulps = compute_ulps(comparison.exact, get_float_format(comparison.expected.dtype))
    rounding = ulps * _UNIFORM_ROUNDING_STD / comparison.deviation
    sample_count = min(comparison.sample_count, comparison.expected.effective_sample_size)
    return _compute_evidence_bits(sample_count, comparison.z, np.zeros(0), rounding[comparison.z != 0])
