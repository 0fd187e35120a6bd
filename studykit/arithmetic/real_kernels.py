"""The errors that real kernels have, where a budget bounds those that any correct kernel may have.

`KernelEmulation` and `KernelBound` describe the same kernel. The first draws its errors, and the second says how they
vary between elements. Tolerances are fitted to both; no verdict uses them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..formats import FORMATS, Array, FloatFormat, RoundingMode, get_dtype_name, round_to_precision
from .arithmetic_model import ArithmeticModel
from .budget import BudgetArithmetic
from .emulation import EmulatedArithmetic, KernelConfig
from .exact import Arithmetic
from .math_functions import MATH_FUNCTIONS, FunctionTolerance
from .matrix_units import PROMOTION_INTERVAL, OperandFormats
from .split_sums import PartReduction, SplitSum
from .summation_bounds import PartialSumStatistics, SumErrorBound, estimate_sum_error, sum_squared_products
from .summation_orders import SummationOrder
from .truncation_error import MatmulBoundOptions, estimate_truncation_error
from .value import Value

BLOCK_LENGTH = 512  # terms in one accumulator of a product; the blocks of MKL, OpenBLAS and MLAS are no longer
_UNSPLIT_RATIO = 1.5  # libraries avoid a short last block
_MAX_NARROW_COLUMN_COUNT = 16  # MLAS doubles its blocks for a product with no more columns
MAX_UNSPLIT_PRODUCT_LENGTH = 2 * BLOCK_LENGTH
LANE_COUNT = 8  # accumulators of a reduction: one vector of AVX2, or two of SSE or NEON
SPLIT_PART_COUNT = 8  # cuBLAS splits the sums of a small product into up to this many 16-bit parts
MIN_SPLIT_LENGTH = 256  # a shorter sum is not split
MIN_LANE_LENGTH = 32  # a kernel spreads a reduction over lanes only where each gets about this many terms
# These add each result's terms one by one in any kernel.
_SEQUENTIAL_OPS = ("AveragePool", "LpPool", "RoiAlign", "ScatterElements", "ScatterND", "Col2Im")
_MODELLED_VARIANCE_FRACTION = 0.3  # real FFTs and Winograd convolutions have under this share of their model's
_OUTLIER_FRACTION = 1 / 16  # of an outlier's bound; a tolerance is six such deviations, which real outliers stay below
_MAX_LANE_LENGTH = 2**12  # a kernel for longer rows adds them in parts
_OUTLIER_WORK = 2**18  # terms of a sampled product that are emulated; a transformer has a few dozen outlier sums
_CANCELLATION_SIGMAS = 4  # a sum within this many deviations of zero is near zero for some other inputs
_HALF_PRECISION_ERROR = 1.0  # a 16-bit function is a float32 one whose result is rounded, or nearly so
# The mean square of ULP / (eps·|x|) over a binade. A budget takes every ULP at its largest.
_MEAN_SQUARE_ULP_FRACTION = 3 / (8 * math.log(2))


@dataclass(frozen=True)
class KernelStyle:
    """The choices of a kernel that decide the size of its errors. The defaults are those of the usual libraries."""

    block_length: int = BLOCK_LENGTH  # the terms that one accumulator of a product takes; 0 is all of them
    vectorizes_reductions: bool = True  # other sums have up to LANE_COUNT accumulators, and not one
    uses_matrix_unit: bool = False  # the arithmetic model's first one
    splits_sums: bool = False  # a product of 16-bit tensors adds SPLIT_PART_COUNT parts in their type
    separate_bias: bool = False  # a product is stored in the tensors' 16-bit type before its bias is added
    operand_rounding: RoundingMode = RoundingMode.NEAREST
    uses_exp2: bool = False  # exp(x) is exp2(x·log2 e), with a rounded product

    def select_order(self, arithmetic: Arithmetic, term_count: int, column_count: int | None) -> SummationOrder:
        """Return the order of a sum of `term_count` terms: of a product with `column_count` columns, or of a reduction.

        A product's 16-bit accumulator takes all the terms.
        """
        if column_count is not None:
            is_wide = arithmetic.accumulator_format.eps <= FORMATS["float32"].eps
            # A sum that is a little longer than a block is not split. From there on, no longer sum errs less.
            unsplit_size = math.ceil((_UNSPLIT_RATIO * self.block_length) ** 2 / max(term_count, 1))
            block_size = self.block_length * (2 if column_count <= _MAX_NARROW_COLUMN_COUNT else 1)
            return SummationOrder("", block_size=max(block_size, unsplit_size) if is_wide else 0)
        is_vectorized = self.vectorizes_reductions and arithmetic.op_name not in _SEQUENTIAL_OPS
        lane_count = max(min(LANE_COUNT, math.ceil(term_count / MIN_LANE_LENGTH)), term_count // _MAX_LANE_LENGTH, 1)
        return SummationOrder("", lane_count=lane_count if is_vectorized else 1, is_pairwise=True)

    def is_tree_scan(self, arithmetic: Arithmetic) -> bool:
        """Return True if running sums are computed in a tree, as a GPU does. One 16-bit accumulator would stagnate."""
        return self.vectorizes_reductions and arithmetic.accumulator_format.eps > FORMATS["float32"].eps

    def is_split(self, arithmetic: Arithmetic, term_count: int) -> bool:
        """Return True if the current product of `arithmetic`, of `term_count` terms, adds 16-bit parts."""
        can_split = arithmetic.is_matrix_product and arithmetic.can_separate_bias
        return self.splits_sums and can_split and term_count >= MIN_SPLIT_LENGTH


def _get_usual_error(name: str, fmt: FloatFormat) -> float:
    """Return the largest relative error of the function `name` in the usual math libraries, in epsilons of `fmt`."""
    return _HALF_PRECISION_ERROR if fmt.eps > FORMATS["float32"].eps else MATH_FUNCTIONS[name].usual_error


def _find_saturated_results(y: Array) -> Array:
    """Return the mask of the results `y` that are ±1 even in float64. Libraries return them exactly."""
    return np.asarray(np.abs(y) == 1)


def _has_mixed_signs(values: Array) -> bool:
    """Return True if `values` has both a negative and a positive element."""
    return bool(values.min(initial=0) < 0 < values.max(initial=0))


def _find_largest_elements(values: Array, count: int) -> tuple[Array, ...]:
    """Return the indices of the `count` largest of `values`, or of all if there are fewer."""
    start = max(values.size - count, 0)
    return np.unravel_index(np.argpartition(values, start, axis=None)[start:], values.shape)


def _remove_overflow(fmt: FloatFormat) -> FloatFormat:
    """Return `fmt` with the largest finite value of float64."""
    return fmt._replace(max_finite=FORMATS["float64"].max_finite)


def _count_accumulators(order: SummationOrder, term_count: int) -> int:
    """Return the number of accumulators in which `order` adds `term_count` terms."""
    return order.lane_count or (math.ceil(term_count / order.block_size) if order.block_size and term_count else 1)


class KernelBound(BudgetArithmetic):
    """The error bound and variance of the kernel `style`, with the usual math libraries."""

    def __init__(self, arithmetic_model: ArithmeticModel, style: KernelStyle) -> None:
        """Initialize for a kernel of `style` under `arithmetic_model`."""
        is_truncating = style.operand_rounding is not RoundingMode.NEAREST
        matmul_options = MatmulBoundOptions(
            use_matrix_unit=style.uses_matrix_unit,
            operand_rounding=style.operand_rounding if is_truncating else None,
        )
        super().__init__(arithmetic_model, matmul_options=matmul_options)
        self.style = style
        self._accumulator_count = 1  # of the sum that is being bounded
        self._is_tree_scan = self._has_mixed_signs = False

    def _record_cancellation(self, total: Array, sum_of_squares: Array) -> None:
        """Set `has_cancellation` if terms cancel in `total`, or may do so for other inputs of the same kind."""
        super()._record_cancellation(total, sum_of_squares)
        may_cancel = self._has_mixed_signs and np.any(total * total < _CANCELLATION_SIGMAS**2 * sum_of_squares)
        self.has_cancellation = self.has_cancellation or bool(may_cancel)

    def _get_function_tolerance(self, name: str, x: Array, y: Array) -> FunctionTolerance:
        """Return the error of the usual libraries in `y = name(x)`."""
        ulps = _get_usual_error(name, self.fmt) + (np.abs(x) if self.style.uses_exp2 and name == "exp" else 0)
        return FunctionTolerance(np.where(_find_saturated_results(y), 0, ulps))

    def add_modelled_error(
        self, x: Value, compute_variance: Callable[[Arithmetic], Array], outlier_error: Any = 0.0
    ) -> Value:
        """Return `x` with the modelled variance. It includes a share of `outlier_error`, which few elements have."""
        outlier_variance = np.square(_OUTLIER_FRACTION * outlier_error)
        return self.add_error_variance(x, lambda: compute_variance(self) + outlier_variance, outlier_error)

    def _sum_rows(self, rows: Value) -> Value:
        """Sum `rows` along the last axis, in the style's lanes."""
        order = self.style.select_order(self, rows.shape[-1], None)
        self._accumulator_count = _count_accumulators(order, rows.shape[-1])
        self._has_mixed_signs = _has_mixed_signs(rows.data)
        return super()._sum_rows(rows)

    def cumsum(self, x: Value) -> Value:
        """Return the running sums of `x`, in one accumulator or in a tree."""
        self._accumulator_count, self._is_tree_scan = 1, self.style.is_tree_scan(self)
        self._has_mixed_signs = _has_mixed_signs(x.data)
        total = super().cumsum(x)
        self._is_tree_scan = False
        return total

    def _compute_float_dot(self, a: Value, b: Value, addend: Value | None) -> Value:
        """Return `a @ b + addend`, in the style's blocks or 16-bit parts."""
        term_count = a.shape[-1]
        order = self.style.select_order(self, term_count, b.shape[-1])
        self._accumulator_count = _count_accumulators(order, term_count)
        self._has_mixed_signs = _has_mixed_signs(a.data) or _has_mixed_signs(b.data)
        total = super()._compute_float_dot(a, b, addend)
        if not self.style.is_split(self, term_count):
            return total
        roundoff = FORMATS[get_dtype_name(self.dtype)].eps / 2
        sum_of_squares = sum_squared_products(a.data, b.data)
        part_error = estimate_sum_error(total.data, sum_of_squares, SPLIT_PART_COUNT, roundoff, 0.0)
        return self.add_error_variance(total, lambda: part_error.variance)

    def _compute_sum_error(
        self, total: Array, sum_of_squares: Array, term_count: Any, partial_sums: PartialSumStatistics | None
    ) -> SumErrorBound:
        """Return the errors of the accumulators, which each take an equal share of the terms, and of their sum."""
        count = self._accumulator_count
        if self._is_tree_scan:  # each sum passes through one addition for each level
            term_count = np.ceil(np.log2(term_count)) + 1
        if count == 1:
            return super()._compute_sum_error(total, sum_of_squares, term_count, None)
        share = super()._compute_sum_error(total / count, sum_of_squares / count, max(term_count / count, 1), None)
        merge = super()._compute_sum_error(total, sum_of_squares, count, None)
        return SumErrorBound(
            count * share.error_bound + merge.error_bound,
            count * share.variance + merge.variance,
            count * share.drift + merge.drift,
        )

    def dot_with_bias(self, a: Value, b: Value, bias: Value | None) -> Value:
        """Return `a @ b + bias`; `bias` may be None."""
        return _multiply_and_add_bias(self, a, b, bias)

    def add_bias(self, product: Value, bias: Value) -> Value:
        """Return `product + bias`."""
        return _store_product(self, product) + bias


