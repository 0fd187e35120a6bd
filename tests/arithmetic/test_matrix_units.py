"""The emulation of matrix units, compared with a numpy model and with recorded cuBLAS outputs."""

import json
import runpy

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from reference_kernels import emulate_tensor_core
from support import SHARED_DIRECTORY, make_single_node_case, needs_shared

from studykit.arithmetic import matrix_units
from studykit.case import Case, Node
from studykit.formats import FORMATS
from studykit.providers import make_provider


@given(st.integers(0, 2**32), st.integers(1, 70), st.sampled_from(["hopper", "ampere", "volta"]))
def test_the_compiled_matrix_unit_matches_the_numpy_model(seed, term_count, unit):
    rng = np.random.default_rng(seed)
    a, b = (
        (rng.normal(size=shape) * 2.0 ** rng.integers(-22, 6, shape) * (rng.random(shape) < 0.8)).astype(np.float16)
        for shape in ((rng.integers(1, 5), term_count), (term_count, rng.integers(1, 5)))
    )
    block_size, bits = {"hopper": (16, 25), "ampere": (8, 24), "volta": (4, 23)}[unit]
    actual = matrix_units.emulate_matrix_unit(
        a.astype(float), b.astype(float), unit, matrix_units.OperandFormats("float16", "float16"), FORMATS["float32"]
    )
    assert np.array_equal(actual, emulate_tensor_core(a, b, block_size, bits, min_exponent=-14))


def test_a_matrix_unit_propagates_special_values():
    a = np.array([[np.inf, 1], [np.nan, 1], [np.inf, -np.inf], [0, 0]], np.float16)
    case = make_single_node_case("MatMul", a, np.ones((2, 1), np.float16))
    (y,) = make_provider("emulated:unit=hopper").run(case).outputs
    assert np.array_equal(y.ravel(), [np.inf, np.nan, np.nan, 0], equal_nan=True)


@needs_shared
def test_the_emulation_matches_cublas_bit_for_bit():
    unpack = runpy.run_path(SHARED_DIRECTORY / "gpu" / "unpack.py")
    outputs = np.load(SHARED_DIRECTORY / "gpu" / "outputs.npz")
    entries = json.loads((SHARED_DIRECTORY / "gpu" / "index.json").read_text())
    tensor_core_entries = [
        candidate
        for candidate in entries
        if candidate["op"] == "MatMul" and candidate["arithmetic"].startswith("tensor") and not candidate["fault"]
    ]
    assert len(tensor_core_entries) == 64
    for entry in tensor_core_entries:
        inputs = {f"x{i}": x for i, x in enumerate(unpack["draw"](entry))}
        case = Case("", [Node(*node) for node in entry["nodes"]], inputs, ["y"], opset=entry["opset"])
        part = 128 if "promoted" in entry["arithmetic"] else 0
        (y,) = make_provider(f"emulated:unit=hopper,precision={entry['precision']},part={part}").run(case).outputs
        assert y.tobytes() == outputs[entry["case"]].tobytes(), entry["case"]
