"""Fitted tolerances: validity on held-out tensors, tightness, grouping and evidence."""

import json
import re

import numpy as np
import pytest
from reference_kernels import compute_softmax, emulate_tensor_core, round_significand
from support import draw_positive, make_single_node_case

import studykit
from studykit import InputError, Study, Tolerances
from studykit.providers import make_provider
from studykit.tolerances.tolerance import compute_failure_rate_bound


def compute_batch_norm(x, *parameters):
    """Return the batch normalization of `x`; `parameters` are the scale, bias, mean and variance."""
    scale, bias, mean, variance = (p[:, None, None] for p in parameters)
    return (x - mean) / np.sqrt(variance + float(np.float32(1e-5))) * scale + bias


HELD_OUT_PROBLEMS = [
    ("MatMul", [[32, 256], [256, 32]], (-1, 1), np.matmul),
    ("MatMul", [[4, 2000], [2000, 4]], (0, 1), np.matmul),
    ("Softmax", [[8, 100]], (-6, 6), compute_softmax),
    ("BatchNormalization", [[2, 8, 6, 6], *[[8]] * 4], (0.5, 2), compute_batch_norm),
    ("BatchNormalization", [[2, 3, 2, 2], *[[3]] * 4], (-100, 100), compute_batch_norm),
    ("Exp", [[1000]], (-5, 5), np.exp),
    ("Tanh", [[1000]], (-4, 4), np.tanh),
]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("op, shapes, bounds, reference", HELD_OUT_PROBLEMS)
def test_tolerances_hold_on_new_tensors_and_are_tight(op, shapes, bounds, reference, dtype, tmp_path):
    study = Study(dtypes=dtype, providers="cpu", op={op: {"shapes": [shapes], "domains": f"uniform{bounds}"}})
    studykit.run(study).tolerances().export(tmp_path / "t.json")
    rows = json.loads((tmp_path / "t.json").read_text())
    rows = [row for row in rows if row["algorithm"] == "usual"]
    assert [row["provider"] for row in rows] == ["any", "cpu"]
    rng = np.random.default_rng(99)
    cpu = make_provider("cpu")
    error_ratios = []
    distances = []
    for _ in range(300):
        inputs = [rng.uniform(*bounds, shape).astype(dtype) for shape in shapes]
        inputs[4:] = map(np.abs, inputs[4:])
        (actual,) = cpu.run(make_single_node_case(op, *inputs)).outputs
        expected = reference(*(x.astype(float) for x in inputs)).astype(dtype)
        error = np.abs(actual.astype(float) - expected)
        magnitude = np.abs(expected.astype(float))
        error_ratios.append([np.max(error / (row["atol"] + row["rtol"] * magnitude)) for row in rows])
        distances.append(studykit.ulp_distance(actual, expected).max())
    cpu.close()
    for row, row_ratios in zip(rows, np.transpose(error_ratios), strict=True):
        assert np.sum(row_ratios > 1) <= 3
        assert row["ulp"] is None or np.sum(np.array(distances) > row["ulp"]) <= 3
    assert np.max(error_ratios, 0)[1] >= 1 / 8 or rows[1]["rtol"] <= 2 * np.finfo(dtype).eps
    cancels = op == "BatchNormalization" or (op == "MatMul" and bounds[0] < 0)
    assert (rows[1]["ulp"] is None) == cancels


def test_rows_include_their_evidence(small_results):
    table = small_results.tolerances()
    row = table.row("BatchNormalization", "float32", "cpu", "uniform(-100,100)")
    assert row["vs_wpt"].startswith("too tight (6 ULP)")
    assert row["vs_onnx"].startswith("too loose")
    assert "axis" in row["caught"]
    assert "truncation" in row["missed"]
    assert "No tolerance separates" in row["note"]
    assert row["held_out"] == 4
    assert row["atol"] <= row["bound_atol"]
    assert len([float.fromhex(text) for text in re.findall(r"-?0x[\w.+-]+", row["worst_input"])]) == 7
    assert "K^" in table.row("MatMul", "float32", "cpu", "uniform(0, 1)", 256)["law"]
    assert table.row("Exp", "float16", "cpu", "all")["exhaustive"]


def test_a_flagged_result_never_widens_a_tolerance(small_results):
    for provider in ("cpu", "any"):
        row = small_results.tolerances().row("Sigmoid", "float32", provider, "uniform(-20, 20)")
        assert row["failing"] == "cpu"
        assert "cpu is flagged on 4 of 4" in row["note"]
        assert "fails this tolerance" in row["note"]
        assert row["atol"] < 1e-12
        assert row["rtol"] < 1e-5


def test_every_tolerance_admits_what_it_was_fitted_on(small_results):
    for group in small_results.tolerances().groups:
        error_ratios = group.correct_tensors.compute_error_ratios(group.tolerance)
        assert error_ratios.max(initial=0) <= 1, (group.op, group.dtype, group.domain)
        assert group.tolerance.ulp is None or group.correct_tensors.max_distances.max(initial=0) <= group.tolerance.ulp


def test_upper_confidence_bounds_match_known_values():
    assert compute_failure_rate_bound(0, 300) == pytest.approx(0.00994, abs=1e-5)
    assert compute_failure_rate_bound(3, 100) == pytest.approx(0.0757, abs=1e-4)


