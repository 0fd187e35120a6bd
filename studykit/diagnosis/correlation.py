"""Test whether an error correlates with a fault's direction, or has a mean or a factor in one group of elements.

Every test is a weighted sum T of the errors. Correct kernels give it a systematic part, which is subtracted, and a
random part, whose deviation is estimated from the output's own errors. docs/method.md derives the threshold.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from ..bounds.noise_model import (
    ALL_SITES,
    SAMPLE_COUNT,
    NoiseModel,
    compute_small_sample_margin,
    count_independent_errors,
)
from ..bounds.oracle import Variant
from ..formats import Array
from ..verdicts import Verdict
from .explanation import Explanation
from .fault_directions import FaultDirection
from .parameters import FormulaParameter, ParameterKind
from .possible_sites import is_possible_result, select_possible_sites
from .reproduced_fault import is_reproduced_by_fault
from .residual import Region, Residual
from .thresholds import STRUCTURE_FALSE_ALARM_RATE

_SCREENING_DEVIATIONS = 5.0  # no threshold is lower, so a smaller T needs no evaluation of the noise model
# If the sampled variance of T exceeds that of independent errors by this factor, its elements share errors.
# SAMPLE_COUNT samples of independent errors reach it once in 5,000 times.
_SHARED_VARIANCE_RATIO = 2.0
_FAULT_COEFFICIENTS = (2 / 3, 3 / 2)  # the error must hold a fault's change about once, not a small part of it
_MAX_ELEMENT_DEVIATIONS = 2.0  # about the largest error that rounding gives one element
_TIE_FACTOR = 0.95  # directions that explain this fraction of what the best does are tied; their order decides


class GroupPattern(Enum):
    """What the errors in a group have in common."""

    OFFSET = "offset"
    FACTOR = "factor"


@dataclass(frozen=True)
class CorrelatedError(Explanation):
    """The error contains the change that `cause` makes, which rounding error does not."""

    cause: Variant | FormulaParameter
    coefficient: float  # of the change; for a parameter, the fitted difference from its true value
    deviations: float  # the test statistic
    explained_fraction: float  # of the weighted squared error

    @property
    def verdict(self) -> Verdict:
        """The verdict on a provider that has the fault; `wrong` for a parameter."""
        return self.cause.verdict if isinstance(self.cause, Variant) else Verdict.WRONG

    @property
    def mechanism(self) -> str:
        """The fault's name; "attribute" or "scale" for a parameter."""
        if isinstance(self.cause, Variant):
            return self.cause.name
        return "attribute" if self.attribute else "scale"

    @property
    def attribute(self) -> str | None:
        """The name of the attribute that the cause changes, or None."""
        if isinstance(self.cause, Variant):
            override = self.cause.options.attribute_override
            return override.attribute if override else None
        return self.cause.name if self.cause.kind is ParameterKind.ATTRIBUTE else None


@dataclass(frozen=True)
class GroupError(Explanation):
    """The errors in `region` share an offset or a factor that rounding does not give."""

    VERDICT = Verdict.WRONG
    MECHANISM = "structure"
    region: Region
    pattern: GroupPattern
    coefficient: float  # the offset, or the factor less 1
    deviations: float


@dataclass(frozen=True)
class Correlation:
    """A weighted sum of the errors that stands out of their own spread, and what it would show."""

    change: Array  # the pattern that is tested
    weights: Array
    test_count: int  # the number of sums among which it was found
    explained_fraction: float
    explanation: CorrelatedError | GroupError

    @property
    def fault(self) -> Variant | None:
        """The fault that is tested, or None for a parameter or a group."""
        cause = self.explanation.cause if isinstance(self.explanation, CorrelatedError) else None
        return cause if isinstance(cause, Variant) else None


