"""The fault of uint8 × int8 kernels that add each two adjacent products in int16, with saturation.

x86's vpmaddubsw does that, and onnxruntime uses it on processors without VNNI. It acts on the stored codes, before the
zero points are corrected for, so a faulty result is the exact one plus the saturation error that this module computes.
"""

import math
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..formats import Array
from .conv import compute_conv
from .definition import AlgorithmVariant, Formula, define_faulty_variant
from .matmul import compute_matmul

_PAIR_SUM_RANGE = np.iinfo(np.int16)
_MAX_BLOCK_PAIR_SUMS = 2**20  # computed at a time; 4 MiB of float32, which stays in a processor's cache


def define_pair_saturation(formula: Formula) -> AlgorithmVariant:
    """Return the faulty variant of a quantized product whose `formula` saturates its pair sums."""
    description = "uint8 × int8 products whose pair sums saturate in int16, as on x86 processors without VNNI"
    return define_faulty_variant("pair saturation", description, formula, is_tile_local=True)


def can_saturate(activations: Value, weights: Value) -> bool:
    """Return True if `activations` is declared as uint8 and `weights` as int8, the only types that have the fault."""
    return bool(activations.dtype == np.uint8 and weights.dtype == np.int8)


def compute_matmul_saturation_error(a: Value, b: Value) -> Array:
    """Return the change that saturating the pair sums makes to the matrix product of the codes `a` and `b`."""
    return compute_matmul(_SaturationErrorArithmetic(), a.without_error(), b.without_error()).data


def compute_conv_saturation_error(x: Value, w: Value, padding_code: int, **attrs: Any) -> Array:
    """Return the change that saturating the pair sums makes to the convolution of the codes `x` and `w`.

    `x` is padded with `padding_code`, its zero point. The terms are paired in channels-last order, in which 8-bit
    kernels work.
    """
    arithmetic = _SaturationErrorArithmetic(right_offset=padding_code)
    centered = Value(arithmetic, x.data.astype(np.int16) - padding_code)  # `compute_conv` pads with zeros
    block_bytes = x.shape[1] * arithmetic.dtype.itemsize
    return compute_conv(arithmetic, centered, w.without_error(), channel_block_bytes=block_bytes, **attrs).data


class _SaturationErrorArithmetic(Arithmetic):
    """An arithmetic whose matrix product returns the saturation error, so that it shares the ops' data layout code."""

    def __init__(self, right_offset: int = 0) -> None:
        """Store `right_offset`, which restores the codes from the right operand of a product."""
        super().__init__()
        self.right_offset = right_offset

    def dot(self, a: Value, b: Value, addend: Value | None = None) -> Value:
        """Return the saturation error of `a` @ (`b` + `right_offset`), which `addend` does not affect."""
        return Value(self, _sum_saturation_errors(a.data, b.data + self.right_offset))


def _sum_saturation_errors(left: Array, right: Array) -> Array:
    """Return the sum of (saturated pair sum − pair sum) for each element of `left` @ `right`, as int32.

    The operands are stacks of matrices of 8-bit codes. A last term without a partner fits int16, and is skipped. The
    workspace has `_MAX_BLOCK_PAIR_SUMS` elements, or as many as the result if that is more.
    """
    batch_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    errors = np.zeros((*batch_shape, left.shape[-2], right.shape[-1]), np.int32)
    pair_count = left.shape[-1] // 2
    pairs_per_block = max(_MAX_BLOCK_PAIR_SUMS // max(errors.size, 1), 1)
    for block_index in range(math.ceil(pair_count / pairs_per_block)):
        first_pair = block_index * pairs_per_block
        block_length = min(pairs_per_block, pair_count - first_pair)
        terms = slice(2 * first_pair, 2 * (first_pair + block_length))
        left_pairs = left[..., terms].reshape(*left.shape[:-1], block_length, 2).swapaxes(-2, -3)
        right_pairs = right[..., terms, :].reshape(*right.shape[:-2], block_length, 2, right.shape[-1])
        pair_sums = left_pairs.astype(np.float32) @ right_pairs.astype(np.float32)  # below 2¹⁶, so exact
        pair_errors = np.clip(pair_sums, _PAIR_SUM_RANGE.min, _PAIR_SUM_RANGE.max) - pair_sums
        errors += pair_errors.astype(np.int32).sum(-3, dtype=np.int32)
    return errors
