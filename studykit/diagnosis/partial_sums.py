"""Diagnose a product whose partial sums pass through the 16-bit type of its operands."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..arithmetic import MatmulBoundOptions
from ..arithmetic.arithmetic_model import HALF_FORMATS
from ..arithmetic.exact import Primitive
from ..arithmetic.split_sums import PartReduction, SplitSum
from ..bounds.comparison import IN_STATISTICS, INEXACT, VIOLATION, Comparison, compare_output
from ..bounds.oracle import BoundAssumptions, NarrowPart, Oracle
from ..formats import FORMATS, compute_ulps, get_float_format, round_to_dtype, widen_array
from ..graph import EvaluationOptions
from ..ops import OPS
from ..verdicts import Verdict
from .context import DiagnosisContext
from .error_summary import Discrepancy
from .explanation import Explanation
from .residual import MIN_FIT_SIZE
from .statistical_match import StatisticalMatch
from .thresholds import REJECTION_BITS

# A library splits a sum only to occupy idle processors, so into few parts that each justify a kernel launch. More
# parts in a 16-bit accumulator are a 16-bit running sum.
_MAX_ACCEPTED_PART_COUNT = 8
_MIN_ACCEPTED_PART_LENGTH = 256
_PART_COUNTS = (*range(2, 9), 12, 16, 32, 64)
_PART_ALIGNMENTS = (1, 32, 64, 128)  # a part's length is rounded up to a multiple of the kernel's step
_PART_LENGTHS = (16, 32, 64, 128, 256, 512, 1024, 2048)
_MAX_PART_COUNT = 128  # more parts err like the accumulators of the fault catalogue
_SEARCH_WINDOW_SIZE = 16  # elements; the wrong split matches each with a probability of about 1/2 at most
_MAX_RELATIVE_ERROR = 8  # in epsilons of the parts' format: more than _MAX_PART_COUNT parts give
_MIN_EXACT_FRACTION = 1 / 2  # of the elements that a match must give bit for bit; the others must lie near a tie
_SIZE_FACTOR = 1.3  # between the errors of neighbouring part counts, and so of any count and the nearest one
_MIN_STANDARD_ERRORS = 6  # of an excess of even results; half of that, which an output must show, is still significant
_SIZE_PART_COUNTS = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class SplitSumMatch(Explanation):
    """`split_sum` reproduces the output bit for bit, except where a float32 error can cross a tie."""

    split_sum: SplitSum

    @property
    def verdict(self) -> Verdict:
        """`rounding` for a split that libraries make, else `inaccurate`."""
        split_sum = self.split_sum
        has_few_parts = split_sum.part_count <= _MAX_ACCEPTED_PART_COUNT or split_sum.reduction is PartReduction.WIDE
        is_accepted = has_few_parts and split_sum.part_length >= _MIN_ACCEPTED_PART_LENGTH
        return Verdict.ROUNDING if is_accepted and not split_sum.is_interleaved else Verdict.INACCURATE

    @property
    def mechanism(self) -> str:
        """The name "split" if it is accepted, else that of a narrow accumulator."""
        return "split" if self.verdict is Verdict.ROUNDING else f"{self.split_sum.format_name} accumulator"

    @property
    def narrower_format(self) -> str | None:
        """The format of the parts."""
        return self.split_sum.format_name

    @property
    def narrow_part(self) -> NarrowPart:
        """The accumulator."""
        return NarrowPart.ACCUMULATOR


def find_split_sum_match(context: DiagnosisContext) -> SplitSumMatch | None:
    """Return the split of the case's longest product that reproduces the output, or None.

    A split is accepted only on a provider that may have a matrix unit. Elsewhere `diagnose_partial_sums` names it.
    """
    format_name = _get_part_format(context)
    if not format_name:
        return None
    small_context = context.slice_around(context.comparison.worst_index, _SEARCH_WINDOW_SIZE)
    candidates = list(_generate_split_sums(context.oracle, format_name))
    for split_sum in candidates:
        small_comparison = _compare_with_split(small_context, split_sum)
        if small_comparison is None or small_comparison.has_flag(VIOLATION):
            continue
        comparison = _compare_with_split(context, split_sum)
        if comparison and _is_exact_match(context, comparison, len(candidates)):
            match = SplitSumMatch(split_sum)
            return match if context.oracle.can_use_matrix_unit or match.verdict is not Verdict.ROUNDING else None
    return None


def diagnose_partial_sums(context: DiagnosisContext) -> StatisticalMatch | None:
    """Return an explanation if the error has the size of a split sum's, and its results are as coarse; else None.

    This covers parts that are added in an unknown order, as by atomic additions.
    """
    format_name = _get_part_format(context)
    if not format_name or context.comparison.sample_count < MIN_FIT_SIZE:
        return None
    tile_context = context.tile_context
    term_count = context.oracle.graph_statistics.reduction_length
    actual_rms, actual_coarseness = _measure_errors(tile_context, tile_context.comparison.actual)
    for part_count, reduction in itertools.product(_SIZE_PART_COUNTS, (PartReduction.NARROW, PartReduction.CARRIED)):
        split_sum = SplitSum(term_count, math.ceil(term_count / part_count), reduction, format_name)
        comparison = _compare_with_split(tile_context, split_sum)
        if comparison is None:
            continue
        rms, coarseness = _measure_errors(tile_context, comparison.exact)
        if rms / _SIZE_FACTOR <= actual_rms <= rms * _SIZE_FACTOR and actual_coarseness >= coarseness / 2:
            name, description = f"{format_name} accumulator", f"partial sums that are stored and added in {format_name}"
            discrepancy = Discrepancy.from_comparison(context.comparison)
            return StatisticalMatch(name, description, discrepancy, format_name, NarrowPart.ACCUMULATOR)
    return None


def _get_part_format(context: DiagnosisContext) -> str | None:
    """Return the 16-bit format of the operands of the case's one product, if partial sums in it can cause the error.

    The result is None for attention and recurrent ops, which have several products.
    """
    statistics, comparison = context.oracle.graph_statistics, context.comparison
    formats = {operand_formats.common_type for operand_formats in statistics.matrix_unit_formats} & {*HALF_FORMATS}
    products = [op for op in context.oracle.compute_ops if op in OPS and OPS[op].is_matrix_product]
    is_single_product = len(products) == 1 and "Attention" not in products[0] and not statistics.has_recurrence
    if len(formats) != 1 or not is_single_product or not context.is_float or statistics.has_narrow_steps:
        return None
    (format_name,) = formats
    mask = comparison.get_mask(IN_STATISTICS)
    error_norm = np.linalg.norm(comparison.actual[mask] - comparison.exact[mask])
    is_small = error_norm <= _MAX_RELATIVE_ERROR * FORMATS[format_name].eps * np.linalg.norm(comparison.exact[mask])
    return format_name if is_small and np.isfinite(comparison.error_ratio).all() else None


def _generate_split_sums(oracle: Oracle, format_name: str) -> Iterator[SplitSum]:
    """Yield the usual splits of the case's longest sum, with the fewest parts first."""
    term_count = oracle.graph_statistics.reduction_length
    lengths = {
        math.ceil(term_count / part_count / alignment) * alignment
        for part_count in _PART_COUNTS
        for alignment in _PART_ALIGNMENTS
    }
    lengths = {length for length in (*lengths, *_PART_LENGTHS) if 1 < term_count / length <= _MAX_PART_COUNT}
    tap_counts = {math.prod(oracle.trace.shapes[node.inputs[1]][2:]) for node in oracle.case.nodes if node.op == "Conv"}
    has_bias = Primitive.DOT_ADDEND in oracle.graph_statistics.used_primitives
    reductions = [
        reduction for reduction in PartReduction if has_bias or reduction is not PartReduction.CARRIED_FROM_BIAS
    ]
    for reduction in reductions:
        for tap_count in sorted(count for count in tap_counts if count > 1 and term_count % count == 0):
            yield SplitSum(term_count, term_count // tap_count, reduction, format_name, is_interleaved=True)
    for length in sorted(lengths, reverse=True):
        yield from (SplitSum(term_count, length, reduction, format_name) for reduction in reductions)


def _compare_with_split(context: DiagnosisContext, split_sum: SplitSum) -> Comparison | None:
    """Compare the output with the result of `split_sum`; None if that cannot be computed."""
    assumptions = BoundAssumptions(EvaluationOptions(), matmul_options=MatmulBoundOptions(split_sum=split_sum))
    expected = context.compute_expectation(assumptions)
    return compare_output(context.comparison.observed, expected) if expected else None


def _is_exact_match(context: DiagnosisContext, comparison: Comparison, candidate_count: int) -> bool:
    """Return True if the split of `comparison` admits every element, and gives most misrounded ones exactly.

    Each distinct misrounded result that it gives is a bit of evidence.
    """
    is_misrounded = context.comparison.get_mask(INEXACT)
    is_reproduced = is_misrounded & ~comparison.get_mask(INEXACT)
    evidence_bits = np.unique(context.comparison.exact[is_reproduced]).size
    has_evidence = evidence_bits >= REJECTION_BITS + math.log2(candidate_count) or not comparison.has_flag(INEXACT)
    is_mostly_exact = np.count_nonzero(is_reproduced) >= _MIN_EXACT_FRACTION * np.count_nonzero(is_misrounded)
    return bool(has_evidence and is_mostly_exact and not comparison.has_flag(VIOLATION))


def _measure_errors(context: DiagnosisContext, result: np.ndarray) -> tuple[float, float]:
    """Return the RMS error of the flat `result` as the output, and how much more often than chance its last bit is 0.

    Partial sums that cancel leave a result whose last bits are zero, which no fault with a float32 sum does.
    """
    mask, dtype = context.comparison.get_mask(IN_STATISTICS), context.values.dtype
    values = widen_array(round_to_dtype(result[mask], dtype))
    rms = math.sqrt(np.mean((values - context.comparison.exact[mask]) ** 2))
    is_even = values % (2 * compute_ulps(values, get_float_format(dtype))) == 0
    even_excess = float(is_even.mean()) - 1 / 2
    standard_error = 1 / (2 * math.sqrt(values.size))
    return rms, even_excess if even_excess > _MIN_STANDARD_ERRORS * standard_error else 0.0
