"""Inlining of composite ops: function bodies, If, Loop, Scan, and the sequences that loops use.

Each is expanded into primitive nodes, which the interpreter runs immediately, so it needs no formula.
"""

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Protocol

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from ..arithmetic import Value
from ..case import Case, Node, to_onnx_type
from ..formats import Array
from ..ops import OPS, MissingFormulaError
from ..ops.data_movement import DATA_MOVEMENT_OPS
from ..ops.signature import get_onnx_schema, has_onnx_schema

MAX_INLINED_NODES = 100_000  # per evaluation: a thousand steps of a large cell. It also ends an infinite loop
INLINING_FAILED_OP = "studykit.Unwritten"  # placeholder op for a node that could not be inlined
_AXES_AS_INPUT_OPSET = 13  # the opset from which Unsqueeze and Split take lists as inputs
_OTHER_BRANCH, _SHORT_LOOP, _LONG_LOOP = "other branch", "short loop", "long loop"
_EXTRA_STEPS: dict[str | None, int] = {_SHORT_LOOP: -1, _LONG_LOOP: 1}
CONTROL_FAULTS = {  # fault name -> (op, description)
    _OTHER_BRANCH: ("If", "an If that takes the other branch"),
    _SHORT_LOOP: ("Loop", "a Loop that stops one step early"),
    _LONG_LOOP: ("Loop", "a Loop that runs one step too many"),
}
NameScope = Mapping[str, str]  # maps a subgraph's tensor names to the interpreter's


class InterpreterProtocol(Protocol):
    """The part of the graph interpreter that the inliner uses."""

    def evaluate_node(self, node: Node) -> None:
        """Evaluate the primitive `node` and store its outputs."""

    def get_value(self, name: str) -> Value:
        """Return the Value of tensor `name`; raise MissingFormulaError if it has no reference value."""

    def discard_tensor(self, name: str) -> None:
        """Free the tensor `name`, if it is live."""


@dataclass(frozen=True)
class _Subgraph:
    """The input names, nodes and output names of a subgraph or function body."""

    inputs: Sequence[str]
    nodes: Sequence[Node]
    outputs: Sequence[str]

    @classmethod
    def from_proto(cls, graph: onnx.GraphProto) -> "_Subgraph":
        """Convert the ONNX `graph`, turning its initializers into Constant nodes."""
        constant_nodes = [
            Node("Constant", [], [initializer.name], {"value": numpy_helper.to_array(initializer)})
            for initializer in graph.initializer
        ]
        nodes = [*constant_nodes, *map(Node.from_proto, graph.node)]
        input_names = [value_info.name for value_info in graph.input]
        output_names = [value_info.name for value_info in graph.output]
        return cls(input_names, nodes, output_names)


@cache
def has_function_body(op: str) -> bool:
    """Return True if the latest ONNX opset defines `op` by a function body."""
    if not has_onnx_schema(op):
        return False
    latest_schema = get_onnx_schema(op, onnx.defs.onnx_opset_version())
    return bool(latest_schema.has_function or latest_schema.has_context_dependent_function)


def is_composite_op(op: str) -> bool:
    """Return True if `op` has no formula and is inlined: a control flow op, a sequence op or an ONNX function."""
    if op in OPS or op in DATA_MOVEMENT_OPS:
        return False
    return op in _CONTROL_FLOW_HANDLERS or op in _SEQUENCE_HANDLERS or has_function_body(op)


