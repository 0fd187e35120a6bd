"""Bisection over the releases of a provider."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SHARED_DIRECTORY, needs_shared, run_cli_json

import studykit
from studykit.reproduce.bisection import Bisection


@needs_shared
@pytest.mark.parametrize(
    ("case", "last_failing_release", "fixing_release"),
    [("erf_nan", "1.26", "1.27.0"), ("quantize_fp16_truncates", "1.29", "1.30.0")],
)
def test_bisect_finds_the_fixing_release(case, last_failing_release, fixing_release):
    (change,) = studykit.bisect(SHARED_DIRECTORY / "cases" / case, "cpu", "1.26.0", "1.32.0").changes()
    assert change["from"].startswith(last_failing_release)
    assert change["to"] == fixing_release
    assert (change["was"], change["is"]) == ("wrong", "rounding")


@settings(derandomize=True, max_examples=200)
@given(st.integers(2, 60), st.data())
def test_bisection_finds_one_change_in_few_steps(release_count, data):
    change_index = data.draw(st.integers(1, release_count - 1))
    unusable_indices = data.draw(st.sets(st.integers(0, release_count - 1), max_size=2)) - {0, release_count - 1}
    search = Bisection(
        release_count, lambda index: None if index in unusable_indices else "new" if index >= change_index else "old"
    )
    ((old, new),) = search.run([0])
    assert old < change_index <= new
    assert set(range(old + 1, new)) <= unusable_indices
    assert len(search.verdicts) <= 2 + release_count.bit_length() + 2 * len(unusable_indices)


def test_bisection_finds_a_fault_that_was_introduced_and_fixed():
    assert Bisection(36, lambda index: "wrong" if 20 <= index < 29 else "rounding").run([0]) == [(19, 20), (28, 29)]


@needs_shared
def test_a_bisection_can_be_saved_from(tmp_path):
    studykit.bisect(SHARED_DIRECTORY / "cases" / "erf_nan", "cpu", "1.26.0", "1.27.0").save(tmp_path / "results")
    (finding,) = studykit.load(tmp_path / "results").findings()
    rows = run_cli_json("save", "results", finding["id"], cwd=tmp_path, expected_status=0)
    assert rows[0]["release"] == "onnxruntime 1.26.0"
