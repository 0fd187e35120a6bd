"""The summation orders that kernels use, and compiled loops that emulate them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..formats import Array, FloatFormat, round_scalar, round_to_precision
from ..jit import compile_cached


@dataclass(frozen=True)
class SummationOrder:
    """An assignment of terms to accumulators, which are added together at the end."""

    description: str
    lane_count: int = 0  # term k goes to accumulator k mod lane_count
    block_size: int = 0  # ... or to accumulator k // block_size
    is_pairwise: bool = False  # the accumulators are added pairwise, not sequentially
    is_reversed: bool = False
    sort_key: Callable[[Array], Array] | None = None
    # An arbitrary tree: each pair merges two sums, identified by their first terms. Too long to hash per lookup.
    tree_merges: tuple[tuple[int, int], ...] = field(default=(), hash=False)

    def assign_accumulators(self, term_count: int) -> Array:
        """Return the accumulator index of each of `term_count` terms.

        Only `lane_count` and `block_size` are considered.
        """
        term_indices = np.arange(term_count)
        if self.lane_count:
            return term_indices % self.lane_count
        return term_indices // (self.block_size or term_count)


SUMMATION_ORDERS = {
    "sequential": SummationOrder("summed in order"),
    "reversed": SummationOrder("summed in reverse", is_reversed=True),
    "pairwise": SummationOrder("summed pairwise", block_size=1, is_pairwise=True),
    **{f"lanes{n}": SummationOrder(f"summed in {n} lanes", lane_count=n, is_pairwise=True) for n in (2, 4, 8, 16, 32)},
    **{f"blocks{n}": SummationOrder(f"summed in blocks of {n}", block_size=n) for n in (32, 128, 256)},
    # No fast kernel sorts its terms. These orders have no budget, so only a bit-exact match is accepted.
    "smallest": SummationOrder("summed from the smallest magnitude up", sort_key=np.abs),
    "largest": SummationOrder("summed from the largest magnitude down", sort_key=lambda terms: -np.abs(terms)),
    "ascending": SummationOrder("summed in ascending order", sort_key=np.positive),
    "descending": SummationOrder("summed in descending order", sort_key=np.negative),
}
COMMON_ORDERS = tuple(name for name, order in SUMMATION_ORDERS.items() if not order.sort_key)
REPRESENTATIVE_ORDERS = ("sequential", "pairwise", "lanes8")  # the errors of the other common orders lie between these


class AccumulationConfig(NamedTuple):
    """The formats and rounding modes with which one product is added to a running sum."""

    product_format: FloatFormat
    accumulator_format: FloatFormat
    fma: bool  # products are not rounded
    truncate_sums: bool
    truncate_products: bool
    through_float32: bool  # each product and sum is rounded to float32 before it is rounded to its own format


@lru_cache(maxsize=128)
def build_addition_schedule(order: SummationOrder, term_count: int) -> Array:
    """Return the additions that sum `term_count` terms in `order`, as rows of (accumulator, operand).

    An operand k ≥ 0 is term k, and −1 − n is accumulator n. The result ends in accumulator 0. Raise ValueError if
    `order.tree_merges` does not have `term_count` terms.
    """
    if order.tree_merges:
        if len(order.tree_merges) != term_count - 1:
            raise ValueError(f"a tree of {len(order.tree_merges) + 1} terms cannot sum {term_count}")
        return _build_tree_schedule(order.tree_merges)
    accumulator_indices = order.assign_accumulators(term_count)
    term_indices = np.arange(term_count)
    parts = [np.stack([accumulator_indices, term_indices[::-1] if order.is_reversed else term_indices], 1)]
    accumulator_count, stride = int(accumulator_indices.max()) + 1, 1
    if not order.is_pairwise:
        parts.append(np.stack([np.zeros(accumulator_count - 1, int), -1 - np.arange(1, accumulator_count)], 1))
    while order.is_pairwise and stride < accumulator_count:
        target_indices = np.arange(0, accumulator_count - stride, 2 * stride)
        parts.append(np.stack([target_indices, -1 - (target_indices + stride)], 1))
        stride *= 2
    return np.concatenate(parts)


def _build_tree_schedule(tree_merges: tuple[tuple[int, int], ...]) -> Array:
    """Convert `tree_merges` to an addition schedule in the format of `build_addition_schedule`.

    Each pair merges two partial sums, identified by the indices of their first terms. A single term is added directly
    to a running sum, so that it can use an FMA.
    """
    accumulator_indices: dict[int, int] = {}  # of each started sum, keyed by its first term
    additions = []
    for first, second in tree_merges:
        if first not in accumulator_indices and second in accumulator_indices:
            accumulator_indices[first] = accumulator_indices[second]
            additions.append((accumulator_indices[first], first))
            continue
        if first not in accumulator_indices:
            accumulator_indices[first] = first + 1
            additions.append((accumulator_indices[first], first))
        operand = -1 - accumulator_indices[second] if second in accumulator_indices else second
        additions.append((accumulator_indices[first], operand))
    return np.array([*additions, (0, -1 - accumulator_indices[0])])


@compile_cached(inline="always")
def _maybe_round_to_float32(x: float, is_enabled: bool) -> float:
    """Return `x` rounded to float32 if `is_enabled`, otherwise unchanged."""
    return np.float64(np.float32(x)) if is_enabled else x


@compile_cached(nogil=True, error_model="numpy")
def _matmul_kernel(a: Array, b: Array, additions: Array, accumulation: AccumulationConfig, out: Array) -> None:
    """Write `a @ b` to `out`, following the schedule `additions` and rounding as `accumulation` specifies."""
    product_format, accumulator_format, fma, truncate_sums, truncate_products, through_float32 = accumulation
    column_count = b.shape[1]
    sums = np.empty((additions[:, 0].max() + 1, column_count))
    for i in range(a.shape[0]):
        sums[:] = 0
        for step in range(additions.shape[0]):
            accumulator_index, k = additions[step, 0], additions[step, 1]
            if k < 0:
                for j in range(column_count):
                    total = _maybe_round_to_float32(sums[accumulator_index, j] + sums[-1 - k, j], through_float32)
                    sums[accumulator_index, j] = round_scalar(total, accumulator_format, truncate_sums)
                continue
            row, terms, factor = sums[accumulator_index], b[k], a[i, k]
            for j in range(column_count):
                product = _maybe_round_to_float32(factor * terms[j], through_float32)
                term = product if fma else round_scalar(product, product_format, truncate_products)
                row[j] = round_scalar(
                    _maybe_round_to_float32(row[j] + term, through_float32), accumulator_format, truncate_sums
                )
        for j in range(column_count):
            out[i, j] = sums[0, j]


def _multiply_in_order(a: Array, b: Array, order: SummationOrder, accumulation: AccumulationConfig) -> Array:
    """Return `a @ b` for two matrices, summed in `order` and rounded as `accumulation` specifies."""
    a, b = np.array(a, np.float64, order="C"), np.array(b, np.float64, order="C")
    out = np.empty((a.shape[0], b.shape[1]))
    _matmul_kernel(a, b, build_addition_schedule(order, a.shape[1]), accumulation, out)
    return out


def _multiply_row_sorted(row: Array, b: Array, order: SummationOrder, accumulation: AccumulationConfig) -> Array:
    """Return `row @ b`, with the terms of each sum sorted by `order.sort_key` before they are added.

    Products are always rounded to nearest, even with `accumulation.fma`.
    """
    assert order.sort_key
    terms = round_to_precision(row[:, None] * b, accumulation.product_format)
    terms = np.take_along_axis(terms, np.argsort(order.sort_key(terms), 0, stable=True), 0)
    return _multiply_in_order(np.ones((1, row.size)), terms, order, accumulation)[0]


def emulate_matmul(a: Array, b: Array, order: SummationOrder, accumulation: AccumulationConfig) -> Array:
    """Return `a @ b` for stacks of matrices, summed in `order` and rounded as `accumulation` specifies."""
    if b.shape[-1] < a.shape[-2]:  # the loop is vectorised along the columns
        return emulate_matmul(b.mT, a.mT, order, accumulation).mT
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = np.zeros((*batch_shape, a.shape[-2], b.shape[-1]))
    if not a.shape[-1] or not out.size:
        return out
    a = np.broadcast_to(a, (*batch_shape, *a.shape[-2:]))
    b = np.broadcast_to(b, (*batch_shape, *b.shape[-2:]))
    for index in np.ndindex(*batch_shape):
        if order.sort_key:
            out[index] = [_multiply_row_sorted(row, b[index], order, accumulation) for row in a[index]]
        else:
            out[index] = _multiply_in_order(a[index], b[index], order, accumulation)
    return out


@compile_cached(nogil=True, error_model="numpy")
def _scan_kernel(rows: Array, multiply: bool, fmt: FloatFormat, truncate: bool, out: Array) -> None:
    """Write the running sums of `rows`, or products if `multiply`, to `out`, rounding each to `fmt`."""
    for i in range(rows.shape[0]):
        accumulator = 1.0 if multiply else 0.0
        for k in range(rows.shape[1]):
            accumulator = round_scalar(
                accumulator * rows[i, k] if multiply else accumulator + rows[i, k], fmt, truncate
            )
            out[i, k] = accumulator


def emulate_scan(x: Array, fmt: FloatFormat, truncate: bool, multiply: bool = False) -> Array:
    """Return the running sums of `x` along the last axis, or products if `multiply`, each rounded to `fmt`.

    Rounding is toward zero if `truncate` is true, otherwise to nearest.
    """
    out = np.empty(x.shape)
    if x.size:
        rows = np.array(x, np.float64, order="C").reshape(-1, x.shape[-1])
        _scan_kernel(rows, multiply, fmt, truncate, out.reshape(rows.shape))
    return out
