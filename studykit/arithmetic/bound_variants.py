"""Variants of the error budget: conditioning, average and worst case, overflow tracking and random sampling."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..formats import FORMATS, Array, FloatFormat, compute_abs_difference, flatten_readonly, get_float_format
from ..jit import compile_cached
from .arithmetic_model import ArithmeticModel
from .budget import BudgetArithmetic
from .elementwise_bounds import compute_finite_magnitude
from .exact import Arithmetic, RecurrenceStep
from .fault_injection import FaultInjection
from .summation_bounds import SumErrorBound
from .value import Value


class ConditioningBound(BudgetArithmetic):
    """Bounds the change in each result if every input were off by one rounding."""

    @property
    def underflow_loss(self) -> float:
        """Zero: underflow does not contribute to conditioning."""
        return 0.0

    def load_tensor(self, tensor: Array, name: str = "") -> Value:
        """Wrap `tensor` as a Value, giving float elements a relative error of one unit roundoff.

        A float `tensor` also sets `allows_bias`.
        """
        x = super().load_tensor(tensor, name)
        if not x.is_integer:
            x.error_bound = compute_finite_magnitude(x) * get_float_format(tensor.dtype).eps / 2
            x.error_variance = x.error_bound**2
            self.allows_bias = True
        return x

    def _make_sum_value(self, total: Array, sum_error: SumErrorBound, error_bound: Any, error_variance: Any) -> Value:
        """Return `total` with only its inherited error; `sum_error` depends on the algorithm, not on the inputs."""
        zeros = np.zeros(np.shape(total))
        return super()._make_sum_value(total, SumErrorBound(zeros, zeros, error_bound), error_bound, error_variance)


class AverageCaseBound(BudgetArithmetic):
    """Estimates the average error of one accumulator and a real math library: the noise of a model's nodes.

    A budget has margins for the worst summation order and the worst input of a function. Over a whole model
    those average out, and would only reduce sensitivity.
    """

    order_margin = 1

    def __init__(
        self, arithmetic_model: ArithmeticModel, fault_injection: FaultInjection | None = None, **options: Any
    ) -> None:
        """Initialize with a copy of `arithmetic_model` whose math library uses typical errors."""
        typical_library = replace(arithmetic_model.library, use_typical_errors=True)
        super().__init__(replace(arithmetic_model, library=typical_library), fault_injection, **options)

    def _count_additions(self, a: Value, b: Value) -> float:
        """Estimate the number of nonzero terms in each element of `a @ b`.

        Adding zero is exact, and after a Relu most terms are zero. The result is at least 1.
        """
        nonzero_fractions = (np.count_nonzero(x.data) / max(x.data.size, 1) for x in (a, b))
        return max(a.shape[-1] * min(nonzero_fractions), 1)

    def apply_step_function(self, step_function: Callable[[Array], Array], x: Value) -> Value:
        """Apply `step_function` to `x`, capping the variance at the propagated variance plus two roundings.

        The variance of `x` is propagated by the function's mean slope over the error interval, and each rounding to an
        integer adds 1/12. The cap matters where the error of `x` spans several steps.
        """
        y = super().apply_step_function(step_function, x)
        if y.result_range is None or y.error_variance is None or x.error_bound is None or x.error_variance is None:
            return y
        slope = compute_abs_difference(*y.result_range) / np.where(x.error_bound > 0, 2 * x.error_bound, 1)
        return replace(y, error_variance=np.fmin(y.error_variance, x.error_variance * slope**2 + 2 / 12))


class WorstCaseBound(BudgetArithmetic):
    """The deterministic error bound that holds for every summation order."""

    allows_variant_underflow = True

    def _make_sum_value(self, total: Array, sum_error: SumErrorBound, error_bound: Any, error_variance: Any) -> Value:
        """Return `total` with the bound `error_bound + sum_error.error_bound`, not capped at SIGMAS deviations.

        The cap is disabled by declaring that whole bound as drift, so it is added to the variance too.
        """
        uncapped_error = replace(sum_error, drift=error_bound + sum_error.error_bound)
        return super()._make_sum_value(total, uncapped_error, error_bound, error_variance)

    def _multiply_rows(self, rows: Value) -> Value:
        """Multiply `rows` along the last axis, with an infinite bound where a partial product can leave the range.

        That means that it overflows the internal format, or is subnormal, in some order of the factors.
        """
        return self.mark_unspecified(super()._multiply_rows(rows), _may_leave_range(rows.data, self.fmt))


class OverflowTracker(BudgetArithmetic):
    """Gives an infinite bound to each result that an intermediate overflow can affect in some order."""

    def _make_result(self, data: Array, error_bound: Any, error_variance: Any, ulps: Any) -> Value:
        """Return the operation's result `data`, with an infinite bound where it overflows the internal format."""
        result = super()._make_result(data, error_bound, error_variance, ulps)
        return self.mark_unspecified(result, np.isfinite(data) & (np.abs(data) > self.fmt.max_finite))

    def round(self, x: Value, format_name: str) -> Value:
        """Add the error of rounding `x` to `format_name`, with an infinite bound where `x` overflows that format."""
        overflow_mask = np.isfinite(x.data) & (np.abs(x.data) > FORMATS[format_name].max_finite)
        return self.mark_unspecified(super().round(x, format_name), overflow_mask)

    def _mark_sum_overflow(self, total: Value, magnitudes: Array) -> Value:
        """Mark `total` as unspecified where a partial sum can overflow. `magnitudes` is the sum of absolute terms.

        No partial sum exceeds the larger of the totals of the positive and of the negative terms.
        """
        max_partial_sum = np.where(np.isfinite(total.data), (magnitudes + np.abs(total.data)) / 2, magnitudes)
        return self.mark_unspecified(total, max_partial_sum > self.fmt.max_finite)

    def _sum_rows(self, rows: Value) -> Value:
        """Sum `rows` along the last axis, with an infinite bound where a partial sum can overflow."""
        return self._mark_sum_overflow(super()._sum_rows(rows), compute_finite_magnitude(rows).sum(-1))

    def cumsum(self, x: Value) -> Value:
        """Return the running sums of `x`, with an infinite bound where a partial sum can overflow.

        An integer `x` gets only the base class's bound.
        """
        total = super().cumsum(x)
        return total if x.is_integer else self._mark_sum_overflow(total, np.cumsum(compute_finite_magnitude(x), -1))

    def _compute_float_dot(self, a: Value, b: Value, addend: Value | None) -> Value:
        """Return `a @ b + addend`, with an infinite bound where a partial sum can overflow."""
        magnitudes = compute_finite_magnitude(a) @ compute_finite_magnitude(b)
        if addend is not None:
            magnitudes = magnitudes + compute_finite_magnitude(addend)
        return self._mark_sum_overflow(super()._compute_float_dot(a, b, addend), magnitudes)

    def _multiply_rows(self, rows: Value) -> Value:
        """Multiply `rows` along the last axis, with an infinite bound where a partial product can leave the range.

        That means that it overflows the internal format, or is subnormal, in some order of the factors.
        """
        return self.mark_unspecified(super()._multiply_rows(rows), _may_leave_range(rows.data, self.fmt))


