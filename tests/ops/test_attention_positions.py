"""The causal alignment of MultiHeadAttention, and the position ids and softcap of GroupQueryAttention."""

import numpy as np
import pytest
from support import draw_normal, judge_outputs, make_single_node_case, require_providers

import studykit
from studykit.case import Case, Node
from studykit.providers import make_provider

HEAD_SIZE = 16


def build_multi_head_case(query_count, key_count):
    """Return a causal single-head MultiHeadAttention case with these query and key counts."""
    query = draw_normal(1, query_count, HEAD_SIZE)
    key = draw_normal(1, key_count, HEAD_SIZE, seed=1)
    value = draw_normal(1, key_count, HEAD_SIZE, seed=2)
    return make_single_node_case("com.microsoft.MultiHeadAttention", query, key, value, num_heads=1, unidirectional=1)


def compute_causal_attention(case, offset):
    """Return the attention output of `case` when query i sees keys up to i + `offset`."""
    query, key, value = case.inputs.values()
    is_visible = np.arange(key.shape[1]) <= np.arange(query.shape[1])[:, None] + offset
    powers = np.exp(query @ key.mT / 4) * is_visible
    return powers / powers.sum(-1, keepdims=True) @ value


def check_on_provider(case, provider):
    """Return the result row of `case` on `provider`, skipping the test if that is unavailable."""
    require_providers(provider)
    return studykit.check(case.to_model(), case.inputs, provider=provider).verdict()


@pytest.mark.parametrize(
    "provider, query_count, key_count", [("cpu", 1, 7), ("webgpu", 1, 7), ("webgpu", 3, 7), ("cpu", 7, 3)]
)
def test_real_causal_masks_are_rounding(provider, query_count, key_count):
    assert check_on_provider(build_multi_head_case(query_count, key_count), provider)["verdict"] == "rounding"


@pytest.mark.parametrize("query_count", [1, 3])
def test_the_mask_aligns_with_the_last_key(query_count):
    case = build_multi_head_case(query_count, 7)
    assert judge_outputs(case, compute_causal_attention(case, 7 - query_count)).verdict == "rounding"
    assert judge_outputs(case, compute_causal_attention(case, 0)).verdict == "wrong"


def test_the_cpus_mixed_alignment_is_named():
    assert "only the last query" in check_on_provider(build_multi_head_case(3, 7), "cpu@1.32.0")["cause"]


def build_grouped_case(position_ids, token_count=4, past_count=0, **attrs):
    """Return a rotary GroupQueryAttention case with explicit `position_ids`."""
    batch_size, total = len(position_ids), past_count + token_count
    angles = draw_normal(64, HEAD_SIZE // 2)
    inputs = {name: draw_normal(batch_size, token_count, HEAD_SIZE, seed=seed) for seed, name in enumerate("qkv")}
    if past_count:
        inputs["past_k"], inputs["past_v"] = draw_normal(2, batch_size, 1, past_count, HEAD_SIZE)
    inputs |= {"lengths": np.full(batch_size, total - 1, np.int32), "total": np.array(total, np.int32)}
    inputs |= {"cos": np.cos(angles), "sin": np.sin(angles), "ids": np.array(position_ids)}
    names = ["q", "k", "v", "past_k", "past_v", "lengths", "total", "cos", "sin", "ids"]
    attrs |= {"num_heads": 1, "kv_num_heads": 1, "do_rotary": 1}
    outputs = ["y", "present_k", "present_v"]
    node = Node("com.microsoft.GroupQueryAttention", [name if name in inputs else "" for name in names], outputs, attrs)
    return Case("grouped", [node], inputs, outputs)


@pytest.mark.parametrize(
    "options",
    [
        {"position_ids": [[5, 9, 2, 30]]},
        {"position_ids": [[5, 6, 7, 8], [0, 0, 1, 2]]},
        {"position_ids": [[0, 1, 2, 3, 4, 5]]},
        {"position_ids": [[3, 4, 9]], "token_count": 2, "past_count": 3},
        {"position_ids": [[3, 9], [20, 11]], "token_count": 1, "past_count": 3},
        {"position_ids": [[0, 1, 2, 3]], "softcap": -1.5},
    ],
    ids=str,
)
def test_documented_grouped_attention_is_rounding_on_cpu(options):
    assert check_on_provider(build_grouped_case(**options), "cpu")["verdict"] == "rounding"


def test_ignored_position_ids_are_wrong():
    ignoring = make_provider("emulated").run(build_grouped_case([[0, 1, 2, 3]])).outputs
    assert judge_outputs(build_grouped_case([[5, 9, 2, 30]]), *ignoring).mechanism == "position ids"


def test_a_negative_softcap_must_not_cap():
    def build_case(softcap):
        return make_single_node_case("Attention", *draw_normal(3, 1, 2, 5, 8), opset=23, softcap=softcap)

    uncapped, capped = (make_provider("emulated").run(build_case(cap)).outputs[0] for cap in (0.0, 1.5))
    assert judge_outputs(build_case(-1.5), uncapped).verdict == "rounding"
    assert judge_outputs(build_case(-1.5), capped).verdict == "wrong"
