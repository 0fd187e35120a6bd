"""Rounding error bounds of sums. docs/method.md derives the terms."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.extending import register_jitable

from ..formats import Array, FloatFormat, compute_ulp, flatten_readonly
from ..jit import compile_cached

# The bound on a long sum, in standard deviations. Rounding errors are sub-Gaussian, so for given partial sums
# they exceed it with probability under 2·exp(−8²/2) = 3e-14. The partial sums vary too, raising that to 3e-11.
SIGMAS = 8.0
# The lane counts of the simulated orders. Other counts give partial sums no larger than these do.
SIMULATED_LANE_COUNTS = (1, 2, 3, 4, 8, 16)
# Independent errors of random sign exceed this many standard deviations once in 1,500 sums.
DRIFT_SIGMAS = 4.0
# The fraction of the terms' magnitudes up to which drift counts as rounding. An accumulator that loses more
# has stagnated: it has fewer than four correct bits, and the exact partial sums no longer approximate it.
# Such an order gets no budget.
MAX_DRIFT_FRACTION = 1 / 16
# A measured variance is used from this multiple of the modelled one. Below it, the model's margin covers it:
# it takes each ULP at its largest, which makes it about twice the true variance.
DEPENDENT_VARIANCE_RATIO = 2.0
ORDER_MARGIN = 3  # the size of the partial sums varies widely between summation orders
FLUSHED_PARTIAL_COUNT = 2  # a sum is subnormal as it starts and as it ends; passing zero on the way is rare
_MIN_FLOAT32_PRODUCT_COUNT = 2**24  # from this many products, `sum_squared_products` tries float32
# If every sum of squares is between this and its inverse, float32 lost no significant term.
_MIN_FLOAT32_SUM_OF_SQUARES = 2.0**-40
_BINADE_COUNT = 64  # drift is accumulated by the accumulator's exponent, modulo this


@dataclass(frozen=True)
class SumErrorBound:
    """The rounding error that the additions and multiplications of a sum introduce."""

    error_bound: Array
    variance: Array  # of the zero-mean component
    drift: Any = 0.0  # a bound on the systematic component

    def add_variance(self, variance: Array) -> "SumErrorBound":
        """Return this error combined with an independent zero-mean error of the given `variance`."""
        return SumErrorBound(self.error_bound + SIGMAS * np.sqrt(variance), self.variance + variance, self.drift)


@dataclass(frozen=True)
class PartialSumStatistics:
    """Statistics of each sum, from simulating its partial sums in the common summation orders."""

    partial_squares: Array  # the sum of the squares of the partial sums, in the order that has the largest
    drift: Array


def estimate_sum_error(
    total: Array, sum_of_squares: Array, term_count: Any, u: float, underflow_loss: float, margin: float = ORDER_MARGIN
) -> SumErrorBound:
    """Return the modelled error of adding `term_count` terms, given their `total` and `sum_of_squares`.

    `u` is the unit roundoff, and `underflow_loss` the most that one term can lose to underflow. The estimate
    holds for any order that does not depend on the terms' values. `margin` is passed to `estimate_partial_mean_square`.
    """
    if np.ndim(term_count):
        term_counts = flatten_readonly(np.broadcast_to(term_count, total.shape) * 1.0)
    else:
        term_counts = np.array([term_count], float)
    out = np.empty((2, total.size))
    _sum_error_kernel(
        flatten_readonly(total),
        flatten_readonly(np.broadcast_to(sum_of_squares, total.shape)),
        term_counts,
        u,
        underflow_loss,
        float(margin),
        out,
    )
    return SumErrorBound(out[0].reshape(total.shape), out[1].reshape(total.shape))


@compile_cached(nogil=True, error_model="numpy")
def _sum_error_kernel(
    totals: Array, sum_of_squares: Array, term_counts: Array, u: float, underflow_loss: float, margin: float, out: Array
) -> None:
    """Write each sum's modelled error bound to `out[0]` and its variance to `out[1]`; see `estimate_sum_error`."""
    for i in range(totals.size):
        term_count = term_counts[i if term_counts.size > 1 else 0]
        term_loss = underflow_loss if sum_of_squares[i] > 0 else 0.0
        # No partial sum exceeds √(term_count·sum_of_squares).
        out[0, i] = term_count * u * np.sqrt(term_count * sum_of_squares[i]) + term_count * term_loss
        mean_square = estimate_partial_mean_square(totals[i], sum_of_squares[i], margin)
        out[1, i] = (
            u * u / 3 * ((term_count - 1) * mean_square + sum_of_squares[i]) + term_count * term_loss * term_loss / 3
        )


