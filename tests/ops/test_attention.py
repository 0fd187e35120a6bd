"""Attention and rotary embeddings, against kernels written here in numpy."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import draw_normal, judge_outputs, make_single_node_case

from studykit.case import Case, Node

f32, f16, bf16 = np.float32, np.float16, ml_dtypes.bfloat16
PAST_LENGTH = 70


def compute_flash_attention(q, k, v, visible=True, scale=None, heads=None, block=32):
    """Return attention by an online softmax in float32, with probabilities rounded to the tensors' dtype."""
    dtype = q.dtype
    heads = np.arange(q.shape[1]) // (q.shape[1] // k.shape[1]) if heads is None else heads
    q, k, v = q.astype(f32), k.astype(f32)[:, heads], v.astype(f32)[:, heads]
    scores = np.where(visible, q @ k.mT * f32(scale or q.shape[-1] ** -0.5), -np.inf)
    running_max, total, y = np.full((*q.shape[:-1], 1), -1e30, f32), 0, 0
    for start in range(0, k.shape[2], block):
        block_scores = scores[..., start : start + block]
        previous_max = running_max
        running_max = np.maximum(running_max, block_scores.max(-1, keepdims=True))
        exponentials = np.exp(block_scores - running_max)
        factor = np.exp(previous_max - running_max)
        total = total * factor + exponentials.sum(-1, keepdims=True)
        y = y * factor + exponentials.astype(dtype).astype(f32) @ v[:, :, start : start + block]
    return (y / np.where(total == 0, 1, total)).astype(dtype)


def make_case_with_past(dtype, query_scale=1.0):
    """Return (a causal Attention case with a key/value cache, its full q, k and v)."""
    q = (draw_normal(1, 4, 6, 32) * query_scale).astype(dtype)
    k, v = (draw_normal(1, 2, PAST_LENGTH + 6, 32, dtype=dtype, seed=seed) for seed in (1, 2))
    inputs = {
        "q": q,
        "k": k[:, :, PAST_LENGTH:],
        "v": v[:, :, PAST_LENGTH:],
        "pk": k[:, :, :PAST_LENGTH],
        "pv": v[:, :, :PAST_LENGTH],
    }
    node = Node("Attention", ["q", "k", "v", "", "pk", "pv"], ["y"], {"is_causal": 1})
    return Case("a", [node], inputs, ["y"], opset=23), (q, k, v)


def make_causal_mask(offset):
    """Return the mask in which query i sees keys up to i + `offset`."""
    return np.arange(PAST_LENGTH + 6) <= np.arange(6)[:, None] + offset


@pytest.mark.parametrize("query_scale", [1, 12])
@pytest.mark.parametrize("dtype", [f32, f16, bf16])
def test_a_flash_kernel_is_rounding(dtype, query_scale):
    case, tensors = make_case_with_past(dtype, query_scale)
    assert judge_outputs(case, compute_flash_attention(*tensors, make_causal_mask(PAST_LENGTH))).verdict == "rounding"


@pytest.mark.parametrize("dtype", [f32, f16])
@pytest.mark.parametrize(
    "fault, expected_text",
    [
        ({"visible": make_causal_mask(0)}, "starts at the first key"),
        ({"visible": make_causal_mask(PAST_LENGTH - 1)}, "one too small"),
        ({"visible": True}, "is_causal ignored"),
        ({"visible": make_causal_mask(PAST_LENGTH) & (np.arange(PAST_LENGTH + 6) > 0)}, "drops its first key"),
        ({"heads": [0, 1, 0, 1]}, "tiled instead of interleaved"),
        ({"scale": 1.0}, "scale of 1"),
        ({"scale": 0.16}, "scale of 0.16"),
    ],
)
def test_a_fault_is_named(dtype, fault, expected_text):
    case, tensors = make_case_with_past(dtype)
    y = compute_flash_attention(*tensors, **{"visible": make_causal_mask(PAST_LENGTH)} | fault)
    result = judge_outputs(case, y)
    assert result.verdict == "wrong", result.cause
    assert expected_text in result.cause


def test_a_saturated_softmax_keeps_a_tight_bound():
    case, tensors = make_case_with_past(bf16, 40)
    y = compute_flash_attention(*tensors, make_causal_mask(PAST_LENGTH))
    assert judge_outputs(case, (y.astype(f32) * 1.05).astype(bf16)).verdict == "wrong"


