"""`check` on test-data directories and array files, valid and invalid."""

from functools import partial

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import draw_normal, make_single_node_case, run_cli, run_cli_json, save_case_directory

import studykit
from studykit import InputError
from studykit.case import Case, Node

A, B = draw_normal(8, 40), draw_normal(40, 8)
CASE = make_single_node_case("MatMul", A, B)


@pytest.fixture
def case_directory(tmp_path):
    return save_case_directory(tmp_path / "cases" / "product", CASE, A @ B)


def test_case_directories_are_judged_and_set_the_exit_status(case_directory):
    (row,) = run_cli_json("check", case_directory, expected_status=0)
    assert (row["case"], row["op"], row["provider"], row["verdict"]) == ("product", "MatMul", "cpu", "rounding")
    save_case_directory(case_directory.with_name("short"), CASE, A[:, :-1] @ B[:-1])
    options = "--provider", "recorded", "--save", case_directory.parent.parent / "saved"
    rows = run_cli_json("check", case_directory.parent, *options, expected_status=1)
    assert [(row["case"], row["verdict"]) for row in rows] == [("product", "rounding"), ("short", "wrong")]
    assert (case_directory.parent.parent / "saved" / "1_short" / "reproduce.py").is_file()


def test_a_model_with_npz_files_is_judged(case_directory, tmp_path):
    np.savez(tmp_path / "in.npz", x1=B, x0=A)
    np.savez(tmp_path / "out.npz", (A.astype(np.float16) @ B.astype(np.float16)).astype(np.float32))
    command = "check", case_directory / "model.onnx", "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"
    rows = run_cli_json(*command, expected_status=1)
    assert [(row["provider"], row["verdict"]) for row in rows] == [("recorded", "inaccurate")]
    assert run_cli_json(*command, "--precision", "float16", expected_status=0)[0]["verdict"] == "rounding"


def test_narrow_types_reach_the_provider_intact(tmp_path):
    packed = np.arange(-8, 7).astype(ml_dtypes.int4)
    case = make_single_node_case("DequantizeLinear", packed, np.float32(0.5))
    assert studykit.check(case.to_model(), case.inputs).clean
    case = make_single_node_case("Sign", draw_normal(9).astype(ml_dtypes.bfloat16))
    np.savez(tmp_path / "in.npz", **case.inputs)
    assert studykit.check(case.to_model(), tmp_path / "in.npz").clean


def truncate_file(path):
    """Remove the second half of the file `path`."""
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def overwrite_tensor(path, array):
    """Save `array` as the ONNX tensor file `path`."""
    onnx.save_tensor(onnx.numpy_helper.from_array(array), path)


@pytest.mark.parametrize(
    "file, corrupt_file, expected_text",
    [
        ("model.onnx", truncate_file, "truncated"),
        ("model.onnx", lambda path: path.write_bytes(b""), "truncated"),
        ("test_data_set_0/input_1.pb", truncate_file, "truncated"),
        ("test_data_set_0/input_1.pb", lambda path: path.unlink(), "'x1' is missing"),
        (
            "test_data_set_0/input_0.pb",
            partial(overwrite_tensor, array=A[:3]),
            r"shape \[3, 40\], but the model needs \[8, 40\]",
        ),
        (
            "test_data_set_0/input_0.pb",
            partial(overwrite_tensor, array=A.astype(complex)),
            "dtype complex128, but the model declares float32",
        ),
        ("test_data_set_0/output_0.pb", lambda path: path.unlink(), "'y' is missing"),
    ],
)
def test_bad_files_are_named_with_the_cause(case_directory, file, corrupt_file, expected_text):
    corrupt_file(case_directory / file)
    with pytest.raises(InputError, match=expected_text) as caught:
        studykit.check(case_directory, provider="recorded")
    assert str(case_directory / file) in str(caught.value)


def test_bad_input_exits_2(case_directory):
    truncate_file(case_directory / "model.onnx")
    process = run_cli("check", case_directory, "--json")
    assert (process.returncode, process.stdout) == (2, "")
    assert "model.onnx" in process.stderr


def test_pickles_are_never_loaded(case_directory, tmp_path):
    np.savez(tmp_path / "in.npz", x0=np.array([{}], object), x1=B)
    with pytest.raises(InputError, match="Python objects"):
        studykit.check(case_directory / "model.onnx", tmp_path / "in.npz")


def test_external_data_outside_the_model_directory_is_rejected(tmp_path):
    (model_directory := tmp_path / "inner").mkdir()
    model = Case("m", CASE.nodes, {"x0": A}, ["y"], {"x1": B}).to_model()
    onnx.save(model, model_directory / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert studykit.check(model_directory / "m.onnx", {"x0": A}).clean
    (model_directory / "weights.bin").rename(tmp_path / "weights.bin")
    (model_directory / "link.bin").symlink_to(tmp_path / "weights.bin")
    for location in ("../weights.bin", str(tmp_path / "weights.bin"), "link.bin"):
        model.graph.initializer[0].external_data[0].value = location
        (model_directory / "m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(InputError, match="outside the model's directory"):
            studykit.check(model_directory / "m.onnx", {"x0": A})


@pytest.mark.parametrize("op, leading_inputs", [("ConstantOfShape", []), ("Expand", ["x"]), ("Tile", ["x"])])
def test_a_huge_tensor_is_rejected_before_allocation(op, leading_inputs):
    case = Case(
        "m",
        [Node(op, [*leading_inputs, "shape"], ["y"])],
        {"x": draw_normal(1, 1), "shape": np.array([2**20, 2**20])},
        ["y"],
    )
    with pytest.raises(InputError, match="over the limit"):
        studykit.check(case.to_model(), case.inputs, {"y": draw_normal(1)})
