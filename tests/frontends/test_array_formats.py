"""Arrays in safetensors files, Polygraphy's JSON and raw dumps; PyTorch files; big-endian arrays."""

import json
import shlex

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from polygraphy.comparator import IterationResult, RunResults
from polygraphy.json import save_json
from support import draw_normal, make_single_node_case

import studykit
from studykit import InputError
from studykit.case import Case, Node


def build_case(dtype=np.float32, is_dynamic=False):
    """Return the model of `/out:0 = a - b`, its inputs, and its correct output."""
    inputs = {"a": draw_normal(4, 16, dtype=dtype), "b": draw_normal(4, 16, dtype=dtype, seed=1)}
    model = Case("sub", [Node("Sub", ["a", "b"], ["/out:0"])], inputs, ["/out:0"]).to_model()
    for value in model.graph.input if is_dynamic else ():
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model, inputs, inputs["a"] - inputs["b"]


def write_dumps(directory, arrays):
    """Write each of `arrays` as a raw file in `directory`, and return the paths."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        array.tofile(directory / name)
    return [directory / name for name in arrays]


def list_verdicts(*arguments):
    """Return the verdict of each row of `studykit.check(*arguments)`."""
    return [row["verdict"] for row in studykit.check(*arguments).records()]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int64])
def test_safetensors_are_read(dtype, tmp_path):
    model, inputs, output = build_case(dtype)
    safetensors.numpy.save_file(inputs | {"/out:0": output}, tmp_path / "all.safetensors", {"format": "pt"})
    assert list_verdicts(model, tmp_path / "all.safetensors", tmp_path / "all.safetensors") == ["rounding"]


@given(st.data())
def test_a_corrupted_safetensors_file_raises_only_input_errors(tmp_path_factory, data):
    from studykit.frontends.onnx.safetensors_file import read_safetensors

    content = bytearray(safetensors.numpy.save({"a": draw_normal(2, 3)}))
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.sampled_from(b'\0\xff9-"[}F'))
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    path.write_bytes(content[: data.draw(st.integers(len(content) - 30, len(content)))])
    try:
        sizes = [entry.load_array().size for entry in read_safetensors(path)]
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert sizes in ([6], [])


def save_polygraphy_outputs(path, outputs_by_runner):
    """Save `outputs_by_runner` to `path` in Polygraphy's JSON format, and return `path`."""
    results = RunResults()
    for runner, outputs in outputs_by_runner.items():
        results.append((f"{runner}-N0-01/08/27-15:00:00", [IterationResult({"/out:0": y}) for y in outputs]))
    results.save(str(path))
    return path


def test_polygraphys_iterations_are_sets(tmp_path):
    model, inputs, output = build_case()
    save_json([inputs, inputs], str(tmp_path / "in.json"))
    outputs = save_polygraphy_outputs(tmp_path / "out.json", {"trt-runner": [output, -output]})
    assert list_verdicts(model, tmp_path / "in.json", outputs) == ["rounding", "wrong"]


def test_each_of_polygraphys_runners_gets_a_row(tmp_path):
    model, inputs, output = build_case()
    outputs = save_polygraphy_outputs(tmp_path / "out.json", {"trt-runner": [-output], "onnxrt-runner": [output]})
    verdicts = {row["dataset"]: row["verdict"] for row in studykit.check(model, inputs, outputs).records()}
    assert verdicts == {"0 on trt-runner-N0": "wrong", "0 on onnxrt-runner-N0": "rounding"}


@pytest.mark.parametrize(
    "content, message",
    [
        ([{"name": "y", "dimensions": "1x2", "values": [0.123457, 1]}], "dumpRawBindingsToFile"),
        ([{"/out:0": {"tensor": "gAI=", "polygraphy_class": "Tensor"}}], "pickled"),
        ([{"/out:0": {"array": "not base64"}}], "damaged"),
        ({"/out:0": [1.0, 2.0]}, "as Polygraphy saves"),
        ([1, 2], "not the JSON of Polygraphy"),
        ([], "no iteration"),
    ],
)
def test_other_json_is_rejected_with_its_cause(content, message, tmp_path):
    model, inputs, _ = build_case()
    (tmp_path / "out.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        studykit.check(model, inputs, tmp_path / "out.json")


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32])
def test_raw_dumps_take_the_models_type_and_shape(dtype, is_dynamic, tmp_path):
    model, inputs, output = build_case(dtype, is_dynamic)
    b, a, y = write_dumps(tmp_path, {"b.raw": inputs["b"], "a.bin": inputs["a"], "y.raw": output})
    assert list_verdicts(model, [b, a], y) == ["rounding"]


def test_qnns_result_directories_hold_float32_for_a_float16_model(tmp_path):
    model, inputs, output = build_case(np.float16)
    for index, y in (10, -output), (2, output):
        write_dumps(tmp_path / f"Result_{index}", {"_out_0.raw": y.astype(np.float32), "other.raw": y})
    assert list_verdicts(model, [inputs, inputs], tmp_path) == ["rounding", "wrong"]


def test_trtexecs_names_give_the_type_and_shape(tmp_path):
    model, inputs, output = build_case(np.float16, is_dynamic=True)
    dumps = {f"{name}.input.4.16.fp16.raw": x for name, x in inputs.items()}
    write_dumps(tmp_path, dumps | {"_out_0.output.4.16.FP32.raw": output.astype(np.float32)})
    assert list_verdicts(model, tmp_path, tmp_path) == ["rounding"]


@pytest.mark.parametrize("dump_dtype", [np.float16, np.float32])
def test_a_float32_dump_behind_a_dynamic_axis_is_not_read_as_float16(dump_dtype, tmp_path):
    model, _, _ = build_case(np.float16, is_dynamic=True)
    x = draw_normal(4, 16, dtype=dump_dtype).astype(np.float32)
    with pytest.raises(InputError, match="may hold float32"):
        studykit.check(model, write_dumps(tmp_path, {"a.raw": x, "b.raw": x}))


def test_a_truncated_dump_is_rejected(tmp_path):
    model, inputs, output = build_case()
    with pytest.raises(InputError, match=r"has 192 bytes.*needs 256"):
        studykit.check(model, inputs, write_dumps(tmp_path, {"y.raw": output[:3]}))


def test_a_pytorch_file_is_rejected_with_a_conversion_command(tmp_path):
    path = tmp_path / "it's; mine.pt"
    path.write_bytes(b"PK")
    with pytest.raises(InputError, match="pickle") as error:
        studykit.check(build_case()[0], path)
    command = shlex.split(str(error.value).partition("Convert it: ")[2])
    assert command[3:] == [str(path), str(path.with_suffix(".safetensors"))]


def test_big_endian_arrays_are_judged(small_results):
    x = np.linspace(-4, 4, 100, dtype=np.float32)
    output = np.exp(x).astype(">f4")
    studykit.assert_rounding(output, "Exp", x.astype(">f4"))
    small_results.tolerances().assert_close(output, np.exp(x.astype(">f8")), "Exp", domain="uniform(-10, 10)")
    with pytest.raises(AssertionError, match="wrong"):
        studykit.assert_rounding(output[::-1], np.exp, x.astype(">f4"))


def test_a_function_may_return_big_endian_arrays():
    case = make_single_node_case("Neg", draw_normal(8))
    assert studykit.check(case.to_model(), case.inputs, provider=lambda _, feeds: (-feeds["x0"]).astype(">f4")).clean
