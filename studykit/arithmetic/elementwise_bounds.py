"""Error bounds of single operations: addition, multiplication, division, library functions and selection."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..formats import (
    FORMATS,
    Array,
    FloatFormat,
    RoundingMode,
    compute_abs_difference,
    compute_ulp,
    flatten_readonly,
    get_float_format,
    round_to_precision,
)
from ..jit import compile_cached
from . import recurrence
from .arithmetic_model import ArithmeticModel
from .exact import Arithmetic, Axes, RecurrenceStep
from .fault_injection import FaultInjection
from .math_functions import MATH_FUNCTIONS, FunctionTolerance, compute_function_tolerance
from .summation_bounds import SIGMAS
from .truncation_error import MatmulBoundOptions
from .value import Value

HALF_ULP = 0.5
RECIPROCAL_ULPS = 1.0  # a quotient may be a product with a reciprocal, which rounds twice
WGSL_DIVISION_ULPS = 2.5  # from WGSL's accuracy table
FOLDING_ROUNDING_COUNT = 2  # a weight is scaled by a normalisation and by a factor; a sum of constants is then scaled
SUBNORMAL_ULPS = 4.0  # a subnormal function result is a scaled normal one, so it is only a few ULP off


@compile_cached(nogil=True, error_model="numpy")
def _add_local_error(
    data: Array,
    error_bound: Array,
    error_variance: Array,
    ulps: Array,
    fmt: FloatFormat,
    underflow_loss: float,
    out: Array,
) -> bool:
    """Add `ulps` ULP of `fmt` to the inherited error of `data`; return True if any result is subnormal.

    The new bounds go to `out[0]` and the variances to `out[1]`. One-element inputs are broadcast.
    `underflow_loss` is the error allowed for a subnormal result. A NaN inherited error becomes infinite, and a
    non-finite local error becomes 0.
    """
    has_underflow = False
    has_elementwise_error = error_bound.size == data.size
    has_elementwise_ulps = ulps.size == data.size
    for i in range(data.size):
        inherited_bound = error_bound[i if has_elementwise_error else 0]
        variance = error_variance[i if has_elementwise_error else 0]
        ulp_count = ulps[i if has_elementwise_ulps else 0]
        inherited_bound = inherited_bound if inherited_bound == inherited_bound else np.inf
        variance = variance if variance == variance else np.inf
        magnitude = abs(data[i]) + inherited_bound
        local_error = ulp_count * fmt.eps * magnitude
        is_subnormal = (magnitude < fmt.min_normal) & (magnitude > 0)
        min_error = (
            max(min(underflow_loss, magnitude), min(ulp_count, SUBNORMAL_ULPS) * fmt.min_subnormal)
            if underflow_loss
            else 0.0
        )
        local_error = max(local_error, min_error) if is_subnormal else local_error
        local_error = local_error if local_error < np.inf else 0.0
        has_underflow |= is_subnormal
        out[0, i] = inherited_bound + local_error
        out[1, i] = variance + local_error * local_error / 3  # the variance of a uniform error
    return has_underflow


@compile_cached(nogil=True)
def _compute_rounding_bound(
    data: Array, error_bound: Array, fmt: FloatFormat, flush_subnormals: bool, out: Array
) -> None:
    """Write to `out` the largest error of rounding `data ± error_bound` to `fmt`, ignoring overflow.

    It is 0 for a zero or non-finite magnitude, and the whole magnitude for a subnormal if `flush_subnormals`.
    """
    unbounded_format = FloatFormat(fmt.eps, fmt.min_subnormal, fmt.min_normal, np.inf)
    for i in range(data.size):
        magnitude = abs(data[i]) + error_bound[i]
        if not 0 < magnitude < np.inf:
            out[i] = 0.0
        elif flush_subnormals and magnitude < fmt.min_normal:
            out[i] = magnitude
        else:
            out[i] = compute_ulp(magnitude, unbounded_format) / 2


def compute_finite_magnitude(x: Value) -> Array:
    """Return the absolute values of `x` in float64, with 0 for infinities and NaNs, which count as exact."""
    magnitudes = np.abs(x.data, dtype=np.float64)
    if magnitudes.max(initial=0) < np.inf:
        return magnitudes
    return np.where(magnitudes < np.inf, magnitudes, 0)


def _is_power_of_two(x: Value) -> bool:
    """Whether every element of `x` is zero or ± a power of two, so that multiplying by it does not round.

    False if `x` is empty or has an error bound.
    """
    if x.error_bound is not None or not x.data.size or abs(math.frexp(float(x.data.flat[0]))[0]) not in (0, 0.5):
        return False
    return x.data.size == 1 or bool(np.isin(np.abs(np.frexp(x.data)[0]), (0, 0.5)).all())


class ElementwiseBounds(Arithmetic):
    """Error bounds of all operations except reductions. `BudgetArithmetic` adds those and documents the options."""

    allows_variant_underflow = False

    def __init__(
        self,
        arithmetic_model: ArithmeticModel | None = None,
        fault_injection: FaultInjection | None = None,
        *,
        flush_subnormals: bool = False,
        simulate_sums: bool = False,
        matmul_options: MatmulBoundOptions | None = None,
    ) -> None:
        """Initialize the bound options, which `BudgetArithmetic` documents, and reset the error statistics."""
        super().__init__(arithmetic_model, fault_injection)
        self.flush_subnormals, self.simulate_sums = flush_subnormals, simulate_sums
        self.matmul_options = matmul_options or MatmulBoundOptions()
        self.has_bias_offset = False  # whether `matmul_options` has offset any value
        self.has_underflow = False
        self.has_narrow_rounding = False  # whether a value is rounded to a format with less precision than float32
        self.has_inexact_constants = False  # whether a formula constant is not representable in the internal format
        self.has_cancellation = False  # whether terms that carry errors cancel, so that relative error has no bound
        # Whether rounding errors can share a sign.
        self.allows_bias = self.arithmetic_model.rounding is not RoundingMode.NEAREST
        # The smallest number of independent errors that the whole result depends on.
        self.effective_sample_size = np.inf
        # The largest number of independent errors that the mean error of the result can have.
        self.bias_sample_count = np.inf

    def begin_node(self, dtype: np.dtype, op: str = "") -> None:
        """Set the internal format for a node of `op` with `dtype` tensors, doubling epsilon for float64."""
        super().begin_node(dtype, op)
        if self.internal_precision == "float64":  # the oracle then errs as much as the provider
            self.fmt = self.fmt._replace(eps=2 * self.fmt.eps)

    @property
    def operation_ulps(self) -> float:
        """The largest error of one addition or multiplication, in ULP: 0.5 when rounding to nearest, else 1."""
        return HALF_ULP if self.arithmetic_model.rounding is RoundingMode.NEAREST else 2 * HALF_ULP

    @property
    def underflow_loss(self) -> float:
        """The largest absolute error that underflow can cause in one result.

        It is the smallest normal number with `flush_subnormals`, else `operation_ulps` times the smallest subnormal. It
        is 0 while an op's alternative formula is evaluated (`is_optional_algorithm`), unless
        `allows_variant_underflow`.
        """
        if self.is_optional_algorithm and not self.allows_variant_underflow:
            return 0.0
        if self.flush_subnormals:
            return self.fmt.min_normal
        return max(self.fmt.min_subnormal * self.operation_ulps, math.ulp(0))

    def _make_result(self, data: Array, error_bound: Any, error_variance: Any, ulps: Any) -> Value:
        """Return `data` as a Value with the inherited `error_bound` and `error_variance`, plus `ulps` of local error.

        Sets `has_underflow` if any result is subnormal.
        """

        def flatten_error_term(error_term: Any) -> Array:
            """Flatten `error_term` to one element, or to one for each element of the result."""
            if np.size(error_term) not in (1, data.size):
                error_term = np.broadcast_to(error_term, data.shape)
            return flatten_readonly(error_term)

        out = np.empty((2, data.size))
        errors = flatten_error_term(error_bound), flatten_error_term(error_variance), flatten_error_term(ulps * 1.0)
        self.has_underflow |= _add_local_error(flatten_readonly(data), *errors, self.fmt, self.underflow_loss, out)
        return Value(self, data, out[0].reshape(data.shape), out[1].reshape(data.shape))

    def _attach_error(self, data: Array, error_bound: Any, error_variance: Any) -> Value:
        """Return `data` as a Value with `error_bound` and `error_variance` broadcast to its shape."""
        return Value(self, data, np.broadcast_to(error_bound, data.shape), np.broadcast_to(error_variance, data.shape))

    def _record_broadcast_errors(self, result: Array, *operands: Value) -> None:
        """Set `allows_bias` if one of `operands` has an error bound and fewer elements than `result`.

        Such an operand is broadcast, so it contributes the same error to many results. Unless it is 0-dimensional,
        `effective_sample_size` is also lowered to its size.
        """
        for operand in operands:
            if operand.error_bound is not None and operand.data.size < result.size:
                self.allows_bias = True
                if operand.ndim:  # a scalar's single rounding error has no long tail
                    self.effective_sample_size = min(self.effective_sample_size, operand.data.size)

    # Node setup, inputs and outputs

    def round(self, x: Value, format_name: str) -> Value:
        """Return `x` with the error of rounding to `format_name` added to its error terms; its data is unchanged.

        Return `x` itself if no error is added. An inexact subnormal element sets `has_underflow`.
        """
        fmt = FORMATS[format_name]
        error_bound, error_variance = x.error_terms
        local_error = np.empty(x.shape)
        _compute_rounding_bound(
            flatten_readonly(x.data),
            flatten_readonly(error_bound + np.zeros(x.shape)),
            fmt,
            self.flush_subnormals,
            local_error.reshape(-1),
        )
        is_exact = (error_bound == 0) & (round_to_precision(x.data, fmt) == x.data)
        if self.flush_subnormals:
            is_exact = is_exact & (np.abs(x.data) >= fmt.min_normal)
        local_error = np.where(is_exact, 0, local_error * (self.operation_ulps / HALF_ULP))
        if not local_error.any():
            return x
        self.has_narrow_rounding |= fmt.eps > FORMATS["float32"].eps
        self.has_underflow |= bool(np.any((local_error > 0) & (np.abs(x.data) < fmt.min_normal)))
        return Value(
            self, x.data, np.asarray(error_bound + local_error), np.asarray(error_variance + local_error**2 / 3)
        )

    def add_constant_folding_error(self, x: Value, dtype: np.dtype) -> Value:
        """Add the error of FOLDING_ROUNDING_COUNT roundings to `dtype` to the constant `x`. Sets `allows_bias`."""
        fmt = get_float_format(dtype)
        magnitudes = compute_finite_magnitude(x)
        rounding_error = np.where(magnitudes > 0, np.maximum(magnitudes * fmt.eps, fmt.min_subnormal) / 2, 0)
        error_bound, error_variance = x.error_terms
        self.allows_bias = True
        return self._attach_error(
            x.data,
            error_bound + FOLDING_ROUNDING_COUNT * rounding_error,
            error_variance + FOLDING_ROUNDING_COUNT * rounding_error**2 / 3,
        )

    def to_value(self, x: Any) -> Value:
        """Convert the constant `x` to a Value, with one rounding error if the internal format cannot represent it.

        That error sets `has_inexact_constants`. A Value is returned as is.
        """
        if isinstance(x, Value):
            return x
        value = super().to_value(x)
        if value.is_integer:
            return value
        if np.array_equal(round_to_precision(value.data, FORMATS[self.internal_precision]), value.data):
            return value
        self.has_inexact_constants = True
        return self._make_result(value.data, 0.0, 0.0, self.operation_ulps)

    def to_float(self, x: Value) -> Value:
        """Convert `x` to float, with one rounding error for integers too large for the internal format's significand."""
        float_value = super().to_float(x)
        max_exact_integer = 2 / self.fmt.eps
        if not x.is_integer or compute_finite_magnitude(float_value).max(initial=0) <= max_exact_integer:
            return float_value
        ulps = np.where(np.abs(float_value.data) > max_exact_integer, self.operation_ulps, 0)
        return self._make_result(float_value.data, *float_value.error_terms, ulps)

    def add_error_bound(self, x: Value, extra_bound: Any) -> Value:
        """Add `extra_bound` to the error bound of `x`, and its square to the error variance.

        Sets `allows_bias`, unless `extra_bound` is all zero, in which case `x` itself is returned.
        """
        if not np.any(extra_bound):
            return x
        error_bound, error_variance = x.error_terms
        self.allows_bias = True
        result = self._attach_error(x.data, error_bound + extra_bound, error_variance + np.square(extra_bound))
        if x.result_range and np.isin(extra_bound, (0, np.inf)).all():
            result.result_range = x.result_range
        return result

    def add_error_variance(
        self, x: Value, compute_variance: Callable[[], Array], outlier_error: Any = 0.0, max_error: Any = np.inf
    ) -> Value:
        """Add `compute_variance()` to the variance of `x`, and SIGMAS deviations plus `outlier_error` to its bound.

        The added error is capped at `max_error`. A NaN or infinite variance or `outlier_error` counts as 0. Sets
        `allows_bias`.
        """
        extra_variance = np.nan_to_num(compute_variance(), posinf=0)
        error_bound, error_variance = x.error_terms
        self.allows_bias = True
        extra_bound = np.fmin(SIGMAS * np.sqrt(extra_variance) + np.nan_to_num(outlier_error, posinf=0), max_error)
        return self._attach_error(
            x.data, error_bound + extra_bound, error_variance + np.fmin(extra_variance, np.square(max_error))
        )

    def limit_error(self, x: Value, max_error: float) -> Value:
        """Cap the error bound of `x` at `max_error` and its variance at `max_error` squared.

        If no bound exceeds `max_error`, return `x` unchanged.
        """
        error_bound, error_variance = x.error_terms
        if np.max(error_bound, initial=0) <= max_error:
            return x
        return self._attach_error(x.data, np.fmin(error_bound, max_error), np.fmin(error_variance, max_error**2))

    def round_to_step(self, x: Value, step: Array) -> Value:
        """Add the error of rounding to a multiple of `step` to the error terms of `x`.

        A NaN or infinite `step` counts as 0. Sets `allows_bias`.
        """
        step = np.nan_to_num(step, posinf=0)
        error_bound, error_variance = x.error_terms
        self.allows_bias = True
        return self._attach_error(x.data, error_bound + step / 2, error_variance + step * step / 12)

    def run_recurrence(
        self, step: RecurrenceStep, state: Sequence[Value], sequences: Sequence[Value], shared_inputs: Sequence[Value]
    ) -> list[Value]:
        """Run the recurrence `step` from `state` and return every state, with error bounds estimated by sampling.

        The arguments and the result are as in `Arithmetic.run_recurrence`. Sets `allows_bias` and `has_recurrence`.
        """
        self.allows_bias = self.has_recurrence = True
        has_bias_offset = self.matmul_options.use_matrix_unit or self.matmul_options.operand_rounding is not None
        return recurrence.sample_recurrence_error(
            self, step, state, sequences, shared_inputs, self.simulate_sums, has_bias_offset
        )

    def propagate_error(self, y: Value, source: Value, slope: Array) -> Value:
        """Add the error of `source`, scaled by the magnitude of `slope`, to the error terms of `y`.

        A non-finite `slope` counts as 0. Return `y` unchanged if `source` has no error bound.
        """
        if source.error_bound is None:
            return y
        self._record_broadcast_errors(y.data, source)
        magnitudes = compute_finite_magnitude(Value(self, slope))
        error_bound, error_variance = y.error_terms
        return self._make_result(
            y.data,
            error_bound + magnitudes * source.error_bound,
            error_variance + magnitudes * magnitudes * source.error_variance,
            0,
        )

    # Elementwise

    def add(self, a: Value, b: Value) -> Value:
        """Return `a + b` with the operands' errors plus one rounding error.

        Integer sums and exact sums of scalar whole numbers get no rounding error. Others update `allows_bias`,
        `effective_sample_size` and `has_cancellation`.
        """
        total = super().add(a, b)
        bound_a, variance_a = a.error_terms
        bound_b, variance_b = b.error_terms
        if total.is_integer:
            return self.add_error_bound(total, bound_a + bound_b)
        if self._is_exact_integer_sum(total, a, b):
            return total
        self._record_broadcast_errors(total.data, a, b)
        # A broadcast addend is rounded identically wherever the sums share a binade.
        self.allows_bias |= min(a.data.size, b.data.size) < total.data.size
        if not self.has_cancellation and (a.error_bound is not None or b.error_bound is not None):
            self.has_cancellation = bool(np.any(2 * np.abs(total.data) < np.abs(a.data)))
        error_variance = 4 * variance_a if a is b else variance_a + variance_b
        return self._make_result(total.data, bound_a + bound_b, error_variance, self.operation_ulps)

    def _is_exact_integer_sum(self, total: Value, a: Value, b: Value) -> bool:
        """Return True if `total` has one element, and `a` and `b` are error-free whole numbers of at most 1/eps.

        That limit on their magnitudes makes the sum exact in the internal format. A loop counter is such a sum, so a
        branch on it is unambiguous.
        """
        if total.data.size != 1 or a.error_bound is not None or b.error_bound is not None:
            return False
        return all(x.data.item() % 1 == 0 and abs(x.data.item()) <= 1 / self.fmt.eps for x in (a, b))

    def mul(self, a: Value, b: Value) -> Value:
        """Return `a * b` with the propagated errors, plus one rounding error unless a factor is a power of two.

        Integer products get no rounding error. Float products update `allows_bias` and `effective_sample_size`.
        """
        product = super().mul(a, b)
        error_bound: Any = 0.0
        error_variance: Any = 0.0
        for x, other in (a, b), (b, a):
            if x.error_bound is not None and x.error_variance is not None:
                # Each operand takes half of the product of the two errors.
                magnitudes = compute_finite_magnitude(other) + other.error_terms[0] / 2
                error_bound = error_bound + magnitudes * x.error_bound
                error_variance = error_variance + magnitudes * magnitudes * x.error_variance
        if product.is_integer:
            return self.add_error_bound(product, error_bound)
        self._record_broadcast_errors(product.data, a, b)
        if a is b:  # the two errors are fully correlated
            error_variance = 2 * error_variance
        is_rounded = not (_is_power_of_two(a) or _is_power_of_two(b))
        return self._make_result(product.data, error_bound, error_variance, self.operation_ulps if is_rounded else 0)

    def div(self, a: Value, b: Value) -> Value:
        """Return `a / b` with the propagated errors plus the error of the division itself.

        The bound is infinite where the error interval of `b` contains 0. Updates `allows_bias` and
        `effective_sample_size`.
        """
        quotient = super().div(a, b)
        self._record_broadcast_errors(quotient.data, a, b)
        error_bound, error_variance = a.error_terms
        if a.error_bound is not None or b.error_bound is not None:
            bound_b, variance_b = b.error_terms
            magnitudes = compute_finite_magnitude(quotient)
            min_divisor = np.maximum(np.abs(b.data) - bound_b, 0)
            is_exact = ((error_bound == 0) & (bound_b == 0)) | np.isnan(a.data) | np.isnan(b.data)
            error_bound = np.where(is_exact, 0, (error_bound + magnitudes * bound_b) / min_divisor)
            error_variance = np.where(
                is_exact, 0, (error_variance + magnitudes * magnitudes * variance_b) / min_divisor / min_divisor
            )
        return self._make_result(quotient.data, error_bound, error_variance, self._compute_division_ulps(b, quotient))

    def _compute_division_ulps(self, divisor: Value, quotient: Value) -> Any:
        """Return the allowed ULP error of computing `quotient` by dividing by `divisor`; 0 for powers of two.

        WGSL's profile or a broadcast `divisor` sets `allows_bias`. A subnormal reciprocal increases the error and sets
        `has_underflow`.
        """
        if divisor.error_bound is None and np.all(np.abs(np.frexp(divisor.data * 1.0)[0]) == 0.5):
            return 0.0
        ulps = RECIPROCAL_ULPS * self.operation_ulps / HALF_ULP
        if self.arithmetic_model.library.is_wgsl:
            ulps = WGSL_DIVISION_ULPS
            self.allows_bias = True
        if self.arithmetic_model.library.format:  # a reciprocal is a library function too
            ulps *= FORMATS[self.arithmetic_model.library.format].eps / self.fmt.eps
        # A broadcast reciprocal has the same error everywhere.
        self.allows_bias |= divisor.data.size < quotient.data.size
        # This factor is above 1 where the reciprocal is subnormal.
        underflow_factor = compute_finite_magnitude(divisor) * self.fmt.min_normal
        if underflow_factor.max(initial=0) <= 1 or not self.underflow_loss:
            return ulps
        self.has_underflow = True
        return ulps * np.clip(underflow_factor, 1, self.fmt.max_finite * self.fmt.min_normal)

    def call(self, name: str, *args: Value) -> Value:
        """Apply the library function `name` to `args`, with the propagated errors plus the library's tolerance.

        Sets `allows_bias`.
        """
        y = super().call(name, *args).data
        self.allows_bias = True
        error_bound: Any = 0.0
        error_variance: Any = 0.0
        for argument_index, x in enumerate(args):
            if x.error_bound is not None and x.error_variance is not None:
                propagated_error = _propagate_argument_error(name, args, argument_index, y)
                error_bound = error_bound + propagated_error
                slope = propagated_error / x.error_bound
                error_variance = error_variance + np.where(x.error_bound > 0, x.error_variance * slope**2, 0)
        tolerance = self._get_function_tolerance(name, args[0].data, y)
        if np.any(tolerance.absolute_error):
            absolute_error = np.where(np.isfinite(y), tolerance.absolute_error, 0)
            error_bound = error_bound + absolute_error
            error_variance = error_variance + absolute_error**2 / 3
        return self._make_result(y, error_bound, error_variance, tolerance.ulps)

    def _get_function_tolerance(self, name: str, x: Array, y: Array) -> FunctionTolerance:
        """Return the error that the arithmetic model's library allows in `y = name(x)`."""
        return compute_function_tolerance(name, x, y, self.fmt, self.arithmetic_model.library)

    def compare(self, relation: Callable[..., Any], a: Value, b: Value) -> Value:
        """Return `relation(a, b)`, with an error bound of 1 where the operands' errors could change the outcome."""
        result = super().compare(relation, a, b)
        combined_bound = a.error_terms[0] + b.error_terms[0]
        if not np.any(combined_bound):
            return result
        may_flip = (compute_abs_difference(a.data, b.data) <= combined_bound) & (combined_bound > 0)
        return self.add_error_bound(result, may_flip.astype(float))

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        """Select from `a` where `condition` is true and from `b` elsewhere, with the selected element's error.

        Where `condition` has a nonzero error bound, the result's bound covers both values.
        """
        a, b = self.to_value(a), self.to_value(b)
        selected = super().where(condition, a, b)
        bound_a, variance_a = a.error_terms
        bound_b, variance_b = b.error_terms
        if a.error_bound is not None or b.error_bound is not None:
            selected = self._attach_error(
                selected.data,
                np.where(condition.data, bound_a, bound_b),
                np.where(condition.data, variance_a, variance_b),
            )
        if condition.error_bound is None:
            return selected
        branch_distance = compute_abs_difference(a.data, b.data) + bound_a + bound_b
        return self.add_error_bound(selected, np.where(condition.error_bound > 0, branch_distance, 0))

    def maximum(self, a: Any, b: Any) -> Value:
        """Return the element-wise maximum of `a` and `b`, with the error of every operand that could be the larger."""
        a, b = self.to_value(a), self.to_value(b)
        max_value = super().maximum(a, b)
        if a.error_bound is None and b.error_bound is None:
            return max_value
        excess_a, variance_a = _compute_excess_over_maximum(a, max_value.data)
        excess_b, variance_b = _compute_excess_over_maximum(b, max_value.data)
        return self._attach_error(max_value.data, np.maximum(excess_a, excess_b), np.maximum(variance_a, variance_b))

    def amax(self, x: Value, axes: Axes) -> Value:
        """Return the maximum of `x` over `axes`, with the error of every element that could be the largest."""
        max_value = super().amax(x, axes)
        if x.error_bound is None:
            return max_value
        excess, error_variance = _compute_excess_over_maximum(x, max_value.data)
        return self._attach_error(
            max_value.data,
            excess.max(axes, keepdims=True, initial=0),
            error_variance.max(axes, keepdims=True, initial=0),
        )

    def apply_step_function(self, step_function: Callable[[Array], Array], x: Value) -> Value:
        """Apply `step_function` to `x`, recording the range of results over the error interval of `x`.

        The error bound covers that range, and is infinite where that of `x` is. An exact `x` gets neither.
        """
        result = super().apply_step_function(step_function, x)
        if x.error_bound is None:
            return result
        low = np.asarray(step_function(x.data - x.error_bound))
        high = np.asarray(step_function(x.data + x.error_bound))
        extra_bound = np.maximum(compute_abs_difference(low, result.data), compute_abs_difference(high, result.data))
        result = self.add_error_bound(result, np.where(x.error_bound < np.inf, extra_bound, np.inf))
        result.result_range = low, high
        return result


