"""Find structure in an error of acceptable size: a pattern that rounding does not give.

Cheap screens on the output's own errors come first. Only what passes them is confirmed against a model of the
legitimate errors, on a window of the output.
"""

import math
from dataclasses import replace

import numpy as np

from ..bounds.accepted_algorithms import compare_with_bounds, make_assumptions
from ..bounds.algorithm_catalogue import AcceptedAlgorithm
from ..bounds.comparison import INEXACT, Comparison
from ..bounds.noise_model import NoiseModel
from ..bounds.oracle import BoundAssumptions, Oracle, Variant
from ..bounds.thresholds import BIASED_RMS
from ..errors import InputError
from ..formats import is_float
from ..graph import EvaluationOptions
from ..graph.slicing import find_window_around
from ..ops import MissingFormulaError
from ..verdicts import Verdict
from . import correlation, outliers
from .context import DiagnosisContext
from .explanation import Explanation
from .fault_directions import generate_directions
from .fault_match import leaves_only_rounding
from .narrow_arithmetic import get_unfused_model
from .residual import MIN_FIT_SIZE, Residual
from .thresholds import DIAGNOSIS_TILE_SIZE, MAX_UNEXPLAINED_FRACTION, SIMILARITY_FACTOR
from .window_coordinates import to_output_coordinates

_MAX_WINDOW_SIZE = 2**17  # elements; enough for 32 rows of a language model, whose shared errors then average out
_WINDOW_WORK = 2**25  # products; the window of a larger case shrinks until an evaluation takes some milliseconds
_MAX_MODEL_WORK = 2**28  # of a model, which cannot be sliced; the tests evaluate it up to 200 times
# A fault that adds less than this fraction to the squared error of correct rounding is lost in the output's last bit.
_MIN_EXCESS_ENERGY = 0.03
_MAX_MODEL_OUTPUT_SIZE = 2**19  # elements; the samples of its error then take under 200 MB
_MIN_EXPLAINED_FRACTION = 1 / 4  # a smaller fault cannot have taken an output beyond its budget
_MIN_LARGE_ERROR_COUNT = 4  # the size of the smallest group that is tested


def measure_suspicion(comparison: Comparison) -> float:
    """Return by how many deviations the most suspect element or group of `comparison` stands out; 0 if none does."""
    if not _can_have_structure(comparison):
        return 0.0
    return _find_most_suspect(Residual.from_comparison(comparison))[0]


def can_test_structure(oracle: Oracle) -> bool:
    """Return False for a model that is too large for the structure tests. Other cases are tested on a window."""
    output_size = max((expectation.exact.size for expectation in oracle.baseline_bounds), default=0)
    is_small = oracle.evaluation_work <= _MAX_MODEL_WORK and output_size <= _MAX_MODEL_OUTPUT_SIZE
    return is_small or not oracle.uses_sampled_bounds


def diagnose_structure(context: DiagnosisContext, algorithm: AcceptedAlgorithm) -> Explanation | None:
    """Return the structure in the error of an output that `algorithm` admits, or None if it has none.

    None is also the result for integers, for fewer than MIN_FIT_SIZE results, for elements that were selected for their
    large errors, and for a model that is too large.
    """
    if not _can_have_structure(context.comparison) or not can_test_structure(context.oracle):
        return None
    if any(
        variant.changes_exact_result and variant.name == algorithm.name for variant in context.oracle.algorithm_variants
    ):
        return None  # each element may follow another reading of ONNX, which the noise model does not
    residual = Residual.from_comparison(context.comparison)
    suspicion, suspect_index = _find_most_suspect(residual)
    if not suspicion and not _has_excess_error(residual):
        return None
    window = _choose_window(context, suspect_index)
    window_context = context.slice_to_window(window) if window else context
    if window:
        residual = Residual.from_comparison(window_context.comparison)
    try:
        explanation = _run_tests(window_context, residual, algorithm)
    except (InputError, MissingFormulaError):  # a sampled error has made a shape or an index invalid
        return None
    return to_output_coordinates(explanation, window) if explanation and window else explanation


def diagnose_fault_in_noise(context: DiagnosisContext) -> Explanation | None:
    """Return a fault that correlates with the error of a flagged output and leaves only rounding, or None.

    The rounding that remains may be larger than the fault, as in a graph of 16-bit tensors. For an assertion it may
    also be that of unfused steps, which the user has yet to declare.
    """
    contexts = [context]
    if unfused_model := get_unfused_model(context.oracle):
        contexts.append(replace(context, oracle=context.oracle.with_arithmetic_model(unfused_model)))
    for suspect in _screen_faults(context):
        fault = suspect.fault
        if not fault or fault.verdict is not Verdict.WRONG or suspect.explained_fraction < _MIN_EXPLAINED_FRACTION:
            continue
        if leaves_only_rounding(context, fault) or any(_needs_fault(other, fault) for other in contexts[1:]):
            return suspect.explanation
    return None


def _needs_fault(context: DiagnosisContext, fault: Variant) -> bool:
    """Return True if the budget of the oracle in `context` admits the output with `fault`, and not without it."""
    comparison = compare_with_bounds(context.oracle, context.output_index, context.comparison.observed).comparison
    return not comparison.is_within_bound and leaves_only_rounding(context, fault)


