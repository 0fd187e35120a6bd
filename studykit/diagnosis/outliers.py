"""Test whether one element, or one group, errs far more than the rest of the output says that it can.

A kernel may skip any rounding site. So the rest of the output sets an upper limit on the error of each site, and the
suspect elements are compared with the largest error that any site can give them within those limits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..bounds.noise_model import ALL_SITES, NoiseModel, SiteNoise, compute_small_sample_margin, count_independent_errors
from ..bounds.thresholds import compute_rms_threshold
from ..formats import Array
from ..verdicts import Verdict
from .explanation import Explanation, OutputElement
from .residual import FIT_FRACTION, MIN_FIT_SIZE, Region, Residual
from .thresholds import STRUCTURE_FALSE_ALARM_RATE

OUTLIER_DEVIATIONS = 7.0  # a normal error exceeds this with a probability of 3e-12, so 3e-6 in a million elements
_MIN_GROUP_SIZE = 4  # a smaller group is tested element by element
_FIT_QUANTILE = 0.9  # high, since many roundings are exact; below 1, so that faulty elements do not raise the limit
_ROUNDING_QUANTILE_SQUARE = 2.0  # is subtracted for the output's rounding; its true 2.43 would leave no margin
_NORMAL_QUANTILE_SQUARE = 2.71  # of the magnitude of a standard normal variable, at _FIT_QUANTILE


@dataclass(frozen=True)
class Outlier(Explanation):
    """An element errs far more than the others allow."""

    VERDICT = Verdict.WRONG
    MECHANISM = "structure"
    element: OutputElement
    count: int  # of such elements
    deviations: float


@dataclass(frozen=True)
class NoisyGroup(Explanation):
    """The elements of `region` err far more than the others allow."""

    VERDICT = Verdict.WRONG
    MECHANISM = "structure"
    region: Region
    group_count: int  # of such regions
    rms_ratio: float  # its RMS error over that of the median group


@dataclass(frozen=True)
class SuspectGroup:
    """A group whose error stands out of the other groups'."""

    mask: Array
    reference_mask: Array  # the elements that it is compared with
    test_count: int
    explanation: NoisyGroup


def screen_elements(residual: Residual) -> Array:
    """Return the flat indices of the elements that stand out of the output's own errors."""
    return np.flatnonzero(residual.error**2 * residual.weights > OUTLIER_DEVIATIONS**2)


def confirm_outliers(indices: Array, residual: Residual, noise: NoiseModel) -> Outlier | None:
    """Return the worst of the elements `indices` if no rounding site can give it its error, else None."""
    if indices.size:
        indices = indices[np.abs(residual.error[indices]) > noise.base_bound[indices] + residual.ulps[indices]]
    if not indices.size:
        return None
    variance = residual.rounding_variance + _limit_variance(residual, noise, residual.mask)
    deviations = _compute_excess(residual, noise)[indices] / np.sqrt(variance[indices])
    worst = int(deviations.argmax())
    if deviations[worst] <= OUTLIER_DEVIATIONS:
        return None
    element = OutputElement.from_comparison(residual.comparison, int(indices[worst]))
    return Outlier(element, int(np.count_nonzero(deviations > OUTLIER_DEVIATIONS)), float(deviations[worst]))


def screen_group_errors(residual: Residual) -> Iterator[SuspectGroup]:
    """Yield the group of each grouping whose RMS error stands out most from that of the median group, if any does."""
    energies = residual.error**2 * residual.weights
    test_count = sum(math.prod(grouping.grid_shape) for grouping in residual.groupings)
    for grouping in residual.groupings:
        sizes = grouping.sum_groups(residual.mask * 1.0)
        is_tested = sizes >= _MIN_GROUP_SIZE
        if np.count_nonzero(is_tested) < 2:
            continue
        rms = np.sqrt(grouping.sum_groups(energies) / np.maximum(sizes, 1))
        ratios = np.where(is_tested, rms / np.quantile(rms[is_tested], 0.5, method="lower"), 0)
        is_suspect = ratios > _compute_group_threshold(float(sizes.max()), test_count)
        if is_suspect.any():
            index = int(np.where(is_suspect, rms * np.sqrt(sizes), 0).argmax())
            explanation = NoisyGroup(grouping.get_region(index), int(is_suspect.sum()), float(ratios[index]))
            mask = grouping.make_mask(np.arange(rms.size) == index) & residual.mask
            # A row or a column may share an error. Leaving out all the largest would then understate the others.
            excluded_mask = mask if grouping.fixes_an_index else grouping.make_mask(is_suspect)
            yield SuspectGroup(mask, residual.mask & ~excluded_mask, test_count, explanation)


