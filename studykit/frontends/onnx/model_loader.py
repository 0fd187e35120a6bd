"""Load a user's ONNX model, with a precise error for each kind of unusable file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ...case import Case, Node, to_numpy_dtype
from ...errors import MAX_TENSOR_BYTES, InputError, check_file, check_size, summarize_error
from ...formats import Array
from . import external_data

Dimensions = list[int | str]  # each axis's length or symbol; "" if it has neither
PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt")
_MIN_MAPPED_BYTES = 2**26
_DEFAULT_OPSET = 21  # for a model that uses no op of ONNX's own domain


@dataclass
class LoadedModel:
    """An ONNX model without input values."""

    source_label: str  # for messages
    template: Case
    inputs: list[str]  # those that must be fed
    value_infos: dict[str, onnx.ValueInfoProto]  # every input and output
    overridable_weights: set[str]  # the weights that may be fed too

    @classmethod
    def load(cls, source: Path | onnx.ModelProto) -> "LoadedModel":
        """Load the model `source`, a path or a proto, with its external data; raise `InputError` if it is invalid."""
        source_label = str(source) if isinstance(source, Path) else "the model"
        proto = _parse_model_file(source) if isinstance(source, Path) else source
        if not proto.graph.output or not proto.opset_import:
            raise InputError(f"{source_label}: not a whole ONNX model: it has no graph or no opset; is it truncated?")
        try:
            template = _make_template_case(proto, source if isinstance(source, Path) else None, source_label)
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
            raise InputError(f"{source_label}: not a valid model: {summarize_error(error)}") from None

        # Copies, so that the parsed file and its weights can be freed.
        graph_values = (*proto.graph.output, *proto.graph.input)
        value_infos = {value.name: onnx.ValueInfoProto.FromString(value.SerializeToString()) for value in graph_values}
        input_names = [value.name for value in proto.graph.input]
        inputs = [name for name in input_names if name not in template.constants]
        return cls(source_label, template, inputs, value_infos, set(input_names) - set(inputs))

    def get_dtype(self, name: str) -> np.dtype | None:
        """Return the declared dtype of the input or output `name`, or None if it is unknown."""
        return get_declared_dtype(self.value_infos[name])

    def get_dimensions(self, name: str) -> Dimensions | None:
        """Return the declared shape of the input or output `name`, or None if its rank is unknown."""
        return get_declared_dimensions(self.value_infos[name])


def get_declared_dtype(value: onnx.ValueInfoProto) -> np.dtype | None:
    """Return the dtype that `value` declares, or None if it is unknown."""
    element_code = value.type.tensor_type.elem_type
    if element_code not in onnx.helper.get_all_tensor_dtypes():
        return None
    return to_numpy_dtype(element_code)


def get_declared_dimensions(value: onnx.ValueInfoProto) -> Dimensions | None:
    """Return the shape that `value` declares, or None if its rank is unknown."""
    tensor_type = value.type.tensor_type
    if not tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
        for dim in tensor_type.shape.dim
    ]


def _parse_model_file(path: Path) -> onnx.ModelProto:
    """Parse the ONNX file `path` without its external data; raise `InputError` if that fails."""
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise InputError(f"{path}: a PyTorch file is a pickle, which is never loaded; export it with torch.onnx.export")
    check_file(path, MAX_TENSOR_BYTES)
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except PermissionError:
        raise InputError(f"{path}: no permission to read it") from None
    except DecodeError:
        raise InputError(f"{path}: not an ONNX model, or truncated") from None


def _make_template_case(proto: onnx.ModelProto, path: Path | None, source_label: str) -> Case:
    """Return `proto` as a case without inputs.

    Providers receive the file `path` if they can open it, and otherwise the serialized model. Local functions are
    inlined, and large external data is memory-mapped. With a `path`, `proto` may be modified; without one, external
    data is resolved in the working directory. Raise `InputError` for an oversized tensor or an invalid data location.
    """
    owner_path = path or Path("model.onnx")  # a model in memory has its data in the working directory
    for tensor in external_data.iterate_tensors(proto):
        check_size(f"{source_label}: {tensor.name!r}", tensor.dims)
    data_files = {
        location: external_data.resolve_location(location, owner_path, source_label)
        for location in external_data.list_data_locations(proto)
    }

    embedded_proto = None
    if path is None or _needs_embedding(path, data_files):
        embedded_proto = proto
        if data_files:
            embedded_proto = onnx.ModelProto.FromString(proto.SerializeToString())  # the caller's model stays as it is
            external_data.embed_all_tensors(embedded_proto, owner_path, source_label)
        proto = embedded_proto
    if proto.functions:
        import onnx.inliner as inliner

        proto = inliner.inline_local_functions(proto)
    # Only a large file is mapped, since a mapping keeps its file open, and shows any later change to it.
    should_map = sum(file.stat().st_size for file in data_files.values()) > _MIN_MAPPED_BYTES
    weights = {
        initializer.name: external_data.map_tensor_data(initializer, owner_path, source_label) if should_map else None
        for initializer in proto.graph.initializer
    }
    if data_files:  # after inlining, which takes no model past protobuf's limit
        unmapped = [tensor for tensor in proto.graph.initializer if weights[tensor.name] is None]
        for part in (*unmapped, *proto.graph.node):
            external_data.embed_all_tensors(part, owner_path, source_label)

    opsets = [opset_import.version for opset_import in proto.opset_import if opset_import.domain in ("", "ai.onnx")]
    return Case(
        name=path.stem if path else "model",
        nodes=[Node.from_proto(node) for node in proto.graph.node],
        inputs={},
        outputs=[value.name for value in proto.graph.output],
        constants={tensor.name: _get_weight_array(tensor, weights[tensor.name]) for tensor in proto.graph.initializer},
        opset=opsets[0] if opsets else _DEFAULT_OPSET,
        source_model=path if embedded_proto is None else embedded_proto,
    )


def _get_weight_array(tensor: onnx.TensorProto, mapped_array: Array | None) -> Array:
    """Return `mapped_array`, or the contents of `tensor` if that is None."""
    return numpy_helper.to_array(tensor) if mapped_array is None else mapped_array


def _needs_embedding(path: Path, data_files: dict[str, Path]) -> bool:
    """Return True if `path` or one of `data_files` is behind a symlink, and they total under `MAX_TENSOR_BYTES`.

    onnx rejects external data behind a symlink, so such a model is passed with its data embedded. Return False if
    `data_files` is empty.
    """
    if not data_files:
        return False
    directory = path.parent.resolve()
    has_symlink = path.is_symlink() or any(
        real_path != directory / location for location, real_path in data_files.items()
    )
    total_bytes = sum(file.stat().st_size for file in (path, *data_files.values()))
    return has_symlink and total_bytes < MAX_TENSOR_BYTES
