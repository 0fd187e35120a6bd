"""Build the graph of a traced formula. All intermediate float tensors have one working dtype."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..case import Case, Node, to_onnx_type
from ..errors import check_size
from ..formats import Array, is_float, round_to_dtype, widen_array
from ..graph.topological_sort import remove_dead_nodes
from .formula_source import FormulaSource, describe_constant
from .op_call import OPSET
from .tensor_conversion import to_array

BOOL_DTYPE, INDEX_DTYPE = np.dtype(bool), np.dtype(np.int64)


@dataclass(frozen=True)
class GraphTensor:
    """A tensor of the graph being built."""

    name: str  # unique within the builder; the finished case has the tensor's label instead
    shape: tuple[int, ...]
    storage_dtype: np.dtype  # its type in the graph
    dtype: np.dtype  # the type that the formula sees
    known_value: Array | None = None  # its values, if it is an input or a constant


class GraphBuilder:
    """Accumulates the nodes, inputs and constants of a traced formula."""

    def __init__(self, working_dtype: np.dtype, source: FormulaSource) -> None:
        """Start an empty graph for the formula of `source`, whose intermediate float tensors have `working_dtype`."""
        self.source = source
        self.working_dtype = working_dtype
        self.nodes: list[Node] = []
        self.inputs: dict[str, Array] = {}
        self.constants: dict[str, Array] = {}
        self.aliased_names: set[str] = set()  # tensors that may share their memory with another, in numpy
        self._cast_cache: dict[tuple[str, np.dtype], GraphTensor] = {}
        self._labels: dict[str, str] = {}  # what causes call each tensor, by name; several may have the same label
        self._scalar_arguments: dict[tuple[str, np.dtype, bytes], GraphTensor] = {}

    def _create_name(self, label: str) -> str:
        """Return a new tensor name, and record its `label`."""
        name = str(len(self._labels))
        self._labels[name] = label
        return name

    def add_input(self, label: str, array: Array) -> GraphTensor:
        """Add `array` as the graph input called `label`, and return its tensor."""
        name = self._create_name(label)
        self.inputs[name] = array
        return GraphTensor(name, array.shape, array.dtype, array.dtype, array)

    def add_operand(self, value: Any) -> GraphTensor:
        """Add `value`, an untraced operand in the formula, as a constant, and return its tensor.

        It is labelled as the argument that it comes from, or else with its value and source line. All uses of a scalar
        argument share one tensor, so that a kernel's wrong value for it can be fitted.
        """
        array = to_array(value, "a constant of the formula")
        argument_name = self.source.find_argument_name(value)
        if argument_name is None:
            return self.add_constant(array, describe_constant(array))
        if array.ndim:
            return self._store_constant(array, argument_name)
        key = argument_name, array.dtype, array.tobytes()
        if key not in self._scalar_arguments:
            self._scalar_arguments[key] = self._store_constant(array, argument_name)
        return self._scalar_arguments[key]

    def add_constant(self, value: Any, description: str) -> GraphTensor:
        """Add `value` as a constant, labelled with `description` and the current source line, and return its tensor."""
        return self._store_constant(value, self.source.add_location(description))

    def _store_constant(self, value: Any, label: str) -> GraphTensor:
        """Add `value` as the constant called `label`, and return its tensor.

        A float is stored in `working_dtype` if that is exact. Otherwise it keeps its dtype, so that the later Cast's
        rounding counts in the error bound.
        """
        array = np.asarray(value)
        dtype = array.dtype
        if is_float(dtype):
            narrowed = round_to_dtype(array, self.working_dtype)
            if np.array_equal(widen_array(narrowed), array, equal_nan=True):
                array = narrowed
        name = self._create_name(label)
        self.constants[name] = array
        return GraphTensor(name, array.shape, array.dtype, dtype, array)

    def add_node(
        self, op: str, tensors: Sequence[GraphTensor], shape: Sequence[int], storage_dtype: np.dtype, **attrs: Any
    ) -> GraphTensor:
        """Add an `op` node on `tensors`, and return its output tensor, which has `shape` and `storage_dtype`.

        Raise `InputError` if `shape` exceeds the size limit.
        """
        check_size(f"the formula's {op}", shape)
        name = self._create_name(self.source.add_location(op))
        self.nodes.append(Node(op, [tensor.name for tensor in tensors], [name], attrs, name))
        return GraphTensor(name, tuple(shape), storage_dtype, storage_dtype)

    def cast_tensor(self, tensor: GraphTensor, dtype: np.dtype) -> GraphTensor:
        """Return `tensor` stored as `dtype`, adding at most one Cast node per tensor and `dtype`.

        A tensor already stored as `dtype` is returned unchanged, and a non-float constant that converts exactly becomes
        a new constant.
        """
        if tensor.storage_dtype == dtype:
            return tensor
        if (tensor.name, dtype) not in self._cast_cache:
            self._cast_cache[tensor.name, dtype] = self._convert_tensor(tensor, dtype)
        converted = self._cast_cache[tensor.name, dtype]
        return converted if converted.name in self.constants else replace(converted, dtype=tensor.dtype)

    def _convert_tensor(self, tensor: GraphTensor, dtype: np.dtype) -> GraphTensor:
        """Return a new tensor that is `tensor` as `dtype`: a constant if it is a non-float one that converts exactly."""
        if tensor.name in self.constants and not is_float(tensor.storage_dtype):
            converted = round_to_dtype(self.constants[tensor.name], dtype)
            if np.array_equal(converted, self.constants[tensor.name]):
                return self._store_constant(converted, self._labels[tensor.name])
        cast_output = self.add_node("Cast", [tensor], tensor.shape, dtype, to=to_onnx_type(dtype))
        self._labels[cast_output.name] = f"{self._labels[tensor.name]} as {dtype}"
        return cast_output

    def cast_to_working_dtype(self, tensor: GraphTensor) -> GraphTensor:
        """Return `tensor` stored in the working float dtype."""
        return self.cast_tensor(tensor, self.working_dtype)

    def reshape_tensor(self, tensor: GraphTensor, shape: Sequence[int]) -> GraphTensor:
        """Return `tensor` with `shape`, adding a Reshape node if needed."""
        if tuple(shape) == tensor.shape:
            return tensor
        shape_tensor = self.add_constant(np.array(shape, INDEX_DTYPE), "shape")
        reshaped = self.add_node("Reshape", [tensor, shape_tensor], shape, tensor.storage_dtype, allowzero=1)
        return replace(reshaped, dtype=tensor.dtype)

    def add_output(self, label: str, tensor: GraphTensor, dtype: np.dtype) -> str:
        """Add a node that yields `tensor` as `dtype`, in a tensor called `label`, and return that tensor's name."""
        output = self.add_node("Identity", [self.cast_tensor(tensor, dtype)], tensor.shape, dtype)
        self._labels[output.name] = label
        return output.name

    def build_case(self, case_name: str, outputs: Sequence[str]) -> Case:
        """Return the case that computes `outputs`, without unused nodes and constants. Labels become tensor names."""
        live_nodes = remove_dead_nodes(self.nodes, outputs)
        live_names = {*self.inputs, *(name for node in live_nodes for name in (*node.inputs, *node.outputs))}
        labels = _make_labels_unique({name: label for name, label in self._labels.items() if name in live_names})
        nodes = [
            Node(node.op, [labels[name] for name in node.inputs], [labels[node.name]], node.attrs, labels[node.name])
            for node in live_nodes
        ]
        inputs = {labels[name]: array for name, array in self.inputs.items()}
        constants = {labels[name]: array for name, array in self.constants.items() if name in live_names}
        return Case(case_name, nodes, inputs, [labels[name] for name in outputs], constants, OPSET, op=case_name)


def _make_labels_unique(labels: dict[str, str]) -> dict[str, str]:
    """Return `labels` with " (2)", " (3)" and so on appended to each value that is already in use."""
    use_counts = Counter[str]()
    unique_labels = {}
    for name, label in labels.items():
        unique_label = label
        while use_counts[unique_label]:
            use_counts[label] += 1
            unique_label = f"{label} ({use_counts[label]})"
        use_counts[unique_label] = 1
        unique_labels[name] = unique_label
    return unique_labels
