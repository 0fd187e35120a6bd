"""The nodes that compute with a graph's shapes, and never with its data."""

import numpy as np

from ..case import Case, Node
from ..formats import Array, is_float
from ..ops.data_movement import DATA_MOVEMENT_OPS
from .interpreter import MAX_INDEX_INPUT_SIZE
from .topological_sort import get_input_names, sort_topologically


def find_shape_nodes(case: Case) -> list[Node]:
    """Return the nodes of `case` that compute only with shapes.

    These are Shape and Size, nodes that depend only on their results and on index constants, and data movement
    of integer constants.
    """
    index_constants = {name: array for name, array in case.constants.items() if _is_index_constant(array)}
    shape_tensors: set[str] = set()
    shape_nodes = []
    for node in sort_topologically(case):
        inputs = get_input_names(node)
        if node.op == "Constant":
            value = np.asarray(next(iter(node.attrs.values()), 0))
            index_constants |= {node.outputs[0]: value} if _is_index_constant(value) else {}
            continue
        if node.op not in ("Shape", "Size"):
            if not all(name in shape_tensors or name in index_constants for name in inputs):
                continue
            moves_only_integers = node.op in DATA_MOVEMENT_OPS and not any(
                is_float(index_constants[name].dtype) for name in inputs if name in index_constants
            )
            if not moves_only_integers and not shape_tensors.intersection(inputs):
                continue
        shape_tensors.update(node.outputs)
        shape_nodes.append(node)
    return shape_nodes


def _is_index_constant(array: Array) -> bool:
    """Return True if `array` is int64 or has at most MAX_INDEX_INPUT_SIZE elements, so it is not a weight."""
    return array.size <= MAX_INDEX_INPUT_SIZE or array.dtype == np.int64
