"""The expected and the observed value of an output, as arrays independent of their graph."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..arithmetic import BudgetArithmetic
from ..arithmetic.ranking import RankedTensor
from ..formats import Array, get_dtype_name
from ..graph.node_evaluation import RowCenteredNoise, Tensor

_FLUSHABLE_FORMATS = ("float64", "float32", "float16", "bfloat16")  # no hardware flushes the 8-bit formats


@dataclass(frozen=True)
class Observation:
    """One output of a provider."""

    values: Array
    known_mask: Array | None = None  # which elements are known; by default all
    has_selection_bias: bool = False  # elements were selected for large errors, so statistics are invalid
    tile_count: int = 1  # the number of tiles with similar but independent errors
    whole_output: Array | None = None  # of which `values` is a tile

    def map_arrays(self, transform: Callable[[Array], Array]) -> Self:
        """Return a copy with `transform`, such as a slice or a reshape, applied to the values and the known mask."""
        return replace(
            self,
            values=transform(self.values),
            known_mask=None if self.known_mask is None else transform(self.known_mask),
        )


@dataclass(frozen=True)
class Expectation:
    """The exact value and error budget of one output under one algorithm. Every array has the output's shape."""

    dtype: np.dtype
    exact: Array  # float64, or an integer type
    bound: Array  # on each element's error; infinite where ONNX defines no result
    variance: Array
    has_final_rounding: bool = False  # whether the rounding to `dtype` is still to come
    may_flush: bool = False  # whether a subnormal result may be returned as zero
    allows_bias: bool = True  # whether rounding errors can share a sign
    effective_sample_size: float = np.inf  # the smallest number of independent errors in the elements
    bias_sample_count: float = np.inf  # the most independent errors that the bias test may count
    has_cancellation: bool = False  # whether terms that carry errors cancel
    has_underflow: bool = False  # whether any intermediate result is subnormal
    has_narrow_rounding: bool = False  # whether a step, a sum or a stored tensor has less precision than float32
    result_range: tuple[Array, Array] | None = None  # of an integer: its minimum and maximum value
    ranked: RankedTensor | None = None
    excused_mask: Array | None = None  # the normal results that only flushed inputs account for
    padding_mask: Array | None = None  # the elements that are not results
    has_normwise_error: bool = False  # whether small results may be noise, so only large ones need a tight bound
    row_centered_noise: RowCenteredNoise | None = None
    has_bias_offset: bool = False  # whether `exact` is offset by the largest bias of truncated sums or operands
    centre_range: tuple[Array, Array] | None = None  # the range of values on which rounding errors may be centred

    @classmethod
    def from_tensor(cls, output: Tensor, arithmetic: BudgetArithmetic) -> Self:
        """Build the expectation from the graph's `output` tensor and the `arithmetic` that computed it."""
        value, format_name = output.value, get_dtype_name(output.dtype)
        zeros = np.broadcast_to(0.0, value.shape)
        return cls(
            output.dtype,
            value.data,
            zeros if value.error_bound is None else value.error_bound,
            zeros if value.error_variance is None else value.error_variance,
            has_final_rounding=output.is_finer_than(format_name),
            may_flush=arithmetic.arithmetic_model.flush_subnormals and format_name in _FLUSHABLE_FORMATS,
            allows_bias=arithmetic.allows_bias,
            effective_sample_size=arithmetic.effective_sample_size,
            bias_sample_count=arithmetic.bias_sample_count,
            has_cancellation=arithmetic.has_cancellation,
            has_underflow=arithmetic.has_underflow,
            has_narrow_rounding=arithmetic.has_narrow_rounding or arithmetic.has_narrow_steps,
            result_range=value.result_range,
            ranked=value.ranked,
            padding_mask=value.padding_mask,
            has_normwise_error=arithmetic.has_normwise_error,
            row_centered_noise=output.row_centered_noise,
            has_bias_offset=arithmetic.has_bias_offset,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the output."""
        return self.exact.shape

    def matches_shape_and_dtype(self, array: Array) -> bool:
        """Return True if `array` has the expected shape and dtype."""
        return (array.shape, array.dtype) == (self.shape, self.dtype)

    def with_centre_range(self, *others: "Expectation") -> Self:
        """Return a copy whose `centre_range` spans, per element, its own `exact` and those of `others`.

        The copy's `exact` is that of `others[0]`, and its `result_range` is cleared.
        """
        values = np.stack([self.exact, *(expectation.exact for expectation in others)])
        centre_range = np.fmin.reduce(values), np.fmax.reduce(values)
        return replace(self, exact=others[0].exact, centre_range=centre_range, result_range=None)

    def with_elements_of(self, other: "Expectation", mask: Array) -> Self:
        """Return this expectation with the elements in `mask` taken from `other`.

        `result_range` is cleared unless `mask` selects nothing.
        """
        if not mask.any():
            return self
        centre_ranges = [
            expectation.centre_range or (expectation.exact, expectation.exact) for expectation in (other, self)
        ]
        low, high = (np.where(mask, *pair) for pair in zip(*centre_ranges, strict=True))
        return replace(
            self,
            centre_range=(low, high) if self.centre_range or other.centre_range else None,
            exact=np.where(mask, other.exact, self.exact),
            bound=np.where(mask, other.bound, self.bound),
            variance=np.where(mask, other.variance, self.variance),
            result_range=None,
        )
