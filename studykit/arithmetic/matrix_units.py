"""Matrix units: how each adds a block of products, and a compiled loop that emulates it bit for bit.

A unit takes a block of exact products and the running sum, truncates each relative to the largest exponent,
and adds them exactly. The model is that of Xie et al. (MMA-Sim, arXiv 2511.10909) and Khattak and Mikaitis.
"""

from dataclasses import dataclass

import numpy as np

from ..formats import FORMATS, Array, FloatFormat, flatten_readonly, round_scalar
from ..jit import compile_cached

FLOAT32_FRACTION_BITS = 23
PROMOTION_INTERVAL = 128  # terms after which cuBLAS and CUTLASS move a float8 sum to float32, except in fast mode
_FLOAT32 = FORMATS["float32"]
_FLOAT64_EXPONENT_MASK = 0x7FF0000000000000
_TILE_COLUMN_COUNT = 256  # columns processed together, so that one block of them stays in the L1 cache


@dataclass(frozen=True)
class Datapath:
    """A matrix unit's datapath for one operand type."""

    block_size: int  # products in one block: a multiple of four
    aligned_bits: int  # the fraction bits that a term keeps, below the block's largest exponent
    accumulator_bits: int = FLOAT32_FRACTION_BITS  # the fraction bits that a float32 sum keeps


@dataclass(frozen=True)
class MatrixUnit:
    """The matrix unit (tensor core) of one GPU architecture."""

    architecture: str
    datapaths: dict[str, Datapath]  # by the kind of operands: float16, bfloat16, tf32 or float8


