"""Divide a large case into tiles that are each judged within a fixed amount of memory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import psutil

from ..case import Case, Node, to_numpy_dtype
from ..errors import InputError, check_size
from ..ops import OPS, tiling_rules
from ..ops.data_movement import DATA_MOVEMENT_OPS
from ..ops.tiling_rules import NodeLayout, Shape, Window
from .interpreter import MAX_INDEX_INPUT_SIZE, Trace
from .node_evaluation import get_attributes
from .sampled_bounds import is_deep_graph
from .slicing import plan_slices, slice_case
from .topological_sort import sort_topologically

# Measured memory use per element, in bytes. An input is converted to float64, and squared for a sum's budget.
_INPUT_BYTES = 20
# A result has its value, its bound and its variance under several algorithms, and the comparison's arrays.
_RESULT_BYTES = 110
_EXPANDING_OPS = ("Resize", "Expand", "Tile", "ConstantOfShape", "Range", "Pad")
_SMALL_INPUT_SIZE, _SMALL_SIZE_PRODUCT = 2**14, 2**20  # elements in all inputs, and pairs of the two largest
MAX_UNTILED_BYTES = 100 * 2**20  # a case that needs no more is judged without tiling
_MAX_TILE_BYTES = 2**28  # the working set of one tile
_CACHE_RESULT_COUNT = 2**17  # such a tile fits in the CPU cache, and its tests still have full power
_MIN_TILE_RESULT_COUNT = 2**12  # statistical tests need many results, so smaller tiles are not split for cache
_MAX_SPLIT_OVERHEAD = 1.05  # the factor by which a split for cache locality may increase the total work
_MAX_SPLIT_MEMORY_RATIO = 0.9  # half of a tile must need at most this fraction of its memory


@dataclass(frozen=True)
class OutputTiling:
    """The division of one output into windows of `tile_shape`; those at the upper edges may be smaller."""

    name: str
    shape: Shape
    tile_shape: Shape

    def list_windows(self) -> list[Window]:
        """Return the window of every tile, in row-major order."""

        def split_axis(length: int, step: int) -> list[range]:
            """Split an axis of `length` into consecutive ranges of at most `step` indices."""
            return [range(start, min(start + step, length)) for start in range(0, length, step)]

        return list(itertools.product(*map(split_axis, self.shape, self.tile_shape)))


@dataclass(frozen=True)
class TilePlan:
    """A case with the tiling of each of its outputs."""

    case: Case
    trace: Trace  # the shapes, inferred without evaluating the graph
    tilings: Sequence[OutputTiling]  # for each output

    def make_tile_case(self, output_index: int, window: Window) -> Case:
        """Return the case that computes only `window` of the output `output_index`."""
        sliced_case = slice_case(self.case, self.trace, self.tilings[output_index].name, window)
        return replace(sliced_case, domain=self.case.domain, selected=self.case.selected)


def plan_tiles(case: Case) -> TilePlan | None:
    """Return a plan that divides the outputs of `case` into tiles, or None if it is judged without tiling.

    The result is None if the case needs at most MAX_UNTILED_BYTES, satisfies `is_deep_graph`, or has shapes that cannot
    be inferred statically. It is also None for a case with a composite or unknown op, `known_output_masks`, an
    `original_case` or an empty output, and for one that no split makes smaller. Raise InputError if a tensor or a tile
    is too large.
    """
    if _is_certainly_small(case) or any(node.op not in OPS and node.op not in DATA_MOVEMENT_OPS for node in case.nodes):
        return None
    if case.known_output_masks or case.original_case or is_deep_graph(case):
        return None
    try:
        trace = _infer_shapes(case)
        if trace is None or not all(math.prod(trace.shapes[name]) for name in case.outputs):
            return None
        untiled_bytes = sum(
            _estimate_memory_bytes(case, trace, name, tiling_rules.make_full_window(trace.shapes[name]))
            for name in case.outputs
        )
        if untiled_bytes <= MAX_UNTILED_BYTES:
            return None
        tilings = [_choose_tiling(case, trace, name) for name in case.outputs]
    except InputError:
        raise
    except (ValueError, IndexError, KeyError, TypeError, ZeroDivisionError):
        return None  # the graph is invalid, and the interpreter reports why
    return None if all(tiling.tile_shape == tiling.shape for tiling in tilings) else TilePlan(case, trace, tilings)


def _is_certainly_small(case: Case) -> bool:
    """Return True if the input sizes alone show that `case` is too small to need tiling.

    `case.size` must be at most _SMALL_INPUT_SIZE, and the product of the two largest tensor sizes at most
    _SMALL_SIZE_PRODUCT, since an op's output is at most quadratic in its input sizes. That does not hold for
    _EXPANDING_OPS, so a case with any of them gives False.
    """
    if any(node.op in _EXPANDING_OPS for node in case.nodes):
        return False
    sizes = sorted(tensor.size for tensor in case.tensors.values())
    return math.prod(sizes[-2:]) <= _SMALL_SIZE_PRODUCT and case.size <= _SMALL_INPUT_SIZE


def _infer_shapes(case: Case) -> Trace | None:
    """Return the shapes and types of all tensors of `case`, or None if they cannot be inferred statically.

    Use ONNX's shape inference, or the op's definition for a single op that ONNX does not know. Also return None if the
    graph computes a small int64 secondary input of an op. Raise InputError if a tensor is too large.
    """
    trace = Trace()
    for name, tensor in case.tensors.items():
        trace.shapes[name], trace.dtypes[name] = tensor.shape, tensor.dtype
        if tensor.size <= MAX_INDEX_INPUT_SIZE:
            trace.small_values[name] = tensor
    node, *other_nodes = case.nodes
    if not other_nodes and node.op in OPS and not onnx.defs.has(node.op):
        infer_result_shape = OPS[node.op].infer_output_shape
        if infer_result_shape is None or list(case.outputs) != list(node.outputs[:1]):
            return None
        trace.shapes[node.outputs[0]] = shape = infer_result_shape(_make_layout(node, trace, case.opset))
        check_size(f"{case.name}: {node.outputs[0]!r}", shape)
        return trace
    try:
        graph = case.infer_model_shapes().graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return None
    for value in (*graph.value_info, *graph.output):
        tensor_type = value.type.tensor_type
        if tensor_type.HasField("shape") and all(axis.HasField("dim_value") for axis in tensor_type.shape.dim):
            trace.shapes[value.name] = tuple(axis.dim_value for axis in tensor_type.shape.dim)
            trace.dtypes[value.name] = to_numpy_dtype(tensor_type.elem_type)
    if not other_nodes and node.op == "GroupNormalization":  # ONNX has no inference for it
        trace.shapes[node.outputs[0]] = trace.shapes[node.inputs[0]]
    computed_names = [name for graph_node in sort_topologically(case) for name in graph_node.outputs if name]
    # A tiling rule reads its op's small index inputs, and those that the graph computes are not known here.
    if not all(name in trace.shapes for name in computed_names):
        return None
    secondary_inputs = {name for graph_node in case.nodes if graph_node.op in OPS for name in graph_node.inputs[1:]}
    small_inputs = (
        name
        for name in secondary_inputs.intersection(computed_names)
        if math.prod(trace.shapes[name]) <= MAX_INDEX_INPUT_SIZE
    )
    return None if any(trace.dtypes[name] == np.int64 for name in small_inputs) else trace


def _make_layout(node: Node, trace: Trace, opset: int) -> NodeLayout:
    """Return the layout of `node`: its shapes and small input values from `trace`, and its attributes."""
    shapes = [trace.shapes[name] if name else () for name in node.inputs]
    values = [trace.small_values.get(name) for name in node.inputs]
    return NodeLayout(shapes, values, trace.shapes.get(node.outputs[0], ()), get_attributes(node, opset), opset)


def _estimate_memory_bytes(case: Case, trace: Trace, output_name: str, window: Window) -> int:
    """Estimate the memory, in bytes, needed to judge `window` of the output `output_name`."""
    steps, required_windows = plan_slices(case, trace, output_name, window)
    total_bytes = _INPUT_BYTES * sum(
        math.prod(map(len, required_windows[name])) for name in case.tensors if name in required_windows
    )
    for step in steps:
        shapes = [tuple(map(len, input_window)) for input_window in step.tile.inputs]
        result_shape = tuple(map(len, step.tile.output))
        total_bytes += _RESULT_BYTES * math.prod(result_shape)
        if step.node.op in OPS:
            layout = replace(_make_layout(step.node, trace, case.opset), shapes=shapes, output_shape=result_shape)
            workspace = OPS[step.node.op].workspace_size(layout)
            total_bytes += _INPUT_BYTES * workspace.copied_count + _RESULT_BYTES * workspace.computed_count
    return total_bytes


def _choose_tiling(case: Case, trace: Trace, output_name: str) -> OutputTiling:
    """Choose the tile shape for the output `output_name` by repeatedly halving one axis.

    While a tile exceeds the CPU cache and has over _MIN_TILE_RESULT_COUNT results, halve the first axis that multiplies
    the total work by at most _MAX_SPLIT_OVERHEAD. Failing that, while it exceeds _MAX_TILE_BYTES, halve the axis that
    adds the least work. A split must reduce a tile's memory to _MAX_SPLIT_MEMORY_RATIO or less, so the result may stay
    above those limits. Raise InputError if it exceeds the host's memory.
    """
    shape = trace.shapes[output_name]

    def estimate_tile_bytes(tile_shape: Sequence[int]) -> int:
        """Estimate the memory for the last tile of `tile_shape`, for which a recurrence runs longest."""
        last_window = tuple(range(n - length, n) for n, length in zip(shape, tile_shape, strict=True))
        return _estimate_memory_bytes(case, trace, output_name, last_window)

    def halve_axis(axis: int) -> list[int]:
        """Return the current tile shape with the length of `axis` halved, rounding up."""
        return [-(-length // 2) if index == axis else length for index, length in enumerate(tile_shape)]

    tile_shape, tile_bytes = list(shape), estimate_tile_bytes(shape)
    while True:
        split_bytes_by_axis = {
            axis: estimate_tile_bytes(halve_axis(axis)) for axis, length in enumerate(tile_shape) if length > 1
        }
        overhead_by_axis = {
            axis: split_bytes * tile_shape[axis] / halve_axis(axis)[axis] / tile_bytes
            for axis, split_bytes in split_bytes_by_axis.items()
        }
        useful_axes = [
            axis
            for axis, split_bytes in split_bytes_by_axis.items()
            if split_bytes <= _MAX_SPLIT_MEMORY_RATIO * tile_bytes
        ]
        # At equal cost, split leading axes first, so that a tile is contiguous in memory and keeps whole rows.
        low_overhead_axes = [axis for axis in useful_axes if overhead_by_axis[axis] <= _MAX_SPLIT_OVERHEAD]
        if (
            low_overhead_axes
            and math.prod(tile_shape) > _MIN_TILE_RESULT_COUNT
            and tile_bytes > _CACHE_RESULT_COUNT * (_INPUT_BYTES + _RESULT_BYTES) * _MAX_SPLIT_OVERHEAD
        ):
            axis = low_overhead_axes[0]
        elif useful_axes and tile_bytes > _MAX_TILE_BYTES:
            axis = min(useful_axes, key=overhead_by_axis.__getitem__)
        else:
            break
        tile_shape, tile_bytes = halve_axis(axis), split_bytes_by_axis[axis]
    if tile_bytes > psutil.virtual_memory().total:
        raise InputError(
            f"{case.name}: judging it takes about {tile_bytes >> 30:,} GiB at once, more than this host has"
        )
    return OutputTiling(output_name, shape, tuple(tile_shape))
