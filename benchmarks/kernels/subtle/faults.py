"""The description of a fault, and the faults that apply to many ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ..arithmetic import round_significand
from . import accumulation
from .arithmetic import Arithmetic, Kernel

# Each sequence of parameters is in order of increasing error.
TERM_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
CARRY_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 8, 4)
SCALE_ERRORS = tuple(2 ** (exponent / 2) for exponent in range(-24, -5))
# Bounds the run time. More roundings of the accumulator than this give over 8 times the error.
MAX_CARRY_COUNT = 512

# The rows and columns of a thread's register tile, and the float32 lanes of an AVX vector.
TILE_SHAPE = (4, 16)
LANE_COUNT = 8


class Region(Enum):
    """The part of the output that a fault affects. A row is the last axis."""

    ALL = "all elements"
    COLUMN_BLOCK = "one block of columns"
    LANE = "one lane"
    LAST_ROW = "last row"
    TILE = "one tile"

    @property
    def is_local(self) -> bool:
        """Whether the region is a few elements or one row."""
        return self in (Region.LAST_ROW, Region.TILE)

    def draw_mask(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Return the boolean mask of a random instance of the region in an output of `shape`."""
        mask = np.zeros(shape, bool).reshape(-1, shape[-1])
        rows = draw_aligned_slice(mask.shape[0], TILE_SHAPE[0], rng)
        columns = draw_aligned_slice(mask.shape[1], TILE_SHAPE[1], rng)
        match self:
            case Region.ALL:
                mask[:] = True
            case Region.COLUMN_BLOCK:
                mask[:, columns] = True
            case Region.LANE:
                mask[:, rng.integers(LANE_COUNT) :: LANE_COUNT] = True
            case Region.LAST_ROW:
                mask[-1] = True
            case Region.TILE:
                mask[rows, columns] = True
        return mask.reshape(shape)


@dataclass(frozen=True)
class Fault:
    """A bug with one fixed form."""

    kind: str
    kernel: Kernel
    region: Region = Region.ALL


@dataclass(frozen=True)
class ParametricFault:
    """A bug whose size depends on a parameter. `parameters` is in order of increasing error."""

    kind: str
    make_kernel: Callable[[Any], Kernel]
    parameters: Sequence[float]
    region: Region = Region.ALL


AnyFault = Fault | ParametricFault


def draw_aligned_slice(length: int, block_size: int, rng: np.random.Generator) -> slice:
    """Return a random aligned block of `block_size` indices of an axis of `length`."""
    start = int(rng.integers(length)) // block_size * block_size
    return slice(start, start + block_size)


def scale_tail(values: np.ndarray, count: int, factor: float, axis: int = -1) -> np.ndarray:
    """Return `values` with the last `count` entries of `axis` times `factor`: 0 drops terms, and 2 repeats them."""
    scaled = values.copy()
    np.moveaxis(scaled, axis, 0)[-count:] *= factor
    return scaled


def shift_columns(values: np.ndarray) -> np.ndarray:
    """Return `values` as read with an index that is one too large on the last axis, wrapping around."""
    return np.roll(values, -1, axis=-1)


def override_arithmetic(kernel: Kernel, **changes: Any) -> Kernel:
    """Return `kernel` with `changes` applied to the fields of any arithmetic that it is run with."""
    return lambda arithmetic: kernel(replace(arithmetic, **changes))


def select_carry_block_sizes(length: int) -> list[int]:
    """Return the block sizes that split a sum of `length` terms into 2 to MAX_CARRY_COUNT blocks."""
    return [size for size in CARRY_BLOCK_SIZES if size < length <= size * MAX_CARRY_COUNT]


def make_product_carry_fault(kernel: Kernel, dtype: np.dtype, length: int) -> ParametricFault:
    """Return the fault of `kernel` whose products of `length` terms carry the accumulator in `dtype`."""

    def make_kernel(block_size: int) -> Kernel:
        """Return `kernel` with a 16-bit accumulator between blocks of `block_size`."""
        matmul = partial(accumulation.multiply_in_blocks, block_size=block_size, carry_dtype=dtype)
        return override_arithmetic(kernel, matmul=matmul)

    return ParametricFault("product accumulator in 16 bits", make_kernel, select_carry_block_sizes(length))


def make_sum_carry_fault(kernel: Kernel, dtype: np.dtype, length: int) -> ParametricFault:
    """Return the fault of `kernel` whose sums of `length` terms carry the accumulator in `dtype`."""

    def make_kernel(block_size: int) -> Kernel:
        """Return `kernel` with a 16-bit accumulator between blocks of `block_size`."""
        summation = partial(accumulation.sum_with_carry, block_size=block_size, carry_dtype=dtype)
        return override_arithmetic(kernel, sum=summation)

    return ParametricFault("sum accumulator in 16 bits", make_kernel, select_carry_block_sizes(length))


def make_truncating_store_fault(kernel: Kernel) -> Fault:
    """Return the fault of `kernel` whose final store rounds toward zero."""

    def run_kernel(arithmetic: Arithmetic) -> np.ndarray:
        """Return the output of `kernel` truncated to the significand of the tensor dtype."""
        significand_bits = ml_dtypes.finfo(arithmetic.tensor_dtype).nmant + 1
        return round_significand(kernel(arithmetic), significand_bits, np.trunc)

    return Fault("truncating store", run_kernel)
