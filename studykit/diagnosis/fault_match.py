"""Find a fault of the catalogue that accounts for the error. A residual of rounding size confirms it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic.fault_injection import IntegerRounding
from ..bounds.comparison import INEXACT, compare_output
from ..bounds.expectation import Observation
from ..bounds.oracle import BoundAssumptions, NarrowPart, Oracle, Variant
from ..formats import FORMATS, RoundingMode, compare_equal, round_to_dtype
from ..graph import AttributeOverride, EvaluationOptions
from ..verdicts import Verdict
from . import dropped_terms, fault_catalogue, matrix_unit_emulations, vector_faults, written_out_faults
from .bit_exact_match import reproduces_output
from .context import DiagnosisContext
from .emulations import is_order_sensitive, list_emulations
from .explanation import Explanation
from .match_score import CandidateErrors, MatchEvidence, compute_max_evidence_bits, measure_candidate_errors
from .thresholds import (
    ATTRIBUTION_BITS,
    CLOSE_MATCH_FRACTION,
    MAX_UNEXPLAINED_FRACTION,
    REJECTION_BITS,
    SIMILARITY_FACTOR,
)

_TIE_FACTOR = 1.1  # faults whose residuals are within this factor are tied; the catalogue's order decides
_MAX_SCALE_FREE_RESIDUAL = 1 / 4  # the fraction of squared error that may remain apart from an allowed bias
# The fraction of the error that a skipped quantization may leave. A correct kernel's flipped codes leave 2/3.
_MAX_QUANTIZATION_RESIDUAL = 1 / 4
_MAX_LIBRARY_ULPS = 16  # the largest budget of one operation, in ULP: OpenCL's tolerance for erf and pow


@dataclass(frozen=True)
class MatchedFault(Explanation):
    """A fault of the catalogue that accounts for the output's error."""

    name: str
    fault_verdict: Verdict
    description: str
    evidence: MatchEvidence
    reproduces_output: bool  # whether the residual is only correct rounding
    format_name: str | None = None  # the narrower format that it uses
    matrix_unit: str | None = None  # the matrix unit that it runs on
    attribute_override: AttributeOverride | None = None
    part: NarrowPart = NarrowPart.STEPS  # what has that format

    @property
    def narrow_part(self) -> NarrowPart:
        """The part of the computation that has the narrower format."""
        return self.part

    @property
    def attribute(self) -> str | None:
        """The name of the attribute that the fault changes, or None."""
        return self.attribute_override.attribute if self.attribute_override else None

    @property
    def narrower_format(self) -> str | None:
        """The narrower format that the fault uses, or None."""
        return self.format_name

    @property
    def verdict(self) -> Verdict:
        """The verdict on a provider that has this fault."""
        return self.fault_verdict

    @property
    def mechanism(self) -> str:
        """The fault's short name."""
        return self.name


@dataclass(frozen=True)
class _FaultCandidate:
    """A variant that accounts for most of the error, with its evidence."""

    variant: Variant
    evidence: MatchEvidence
    scale_free_evidence: MatchEvidence
    is_widespread: bool  # whether it matches most elements, not only a few with large errors

    def to_explanation(self, reproduces_output: bool) -> MatchedFault:
        """Return this candidate as a MatchedFault; `reproduces_output` says whether only rounding error remains."""
        variant = self.variant
        matrix_unit = variant.kernel_config.matrix_unit if variant.kernel_config else None
        identity = variant.name, variant.verdict, variant.full_description
        return MatchedFault(
            *identity,
            self.evidence,
            reproduces_output,
            variant.narrower_format,
            matrix_unit,
            variant.options.attribute_override,
            variant.narrow_part,
        )


