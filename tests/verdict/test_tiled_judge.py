"""Cases that are judged tile by tile get the same verdicts as when untiled, in bounded memory."""

import gc
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
from kernels import run_correct
from support import ROOT, draw_normal, make_single_node_case

import studykit
from studykit.case import Case, Node
from studykit.graph import tile_planner
from studykit.graph.interpreter import GraphInterpreter
from studykit.verdict import CaseJudge

CASE_FACTORIES = {
    "Exp": lambda: make_single_node_case("Exp", draw_normal(7, 9001)),
    "Add": lambda: make_single_node_case("Add", draw_normal(300, 1), draw_normal(1, 211)),
    "Softmax": lambda: make_single_node_case("Softmax", draw_normal(61, 1000)),
    "MatMul": lambda: make_single_node_case(
        "MatMul", draw_normal(250, 64, dtype=np.float16), draw_normal(64, 231, dtype=np.float16)
    ),
    "Conv": lambda: make_single_node_case(
        "Conv", draw_normal(1, 8, 61, 83), draw_normal(12, 8, 3, 3), draw_normal(12), pads=[1, 1, 1, 1]
    ),
    "ConvTranspose": lambda: make_single_node_case(
        "ConvTranspose", draw_normal(1, 4, 41, 37), draw_normal(4, 6, 3, 3), strides=[2, 2]
    ),
    "AveragePool": lambda: make_single_node_case(
        "AveragePool", draw_normal(1, 8, 90, 91), kernel_shape=[3, 3], pads=[1, 1, 1, 1]
    ),
    "ReduceSum": lambda: make_single_node_case("ReduceSum", draw_normal(3000, 40), np.array([1])),
    "Attention": lambda: make_single_node_case(
        "Attention", *(draw_normal(1, 4, 200, 16, seed=i) for i in range(3)), opset=23, is_causal=1
    ),
    "GroupNormalization": lambda: make_single_node_case(
        "GroupNormalization", draw_normal(1, 16, 60, 61), draw_normal(16), draw_normal(16), num_groups=8
    ),
    "Resize": lambda: make_single_node_case(
        "Resize", draw_normal(1, 1, 70, 61), np.float32([]), np.float32([1, 1, 3, 2.5]), mode="linear"
    ),
    "BiasGelu": lambda: make_single_node_case(
        "com.microsoft.BiasGelu", draw_normal(300, 200) / 2, draw_normal(200) / 2
    ),
}
TILING_INVARIANT_COLUMNS = (
    "verdict",
    "elements",
    "outside",
    "max_distance",
    "worst_index",
    "length",
    "precision",
    "nan",
)


@pytest.fixture
def enable_small_tiles(monkeypatch):
    """A function that lowers the planner's thresholds so that small cases are tiled."""

    def lower_thresholds():
        for name, value in ("MAX_UNTILED_BYTES", 2**18), ("_MAX_TILE_BYTES", 2**20), ("_SMALL_INPUT_SIZE", 0):
            monkeypatch.setattr(tile_planner, name, value)

    return lower_thresholds


def check_output(case, output):
    """Return the result row for the recorded `output` of `case`."""
    return studykit.check(case.to_model(), case.inputs, {"y": output}).verdict()


@pytest.mark.parametrize("is_corrupted", [False, True])
@pytest.mark.parametrize("name", CASE_FACTORIES)
def test_tiled_and_untiled_judging_give_the_same_row(name, is_corrupted, enable_small_tiles):
    case = CASE_FACTORIES[name]()
    (y,) = run_correct(case.to_model(), case.inputs)
    if is_corrupted:
        y.reshape(-1)[-3:] += 1
    untiled = check_output(case, y)
    enable_small_tiles()
    assert len(CaseJudge(case).tile_plan.tilings[0].list_windows()) > 2
    tiled = check_output(case, y)
    assert untiled["verdict"] == ("wrong" if is_corrupted else "rounding")
    assert [tiled[key] for key in TILING_INVARIANT_COLUMNS] == [untiled[key] for key in TILING_INVARIANT_COLUMNS]
    assert tiled["max_ulp"] == pytest.approx(untiled["max_ulp"], rel=1e-3)
    assert tiled["rms"] == pytest.approx(untiled["rms"], rel=0.05)
    assert list(tiled["histogram"]) == list(untiled["histogram"])
    assert tiled["cause"] == untiled["cause"] or "elements tried" in tiled["cause"]
    # With accepted variants, each tile has the budget of the variant that admits it.
    if not CaseJudge(case).get_oracle().accepted_variants:
        assert np.abs(tiled["error_map"] * 1.0 - untiled["error_map"]).max() <= 1
        assert tiled["atol"] == pytest.approx(untiled["atol"], rel=0.3)


