"""An output's error as the structure tests see it: scaled by its own size, and divided into groups of elements."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ..bounds.comparison import IN_STATISTICS, Comparison
from ..formats import Array, compute_ulps, get_float_format, round_to_dtype, widen_array

MIN_FIT_SIZE = 64  # elements; a quantile of fewer says too little about the size of their errors
FIT_FRACTION = 1 / 4  # a source of noise is measured on this fraction of the elements, where it is most prominent
_NORMAL_MEDIAN_SQUARE = 0.455  # the median of the square of a standard normal variable
_MAX_FIT_SQUARE = 9  # errors beyond three deviations may be a fault's, so they count as three
_MIN_FACTOR_FRACTION = 1 / 100  # a smaller part of the error is hidden by the output's own rounding
_BLOCK_LENGTH = 16  # the side of a matrix unit's tile, and the usual vector width


@dataclass(frozen=True)
class Region:
    """A box of an output's elements."""

    ranges: tuple[range | None, ...]  # for each axis; None is the whole axis


@dataclass(frozen=True)
class Grouping:
    """A division of an output into equal boxes, such as its rows or its blocks of columns."""

    shape: tuple[int, ...]
    box_shape: tuple[int, ...]

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The number of boxes along each axis."""
        return tuple(-(-length // side) for length, side in zip(self.shape, self.box_shape, strict=True))

    @property
    def fixes_an_index(self) -> bool:
        """Whether a box lies within one row, column or channel, and so may share one error."""
        return any(side == 1 < length for length, side in zip(self.shape, self.box_shape, strict=True))

    def sum_groups(self, values: Array) -> Array:
        """Return the sum of the flat `values` over each box, as a flat array."""
        sums = values.reshape(self.shape)
        for axis, (length, side) in enumerate(zip(self.shape, self.box_shape, strict=True)):
            if side == length:
                sums = sums.sum(axis, keepdims=True)
            elif side > 1:
                sums = np.add.reduceat(sums, np.arange(0, length, side), axis)
        return sums.ravel()

    def get_region(self, group_index: int) -> Region:
        """Return the box `group_index`."""
        position = np.unravel_index(group_index, self.grid_shape)
        return Region(
            tuple(
                None if side == length else range(length)[index * side : (index + 1) * side]
                for index, side, length in zip(position, self.box_shape, self.shape, strict=True)
            )
        )

    def make_mask(self, is_selected: Array) -> Array:
        """Return the flat mask of the elements in those boxes for which the flat `is_selected` is true."""
        box_indices = [np.arange(length) // side for length, side in zip(self.shape, self.box_shape, strict=True)]
        return np.asarray(is_selected.reshape(self.grid_shape)[np.ix_(*box_indices)]).ravel()


def generate_groupings(shape: tuple[int, ...]) -> Iterator[Grouping]:
    """Yield the ways in which a kernel divides its work: by each axis, by row, and by blocks of rows and columns."""
    rank = len(shape)
    box_shapes = [(*shape[:axis], 1, *shape[axis + 1 :]) for axis in range(rank)]
    box_shapes += [(1,) * count + shape[count:] for count in range(2, rank)]
    for axis in range(max(rank - 2, 0), rank):
        box_shapes.append((*shape[:axis], min(_BLOCK_LENGTH, shape[axis]), *shape[axis + 1 :]))
    if rank > 1:
        box_shapes.append((1,) * (rank - 2) + tuple(min(_BLOCK_LENGTH, length) for length in shape[-2:]))
        box_shapes.append((1,) * (rank - 1) + (min(4 * _BLOCK_LENGTH, shape[-1]),))
    for box_shape in dict.fromkeys(box_shapes):
        if 1 < math.prod(box_shape) < math.prod(shape):
            yield Grouping(shape, box_shape)


@dataclass(frozen=True)
class Residual:
    """The error of a float output. The arrays are flat, and are 0 where an element is not in the statistical tests."""

    comparison: Comparison
    mask: Array
    exact: Array
    error: Array  # from the nearest value on which the admitting algorithm may centre its errors
    ulps: Array  # of the output's type

    @classmethod
    def from_comparison(cls, comparison: Comparison) -> Self:
        """Return the residual of `comparison`."""
        mask = comparison.get_mask(IN_STATISTICS) & (comparison.deviation < np.inf)
        fmt = get_float_format(comparison.expected.dtype)
        mask &= (comparison.actual != 0) | (np.abs(comparison.exact) >= fmt.min_normal)  # flushing is judged apart
        exact = np.where(mask, comparison.exact, 0)
        error = np.where(mask, _subtract_centre(comparison, comparison.actual), 0)
        return cls(comparison, mask, exact, error, compute_ulps(exact, fmt))

    def measure_error(self, result: Array) -> Array:
        """Return the error that the flat `result` would have as the output."""
        return np.where(self.mask, np.nan_to_num(_subtract_centre(self.comparison, result), posinf=0, neginf=0), 0)

    @cached_property
    def correct_rounding_error(self) -> Array:
        """The error of a result that is correctly rounded from the value on which the output's error is centred."""
        centre = self.comparison.actual - self.error
        return self.measure_error(widen_array(round_to_dtype(centre, self.comparison.expected.dtype)))

    @cached_property
    def rounding_variance(self) -> Array:
        """The variance of the output's own rounding."""
        return self.ulps * self.ulps / 12

    @cached_property
    def model_variance(self) -> Array:
        """The variance that the admitting algorithm allows before the output's own rounding."""
        return np.where(self.mask, self.comparison.expected.variance.ravel(), 0)

    @cached_property
    def weights(self) -> Array:
        """The reciprocal of each element's variance, with the model's variance scaled to the output's own errors."""
        variance = self.rounding_variance + self._fit_variance_factor() * self.model_variance
        return np.where(self.mask & (variance > 0), 1 / variance, 0)

    def _fit_variance_factor(self) -> float:
        """Return the factor on the model's variance that gives the error beyond correct rounding, ignoring outliers."""
        indices = self.select_fit_elements(self.model_variance, self.mask)
        if not indices.size:
            return 1.0
        squares, rounding_squares = (
            error[indices] ** 2 / self.model_variance[indices] for error in (self.error, self.correct_rounding_error)
        )
        upper_limit = float(np.median(squares)) / _NORMAL_MEDIAN_SQUARE
        excess = float(np.clip(squares - rounding_squares, 0, _MAX_FIT_SQUARE * upper_limit).mean())
        factor = min(max(excess, _MIN_FACTOR_FRACTION * upper_limit), upper_limit)
        return min(factor, 1.0) if self.comparison.is_within_bound else factor

    def select_fit_elements(self, variance: Array, is_eligible: Array, fraction: float = FIT_FRACTION) -> Array:
        """Return the indices of the `fraction` of the eligible elements in whose noise `variance` has the largest share.

        The choice does not depend on the errors. It has at least MIN_FIT_SIZE elements, if so many have a `variance`.
        """
        indices = np.flatnonzero(is_eligible & (variance > 0))
        count = max(int(indices.size * fraction), MIN_FIT_SIZE)
        if indices.size <= count:
            return indices
        shares = variance[indices] / (self.model_variance[indices] + self.rounding_variance[indices])
        return indices[np.argpartition(shares, -count)[-count:]]

    @cached_property
    def groupings(self) -> list[Grouping]:
        """The groupings of the output's shape."""
        return list(generate_groupings(self.comparison.expected.shape))


def _subtract_centre(comparison: Comparison, values: Array) -> Array:
    """Return the flat `values` less the exact result, or less the nearest value of the expectation's `centre_range`."""
    if centre_range := comparison.expected.centre_range:
        return values - np.clip(values, centre_range[0].ravel(), centre_range[1].ravel())
    return values - comparison.exact
