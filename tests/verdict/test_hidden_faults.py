"""Faults that a wide 16-bit budget admits are flagged, and the correct kernels beside them are not."""

import ml_dtypes
import numpy as np
import pytest
from scipy.special import erf
from support import draw_normal, judge_outputs, make_single_node_case

import studykit
from studykit.case import Case, Node

F16, BF16 = np.float16, ml_dtypes.bfloat16
half_dtypes = pytest.mark.parametrize("dtype", [F16, BF16])


def get_failure(*arguments, **options):
    """Return the message with which `assert_rounding` fails."""
    with pytest.raises(AssertionError) as failure:
        studykit.assert_rounding(*arguments, **options)
    return str(failure.value)


def store(values, dtype):
    """Return `values` rounded to `dtype`, in float32."""
    return values.astype(dtype).astype(np.float32)


def make_gemm(dtype):
    """Return the inputs of a 32×4096×32 Gemm whose bias is about three times the rounding error, and its product."""
    a, b = draw_normal(32, 4096, dtype=dtype), draw_normal(4096, 32, dtype=dtype)
    bias = (draw_normal(32) * 40 * float(ml_dtypes.finfo(dtype).eps)).astype(dtype)
    return (a, b, bias), a.astype(np.float32) @ b.astype(np.float32)


@half_dtypes
@pytest.mark.parametrize(
    ("change", "expected"),
    [(lambda c: 2 * c, "twice"), (lambda c: np.roll(c, 1), "shifted"), (lambda c: 0 * c, "left out")],
)
def test_a_misplaced_small_bias_is_named(dtype, change, expected):
    inputs, product = make_gemm(dtype)
    bias = inputs[2].astype(np.float32)
    studykit.assert_rounding((product + bias).astype(dtype), "Gemm", *inputs)
    message = get_failure((product + change(bias)).astype(dtype), "Gemm", *inputs)
    assert "wrong" in message
    assert "bias" in message
    assert expected in message


@half_dtypes
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_local_fault_of_a_long_product_is_wrong(dtype, is_declared):
    options = {"accumulator": dtype} if is_declared else {}
    (a, b, _), _ = make_gemm(dtype)
    a[-1, -1] = 1.5
    zeroed = a.astype(np.float32) @ b.astype(np.float32)
    short_row = zeroed.copy()
    zeroed.flat[np.abs(zeroed + 2).argmin()] = 0
    short_row[-1] -= 1.5 * b[-1].astype(np.float32)
    for output in zeroed, short_row:
        assert ": wrong." in get_failure(output.astype(dtype), "MatMul", a, b, **options)


def sum_in_parts(a, b, part_count, dtype, order=slice(None)):
    """Return `a @ b` with an accumulator of `dtype` that adds `part_count` float32 parts in `order`."""
    total = np.float32(0)
    for terms in np.split(np.arange(a.shape[1]), part_count)[order]:
        total = store(total + a[:, terms].astype(np.float32) @ b[terms].astype(np.float32), dtype)
    return total.astype(dtype)


@half_dtypes
def test_partial_sums_in_16_bits_need_an_exact_match_or_a_declaration(dtype):
    (a, b, _), _ = make_gemm(dtype)
    studykit.assert_rounding(sum_in_parts(a, b, 8, dtype), "MatMul", a, b)
    name = np.dtype(dtype).name
    for output in sum_in_parts(a, b, 32, dtype), sum_in_parts(a, b, 8, dtype, slice(None, None, -1)):
        message = get_failure(output, "MatMul", a, b)
        assert ": inaccurate." in message
        assert f"pass accumulator={name!r}" in message
        studykit.assert_rounding(output, "MatMul", a, b, accumulator=name)


@half_dtypes
def test_a_convolution_that_adds_its_taps_in_16_bits_is_inaccurate(dtype):
    x, w = draw_normal(1, 64, 10, 10, dtype=dtype), draw_normal(8, 64, 3, 3, dtype=dtype)
    total = np.float32(0)
    for row, column in np.ndindex(3, 3):
        patch = x[:, :, row : row + 8, column : column + 8].astype(np.float32)
        total = store(total + np.einsum("nchw,oc->nohw", patch, w[:, :, row, column].astype(np.float32)), dtype)
    message = get_failure(total.astype(dtype), "Conv", x, w)
    assert ": inaccurate." in message
    assert "9 taps" in message