def test_precision_loss_does_not_mask_a_fault_in_another_tile(enable_small_tiles):
    enable_small_tiles()
    x = np.linspace(-30, 4, 100_000, dtype=np.float32)
    case = make_single_node_case("Sigmoid", x)
    (y,) = run_correct(case.to_model(), case.inputs)
    assert check_output(case, y)["verdict"] == "inaccurate"
    y[-500] *= 1.01
    assert check_output(case, y)["verdict"] == "wrong"


def test_one_bad_row_is_not_explained_by_a_narrow_accumulator():
    x = draw_normal(8, 128_256)
    y = np.exp(x - x.max(1, keepdims=True))
    y /= y.sum(1, keepdims=True)
    y[-1, 64_000:] *= 1.1
    assert check_output(make_single_node_case("Softmax", x), y)["verdict"] == "wrong"


def test_reduced_precision_is_named_in_tiles(enable_small_tiles):
    enable_small_tiles()
    case = make_single_node_case("MatMul", draw_normal(250, 64), draw_normal(64, 231))
    row = studykit.check(case.to_model(), case.inputs, provider="emulated:precision=tf32").verdict()
    a, b = (x.astype(np.float16).astype(np.float32) for x in case.inputs.values())
    float16_row = check_output(case, a @ b)
    assert (row["verdict"], float16_row["verdict"]) == ("rounding", "inaccurate")
    assert "around the worst" in float16_row["cause"]


def test_an_output_of_another_shape_is_wrong(enable_small_tiles):
    enable_small_tiles()
    case = make_single_node_case("Exp", draw_normal(7, 9001))
    assert CaseJudge(case)([np.exp(case.inputs["x0"][:6])]).explanation.mechanism == "shape"


@pytest.mark.parametrize(
    "op, inputs, size_input",
    [
        ("Resize", ["x", "", "size"], np.float32([2**14, 2**14])),
        ("Tile", ["x", "size"], np.array([2**14, 2**14])),
        ("Pad", ["x", "size"], np.array([2**15] * 4)),
        ("CenterCropPad", ["x", "size"], np.array([2**16, 2**16])),
        ("ConstantOfShape", ["size"], np.array([2**16, 2**16])),
    ],
)
def test_a_computed_size_over_the_limit_is_rejected(op, inputs, size_input):
    nodes = [Node("Abs", ["signed_size"], ["size"]), Node(op, inputs, ["y"])]
    case = Case("grows", nodes, {"x": draw_normal(4, 4), "signed_size": size_input}, ["y"])
    with pytest.raises(studykit.InputError, match="over the limit"):
        studykit.check(case.to_model(), case.inputs, provider=lambda *_: 1 / 0)


def test_a_judged_case_is_freed_without_a_collection():
    def count_interpreters():
        """Return the number of live graph interpreters."""
        return sum(type(instance) is GraphInterpreter for instance in gc.get_objects())

    x = draw_normal(2**20)
    gc.collect()
    gc.disable()
    before = count_interpreters()
    try:
        assert CaseJudge(make_single_node_case("Tanh", x))([np.tanh(x)]).verdict == "rounding"
        assert count_interpreters() == before
    finally:
        gc.enable()


