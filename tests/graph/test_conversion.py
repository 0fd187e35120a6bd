"""With `original`, only a change of type counts as conversion error."""

import numpy as np
import onnx
import pytest
from support import SHARED_DIRECTORY, draw_normal, needs_shared, run_cli

import studykit
from studykit.case import Case, Node, to_onnx_type

INPUTS = {"x": draw_normal(16, 32).astype(np.float16).astype(np.float32)}


def build_mlp(layer_count, dtype=np.float32, approximate="none", weight_prefix="weights", weight_factor=1.0):
    """Return a model of `layer_count` MatMul and Gelu layers computed in `dtype`, with float32 input and output."""
    nodes = [Node("Cast", ["x"], ["hidden0"], {"to": to_onnx_type(np.dtype(dtype))})]
    constants = {}
    for layer in range(layer_count):
        name = f"{weight_prefix}{layer}"
        constants[name] = (draw_normal(32, 32, seed=layer) * weight_factor / 4).astype(dtype)
        nodes.append(Node("MatMul", [f"hidden{layer}", name], [f"product{layer}"]))
        nodes.append(Node("Gelu", [f"product{layer}"], [f"hidden{layer + 1}"], {"approximate": approximate}))
    nodes.append(Node("Cast", [f"hidden{layer_count}"], ["y"], {"to": onnx.TensorProto.FLOAT}))
    return Case("mlp", nodes, INPUTS, ["y"], constants).to_model()


@pytest.fixture(params=[1, 9], ids=["shallow", "deep"])
def layer_count(request):
    return request.param


def check_against_original(layer_count, **options):
    """Check the MLP built with `options` against the default float32 one as its original."""
    return studykit.check(build_mlp(layer_count, **options), INPUTS, original=build_mlp(layer_count))


@pytest.mark.parametrize("options", [{}, {"dtype": np.float16}, {"dtype": np.float16, "weight_prefix": "w"}], ids=str)
def test_a_change_of_type_is_conversion_error(layer_count, options):
    results = check_against_original(layer_count, **options)
    assert results.clean
    assert results.verdict()["atol"] is not None


@pytest.mark.parametrize(
    "options",
    [
        {"approximate": "tanh"},
        {"approximate": "tanh", "dtype": np.float16},
        {"dtype": np.float16, "weight_factor": 1.02},
    ],
    ids=str,
)
def test_any_other_change_fails_and_gets_no_tolerance(layer_count, options):
    results = check_against_original(layer_count, **options)
    assert not results.clean
    assert results.verdict()["atol"] is None


def test_one_edited_element_of_a_converted_weight_fails(layer_count):
    converted = build_mlp(layer_count, np.float16)
    weights = onnx.numpy_helper.to_array(converted.graph.initializer[-1]).copy()
    weights[3, 5] += np.float16(0.005)
    converted.graph.initializer[-1].raw_data = weights.tobytes()
    assert not studykit.check(converted, INPUTS, original=build_mlp(layer_count)).clean


def test_the_command_names_the_difference(tmp_path):
    onnx.save(build_mlp(1, approximate="tanh"), tmp_path / "new.onnx")
    onnx.save(build_mlp(1), tmp_path / "old.onnx")
    process = run_cli("check", "new.onnx", "--original", "old.onnx", cwd=tmp_path)
    assert process.returncode == 1
    assert process.stdout.startswith("The converted model does not compute what the original does.")
    assert "tanh" in process.stdout


@needs_shared
def test_quantization_error_is_reported_as_unjudged():
    cases = SHARED_DIRECTORY / "open_cases"
    results = studykit.check(cases / "qdq_bias_int32", original=cases / "qdq_bias_int32_original")
    assert results.clean
    assert "was not judged" in results.headline()
