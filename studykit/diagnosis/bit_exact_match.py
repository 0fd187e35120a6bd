"""Find a correct emulation that reproduces the output bit for bit: the only evidence that overrides a failure."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic.bound_variants import WorstCaseBound
from ..arithmetic.matrix_units import FLOAT32_FRACTION_BITS, MATRIX_UNITS
from ..arithmetic.summation_orders import SUMMATION_ORDERS
from ..bounds.comparison import VIOLATION
from ..bounds.oracle import BoundAssumptions, Variant
from ..formats import compare_equal
from ..verdicts import Verdict
from . import matrix_unit_emulations
from .context import DiagnosisContext
from .emulations import generate_directed_emulations, is_order_sensitive, list_emulations
from .explanation import Explanation, OutputElement
from .match_score import measure_candidate_errors
from .thresholds import MAX_UNEXPLAINED_FRACTION

_MAX_IDENTIFICATION_EMULATIONS = 64  # tried only to name the algorithm of an output that passes anyway
_MAX_IDENTIFICATION_WORK = 2**28  # products: 0.1 s. A larger passing output is identified from its tile


@dataclass(frozen=True)
class BitExactMatch(Explanation):
    """A correct emulation reproduces the output bit for bit."""

    VERDICT = Verdict.ROUNDING
    name: str
    description: str
    internal_precision: str
    worst_violation: OutputElement | None  # the worst element, if it is outside the budget
    equivalent_architectures: tuple[str, ...] = ()  # of the other matrix units that give the same bits
    checked_element_count: int | None = None  # None if all elements were checked

    @property
    def mechanism(self) -> str:
        """The name of the matching emulation."""
        return self.name


def find_bit_exact_match(context: DiagnosisContext) -> BitExactMatch | None:
    """Return the first correct emulation that reproduces the output bit for bit, or None.

    Matrix units are tried first, then rounding toward zero if the model has `faithful_rounding`. The other emulations,
    in every summation order, are tried only if the diagnosis tile is within the worst-case bound.
    """
    tile_context = context.tile_context
    if exact_match := find_matrix_unit_match(context):
        return exact_match
    if context.oracle.arithmetic_model.faithful_rounding and (
        exact_match := _find_first_match(context, generate_directed_emulations(context.oracle))
    ):
        return exact_match
    worst_case_comparison = tile_context.compare_under_assumptions(BoundAssumptions(arithmetic_class=WorstCaseBound))
    if worst_case_comparison is None or worst_case_comparison.has_flag(VIOLATION):
        return None  # no summation order has an error this large
    if context.comparison.is_within_bound and _hides_summation_order(context):
        return _find_first_match(context, list_emulations(context.oracle, ["sequential"]))
    if not is_order_sensitive(context.oracle) or context.comparison.is_within_bound or not context.is_float:
        return _find_first_match(context, list_emulations(context.oracle, tuple(SUMMATION_ORDERS)))
    # An error this large comes from the summation order, which is detectable whatever the other choices are.
    orders = [order for order in SUMMATION_ORDERS if _order_explains_error(tile_context, order)]
    return _find_first_match(context, list_emulations(context.oracle, orders))


def _hides_summation_order(context: DiagnosisContext) -> bool:
    """Return True if the case's sums are in float32, and its error comes from roundings to narrower formats."""
    return context.comparison.expected.has_narrow_rounding and not context.oracle.graph_statistics.has_narrow_steps


def find_matrix_unit_match(context: DiagnosisContext) -> BitExactMatch | None:
    """Return the matrix unit of the arithmetic model that reproduces the whole output, or None.

    For an output outside its budget, units that accumulate below float32 are excluded.
    """
    unit_variants = matrix_unit_emulations.generate_matrix_unit_emulations(context.oracle)
    admissible_variants = (variant for variant in unit_variants if not _is_stagnating_unit(context, variant))
    return _find_first_match(context, admissible_variants)