def confirm_noisy_group(group: SuspectGroup, residual: Residual, noise: NoiseModel) -> NoisyGroup | None:
    """Return the explanation of `group` if no rounding site can give it its RMS error, else None."""
    site_variance = _limit_variance(residual, noise, group.reference_mask)
    variance = (residual.rounding_variance + site_variance)[group.mask]
    mean_square = np.mean(_compute_excess(residual, noise)[group.mask] ** 2 / variance)
    distinct_count = np.unique(residual.exact[group.mask]).size
    independent_threshold = _compute_group_threshold(distinct_count, group.test_count)
    if mean_square <= independent_threshold**2:
        return None
    # The sites' errors may be shared within the group, while those of the output's rounding are not.
    sample_count = min(count_independent_errors(noise.sample_errors()[:, group.mask]), distinct_count)
    shared_threshold = _compute_group_threshold(sample_count, group.test_count)
    site_fraction = np.mean(site_variance[group.mask] / variance)
    squared_threshold = site_fraction * shared_threshold**2 + (1 - site_fraction) * independent_threshold**2
    return group.explanation if mean_square > squared_threshold else None


def _compute_group_threshold(sample_count: float, test_count: int) -> float:
    """Return the RMS, in deviations, that none of `test_count` groups of `sample_count` independent errors exceeds."""
    return compute_rms_threshold(sample_count, False, STRUCTURE_FALSE_ALARM_RATE / test_count)


def _compute_excess(residual: Residual, noise: NoiseModel) -> Array:
    """Return the magnitude of each error beyond its systematic allowance.

    It is 0 where a correct emulation gives the same result, since a kernel's scalar tail may fuse less than its body.
    """
    correct_results = noise.emulate_sites(ALL_SITES), *noise.other_results
    is_reproduced = np.any([result == residual.comparison.actual for result in correct_results], axis=0)
    allowance = noise.systematic_error + sum(np.abs(shift) for shift in noise.scalar_shifts)
    return np.where(is_reproduced, 0, np.maximum(np.abs(residual.error) - allowance, 0))


def _limit_variance(residual: Residual, noise: NoiseModel, reference_mask: Array) -> Array:
    """Return each element's variance before the output's rounding, as far as the reference elements allow it."""
    site_variance = np.zeros(residual.error.size)
    for site in noise.sites:
        site_variance = np.maximum(site_variance, _limit_site_variance(site, residual, reference_mask))
    return noise.base_variance + np.minimum(site_variance, residual.model_variance)


def _limit_site_variance(site: SiteNoise, residual: Residual, reference_mask: Array) -> Array:
    """Return the variance that `site` gives each element, if it alone causes the errors of the reference elements."""
    fraction = 1.0 if site.size < residual.error.size else FIT_FRACTION  # few shared errors must all be counted
    indices = residual.select_fit_elements(site.variance, reference_mask, fraction)
    if not site.is_scalable or indices.size < MIN_FIT_SIZE:
        return site.variance
    squares = residual.error[indices] ** 2 - _ROUNDING_QUANTILE_SQUARE * residual.rounding_variance[indices]
    squared_ratios = np.maximum(squares, 0) / site.variance[indices]
    factor = float(np.quantile(squared_ratios, _FIT_QUANTILE)) / _NORMAL_QUANTILE_SQUARE
    sample_count = min(site.size * indices.size / residual.error.size, indices.size)
    return site.variance * factor * compute_small_sample_margin(sample_count)
