"""The base class of explanations, and those that only report the comparison's result without a search."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from ..bounds.comparison import Comparison
from ..bounds.oracle import NarrowPart
from ..verdicts import Verdict


@dataclass(frozen=True)
class OutputElement:
    """One element of an output."""

    coordinates: tuple[int, ...]
    actual: float
    exact: float
    dtype: np.dtype

    @classmethod
    def from_comparison(cls, comparison: Comparison, index: int) -> Self:
        """Return the element at the flat `index` of `comparison`, with its actual and exact values.

        Booleans are given as their byte values.
        """
        coordinates = tuple(int(i) for i in np.unravel_index(index, comparison.expected.shape))
        actual, exact = comparison.actual, comparison.exact
        if actual.dtype == bool:  # a provider can write any byte
            actual, exact = actual.view(np.uint8), exact.astype(np.uint8)
        return cls(coordinates, actual[index].item(), exact[index].item(), comparison.expected.dtype)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's type and shape."""

    dtype: np.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Explanation:
    """The reason for an output's verdict. A subclass's fields hold the evidence, from which messages are built."""

    VERDICT: ClassVar[Verdict]
    MECHANISM: ClassVar[str] = ""

    @property
    def verdict(self) -> Verdict:
        """The verdict that this explanation implies: the class's VERDICT, unless a subclass overrides this."""
        return self.VERDICT

    @property
    def mechanism(self) -> str:
        """A short name, by which findings and tolerance rows are grouped: the class's MECHANISM by default."""
        return self.MECHANISM

    @property
    def narrower_format(self) -> str | None:
        """None here. A subclass returns the format that the provider uses instead of a wider declared one."""
        return None

    @property
    def narrow_part(self) -> NarrowPart:
        """The part of the computation that uses `narrower_format`: every step, unless a subclass overrides this."""
        return NarrowPart.STEPS

    @property
    def attribute(self) -> str | None:
        """None here. A subclass returns the name of the attribute that the provider ignores or misreads."""
        return None


@dataclass(frozen=True)
class CorrectlyRounded(Explanation):
    """Every element is the correctly rounded result, or a subnormal one flushed."""

    VERDICT = Verdict.ROUNDING
    is_float: bool
    flushed_count: int
    tied_rank_count: int = 0  # the ranks that more than one candidate may take

    @property
    def mechanism(self) -> str:
        """The name "flush" if any subnormal result was flushed, else an empty string."""
        return "flush" if self.flushed_count else ""


@dataclass(frozen=True)
class WithinBudget(Explanation):
    """The output is within the error budget of the accepted `algorithm`."""

    VERDICT = Verdict.ROUNDING
    algorithm: str
    description: str
    internal_precision: str
    flushed_count: int

    @property
    def mechanism(self) -> str:
        """The name of the algorithm whose budget admits the output."""
        return self.algorithm


@dataclass(frozen=True)
class VacuousBound(Explanation):
    """Within budget, but zeros would pass for most of the results."""

    VERDICT = Verdict.UNDECIDED
    MECHANISM = "loose"
    requires_flushing: bool  # whether the output passes only if subnormals are flushed


@dataclass(frozen=True)
class LargeDeclaredError(Explanation):
    """Within the budget of declared 16-bit sums, but with an error so large that bugs would pass too."""

    VERDICT = Verdict.UNDECIDED
    MECHANISM = "loose"
    relative_error: float
    format_name: str


@dataclass(frozen=True)
class UnspecifiedResult(Explanation):
    """Elements differ where ONNX defines no result, or the budget has no bound."""

    VERDICT = Verdict.UNDECIDED
    MECHANISM = "open"
    unspecified_count: int
    example: OutputElement | None
    is_due_to_non_finite: bool = False  # the arithmetic model, not ONNX, leaves NaN and infinity unspecified


@dataclass(frozen=True)
class EmptyOutput(Explanation):
    """The output has the right type and shape, and no elements."""

    MECHANISM = "empty"
    has_other_elements: bool  # whether another output of the case has elements, so that the kernel is judged on those

    @property
    def verdict(self) -> Verdict:
        """`rounding` if another output has elements, else `undecided`."""
        return Verdict.ROUNDING if self.has_other_elements else Verdict.UNDECIDED


@dataclass(frozen=True)
class MissingReference(Explanation):
    """The oracle has no formula for the output."""

    VERDICT = Verdict.UNDECIDED
    MECHANISM = "unknown"
    description: str
    affected_outputs: tuple[str, ...] = ()  # the outputs that depend on it, where others do not
    passed_output_count: int = 0  # the number of other outputs; all of them are `rounding`


@dataclass(frozen=True)
class ShapeMismatch(Explanation):
    """The outputs differ from the reference in number, type or shape."""

    VERDICT = Verdict.WRONG
    MECHANISM = "shape"
    actual: tuple[TensorSpec, ...]
    expected: tuple[TensorSpec, ...]
    fault_description: str | None  # describes a fault that produces exactly this output
