"""Probe cases that identify a provider's arithmetic model. They depend on no result, so a remote device can run them.

All probes of one op have the same shape, since kernels are chosen by shape. Each row of a probe is one sum.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import numpy as np

from ..case import Case, Node, compute_digest
from ..formats import FORMATS, Array, get_dtype_name, get_float_format, round_to_dtype
from ..ops import OPS

OPERAND_RANGE_PROBE_NAME = "operand_range"  # the name of a probe that a saved directory may lack
ROW_COUNT = 512
COLUMN_COUNT = 16  # of a product
_TERM_COUNT = 512  # enough to show blocks of 256
_BFLOAT16_TERM_COUNT = 256  # the most that a bfloat16 result counts exactly
_KERNEL_SIZE = 3  # along each side of Conv's filter
# One row in this many sums to exactly zero, so that a narrow output shows a wide sum's errors.
_CANCELLING_ROW_STRIDE = 4
_REPEAT_COUNT = 8  # two orders agree on a result about one time in five, and so on all of these once in 400,000
_TIE_BITS = 12  # half of the numbers with this many bits lie midway between two of tf32
# The terms' exponents: far enough apart for float32 to round sums of 16-bit numbers, and within float16's range.
_EXPONENT_RANGE = (-10, 7)


class ProbeFamily(Enum):
    """How an op's sum is exposed to probes: as a dot product, as a plain sum, or inside a longer formula."""

    PRODUCT = "product"
    SUM = "sum"
    OTHER = "other"  # the sum is inside a longer formula, so its terms cannot be chosen freely


PROBE_FAMILIES = {
    **dict.fromkeys(("MatMul", "Gemm", "Conv"), ProbeFamily.PRODUCT),
    **dict.fromkeys(("ReduceSum", "ReduceMean"), ProbeFamily.SUM),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"), ProbeFamily.OTHER),
    **dict.fromkeys(("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization"), ProbeFamily.OTHER),
}


@dataclass(frozen=True)
class MaskScale:
    """A large term and a small one, such that the large term absorbs any number of small ones."""

    name: str
    large: float
    small: float


_WIDE_SCALE = MaskScale("wide", 2.0**100, 1.0)  # absorbs the small terms even in a float64 accumulator
# Within float16's normal numbers. The ratio is too small for a float32 accumulator.
_NORMAL_SCALE = MaskScale("normal", 2.0**15, 2.0**-14)
_SUBNORMAL_SCALE = MaskScale("subnormal", 2.0**15, 2.0**-24)  # all of float16's range


