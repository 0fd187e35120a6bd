"""The graph interpreter. Depending on its arithmetic, it computes the reference, a budget or an emulation."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..arithmetic import Arithmetic, Value
from ..case import Case, Node
from ..errors import InputError, summarize_error
from ..formats import DTYPES, FORMATS, Array, RoundingMode, get_dtype_name, is_float, round_to_dtype, round_to_precision
from ..ops import MissingFormulaError
from .inlining import Inliner
from .node_evaluation import (
    DEFAULT_EVALUATION_OPTIONS,
    EvaluationOptions,
    Tensor,
    compute_node_outputs,
    get_attributes,
    load_graph_tensor,
)
from .topological_sort import find_last_uses, get_input_names, sort_topologically

MAX_INDEX_INPUT_SIZE = 64  # shapes, axes and scalars have no more elements than this
_NUMERIC_DTYPES = frozenset(DTYPES.values())


@dataclass
class Trace:
    """The shapes, types and small values of a graph's tensors."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dtypes: dict[str, np.dtype] = field(default_factory=dict)
    small_values: dict[str, Array] = field(default_factory=dict)  # tensors small enough to be index inputs


class GraphInterpreter:
    """Evaluates a case's nodes in order, keeping only the tensors that are still needed.

    A tensor that depends on an op without a reference formula is replaced by the exception that says so. All
    other tensors are still computed.
    """

    def __init__(
        self, case: Case, arithmetic: Arithmetic, options: EvaluationOptions = DEFAULT_EVALUATION_OPTIONS
    ) -> None:
        """Prepare to evaluate `case` in `arithmetic` with the evaluation `options`.

        Sets `arithmetic.opset`. Raise InputError if the graph has a cycle.
        """
        self.case, self.arithmetic, self.options = case, arithmetic, options
        self.nodes = sort_topologically(case)
        self.live_tensors: dict[str, Tensor | MissingFormulaError] = {}
        self.trace = Trace()
        self.executed_nodes: list[Node] = []  # with each composite node replaced by its expansion
        self.has_inlined_nodes = False
        # A reference cycle would keep every finished interpreter's tensors until the next full collection.
        self._inliner = Inliner(weakref.proxy(self), case.opset, options.variant_name)
        self._case_tensors = case.tensors
        self._last_uses = find_last_uses(self.nodes)
        arithmetic.opset = case.opset

    def create_sibling(self, arithmetic: Arithmetic) -> "GraphInterpreter":
        """Return a new, unstarted interpreter for the same nodes and options in another `arithmetic`."""
        interpreter = GraphInterpreter(replace(self.case, nodes=()), arithmetic, self.options)
        interpreter.nodes, interpreter._last_uses = self.nodes, self._last_uses
        return interpreter

    @property
    def control_tensors(self) -> list[str]:
        """The names of the tensors read so far as a condition, a trip count, a sequence position or split sizes."""
        return self._inliner.control_tensors

    def run(self) -> list[Tensor | MissingFormulaError]:
        """Evaluate all nodes and return the case's outputs; an output without a reference is an exception object.

        Raise InputError if the graph is invalid.
        """
        with np.errstate(all="ignore"):
            for index in range(len(self.nodes)):
                self.run_node(index)
                self.release_tensors(index)
            return [self.get_output(name) for name in self.case.outputs]

    def run_strict(self) -> list[Tensor]:
        """Evaluate all nodes and return the case's outputs, raising if any of them has no reference formula."""
        outputs = []
        for output in self.run():
            if isinstance(output, MissingFormulaError):
                raise output
            outputs.append(output)
        return outputs

    def run_node(self, index: int) -> None:
        """Evaluate `nodes[index]`, inlining it if it is composite. Raise InputError if it is invalid."""
        node = self.nodes[index]
        try:
            if self._inliner.handles_node(node):
                self._run_composite_node(node)
            else:
                self.evaluate_node(node)
        except InputError:
            raise
        except (ValueError, IndexError, TypeError, KeyError, ZeroDivisionError, AttributeError) as error:
            raise InputError(f"{self.case.name}: {node.op} is not valid here: {summarize_error(error)}") from error

    def _run_composite_node(self, node: Node) -> None:
        """Inline and evaluate `node`, then free its intermediate tensors. Sets `has_inlined_nodes`."""
        self.has_inlined_nodes, first_index = True, len(self.executed_nodes)
        self._inliner.inline_node(self._apply_attribute_override(node), {})
        retained_names = set(node.outputs).union(*self._inliner.sequences.values())
        inlined_names = {name for inlined_node in self.executed_nodes[first_index:] for name in inlined_node.outputs}
        for name in inlined_names - retained_names:
            self.discard_tensor(name)

    def evaluate_node(self, node: Node) -> None:
        """Evaluate the primitive `node` and store its outputs in `live_tensors`.

        `node` is appended to `executed_nodes`. A MissingFormulaError is stored as each output instead of being raised.
        """
        self.executed_nodes.append(node)
        try:
            outputs = compute_node_outputs(
                self._apply_attribute_override(node), self._get_node_inputs(node), self.arithmetic, self.options
            )
        except MissingFormulaError as error:
            self.live_tensors |= dict.fromkeys(node.outputs, error)
            return
        for name, tensor in outputs.items():
            self._store_tensor(name, tensor)

    def get_value(self, name: str) -> Value:
        """Return the Value of tensor `name`, with its dtype set. Raise if the tensor has no reference value."""
        tensor = self._get_tensor(name)
        return replace(tensor.value, dtype=tensor.dtype)

    def discard_tensor(self, name: str) -> None:
        """Remove the tensor `name` from `live_tensors`, if it is there."""
        self.live_tensors.pop(name, None)

    def release_tensors(self, index: int) -> None:
        """Free the inputs and outputs of node `index` that no later node reads and that are not graph outputs."""
        node = self.nodes[index]
        for name in (*get_input_names(node), *node.outputs):
            if self._last_uses.get(name, -1) <= index and name not in self.case.outputs:
                self.live_tensors.pop(name, None)

    def set_tensor(self, name: str, array: Array) -> None:
        """Load the external `array` as the tensor `name`; a non-numeric type is marked as unsupported."""
        if array.dtype in _NUMERIC_DTYPES:
            self._store_tensor(name, load_graph_tensor(self.arithmetic, array, name))
        else:
            self.live_tensors[name] = MissingFormulaError(f"tensors of type {array.dtype}")

    def _store_tensor(self, name: str, tensor: Tensor) -> None:
        """Store `tensor` in `live_tensors` under `name`, and record its shape, type and any small value in `trace`.

        It is first scaled if `options.tensor_scaling` names it, and gets the error of constant folding if it is a float in
        `options.folded_constants`.
        """
        scaling = self.options.tensor_scaling
        if scaling and name in scaling.tensor_names:
            tensor = replace(tensor, value=replace(tensor.value, data=np.asarray(tensor.value.data * scaling.factor)))
        if name in self.options.folded_constants and is_float(tensor.dtype):
            tensor = replace(tensor, value=self.arithmetic.add_constant_folding_error(tensor.value, tensor.dtype))
        self.live_tensors[name] = tensor
        self.trace.shapes[name] = tensor.value.shape
        self.trace.dtypes[name] = tensor.dtype
        if tensor.value.data.size <= MAX_INDEX_INPUT_SIZE:
            self.trace.small_values[name] = tensor.value.data

    def _get_tensor(self, name: str) -> Tensor:
        """Return the tensor `name`, loading it from the case on first use. Raise if it is undefined or unsupported."""
        if name not in self.live_tensors:
            if name not in self._case_tensors:
                raise InputError(f"{self.case.name}: nothing gives the tensor {name!r}")
            self.set_tensor(name, self._case_tensors[name])
        tensor = self.live_tensors[name]
        if isinstance(tensor, MissingFormulaError):
            raise tensor
        return tensor

    def _get_node_inputs(self, node: Node) -> list[Tensor | None]:
        """Return the input tensors of `node`, with None for each omitted input.

        For a Gather on axis 0 of a large case tensor, only the selected rows are loaded, with remapped indices.
        """
        if node.op == "Gather" and node.inputs[0] in self._case_tensors and not node.attrs.get("axis"):
            return self._get_gather_inputs(*node.inputs)
        return [self._get_tensor(name) if name else None for name in node.inputs]

    def _get_gather_inputs(self, name: str, indices_name: str) -> list[Tensor | None]:
        """Return a Gather's inputs, reduced to the rows of the table `name` that `indices_name` selects.

        An embedding table is too large to convert to float64 as a whole. The indices are remapped to those rows, and
        the table's shape and type are recorded in `trace`. A small or non-numeric table is not reduced.
        """
        table, indices = self._case_tensors[name], self._get_tensor(indices_name)
        if table.size <= MAX_INDEX_INPUT_SIZE or table.dtype not in _NUMERIC_DTYPES:
            return [self._get_tensor(name), indices]
        self.trace.shapes[name], self.trace.dtypes[name] = table.shape, table.dtype
        row_indices = indices.value.data
        remapped_indices = replace(indices.value, data=np.arange(row_indices.size).reshape(row_indices.shape))
        return [
            load_graph_tensor(self.arithmetic, table[row_indices.ravel()], name),
            replace(indices, value=remapped_indices, stored_value=None),
        ]

    def _apply_attribute_override(self, node: Node) -> Node:
        """Return `node` with `options.attribute_override` applied; a `new_value` of None removes the attribute.

        Return `node` unchanged without an override, or if its op or current attribute value differs from the
        override's.
        """
        override = self.options.attribute_override
        if not override or node.op != override.op:
            return node
        if repr(get_attributes(node, self.case.opset).get(override.attribute)) != override.old_repr:
            return node
        attrs = {key: value for key, value in node.attrs.items() if key != override.attribute}
        if override.new_value is not None:
            attrs[override.attribute] = override.new_value
        return replace(node, attrs=attrs)

    def get_output(self, name: str) -> Tensor | MissingFormulaError:
        """Return the output `name`, not yet rounded to its own type, or the MissingFormulaError that replaces it.

        If the arithmetic model computes or stores in a format narrower than that type, the output is rounded to that
        format. It is rounded to its own type only if the model has `faithful_rounding` and does not round to nearest.
        Raise InputError if `name` is undefined.
        """
        try:
            tensor = self._get_tensor(name)
        except MissingFormulaError as error:
            return error
        if not is_float(tensor.dtype):
            return tensor
        arithmetic_model = self.arithmetic.arithmetic_model
        output_format = get_dtype_name(tensor.dtype)
        is_directed = arithmetic_model.faithful_rounding and arithmetic_model.rounding is not RoundingMode.NEAREST
        if is_directed and tensor.is_finer_than(output_format):  # the final rounding is directed too
            tensor = Tensor(self.arithmetic.round(tensor.value, output_format), tensor.dtype, output_format)
        for narrow_format in (
            arithmetic_model.get_compute_format(tensor.dtype),
            arithmetic_model.get_storage_format(tensor.dtype),
        ):
            if FORMATS[narrow_format].eps > FORMATS[output_format].eps and tensor.is_finer_than(narrow_format):
                tensor = Tensor(self.arithmetic.round(tensor.value, narrow_format), tensor.dtype, narrow_format)
        return tensor


def evaluate_graph(
    case: Case, arithmetic: Arithmetic, options: EvaluationOptions = DEFAULT_EVALUATION_OPTIONS
) -> list[Tensor]:
    """Evaluate `case` in `arithmetic` and return its outputs.

    Raise if an output has no reference formula, and raise InputError if the graph is invalid.
    """
    return GraphInterpreter(case, arithmetic, options).run_strict()


def round_outputs(outputs: Sequence[Tensor], arithmetic: Arithmetic | None = None) -> list[Array]:
    """Return `outputs` as arrays of their declared types, rounded to nearest or in the mode of `arithmetic`.

    Floats of 8 bits or fewer are always rounded to nearest.
    """
    arrays = []
    for output in outputs:
        values = output.value.data
        if arithmetic and is_float(output.dtype) and output.dtype.itemsize > 1:
            values = round_to_precision(
                values, FORMATS[get_dtype_name(output.dtype)], arithmetic.arithmetic_model.rounding
            )
        arrays.append(round_to_dtype(values, output.dtype))
    return arrays
