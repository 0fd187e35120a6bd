"""The optimized graph that onnxruntime actually runs, compared with the original model."""

from collections.abc import Hashable
from dataclasses import replace

import onnx

from ..case import Case, Node
from ..frontends.onnx import external_data
from ..frontends.onnx.model_loader import LoadedModel

_MEMCPY_OPS = ("MemcpyFromHost", "MemcpyToHost")  # between a device and the CPU


def make_optimized_case(model: Case, optimized_proto: onnx.ModelProto) -> Case:
    """Return `optimized_proto` as a case on the inputs of `model`, reading unchanged weights from its files.

    Those weights are embedded into `optimized_proto` in place. Memcpy nodes become Identity.
    """
    if model.model_path:
        external_data.embed_all_tensors(optimized_proto, model.model_path, model.name)
    template = LoadedModel.load(optimized_proto).template
    nodes = [replace(node, op="Identity") if node.op in _MEMCPY_OPS else node for node in template.nodes]
    return replace(model, nodes=nodes, constants=template.constants, source_model=None, op="", original_case=None)


def find_new_node_outputs(model: Case, optimized: Case) -> set[str]:
    """Return the first output of each node of `optimized` that `model` does not have. Identity nodes are ignored."""

    def get_node_key(node: Node) -> Hashable:
        """Return the op, input count and name (or first output) of `node`, which identify it across optimization."""
        return node.op, len(node.inputs), node.name or node.outputs[0]

    original_keys = set(map(get_node_key, model.nodes))
    return {
        node.outputs[0] for node in optimized.nodes if get_node_key(node) not in original_keys and node.op != "Identity"
    }
