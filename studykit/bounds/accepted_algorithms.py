"""Compare an output with the budgets of its case's accepted algorithms, from the tightest to the widest.

An output is within budget if any of them admits it. Each is computed only if the tighter ones fail.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic import MatmulBoundOptions
from ..arithmetic.bound_variants import NonFiniteTracker
from ..arithmetic.summation_bounds import DEPENDENT_VARIANCE_RATIO, SIGMAS
from ..formats import (
    FORMATS,
    FloatFormat,
    RoundingMode,
    compute_ulps,
    get_float_format,
    is_float,
    round_to_precision,
    widen_array,
)
from ..graph import EvaluationOptions
from ..graph.rewrites import find_foldable_constants
from ..graph.slicing import find_window_around, window_to_slices
from ..ops import OPS
from ..ops.data_movement import DATA_MOVEMENT_OPS
from ..ops.definition import AlgorithmVariant
from .algorithm_catalogue import (
    BLOCKED_ACCUMULATION,
    AcceptedAlgorithm,
    generate_algorithms,
    generate_model_algorithms,
    has_widened_output,
)
from .comparison import FLUSHED, PRECISION_LOST, VACUOUS, VIOLATION, Comparison, compare_output
from .expectation import Expectation, Observation
from .oracle import BoundAssumptions, Oracle
from .periodicity import lacks_tile_pattern

# Before a slow budget is computed for a whole output, windows of these sizes around the worst element are
# checked. If one fails, so does the whole output. So these sizes affect the run time, never the verdict.
_PRECHECK_WINDOW_SIZES = (2, 64)
_MIN_PRECHECK_TERM_COUNT = 2**26  # the number of products from which every budget is slow


@dataclass(frozen=True)
class BoundCheck:
    """An output compared with the tightest algorithm that admits it or, if none does, the closest common one."""

    algorithm: AcceptedAlgorithm
    comparison: Comparison


def compare_with_bounds(oracle: Oracle, output_index: int, observed: Observation) -> BoundCheck:
    """Compare `observed`, the output `output_index`, with each accepted algorithm's budget, tightest first.

    The search stops at the first pass that `_is_final` accepts. It skips an algorithm that fails on a small window, or
    whose periodic error pattern the output lacks.

    Return the first check with `is_conclusive_pass`, else the first that passes. If its algorithm combines several
    variants or several results that ONNX allows, it is renamed after the one that fits the output, if any; the
    comparison is unchanged. If none passes, return the check with the fewest violations among those without
    `allows_dependent_errors` or a `fast_algorithm_name`.
    """
    baseline_check = BoundCheck(
        AcceptedAlgorithm("", oracle.formula_description),
        compare_output(observed, oracle.baseline_bounds[output_index]),
    )
    if oracle.arithmetic_model.accumulator and baseline_check.comparison.is_vacuous:
        comparison = compare_under_algorithm(BLOCKED_ACCUMULATION, oracle, output_index, observed)
        if comparison.is_conclusive_pass:
            return BoundCheck(BLOCKED_ACCUMULATION, comparison)
    if _is_final(baseline_check):
        return baseline_check
    checks = [baseline_check]
    refuted_by_options: dict[MatmulBoundOptions, bool] = {}
    algorithms = generate_model_algorithms(oracle) if oracle.uses_sampled_bounds else generate_algorithms(oracle)
    for algorithm in algorithms:
        last_comparison = checks[-1].comparison
        if algorithm.allows_dependent_errors:
            if algorithm.matmul_options not in refuted_by_options:
                refuted_by_options[algorithm.matmul_options] = _fails_widest_precheck(
                    oracle, output_index, algorithm, last_comparison
                )
            if refuted_by_options[algorithm.matmul_options]:
                continue
        elif _should_precheck(oracle, algorithm) and _fails_precheck(oracle, output_index, algorithm, last_comparison):
            continue
        requires_tile_pattern = algorithm.has_tile_pattern and not oracle.uses_sampled_bounds
        if requires_tile_pattern and _lacks_winograd_pattern(oracle, output_index, observed):
            continue
        checks.append(BoundCheck(algorithm, compare_under_algorithm(algorithm, oracle, output_index, observed)))
        if _is_final(checks[-1]):
            break
    passing_checks = [bound_check for bound_check in checks if bound_check.comparison.is_within_bound]
    if not passing_checks:
        # A transform's budget is so much wider that it would hide the pattern of a fault.
        common_checks = [
            bound_check
            for bound_check in checks
            if not (bound_check.algorithm.allows_dependent_errors or bound_check.algorithm.fast_algorithm_name)
        ]
        return min(common_checks, key=lambda bound_check: bound_check.comparison.count_flagged(VIOLATION))
    best_check = next(
        (bound_check for bound_check in passing_checks if bound_check.comparison.is_conclusive_pass), passing_checks[0]
    )
    if any(
        variant.changes_exact_result and variant.name == best_check.algorithm.name
        for variant in oracle.algorithm_variants
    ):
        return _name_closest_spec_alternative(best_check, oracle, output_index)
    if best_check.algorithm.is_all_variants:
        return _name_passing_variant(best_check, oracle, output_index)
    return best_check


def _is_final(bound_check: BoundCheck) -> bool:
    """Return True if `bound_check` passes, and either is a conclusive pass or involves no flushing of subnormals.

    Another budget can improve only on a pass that flushing makes inconclusive.
    """
    if not bound_check.comparison.is_within_bound:
        return False
    uses_flushing = bound_check.algorithm.flush_subnormals or bound_check.comparison.has_flag(FLUSHED)
    return bound_check.comparison.is_conclusive_pass or not uses_flushing


def _lacks_winograd_pattern(oracle: Oracle, output_index: int, observed: Observation) -> bool:
    """Return True if `observed` comes from a single convolution and its errors show no periodic tile pattern.

    False if the output is not a float32 image large enough to reveal one.
    """
    if inner_oracle := oracle.get_oracle_before_reshapes(output_index):
        shape = inner_oracle.baseline_bounds[0].shape
        oracle = inner_oracle
        output_index = 0
        observed = observed.map_arrays(lambda array: array.reshape(shape))
    ops = [
        node.op
        for node in oracle.case.nodes
        if not (node.op in DATA_MOVEMENT_OPS and DATA_MOVEMENT_OPS[node.op].is_reshape)
    ]
    mixing_ops = [op for op in ops if op != "BatchNormalization" and not (op in OPS and OPS[op].is_pointwise)]
    is_single_convolution = len(mixing_ops) == 1 and mixing_ops[0] in OPS and bool(OPS[mixing_ops[0]].fast_algorithms)
    return is_single_convolution and lacks_tile_pattern(compare_output(observed, oracle.baseline_bounds[output_index]))


def _name_passing_variant(bound_check: BoundCheck, oracle: Oracle, output_index: int) -> BoundCheck:
    """Return `bound_check` named after the first algorithm variant that alone admits the output, if one does."""
    for variant in oracle.accepted_variants:
        expected = oracle.compute_expectations(BoundAssumptions(EvaluationOptions(variant.name)))
        if expected and compare_output(bound_check.comparison.observed, expected[output_index]).is_within_bound:
            return replace(
                bound_check,
                algorithm=replace(bound_check.algorithm, name=variant.name, description=variant.description),
            )
    return bound_check


def _name_closest_spec_alternative(bound_check: BoundCheck, oracle: Oracle, output_index: int) -> BoundCheck:
    """Return `bound_check` renamed after the variant with `changes_exact_result` that has the fewest violations.

    Such a variant is another result that ONNX allows. The comparison is unchanged.
    """
    observed = bound_check.comparison.observed

    def count_violations(variant: AlgorithmVariant) -> float:
        """Count the observed elements outside the budget of `variant`; infinite if it does not apply."""
        expected = oracle.compute_expectations(BoundAssumptions(EvaluationOptions(variant.name)))
        if not expected or not expected[output_index].matches_shape_and_dtype(observed.values):
            return np.inf
        return compare_output(observed, expected[output_index]).count_flagged(VIOLATION)

    closest = min(
        (variant for variant in oracle.algorithm_variants if variant.changes_exact_result), key=count_violations
    )
    return replace(
        bound_check, algorithm=replace(bound_check.algorithm, name=closest.name, description=closest.description)
    )


def _fails_widest_precheck(
    oracle: Oracle, output_index: int, algorithm: AcceptedAlgorithm, comparison: Comparison
) -> bool:
    """Return `_fails_precheck` for `algorithm`, with `flush_subnormals` taken from the oracle's arithmetic model."""
    widest_algorithm = replace(algorithm, flush_subnormals=oracle.arithmetic_model.flush_subnormals)
    return _fails_precheck(oracle, output_index, widest_algorithm, comparison)