class Inliner:
    """Expands the composite nodes of one graph evaluation into primitive nodes."""

    def __init__(self, interpreter: InterpreterProtocol, opset: int, fault: str | None) -> None:
        """Initialize an inliner that runs nodes on `interpreter`. `fault` may be a key of `CONTROL_FAULTS`."""
        self.interpreter, self.opset, self.fault = interpreter, opset, fault
        self.sequences: dict[str, list[str]] = {}  # an optional is a sequence of one tensor, or of none
        self.control_tensors: list[str] = []
        self._name_counter = itertools.count()
        self._generated_name_count = 0

    def handles_node(self, node: Node) -> bool:
        """Return True if `node` is a composite op, or an Identity of a sequence."""
        return is_composite_op(node.op) or (node.op == "Identity" and node.inputs[0] in self.sequences)

    def inline_node(self, node: Node, scope: NameScope) -> None:
        """Expand and evaluate `node`, defining its outputs. Its subgraphs can read the tensors in `scope`.

        On MissingFormulaError, the outputs are marked as having no reference value instead.
        """
        try:
            if node.op in _CONTROL_FLOW_HANDLERS:
                results = _CONTROL_FLOW_HANDLERS[node.op](self, node, scope)
            elif node.op in _SEQUENCE_HANDLERS:
                results = [_SEQUENCE_HANDLERS[node.op](self, *node.inputs, **node.attrs)]
            else:
                results = self._inline_function(node)
            for name, result in zip(node.outputs, results, strict=False):
                self._bind_output(name, result)
        except MissingFormulaError as error:
            self._mark_unsupported(node.outputs, str(error))

    def _bind_output(self, name: str, result: str) -> None:
        """Define the node output `name` as an alias of the tensor or sequence `result`.

        A sequence is also marked as having no reference value as a tensor. An empty `name` defines no tensor.
        """
        if result in self.sequences:
            self.sequences[name] = self.sequences[result]
            self._mark_unsupported([name], "outputs that are sequences or optionals")
        elif name:
            self.interpreter.evaluate_node(Node("Identity", [result], [name]))

    def _mark_unsupported(self, names: Sequence[str], reason: str) -> None:
        """Mark the tensors in `names` as having no reference value; `reason` says what is unsupported."""
        self.interpreter.evaluate_node(Node(INLINING_FAILED_OP, [], names, {"why": reason}))

    # Emitting nodes

    def _generate_name(self, prefix: str) -> str:
        """Return a unique tensor name that starts with `prefix`.

        Raise MissingFormulaError once more than MAX_INLINED_NODES names have been requested.
        """
        self._generated_name_count += 1
        if self._generated_name_count > MAX_INLINED_NODES:
            raise MissingFormulaError(f"the room for loops of over {MAX_INLINED_NODES:,} nodes")
        return f"{prefix}#{next(self._name_counter)}"

    def emit_node(self, op: str, *inputs: str, **attrs: Any) -> str:
        """Evaluate a node of `op` on the named `inputs`, and return the generated name of its output."""
        name = self._generate_name(op)
        self.interpreter.evaluate_node(Node(op, inputs, [name], attrs))
        return name

    def emit_constant(self, values: Any) -> str:
        """Evaluate a Constant node that holds `values`, and return the name of its output."""
        return self.emit_node("Constant", value=np.asarray(values))

    def read_control_value(self, name: str) -> Array:
        """Return the data of tensor `name`, and record in `control_tensors` that it decides control flow.

        Raise MissingFormulaError if it has a nonzero error bound, since rounding could change the control flow.
        """
        value = self.interpreter.get_value(name)
        self.control_tensors.append(name)
        if value.error_bound is not None and value.error_bound.any():
            raise MissingFormulaError("a way to follow a branch or a loop that rounding may decide")
        return value.data

    def emit_stack(self, parts: Sequence[str], axis: int) -> str:
        """Stack the tensors named in `parts` along a new `axis`, and return the name of the result.

        Raise MissingFormulaError if `parts` is empty.
        """
        if not parts:
            raise MissingFormulaError("the shape of what a loop of no steps collects")
        if self.opset < _AXES_AS_INPUT_OPSET:
            expanded_parts = [self.emit_node("Unsqueeze", part, axes=[axis]) for part in parts]
        else:
            axes = self.emit_constant([axis])
            expanded_parts = [self.emit_node("Unsqueeze", part, axes) for part in parts]
        return self.emit_node("Concat", *expanded_parts, axis=axis)

    def run_subgraph(self, graph: _Subgraph, arguments: Sequence[str], outer_scope: NameScope) -> list[str]:
        """Run `graph` once on the tensors named in `arguments`, and return the names of its outputs.

        Its other tensors are then discarded. It can read the tensors in `outer_scope`.
        """
        local_names: dict[str, str] = {}
        scope = ChainMap(local_names, dict(zip(graph.inputs, arguments, strict=False)), outer_scope)  # type: ignore[arg-type]
        for node in graph.nodes:
            inputs = [scope.get(name, name) for name in node.inputs]
            local_names |= {name: self._generate_name(name) for name in node.outputs if name}
            node = replace(node, inputs=inputs, outputs=[local_names.get(name, "") for name in node.outputs])
            if self.handles_node(node):
                self.inline_node(node, scope)
            else:
                self.interpreter.evaluate_node(node)
        results = [scope.get(name, name) for name in graph.outputs]
        for name in set(local_names.values()).difference(results):
            self.interpreter.discard_tensor(name)
        return results

    def _inline_function(self, node: Node) -> list[str]:
        """Run the ONNX function body of `node`, and return its output names ("" for an omitted output)."""
        values = [self.interpreter.get_value(name) if name else None for name in node.inputs]
        input_specs = tuple(None if value is None else (to_onnx_type(value.dtype), value.shape) for value in values)
        inputs = [f"x{i}" if name else "" for i, name in enumerate(node.inputs)]
        outputs = [f"y{i}" if name else "" for i, name in enumerate(node.outputs)]
        serialized_node = Node(node.op, inputs, outputs, node.attrs).to_proto().SerializeToString()
        body = _build_function_body(serialized_node, input_specs, self.opset)
        results = iter(self.run_subgraph(body, list(filter(None, node.inputs)), {}))
        return [next(results) if name else "" for name in node.outputs]

    # Sequences. Each element gets a new name, which the interpreter never releases.

    def create_sequence(self, elements: Sequence[str]) -> str:
        """Register a sequence of the tensors named in `elements`, and return its generated name."""
        name = self._generate_name("sequence")
        self.sequences[name] = list(elements)
        return name

    def create_element(self, tensor: str) -> str:
        """Return a name under which `tensor` can be stored in a sequence: a new alias, unless it is a sequence."""
        return tensor if tensor in self.sequences else self.emit_node("Identity", tensor)

    def get_elements(self, name: str) -> list[str]:
        """Return the element names of the sequence `name`; raise ValueError if it is not a sequence.

        Raise MissingFormulaError instead if `name` has no reference value.
        """
        if name not in self.sequences:
            self.interpreter.get_value(name)  # raises if the tensor has no reference value
            raise ValueError(f"{name!r} is no sequence")
        return self.sequences[name]


