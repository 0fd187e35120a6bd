"""The plots of results."""

import json

import numpy as np
import pytest
from matplotlib import pyplot as plt
from support import draw_normal, list_plot_texts, make_single_node_case

import studykit
from studykit import plots
from studykit.case import Case, Node

STUDY_PLOTS = [
    "error_map",
    "exceedance",
    "growth",
    "heatmap",
    "histogram",
    "limits",
    "magnitude",
    "sample_size",
    "separation",
]


@pytest.fixture(autouse=True)
def figure_cleanup():
    yield
    plt.close("all")


@pytest.mark.parametrize("name", STUDY_PLOTS)
def test_each_plot_draws_on_the_supplied_axes(small_results, name):
    for results in (
        small_results,
        small_results.select(op="MatMul" if name == "limits" else "Sigmoid", dtype="float32"),
    ):
        ax = plt.subplots()[1]
        assert getattr(plots, name)(results, ax=ax) is ax
        assert list_plot_texts(ax)
        assert ax.lines or ax.patches or ax.images


def test_nothing_is_dropped_from_a_plot():
    case = make_single_node_case("Exp", np.float32([0, 1, 2, 3]))
    results = studykit.check(
        case.to_model(),
        case.inputs,
        {"y": np.float32([1, np.nan, np.inf, 20])},
        provider=["recorded", lambda *_: 1 / 0],
    )
    for plot in (plots.histogram, plots.exceedance, plots.magnitude, plots.sample_size, plots.growth):
        labels = " ".join(list_plot_texts(plot(results)))
        assert "2 wrong NaN or ∞" in labels
        assert "1 failed): no result" in labels
    assert "failed" in list_plot_texts(plots.heatmap(results))


def test_tolerances_appear_in_the_exceedance_plot(small_results):
    labels = list_plot_texts(plots.exceedance(small_results.select(op="BatchNormalization", dtype="float32")))
    assert {"WPT: 6 ULP", "proposed: no ULP tolerance holds"} <= set(labels)


@pytest.mark.parametrize("name", plots.__all__)
def test_a_plot_of_an_empty_selection_lists_the_available_values(small_results, name):
    with pytest.raises(studykit.InputError, match="no row has the dtype 'bfloat16'; there are 'float32', 'float16'"):
        getattr(plots, name)(small_results.select(op="Exp", dtype="bfloat16"))
    assert not plt.get_fignums()


def test_lines_that_coincide_differ_in_width_and_colour():
    providers = ["emulated", "emulated:order=pairwise", "emulated:fma=1"]
    results = studykit.run(studykit.Study(ops="Abs", dtypes="float32", providers=providers, draws=1))
    lines = plots.growth(results).lines[:3]
    assert lines[0].get_linewidth() > lines[1].get_linewidth() > lines[2].get_linewidth()
    assert len({line.get_color() for line in lines}) == 3


def test_no_curve_or_percentile_exceeds_the_largest_distance():
    grid = {"shapes": [[[16, 64], [64, 16]]], "domains": ["uniform(-1, 1)"], "draws": 2}
    results = studykit.run(studykit.Study(dtypes="float32", providers="emulated", op={"MatMul": grid}))
    max_distance = results.frame.max_distance.max()
    curve = next(line for line in studykit.plots.exceedance(results).lines if line.get_drawstyle() == "steps-post")
    assert max_distance > 16
    assert max(curve.get_xdata()) == max_distance
    assert all(row["p999"] <= max_distance for row in results.tolerances().rows)


def test_nodes_with_a_common_name_suffix_get_separate_bars():
    names = [f"/encoder/layer.{i}/attention/output/LayerNorm/activation/Tanh" for i in range(2)]
    nodes = [Node("Tanh", ["x"], ["t"], {}, names[0]), Node("Tanh", ["t"], ["y"], {}, names[1])]
    case = Case("m", nodes, {"x": draw_normal(256)}, ["y"])
    results = studykit.check(case.to_model(), case.inputs, layers=True)
    ax = plots.effects(results)
    assert [bar.get_width() for bar in ax.patches] == sorted(filter(None, results.values("effect")), reverse=True)
    assert len({label.get_text() for label in ax.get_yticklabels()}) == 2


def test_reported_failures_are_drawn_without_an_audit(tmp_path):
    message = "actual 1 should be close enough to expected 2 by ULP distance: expected a number less than or equal to 6 but got 8"
    subtests = [{"name": "tanh float32", "status": "FAIL", "message": message}]
    suite = {"test": "/webnn/conformance_tests/tanh.https.any.html", "status": "OK", "subtests": subtests}
    (tmp_path / "report.json").write_text(json.dumps({"results": [suite]}))
    ax = plots.reported(studykit.triage(tmp_path / "report.json"), audit=None)
    assert {line.get_label(): list(line.get_xdata()) for line in ax.lines} == {"tolerance": [6], "reported": [8]}