def _should_precheck(oracle: Oracle, algorithm: AcceptedAlgorithm) -> bool:
    """Return True if the budget of `algorithm` is slow enough to be tried on a small window first.

    The case must sum over _MIN_PRECHECK_TERM_COUNT terms. Always False for a fast convolution algorithm, with sampled
    bounds, and for `is_all_variants`, since diagnosis measures errors in that budget's deviations.
    """
    return (
        oracle.graph_statistics.summed_term_count > _MIN_PRECHECK_TERM_COUNT
        and not algorithm.is_all_variants
        and not (algorithm.fast_algorithm_name or oracle.uses_sampled_bounds)
    )


def _fails_precheck(oracle: Oracle, output_index: int, algorithm: AcceptedAlgorithm, comparison: Comparison) -> bool:
    """Return True if a small window around the worst element of `comparison` violates the budget of `algorithm`.

    False if `comparison` passes, or has no more elements than the largest of _PRECHECK_WINDOW_SIZES.
    """

    def has_violation(size: int) -> bool:
        """Return True if the window of `size` elements around the worst one has an element outside the budget."""
        window = find_window_around(comparison.worst_index, comparison.expected.shape, size)
        observed = comparison.observed.map_arrays(lambda array: array[window_to_slices(window)])
        tile_oracle = oracle.get_tile_oracle(output_index, window)
        return compare_under_algorithm(algorithm, tile_oracle, 0, observed).has_flag(VIOLATION)

    if comparison.is_within_bound or comparison.actual.size <= _PRECHECK_WINDOW_SIZES[-1]:
        return False
    return any(map(has_violation, _PRECHECK_WINDOW_SIZES))


