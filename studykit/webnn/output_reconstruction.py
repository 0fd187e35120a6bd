"""Reconstruct a device's output from the one failing element that a report describes, as a case to judge."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic import ArithmeticModel
from ..bounds.comparison import compare_output
from ..bounds.expectation import Observation
from ..bounds.oracle import Oracle
from ..case import Case
from ..formats import Array, compute_abs_difference, is_float, round_to_dtype, widen_array
from ..verdict import CaseJudge
from ..verdicts import FLAGGED
from .pass_criterion import compute_wpt_distances, find_first_failure
from .replay import EmulatedRun, SubtestEmulator
from .report import ReportedFailure
from .subtest import TranslatedSubtest


@dataclass(frozen=True)
class ReconstructedOutput:
    """A device's output as reconstructed from a reported failure."""

    case: Case | None  # with the outputs as `recorded`; None if the vectors hold no such element
    matching_emulation: EmulatedRun | None  # the emulation that gave them, if one gives exactly the reported failure
    correct_distance_range: tuple[float, float]  # the minimum and maximum distance of the correct emulations


def reconstruct_output(
    failure: ReportedFailure, subtest: TranslatedSubtest, arithmetic_model: ArithmeticModel, is_precision_known: bool
) -> ReconstructedOutput:
    """Return the outputs of an emulation that reproduces `failure` exactly, or else only the one failing element.

    Correct emulations are tried first. Those with an intermediate overflow, then faults, are tried only if the single
    element is flagged or not found. `arithmetic_model` limits the emulations only if `is_precision_known`, which says
    that the user specified the device's precision. The result's `case` is None if nothing matches.
    """
    emulator = SubtestEmulator(subtest, arithmetic_model if is_precision_known else None)
    emulations = list(emulator.emulate_correct_variants())
    correct_emulations = [emulation for emulation in emulations if not emulation.is_corrupted]
    corrupted_emulations = [emulation for emulation in emulations if emulation.is_corrupted]
    max_distances = [find_first_failure(subtest, emulation.outputs).max_distance for emulation in correct_emulations]
    distance_range = min(max_distances, default=0.0), max(max_distances, default=0.0)

    def find_matching_output(candidates: Iterable[EmulatedRun]) -> ReconstructedOutput | None:
        """Return the reconstruction from the first of `candidates` that reproduces `failure`, or None."""
        for candidate in candidates:
            if _reproduces_failure(failure, subtest, candidate.outputs):
                case = replace(subtest.case, recorded_outputs=candidate.outputs)
                return ReconstructedOutput(case, candidate, distance_range)
        return None

    if exact_match := find_matching_output(correct_emulations):
        return exact_match
    single_element_case = _make_single_element_case(failure, subtest, emulator.oracles[-1])
    # If rounding explains the element, a fault that matches this single small distance would do so by chance.
    if single_element_case and single_element_case.recorded_outputs:
        judgement = CaseJudge(single_element_case)(single_element_case.recorded_outputs, arithmetic_model)
        if judgement.verdict not in FLAGGED:
            return ReconstructedOutput(single_element_case, None, distance_range)
    return (
        find_matching_output(corrupted_emulations)
        or find_matching_output(emulator.emulate_faults())
        or ReconstructedOutput(single_element_case, None, distance_range)
    )


def _reproduces_failure(failure: ReportedFailure, subtest: TranslatedSubtest, outputs: Sequence[Array]) -> bool:
    """Return True if `outputs` fail `subtest` with the distance and values that `failure` reports.

    Reports print values with arbitrary precision, so they are compared in the output's dtype.
    """
    result = find_first_failure(subtest, outputs, failure.tolerance)
    dtype = outputs[0].dtype
    pairs = (failure.actual, result.actual), (failure.expected, result.expected)
    value_matches = (
        compute_wpt_distances(*round_to_dtype([[emulated_value], [reported_value]], dtype))[0] == 0
        for reported_value, emulated_value in pairs
        if reported_value is not None
    )
    return result.distance is not None and failure.distance in (None, result.distance) and all(value_matches)


