"""Build an ONNX graph, node by node, from WPT's tensor descriptions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic
from ..case import Case, Node, to_onnx_type
from ..errors import check_size
from ..formats import DTYPES, Array, get_integer_range, is_float, round_to_dtype
from ..graph import evaluate_graph

OPSET = 21
# Takes the builder, an operator's positional arguments and its options. Returns the name or names of its outputs.
Translator = Callable[..., Any]


class UnmappedSubtestError(Exception):
    """A subtest has no ONNX equivalent; the message gives the reason."""


def parse_number(value: Any) -> int | float:
    """Return the number that WPT's JSON writes as `value`, including "NaN", "-Infinity", "-0" and "123n".

    None gives NaN.
    """
    if isinstance(value, str):
        return int(value[:-1]) if value.endswith("n") else float(value)
    return math.nan if value is None else value


def parse_float32(value: Any) -> float:
    """Return the WPT number `value` rounded to float32, as a Python float."""
    return float(np.float32(parse_number(value)))


def get_layout_permutation(layout: str, target_layout: str) -> list[int]:
    """Return the axis permutation from `layout` to `target_layout`, such as "nhwc" to "nchw"."""
    return [layout.index(letter) for letter in target_layout]


def parse_tensor(description: dict[str, Any], keep_unrounded: bool = False) -> Array:
    """Return the array for the `{data, descriptor}` object `description`; a single number is broadcast.

    With `keep_unrounded`, floats stay in float64 instead of being rounded to the tensor's dtype. Integers wrap to the
    dtype's range. Raise `InputError` if the shape exceeds the size limit. Floats are rounded to float32 first, and then
    to that dtype.
    """
    dtype = DTYPES[description["descriptor"]["dataType"]]
    shape = description["descriptor"]["shape"]
    data = description["data"]
    check_size("a tensor", shape)
    numbers = [parse_number(value) for value in (data if isinstance(data, list) else [data])]
    if not is_float(dtype):
        values = np.array([int(n) % 2**64 for n in numbers], np.uint64).astype(np.int64).astype(dtype)
    elif keep_unrounded:
        values = np.array(numbers, float)
    else:
        # JavaScript's typed arrays round floats through float32.
        values = round_to_dtype(round_to_dtype(np.array(numbers, float), np.float32), dtype)
    return values.reshape(shape) if isinstance(data, list) else np.broadcast_to(values[0], shape)


class SubtestGraphBuilder:
    """Builds a subtest's ONNX graph. WebNN's operand names are kept; generated names start with a dot."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        """Start a graph with the WPT tensor descriptions `inputs`, keyed by operand name."""
        self.known_arrays = {name: parse_tensor(description) for name, description in inputs.items()}
        self.constant_names = {name for name, description in inputs.items() if description.get("constant")}
        self.nodes: list[Node] = []
        self.aliases: dict[str, str] = {}
        self.read_intermediates: set[str] = set()
        self._tensor_specs: dict[str, tuple[tuple[int, ...], np.dtype]] = {}

    def resolve_operand(self, name: str) -> str:
        """Return the graph tensor name for the WebNN operand `name`; raise `KeyError` if it is undefined.

        An operator's output is also recorded in `read_intermediates`.
        """
        if name in self.aliases:
            self.read_intermediates.add(name)
        elif name not in self.known_arrays:
            raise KeyError(name)
        return self.aliases.get(name, name)

    def _get_tensor_spec(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        """Return (shape, dtype) of tensor `name`, evaluating the graph if it is an intermediate."""
        name = self.aliases.get(name, name)
        if name in self.known_arrays:
            return self.known_arrays[name].shape, self.known_arrays[name].dtype
        if name not in self._tensor_specs:
            partial_case = Case("a subtest", self.nodes, self.known_arrays, [name], opset=OPSET)
            (output,) = evaluate_graph(partial_case, Arithmetic())
            self._tensor_specs[name] = output.value.shape, output.dtype
        return self._tensor_specs[name]

    def get_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the tensor or operand `name`."""
        return self._get_tensor_spec(name)[0]

    def get_dtype(self, name: str) -> np.dtype:
        """Return the dtype of the tensor or operand `name`."""
        return self._get_tensor_spec(name)[1]

    def add_constant(self, values: Any, dtype: Any = np.int64, replaces: str | None = None) -> str:
        """Add `values`, rounded to `dtype`, as an initializer and return its name.

        `replaces` names the tensor from which `values` were derived. If that is not an initializer, they become a graph
        input instead.
        """
        name = f".{len(self.known_arrays)}"
        self.known_arrays[name] = round_to_dtype(values, dtype)
        if replaces is None or replaces in self.constant_names:
            self.constant_names.add(name)
        return name

    def add_scalar(self, value: Any, reference_tensor: str) -> str:
        """Add the option `value` as a constant with the dtype of `reference_tensor`, and return its name.

        As in WebNN's casts, an integer saturates and NaN becomes 0.
        """
        dtype = self.get_dtype(reference_tensor)
        value = parse_number(value)
        if not is_float(dtype):
            low, high = get_integer_range(dtype)
            value = 0 if value != value else int(max(low, min(high, value)))
        return self.add_constant(np.array(value, dtype if dtype.kind in "iu" else float), dtype)

    def add_node(self, op: str, *inputs: str, **attrs: Any) -> str:
        """Add a single-output `op` node and return its output name. Attributes that are None are omitted."""
        return self.add_multi_output_node(op, 1, *inputs, **attrs)[0]

    def add_multi_output_node(self, op: str, output_count: int, *inputs: str, **attrs: Any) -> list[str]:
        """Add an `op` node with `output_count` outputs and return their names. Attributes that are None are omitted."""
        outputs = [f".{op}{len(self.nodes)}_{i}" for i in range(output_count)]
        self.nodes.append(Node(op, inputs, outputs, {key: value for key, value in attrs.items() if value is not None}))
        return outputs

    def add_cast(self, x: str, dtype: Any) -> str:
        """Add a Cast of tensor `x` to `dtype`, and return its output name."""
        return self.add_node("Cast", x, to=to_onnx_type(np.dtype(dtype)))

    def add_transpose(self, x: str, permutation: Sequence[int]) -> str:
        """Return the name of `x` transposed by `permutation`, adding a node unless that is the identity."""
        permutation = [int(axis) for axis in permutation]
        return x if permutation == sorted(permutation) else self.add_node("Transpose", x, perm=permutation)

    def add_reshape(self, x: str, shape: Sequence[int]) -> str:
        """Return the name of `x` reshaped to `shape`; `x` itself if it has that shape.

        An input or constant is copied in the new shape without a node, since ONNX's Reshape lacks some of their dtypes.
        """
        if tuple(shape) == self.get_shape(x):
            return x
        if x in self.known_arrays:
            return self.add_constant(self.known_arrays[x].reshape(shape), self.get_dtype(x), replaces=x)
        return self.add_node("Reshape", x, self.add_constant(list(shape)))

    def add_repeat(self, x: str, axis: int, length: int) -> str:
        """Return the name of `x` with `axis` stretched to `length` by repeating each element."""
        index = np.arange(length) // (length // self.get_shape(x)[axis])
        if x in self.known_arrays:
            return self.add_constant(self.known_arrays[x].take(index, axis), self.get_dtype(x), replaces=x)
        return self.add_node("Gather", x, self.add_constant(index), axis=axis)

    def build_case(self, name: str, outputs: Sequence[str]) -> Case:
        """Return the graph as a case called `name`, whose outputs are the operands `outputs`.

        Unused inputs and constants are dropped. An Identity node is added for each repeated or uncomputed output.
        """
        tensor_names = [self.aliases[output] for output in outputs]
        output_names = []
        for tensor_name in tensor_names:
            # Each output must be the result of a node, with a name that no other output has.
            needs_copy = tensor_name in self.known_arrays or tensor_names.count(tensor_name) > 1
            output_names.append(self.add_node("Identity", tensor_name) if needs_copy else tensor_name)
        used_names = dict.fromkeys(key for node in self.nodes for key in node.inputs if key in self.known_arrays)
        inputs = {key: self.known_arrays[key] for key in used_names if key not in self.constant_names}
        constants = {key: self.known_arrays[key] for key in used_names if key in self.constant_names}
        return Case(name, self.nodes, inputs, output_names, constants, OPSET)