def make_assumptions(
    algorithm: AcceptedAlgorithm, oracle: Oracle, assumptions: BoundAssumptions | None = None
) -> BoundAssumptions:
    """Return `assumptions` with the variant, folding, flushing, sum simulation and rounding of `algorithm`."""
    assumptions = assumptions or BoundAssumptions()
    folded_constants = find_foldable_constants(oracle.case) if algorithm.allows_constant_folding else frozenset[str]()
    variant_name = algorithm.fast_algorithm_name or assumptions.options.variant_name
    options = replace(
        assumptions.options,
        variant_name=variant_name,
        use_widest_bound=algorithm.allows_variants,
        folded_constants=folded_constants,
    )
    assumptions = replace(
        assumptions,
        options=options,
        flush_subnormals=algorithm.flush_subnormals,
        simulate_sums=algorithm.allows_dependent_errors,
    )
    if algorithm.allows_directed_rounding:
        base_model = assumptions.arithmetic_model or oracle.arithmetic_model
        assumptions = replace(assumptions, arithmetic_model=replace(base_model, rounding=RoundingMode.TOWARD_ZERO))
    return replace(assumptions, matmul_options=algorithm.matmul_options)


def compare_under_algorithm(
    algorithm: AcceptedAlgorithm,
    oracle: Oracle,
    output_index: int,
    observed: Observation,
    assumptions: BoundAssumptions | None = None,
) -> Comparison:
    """Compare `observed`, the output `output_index`, with the budget of `algorithm` under extra `assumptions`.

    `algorithm` overrides the flushing, sum simulation, matmul, folding and widest-bound settings of `assumptions`. The
    baseline budget is used if that evaluation fails. A budget that allows other ONNX results or flushed inputs is
    applied element by element, wherever it explains `observed` better.
    """
    assumptions = make_assumptions(algorithm, oracle, assumptions)
    options = assumptions.options
    if algorithm.finite_only:
        assumptions = replace(assumptions, arithmetic_class=NonFiniteTracker)
    expected = _compute_matmul_expectation(oracle, output_index, assumptions, algorithm.matmul_options)
    if has_widened_output(oracle) and expected.dtype == np.float32:
        expected = _allow_stray_bits(expected, observed, FORMATS[oracle.internal_precision])
    if algorithm.finite_only:
        expected = _unbound_non_finite_results(expected)
    if algorithm.flush_subnormals:
        expected = _widen_subnormal_bounds(expected)
    if algorithm.allows_dependent_errors and len(oracle.compute_ops) > 1:
        expected = _widen_by_sampled_variance(expected, oracle, output_index)
    comparison = compare_output(observed, expected)
    for variant in oracle.algorithm_variants if algorithm.allows_spec_alternatives else ():
        if not variant.changes_exact_result:
            continue
        variant_assumptions = replace(assumptions, options=replace(options, variant_name=variant.name))
        if alternatives := oracle.compute_expectations(variant_assumptions):
            comparison = _compare_with_alternative(comparison, alternatives[output_index], flushes_inputs=False)
    if algorithm.flush_subnormals and not oracle.uses_sampled_bounds and oracle.has_subnormals:
        input_flushing = replace(assumptions.fault_injection, flushes_inputs=True)
        if alternatives := oracle.compute_expectations(replace(assumptions, fault_injection=input_flushing)):
            flushed_expectation = _widen_subnormal_bounds(alternatives[output_index])
            comparison = _compare_with_alternative(comparison, flushed_expectation, flushes_inputs=True)
    return comparison


