"""The largest errors of correct runs in one output of a user's graph. They depend on the case, never on a result.

The variance model overestimates real errors by a factor that differs between graphs. So the graph is emulated, and the
model says only how the error varies between elements.
"""

import math
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from ..arithmetic.real_kernels import KernelStyle
from ..bounds.comparison import compare_output
from ..bounds.expectation import Expectation, Observation
from ..bounds.kernel_algorithms import SEQUENTIAL_STYLE, list_usual_kernels
from ..bounds.kernel_errors import KernelErrors, sample_kernel_errors
from ..bounds.oracle import Oracle
from ..formats import Array, is_float, round_to_dtype
from ..graph.slicing import find_window_around
from ..verdict import CaseJudge
from .binade_bounds import ErrorBoundByBinade, compute_binade_bounds
from .error_profile import MIN_INDEPENDENT_COUNT, ErrorProfile, find_usable_elements, summarize_kernel_errors
from .fit_target import FitTarget

_WINDOW_SIZE = 2**12  # the elements of a shallow graph's output that are emulated
_MAX_EMULATED_PRODUCT_WORK = 2**20  # terms; a larger product gets a random error of the same size, which is faster
# A model's nodes average out their kernels' differences. These styles are calibrated in benchmarks/model_tolerances.py.
_CPU_MODEL_STYLE, _DEVICE_MODEL_STYLE = KernelStyle(block_length=192), KernelStyle(block_length=0)
_TARGET_INDEPENDENT_COUNT = 2 * MIN_INDEPENDENT_COUNT  # a model is emulated again until its errors are that many
_MAX_LARGE_MODEL_PASSES, _MAX_SMALL_MODEL_PASSES = 3, 16
_ELEMENT_MARGIN = 1.25  # for a runtime whose kernels are less accurate than the emulated ones
_MIN_RMS_MARGIN = 2.0  # for that, and for other inputs of the same kind

_model_profiles: WeakKeyDictionary[Oracle, list[ErrorProfile | None]] = WeakKeyDictionary()


def compute_output_bounds(
    oracle: Oracle, output_index: int, reference: Array | None = None, element_count: int = 0
) -> ErrorBoundByBinade | None:
    """Return the error bounds of the output `output_index` of `oracle`, or None if no element is usable.

    `reference` and `element_count` are as in `compute_binade_bounds`.
    """
    expected = oracle.baseline_bounds[output_index]
    rounded_output = Observation(round_to_dtype(expected.exact, expected.dtype))
    profile = _get_profile(oracle, output_index) if is_float(expected.dtype) and expected.exact.size else None
    if not profile:
        return compute_binade_bounds(compare_output(rounded_output, expected), reference, element_count)
    target = FitTarget(element_count=element_count or expected.exact.size)
    error_squares = _compute_allowed_error_squares(oracle, expected, profile, target)
    if not oracle.graph_statistics.has_step_functions:  # an emulation may cross no step where a run does
        expected = _calibrate_expectation(oracle, expected, profile, target)
    bounds = compute_binade_bounds(compare_output(rounded_output, expected), reference, element_count)
    return bounds and replace(bounds, allowed_error_squares=error_squares)


def _calibrate_expectation(
    oracle: Oracle, expected: Expectation, profile: ErrorProfile, target: FitTarget
) -> Expectation:
    """Return `expected` with the bound that errors like those of `profile` exceed no more often than `target` allows."""
    variance = _smooth_variance(expected) if oracle.uses_sampled_bounds else expected.variance
    score = _ELEMENT_MARGIN * profile.compute_score_quantile(target.element_probability)
    bound = score * np.sqrt(variance)
    if not profile.exceeds_bound and not oracle.uses_sampled_bounds:
        bound = np.minimum(bound, expected.bound)
    bound = np.where((variance > 0) & (variance < np.inf) & (expected.bound < np.inf), bound, expected.bound)
    return replace(expected, bound=bound, variance=bound * bound)


