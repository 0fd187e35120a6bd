"""Layer-by-layer checks of a model, with float16 block lists and study export."""

import json
import tomllib

import kernels
import numpy as np
import onnx
import onnx.reference
import pytest
from onnx import helper
from support import build_model, draw_normal, run_cli, run_cli_json, skip_or_fail

import studykit
from benchmarks.speed import download_minilm
from studykit import InputError
from studykit.case import Case, Node


def build_residual_network():
    """Return (a residual network of four blocks, its inputs)."""
    nodes = [("Conv", ["x", "stem"], ["r0"], {"pads": [1] * 4})]
    constants = {"stem": draw_normal(16, 3, 3, 3) / 5}
    previous_output = "r0"
    for i in range(1, 5):
        constants |= {
            f"w{i}": draw_normal(16, 16, 3, 3, seed=i) / 12,
            f"v{i}": 1 + draw_normal(16, seed=i) ** 2,
            f"p{i}": draw_normal(16, seed=9 + i),
        }
        nodes += [
            ("Conv", [previous_output, f"w{i}"], [f"c{i}"], {"pads": [1] * 4}),
            ("BatchNormalization", [f"c{i}", f"v{i}", f"p{i}", f"p{i}", f"v{i}"], [f"b{i}"], {}),
            ("Add", [f"b{i}", previous_output], [f"a{i}"], {}),
            ("Relu", [f"a{i}"], [previous_output := f"r{i}"], {}),
        ]
    nodes += [
        ("MaxPool", [previous_output], ["m"], {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("GlobalAveragePool", ["m"], ["g"], {}),
        ("Flatten", ["g"], ["f"], {}),
        ("Gemm", ["f", "head"], ["l"], {}),
        ("Softmax", ["l"], ["s"], {"axis": -1}),
        ("Log", ["s"], ["t"], {}),
        ("Mul", ["t", "s"], ["y"], {}),
    ]
    inputs = {"x": draw_normal(4, 3, 16, 16)}
    return build_model(nodes, inputs, constants | {"head": draw_normal(16, 10) / 40}), inputs


def test_a_convolutional_network_is_clean():
    model, inputs = build_residual_network()
    results = studykit.check(model, inputs, layers=True)
    assert len(results.select(graph="as written")) == len(model.graph.node)
    assert results.clean
    assert 1e-8 < results.frame.drift.max() < 1e-5
    assert len(repr(results).splitlines()) <= 30


def test_an_injected_fault_ranks_first_and_later_nodes_are_rounding():
    results = studykit.check(*build_residual_network(), provider=kernels.run_with_wrong_softmax_axis, layers=True)
    first, *other_rows, final = results.records()
    assert (first["case"], first["verdict"], final["verdict"]) == ("Softmax_s", "wrong", "wrong")
    assert {row["verdict"] for row in other_rows} == {"rounding"}
    assert "First flagged node: Softmax_s" in repr(results)
    assert results.case("Softmax_s").inputs["l"].shape == (4, 10)
    assert results.verdict("Mul_y")["drift"] > 0.01 > results.verdict("Gemm_l")["drift"]


@pytest.mark.extended
@pytest.mark.slow
def test_no_minilm_layer_is_wrong(tmp_path):
    try:
        model, inputs = download_minilm(tmp_path)
    except OSError as error:
        skip_or_fail(f"cannot download MiniLM: {error}")
    frame = studykit.check(model, inputs, layers=True).frame
    assert (frame.verdict == "rounding").mean() >= 0.95
    assert "wrong" not in set(frame.verdict)
    assert len(frame) > 300


def test_unknown_nodes_do_not_stop_the_rest():
    branch = helper.make_graph(
        [helper.make_node("Neg", ["g"], ["n"])], "b", [], [helper.make_tensor_value_info("n", 1, None)]
    )
    nodes = [
        ("com.microsoft.Inverse", ["x"], ["g"], {}),
        ("If", ["flag"], ["i"], {"then_branch": branch, "else_branch": branch}),
        ("SequenceConstruct", ["i"], ["q"], {}),
        ("SequenceLength", ["q"], ["z"], {}),
        ("Exp", ["i"], ["y"], {}),
    ]
    inputs = {"x": draw_normal(5, 5), "flag": np.array(True)}
    model = build_model(nodes, inputs, {}, ["y", "z"])
    rows = {row["case"]: row for row in studykit.check(model, inputs, layers=True).records()}
    assert [rows[name]["verdict"] for name in ("Inverse_g", "If_i", "Exp_y")] == ["undecided", "rounding", "rounding"]
    assert "com.microsoft.Inverse" in rows["Inverse_g"]["cause"]
    assert len(rows) == 6


def test_float16_replay_gives_a_block_list_that_the_converter_takes(tmp_path):
    from onnxruntime import InferenceSession
    from onnxruntime.transformers.onnx_model import OnnxModel

    nodes = [
        ("Mul", ["x", "big"], ["a"], {}),
        ("Mul", ["a", "a"], ["b"], {}),
        ("Sqrt", ["b"], ["c"], {}),
        ("Div", ["c", "big"], ["y"], {}),
    ]
    nodes += [("Mul", ["x", "tiny"], ["u"], {}), ("Add", ["x", "big"], ["p"], {}), ("Sub", ["p", "big"], ["v"], {})]
    inputs = {"x": draw_normal(64)}
    model = build_model(
        nodes, inputs, {"big": np.array(900, np.float32), "tiny": np.array(1e-7, np.float32)}, ["y", "u", "v"]
    )
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **inputs)
    command = "check m.onnx --inputs in.npz --layers --dtype float16 --block-list b.json"
    rows = run_cli_json(*command.split(), cwd=tmp_path)
    hazards = {row["case"]: row["float16"] for row in rows if row["float16"]}
    assert hazards == {"Mul_b": "overflow", "Sqrt_c": "overflow", "Mul_u": "underflow", "Sub_v": "accuracy"}
    converted, blocked = OnnxModel(model), json.loads((tmp_path / "b.json").read_text())
    converted.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=blocked)
    converted.remove_cascaded_cast_nodes()  # between two blocked nodes, the converter casts to float16 and back
    session = InferenceSession(converted.model.SerializeToString())
    assert session.run(None, inputs)[0] == pytest.approx(np.abs(inputs["x"]), rel=0.01)