def _compute_matmul_expectation(
    oracle: Oracle, output_index: int, assumptions: BoundAssumptions, matmul_options: MatmulBoundOptions
) -> Expectation:
    """Return the expectation of the output `output_index` under `assumptions` and `matmul_options`.

    If those options shift the data by a systematic error, `exact` stays unshifted and `centre_range` spans the
    unshifted and shifted values; with `separate_bias` it holds only the shifted ones. The baseline replaces an
    evaluation that fails. If the shift changes the shape, return the expectation under the default options.
    """

    def compute_expectation(other_options: MatmulBoundOptions) -> Expectation:
        """Return the output's expectation under `other_options`, or the baseline if that cannot be computed."""
        expectations = oracle.compute_expectations(replace(assumptions, matmul_options=other_options))
        return (expectations or oracle.baseline_bounds)[output_index]

    expected = compute_expectation(matmul_options)
    if matmul_options.separate_bias:  # errors count from the stored product; `exact` stays that of the definition
        return replace(
            expected,
            exact=compute_expectation(MatmulBoundOptions()).exact,
            centre_range=(expected.exact, expected.exact),
        )
    if not expected.has_bias_offset:
        return expected
    reference_options = [MatmulBoundOptions(), MatmulBoundOptions(operand_rounding=matmul_options.operand_rounding)]
    references = [compute_expectation(options) for options in dict.fromkeys(reference_options)]
    if all(reference.shape == expected.shape for reference in references):
        return expected.with_centre_range(*references)
    return references[0]