def run_flash_attention(q, k, v, head_size, key_count=None):
    """Return attention with unnormalised probabilities in the tensors' type, and the scale of `head_size`."""
    dtype = q.dtype
    q, k, v = (x.astype(np.float32) for x in (q, k[..., :key_count, :], v[..., :key_count, :]))
    scores = q @ k.mT * np.float32(head_size**-0.5)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (store(weights, dtype) @ v / weights.sum(-1, keepdims=True)).astype(dtype)


def test_flash_attention_with_the_scale_of_another_head_size_is_wrong():
    q, k, v = (draw_normal(1, 1, 32, 128, dtype=BF16, seed=seed) for seed in range(3))
    studykit.assert_rounding(run_flash_attention(q, k, v, 128), "Attention", q, k, v)
    message = get_failure(run_flash_attention(q, k, v, 132), "Attention", q, k, v)
    assert ": wrong." in message
    assert "scale of 0.087" in message


def compute_geglu(gate, up):
    return 0.5 * gate * (1 + erf(gate / 2**0.5)) * up


@pytest.mark.parametrize(("row_count", "stores_gelu"), [(2, True), (16, False)])
def test_the_tanh_form_in_an_unfused_geglu_is_wrong(row_count, stores_gelu):
    gate, up = draw_normal(row_count, 512, dtype=BF16), draw_normal(row_count, 512, dtype=BF16, seed=1)
    x = gate.astype(np.float32)

    def multiply(gelu):
        return ((store(gelu, BF16) if stores_gelu else gelu) * up.astype(np.float32)).astype(BF16)

    studykit.assert_rounding(multiply(compute_geglu(x, 1)), compute_geglu, gate, up, precision="unfused")
    tanh_form = 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))
    message = get_failure(multiply(tanh_form), compute_geglu, gate, up, precision="unfused")
    assert ": wrong." in message
    assert "tanh form" in message


def compute_rms_norm(x, weight, eps=1e-6):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * weight


@pytest.mark.parametrize(("row_count", "is_fused"), [(6, True), (12, False)])
def test_an_unfused_rms_norm_that_skips_terms_is_wrong(is_fused, row_count):
    x, weight = draw_normal(row_count, 4096, dtype=BF16), (1 + draw_normal(4096) / 10).astype(BF16)

    def run_kernel(term_count):
        def step(values):
            return values if is_fused else store(values, BF16)

        wide = x.astype(np.float32)
        mean = step(step(wide * wide)[:, :term_count].sum(-1, keepdims=True) / 4096)
        return (step(wide / step(np.sqrt(step(mean + np.float32(1e-6))))) * weight.astype(np.float32)).astype(BF16)

    studykit.assert_rounding(run_kernel(4096), compute_rms_norm, x, weight, precision="unfused")
    assert ": wrong." in get_failure(run_kernel(4064), compute_rms_norm, x, weight, precision="unfused")


@pytest.mark.parametrize("negation_count", [0, 14, 16, 60])
def test_exact_no_ops_do_not_hide_a_truncated_exp(negation_count):
    x = draw_normal(512)
    exact = np.exp(x.astype(float))
    nearest = exact.astype(np.float32)
    truncated = np.where(nearest > exact, np.nextafter(nearest, np.float32(0)), nearest)
    nodes = [Node("Exp", ["x"], ["t0"]), *(Node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(negation_count))]
    case = Case("chain", nodes, {"x": x}, [f"t{negation_count}"])
    assert judge_outputs(case, nearest).verdict == "rounding"
    assert judge_outputs(case, truncated).mechanism == "truncation"


def test_a_tail_without_digits_matters_only_at_the_scale_of_the_output():
    def run_gelu(x):
        return (np.float32(0.5) * x * (1 + erf(x * np.float32(0.5**0.5)))).astype(np.float32)

    x = np.append(1.5 * draw_normal(1000), np.float32([-5.7, -6.1]))
    result = judge_outputs(make_single_node_case("Gelu", x), run_gelu(x))
    assert result.verdict == "rounding"
    assert "no correct digit" in result.cause
    tail = np.linspace(-7, -5, 100, dtype=np.float32)
    assert judge_outputs(make_single_node_case("Gelu", tail), run_gelu(tail)).verdict == "inaccurate"