def diagnose_fault(context: DiagnosisContext) -> MatchedFault | None:
    """Return the catalogue fault that reproduces an output that is outside its budget, or None.

    A match needs ATTRIBUTION_BITS of evidence. For an integer output its verdict is always `wrong`.
    """
    oracle, tile_context = context.oracle, context.tile_context
    logic_faults = list(fault_catalogue.generate_logic_faults(oracle))
    if rounding_rule := _match_float_rounding_rule(context, logic_faults):
        return rounding_rule
    tile_faults = [fault for fault in logic_faults if tile_context is context or not fault.is_position_dependent]
    groups: list[tuple[DiagnosisContext, Iterable[Variant]]] = [
        (tile_context, list(matrix_unit_emulations.generate_undeclared_hardware_faults(oracle))),
        (tile_context, [*tile_faults, *fault_catalogue.generate_input_narrowing_faults(oracle)]),
        (tile_context, dropped_terms.generate_term_range_faults(tile_context)),
        (tile_context, vector_faults.generate_bias_faults(tile_context.oracle)),
        (
            tile_context,
            [
                *fault_catalogue.generate_precision_faults(oracle),
                *_combine_with_nearest_unit(tile_context, tile_faults),
            ],
        ),
    ]
    if tile_context is not context:
        whole_output_faults = [
            fault
            for fault in logic_faults
            if fault.is_position_dependent or (fault.options.variant_name and not fault.is_local)
        ]
        groups.append((context, whole_output_faults))
    groups.append((context, vector_faults.generate_shift_faults(oracle)))
    groups.append((context, vector_faults.generate_broadcast_faults(oracle)))
    groups.append((context, written_out_faults.generate_reduction_axis_faults(oracle)))
    for group_context, variants in groups:
        for candidate in _rank_candidates(group_context, variants):
            if candidate.evidence.bits >= ATTRIBUTION_BITS and leaves_only_rounding(context, candidate.variant):
                explanation = candidate.to_explanation(reproduces_output=True)
                # An integer has no precision to lose: outside its bound it is wrong, whatever the cause.
                return explanation if context.is_float else replace(explanation, fault_verdict=Verdict.WRONG)
    return _match_integer_algorithm(context, logic_faults)


def _match_integer_algorithm(context: DiagnosisContext, logic_faults: Iterable[Variant]) -> MatchedFault | None:
    """Return the first faulty algorithm of an op that gives every element of an integer output, or None.

    It may change too few elements for the squared error to hold evidence, yet it changes just those.
    """
    variants = (variant for variant in logic_faults if variant.options.variant_name and not context.is_float)
    return next(filter(None, (_match_exactly(context, variant) for variant in variants)), None)


def _match_float_rounding_rule(context: DiagnosisContext, logic_faults: Iterable[Variant]) -> MatchedFault | None:
    """Return the first of `logic_faults` that changes the quantization rounding mode and gives the exact output.

    A wrongly rounded tie errs no more than a correct one, so the squared error holds no evidence of it. Return None if
    none matches every element, or if the output is not a float of 8 bits or fewer.
    """
    if not context.is_float or context.values.itemsize > 1:
        return None
    for variant in logic_faults:
        if variant.fault_injection.integer_rounding is IntegerRounding.EVEN:
            continue
        if matched_fault := _match_exactly(context, variant):
            return matched_fault
    return None


def _match_exactly(context: DiagnosisContext, variant: Variant) -> MatchedFault | None:
    """Return `variant` as a fault with unlimited evidence if it gives every element of the output, else None."""
    result = context.compute_variant_output(variant)
    if result is None or not compare_equal(result, context.values).all():
        return None
    evidence = MatchEvidence(0.0, math.inf)
    return MatchedFault(variant.name, variant.verdict, variant.full_description, evidence, reproduces_output=True)


def diagnose_partial_fault(context: DiagnosisContext) -> MatchedFault | None:
    """Return a fault that accounts for most of the error, or None. Used when no fault accounts for all of it.

    A logic fault may leave CLOSE_MATCH_FRACTION of the squared error. Failing that, a precision fault of a float output
    may leave MAX_UNEXPLAINED_FRACTION, after a common scale factor is removed. Either needs ATTRIBUTION_BITS of
    evidence.
    """
    tile_context = context.tile_context
    variants = list(fault_catalogue.generate_logic_faults(context.oracle))
    local_faults = [fault for fault in variants if fault.is_local]
    tile_matches = [candidate.variant for candidate in _rank_candidates(tile_context, local_faults)]
    candidates = _rank_candidates(context, [fault for fault in variants if not fault.is_local or fault in tile_matches])
    if (
        candidates
        and candidates[0].evidence.unexplained_fraction <= CLOSE_MATCH_FRACTION
        and candidates[0].evidence.bits >= ATTRIBUTION_BITS
    ):
        return candidates[0].to_explanation(reproduces_output=False)
    precision_faults = [
        *fault_catalogue.generate_input_narrowing_faults(context.oracle),
        *fault_catalogue.generate_precision_faults(context.oracle),
    ]
    for candidate in _rank_candidates(context.tile_context, precision_faults) if context.is_float else ():
        # Any biased error resembles another with the same bias, so the remainder must match too.
        scale_free_evidence = candidate.scale_free_evidence
        if (
            candidate.is_widespread
            and scale_free_evidence.unexplained_fraction <= MAX_UNEXPLAINED_FRACTION
            and scale_free_evidence.bits >= ATTRIBUTION_BITS
        ):
            return candidate.to_explanation(reproduces_output=False)
    return None