def diagnose_dominant_direction(context: DiagnosisContext) -> Explanation | None:
    """Return the fault whose direction accounts for most of the error of a flagged output, or None."""
    is_near_budget = (
        context.comparison.max_error_ratio <= SIMILARITY_FACTOR
    )  # as a truncating store leaves every result
    for suspect in _screen_faults(context):
        is_dominant = suspect.explained_fraction >= 1 - MAX_UNEXPLAINED_FRACTION
        if is_dominant and (suspect.explanation.verdict is Verdict.WRONG or is_near_budget):
            return suspect.explanation
    return None


def resembles_fault(context: DiagnosisContext) -> bool:
    """Return True if some fault correlates with the error and accounts for a good part of it, proved or not."""
    return any(suspect.explained_fraction >= _MIN_EXPLAINED_FRACTION for suspect in _screen_faults(context))


def _screen_faults(context: DiagnosisContext) -> list[correlation.Correlation]:
    """Return the faults that pass the screen, the best first. A parameter is none: most errors resemble its change."""
    comparison = context.comparison
    if not context.is_float or comparison.sample_count < MIN_FIT_SIZE or not can_test_structure(context.oracle):
        return []
    window = _choose_window(context, comparison.worst_index, 4 * DIAGNOSIS_TILE_SIZE)
    window_context = context.slice_to_window(window) if window else context
    residual = Residual.from_comparison(window_context.comparison)
    suspects = correlation.screen_directions(residual, generate_directions(window_context, residual))
    return [suspect for suspect in suspects if suspect.fault]


def _can_have_structure(comparison: Comparison) -> bool:
    """Return True if `comparison` has enough float errors, and some of them exceed what is always allowed."""
    observed = comparison.observed
    if not is_float(comparison.expected.dtype) or observed.has_selection_bias or not comparison.has_flag(INEXACT):
        return False
    if comparison.sample_count < MIN_FIT_SIZE:
        return False
    if comparison.expected.has_narrow_rounding:
        return True
    return bool(np.count_nonzero(np.abs(comparison.z) > BIASED_RMS) >= _MIN_LARGE_ERROR_COUNT)


def _has_excess_error(residual: Residual) -> bool:
    """Return True if narrow roundings are allowed, and the error is clearly above that of correct rounding."""
    if not residual.comparison.expected.has_narrow_rounding:
        return False
    energy, rounding_energy = (
        error**2 @ residual.weights for error in (residual.error, residual.correct_rounding_error)
    )
    return bool(energy > (1 + _MIN_EXCESS_ENERGY) * rounding_energy)


def _find_most_suspect(residual: Residual) -> tuple[float, int]:
    """Return the deviations of the most suspect element or group, and the flat index of its largest error."""
    magnitudes = np.abs(residual.error) * np.sqrt(residual.weights)
    worst_index = int(magnitudes.argmax())
    suspects = [(0.0, worst_index)]
    if outliers.screen_elements(residual).size:
        suspects.append((float(magnitudes[worst_index]), worst_index))
    for group in outliers.screen_group_errors(residual):
        suspects.append((float(np.linalg.norm(magnitudes[group.mask])), int((magnitudes * group.mask).argmax())))
    for group_sum in correlation.screen_groups(residual):
        suspects.append((group_sum.explanation.deviations, int((magnitudes * (group_sum.weights != 0)).argmax())))
    return max(suspects)


def _choose_window(context: DiagnosisContext, index: int, max_size: int = _MAX_WINDOW_SIZE) -> tuple[range, ...] | None:
    """Return the window around the flat `index` on which the tests run, or None for the whole output.

    A model is not sliced, since any of its results needs most of the graph.
    """
    shape, element_count = context.values.shape, context.values.size
    affordable_size = element_count * _WINDOW_WORK // max(context.oracle.evaluation_work, 1)
    size = min(max(affordable_size, DIAGNOSIS_TILE_SIZE), max_size)
    if element_count <= 2 * size or context.oracle.uses_sampled_bounds:
        return None
    window = find_window_around(index, shape, size)
    return window if math.prod(map(len, window)) < element_count else None


def _run_tests(context: DiagnosisContext, residual: Residual, algorithm: AcceptedAlgorithm) -> Explanation | None:
    """Return the most informative structure that is confirmed: a fault, a noisy group, an outlier or a group's mean."""
    noise = NoiseModel(
        context.oracle, context.output_index, context.comparison.expected, _narrow_assumptions(context, algorithm)
    )
    directions = generate_directions(context, residual) if _has_excess_error(residual) else ()
    for suspect in correlation.screen_directions(residual, directions):
        if explanation := correlation.confirm_correlation(suspect, residual, noise):
            return explanation
    outlier = outliers.confirm_outliers(outliers.screen_elements(residual), residual, noise)
    if outlier and outlier.count == 1:
        return outlier
    for group in outliers.screen_group_errors(residual):
        if noisy_group := outliers.confirm_noisy_group(group, residual, noise):
            return noisy_group
    for suspect in correlation.screen_groups(residual):
        if explanation := correlation.confirm_correlation(suspect, residual, noise):
            return explanation
    return outlier


def _narrow_assumptions(context: DiagnosisContext, algorithm: AcceptedAlgorithm) -> BoundAssumptions:
    """Return the assumptions of `algorithm`, with only its own variant if it is named after one."""
    assumptions = make_assumptions(algorithm, context.oracle)
    if any(variant.name == algorithm.name for variant in context.oracle.accepted_variants):
        return replace(assumptions, options=EvaluationOptions(algorithm.name))
    return assumptions
