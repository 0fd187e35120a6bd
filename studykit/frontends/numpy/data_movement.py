"""Trace numpy's data-movement functions: numpy rearranges element indices, and a Gather node applies them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ...formats import Array, is_float
from ..graph_builder import GraphBuilder, GraphTensor
from .elementwise import TraceFunction, promote_operands, set_result_dtype, to_graph_tensor

_SINGLE_ARRAY_FUNCTIONS = (
    *("reshape", "ravel", "squeeze", "expand_dims", "moveaxis", "broadcast_to", "repeat", "tile", "flip", "roll"),
    *("take", "take_along_axis", "diagonal", "split", "array_split", "tril", "triu"),
)
_MULTI_ARRAY_FUNCTIONS = ("concatenate", "stack", "hstack", "vstack")


def _resolve_index_argument(value: Any) -> Any:
    """Return `value` with each graph tensor replaced by its array; raise `TypeError` for a computed or float one."""
    if isinstance(value, GraphTensor):
        if value.known_value is None or is_float(value.storage_dtype):
            raise TypeError("its indices are computed; only an input or a constant can choose elements")
        return value.known_value
    return type(value)(map(_resolve_index_argument, value)) if type(value) in (list, tuple) else value


def _make_element_ids(tensors: Sequence[GraphTensor]) -> list[Array]:
    """Return an array of unique element ids for each of `tensors`. Ids start at 1, since numpy fills with 0."""
    offsets = np.cumsum([0, *(math.prod(operand.shape) for operand in tensors)])
    return [
        np.arange(start, end).reshape(operand.shape) + 1
        for operand, start, end in zip(tensors, offsets, offsets[1:], strict=False)
    ]


def _gather_elements(graph: GraphBuilder, tensors: Sequence[GraphTensor], element_ids: Array) -> GraphTensor:
    """Add nodes that select the elements of `tensors` given by `element_ids`; id 0 selects zero.

    With one tensor, it and the result are added to `graph.aliased_names`, which forbids in-place updates.
    """
    first, size = tensors[0], sum(math.prod(operand.shape) for operand in tensors)
    if len(tensors) == 1 and np.array_equal(element_ids.ravel(), np.arange(size) + 1):
        result = graph.reshape_tensor(first, element_ids.shape)
    else:
        parts = [
            graph.add_constant(np.zeros(1, first.storage_dtype), "zero padding"),
            *(graph.reshape_tensor(x, [math.prod(x.shape)]) for x in tensors),
        ]
        parts = [graph.cast_tensor(part, first.storage_dtype) for part in parts]
        flat_elements = graph.add_node("Concat", parts, [1 + size], first.storage_dtype, axis=0)
        indices = graph.add_constant(element_ids, "indices")
        result = graph.add_node("Gather", [flat_elements, indices], element_ids.shape, first.storage_dtype)
    known_value = None
    if len(tensors) == 1:
        graph.aliased_names |= {first.name, result.name}
        if first.known_value is not None and not is_float(first.storage_dtype):
            known_value = np.append(False, first.known_value)[element_ids]
    return replace(result, dtype=first.dtype, known_value=known_value)


def _wrap_single_array_function(function: Callable[..., Any]) -> TraceFunction:
    """Return a function `(graph, x, *arguments, **keywords)` that traces the numpy `function`, which rearranges `x`.

    It adds the nodes that select the same elements, and returns their tensor, or a list of tensors for a split.
    """

    def trace_rearrangement(
        graph: GraphBuilder, x: Any, *arguments: Any, **keywords: Any
    ) -> GraphTensor | list[GraphTensor]:
        """Apply `function` to the element ids of `x`, and return the tensor that selects those elements.

        Return a list of tensors if `function` returns a list. Raise `TypeError` for the memory orders "K" and "A".
        """
        if any(isinstance(argument, str) and argument in ("K", "A") for argument in (*arguments, *keywords.values())):
            raise TypeError("its order depends on how the array lies in memory")
        tensors = [to_graph_tensor(graph, x)]
        resolved_keywords = {key: _resolve_index_argument(value) for key, value in keywords.items()}
        rearranged_ids = function(*_make_element_ids(tensors), *_resolve_index_argument(arguments), **resolved_keywords)
        if isinstance(rearranged_ids, list):
            return [_gather_elements(graph, tensors, part) for part in rearranged_ids]
        return _gather_elements(graph, tensors, np.asarray(rearranged_ids))

    return trace_rearrangement


def _wrap_multi_array_function(function: Callable[..., Any]) -> TraceFunction:
    """Return a function `(graph, parts, axis)` that adds the nodes for the numpy `function`, which joins `parts`."""

    def trace_join(graph: GraphBuilder, parts: Sequence[Any], axis: Any = 0) -> GraphTensor:
        """Add the nodes that join `parts` along `axis` to `graph`. `axis` is ignored for `hstack` and `vstack`."""
        tensors = promote_operands(graph, *parts)
        axis_keywords = {} if function in (np.hstack, np.vstack) else {"axis": axis}
        joined_ids = function(_make_element_ids(tensors), **axis_keywords)
        return set_result_dtype(_gather_elements(graph, tensors, joined_ids), *parts)

    return trace_join


def _trace_transpose(graph: GraphBuilder, x: GraphTensor, axes: Sequence[int] | None = None) -> GraphTensor:
    """Add the node for `np.transpose(x, axes)` to `graph` (none below rank 2); mark `x` and the result as aliased."""
    rank = len(x.shape)
    permutation = list(range(rank)[::-1] if axes is None else normalize_axis_tuple(axes, rank))
    result = x
    if rank > 1:
        shape = [x.shape[axis] for axis in permutation]
        result = graph.add_node("Transpose", [x], shape, x.storage_dtype, perm=permutation)
    graph.aliased_names |= {x.name, result.name}
    return replace(result, dtype=x.dtype)


def _trace_swapaxes(graph: GraphBuilder, x: GraphTensor, axis1: int, axis2: int) -> GraphTensor:
    """Add the Transpose node that swaps `axis1` and `axis2` of `x` to `graph`."""
    permutation = list(range(len(x.shape)))
    permutation[axis1], permutation[axis2] = permutation[axis2], permutation[axis1]
    return _trace_transpose(graph, x, permutation)


def _pad_element_ids(element_ids: Array, pad_width: Any, mode: str = "constant") -> Array:
    """Return `np.pad` of `element_ids`; raise `TypeError` unless `mode` only copies elements or pads with zeros."""
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise TypeError(f"its mode {mode} computes")
    return np.asarray(np.pad(element_ids, pad_width, mode))  # type: ignore[call-overload]


def _trace_full_like(graph: GraphBuilder, x: GraphTensor, fill_value: Any, dtype: Any = None) -> GraphTensor:
    """Add a constant of `fill_value` with the shape of `x` to `graph`."""
    return graph.add_constant(np.full(x.shape, fill_value, dtype or x.dtype), "filled array")


FUNCTIONS: dict[str, TraceFunction] = {
    **{name: _wrap_single_array_function(getattr(np, name)) for name in _SINGLE_ARRAY_FUNCTIONS},
    **{name: _wrap_multi_array_function(getattr(np, name)) for name in _MULTI_ARRAY_FUNCTIONS},
    "indexing": _wrap_single_array_function(operator.getitem),
    "pad": _wrap_single_array_function(_pad_element_ids),
    "transpose": _trace_transpose,
    "swapaxes": _trace_swapaxes,
    "copy": lambda graph, x: replace(graph.add_node("Identity", [x], x.shape, x.storage_dtype), dtype=x.dtype),
    "shape": lambda graph, x: x.shape,
    "ndim": lambda graph, x: len(x.shape),
    "full_like": _trace_full_like,
    "zeros_like": lambda graph, x, dtype=None: _trace_full_like(graph, x, 0, dtype),
    "ones_like": lambda graph, x, dtype=None: _trace_full_like(graph, x, 1, dtype),
}