def screen_directions(residual: Residual, directions: Iterable[FaultDirection]) -> list[Correlation]:
    """Return the correlations with `directions` that pass the screen, from the one that explains most of the error."""
    candidates = [_measure_correlation(residual, direction) for direction in directions if direction.change.any()]
    correlations = [replace(candidate, test_count=len(candidates)) for candidate in candidates if candidate]
    tied_fraction = _TIE_FACTOR * max((candidate.explained_fraction for candidate in correlations), default=0)
    return sorted(correlations, key=lambda candidate: -min(candidate.explained_fraction, tied_fraction))


def _measure_correlation(residual: Residual, direction: FaultDirection) -> Correlation | None:
    """Return the correlation of the error with `direction`, or None if it is insignificant or has the wrong size."""
    change, error = direction.change, residual.error
    is_parameter = isinstance(direction.cause, FormulaParameter)
    size = (change * residual.weights) @ error / (change**2 @ residual.weights) if is_parameter else 1.0
    weights = _compute_weights(size * change, residual.weights)
    coefficient = float(weights @ error / (weights @ change))
    deviations = float(abs(weights @ error) / np.linalg.norm(weights * error))
    is_plausible = is_parameter or _FAULT_COEFFICIENTS[0] <= coefficient <= _FAULT_COEFFICIENTS[1]
    if not (is_plausible and deviations > _SCREENING_DEVIATIONS):
        return None
    remainder = error - (coefficient if is_parameter else 1) * change
    fraction = float(1 - remainder**2 @ residual.weights / (error**2 @ residual.weights))
    return Correlation(
        change, weights, 0, fraction, CorrelatedError(direction.cause, coefficient, deviations, fraction)
    )


def _compute_weights(change: Array, precisions: Array) -> Array:
    """Return the weights that best detect `change` in errors whose variances are the reciprocals of `precisions`.

    A change of over _MAX_ELEMENT_DEVIATIONS counts as that much, so that a few elements do not decide alone.
    """
    weights = change * precisions / (1 + change**2 * precisions / _MAX_ELEMENT_DEVIATIONS**2)
    return np.asarray(np.nan_to_num(weights))


def screen_groups(residual: Residual) -> Iterator[Correlation]:
    """Yield the group of each grouping whose offset, and whose factor, stands out most, if it passes the screen."""
    test_count = len(GroupPattern) * sum(math.prod(grouping.grid_shape) for grouping in residual.groupings)
    for pattern, change in (GroupPattern.OFFSET, residual.mask * 1.0), (GroupPattern.FACTOR, residual.exact):
        weights = change * residual.weights
        terms = weights * residual.error
        squared_terms = terms * terms
        for grouping in residual.groupings:
            statistics = grouping.sum_groups(terms)
            deviations = np.nan_to_num(np.abs(statistics) / np.sqrt(grouping.sum_groups(squared_terms)))
            index = int(deviations.argmax())
            if deviations[index] > _SCREENING_DEVIATIONS:
                mask = grouping.make_mask(np.arange(deviations.size) == index)
                group_weights = weights * mask
                coefficient = float(statistics[index] / (group_weights @ change))
                explanation = GroupError(grouping.get_region(index), pattern, coefficient, float(deviations[index]))
                yield Correlation(change * mask, group_weights, test_count, 0.0, explanation)


