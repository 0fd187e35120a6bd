"""`assert_rounding` with numpy arrays; tests/consumers covers PyTorch's and JAX's tensors."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from reference_kernels import compute_softmax
from support import draw_normal

from studykit import InputError, assert_rounding

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


def compute_rms_norm(x, g, eps=1e-6):
    """Return the RMS normalization of `x` with gain `g`."""
    return x * g / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


def compute_rotary(x, g):
    """Return the rotary embedding of `x` by the angles `g`."""
    first, second = np.split(x, 2, -1)
    return x * np.cos(g) + np.concatenate([-second, first], -1) * np.sin(g)


def compute_attention(x, g):
    """Return the causal self-attention of `x`, with the queries scaled by `g`."""
    scores = (x * g) @ x.T / np.sqrt(np.float32(x.shape[-1]))
    return compute_softmax(np.where(np.tril(np.ones(scores.shape, bool)), scores, -np.inf)) @ x


def compute_in_place(x, g):
    """Return the softsign of `2 * x + g`, using in-place operators."""
    y = x * 2
    y += g
    y /= 1 + np.abs(y)
    return y


FORMULAS = [
    compute_rms_norm,
    compute_rotary,
    compute_attention,
    compute_in_place,
    lambda x, g: (x - x.mean(1, keepdims=True)) / x.std(1, ddof=1, keepdims=True) * g,
    lambda x, g: np.einsum("...i,i->...", x, g)[::-1, None] + np.linalg.norm(x, axis=1),
    lambda x, g: np.logaddexp(x, g).cumsum(0).reshape(-1, 4).T.clip(0.5, 3) ** 1.5,
    lambda x, g: np.log2(1 + np.outer(g, g) ** 2).dot(x.transpose(1, 0)),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("formula", FORMULAS)
def test_a_formula_passes_its_kernel_and_fails_a_faulty_one(formula, dtype):
    x, g = draw_normal(8, 64, dtype=dtype), draw_normal(64, dtype=dtype)
    y = formula(x.astype(np.float32), g.astype(np.float32))
    assert_rounding(y.astype(dtype), formula, x, g)
    y.flat[np.abs(y).argmax()] *= 1.05
    with pytest.raises(AssertionError, match=r"(?s)(wrong|inaccurate)\. .*The worst: element"):
        assert_rounding(y.astype(dtype), formula, x, g)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_op_specified_by_name_is_judged(dtype):
    x = draw_normal(16, 16, dtype=dtype)
    x_float32 = x.astype(np.float32)
    assert_rounding(compute_softmax(x_float32).astype(dtype), "softmax", x, dim=-1)
    assert_rounding(x_float32.sum(1).astype(dtype), "ReduceSum", x, axis=1, keepdims=False)
    assert_rounding(np.minimum(x_float32, 0.5).astype(dtype), "Clip", x, None, 0.5)
    assert_rounding((x_float32 @ x_float32).astype(dtype), "MatMul", x_float32.astype(float), x)
    assert_rounding((np.sort(x, 1)[:, :-2:-1], x_float32.argmax(1)[:, None]), "TopK", x, [1])
    with pytest.raises(AssertionError, match=r"(?s)wrong.*axis.*element \["):
        assert_rounding(compute_softmax(x_float32).astype(dtype), "Softmax", x, axis=0)


def test_a_float16_kernel_gets_a_suggested_precision():
    x, g = draw_normal(8, 64, dtype=np.float16), draw_normal(64, dtype=np.float16)
    with pytest.raises(AssertionError, match=r"(?s)inaccurate.*precision='unfused'"):
        assert_rounding(compute_rms_norm(x, g), compute_rms_norm, x, g)
    assert_rounding(compute_rms_norm(x, g, 0.01), compute_rms_norm, x, g, eps=0.01, precision="unfused")


def test_a_large_fault_fails_at_any_declared_precision():
    x = draw_normal(4, 4096, dtype=ml_dtypes.bfloat16)
    g = draw_normal(4096, dtype=ml_dtypes.bfloat16)
    y = compute_rms_norm(x.astype(np.float32), g.astype(np.float32))
    for precision, factor in (None, 1.1), ("unfused", 1.1), (ml_dtypes.bfloat16, 1.25):
        with pytest.raises(AssertionError) as caught:
            assert_rounding((y * factor).astype(x.dtype), compute_rms_norm, x, g, precision=precision)
        assert "pass precision" not in str(caught.value)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_python_number_may_be_rounded_or_not(dtype):
    x = draw_normal(500, dtype=dtype)
    for factor in np.float32(0.1), np.float32(dtype(0.1)):
        assert_rounding((x.astype(np.float32) * factor).astype(dtype), "Mul", x, 0.1)
    assert_rounding((np.arange(9, dtype=np.float32) / 7).astype(dtype), "Div", np.arange(9), 7)


def test_undecided_and_empty_outputs_do_not_pass():
    with pytest.raises(AssertionError, match="undecided"):
        assert_rounding(np.float32([0]), "Relu", np.float32([np.nan]))
    with pytest.raises(InputError, match="no elements"):
        assert_rounding(draw_normal(0), "Exp", draw_normal(0))


def test_assert_rounding_and_tolerance_need_no_worker_or_extra():
    code = """
import sys, numpy as np, psutil
import studykit
x = np.linspace(-1, 1, 9, dtype="f")
studykit.assert_rounding(np.exp(x), "Exp", x)
assert studykit.tolerance("Exp", "float32").evidence() and not psutil.Process().children()
assert not {"matplotlib", "ipywidgets", "py_mini_racer", "onnxruntime"} & sys.modules.keys()
sys.modules["matplotlib"] = None
try:
    studykit.plots
except studykit.InputError as error:
    print(error)
"""
    assert "[notebooks]" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("g_idx", [None, np.zeros(16, np.int32)])
def test_packed_weights_keep_their_type(g_idx):
    a, scales = draw_normal(3, 16), np.array([[0.5], [0.25]], np.float32)
    packed = np.full((2, 1, 8), 0x9B, np.uint8)  # 11 and 9, minus the zero point of 8
    y = a @ (np.tile(np.float32([3, 1]), 8) * scales).T
    inputs = "com.microsoft.MatMulNBits", a, packed, scales, None, g_idx
    assert_rounding(y, *inputs, K=16, N=2, block_size=16)
    with pytest.raises(AssertionError, match="wrong"):
        assert_rounding(-y, *inputs, K=16, N=2, block_size=16)


@pytest.mark.parametrize("positions", [[[1]], np.array([[1]])])
def test_positions_stay_integers(positions):
    x, cos, sin = np.float32([[[1, 2]]]), np.float32([[1], [0]]), np.float32([[0], [1]])
    assert_rounding(np.float32([[[-2, 1]]]), "com.microsoft.RotaryEmbedding", x, positions, cos, sin)


def test_an_op_without_a_schema_may_have_several_outputs():
    x, g = draw_normal(4, 16), draw_normal(16)
    y = compute_rms_norm(x, g, 1e-5)
    inverse = 1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + np.float32(1e-5))
    assert_rounding((y, inverse), "SimplifiedLayerNormalization", x, g)
    with pytest.raises(AssertionError, match="of output 1"):
        assert_rounding((y, 2 * inverse), "SimplifiedLayerNormalization", x, g)
    with pytest.raises(AssertionError, match="undecided"):
        assert_rounding((y, inverse, y), "SimplifiedLayerNormalization", x, g)
