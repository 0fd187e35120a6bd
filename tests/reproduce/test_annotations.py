"""Reproducers contain none of a model's doc strings or metadata."""

import onnx
import pytest
from support import draw_normal

import studykit

PRIVATE_PATH = "/home/someone/secret_project/train.py"


def annotate_graph(graph):
    """Put `PRIVATE_PATH` into every doc string and metadata field of `graph` and its subgraphs."""
    graph.name = PRIVATE_PATH
    for message in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        message.doc_string = PRIVATE_PATH
        message.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=PRIVATE_PATH)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        attribute.doc_string = PRIVATE_PATH
        if attribute.HasField("g"):
            annotate_graph(attribute.g)


@pytest.mark.parametrize("shrink", [False, True])
def test_a_reproducer_has_no_annotations(shrink, tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21]>
        main (float[16] x) => (float[16] y) <bool condition = {1}> {
            y = If(condition) <then_branch = a () => (float[16] p) { p = Gelu(x) },
                               else_branch = b () => (float[16] q) { q = Neg(x) }>
        }"""
    )
    annotate_graph(model.graph)
    model.doc_string = PRIVATE_PATH
    results = studykit.check(model, {"x": draw_normal(16)}, provider="emulated:fault=quick")
    directory = results.save_case("model", tmp_path / "bug", shrink=shrink)
    assert [path.name for path in directory.rglob("*") if path.is_file() and b"secret" in path.read_bytes()] == []