def test_a_fully_masked_row_is_zero():
    q, k, v = (draw_normal(1, 2, 4, 8, seed=seed) for seed in range(3))
    mask = np.tri(4, k=-1, dtype=bool)
    case = make_single_node_case("Attention", q, k, v, mask, opset=23)
    y = compute_flash_attention(q, k, v, mask)
    corrupted = np.where(np.arange(4)[:, None] == 0, np.nan, y).astype(f32)
    assert [judge_outputs(case, output).verdict for output in (y, corrupted)] == ["rounding", "wrong"]


def test_a_row_that_the_lowest_float_masks_is_the_mean_of_the_values():
    q, k, v = (draw_normal(1, 2, 4, 8, seed=seed) for seed in range(3))
    is_visible = np.tri(4, k=-1, dtype=bool)
    y = compute_flash_attention(q, k, v, is_visible)
    y[:, :, 0] = v.mean(2)
    mask = np.where(is_visible, 0, np.finfo(f32).min).astype(f32)
    assert judge_outputs(make_single_node_case("Attention", q, k, v, mask, opset=23), y).verdict == "rounding"


def test_the_unused_end_of_a_cache_may_hold_anything():
    q = draw_normal(1, 1, 16)
    k = draw_normal(1, 1, 16, seed=1)
    v = draw_normal(1, 1, 16, seed=2)
    past = draw_normal(1, 1, 8, 16)
    case = make_single_node_case("com.microsoft.GroupQueryAttention", q, k, v, past, past, np.int32([3]), np.int32(4))
    node = replace(case.nodes[0], outputs=["y", "k", "v"], attrs={"num_heads": 1, "kv_num_heads": 1})
    case = replace(case, nodes=[node], outputs=node.outputs)
    keys = past.copy()
    values = past.copy()
    keys[0, 0, 3], values[0, 0, 3] = k, v
    y = compute_flash_attention(q[None], keys[:, :, :4], values[:, :, :4])[0]
    assert judge_outputs(case, y, keys, values).verdict == "rounding"
    assert judge_outputs(case, y, past, values).verdict == "wrong"


@pytest.mark.parametrize("interleaved", [0, 1])
def test_the_wrong_rotary_layout_is_named(interleaved):
    x, angles = draw_normal(1, 2, 5, 8), draw_normal(1, 5, 4)
    rotation = np.exp(1j * angles)[:, None]
    paired = ((x[..., 0::2] + 1j * x[..., 1::2]) * rotation).view(f32)
    split_halves = (x[..., :4] + 1j * x[..., 4:]) * rotation
    results = [np.concatenate([split_halves.real, split_halves.imag], -1), paired]
    case = make_single_node_case(
        "RotaryEmbedding", x, rotation.real[:, 0], rotation.imag[:, 0], opset=23, interleaved=interleaved
    )
    correct = judge_outputs(case, results[interleaved])
    wrong = judge_outputs(case, results[1 - interleaved])
    assert (correct.verdict, wrong.verdict) == ("rounding", "wrong")
    assert "interleaved" in wrong.cause


@pytest.mark.parametrize("dtype, mask_value", [(f16, -1e4), (f16, -65504), (f32, np.finfo(f32).min)])
def test_a_padded_row_must_lie_in_the_range_of_the_values(dtype, mask_value):
    q, k, v = (draw_normal(1, 2, 16, 8, seed=seed, dtype=dtype) for seed in range(3))
    is_visible = np.tri(16, k=-2, dtype=bool)
    case = make_single_node_case("Attention", q, k, v, np.where(is_visible, 0, mask_value).astype(dtype), opset=23)
    y = compute_flash_attention(q, k, v, is_visible)
    assert judge_outputs(case, y).verdict == "rounding"
    y[:, :, :2] = 5
    assert judge_outputs(case, y).verdict == "wrong"


def test_a_wrong_scale_is_flagged_despite_outlier_channels():
    q, k, v = (draw_normal(1, 2, 32, 64, seed=seed) for seed in range(3))
    q[..., 0], k[..., 0] = q[..., 0] + 30, k[..., 0] + 60
    tensors = [x.astype(f16) for x in (q, k, v)]
    case = make_single_node_case("Attention", *tensors, opset=23)
    assert judge_outputs(case, compute_flash_attention(*tensors, scale=0.125)).verdict == "rounding"
    assert judge_outputs(case, compute_flash_attention(*tensors, scale=0.1375)).verdict == "wrong"
