"""The array proxy passed to a formula. It records each numpy call, and rejects unsupported ones by name."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from numpy.lib.mixins import NDArrayOperatorsMixin

from ...errors import InputError
from ..graph_builder import GraphBuilder, GraphTensor
from . import data_movement, elementwise, reductions

_FUNCTIONS = elementwise.FUNCTIONS | reductions.FUNCTIONS | data_movement.FUNCTIONS
_UFUNC_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_METHODS = (
    *("sum", "mean", "prod", "max", "min", "var", "std", "cumsum", "cumprod", "argmax", "argmin", "dot", "clip"),
    *("round", "astype", "copy", "ravel", "squeeze", "swapaxes", "repeat", "take", "diagonal"),
)


def raise_unsupported(feature: str) -> NoReturn:
    """Raise an `InputError` stating that the formula uses the untraceable `feature`."""
    raise InputError(f"the formula uses {feature}, which the kit cannot trace; docs/testing.md lists what it can")


def unwrap_traced(value: Any) -> Any:
    """Return `value` with each traced array, also inside lists and tuples, replaced by its graph tensor."""
    if isinstance(value, TracedArray):
        return value.tensor
    return type(value)(map(unwrap_traced, value)) if type(value) in (list, tuple) else value


class TracedArray(NDArrayOperatorsMixin):
    """An array proxy that adds a graph node for each numpy operation applied to it."""

    def __init__(self, graph: GraphBuilder, tensor: GraphTensor) -> None:
        """Wrap `tensor`; operations on the proxy add their nodes to `graph`."""
        self.graph, self.tensor = graph, tensor

    shape = property(lambda self: self.tensor.shape)
    dtype = property(lambda self: self.tensor.dtype)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    T = property(lambda self: self._trace_call("transpose", self))
    mT = property(lambda self: self._trace_call("swapaxes", self, -1, -2))

    def __len__(self) -> int:
        return int(self.shape[0])

    def _trace_call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """Add the nodes for the numpy function `name` on `arguments` and `keywords`, and return its result.

        Tensors, also in a list, are returned as `TracedArray`; other results, such as a shape, unchanged. Raise
        `InputError` if the function or its arguments are unsupported.
        """
        if name not in _FUNCTIONS:
            raise_unsupported(f"numpy's {name}")
        try:
            result = _FUNCTIONS[name](
                self.graph,
                *unwrap_traced(arguments),
                **{key: unwrap_traced(value) for key, value in keywords.items()},
            )
        except (TypeError, NotImplementedError) as error:
            raise_unsupported(f"numpy's {name} with these arguments ({str(error).rpartition('() ')[2]})")
        if isinstance(result, list):
            return [TracedArray(self.graph, tensor) for tensor in result]
        return TracedArray(self.graph, result) if isinstance(result, GraphTensor) else result

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        """Trace a call or a `reduce` of the numpy `ufunc`, including in-place forms.

        An `out` array is rebound to the result. Raise `InputError` for any other `method`, or if `out` is untraced or
        has a view.
        """
        name, out = ufunc.__name__, keywords.pop("out", None)
        if method == "reduce" and name in _UFUNC_REDUCTIONS:
            result = self._trace_call(_UFUNC_REDUCTIONS[name], *operands, **{"axis": 0} | keywords)
        elif method == "__call__":
            result = self._trace_call(name, *operands, **keywords)
        else:
            raise_unsupported(f"numpy's {name}.{method}")
        if out is None:
            return result
        if not isinstance(out[0], TracedArray) or out[0].tensor.name in self.graph.aliased_names:
            raise_unsupported(f"{name} in place, on an array that has a view or that is no tensor of the formula")
        out[0].tensor = replace(result.tensor, dtype=out[0].dtype)
        return out[0]

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        """Trace a call of the numpy `function`."""
        return self._trace_call(function.__name__, *arguments, **keywords)

    def __getitem__(self, index: Any) -> Any:
        return self._trace_call("indexing", self, index)

    def reshape(self, *shape: Any) -> Any:
        """Trace `ndarray.reshape`; `shape` is one sequence or separate lengths."""
        return self._trace_call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        """Trace `ndarray.transpose`; `axes` is one sequence, separate axes, or empty to reverse the axes."""
        return self._trace_call("transpose", self, (axes[0] if len(axes) == 1 else axes) or None)

    def flatten(self) -> Any:
        """Trace `ndarray.flatten`."""
        return self._trace_call("ravel", self)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Return the tracing version of the ndarray method `name`; raise `InputError` if it is unsupported.

        A `name` that starts with an underscore raises `AttributeError`.
        """
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _METHODS:
            raise_unsupported(f"the array's {name}")
        return lambda *arguments, **keywords: self._trace_call(name, self, *arguments, **keywords)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Raise `InputError`: element assignment cannot be traced."""
        raise_unsupported("an assignment to elements (np.where or np.concatenate can replace it)")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        """Raise `InputError`: conversion to a numpy array cannot be traced."""
        raise_unsupported(
            "np.asarray, np.array, np.vectorize or a type such as np.float32 as a function (astype converts)"
        )

    def __bool__(self) -> NoReturn:
        """Raise `InputError`: branching on a tensor cannot be traced."""
        raise_unsupported("a tensor as a condition (np.where can replace it)")

    def __float__(self) -> NoReturn:
        """Raise `InputError`: conversion to `float` cannot be traced."""
        raise_unsupported("a tensor as a Python number, as the module math needs")

    def __int__(self) -> NoReturn:
        """Raise `InputError`: conversion to `int` cannot be traced."""
        raise_unsupported("a tensor as a Python integer")