def _propagate_argument_error(name: str, args: tuple[Value, ...], argument_index: int, y: Array) -> Array:
    """Return the largest change in `y = name(*args)` that the error of `args[argument_index]` can cause.

    It is capped at 2 for sin and cos, and is infinite for tan where the error interval may contain a pole.
    """
    x = args[argument_index]
    error_bound = x.error_terms[0]
    values = [arg.data for arg in args]
    propagated_error = np.zeros(y.shape)
    for endpoint in x.data - error_bound, x.data + error_bound:
        values[argument_index] = endpoint
        propagated_error = np.maximum(
            propagated_error, compute_abs_difference(MATH_FUNCTIONS[name].reference(*values), y)
        )
    if name in ("sin", "cos"):  # a peak may lie between the ends, and the curvature is at most 1
        return np.fmin(propagated_error + error_bound * error_bound / 2, 2)
    if name == "tan":  # a pole may lie between the ends
        return np.where(error_bound >= np.abs(np.cos(x.data)), np.inf, propagated_error)
    return propagated_error


def _compute_excess_over_maximum(x: Value, max_value: Array) -> tuple[Array, Array]:
    """Return how far each element of `x` plus its error bound exceeds `max_value`, and that element's variance.

    Both are 0 for an element that cannot exceed `max_value`.
    """
    error_bound, error_variance = x.error_terms
    excess = np.fmax(error_bound - compute_abs_difference(max_value, x.data), 0)
    return excess, np.where(excess > 0, error_variance, 0)