class KernelEmulation(EmulatedArithmetic):
    """Emulates the kernel `style`. It divides through reciprocals, and its functions err as the usual libraries do."""

    def __init__(
        self, arithmetic_model: ArithmeticModel, style: KernelStyle, seed: int, max_emulated_work: float
    ) -> None:
        """Initialize for a kernel of `style` under `arithmetic_model`; `seed` selects the functions' errors.

        A product of more than `max_emulated_work` terms in all is computed exactly, and gets a random error.
        """
        matrix_unit = next(iter(arithmetic_model.matrix_units), None) if style.uses_matrix_unit else None
        kernel_config = KernelConfig(reciprocal=True, operand_rounding=style.operand_rounding, matrix_unit=matrix_unit)
        super().__init__(arithmetic_model, None, kernel_config)
        self.style = style
        self._rng = np.random.default_rng(seed)
        self._max_emulated_work = max_emulated_work

    def begin_node(self, dtype: np.dtype, op: str = "") -> None:
        """Set the internal format for a node of `op` with `dtype` tensors, without its upper limit."""
        super().begin_node(dtype, op)
        self.fmt = _remove_overflow(self.fmt)

    @property
    def accumulator_format(self) -> FloatFormat:
        """The format of running sums, without its upper limit."""
        return _remove_overflow(super().accumulator_format)

    def round(self, x: Value, format_name: str) -> Value:
        """Round `x` to the precision of `format_name`. An overflow is a fault, so it is only recorded."""
        if not self.overflow_format and FORMATS[format_name].eps > FORMATS["float32"].eps:
            self._record_overflow(x.data, round_to_precision(x.data, FORMATS[format_name]), format_name)
        fmt = _remove_overflow(FORMATS[format_name])
        return Value(self, round_to_precision(x.data, fmt, self.arithmetic_model.rounding))

    def call(self, name: str, *args: Value) -> Value:
        """Apply the library function `name` to `args`, with a random error up to that of the usual libraries."""
        if name == "exp" and self.style.uses_exp2:
            args = (Value(self, (args[0] * math.log2(math.e)).data * math.log(2)),)
        y = Arithmetic.call(self, name, *args).data
        max_error = (_get_usual_error(name, self.fmt) - 1 / 2) * self.fmt.eps * y
        is_exact = _find_saturated_results(y) | (y == 0) | ~np.isfinite(y)
        perturbed = np.where(is_exact, y, y + max_error * self._rng.triangular(-1, 0, 1, y.shape))
        return self._round_to_internal(Value(self, perturbed))

    def add_error_bound(self, x: Value, extra_bound: Any) -> Value:
        """Return the float `x` with a random error of up to half `extra_bound`, an error that the formula only bounds."""
        if x.is_integer:
            return x
        max_error = np.nan_to_num(extra_bound, posinf=0) / 2
        return replace(x, data=np.asarray(x.data + max_error * self._rng.uniform(-1, 1, x.shape)))

    def add_modelled_error(
        self, x: Value, compute_variance: Callable[[Arithmetic], Array], outlier_error: Any = 0.0
    ) -> Value:
        """Return `x` with a normal error of the modelled variance, which includes a share of `outlier_error`."""
        bounds = KernelBound(self.arithmetic_model, self.style)
        bounds.begin_node(self.dtype, self.op_name)
        variance = bounds.add_modelled_error(Value(bounds, x.data), compute_variance, outlier_error).error_terms[1]
        noise = np.sqrt(_MODELLED_VARIANCE_FRACTION * variance) * self._rng.normal(size=x.shape)
        return self._round_to_internal(Value(self, x.data + noise))

    def cumsum(self, x: Value) -> Value:
        """Return the running sums of `x` along the last axis. A tree adds sums 1, 2, 4 and so on elements apart."""
        if x.is_integer or not self.style.is_tree_scan(self):
            return super().cumsum(x)
        sums = x.data.copy()
        for level in range((x.shape[-1] - 1).bit_length()):
            distance = 2**level
            sums[..., distance:] = round_to_precision(
                sums[..., distance:] + sums[..., :-distance], self.accumulator_format
            )
        return Value(self, sums)

    @property
    def _has_exact_products(self) -> bool:
        """Whether the accumulator is wider than the steps, so that it takes the products unrounded."""
        return self.accumulator_format.eps < self.fmt.eps

    def _select_order(self, term_count: int, column_count: int | None) -> SummationOrder:
        """Return the style's order for a sum of `term_count` terms."""
        return self.style.select_order(self, term_count, column_count)

    def _emulate_product(self, a: Array, b: Array, operand_formats: OperandFormats | None) -> Value:
        """Return `a @ b` as the style's kernel computes it from operands in `operand_formats`."""
        term_count = a.shape[-1]
        if self.style.is_split(self, term_count):
            part_length = math.ceil(term_count / SPLIT_PART_COUNT)
            split_sum = SplitSum(term_count, part_length, PartReduction.NARROW, get_dtype_name(self.dtype))
            return Value(self, split_sum.compute_range(a, b, 0.0)[1])
        if max(a.size * b.shape[-1], b.size * a.shape[-2]) > self._max_emulated_work:
            return self._sample_product(a, b, operand_formats)
        return super()._emulate_product(a, b, operand_formats)

    def _get_split_length(self, operand_formats: OperandFormats) -> int:
        """Return PROMOTION_INTERVAL for float8 operands, unless the style has one accumulator; otherwise 0."""
        return PROMOTION_INTERVAL if operand_formats.common_type == "float8" and self.style.block_length else 0

    def _sample_product(self, a: Array, b: Array, operand_formats: OperandFormats | None) -> Value:
        """Return `a @ b` plus a random error with the variance of the style's order, and any matrix unit's bias.

        The error has Laplace's distribution, whose tail is that of a sum with random partial sums. A large 16-bit
        sum also absorbs its small terms, which biases it, so the elements that err most are emulated term by term.
        """
        total, sum_of_squares = a @ b, sum_squared_products(a, b)
        nonzero_fraction = min(np.count_nonzero(x) / x.size for x in (a, b))  # adding zero is exact
        term_count = max(a.shape[-1] * nonzero_fraction, 1)
        unit, fmt = self.kernel_config.matrix_unit, self.accumulator_format
        datapath = operand_formats.get_datapath(unit) if unit and operand_formats else None
        count = _count_accumulators(self._select_order(a.shape[-1], b.shape[-1]), a.shape[-1])
        if datapath:  # its accumulator rounds once for each block of terms
            count, term_count = 1, max(term_count / datapath.block_size, 1)
        # Averaged over the orders, a share's partial sums have this margin.
        margin = 3 - 2 / count
        share = estimate_sum_error(total / count, sum_of_squares / count, term_count / count, fmt.eps / 2, 0.0, margin)
        merge = estimate_sum_error(total, sum_of_squares, count, fmt.eps / 2, 0.0, 1)
        variance = count * share.variance + merge.variance * (count > 1)
        if datapath and fmt.eps == FORMATS["float32"].eps:
            zeros = np.zeros(total.shape)
            truncation = estimate_truncation_error(total, sum_of_squares, zeros, a.shape[-1], {datapath}, zeros)
            total, variance = total + truncation.mean, truncation.variance
        scale = np.nan_to_num(np.sqrt(_MEAN_SQUARE_ULP_FRACTION / 2 * variance), posinf=0)
        product = round_to_precision(total + scale * self._draw_laplace_noise(total.shape), fmt)
        if fmt.eps > FORMATS["float32"].eps:
            largest_indices = _find_largest_elements(scale, max(_OUTLIER_WORK // a.shape[-1], 1))
            product[largest_indices] = self._emulate_elements(a, b, largest_indices, operand_formats)
        return Value(self, product)

    def _emulate_elements(
        self, a: Array, b: Array, indices: tuple[Array, ...], operand_formats: OperandFormats | None
    ) -> Array:
        """Return `(a @ b)[indices]`, emulated term by term."""
        *batch_indices, row_indices, column_indices = indices
        batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        rows = np.broadcast_to(a, batch_shape + a.shape[-2:])[*batch_indices, row_indices]
        columns = np.broadcast_to(b, batch_shape + b.shape[-2:]).mT[*batch_indices, column_indices]
        return super()._emulate_product(rows[:, None, :], columns[:, :, None], operand_formats).data.ravel()

    def _draw_laplace_noise(self, shape: tuple[int, ...]) -> Array:
        """Return standard Laplace variables, as differences of exponential ones, which numpy draws much faster."""
        return np.subtract(*self._rng.standard_exponential((2, *shape), np.float32))

    def dot_with_bias(self, a: Value, b: Value, bias: Value | None) -> Value:
        """Return `a @ b + bias`; `bias` may be None."""
        return _multiply_and_add_bias(self, a, b, bias)

    def add_bias(self, product: Value, bias: Value) -> Value:
        """Return `product + bias`."""
        return _store_product(self, product) + bias


def _multiply_and_add_bias(arithmetic: KernelBound | KernelEmulation, a: Value, b: Value, bias: Value | None) -> Value:
    """Return `a @ b + bias` in `arithmetic`, in two steps if its style adds the bias separately."""
    if bias is None or not arithmetic.style.separate_bias:
        return arithmetic.dot(a, b, bias)
    return arithmetic.add_bias(arithmetic.dot(a, b), bias)


def _store_product(arithmetic: KernelBound | KernelEmulation, product: Value) -> Value:
    """Return `product`, rounded to the tensors' 16-bit type if the style of `arithmetic` adds the bias separately."""
    is_stored = arithmetic.style.separate_bias and arithmetic.can_separate_bias
    return arithmetic.round(product, get_dtype_name(arithmetic.dtype)) if is_stored else product
