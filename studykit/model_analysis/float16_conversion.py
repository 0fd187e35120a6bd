"""Convert selected nodes of a float32 model to float16."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from ..case import Case, Node
from ..formats import FORMATS, Array, round_to_dtype
from ..graph.model_editing import declare_interface
from ..graph.topological_sort import get_input_names, sort_topologically
from ..ops.data_movement import DATA_MOVEMENT_OPS

_FLOAT16_FORMAT = FORMATS["float16"]
_FLOAT16_SUFFIX = "/float16"


def convert_to_float16(values: Array) -> Array:
    """Return `values` as float16. Finite values saturate, as in onnxruntime's converter."""
    saturated = np.clip(values, -_FLOAT16_FORMAT.max_finite, _FLOAT16_FORMAT.max_finite)
    return round_to_dtype(np.where(np.isinf(values), values, saturated), np.float16)


def convert_weight_to_float16(values: Array) -> Array:
    """Return `values` as float16, saturating, and without flushing non-zero values such as an epsilon to zero."""
    min_subnormal = _FLOAT16_FORMAT.min_subnormal
    return convert_to_float16(np.where(np.abs(values) < min_subnormal, np.sign(values) * min_subnormal, values))


def convert_layer_to_float16(case: Case) -> Case:
    """Return the one-node `case` with its float32 tensors and attributes converted to float16.

    The inputs of Range, and those of Resize after the first, stay float32. A Cast to float32 becomes one to float16.
    """
    (node,) = case.nodes

    def convert_value(name: str, value: Any, convert: Callable[[Array], Array]) -> Any:
        """Return the tensor or attribute `value` called `name`, converted with `convert` if it is float32 data.

        Index inputs of Range and Resize are unchanged, and a Cast's `to` of FLOAT becomes FLOAT16.
        """
        is_index_input = node.op == "Range" or (node.op == "Resize" and name != node.inputs[0])
        if isinstance(value, np.ndarray):
            return convert(value) if value.dtype == np.float32 and not is_index_input else value
        return onnx.TensorProto.FLOAT16 if (name, node.op, value) == ("to", "Cast", onnx.TensorProto.FLOAT) else value

    def convert_values(tensors: Mapping[str, Any], convert: Callable[[Array], Array]) -> dict[str, Any]:
        """Return `tensors` with each value converted to float16 where that applies."""
        return {name: convert_value(name, value, convert) for name, value in tensors.items()}

    attrs = convert_values(node.attrs, convert_to_float16)
    inputs = convert_values(case.inputs, convert_to_float16)
    constants = convert_values(case.constants, convert_weight_to_float16)
    return replace(case, nodes=[replace(node, attrs=attrs)], inputs=inputs, constants=constants)


@dataclass(frozen=True)
class Float16Node:
    """A node as it ran in float16."""

    node: Node
    float16_tensors: frozenset[str]  # its inputs and outputs that are float16 in place of float32
    operation_count: int  # the number of its products plus the number of its output elements


def extend_with_data_movement(
    model: Case, float16_nodes: Mapping[int, Float16Node], keep_float32: Collection[int]
) -> set[int]:
    """Return the node indices `keep_float32`, plus the data-movement nodes that would only round data in float16.

    Those are the ones whose data comes from no float16 node, and goes to a float32 node or a model output.
    """
    nodes = sort_topologically(model)
    movement_indices = {
        node_index
        for node_index, float16_node in float16_nodes.items()
        if nodes[node_index].op in DATA_MOVEMENT_OPS
        and float16_node.float16_tensors.intersection(float16_node.node.outputs)
    }
    float16_names: set[str] = set()
    for node_index in sorted(float16_nodes.keys() - set(keep_float32)):
        if node_index not in movement_indices or float16_names.intersection(nodes[node_index].inputs):
            float16_names.update(float16_nodes[node_index].float16_tensors.intersection(nodes[node_index].outputs))
    float32_names = set(model.outputs)
    float32_indices = set(keep_float32)
    for node_index, node in reversed(list(enumerate(nodes))):
        if (
            node_index in movement_indices
            and float32_names.intersection(node.outputs)
            and not float16_names.intersection(node.outputs)
        ):
            float32_indices.add(node_index)
        if node_index in float32_indices or node_index not in float16_nodes:
            float32_names.update(get_input_names(node))
    return float32_indices


def convert_model(
    model: Case,
    float16_nodes: Mapping[int, Float16Node],
    keep_float32: Collection[int],
    original_graph: onnx.GraphProto,
) -> Case:
    """Return `model` with the nodes of `float16_nodes` in float16, except those in `keep_float32`.

    `original_graph` supplies the declarations of the inputs and outputs. Casts are inserted between precisions, and the
    model's inputs and outputs keep their types.
    """
    weights = dict(model.constants)
    nodes: list[Node] = []
    constants: dict[str, Array] = {}
    float32_names = set(model.inputs)
    float16_names: set[str] = set()

    def ensure_tensor(name: str, as_float16: bool) -> str:
        """Return the name of tensor `name` in float16 or float32, adding a Cast or a converted weight if needed."""
        converted_name = name + _FLOAT16_SUFFIX if as_float16 else name
        available_names = float16_names if as_float16 else float32_names
        if name in weights and name not in available_names:
            constants[converted_name] = convert_weight_to_float16(weights[name]) if as_float16 else weights[name]
        elif name not in available_names:
            type_code = onnx.TensorProto.FLOAT16 if as_float16 else onnx.TensorProto.FLOAT
            source_name = name if as_float16 else name + _FLOAT16_SUFFIX
            nodes.append(Node("Cast", [source_name], [converted_name], {"to": type_code}, f"{converted_name}/Cast"))
        available_names.add(name)
        return converted_name

    for node_index, node in enumerate(sort_topologically(model)):
        if node.op == "Constant" and isinstance(value := _get_constant_value(node), np.ndarray):
            weights[node.outputs[0]] = value
            continue
        float16_node = float16_nodes.get(node_index) if node_index not in keep_float32 else None
        tensors = float16_node.float16_tensors if float16_node else frozenset[str]()
        renamed_inputs = {name: ensure_tensor(name, name in tensors) for name in get_input_names(node)}
        outputs = [name + _FLOAT16_SUFFIX if name in tensors else name for name in node.outputs]
        inputs = [renamed_inputs.get(name, "") for name in node.inputs]
        nodes.append(replace(float16_node.node if float16_node else node, inputs=inputs, outputs=outputs))
        float16_names.update(tensors.intersection(node.outputs))
        float32_names.update(set(node.outputs) - tensors)
    for name in model.outputs:
        ensure_tensor(name, as_float16=False)
    case = replace(
        model, nodes=nodes, constants=constants, source_model=None, op="", saved_output_reader=None, original_case=model
    )
    source_model = declare_interface(case.to_model(), [*original_graph.input, *original_graph.output])
    return replace(case, source_model=source_model)


def _get_constant_value(node: Node) -> Any:
    """Return the tensor or float value of the Constant `node`, or None if it has neither."""
    floats = node.attrs.get("value_float", node.attrs.get("value_floats"))
    return node.attrs.get("value") if floats is None else np.array(floats, np.float32)