class NonFiniteTracker(BudgetArithmetic):
    """Gives an infinite bound to each result that depends on a NaN or an infinity."""

    def load_tensor(self, tensor: Array, name: str = "") -> Value:
        """Wrap `tensor` as a Value whose non-finite elements have an infinite bound."""
        x = super().load_tensor(tensor, name)
        return x if x.is_integer else self.mark_unspecified(x, ~np.isfinite(x.data))

    def _make_result(self, data: Array, error_bound: Any, error_variance: Any, ulps: Any) -> Value:
        """Return the operation's result `data`, with an infinite bound where it is not finite."""
        return self.mark_unspecified(super()._make_result(data, error_bound, error_variance, ulps), ~np.isfinite(data))


def _may_leave_range(factors: Array, fmt: FloatFormat) -> Array:
    """Return a mask of the rows of `factors` in which a subset's product overflows `fmt` or is subnormal.

    Zero factors are ignored.
    """
    magnitudes = np.abs(factors)
    max_product = np.maximum(magnitudes, 1).prod(-1)
    min_product = np.where(magnitudes > 0, np.minimum(magnitudes, 1), 1).prod(-1)
    return (max_product > fmt.max_finite) | (min_product < fmt.min_normal)


@compile_cached(nogil=True, inline="always")
def hash_to_uniform(value: float, seed: int) -> float:
    """Hash `value` and `seed` to a uniform number from −1 to 1, using SplitMix64's finalizer."""
    bits = np.float64(value).view(np.uint64) + np.uint64(seed + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.float64(bits ^ (bits >> np.uint64(31))) / 2.0**63 - 1


@compile_cached(nogil=True)
def _add_uniform_noise(data: Array, error_variance: Array, seed: int, out: Array) -> None:
    """Write `data` plus a hashed uniform error of `error_variance` to `out`; an infinite variance adds nothing."""
    for i in range(data.size):
        out[i] = (
            data[i] + np.sqrt(3 * error_variance[i]) * hash_to_uniform(data[i], seed)
            if error_variance[i] < np.inf
            else data[i]
        )


class RandomErrorArithmetic(BudgetArithmetic):
    """Samples each operation's error instead of bounding it, so that correlated errors combine realistically.

    As in real rounding, equal values get equal errors.
    """

    def __init__(self, arithmetic_model: ArithmeticModel, seed: int, **options: Any) -> None:
        """Initialize under `arithmetic_model`, with the `options` of `BudgetArithmetic`. `seed` selects the sample."""
        super().__init__(arithmetic_model, **options)
        self.seed = seed

    def _sample_error(self, x: Value) -> Value:
        """Return `x` perturbed by a sample of its error variance, as a Value without error terms.

        Elements with an infinite variance are not perturbed.
        """
        if x.error_variance is None:
            return x
        out = np.empty(x.shape)
        _add_uniform_noise(
            flatten_readonly(x.data.astype(np.float64, copy=False)),
            flatten_readonly(x.error_variance),
            self.seed,
            out.reshape(-1),
        )
        return Value(self, out)

    def _make_result(self, data: Array, error_bound: Any, error_variance: Any, ulps: Any) -> Value:
        """Return the operation's result `data`, perturbed by a sample of its rounding error."""
        return self._sample_error(super()._make_result(data, error_bound, error_variance, ulps))

    def round(self, x: Value, format_name: str) -> Value:
        """Return `x` perturbed by a sample of the error of rounding it to `format_name`."""
        return self._sample_error(super().round(x, format_name))

    def run_recurrence(
        self, step: RecurrenceStep, state: Sequence[Value], sequences: Sequence[Value], shared_inputs: Sequence[Value]
    ) -> list[Value]:
        """Run the recurrence step by step; sampled errors propagate through `state` without a separate estimate."""
        return Arithmetic.run_recurrence(self, step, state, sequences, shared_inputs)
