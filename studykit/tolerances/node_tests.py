"""ONNX's own node tests, as cases."""

import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import onnx

from ..case import Case, Node


@cache
def collect_node_tests() -> list[Any]:
    """Return all of ONNX's backend node tests; the result is cached."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(collect_testcases(None))


def generate_node_test_cases(ops: Any) -> Iterator[tuple[Case, float, float]]:
    """Yield (case, rtol, atol) for each ONNX node test that uses only `ops` and has only tensor inputs and outputs.

    The test's expected outputs are attached to the case as its recorded outputs. Only its first data set is used.
    """

    def to_array(value: Any) -> Any:
        """Convert `value` to an array if it is a `TensorProto`; otherwise return it unchanged."""
        return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value

    for test in collect_node_tests():
        graph, (inputs, outputs) = test.model.graph, test.data_sets[0]
        nodes = [Node.from_proto(node) for node in graph.node]
        arrays = [to_array(x) for x in (*inputs, *outputs)]
        if all(node.op in ops for node in nodes) and all(isinstance(x, np.ndarray | np.generic) for x in arrays):
            input_arrays = {value.name: np.asarray(x) for value, x in zip(graph.input, arrays, strict=False)}
            constants = {tensor.name: to_array(tensor) for tensor in graph.initializer}
            opset = next(
                (opset_import.version for opset_import in test.model.opset_import if not opset_import.domain),
                Case.opset,
            )
            case = Case(test.name, nodes, input_arrays, [value.name for value in graph.output], constants, opset)
            case.recorded_outputs = [np.asarray(x) for x in arrays[len(inputs) :]]
            yield case, test.rtol, test.atol
