"""The context that every explainer receives: one output, its oracle and its comparison."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..arithmetic import MatmulBoundOptions
from ..arithmetic.exact import Primitive
from ..bounds.accepted_algorithms import compare_under_algorithm
from ..bounds.algorithm_catalogue import AcceptedAlgorithm
from ..bounds.comparison import VIOLATION, Comparison, compare_output
from ..bounds.expectation import Expectation
from ..bounds.oracle import BoundAssumptions, Oracle, Variant
from ..formats import Array, is_float
from ..graph.slicing import find_window_around, window_to_slices
from ..ops.tiling_rules import Window
from .match_score import get_comparable_mask, measure_candidate_errors
from .thresholds import (
    DIAGNOSIS_TILE_SIZE,
    MAX_UNEXPLAINED_FRACTION,
    MIN_PRECHECK_WORK,
    PRECHECK_WINDOW_SIZE,
    SIMILARITY_FACTOR,
)

_MAX_PRECHECK_WORK_FRACTION = 1 / 4  # an op that needs all of its inputs for any element gains nothing
_MAX_PRECHECK_UNEXPLAINED = 3 / 4  # a variant that leaves 1/4 of a tile's error unexplained seldom leaves more here
_DEFAULT_ALGORITHM = AcceptedAlgorithm(
    "", "", allows_variants=True, allows_spec_alternatives=True, allows_constant_folding=True
)


@dataclass
class DiagnosisContext:
    """An output under diagnosis, with helpers to test hypotheses about it."""

    oracle: Oracle
    output_index: int
    comparison: Comparison

    @cached_property
    def tile_context(self) -> "DiagnosisContext":
        """The diagnosis tile: the context of about DIAGNOSIS_TILE_SIZE elements around the worst one.

        An output of at most twice that size is not sliced, and gives this context. Trailing reshapes are undone first,
        so even a small output may get another context.
        """
        comparison = self.comparison
        # A reshape would hide the error's pattern.
        if inner_oracle := self.oracle.get_oracle_before_reshapes(self.output_index):
            shape = inner_oracle.baseline_bounds[0].shape
            return self._transform_context(inner_oracle, lambda array: array.reshape(shape)).tile_context
        if comparison.actual.size <= 2 * DIAGNOSIS_TILE_SIZE:  # slicing would save less than it costs
            return self
        return self.slice_around(self._representative_index, DIAGNOSIS_TILE_SIZE)

    @cached_property
    def precheck_context(self) -> "DiagnosisContext | None":
        """The context of about PRECHECK_WINDOW_SIZE elements around the largest error, for cheap trial emulations.

        None for an integer output, if the case sums at most MIN_PRECHECK_WORK terms, or if the window needs over
        _MAX_PRECHECK_WORK_FRACTION of them.
        """
        work = self.oracle.graph_statistics.summed_term_count
        if work <= MIN_PRECHECK_WORK or not self.is_float:
            return None
        small_context = self.slice_around(int(np.abs(self.standardized_errors).argmax()), PRECHECK_WINDOW_SIZE)
        small_work = small_context.oracle.graph_statistics.summed_term_count
        return small_context if small_work <= work * _MAX_PRECHECK_WORK_FRACTION else None

    @cached_property
    def standardized_errors(self) -> Array:
        """Each element's error in standard deviations, as a flat array; 0 outside `get_comparable_mask`.

        The errors of a float output are signed.
        """
        distances = np.zeros(self.values.size)
        errors = measure_candidate_errors(self.comparison, self.comparison.exact).error
        distances[get_comparable_mask(self.comparison)] = errors
        return distances

    def slice_around(self, index: int, size: int) -> "DiagnosisContext":
        """Return the context of a window of about `size` elements around the flat `index`."""
        return self.slice_to_window(find_window_around(index, self.comparison.expected.shape, size))

    def slice_to_window(self, window: Window) -> "DiagnosisContext":
        """Return the context of `window` of the output."""
        return self._transform_context(
            self.oracle.get_tile_oracle(self.output_index, window), lambda array: array[window_to_slices(window)]
        )

    def passes_precheck(self, variant: Variant) -> bool:
        """Return False if a small window shows that emulating `variant` cannot account for most of the error.

        Always True if `variant` has no `kernel_config` or is position-dependent, or if no such window can be evaluated.
        """
        if not variant.kernel_config or variant.is_position_dependent:
            return True
        precheck_context = self.precheck_context
        result = precheck_context.compute_variant_output(variant) if precheck_context else None
        if precheck_context is None or result is None:
            return True
        candidate_errors = measure_candidate_errors(precheck_context.comparison, result)
        max_squared_residual = np.max(candidate_errors.residual**2, initial=0)
        if max_squared_residual <= MAX_UNEXPLAINED_FRACTION * np.max(self.standardized_errors**2):
            return True
        scale_free_fraction = 1.0
        if self.comparison.expected.has_bias_offset:
            scale_free_fraction = candidate_errors.compute_scale_free_evidence().unexplained_fraction
        return min(candidate_errors.unexplained_fraction, scale_free_fraction) <= _MAX_PRECHECK_UNEXPLAINED

    @property
    def _representative_index(self) -> int:
        """The flat index of the worst element or, in a recurrence with violations, of the first nearly as bad.

        That is the first whose error ratio is at least 1 and within SIMILARITY_FACTOR of the largest. A recurrence must
        be run up to the diagnosed tile, so an early one is cheaper.
        """
        comparison = self.comparison
        if not self.oracle.graph_statistics.has_recurrence or not comparison.has_flag(VIOLATION):
            return comparison.worst_index
        return int(np.argmax(comparison.error_ratio >= max(comparison.max_error_ratio / SIMILARITY_FACTOR, 1)))

    def _transform_context(self, oracle: Oracle, transform: Callable[[Array], Array]) -> "DiagnosisContext":
        """Return a context with `transform` applied to this output and its budget, as the only output of `oracle`.

        The budget's result range, ranking, masks and row noise are dropped, and its effective sample size is that of
        `oracle`.
        """
        full_expectation, observed = self.comparison.expected, self.comparison.observed
        expectation = replace(
            full_expectation,
            exact=transform(full_expectation.exact),
            bound=transform(full_expectation.bound),
            variance=transform(full_expectation.variance),
        )
        if full_expectation.centre_range:
            low, high = full_expectation.centre_range
            expectation = replace(expectation, centre_range=(transform(low), transform(high)))
        expectation = replace(
            expectation,
            effective_sample_size=oracle.baseline_bounds[0].effective_sample_size,
            result_range=None,
            ranked=None,
            excused_mask=None,
            padding_mask=None,
            row_centered_noise=None,
        )
        return DiagnosisContext(oracle, 0, compare_output(observed.map_arrays(transform), expectation))

    @cached_property
    def baseline_comparison(self) -> Comparison:
        """The comparison with the budget of the op's defining formula."""
        baseline = self.oracle.baseline_bounds[self.output_index]
        if self.comparison.expected is baseline:
            return self.comparison
        return compare_output(self.comparison.observed, baseline)

    @cached_property
    def exceeds_expected_rms(self) -> bool:
        """Whether the RMS error exceeds one standard deviation of the budget of the op's defining formula.

        That deviation is the one expected of the least accurate summation order.
        """
        return self.baseline_comparison.rms > 1

    @property
    def values(self) -> Array:
        """The provider's output."""
        return self.comparison.observed.values

    @property
    def is_float(self) -> bool:
        """Whether the output has a floating-point type."""
        return is_float(self.values.dtype)

    def compute_expectation(self, assumptions: BoundAssumptions) -> Expectation | None:
        """Return this output's expectation under `assumptions`, or None if it is invalid or has another shape or type."""
        expectations = self.oracle.compute_expectations(assumptions)
        if not expectations or not expectations[self.output_index].matches_shape_and_dtype(self.values):
            return None
        return expectations[self.output_index]

    def compare_under_assumptions(
        self, assumptions: BoundAssumptions, allows_dependent_errors: bool = False, allows_variants: bool = True
    ) -> Comparison | None:
        """Compare the output with its budget under `assumptions`; return None if that budget cannot be computed.

        With `allows_variants`, the budget covers every accepted algorithm. With `allows_dependent_errors`, sums are
        simulated term by term to cover correlated rounding errors. Constant folding, the other results that ONNX allows
        and the model's matrix units are always covered; `assumptions.matmul_options` is overridden.
        """
        options = replace(assumptions.options, use_widest_bound=allows_variants)
        if self.compute_expectation(replace(assumptions, options=options)) is None:
            return None
        has_matrix_units = bool(self.oracle.arithmetic_model.matrix_units)
        has_matrix_product = Primitive.DOT in self.oracle.graph_statistics.used_primitives
        matmul_options = MatmulBoundOptions(use_matrix_unit=has_matrix_units and has_matrix_product)
        algorithm = replace(
            _DEFAULT_ALGORITHM,
            allows_variants=allows_variants,
            flush_subnormals=assumptions.flush_subnormals,
            allows_dependent_errors=allows_dependent_errors,
            matmul_options=matmul_options,
        )
        return compare_under_algorithm(algorithm, self.oracle, self.output_index, self.comparison.observed, assumptions)

    def compute_variant_output(self, variant: Variant) -> Array | None:
        """Return this output as `variant` computes it: exactly if it has no kernel configuration, else by emulation.

        Return None if the evaluation fails, overflows or gives another shape.
        """
        if variant.kernel_config is None:
            results = self.oracle.compute_exact_outputs(variant.options, variant.fault_injection)
        else:
            emulated = self.oracle.emulate_variant(variant)
            results = emulated.outputs if emulated and not emulated.overflow_format else None
        if results is None or results[self.output_index].shape != self.values.shape:
            return None
        return results[self.output_index]