def diagnose_fault_within_budget(context: DiagnosisContext) -> MatchedFault | None:
    """Return a fault for which there is conclusive evidence although the output is within its budget, or None.

    That is an exact match where sums do not round, or REJECTION_BITS of evidence plus log2 of the number of faults
    tried. Always None for an integer output, or one whose elements were selected for their large errors.
    """
    if not context.is_float or context.comparison.observed.has_selection_bias:
        return None
    if exact_sum_fault := _match_fault_in_exact_sums(context):
        return exact_sum_fault
    if lossy_algorithm_fault := _match_lossy_algorithm(context):
        return lossy_algorithm_fault
    has_bias_offset = context.comparison.expected.has_bias_offset  # deviations then count from the allowed bias
    if not has_bias_offset and compute_max_evidence_bits(context.comparison) < REJECTION_BITS:
        return None
    oracle, tile_context = context.oracle, context.tile_context
    logic_faults = list(fault_catalogue.generate_logic_faults(oracle))
    variants = [fault for fault in logic_faults if not fault.is_position_dependent]
    variants += [
        fault
        for fault in fault_catalogue.generate_input_narrowing_faults(oracle)
        if _can_fit_within_budget(context, fault)
    ]
    groups = [(tile_context, variants)]
    if not context.baseline_comparison.is_within_bound:  # only a wider budget admits it
        groups.append((tile_context, list(dropped_terms.generate_term_range_faults(tile_context))))
    if has_bias_offset:
        groups.append((tile_context, _combine_with_nearest_unit(tile_context, variants)))
    if context.exceeds_expected_rms:  # these faults err several times as much as rounding, if they show at all
        precision_faults = fault_catalogue.generate_precision_faults(oracle)
        forbidden_faults = [fault for fault in precision_faults if not _is_permitted_truncation(oracle, fault)]
        groups.append((tile_context, forbidden_faults))
        groups.append((context, [fault for fault in logic_faults if fault.is_position_dependent]))
    required_bits = REJECTION_BITS + math.log2(max(sum(len(variants) for _, variants in groups), 1))
    for group_context, variants in groups:
        max_sample_count = group_context.comparison.expected.effective_sample_size
        for candidate in _rank_candidates(group_context, variants, max_sample_count):
            if candidate.scale_free_evidence.bits < required_bits:
                continue
            is_reproduced = leaves_only_rounding(context, candidate.variant)
            if is_reproduced or (
                candidate.variant.kernel_config and candidate.evidence.unexplained_fraction <= CLOSE_MATCH_FRACTION
            ):
                return replace(candidate, evidence=candidate.scale_free_evidence).to_explanation(is_reproduced)
    return None


def _match_lossy_algorithm(context: DiagnosisContext) -> MatchedFault | None:
    """Return an `inaccurate` algorithm variant that matches an error too large for the defining formula, or None.

    It may leave CLOSE_MATCH_FRACTION of the squared error, and needs REJECTION_BITS of evidence plus log2 of the number
    of variants. Errors shared within rows are too small to imitate it, so every element counts as evidence. Always None
    if the output is within the baseline budget.
    """
    if not any(algorithm.verdict is Verdict.INACCURATE for algorithm in context.oracle.algorithm_variants):
        return None
    if context.baseline_comparison.is_within_bound:
        return None
    lossy_variants = [
        fault
        for fault in fault_catalogue.generate_precision_faults(context.oracle)
        if fault.options.variant_name and not fault.arithmetic_model
    ]
    required_bits = REJECTION_BITS + math.log2(len(lossy_variants) or 1)
    misrounded_count = np.unique(context.comparison.exact[context.comparison.get_mask(INEXACT)]).size
    for candidate in _rank_candidates(context.tile_context, lossy_variants):
        is_reproduced = leaves_only_rounding(context, candidate.variant)
        # Each misrounded result that it gives exactly is one bit of evidence.
        bits = max(candidate.evidence.bits, misrounded_count if is_reproduced else 0)
        if bits >= required_bits and candidate.evidence.unexplained_fraction <= CLOSE_MATCH_FRACTION:
            return replace(candidate, variant=replace(candidate.variant, detail=None)).to_explanation(is_reproduced)
    return None


def _is_permitted_truncation(oracle: Oracle, variant: Variant) -> bool:
    """Return True if `variant` accumulates with round-toward-zero and the case can run on a matrix unit.

    Matrix units truncate their accumulators, so such a variant is not a fault.
    """
    model = variant.arithmetic_model
    truncates_sums = model is not None and model.sum_rounding is RoundingMode.TOWARD_ZERO
    return truncates_sums and oracle.can_use_matrix_unit


