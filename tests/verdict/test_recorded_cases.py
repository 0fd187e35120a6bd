"""Verdicts for the labelled cases and GPU recordings in ../shared."""

import json

import pytest
from support import SHARED_DIRECTORY, needs_shared, require_providers

import studykit
from benchmarks import recordings
from studykit.verdicts import FLAGGED


@needs_shared
@pytest.mark.extended
@pytest.mark.slow
def test_recordings_of_a_gpu_get_their_labels(tmp_path):
    rows = recordings.judge_recordings(SHARED_DIRECTORY / "gpu", tmp_path)
    allowed = {"rounding": ["rounding"], "flagged": FLAGGED, "lossy": ["rounding", "inaccurate"]}
    assert len(rows) == 284
    assert not [row["case"] for row in rows if row["verdict"] not in allowed[row["expect"]]]
    expected_causes = {"MatMul": "Hopper", "Conv": "Winograd", "GroupNormalization": "reciprocal deviation"}
    expected_causes |= dict.fromkeys(("LSTM", "GRU"), "function is only as accurate")
    lossy_rows = [row for row in rows if row["expect"] == "lossy"]
    assert not [row["case"] for row in lossy_rows if expected_causes[row["op"]] not in row["cause"]]


EXPECTED_CAUSES = {
    "attention_causal_one_query_bad": "causal",
    "gqa_rotary_interleaved_bad": "rotary_interleaved",
    "gru_reset_order_bad": "linear_before_reset",
    "scatternd_add_duplicates_bad": "lost some of their updates",
    "stft_400_bad": "phase",
    "layernorm_split_fp16_outlier_bad": "overflow",
    "conv_same_upper_stride2_bad": "auto_pad",
    "conv_tf32_bad": "tf32",
    "lstm_reverse": "direction",
}


@needs_shared
def test_disputed_cases_get_their_expected_verdicts():
    for entry in json.loads((SHARED_DIRECTORY / "disputes" / "index.json").read_text()):
        require_providers(*entry["expect"])
        results = studykit.check(SHARED_DIRECTORY / "disputes" / entry["case"], provider=list(entry["expect"]))
        for provider, expected in entry["expect"].items():
            row = results.verdict(provider=provider)
            failure_context = entry["case"], provider, row["cause"]
            if expected == "flagged":
                assert row["verdict"] in FLAGGED, failure_context
                assert EXPECTED_CAUSES.get(entry["case"], "") in row["cause"], failure_context
            else:
                assert row["verdict"] == expected, failure_context


SHARED_CASE_INDEX = (
    json.loads((SHARED_DIRECTORY / "cases" / "index.json").read_text()) if SHARED_DIRECTORY.is_dir() else []
)


@needs_shared
@pytest.mark.parametrize("entry", SHARED_CASE_INDEX, ids=lambda entry: entry["case"])
def test_shared_cases_get_their_expected_verdicts(entry):
    require_providers(entry["provider"])
    provider_row, recorded_row = studykit.check(
        SHARED_DIRECTORY / "cases" / entry["case"], provider=[entry["provider"], "recorded"]
    ).records()
    assert recorded_row["verdict"] == "rounding"
    expected_verdicts = FLAGGED if entry["flagged"] else ("rounding",)
    assert provider_row["verdict"] in expected_verdicts, provider_row["cause"]
    if entry["case"].startswith("fuse_"):
        assert provider_row["mechanism"] in ("Pad_Fusion", "QDQSelectorActionTransformer")
        assert provider_row["mechanism"] in provider_row["cause"]


@needs_shared
@pytest.mark.parametrize("name", ["layernorm_split_fp16_outlier", "topk_near_ties_fp16", "conv_same_upper_stride2"])
def test_disputed_cases_get_their_expected_verdicts_on_each_provider_alone(name):
    index = json.loads((SHARED_DIRECTORY / "disputes" / "index.json").read_text())
    for entry in (entry for entry in index if entry["case"].startswith(name)):
        for provider, expected in entry["expect"].items():
            require_providers(provider)
            (verdict,) = studykit.check(SHARED_DIRECTORY / "disputes" / entry["case"], provider=provider).values(
                "verdict"
            )
            assert verdict in (FLAGGED if expected == "flagged" else [expected]), (entry["case"], provider)