def _make_datapaths(block_size: int, aligned_bits: int) -> dict[str, Datapath]:
    """Return the float16, bfloat16 and tf32 datapaths of a unit; tf32 blocks have half of `block_size` terms."""
    return {
        "float16": Datapath(block_size, aligned_bits),
        "bfloat16": Datapath(block_size, aligned_bits),
        "tf32": Datapath(block_size // 2, aligned_bits),
    }


MATRIX_UNITS = {
    "hopper": MatrixUnit("Hopper", _make_datapaths(16, 25) | {"float8": Datapath(32, 13, 13)}),
    "ampere": MatrixUnit("Ampere", _make_datapaths(8, 24)),
    "ada": MatrixUnit("Ada", _make_datapaths(8, 24) | {"float8": Datapath(16, 13, 13)}),
    "blackwell": MatrixUnit("Blackwell", _make_datapaths(16, 25) | {"float8": Datapath(32, 25)}),
    "volta": MatrixUnit("Volta", {"float16": Datapath(4, 23)}),
}


@dataclass(frozen=True)
class OperandFormats:
    """The narrow formats of a product's two operands."""

    left: str
    right: str

    @property
    def common_type(self) -> str:
        """The narrowest datapath operand type that can represent both formats."""
        wide_formats = {name for name in (self.left, self.right) if name in ("float16", "bfloat16", "tf32")}
        if not wide_formats:
            return "float8"
        return wide_formats.pop() if len(wide_formats) == 1 else "tf32"

    def get_datapath(self, matrix_unit: str) -> Datapath | None:
        """Return the datapath of `matrix_unit` for these operands, or None if it has none.

        A unit without a float8 datapath treats float8 operands as float16.
        """
        datapaths = MATRIX_UNITS[matrix_unit].datapaths
        return datapaths.get(self.common_type) or (datapaths["float16"] if self.common_type == "float8" else None)

    def get_min_normals(self, matrix_unit: str) -> tuple[float, float]:
        """Return the smallest normal numbers of the left and right operand formats on `matrix_unit`.

        A subnormal operand is aligned as if it had that exponent.
        """
        if self.common_type == "float8" and "float8" in MATRIX_UNITS[matrix_unit].datapaths:
            return FORMATS[self.left].min_normal, FORMATS[self.right].min_normal
        min_normal = FORMATS["float16" if self.common_type == "float8" else self.common_type].min_normal
        return min_normal, min_normal


TF32_OPERANDS = OperandFormats("tf32", "tf32")


@compile_cached(inline="always")
def _get_alignment_power(x: float, min_normal: float) -> float:
    """Return 2 to the exponent of `x`, at least `min_normal`. Zero gives 0 and does not affect the alignment."""
    power = np.int64(np.float64(x).view(np.int64) & _FLOAT64_EXPONENT_MASK).view(np.float64)
    return max(power, min_normal) if x != 0 else 0.0


@compile_cached(nogil=True, error_model="numpy")
def _matrix_unit_kernel(
    a: Array,
    b: Array,
    min_normal_a: float,
    min_normal_b: float,
    block_size: int,
    alignment_scale: float,
    accumulator_format: FloatFormat,
    truncate: bool,
    out: Array,
) -> None:
    """Write `a @ b` to `out`, adding `block_size` products at a time as a matrix unit does.

    A block's terms are truncated to multiples of its largest power of two divided by `alignment_scale`. An operand's
    exponent counts as at least that of `min_normal_a` or `min_normal_b`. After each block the sum is rounded to
    `accumulator_format`: toward zero if `truncate`, else to nearest.
    """
    for first_column in range(0, b.shape[1], _TILE_COLUMN_COUNT):
        column_count = min(_TILE_COLUMN_COUNT, b.shape[1] - first_column)
        block = np.empty((block_size, column_count))
        powers = np.empty((block_size, column_count))
        factors = np.empty(block_size)
        scale = np.empty(column_count)
        aligned_sums = np.empty(column_count)
        sums = np.zeros((a.shape[0], column_count))
        for start in range(0, a.shape[1], block_size):
            term_count = min(block_size, a.shape[1] - start)
            block[term_count:] = powers[term_count:] = factors[term_count:] = 0
            for k in range(term_count):
                for j in range(column_count):
                    block[k, j] = b[start + k, first_column + j]
                    powers[k, j] = _get_alignment_power(block[k, j], min_normal_b)
            for i in range(a.shape[0]):
                for k in range(term_count):
                    factors[k] = a[i, start + k]
                for j in range(column_count):
                    scale[j] = _get_alignment_power(sums[i, j], accumulator_format.min_normal)
                for k in range(0, block_size, 4):  # four terms to a pass, since a short row's loop is mostly its set-up
                    p0 = _get_alignment_power(factors[k], min_normal_a)
                    p1 = _get_alignment_power(factors[k + 1], min_normal_a)
                    p2 = _get_alignment_power(factors[k + 2], min_normal_a)
                    p3 = _get_alignment_power(factors[k + 3], min_normal_a)
                    for j in range(column_count):
                        first_pair = max(p0 * powers[k, j], p1 * powers[k + 1, j])
                        second_pair = max(p2 * powers[k + 2, j], p3 * powers[k + 3, j])
                        scale[j] = max(scale[j], max(first_pair, second_pair))
                for j in range(column_count):
                    scale[j] = alignment_scale / scale[j] if 0 < scale[j] < np.inf else 1.0
                    aligned_sums[j] = np.trunc(sums[i, j] * scale[j])
                for k in range(0, block_size, 4):
                    f0 = factors[k]
                    f1 = factors[k + 1]
                    f2 = factors[k + 2]
                    f3 = factors[k + 3]
                    for j in range(column_count):
                        first_pair = np.trunc(f0 * block[k, j] * scale[j]) + np.trunc(f1 * block[k + 1, j] * scale[j])
                        second_pair = np.trunc(f2 * block[k + 2, j] * scale[j]) + np.trunc(
                            f3 * block[k + 3, j] * scale[j]
                        )
                        aligned_sums[j] += first_pair + second_pair
                for j in range(column_count):
                    sums[i, j] = round_scalar(aligned_sums[j] / scale[j], accumulator_format, truncate)
        for i in range(a.shape[0]):
            for j in range(column_count):
                out[i, first_column + j] = sums[i, j]


def emulate_matrix_unit(
    a: Array, b: Array, matrix_unit: str, operand_formats: OperandFormats, accumulator: FloatFormat
) -> Array:
    """Return `a @ b` for stacks of matrices, bit for bit as `matrix_unit` computes it.

    A float32 `accumulator` is truncated toward zero, and a narrower one is rounded to nearest. `matrix_unit` must have
    a datapath for `operand_formats`.
    """
    datapath = operand_formats.get_datapath(matrix_unit)
    assert datapath
    truncate = accumulator.eps <= _FLOAT32.eps
    accumulator_format = _FLOAT32._replace(eps=2.0**-datapath.accumulator_bits) if truncate else accumulator
    min_normal_a, min_normal_b = operand_formats.get_min_normals(matrix_unit)
    is_transposed = b.shape[-1] < a.shape[-2]  # the loop is vectorised along the columns
    if is_transposed:
        a, b, min_normal_a, min_normal_b = b.mT, a.mT, min_normal_b, min_normal_a
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = np.broadcast_to(a, (*batch_shape, *a.shape[-2:]))
    b = np.broadcast_to(b, (*batch_shape, *b.shape[-2:]))
    out = np.empty((*batch_shape, a.shape[-2], b.shape[-1]))
    for index in np.ndindex(*batch_shape):
        left, right = (flatten_readonly(x[index]).reshape(x.shape[-2:]) for x in (a, b))
        _matrix_unit_kernel(
            left,
            right,
            min_normal_a,
            min_normal_b,
            datapath.block_size,
            2.0**datapath.aligned_bits,
            accumulator_format,
            truncate,
            out[index],
        )
    return out.mT if is_transposed else out
