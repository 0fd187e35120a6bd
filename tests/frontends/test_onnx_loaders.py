"""Common array and model files are read as intended, and never misinterpreted."""

import contextlib
import io

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import draw_normal, make_single_node_case, run_cli_json, save_case_directory

import studykit
from studykit import InputError
from studykit.case import Case, Node
from studykit.formats import DTYPES
from studykit.frontends.onnx import test_data
from studykit.frontends.onnx.model_loader import LoadedModel

A, B = draw_normal(3, 4), draw_normal(3, 4, seed=1)


def build_model(case, **shapes):
    """Return the shape-inferred model of `case`, with the inputs named in `shapes` declared with those shapes."""
    model = case.to_model()
    for value in model.graph.input:
        if value.name in shapes:
            element_type = value.type.tensor_type.elem_type
            value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, element_type, shapes[value.name]))
    return onnx.shape_inference.infer_shapes(model)


def build_identity_model(dtype, shape=(2,)):
    """Return an Identity model whose input has `dtype` and `shape`."""
    return build_model(make_single_node_case("Identity", np.zeros(shape, dtype)))


def load_cases(model, inputs, outputs=()):
    """Return the cases of `model` for the array sources `inputs` and `outputs`."""
    return list(test_data.load_model_cases(LoadedModel.load(model), inputs, outputs))


