"""A 16-bit Conv or Gemm may store its product before it adds the bias, on any provider but the CPU."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import draw_normal, make_single_node_case

import studykit
from studykit.providers import make_provider
from studykit.verdict import CaseJudge
from studykit.verdicts import FLAGGED


def build_product_case(kind, dtype):
    """Return a case, its float32 product without the bias, and its bias, which broadcasts to the product."""
    bias = draw_normal(16, dtype=dtype) * dtype(8)
    if kind == "Conv":
        x = draw_normal(1, 8, 14, 14, dtype=dtype)
        weights = draw_normal(16, 8, 3, 3, dtype=dtype)
        windows = sliding_window_view(x.astype(np.float32), (3, 3), (2, 3))
        product = np.einsum("nchwij,mcij->nmhw", windows, weights.astype(np.float32))
        return (
            make_single_node_case("Conv", x, weights, bias, opset=22),
            product,
            bias.astype(np.float32)[:, None, None],
        )
    alpha = 0.3 if kind == "scaled Gemm" else 1.0
    a, b = draw_normal(128, 96, dtype=dtype), draw_normal(96, 16, dtype=dtype)
    product = alpha * (a.astype(np.float32) @ b.astype(np.float32))
    return make_single_node_case("Gemm", a, b, bias, alpha=alpha), product, bias.astype(np.float32)


def get_verdict(case, output, provider):
    """Return the verdict for `output` of `case` under the arithmetic model of `provider`."""
    return CaseJudge(case)([output], make_provider(provider).arithmetic_model).verdict


@pytest.fixture(params=[np.float16, ml_dtypes.bfloat16])
def dtype(request):
    return request.param


@pytest.mark.parametrize("kind", ["Conv", "Gemm", "scaled Gemm"])
def test_a_separate_bias_addition_is_accepted_on_any_provider_but_cpu(kind, dtype):
    case, product, bias = build_product_case(kind, dtype)
    output = (product.astype(dtype).astype(np.float32) + bias).astype(dtype)
    assert {get_verdict(case, output, name) for name in ("cuda", "recorded", "recorded:unit=none")} == {"rounding"}
    assert get_verdict(case, output, "cpu") in FLAGGED


def test_assert_rounding_accepts_a_separate_bias_addition(dtype):
    case, product, bias = build_product_case("Gemm", dtype)
    output = (product.astype(dtype).astype(np.float32) + bias).astype(dtype)
    studykit.assert_rounding(output, "Gemm", *case.inputs.values())


@pytest.mark.parametrize("kind", ["Conv", "Gemm"])
def test_another_error_of_the_same_size_is_flagged(kind, dtype):
    case, product, bias = build_product_case(kind, dtype)
    rounding_error = product.astype(dtype).astype(np.float32) - product
    assert get_verdict(case, (product - rounding_error + bias).astype(dtype), "recorded") in FLAGGED