def _combine_with_nearest_unit(tile_context: DiagnosisContext, faults: list[Variant]) -> list[Variant]:
    """Return `faults` as emulated on the matrix unit whose error best matches the output.

    A unit's own bias can be larger than the error of a fault. Faults that select an algorithm variant are omitted. The
    list is empty unless some unit leaves at most MAX_UNEXPLAINED_FRACTION of the squared error.
    """
    results = [
        (unit_variant, tile_context.compute_variant_output(unit_variant))
        for unit_variant in matrix_unit_emulations.generate_matrix_unit_emulations(tile_context.oracle)
    ]
    unexplained_fractions = {
        unit_variant: measure_candidate_errors(tile_context.comparison, result).unexplained_fraction
        for unit_variant, result in results
        if result is not None
    }
    if not unexplained_fractions or min(unexplained_fractions.values()) > MAX_UNEXPLAINED_FRACTION:
        return []
    unit_variant = min(unexplained_fractions, key=unexplained_fractions.__getitem__)
    faults = [fault for fault in faults if not fault.options.variant_name]
    return [
        replace(
            fault,
            options=replace(fault.options, variant_name=unit_variant.options.variant_name),
            kernel_config=unit_variant.kernel_config,
        )
        for fault in faults
    ]


def _match_fault_in_exact_sums(context: DiagnosisContext) -> MatchedFault | None:
    """Return a logic fault that gives exactly the output, if the case's sums are exact in every order; else None.

    Sums of small integers do not round, so such a match is not a coincidence. Position-dependent faults are not tried.
    """
    exact = context.comparison.exact
    if (
        not is_order_sensitive(context.oracle)
        or not compare_equal(round_to_dtype(exact, context.values.dtype), exact).all()
    ):
        return None
    tile_context = context.tile_context
    correct_results = (tile_context.compute_variant_output(variant) for variant in list_emulations(tile_context.oracle))
    if not all(
        result is not None and compare_equal(result, tile_context.comparison.expected.exact).all()
        for result in correct_results
    ):
        return None
    for variant in fault_catalogue.generate_logic_faults(context.oracle):
        if not variant.is_position_dependent and (matched_fault := _match_exactly(context, variant)):
            return matched_fault
    return None


def _can_fit_within_budget(context: DiagnosisContext, variant: Variant) -> bool:
    """Return True if the budget can be wide enough to contain the input rounding of `variant`.

    The epsilon of its narrowing, which must be set, may be at most SIMILARITY_FACTOR ULP of the internal format per
    term of the longest sum, or _MAX_LIBRARY_ULPS if that is more. A budget grows by at most one ULP for each term.
    """
    narrowing = variant.fault_injection.narrowing
    graph_statistics = context.oracle.graph_statistics
    assert narrowing
    max_budget_ulps = max(SIMILARITY_FACTOR * graph_statistics.reduction_length, _MAX_LIBRARY_ULPS)
    return FORMATS[narrowing.format].eps <= graph_statistics.fmt.eps * max_budget_ulps


def describe_shape_fault(oracle: Oracle, output_index: int, observed: Observation) -> str | None:
    """Return the description of a fault that gives `observed` its unexpected shape and its values, or None."""
    for variant in fault_catalogue.generate_logic_faults(oracle):
        expected = oracle.compute_expectations(
            BoundAssumptions(replace(variant.options, use_widest_bound=True), variant.fault_injection)
        )
        if (
            expected
            and expected[output_index].matches_shape_and_dtype(observed.values)
            and compare_output(observed, expected[output_index]).is_conclusive_pass
        ):
            return variant.description
    return None


