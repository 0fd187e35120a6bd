"""Outputs without a reference formula, an informative bound or any element are undecided."""

from dataclasses import replace

import numpy as np
import pytest
from support import draw_normal, judge_outputs, make_single_node_case, save_case_directory

import studykit
from studykit.case import Case, Node

f32 = np.float32


def test_an_unknown_op_gives_its_distances(tmp_path):
    x = draw_normal(4, 4) + 4 * np.eye(4, dtype=f32)
    inverse = np.linalg.inv(x)
    directory = save_case_directory(
        tmp_path / "case", make_single_node_case("com.microsoft.Inverse", x), inverse * f32(1.01)
    )
    on_cpu, _ = studykit.check(directory, provider=["cpu", lambda model, inputs: [inverse * f32(2)]]).records()
    assert on_cpu["verdict"] == "undecided"
    assert "from the expected output" in on_cpu["cause"]
    assert (on_cpu["from_expected"], on_cpu["from_others"]) == pytest.approx((0.01, 0.5), rel=0.02)


def test_an_attribute_that_a_later_runtime_adds_is_not_guessed():
    result = judge_outputs(make_single_node_case("com.microsoft.QuickGelu", draw_normal(4), beta=2.0), draw_normal(4))
    assert result.verdict == "undecided"
    assert "attribute beta" in result.cause


def test_an_index_that_rounding_decides_leaves_the_result_undecided():
    x = f32([0.1, 0.3]) * np.ones((2, 1), f32)
    nodes = [
        Node("ReduceSum", ["x0", "axis"], ["s"]),
        Node("ArgMax", ["s"], ["i"]),
        Node("ScatterND", ["z", "i", "u"], ["y"]),
    ]
    case = replace(
        make_single_node_case("Add", x), nodes=nodes, constants={"axis": np.array([1]), "z": f32([0, 0]), "u": f32([1])}
    )
    assert {judge_outputs(case, f32(y)).verdict for y in ([1, 0], [0, 1])} == {"rounding", "undecided"}


def test_a_vacuous_budget_is_undecided():
    x = np.array([[1e8, 1, -1e8, 0.5]] * 3, f32)
    case = make_single_node_case("ReduceSum", x, np.array([1]))
    assert judge_outputs(case, np.full((3, 1), 0.5, f32)).verdict == "undecided"


def test_an_op_that_the_oracle_lacks_is_undecided_by_name():
    result = judge_outputs(make_single_node_case("com.microsoft.Inverse", draw_normal(3, 3)), f32(1))
    assert result.verdict == "undecided"
    assert "Inverse" in result.cause


def test_an_unknown_op_affects_only_the_outputs_that_depend_on_it():
    x = draw_normal(3, 3)
    case = Case("two", [Node("com.microsoft.Inverse", ["x"], ["d"]), Node("Exp", ["x"], ["y"])], {"x": x}, ["d", "y"])
    assert judge_outputs(case, f32(1), np.exp(x)).verdict == "undecided"
    assert judge_outputs(case, f32(1), np.exp(x) + 1).verdict == "wrong"


def test_an_empty_output_is_undecided():
    case = make_single_node_case("Exp", draw_normal(0, 4))
    row = studykit.check(case.to_model(), case.inputs).verdict()
    assert row["verdict"] == "undecided"
    assert "no elements" in row["cause"]