@lru_cache(maxsize=256)
def _build_function_body(
    serialized_node: bytes, input_specs: tuple[tuple[int, tuple[int, ...]] | None, ...], opset: int
) -> _Subgraph:
    """Return ONNX's function body for `serialized_node`, given each input's (type, shape) in `input_specs`.

    Raise MissingFormulaError if ONNX cannot inline the node.
    """
    node = onnx.NodeProto.FromString(serialized_node)
    inputs = [
        helper.make_tensor_value_info(name, *input_spec)
        for name, input_spec in zip(node.input, input_specs, strict=True)
        if input_spec
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    model = Case("body", [Node.from_proto(node)], {}, [], opset=opset).to_model()
    model.graph.input.extend(inputs)
    model.graph.output.extend(outputs)
    error = MissingFormulaError(f"a body for {node.op_type} as it is used here")
    try:
        inlined = onnx.inliner.inline_selected_functions(model, [(node.domain, node.op_type)], False, True)
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        raise error from None
    if any(inlined_node.op_type == node.op_type for inlined_node in inlined.graph.node):
        raise error
    return _Subgraph.from_proto(inlined.graph)


def _inline_if(inliner: Inliner, node: Node, scope: NameScope) -> list[str]:
    """Run the selected branch of the If `node`, and return its output names.

    The _OTHER_BRANCH fault inverts the condition.
    """
    condition = bool(inliner.read_control_value(node.inputs[0]).item())
    if inliner.fault == _OTHER_BRANCH:
        condition = not condition
    branch = "then_branch" if condition else "else_branch"
    return inliner.run_subgraph(_Subgraph.from_proto(node.attrs[branch]), [], scope)


def _inline_loop(inliner: Inliner, node: Node, scope: NameScope) -> list[str]:
    """Unroll the Loop `node`, and return the names of its final state and stacked scan outputs.

    Without a condition input, the loop runs for its trip count and ignores the body's condition. If `inliner.fault` is
    _SHORT_LOOP or _LONG_LOOP, a trip count input is decreased or increased by one.
    """
    body = _Subgraph.from_proto(node.attrs["body"])
    trip_count, condition, *state = [*node.inputs, ""] if len(node.inputs) < 2 else node.inputs
    steps = (
        range(int(inliner.read_control_value(trip_count).item()) + _EXTRA_STEPS.get(inliner.fault, 0))
        if trip_count
        else itertools.count()
    )
    loop_condition = condition or inliner.emit_constant(True)
    scan_outputs: list[list[str]] = [[] for _ in body.outputs[1 + len(state) :]]
    for step in steps:
        if condition and not inliner.read_control_value(loop_condition).item():
            break
        loop_condition, *results = inliner.run_subgraph(
            body, [inliner.emit_constant(np.int64(step)), loop_condition, *state], scope
        )
        state, slices = results[: len(state)], results[len(state) :]
        for parts, part in zip(scan_outputs, slices, strict=True):
            parts.append(part)
    return [*state, *(inliner.emit_stack(parts, 0) for parts in scan_outputs)]


def _inline_scan(inliner: Inliner, node: Node, scope: NameScope) -> list[str]:
    """Unroll the Scan `node`, and return the names of its final state and stacked scan outputs.

    Raise MissingFormulaError below opset 9.
    """
    if inliner.opset < 9:
        raise MissingFormulaError("Scan at opset 8")
    body = _Subgraph.from_proto(node.attrs["body"])
    state_count = len(node.inputs) - node.attrs["num_scan_inputs"]
    state, scan_inputs = list(node.inputs[:state_count]), node.inputs[state_count:]
    scan_outputs: list[list[str]] = [[] for _ in body.outputs[state_count:]]

    def get_list_attribute(key: str, count: int) -> Sequence[int]:
        """Return the node's list attribute `key`, or `count` zeros if it is absent."""
        return node.attrs.get(key) or [0] * count

    axes = get_list_attribute("scan_input_axes", len(scan_inputs))
    directions = get_list_attribute("scan_input_directions", len(scan_inputs))
    length = inliner.interpreter.get_value(scan_inputs[0]).shape[axes[0]]
    for step in range(length):
        indices = [inliner.emit_constant(length - 1 - step if is_reversed else step) for is_reversed in directions]
        slices = [
            inliner.emit_node("Gather", x, index, axis=axis)
            for x, index, axis in zip(scan_inputs, indices, axes, strict=True)
        ]
        results = inliner.run_subgraph(body, [*state, *slices], scope)
        state = results[:state_count]
        for parts, part in zip(scan_outputs, results[state_count:], strict=True):
            parts.append(part)
    axes = get_list_attribute("scan_output_axes", len(scan_outputs))
    directions = get_list_attribute("scan_output_directions", len(scan_outputs))
    output_specs = zip(scan_outputs, axes, directions, strict=True)
    return [
        *state,
        *(inliner.emit_stack(parts[::-1] if is_reversed else parts, axis) for parts, axis, is_reversed in output_specs),
    ]


def _inline_sequence_map(inliner: Inliner, node: Node, scope: NameScope) -> list[str]:
    """Run the body of the SequenceMap `node` on each element, and return the names of the output sequences."""
    body, results = _Subgraph.from_proto(node.attrs["body"]), []
    for index in range(len(inliner.get_elements(node.inputs[0]))):
        arguments = [inliner.sequences[name][index] if name in inliner.sequences else name for name in node.inputs]
        results.append([inliner.create_element(result) for result in inliner.run_subgraph(body, arguments, scope)])
    return [
        inliner.create_sequence([step_results[output_index] for step_results in results])
        for output_index in range(len(node.outputs))
    ]


def _inline_sequence_insert(inliner: Inliner, sequence: str, tensor: str, position: str = "") -> str:
    """Return the name of a copy of `sequence` with `tensor` inserted at `position` (default: the end)."""
    elements = list(inliner.get_elements(sequence))
    index = inliner.read_control_value(position).item() if position else len(elements)
    elements.insert(index, inliner.create_element(tensor))
    return inliner.create_sequence(elements)


def _inline_sequence_at(inliner: Inliner, sequence: str, position: str) -> str:
    """Return the name of the element of `sequence` at `position`."""
    elements = inliner.get_elements(sequence)
    return elements[inliner.read_control_value(position).item()]


def _inline_sequence_erase(inliner: Inliner, sequence: str, position: str = "") -> str:
    """Return the name of a copy of `sequence` without the element at `position` (default: the last)."""
    elements = list(inliner.get_elements(sequence))
    del elements[inliner.read_control_value(position).item() if position else -1]
    return inliner.create_sequence(elements)


def _inline_split_to_sequence(inliner: Inliner, x: str, split: str = "", *, axis: int = 0, keepdims: int = 1) -> str:
    """Split tensor `x` along `axis` into parts of the sizes in `split`; return the name of the sequence.

    A scalar `split` is the size of each part. Without `split`, parts have length 1, and lose `axis` unless `keepdims`.
    """
    indices = np.arange(inliner.interpreter.get_value(x).shape[axis])
    sizes = inliner.read_control_value(split) if split else np.array(1)
    ends = np.cumsum(sizes)[:-1] if sizes.ndim else np.arange(int(sizes), indices.size, int(sizes))
    parts = np.split(indices, ends) if split or keepdims else list(indices)
    return inliner.create_sequence(
        [inliner.emit_node("Gather", x, inliner.emit_constant(part), axis=axis) for part in parts]
    )


def _inline_concat_from_sequence(inliner: Inliner, sequence: str, *, axis: int, new_axis: int = 0) -> str:
    """Concatenate the elements of `sequence` along `axis`, or stack them if `new_axis`; return the result's name."""
    elements = inliner.get_elements(sequence)
    return inliner.emit_stack(elements, axis) if new_axis else inliner.emit_node("Concat", *elements, axis=axis)


def _inline_optional_has_element(inliner: Inliner, x: str = "") -> str:
    """Return the name of a boolean constant that is true if the optional `x` holds a value.

    It is false if `x` is omitted. Raise MissingFormulaError if `x` has no reference value.
    """
    if x and x not in inliner.sequences:
        inliner.interpreter.get_value(x)  # raises if the tensor has no reference value
    return inliner.emit_constant(bool(inliner.sequences.get(x, x)))


_CONTROL_FLOW_HANDLERS = {
    "If": _inline_if,
    "Loop": _inline_loop,
    "Scan": _inline_scan,
    "SequenceMap": _inline_sequence_map,
}
_SEQUENCE_HANDLERS: dict[str, Any] = {
    "ConcatFromSequence": _inline_concat_from_sequence,
    "Identity": lambda inliner, x: x,
    "Optional": lambda inliner, x="", **_: inliner.create_sequence([inliner.create_element(x)] if x else []),
    "OptionalGetElement": lambda inliner, x: inliner.sequences[x][0] if x in inliner.sequences else x,
    "OptionalHasElement": _inline_optional_has_element,
    "SequenceAt": _inline_sequence_at,
    "SequenceConstruct": lambda inliner, *tensors: inliner.create_sequence(
        [inliner.create_element(x) for x in tensors]
    ),
    "SequenceEmpty": lambda inliner, **_: inliner.create_sequence([]),
    "SequenceErase": _inline_sequence_erase,
    "SequenceInsert": _inline_sequence_insert,
    "SequenceLength": lambda inliner, sequence: inliner.emit_constant(np.int64(len(inliner.get_elements(sequence)))),
    "SplitToSequence": _inline_split_to_sequence,
}
