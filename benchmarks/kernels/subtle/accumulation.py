"""Blocked sums and matrix products. Correct ones carry float32 between blocks, and faulty ones 16 bits."""

import numpy as np

from ..problem import FLOAT32, FLOAT64
from ..sums import split_into_chunks

# NVIDIA Hopper adds this many 16-bit products to the accumulator at once.
TENSOR_CORE_BLOCK_SIZE = 16
# Clears the 29 fraction bits that float64 has beyond those of float32.
FLOAT32_TRUNCATION_MASK = np.int64(-(2**29))


def round_through(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `values` rounded to `dtype` and converted back to their own dtype."""
    return values.astype(dtype).astype(values.dtype)


def multiply_block(left: np.ndarray, right: np.ndarray, start: int, block_size: int) -> np.ndarray:
    """Return the part of `left @ right` from the `block_size` reduction indices that begin at `start`."""
    block = slice(start, start + block_size)
    return left[..., block] @ right[..., block, :]


def multiply_in_blocks(
    left: np.ndarray, right: np.ndarray, block_size: int, carry_dtype: np.dtype = FLOAT32
) -> np.ndarray:
    """Return `left @ right` with the accumulator rounded to `carry_dtype` after every `block_size` terms."""
    total = np.zeros((), left.dtype)
    for start in range(0, left.shape[-1], block_size):
        total = total + multiply_block(left, right, start, block_size)
        total = round_through(total, carry_dtype)
    return total


def multiply_split_k(left: np.ndarray, right: np.ndarray, partition_count: int) -> np.ndarray:
    """Return `left @ right` as the float32 sum of `partition_count` contiguous partitions of the reduction axis."""
    block_size = -(-left.shape[-1] // partition_count)
    return multiply_in_blocks(left, right, block_size)


def multiply_sequentially(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` with one accumulator per output element, which takes one term at a time."""
    total = left[..., :1] * right[..., :1, :]
    for index in range(1, left.shape[-1]):
        total += left[..., index, None] * right[..., index, None, :]
    return total


def multiply_with_truncation(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` with the accumulator truncated to float32 after each block, as in a tensor core.

    A block is summed in float64: the truncation of individual products during alignment is not modelled.
    """
    left = left.astype(FLOAT64)
    right = right.astype(FLOAT64)
    total = np.zeros((), FLOAT64)
    for start in range(0, left.shape[-1], TENSOR_CORE_BLOCK_SIZE):
        total = total + multiply_block(left, right, start, TENSOR_CORE_BLOCK_SIZE)
        truncated_bits = total.view(np.int64) & FLOAT32_TRUNCATION_MASK
        total = truncated_bits.view(FLOAT64)
    return total.astype(FLOAT32)


def sum_with_numpy(terms: np.ndarray) -> np.ndarray:
    """Sum the last axis of `terms` in numpy's blocked pairwise order."""
    return terms.sum(axis=-1)


def sum_with_carry(terms: np.ndarray, block_size: int, carry_dtype: np.dtype) -> np.ndarray:
    """Sum the last axis of `terms` with the accumulator rounded to `carry_dtype` after every `block_size` terms."""
    block_sums = split_into_chunks(terms, block_size).sum(axis=-1)
    total = np.zeros(terms.shape[:-1], terms.dtype)
    for block_sum in np.moveaxis(block_sums, -1, 0):
        total = round_through(total + block_sum, carry_dtype)
    return total
