"""Translate numpy's reductions and matrix products into graph nodes."""

import math
import string
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ...formats import is_float
from ..graph_builder import INDEX_DTYPE, GraphBuilder, GraphTensor
from .elementwise import (
    TraceFunction,
    divide,
    multiply,
    promote_operands,
    set_result_dtype,
    sqrt,
    subtract,
    to_graph_tensor,
)


def _normalize_axes(x: GraphTensor, axis: Any) -> tuple[int, ...]:
    """Return `axis` as a tuple of non-negative axes of `x`; None means all axes."""
    return tuple(range(len(x.shape))) if axis is None else tuple(normalize_axis_tuple(axis, len(x.shape)))


def _get_reduced_shape(shape: tuple[int, ...], axes: tuple[int, ...], keepdims: bool) -> list[int]:
    """Return `shape` after a reduction over `axes`."""
    return [1 if axis in axes else length for axis, length in enumerate(shape) if keepdims or axis not in axes]


def _make_reduction_function(op: str) -> TraceFunction:
    """Return a function `(graph, x, axis, dtype, keepdims)` that adds a node of the ONNX reduction `op`.

    A float `dtype` only casts `x` to the working dtype. The accumulator's width belongs to the arithmetic model.
    """

    def trace_reduction(
        graph: GraphBuilder, x: GraphTensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
    ) -> GraphTensor:
        """Add the node that reduces `x` over `axis` to `graph`.

        A float `dtype` casts `x` to the working dtype; any other `dtype` is ignored.
        """
        axes = _normalize_axes(x, axis)
        is_float_reduction = op in ("ReduceMean", "ReduceL2") or (dtype is not None and is_float(np.dtype(dtype)))
        operand = graph.cast_to_working_dtype(x) if is_float_reduction else promote_operands(graph, x)[0]
        tensors = [operand, graph.add_constant(np.array(axes, INDEX_DTYPE), "axes")]
        shape = _get_reduced_shape(x.shape, axes, keepdims)
        result = graph.add_node(
            op, tensors, shape, operand.storage_dtype, keepdims=int(keepdims), noop_with_empty_axes=1
        )
        return set_result_dtype(result, x)

    return trace_reduction


_trace_sum = _make_reduction_function("ReduceSum")
_trace_mean = _make_reduction_function("ReduceMean")