def _allow_stray_bits(expected: Expectation, observed: Observation, narrow_format: FloatFormat) -> Expectation:
    """Return `expected` with `centre_range` widened by each `observed` element's offset from `narrow_format`.

    That is its difference from the nearest `narrow_format` number, and counts only up to one ULP of the output's type.
    QNN sets the last bit when it widens a result.
    """
    values = widen_array(observed.values)
    stray_bits = values - round_to_precision(values, narrow_format)
    stray_bits = np.where(np.abs(stray_bits) <= compute_ulps(values, get_float_format(expected.dtype)), stray_bits, 0)
    if not stray_bits.any():
        return expected
    low, high = expected.centre_range or (expected.exact, expected.exact)
    return replace(expected, centre_range=(low + np.minimum(stray_bits, 0), high + np.maximum(stray_bits, 0)))


def _unbound_non_finite_results(expected: Expectation) -> Expectation:
    """Return `expected` with an infinite bound where the exact result is NaN or too large for its type.

    An integer expectation is returned unchanged.
    """
    if not is_float(expected.dtype):
        return expected
    is_in_range = np.abs(expected.exact) <= get_float_format(expected.dtype).max_finite
    return replace(expected, bound=np.where(is_in_range, expected.bound, np.inf))


def _widen_subnormal_bounds(expected: Expectation) -> Expectation:
    """Return `expected` with a bound of at least the smallest normal number wherever the result is subnormal.

    Hardware may flush in a comparison but not in a product, so such a result can be any subnormal value. Zero counts as
    subnormal. Does nothing unless `expected.may_flush`.
    """
    if not expected.may_flush:
        return expected
    min_normal = get_float_format(expected.dtype).min_normal
    min_bound = np.where(np.abs(expected.exact) < min_normal, min_normal, 0)
    bound = np.maximum(expected.bound, min_bound)
    variance = np.maximum(expected.variance, min_bound**2 / 3)
    return replace(expected, bound=bound, variance=variance)


def _compare_with_alternative(comparison: Comparison, alternative: Expectation, flushes_inputs: bool) -> Comparison:
    """Repeat `comparison`, using the expectation `alternative` for the elements that it explains better.

    These are the elements flagged VIOLATION, PRECISION_LOST or VACUOUS that are within the budget of `alternative`.
    Return `comparison` unchanged if `alternative` has another shape or type. `flushes_inputs` says that `alternative`
    reads subnormal inputs as zero; the normal results taken from it then count as vacuous.
    """
    expected, observed = comparison.expected, comparison.observed
    if not alternative.matches_shape_and_dtype(observed.values):
        return comparison
    is_poor_match = comparison.get_mask(VIOLATION | PRECISION_LOST | VACUOUS)
    is_admitted = ~compare_output(observed, alternative).get_mask(VIOLATION)
    use_alternative = (is_poor_match & is_admitted).reshape(expected.shape)
    merged = expected.with_elements_of(alternative, use_alternative)
    if flushes_inputs and is_float(expected.dtype):  # flushed inputs must not excuse most of a tensor either
        is_normal = np.abs(expected.exact) >= get_float_format(expected.dtype).min_normal
        merged = replace(merged, excused_mask=use_alternative & is_normal)
    return compare_output(observed, merged)


def _widen_by_sampled_variance(expected: Expectation, oracle: Oracle, output_index: int) -> Expectation:
    """Return `expected` widened to the variance of `oracle.sample_error_variance`, if that is much larger.

    It must average over DEPENDENT_VARIANCE_RATIO times `expected.variance`, as when errors that reach a result along
    many paths add up coherently. The widened expectation allows bias and has an effective sample size of 1. Return
    `expected` unchanged otherwise, for integers, or if sampling fails.
    """
    sampled_variances = oracle.sample_error_variance()
    is_bounded = (expected.variance > 0) & (expected.variance < np.inf)
    if not sampled_variances or not is_float(expected.dtype) or not is_bounded.any():
        return expected
    if np.mean(sampled_variances[output_index][is_bounded] / expected.variance[is_bounded]) <= DEPENDENT_VARIANCE_RATIO:
        return expected
    return replace(
        expected,
        bound=np.maximum(expected.bound, SIGMAS * np.sqrt(sampled_variances[output_index])),
        variance=np.maximum(expected.variance, sampled_variances[output_index]),
        allows_bias=True,
        effective_sample_size=1,
    )
