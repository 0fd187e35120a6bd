"""Emulate candidates on a few rows of the probes, keep those that fit, and validate the best on held-out inputs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations, product

import numpy as np

from ..arithmetic import ArithmeticModel
from ..arithmetic.summation_orders import SummationOrder
from ..bounds.oracle import Oracle
from ..case import Case
from ..diagnosis.emulations import enable_switches
from ..diagnosis.thresholds import CLOSE_MATCH_FRACTION
from ..formats import FORMATS, Array, compare_equal, compute_abs_difference, compute_ulps, get_float_format, widen_array
from ..generators.probes import ROW_COUNT, ProbeFamily, ProbeSet, select_rows
from ..ops import OPS
from ..verdicts import Verdict
from . import candidates, common_properties, mixed_orders, summation_tree
from .candidates import Candidate
from .common_properties import Fingerprint

ProbeRunner = Callable[[Case], Array | None]  # a probe's output, if the provider gives one of the right shape and type
Emulator = Callable[[Case], Array]
_SAMPLE_RESULT_COUNT = 256  # a wrong candidate matches each result with a probability well under 0.9
_MIN_ROW_COUNT = 16  # since the results of one row may share its one sum
_SINGLE_TERM_ROW_COUNT = 128  # one row in eight has a tie that distinguishes the rounding modes
_TIE_FACTOR = 2.0  # candidates whose squared residuals are within this factor fit equally well
_NON_FINITE_RESIDUAL = 2.0**100  # the squared residual of a wrong NaN or infinity
_FLOAT32_NOISE = 1.0  # residuals count in deviations of float32's rounding; narrower operands give thousands
_SEARCH_ROUND_COUNT = 2  # rounds of coordinate descent over a longer formula's arithmetic model


class _ProbeSample:
    """The first rows of a probe with the provider's results, and each candidate's squared residual on them."""

    def __init__(self, case: Case, output: Array, min_row_count: int = _MIN_ROW_COUNT) -> None:
        """Take enough leading rows of `case` and `output` for about `_SAMPLE_RESULT_COUNT` results.

        At least `min_row_count` rows are taken. Evaluates their oracle, to scale the residuals.
        """
        row_count = max(_SAMPLE_RESULT_COUNT * ROW_COUNT // output.size, min_row_count)
        self.full_case, self.output = case, output
        self.case = select_rows(case, slice(row_count))
        self.actual = widen_array(output[:row_count])
        expected = Oracle(self.case, ArithmeticModel()).baseline_bounds[0]
        self._scale = np.sqrt(expected.variance) + compute_ulps(expected.exact, get_float_format(output.dtype))
        self.residuals: dict[Candidate, float] = {}

    def _compute_residual(self, result: Array) -> float:
        """Return the mean of the squared, scaled differences between `result` and the provider's sampled output.

        Each difference is divided by the standard deviation of float32's rounding error plus one ULP of the output
        type. Each square is capped at `_NON_FINITE_RESIDUAL`, which a wrong NaN or infinity gets.
        """
        distances = compute_abs_difference(self.actual, widen_array(result)) / self._scale
        return float(np.mean(np.fmin(distances**2, _NON_FINITE_RESIDUAL)))

    def find_best_candidate(self, candidates_to_try: Iterable[Candidate]) -> Candidate:
        """Record the residual of each of `candidates_to_try`, and return the first with the smallest."""
        candidate_list = list(candidates_to_try)
        for candidate in candidate_list:
            if candidate not in self.residuals:
                self.residuals[candidate] = self._compute_residual(candidate.emulate_output(self.case))
        return min(candidate_list, key=self.residuals.__getitem__)

    def is_reproduced_by(self, candidate: Candidate) -> bool:
        """Return True if `candidate` reproduces the whole probe bit for bit, not only the sampled rows."""
        return bool(compare_equal(candidate.emulate_output(self.full_case), self.output).all())

    @property
    def min_residual(self) -> float:
        """The smallest residual of any candidate tried so far."""
        return min(self.residuals.values())

    def list_best_fits(self) -> list[Candidate]:
        """Return the candidates tried whose residual is at most `_TIE_FACTOR` times the smallest, best first."""
        max_residual = _TIE_FACTOR * self.min_residual
        return sorted(
            (candidate for candidate, residual in self.residuals.items() if residual <= max_residual),
            key=self.residuals.__getitem__,
        )

    def is_explained(self, probes: ProbeSet) -> bool:
        """Return True if the smallest residual is at most `CLOSE_MATCH_FRACTION` times that of a float64 sum.

        The best of `generate_exact_sum_candidates(probes)` is that baseline. The best candidate then predicts the first
        digit of the error that summation adds; a worse fit is no evidence.
        """
        summation_residual = min(
            self._compute_residual(candidate.emulate_output(self.case))
            for candidate in candidates.generate_exact_sum_candidates(probes)
        )
        return self.min_residual <= CLOSE_MATCH_FRACTION * summation_residual


def identify_fingerprint(
    probes: ProbeSet, run_probe: ProbeRunner, validation_case: Case, validation_output: Array
) -> Fingerprint:
    """Identify a provider's arithmetic by running `probes` through `run_probe`, and return its fingerprint.

    `validation_case` is not used in the search. The fingerprint's `reproduced` is the fraction of `validation_output`
    that the best candidate gives bit for bit. The fingerprint is empty if the first probe, which has random terms,
    fails or gives a constant output.
    """
    case = probes.build_dense_probe("dense")
    output = run_probe(case)
    if output is None or compare_equal(output, output.flat[0]).all():
        return Fingerprint()
    with np.errstate(all="ignore"):
        dense_sample = _ProbeSample(case, output)
        if probes.family is ProbeFamily.OTHER:
            fingerprint, emulate = _identify_formula(probes, run_probe, dense_sample)
        else:
            fingerprint, emulate = _identify_sum(probes, run_probe, dense_sample)
        reproduced_fraction = compare_equal(emulate(validation_case), validation_output).mean()
    return replace(fingerprint, reproduced=float(reproduced_fraction))


def _identify_sum(probes: ProbeSet, run_probe: ProbeRunner, dense_sample: _ProbeSample) -> tuple[Fingerprint, Emulator]:
    """Identify the formats and order of a sum or product; return the fingerprint and the best fit's emulator.

    Probes with one nonzero term per sum reveal the formats whatever the order, which leaves few candidates for each
    order. Known orders are then tried on `dense_sample`, the probe with random terms. If none is exact, it tries matrix
    units, a measured summation tree, and a different order at each output position. If nothing explains the error, the
    fingerprint has at most the operands, the accumulator, `flush` and the measured order.
    """
    remaining_candidates = list(candidates.generate_format_candidates(probes))
    single_term_sample = _run_single_term_probe(probes, probes.build_single_term_probe(), run_probe)
    underflow_output = run_probe(probes.build_underflow_probe())
    if single_term_sample:
        single_term_sample.find_best_candidate(remaining_candidates)
        remaining_candidates = single_term_sample.list_best_fits()
    remaining_candidates = _filter_by_underflow(remaining_candidates, probes, underflow_output) or remaining_candidates
    remaining_candidates = _filter_by_operand_range(remaining_candidates, probes, run_probe) or remaining_candidates
    format_matches = (
        remaining_candidates if single_term_sample and single_term_sample.min_residual <= _FLOAT32_NOISE else []
    )

    ordered_candidates = [
        candidate.with_order(order)
        for order in candidates.list_candidate_orders(probes.term_count)
        for candidate in remaining_candidates
    ]
    dense_sample.find_best_candidate(ordered_candidates)
    if dense_sample.min_residual and probes.family is ProbeFamily.PRODUCT:
        dense_sample.find_best_candidate(candidates.generate_matrix_unit_candidates(probes))
    order = _measure_summation_order(probes, run_probe) if dense_sample.min_residual else None
    if order:
        ordered_candidates += [candidate.with_order(order) for candidate in remaining_candidates]
        dense_sample.find_best_candidate(ordered_candidates)
    best_fits = (
        _filter_by_underflow(dense_sample.list_best_fits(), probes, underflow_output) or dense_sample.list_best_fits()
    )
    exact_matches = []
    if not dense_sample.min_residual:
        exact_matches = [candidate for candidate in best_fits if dense_sample.is_reproduced_by(candidate)]
    best_fits = exact_matches or best_fits
    emulate: Emulator = best_fits[0].emulate_output

    kernel_mixture = None
    if probes.family is ProbeFamily.PRODUCT and not exact_matches:
        kernel_mixture = mixed_orders.find_kernel_mixture(
            probes, run_probe, ordered_candidates, dense_sample.full_case, dense_sample.output
        )
    if kernel_mixture:
        best_fits = [
            candidate for equivalent_candidates in kernel_mixture.kernels for candidate in equivalent_candidates
        ]
        emulate = kernel_mixture.emulate_output
        order_names = [
            common_properties.make_fingerprint(equivalent_candidates, probes).order
            for equivalent_candidates in kernel_mixture.kernels
        ]
        combined_order_name = " or ".join(dict.fromkeys(filter(None, order_names))) if all(order_names) else None
        fingerprint = replace(common_properties.make_fingerprint(best_fits, probes), order=combined_order_name)
    elif dense_sample.is_explained(probes):
        fingerprint = common_properties.make_fingerprint(best_fits, probes)
    else:
        best_fits = format_matches
        fingerprint = _infer_wide_accumulator(probes, dense_sample)
    operand_fingerprint = common_properties.make_operand_fingerprint(format_matches, probes)
    if operand_fingerprint.operands and not (exact_matches or kernel_mixture):
        fingerprint = replace(
            fingerprint, operands=operand_fingerprint.operands, operand_rounding=operand_fingerprint.operand_rounding
        )
    flush = None
    if underflow_output is not None:
        flush = common_properties.get_common_value(
            best_fits, lambda candidate: _provider_flushes_subnormals(candidate, probes, underflow_output)
        )
    return replace(fingerprint, flush=flush, order=fingerprint.order or (order.description if order else None)), emulate


def _infer_wide_accumulator(probes: ProbeSet, dense_sample: _ProbeSample) -> Fingerprint:
    """Return a fingerprint with only a float32 accumulator if the results establish one, or else an empty one.

    They do if `probes` has a 16-bit dtype, all best fits of `dense_sample` accumulate in float32 or float64, and the
    smallest residual is at most `CLOSE_MATCH_FRACTION`.
    """
    is_wide = all(
        candidate.arithmetic_model.accumulator in ("float32", "float64") for candidate in dense_sample.list_best_fits()
    )
    is_established = probes.dtype.itemsize == 2 and is_wide and dense_sample.min_residual <= CLOSE_MATCH_FRACTION
    return Fingerprint(accumulator="float32" if is_established else None)


def _reduce_to_first_term(probes: ProbeSet, case: Case) -> Case:
    """Return the single-term probe `case` without its zero terms, which is far quicker to emulate.

    A mean depends on the number of terms, so ReduceMean is returned unchanged.
    """
    if probes.op == "ReduceMean":
        return case
    x, w = case.inputs["x"], case.inputs.get("w")
    if probes.op == "Conv" and w is not None:
        return replace(case, inputs={"x": x[:, :1, :1, :1], "w": w[:, :1, :1, :1]})
    return replace(case, inputs={"x": x[:, :1]} | ({} if w is None else {"w": w[:1]}))


def _run_single_term_probe(probes: ProbeSet, case: Case, run_probe: ProbeRunner) -> _ProbeSample | None:
    """Run the single-term probe `case`, and return a sample of its output, or None if the provider fails."""
    output = run_probe(case)
    return None if output is None else _ProbeSample(_reduce_to_first_term(probes, case), output, _SINGLE_TERM_ROW_COUNT)


@cache
def _get_reduced_underflow_probe(probes: ProbeSet) -> Case:
    """Return the underflow probe, reduced to its one nonzero term."""
    return _reduce_to_first_term(probes, probes.build_underflow_probe())


def _emulate_underflow_probe(candidate: Candidate, probes: ProbeSet) -> Array:
    """Return the output of `candidate` on the underflow probe, in float64."""
    return widen_array(candidate.with_order(candidates.SEQUENTIAL).emulate_output(_get_reduced_underflow_probe(probes)))


def _filter_by_underflow(
    remaining_candidates: Sequence[Candidate], probes: ProbeSet, underflow_output: Array | None
) -> list[Candidate]:
    """Return the candidates whose results on the underflow probe are zero exactly where `underflow_output` is.

    This distinguishes tf32 from float16. A zero of the provider also matches a candidate's subnormal result, which it
    may have flushed, and terms that are subnormal in float32 are ignored. The list is empty if `underflow_output` is
    None.
    """
    if underflow_output is None:
        return []
    actual, matching_candidates = widen_array(underflow_output), []
    terms = widen_array(_get_reduced_underflow_probe(probes).inputs["x"]).reshape(ROW_COUNT, -1)[:, 0]
    # Libraries differ on terms that are subnormal in float32, so those are ignored.
    is_subnormal = (terms < FORMATS["float32"].min_normal).reshape(-1, *[1] * (underflow_output.ndim - 1))
    for candidate in remaining_candidates:
        result = _emulate_underflow_probe(candidate, probes)
        is_flushed = (actual == 0) & (result < common_properties.get_min_normal(candidate, probes))
        if np.all(((actual == 0) == (result == 0)) | is_flushed | is_subnormal):
            matching_candidates.append(candidate)
    return matching_candidates


def _filter_by_operand_range(
    remaining_candidates: Sequence[Candidate], probes: ProbeSet, run_probe: ProbeRunner
) -> list[Candidate]:
    """Return the candidates that agree with the provider on whether an operand below float16's range becomes zero.

    This runs one more probe. The list is empty if `probes` has no operand range probe, or if `run_probe` fails.
    """
    if not probes.has_operand_range_probe:
        return []
    case = probes.build_operand_range_probe()
    output = run_probe(case)
    if output is None:
        return []
    first_term = select_rows(_reduce_to_first_term(probes, case), slice(1))
    return [
        candidate for candidate in remaining_candidates if candidate.emulate_output(first_term).any() == output.any()
    ]


def _provider_flushes_subnormals(candidate: Candidate, probes: ProbeSet, underflow_output: Array) -> bool:
    """Return True if the provider's `underflow_output` has a zero where `candidate` computes a nonzero result."""
    return bool(np.any((widen_array(underflow_output) == 0) & (_emulate_underflow_probe(candidate, probes) != 0)))


