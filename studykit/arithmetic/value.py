"""The array type that formulas compute with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from ..formats import Array
from .ranking import RankedTensor


class ArithmeticProtocol(Protocol):
    """The operations that a Value delegates to its arithmetic."""

    def to_value(self, x: Any) -> Value:
        """Convert the constant `x` to a Value. A Value is returned as is."""

    def add(self, a: Value, b: Value) -> Value:
        """Return the element-wise sum `a + b`."""

    def mul(self, a: Value, b: Value) -> Value:
        """Return the element-wise product `a * b`."""

    def div(self, a: Value, b: Value) -> Value:
        """Return the element-wise quotient `a / b`."""

    def compare(self, relation: Callable[..., Any], a: Value, b: Value) -> Value:
        """Return the boolean Value `relation(a, b)`."""


@dataclass(slots=True, eq=False)
class Value:
    """An array with optional error terms. Its operators are delegated to its arithmetic."""

    arithmetic: ArithmeticProtocol
    data: Array  # float64, or an integer or boolean type
    error_bound: Array | None = None  # per element; infinite where any value is allowed
    error_variance: Array | None = None  # the mean square error; set exactly when `error_bound` is
    dtype: Any = None  # the declared type, on a graph's tensors
    result_range: tuple[Array, Array] | None = None  # after a step function: the minimum and maximum result
    unrounded_product: Array | None = None  # after a product: its value before rounding, for an FMA
    ranked: RankedTensor | None = None  # after TopK or ArgMax: the valid results where `error_bound` is infinite
    padding_mask: Array | None = None  # elements that are not results, such as the unused end of a cache

    __array_ufunc__ = None  # so that `array * value` dispatches to __rmul__

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `data`."""
        return self.data.shape

    @property
    def ndim(self) -> int:
        """The number of axes of `data`."""
        return self.data.ndim

    @property
    def is_integer(self) -> bool:
        """Whether the data has an integer or boolean type."""
        return self.data.dtype.kind != "f"

    @property
    def error_terms(self) -> tuple[Any, Any]:
        """The pair (`error_bound`, `error_variance`), or (0.0, 0.0) for an exact value."""
        return (0.0, 0.0) if self.error_bound is None else (self.error_bound, self.error_variance)

    def map_arrays(self, transform: Callable[[Array], Array]) -> Value:
        """Apply the data movement `transform` to the data and to both error arrays, dropping other metadata."""
        result = Value(self.arithmetic, np.asarray(transform(self.data)))
        if self.error_bound is not None and self.error_variance is not None:
            result.error_bound = np.asarray(transform(self.error_bound))
            result.error_variance = np.asarray(transform(self.error_variance))
        return result

    def rearrange_elements(self, transform: Callable[[Array], Array]) -> Value:
        """Like `map_arrays`, but also apply `transform` to `result_range`, `padding_mask` and `ranked`.

        `transform` must only move or select elements, and create no new ones.
        """
        result = self.map_arrays(transform)
        if self.result_range:
            low, high = (np.asarray(transform(np.broadcast_to(endpoint, self.shape))) for endpoint in self.result_range)
            result.result_range = low, high
        if self.padding_mask is not None:
            result.padding_mask = np.asarray(transform(self.padding_mask))
        if self.ranked:
            result.ranked = replace(self.ranked, rank_indices=np.asarray(transform(self.ranked.rank_indices)))
        return result

    def reshape(self, *shape: int) -> Value:
        """Reshape the data and error terms to `shape`, dropping other metadata."""
        return self.map_arrays(lambda part: part.reshape(shape))

    def transpose(self, *axes: int) -> Value:
        """Permute the axes of the data and error terms by `axes`, dropping other metadata."""
        return self.map_arrays(lambda part: part.transpose(axes))

    def pad(self, widths: Sequence[tuple[int, int]], fill: float = 0) -> Value:
        """Pad each axis by its (before, after) pair in `widths` with the exact constant `fill`."""
        if not any(before or after for before, after in widths):
            return self
        interior_slices = tuple(slice(before, before + n) for (before, _), n in zip(widths, self.shape, strict=True))
        shape = [n + sum(width) for width, n in zip(widths, self.shape, strict=True)]

        def pad_array(array: Array) -> Array:
            """Pad `array` with `fill` if it is the data, or with zeros if it is an error array."""
            out = np.full(shape, fill if array is self.data else 0, array.dtype)
            out[interior_slices] = array
            return out

        return self.map_arrays(pad_array)

    def without_error(self) -> Value:
        """Return the same data without error terms, for a shift or scale whose error cancels.

        Other metadata, such as `dtype`, is dropped too.
        """
        return Value(self.arithmetic, self.data)

    def __getitem__(self, index: Any) -> Value:
        """Select `index` of the data and error terms, dropping other metadata."""
        return self.map_arrays(lambda part: part[index])

    def __neg__(self) -> Value:
        """Negate the data and `unrounded_product` exactly, keeping the error terms and dropping other metadata."""
        unrounded = None if self.unrounded_product is None else -self.unrounded_product
        return Value(
            self.arithmetic, np.asarray(-self.data), self.error_bound, self.error_variance, unrounded_product=unrounded
        )

    def __abs__(self) -> Value:
        """Return the exact absolute value, keeping the error terms and dropping other metadata."""
        return Value(self.arithmetic, np.asarray(np.abs(self.data)), self.error_bound, self.error_variance)

    def __add__(self, other: Any) -> Value:
        return self.arithmetic.add(self, self.arithmetic.to_value(other))

    def __sub__(self, other: Any) -> Value:
        return self.arithmetic.add(self, -self.arithmetic.to_value(other))

    def __rsub__(self, other: Any) -> Value:
        return self.arithmetic.add(self.arithmetic.to_value(other), -self)

    def __mul__(self, other: Any) -> Value:
        return self.arithmetic.mul(self, self.arithmetic.to_value(other))

    def __truediv__(self, other: Any) -> Value:
        return self.arithmetic.div(self, self.arithmetic.to_value(other))

    def __rtruediv__(self, other: Any) -> Value:
        return self.arithmetic.div(self.arithmetic.to_value(other), self)

    def __lt__(self, other: Any) -> Value:
        return self.arithmetic.compare(np.less, self, self.arithmetic.to_value(other))

    def __gt__(self, other: Any) -> Value:
        return self.arithmetic.compare(np.greater, self, self.arithmetic.to_value(other))

    __radd__ = __add__
    __rmul__ = __mul__


def join_values(parts: Sequence[Value], join: Callable[[list[Array]], Array]) -> Value:
    """Combine `parts` into one Value by applying `join` to their data and to their error arrays.

    A part without error terms contributes zeros. Other metadata is dropped.
    """
    result = Value(parts[0].arithmetic, np.asarray(join([part.data for part in parts])))
    if any(part.error_bound is not None for part in parts):
        result.error_bound = np.asarray(join([np.broadcast_to(part.error_terms[0], part.shape) for part in parts]))
        result.error_variance = np.asarray(join([np.broadcast_to(part.error_terms[1], part.shape) for part in parts]))
    return result


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    """Concatenate `parts` along `axis`, with their error terms."""
    return join_values(parts, lambda arrays: np.concatenate(arrays, axis))


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    """Broadcast `parts` to one shape and stack them along a new `axis`, with their error terms."""
    return join_values(parts, lambda arrays: np.stack(np.broadcast_arrays(*arrays), axis))
