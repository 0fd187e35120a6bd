"""Diagnose an output that the kernel has not computed: it is all zeros, or a copy of an input."""

from dataclasses import dataclass

import numpy as np

from ..bounds.comparison import VIOLATION
from ..formats import compare_equal, is_float, round_to_dtype, widen_array
from ..verdicts import Verdict
from .context import DiagnosisContext
from .explanation import Explanation

_MIN_VIOLATION_COUNT = 4  # fewer elements may be zero, or equal an input, by coincidence
_MIN_VIOLATION_FRACTION = 1 / 2  # if most results should be so anyway, the kernel fails only on the others


@dataclass(frozen=True)
class UnwrittenOutput(Explanation):
    """The output equals the input `input_name`, or is all zeros if that is None."""

    VERDICT = Verdict.WRONG
    input_name: str | None

    @property
    def mechanism(self) -> str:
        """The name "copy" or "zeros"."""
        return "copy" if self.input_name else "zeros"


def diagnose_unwritten_output(context: DiagnosisContext) -> UnwrittenOutput | None:
    """Return an explanation if the output is all zeros or equals an input, and most of it is outside its budget."""
    comparison, values = context.comparison, context.values
    min_count = max(
        _MIN_VIOLATION_COUNT, _MIN_VIOLATION_FRACTION * np.count_nonzero(comparison.exact != comparison.actual)
    )
    if comparison.observed.known_mask is not None or comparison.count_flagged(VIOLATION) < min_count:
        return None
    if not comparison.actual.any():
        return UnwrittenOutput(None)
    for name, tensor in context.oracle.case.inputs.items():
        is_comparable = tensor.size == values.size and is_float(tensor.dtype) == context.is_float
        if (
            is_comparable
            and compare_equal(round_to_dtype(widen_array(tensor), values.dtype).ravel(), values.ravel()).all()
        ):
            return UnwrittenOutput(name)
    return None
