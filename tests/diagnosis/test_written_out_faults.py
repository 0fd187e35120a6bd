"""A formula gets the causes that the op which it writes out gets, in the formula's own names."""

import numpy as np
import pytest
from scipy.special import erf
from support import draw_normal

import studykit

X, GAIN, BIAS = draw_normal(16, 16), draw_normal(16, seed=1), draw_normal(16, seed=2)


def normalize(x, gain, bias, eps=1e-3):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * gain + bias


def compute_erf_gelu(x):
    return 0.5 * x * (1 + erf(x / 2**0.5))


def compute_tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


CENTRED = X - X.mean(-1, keepdims=True)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (CENTRED / np.sqrt(X.var(-1, keepdims=True, ddof=1) + 1e-3) * GAIN + BIAS, "a variance divided by n − 1"),
        (CENTRED / (X.std(-1, keepdims=True) + 1e-3) * GAIN + BIAS, "epsilon added outside the square root"),
        (normalize(X.T, 1, 0).T * GAIN + BIAS, "along axis 0"),
        (normalize(X, GAIN[:, None], BIAS), "'gain' applied along axis 0"),
        (normalize(X, np.repeat(GAIN[::4], 4), BIAS), "first lane's value of 'gain'"),
        (normalize(X, GAIN, 2 * BIAS), "the bias 'bias' added twice"),
    ],
    ids=["unbiased", "outside", "reduction axis", "parameter axis", "lane", "bias"],
)
def test_a_fault_of_a_written_out_normalization_is_named(output, expected):
    with pytest.raises(AssertionError, match=f"wrong.*{expected}"):
        studykit.assert_rounding(output, normalize, X, GAIN, BIAS)


def test_a_one_pass_variance_is_inaccurate():
    x = X + 300
    mean = x.mean(-1, keepdims=True)
    variance = (x * x).mean(-1, keepdims=True) - mean * mean
    with pytest.raises(AssertionError, match=r"inaccurate.*one-pass variance"):
        studykit.assert_rounding((x - mean) / np.sqrt(variance + 1e-3) * GAIN + BIAS, normalize, x, GAIN, BIAS)


@pytest.mark.parametrize(
    ("kernel", "formula", "expected"),
    [
        (compute_erf_gelu, compute_tanh_gelu, "the erf form"),
        (compute_tanh_gelu, compute_erf_gelu, "the tanh form"),
        (lambda x: x / (1 + np.exp(-1.702 * x)), compute_tanh_gelu, "1.702"),
    ],
)
def test_another_form_of_gelu_is_named(kernel, formula, expected):
    with pytest.raises(AssertionError, match=f"wrong.*{expected}"):
        studykit.assert_rounding(kernel(X).astype(np.float32), formula, X)