def test_layers_support_symbolic_axes_input_sets_and_study_export(tmp_path):
    model, inputs = build_residual_network()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    process = run_cli("check", "m.onnx", "--layers", "--study", "study.toml", cwd=tmp_path)
    assert process.returncode == 0
    assert "generated" in process.stdout
    two_set_results = studykit.check(tmp_path / "m.onnx", [inputs, {"x": inputs["x"][:2]}], layers=True)
    assert set(two_set_results.values("dataset")) == {"0", "1"}
    assert len(two_set_results.tolerances())
    results = studykit.run(tmp_path / "study.toml")
    assert {"Conv", "BatchNormalization", "MaxPool", "Gemm"} <= set(results.values("op"))
    assert results.clean


def test_a_mask_does_not_dominate_the_input_range_of_a_softmax():
    inputs = {"x": draw_normal(8, 16), "mask": np.float32((np.arange(16) > 9) * -1e9)}
    model = build_model([("Add", ["x", "mask"], ["m"], {}), ("Softmax", ["m"], ["y"], {})], inputs, {})
    (grid,) = tomllib.loads(studykit.check(model, inputs, layers=True).study())["op"]["Softmax"]
    assert float(grid["domains"][0].rstrip(")").split(",")[1]) == pytest.approx(1, abs=0.3)


def test_layer_summaries_lead_with_what_was_judged():
    inputs = {"x": draw_normal(3, 3)}
    model = build_model([("com.microsoft.Inverse", ["x"], ["d"], {}), ("Abs", ["d"], ["y"], {})], inputs, {})
    results = studykit.check(model, inputs, layers=True)
    assert repr(results).startswith("Judged 1 of 2 nodes: none flagged. Not judged: 1")


def test_a_block_list_holds_untested_nodes_and_refuses_unnamed_ones():
    def run_without_float16(model, inputs):
        """Run correctly, but report float16 inputs as unsupported."""
        if any(x.dtype == "float16" for x in inputs.values()):
            raise NotImplementedError
        return kernels.run_correct(model, inputs)

    inputs = {"x": draw_normal(8) * 900}
    model = build_model([("Mul", ["x", "x"], ["s"], {}), ("Neg", ["x"], ["y"], {})], inputs, {}, ["s", "y"])
    options = {"layers": True, "dtype": "float16"}
    assert studykit.check(model, inputs, **options).block_list() == ["Mul_s"]
    assert studykit.check(model, inputs, provider=run_without_float16, **options).block_list() == ["Mul_s", "Neg_y"]
    model.graph.node[0].name = ""
    with pytest.raises(InputError, match="without a name"):
        studykit.check(model, inputs, **options).block_list()
    float16_inputs = {"x": draw_normal(8, dtype="float16")}
    with pytest.raises(InputError, match="no node computes in float32"):
        studykit.check(build_model([("Neg", ["x"], ["y"], {})], float16_inputs, {}), float16_inputs, **options)


def test_unsorted_nodes_are_judged():
    inputs = {"x": draw_normal(8)}
    model = build_model([("Exp", ["x"], ["e"], {}), ("Neg", ["e"], ["n"], {}), ("Abs", ["n"], ["y"], {})], inputs, {})
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes[::-1])
    results = studykit.check(model, inputs, layers=True)
    assert len(results) == 4
    assert results.clean


@pytest.mark.parametrize("layers", [False, True])
def test_an_empty_cache_does_not_fail_a_model(layers):
    nodes = [Node("Neg", ["past"], ["negated"]), Node("Concat", ["negated", "x"], ["y"], {"axis": 0})]
    case = Case("cache", nodes, {"past": draw_normal(0, 4), "x": draw_normal(2, 4)}, ["y", "negated"])
    assert studykit.check(case.to_model(), case.inputs, layers=layers).clean


def test_the_layers_headline_names_a_wrong_final_output():
    def compute_with_faulty_fusion(model, inputs):
        (y,) = onnx.reference.ReferenceEvaluator(model).run(None, inputs)
        return y * (2 if len(model.graph.node) > 1 else 1)

    case = Case("fused", [Node("Abs", ["x"], ["size"]), Node("Neg", ["size"], ["y"])], {"x": draw_normal(64)}, ["y"])
    results = studykit.check(case.to_model(), case.inputs, provider=compute_with_faulty_fusion, layers=True)
    assert results.headline() == "The final output's verdict is wrong. Judged 2 of 2 nodes: each passes alone."
