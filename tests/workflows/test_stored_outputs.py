"""`check` judges the outputs that a test-data directory stores."""

import numpy as np
import pytest
from support import draw_normal, make_single_node_case, save_case_directory

import studykit
from studykit.case import Case, Node


@pytest.fixture
def doubled_directory(tmp_path):
    x = draw_normal(64)
    return save_case_directory(tmp_path / "doubled", make_single_node_case("Exp", x), 2 * np.exp(x))


def test_a_wrong_stored_output_is_flagged(doubled_directory):
    results = studykit.check(doubled_directory)
    assert [(row["provider"], row["verdict"]) for row in results.records()] == [
        ("cpu", "rounding"),
        ("recorded", "wrong"),
    ]


def test_a_wrong_stored_output_has_a_reproducer(doubled_directory, tmp_path):
    assert len(studykit.check(doubled_directory).save_flagged(tmp_path / "bugs")) == 1


def test_a_wrong_stored_output_gets_a_note_when_a_provider_is_named(doubled_directory):
    notes = studykit.check(doubled_directory, provider="cpu").notes
    assert "stored output of test_data_set_0 is wrong" in " ".join(notes)


def test_a_wrong_stored_output_fails_a_check_of_layers(doubled_directory):
    assert not studykit.check(doubled_directory, layers=True).clean


def test_an_unreadable_stored_output_fails(exp_directory):
    (exp_directory / "test_data_set_0/output_0.pb").write_bytes(b"damaged")
    assert studykit.check(exp_directory).verdict(provider="recorded")["verdict"] == "failed"


@pytest.mark.parametrize("factor, is_clean", [(1, True), (2, False)])
def test_a_single_stored_output_in_float64_is_judged(factor, is_clean, tmp_path):
    x = draw_normal(64)
    case = Case("two", [Node("Exp", ["x"], ["y"]), Node("Neg", ["x"], ["z"])], {"x": x}, ["y", "z"])
    assert studykit.check(save_case_directory(tmp_path, case, factor * np.exp(x.astype(np.float64)))).clean == is_clean


def test_a_correct_stored_output_adds_nothing(exp_directory):
    results = studykit.check(exp_directory)
    assert (len(results), results.notes) == (1, [])
