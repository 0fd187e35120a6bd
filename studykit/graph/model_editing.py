"""Edit ONNX models with onnx-ir, which is imported on first use because its import takes half a second."""

from collections.abc import Iterable

import onnx


def declare_interface(model: onnx.ModelProto, declarations: Iterable[onnx.ValueInfoProto]) -> onnx.ModelProto:
    """Return a copy of `model` whose inputs and outputs have the types and shapes of `declarations`, matched by name."""
    import onnx_ir

    declarations_by_name = {declaration.name: declaration for declaration in declarations}
    editable_model = onnx_ir.from_proto(model)
    for value in (*editable_model.graph.inputs, *editable_model.graph.outputs):
        if value.name in declarations_by_name:
            onnx_ir.serde.deserialize_value_info_proto(declarations_by_name[value.name], value)
    return onnx_ir.to_proto(editable_model)
