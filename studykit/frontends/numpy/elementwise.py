"""Translate numpy's elementwise functions into graph nodes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...formats import FORMATS, get_dtype_name, is_float
from ..graph_builder import BOOL_DTYPE, INDEX_DTYPE, GraphBuilder, GraphTensor

TraceFunction = Callable[..., Any]  # (graph builder, *numpy's arguments)

_FLOAT_OPS = {
    **{name: name.capitalize() for name in ("sqrt", "exp", "expm1", "log", "log1p", "reciprocal", "erf")},
    **{name: name.capitalize() for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil")},
    **{f"arc{name}": f"A{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{"divide": "Div", "rint": "Round", "expit": "Sigmoid", "fabs": "Abs"},
}
_ARITHMETIC_OPS = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "negative": "Neg", "positive": "Identity"},
    **{"absolute": "Abs", "sign": "Sign", "maximum": "Max", "minimum": "Min"},
}
_COMPARISON_OPS = {
    **{"less": "Less", "less_equal": "LessOrEqual", "greater": "Greater", "greater_equal": "GreaterOrEqual"},
    **{"equal": "Equal", "isnan": "IsNaN", "isinf": "IsInf"},
}
_BOOLEAN_EQUIVALENTS = {"Add": "Or", "Max": "Or", "Mul": "And", "Min": "And", "Abs": "Identity"}
_LOGICAL_OPS = {"and": "And", "or": "Or", "xor": "Xor"}


def to_graph_tensor(graph: GraphBuilder, value: Any) -> GraphTensor:
    """Return `value` if it is a `GraphTensor`, otherwise add it to `graph` as a constant."""
    return value if isinstance(value, GraphTensor) else graph.add_operand(value)


def promote_operands(graph: GraphBuilder, *values: Any) -> list[GraphTensor]:
    """Return `values` as graph tensors of one type: the working float type, or int64 if none is a float."""
    tensors = [to_graph_tensor(graph, value) for value in values]
    dtype = graph.working_dtype if any(is_float(operand.storage_dtype) for operand in tensors) else INDEX_DTYPE
    return [graph.cast_tensor(operand, dtype) for operand in tensors]


def set_result_dtype(result: GraphTensor, *operands: Any) -> GraphTensor:
    """Return `result` with its `dtype`, which the formula sees, set to the most precise float dtype in `operands`.

    Only `GraphTensor` operands count, and no node is added. Return `result` unchanged if it is not a float, or
    `operands` has no float tensor.
    """
    float_dtypes = [
        operand.dtype for operand in operands if isinstance(operand, GraphTensor) and is_float(operand.dtype)
    ]
    if not float_dtypes or not is_float(result.storage_dtype):
        return result
    return replace(result, dtype=min(float_dtypes, key=lambda dtype: FORMATS[get_dtype_name(dtype)].eps))


def _add_broadcast_node(
    graph: GraphBuilder, op: str, tensors: list[GraphTensor], storage_dtype: np.dtype | None = None
) -> GraphTensor:
    """Add an elementwise `op` node on `tensors`; its output has `storage_dtype`, by default that of the last input."""
    shape = np.broadcast_shapes(*(operand.shape for operand in tensors))
    return graph.add_node(op, tensors, shape, storage_dtype or tensors[-1].storage_dtype)


def make_float_function(op: str) -> TraceFunction:
    """Return a trace function that casts its operands to the working float type and applies `op`."""

    def trace_float_op(graph: GraphBuilder, *values: Any) -> GraphTensor:
        """Add the node for `op` on `values`, cast to the working float type, to `graph`."""
        operands = [graph.cast_to_working_dtype(to_graph_tensor(graph, value)) for value in values]
        return set_result_dtype(_add_broadcast_node(graph, op, operands), *values)

    return trace_float_op


def make_arithmetic_function(op: str) -> TraceFunction:
    """Return a trace function that applies `op` to float, integer or boolean operands.

    Integers and booleans keep numpy's result type, in which a sum may overflow.
    """

    def trace_arithmetic(graph: GraphBuilder, *values: Any) -> GraphTensor:
        """Add the node for `op` on `values` to `graph`, with numpy's type promotion.

        For booleans, use the logical equivalent of `op`, or raise `TypeError` if it has none.
        """
        tensors = [to_graph_tensor(graph, value) for value in values]
        if any(is_float(operand.storage_dtype) for operand in tensors):
            operands = [graph.cast_to_working_dtype(operand) for operand in tensors]
            return set_result_dtype(_add_broadcast_node(graph, op, operands), *values)
        dtype = np.result_type(*(value.storage_dtype if isinstance(value, GraphTensor) else value for value in values))
        if dtype == BOOL_DTYPE and op not in _BOOLEAN_EQUIVALENTS:
            raise TypeError("it takes no truth values")
        operands = [graph.cast_tensor(operand, dtype) for operand in tensors]
        return _add_broadcast_node(graph, _BOOLEAN_EQUIVALENTS[op] if dtype == BOOL_DTYPE else op, operands)

    return trace_arithmetic


def _make_comparison_function(op: str) -> TraceFunction:
    """Return a trace function that promotes its operands and applies the boolean-valued `op`."""
    return lambda graph, *values: _add_broadcast_node(graph, op, promote_operands(graph, *values), BOOL_DTYPE)


def _make_logical_function(op: str, bitwise: bool = False) -> TraceFunction:
    """Return a trace function that casts its operands to bool and applies the logical `op`.

    With `bitwise`, only all-boolean operands do that: integers get the Bitwise form of `op`, and floats, or Not on
    integers, raise `TypeError`.
    """

    def trace_logical(graph: GraphBuilder, *values: Any) -> GraphTensor:
        """Add the logical or bitwise node for `op` on `values` to `graph`.

        With `bitwise`, raise `TypeError` for float operands, and for Not on integers.
        """
        tensors = [to_graph_tensor(graph, value) for value in values]
        if not bitwise or all(operand.storage_dtype == BOOL_DTYPE for operand in tensors):
            return _add_broadcast_node(graph, op, [graph.cast_tensor(operand, BOOL_DTYPE) for operand in tensors])
        if op == "Not" or any(is_float(operand.storage_dtype) for operand in tensors):
            raise TypeError("it needs truth values")
        return make_arithmetic_function(f"Bitwise{op}")(graph, *values)

    return trace_logical


add, subtract, multiply, maximum, minimum = map(make_arithmetic_function, ("Add", "Sub", "Mul", "Max", "Min"))
divide, sqrt = make_float_function("Div"), make_float_function("Sqrt")


def _trace_power(graph: GraphBuilder, x: Any, exponent: Any) -> GraphTensor:
    """Add nodes for `x ** exponent`: Mul for the Python number 2, Sqrt for 0.5, as in numpy, and otherwise Pow."""
    scalar_exponent = exponent if isinstance(exponent, int | float) else None
    if scalar_exponent == 2:
        return multiply(graph, x, x)
    return sqrt(graph, x) if scalar_exponent == 0.5 else make_float_function("Pow")(graph, x, exponent)


def _trace_exp2(graph: GraphBuilder, x: Any) -> GraphTensor:
    """Add the Pow node for `np.exp2(x)` to `graph`."""
    base = graph.add_constant(graph.working_dtype.type(2), "base of exp2")
    return set_result_dtype(make_float_function("Pow")(graph, base, x), x)


def _trace_logarithm(graph: GraphBuilder, x: Any, base: int) -> GraphTensor:
    """Add the nodes for the logarithm of `x` to `base` to `graph`: ln x / ln `base`."""
    natural_logarithm = make_float_function("Log")(graph, x)
    divisor = graph.add_constant(math.log(base), f"ln {base} of log{base}")
    return set_result_dtype(divide(graph, natural_logarithm, divisor), natural_logarithm)


def _trace_where(graph: GraphBuilder, condition: Any, a: Any, b: Any) -> GraphTensor:
    """Add the nodes for `np.where(condition, a, b)` to `graph`."""
    mask = graph.cast_tensor(to_graph_tensor(graph, condition), BOOL_DTYPE)
    result = _add_broadcast_node(graph, "Where", [mask, *promote_operands(graph, a, b)])
    return set_result_dtype(result, a, b)


def _trace_clip(
    graph: GraphBuilder, x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    """Add the Max and Min nodes for `np.clip` to `graph`, skipping bounds that are None."""
    for function, bounds in (maximum, (a_min, min)), (minimum, (a_max, max)):
        for active_bound in (bound for bound in bounds if bound is not None):
            x = function(graph, x, active_bound)
    return x


def _trace_logaddexp(graph: GraphBuilder, a: Any, b: Any) -> GraphTensor:
    """Add the nodes for `np.logaddexp(a, b)` to `graph`: max + log1p(exp(min - max)), or max if that is infinite."""
    larger = maximum(graph, a, b)
    exp_difference = make_float_function("Exp")(graph, subtract(graph, minimum(graph, a, b), larger))
    finite_result = add(graph, larger, make_float_function("Log1p")(graph, exp_difference))
    is_infinite = _make_comparison_function("IsInf")(graph, graph.cast_to_working_dtype(larger))
    return _trace_where(graph, is_infinite, larger, finite_result)


def _trace_astype(graph: GraphBuilder, x: GraphTensor, dtype: Any, copy: bool = True) -> GraphTensor:
    """Add the nodes for `x.astype(dtype)` to `graph`. `copy` is ignored.

    A float `dtype` at least as wide as the working dtype is stored in the working dtype, since the oracle is exact. Any
    other `dtype` gets a real Cast. The formula sees `dtype` either way.
    """
    dtype = np.dtype(dtype)
    if is_float(dtype) and dtype.itemsize >= graph.working_dtype.itemsize:
        return replace(graph.cast_to_working_dtype(x), dtype=dtype)
    return replace(graph.cast_tensor(x, dtype), dtype=dtype)


def _trace_right_shift(graph: GraphBuilder, x: Any, bits: Any) -> GraphTensor:
    """Add the BitShift node for `x >> bits` to `graph`; raise `TypeError` unless `x` is unsigned."""
    tensors = [to_graph_tensor(graph, value) for value in (x, bits)]
    if tensors[0].storage_dtype.kind != "u":
        raise TypeError("it needs an unsigned type")
    operands = [graph.cast_tensor(operand, tensors[0].storage_dtype) for operand in tensors]
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    return graph.add_node("BitShift", operands, shape, operands[0].storage_dtype, direction="RIGHT")


FUNCTIONS: dict[str, TraceFunction] = {
    **{name: make_float_function(op) for name, op in _FLOAT_OPS.items()},
    **{name: make_arithmetic_function(op) for name, op in _ARITHMETIC_OPS.items()},
    **{name: _make_comparison_function(op) for name, op in _COMPARISON_OPS.items()},
    **{f"logical_{name}": _make_logical_function(op) for name, op in (_LOGICAL_OPS | {"not": "Not"}).items()},
    **{f"bitwise_{name}": _make_logical_function(op, bitwise=True) for name, op in _LOGICAL_OPS.items()},
    "invert": _make_logical_function("Not", bitwise=True),
    "right_shift": _trace_right_shift,
    "not_equal": lambda graph, a, b: _make_logical_function("Not")(
        graph, _make_comparison_function("Equal")(graph, a, b)
    ),
    "power": _trace_power,
    "square": lambda graph, x: multiply(graph, x, x),
    "exp2": _trace_exp2,
    "log2": lambda graph, x: _trace_logarithm(graph, x, 2),
    "log10": lambda graph, x: _trace_logarithm(graph, x, 10),
    "hypot": lambda graph, a, b: sqrt(graph, add(graph, multiply(graph, a, a), multiply(graph, b, b))),
    "logaddexp": _trace_logaddexp,
    "round": lambda graph, x: make_float_function("Round")(graph, x),
    "where": _trace_where,
    "clip": _trace_clip,
    "astype": _trace_astype,
}
