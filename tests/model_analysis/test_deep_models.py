"""Verdicts, tolerances and error attribution for graphs that are too deep for a propagated bound."""

import numpy as np
import onnx
import onnx.reference
import pytest
from kernels import run_correct
from support import SHARED_DIRECTORY, build_model, draw_normal, needs_shared, run_cli

import studykit
from studykit.results import schema

WIDTH = 64


def build_network(head=(), outputs=("y",), dtype=np.float32, gain=1.0, **weights):
    """Return (a model of six residual blocks whose result `h` feeds the nodes `head`, its inputs)."""
    nodes, constants, previous_output = [], {"gain": np.full(WIDTH, gain)}, "x"
    for i in range(6):
        constants |= {f"w{i}": draw_normal(WIDTH, WIDTH, seed=i) / 8}
        nodes += [
            ("MatMul", [previous_output, f"w{i}"], [f"m{i}"], {}),
            ("Tanh", [f"m{i}"], [f"t{i}"], {}),
            ("Add", [f"t{i}", previous_output], [f"a{i}"], {}),
            ("LayerNormalization", [f"a{i}", "gain"], [previous_output := f"n{i}" if i < 5 else "h"], {}),
        ]
    constants = {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in (constants | weights).items()}
    inputs = {"x": draw_normal(32, WIDTH).astype(dtype)}
    return build_model([*nodes, *(head or [("Identity", ["h"], ["y"], {})])], inputs, constants, outputs), inputs


def check_output(model, inputs, y):
    """Return the result row for the recorded output `y` of `model`."""
    return studykit.check(model, inputs, {"y": y}).verdict()


@pytest.mark.parametrize("dtype, noise", [(np.float32, 3e-4), (np.float16, 0.05)])
def test_faults_in_a_deep_models_output_are_flagged(dtype, noise):
    model, inputs = build_network(dtype=dtype)
    (y,) = run_correct(model, inputs)
    assert check_output(model, inputs, y)["verdict"] == "rounding"
    for faulty, expected_text in (
        (y[:, ::-1], "reversed"),
        (-y, "multiplied by -1"),
        (np.roll(y, 1, 0), "another order"),
    ):
        row = check_output(model, inputs, faulty)
        assert row["verdict"] == "wrong"
        assert expected_text in row["cause"]
    noisy = (y + noise * draw_normal(*y.shape, seed=9)).astype(dtype)
    assert check_output(model, inputs, noisy)["verdict"] in ("wrong", "inaccurate")


def test_the_suggested_assertion_passes_every_set_and_a_fault_does_not_widen_it():
    model, _ = build_network()
    input_sets = [{"x": draw_normal(32, WIDTH, seed=seed)} for seed in range(4)]
    rows = studykit.check(model, input_sets).records()
    assert [(row["dataset"], row["output"], row["input_sets"]) for row in rows] == [(str(i), "y", 4) for i in range(4)]
    float64_model, _ = build_network(
        dtype=np.float64, **{f"w{i}": draw_normal(WIDTH, WIDTH, seed=i) / 8 for i in range(6)}
    )
    for inputs in input_sets:
        (y,) = run_correct(model, inputs)
        (exact,) = run_correct(float64_model, {"x": inputs["x"].astype(float)})
        exec(rows[0]["test_line"], {"np": np, "actual": {"y": y}, "expected": {"y": exact}})
        faulty_output = y + 2 * rows[0]["detects"]
        with pytest.raises(AssertionError):
            exec(rows[0]["test_line"], {"np": np, "actual": {"y": faulty_output}, "expected": {"y": exact}})
    assert check_output(model, input_sets[-1], y + 1)["atol"] <= rows[0]["atol"] < 1e-3


