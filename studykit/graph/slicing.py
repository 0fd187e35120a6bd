"""Slice a case down to what one window of an output depends on, using each op's tiling rule."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from ..case import Case, Node
from ..formats import Array, is_float
from ..ops import OPS, tiling_rules
from ..ops.data_movement import DATA_MOVEMENT_OPS
from ..ops.tiling_rules import NodeLayout, Tile, Window
from .interpreter import Trace
from .node_evaluation import get_attributes
from .topological_sort import sort_topologically


def find_window_around(index: int, shape: tuple[int, ...], size: int) -> Window:
    """Return a nearly square window of about `size` elements of `shape` that contains the flat `index`.

    A window is one range of indices per axis. Its shortest side is doubled until it has at least `size` elements or
    covers `shape`. It is aligned to a multiple of its side lengths where it fits, not centred on `index`.
    """
    lengths = [1] * len(shape)
    while math.prod(lengths) < size and lengths != list(shape):
        growable_axes = [axis for axis in range(len(shape)) if lengths[axis] < shape[axis]]
        axis = min(reversed(growable_axes), key=lengths.__getitem__)
        lengths[axis] = min(2 * lengths[axis], shape[axis])
    coordinates = np.unravel_index(index, shape)
    starts = [
        min(int(coordinate) // n * n, axis_length - n)
        for coordinate, n, axis_length in zip(coordinates, lengths, shape, strict=True)
    ]
    return tuple(range(start, start + n) for start, n in zip(starts, lengths, strict=True))


def window_to_slices(window: Window) -> tuple[slice, ...]:
    """Convert `window`, one range per axis, to a tuple of slices for indexing."""
    return tuple(slice(axis_range.start, axis_range.stop) for axis_range in window)


def _compute_bounding_window(first: Window, second: Window) -> Window:
    """Return the smallest window that contains both `first` and `second`."""
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


@dataclass(frozen=True)
class _SlicedNode:
    """A node of the sliced graph. For a reshape, `gather_indices` selects its elements from its input's window."""

    node: Node
    tile: Tile
    gather_indices: Array | None = None


def plan_slices(
    case: Case, trace: Trace, output_name: str, window: Window
) -> tuple[list[_SlicedNode], dict[str, Window]]:
    """Plan what must be computed for `window` of the output `output_name`.

    Return the sliced nodes in reverse topological order, and the required window of each tensor.
    """
    required_windows = {output_name: window}
    steps = []
    for node in reversed(sort_topologically(case)):
        if not required_windows.keys() & set(node.outputs):
            continue
        step = _plan_node_slice(node, trace, case.opset, required_windows)
        steps.append(step)
        for input_index, (name, input_window) in enumerate(zip(step.node.inputs, step.tile.inputs, strict=True)):
            if name and input_index not in step.tile.input_overrides:
                required_windows[name] = _compute_bounding_window(
                    required_windows.get(name, input_window), input_window
                )
    return steps, required_windows


def slice_case(case: Case, trace: Trace, output_name: str, window: Window) -> Case:
    """Return a case whose only output is `window` of the output `output_name` of `case`.

    `trace` holds the shapes of the full case. Tensors keep their names.
    """
    steps, required_windows = plan_slices(case, trace, output_name, window)
    builder = _SlicedGraphBuilder(case, trace, required_windows)
    for step in reversed(steps):
        builder.add_sliced_node(step)
    result = builder.slice_tensor(output_name, window)
    return Case(case.name, builder.nodes, builder.inputs, [result], builder.constants, case.opset, case.op)


