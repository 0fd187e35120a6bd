"""Classify one output: the comparison's result stands unless conclusive evidence overrides it."""

from collections.abc import Callable, Sequence
from enum import Enum

from ..bounds.algorithm_catalogue import AcceptedAlgorithm
from ..bounds.comparison import FLUSHED, IN_STATISTICS, INEXACT, UNSPECIFIED, Comparison
from ..bounds.oracle import Oracle
from ..bounds.thresholds import WELL_CONDITIONED_FRACTION
from ..diagnosis import (
    approximation,
    bit_exact_match,
    cancelled_constants,
    fault_match,
    lost_updates,
    narrow_arithmetic,
    output_precision,
    overflow,
    parameter_fit,
    partial_sums,
    precision_loss,
    stagnation,
    statistical_match,
    structure,
    truncated_accumulation,
    truncation,
    unwritten_output,
    whole_model,
    winograd,
)
from ..diagnosis.context import DiagnosisContext
from ..diagnosis.error_summary import Discrepancy, Unexplained
from ..diagnosis.explanation import (
    CorrectlyRounded,
    EmptyOutput,
    Explanation,
    LargeDeclaredError,
    OutputElement,
    UnspecifiedResult,
    VacuousBound,
    WithinBudget,
)
from ..ulp import compute_relative_error
from ..verdicts import Verdict

Explainer = Callable[[DiagnosisContext], Explanation | None]
_MIN_ELEMENT_COUNT = 16  # fewer elements may all cancel, and so have a large relative error


class Requirement(Enum):
    """What an explainer needs of a case."""

    NOTHING = "nothing"
    EVALUATIONS = "some hundred evaluations, which a large model cannot afford"
    PROPAGATED_BOUND = "a worst-case bound, or an emulation that can match bit for bit"
    SAMPLED_BOUND = "a bound that follows the size of the error, as a sampled one does"

    def is_met(self, oracle: Oracle) -> bool:
        """Return True if the case of `oracle` meets this requirement."""
        match self:
            case Requirement.NOTHING:
                return True
            case Requirement.EVALUATIONS:
                return not oracle.exceeds_work_limit
            case Requirement.PROPAGATED_BOUND:
                return not oracle.uses_sampled_bounds
            case Requirement.SAMPLED_BOUND:
                return oracle.uses_sampled_bounds


def _accept_bit_exact_match(context: DiagnosisContext) -> Explanation | None:
    """Return the correct emulation that reproduces the output, or its total precision loss; None without a match."""
    exact_match = bit_exact_match.find_bit_exact_match(context)
    return exact_match and (precision_loss.diagnose_precision_loss(context, exact_match.description) or exact_match)


# The only explainers that can accept an output that is outside its budget. Each reproduces it bit for bit.
ACCEPTING_EXPLAINERS: Sequence[tuple[Explainer, Requirement]] = (
    (_accept_bit_exact_match, Requirement.PROPAGATED_BOUND),
    (partial_sums.find_split_sum_match, Requirement.PROPAGATED_BOUND),
)
# The explainers that name its cause, from the strongest evidence to the weakest: those that reproduce the output,
# those that account for most of its error, and those that show an error of its kind.
EXPLAINERS: Sequence[tuple[Explainer, Requirement]] = (
    (overflow.diagnose_overflow, Requirement.PROPAGATED_BOUND),
    (whole_model.diagnose_reordering, Requirement.SAMPLED_BOUND),
    (fault_match.diagnose_fault, Requirement.EVALUATIONS),
    (stagnation.diagnose_stagnation, Requirement.PROPAGATED_BOUND),
    (unwritten_output.diagnose_unwritten_output, Requirement.NOTHING),
    (truncated_accumulation.diagnose_truncated_accumulation, Requirement.PROPAGATED_BOUND),
    (whole_model.diagnose_scale_factor, Requirement.SAMPLED_BOUND),
    (whole_model.diagnose_node_overflow, Requirement.SAMPLED_BOUND),
    (cancelled_constants.diagnose_cancelled_constants, Requirement.EVALUATIONS),
    (parameter_fit.diagnose_parameter_mismatch, Requirement.EVALUATIONS),
    (output_precision.diagnose_output_precision, Requirement.PROPAGATED_BOUND),
    (structure.diagnose_fault_in_noise, Requirement.NOTHING),
    (narrow_arithmetic.diagnose_narrow_operands, Requirement.NOTHING),
    (whole_model.diagnose_lower_precision, Requirement.SAMPLED_BOUND),
    (fault_match.diagnose_partial_fault, Requirement.EVALUATIONS),
    (winograd.diagnose_winograd, Requirement.PROPAGATED_BOUND),
    (narrow_arithmetic.diagnose_narrow_storage, Requirement.NOTHING),
    (partial_sums.diagnose_partial_sums, Requirement.PROPAGATED_BOUND),
    (statistical_match.diagnose_statistical_match, Requirement.PROPAGATED_BOUND),
    (approximation.diagnose_approximation, Requirement.PROPAGATED_BOUND),
    (statistical_match.diagnose_16_bit_arithmetic, Requirement.PROPAGATED_BOUND),
    (lost_updates.diagnose_lost_updates, Requirement.PROPAGATED_BOUND),
    (structure.diagnose_dominant_direction, Requirement.NOTHING),
)
# Explainers for an output within its budget. Each needs evidence that rejects it.
WITHIN_BUDGET_EXPLAINERS: Sequence[tuple[Explainer, Requirement]] = (
    (truncation.diagnose_output_truncation, Requirement.NOTHING),
    (fault_match.diagnose_fault_within_budget, Requirement.EVALUATIONS),
    (output_precision.diagnose_output_precision, Requirement.PROPAGATED_BOUND),
)