@register_jitable
def estimate_partial_mean_square(total: Array, sum_of_squares: Array, margin: float = ORDER_MARGIN) -> Array:
    """Estimate the mean square of a sum's partial sums from its `total` and its terms' `sum_of_squares`.

    Averaged over all orders it is total²/3 + sum_of_squares/6. The second term is multiplied by `margin`.
    """
    return total * total / 3 + margin * sum_of_squares / 6


def sum_squared_products(a: Array, b: Array) -> Array:
    """Return the sum of the squared terms of each element of `a @ b`.

    From _MIN_FLOAT32_PRODUCT_COUNT products, it is computed in float32, which is twice as fast and accurate enough for
    a bound, unless a result is too near the limits of that format's range.
    """
    if max(a.size * b.shape[-1], b.size * a.shape[-2]) >= _MIN_FLOAT32_PRODUCT_COUNT:
        float32_result = np.square(a, dtype=np.float32) @ np.square(b, dtype=np.float32)
        if (
            float32_result.min() > _MIN_FLOAT32_SUM_OF_SQUARES
            and float32_result.max() < 1 / _MIN_FLOAT32_SUM_OF_SQUARES
        ):
            return float32_result.astype(np.float64)
    return (a * a) @ (b * b)


def sum_product_signs(a: Array, b: Array) -> Array:
    """Return the number of positive terms minus negative terms in each element of `a @ b`.

    float32 counts exactly up to 2²⁴ terms; longer sums use float64.
    """
    dtype = np.float32 if a.shape[-1] <= 2**24 else np.float64
    return (np.sign(a).astype(dtype) @ np.sign(b).astype(dtype)).astype(np.float64)


@compile_cached(nogil=True, error_model="numpy")
def _simulate_lane_order(terms: Array, lane_count: int, fmt: FloatFormat, scratch: Array) -> tuple[float, float]:
    """Add `terms` round-robin in `lane_count` accumulators; return the sum of squared partial sums and the drift.

    The drift is the systematic rounding error in `fmt`. An accumulator is a multiple of its own ULP. So while it stays
    in one binade (between two powers of two), the error of adding a term is exactly that of rounding the term to this
    ULP. Equal terms then have equal errors, and small ones are lost. Only binades whose error exceeds DRIFT_SIGMAS
    deviations count as drift. `scratch` is overwritten.
    """
    scratch[:] = 0
    sums, errors, squared_errors = scratch[0], scratch[1], scratch[2]
    partial_squares = 0.0
    lane = 0
    for term in terms:
        sums[lane] += term
        partial_squares += sums[lane] * sums[lane]
        ulp = compute_ulp(sums[lane], fmt)
        error = np.rint(term / ulp) * ulp - term
        binade = int(np.float64(ulp).view(np.int64) >> 52) & (_BINADE_COUNT - 1)
        errors[binade] += error
        squared_errors[binade] += error * error
        lane = lane + 1 if lane + 1 < lane_count else 0
    drift = 0.0
    for binade in range(_BINADE_COUNT):
        if errors[binade] ** 2 > DRIFT_SIGMAS**2 * squared_errors[binade]:
            drift += abs(errors[binade])
    return partial_squares, drift


