"""Faults of a matrix product that drop or repeat a range of its terms, anywhere in the sum.

There are too many to enumerate, so candidates are derived from the observed error.
"""

from collections.abc import Iterator

import numpy as np

from ..arithmetic import Arithmetic, FaultInjection, Value
from ..arithmetic.exact import Primitive
from ..arithmetic.fault_injection import TermRangeFault
from ..bounds.oracle import Variant
from ..formats import Array
from ..graph import evaluate_graph
from ..verdicts import Verdict
from .context import DiagnosisContext

_TILE_LENGTHS = (1, 2, 4, 8, 16, 32, 64, 128)  # the numbers of terms that kernels process in one step


class _OperandRecorder(Arithmetic):
    """Exact arithmetic that records the operands of the last matrix product."""

    operands: tuple[Array, Array] | None = None

    def _compute_float_dot(self, a: Value, b: Value, addend: Value | None) -> Value:
        """Record `a` and `b`, and return the exact `a @ b + addend`."""
        self.operands = a.data, b.data
        return super()._compute_float_dot(a, b, addend)


def generate_term_range_faults(tile_context: DiagnosisContext) -> Iterator[Variant]:
    """Yield faults that drop a product's last terms, or drop or repeat the term ranges that best match the error.

    Only the case's last matrix product is examined. Yield nothing without one, or for an integer output.
    """
    if not tile_context.is_float or Primitive.DOT not in tile_context.oracle.graph_statistics.used_primitives:
        return
    recorder = _OperandRecorder()
    with np.errstate(all="ignore"):
        evaluate_graph(tile_context.oracle.case, recorder)
    if recorder.operands is None or not recorder.operands[0].size:
        return
    term_count = recorder.operands[0].shape[-1]
    sizes = [size for size in _TILE_LENGTHS if 2 * size <= term_count]
    term_ranges = [TermRangeFault(term_count, term_count - size, term_count, 0) for size in sizes]
    term_ranges += _find_correlated_ranges(tile_context, *recorder.operands, sizes)
    for term_range in dict.fromkeys(term_ranges):
        yield Variant(
            "terms",
            Verdict.WRONG,
            f"a sum that {_describe_term_range(term_range)}",
            fault_injection=FaultInjection(term_range=term_range),
            candidate_count=2 * term_count,
        )


def _find_correlated_ranges(
    tile_context: DiagnosisContext, a: Array, b: Array, lengths: list[int]
) -> Iterator[TermRangeFault]:
    """For each of `lengths`, yield a fault on the range of terms of `a @ b` that correlates best with the error.

    Ranges start at multiples of their length. The fault repeats the range if the correlation is positive, and drops it
    otherwise. Yield nothing if the output is empty or differs in size from `a @ b`. Non-finite values count as 0.
    """
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if np.prod(shape) != tile_context.values.size or not tile_context.values.size:
        return
    flat_error = tile_context.comparison.actual - tile_context.comparison.exact
    error = np.nan_to_num(flat_error, posinf=0, neginf=0).reshape(shape)
    a, b = np.nan_to_num(a, posinf=0, neginf=0), np.nan_to_num(b, posinf=0, neginf=0)
    term_count, result_count, mean_term = a.shape[-1], error.size, a.mean() * b.mean()
    # The mean common to all terms does not identify any of them, so it is subtracted.
    correlations = (((error - error.mean()) @ b.mT) * a).reshape(-1, term_count).sum(0)
    term_energies = ((a * a).sum(-2) * (b * b).sum(-1)).reshape(-1, term_count).sum(0) - result_count * mean_term**2
    for length in lengths:
        starts = np.arange(0, term_count, length)
        scores = np.add.reduceat(correlations, starts) / np.sqrt(np.add.reduceat(term_energies, starts))
        best_index = int(np.abs(np.nan_to_num(scores, posinf=0, neginf=0)).argmax())
        start = best_index * length
        repeat_count = 2 if scores[best_index] > 0 else 0
        yield TermRangeFault(term_count, start, min(start + length, term_count), repeat_count)


def _describe_term_range(term_range: TermRangeFault) -> str:
    """Return a verb phrase for `term_range`, such as "drops terms 8 to 15 of its 64"."""
    if term_range.stop == term_range.start + 1:
        terms = f"term {term_range.start}"
    else:
        terms = f"terms {term_range.start} to {term_range.stop - 1}"
    if term_range.repeat_count:
        return f"counts {terms} of its {term_range.term_count} twice"
    return f"drops {terms} of its {term_range.term_count}"