def test_portable_rows_are_grouped_by_arithmetic_model_and_length():
    providers = "cpu,emulated:precision=native"
    table = studykit.run(Study(ops="MatMul,Softmax", dtypes="float16", providers=providers, draws=2)).tolerances()
    lines = [line for line in table.overview() if line["op"] == "MatMul"]
    assert [(line["size"], line["precision"]) for line in lines] == [(f"K <= {k}", "float32") for k in (16, 256, 4096)]
    assert lines[-1]["atol"] < 0.005
    assert lines[-1]["beside"].startswith('algorithm="split sums": atol')
    assert "; float16 inside: atol" in lines[-1]["beside"]
    row_filter = {"domain": "uniform(-1, 1)", "length": 300}
    assert table.row("MatMul", "float16", **row_filter, precision="float16")["atol"] > 100 * lines[-1]["atol"]
    assert table.select(op="Softmax", length=300).overview()[0]["size"] == "257 <= K <= 2048"


def test_there_is_no_tolerance_if_zeros_would_pass_or_no_element_was_measured(tmp_path):
    grids = {"ReduceProd": {"shapes": [[[4, 11008]]], "attributes": {"axes": [1]}}, "Exp": {"shapes": [[[0]]]}}
    study = Study(
        dtypes="float16",
        providers="cpu",
        draws=1,
        op={k: v | {"domains": "uniform(0.1, 0.2)"} for k, v in grids.items()},
    )
    table = studykit.run(study).tolerances()
    assert {(row["op"], row["atol"], row["vs_onnx"], row["no_limit"][:10]) for row in table.rows} == {
        ("ReduceProd", None, "", "no expecte"),
        ("Exp", None, "", "no element"),
    }
    table.export(tmp_path / "t.csv")
    loaded_rows = Tolerances.load(tmp_path / "t.csv").rows
    assert [row["no_limit"] for row in loaded_rows] == [row["no_limit"] for row in table.rows]
    assert "none, because" in table.render("markdown", detail=True)[0]
    with pytest.raises(InputError, match="nothing to export"):
        table.render("polygraphy")


def test_integer_tolerances_follow_the_correct_error():
    study = Study(ops="QLinearMatMul", dtypes="float16", providers="cpu,emulated:precision=float16", draws=1)
    assert max(line["atol"] for line in studykit.run(study).tolerances().overview()) == 1


def test_truncated_tf32_operands_have_a_row_of_their_own():
    grid = {"shapes": [[[16, 256], [256, 16]]], "domains": ["uniform(0, 1)"]}
    study = studykit.Study(dtypes="float32", providers=["emulated:precision=tf32"], op={"MatMul": grid})
    a, b = draw_positive(16, 256), draw_positive(256, 16)
    truncated_operands = [round_significand(x, 11, np.trunc) for x in (a, b)]
    y = emulate_tensor_core(*truncated_operands, 4, 24).astype(np.float32)
    table = studykit.run(study).tolerances()
    row = table.row("MatMul", "float32", domain="uniform(0, 1)", length=256, algorithm="truncated tf32")
    exact = a.astype(float) @ b
    with pytest.raises(AssertionError, match='it passes with algorithm="truncated tf32"'):
        table.assert_close(y, exact, "MatMul", length=256)
    assert np.all(np.abs(y - exact) <= row["atol"] + row["rtol"] * exact)
    assert row["rtol"] < 0.005


@pytest.fixture(scope="module")
def length_table():
    """The tolerances of a normalized and of a plain sum of positive terms, at three lengths each."""
    grids = {
        "Softmax": {"shapes": [[[8, length]] for length in (16, 256, 2048)], "domains": "uniform(-4, 4)"},
        "MatMul": {"shapes": [[[8, length], [length, 8]] for length in (16, 256, 4096)], "domains": "uniform(0, 1)"},
    }
    return studykit.run(Study(dtypes="float32", providers="cpu", draws=2, op=grids)).tolerances()


def test_rows_claim_adjacent_ranges_of_lengths(length_table):
    sizes = [row["size"] for row in length_table.select(op="Softmax", provider="any", algorithm="usual").rows]
    assert sizes == ["K = 16", "17 <= K <= 256", "257 <= K <= 2048"]
    with pytest.raises(InputError, match="no row covers the length 4; the table has K = 16"):
        length_table.row("Softmax", "float32", length=4)


@pytest.mark.parametrize("length", [17, 257, 700])
def test_a_row_holds_between_its_measured_lengths(length_table, length):
    rng = np.random.default_rng(length)
    x = rng.uniform(-4, 4, (200, length)).astype(np.float32)
    length_table.assert_close(compute_softmax(x), compute_softmax(x.astype(float)), "Softmax", length=length)
    terms = rng.random((4000, length), np.float32)
    sequential_sums = np.cumsum(terms, -1)[:, -1]
    length_table.assert_close(sequential_sums, terms.astype(float).sum(-1), "MatMul", length=length)


def test_longest_keeps_every_op(length_table):
    assert [(row["op"], row["max_length"]) for row in length_table.longest().rows] == [
        ("MatMul", 4096),
        ("Softmax", 2048),
    ]


def test_no_leading_row_on_ordinary_inputs_passes_a_scaled_output(small_results):
    table = small_results.tolerances()
    for line in table.overview():
        row = table.row(line["op"], line["dtype"], domain=line["domain"], length=line["max_length"])
        assert "5% scale" in row["caught"]
        assert row["rms"] < 0.001