def write_array(path, array, name=""):
    """Save `array` to `path` as .pb (with the tensor `name`) or .npy, and return `path`."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".pb":
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), path)
    else:
        np.save(path, array)
    return path


def list_verdicts(results):
    """Return the verdict of each row of `results`."""
    return [row["verdict"] for row in results.records()]


SUB_MODEL = build_model(make_single_node_case("Sub", A, B))
NEG_MODEL = build_model(make_single_node_case("Neg", A))


@pytest.mark.parametrize(
    "saved_dtype, declared_dtype",
    [
        ("bfloat16", "float16"),
        ("bfloat16", "int16"),
        ("float8_e4m3fn", "uint8"),
        ("float8_e4m3fn", "bool"),
        ("float8_e4m3fn", "float8_e5m2"),
        ("float8_e4m3fn", "int4"),
        ("float8_e4m3fn", "float4_e2m1fn"),
        ("int4", "int8"),
        ("int4", "int2"),
    ],
)
def test_raw_bits_are_not_reinterpreted_as_another_type(tmp_path, saved_dtype, declared_dtype):
    np.savez(tmp_path / "raw.npz", np.array([1, -1]).astype(DTYPES[saved_dtype]))
    model = build_identity_model(DTYPES[declared_dtype])
    with pytest.raises(InputError, match=f"input 'x0' holds raw.*{declared_dtype}"):
        load_cases(model, [tmp_path / "raw.npz"])
    with pytest.raises(InputError, match=f"output 'y' holds raw.*{declared_dtype}"):
        load_cases(model, [{"x0": np.zeros(2, DTYPES[declared_dtype])}], [tmp_path / "raw.npz"])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4"])
def test_narrow_types_round_trip_through_numpy_files(tmp_path, name):
    array = np.array([1, -2]).astype(DTYPES[name])
    np.savez(tmp_path / "in.npz", x0=array)
    for case in load_cases(
        build_identity_model(array.dtype), [tmp_path / "in.npz", write_array(tmp_path / "in.npy", array)]
    ):
        assert case.inputs["x0"].dtype == array.dtype
        assert case.inputs["x0"].astype(float).tolist() == [1, -2]


@pytest.mark.parametrize(
    "array, declared_dtype, expected_text",
    [
        (np.array([1e300, 0]), np.float32, "range is too small"),
        (np.array([100.0, 0]), ml_dtypes.float4_e2m1fn, "range is too small"),
        (np.array([2**31, 0]), np.int32, "exactly"),
        (np.array([-1, 0]), np.uint64, "exactly"),
        (np.array([2**53 + 1, 0]), np.float64, "exactly"),
        (np.array([0.5, 0]), np.int64, "exactly"),
        (np.array([np.nan, 0]), np.int64, "exactly"),
        (np.array([2, 0]), np.bool_, "exactly"),
        (np.array([8, 0]), ml_dtypes.int4, "exactly"),
        (np.array([0x3F80, 0], np.uint16), ml_dtypes.bfloat16, "bits or values"),
        (np.array([0x3C00, 0], np.int16), np.float16, "bits or values"),
        (np.array(["a", "b"]), np.float32, "declares float32"),
    ],
)
def test_no_input_is_converted_with_a_silent_loss(array, declared_dtype, expected_text):
    with pytest.raises(InputError, match=expected_text):
        load_cases(build_identity_model(declared_dtype), [{"x0": array}])


@given(st.sampled_from(sorted(DTYPES)), st.sampled_from(sorted(DTYPES)), st.integers(-300, 70000))
def test_an_output_keeps_its_value_or_is_rejected(saved_dtype, declared_dtype, number):
    with np.errstate(all="ignore"):
        array = np.array([number, 1.0]).astype(DTYPES[saved_dtype])
    with contextlib.suppress(InputError, ValueError):  # ONNX lacks some of these types
        (case,) = load_cases(
            build_identity_model(DTYPES[declared_dtype]), [{"x0": np.ones(2, DTYPES[declared_dtype])}], [{"y": array}]
        )
        assert case.recorded_outputs[0].dtype == DTYPES[declared_dtype]
        np.testing.assert_array_equal(case.recorded_outputs[0].astype(float), array.astype(float))


def test_conversions_are_noted():
    x_float64 = draw_normal(3, 4, dtype=np.float64)
    results = studykit.check(NEG_MODEL, {"x0": x_float64}, {"y": -x_float64.astype(np.float32).astype(">f8")})
    assert list_verdicts(results) == ["rounding"]
    assert results.notes == [
        "model: the input 'x0' was rounded from float64 to float32.",
        "model: the output 'y' was converted exactly from float64 to float32.",
    ]
    with pytest.raises(InputError, match=r"output 'y'.*exactly"):
        studykit.check(NEG_MODEL, {"x0": x_float64}, {"y": -x_float64})
    (case,) = load_cases(build_identity_model(np.int64), [{"x0": np.int32([7, -1])}])
    assert case.inputs["x0"].dtype == np.int64
    assert case.inputs["x0"].tolist() == [7, -1]


@pytest.mark.parametrize("shape", [[3, 4], ["n", "m"], None])
def test_a_flat_dump_gets_the_shape_of_the_output(shape):
    model = build_model(make_single_node_case("Neg", A), x0=shape)
    results = studykit.check(model, {"x0": A}, {"y": -A.ravel()})
    assert list_verdicts(results) == ["rounding"]
    assert "shape [3, 4]" in results.notes[0]
    for other in (-A.T, -A.reshape(4, 3), -A.T.ravel(), -A.ravel()[1:], -A[np.newaxis]):
        assert list_verdicts(studykit.check(model, {"x0": A}, {"y": other})) == ["wrong"]


def test_a_computed_output_shape_is_restored_by_the_oracle():
    nodes = [Node("Abs", ["shape"], ["positive"]), Node("Reshape", ["x", "positive"], ["y"])]
    case = Case("m", nodes, {"x": A, "shape": np.array([-2, -6])}, ["y"])
    (loaded_case,) = load_cases(case.to_model(), [case.inputs], [{"y": A.ravel()}])
    assert np.array_equal(loaded_case.recorded_outputs[0], A.reshape(2, 6))


@pytest.mark.parametrize("shape", [[1, 3, 4], ["batch", 3, 4]])
def test_a_missing_batch_axis_and_a_flat_input_are_reshaped(shape):
    model = build_model(make_single_node_case("Neg", A[np.newaxis]), x0=shape)
    results = studykit.check(model, {"x0": A}, {"y": -A})
    assert list_verdicts(results) == ["rounding"]
    assert all("batch axis of 1" in note for note in results.notes)
    assert np.array_equal(load_cases(model, [{"x0": A.ravel()}])[0].inputs["x0"], A[np.newaxis])
    with pytest.raises(InputError, match=r"shape \[4, 3\]"):
        load_cases(model, [{"x0": A.T}])


def test_an_axis_that_a_reduction_should_keep_is_no_batch_axis():
    case = make_single_node_case("ReduceMax", draw_normal(2, 3, 4), axes=[0], opset=13)
    assert list_verdicts(studykit.check(build_model(case), case.inputs, {"y": case.inputs["x0"].max(0)})) == ["wrong"]


@pytest.mark.parametrize(
    "files",
    [
        [("x1.npy", B, ""), ("x0.npy", A, "")],
        [("x0.pb", B, "x1"), ("x1.pb", A, "x0")],
        [("input_1.pb", B, ""), ("input_0.npy", A, "")],
        [("left.npy", A, ""), ("right.pb", B, "")],
        [("other.npy", B, ""), ("X0.npy", A, "")],
    ],
)
def test_single_array_files_are_bound_to_their_inputs(tmp_path, files):
    (case,) = load_cases(SUB_MODEL, [write_array(tmp_path / file, array, name) for file, array, name in files])
    assert np.array_equal(case.inputs["x0"], A)
    assert np.array_equal(case.inputs["x1"], B)


def test_more_files_are_more_sets(tmp_path):
    a, b = write_array(tmp_path / "a.npy", A), write_array(tmp_path / "b.pb", B)
    assert [case.inputs["x0"][0, 0] for case in load_cases(NEG_MODEL, [a, b])] == [A[0, 0], B[0, 0]]
    assert [case.inputs["x1"][0, 0] for case in load_cases(SUB_MODEL, [a, b, b, a])] == [B[0, 0], A[0, 0]]
    files = {"p/x0.npy": A, "q/x0.npy": B, "p/x1.npy": B, "q/x1.npy": A}
    named_paths = [write_array(tmp_path / file, array) for file, array in files.items()]
    assert [case.inputs["x1"][0, 0] for case in load_cases(SUB_MODEL, named_paths)] == [B[0, 0], A[0, 0]]
    with pytest.raises(InputError, match="'x1' is missing"):
        load_cases(SUB_MODEL, named_paths[:2])
    with pytest.raises(InputError, match="has 2 inputs"):
        load_cases(SUB_MODEL, [a, b, a])


def test_single_array_files_are_bound_by_name_on_the_command_line(tmp_path):
    nodes = [Node("Sub", ["a", "b"], ["/out/d:0"]), Node("Add", ["a", "b"], ["s"])]
    onnx.save(build_model(Case("m", nodes, {"a": A, "b": B}, ["/out/d:0", "s"])), tmp_path / "m.onnx")
    for name, array in {"a": A, "b": B, "out_d_0": A - B, "s": A + B}.items():
        write_array(tmp_path / f"{name}.npy", array)
    command = "check m.onnx --inputs b.npy --inputs a.npy --outputs s.npy --outputs out_d_0.npy"
    rows = run_cli_json(*command.split(), cwd=tmp_path, expected_status=0)
    assert [row["verdict"] for row in rows] == ["rounding"] * 2


def test_weights_and_extra_arrays_in_an_npz_are_noted(tmp_path):
    model = build_model(Case("m", [Node("Sub", ["x", "w"], ["y"])], {"x": A}, ["y"], {"w": B}))
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "all.npz", x=A, w=B, y=A - B, about=np.array([{}], object))
    results = studykit.check(tmp_path / "m.onnx", tmp_path / "all.npz", tmp_path / "all.npz", provider="cpu")
    assert list_verdicts(results) == ["rounding", "rounding"]
    assert "'about'" in results.notes[0]

    results = studykit.check(tmp_path / "m.onnx", {"x": A, "w": A})
    assert list_verdicts(results) == ["rounding"]
    assert "differ from the model's own weights" in results.notes[0]
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [3, 4]))
    assert list_verdicts(studykit.check(model, {"x": A, "w": A}, {"y": A - A}, provider="cpu")) == ["rounding"] * 2


def create_hub_cache(root, uses_shared_store):
    """Create a Hugging Face cache in `root` and return the model's path; `uses_shared_store` moves the weights."""
    blobs = root / "models--a--b" / "blobs"
    snapshot = root / "models--a--b" / "snapshots" / "rev" / "onnx"
    for directory in (blobs, snapshot, root / "blobs" / "ab"):
        directory.mkdir(parents=True)
    model = build_model(Case("m", [Node("Sub", ["x", "w"], ["y"])], {"x": A}, ["y"], {"w": B}))
    onnx.save(model, snapshot / "model.onnx", save_as_external_data=True, location="model.data", size_threshold=0)
    for name, blob in (("model.onnx", "01"), ("model.data", "02")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    if uses_shared_store:
        (blobs / "02").rename(root / "blobs" / "ab" / "ab02")
        (blobs / "02").symlink_to("../../blobs/ab/ab02")
    return snapshot / "model.onnx"


@pytest.mark.parametrize("uses_shared_store", [False, True])
def test_a_model_in_the_hugging_face_cache_is_judged(tmp_path, uses_shared_store):
    path = create_hub_cache(tmp_path, uses_shared_store)
    assert list_verdicts(studykit.check(path, {"x": A}, {"y": A - B}, provider="cpu,reference")) == ["rounding"] * 3


def test_a_symlink_out_of_the_cache_is_rejected(tmp_path):
    path = create_hub_cache(tmp_path, uses_shared_store=False)
    (tmp_path / "private").write_bytes(B.tobytes())
    for link in (tmp_path / "models--a--b" / "blobs" / "02", path.with_name("model.data")):
        link.unlink()
        link.symlink_to(tmp_path / "private")
        with pytest.raises(InputError, match="outside the model's directory"):
            LoadedModel.load(path)


def test_a_bad_directory_fails_only_its_own_row(tmp_path):
    for name in ("a_good", "b_truncated", "c_several", "d_no_model", "e_no_input", "g_good"):
        save_case_directory(tmp_path / name, make_single_node_case("Neg", A), -A)
    (tmp_path / "b_truncated" / "model.onnx").write_bytes(b"\x0a\xff")
    (tmp_path / "c_several" / "model.onnx").rename(tmp_path / "c_several" / "one.onnx")
    onnx.save(NEG_MODEL, tmp_path / "c_several" / "two.onnx")
    (tmp_path / "d_no_model" / "model.onnx").unlink()
    (tmp_path / "e_no_input" / "test_data_set_0" / "input_0.pb").unlink()
    save_case_directory(tmp_path / "f_invalid", make_single_node_case("MatMul", A, B), A)
    causes = {
        "b_truncated": "truncated",
        "c_several": "several models",
        "d_no_model": "no .onnx model",
        "e_no_input": "'x0' is missing",
        "f_invalid": "MatMul is not valid",
    }
    rows = run_cli_json("check", tmp_path, "--provider", "recorded", expected_status=1)
    assert [row["verdict"] for row in rows] == ["rounding", *["failed"] * 5, "rounding"]
    for row in rows[1:-1]:
        assert causes[row["case"]] in row["cause"]
        with pytest.raises(InputError, match=causes[row["case"]]):
            studykit.check(tmp_path / row["case"], provider="recorded")
    layers = studykit.check([tmp_path / "a_good", tmp_path / "b_truncated"], layers=True)
    assert list_verdicts(layers) == ["rounding", "rounding", "failed"]
    assert "truncated" in repr(layers)


@given(st.sampled_from([".npy", ".npz", ".pb"]), st.integers(0, 400), st.binary(max_size=3), st.booleans())
def test_a_corrupted_file_gives_an_array_or_a_short_message(tmp_path_factory, suffix, offset, noise, is_truncated):
    stream = io.BytesIO()
    if suffix == ".pb":
        stream.write(onnx.numpy_helper.from_array(A).SerializeToString())
    else:
        (np.save if suffix == ".npy" else np.savez_compressed)(stream, A)
    content = stream.getvalue()
    offset %= len(content)
    tail = b"" if is_truncated else content[offset + len(noise) :]
    path = tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    path.write_bytes(content[:offset] + noise + tail)
    try:
        assert load_cases(NEG_MODEL, [path])[0].inputs["x0"].shape == A.shape
    except InputError as error:
        assert path.name in str(error)
        assert len(str(error)) < 400


def test_models_that_differ_only_inside_a_constant_node_are_different_cases():
    def compute_digest(middle_weight):
        """Return the digest of a case whose Constant node has `middle_weight` as its middle element."""
        weights = np.ones(2001, np.float32)
        weights[1000] = middle_weight
        nodes = [Node("Constant", [], ["w"], {"value": weights}), Node("Add", ["x", "w"], ["y"])]
        inputs = {"x": draw_normal(2001)}
        (case,) = load_cases(build_model(Case("model", nodes, inputs, ["y"])), [inputs])
        return case.digest

    assert compute_digest(1) == compute_digest(1) != compute_digest(2)


def test_arrays_and_studies_are_found_in_the_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    np.savez(tmp_path / "in.npz", x0=A)
    np.save(tmp_path / "out.npy", B)
    (case,) = load_cases(build_identity_model(np.float32, A.shape), ["~/in.npz"], ["~/out.npy"])
    assert np.array_equal(case.inputs["x0"], A)
    assert np.array_equal(case.recorded_outputs[0], B)
    (tmp_path / "study.toml").write_text('ops = ["Tanh"]')
    assert studykit.Study.read("~/study.toml").ops == ["Tanh"]
