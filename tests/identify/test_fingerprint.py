"""A fingerprint identifies a hidden arithmetic model, verifies it, and reports when it cannot."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference_kernels import (
    BFLOAT16,
    compute_matmul_in_lanes,
    emulate_tensor_core,
    make_function_provider,
    round_half_away,
    round_significand,
    sum_sequentially,
)
from support import run_cli, run_cli_json

import studykit
from studykit.identify import summation_tree

F32 = np.float32
PROPERTY_COLUMNS = ("operands", "accumulator", "rounding", "order", "unit")


def matmul_with_truncation(a, b):
    """Return `a @ b`, truncating each partial sum to 24 bits."""
    terms = (a[:, k, None].astype(float) * b[k] for k in range(len(b)))
    return sum_sequentially(terms, lambda total, term: round_significand(total + term, 24, np.trunc))


def matmul_with_two_orders(a, b):
    """Return `a @ b` in four lanes for the first 500 rows, and sequentially for the others."""
    return np.concatenate([compute_matmul_in_lanes(a[:500], b, F32, 4), compute_matmul_in_lanes(a[500:], b, F32)])


def compute_softmax(x):
    """Return the row softmax of `x`, summed sequentially in its own dtype."""
    exponentials = np.exp((x - x.max(1, keepdims=True)).astype(float)).astype(x.dtype)
    return exponentials / np.cumsum(exponentials, 1, dtype=x.dtype)[:, -1:]


def compute_layer_norm(x, scale, bias):
    """Return the two-pass layer normalization of the rows of `x`."""
    centred = x - x.mean(1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(1, keepdims=True) + F32(1e-5)) * scale + bias


def convolve_channels_last(x, w):
    """Return the single-window convolution of `x` with `w` on a tensor core, in NHWC term order."""
    rows, columns = (tensor.transpose(0, 2, 3, 1).reshape(len(tensor), -1) for tensor in (x, w))
    return emulate_tensor_core(rows, columns.T, min_exponent=-14)[:, :, None, None]


HIDDEN_MODELS = {
    "hopper, truncated to tf32": (
        "MatMul float32",
        lambda a, b: emulate_tensor_core(round_significand(a, 11, np.trunc), round_significand(b, 11, np.trunc), 8),
        ("tf32", "float32", "toward zero", "sequential", "hopper"),
    ),
    "ampere": (
        "MatMul bfloat16",
        lambda a, b: emulate_tensor_core(a, b, 8, 24),
        ("bfloat16", "float32", "toward zero", "sequential", "ampere"),
    ),
    "channels last": (
        "Conv float16",
        convolve_channels_last,
        ("float16", "float32", "toward zero", "sequential", "hopper"),
    ),
    "float16 in lanes": (
        "MatMul float16",
        lambda a, b: compute_matmul_in_lanes(a, b, np.float16, 4),
        ("float16", "float16", "nearest", "lanes4", None),
    ),
    "an unlisted tree": (
        "MatMul float32",
        lambda a, b: (
            compute_matmul_in_lanes(a[:, :200], b[:200], F32, 2) + compute_matmul_in_lanes(a[:, 200:], b[200:], F32)
        ),
        ("float32", "float32", "nearest", "blocks200 of lanes2", None),
    ),
    "bfloat16 operands": (
        "MatMul float32",
        lambda a, b: compute_matmul_in_lanes(*(x.astype(BFLOAT16).astype(F32) for x in (a, b)), F32, 8),
        ("bfloat16", "float32", "nearest", "lanes8", None),
    ),
    "truncating": ("MatMul float32", matmul_with_truncation, ("float32", "float32", "toward zero", "sequential", None)),
    "two kernels": (
        "MatMul float32",
        matmul_with_two_orders,
        ("float32", "float32", "nearest", "lanes4 or sequential", None),
    ),
    "numpy's sum": (
        "ReduceSum float16",
        lambda x: x.sum(1, keepdims=True),
        ("float16", "float32", "nearest", "blocks128 of lanes8", None),
    ),
    "softmax": ("Softmax float16", compute_softmax, ("float16", "float16", "nearest", "sequential", None)),
    "layer norm": (
        "LayerNormalization float32",
        compute_layer_norm,
        ("float32", "float32", "nearest", "blocks128 of lanes8", None),
    ),
}


@pytest.mark.parametrize("name", HIDDEN_MODELS)
def test_a_hidden_arithmetic_model_is_identified(name):
    op_and_dtype, function, expected_properties = HIDDEN_MODELS[name]
    (row,) = studykit.fingerprint(make_function_provider(function), *op_and_dtype.split()).records()
    assert (tuple(row[key] for key in PROPERTY_COLUMNS), row["reproduced"]) == (expected_properties, 1)
    assert not row["flush"]


def test_flushing_and_tf32_rounding_are_identified():
    def matmul_with_flush(a, b):
        """Return `a @ b` with subnormals flushed and operands rounded to tf32, ties away."""
        a = np.where(np.abs(a) < 2.0**-126, 0, a)
        return compute_matmul_in_lanes(
            round_significand(a, 11, round_half_away).astype(F32),
            round_significand(b, 11, round_half_away).astype(F32),
            F32,
        )

    (row,) = studykit.fingerprint(make_function_provider(matmul_with_flush), "MatMul").records()
    assert (row["operand_rounding"], row["flush"], row["reproduced"]) == ("ties away", True, 1)


def test_cpus_matmul_is_reproduced():
    (row,) = run_cli_json("fingerprint", "--provider", "cpu", "--ops", "MatMul", expected_status=0)
    assert (row["operands"], row["accumulator"], row["unit"], row["reproduced"]) == ("float32", "float32", None, 1)


def test_an_unreproducible_order_is_reported():
    def matmul_in_random_order(a, b):
        order = np.random.default_rng().permutation(len(b))
        return compute_matmul_in_lanes(a[:, order], b[order], F32)

    results = studykit.fingerprint(make_function_provider(matmul_in_random_order), "MatMul")
    (row,) = results.records()
    assert row["reproduced"] < 1
    assert row["order"] is None
    assert not results.clean
    assert "No known arithmetic model reproduces it" in repr(results)


def test_an_undeclared_arithmetic_model_is_one_finding_with_its_option():
    results = studykit.fingerprint("emulated:unit=hopper,precision=tf32", "MatMul,Conv", precision="tf32")
    assert results.clean

    def run_in_tf32(model, inputs):
        """Run `model` on an emulated Hopper unit with tf32 operands."""
        from studykit.frontends.onnx.model_loader import LoadedModel
        from studykit.frontends.onnx.test_data import load_model_cases
        from studykit.providers import make_provider

        (case,) = load_model_cases(LoadedModel.load(model), [inputs], ())
        return make_provider("emulated:unit=hopper,precision=tf32").run(case).outputs

    results = studykit.fingerprint(run_in_tf32, "MatMul,Conv")
    (finding,) = results.findings()
    assert (finding["op"], finding["shared"]) == ("Conv, MatMul", "rounding with precision=tf32")
    assert not results.clean


def test_saved_probes_are_fingerprinted_from_recorded_outputs(tmp_path):
    directory = tmp_path / "probes"
    assert run_cli("fingerprint", "--ops", "ReduceSum", "--save", directory).returncode == 0
    without_outputs = run_cli("fingerprint", directory)
    assert without_outputs.returncode == 2
    assert "output" in without_outputs.stderr
    for data_directory in directory.glob("*/test_data_set_0"):
        x = onnx.numpy_helper.to_array(onnx.load_tensor(data_directory / "input_0.pb"))
        first_block = compute_matmul_in_lanes(x[:, :100], np.ones((100, 1), F32), F32)
        second_block = compute_matmul_in_lanes(x[:, 100:], np.ones((412, 1), F32), F32)
        y = first_block + second_block
        onnx.save_tensor(onnx.numpy_helper.from_array(y), data_directory / "output_0.pb")
    (row,) = run_cli_json("fingerprint", directory, "--provider", "recorded", expected_status=0)
    assert (row["op"], row["order"], row["reproduced"]) == ("ReduceSum", "blocks100", 1)
    assert run_cli("fingerprint", "--save", directory).returncode == 2


@pytest.mark.parametrize(
    "arguments, expected_text", [(["--ops", "Exp"], "no probes"), (["--dtypes", "int32"], "int32 has no probes")]
)
def test_an_op_or_dtype_without_probes_is_rejected(arguments, expected_text):
    process = run_cli("fingerprint", *arguments)
    assert process.returncode == 2
    assert expected_text in process.stderr


@given(st.randoms(use_true_random=False), st.integers(2, 12))
def test_any_tree_is_rebuilt_from_its_sizes(random, term_count):
    sums, sizes, joins = [[term] for term in range(term_count)], {}, set()
    while len(sums) > 1:
        left, right = sorted(sums.pop(random.randrange(len(sums))) for _ in range(2))
        sizes |= {(a, b): len(left) + len(right) for a in left for b in right}
        joins.add((left[0], right[0]))
        sums.append(sorted(left + right))
    pairs, subtree_sizes = np.array(list(sizes)), np.array(list(sizes.values()), float)
    assert set(summation_tree.reconstruct_order(pairs, subtree_sizes, term_count).tree_merges) == joins
    assert summation_tree.reconstruct_order(pairs, subtree_sizes + 1, term_count) is None


def matmul_in_exact_blocks(a, b):
    """Return `a @ b` as a float32 sum of exact blocks of 32 terms."""
    return sum((a[:, k : k + 32].astype(float) @ b[k : k + 32]).astype(F32) for k in range(0, len(b), 32))


def matmul_like_npu(a, b):
    """Return `a @ b` with float16 rounding (ties away), an exact sum, and a spurious last bit."""
    a, b = (round_significand(np.where(np.abs(x) < 2.0**-24, 0, x), 11, round_half_away) for x in (a, b))
    y = round_significand(a @ b, 11, round_half_away).astype(F32)
    return np.where(y == 0, y, np.nextafter(y, y * 2))


@pytest.mark.parametrize(
    "kernel, operands",
    [(matmul_in_exact_blocks, "float32"), (matmul_like_npu, "float16"), (lambda a, b: 0 * a @ b, None)],
)
def test_an_unreproduced_arithmetic_model_gets_no_false_property(kernel, operands):
    (row,) = studykit.fingerprint(make_function_provider(kernel), "MatMul").records()
    assert row["operands"] in (operands, None)
    assert row["reproduced"] < 1
    assert row["accumulator"] is row["unit"] is row["rounding"] is None


@pytest.mark.parametrize("op", ["MatMul", "ReduceSum"])
def test_a_fingerprint_finds_float16_operands_behind_a_float16_accumulator(op):
    def sum_in_two_lanes(model, inputs):
        x = inputs["x"].astype(np.float16)
        weights = inputs.get("w", np.ones((x.shape[1], 1))).astype(np.float16)
        lanes = np.zeros((2, len(x), weights.shape[1]), np.float16)
        for index in range(len(weights)):
            lanes[index % 2] += x[:, index, None] * weights[index]
        return (lanes[0] + lanes[1]).astype(np.float32)

    (row,) = studykit.fingerprint(sum_in_two_lanes, op).records()
    assert (row["operands"], row["accumulator"], row["order"], row["reproduced"]) == ("float16", "float16", "lanes2", 1)
