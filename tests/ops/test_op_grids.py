"""The grids of the attention, recurrent, Fourier, scatter, sampling and onnxruntime ops, run on cpu."""

import pytest
from int8_saturation import find_wrong_cases_excluding_saturation

import studykit
from studykit.ops import FAMILY_OF, OPS

COMPOSITE_FAMILIES = [
    *("attention", "rotary", "recurrent", "fourier", "einsum", "scatter", "grid_sampling"),
    *("ort_attention", "ort_group_query_attention", "ort_block_quantized", "ort_quantized"),
    *("ort_fused_activations", "ort_fused_norms", "ort_fused_products"),
]


@pytest.mark.extended
@pytest.mark.slow
def test_cpu_is_wrong_on_none_of_the_composite_op_grids():
    assert set(COMPOSITE_FAMILIES) <= set(FAMILY_OF.values())
    ops = [name for name, family in FAMILY_OF.items() if family in COMPOSITE_FAMILIES and OPS[name].grid]
    results = studykit.run(studykit.Study(ops=ops, providers="cpu", draws=1, evidence=False))
    frame = results.frame
    assert "undecided" not in set(frame.verdict)
    assert not find_wrong_cases_excluding_saturation(results)
    assert set(ops) - set(frame[frame.verdict == "rounding"].op) == {"com.microsoft.BiasSplitGelu"}  # cpu lacks it
