"""The tightest line atol + rtol·|x| above an envelope of errors, for a given distribution of the results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..formats import Array, FloatFormat, compute_ulp
from ..jit import compile_cached
from ..results.row import SummaryRow
from ..results.summary import ZERO_BINADE
from .tolerance import Tolerance

_BINADE_MIDPOINT = 1.4  # the geometric middle of a binade
_NO_BINADES, _NO_COUNTS = np.zeros(0, np.int64), np.zeros(0, np.int64)
_MAX_LOG = 700.0  # its exponential is finite in float64
# Where many results are tiny, as in Gelu's tail, a huge rtol allows the least error on average, and tests nothing.
# So rtol exceeds what the largest errors need by at most this factor, and then by itself passes no error of 1/64.
_MAX_SLOPE_RATIO, _MAX_RAISED_SLOPE = 32.0, 1 / 64


@dataclass(frozen=True)
class BoundingLines:
    """Two tolerances above one envelope."""

    tightest: Tolerance
    relative: Tolerance  # it has the largest rtol, and an atol only for subnormal results
    max_ulps: float  # the largest error of the envelope, in ULP


@dataclass(frozen=True)
class ResultDistribution:
    """The distribution of the magnitudes of some tensors' results."""

    magnitudes: Array  # typical values of |expected|
    weights: Array  # the fraction of the results near each

    @classmethod
    def from_rows(cls, rows: Sequence[SummaryRow]) -> Self:
        """Return the distribution of the nonzero results of `rows`."""
        binades = np.concatenate([_NO_BINADES, *[row.binades for row in rows]])
        counts = np.concatenate([_NO_COUNTS, *[row.binade_count for row in rows]])
        return cls(*_compute_magnitude_distribution(binades, counts))

    def compute_mean_log(self, tolerance: Tolerance) -> float:
        """Return the mean logarithm of the error that `tolerance` allows."""
        return _compute_mean_log_tolerance(self.magnitudes, self.weights, float(tolerance.atol), float(tolerance.rtol))

    def compute_looseness(self, tolerance: Tolerance, reference: Tolerance) -> float:
        """Return how many times more error `tolerance` allows than `reference`, as a geometric mean over the results."""
        return math.exp(min(self.compute_mean_log(tolerance) - self.compute_mean_log(reference), _MAX_LOG))

    def compute_max_looseness(self, tolerance: Tolerance, reference: Tolerance) -> float:
        """Return the most times more error that `tolerance` allows than `reference`, at any of the magnitudes."""
        with np.errstate(all="ignore"):
            ratios = tolerance.compute_allowed_error(self.magnitudes) / reference.compute_allowed_error(self.magnitudes)
        return float(np.fmax.reduce(ratios, initial=0))

    def fit_lines(self, envelope: Array, fmt: FloatFormat, rounding_ulps: float) -> BoundingLines:
        """Return the lines above `envelope`, with `rounding_ulps` ULP of `fmt` added to their rtol."""
        relative, tightest, max_ulps = _fit_lines(envelope, self.magnitudes, self.weights, fmt, float(rounding_ulps))
        return BoundingLines(Tolerance(*tightest.tolist()), Tolerance(*relative.tolist()), max_ulps)


@compile_cached()
def _compute_mean_log_tolerance(magnitudes: Array, weights: Array, atol: float, rtol: float) -> float:
    """Return the mean of log(`atol` + `rtol`·x) over the `magnitudes` x, weighted by `weights`.

    Each logarithm is capped at `_MAX_LOG`, and that of 0 counts as `-_MAX_LOG`.
    """
    total = 0.0
    for magnitude, weight in zip(magnitudes, weights):  # noqa: B905 (numba has no `strict`)
        allowed_error = atol + rtol * magnitude
        total += weight * (min(math.log(allowed_error), _MAX_LOG) if allowed_error > 0 else -_MAX_LOG)
    return total


@compile_cached(error_model="numpy")
def _fit_lines(
    envelope: Array, magnitudes: Array, weights: Array, fmt: FloatFormat, rounding_ulps: float
) -> tuple[Array, Array, float]:
    """Return the fields of `BoundingLines`: the relative line, the tightest line and the largest error in ULP.

    A line is an (atol, rtol) pair. The tightest has the smallest mean logarithm of the allowed error at `magnitudes`,
    weighted by `weights`.
    """
    points, errors = envelope[0::2].copy(), envelope[1::2].copy()
    if not points.size:
        return np.array([0.0, fmt.eps]), np.array([0.0, fmt.eps]), 0.0
    max_slope = max_ulps = 0.0
    for i in range(points.size):
        max_slope = max(max_slope, errors[i] / points[i]) if points[i] >= fmt.min_normal else max_slope
        max_ulps = max(max_ulps, errors[i] / compute_ulp(points[i], fmt))
    last_slope = min(errors[-1] / points[-1], max_slope)
    slope_limit = max(last_slope, min(_MAX_SLOPE_RATIO * max(last_slope, fmt.eps), _MAX_RAISED_SLOPE))
    # The best line touches the envelope along one of its edges, or passes through the origin.
    edge_slopes = np.minimum(np.maximum(np.diff(errors) / np.diff(points), 0), max_slope)
    slopes = np.concatenate((np.zeros(1), np.sort(edge_slopes), np.array([max_slope])))
    lines, min_cost, best_index = np.empty((slopes.size, 2)), np.inf, 0
    for k, slope in enumerate(slopes):
        lines[k] = max(np.max(errors - slope * points), 0.0), max(slope + rounding_ulps * fmt.eps, fmt.eps)
        cost = _compute_mean_log_tolerance(magnitudes, weights, lines[k, 0], lines[k, 1])
        if cost < min_cost and slope <= slope_limit * (1 + fmt.eps):
            min_cost, best_index = cost, k
    return lines[-1], lines[best_index], max_ulps


@compile_cached()
def _compute_magnitude_distribution(binades: Array, counts: Array) -> tuple[Array, Array]:
    """Return a representative magnitude of each nonzero binade in `binades`, and its fraction of `counts`."""
    nonzero_mask = binades != ZERO_BINADE
    if not nonzero_mask.any():
        return np.zeros(0), np.zeros(0)
    min_binade = binades[nonzero_mask].min()
    totals = np.bincount(binades[nonzero_mask] - min_binade, counts[nonzero_mask] * 1.0)
    used_offsets = np.flatnonzero(totals)
    return _BINADE_MIDPOINT * 2.0 ** np.minimum(used_offsets + min_binade, 1022), totals[used_offsets] / totals.sum()
