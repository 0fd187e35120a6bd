"""Correct, lossy and wrong arithmetic variants, by the primitive that they change."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from . import sums
from .arithmetic import (
    KernelArithmetic,
    compute_exp_by_exp2,
    compute_exp_by_polynomial,
    divide_by_reciprocal,
    round_significand,
)
from .problem import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

# By variant name, (the primitive that a kernel must use for it to apply, the `KernelArithmetic` fields to replace).
Changes = dict[str, tuple[str, dict[str, Any]]]


def select_variants(base: KernelArithmetic, changes: Changes, uses: Collection[str]) -> dict[str, KernelArithmetic]:
    """Return, by name, `base` modified by each of `changes` whose primitive is in `uses`."""
    return {name: replace(base, **fields) for name, (primitive, fields) in changes.items() if primitive in uses}


def make_correct_changes(tensor_dtype: np.dtype, internal_dtype: np.dtype) -> Changes:
    """Return the correct arithmetic variants for tensors of `tensor_dtype` computed in `internal_dtype`."""
    fast_primitives = {
        "sum": partial(sums.sum_in_lanes, width=32),
        "exp": compute_exp_by_exp2,
        "divide": divide_by_reciprocal,
    }
    changes: Changes = {
        "plain": ("data", {}),
        "computed in float64": ("data", {"dtype": FLOAT64, "intermediate_dtype": FLOAT64}),
        "sequential": ("sum", {"sum": sums.sum_sequentially}),
        "reversed": ("sum", {"sum": sums.sum_in_reverse}),
        "4 lanes": ("sum", {"sum": partial(sums.sum_in_lanes, width=4)}),
        "16 lanes": ("sum", {"sum": partial(sums.sum_in_lanes, width=16)}),
        "blocks of 64": ("sum", {"sum": partial(sums.sum_in_blocks, size=64)}),
        "split in 3": ("sum", {"sum": partial(sums.sum_in_partitions, parts=3)}),
        "FMA": ("dot", {"matmul": sums.compute_fma_matmul}),
        "BLAS": ("dot", {"matmul": np.matmul}),
        "reciprocal": ("divide", {"divide": divide_by_reciprocal}),
        "exp by exp2": ("exp", {"exp": compute_exp_by_exp2}),
        "exp by polynomial": ("exp", {"exp": partial(compute_exp_by_polynomial, degree=7)}),
        "32 lanes, exp2 and reciprocal": ("nodes", fast_primitives),
    }
    if tensor_dtype != internal_dtype:
        changes["stored between nodes"] = ("nodes", {"intermediate_dtype": tensor_dtype})
        changes["stored between nodes, sequential"] = (
            "nodes",
            {"intermediate_dtype": tensor_dtype, "sum": sums.sum_sequentially},
        )
        changes["stored between nodes, 32 lanes"] = ("nodes", {"intermediate_dtype": tensor_dtype, **fast_primitives})
    return changes


def sum_in_narrow_dtype(terms: np.ndarray, dtype: np.dtype, width: int) -> np.ndarray:
    """Sum the last axis of `terms` in `width` lanes with accumulators of `dtype`."""
    return sums.sum_in_lanes(terms.astype(dtype), width).astype(terms.dtype)


def sum_with_narrow_partials(terms: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Sum `terms` in blocks of 16 at full precision, but keep the blocks' running total in `dtype`."""
    partials = sums.sum_sequentially(sums.split_into_chunks(terms, 16))
    return sum_in_narrow_dtype(partials, dtype, 1)


def divide_by_reciprocal_estimate(numerator: np.ndarray, denominator: np.ndarray, bits: int) -> np.ndarray:
    """Multiply `numerator` by a `bits`-bit reciprocal estimate of `denominator`, with no Newton step."""
    return numerator * round_significand(np.asarray(1 / denominator), bits)


def quantize_weights_to_int8(weights: np.ndarray) -> np.ndarray:
    """Return `weights` rounded to a symmetric per-tensor int8 grid."""
    step = np.abs(weights).max() / 127
    return np.rint(weights / step) * step if step else weights