def run_with_memory_limit(program, megabytes, *arguments):
    """Run `program`, which may allocate `megabytes` more after calling `limit_memory()` (mapped files excluded); return stdout."""
    preamble = f"""
        import resource, sys, numpy as np, psutil, studykit
        studykit.assert_rounding(np.ones(2**21, "f"), "Abs", np.ones(2**21, "f"))
        def limit_memory():
            resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + {megabytes} * 2**20, -1))
    """
    source = textwrap.dedent(preamble) + textwrap.dedent(program)
    process = subprocess.run(
        [sys.executable, "-c", source, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT
    )
    assert process.returncode == 0, process.stderr[-2000:]
    return process.stdout.strip()


# Each is at least ten times the largest untiled case, and untiled would take several gigabytes.
@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA is enforced only on Linux")
@pytest.mark.parametrize(
    "arguments",
    [
        "'Exp', [(2**25,)], {}",
        "'Conv', [(1, 16, 270, 480), (32, 16, 7, 7)], {'pads': [3] * 4}",
        "'Softmax', [(160, 128256)], {}",
        "'MatMul', [(4096, 64), (64, 4096)], {}",
        "'Attention', [(1, 6, 2048, 16)] * 3, {}",
    ],
    ids=lambda text: text.split("'")[1],
)
@pytest.mark.extended
@pytest.mark.slow
def test_memory_is_the_tensors_and_a_fixed_working_set(arguments):
    program = f"""
        sys.path.append("tests")
        from kernels import run_correct
        from support import make_single_node_case
        op, shapes, attrs = {arguments}
        case = make_single_node_case(op, *(np.random.default_rng(0).standard_normal(shape, "f") for shape in shapes), opset=23, **attrs)
        model = case.to_model()
        (y,) = run_correct(model, case.inputs)
        limit_memory()
        print(studykit.check(model, case.inputs, {{"y": y}}).verdict()["verdict"])
        y.reshape(-1)[12345] += 1
        print(studykit.check(model, case.inputs, {{"y": y}}).verdict()["verdict"])
    """
    assert run_with_memory_limit(program, 900).split() == ["rounding", "wrong"]


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA is enforced only on Linux")
@pytest.mark.slow
def test_a_model_of_over_2_gib_is_judged_from_mapped_weights(tmp_path):
    """Its file is sparse: of each table, only the rows that are read are written."""
    row_count, width, table_count = 2**16, 1024, 9
    x, table_bytes = draw_normal(width), row_count * width * 4
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        g (int64[1] i) => (float[1, {width}] y) {{
            {" ".join(f"r{n} = Gather(w{n}, i)" for n in range(table_count))}  y = Sum({", ".join(f"r{n}" for n in range(table_count))})
        }}""")
    with (tmp_path / "weights").open("wb") as file:
        for n in range(table_count):
            table = model.graph.initializer.add(name=f"w{n}", data_type=1, dims=[row_count, width], data_location=1)
            for key, value in ("location", "weights"), ("offset", n * table_bytes), ("length", table_bytes):
                table.external_data.add(key=key, value=str(value))
            file.seek((n + 1) * table_bytes - x.nbytes)
            file.write(x.tobytes())
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "y.npy", 9 * x[None])
    program = """
        limit_memory()
        print(studykit.check(sys.argv[1], {"i": np.array([2**16 - 1])}, [sys.argv[2]]).verdict()["verdict"])
    """
    assert run_with_memory_limit(program, 400, tmp_path / "model.onnx", tmp_path / "y.npy") == "rounding"


def test_structure_is_found_in_any_tile(enable_small_tiles):
    x, y = draw_normal(64, 512, dtype=np.float16), draw_normal(64, 512, dtype=np.float16, seed=1)
    nodes = [Node("Mul", ["x", "x"], ["square"]), Node("Sub", ["square", "z"], ["y"])]
    case = Case("difference", nodes, {"x": x, "z": np.abs(y)}, ["y"])
    wide_x = x.astype(np.float32)
    exact = wide_x * wide_x - np.abs(y)
    output = exact.astype(np.float16)
    # Where the difference cancels, a stored square may err by many ULP. The opposite error is as large, and a fault.
    stored = (x * x).astype(np.float32) - np.abs(y)
    row, column = np.unravel_index(
        (np.abs(stored - exact) / np.abs(exact) * (np.abs(exact) > 0.01)).argmax(), exact.shape
    )
    enable_small_tiles()
    assert CaseJudge(case).tile_plan
    assert check_output(case, output)["verdict"] == "rounding"
    output[row, column] = stored[row, column]
    assert check_output(case, output)["verdict"] == "rounding"
    output[row, column] = 2 * exact[row, column] - stored[row, column]
    result = check_output(case, output)
    assert (result["verdict"], result["mechanism"]) == ("wrong", "structure")
    assert f"[{row}, {column}]" in result["cause"]
