"""Arithmetics that separate a formula's roundings to narrow formats, its *sites*, from its other errors.

A kernel may skip any site by fusing two steps. The structure tests therefore need each site's effect alone.
"""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import numpy as np

from ..formats import FORMATS, Array, FloatFormat, compute_ulps, get_dtype_name, is_float, round_to_precision
from .arithmetic_model import ArithmeticModel
from .bound_variants import RandomErrorArithmetic
from .budget import BudgetArithmetic
from .exact import Arithmetic
from .fault_injection import FaultInjection
from .value import Value

_FLOAT32_EPS = FORMATS["float32"].eps
_CONSTANT_POWERS = (1, -1, 2, -2)  # a kernel may divide by a reciprocal, or apply a square once for a root twice


class SiteBound(BudgetArithmetic):
    """Bounds the errors that are always allowed, plus those of the sites in `enabled_sites`.

    Always allowed are the errors of float32 steps and sums, and of library functions. Narrow steps and
    sums count as float32 ones, unless the model lets steps round in either direction. Sites are numbered in the order
    of evaluation. An enabled site of one element shifts the data by its largest error, instead of adding to its bound.
    """

    def __init__(
        self,
        arithmetic_model: ArithmeticModel,
        fault_injection: FaultInjection | None = None,
        enabled_sites: Container[int] = (),
        **options: Any,
    ) -> None:
        """Initialize with `enabled_sites`; `options` are those of `BudgetArithmetic`."""
        super().__init__(replace(arithmetic_model, products=""), fault_injection, **options)
        self.enabled_sites = enabled_sites
        self.site_sizes: list[int] = []  # the number of elements of each site; 0 if none of them is changed
        self.has_discontinuity = False  # whether an error may flip a comparison or cross a step

    @property
    def accumulator_format(self) -> FloatFormat:
        """The format of running sums, with at least the precision of float32."""
        return _widen_to_float32_precision(super().accumulator_format)

    def round(self, x: Value, format_name: str) -> Value:
        """Record a site if `format_name` is narrow, and apply its error if it is enabled."""
        fmt = FORMATS[format_name]
        if fmt.eps <= _FLOAT32_EPS or self.arithmetic_model.faithful_rounding:
            return super().round(x, format_name)
        is_enabled = len(self.site_sizes) in self.enabled_sites
        self.site_sizes.append(0 if _is_representable(x.data, fmt) else x.data.size)
        if is_enabled and x.data.size == 1:
            return replace(x, data=x.data + _compute_scalar_rounding_error(x, fmt))
        return super().round(x, format_name) if is_enabled else x

    def add(self, a: Value, b: Value) -> Value:
        """Return `a + b`, with the error of a float32 step."""
        return self._apply_in_float32(super().add, a, b)

    def mul(self, a: Value, b: Value) -> Value:
        """Return `a * b`, with the error of a float32 step."""
        return self._apply_in_float32(super().mul, a, b)

    def div(self, a: Value, b: Value) -> Value:
        """Return `a / b`, with the error of a float32 step. A Div node's constant may be a rounded reciprocal."""
        quotient = self._apply_in_float32(super().div, a, b)
        if self.op_name != "Div" or b.data.size > 1 or not is_float(self.dtype):
            return quotient
        fmt = FORMATS[self.arithmetic_model.get_storage_format(self.dtype)]
        if not _is_representable(b.data, fmt):  # it is a site, which allows for its reciprocal
            return quotient
        reciprocal = np.asarray(1 / b.data)
        rounded = round_to_precision(reciprocal, fmt)
        return self.add_error_bound(
            quotient, np.nan_to_num(np.abs(quotient.data * (rounded / reciprocal - 1)), posinf=0)
        )

    def _apply_in_float32(self, operation: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
        """Return `operation(a, b)` with float32's precision, unless its error can have one sign in every result."""
        if self.arithmetic_model.faithful_rounding or max(a.data.size, b.data.size) == 1:
            return operation(a, b)
        declared_format, self.fmt = self.fmt, _widen_to_float32_precision(self.fmt)
        result = operation(a, b)
        self.fmt = declared_format
        return result

    def compare(self, relation: Callable[..., Any], a: Value, b: Value) -> Value:
        """Return `relation(a, b)`, and set `has_discontinuity` if its outcome is uncertain."""
        return self._record_discontinuity(super().compare(relation, a, b))

    def apply_step_function(self, step_function: Callable[[Array], Array], x: Value) -> Value:
        """Return `step_function(x)`, and set `has_discontinuity` if its outcome is uncertain."""
        return self._record_discontinuity(super().apply_step_function(step_function, x))

    def _record_discontinuity(self, result: Value) -> Value:
        """Set `has_discontinuity` if `result` has an error bound, and return `result`."""
        self.has_discontinuity |= result.error_bound is not None
        return result


class SiteEmulation(Arithmetic):
    """Rounds at the sites of several elements, and is otherwise exact. It is far faster than a full emulation.

    Its sites are numbered as those of `SiteBound`.
    """

    def __init__(
        self,
        arithmetic_model: ArithmeticModel,
        enabled_sites: Container[int],
        separate_bias: bool,
        flushes: bool = False,
    ) -> None:
        """Round at `enabled_sites`. With `separate_bias`, a 16-bit product is stored before its bias is added.

        With `flushes`, a site gives zero for a subnormal number.
        """
        super().__init__(arithmetic_model)
        self.flushes = flushes
        self.enabled_sites, self.separate_bias = enabled_sites, separate_bias
        self.site_count = 0

    def round(self, x: Value, format_name: str) -> Value:
        """Return `x` rounded to `format_name` if this is an enabled site of several elements, and else unchanged."""
        fmt = FORMATS[format_name]
        if fmt.eps <= _FLOAT32_EPS:
            return x
        self.site_count += 1
        is_enabled = self.site_count - 1 in self.enabled_sites and x.data.size > 1
        if not is_enabled:
            return x
        rounded = round_to_precision(x.data, fmt)
        return Value(self, np.where(np.abs(rounded) < fmt.min_normal, 0, rounded) if self.flushes else rounded)

    def _compute_float_dot(self, a: Value, b: Value, addend: Value | None) -> Value:
        """Return `a @ b + addend`, where each operand is a site if the model may round it."""
        if self.may_round_operands:
            a, b = (self.round(x, self.arithmetic_model.operands) for x in (a, b))
        return super()._compute_float_dot(a, b, addend)

    def dot_with_bias(self, a: Value, b: Value, bias: Value | None) -> Value:
        """Return `a @ b + bias`; `bias` may be None."""
        return self.dot(a, b) if bias is None else self.add_bias(self.dot(a, b), bias)

    def add_bias(self, product: Value, bias: Value) -> Value:
        """Return `product + bias`, where a 16-bit `product` is a site with `separate_bias`."""
        is_site = self.separate_bias and self.can_separate_bias
        return (self.round(product, get_dtype_name(self.dtype)) if is_site else product) + bias


class SiteSampler(RandomErrorArithmetic):
    """Samples every error, except those of disabled sites and of one-element sites, which are bounded instead.

    A narrow rounding is sampled by rounding on a randomly scaled grid. So values that are nearly equal get nearly equal
    errors, as they do in any kernel.
    """

    def __init__(
        self, arithmetic_model: ArithmeticModel, seed: int, enabled_sites: Container[int], **options: Any
    ) -> None:
        """Initialize the sample `seed` of `enabled_sites`; `options` are those of `BudgetArithmetic`."""
        super().__init__(arithmetic_model, seed, **options)
        self.enabled_sites = enabled_sites
        self.site_count = 0
        self.samples_scalars = False  # set where a graph has too many one-element sites to bound each
        self._rng = np.random.default_rng(seed)

    def round(self, x: Value, format_name: str) -> Value:
        """Return `x` with a sample of the error of rounding it to `format_name`, if that is sampled."""
        fmt = FORMATS[format_name]
        if fmt.eps <= _FLOAT32_EPS:
            return super().round(x, format_name)
        self.site_count += 1
        is_enabled = self.site_count - 1 in self.enabled_sites and (x.data.size > 1 or self.samples_scalars)
        is_sampled = is_enabled and not _is_representable(x.data, fmt)
        return self._round_on_random_grid(x, fmt) if is_sampled else x

    def _make_result(self, data: Array, error_bound: Any, error_variance: Any, ulps: Any) -> Value:
        """Return the operation's result `data`, with a sample of its error."""
        if self.fmt.eps <= _FLOAT32_EPS or np.ndim(ulps) or not ulps:
            return super()._make_result(data, error_bound, error_variance, ulps)
        return self._round_on_random_grid(super()._make_result(data, error_bound, error_variance, 0), self.fmt)

    def cumsum(self, x: Value) -> Value:
        """Return the running sums of `x` with sampled errors, of which each row shares one of the full size."""
        total = super().cumsum(x)
        if x.is_integer:
            return total
        budget = BudgetArithmetic(self.arithmetic_model)
        budget.begin_node(self.dtype, "CumSum")
        deviation = np.sqrt(budget.cumsum(Value(budget, x.data)).error_terms[1])
        return Value(self, total.data + deviation * self._rng.normal(size=(*x.shape[:-1], 1)))

    def _round_on_random_grid(self, x: Value, fmt: FloatFormat) -> Value:
        """Return `x` rounded to the numbers of `fmt` times a random factor from 1 to 2."""
        factor = 2 ** self._rng.random()
        return replace(x, data=np.asarray(round_to_precision(x.data / factor, fmt) * factor), result_range=None)


def _is_representable(values: Array, fmt: FloatFormat) -> bool:
    """Return True if rounding to `fmt` changes none of `values`."""
    return np.array_equal(round_to_precision(values, fmt), values, equal_nan=True)


def _compute_scalar_rounding_error(x: Value, fmt: FloatFormat) -> Array:
    """Return the largest error that a kernel can give the one-element `x` by rounding to `fmt`.

    That is half a ULP, unless `x` is a constant. Then the error is known for each of its _CONSTANT_POWERS.
    """
    magnitude = np.abs(x.data)
    if np.all(x.error_terms[0] > _FLOAT32_EPS * magnitude):
        return compute_ulps(x.data, fmt) / 2
    errors = [
        np.abs(round_to_precision(magnitude**power, fmt) ** (1 / power) - magnitude) for power in _CONSTANT_POWERS
    ]
    return np.fmin(np.fmax.reduce(errors), np.fmax(errors[0], fmt.eps / 2 * magnitude))


def _widen_to_float32_precision(fmt: FloatFormat) -> FloatFormat:
    """Return `fmt` with its own range and at least the precision of float32."""
    return fmt._replace(eps=min(fmt.eps, _FLOAT32_EPS))
