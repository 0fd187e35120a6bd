"""Diagnose a library function that is less accurate than the arithmetic model allows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic import BudgetArithmetic, MathLibrary
from ..arithmetic.bound_variants import ConditioningBound
from ..arithmetic.exact import Primitive
from ..arithmetic.math_functions import MATH_FUNCTIONS
from ..bounds.comparison import VIOLATION, Comparison, compare_output
from ..bounds.oracle import BoundAssumptions
from ..bounds.thresholds import WELL_CONDITIONED_FRACTION
from ..formats import FORMATS, get_float_format
from ..verdicts import Verdict
from .context import DiagnosisContext
from .error_summary import Discrepancy
from .explanation import Explanation
from .match_score import get_comparable_mask
from .parameters import compute_residual_fractions, standardize_errors
from .thresholds import SIMILARITY_FACTOR

_BEST_LIBRARY_ULPS = MATH_FUNCTIONS["exp"].float16_ulps
_NEIGHBOUR_COUNT = 2  # on each side, among the results sorted by value


@dataclass(frozen=True)
class CoarseApproximation(Explanation):
    """The output is consistent with a less accurate math library."""

    VERDICT = Verdict.INACCURATE
    library: MathLibrary | None  # the most accurate that admits the output; None if an argument rounding does
    discrepancy: Discrepancy

    @property
    def mechanism(self) -> str:
        """The allowance that admits the output: "argument", "digits" or "absolute"."""
        if self.library is None:
            return "argument"
        return "digits" if self.library.format else "absolute"

    @property
    def narrower_format(self) -> str | None:
        """The name "float16" if the library has float16 accuracy, else None."""
        return "float16" if self.library and self.library.format == "float16" else None


def diagnose_approximation(context: DiagnosisContext) -> CoarseApproximation | None:
    """Return an explanation if a less accurate math library admits every output element, else None.

    The first match from `_generate_candidate_libraries` is used. Its `library` is None if rounding the function's
    argument admits the output instead. A library with a narrower format must also pass `_resembles_approximation`.
    Always None for an integer output.
    """
    oracle = context.oracle
    if not context.is_float:
        return None
    for library in _generate_candidate_libraries(context):
        arithmetic_model = replace(oracle.arithmetic_model, library=library or oracle.arithmetic_model.library)
        arithmetic_class = BudgetArithmetic if library else ConditioningBound
        comparison = context.compare_under_assumptions(
            BoundAssumptions(
                arithmetic_model=arithmetic_model,
                flush_subnormals=arithmetic_model.flush_subnormals,
                arithmetic_class=arithmetic_class,
            ),
            allows_variants=oracle.is_pointwise,
        )
        if comparison is None or (library and comparison.unspecified_count):
            continue
        if library and library.format and library.has_absolute_error:
            comparison = _compare_as_single_function(comparison, library.format)
        # A kernel that scales its argument rounds the factor too, which makes two roundings.
        if comparison.max_error_ratio > (1 if library else 2):
            continue
        if not library or not library.format or _resembles_approximation(context):
            return CoarseApproximation(library, Discrepancy.from_comparison(context.comparison))
    return None


def _compare_as_single_function(comparison: Comparison, format_name: str) -> Comparison:
    """Repeat `comparison` with each bound raised to at least _BEST_LIBRARY_ULPS ULP of `format_name`.

    The ULP is taken at the larger of the exact magnitude and 1. This treats the whole op as one library function, since
    a lookup table or a polynomial may implement a whole activation.
    """
    expected = comparison.expected
    magnitudes = np.abs(np.nan_to_num(expected.exact, posinf=0, neginf=0))
    tolerance = _BEST_LIBRARY_ULPS * FORMATS[format_name].eps * np.fmax(magnitudes, 1)
    return compare_output(comparison.observed, replace(expected, bound=np.maximum(expected.bound, tolerance)))


def _generate_candidate_libraries(context: DiagnosisContext) -> Iterator[MathLibrary | None]:
    """Yield coarser math libraries to try, the most accurate first.

    The order is absolute accuracy, a rounded argument (None), then the tolerances of narrower formats. The first two
    need a pointwise case that calls a math function. The formats need a pointwise case with a math function or a
    division, or a single op that calls exp. Other cases yield nothing.
    """
    oracle, graph_statistics = context.oracle, context.oracle.graph_statistics
    declared_library = oracle.arithmetic_model.library
    functions = graph_statistics.used_primitives & MATH_FUNCTIONS.keys()
    if oracle.is_pointwise and functions:
        yield replace(declared_library, has_absolute_error=True)
        yield None
    is_pointwise_function = oracle.is_pointwise and (functions or Primitive.DIV in graph_statistics.used_primitives)
    is_single_op_with_exp = len(oracle.compute_ops) == 1 and "exp" in functions
    # Beyond one op, or with a root or a quotient of a sum, such an error could be that of any other formula.
    if not is_pointwise_function and not is_single_op_with_exp:
        return
    output_eps = get_float_format(context.values.dtype).eps
    coarsest_format = "bfloat16" if output_eps >= FORMATS["float16"].eps else "float16"
    finest_format = "bfloat16" if output_eps >= FORMATS["bfloat16"].eps else "float16"
    for format_name in dict.fromkeys([finest_format, coarsest_format]):
        if FORMATS[format_name].eps > graph_statistics.fmt.eps:
            yield replace(
                declared_library, format=format_name, has_absolute_error=oracle.is_pointwise and bool(functions)
            )


def _resembles_approximation(context: DiagnosisContext) -> bool:
    """Return True if the errors look like an approximation's, not a wrong parameter, sum or single element.

    For a type wider than 16 bits, no error may exceed WELL_CONDITIONED_FRACTION of the largest result. Then, for a case
    that is not pointwise and has several comparable results, parameter changes must leave at least 1/SIMILARITY_FACTOR
    of the error, and `_has_shared_row_error` must be false. For any other case, `_has_isolated_errors` must be false.
    """
    tile_context, comparison = context.tile_context, context.comparison
    is_usable = get_comparable_mask(comparison) & np.isfinite(comparison.exact)
    errors = np.abs(comparison.actual - comparison.exact)[is_usable]
    exact = np.abs(comparison.exact[is_usable])
    if context.values.itemsize > 2 and errors.max(initial=0) > WELL_CONDITIONED_FRACTION * exact.max(initial=0):
        return False  # no lookup table for so wide a type is this far off at its largest results
    standardized_errors = standardize_errors(tile_context, tile_context.comparison.actual)
    (residual_fraction,) = compute_residual_fractions(tile_context, [standardized_errors])
    if np.count_nonzero(get_comparable_mask(tile_context.comparison)) > 1 and not tile_context.oracle.is_pointwise:
        return residual_fraction >= 1 / SIMILARITY_FACTOR and not _has_shared_row_error(tile_context.comparison)
    return not _has_isolated_errors(context.comparison)


def _has_isolated_errors(comparison: Comparison) -> bool:
    """Return True if most violations are over SIMILARITY_FACTOR² times the errors of results with similar values.

    Those are the _NEIGHBOUR_COUNT results on each side in sorted order. An approximation errs similarly on similar
    inputs, whereas an indexing fault corrupts single elements. False without violations, or with at most 2 ×
    _NEIGHBOUR_COUNT comparable finite results.
    """
    usable_indices = np.flatnonzero(get_comparable_mask(comparison) & np.isfinite(comparison.exact))
    if usable_indices.size <= 2 * _NEIGHBOUR_COUNT or not comparison.has_flag(VIOLATION):
        return False
    order = usable_indices[np.argsort(comparison.exact[usable_indices])]
    error = np.abs(comparison.actual[order] - comparison.exact[order])
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(error, _NEIGHBOUR_COUNT), 2 * _NEIGHBOUR_COUNT + 1)
    is_violation = comparison.get_mask(VIOLATION)[order]
    neighbour_errors = np.delete(windows[is_violation], _NEIGHBOUR_COUNT, 1).max(1)
    reference_errors = np.maximum(neighbour_errors, comparison.deviation[order][is_violation])
    is_isolated = error[is_violation] > SIMILARITY_FACTOR**2 * reference_errors
    return bool(2 * is_isolated.sum() > is_isolated.size)


def _has_shared_row_error(comparison: Comparison) -> bool:
    """Return True if the elements along some axis share one relative error, as from a sum and not from exp.

    Subtracting the mean along that axis must leave under 1/SIMILARITY_FACTOR of the norm of the relative errors.
    Non-finite relative errors count as 0.
    """
    relative_errors = (comparison.actual - comparison.exact) / comparison.exact
    relative_errors = np.nan_to_num(relative_errors, posinf=0, neginf=0).reshape(comparison.expected.shape)
    total_norm = np.linalg.norm(relative_errors)
    long_axes = [axis for axis, length in enumerate(relative_errors.shape) if length > 1]
    return any(
        np.linalg.norm(relative_errors - relative_errors.mean(axis, keepdims=True)) < total_norm / SIMILARITY_FACTOR
        for axis in long_axes
    )
