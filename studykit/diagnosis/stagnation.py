"""Diagnose stagnation: an accumulator of the declared format so large that it absorbs further terms."""

from dataclasses import dataclass

import numpy as np

from ..arithmetic.summation_bounds import MAX_DRIFT_FRACTION
from ..bounds.comparison import VIOLATION, compare_output
from ..bounds.expectation import Observation
from ..bounds.oracle import Variant
from ..formats import widen_array
from ..verdicts import Verdict
from . import matrix_unit_emulations
from .bit_exact_match import reproduces_output
from .context import DiagnosisContext
from .emulations import is_order_sensitive, list_emulations
from .explanation import Explanation, OutputElement
from .parameters import is_as_unstructured_as
from .thresholds import SIMILARITY_FACTOR


@dataclass(frozen=True)
class Stagnation(Explanation):
    """An accumulator has grown so large that further terms are rounded away."""

    VERDICT = Verdict.INACCURATE
    MECHANISM = "stall"
    internal_precision: str
    example: OutputElement
    unit_description: str | None = None  # of the matrix unit that has the accumulator
    is_bit_exact: bool = False  # whether that unit reproduces the output


def diagnose_stagnation(context: DiagnosisContext) -> Stagnation | None:
    """Return an explanation if an accumulator so large that it absorbs further terms causes the violations, else None.

    A single sequential accumulator loses the most, so the output must lie between its result and the exact one. Matrix
    units with float8 operands are tried too. Always None for integers, or without a sum of over two terms.
    """
    graph_statistics = context.oracle.graph_statistics
    tile_context = context.tile_context
    if (
        not context.is_float
        or not is_order_sensitive(context.oracle)
        or not tile_context.comparison.has_flag(VIOLATION)
    ):
        return None
    example = OutputElement.from_comparison(context.comparison, context.comparison.worst_index)
    if (
        graph_statistics.reduction_length * graph_statistics.accumulator_format.eps >= MAX_DRIFT_FRACTION
        and _is_explained_by_stagnation(tile_context, list_emulations(tile_context.oracle, ["sequential"])[0])
    ):
        return Stagnation(graph_statistics.internal_precision, example)
    # Some matrix units keep few bits of a float8 sum.
    if any(operand_formats.common_type == "float8" for operand_formats in graph_statistics.matrix_unit_formats):
        unit_variants = list(matrix_unit_emulations.generate_matrix_unit_emulations(context.oracle))
        for variant in unit_variants:
            if reproduces_output(context, variant):
                return Stagnation(graph_statistics.internal_precision, example, variant.description, is_bit_exact=True)
        for variant in unit_variants:
            if _has_similar_loss(tile_context, variant):
                return Stagnation(graph_statistics.internal_precision, example, variant.description)
    return None


def _has_similar_loss(tile_context: DiagnosisContext, variant: Variant) -> bool:
    """Return True if each element's error lies between 0 and twice that of `variant`, give or take its budget.

    A scale factor changes the exponents of the sums, and so the loss by up to a factor of two. The output's error,
    projected on that of `variant`, must also be at least 1/SIMILARITY_FACTOR of it. False if `variant` cannot be
    evaluated.
    """
    comparison = tile_context.comparison
    emulated = tile_context.compute_variant_output(variant)
    if emulated is None:
        return False
    emulated_error = widen_array(emulated).ravel() - comparison.exact
    actual_error = comparison.actual - comparison.exact
    low = np.minimum(2 * emulated_error, 0) - comparison.budget
    high = np.maximum(2 * emulated_error, 0) + comparison.budget
    return bool(
        np.all((actual_error >= low) & (actual_error <= high))
        and SIMILARITY_FACTOR * (actual_error @ emulated_error) >= emulated_error @ emulated_error
    )


def _is_explained_by_stagnation(tile_context: DiagnosisContext, variant: Variant) -> bool:
    """Return True if `variant` fails wherever the output does, with the output between it and the exact result.

    False if `variant` cannot be evaluated, or if a parameter change explains the output's error far better than its
    error.
    """
    comparison = tile_context.comparison
    emulated = tile_context.compute_variant_output(variant)
    if emulated is None:
        return False
    is_stagnant = compare_output(Observation(emulated), comparison.expected).get_mask(VIOLATION)
    endpoints = widen_array(emulated).ravel(), comparison.exact
    low = np.minimum(*endpoints) - comparison.budget
    high = np.maximum(*endpoints) + comparison.budget
    is_between = (comparison.actual >= low) & (comparison.actual <= high)
    explains_violations = bool((is_stagnant & is_between)[comparison.get_mask(VIOLATION)].all())
    return explains_violations and is_as_unstructured_as(tile_context, emulated)
