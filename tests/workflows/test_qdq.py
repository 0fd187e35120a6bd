"""The comparison of quantized models with their float and exact results."""

import kernels
import numpy as np
import onnx
import pytest
from int8_saturation import is_cpu_saturating
from support import draw_normal, require_providers, run_cli_json

import studykit
from studykit import InputError
from studykit.case import Case, Node
from studykit.formats import DTYPES
from studykit.generators.qdq import quantize_case


@pytest.mark.slow
@pytest.mark.extended
def test_qnn_runs_a_dozen_ops():
    require_providers("qnn")
    rows = run_cli_json("qdq", "--provider", "qnn", "--draws", 1)
    executed_rows = [row for row in rows if row["excess"] is not None]
    assert len({row["op"] for row in executed_rows}) >= 12
    assert {"Add", "Mul", "Abs", "Ceil", "Cos", "ReduceProd"} <= {row["op"] for row in rows}
    assert all(row["passed"] == (row["excess"] <= 0.004) and row["sqnr_db"] > 10 for row in executed_rows)


def test_a_provider_a_few_steps_off_fails_and_cpu_passes():
    uses_signed_weights = not is_cpu_saturating()  # weights per channel are int8
    quantized_dtypes = "uint8,int8" if uses_signed_weights else "uint8"
    results = studykit.qdq(
        "Add,Cos,Conv",
        [kernels.run_with_three_step_offset, "cpu"],
        quantized_dtypes,
        per_channel=uses_signed_weights,
        draws=2,
    )
    faulty, cpu = (results.select(provider=name).frame for name in results.values("provider"))
    assert not faulty.passed.any()
    assert set(faulty.verdict) == {"wrong"}
    assert faulty.steps.between(3, 4).all()
    assert faulty.excess.to_numpy() == pytest.approx(3 / 255, rel=0.1)
    assert faulty.kernel_error.to_numpy() == pytest.approx(3, rel=0.05)
    assert cpu.passed.all()
    assert set(cpu.verdict) == {"rounding"}
    assert (cpu.sqnr_db > faulty.sqnr_db.to_numpy() + 6).all()
    table = results.tolerances()
    assert {row["qdq_tolerance"] for row in table.rows} == {0.004}  # a flagged result widens nothing
    assert all(row["atol"] >= cpu.scale.min() for row in table.rows)
    assert "4 steps off" in table.rows[0]["qdq_caught"]
    assert "QDQTolerance(0.004f)" in table.render("qdq")[0]


def test_a_three_step_uint16_error_passes_onnxruntimes_rule_but_is_wrong():
    """In 16 bits, three steps are far inside 0.4% of the range."""
    frame = studykit.qdq("Add", kernels.run_with_three_step_offset, "uint16", draws=1).frame
    assert frame.passed.all()
    assert set(frame.verdict) == {"wrong"}


def test_a_users_float_and_qdq_models_are_compared(tmp_path):
    float_case = Case(
        "m", [Node("MatMul", ["x", "w"], ["y"])], {"x": draw_normal(8, 32)}, ["y"], {"w": draw_normal(32, 8)}
    )
    onnx.save(float_case.to_model(), tmp_path / "float.onnx")
    onnx.save(quantize_case(float_case, np.dtype(np.uint8), not is_cpu_saturating()).to_model(), tmp_path / "qdq.onnx")
    np.savez(tmp_path / "in.npz", **float_case.inputs)
    (row,) = run_cli_json("qdq", "float.onnx", "qdq.onnx", "--inputs", "in.npz", cwd=tmp_path, expected_status=0)
    assert row["passed"]
    assert 30 < row["sqnr_db"] < 50
    with pytest.raises(InputError, match="not from a DequantizeLinear"):
        studykit.qdq(models=[tmp_path / "float.onnx"] * 2)


def test_a_float8_output_has_no_range_for_the_rule(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    inputs = {"x": draw_normal(8)}
    scales = {"s": np.array(0.1, np.float32), "z": np.zeros((), DTYPES["float8_e4m3fn"])}
    nodes = [Node("QuantizeLinear", ["x", "s", "z"], ["q"]), Node("DequantizeLinear", ["q", "s", "z"], ["y"])]
    onnx.save(Case("m", [Node("Identity", ["x"], ["y"])], inputs, ["y"]).to_model(), tmp_path / "float.onnx")
    onnx.save(Case("m", nodes, inputs, ["y"], scales).to_model(), tmp_path / "qdq.onnx")
    with pytest.raises(InputError, match="quantized to float8_e4m3fn"):
        studykit.qdq(models=["~/float.onnx", "~/qdq.onnx"], inputs=[inputs])
