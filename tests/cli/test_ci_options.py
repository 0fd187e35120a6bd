"""The --expect, --update and --junit options."""

import tomllib
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from support import SHARED_DIRECTORY, draw_normal, make_single_node_case, needs_shared, run_cli, save_case_directory

X = draw_normal(40)


@pytest.fixture
def write_case(tmp_path):
    """A function that writes or updates a case's recorded output; one good and one bad case already exist."""

    def write_output(name, output):
        """Save `output` as the recorded output of the case `name`, creating the case if needed."""
        if not (tmp_path / "cases" / name).exists():
            return save_case_directory(tmp_path / "cases" / name, make_single_node_case("Abs", X), output)
        onnx.save_tensor(
            onnx.numpy_helper.from_array(output), tmp_path / "cases" / name / "test_data_set_0/output_0.pb"
        )

    write_output("good", np.abs(X))
    write_output('bad <"&">', X)
    return write_output


def run_check(directory, *extra_arguments):
    """Run `studykit check` on the recorded cases in `directory`, with known.toml as the expected failures."""
    return run_cli(
        "check", "cases", "--provider", "recorded", "--expect", "known.toml", *extra_arguments, cwd=directory
    )


def read_junit_outcomes(path):
    """Return the child tags of each test case in the JUnit file `path`, by name."""
    return {
        testcase.get("name"): [child.tag for child in testcase] for testcase in ElementTree.parse(path).iter("testcase")
    }


def test_a_new_failure_and_a_fixed_one_both_fail(tmp_path, write_case):
    assert run_check(tmp_path).returncode == 2
    assert run_check(tmp_path, "--update").returncode == 0
    assert run_check(tmp_path, "--junit", "j.xml").returncode == 0
    assert read_junit_outcomes(tmp_path / "j.xml") == {"good": [], 'bad <"&">': ["skipped"]}
    write_case("good", -X)
    process = run_check(tmp_path, "--junit", "j.xml")
    assert process.returncode == 1
    assert "1 known, 1 new" in process.stdout
    assert read_junit_outcomes(tmp_path / "j.xml")["good"] == ["failure"]
    write_case("good", np.abs(X))
    write_case('bad <"&">', np.abs(X))
    process = run_check(tmp_path, "--junit", "j.xml")
    assert process.returncode == 1
    assert "now passes" in process.stdout
    assert read_junit_outcomes(tmp_path / "j.xml") == {"good": [], 'bad <"&">': ["failure"]}
    assert run_check(tmp_path, "--update").returncode == 0
    assert not tomllib.loads((tmp_path / "known.toml").read_text()).get("known")


def test_an_update_keeps_what_the_user_wrote(tmp_path, write_case):
    user_text = (
        '\ufeff# ours\r\n[[known]]\r\nprovider = "Recorded"\r\nverdict = "Wrong"\r\nreason = "ticket 7"  # soon\r\n'
        'cases = ["bad*"]\r\n\r\n[[known]]\r\nprovider = "cuda"\r\nverdict = "wrong"\r\ncases = ["elsewhere"]\r\n'
    )
    (tmp_path / "known.toml").write_bytes(user_text.encode())
    process = run_check(tmp_path)
    assert process.returncode == 0
    assert "1 listed case did not run" in process.stdout
    write_case("good", -X)
    assert run_check(tmp_path, "--update").returncode == 0
    text = (tmp_path / "known.toml").read_bytes().decode()
    assert text.startswith(user_text)
    assert tomllib.loads(text[1:])["known"][-1]["cases"] == ["good"]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("[[known]\n", "line 1"),
        ('[[known]]\nprovider="cpu"\nverdict="wrnog"\ncases=[]', "did you mean 'wrong'"),
        ("x = 1", "x"),
    ],
)
def test_an_invalid_list_is_rejected_and_left_unchanged(tmp_path, write_case, text, expected_text):
    (tmp_path / "known.toml").write_text(text)
    process = run_check(tmp_path, "--update")
    assert process.returncode == 2
    assert expected_text in process.stderr
    assert (tmp_path / "known.toml").read_text() == text


@pytest.mark.slow
def test_a_study_passes_only_if_every_provider_is_judged(tmp_path):
    command = "run", "--dtypes", "float32", "--draws", 1, "--expect", "known.toml", "--junit", "j.xml"
    assert run_cli(*command, "--ops", "Softmax", "--providers", "reference", "--update", cwd=tmp_path).returncode == 0
    assert run_cli(*command, "--ops", "Softmax", "--providers", "reference", "--strict", cwd=tmp_path).returncode == 0
    assert run_cli(*command, "--ops", "Softmax,LpPool", "--providers", "reference", cwd=tmp_path).returncode == 1
    assert run_cli(*command, "--ops", "Exp", "--providers", "reference,recorded", cwd=tmp_path).returncode == 1
    assert read_junit_outcomes(tmp_path / "j.xml")["Nothing was judged on recorded."] == ["error"]


@needs_shared
def test_a_subtest_that_fails_wpts_own_rule_must_be_listed(tmp_path):
    wpt = (
        "wpt",
        SHARED_DIRECTORY / "wpt/gelu.json.gz",
        "--provider",
        "emulated:precision=bfloat16",
        "--expect",
        "known.toml",
    )
    (tmp_path / "known.toml").touch()
    assert run_cli(*wpt, cwd=tmp_path).returncode == 1
    assert run_cli(*wpt, "--update", cwd=tmp_path).returncode == 0
    assert run_cli(*wpt, cwd=tmp_path).returncode == 0
    assert 'verdict = "rounding"' in (tmp_path / "known.toml").read_text()


def test_cases_of_one_name_in_two_directories_are_distinguished(tmp_path, write_case):
    write_case("a/t", X)
    write_case("b/t", np.abs(X))
    assert run_check(tmp_path, "--update").returncode == 0
    assert '"a/t"' in (tmp_path / "known.toml").read_text()
    write_case("b/t", X)
    assert run_check(tmp_path).returncode == 1
