"""Correct summation orders along the last axis. Every addition rounds to the dtype of the terms."""

import numpy as np

from .problem import FLOAT64


def split_into_chunks(terms: np.ndarray, size: int) -> np.ndarray:
    """Return `terms` with the last axis split into chunks of `size`, the last one padded with zeros."""
    *batch_shape, length = terms.shape
    padded = np.zeros((*batch_shape, length + -length % size), terms.dtype)
    padded[..., :length] = terms
    return padded.reshape(*batch_shape, -1, size)


def sum_sequentially(terms: np.ndarray) -> np.ndarray:
    """Sum the last axis of `terms` from first to last."""
    return np.add.accumulate(terms, axis=-1, dtype=terms.dtype)[..., -1]


def sum_in_reverse(terms: np.ndarray) -> np.ndarray:
    """Sum the last axis of `terms` from last to first."""
    return sum_sequentially(terms[..., ::-1])


def sum_pairwise(terms: np.ndarray) -> np.ndarray:
    """Sum the last axis of `terms` as a binary tree of adjacent pairs."""
    while terms.shape[-1] > 1:
        pairs = split_into_chunks(terms, 2)
        terms = pairs[..., 0] + pairs[..., 1]
    return terms[..., 0]


def sum_in_lanes(terms: np.ndarray, width: int) -> np.ndarray:
    """Sum the last axis of `terms` sequentially in each of `width` vector lanes, then pairwise across lanes."""
    by_lane = split_into_chunks(terms, width).swapaxes(-1, -2)
    return sum_pairwise(sum_sequentially(by_lane))


def sum_in_blocks(terms: np.ndarray, size: int) -> np.ndarray:
    """Sum the last axis of `terms` sequentially within blocks of `size`, then sequentially across blocks."""
    return sum_sequentially(sum_sequentially(split_into_chunks(terms, size)))


def sum_in_partitions(terms: np.ndarray, parts: int) -> np.ndarray:
    """Sum the last axis of `terms` in `parts` contiguous partitions, as threads would."""
    return sum_in_blocks(terms, -(-terms.shape[-1] // parts))


def compute_fma_matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` by fused multiply-adds, in panels of up to 256 terms."""
    products = compute_product_terms(left.astype(FLOAT64), right.astype(FLOAT64))
    panels = split_into_chunks(products, min(256, products.shape[-1]))
    totals = np.zeros(panels.shape[:-1], left.dtype)
    for product in np.moveaxis(panels, -1, 0):
        totals = (totals + product).astype(left.dtype)
    return sum_sequentially(totals)


def compute_product_terms(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the unsummed terms of `left @ right`, with the reduction axis last."""
    columns = np.ascontiguousarray(right.swapaxes(-1, -2))
    return left[..., :, None, :] * columns[..., None, :, :]
