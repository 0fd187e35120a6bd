"""The maximum error-to-bound ratio in each cell of a coarse grid; columns are the last axis, rows the others."""

import math
from collections.abc import Sequence

import numpy as np

from ..formats import Array

_MAX_CELLS_PER_AXIS = 24
# Reserved levels that are not exponents.
_NO_ERROR_LEVEL = -128
_NON_FINITE_LEVEL = 127  # a NaN or an infinity


def compute_cell_maxima(ratio: Array, window: Sequence[range], shape: tuple[int, ...]) -> Array:
    """Return the grid of maximum error ratios for an output of `shape`, from the flat `ratio` of its `window`.

    Cells outside `window` are zero.
    """
    window, shape = window or [range(1)], shape or (1,)
    row_indices = np.ravel_multi_index(np.ix_(*window[:-1]), shape[:-1]).ravel() if len(shape) > 1 else np.zeros(1, int)
    height, width = math.prod(shape[:-1]), shape[-1]
    column_edges = np.clip(_compute_cell_edges(width) - window[-1].start, 0, len(window[-1]))
    row_edges = np.searchsorted(row_indices, _compute_cell_edges(height))
    cell_columns = np.flatnonzero(np.diff(column_edges))
    cell_rows = np.flatnonzero(np.diff(row_edges))
    grid = np.maximum.reduceat(ratio.reshape(len(row_indices), -1), column_edges[cell_columns], 1)
    full_grid = np.zeros((len(row_edges) - 1, len(column_edges) - 1))
    full_grid[np.ix_(cell_rows, cell_columns)] = np.maximum.reduceat(grid, row_edges[cell_rows], 0)
    return full_grid


def _compute_cell_edges(length: int) -> Array:
    """Return the boundaries that divide an axis of `length` evenly into at most `_MAX_CELLS_PER_AXIS` cells."""
    cell_count = min(length, _MAX_CELLS_PER_AXIS)
    return np.arange(cell_count + 1) * length // cell_count


def encode_error_map(grid: Array) -> Array:
    """Encode `grid` as an int8 array: its width, followed by the base-2 exponent of each cell, rounded up.

    Exponents are clamped to [-8, 100]. Zero becomes `_NO_ERROR_LEVEL`, and infinity `_NON_FINITE_LEVEL`.
    """
    with np.errstate(divide="ignore"):
        levels = np.clip(np.ceil(np.log2(grid)), -8, 100)
    levels[grid == 0] = _NO_ERROR_LEVEL
    levels[grid == np.inf] = _NON_FINITE_LEVEL
    return np.concatenate([[grid.shape[1]], levels.ravel()]).astype(np.int8)
