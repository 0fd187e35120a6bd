"""The arithmetic that computes, with each exact value, the error that correct rounding can cause.

Each element has an `error_bound` and a mean square error, `error_variance`. Short formulas use the bound.
In a long sum it grows too fast to be useful, so it is capped at SIGMAS standard deviations, following
Higham and Mary's probabilistic analysis. docs/method.md derives the terms.
"""

import math
from typing import Any

import numpy as np

from ..formats import FORMATS, Array, RoundingMode, get_dtype_name, get_float_format, round_to_precision
from . import summation_bounds, truncation_error
from .elementwise_bounds import ElementwiseBounds, compute_finite_magnitude
from .matrix_units import Datapath
from .split_sums import SplitSum
from .summation_bounds import SIGMAS, PartialSumStatistics, SumErrorBound
from .value import Value


class BudgetArithmetic(ElementwiseBounds):
    """Arithmetic that bounds the error of every correct evaluation of a formula under an arithmetic model.

    The exponent is unbounded above, since an intermediate overflow is not a rounding error. With
    `flush_subnormals`, intermediate subnormals may become zero. With `simulate_sums`, each sum is simulated
    term by term, which is slow but covers terms that are equal, sorted or small enough to be absorbed.
    `matmul_options` can also offset the values, by the largest bias that those options can cause.
    """

    order_margin: float = summation_bounds.ORDER_MARGIN

    def _compute_sum_error(
        self, total: Array, sum_of_squares: Array, term_count: Any, partial_sums: PartialSumStatistics | None
    ) -> SumErrorBound:
        """Return the rounding error of adding `term_count` terms, given their `total` and `sum_of_squares`.

        It includes rounded products, round-toward-zero sums and flushed partial sums where those are enabled, and
        excludes errors inherited from the terms. `partial_sums`, if given, holds simulated statistics that can only
        increase it. Sets `has_underflow` if underflow dominates the rounding error of any sum.
        """
        fmt = self.accumulator_format
        u = fmt.eps / 2
        underflow_loss = fmt.min_subnormal / 2 if self.underflow_loss else 0.0
        sum_error = summation_bounds.estimate_sum_error(
            total, sum_of_squares, term_count, u, underflow_loss, self.order_margin
        )
        is_underflowing = (sum_of_squares > 0) & (sum_of_squares * u * u < term_count * underflow_loss * underflow_loss)
        self.has_underflow |= bool(np.any(is_underflowing))
        if self.arithmetic_model.products:
            product_roundoff = FORMATS[self.arithmetic_model.products].eps / 2
            sum_error = SumErrorBound(
                sum_error.error_bound + product_roundoff * np.sqrt(term_count * sum_of_squares),
                sum_error.variance + product_roundoff * product_roundoff / 3 * sum_of_squares,
            )
        if self.arithmetic_model.sum_rounding is RoundingMode.TOWARD_ZERO:  # each addition loses half a ULP on average
            drift = term_count * u * np.sqrt(summation_bounds.estimate_partial_mean_square(total, sum_of_squares))
            sum_error = SumErrorBound(2 * sum_error.error_bound, sum_error.variance, drift)
        # A partial sum may be flushed at the start or near zero; `simulate_sums` finds flushed terms.
        if self.flush_subnormals and self.underflow_loss:
            flush_error = np.minimum(
                summation_bounds.FLUSHED_PARTIAL_COUNT * fmt.min_normal, np.sqrt(term_count * sum_of_squares)
            )
            sum_error = SumErrorBound(
                sum_error.error_bound + flush_error, sum_error.variance + flush_error * flush_error / 3, sum_error.drift
            )
        if partial_sums:
            variance = u * u / 3 * (partial_sums.partial_squares + sum_of_squares)
            is_dependent = variance > summation_bounds.DEPENDENT_VARIANCE_RATIO * sum_error.variance
            variance = np.where(is_dependent, variance, sum_error.variance)
            sum_error = SumErrorBound(
                np.maximum(sum_error.error_bound, partial_sums.drift),
                variance,
                np.maximum(sum_error.drift, partial_sums.drift),
            )
        return sum_error

    def _make_sum_value(self, total: Array, sum_error: SumErrorBound, error_bound: Any, error_variance: Any) -> Value:
        """Return `total` as a Value whose error is `sum_error` plus the terms' `error_bound` and `error_variance`.

        The bound is capped at `sum_error.drift` (the systematic error) plus SIGMAS standard deviations, or at one
        rounding of `total` if that is larger. It is 0 where `total` is not finite. A nonzero drift sets `allows_bias`.
        """
        error_variance = error_variance + sum_error.variance
        single_rounding_error = self.fmt.eps / 2 * np.abs(total)
        probabilistic_bound = np.maximum(sum_error.drift + SIGMAS * np.sqrt(error_variance), single_rounding_error)
        # `fmin` skips a variance that overflowed float64.
        error_bound = np.fmin(error_bound + sum_error.error_bound, probabilistic_bound)
        if np.any(sum_error.drift):
            self.allows_bias = True
            error_variance = error_variance + sum_error.drift**2
        is_finite = np.isfinite(total)
        if not is_finite.all():
            error_bound = np.where(is_finite, error_bound, 0)
            error_variance = np.where(is_finite, error_variance, 0)
        return self._make_result(np.asarray(total), error_bound, error_variance, 0)

    def _record_cancellation(self, total: Array, sum_of_squares: Array) -> None:
        """Set `has_cancellation` if any `total` is below half of the square root of its `sum_of_squares`."""
        self.has_cancellation = self.has_cancellation or bool(np.any(total * total < sum_of_squares / 4))

    def _sum_rows(self, rows: Value) -> Value:
        """Sum `rows` along the last axis and bound the error of the result. Updates `has_cancellation`."""
        *batch_shape, term_count = rows.shape
        total = rows.data.sum(-1)
        sum_of_squares = np.einsum("...i,...i->...", rows.data, rows.data)
        self._record_cancellation(total, sum_of_squares)
        partial_sums = None
        if self.simulate_sums:
            flat_statistics = summation_bounds.simulate_partial_sums(
                rows.data.reshape(math.prod(batch_shape), term_count),
                np.ones((term_count, 1)),
                self.accumulator_format,
                self.flush_subnormals,
            )
            partial_sums = PartialSumStatistics(
                flat_statistics.partial_squares.reshape(batch_shape), flat_statistics.drift.reshape(batch_shape)
            )
        sum_error = self._compute_sum_error(total, sum_of_squares, term_count, partial_sums)
        if rows.error_bound is None or rows.error_variance is None:
            return self._make_sum_value(total, sum_error, 0.0, 0.0)
        return self._make_sum_value(total, sum_error, rows.error_bound.sum(-1), rows.error_variance.sum(-1))

    def cumsum(self, x: Value) -> Value:
        """Return the running sums of `x` along the last axis, with error bounds.

        A float `x` sets `allows_bias` and updates `effective_sample_size` and `has_cancellation`. Integer sums that
        overflow are marked as unspecified.
        """
        total = super().cumsum(x)
        error_bound, error_variance = (np.cumsum(error + np.zeros(x.shape), -1) for error in x.error_terms)
        if x.is_integer:
            float_estimate = np.cumsum(x.data, -1, dtype=float)
            return self.mark_integer_overflow(self.add_error_bound(total, error_bound), float_estimate)
        # Each running sum includes the errors of all earlier ones.
        self.allows_bias = True
        self.effective_sample_size = min(self.effective_sample_size, max(1, math.prod(x.shape[:-1])))
        sum_of_squares = np.cumsum(x.data**2, -1)
        self._record_cancellation(total.data, sum_of_squares)
        partial_sums = None
        if self.simulate_sums:
            partial_sums = summation_bounds.simulate_running_sums(x.data, self.accumulator_format)
        sum_error = self._compute_sum_error(total.data, sum_of_squares, np.arange(1, x.shape[-1] + 1), partial_sums)
        return self._make_sum_value(total.data, sum_error, error_bound, error_variance)

    def _compute_float_dot(self, a: Value, b: Value, addend: Value | None) -> Value:
        """Return `a @ b + addend` with error bounds that cover the hardware behaviour in `matmul_options`.

        If a matrix unit may truncate the sums, the data is shifted by the largest expected truncation error; with
        `matmul_options.separate_bias`, the bound is widened by it instead. Updates `has_cancellation`,
        `bias_sample_count`, `allows_bias` and `has_bias_offset`.
        """
        if self.may_round_operands:
            a, b = self._round_operand(a), self._round_operand(b)
        split_sum = self.matmul_options.split_sum
        if split_sum and self.is_matrix_product and a.shape[-1] == split_sum.term_count:
            return self._compute_split_dot(split_sum, a, b, addend)
        total = super()._compute_float_dot(a, b, addend).data
        sum_of_squares = summation_bounds.sum_squared_products(a.data, b.data)
        term_count: Any = self._count_additions(a, b)
        term_count = (
            math.ceil(term_count / self.matmul_options.block_size) if self.matmul_options.block_size > 1 else term_count
        )
        error_bound: Any = 0.0
        error_variance: Any = 0.0
        if a.error_bound is not None:
            error_bound = a.error_bound @ (compute_finite_magnitude(b) + b.error_terms[0])
            error_variance = a.error_variance @ (b.data * b.data)
            self._record_shared_operand_errors(total, a.data.size // max(a.shape[-1], 1))
        if b.error_bound is not None:
            error_bound = error_bound + compute_finite_magnitude(a) @ b.error_bound
            error_variance = error_variance + (a.data * a.data) @ b.error_variance
            self._record_shared_operand_errors(total, b.data.size // max(b.shape[-2], 1))
        if addend is not None:
            error_bound = error_bound + addend.error_terms[0]
            error_variance = error_variance + addend.error_terms[1]
            # An accumulator initialized with `addend` contains it in every partial sum.
            sum_of_squares = sum_of_squares + 2 * addend.data**2
            term_count += 1
        self._record_cancellation(total, sum_of_squares)
        partial_sums = None
        if self.simulate_sums:
            partial_sums = summation_bounds.simulate_partial_sums(
                a.data, b.data, self.accumulator_format, self.flush_subnormals
            )
        sum_error = self._compute_sum_error(total, sum_of_squares, term_count, partial_sums)
        if datapaths := self._get_truncating_datapaths():
            excess_mean_square = truncation_error.compute_excess_mean_square(
                total, sum_of_squares, term_count, partial_sums
            )
            sign_surplus = summation_bounds.sum_product_signs(a.data, b.data)
            truncation = truncation_error.estimate_truncation_error(
                total, sum_of_squares, sign_surplus, term_count, datapaths, excess_mean_square
            )
            self.has_bias_offset = self.allows_bias = True
            mean_error = np.nan_to_num(truncation.mean, posinf=0, neginf=0)
            sum_error = sum_error.add_variance(truncation.variance)
            if self.matmul_options.separate_bias:
                # Rounding follows, so the bound must cover sums with and without `mean_error`.
                sum_error = SumErrorBound(
                    sum_error.error_bound + np.abs(mean_error), sum_error.variance, sum_error.drift + np.abs(mean_error)
                )
            else:
                total = total + mean_error
        return self._make_sum_value(total, sum_error, error_bound, error_variance)

    def _compute_split_dot(self, split_sum: SplitSum, a: Value, b: Value, addend: Value | None) -> Value:
        """Return `a @ b + addend` as `split_sum` computes it, with a bound that is wide only near a tie.

        The errors of the operands are left out, so that the result admits only a kernel that it reproduces.
        """
        low, nominal, high = split_sum.compute_range(a.data, b.data, 0.0 if addend is None else addend.data)
        error_bound = np.maximum(high - nominal, nominal - low)
        self.allows_bias = True
        return self._make_result(nominal, error_bound, error_bound**2, split_sum.part_count * self.operation_ulps)

    def dot_with_bias(self, a: Value, b: Value, bias: Value | None) -> Value:
        """Return `a @ b + bias` with error bounds; `bias` may be None.

        If both `matmul_options.separate_bias` and `can_separate_bias` are true, the product is rounded to the tensor
        type before `bias` is added.
        """
        if bias is None or not (self.matmul_options.separate_bias and self.can_separate_bias):
            return super().dot_with_bias(a, b, bias)
        return self.add_bias(self.dot(a, b), bias)

    def add_bias(self, product: Value, bias: Value) -> Value:
        """Return `product + bias` with error bounds.

        If both `matmul_options.separate_bias` and `can_separate_bias` are true, `product` is first rounded to the
        tensor type: an element whose whole error interval rounds to one value becomes exactly that value, and the
        others get the rounding error added to their bounds.
        """
        if not (self.matmul_options.separate_bias and self.can_separate_bias):
            return super().add_bias(product, bias)
        # Where the product's own error cannot change the stored value, that value is known exactly. So this
        # algorithm admits its own results, and not every error of their size.
        fmt, error_bound = get_float_format(self.dtype), product.error_terms[0]
        stored = round_to_precision(product.data - error_bound, fmt)
        is_certain = (stored == round_to_precision(product.data + error_bound, fmt)) & np.isfinite(stored)
        uncertain = self.round(product, get_dtype_name(self.dtype))
        return self.where(Value(self, is_certain), Value(self, stored), uncertain) + bias

    def _record_shared_operand_errors(self, product: Array, vector_count: int) -> None:
        """Lower `bias_sample_count` to `vector_count` (at least 1), if that is below the size of `product`.

        `vector_count` is the number of rows or columns of an operand that has errors. The error of one such vector
        reaches a whole row or column of `product`, and can have one sign there.
        """
        if vector_count < product.size:
            self.bias_sample_count = min(self.bias_sample_count, max(vector_count, 1))

    def _count_additions(self, a: Value, b: Value) -> float:
        """Return the inner dimension of `a @ b`, as the number of rounded additions in each element.

        `AverageCaseBound` overrides this to leave out zero terms.
        """
        return a.shape[-1]

    def _round_operand(self, x: Value) -> Value:
        """Return the matrix product operand `x` with the error of rounding it to the model's `operands` format.

        If `matmul_options.operand_rounding` is set, the data is also rounded in that mode. Unless `x` is exact in that
        format, this sets `allows_bias`, and `has_bias_offset` if the data is rounded.
        """
        rounded = self.round(x, self.arithmetic_model.operands)
        if rounded is x:
            return x
        self.allows_bias = True  # an operand's error affects a whole row of results
        if self.matmul_options.operand_rounding is None:
            return rounded
        self.has_bias_offset = True
        values = round_to_precision(
            x.data, FORMATS[self.arithmetic_model.operands], self.matmul_options.operand_rounding
        )
        return Value(self, values, rounded.error_bound, rounded.error_variance)

    def _get_truncating_datapaths(self) -> set[Datapath]:
        """Return the matrix unit datapaths that may compute the current product with truncated accumulation.

        The set is empty unless `matmul_options` allows a matrix unit and the accumulator is float32.
        """
        if not self.matmul_options.use_matrix_unit or self.accumulator_format != FORMATS["float32"]:
            return set()
        datapaths = (
            operand_formats.get_datapath(unit)
            for operand_formats in self.node_matrix_unit_formats
            for unit in self.arithmetic_model.matrix_units
        )
        return {datapath for datapath in datapaths if datapath}

    def _multiply_rows(self, rows: Value) -> Value:
        """Multiply `rows` along the last axis and bound the error of the result."""
        total = super()._multiply_rows(rows)
        magnitudes = np.abs(rows.data)
        u = self.fmt.eps * self.operation_ulps
        multiplication_count = max(rows.shape[-1] - 1, 0)
        relative_error: Any = multiplication_count * u
        relative_variance: Any = multiplication_count * u * u / 3
        if rows.error_bound is not None and rows.error_variance is not None:
            is_inexact = rows.error_bound > 0
            inherited_error = np.where(is_inexact, rows.error_bound / magnitudes, 0).sum(-1)
            inherited_variance = np.where(is_inexact, rows.error_variance / magnitudes**2, 0).sum(-1)
            relative_error = relative_error + inherited_error
            relative_variance = relative_variance + inherited_variance
        relative_error = np.expm1(np.minimum(relative_error, SIGMAS * np.sqrt(relative_variance)))
        total_magnitude = compute_finite_magnitude(total)
        error_bound = relative_error * total_magnitude
        error_variance = relative_variance * total_magnitude**2
        return self._make_result(total.data, error_bound, error_variance, 0)
