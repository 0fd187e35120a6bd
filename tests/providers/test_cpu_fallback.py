"""Which nodes may fall back to the CPU provider, and how that is reported."""

import numpy as np
import pytest
from support import draw_normal, require_providers

import studykit
from studykit.case import Case, Node
from studykit.execution.runner import Runner


def make_dynamic_reshape_case(*extra_nodes, has_node_names):
    """Return a case that reshapes by a computed shape, as exported transformers do, followed by `extra_nodes`."""
    nodes = [
        Node("Shape", ["x"], ["shape"]),
        Node("Gather", ["shape", "zero"], ["rows"]),
        Node("Mul", ["rows", "two"], ["twice"]),
        Node("Concat", ["twice", "rest"], ["target"], {"axis": 0}),
        Node("Reshape", ["x", "target"], ["heads"]),
        Node("Mul", ["heads", "heads"], ["h" if extra_nodes else "y"]),
        *extra_nodes,
    ]
    nodes = [Node(n.op, n.inputs, n.outputs, n.attrs, f"n{i}" if has_node_names else "") for i, n in enumerate(nodes)]
    constants = {"zero": np.array([0]), "two": np.array([2]), "rest": np.array([-1])}
    return Case("model", nodes, {"x": draw_normal(4, 8)}, ["y"], constants, opset=17)


def make_dynamic_model(case):
    """Return the model of `case` with a symbolic first input axis."""
    model = case.to_model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    return model


@pytest.mark.parametrize("has_node_names", [False, True])
def test_shape_arithmetic_may_stay_on_the_cpu(has_node_names):
    require_providers("webgpu")
    case = make_dynamic_reshape_case(has_node_names=has_node_names)
    row = studykit.check(make_dynamic_model(case), case.inputs, provider="webgpu").verdict()
    assert row["verdict"] == "rounding"
    assert not row.get("on_cpu")
    assert studykit.check(make_dynamic_model(case), case.inputs, provider="webgpu", layers=True).clean


def test_partial_cpu_fallback_is_allowed_and_reported():
    require_providers("webgpu")
    case = make_dynamic_reshape_case(Node("Softsign", ["h"], ["y"]), has_node_names=True)
    provider = "webgpu:forceCpuNodeNames=n6"
    row = studykit.check(make_dynamic_model(case), case.inputs, provider=provider).verdict()
    assert (row["verdict"], row["on_cpu"]) == ("rounding", "Softsign 'n6'")
    assert "Softsign 'n6'" in row["cause"]
    with Runner([provider]) as runner:  # a generated case must run every node on the provider
        outcome = runner.providers[0].run(case)
    assert outcome.status == "unsupported"
    assert "Softsign 'n6'" in outcome.message


def test_a_model_whose_arithmetic_is_all_on_the_cpu_is_unsupported():
    require_providers("webgpu")
    case = make_dynamic_reshape_case(has_node_names=True)
    row = studykit.check(make_dynamic_model(case), case.inputs, provider="webgpu:forceCpuNodeNames=n5").verdict()
    assert row["verdict"] == "unsupported"
    assert "Mul 'n5'" in row["cause"]
