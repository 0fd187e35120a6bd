"""Ops that the user registers."""

import numpy as np
import pytest
from support import draw_normal, make_single_node_case, run_cli_json, save_case_directory

import studykit
from studykit.ops import OPS

f32 = np.float32
CUSTOM_OP_SOURCE = """import studykit

def scaled(m, x, gain, *, alpha=1.0):
    return gain * x / (1 + m.exp(-alpha * x))

studykit.register(studykit.Op("mine.Scaled", scaled))
"""


def test_a_custom_op_is_judged_on_the_command_line(tmp_path):
    x, gain = draw_normal(64), draw_normal(64, seed=1)
    case = make_single_node_case("mine.Scaled", x, gain, alpha=1.5)
    for name, alpha in ("right", 1.5), ("stale", 1):
        save_case_directory(tmp_path / name, case, gain * x / (1 + np.exp(-f32(alpha) * x)))
    (tmp_path / "own.py").write_text(CUSTOM_OP_SOURCE)
    correct_row, stale_row = run_cli_json(
        "--with-ops", tmp_path / "own.py", "check", tmp_path, "--provider", "recorded"
    )
    assert correct_row["verdict"] == "rounding"
    assert "alpha ignored" in stale_row["cause"]


def test_a_custom_op_is_judged_in_a_study(monkeypatch):
    monkeypatch.setitem(OPS, "mine.Twice", None)
    studykit.register(studykit.Op("mine.Twice", lambda arithmetic, x: x + x))
    study = studykit.Study(op={"Twice": {"shapes": [[[64]]]}}, providers=[lambda model, inputs: [inputs["x"] * 2]])
    assert studykit.run(study).clean
    with pytest.raises(studykit.InputError, match="has Add already"):
        studykit.register(studykit.Op("Add", lambda arithmetic, x: x))
