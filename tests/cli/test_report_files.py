"""When a command replaces an existing JUnit or wptreport file."""

import json
import os

from support import SHARED_DIRECTORY, count_junit_problems, needs_shared, run_cli


def run_with_new_cache(directory, *arguments):
    """Run the CLI with `arguments` in `directory`, with an empty cache directory."""
    cache = directory / f"cache{len(list(directory.iterdir()))}"
    return run_cli(*arguments, cwd=directory, env=os.environ | {"STUDYKIT_CACHE": str(cache)})


def test_a_junit_file_is_replaced_without_a_cache(exp_directory, tmp_path):
    run_with_new_cache(tmp_path, "check", "case", "--junit", "j.xml")
    process = run_with_new_cache(
        tmp_path, "check", "case", "--junit", "j.xml", "--provider", "emulated:fault=truncation"
    )
    assert process.returncode == 1
    assert count_junit_problems(tmp_path / "j.xml") == 1


def test_a_command_that_stops_early_leaves_no_passing_junit_file(exp_directory, tmp_path):
    run_cli("check", "case", "--junit", "j.xml", cwd=tmp_path)
    assert run_cli("check", "absent", "--junit", "j.xml", cwd=tmp_path).returncode == 2
    assert count_junit_problems(tmp_path / "j.xml") == 1


def test_another_tools_junit_file_is_preserved(exp_directory, tmp_path):
    content = '<?xml version="1.0"?><testsuites name="pytest tests" />'
    (tmp_path / "j.xml").write_text(content)
    assert run_cli("check", "case", "--junit", "j.xml", cwd=tmp_path).returncode == 2
    assert (tmp_path / "j.xml").read_text() == content


@needs_shared
def test_a_wptreport_is_replaced_without_a_cache(tmp_path):
    for suite in "abs", "neg":
        run_with_new_cache(tmp_path, "wpt", SHARED_DIRECTORY / f"wpt/{suite}.json.gz", "--wptreport", "report.json")
    assert "/neg." in json.loads((tmp_path / "report.json").read_text())["results"][0]["test"]