def _compute_allowed_error_squares(
    oracle: Oracle, expected: Expectation, profile: ErrorProfile, target: FitTarget
) -> float:
    """Return the limit on the sum of the squared errors of the output `expected`, whose emulation has `profile`."""
    usable_mask = find_usable_elements(expected)
    modelled_squares = float(expected.variance[usable_mask].sum())
    calibration = profile.internal_squares / profile.modelled_squares if profile.modelled_squares else 1.0
    if oracle.uses_sampled_bounds:  # a run that errs more than the sampled noise is flagged
        calibration = min(calibration, 1.0)
    if profile.independent_count < MIN_INDEPENDENT_COUNT or oracle.graph_statistics.has_step_functions:
        calibration = max(calibration, 1 / _MIN_RMS_MARGIN**2)
    variance_ratio = target.compute_variance_ratio(min(expected.effective_sample_size, target.max_elements))
    internal_squares = max(_MIN_RMS_MARGIN**2, _ELEMENT_MARGIN**2 * variance_ratio) * calibration * modelled_squares
    result_squares = float(np.square(expected.exact[usable_mask]).sum())
    rounding_squares = (
        profile.rounding_squares * result_squares / profile.result_squares if profile.result_squares else 0
    )
    return internal_squares + max(target.rounding_variance_ratio, _MIN_RMS_MARGIN) * rounding_squares


def _smooth_variance(expected: Expectation) -> Array:
    """Return the variance of `expected`, averaged over each binade of its results.

    A sampled variance is noisy, and a tolerance above its largest values would count the errors' tail twice.
    """
    usable_mask = find_usable_elements(expected)
    exponents = np.frexp(np.where(usable_mask, expected.exact, 0))[1]
    binades = (exponents - exponents.min()).ravel()
    totals = np.bincount(binades, np.where(usable_mask, expected.variance, 0).ravel())
    means = totals / np.maximum(np.bincount(binades, usable_mask.ravel()), 1)
    return np.where(usable_mask & (expected.variance > 0), means[binades].reshape(expected.shape), expected.variance)


def _get_profile(oracle: Oracle, output_index: int) -> ErrorProfile | None:
    """Return the profile of emulated errors in an output of `oracle`, relative to its baseline; None if none is usable.

    A model is emulated whole, and any other graph around the element with the largest variance.
    """
    if oracle.uses_sampled_bounds:
        if oracle not in _model_profiles:
            _model_profiles[oracle] = _emulate_model(oracle)
        return _model_profiles[oracle][output_index]
    expected = oracle.baseline_bounds[output_index]
    if expected.exact.size > _WINDOW_SIZE:
        index = int(np.nan_to_num(expected.variance, posinf=0).argmax())
        oracle = oracle.get_tile_oracle(output_index, find_window_around(index, expected.shape, _WINDOW_SIZE))
        output_index = 0
    kernels = list_usual_kernels(oracle, SEQUENTIAL_STYLE)  # one kernel decides, and it may have any order
    precision_check = CaseJudge(oracle.case).has_acceptable_precision
    errors = sample_kernel_errors(oracle, kernels, precision_check, _MAX_EMULATED_PRODUCT_WORK, uses_baseline=True)
    return summarize_kernel_errors(errors[output_index]) if errors else None


def _emulate_model(oracle: Oracle) -> list[ErrorProfile | None]:
    """Return the profile of each output of `oracle`, whose bounds are sampled, from one emulation or several."""
    kernels = list_usual_kernels(oracle, _CPU_MODEL_STYLE if oracle.arithmetic_model.is_cpu else _DEVICE_MODEL_STYLE)
    counts = [max(min(expected.effective_sample_size, expected.exact.size), 1) for expected in oracle.baseline_bounds]
    max_pass_count = _MAX_LARGE_MODEL_PASSES if oracle.exceeds_work_limit else _MAX_SMALL_MODEL_PASSES
    pass_count = min(math.ceil(_TARGET_INDEPENDENT_COUNT / min(counts)), max_pass_count)
    if oracle.exceeds_work_limit:
        kernels = kernels[:1]
    repeated_kernels = kernels * math.ceil(pass_count / len(kernels))
    all_errors = sample_kernel_errors(oracle, repeated_kernels, lambda *_: True, 0, uses_baseline=True)
    return list(map(_summarize_passes, all_errors)) or [None] * len(counts)


def _summarize_passes(errors: KernelErrors) -> ErrorProfile | None:
    """Return the profile of the emulations `errors` of a model, each of which is an independent sample."""
    if not is_float(errors.expected.dtype) or not errors.expected.exact.size:
        return None
    profile = summarize_kernel_errors(
        replace(errors, expected=replace(errors.expected, variance=_smooth_variance(errors.expected)))
    )
    usable_mask = find_usable_elements(errors.expected)
    squares = [
        np.square(np.nan_to_num(pass_errors[usable_mask], posinf=0)).sum() for pass_errors in errors.internal_errors
    ]
    independent_count = min(profile.independent_count * len(squares), profile.score_count)
    return replace(profile, independent_count=independent_count, internal_squares=float(np.mean(squares)))