def _plan_node_slice(node: Node, trace: Trace, opset: int, required_windows: dict[str, Window]) -> _SlicedNode:
    """Return `node` with the input windows that it needs to produce its entry in `required_windows`.

    The whole node is planned if a secondary output is required, its output is empty, or it has no tiling rule.
    Otherwise a compute node keeps only its first output.
    """
    first_output, *other_outputs = node.outputs
    shapes = [trace.shapes[name] if name else () for name in node.inputs]
    values = [trace.small_values.get(name) for name in node.inputs]
    layout = NodeLayout(shapes, values, trace.shapes.get(first_output, ()), get_attributes(node, opset), opset)
    if required_windows.keys() & set(other_outputs) or not math.prod(layout.output_shape):
        return _SlicedNode(node, tiling_rules.make_full_tile(layout, ()))
    node = replace(node, outputs=[first_output]) if node.op in OPS else node
    window = required_windows[first_output]
    if node.op in OPS:
        return _SlicedNode(node, OPS[node.op].tiling(layout, window))
    if DATA_MOVEMENT_OPS[node.op].is_reshape:
        return _plan_reshape_slice(node, layout, window)
    if node.op == "Transpose":
        inverse_permutation = np.argsort(node.attrs.get("perm", range(len(window) - 1, -1, -1)))
        return _SlicedNode(node, Tile([tuple(window[axis] for axis in inverse_permutation)], window))
    if node.op in ("Where", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
        return _SlicedNode(node, tiling_rules.make_pointwise_tile(layout, window))
    return _SlicedNode(node, tiling_rules.make_full_tile(layout, window))


def _plan_reshape_slice(node: Node, layout: NodeLayout, window: Window) -> _SlicedNode:
    """Plan `window` of a reshape's output as a gather from its bounding box in the input.

    The window need not fill that box.
    """
    input_shape = layout.shapes[0]
    identity = Node("Identity", node.inputs[:1], node.outputs[:1])
    if input_shape == layout.output_shape:
        return _SlicedNode(identity, Tile([window], window))
    if window == tiling_rules.make_full_window(layout.output_shape):
        return _SlicedNode(
            identity,
            Tile([tiling_rules.make_full_window(input_shape)], window),
            np.arange(math.prod(input_shape)).reshape(layout.output_shape),
        )
    coordinates = np.unravel_index(np.ravel_multi_index(np.ix_(*window), layout.output_shape), input_shape)
    box = tuple(range(int(axis_coordinates.min()), int(axis_coordinates.max()) + 1) for axis_coordinates in coordinates)
    box_coordinates = [
        axis_coordinates - axis_range.start for axis_coordinates, axis_range in zip(coordinates, box, strict=True)
    ]
    gather_indices = np.ravel_multi_index(box_coordinates, [len(axis_range) for axis_range in box])
    return _SlicedNode(identity, Tile([box], window), gather_indices)


class _SlicedGraphBuilder:
    """Builds the sliced graph node by node. `available_windows` holds the window that it has of each tensor."""

    def __init__(self, case: Case, trace: Trace, required_windows: dict[str, Window]) -> None:
        """Start a graph with the inputs and constants of `case`, sliced to `required_windows`."""
        self.opset, self.trace = case.opset, trace
        self.nodes: list[Node] = []
        self.available_windows = {name: required_windows[name] for name in case.tensors if name in required_windows}

        def slice_tensors(tensors: dict[str, Array]) -> dict[str, Array]:
            """Return those `tensors` that are required, each sliced to its required window."""
            return {
                name: np.asarray(x[window_to_slices(required_windows[name])])
                for name, x in tensors.items()
                if name in required_windows
            }

        self.inputs = slice_tensors(case.inputs)
        self.constants = slice_tensors(case.constants)
        # A tile is sliced again for its diagnosis, so `case` may already have generated names.
        used_names = {*case.tensors, *(name for node in case.nodes for name in node.outputs)}
        numbered_names = (f"tile/{index}" for index in itertools.count())
        self._unused_names = (name for name in numbered_names if name not in used_names)

    def _add_constant(self, values: Array) -> str:
        """Add `values` as a constant, as int64 unless they are floats, and return its generated name."""
        name = next(self._unused_names)
        self.constants[name] = values if is_float(values.dtype) else values.astype(np.int64)
        return name

    def _add_node(self, op: str, inputs: list[str], **attrs: list[int]) -> str:
        """Append a node of `op` with `inputs` and `attrs`, and return the generated name of its output."""
        name = next(self._unused_names)
        self.nodes.append(Node(op, inputs, [name], attrs))
        return name

    def slice_tensor(self, name: str, window: Window) -> str:
        """Return the name of a tensor that holds `window` of the tensor `name`, adding a Slice node if necessary.

        An empty `name` is returned unchanged.
        """
        if not name or window == self.available_windows[name]:
            return name
        starts = [
            axis_range.start - available_range.start
            for axis_range, available_range in zip(window, self.available_windows[name], strict=True)
        ]
        ends = [start + len(axis_range) for start, axis_range in zip(starts, window, strict=True)]
        if self.opset < 10:
            return self._add_node("Slice", [name], starts=starts, ends=ends)
        return self._add_node("Slice", [name, self._add_constant(np.array(starts)), self._add_constant(np.array(ends))])

    def add_sliced_node(self, step: _SlicedNode) -> None:
        """Append the node of `step`, with its inputs sliced to the windows that it needs.

        Its outputs are recorded in `available_windows`.
        """
        node, tile = step.node, step.tile
        inputs = []
        for input_index, (name, window) in enumerate(zip(node.inputs, tile.inputs, strict=True)):
            if input_index in tile.input_overrides:
                inputs.append(self._add_constant(tile.input_overrides[input_index]))
            else:
                inputs.append(self.slice_tensor(name, window))
        if step.gather_indices is None:
            self.nodes.append(replace(node, inputs=inputs, attrs=node.attrs | tile.attrs))
        else:
            flattened_name = self._add_node("Reshape", [inputs[0], self._add_constant(np.array([-1]))])
            self.nodes.append(Node("Gather", [flattened_name, self._add_constant(step.gather_indices)], node.outputs))
        self.available_windows |= {
            name: tiling_rules.make_full_window(self.trace.shapes[name])
            for name in node.outputs
            if name in self.trace.shapes
        }
        self.available_windows[node.outputs[0]] = tile.output