def confirm_correlation(correlation: Correlation, residual: Residual, noise: NoiseModel) -> Explanation | None:
    """Return the explanation of `correlation` if no correct kernel gives so large a sum, else None.

    The parts of `noise` are used from the cheapest, and only while the sum still stands out.
    """
    from scipy.special import stdtrit

    test_count = 2 * 2 * correlation.test_count  # two signs, and two choices of weights
    threshold = -float(stdtrit(SAMPLE_COUNT - 1, STRUCTURE_FALSE_ALARM_RATE / test_count))
    change, fault = correlation.change, correlation.fault
    if fault and is_reproduced_by_fault(fault, residual, noise):
        return correlation.explanation
    # Where a fault changes less than is always allowed, an element could only lower the excess.
    is_informative = np.abs(change) > 2 * noise.systematic_error if fault else True
    statistic = _WeightedSum(correlation.weights * is_informative, residual, noise)
    if not statistic.exceeds_bounded_errors(threshold):
        return None
    sites = select_possible_sites(change, residual, noise)
    other_results = [result for result in noise.other_results if is_possible_result(result, change, residual)]
    correct_errors = [residual.measure_error(result) for result in (noise.emulate_sites(sites), *other_results)]
    statistics = [statistic] if statistic.compute_excess(correct_errors) > threshold * statistic.own_deviation else []
    if fault and sites != ALL_SITES:  # the remaining sites call for other weights than all sites do
        variance = np.mean(noise.sample_errors(sites) ** 2, 0) + residual.rounding_variance
        statistics.append(_WeightedSum(_compute_weights(change * is_informative, 1 / variance), residual, noise))
    for statistic in statistics:
        samples = noise.sample_errors(sites)
        if noise.oracle.uses_sampled_bounds:
            samples = samples * _compute_own_noise_factor(correlation, residual, samples)
        deviation = _allow_shared_errors(statistic.own_deviation, statistic.weights, samples)
        deviations = statistic.compute_excess(correct_errors) / deviation
        if deviations > threshold:
            return replace(correlation.explanation, deviations=deviations)
    return None


class _WeightedSum:
    """The sum of an output's errors with `weights`, whose sign is chosen so that the sum is positive."""

    def __init__(self, weights: Array, residual: Residual, noise: NoiseModel) -> None:
        """Compute the sum, and its deviation if the errors have independent signs."""
        self.weights, self.noise = weights * np.sign(weights @ residual.error), noise
        self.value = float(self.weights @ residual.error)
        self.own_deviation = float(np.linalg.norm(weights * residual.error))
        self.rounding_value = max(float(self.weights @ residual.correct_rounding_error), 0)

    def exceeds_bounded_errors(self, threshold: float) -> bool:
        """Return True if the sum stands out by `threshold` beyond the errors that are bounded and not sampled."""
        required = self.rounding_value + threshold * self.own_deviation
        if self.value <= required or self.value - np.abs(self.weights) @ self.noise.systematic_error <= required:
            return False
        return self.compute_excess([]) > threshold * self.own_deviation

    def compute_excess(self, correct_errors: Sequence[Array]) -> float:
        """Return the sum less the bounded errors, and less the largest sum that one of `correct_errors` gives."""
        bounded = np.abs(self.weights) @ self.noise.systematic_error
        bounded += sum(abs(self.weights @ shift) for shift in self.noise.scalar_shifts)
        return float(
            self.value - bounded - max([self.rounding_value, *(self.weights @ error for error in correct_errors)])
        )


def _compute_own_noise_factor(correlation: Correlation, residual: Residual, samples: Array) -> float:
    """Return the factor, at most 1, that scales a model's `samples` to the errors that `correlation` leaves.

    A model has so many sites that a kernel's choice among them changes the size of its noise, and hardly its pattern.
    """
    own_energy = residual.error**2 @ residual.weights * (1 - correlation.explained_fraction)
    sampled_energy = np.mean(samples * samples, 0) @ residual.weights
    margin = _SHARED_VARIANCE_RATIO * compute_small_sample_margin(count_independent_errors(samples) - 1)
    return math.sqrt(min(margin * own_energy / sampled_energy, 1)) if sampled_energy else 1.0


def _allow_shared_errors(own_deviation: float, weights: Array, samples: Array) -> float:
    """Return the deviation of the sum with `weights`, given `own_deviation`, which assumes independent errors.

    Errors that elements share in `samples` count in full, since the output's own errors are too few to measure them.
    """
    sampled_variance = float(np.mean((samples @ weights) ** 2))
    independent_variance = float(np.mean(samples * samples, 0) @ (weights * weights))
    if sampled_variance > _SHARED_VARIANCE_RATIO * independent_variance:
        return max(own_deviation, math.sqrt(sampled_variance))
    return own_deviation * math.sqrt(max(sampled_variance / independent_variance, 1) if independent_variance else 1)