def _rank_candidates(
    context: DiagnosisContext, variants: Iterable[Variant], max_sample_count: float = math.inf
) -> list[_FaultCandidate]:
    """Return those `variants` that account for most of the error in `context`, with their evidence.

    They are sorted by the fraction of the squared error that they leave; those within _TIE_FACTOR of the best keep
    their order in `variants`. An emulated variant must also pass `_outperforms_correct_emulation`. The evidence counts
    at most `max_sample_count` independent errors, except for variants that round inputs.
    """
    candidates = []
    for variant in variants:
        if variant.kernel_config and (variant.narrower_format, context.values.dtype.name) == ("float16", "bfloat16"):
            continue  # it changes too few bits of such an output for a match to be more than a coincidence
        result = context.compute_variant_output(variant) if context.passes_precheck(variant) else None
        if result is None:
            continue
        candidate_errors = measure_candidate_errors(context.comparison, result)
        # If a bias is allowed, a fault is detectable only in what remains after removing a common factor.
        is_plausible = candidate_errors.explains_most_error or (
            context.comparison.expected.has_bias_offset
            and candidate_errors.compute_scale_free_evidence().unexplained_fraction <= _MAX_SCALE_FREE_RESIDUAL
        )
        # Near ties make the deviations after a quantization so uneven that the largest residual says little.
        is_plausible = is_plausible or bool(
            variant.options.unquantized_tensors and candidate_errors.unexplained_fraction <= _MAX_QUANTIZATION_RESIDUAL
        )
        if is_plausible and _outperforms_correct_emulation(context, variant, candidate_errors):
            # Input rounding changes each element independently, which no error shared within rows can imitate.
            rounds_inputs = variant.fault_injection.input_narrowing or variant.fault_injection.operand_narrowing
            sample_limit = math.inf if rounds_inputs else max_sample_count
            matches = (
                candidate_errors.compute_evidence(sample_limit),
                candidate_errors.compute_scale_free_evidence(sample_limit),
            )
            evidence, scale_free_evidence = (
                replace(raw_evidence, bits=raw_evidence.bits - math.log2(variant.candidate_count))
                for raw_evidence in matches
            )
            candidates.append(
                _FaultCandidate(variant, evidence, scale_free_evidence, candidate_errors.is_nearer_for_most_elements)
            )
    min_unexplained = min((candidate.evidence.unexplained_fraction for candidate in candidates), default=0)
    return sorted(
        candidates, key=lambda candidate: max(candidate.evidence.unexplained_fraction, min_unexplained * _TIE_FACTOR)
    )


def _outperforms_correct_emulation(context: DiagnosisContext, variant: Variant, fault_errors: CandidateErrors) -> bool:
    """Return True if the faulty `variant` fits the output much better than the same emulation without the fault.

    An emulation includes the correct roundings too, so the fault must account for most of what they leave. Always True
    if `variant` has no `kernel_config`.
    """
    kernel_config, control_options = variant.kernel_config, EvaluationOptions()
    if kernel_config is None:
        return True
    if kernel_config.matrix_unit in context.oracle.arithmetic_model.matrix_units:
        control_options = EvaluationOptions(variant.options.variant_name)
    else:
        kernel_config = replace(kernel_config, matrix_unit=None)
    controls = [Variant("", Verdict.ROUNDING, "", control_options, kernel_config=kernel_config)]
    if variant.arithmetic_model and variant.arithmetic_model.precision == "float64":
        # It has less noise than the correct emulation, so an accurate kernel is nearer to it even without a fault.
        controls.append(
            replace(controls[0], arithmetic_model=replace(context.oracle.arithmetic_model, precision="float64"))
        )
    return all(_outperforms_control(context, control, fault_errors) for control in controls)


def _outperforms_control(context: DiagnosisContext, control: Variant, fault_errors: CandidateErrors) -> bool:
    """Return True if `fault_errors` leaves under MAX_UNEXPLAINED_FRACTION of the squared error that `control` leaves.

    `control` is a fault-free emulation. If it leaves at most CLOSE_MATCH_FRACTION itself, the improvement must also
    give REJECTION_BITS of evidence. True if `control` cannot be evaluated.
    """
    control_result = context.compute_variant_output(control)
    if control_result is None:
        return True
    control_errors = measure_candidate_errors(context.comparison, control_result)
    if not fault_errors.unexplained_fraction < MAX_UNEXPLAINED_FRACTION * control_errors.unexplained_fraction:
        return False
    # If correct rounding explains nearly all of the error, the remainder must be sufficient evidence alone.
    remaining_errors = replace(
        fault_errors, error=control_errors.residual, changed_mask=control_errors.residual != fault_errors.residual
    )
    return (
        control_errors.unexplained_fraction > CLOSE_MATCH_FRACTION
        or remaining_errors.compute_evidence().bits >= REJECTION_BITS
    )


def leaves_only_rounding(context: DiagnosisContext, variant: Variant) -> bool:
    """Return True if a provider whose only fault is `variant` could produce the whole output.

    With a `kernel_config`, its emulation must match bit for bit. Otherwise the output must be within the budget
    computed with that fault, with or without flushing, and differ in no unspecified element.
    """
    if variant.kernel_config:
        return reproduces_output(context, variant)
    for flush_subnormals in False, True:
        comparison = context.compare_under_assumptions(
            BoundAssumptions(variant.options, variant.fault_injection, flush_subnormals=flush_subnormals)
        )
        if comparison and comparison.is_within_bound and not comparison.unspecified_count:
            return True
    return False