@pytest.mark.parametrize("addition_count", [15, 32, 200])
def test_repeated_additions_of_one_tensor_are_rounding(addition_count):
    x, total = draw_normal(256), draw_normal(256, seed=1)
    nodes = [Node("Add", [f"t{i}", "x"], [f"t{i + 1}"]) for i in range(addition_count)]
    case = Case("chain", nodes, {"x": x, "t0": total}, [f"t{addition_count}"])
    for _ in range(addition_count):
        total = total + x
    assert judge_outputs(case, total).verdict == "rounding"
    assert judge_outputs(case, total - x).verdict == "wrong"


def update_adamw(parameter, gradient, mean, variance, lr=1e-3, beta1=0.9, beta2=0.999, decay=0.01, step=2):
    mean = beta1 * mean + (1 - beta1) * gradient
    variance = beta2 * variance + (1 - beta2) * gradient * gradient
    update = mean / (1 - beta1**step) / (np.sqrt(variance / (1 - beta2**step)) + 1e-8)
    return parameter * (1 - lr * decay) - lr * update, mean, variance


def test_adam_with_float32_hyperparameters_is_not_wrong_but_a_missing_decay_is():
    inputs = draw_normal(1024), draw_normal(1024, seed=1), draw_normal(1024, seed=2) / 10, draw_normal(1024) ** 2 / 1e3
    studykit.assert_rounding(update_adamw(*inputs), update_adamw, *inputs)
    message = get_failure(update_adamw(*inputs, *np.float32([1e-3, 0.9, 0.999])), update_adamw, *inputs)
    assert ": inaccurate." in message
    assert "1 − 0.999 cancels" in message
    message = get_failure(update_adamw(*inputs, decay=0), update_adamw, *inputs)
    assert ": wrong." in message
    assert "pass " not in message


def compute_attention_gradients(q, k, v, output_gradient, narrow=lambda x: x, key_count=None):
    scale = q.shape[-1] ** -0.5
    scores = q @ k.T * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights = weights / weights.sum(-1, keepdims=True)
    weight_gradient = output_gradient @ v.T
    score_gradient = narrow(weights * (weight_gradient - (weights * weight_gradient).sum(-1, keepdims=True)))
    query_gradient = score_gradient[:, :key_count] @ k[:key_count] * scale
    return query_gradient, score_gradient.T @ q * scale, narrow(weights).T @ output_gradient


@pytest.mark.slow
@pytest.mark.extended
def test_a_flash_backward_pass_needs_only_its_operands_declared():
    inputs = [draw_normal(64, 32, dtype=F16, seed=seed) for seed in range(4)]

    def run_kernel(key_count=None):
        wide_inputs = (x.astype(np.float32) for x in inputs)
        return tuple(
            y.astype(F16) for y in compute_attention_gradients(*wide_inputs, lambda x: store(x, F16), key_count)
        )

    assert "pass operands='float16'" in get_failure(run_kernel(), compute_attention_gradients, *inputs)
    studykit.assert_rounding(run_kernel(), compute_attention_gradients, *inputs, operands="float16")
    assert ": wrong." in get_failure(run_kernel(-1), compute_attention_gradients, *inputs, operands="float16")