@compile_cached(nogil=True, error_model="numpy")
def _simulate_orders_kernel(rows: Array, columns: Array, fmt: FloatFormat, flush_subnormals: bool, out: Array) -> None:
    """Simulate the dot product of each of `rows` with each of `columns` in reversed and multi-lane orders.

    Write the largest sum of squared partial sums to `out[0]` and the largest drift to `out[1]`. A drift above
    MAX_DRIFT_FRACTION of the terms' magnitudes is ignored. `flush_subnormals` adds the loss of subnormal terms to the
    drift.
    """
    terms, scratch = np.empty(rows.shape[1]), np.empty((3, _BINADE_COUNT))
    for i in range(rows.shape[0]):
        for j in range(columns.shape[0]):
            magnitude_sum = subnormal_sum = subnormal_squares = 0.0
            for k in range(terms.size):
                terms[k] = rows[i, k] * columns[j, k]
                magnitude_sum += abs(terms[k])
                if abs(terms[k]) < fmt.min_normal:
                    subnormal_sum += terms[k]
                    subnormal_squares += terms[k] * terms[k]
            partial_squares, drift = _simulate_lane_order(terms[::-1].copy(), 1, fmt, scratch)
            max_drift = MAX_DRIFT_FRACTION * magnitude_sum
            drift = drift if drift <= max_drift else 0.0
            for lane_count in SIMULATED_LANE_COUNTS:
                other_squares, other_drift = _simulate_lane_order(terms, lane_count, fmt, scratch)
                partial_squares = max(partial_squares, other_squares)
                drift = max(drift, other_drift) if other_drift <= max_drift else drift
            out[0, i, j] = partial_squares
            out[1, i, j] = drift
            if flush_subnormals:  # with FMA, only some of the subnormal terms are lost
                out[1, i, j] += abs(subnormal_sum) + DRIFT_SIGMAS * np.sqrt(subnormal_squares)


def simulate_partial_sums(a: Array, b: Array, fmt: FloatFormat, flush_subnormals: bool) -> PartialSumStatistics:
    """Return the partial sum statistics of `a @ b`, for stacks of matrices, with an accumulator of format `fmt`.

    NaN and infinite statistics become 0. With `flush_subnormals`, the drift includes the loss of subnormal terms.
    """
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = np.broadcast_to(a, (*batch_shape, *a.shape[-2:]))
    b = np.broadcast_to(b, (*batch_shape, *b.shape[-2:]))
    out = np.empty((*batch_shape, 2, a.shape[-2], b.shape[-1]))
    for index in np.ndindex(*batch_shape):
        rows = np.array(a[index], np.float64, order="C")
        columns = np.array(b[index].T, np.float64, order="C")
        _simulate_orders_kernel(rows, columns, fmt, flush_subnormals, out[index])
    out = np.nan_to_num(out, posinf=0)
    return PartialSumStatistics(out[..., 0, :, :], out[..., 1, :, :])


def simulate_running_sums(terms: Array, fmt: FloatFormat) -> PartialSumStatistics:
    """Return the partial sum statistics of a cumulative sum of `terms` along the last axis, in format `fmt`.

    The drift is capped at MAX_DRIFT_FRACTION of the terms' magnitudes. Non-finite `partial_squares` become 0.
    """
    partial_sums = np.cumsum(terms, -1)
    ulps = np.maximum(np.ldexp(fmt.eps / 2, np.frexp(partial_sums)[1]), fmt.min_subnormal)
    errors = np.nan_to_num(np.rint(terms / ulps) * ulps - terms)
    drift = np.maximum.accumulate(np.abs(np.cumsum(errors, -1)), -1)
    max_drift = MAX_DRIFT_FRACTION * np.cumsum(np.abs(terms), -1)
    return PartialSumStatistics(np.nan_to_num(np.cumsum(partial_sums**2, -1), posinf=0), np.fmin(drift, max_drift))
