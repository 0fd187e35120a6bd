"""Faults that can be injected into a formula's evaluation. The fault catalogue is built from these."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from ..formats import FORMATS, Array, RoundingMode, round_to_precision


class OffByOneFault(Enum):
    """An off-by-one error at one end of a sum. Each value completes the phrase "a reduction that …"."""

    DROPS_LAST = "drops its last element"
    DROPS_FIRST = "drops its first element"
    REPEATS_LAST = "counts its last element twice"
    REPEATS_FIRST = "counts its first element twice"


class IntegerRounding(Enum):
    """The rounding mode of quantization."""

    EVEN = "even"
    TRUNCATE = "truncate"
    FLOOR = "floor"
    AWAY = "away"

    def round_values(self, values: Array) -> Array:
        """Round `values` to integers in this mode, returning floats."""
        match self:
            case IntegerRounding.EVEN:
                return np.rint(values)
            case IntegerRounding.TRUNCATE:
                return np.trunc(values)
            case IntegerRounding.FLOOR:
                return np.floor(values)
            case IntegerRounding.AWAY:
                return np.trunc(values + np.copysign(0.5, values))


@dataclass(frozen=True)
class Narrowing:
    """A conversion of values to a narrower format before they are used."""

    format: str
    rounding: RoundingMode = RoundingMode.NEAREST
    tensor_names: frozenset[str] | None = None  # the affected graph inputs and constants; None means all

    def round_values(self, values: Array) -> Array:
        """Return `values` rounded to this narrowing's format in its rounding mode."""
        return round_to_precision(values, FORMATS[self.format], self.rounding)

    def applies_to(self, tensor_name: str) -> bool:
        """Return True if the graph input or constant `tensor_name` is narrowed."""
        return self.tensor_names is None or tensor_name in self.tensor_names


@dataclass(frozen=True)
class TermRangeFault:
    """In each sum of `term_count` terms, the terms in `start:stop` are added `repeat_count` times."""

    term_count: int
    start: int
    stop: int
    repeat_count: int


@dataclass(frozen=True)
class FaultInjection:
    """The faults to inject into an evaluation. The default instance injects none."""

    axis: int | None = None  # per-axis parameters run along this axis instead
    lane_count: int = 0  # each group of this many channels uses its first channel's parameter
    uses_vector_index: bool = False  # ... or the parameter at the group's index
    parameter_name: str | None = None  # restricts the faults above to the parameter with this name
    off_by_one: OffByOneFault | None = None
    term_range: TermRangeFault | None = None
    drops_bias: bool = False  # a product's bias is left out
    vector_width: int = 0  # sums drop the terms after the last multiple of this
    input_narrowing: Narrowing | None = None
    operand_narrowing: Narrowing | None = None  # of dot products
    constant_narrowing: Narrowing | None = None  # of the formula itself
    integer_rounding: IntegerRounding = IntegerRounding.EVEN
    wraps_integers: bool = False  # integers wrap around instead of saturating
    flushes_inputs: bool = False  # subnormal inputs are read as zero
    integer_cast_dtype: str | None = None  # integer inputs pass through this type

    @property
    def narrowing(self) -> Narrowing | None:
        """The first narrowing that is set among inputs, operands and constants, or None."""
        return self.input_narrowing or self.operand_narrowing or self.constant_narrowing

    def select_terms(self, term_count: int) -> slice | Array:
        """Return the slice or indices of the terms that a sum of `term_count` terms adds under these faults.

        Only the first applicable of `term_range`, `vector_width` and `off_by_one` is used; `off_by_one` needs two
        terms.
        """
        if self.term_range and self.term_range.term_count == term_count:
            repeat_counts = np.ones(term_count, int)
            repeat_counts[self.term_range.start : self.term_range.stop] = self.term_range.repeat_count
            return np.repeat(np.arange(term_count), repeat_counts)
        if self.vector_width and term_count > self.vector_width:
            return slice(term_count // self.vector_width * self.vector_width)
        if self.off_by_one is None or term_count < 2:
            return slice(None)
        match self.off_by_one:
            case OffByOneFault.DROPS_LAST:
                return slice(-1)
            case OffByOneFault.DROPS_FIRST:
                return slice(1, None)
            case OffByOneFault.REPEATS_LAST:
                return np.append(np.arange(term_count), term_count - 1)
            case OffByOneFault.REPEATS_FIRST:
                return np.append(0, np.arange(term_count))