def compute_attention(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.slow
@pytest.mark.extended
def test_a_dropped_key_is_not_called_precision():
    q, (k, v) = draw_normal(32, 32, dtype=BF16), (draw_normal(2048, 32, dtype=BF16, seed=seed) for seed in (1, 2))
    q = (q.astype(np.float32) / 4).astype(BF16)
    assert "pass operands='bfloat16'" in get_failure(run_flash_attention(q, k, v, 32), compute_attention, q, k, v)
    message = get_failure(run_flash_attention(q, k, v, 32, -1), compute_attention, q, k, v)
    assert ": wrong." in message
    assert "pass " not in message


def test_a_missing_bias_in_a_deep_model_is_not_called_precision():
    layer_count, x = 20, draw_normal(16, 64, dtype=F16)
    constants, nodes = {}, []
    for i in range(layer_count):
        constants[f"w{i}"] = (draw_normal(64, 64, seed=i) / 32**0.5).astype(F16)
        constants[f"b{i}"] = (draw_normal(64, seed=i) / 200).astype(F16)
        nodes += [
            Node("MatMul", [f"x{i}", f"w{i}"], [f"p{i}"]),
            Node("Add", [f"p{i}", f"b{i}"], [f"s{i}"]),
            Node("Relu", [f"s{i}"], [f"x{i + 1}"]),
        ]
    case = Case("model", nodes, {"x0": x}, [f"x{layer_count}"], constants)

    def run_model(skipped_layer=None):
        y = x.astype(np.float32)
        for i in range(layer_count):
            bias = constants[f"b{i}"].astype(np.float32) * (i != skipped_layer)
            y = np.maximum(store(store(y @ constants[f"w{i}"].astype(np.float32), F16) + bias, F16), 0)
        return y.astype(F16)

    assert judge_outputs(case, run_model()).verdict == "rounding"
    result = judge_outputs(case, run_model(skipped_layer=15))
    assert (result.verdict, result.declaration) == ("wrong", None)
    assert "'b15' left out" in result.cause
    assert judge_outputs(case, run_model(skipped_layer=15), precision="float16").verdict == "wrong"


def test_an_unwritten_output_is_named():
    x = draw_normal(4, 64)
    assert "is all zeros" in get_failure(np.zeros_like(x), "Softmax", x)
    assert "equals the input 'input'" in get_failure(x, "Softmax", x)


def test_a_truncating_store_after_narrow_steps_is_named():
    q, k, v = (draw_normal(1, 1, 64, 64, dtype=BF16, seed=seed) for seed in range(3))
    scores = q.astype(np.float32) @ k.astype(np.float32).mT / 8
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    wide = store(weights, BF16) @ v.astype(np.float32) / weights.sum(-1, keepdims=True)
    truncated = (wide.view(np.uint32) & 0xFFFF0000).view(np.float32).astype(BF16)
    message = get_failure(truncated, "Attention", q, k, v)
    assert ": inaccurate." in message
    assert "truncat" in message


def test_corrupt_blocks_of_columns_are_located():
    a, b = draw_normal(8, 32), draw_normal(32, 128)
    product = a @ b
    product.reshape(8, 4, 2, 16)[:, :, 1] = draw_normal(8, 4, 16)
    assert "every other block of 16 indices of axis 1" in get_failure(product, "MatMul", a, b)


@half_dtypes
def test_a_constant_divisor_may_be_a_rounded_reciprocal(dtype):
    a, b = draw_normal(64, 64, dtype=dtype), draw_normal(64, 64, dtype=dtype, seed=1)
    output = store(store(a.astype(np.float32) + b, dtype) * store(np.float32(1 / 3), dtype), dtype)
    studykit.assert_rounding(output.astype(dtype), lambda a, b: (a + b) / 3, a, b, precision="unfused")


@pytest.mark.parametrize("formula", [lambda x: x * x, lambda x: x * x * 1 + 0, lambda x: (x * x - 0) / 1])
def test_a_neutral_constant_does_not_widen_the_budget(formula):
    x = draw_normal(8, dtype=BF16)
    one_ulp_off = ((x.astype(np.float32) ** 2).astype(BF16).view(np.uint16) + 1).view(BF16)
    assert "1.46 of its budget" in get_failure(one_ulp_off, formula, x, precision="unfused")


def test_no_advice_rests_on_the_size_of_a_few_sums_errors():
    x = draw_normal(16, 512, dtype=BF16)
    exponentials = np.exp(x.astype(np.float32))
    output = exponentials / np.delete(exponentials, 100, -1).sum(-1, keepdims=True)
    assert "pass " not in get_failure(output.astype(BF16), "Softmax", x)


def test_operands_may_be_narrower_than_16_bit_tensors():
    a, b = draw_normal(16, 64, dtype=F16), draw_normal(64, 16, dtype=F16)
    output = (store(a.astype(np.float32), BF16) @ store(b.astype(np.float32), BF16)).astype(F16)
    assert "pass operands='bfloat16'" in get_failure(output, "MatMul", a, b)


def test_an_option_that_is_no_name_is_refused():
    with pytest.raises(studykit.InputError, match="matrix unit must be a name"):
        studykit.assert_rounding(np.float32([1]), "Relu", np.float32([1]), unit=16)