def make_lossy_changes(tensor_dtype: np.dtype, internal_dtype: np.dtype) -> Changes:
    """Return the reduced-precision arithmetic variants for `tensor_dtype` computed in `internal_dtype`."""
    bits = {FLOAT32: 11, FLOAT16: 8, BFLOAT16: 4}[tensor_dtype]
    truncated_bits = {FLOAT32: 16, FLOAT16: 9, BFLOAT16: 6}[tensor_dtype]
    degree = {FLOAT32: 4, FLOAT16: 2, BFLOAT16: 1}[tensor_dtype]
    accumulator_dtype = BFLOAT16 if tensor_dtype == BFLOAT16 or internal_dtype == FLOAT16 else FLOAT16
    round_operand = partial(round_significand, bits=bits)
    truncate_operand = partial(round_significand, bits=truncated_bits, rounding=np.trunc)
    changes: Changes = {
        f"{bits}-bit operands": ("data", {"read_data": round_operand, "read_weight": round_operand}),
        f"data truncated to {truncated_bits} bits": ("data", {"read_data": truncate_operand}),
        f"{bits}-bit weights": ("weight", {"read_weight": round_operand}),
        "int8 weights": ("dot", {"read_weight": quantize_weights_to_int8}),
        f"{accumulator_dtype} accumulator": (
            "sum",
            {"sum": partial(sum_in_narrow_dtype, dtype=accumulator_dtype, width=1)},
        ),
        f"{accumulator_dtype} accumulator, 8 lanes": (
            "sum",
            {"sum": partial(sum_in_narrow_dtype, dtype=accumulator_dtype, width=8)},
        ),
        f"{accumulator_dtype} partial sums": (
            "sum",
            {"sum": partial(sum_with_narrow_partials, dtype=accumulator_dtype)},
        ),
        f"exp of degree {degree}": ("exp", {"exp": partial(compute_exp_by_polynomial, degree=degree)}),
        f"{bits}-bit reciprocal": ("divide", {"divide": partial(divide_by_reciprocal_estimate, bits=bits)}),
    }
    if tensor_dtype != BFLOAT16:
        intermediate_dtype = FLOAT16 if tensor_dtype == FLOAT32 else BFLOAT16
        changes[f"{intermediate_dtype} between nodes"] = ("nodes", {"intermediate_dtype": intermediate_dtype})
    return changes


def sum_with_reweighted_terms(terms: np.ndarray, where: slice, factor: int) -> np.ndarray:
    """Sum the last axis of `terms`, counting those in the slice `where` `factor` times."""
    terms = terms.copy()
    terms[..., where] *= factor
    return sums.sum_in_lanes(terms, 8)


def sum_without_remainder(terms: np.ndarray) -> np.ndarray:
    """Sum the last axis of `terms` with the 8-wide vector loop only, dropping the scalar remainder."""
    return sum_with_reweighted_terms(terms, slice(terms.shape[-1] // 8 * 8, None), 0)


def sum_with_overread(terms: np.ndarray) -> np.ndarray:
    """Sum each row of `terms`, wrongly including the first term of the next row."""
    first_terms = terms[..., 0]
    return sums.sum_in_lanes(terms, 8) + np.roll(first_terms, -1)


def sum_with_uncleared_lane(terms: np.ndarray) -> np.ndarray:
    """Sum each row of `terms` in eight lanes, one of which starts from the previous row's value."""
    stale_lane_sum = sums.sum_sequentially(terms[..., ::8])
    return sums.sum_in_lanes(terms, 8) + np.roll(stale_lane_sum, 1)


WRONG_CHANGES: Changes = {
    "last term dropped": ("sum", {"sum": partial(sum_with_reweighted_terms, where=slice(-1, None), factor=0)}),
    "first term doubled": ("sum", {"sum": partial(sum_with_reweighted_terms, where=slice(1), factor=2)}),
    "one lane of 64 dropped": ("sum", {"sum": partial(sum_with_reweighted_terms, where=slice(2, None, 64), factor=0)}),
    "blocks of 256 overlap by one": (
        "sum",
        {"sum": partial(sum_with_reweighted_terms, where=slice(256, None, 256), factor=2)},
    ),
    "remainder loop missing": ("sum", {"sum": sum_without_remainder}),
    "reads one past the row": ("sum", {"sum": sum_with_overread}),
    "one lane not cleared": ("sum", {"sum": sum_with_uncleared_lane}),
    "log2(e) typed as 1.44": ("exp", {"exp": lambda x: np.exp2(x * 1.44)}),
    "exp clamped at -5": ("exp", {"exp": lambda x: np.exp(np.maximum(x, -5))}),
    "divisor guarded by 1e-3": ("divide", {"divide": lambda numerator, denominator: numerator / (denominator + 1e-3)}),
}
