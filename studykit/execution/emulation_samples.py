"""Emulation samples that support tolerance rows: the errors of real kernels and of faults on a case."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from ..arithmetic import ArithmeticModel, KernelConfig
from ..bounds.comparison import compare_output
from ..bounds.expectation import Expectation, Observation
from ..bounds.kernel_algorithms import USUAL, KernelAlgorithm, generate_kernel_algorithms
from ..bounds.kernel_errors import KernelErrors, merge_expectations, model_kernel_errors, sample_kernel_errors
from ..bounds.oracle import Oracle, Variant
from ..diagnosis.fault_catalogue import generate_faults
from ..formats import Array, are_tensors_equal, compute_abs_difference, is_float, round_to_dtype
from ..generators.worst_case_search import is_searchable, search_worst_inputs
from ..ops.input_distributions import is_edge_domain
from ..results.error_profile import ErrorProfile, add_modelled_errors, summarize_kernel_errors
from ..results.large import make_tiled_case_metadata
from ..results.record import CaseMetadata, EmulationSample
from ..results.record_builder import make_case_metadata, summarize_comparison
from ..results.summary import Summary, merge_summaries
from ..verdict import CaseJudge
from ..verdicts import Verdict

# Evidence is a sample, and no verdict rests on it, so its cost is capped.
_MAX_FAULT_WORK = 2**26  # element operations, for all faults together
_MAX_EMULATED_PRODUCT_WORK = 2**26  # terms; a larger product would take over a fifth of a second for each kernel
_MAX_FAULT_VARIANTS = 64
_MAX_ATTEMPTS_PER_FAULT = 2  # variants of one fault that are tried until the result changes
_MIN_PRECISION_LOSS_ELEMENTS = 256  # precision loss is independent of the shape, but needs many elements to show
_FAULTS_COVERED_BY_TAIL = ("head", "repeat")  # a tolerance that catches a dropped tail also catches these
_ELEMENTWISE_COST = 16  # cost of one elementwise step of the error bound, relative to one term of a sum
# Faults are emulated in the most accurate order, so that a tolerance is credited only with the fault's own error.
_FAULT_KERNEL = Variant("correct", Verdict.ROUNDING, "no fault", kernel_config=KernelConfig("pairwise"))
_SCALE_FAULT, _SCALE_FAULT_FACTOR = "5% scale", 1.05  # any output can have it, and loose tolerances pass it
_FLOAT64_NOISE = 2.0**-40  # relative to the largest result: two exact formulas differ by less


def limit_variants_by_work(
    oracle: Oracle, variants: Sequence[Variant], max_count: int, max_work: float
) -> Sequence[Variant]:
    """Return as many leading `variants` as can be emulated on the case of `oracle` in `max_work` element operations.

    The count is at least 1 and at most `max_count`.
    """
    element_count = sum(output.exact.size for output in oracle.baseline_bounds)
    cost = oracle.graph_statistics.summed_term_count + _ELEMENTWISE_COST * element_count * len(oracle.case.nodes)
    return variants[: max(1, min(max_count, int(max_work / max(cost, 1))))]


@dataclass
class EvidenceSampler:
    """Emulates kernels and faults on the output `output_index` of a case. A large case is sampled on its first tile."""

    judge: CaseJudge
    arithmetic_model: ArithmeticModel
    output_index: int = 0

    @cached_property
    def oracle(self) -> Oracle:
        """The oracle of the case, or of its first tile."""
        return self.judge.first_tile_judge.get_oracle(self.arithmetic_model)

    @cached_property
    def algorithms(self) -> dict[str, KernelAlgorithm]:
        """The algorithms that apply to the case, by name. The usual ones are first."""
        return {algorithm.name: algorithm for algorithm in generate_kernel_algorithms(self.oracle)}

    @property
    def _baseline(self) -> Expectation:
        """The exact output, with the bound of the defining formula."""
        return self.oracle.baseline_bounds[self.output_index]

    @cached_property
    def _metadata(self) -> CaseMetadata:
        """The columns that describe the case and its output."""
        if self.judge.tile_plan:
            return make_tiled_case_metadata(self.judge, self.arithmetic_model)
        return make_case_metadata(self.judge.case, self.oracle, (), self.oracle.case.outputs[self.output_index])

    @cached_property
    def _worst_input_oracle(self) -> Oracle | None:
        """The oracle of the inputs on which an elementwise op errs most, if the case's domain can be searched."""
        case = self.judge.first_tile_judge.case
        return search_worst_inputs(case, self.arithmetic_model) if is_searchable(case) else None

    def _summarize_output(self, output: Array, expected: Expectation) -> Summary:
        """Return the error summary of `output`, with the bound of `expected`."""
        return summarize_comparison(self.oracle.case, compare_output(Observation(output), expected), self._baseline)

    def sample_algorithm(self, algorithm: KernelAlgorithm) -> list[EmulationSample]:
        """Return a sample for each kernel of `algorithm` that keeps the results' digits; the first has their profile."""
        precision_check = self.judge.first_tile_judge.has_acceptable_precision
        all_errors = sample_kernel_errors(self.oracle, algorithm.kernels, precision_check, _MAX_EMULATED_PRODUCT_WORK)
        if not all_errors:
            return []
        errors = all_errors[self.output_index]
        expected = errors.expected if is_float(self._baseline.dtype) else self.oracle.widest_bounds[self.output_index]
        first_sample, *other_samples = (
            EmulationSample(self._metadata, self._summarize_output(output, expected), algorithm=algorithm.name)
            for output in errors.outputs
        )
        profile = self._build_profile(replace(errors, expected=expected))
        return [replace(first_sample, profile=profile, overflow_format=errors.overflow_format), *other_samples]

    def _build_profile(self, errors: KernelErrors) -> ErrorProfile:
        """Return the profile of `errors`, with the modelled errors of the same kernels on the domain's worst inputs."""
        profile = summarize_kernel_errors(errors)
        if not self._worst_input_oracle or not is_float(errors.expected.dtype):
            return profile
        expectations = [model_kernel_errors(self._worst_input_oracle, kernel)[0] for kernel in errors.kernels]
        return add_modelled_errors(profile, reduce(merge_expectations, expectations))

    def generate_fault_samples(self) -> Iterator[EmulationSample]:
        """Yield a sample for each fault that changes the output.

        Faults are limited by `_MAX_FAULT_VARIANTS` and `_MAX_FAULT_WORK`.
        """
        recorded_faults = set()
        for variant in limit_variants_by_work(self.oracle, self._list_faults(), _MAX_FAULT_VARIANTS, _MAX_FAULT_WORK):
            output = None if variant.name in recorded_faults else self._emulate_variant(variant)
            # A fault that changes nothing here cannot be caught or missed here.
            if output is not None and self._has_effect(variant, output):
                recorded_faults.add(variant.name)
                yield from self._generate_fault_sample(variant.name, output)
        if is_float(self._baseline.dtype):
            scaled_output = round_to_dtype(_SCALE_FAULT_FACTOR * self._baseline.exact, self._baseline.dtype)
            yield from self._generate_fault_sample(_SCALE_FAULT, scaled_output)

    def _generate_fault_sample(self, fault_name: str, output: Array) -> Iterator[EmulationSample]:
        """Yield the sample of `output`, which has the fault `fault_name`, unless it is correctly rounded."""
        summary = self._summarize_output(output, self._baseline)
        if summary.max_distance or summary.mismatched:
            yield EmulationSample(self._metadata, summary, fault_name)

    def _list_faults(self) -> list[Variant]:
        """Return the faults to emulate: up to `_MAX_ATTEMPTS_PER_FAULT` variants of each.

        Those in `_FAULTS_COVERED_BY_TAIL` are omitted, as is precision loss on a case of under
        `_MIN_PRECISION_LOSS_ELEMENTS` elements.
        """
        attempt_counts = Counter[str]()
        variants = []
        for variant in generate_faults(self.oracle):
            attempt_counts[variant.name] += 1
            is_detectable = variant.verdict is Verdict.WRONG or self.oracle.case.size >= _MIN_PRECISION_LOSS_ELEMENTS
            if (
                is_detectable
                and attempt_counts[variant.name] <= _MAX_ATTEMPTS_PER_FAULT
                and variant.name not in _FAULTS_COVERED_BY_TAIL
            ):
                variants.append(variant)
        return variants

    def _emulate_variant(self, variant: Variant) -> Array | None:
        """Return the output of `variant`, or None if it does not apply or gives another shape or dtype.

        Its sums have the order of `_FAULT_KERNEL`, unless the fault is in how they round.
        """
        model, fault_model = self.arithmetic_model, variant.arithmetic_model or self.arithmetic_model
        changes_sums = any(
            getattr(model, name) != getattr(fault_model, name) for name in ("precision", "accumulator", "sum_rounding")
        )
        if not changes_sums and variant.kernel_config in (None, KernelConfig()):
            variant = replace(variant, kernel_config=_FAULT_KERNEL.kernel_config)
        emulation = self.oracle.emulate_variant(variant)
        output = emulation.outputs[self.output_index] if emulation else None
        return output if output is not None and self._baseline.matches_shape_and_dtype(output) else None

    @cached_property
    def _correct_outputs(self) -> list[Array]:
        """The outputs without a fault, in the two orders that faults are emulated in."""
        variants = (_FAULT_KERNEL, replace(_FAULT_KERNEL, kernel_config=KernelConfig()))
        emulations = map(
            self.oracle.emulate_variant, variants[: 1 + (self.oracle.graph_statistics.reduction_length > 2)]
        )
        return [emulation.outputs[self.output_index] for emulation in emulations if emulation]

    def _has_effect(self, variant: Variant, output: Array) -> bool:
        """Return True if the fault `variant`, which gave `output`, changes more than the order of the roundings."""
        if any(are_tensors_equal([output], [correct_output]) for correct_output in self._correct_outputs):
            return False
        if variant.kernel_config or not variant.options.variant_name or variant.verdict is not Verdict.WRONG:
            return True
        exact_outputs = self.oracle.compute_exact_outputs(variant.options, variant.fault_injection)
        if not exact_outputs:
            return True
        max_change = compute_abs_difference(exact_outputs[self.output_index], self._baseline.exact).max(initial=0)
        return bool(max_change > _FLOAT64_NOISE * np.nan_to_num(np.abs(self._baseline.exact), posinf=0).max(initial=0))

    def generate_samples(self) -> Iterator[EmulationSample]:
        """Yield a sample for each algorithm, which merges its kernels, and then one for each fault.

        On a domain that probes a format's edge cases, only the usual algorithms are emulated.
        """
        algorithms = [self.algorithms[USUAL]] if is_edge_domain(self.judge.case.domain) else self.algorithms.values()
        for samples in filter(None, map(self.sample_algorithm, algorithms)):
            yield replace(samples[0], summary=merge_summaries([sample.summary for sample in samples]))
        yield from self.generate_fault_samples()
