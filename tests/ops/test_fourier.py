"""Verdicts for DFT."""

import numpy as np
import pytest
from support import draw_normal, judge_outputs, make_single_node_case

f32 = np.float32


@pytest.mark.parametrize("length", [256, 400, 997])
@pytest.mark.parametrize("tone", [0, 300])
def test_a_float32_fft_is_rounding_and_an_unreduced_phase_is_not(length, tone):
    indices = np.arange(length)
    x = (draw_normal(length) + tone * np.cos(2 * np.pi * 8 * indices / length)).astype(f32)
    phases = f32(-2 * np.pi) * np.outer(indices, indices).astype(f32) / f32(length)
    results = np.fft.fft(x.astype(np.complex64)), (np.cos(phases) + 1j * np.sin(phases)) @ x
    fast, direct = (
        judge_outputs(make_single_node_case("DFT", x[None, :, None]), y.view(f32).reshape(1, -1, 2)) for y in results
    )
    assert fast.verdict == "rounding"
    assert direct.verdict == "inaccurate"
    assert "phase" in direct.cause


def test_the_transform_of_a_pure_tone_is_judged_by_its_peaks():
    x = np.cos(2 * np.pi * 8 * np.arange(400) / 400).astype(f32)
    y = np.fft.fft(x.astype(np.complex64)).view(f32).reshape(1, -1, 2)
    case = make_single_node_case("DFT", x[None, :, None])
    assert [judge_outputs(case, output).verdict for output in (y, y * 0)] == ["rounding", "wrong"]
