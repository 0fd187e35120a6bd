"""Diagnose a float32 product with truncated sums, as when a matrix unit builds it from three tf32 products."""

from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic.arithmetic_model import TF32
from ..bounds.comparison import VIOLATION
from ..bounds.oracle import BoundAssumptions
from ..formats import RoundingMode
from ..ops import OPS
from ..verdicts import Verdict
from .context import DiagnosisContext
from .error_summary import Discrepancy
from .explanation import Explanation


@dataclass(frozen=True)
class TruncatedAccumulation(Explanation):
    """The output is consistent with an accumulator that rounds toward zero."""

    VERDICT = Verdict.INACCURATE
    MECHANISM = "truncating sums"
    discrepancy: Discrepancy

    @property
    def narrower_format(self) -> str | None:
        """Always tf32, the precision under which such a product is accepted."""
        return TF32


def diagnose_truncated_accumulation(context: DiagnosisContext) -> TruncatedAccumulation | None:
    """Return an explanation if truncated accumulation accounts for a float32 matrix product's errors, else None.

    At least half of the results must fail, all toward zero and by no more than truncating each addition loses.
    Such an error would otherwise look like a scale factor. The product must be the only compute op apart from Cast, and
    the arithmetic model must have matrix units.
    """
    oracle, comparison = context.oracle, context.comparison
    (op, *other_ops) = [op for op in oracle.compute_ops if op != "Cast"] or [""]
    if other_ops or op not in OPS or not OPS[op].is_matrix_product or not oracle.arithmetic_model.matrix_units:
        return None
    is_violation = comparison.get_mask(VIOLATION)
    if context.values.dtype != np.float32 or oracle.internal_precision != "float32" or not is_violation.any():
        return None
    if not np.all(comparison.z[is_violation] < 0) or 2 * np.count_nonzero(is_violation) < is_violation.size:
        return None
    truncated_comparison = context.compare_under_assumptions(
        BoundAssumptions(arithmetic_model=replace(oracle.arithmetic_model, sum_rounding=RoundingMode.TOWARD_ZERO))
    )
    if truncated_comparison is None or not truncated_comparison.is_conclusive_pass:
        return None
    return TruncatedAccumulation(Discrepancy.from_comparison(comparison))