@dataclass(frozen=True)
class ProbeSet:
    """The probes of one op in one dtype."""

    op: str
    dtype: np.dtype

    @property
    def family(self) -> ProbeFamily:
        """The op's entry in `PROBE_FAMILIES`."""
        return PROBE_FAMILIES[self.op]

    @property
    def term_count(self) -> int:
        """The number of terms in each sum."""
        count = _BFLOAT16_TERM_COUNT if get_dtype_name(self.dtype) == "bfloat16" else _TERM_COUNT
        if self.op != "Conv":
            return count
        channel_count = count // _KERNEL_SIZE**2 if count == _BFLOAT16_TERM_COUNT else 64
        return channel_count * _KERNEL_SIZE**2

    @property
    def summation_probes(self) -> "ProbeSet":
        """The probe set that reveals the op's summation order: ReduceSum's if the sum is inside a longer formula."""
        return ProbeSet("ReduceSum", self.dtype) if self.family is ProbeFamily.OTHER else self

    @property
    def mask_scales(self) -> tuple[MaskScale, ...]:
        """The two (large, small) term magnitudes for `build_mask_probes` in this dtype, the larger ratio first."""
        return (_SUBNORMAL_SCALE if get_dtype_name(self.dtype) == "float16" else _WIDE_SCALE, _NORMAL_SCALE)

    def build_all_probes(self) -> list[Case]:
        """Return every probe case that a fingerprint may need."""
        cases = [self.build_dense_probe("dense"), self.build_dense_probe("fresh")]
        if self.family is not ProbeFamily.OTHER:
            cases += [self.build_single_term_probe(), self.build_underflow_probe()]
        if self.family is ProbeFamily.PRODUCT:
            cases += self.build_repeat_probes()
        if self.has_operand_range_probe:
            cases.append(self.build_operand_range_probe())
        return cases + [case for scale in self.mask_scales for case in self.summation_probes.build_mask_probes(scale)]

    def build_dense_probe(self, name: str) -> Case:
        """Return a probe with random terms, seeded by the op and `name`.

        For a plain sum or product, the terms of one row in `_CANCELLING_ROW_STRIDE` cancel to exactly zero.
        """
        rng = self._make_rng(name)
        if self.family is ProbeFamily.OTHER:
            rows = rng.normal(size=(ROW_COUNT, self.term_count))
            return self._make_case(
                name, np.abs(rows) if self.op == "ReduceLogSum" else rows, rng.normal(size=(2, self.term_count))
            )
        rows = _draw_log_uniform(rng, (ROW_COUNT, self.term_count), *_EXPONENT_RANGE)
        weights = _draw_log_uniform(rng, (self.term_count, COLUMN_COUNT), -2, 2)
        first, second = rng.permutation(self.term_count).reshape(2, -1)
        weights[second] = weights[first]
        rows[::_CANCELLING_ROW_STRIDE, second] = -rows[::_CANCELLING_ROW_STRIDE, first]
        return self._make_case(name, rows, weights)

    def build_repeat_probes(self) -> list[Case]:
        """Return `_REPEAT_COUNT` further random probes, enough to distinguish two summation orders at each output."""
        return [self.build_dense_probe(f"repeat{index}") for index in range(_REPEAT_COUNT)]

    def build_single_term_probe(self) -> Case:
        """Return a probe with one non-zero term in each sum, so that the summation order has no effect.

        Every other term has only `_TIE_BITS` bits, to show how ties are rounded to tf32.
        """
        rng = self._make_rng("single")
        rows = np.zeros((ROW_COUNT, self.term_count))
        rows[:, 0] = _draw_log_uniform(rng, (ROW_COUNT,), 0, 8)
        fractions, exponents = np.frexp(rows[::2, 0])
        rows[::2, 0] = np.ldexp(np.rint(fractions * 2**_TIE_BITS), exponents - _TIE_BITS)
        return self._make_case("single", rows, _draw_log_uniform(rng, (self.term_count, COLUMN_COUNT), -2, 2))

    def build_underflow_probe(self) -> Case:
        """Return a probe with one power of two in each sum, from 1 down to the dtype's smallest value."""
        exponent_count = 1 - round(math.log2(get_float_format(self.dtype).min_subnormal))
        rows = np.zeros((ROW_COUNT, self.term_count))
        rows[:, 0] = 2.0 ** -(np.arange(ROW_COUNT) % exponent_count)
        return self._make_case("tiny", rows, np.ones((self.term_count, COLUMN_COUNT)))

    @property
    def has_operand_range_probe(self) -> bool:
        """Whether the set includes the operand range probe, which applies to float32 products only."""
        return self.family is ProbeFamily.PRODUCT and get_dtype_name(self.dtype) == "float32"

    def build_operand_range_probe(self) -> Case:
        """Return a probe with one term in each sum: an operand that float16 rounds to zero, times a large weight.

        The product is a normal float16 number, so this tells float16 operands from tf32 behind any accumulator.
        """
        rows = np.zeros((ROW_COUNT, self.term_count))
        rows[:, 0] = FORMATS["float16"].min_subnormal / 4
        return self._make_case(
            OPERAND_RANGE_PROBE_NAME, rows, np.full((self.term_count, COLUMN_COUNT), 1 / FORMATS["float16"].min_normal)
        )

    @cached_property
    def term_pairs(self) -> Array:
        """Index pairs of terms a power of two apart (for Conv, also in channels), where partial sums merge.

        The list is repeated to fill a multiple of `ROW_COUNT` rows.
        """
        powers = [2**n for n in range(self.term_count.bit_length())]
        distances = powers + ([_KERNEL_SIZE**2 * n for n in powers] if self.op == "Conv" else [])
        pairs = [(first, first + distance) for distance in distances for first in range(self.term_count - distance)]
        return np.resize(pairs, (-(-len(pairs) // ROW_COUNT) * ROW_COUNT, 2))

    def build_mask_probes(self, scale: MaskScale) -> list[Case]:
        """Return probes of `scale.small` terms, with ±`scale.large` at one pair of `term_pairs` in each row.

        The large terms absorb every term added to either before they cancel. The result therefore counts the terms
        outside the smallest partial sum that holds both (Xie and others, FPRev, USENIX ATC 2025).
        """
        cases = []
        for index, pairs in enumerate(self.term_pairs.reshape(-1, ROW_COUNT, 2)):
            rows = np.full((ROW_COUNT, self.term_count), scale.small)
            np.put_along_axis(rows, pairs, np.array([scale.large, -scale.large]), 1)
            cases.append(self._make_case(f"{scale.name}{index}", rows, np.ones((self.term_count, COLUMN_COUNT))))
        return cases

    def _make_rng(self, name: str) -> np.random.Generator:
        """Return a random generator seeded by the op and the probe `name`."""
        return np.random.default_rng(compute_digest(f"{self.op} {name}"))

    @cached_property
    def _nodes(self) -> list[Node]:
        """The probe's node, in one list shared by all probes so that a provider reuses its session."""
        if self.family is ProbeFamily.PRODUCT or self.op == "RMSNormalization":
            return [Node(self.op, ["x", "w"], ["y"])]
        if self.op == "LayerNormalization":
            return [Node(self.op, ["x", "w", "b"], ["y"])]
        if self._constants:
            return [Node(self.op, ["x", "axes"], ["y"])]
        return [Node(self.op, ["x"], ["y"], {"axes": [1]} if self.op.startswith("Reduce") else {})]

    @cached_property
    def _opset(self) -> int:
        """The opset that the op selects for `dtype`."""
        return OPS[self.op].select_opset(get_dtype_name(self.dtype))

    @cached_property
    def _constants(self) -> dict[str, Array]:
        """The `axes` constant if the op takes it as an input; otherwise empty."""
        takes_axes_input = self.op == "ReduceSum" or (self.op.startswith("Reduce") and self._opset >= 18)
        return {"axes": np.array([1])} if takes_axes_input else {}

    def _make_case(self, name: str, rows: Array, weights: Array) -> Case:
        """Return the probe case `name`, whose sums have the terms `rows`, multiplied by `weights` where the op has any."""
        arrays = {"x": rows, "w": weights}
        if self.op == "Conv":
            arrays = {
                "x": rows.reshape(ROW_COUNT, -1, _KERNEL_SIZE, _KERNEL_SIZE),
                "w": weights.T.reshape(COLUMN_COUNT, -1, _KERNEL_SIZE, _KERNEL_SIZE),
            }
        elif self.family is ProbeFamily.OTHER:
            arrays = {"x": rows, "w": weights[0], "b": weights[1]}
        inputs = {
            key: np.ascontiguousarray(round_to_dtype(x, self.dtype))
            for key, x in arrays.items()
            if key in self._nodes[0].inputs
        }
        case_name = f"{self.op}_{get_dtype_name(self.dtype)}_{name}"
        return Case(case_name, self._nodes, inputs, ["y"], self._constants, self._opset, domain="probe")


def select_rows(case: Case, rows: Array | slice) -> Case:
    """Return the probe `case` restricted to the sums `rows`."""
    return replace(case, inputs=case.inputs | {"x": case.inputs["x"][rows]})


def _draw_log_uniform(rng: np.random.Generator, shape: tuple[int, ...], low: int, high: int) -> Array:
    """Return random numbers of either sign whose base-2 exponents are uniform from `low` to `high`."""
    return rng.choice([-1.0, 1.0], shape) * 2.0 ** rng.uniform(low, high, shape)