def classify_output(context: DiagnosisContext, algorithm: AcceptedAlgorithm, seeks_cause: bool = True) -> Explanation:
    """Return the explanation, and so the verdict, of the output in `context`, as compared under `algorithm`.

    Without `seeks_cause`, an output that is flagged for exceeding its budget is left unexplained, which is faster.
    """
    if not context.values.size:
        return EmptyOutput(any(expectation.exact.size for expectation in context.oracle.baseline_bounds))
    if context.comparison.is_within_bound:
        return _classify_within_budget(context, algorithm)
    if explanation := _find_explanation(context, (*ACCEPTING_EXPLAINERS, *(EXPLAINERS if seeks_cause else ()))):
        return explanation
    if context.oracle.uses_sampled_bounds:
        return whole_model.make_beyond_noise(context)
    return Unexplained(Discrepancy.from_comparison(context.comparison))


def _find_explanation(
    context: DiagnosisContext, explainers: Sequence[tuple[Explainer, Requirement]]
) -> Explanation | None:
    """Return the first explanation of those `explainers` whose requirement the case meets, or None."""
    for explainer, requirement in explainers:
        if requirement.is_met(context.oracle) and (explanation := explainer(context)):
            return explanation
    return None


def _make_unspecified_result(comparison: Comparison, algorithm: AcceptedAlgorithm) -> UnspecifiedResult:
    """Return the explanation for elements of `comparison` that differ where the result is unspecified."""
    first_index = int((comparison.get_mask(UNSPECIFIED) & comparison.get_mask(INEXACT)).argmax())
    return UnspecifiedResult(
        comparison.unspecified_count, OutputElement.from_comparison(comparison, first_index), algorithm.finite_only
    )


def check_precision_loss(context: DiagnosisContext, algorithm: AcceptedAlgorithm) -> Explanation | None:
    """Return an explanation if well-conditioned results that `algorithm` admits have no correct digit, else None.

    It is a TotalPrecisionLoss or an IntermediateOverflow, or a NegligibleTailLoss, which is `rounding`. The defining
    formula is examined only if an intermediate result underflows.
    """
    if context.oracle.uses_sampled_bounds:  # a model's small results are noise
        return None
    is_defining_formula = not algorithm.name or (algorithm.flush_subnormals and not context.oracle.accepted_variants)
    return precision_loss.diagnose_precision_loss(context, None if is_defining_formula else algorithm.description)


def _classify_within_budget(context: DiagnosisContext, algorithm: AcceptedAlgorithm) -> Explanation:
    """Return the explanation of an output that passes under `algorithm`; its verdict need not be `rounding`.

    It is the first that applies of a precision loss, VacuousBound, UnspecifiedResult, CorrectlyRounded, a fault or a
    structure that fits the budget, and a pass. A bit-exact match overrides such a fault or structure, and a matrix
    unit's overrides VacuousBound.
    """
    comparison, is_propagated = context.comparison, not context.oracle.uses_sampled_bounds
    flushed_count = comparison.count_flagged(FLUSHED)
    loss = check_precision_loss(context, algorithm)
    if loss and loss.verdict is not Verdict.ROUNDING:
        return loss
    if comparison.is_vacuous:
        requires_flushing = is_propagated and (algorithm.flush_subnormals or bool(flushed_count))
        unit_match = bit_exact_match.find_matrix_unit_match(context) if is_propagated else None
        return unit_match or VacuousBound(requires_flushing)
    if comparison.unspecified_count:
        return _make_unspecified_result(comparison, algorithm)
    if not algorithm.name and comparison.count_flagged(INEXACT) == flushed_count:
        return CorrectlyRounded(context.is_float, flushed_count, comparison.tied_rank_count)
    fault = _find_explanation(context, WITHIN_BUDGET_EXPLAINERS) or structure.diagnose_structure(context, algorithm)
    if fault:
        exact_match = bit_exact_match.find_bit_exact_match(context) if is_propagated else None
        return exact_match or fault
    if large_error := _check_declared_error(context):
        return large_error
    return loss or _describe_pass(context, algorithm)


def _check_declared_error(context: DiagnosisContext) -> LargeDeclaredError | None:
    """Return an explanation if an assertion passes only because declared 16-bit sums leave under three correct bits."""
    comparison, oracle = context.comparison, context.oracle
    if not oracle.case.options.is_assertion or not oracle.graph_statistics.has_narrow_steps:
        return None
    if not context.is_float or comparison.sample_count < _MIN_ELEMENT_COUNT:
        return None
    mask = comparison.get_mask(IN_STATISTICS)
    error = compute_relative_error(comparison.actual[mask], comparison.exact[mask])
    return LargeDeclaredError(error, oracle.internal_precision) if error > WELL_CONDITIONED_FRACTION else None


def _describe_pass(context: DiagnosisContext, algorithm: AcceptedAlgorithm) -> Explanation:
    """Return the explanation of an output that is `rounding`. Its algorithm is identified only if the case asks."""
    oracle = context.oracle
    if oracle.uses_sampled_bounds:
        return whole_model.make_within_noise(context)
    exact_match = bit_exact_match.identify_algorithm(context) if oracle.case.options.explain_correct_results else None
    flushed_count = context.comparison.count_flagged(FLUSHED)
    return exact_match or WithinBudget(algorithm.name, algorithm.description, oracle.internal_precision, flushed_count)
