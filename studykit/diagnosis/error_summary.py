"""The location and size of an error. For an unexplained output, this is the whole diagnosis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

import numpy as np

from ..bounds.comparison import VIOLATION, Comparison, FailedCheck
from ..bounds.thresholds import MAX_VECTOR_WIDTH
from ..formats import FORMATS, Array
from ..ulp import ulp_distance
from ..verdicts import Verdict
from .explanation import Explanation, OutputElement

_MAX_LISTED_INDICES = 4  # the most that a message lists
_MAX_KEPT_INDICES = 2**14  # of one axis; so many are too scattered to describe
_BLOCK_LENGTHS = (256, 128, 64, 32, 16, 8, 4)  # of a kernel's tiles and vectors
_MIN_BLOCK_COVERAGE = 7 / 8  # of a corrupt block's indices; the others may be near the right value by chance
_MIN_VIOLATIONS_PER_INDEX = 3  # fewer failing elements per index could be a coincidence
_FLOAT64_LOST_BITS = 5  # the low bits that a sum or a power of integers loses in float64, beyond its own rounding


class ValuePattern(Enum):
    """What the failing elements have in common."""

    SHOULD_BE_NON_FINITE = "where the result should be NaN or infinite"
    LOW_BITS = "and only in the low bits that float64 cannot hold"
    NAN = "all NaN"
    INFINITE = "all infinite"
    ZERO = "all zero"


@dataclass(frozen=True)
class AxisIndices:
    """Some indices of one axis."""

    axis: int
    indices: tuple[int, ...]


@dataclass(frozen=True)
class AxisBlocks:
    """Some aligned blocks of `length` indices of one axis."""

    axis: int
    length: int
    block_indices: tuple[int, ...]
    block_count: int  # of the whole axis

    @property
    def period(self) -> int | None:
        """The number n if these are several blocks, and every n-th of the axis; else None."""
        first, *others = self.block_indices
        step = others[0] - first if others else 0
        is_periodic = step > 1 and self.block_indices == tuple(range(first % step, self.block_count, step))
        return step if is_periodic else None


@dataclass(frozen=True)
class Violations:
    """A summary of the elements outside their budgets. Summaries of several tiles can be merged."""

    shape: tuple[int, ...]
    count: int
    first_coordinates: tuple[int, ...]
    indices: tuple[frozenset[int], ...]  # along each axis; from one tile, at most _MAX_KEPT_INDICES
    value_patterns: frozenset[ValuePattern]  # what all of them have in common

    @classmethod
    def from_comparison(cls, comparison: Comparison) -> Self:
        """Summarize the elements of `comparison` that are outside their budgets.

        At most _MAX_KEPT_INDICES indices are kept for each axis.
        """
        violation_mask, shape = comparison.get_mask(VIOLATION), comparison.expected.shape
        first_coordinates = tuple(map(int, np.unravel_index(int(violation_mask.argmax()), shape)))
        other_axes = [
            tuple(other_axis for other_axis in range(len(shape)) if other_axis != axis) for axis in range(len(shape))
        ]
        failing_indices = (
            np.flatnonzero(violation_mask.reshape(shape).any(axes))[:_MAX_KEPT_INDICES] for axes in other_axes
        )
        return cls(
            shape,
            int(violation_mask.sum()),
            first_coordinates,
            tuple(frozenset(axis_indices.tolist()) for axis_indices in failing_indices),
            _find_value_patterns(comparison, violation_mask),
        )

    def to_output_coordinates(self, window: Sequence[range], shape: tuple[int, ...]) -> Self:
        """Translate the violations of the tile `window` to the coordinates of the whole output of `shape`."""
        first_coordinates = tuple(
            index + axis_range.start for index, axis_range in zip(self.first_coordinates, window, strict=True)
        )
        indices = tuple(
            frozenset(index + axis_range.start for index in axis_indices)
            for axis_indices, axis_range in zip(self.indices, window, strict=True)
        )
        return replace(self, shape=shape, first_coordinates=first_coordinates, indices=indices)

    @classmethod
    def merge_tiles(cls, tile_violations: Sequence["Violations"]) -> Self:
        """Combine `tile_violations`, which are in whole-output coordinates, into one summary.

        `tile_violations` must not be empty.
        """
        indices = tuple(
            frozenset[int]().union(*axis_index_sets)
            for axis_index_sets in zip(*(violations.indices for violations in tile_violations), strict=True)
        )
        value_patterns = frozenset.intersection(*(violations.value_patterns for violations in tile_violations))
        return cls(
            tile_violations[0].shape,
            sum(violations.count for violations in tile_violations),
            min(violations.first_coordinates for violations in tile_violations),
            indices,
            value_patterns,
        )

    @property
    def is_at_tail(self) -> bool:
        """Whether the violations are exactly the last few elements, as in a vectorized loop's scalar tail.

        False if there are over MAX_VECTOR_WIDTH, or if every element fails.
        """
        size = math.prod(self.shape)
        if self.count > min(size - 1, MAX_VECTOR_WIDTH):
            return False
        return int(np.ravel_multi_index(self.first_coordinates, self.shape)) == size - self.count

    @property
    def affected_indices(self) -> AxisIndices | None:
        """The first axis on which all violations lie at a few indices, with those indices; or None.

        There must be at most _MAX_LISTED_INDICES of them, fewer than the axis has, with an average of at least
        _MIN_VIOLATIONS_PER_INDEX violations each.
        """
        for axis, (length, failing_indices) in enumerate(zip(self.shape, self.indices, strict=True)):
            if (
                self.count >= _MIN_VIOLATIONS_PER_INDEX * len(failing_indices)
                and len(failing_indices) < length
                and len(failing_indices) <= _MAX_LISTED_INDICES
            ):
                return AxisIndices(axis, tuple(sorted(failing_indices)))
        return None

    @property
    def affected_blocks(self) -> AxisBlocks | None:
        """The longest aligned blocks, on the last axis that has any, which hold all violations and are full of them."""
        for axis in reversed(range(len(self.shape))):
            axis_length, failing_indices = self.shape[axis], self.indices[axis]
            for length in _BLOCK_LENGTHS if len(failing_indices) < _MAX_KEPT_INDICES else ():
                block_indices = tuple(sorted({index // length for index in failing_indices}))
                block_count = -(-axis_length // length)
                is_covered = len(failing_indices) >= _MIN_BLOCK_COVERAGE * length * len(block_indices)
                if is_covered and len(block_indices) < block_count:
                    return AxisBlocks(axis, length, block_indices, block_count)
        return None

    @property
    def common_pattern(self) -> ValuePattern | None:
        """The first ValuePattern that all violations share, or None. NAN, INFINITE and ZERO need two violations."""
        informative_patterns = (
            ValuePattern if self.count > 1 else (ValuePattern.SHOULD_BE_NON_FINITE, ValuePattern.LOW_BITS)
        )
        return next((pattern for pattern in informative_patterns if pattern in self.value_patterns), None)


@dataclass(frozen=True)
class Discrepancy:
    """The size and location of an output's error, as reported in messages."""

    failed_check: FailedCheck | None
    rms: float
    bias: float
    violation_count: int
    element_count: int
    worst_element: OutputElement
    is_at_tail: bool = False
    affected_indices: AxisIndices | None = None
    value_pattern: ValuePattern | None = None
    affected_blocks: AxisBlocks | None = None

    @classmethod
    def from_comparison(cls, comparison: Comparison) -> Self:
        """Summarize the failed check, the statistics and the violations of `comparison`.

        The location and value pattern are omitted if the output has a `known_mask`. If the ROWS check fails, `rms` is
        the row-centered RMS.
        """
        known_mask = comparison.observed.known_mask
        element_count = comparison.actual.size if known_mask is None else int(known_mask.sum())
        rms = comparison.row_centered_rms if comparison.failed_check is FailedCheck.ROWS else comparison.rms
        worst_element = OutputElement.from_comparison(comparison, comparison.worst_index)
        discrepancy = cls(
            comparison.failed_check,
            rms,
            comparison.bias,
            comparison.count_flagged(VIOLATION),
            element_count,
            worst_element,
        )
        if discrepancy.violation_count and known_mask is None:
            return discrepancy.with_violations(Violations.from_comparison(comparison), element_count)
        return discrepancy

    def with_violations(self, violations: Violations, element_count: int) -> Self:
        """Return a copy with the count, location and value pattern of `violations`, out of `element_count` elements."""
        return replace(
            self,
            violation_count=violations.count,
            element_count=element_count,
            is_at_tail=violations.is_at_tail,
            affected_indices=violations.affected_indices,
            value_pattern=violations.common_pattern,
            affected_blocks=violations.affected_blocks,
        )


