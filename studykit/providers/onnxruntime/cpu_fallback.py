"""Which nodes an execution provider left to the CPU, and whether its result still counts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...case import Case
from ...errors import format_name_list
from ...graph.shape_nodes import find_shape_nodes
from ...ops.data_movement import DATA_MOVEMENT_OPS
from ..base import Outcome, RunStage, RunStatus

_TRANSFER_OPS = ("Cast", "MemcpyFromHost", "MemcpyToHost")  # onnxruntime adds these between providers


@dataclass(frozen=True)
class PlacedNode:
    """A node of the graph that onnxruntime ran. Its optimizers rename some, and many have no name."""

    name: str
    op: str

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}" if self.name else self.op


def apply_fallback_policy(
    case: Case, outcome: Outcome, cpu_nodes: Sequence[PlacedNode], provider_nodes: Sequence[PlacedNode]
) -> Outcome:
    """Return `outcome` if the provider ran some nodes, and `cpu_nodes` only compute shapes; otherwise `unsupported`.

    A user's model may leave other nodes to the CPU too, if `provider_nodes` has a node that does arithmetic on data.
    `outcome` is then returned with those in `cpu_fallback_nodes`.
    """
    rejected_nodes = _exclude_shape_arithmetic(case, cpu_nodes)
    accepted_nodes = _exclude_shape_arithmetic(case, provider_nodes)
    if not rejected_nodes and provider_nodes:
        return outcome
    if rejected_nodes and case.source_model and any(_is_compute_node(node) for node in accepted_nodes):
        return replace(outcome, cpu_fallback_nodes=tuple(map(str, rejected_nodes)))
    if not rejected_nodes and not cpu_nodes:
        return Outcome(
            status=RunStatus.UNSUPPORTED, message="The graph was folded away, so the provider ran none of it."
        )
    return make_unsupported_outcome(rejected_nodes or cpu_nodes)


def make_unsupported_outcome(rejected_nodes: Sequence[PlacedNode]) -> Outcome:
    """Return the `unsupported` outcome that names the provider's `rejected_nodes`."""
    names = format_name_list(list(dict.fromkeys(map(str, rejected_nodes))))
    message = f"The provider declines {names}, and falling back to the CPU is refused."
    return Outcome(status=RunStatus.UNSUPPORTED, message=message, stage=RunStage.SESSION)


def _is_compute_node(node: PlacedNode) -> bool:
    """Return True if `node` does arithmetic, as opposed to moving, casting or transferring data."""
    return node.op not in DATA_MOVEMENT_OPS and node.op not in _TRANSFER_OPS


def _exclude_shape_arithmetic(case: Case, nodes: Sequence[PlacedNode]) -> list[PlacedNode]:
    """Return `nodes` without those that only compute shapes in `case` (`find_shape_nodes`).

    Nodes are matched by name. Optimizers rename some, so a node with an unknown name is also dropped for each shape
    node of the same op that no name matched.
    """
    shape_nodes = find_shape_nodes(case)
    shape_names = {node.name for node in shape_nodes if node.name}
    graph_names = {node.name for node in case.nodes if node.name}
    placed_names = {node.name for node in nodes if node.name}
    unmatched_counts = Counter(node.op for node in shape_nodes if node.name not in placed_names)
    remaining_nodes = []
    for node in nodes:
        if node.name not in graph_names and unmatched_counts[node.op] > 0:
            unmatched_counts[node.op] -= 1
        elif node.name not in shape_names:
            remaining_nodes.append(node)
    return remaining_nodes
