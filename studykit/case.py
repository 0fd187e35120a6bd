"""A case: an ONNX graph with its inputs. Every source makes these, and every provider runs them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .errors import InputError, check_size
from .formats import Array, get_dtype_name


@dataclass(frozen=True)
class Node:
    """One operation. An omitted optional input or output is the empty name."""

    op: str  # outside ONNX's own domain, `domain.Name`
    inputs: Sequence[str]
    outputs: Sequence[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    name: str = ""

    @classmethod
    def from_proto(cls, node: onnx.NodeProto) -> "Node":
        """Convert the ONNX `node`, with its attributes as Python values and numpy arrays."""
        op = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        attrs = {attr.name: read_attribute_value(attr) for attr in node.attribute}
        return cls(op, list(node.input), list(node.output), attrs, node.name)

    def to_proto(self) -> onnx.NodeProto:
        """Convert this node to an ONNX NodeProto."""
        domain, _, op = self.op.rpartition(".")
        node = helper.make_node(op, self.inputs, self.outputs, self.name, domain=domain or None)
        for name, value in self.attrs.items():
            is_empty_list = isinstance(value, list) and not value
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            attribute_type = onnx.AttributeProto.INTS if is_empty_list else None
            node.attribute.append(helper.make_attribute(name, value, attr_type=attribute_type))
        return node


def read_attribute_value(attr: onnx.AttributeProto) -> Any:
    """Return the value of the ONNX attribute `attr` as a Python value or a numpy array."""
    return _to_python_value(helper.get_attribute_value(attr))


def _to_python_value(value: Any) -> Any:
    """Convert bytes in `value` to text and tensors to numpy arrays, recursing into lists.

    Invalid UTF-8 becomes replacement characters.
    """
    if isinstance(value, list):
        return [_to_python_value(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@dataclass(frozen=True)
class CaseOptions:
    """The optional work that the source of a case requests from the pipeline."""

    optimize_graph: bool = False  # run with the runtime's default graph optimization
    explain_correct_results: bool = False  # also name the algorithm behind a correct result, and store its error map
    collect_evidence: bool = False  # also measure emulations and faults, as evidence for tolerances
    is_assertion: bool = False  # from `assert_rounding`, which can declare "unfused" and needs three correct bits


@dataclass(eq=False)
class Case:
    """An ONNX graph, one set of inputs for it, and the labels of its result rows."""

    name: str
    nodes: Sequence[Node]
    inputs: dict[str, Array]  # fed when the graph runs
    outputs: Sequence[str]
    constants: dict[str, Array] = field(default_factory=dict)  # initializers
    opset: int = 21
    op: str = ""  # the label; by default, the graph's ops
    domain: str = "given"  # the distribution that the inputs were sampled from
    source_model: Path | onnx.ModelProto | None = None  # the user's own model, which providers load unchanged
    recorded_outputs: Sequence[Array] | None = None  # outputs that a remote device produced
    options: CaseOptions = field(default_factory=CaseOptions)
    selected: bool = False  # its elements were selected for their large errors, so their statistics mean nothing
    # Reads the outputs stored in the case's directory; may raise InputError.
    saved_output_reader: Callable[[], dict[str, Array]] | None = None
    dataset: str | None = None  # names a user's set of inputs. Each output then gets its own row and tolerance
    original_case: "Case | None" = None  # the model that this one was converted from, on the same inputs
    known_output_masks: Sequence[Array] | None = None  # for each output, the elements that are known; by default all
    generator_spec: str | None = None  # serialized generator parameters, if a study generated the case
    labels: dict[str, Any] = field(default_factory=dict)  # more columns for its rows

    def __post_init__(self) -> None:
        """Default the `op` label to the graph's distinct ops, or to its node count if there are over four."""
        if not self.op:
            ops = list(dict.fromkeys(node.op for node in self.nodes))
            self.op = "+".join(ops) if 0 < len(ops) <= 4 else f"graph of {len(self.nodes)} nodes"

    @property
    def model_path(self) -> Path | None:
        """The path of `source_model`, or None if the model is in memory or the case has none."""
        return self.source_model if isinstance(self.source_model, Path) else None

    @property
    def tensors(self) -> dict[str, Array]:
        """The constants and the inputs together."""
        return self.constants | self.inputs

    def read_saved_outputs(self) -> list[Array] | None:
        """Return the outputs stored in the case's directory, or None unless all of them can be read."""
        try:
            arrays = self.saved_output_reader() if self.saved_output_reader else {}
        except InputError:
            return None
        return [arrays[name] for name in self.outputs] if arrays.keys() >= set(self.outputs) else None

    @cached_property
    def size(self) -> int:
        """The total number of elements in the inputs and constants."""
        return sum(tensor.size for tensor in self.tensors.values())

    @cached_property
    def digest(self) -> int:
        """A 63-bit hash of the name, graph and data. Equal digests mean the same case.

        It also covers `labels` and `opset`, and is cached, so later changes to the case do not affect it.
        """
        graph_text = repr((self.name, self.labels, self.nodes, self.opset, list(self.constants)))
        graph_text += self._describe_interface()
        # The repr of an array omits elements and digits, so array attributes are hashed by their data.
        attribute_arrays = [
            value for node in self.nodes for value in node.attrs.values() if isinstance(value, np.ndarray)
        ]
        return compute_digest(graph_text, *self.tensors.values(), *attribute_arrays)

    def _describe_interface(self) -> str:
        """Return the names of the inputs and the outputs, or "" if both lists are those that the nodes imply.

        The implied inputs are in the order of their first use, and the implied outputs are the results that no node
        reads. Stored rows are looked up by digest, so the implied interface must add nothing to the hashed text.
        """
        read_names = dict.fromkeys(name for node in self.nodes for name in node.inputs)
        implied_inputs = [name for name in read_names if name in self.inputs]
        implied_outputs = [name for node in self.nodes for name in node.outputs if name and name not in read_names]
        interface = list(self.inputs), list(self.outputs)
        return "" if interface == (implied_inputs, implied_outputs) else repr(interface)

    def infer_model_shapes(self, strict: bool = False) -> onnx.ModelProto:
        """Return the ONNX model with inferred shapes and without the data of its large tensors.

        `strict` enables ONNX's strict mode and type checks. Raise InputError if a tensor would be too large.
        """
        small_tensors = {name: x for name, x in self.tensors.items() if x.size <= 64}
        large_tensors = {name: x for name, x in self.tensors.items() if name not in small_tensors}
        shape_only_case = Case(self.name, self.nodes, large_tensors, self.outputs, small_tensors, self.opset)
        shape_only_model = shape_only_case.to_model()
        model = onnx.shape_inference.infer_shapes(
            shape_only_model, check_type=strict, strict_mode=strict, data_prop=True
        )
        for value in (*model.graph.value_info, *model.graph.output):
            check_size(f"{self.name}: {value.name!r}", [dim.dim_value for dim in value.type.tensor_type.shape.dim])
        return model

    def to_model(self) -> onnx.ModelProto:
        """Return the case as an ONNX model: a fresh copy of `source_model` if there is one, else built from `nodes`.

        A built model leaves its output types for the runtime to infer.
        """
        if isinstance(self.source_model, Path):
            return onnx.load(self.source_model, format="protobuf")
        if self.source_model is not None:
            return onnx.load_from_string(self.source_model.SerializeToString())
        graph = helper.make_graph(
            [node.to_proto() for node in self.nodes],
            "case",
            [
                helper.make_tensor_value_info(name, to_onnx_type(array.dtype), array.shape)
                for name, array in self.inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in self.outputs],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items()],
        )
        default_opset = helper.make_opsetid("", self.opset)
        domains = sorted({node.domain for node in graph.node} - {""})
        return helper.make_model(
            graph,
            opset_imports=[default_opset, *(helper.make_opsetid(domain, 1) for domain in domains)],
            ir_version=max(4, helper.find_min_ir_version_for([default_opset], ignore_unknown=True)),
        )


def compute_digest(text: str, *arrays: Array) -> int:
    """Return a 63-bit hash of `text` and of the type, shape and data of each of `arrays`."""
    digest = hashlib.sha256(text.encode(errors="replace"))
    for array in arrays:
        digest.update(f"{get_dtype_name(array.dtype)}{array.shape}".encode())
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.ravel().view(np.uint8).data)
    return int.from_bytes(digest.digest()[:8]) >> 1


def to_onnx_type(dtype: np.dtype) -> int:
    """Return ONNX's element type code for the numpy `dtype`."""
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def to_numpy_dtype(onnx_type: int) -> np.dtype:
    """Return the numpy dtype for ONNX's element type code `onnx_type`."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(onnx_type))
