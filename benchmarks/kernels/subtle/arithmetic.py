"""The implementation choices of a kernel, and the sets of them that are correct."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import numpy as np

from .. import sums
from ..arithmetic import BinaryFunction, UnaryFunction, compute_exp_by_exp2, divide_by_reciprocal
from ..problem import FLOAT32
from . import accumulation
from .accumulation import round_through


class Storage(Enum):
    """Which intermediate values are rounded to the tensor dtype."""

    FUSED = auto()  # none
    NODES = auto()  # the output of each ONNX node
    STEPS = auto()  # the output of each elementary op, as in eager code


@dataclass(frozen=True)
class Arithmetic:
    """How a kernel accumulates, divides, exponentiates and stores intermediate values.

    Attributes:
        tile_size: The tile length of a running softmax, or None for separate passes.
        stores_product: Whether a matrix product is stored in the tensor dtype before a fused bias or epilogue.
        rounds_probabilities: Whether attention rounds its probabilities before the second product.
        uses_raw_moments: Whether a variance is computed in one pass, as E[x²] − E[x]².
    """

    tensor_dtype: np.dtype
    compute_dtype: np.dtype = FLOAT32
    storage: Storage = Storage.FUSED
    sum: UnaryFunction = accumulation.sum_with_numpy
    matmul: BinaryFunction = np.matmul
    divide: BinaryFunction = np.divide
    exp: UnaryFunction = np.exp
    tile_size: int | None = None
    stores_product: bool = False
    rounds_probabilities: bool = False
    uses_raw_moments: bool = False

    def load(self, tensor: np.ndarray | float) -> np.ndarray:
        """Return `tensor` in the compute dtype."""
        return np.asarray(tensor, self.compute_dtype)

    def store(self, values: np.ndarray) -> np.ndarray:
        """Return `values` rounded to the tensor dtype, in the compute dtype."""
        return round_through(values, self.tensor_dtype)

    def store_node(self, values: np.ndarray) -> np.ndarray:
        """Return the output `values` of an ONNX node as the next node reads them."""
        return values if self.storage is Storage.FUSED else self.store(values)

    def store_step(self, values: np.ndarray) -> np.ndarray:
        """Return the output `values` of an elementary op inside a node as the next op reads them."""
        return self.store(values) if self.storage is Storage.STEPS else values

    def sum_rows(self, terms: np.ndarray) -> np.ndarray:
        """Return the sum of `terms` over the last axis, which is kept."""
        return self.sum(terms)[..., None]

    def divide_by_count(self, total: np.ndarray, count: int) -> np.ndarray:
        """Return `total` divided by the integer `count`."""
        return self.divide(total, self.load(count))


# Returns the output in the compute dtype, before the final store.
Kernel = Callable[[Arithmetic], np.ndarray]
Variants = dict[str, Arithmetic]


def make_product_variants(dtype: np.dtype) -> Variants:
    """Return the correct accumulation orders of a matrix product of `dtype` tensors, by name."""
    plain = Arithmetic(dtype)
    return {
        "BLAS": plain,
        "sequential": replace(plain, matmul=accumulation.multiply_sequentially),
        "blocks of 32": replace(plain, matmul=partial(accumulation.multiply_in_blocks, block_size=32)),
        "split-K": replace(plain, matmul=partial(accumulation.multiply_split_k, partition_count=4)),
        "tensor core": replace(plain, matmul=accumulation.multiply_with_truncation),
    }


def make_biased_product_variants(dtype: np.dtype) -> Variants:
    """Return the product variants for `dtype`, and two that store the product before adding the bias."""
    variants = make_product_variants(dtype)
    for name in ("BLAS", "tensor core"):
        variants[f"{name}, product stored"] = replace(variants[name], stores_product=True)
    return variants


def make_layer_variants(dtype: np.dtype) -> Variants:
    """Return the product variants for `dtype`, and one that stores the product even if the later nodes are fused."""
    variants = make_product_variants(dtype)
    variants["tensor core, product stored"] = replace(variants["tensor core"], stores_product=True)
    return variants


def make_reduction_variants(dtype: np.dtype) -> Variants:
    """Return the correct summation orders and divisions for `dtype` tensors, by name."""
    plain = Arithmetic(dtype)
    fast_math = replace(plain, divide=divide_by_reciprocal, exp=compute_exp_by_exp2)
    return {
        "pairwise": plain,
        "sequential": replace(plain, sum=sums.sum_sequentially),
        "32 lanes, reciprocal": replace(fast_math, sum=partial(sums.sum_in_lanes, width=32)),
        "blocks of 128, reciprocal": replace(fast_math, sum=partial(sums.sum_in_blocks, size=128)),
    }


def make_layer_norm_variants(dtype: np.dtype) -> Variants:
    """Return the reduction variants for `dtype`, and one with a one-pass variance."""
    variants = make_reduction_variants(dtype)
    variants["one-pass variance"] = replace(variants["32 lanes, reciprocal"], uses_raw_moments=True)
    return variants


def make_softmax_variants(dtype: np.dtype) -> Variants:
    """Return the reduction variants for `dtype`, and two with a running maximum and sum."""
    variants = make_reduction_variants(dtype)
    variants["running, tiles of 16"] = replace(variants["sequential"], tile_size=16)
    variants["running, tiles of 128"] = replace(variants["32 lanes, reciprocal"], tile_size=128)
    return variants


def make_attention_variants(dtype: np.dtype) -> Variants:
    """Return the correct attention algorithms for `dtype` tensors, by name."""
    plain = Arithmetic(dtype)
    flash = replace(plain, divide=divide_by_reciprocal, exp=compute_exp_by_exp2, rounds_probabilities=True)
    return {
        "separate passes": plain,
        "separate passes, probabilities rounded": replace(plain, rounds_probabilities=True),
        "running, tiles of 32": replace(plain, tile_size=32),
        "flash, tiles of 16": replace(flash, tile_size=16),
        "flash, tiles of 32": replace(flash, tile_size=32),
        "flash, tiles of 64": replace(flash, tile_size=64),
        "flash, tiles of 128, tensor core": replace(flash, tile_size=128, matmul=accumulation.multiply_with_truncation),
    }


def make_elementwise_variants(dtype: np.dtype) -> Variants:
    """Return the correct divisions for `dtype` tensors, by name."""
    plain = Arithmetic(dtype)
    return {"division": plain, "reciprocal": replace(plain, divide=divide_by_reciprocal)}


def add_unfused_variants(variants: Variants) -> Variants:
    """Return each of `variants` twice: fused, and with the output of every node stored."""
    combined = {}
    for name, arithmetic in variants.items():
        combined[f"{name}, fused"] = arithmetic
        combined[f"{name}, unfused"] = replace(arithmetic, storage=Storage.NODES)
    return combined
