"""Stored rows replace those of a provider that is unavailable."""

import studykit
from studykit import Study


def test_stored_rows_are_the_fallback_for_an_unavailable_provider(tmp_path):
    (code := tmp_path / "mine.py").write_text("def run(model, inputs):\n    return abs(inputs['X'])\n")
    study = Study(ops="Abs", dtypes="float32", providers=["cpu", f"python:function={code}:run"], draws=1)
    live = studykit.run(study, tmp_path / "out")
    code.unlink()
    mixed = studykit.run(study, fallback=tmp_path / "out")
    assert len(mixed) == len(live)
    assert "its rows are stored ones" in mixed.notes[0]