def _measure_summation_order(probes: ProbeSet, run_probe: ProbeRunner) -> SummationOrder | None:
    """Measure the provider's summation tree, and return it, or None if the results fit no tree or `run_probe` fails.

    Each probe puts a large value and its negative at a pair of terms. They absorb the small terms added before they
    cancel, so the result gives the size of the smallest partial sum with both. The first of `probes.mask_scales` that
    gives a tree is used.
    """
    for scale in probes.mask_scales:
        counts = []
        for case in probes.build_mask_probes(scale):
            output = run_probe(case)
            if output is None:
                return None
            divisor = probes.term_count if probes.op == "ReduceMean" else 1
            counts.append(widen_array(output).reshape(ROW_COUNT, -1)[:, 0] * divisor / scale.small)
        # The counts are rounded, since a device may widen a result with a stray last bit.
        subtree_sizes = probes.term_count - np.concatenate(counts).round(2)
        if order := summation_tree.reconstruct_order(probes.term_pairs, subtree_sizes, probes.term_count):
            return order
    return None


def _identify_formula(
    probes: ProbeSet, run_probe: ProbeRunner, dense_sample: _ProbeSample
) -> tuple[Fingerprint, Emulator]:
    """Identify the arithmetic of an op that does more than sum; return the fingerprint and the best fit's emulator.

    There are too many candidates to try them all, so each of `_SEARCH_ROUND_COUNT` rounds optimizes in turn the input
    rounding, the arithmetic model and order, and the algorithm variant and kernel flags. If no candidate explains the
    error, at most the operands and the accumulator are identified.
    """
    measured_order = _measure_summation_order(probes.summation_probes, run_probe)
    orders = [*candidates.list_candidate_orders(probes.term_count), *([measured_order] if measured_order else [])]
    variant_names = [
        None,
        *(variant.name for variant in OPS[probes.op].variants if variant.verdict is not Verdict.WRONG),
    ]
    switches = [
        enabled_switches
        for count in range(4)
        for enabled_switches in combinations(("fma", "reciprocal", "exp2"), count)
    ]
    best = Candidate(ArithmeticModel(accumulator="float32"))
    for _ in range(_SEARCH_ROUND_COUNT):
        best = dense_sample.find_best_candidate(
            replace(best, input_narrowing=input_narrowing)
            for input_narrowing in candidates.list_input_narrowings(probes)
        )
        model_order_pairs = product(candidates.generate_internal_models(), orders)
        best = dense_sample.find_best_candidate(
            replace(best, arithmetic_model=arithmetic_model).with_order(order)
            for arithmetic_model, order in model_order_pairs
        )
        base_config = replace(best.kernel_config, fma=False, reciprocal=False, exp2=False)
        choices = product(variant_names, switches)
        best = dense_sample.find_best_candidate(
            replace(best, variant_name=variant_name, kernel_config=enable_switches(base_config, enabled_switches))
            for variant_name, enabled_switches in choices
        )
    best_fits = dense_sample.list_best_fits()
    if dense_sample.is_explained(probes):
        return common_properties.make_fingerprint(best_fits, probes), best_fits[0].emulate_output
    operand_fingerprint = common_properties.make_operand_fingerprint(
        best_fits if dense_sample.min_residual <= _FLOAT32_NOISE else [], probes
    )
    accumulator = _infer_wide_accumulator(probes, dense_sample).accumulator
    return replace(operand_fingerprint, accumulator=accumulator), best_fits[0].emulate_output
