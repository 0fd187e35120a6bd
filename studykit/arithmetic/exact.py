"""The base arithmetic for formulas, which evaluates them exactly: in float64 and true integers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any

import numpy as np

from ..formats import (
    FORMATS,
    Array,
    FloatFormat,
    get_float_format,
    get_integer_range,
    is_float,
    round_to_precision,
    widen_array,
)
from .arithmetic_model import ArithmeticModel
from .fault_injection import FaultInjection
from .math_functions import MATH_FUNCTIONS
from .matrix_units import OperandFormats
from .value import Value, stack

Axes = int | tuple[int, ...]
# Maps (arithmetic, state, inputs) to the next state.
RecurrenceStep = Callable[["Arithmetic", Sequence[Value], Sequence[Value]], Sequence[Value]]
FLOAT_QUANTIZATION = "float quantization"  # added to `used_primitives` by a conversion to a float of 8 bits or fewer


class Primitive(StrEnum):
    """An operation that `Arithmetic` records in `used_primitives`, beside the names of library functions."""

    DIV = "div"
    SUM = "sum"  # any reduction by addition or multiplication, including a matrix product
    CUMSUM = "cumsum"
    DOT = "dot"
    DOT_ADDEND = "start"  # a matrix product with an addend, such as a bias
    SEPARABLE_BIAS = "separable bias"  # a biased product with tensors narrower than its internal format
    QUANTIZE = "quantize"


class Arithmetic:
    """Evaluates formulas exactly and records graph statistics. Subclasses add error bounds or rounding."""

    def __init__(
        self, arithmetic_model: ArithmeticModel | None = None, fault_injection: FaultInjection | None = None
    ) -> None:
        """Initialize with `arithmetic_model` (default: float32) and `fault_injection` (default: no faults)."""
        self.arithmetic_model = arithmetic_model or ArithmeticModel()
        self.fault_injection = fault_injection or FaultInjection()
        self.internal_precision = "float32"  # the format in which the current node computes
        self.fmt = FORMATS["float32"]
        self.dtype = np.dtype(np.float32)  # the type of its tensors
        self.op_name = ""
        self.is_matrix_product = False  # whether the current node is a matrix product
        self.operand_formats: OperandFormats | None = None  # the formats of that product's operands, if both are narrow
        self.opset = 21
        self.is_optional_algorithm = False  # whether the formula is an alternative algorithm, not the definition
        self.output_count = 1  # how many outputs the current node has
        # Graph statistics, which determine the algorithm variants and faults that can affect the graph.
        self.narrowest_format: str | None = None  # the least precise format that any node computes in
        self.reduction_length = 1  # the longest reduction
        self.used_primitives: set[str] = set()  # the primitive operations called
        self.per_axis_parameters: dict[str, tuple[int, int]] = {}  # each per-axis parameter's axis, and the rank
        self.summed_term_count = 0  # the total number of terms summed
        self.has_normwise_error = False  # whether errors scale with a tensor's norm, so small results may be noise
        self.has_recurrence = False
        self.has_step_functions = False
        self.matrix_unit_formats: set[OperandFormats] = set()  # the operand formats that a matrix unit could use

    # Node setup, inputs and outputs

    def begin_node(self, dtype: np.dtype, op: str = "") -> None:
        """Set the internal format for a node of `op` whose tensors have type `dtype`.

        Clears `is_matrix_product` and `operand_formats`.
        """
        self.internal_precision = self.arithmetic_model.get_compute_format(dtype, op)
        self.fmt = FORMATS[self.internal_precision]
        self.dtype, self.op_name = dtype, op
        self.is_matrix_product, self.operand_formats = False, None

    def begin_matrix_product(self, operand_formats: OperandFormats | None) -> None:
        """Mark the current node as a matrix product with narrow `operand_formats` (None if they are not narrow)."""
        self.is_matrix_product, self.operand_formats = True, operand_formats

    def record_compute_format(self, format_name: str) -> None:
        """Set `narrowest_format` to `format_name`, if it is unset or more precise than that format."""
        if self.narrowest_format is None or FORMATS[format_name].eps > FORMATS[self.narrowest_format].eps:
            self.narrowest_format = format_name

    def _record_accumulator_format(self) -> None:
        """Count a declared accumulator among the formats that the current node computes in."""
        if self.arithmetic_model.accumulator:
            self.record_compute_format(self.arithmetic_model.accumulator)

    @property
    def has_narrow_steps(self) -> bool:
        """Whether any node so far computes, or may keep its sums, with less precision than float32."""
        return self.narrowest_format is not None and FORMATS[self.narrowest_format].eps > FORMATS["float32"].eps

    @property
    def may_round_operands(self) -> bool:
        """Whether the current node is a product in float32 that may round its operands further, for example to tf32."""
        operands = self.arithmetic_model.operands
        if not operands or not self.is_matrix_product or self.internal_precision != "float32":
            return False
        return FORMATS[operands].eps > get_float_format(self.dtype).eps

    @property
    def node_matrix_unit_formats(self) -> set[OperandFormats]:
        """The pairs of operand formats in which a matrix unit could compute the current node's product.

        These are `operand_formats` if it is set, and the model's `operands` if `may_round_operands`. It may be empty.
        """
        formats = {self.operand_formats} if self.operand_formats else set()
        declared_format = self.arithmetic_model.operands
        return formats | {OperandFormats(declared_format, declared_format)} if self.may_round_operands else formats

    @property
    def accumulator_format(self) -> FloatFormat:
        """The format of the current node's running sums."""
        return FORMATS[self.arithmetic_model.accumulator] if self.arithmetic_model.accumulator else self.fmt

    def load_tensor(self, tensor: Array, name: str = "") -> Value:
        """Wrap the graph input or constant `tensor`, called `name`, as a Value, applying any injected input faults."""
        data, fault_injection = widen_array(tensor), self.fault_injection
        if is_float(tensor.dtype):
            if fault_injection.flushes_inputs:
                data = np.where(np.abs(data) < get_float_format(tensor.dtype).min_normal, data * 0, data)
            if fault_injection.input_narrowing and fault_injection.input_narrowing.applies_to(name):
                data = fault_injection.input_narrowing.round_values(data)
        elif fault_injection.integer_cast_dtype and data.dtype.itemsize >= 4:
            data = data.astype(fault_injection.integer_cast_dtype).astype(data.dtype)
        return Value(self, data, dtype=tensor.dtype)

    def round(self, x: Value, format_name: str) -> Value:
        """Return `x` unchanged. Formulas call this where a kernel may round `x` to `format_name`.

        Subclasses round the data or add the rounding error to its bound.
        """
        return x

    def round_for_storage(self, x: Value, format_name: str) -> Value:
        """Return `self.round(x, format_name)`, for a tensor that is stored between two nodes.

        `EmulatedArithmetic` overrides this to skip the rounding in a fused kernel.
        """
        return self.round(x, format_name)

    def forward_value(self, x: Value) -> Value:
        """Return the node result `x` as the next node receives it. Exact arithmetic returns it unchanged."""
        return x

    def add_constant_folding_error(self, x: Value, dtype: np.dtype) -> Value:
        """Return `x` unchanged. It is a constant that an optimizer may fold and round to `dtype` again.

        Subclasses with error bounds add the error of those roundings.
        """
        return x

    def to_value(self, x: Any) -> Value:
        """Convert the formula constant `x` to a Value. A Value is returned as is.

        A `float` is first rounded by `fault_injection.constant_narrowing`, if that is set.
        """
        if isinstance(x, Value):
            return x
        narrowing = self.fault_injection.constant_narrowing if isinstance(x, float) else None
        return Value(self, narrowing.round_values(np.asarray(x)) if narrowing else np.asarray(x))

    def to_float(self, x: Value) -> Value:
        """Convert an integer `x` to float64, keeping its error terms; return a float `x` unchanged."""
        return Value(self, x.data.astype(np.float64), x.error_bound, x.error_variance) if x.is_integer else x

    def add_error_bound(self, x: Value, extra_bound: Any) -> Value:
        """Return `x` unchanged. Subclasses with error bounds add `extra_bound` to the bound of `x`.

        An infinite `extra_bound` marks a result that ONNX leaves unspecified.
        """
        return x

    def add_error_variance(
        self, x: Value, compute_variance: Callable[[], Array], outlier_error: Any = 0.0, max_error: Any = np.inf
    ) -> Value:
        """Return `x` unchanged, without calling `compute_variance`.

        Subclasses with error bounds add an error made of many roundings, with variance `compute_variance()`. They add
        `outlier_error` to every bound too, since a few unidentified elements may err by that much more, and cap the
        added error at `max_error`.
        """
        return x

    def add_modelled_error(
        self, x: Value, compute_variance: Callable[["Arithmetic"], Array], outlier_error: Any = 0.0
    ) -> Value:
        """Return `add_error_variance` of `x`, for the roundings of steps that the formula does not take, as an FFT's.

        `compute_variance` gets an arithmetic with error bounds. An emulation of real kernels draws such an error.
        """
        return self.add_error_variance(x, lambda: compute_variance(self), outlier_error)

    def limit_error(self, x: Value, max_error: float) -> Value:
        """Return `x` unchanged. Subclasses with error bounds cap the bound of `x` at `max_error`.

        Use it for the result of a function whose range is bounded.
        """
        return x

    def round_to_step(self, x: Value, step: Array) -> Value:
        """Return `x` unchanged. Formulas call this where a kernel may round `x` to a multiple of `step`.

        Subclasses round the data or add the rounding error to its bound.
        """
        return x

    def propagate_error(self, y: Value, source: Value, slope: Array) -> Value:
        """Return `y` unchanged. Subclasses with error bounds add the error of `source`, times |`slope`|, to `y`.

        Use it when a formula reads `source` twice and the two errors partly cancel.
        """
        return y

    def mark_unspecified(self, x: Value, mask: Any) -> Value:
        """Return `x` with an infinite error bound where `mask` is true, because ONNX defines no result there.

        A no-op in an arithmetic without error bounds.
        """
        return self.add_error_bound(x, np.where(mask, np.inf, 0)) if np.any(mask) else x

    def mark_padding(self, x: Value, mask: Array) -> Value:
        """Return `x` with the elements in `mask` marked as padding, where an output may hold any value."""
        if not mask.any():
            return x
        return replace(self.mark_unspecified(x, mask), padding_mask=np.broadcast_to(mask, x.shape))

    def run_recurrence(
        self, step: RecurrenceStep, state: Sequence[Value], sequences: Sequence[Value], shared_inputs: Sequence[Value]
    ) -> list[Value]:
        """Apply `step` repeatedly to `state` and return each state component at every time step, on a new first axis.

        Each call of `step` receives the current element of each of `sequences`, followed by `shared_inputs`. It must
        compute only from its arguments and must accept an extra leading axis on them. The result is an empty list if
        `sequences` have no time steps.
        """
        states = []
        for time_step in range(sequences[0].shape[0]):
            state = step(self, state, [*(sequence[time_step] for sequence in sequences), *shared_inputs])
            states.append(state)
        return [stack(parts) for parts in zip(*states, strict=True)]

    # Elementwise

    def add(self, a: Value, b: Value) -> Value:
        """Return the element-wise sum `a + b`, without error terms."""
        return Value(self, np.asarray(a.data + b.data))

    def mul(self, a: Value, b: Value) -> Value:
        """Return the element-wise product `a * b`, without error terms."""
        return Value(self, np.asarray(a.data * b.data))

    def div(self, a: Value, b: Value) -> Value:
        """Return the element-wise true quotient `a / b`, and record the division in `used_primitives`."""
        self.used_primitives.add(Primitive.DIV)
        return Value(self, np.asarray(a.data / b.data))

    def square(self, x: Value) -> Value:
        """Return `x * x`. Subclasses with error bounds treat the errors of the two factors as fully correlated."""
        return self.mul(x, x)

    def call(self, name: str, *args: Value) -> Value:
        """Apply the library function `name`, a key of `MATH_FUNCTIONS`, to `args`.

        Records `name` in `used_primitives`.
        """
        self.used_primitives.add(name)
        return Value(self, np.asarray(MATH_FUNCTIONS[name].reference(*(arg.data for arg in args))))

    def exp(self, x: Value) -> Value:
        """Return the element-wise exponential of `x`, as a library function call."""
        return self.call("exp", x)

    def log(self, x: Value) -> Value:
        """Return the element-wise natural logarithm of `x`, as a library function call."""
        return self.call("log", x)

    def sqrt(self, x: Value) -> Value:
        """Return the element-wise square root of `x`, as a library function call."""
        return self.call("sqrt", x)

    def compare(self, relation: Callable[..., Any], a: Value, b: Value) -> Value:
        """Return the boolean Value `relation(a, b)`, for an element-wise comparison such as `np.less`."""
        return Value(self, np.asarray(relation(a.data, b.data)))

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        """Select elements from `a` where `condition` is true and from `b` elsewhere."""
        return Value(self, np.where(condition.data, self.to_value(a).data, self.to_value(b).data))

    def maximum(self, a: Any, b: Any) -> Value:
        """Return the element-wise maximum of `a` and `b`; NaN if either is NaN."""
        return Value(self, np.asarray(np.maximum(self.to_value(a).data, self.to_value(b).data)))

    def minimum(self, a: Any, b: Any) -> Value:
        """Return the element-wise minimum of `a` and `b`; NaN if either is NaN."""
        a, b = self.to_value(a), self.to_value(b)
        return self.where(a < b, a, b) if a.is_integer and b.is_integer else -self.maximum(-a, -b)

    def apply_step_function(self, step_function: Callable[[Array], Array], x: Value) -> Value:
        """Apply `step_function`, a non-decreasing piecewise constant function such as floor, to `x`."""
        self.has_step_functions = True
        return Value(self, np.asarray(step_function(x.data)))

    def quantize(self, x: Value, zero_point: Value, dtype: np.dtype) -> Value:
        """Round `x` to the nearest integer, add `zero_point`, and saturate to the range of `dtype`.

        The result is int64; a NaN gives `zero_point` and is marked as unspecified. Applies any injected rounding or
        wrapping fault, and updates `used_primitives`.
        """
        self.used_primitives.add(Primitive.QUANTIZE)
        minimum, maximum = get_integer_range(dtype)

        def round_and_saturate(data: Array) -> Array:
            """Round `data`, add the zero point and clip to the integer range, applying any injected faults.

            A NaN counts as 0.
            """
            integers = np.nan_to_num(self.fault_injection.integer_rounding.round_values(data)) + zero_point.data
            if self.fault_injection.wraps_integers:
                integers = (integers - minimum) % (maximum - minimum + 1) + minimum
            return np.clip(integers, minimum, maximum).astype(np.int64)

        return self.mark_unspecified(self.apply_step_function(round_and_saturate, x), np.isnan(x.data))

    def quantize_to_float(self, x: Value, dtype: np.dtype) -> Value:
        """Round `x` to the nearest value of `dtype`, a float format of 8 bits or fewer; the data stays float64.

        Unlike `round`, this changes the data in every arithmetic, including the exact one.
        """
        fmt = get_float_format(dtype)
        # An error bound that reaches beyond the format's range must not turn a saturated value into infinity.
        limit = np.where(np.isfinite(round_to_precision(x.data, fmt)), fmt.max_finite, np.inf)

        def round_to_format(values: Array) -> Array:
            """Round `values` to `dtype`, clipping to its finite range wherever `x` itself rounds to a finite value."""
            return np.clip(round_to_precision(values, fmt), -limit, limit)

        return self.apply_step_function(round_to_format, x)

    def broadcast_along_axis(self, name: str, parameter: Value, shape: Sequence[int], axis: int) -> Value:
        """Reshape the per-axis `parameter` to broadcast along `axis` of a tensor of `shape`.

        Record it under `name` and apply any injected axis or lane fault. Raise ValueError if its length is wrong. A
        one-element `parameter` is only reshaped.
        """
        value_count, fault_injection = parameter.data.size, self.fault_injection
        if value_count == 1:
            return parameter.reshape(*[1] * len(shape))
        if value_count != shape[axis]:
            raise ValueError(f"{name} has {value_count} values, but axis {axis} has length {shape[axis]}")
        self.per_axis_parameters[name] = axis % len(shape), len(shape)
        parameter = parameter.reshape(value_count)
        if fault_injection.parameter_name in (None, name):
            if fault_injection.lane_count:
                vector_indices = np.arange(value_count) // fault_injection.lane_count
                lane_stride = 1 if fault_injection.uses_vector_index else fault_injection.lane_count
                parameter = parameter[vector_indices * lane_stride]
            if fault_injection.axis is not None and -len(shape) <= fault_injection.axis < len(shape):
                axis = fault_injection.axis
                parameter = parameter[np.arange(shape[axis]) % value_count]
        return parameter.reshape(*(n if i == axis % len(shape) else 1 for i, n in enumerate(shape)))

    # Reductions. Each keeps the reduced axes, with length 1.

    def sum(self, x: Value, axes: Axes) -> Value:
        """Sum `x` over `axes`, in an unspecified order, keeping the reduced axes.

        Applies any injected term fault and updates the graph statistics. An integer sum is unspecified where it
        overflows or has an inexact term.
        """
        rows, shape = self._flatten_reduced_axes(x, axes)
        self.used_primitives.add(Primitive.SUM)
        rows = rows[..., self.fault_injection.select_terms(rows.shape[-1])]
        if not x.is_integer:
            return self._sum_rows(rows).reshape(*shape)
        total = Value(self, rows.data.sum(-1, dtype=x.data.dtype))
        return self._finalize_integer_reduction(total, rows, rows.data.sum(-1, dtype=float)).reshape(*shape)

    def prod(self, x: Value, axes: Axes) -> Value:
        """Multiply `x` over `axes`, keeping the reduced axes.

        Applies any injected term fault and updates the graph statistics. An integer product is unspecified where it
        overflows or has an inexact factor.
        """
        rows, shape = self._flatten_reduced_axes(x, axes)
        self.used_primitives.add(Primitive.SUM)
        rows = rows[..., self.fault_injection.select_terms(rows.shape[-1])]
        if not x.is_integer:
            return self._multiply_rows(rows).reshape(*shape)
        total = Value(self, rows.data.prod(-1, dtype=x.data.dtype))
        return self._finalize_integer_reduction(total, rows, rows.data.prod(-1, dtype=float)).reshape(*shape)

    def amax(self, x: Value, axes: Axes) -> Value:
        """Return the maximum of `x` over `axes`, keeping them. An empty reduction gives the type's lowest value."""
        initial: Any = -np.inf
        if x.is_integer:
            initial = False if x.data.dtype.kind == "b" else get_integer_range(x.data.dtype)[0]
        return Value(self, np.asarray(x.data.max(axes, keepdims=True, initial=initial)))

    def cumsum(self, x: Value) -> Value:
        """Return the running sums of `x` along the last axis. Updates the graph statistics."""
        self.used_primitives.add(Primitive.CUMSUM)
        self._record_accumulator_format()
        self.reduction_length = max(self.reduction_length, x.shape[-1])
        return Value(self, np.cumsum(x.data, -1, dtype=x.data.dtype))

    def dot(self, a: Value, b: Value, addend: Value | None = None) -> Value:
        """Return `addend + a @ b` for stacks of matrices. `addend` may be added at any point of the accumulation.

        Applies any injected faults and updates the graph statistics. Raise ValueError if the inner dimensions differ.
        """
        self.used_primitives |= {Primitive.SUM, Primitive.DOT}
        self._record_accumulator_format()
        if a.shape[-1] != b.shape[-2]:
            raise ValueError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
        self.reduction_length = max(self.reduction_length, a.shape[-1])
        self.summed_term_count += max(a.data.size * b.shape[-1], b.data.size * a.shape[-2])
        if addend is not None:
            self.used_primitives.add(Primitive.DOT_ADDEND)
            addend = None if self.fault_injection.drops_bias else addend
        term_indices = self.fault_injection.select_terms(a.shape[-1])
        a, b = a[..., term_indices], b[..., term_indices, :]
        if a.is_integer and b.is_integer:
            total = self._compute_integer_dot(a, b)
            return total if addend is None else total + addend
        if narrowing := self.fault_injection.operand_narrowing:
            a, b = (Value(self, narrowing.round_values(x.data), x.error_bound, x.error_variance) for x in (a, b))
        self.matrix_unit_formats |= self.node_matrix_unit_formats
        return self._compute_float_dot(a, b, addend)

    def dot_with_bias(self, a: Value, b: Value, bias: Value | None) -> Value:
        """Return `self.dot(a, b, bias)`, the biased product of a Conv or a Gemm. `bias` may be None.

        With a `bias` and `can_separate_bias`, this adds SEPARABLE_BIAS to `used_primitives`. `BudgetArithmetic` can
        also round the product to the tensor type before adding `bias`, as some kernels do.
        """
        if bias is not None and self.can_separate_bias:
            self.used_primitives.add(Primitive.SEPARABLE_BIAS)
        return self.dot(a, b, bias)

    def add_bias(self, product: Value, bias: Value) -> Value:
        """Return `product + bias`, and add SEPARABLE_BIAS to `used_primitives` if `can_separate_bias`.

        `BudgetArithmetic` can also round `product` to the tensor type first, as some Conv and Gemm kernels do.
        """
        if self.can_separate_bias:
            self.used_primitives.add(Primitive.SEPARABLE_BIAS)
        return product + bias

    @property
    def can_separate_bias(self) -> bool:
        """Whether the current node's tensors have a 16-bit type that is less precise than its internal format.

        Only then is a kernel modelled as storing its product, with an extra rounding, before it adds the bias.
        """
        return self.dtype.itemsize == 2 and get_float_format(self.dtype).eps > self.fmt.eps

    def _sum_rows(self, rows: Value) -> Value:
        """Sum the float Value `rows` along its last axis."""
        return Value(self, np.asarray(rows.data.sum(-1)))

    def _multiply_rows(self, rows: Value) -> Value:
        """Multiply the float Value `rows` along its last axis."""
        return Value(self, np.asarray(rows.data.prod(-1)))

    def _compute_float_dot(self, a: Value, b: Value, addend: Value | None) -> Value:
        """Return `a @ b` for float operands, plus `addend` unless it is None."""
        return Value(self, a.data @ b.data if addend is None else a.data @ b.data + addend.data)

    def _compute_integer_dot(self, a: Value, b: Value) -> Value:
        """Return `a @ b` for integer operands, propagating their error bounds and marking overflow as unspecified."""
        float_a, float_b = a.data.astype(float), b.data.astype(float)
        float_estimate = float_a @ float_b
        # Below 2^53 every partial sum is an integer that float64 holds, so BLAS is exact.
        is_float64_exact = np.abs(float_a).max(initial=0) * np.abs(float_b).max(initial=0) * a.shape[-1] < 2**53
        data = float_estimate.astype(np.int64).astype(a.data.dtype) if is_float64_exact else a.data @ b.data
        total = Value(self, data)
        if a.error_bound is not None:
            total = self.add_error_bound(total, a.error_bound @ (np.abs(float_b) + b.error_terms[0]))
        if b.error_bound is not None:
            total = self.add_error_bound(total, np.abs(float_a) @ b.error_bound)
        return self.mark_integer_overflow(total, float_estimate)

    def _finalize_integer_reduction(self, total: Value, rows: Value, float_estimate: Array) -> Value:
        """Return the integer reduction `total`, marked unspecified where it overflows or a term of `rows` is inexact."""
        total = self.mark_integer_overflow(Value(self, np.asarray(total.data)), float_estimate)
        return total if rows.error_bound is None else self.mark_unspecified(total, rows.error_bound.any(-1))

    def mark_integer_overflow(self, x: Value, float_estimate: Array) -> Value:
        """Return the integers `x`, marked as unspecified where they wrapped around.

        `float_estimate` is the same result computed in floats. An element has wrapped if the two differ by more than a
        quarter of the range of the data's integer type.
        """
        return self.mark_unspecified(x, np.abs(float_estimate - x.data) > 2.0 ** (8 * x.data.itemsize - 2))

    def _flatten_reduced_axes(self, x: Value, axes: Axes) -> tuple[Value, list[int]]:
        """Return `x` with `axes` flattened into one last axis, and the shape of the reduction's result.

        Updates `reduction_length` and `summed_term_count`.
        """
        reduced_axes = sorted(np.lib.array_utils.normalize_axis_tuple(axes, x.ndim))
        remaining_axes = [axis for axis in range(x.ndim) if axis not in reduced_axes]
        term_count = int(np.prod([x.shape[axis] for axis in reduced_axes]))
        self.reduction_length = max(self.reduction_length, term_count)
        self.summed_term_count = self.summed_term_count + x.data.size
        self._record_accumulator_format()
        batch_shape = [x.shape[axis] for axis in remaining_axes]
        rows = x.transpose(*remaining_axes, *reduced_axes).reshape(*batch_shape, term_count)
        return rows, [1 if axis in reduced_axes else n for axis, n in enumerate(x.shape)]
