"""The parts of an output's legitimate error, which the structure tests must tell apart from a fault.

Each part costs evaluations of the graph, so it is computed only when a test needs it.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, EmulatedArithmetic, KernelConfig
from ..arithmetic.exact import Primitive
from ..arithmetic.rounding_sites import SiteBound, SiteEmulation, SiteSampler
from ..formats import FORMATS, Array, RoundingMode, round_to_dtype, widen_array
from ..graph import EvaluationOptions, evaluate_graph
from .expectation import Expectation
from .oracle import BoundAssumptions, Oracle, Variant
from .thresholds import BIASED_RMS

Sites = range | frozenset[int]
ALL_SITES = range(2**31)
SAMPLE_COUNT = 40  # Student's t then exceeds the normal quantile by a fifth; more samples would gain little
# The probability that the errors from which a variance is estimated are all unusually small. A false alarm needs a
# large error of the tested elements too.
_SMALL_SAMPLE_RATE = 1e-4
# An error of this fraction of the declared deviation has five more bits than the declared format. It is allowed, since
# a function for 16-bit tensors need not be as accurate as one for float32.
_NEGLIGIBLE_FRACTION = 1 / 32
_MAX_SITE_GROUPS = 32  # each costs an evaluation. In a graph with more sites, many have similar patterns


@dataclass(frozen=True)
class SiteNoise:
    """The error that one rounding site causes in the output."""

    variance: Array  # flat
    size: float  # the number of elements that the site rounds
    is_scalable: bool  # False if its error can flip a step, since a flip does not shrink with the error


class NoiseModel:
    """Evaluates the parts of the legitimate error of one output. All arrays are flat, and finite."""

    def __init__(self, oracle: Oracle, output_index: int, expected: Expectation, assumptions: BoundAssumptions) -> None:
        """Model the output `output_index` of `oracle`, whose budget under `assumptions` is `expected`."""
        self.oracle, self.output_index, self.expected = oracle, output_index, expected
        self.assumptions = assumptions
        self.arithmetic_model = assumptions.arithmetic_model or oracle.arithmetic_model
        self._arithmetic_options: dict[str, Any] = {
            "flush_subnormals": assumptions.flush_subnormals,
            "matmul_options": assumptions.matmul_options,
        }
        self._emulations: dict[Sites, Array] = {}
        self._samples: dict[Sites, Array] = {}

    def _evaluate_sites(self, enabled_sites: range) -> tuple[Expectation, SiteBound]:
        """Return the expectation with only `enabled_sites` rounding, and the arithmetic that computed it."""
        arithmetic = SiteBound(self.arithmetic_model, None, enabled_sites, **self._arithmetic_options)
        return self.oracle.evaluate_bounds(arithmetic, self.assumptions.options)[self.output_index], arithmetic

    @cached_property
    def _base(self) -> tuple[Expectation, list[int]]:
        """The expectation without any site, and the size of each site. Sampled bounds have no separate sites."""
        if not self.expected.has_narrow_rounding:
            return self.expected, []
        expectation, arithmetic = self._evaluate_sites(range(0))
        return expectation, [] if self.oracle.uses_sampled_bounds else arithmetic.site_sizes

    @cached_property
    def _widest_base(self) -> Expectation:
        """The expectation without any site, for every accepted algorithm: a wide budget hides which one is used."""
        options = self.assumptions.options
        if options.use_widest_bound or not self.oracle.accepted_variants:
            return self._base[0]
        arithmetic = SiteBound(self.arithmetic_model, **self._arithmetic_options)
        return self.oracle.evaluate_bounds(arithmetic, replace(options, use_widest_bound=True))[self.output_index]

    @cached_property
    def base_variance(self) -> Array:
        """The variance of the errors that are always allowed: those of float32 steps and of library functions."""
        return _flatten_finite(self._widest_base.variance)

    @property
    def base_bound(self) -> Array:
        """The bound on the errors that are always allowed."""
        return _flatten_finite(self._widest_base.bound)

    @cached_property
    def systematic_error(self) -> Array:
        """The error that every element may have with one sign, including a matrix unit's truncation."""
        base = self._widest_base
        allowance = BIASED_RMS * np.sqrt(self.base_variance)
        allowance += _NEGLIGIBLE_FRACTION * np.sqrt(_flatten_finite(self.expected.variance))
        if base.has_bias_offset and not self.expected.centre_range:
            allowance += np.abs(_flatten_finite(base.exact - self.expected.exact))
        return allowance

    @property
    def _samples_scalars(self) -> bool:
        """Whether the sites of one element are too many to evaluate one by one, so that they are sampled instead."""
        return self.oracle.uses_sampled_bounds or self._base[1].count(1) > _MAX_SITE_GROUPS

    @cached_property
    def scalar_shifts(self) -> list[Array]:
        """The largest change of the output that its rounding causes, for each site of one element, such as a constant."""
        base, site_sizes = self._base
        indices = [] if self._samples_scalars else [index for index, size in enumerate(site_sizes) if size == 1]
        shifted = (self._evaluate_sites(range(index, index + 1))[0] for index in indices)
        return [_flatten_finite(expectation.exact - base.exact) for expectation in shifted]

    @cached_property
    def sites(self) -> list[SiteNoise]:
        """The noise of each site of several elements, and last that of all roundings together."""
        site_sizes = self._base[1]
        sites = []
        for first_index in range(min(len(site_sizes), _MAX_SITE_GROUPS)):
            group = range(first_index, len(site_sizes), _MAX_SITE_GROUPS)
            sizes = [site_sizes[index] for index in group if site_sizes[index] > 1]
            if sizes:
                expectation, arithmetic = self._evaluate_sites(group)
                variance = np.maximum(_flatten_finite(expectation.variance - self._base[0].variance), 0)
                sites.append(SiteNoise(variance, min(sizes), not arithmetic.has_discontinuity))
        has_steps = self.oracle.uses_sampled_bounds and self.oracle.graph_statistics.has_step_functions
        total = SiteNoise(_flatten_finite(self.expected.variance), self.expected.effective_sample_size, not has_steps)
        return [*sites, total]

    @cached_property
    def other_results(self) -> list[Array]:
        """The outputs of correct kernels with another algorithm, or with every narrow step emulated.

        They show errors that are not random, such as an absorbed addend.
        """
        model = self.arithmetic_model
        variant_names = {None, *(variant.name for variant in self.oracle.accepted_variants)} - {self._variant_name}
        emulations: list[tuple[Arithmetic, str | None]] = [
            (SiteEmulation(model, ALL_SITES, False), name) for name in sorted(variant_names, key=str)
        ]
        if model.separate_bias and Primitive.SEPARABLE_BIAS in self.oracle.graph_statistics.used_primitives:
            emulations.append((SiteEmulation(model, ALL_SITES, True), self._variant_name))
        if self.assumptions.flush_subnormals:
            flushing = partial(SiteEmulation, model, ALL_SITES, False, flushes=True)
            emulations += [(flushing(), name) for name in sorted({*variant_names, self._variant_name}, key=str)]
        if _has_narrow_sums(self.oracle) or model.faithful_rounding:
            emulations += [(EmulatedArithmetic(model, None, KernelConfig(fma=fma)), None) for fma in (False, True)]
        if model.faithful_rounding:
            truncating_model = replace(model, rounding=RoundingMode.TOWARD_ZERO, sum_rounding=RoundingMode.TOWARD_ZERO)
            emulations.append((EmulatedArithmetic(truncating_model), None))
        return [self._compute_result(arithmetic, EvaluationOptions(name)) for arithmetic, name in emulations]

    def emulate_sites(self, enabled_sites: Sites) -> Array:
        """Return the output of the assumed algorithm, if it rounds at `enabled_sites` and is otherwise exact."""
        if enabled_sites not in self._emulations:
            arithmetic = self._make_emulation(enabled_sites)
            self._emulations[enabled_sites] = self._compute_result(arithmetic, EvaluationOptions(self._variant_name))
        return self._emulations[enabled_sites]

    def emulate_fault(self, fault: Variant, enabled_sites: Sites) -> Array:
        """Return the output of the assumed algorithm with `fault`, if it rounds at `enabled_sites`."""
        arithmetic = self._make_emulation(enabled_sites)
        arithmetic.fault_injection = fault.fault_injection
        options = replace(fault.options, variant_name=fault.options.variant_name or self._variant_name)
        return self._compute_result(arithmetic, options)

    def _make_emulation(self, enabled_sites: Sites) -> SiteEmulation:
        """Return the arithmetic that rounds at `enabled_sites` of the assumed algorithm."""
        return SiteEmulation(self.arithmetic_model, enabled_sites, self.assumptions.matmul_options.separate_bias)

    @cached_property
    def site_count(self) -> int:
        """The number of sites that `emulate_sites` can enable separately; 0 if they are too many to tell apart."""
        statistics = self.oracle.graph_statistics
        if statistics.has_recurrence or self.oracle.uses_sampled_bounds or self.arithmetic_model.faithful_rounding:
            return 0
        arithmetic = self._make_emulation(range(0))
        self._compute_result(arithmetic, EvaluationOptions(self._variant_name))
        return arithmetic.site_count if arithmetic.site_count <= 2 * _MAX_SITE_GROUPS else 0

    def sample_errors(self, enabled_sites: Sites = ALL_SITES) -> Array:
        """Return SAMPLE_COUNT errors of the output, one in each row and less their mean, for random rounding errors."""
        if enabled_sites not in self._samples:
            options = replace(self.assumptions.options, variant_name=self._variant_name, use_widest_bound=False)
            samplers = [
                SiteSampler(self.arithmetic_model, seed, enabled_sites, **self._arithmetic_options)
                for seed in range(SAMPLE_COUNT)
            ]
            for sampler in samplers:
                sampler.samples_scalars = self._samples_scalars
            results = np.stack([self._compute_result(sampler, options) for sampler in samplers])
            self._samples[enabled_sites] = (results - results.mean(0)) * math.sqrt(SAMPLE_COUNT / (SAMPLE_COUNT - 1))
        return self._samples[enabled_sites]

    @cached_property
    def _variant_name(self) -> str | None:
        """The name of the assumed variant or, if all are assumed together, of the one with the largest error."""
        options = self.assumptions.options
        if not options.use_widest_bound or self.oracle.uses_sampled_bounds:
            return options.variant_name

        def compute_total_variance(name: str | None) -> float:
            """Return the sum of the output's variances under the variant `name`."""
            expectations = self.oracle.compute_expectations(BoundAssumptions(EvaluationOptions(name)))
            return float(_flatten_finite(expectations[self.output_index].variance).sum()) if expectations else 0.0

        return max([None, *(variant.name for variant in self.oracle.accepted_variants)], key=compute_total_variance)

    def _compute_result(self, arithmetic: Arithmetic, options: EvaluationOptions) -> Array:
        """Return the output in `arithmetic`, rounded to its type. The exact value replaces any that is not finite."""
        exact = _flatten_finite(self.expected.exact)
        case = options.rewrite(self.oracle.case) if options.rewrite else self.oracle.case
        data = evaluate_graph(case, arithmetic, options)[self.output_index].value.data
        if data.shape != self.expected.shape:
            return exact
        result = widen_array(round_to_dtype(data, self.expected.dtype)).ravel()
        return np.where(np.isfinite(result), result, exact)


