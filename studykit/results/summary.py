"""Small, mergeable summaries of the errors of one output, which are stored instead of the tensor."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from ..formats import Array, FloatFormat, flatten_readonly, get_float_format, is_float, round_scalar, round_to_dtype
from ..jit import compile_cached
from ..ulp import ulp_distance, ulp_error

# The histogram of ULP distances: a bucket for each distance up to 16, then four to an octave.
HISTOGRAM_EDGES = np.array([*range(16), *(2**k * (1 + q / 4) for k in range(4, 65) for q in range(4))], float)
# Envelopes bin |expected|, eight bins per binade, and put each point at its bin's lower edge.
BIN_RATIO = 1.125
ZERO_BINADE = -1100  # stands for an exact zero among binades
_NO_POINTS = np.zeros(0)
_BIN_SHIFT = 49
_INTEGER_FORMAT = FloatFormat(1.0, 1.0, 1.0, 2.0**64)


@dataclass(frozen=True)
class Summary:
    """The error statistics of one output. Each field is a column, which docs/results.md describes."""

    elements: int
    worst_index: int
    max_ulp: float
    max_distance: float
    nan: int
    infinite: int
    mismatched: int
    error_sum: float | None
    error_squares: float | None
    histogram: Array
    binades: Array
    binade_count: Array
    binade_ulp: Array
    envelope: Array
    bound: Array
    worst_actual: float
    worst_exact: float
    input_binades: Array | None = None
    input_ulp: Array | None = None
    worst_inputs: list[float] | None = None
    cancels: bool = False
    exact_squares: float | None = None


@compile_cached(inline="always")
def _float_to_bits(x: float) -> int:
    """Return the bit pattern of the float64 `x` as an int64."""
    return np.float64(x).view(np.int64)  # type: ignore[return-value]


@compile_cached(nogil=True)
def _fill_upper_hull(x: Array, y: Array, vertices: Array) -> int:
    """Write the rising part of the upper convex hull of the points (`x`, `y`) to `vertices`; return their count.

    `x` must be ascending. Points whose `y` is not positive are dropped.
    """
    n = 0
    for i in range(x.size):
        if not y[i] > (vertices[n - 1, 1] if n else 0):
            continue
        while n > 1:
            slope = (vertices[n - 1, 1] - vertices[n - 2, 1]) / (vertices[n - 1, 0] - vertices[n - 2, 0])
            if slope * (x[i] - vertices[n - 2, 0]) > y[i] - vertices[n - 2, 1]:
                break
            n -= 1
        n -= n > 0 and vertices[n - 1, 0] == x[i]
        vertices[n, 0], vertices[n, 1] = x[i], y[i]
        n += 1
    return n


def compute_upper_hull(x: Array, y: Array) -> Array:
    """Return the points, flattened as x, y pairs, that determine whether a line `atol + rtol·x` lies above all.

    They are the rising part of the upper convex hull of (`x`, `y`). `x` must be ascending. Points whose `y` is not
    positive are dropped.
    """
    vertices = np.empty((x.size, 2))
    return vertices[: _fill_upper_hull(x, y, vertices)].flatten()


@compile_cached(inline="always")
def _round_up_to_6_bits(x: float) -> float:
    """Round `x` up to 6 significant bits, so that stored summaries compress well."""
    return np.int64((_float_to_bits(x) + (1 << 47) - 1) >> 47 << 47).view(np.float64)


@compile_cached(nogil=True, error_model="numpy")
def _accumulate_error_statistics(
    vectors: tuple[Array, ...],
    fmt: FloatFormat,
    is_integer: bool,
    first_bin: int,
    bins: Array,
    binades: Array,
    histogram: Array,
) -> tuple[Any, ...]:
    """Accumulate the error statistics of one output in a single pass.

    `vectors` holds the flat actual and exact values, ULP errors, ULP distances and error bounds. `bins` receives
    the largest error and bound per bin, `binades` the count and largest ULP error per binade, and `histogram`
    the counts by ULP distance. Return (worst index, maximum ULP error, maximum ULP distance, NaN count, infinity
    count, non-finite mismatch count, sum of errors, sum of squared errors, sum of squared exact values). Elements with a non-finite error are left
    out of `bins`, `binades`, the sums and the maximum distance. Values in `bins` and the errors in `binades` are
    rounded up to 6 significant bits.
    """
    actual, exact, ulp_errors, ulp_distances, budget = vectors
    nan_count = infinite_count = mismatch_count = worst_index = 0
    error_sum = error_squares = exact_squares = max_ulp = max_distance = 0.0
    for i in range(actual.size):
        a, ulp, distance = actual[i], abs(ulp_errors[i]), ulp_distances[i]
        if ulp > max_ulp:
            max_ulp, worst_index = ulp, i
        nearest = exact[i] if is_integer else round_scalar(exact[i], fmt, False)
        error = ulp if is_integer else abs(a - nearest)
        if not error < np.inf:
            nan_count = nan_count + (a != a)
            infinite_count = infinite_count + (abs(a) == np.inf)
            mismatch_count = mismatch_count + (distance > 0)
            histogram[0] += distance == 0
            continue
        histogram[int(distance) if distance < 16 else (_float_to_bits(distance) >> 50) - (1027 << 2) + 16] += 1
        k = min(max((_float_to_bits(abs(nearest)) >> _BIN_SHIFT) - first_bin, 0), bins.shape[1] - 1)
        bound = min(budget[i], 1e300)
        bins[0, k], bins[1, k] = (
            max(bins[0, k], _round_up_to_6_bits(error)),
            max(bins[1, k], _round_up_to_6_bits(bound)),
        )
        binades[0, k >> 3] += 1
        binades[1, k >> 3] = max(binades[1, k >> 3], _round_up_to_6_bits(ulp))
        signed_error = a - exact[i]
        error_sum = error_sum + signed_error
        error_squares = error_squares + signed_error * signed_error
        exact_squares = exact_squares + exact[i] * exact[i]
        max_distance = max(max_distance, distance)
    counts = nan_count, infinite_count, mismatch_count
    return (worst_index, max_ulp, max_distance, *counts, error_sum, error_squares, exact_squares)


@cache
def _compute_bin_layout(fmt: FloatFormat) -> tuple[int, Array, Array]:
    """Return the first bin's number, each bin's lower edge and each binade's exponent for the format `fmt`.

    The bins divide each binade of magnitudes into eight. A bin's number is the float64 bit pattern of its lower edge,
    shifted right by `_BIN_SHIFT`. The first binade stands for zero, and has the exponent `ZERO_BINADE`.
    """
    low, high = np.array([fmt.min_subnormal, fmt.max_finite]).view(np.int64) >> _BIN_SHIFT
    first_bin = max(int(low) // 8 * 8 - 8, 0)
    bin_numbers = np.arange(first_bin, (high // 8 + 1) * 8)
    lower_edges = (bin_numbers << _BIN_SHIFT).view(np.float64)
    exponents = bin_numbers[::8] // 8 - 1023
    lower_edges[:8], exponents[0] = 0, ZERO_BINADE
    return first_bin, lower_edges, exponents


@compile_cached(nogil=True)
def _accumulate_max_ulp_by_binade(keys: Array, ulp_errors: Array, max_ulps: Array) -> None:
    """Raise each entry of `max_ulps`, indexed by the float64 exponent of `keys`, to the largest of `ulp_errors`.

    The errors are taken in magnitude, and rounded up to 6 significant bits.
    """
    for i in range(keys.size):
        k = _float_to_bits(abs(keys[i])) >> 52
        max_ulps[k] = max(max_ulps[k], _round_up_to_6_bits(abs(ulp_errors[i])))


def summarize_errors(
    actual: Array, widened_actual: Array, exact: Array, budget: Array, input_values: Array | None = None
) -> Summary:
    """Return the error summary of the flat output `actual` against the oracle's values `exact`.

    `widened_actual` is `actual` in a wide type, and `budget` holds the error bounds before the output's own
    rounding. `input_values`, the widened input of an elementwise op, adds the error by input binade. Mismatched NaNs
    and infinities are counted, but left out of the histogram, the envelopes and the sums. If `actual` is empty,
    `worst_actual` and `worst_exact` are NaN.
    """
    is_integer = not is_float(actual.dtype)
    ulp_distances = ulp_distance(actual, round_to_dtype(exact, actual.dtype))
    ulp_errors = flatten_readonly(ulp_distances.astype(np.float64) if is_integer else ulp_error(actual, exact))
    fmt = _INTEGER_FORMAT if is_integer else get_float_format(actual.dtype)
    first_bin, lower_edges, exponents = _compute_bin_layout(fmt)
    bins = np.zeros((2, lower_edges.size))
    binades = np.zeros((2, exponents.size))
    histogram = np.zeros(HISTOGRAM_EDGES.size, np.int64)
    vectors = tuple(
        flatten_readonly(array.astype(np.float64, copy=False))
        for array in (widened_actual, exact, ulp_errors, ulp_distances, budget)
    )
    names = "worst_index max_ulp max_distance nan infinite mismatched error_sum error_squares exact_squares"
    statistics = _accumulate_error_statistics(vectors, fmt, is_integer, first_bin, bins, binades, histogram)
    totals = dict(zip(names.split(), statistics, strict=True))
    used_binades, worst_index = binades[0].nonzero()[0], totals["worst_index"]
    summary = Summary(
        elements=actual.size,
        **totals,
        histogram=histogram[: histogram.nonzero()[0].max(initial=-1) + 1].copy(),
        binades=exponents[used_binades],
        binade_count=binades[0, used_binades].astype(np.int64),
        binade_ulp=binades[1, used_binades],
        envelope=compute_upper_hull(lower_edges, bins[0]),
        bound=compute_upper_hull(lower_edges, bins[1]),
        worst_actual=float(widened_actual[worst_index]) if actual.size else math.nan,
        worst_exact=float(exact[worst_index]) if actual.size else math.nan,
    )
    if input_values is None:
        return summary
    _accumulate_max_ulp_by_binade(flatten_readonly(input_values), ulp_errors, max_ulps := np.full(2048, -1.0))
    used_binades = (max_ulps[:2047] >= 0).nonzero()[0]
    return replace(
        summary,
        input_binades=np.where(used_binades, used_binades - 1023, ZERO_BINADE),
        input_ulp=max_ulps[used_binades],
    )


def merge_envelopes(envelopes: Iterable[Array]) -> Array:
    """Return the rising part of the upper convex hull of all points in `envelopes`.

    Each envelope, like the result, is a flat array of (expected magnitude, error) pairs.
    """
    return _compute_unsorted_hull(np.concatenate([_NO_POINTS, *envelopes]))


@compile_cached(nogil=True)
def _compute_unsorted_hull(points: Array) -> Array:
    """Return the rising part of the upper convex hull of `points`, a flat array of x, y pairs in any order."""
    order = np.argsort(points[0::2])
    vertices = np.empty((order.size, 2))
    return vertices[: _fill_upper_hull(points[0::2][order], points[1::2][order], vertices)].flatten()


def merge_histograms(histograms: Iterable[Array]) -> Array:
    """Return the sum of `histograms`, which may differ in length, without trailing zeros."""
    total = np.zeros(HISTOGRAM_EDGES.size, np.int64)
    for histogram in histograms:
        total[: len(histogram)] += histogram
    return np.trim_zeros(total, "b")


def merge_binades(binades: Iterable[Array], values: Iterable[Array], reduction: np.ufunc) -> tuple[Array, Array]:
    """Combine the `values` that have the same entry in `binades` with `reduction` (`np.add` or `np.maximum`).

    Return the sorted distinct binades and the combined value of each.
    """
    keys, indices = np.unique(np.concatenate([np.zeros(0, int), *binades]), return_inverse=True)
    merged = np.zeros(keys.size)
    reduction.at(merged, indices, np.concatenate([np.zeros(0), *values]))
    return keys, merged


def merge_summaries(summaries: Sequence[Summary]) -> Summary:
    """Return the combined summary of several outputs. Its worst element is the worst among `summaries`."""

    def collect_field(name: str) -> list[Any]:
        """Return the values of the field `name` of the summaries, except None."""
        return [value for summary in summaries if (value := getattr(summary, name)) is not None]

    additive_fields = ("elements", "nan", "infinite", "mismatched", "error_sum", "error_squares", "exact_squares")
    totals: dict[str, Any] = {name: sum(collect_field(name)) for name in additive_fields}
    binades, binade_ulp = merge_binades(collect_field("binades"), collect_field("binade_ulp"), np.maximum)
    merged = replace(
        max(summaries, key=lambda summary: summary.max_ulp),
        **totals,
        max_distance=max(collect_field("max_distance")),
        histogram=merge_histograms(collect_field("histogram")),
        envelope=merge_envelopes(collect_field("envelope")),
        bound=merge_envelopes(collect_field("bound")),
        binades=binades,
        binade_ulp=binade_ulp,
        binade_count=merge_binades(collect_field("binades"), collect_field("binade_count"), np.add)[1].astype(np.int64),
    )
    if not collect_field("input_binades"):
        return merged
    input_binades, input_ulp = merge_binades(collect_field("input_binades"), collect_field("input_ulp"), np.maximum)
    return replace(merged, input_binades=input_binades, input_ulp=input_ulp)


def build_histogram(distances: Array, counts: Array) -> Array:
    """Return the histogram of the ULP `distances`, each of which occurs as often as `counts` says.

    Its buckets are those of `HISTOGRAM_EDGES`, without trailing empty ones.
    """
    buckets = np.searchsorted(HISTOGRAM_EDGES, distances, "right") - 1
    return np.trim_zeros(np.bincount(buckets, counts).astype(np.int64), "b")


def compute_histogram_quantile(histogram: Array, q: float) -> float:
    """Return the `q` quantile of the ULP distances in `histogram`, as the largest distance of its bucket; NaN if empty.

    It is exact below 16. From 16, there are four buckets per power of two.
    """
    if not len(histogram):
        return math.nan
    bucket = int(np.searchsorted(np.cumsum(histogram), q * np.sum(histogram)))
    return float(HISTOGRAM_EDGES[bucket + 1] - 1)