def identify_algorithm(context: DiagnosisContext) -> BitExactMatch | None:
    """Return a bit-exact emulation of an output that already passes, to name its algorithm; or None.

    Matrix units are always tried. If the output is its own `tile_context`, the first _MAX_IDENTIFICATION_EMULATIONS
    other emulations are tried before them. Otherwise, above _MAX_IDENTIFICATION_WORK summed terms, only the tile is
    checked and `checked_element_count` is set.
    """
    tile_context = context.tile_context
    unit_variants = list(matrix_unit_emulations.generate_matrix_unit_emulations(context.oracle))
    if tile_context is context:
        return _find_first_match(
            context, [*list_emulations(context.oracle)[:_MAX_IDENTIFICATION_EMULATIONS], *unit_variants]
        )
    if context.oracle.graph_statistics.summed_term_count <= _MAX_IDENTIFICATION_WORK:
        return _find_first_match(context, unit_variants)
    exact_match = _find_first_match(tile_context, unit_variants)
    return exact_match and replace(exact_match, checked_element_count=tile_context.values.size)


def _is_stagnating_unit(context: DiagnosisContext, variant: Variant) -> bool:
    """Return True if the output fails its budget and the matrix unit of `variant` accumulates below float32.

    Such a unit has its own budget, and an error beyond that is stagnation.
    """
    matrix_unit = variant.kernel_config and variant.kernel_config.matrix_unit
    if not matrix_unit or context.comparison.is_within_bound:
        return False
    operand_formats = context.oracle.graph_statistics.matrix_unit_formats
    datapaths = (formats.get_datapath(matrix_unit) for formats in operand_formats)
    return any(datapath and datapath.accumulator_bits < FLOAT32_FRACTION_BITS for datapath in datapaths)


def _find_equivalent_units(context: DiagnosisContext, matched_variant: Variant) -> tuple[str, ...]:
    """Return the architectures of the matrix units, other than `matched_variant`, that also reproduce the output."""
    names = [matched_variant.name]
    for variant in matrix_unit_emulations.generate_matrix_unit_emulations(context.oracle):
        if variant.name not in names and reproduces_output(context, variant):
            names.append(variant.name)
    return tuple(MATRIX_UNITS[name].architecture for name in names[1:])


def _order_explains_error(tile_context: DiagnosisContext, order: str) -> bool:
    """Return True if the simplest emulation with the summation `order` accounts for the tile's error.

    It may leave at most MAX_UNEXPLAINED_FRACTION of the squared error. False if it fails the precheck or cannot be
    evaluated.
    """
    simplest_variants = list_emulations(tile_context.oracle, [order])[:1]
    if not simplest_variants or not tile_context.passes_precheck(simplest_variants[0]):
        return False
    result = tile_context.compute_variant_output(simplest_variants[0])
    if result is None:
        return False
    return measure_candidate_errors(tile_context.comparison, result).unexplained_fraction <= MAX_UNEXPLAINED_FRACTION


def _find_first_match(context: DiagnosisContext, variants: Iterable[Variant]) -> BitExactMatch | None:
    """Return the first of `variants` that reproduces the output bit for bit, as an explanation; or None."""
    for variant in variants:
        if reproduces_output(context, variant):
            comparison = context.comparison
            worst_violation = (
                OutputElement.from_comparison(comparison, comparison.worst_index)
                if comparison.has_flag(VIOLATION)
                else None
            )
            internal_precision = (
                context.oracle.graph_statistics.internal_precision
                if variant.name in MATRIX_UNITS
                else context.oracle.internal_precision
            )
            return BitExactMatch(
                variant.name,
                variant.description,
                internal_precision,
                worst_violation,
                _find_equivalent_units(context, variant),
            )
    return None


def reproduces_output(context: DiagnosisContext, variant: Variant) -> bool:
    """Return True if emulating `variant` gives every known element, checking progressively larger windows."""
    stages = context.tile_context.precheck_context, context.tile_context, context
    return all(_matches_known_elements(stage, variant) for stage in stages if stage)


def _matches_known_elements(context: DiagnosisContext, variant: Variant) -> bool:
    """Return True if `variant` gives exactly the known elements of the output in `context`."""
    result = context.compute_variant_output(variant)
    known_mask = context.comparison.observed.known_mask
    if result is None:
        return False
    return bool(np.all(compare_equal(result, context.values), where=True if known_mask is None else known_mask))
