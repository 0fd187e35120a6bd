"""Convolution and attention have the same results and bounds whether or not they are evaluated in blocks."""

import numpy as np
import pytest

from studykit.generators.study_cases import generate_grid_points
from studykit.ops import OPS, attention_core, conv
from studykit.verdict import CaseJudge


@pytest.mark.parametrize(
    "op",
    ["Conv", "ConvTranspose", "Attention", "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention"],
)
def test_blocked_and_unblocked_evaluation_agree(op, monkeypatch):
    cases = [
        point.draw_case(OPS[op].domains[0], 0, 0) for point in generate_grid_points(OPS[op], ["float16"], OPS[op].grid)
    ]
    unblocked_results = [CaseJudge(case).get_oracle().baseline_bounds[0] for case in cases]
    monkeypatch.setattr(conv, "_MAX_PATCH_ELEMENTS", 50)
    monkeypatch.setattr(attention_core, "_MAX_SCORE_COUNT", 0)
    monkeypatch.setattr(attention_core, "_BLOCK_SCORE_COUNT", 300)
    for case, unblocked in zip(cases, unblocked_results, strict=True):
        blocked = CaseJudge(case).get_oracle().baseline_bounds[0]
        np.testing.assert_allclose(blocked.exact, unblocked.exact, atol=1e-12)
        np.testing.assert_allclose(blocked.bound, unblocked.bound, rtol=1e-6, atol=1e-30)