def count_independent_errors(samples: Array) -> float:
    """Estimate the number n of independent errors in each row of `samples`: two rows correlate by 1/√n."""
    deviations = samples.std(0)
    standardized = samples / np.where(deviations > 0, deviations, 1)
    norms = np.linalg.norm(standardized, axis=1)
    correlations = standardized @ standardized.T / np.outer(norms, norms)
    mean_square = np.nanmean(correlations[np.triu_indices(len(samples), 1)] ** 2) if norms.any() else 0.0
    # Subtracting the mean of the samples correlates any two of them by 1/(count − 1).
    return max(1 / max(mean_square - (len(samples) - 1) ** -2, 1 / samples.shape[1]), 1.0)


def compute_small_sample_margin(sample_count: float) -> float:
    """Return the factor by which a variance may exceed its estimate from `sample_count` independent errors.

    n uniform errors are all below the fraction f of their range with the probability fⁿ.
    """
    return float(_SMALL_SAMPLE_RATE ** (-2 / max(sample_count, 1)))


def _has_narrow_sums(oracle: Oracle) -> bool:
    """Return True if steps or sums, and not only stored tensors or operands, may be narrower than float32."""
    model = oracle.arithmetic_model
    formats = {
        model.get_compute_format(dtype, op) for dtype in set(oracle.trace.dtypes.values()) for op in oracle.compute_ops
    }
    return any(FORMATS[name].eps > FORMATS["float32"].eps for name in {*formats, model.accumulator} if name)


def _flatten_finite(array: Array) -> Array:
    """Return `array` flattened, with 0 for every NaN and infinity."""
    return np.nan_to_num(np.ravel(array), posinf=0, neginf=0)