@dataclass(frozen=True)
class Unexplained(Explanation):
    """The output fails its checks, and no explainer found a cause."""

    VERDICT = Verdict.WRONG
    discrepancy: Discrepancy


def _find_value_patterns(comparison: Comparison, violation_mask: Array) -> frozenset[ValuePattern]:
    """Return the value patterns that hold for all elements of `comparison` in `violation_mask`."""
    actual = comparison.actual[violation_mask] * 1.0
    exact = comparison.exact[violation_mask] * 1.0
    pattern_matches = {
        ValuePattern.SHOULD_BE_NON_FINITE: not np.isfinite(exact).any(),
        ValuePattern.LOW_BITS: comparison.exact.dtype.kind in "iu" and _differs_only_in_low_bits(comparison),
        ValuePattern.NAN: np.isnan(actual).all(),
        ValuePattern.INFINITE: np.isinf(actual).all(),
        ValuePattern.ZERO: not actual.any(),
    }
    return frozenset(pattern for pattern, is_match in pattern_matches.items() if is_match)


def _differs_only_in_low_bits(comparison: Comparison) -> bool:
    """Return True if the integer errors in `comparison` are small enough to come from computing in float64.

    The float64 rounding error of the largest exact value must exceed 1, and no error may be over 2**_FLOAT64_LOST_BITS
    times that.
    """
    float64_roundoff = np.abs(comparison.exact * 1.0).max() * FORMATS["float64"].eps / 2
    max_distance = ulp_distance(comparison.actual, comparison.exact.astype(comparison.actual.dtype)).max()
    return bool(float64_roundoff > 1 and max_distance <= float64_roundoff * 2**_FLOAT64_LOST_BITS)