def _make_single_element_case(failure: ReportedFailure, subtest: TranslatedSubtest, oracle: Oracle) -> Case | None:
    """Return the case of `subtest` with one observed output element, which has the value that `failure` reports.

    Among the elements that fit the report, it is the one with the smallest error relative to its bound, or if none is
    within its bound, the smallest absolute error. Return None if none fits or the oracle lacks a reference.
    """
    best = None
    expectations = zip(oracle.widest_bounds, subtest.expected_outputs, strict=False)
    for output_index, (expected, (expected_values, _, _)) in enumerate(expectations):
        for values, is_candidate in _generate_candidate_outputs(failure, expected_values):
            full_output = np.array(round_to_dtype(expected.exact, expected.dtype))
            full_output.flat[: values.size] = values
            comparison = compare_output(Observation(full_output), expected)
            ratios = comparison.error_ratio[: values.size]
            errors = compute_abs_difference(comparison.actual, comparison.exact)[: values.size]
            # Prefer the smallest error ratio within the budget, and otherwise the smallest absolute error.
            for index in np.flatnonzero(is_candidate):
                rank = (0, ratios[index]) if ratios[index] <= 1 else (1, errors[index])
                if best is None or rank < best[0]:
                    best = rank, output_index, index, full_output
    if best is None or oracle.missing_references:
        return None
    _, output_index, index, full_output = best
    recorded = [round_to_dtype(expectation.exact, expectation.dtype) for expectation in oracle.baseline_bounds]
    observed = [np.zeros(expectation.shape, bool) for expectation in oracle.baseline_bounds]
    recorded[output_index] = full_output
    observed[output_index].flat[index] = True
    return replace(subtest.case, recorded_outputs=recorded, known_output_masks=observed, selected=True)


def _generate_candidate_outputs(failure: ReportedFailure, expected: Array) -> Iterator[tuple[Array, Array]]:
    """Yield (the device's value for each element of `expected` if it were the failing one, a mask of those that fit).

    There is one pair if `failure` reports the actual value, and otherwise two: its ULP distance below and above.
    """
    is_candidate = np.ones(expected.size, bool)
    if failure.expected is not None:
        reported_expected = round_to_dtype(np.full(expected.size, failure.expected), expected.dtype)
        is_candidate = compute_wpt_distances(expected, reported_expected) == 0
    if failure.actual is not None:
        values = round_to_dtype(np.full(expected.size, failure.actual), expected.dtype)
        has_reported_distance = compute_wpt_distances(values, expected) == failure.distance
        yield values, is_candidate & (has_reported_distance | (failure.expected is not None))
        return
    assert failure.distance is not None
    for steps in -failure.distance, failure.distance:
        values = _offset_by_ulps(expected, steps)
        has_reported_distance = compute_wpt_distances(values, expected) == failure.distance
        yield values, is_candidate & (has_reported_distance | np.isnan(widen_array(values) * 1.0))


def _offset_by_ulps(values: Array, steps: float) -> Array:
    """Return `values` moved by `steps` representable values, as WPT counts them. Beyond an infinity is NaN."""
    if not is_float(values.dtype):
        return (values.astype(np.float64) + steps).astype(np.int64).astype(values.dtype)
    unsigned_dtype = np.dtype(f"u{values.itemsize}")
    sign_bit = 2 ** (8 * values.itemsize - 1)
    bits = np.ascontiguousarray(values).view(unsigned_dtype).astype(np.float64)
    ordinals = np.where(bits >= sign_bit, sign_bit - bits, bits) + steps
    magnitudes = np.fmin(np.abs(ordinals), sign_bit - 1)
    return np.where(ordinals < 0, magnitudes + sign_bit, magnitudes).astype(unsigned_dtype).view(values.dtype)
