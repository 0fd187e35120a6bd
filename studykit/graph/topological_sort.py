"""Topological order of a graph's nodes, and the lifetime of each tensor."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

import onnx

from ..case import Case, Node
from ..errors import InputError


def get_input_names(node: Node) -> list[str]:
    """Return the distinct names of the tensors that `node` reads, including those that its subgraphs capture."""
    names = [name for name in node.inputs if name]
    for graph in (value for value in node.attrs.values() if isinstance(value, onnx.GraphProto)):
        local_names = {value_info.name for value_info in (*graph.input, *graph.initializer)}
        local_names.update(name for inner_node in graph.node for name in inner_node.output)
        used_names = [name for inner_node in graph.node for name in get_input_names(Node.from_proto(inner_node))]
        used_names += [value_info.name for value_info in graph.output]
        names += [name for name in used_names if name not in local_names]
    return list(dict.fromkeys(names))


def sort_topologically(case: Case) -> Sequence[Node]:
    """Return the nodes of `case` in topological order, preserving an order that is already valid.

    Raise InputError if the graph has a cycle.
    """
    nodes = case.nodes
    if len(nodes) < 2:
        return nodes
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    pending_dependencies = [{producers[name] for name in get_input_names(node) if name in producers} for node in nodes]
    consumers = defaultdict(list)
    for index, dependencies in enumerate(pending_dependencies):
        for producer in dependencies:
            consumers[producer].append(index)
    ready = [index for index, dependencies in enumerate(pending_dependencies) if not dependencies]
    ordered = []
    while ready:
        node_index = heapq.heappop(ready)
        ordered.append(nodes[node_index])
        for consumer in consumers[node_index]:
            pending_dependencies[consumer].remove(node_index)
            if not pending_dependencies[consumer]:
                heapq.heappush(ready, consumer)
    if len(ordered) < len(nodes):
        blocked_node = next(
            node for node, dependencies in zip(nodes, pending_dependencies, strict=True) if dependencies
        )
        raise InputError(f"{case.name}: the graph has a cycle, which {blocked_node.name or blocked_node.op} depends on")
    return ordered


def find_last_uses(nodes: Sequence[Node]) -> dict[str, int]:
    """Map each tensor name to the index of the last of `nodes` that reads it."""
    return {name: index for index, node in enumerate(nodes) for name in get_input_names(node)}


def remove_dead_nodes(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    """Return the nodes on which the tensors `outputs` depend. `nodes` must be in topological order, which is retained."""
    live_names = set(outputs)
    live_nodes = []
    for node in reversed(nodes):
        if live_names.intersection(node.outputs):
            live_names.update(get_input_names(node))
            live_nodes.append(node)
    return live_nodes[::-1]
