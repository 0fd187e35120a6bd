"""Compare verdicts on outputs recorded from a GPU with fixed tolerances: python -m benchmarks.recordings DIRECTORY

DIRECTORY holds `index.json`, `outputs.npz`, and `unpack.py`, which writes them as case directories. Each index
entry has `case`, `op`, the `precision` to pass to `check`, and `expect`: "rounding", "lossy" or "flagged".
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import studykit
from benchmarks.verdicts import JUDGE_NAMES, SUITES, fails_suite_tolerance
from studykit.bounds.oracle import Oracle
from studykit.case import Case
from studykit.frontends.onnx.load_warnings import LoadWarnings
from studykit.frontends.onnx.test_data import load_directory_cases
from studykit.providers import make_provider
from studykit.verdicts import FLAGGED


def judge_recordings(recordings_directory: Path, case_directory: Path) -> list[dict[str, Any]]:
    """Unpack the recordings into `case_directory`, and return each index entry with its verdict and cause."""
    subprocess.run(
        [sys.executable, recordings_directory / "unpack.py", case_directory], check=True, capture_output=True
    )
    entries = json.loads((recordings_directory / "index.json").read_text())
    rows: dict[str, dict[str, Any]] = {}
    for precision in {entry["precision"] for entry in entries}:
        directories = [case_directory / entry["case"] for entry in entries if entry["precision"] == precision]
        results = studykit.check(directories, provider="recorded", precision=precision)
        rows |= {row.case: row.to_dict() for row in results.columns("case", "verdict", "mechanism", "cause")}
    return [entry | rows[entry["case"]] for entry in entries]


def load_recorded_case(directory: Path) -> Case:
    """Return the one case that `unpack.py` wrote to `directory`, with its recorded outputs."""
    (case,) = load_directory_cases(directory / "model.onnx", needs_outputs=True, load_warnings=LoadWarnings())
    assert isinstance(case, Case), case
    return case


def list_failing_checkers(entry: dict[str, Any], case_directory: Path) -> list[str]:
    """Return the names of the test suites, and "studykit", that reject the recorded output of `entry`."""
    case = load_recorded_case(case_directory / entry["case"])
    assert case.recorded_outputs
    oracle = Oracle(case, make_provider("recorded").arithmetic_model)
    length = oracle.graph_statistics.reduction_length
    exact = oracle.baseline_bounds[0].exact
    failing_suites = [
        suite.value
        for suite in SUITES
        if fails_suite_tolerance(suite, entry["op"], length, case.recorded_outputs[0], exact)
    ]
    return [*failing_suites, "studykit"] if entry["verdict"] in FLAGGED else failing_suites


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        start = time.perf_counter()
        judged_entries = judge_recordings(Path(sys.argv[1]), Path(temporary_directory))
        seconds = time.perf_counter() - start
        counts = Counter(
            (entry["expect"], name)
            for entry in judged_entries
            for name in list_failing_checkers(entry, Path(temporary_directory))
        )
    totals = Counter(entry["expect"] for entry in judged_entries)
    print(f"{len(judged_entries)} cases in {seconds:.0f} s.")
    rows = [
        {"judged by": name, **{f"{kind} ({total}): flagged": counts[kind, name] for kind, total in totals.items()}}
        for name in JUDGE_NAMES
    ]
    print(studykit.Table(rows))
    verdict_counts = Counter((entry["expect"], entry["verdict"]) for entry in judged_entries)
    verdict_rows = [
        {"label": label, "verdict": verdict, "cases": count}
        for (label, verdict), count in sorted(verdict_counts.items())
    ]
    print(studykit.Table(verdict_rows))
