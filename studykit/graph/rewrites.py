"""Graph rewrites that a correct optimizer may apply."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from ..case import Case, Node
from ..formats import is_float
from ..ops.data_movement import DATA_MOVEMENT_OPS
from .topological_sort import sort_topologically

_PRODUCT_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SCALING_OPS = ("Mul", "Div", "BatchNormalization")
_ADDITION_OPS = ("Add", "Sub")
_NEUTRAL_OPERANDS = {"Mul": (1, (0, 1)), "Div": (1, (1,)), "Add": (0, (0, 1)), "Sub": (0, (1,))}  # value, input indices
_QUANTIZATION_OPS = ("QuantizeLinear", "DequantizeLinear")
_MAX_WEIGHT_SLICE_SIZE = 2**22  # elements of a weight that are converted to float64 at one time
SLICE_CONCAT_NODE_NAME = "#joining"  # the name of the node that concatenates the slices' products
AffineChain = list[tuple[str, list[str]]]  # ops, each with its constants


def remove_neutral_operations(case: Case) -> Case:
    """Return `case` with each multiplication by a constant 1, and each addition of a constant 0, as data movement.

    Such a node is exact, so it must not widen a budget. A case of one node is a test of that node, and is unchanged.
    """
    if len(case.nodes) < 2:
        return case
    constants, nodes = dict(case.constants), []
    for node in case.nodes:
        index = _find_neutral_operand(node, case)
        if index is None:
            nodes.append(node)
        elif shape := case.constants[node.inputs[index]].shape:
            constants[shape_name := f"{node.outputs[0]}#shape"] = np.array(shape, np.int64)
            nodes.append(Node("Expand", [node.inputs[1 - index], shape_name], node.outputs, name=node.name))
        else:
            nodes.append(Node("Identity", [node.inputs[1 - index]], node.outputs, name=node.name))
    is_unchanged = all(new is old for new, old in zip(nodes, case.nodes, strict=True))
    return case if is_unchanged else replace(case, nodes=nodes, constants=constants)


def _find_neutral_operand(node: Node, case: Case) -> int | None:
    """Return the index of the one-element float constant that makes `node` return its other operand, or None."""
    neutral_value, indices = _NEUTRAL_OPERANDS.get(node.op, (0, ()))
    for index in indices if len(node.inputs) == 2 and not node.attrs else ():
        constant = case.constants.get(node.inputs[index])
        if (
            constant is not None
            and constant.size == 1
            and is_float(constant.dtype)
            and constant.item() == neutral_value
        ):
            return index
    return None


def find_foldable_constants(case: Case) -> frozenset[str]:
    """Return the names of the constants in `case` that an optimizer may fold together and round again.

    They belong to a chain of affine nodes with constant operands that contains a product, such as Conv, Add and
    Mul. Without a scaling op, only the added constants fold. Data movement nodes do not break the chain.
    """
    constant_names = set(case.constants)
    chains: dict[str, AffineChain] = {}  # the chain that produces each tensor
    foldable_names: set[str] = set()
    for node in sort_topologically(case):
        variable_inputs = [name for name in node.inputs if name and name not in constant_names]
        if not variable_inputs or node.op == "Shape":
            constant_names.update(node.outputs)
        elif node.op in DATA_MOVEMENT_OPS and 0 in DATA_MOVEMENT_OPS[node.op].data_inputs:
            chains[node.outputs[0]] = chains.get(node.inputs[0], [])
        elif node.op in (*_PRODUCT_OPS, *_SCALING_OPS, *_ADDITION_OPS) and len(variable_inputs) == 1:
            link = node.op, [name for name in node.inputs if name in constant_names]
            chain = chains[node.outputs[0]] = [*chains.get(variable_inputs[0], []), link]
            if any(op in _PRODUCT_OPS for op, _ in chain) and any(op in _SCALING_OPS for op, _ in chain):
                foldable_names.update(name for _, names in chain for name in names)
            elif any(op in _PRODUCT_OPS for op, _ in chain) and len(addend_names := _get_added_constants(chain)) > 1:
                foldable_names.update(addend_names)
    return frozenset(foldable_names)


def _get_added_constants(chain: AffineChain) -> list[str]:
    """Return the names of the constants that `chain` adds: operands of Add and Sub, and each product's bias."""
    return [name for op, names in chain for name in (names if op in _ADDITION_OPS else names[1:])]


def split_large_weights(case: Case, folded_constants: frozenset[str]) -> tuple[Case, frozenset[str]]:
    """Split each MatMul by a very large weight in `case` into column slices, which changes no sum.

    Return the new case, and `folded_constants` extended with the names of their slices. The slices and a
    weight's transpose are views. A Transpose of such a weight is folded into a constant. Only matrices above
    _MAX_WEIGHT_SLICE_SIZE elements are affected.
    """
    constants, nodes, folded_names = dict(case.constants), [], set(folded_constants)
    for node in sort_topologically(case):
        weight = constants.get(node.inputs[-1]) if node.op in ("MatMul", "Transpose") else None
        if weight is None or weight.ndim != 2 or weight.size <= _MAX_WEIGHT_SLICE_SIZE:
            nodes.append(node)
        elif node.op == "Transpose":
            constants[node.outputs[0]] = weight.transpose(node.attrs.get("perm"))
        else:
            (left, right), (result,) = node.inputs, node.outputs
            parts = np.array_split(weight, min(-(-weight.size // _MAX_WEIGHT_SLICE_SIZE), weight.shape[1]), 1)
            slices = {f"{right}#columns{slice_index}": part for slice_index, part in enumerate(parts)}
            constants |= slices
            folded_names.update(slices if right in folded_constants else ())
            nodes += [Node("MatMul", [left, name], [f"{result}#{name}"], name=node.name) for name in slices]
            nodes.append(
                Node("Concat", [f"{result}#{name}" for name in slices], [result], {"axis": -1}, SLICE_CONCAT_NODE_NAME)
            )
    return replace(case, nodes=nodes, constants=constants), frozenset(folded_names)


def is_fully_quantized(case: Case) -> bool:
    """Return True if every compute node of `case` is a quantized op, or is between dequantize and quantize nodes.

    A runtime may then replace each with an integer kernel. A case without compute nodes counts only if it has a
    quantize or dequantize node.
    """
    consumer_ops = defaultdict(set)
    for node in case.nodes:
        for name in node.inputs:
            consumer_ops[name].add(node.op)
    dequantized = {node.outputs[0] for node in case.nodes if node.op == "DequantizeLinear"}
    compute_nodes = [
        node for node in case.nodes if node.op not in DATA_MOVEMENT_OPS and node.op not in _QUANTIZATION_OPS
    ]

    def is_quantized_node(node: Node) -> bool:
        """Return True if `node` is a QLinear op, or is between a DequantizeLinear and QuantizeLinear nodes.

        Only its first input and the consumers of its first output are checked.
        """
        is_in_qdq_group = node.inputs[0] in dequantized and consumer_ops[node.outputs[0]] == {"QuantizeLinear"}
        return is_in_qdq_group or node.op.startswith("QLinear")

    if not compute_nodes:
        return any(node.op in _QUANTIZATION_OPS for node in case.nodes)
    return all(map(is_quantized_node, compute_nodes))
