"""Integer quantization: per-axis scales, near ties and generated inputs."""

import kernels
import numpy as np
import pytest
from support import judge_outputs, make_single_node_case

import studykit
from studykit import InputError, Study
from studykit.arithmetic import Arithmetic
from studykit.generators.study_cases import StudyCaseGenerator
from studykit.graph import evaluate_graph, round_outputs

f32 = np.float32


def test_scales_along_the_last_axis_are_named_wherever_they_matter():
    study = Study(ops="QuantizeLinear,DequantizeLinear", providers=[kernels.quantize_along_last_axis], evidence=False)
    results = studykit.run(study)
    judged = results.frame[results.frame.verdict.isin(["rounding", "inaccurate", "wrong"])]
    for row in judged.itertuples():
        case = results.case(row.case)
        rank = next(iter(case.inputs.values())).ndim
        misplaced = case.nodes[0].attrs["axis"] % rank != rank - 1
        assert (row.verdict == "wrong") == misplaced == ("along the last axis" in row.cause), (row.case, row.cause)
    assert (judged.verdict == "wrong").sum() > 50


def test_drawn_requantizations_are_not_saturated():
    for case in StudyCaseGenerator(Study(ops="QLinearConv,QLinearMatMul", draws=2)):
        (y,) = round_outputs(evaluate_graph(case, Arithmetic()))
        assert np.isin(y, [np.iinfo(y.dtype).min, np.iinfo(y.dtype).max]).mean() <= 0.3, case.name


def test_a_quantization_step_may_differ_only_across_a_near_tie():
    def judge_quantized_code(x, scale, y):
        """Return the verdict when `x` is quantized with `scale` to the code `y`."""
        case = make_single_node_case("QuantizeLinear", f32([x, 5]), f32(scale), np.int8(0))
        return judge_outputs(case, np.int8([y, round(5 / scale)])).verdict

    assert [judge_quantized_code(0.25, 0.1, y) for y in (1, 2, 3, 4)] == ["wrong", "rounding", "rounding", "wrong"]
    assert [judge_quantized_code(0.24, 0.1, y) for y in (2, 3)] == ["rounding", "wrong"]
    assert [judge_quantized_code(1.25, 0.5, y) for y in (2, 3)] == [
        "rounding",
        "wrong",
    ]  # nothing rounds, so the tie goes to even


def test_a_scale_of_the_wrong_length_is_rejected_by_name():
    with pytest.raises(InputError, match="the scale has 3 values, but axis 1 has length 4"):
        judge_outputs(
            make_single_node_case("DequantizeLinear", np.ones((3, 4), np.int8), np.ones(3, f32)), np.ones((3, 4), f32)
        )
