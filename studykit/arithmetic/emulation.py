"""The arithmetic that rounds every operation as a kernel would. All emulations use it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..formats import FORMATS, Array, RoundingMode, round_to_precision
from . import matrix_units, summation_orders
from .arithmetic_model import ArithmeticModel
from .exact import Arithmetic
from .fault_injection import FaultInjection
from .matrix_units import OperandFormats
from .summation_orders import SUMMATION_ORDERS, AccumulationConfig, SummationOrder
from .value import Value


@dataclass(frozen=True)
class KernelConfig:
    """The implementation choices that a correct kernel may make."""

    order: str | SummationOrder = "sequential"  # a key of SUMMATION_ORDERS, or a custom order
    fma: bool = False
    reciprocal: bool = False  # divide by multiplying with a reciprocal
    exp2: bool = False  # exp(x) as exp2(x·log2 e)
    fused: bool = False  # tensors between nodes stay in the internal format
    operand_rounding: RoundingMode | None = RoundingMode.NEAREST  # to tf32, if the model allows it; None: no rounding
    matrix_unit: str | None = None  # the matrix unit that computes products of narrow operands
    split_length: int = 0  # the unit restarts after this many terms, and the parts are added sequentially
    through_float32: bool = False  # a narrow accumulator's products and sums are first computed in float32


class EmulatedArithmetic(Arithmetic):
    """Rounds every operation to the internal format. Library functions are correctly rounded."""

    def __init__(
        self,
        arithmetic_model: ArithmeticModel | None = None,
        fault_injection: FaultInjection | None = None,
        kernel_config: KernelConfig | None = None,
    ) -> None:
        """Initialize an emulation of the kernel that `kernel_config` describes (default: sequential sums, no FMA)."""
        super().__init__(arithmetic_model, fault_injection)
        self.kernel_config = kernel_config or KernelConfig()
        self.overflow_format: str | None = None  # the format in which a finite value first became infinite

    def _record_overflow(self, exact: Array, rounded: Array, format_name: str) -> Value:
        """Return `rounded` as a Value, and set `overflow_format` to `format_name` on the first overflow.

        An overflow is an element that is finite in `exact` but not in `rounded`.
        """
        is_finite = np.isfinite(rounded)
        if not self.overflow_format and not is_finite.all() and (is_finite != np.isfinite(exact)).any():
            self.overflow_format = format_name
        return Value(self, rounded)

    def _round_to_internal(self, x: Value) -> Value:
        """Round a float `x` to the internal format; return an integer `x` unchanged."""
        return x if x.is_integer else self.round(x, self.internal_precision)

    def round(self, x: Value, format_name: str) -> Value:
        """Round `x` to `format_name` in the model's rounding mode, recording any overflow."""
        rounded = round_to_precision(x.data, FORMATS[format_name], self.arithmetic_model.rounding)
        return self._record_overflow(x.data, rounded, format_name)

    def round_for_storage(self, x: Value, format_name: str) -> Value:
        """Round `x` to `format_name` between nodes, unless the kernel is fused."""
        return x if self.kernel_config.fused else self.round(x, format_name)

    def forward_value(self, x: Value) -> Value:
        """Return `x` as the next node receives it: unchanged if the kernel is fused, else only its data and `ranked`.

        Dropping `unrounded_product` prevents an FMA from spanning two nodes.
        """
        return x if self.kernel_config.fused else Value(self, x.data, ranked=x.ranked)

    def round_to_step(self, x: Value, step: Array) -> Value:
        """Round `x` to the nearest multiple of `step` wherever `step` is positive."""
        return Value(self, np.where(step > 0, np.rint(x.data / step) * step, x.data))

    def to_value(self, x: Any) -> Value:
        """Convert the constant `x` to a Value rounded to the internal format. A Value is returned as is."""
        return x if isinstance(x, Value) else self._round_to_internal(super().to_value(x))

    def to_float(self, x: Value) -> Value:
        """Convert `x` to float and round it to the internal format."""
        return self._round_to_internal(super().to_float(x))

    def add(self, a: Value, b: Value) -> Value:
        """Return the rounded sum `a + b`, as an FMA if an operand carries an unrounded product."""
        if a.unrounded_product is not None:
            a = Value(self, a.unrounded_product)
        elif b.unrounded_product is not None:
            b = Value(self, b.unrounded_product)
        return self._round_to_internal(super().add(a, b))

    def mul(self, a: Value, b: Value) -> Value:
        """Return the rounded product `a * b`, keeping the unrounded product if the kernel uses FMA."""
        exact = super().mul(a, b)
        product = self._round_to_internal(exact)
        if self.kernel_config.fma:
            product.unrounded_product = exact.data
        return product

    def div(self, a: Value, b: Value) -> Value:
        """Return the rounded quotient `a / b`, through a rounded reciprocal if the kernel uses one."""
        if self.kernel_config.reciprocal:
            return self.mul(a, self._round_to_internal(Value(self, np.asarray(1 / b.data))))
        return self._round_to_internal(super().div(a, b))

    def call(self, name: str, *args: Value) -> Value:
        """Apply the library function `name` to `args` and round the result; exp may be computed through exp2."""
        if name == "exp" and self.kernel_config.exp2:
            exponent = args[0] * math.log2(math.e)
            y = Value(self, np.asarray(np.exp2(exponent.data)))
        else:
            y = super().call(name, *args)
        if name == "exp":  # it can overflow float64 itself
            self._record_overflow(args[0].data, y.data, self.internal_precision)
        return self._round_to_internal(y)

    @property
    def _truncates_sums(self) -> bool:
        """Whether running sums are rounded toward zero."""
        return self.arithmetic_model.sum_rounding is RoundingMode.TOWARD_ZERO

    @property
    def _has_exact_products(self) -> bool:
        """Whether the products of a sum reach its accumulator unrounded."""
        return self.kernel_config.fma

    def _select_order(self, term_count: int, column_count: int | None) -> SummationOrder:
        """Return the kernel's order for a sum of `term_count` terms; `column_count` is None for a reduction."""
        order = self.kernel_config.order
        return SUMMATION_ORDERS[order] if isinstance(order, str) else order

    def _get_split_length(self, operand_formats: OperandFormats) -> int:
        """Return the number of terms in `operand_formats` after which the matrix unit restarts, or 0 for never."""
        return self.kernel_config.split_length

    def _emulate_ordered_matmul(self, a: Array, b: Array, is_product: bool = True) -> Value:
        """Return `a @ b` accumulated in the order of `_select_order`, with every operation rounded."""
        product_format = max(
            self.fmt,
            self.accumulator_format,
            FORMATS.get(self.arithmetic_model.products, self.fmt),
            key=lambda fmt: fmt.eps,
        )
        truncates_products = self.arithmetic_model.rounding is RoundingMode.TOWARD_ZERO
        accumulation = AccumulationConfig(
            product_format,
            self.accumulator_format,
            self._has_exact_products,
            self._truncates_sums,
            truncates_products,
            self.kernel_config.through_float32,
        )
        order = self._select_order(a.shape[-1], b.shape[-1] if is_product else None)
        return self._record_sum_overflow(a, b, summation_orders.emulate_matmul(a, b, order, accumulation))

    def _emulate_matrix_unit(self, a: Array, b: Array, matrix_unit: str, operand_formats: OperandFormats) -> Value:
        """Return `a @ b` as `matrix_unit` computes it, recording any overflow.

        If `_get_split_length` is nonzero, each run of that many terms is summed separately, and the parts are
        added sequentially in the accumulator format.
        """
        term_count = a.shape[-1]
        split_length = self._get_split_length(operand_formats) or max(term_count, 1)
        total: Any = 0.0
        for start in range(0, max(term_count, 1), split_length):
            term_slice = slice(start, start + split_length)
            partial_product = matrix_units.emulate_matrix_unit(
                a[..., term_slice], b[..., term_slice, :], matrix_unit, operand_formats, self.accumulator_format
            )
            total = round_to_precision(total + partial_product, self.accumulator_format)
        return self._record_sum_overflow(a, b, total)

    def _record_sum_overflow(self, a: Array, b: Array, total: Array) -> Value:
        """Return `total`, the emulated `a @ b`, as a Value, recording any overflow of the accumulator."""
        if np.isfinite(total).all():
            return Value(self, total)
        return self._record_overflow(a @ b, total, self.arithmetic_model.accumulator or self.internal_precision)

    def _sum_rows(self, rows: Value) -> Value:
        """Sum `rows` along the last axis in the kernel's summation order. Records any overflow."""
        *batch_shape, term_count = rows.shape
        columns = rows.data.reshape(math.prod(batch_shape), term_count).T
        return self._emulate_ordered_matmul(np.ones((1, term_count)), columns, is_product=False).reshape(*batch_shape)

    def _compute_float_dot(self, a: Value, b: Value, addend: Value | None) -> Value:
        """Emulate `a @ b + addend`, rounding the operands and using a matrix unit if the kernel does so."""
        left = a.data
        right = b.data
        operand_formats = self.operand_formats
        kernel_config = self.kernel_config
        if self.may_round_operands and kernel_config.operand_rounding:
            format_name = self.arithmetic_model.operands
            fmt, rounding = FORMATS[format_name], kernel_config.operand_rounding
            left = self._record_overflow(left, round_to_precision(left, fmt, rounding), format_name).data
            right = self._record_overflow(right, round_to_precision(right, fmt, rounding), format_name).data
            operand_formats = OperandFormats(format_name, format_name)
        total = self._emulate_product(left, right, operand_formats)
        return total if addend is None else total + addend

    def _emulate_product(self, a: Array, b: Array, operand_formats: OperandFormats | None) -> Value:
        """Return `a @ b`: on the kernel's matrix unit if that takes `operand_formats`, and otherwise in its order."""
        matrix_unit = self.kernel_config.matrix_unit
        if matrix_unit and operand_formats and operand_formats.get_datapath(matrix_unit):
            return self._emulate_matrix_unit(a, b, matrix_unit, operand_formats)
        return self._emulate_ordered_matmul(a, b)

    def _multiply_rows(self, rows: Value) -> Value:
        """Multiply `rows` sequentially along the last axis, rounding each product.

        An empty row gives 1. Overflow is not recorded.
        """
        if not rows.shape[-1]:
            return super()._multiply_rows(rows)
        running_products = summation_orders.emulate_scan(rows.data, self.fmt, self._truncates_sums, multiply=True)
        return Value(self, running_products[..., -1])

    def cumsum(self, x: Value) -> Value:
        """Return the running sums of `x` along the last axis, each rounded to the accumulator format.

        Records any overflow. An integer `x` is summed exactly.
        """
        exact = super().cumsum(x)
        if x.is_integer:
            return exact
        running_sums = summation_orders.emulate_scan(x.data, self.accumulator_format, self._truncates_sums)
        return self._record_overflow(exact.data, running_sums, self.internal_precision)
