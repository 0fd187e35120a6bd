"""Find the pass of onnxruntime's optimizer that makes a result wrong, and the nodes that it rewrites."""

from collections.abc import Callable, Sequence

import onnx

from ...minimization import generate_single_removals, minimize_subset

# Rewrite rules run inside one transformer, so the log never names them.
REWRITE_RULES = ["Pad_Fusion", "ConvAddFusion", "ConvMulFusion", "ConvBNFusion", "MatMul_BatchNormalization_Fusion", "DivMulFusion", "FuseReluClip", "GemmSumFusion", "GemmTransposeFusion", "NotWhereFusion", "NoopElimination", "CastElimination", "CastChainElimination", "ExpandElimination", "EliminateSlice", "ClipQuantRewrite", "ReluQuantRewrite"]  # fmt: skip


def find_faulty_passes(
    list_applied_passes: Callable[[Sequence[str]], list[str]], is_fixed_without: Callable[[Sequence[str]], bool]
) -> list[str]:
    """Return a minimal list of passes to disable to fix the result, in the order they act; empty if none does.

    Both callbacks take the list of disabled passes. A second pass may do the work of a disabled one, so more are
    disabled until the result is fixed, and then each that is not needed is enabled again.
    """
    disabled = list(REWRITE_RULES)
    while not is_fixed_without(disabled):
        newly_applied = [name for name in list_applied_passes(disabled) if name not in disabled]
        if not newly_applied:
            return []
        disabled += newly_applied
    if len(disabled) > len(REWRITE_RULES) and is_fixed_without(disabled[len(REWRITE_RULES) :]):
        disabled = disabled[len(REWRITE_RULES) :]
    return minimize_subset(disabled, is_fixed_without, generate_single_removals)


def list_missing_nodes(graph: onnx.GraphProto, other_graph: onnx.GraphProto) -> tuple[str, ...]:
    """Return the op and name (or first output) of each node of `graph` that `other_graph` does not have."""
    other_keys = {(node.op_type, *node.output) for node in other_graph.node}
    missing_nodes = [node for node in graph.node if (node.op_type, *node.output) not in other_keys]
    return tuple(f"{node.op_type} {node.name or node.output[0]!r}" for node in missing_nodes)