def run_network(x, dtype, storage_dtype):
    """Return the output of `build_network` with weights of `dtype`, when each node's result is stored in `storage_dtype`."""
    compute_dtype = np.promote_types(storage_dtype, np.float32)

    def store(values):
        """Return `values` rounded to the storage type, in the type that nodes compute in."""
        return values.astype(storage_dtype).astype(compute_dtype)

    x = store(x)
    for i in range(6):
        total = store(store(np.tanh(store(x @ store((draw_normal(WIDTH, WIDTH, seed=i) / 8).astype(dtype))))) + x)
        x = store((total - total.mean(-1, keepdims=True)) / np.sqrt(total.var(-1, keepdims=True) + np.float32(1e-5)))
    return x.astype(storage_dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_rms_limit_is_near_the_real_error_and_ignores_the_output(dtype):
    model, inputs = build_network(dtype=dtype)
    y = run_network(inputs["x"], dtype, dtype)
    row, faulty_row = check_output(model, inputs, y), check_output(model, inputs, y * dtype(1.02))
    limit_columns = "atol", "rtol", "rms_limit"
    assert [row[name] for name in limit_columns] == [faulty_row[name] for name in limit_columns]
    assert (row["within_tolerance"], faulty_row["within_tolerance"]) == (True, False)
    for seed in range(5):
        x = draw_normal(32, WIDTH, seed=10 + seed).astype(dtype)
        y, exact = run_network(x, dtype, dtype), run_network(x, dtype, np.float64)
        assert 1 < row["rms_limit"] / (np.linalg.norm(y - exact) / np.linalg.norm(exact)) < 4


def test_saturated_scores_keep_a_tight_budget():
    head = [("Mul", ["h", "five"], ["l"], {}), ("Sigmoid", ["l"], ["s"], {}), ("TopK", ["s", "k"], ["y", "i"], {})]
    model, inputs = build_network(head, dtype=np.float16, five=np.array(3.0), k=np.array([4]))
    (y,) = run_correct(model, inputs)
    assert check_output(model, inputs, y)["verdict"] == "rounding"
    assert check_output(model, inputs, y * np.float16(0.97))["verdict"] == "wrong"


def test_a_value_compared_with_itself_is_not_a_tie():
    head = [
        ("ReduceMax", ["h"], ["top"], {"axes": [1]}),
        ("GreaterOrEqual", ["h", "top"], ["best"], {}),
        ("Where", ["best", "h", "zero"], ["y"], {}),
    ]
    model, inputs = build_network(head, zero=np.array(0.0))
    (y,) = run_correct(model, inputs)
    assert [check_output(model, inputs, output)["verdict"] for output in (y, -y)] == ["rounding", "wrong"]


def test_classes_may_differ_only_at_near_ties():
    model, inputs = build_network([("ArgMax", ["h"], ["y"], {"axis": 1})], dtype=np.float16)
    (y,) = run_correct(model, inputs)
    assert [check_output(model, inputs, output)["verdict"] for output in (y, (y + 1) % WIDTH)] == ["rounding", "wrong"]


def test_a_conversion_is_shown_apart_from_the_kernels():
    (original_model, _) = build_network()
    (float16_model, float16_inputs) = build_network(dtype=np.float16)
    results = studykit.check(float16_model, float16_inputs, original=original_model)
    row = results.verdict()
    assert results.clean
    assert 1e-4 < row["conversion_error"] < 1e-2
    assert row["from_exact"] < 1e-2
    (y,) = run_correct(float16_model, float16_inputs)
    (original,) = run_correct(original_model, {"x": float16_inputs["x"].astype(np.float32)})
    assert row["from_original"] == pytest.approx(np.linalg.norm(y - original) / np.linalg.norm(original), rel=0.01)


def test_error_attribution_ranks_the_inaccurate_node_first():
    def run_with_one_float16_node(model, inputs):
        """Run correctly, but round the output of Tanh_t2 to float16."""
        outputs = run_correct(model, inputs)
        is_corrupted = [node.name for node in model.graph.node] == ["Tanh_t2"]
        return [y.astype(np.float16).astype(np.float32) for y in outputs] if is_corrupted else outputs

    results = studykit.check(*build_network(), provider=run_with_one_float16_node, layers=True)
    rows = results.select(graph="as written").records()
    assert rows[0]["case"] == "Tanh_t2"
    assert rows[0]["effect"] > 0.99
    assert sum(row["effect"] for row in rows) == pytest.approx(1)


SQUARING_NODES = [
    ("Mul", ["h", "big"], ["b"], {}),
    ("Mul", ["b", "b"], ["q"], {}),
    ("Sqrt", ["q"], ["r"], {}),
    ("Div", ["r", "big"], ["y"], {}),
]


def test_an_overflow_is_named_where_it_starts():
    results = studykit.check(*build_network(SQUARING_NODES, dtype=np.float16, big=np.array(300.0)), layers=True)
    assert [row["case"] for row in results.records() if row.get("overflow")] == ["Mul_q"]
    assert "starts at Mul_q" in repr(results)


def test_a_target_is_met_with_overflowing_nodes_in_float32(tmp_path):
    model, inputs = build_network(SQUARING_NODES, big=np.array(300.0))
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **inputs)
    command = "check m.onnx --inputs in.npz --layers --dtype float16 --converted mixed.onnx --target"
    assert run_cli(*command.split(), 1e-9, cwd=tmp_path).returncode == 1
    assert not (tmp_path / "mixed.onnx").exists()
    assert run_cli(*command.split(), 0.01, cwd=tmp_path).returncode == 0
    (exact,) = run_correct(model, inputs)
    (y,) = onnx.reference.ReferenceEvaluator(str(tmp_path / "mixed.onnx")).run(None, inputs)
    assert 1e-5 < np.linalg.norm(y - exact) / np.linalg.norm(exact) < 0.01


def test_a_tighter_target_keeps_more_nodes_in_float32():
    float16_provider = "emulated:precision=native"
    results_by_target = [
        studykit.check(*build_network(), provider=float16_provider, layers=True, dtype="float16", target=target)
        for target in (0.1, 1e-3)
    ]
    assert all(results.target_met for results in results_by_target)
    assert len(results_by_target[0].block_list()) == 0 < len(results_by_target[1].block_list()) < 24

    rows = [row | {"verdict": "wrong"} if row["target"] else row for row in results_by_target[0].rows()]
    corrupted = studykit.Results(schema.to_table(rows), kind=results_by_target[0].kind)
    assert "not met, because an output is wrong" in repr(corrupted)
    assert "is met" not in repr(corrupted)


@needs_shared
def test_a_faulty_fusion_is_named():
    cause = studykit.check(SHARED_DIRECTORY / "disputes" / "layernorm_fusion_keepdims0").verdict()["cause"]
    assert "LayerNormFusion" in cause
    assert "ReduceMean" in cause


@pytest.mark.parametrize("layers", [False, True])
def test_a_conversion_that_destroys_the_result_is_not_clean(layers):
    (original_model, _) = build_network()
    (rescaled_model, float16_inputs) = build_network(dtype=np.float16, gain=0.25)
    results = studykit.check(rescaled_model, float16_inputs, original=original_model, layers=layers)
    assert results.values("verdict") == ["rounding"]
    assert not results.clean
    assert results.problems == ["The converted model does not compute what the original does."]
