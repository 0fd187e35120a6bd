"""The tolerance explorer's widgets, without a browser."""

import pytest
from matplotlib import pyplot as plt

import studykit


@pytest.fixture(autouse=True)
def figure_cleanup():
    yield
    plt.close("all")


def test_the_explorer_trades_false_alarms_for_faults(small_results, tmp_path):
    explorer = studykit.explore(small_results, str(tmp_path / "limit.json"))
    explorer.pickers["op"].value, explorer.pickers["dtype"].value = "MatMul", "float32"
    explorer.pickers["domain"].value = "uniform(-1, 1)"
    fitted = explorer.chosen.rows[0]
    assert "False alarms: <b>0 of" in explorer.readout.value
    explorer.slider.value = 0.01
    assert "False alarms: <b>0 of" not in explorer.readout.value
    explorer.slider.value = 10000
    explorer.button.click()
    (row,) = studykit.Tolerances.load(tmp_path / "limit.json").rows
    assert row["atol"] == pytest.approx(fitted["atol"] * 10000)
    assert len(row["caught"]) < len(fitted["caught"])


def test_the_explorer_offers_only_rows_that_have_a_tolerance(small_results):
    offered = studykit.explore(small_results).table.rows
    table = small_results.tolerances()
    assert len(offered) == sum(not row["no_limit"] for row in table.rows)
    assert 0 < len(offered) < len(table)


def test_the_explorer_builds_a_table_op_by_op(small_results, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    explorer = studykit.explore(small_results, "~/limits.json")
    explorer.pickers["op"].value, explorer.pickers["dtype"].value = "Exp", "float32"
    fitted = explorer.chosen.rows[0]["ulp"]
    explorer.slider.value = 10
    assert f"ULP distance of <b>{fitted * 10}</b>" in explorer.readout.value
    explorer.add.click()
    explorer.pickers["op"].value = "MatMul"
    assert explorer.slider.value == 1
    explorer.add.click()
    explorer.button.click()
    assert "Wrote" in explorer.status.value
    assert not (tmp_path / "~").exists()
    manual_row, fitted_row = studykit.Tolerances.load(tmp_path / "limits.json").rows
    assert manual_row["ulp"] == fitted * 10
    assert manual_row["held_out"] == 0
    assert manual_row["false_alarm_bound"] == 1
    assert fitted_row["held_out"]
    explorer.pickers["op"].value = "Exp"
    assert explorer.slider.value == 10
    assert not explorer.status.value
    explorer.add_all.click()
    for name in ("csv", "markdown", "ort-overrides", "ort-cpp", "ort-runner", "onnx", "pytorch", "polygraphy"):
        explorer.path.value, explorer.format.value = f"out/{name}", name
        explorer.button.click()
        assert explorer.status.value.startswith("Wrote")
        assert (tmp_path / explorer.path.value).exists()
    written_names = {path.name for path in (tmp_path / "out").iterdir()}
    assert {"csv.csv", "ort-cpp.h", "onnx"} <= written_names
    assert {row["op"] for row in explorer.built.rows} == set(small_results.values("op"))


def test_adding_every_op_leaves_a_chosen_op_as_it_is(small_results):
    explorer = studykit.explore(small_results)
    explorer.pickers["op"].value, explorer.pickers["dtype"].value = "Exp", "float32"
    explorer.pickers["domain"].value = "signed(1e-6, 0.01)"
    explorer.add.click()
    explorer.add_all.click()
    assert explorer.built.select(op="Exp", dtype="float32").rows == explorer.chosen.rows