def _trace_var(
    graph: GraphBuilder, x: GraphTensor, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Any:
    """Add the nodes for `np.var` to `graph`: the squared deviations from the mean over `axis`, summed, over N - `ddof`.

    `dtype` is ignored.
    """
    centered = subtract(graph, x, _trace_mean(graph, x, axis, keepdims=True))
    squares = multiply(graph, centered, centered)
    if not ddof:
        return _trace_mean(graph, squares, axis, keepdims=keepdims)
    element_count = math.prod(x.shape[axis_index] for axis_index in _normalize_axes(x, axis))
    sum_of_squares = _trace_sum(graph, squares, axis, keepdims=keepdims)
    divisor = graph.add_constant(element_count - ddof, "divisor of the variance")
    return set_result_dtype(divide(graph, sum_of_squares, divisor), sum_of_squares)


def _trace_norm(graph: GraphBuilder, x: GraphTensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """Add the node for the vector 1-norm or 2-norm of `x` to `graph`.

    Raise `TypeError` unless `ord` is None, or is 1 or 2 on a single axis.
    """
    if ord not in (None, 1, 2) or (ord and len(_normalize_axes(x, axis)) > 1):
        raise TypeError("it takes only the 1-norm and the 2-norm of vectors")
    return _make_reduction_function("ReduceL1" if ord == 1 else "ReduceL2")(graph, x, axis, keepdims=keepdims)


def _resolve_axis_operand(graph: GraphBuilder, x: GraphTensor, axis: int | None) -> tuple[GraphTensor, int]:
    """Return (`x` in the working float dtype or int64, `axis` made non-negative). None flattens `x` and gives axis 0."""
    (operand,) = promote_operands(graph, x if axis is not None else graph.reshape_tensor(x, [math.prod(x.shape)]))
    return operand, normalize_axis_index(axis or 0, len(operand.shape))


def _make_cumulative_function(op: str) -> TraceFunction:
    """Return a trace function for the cumulative `op` (CumSum or CumProd)."""

    def trace_cumulative(
        graph: GraphBuilder, x: GraphTensor, axis: int | None = None, dtype: Any = None
    ) -> GraphTensor:
        """Add the node that accumulates `x` along `axis` to `graph`; None flattens `x`. `dtype` is ignored."""
        operand, normalized_axis = _resolve_axis_operand(graph, x, axis)
        axis_tensor = graph.add_constant(np.int64(normalized_axis), "axis")
        return set_result_dtype(graph.add_node(op, [operand, axis_tensor], operand.shape, operand.storage_dtype), x)

    return trace_cumulative


def _make_arg_reduction_function(op: str) -> TraceFunction:
    """Return a trace function for the index reduction `op` (ArgMax or ArgMin)."""

    def trace_arg_reduction(
        graph: GraphBuilder, x: GraphTensor, axis: int | None = None, *, keepdims: bool = False
    ) -> GraphTensor:
        """Add the nodes that find the index of the extremum of `x` along `axis` to `graph`."""
        operand, normalized_axis = _resolve_axis_operand(graph, x, axis)
        shape = _get_reduced_shape(operand.shape, (normalized_axis,), keepdims=False)
        indices = graph.add_node(op, [operand], shape, INDEX_DTYPE, axis=normalized_axis, keepdims=0)
        return graph.reshape_tensor(indices, _get_reduced_shape(x.shape, _normalize_axes(x, axis), keepdims))

    return trace_arg_reduction


def _trace_matmul(graph: GraphBuilder, a: Any, b: Any) -> GraphTensor:
    """Add the MatMul node for `a @ b` to `graph`; raise `ValueError` for incompatible shapes."""
    left, right = promote_operands(graph, a, b)
    if not left.shape or not right.shape or left.shape[-1] != right.shape[-min(len(right.shape), 2)]:
        raise ValueError(f"matmul cannot multiply the shapes {left.shape} and {right.shape}")
    batch_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch_shape, *left.shape[-2:-1], *right.shape[1:][-1:])
    return set_result_dtype(graph.add_node("MatMul", [left, right], shape, left.storage_dtype), a, b)


def _trace_dot(graph: GraphBuilder, a: Any, b: Any) -> GraphTensor:
    """Add the nodes for `np.dot(a, b)` to `graph`; raise `TypeError` if `b` has over two axes and `a` has any."""
    left, right = to_graph_tensor(graph, a), to_graph_tensor(graph, b)
    if not left.shape or not right.shape:
        return multiply(graph, left, right)
    if len(right.shape) > 2:
        raise TypeError("its second operand has over two axes; einsum can replace it")
    return _trace_matmul(graph, left, right)


def _trace_einsum(graph: GraphBuilder, equation: str, *operands: Any, optimize: Any = None) -> GraphTensor:
    """Add the Einsum node for `equation` on `operands` to `graph`. `optimize` is ignored."""
    tensors = promote_operands(graph, *operands)
    input_subscripts, arrow, output_subscripts = equation.replace(" ", "").partition("->")
    # Infer the result's shape from placeholders whose summed axes have length 1.
    if arrow:
        output_letters = set(output_subscripts)
    else:
        output_letters = {letter for letter in string.ascii_letters if input_subscripts.count(letter) == 1}
    placeholders = []
    for letters, operand in zip(input_subscripts.split(","), tensors, strict=True):
        axes = letters.replace("...", "." * (len(operand.shape) - len(letters) + 3))
        shape = [
            n if letter in output_letters or letter == "." else 1 for letter, n in zip(axes, operand.shape, strict=True)
        ]
        placeholders.append(np.broadcast_to(False, shape))
    output_shape = np.einsum(equation, *placeholders).shape
    result = graph.add_node("Einsum", tensors, output_shape, tensors[0].storage_dtype, equation=equation)
    return set_result_dtype(result, *operands)


def _trace_outer(graph: GraphBuilder, a: Any, b: Any) -> GraphTensor:
    """Add the nodes for `np.outer(a, b)` to `graph`."""
    left, right = to_graph_tensor(graph, a), to_graph_tensor(graph, b)
    column = graph.reshape_tensor(left, [math.prod(left.shape), 1])
    row = graph.reshape_tensor(right, [math.prod(right.shape)])
    return multiply(graph, column, row)


FUNCTIONS: dict[str, TraceFunction] = {
    "sum": _trace_sum,
    "mean": _trace_mean,
    "prod": _make_reduction_function("ReduceProd"),
    "var": _trace_var,
    "norm": _trace_norm,
    **dict.fromkeys(("max", "amax"), _make_reduction_function("ReduceMax")),
    **dict.fromkeys(("min", "amin"), _make_reduction_function("ReduceMin")),
    "cumsum": _make_cumulative_function("CumSum"),
    "cumprod": _make_cumulative_function("CumProd"),
    "argmax": _make_arg_reduction_function("ArgMax"),
    "argmin": _make_arg_reduction_function("ArgMin"),
    "matmul": _trace_matmul,
    "dot": _trace_dot,
    "einsum": _trace_einsum,
    "outer": _trace_outer,
    "std": lambda graph, *arguments, **keywords: sqrt(graph, _trace_var(graph, *arguments, **keywords)),
}
