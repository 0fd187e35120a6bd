"""The comparison of results with a baseline."""

import kernels
from minimal_study import STUDY
from support import run_cli, run_cli_json

import studykit
from studykit import Study


def test_diff_reports_regressions_and_not_noise(tmp_path):
    def run_study(directory, provider="cpu", seed=0, ops="Exp,MatMul,Softmax"):
        """Run a float32 study of `ops` on `provider` into `directory`."""
        return studykit.run(
            Study(ops=ops, dtypes="float32", providers=[provider], seed=seed, evidence=False), tmp_path / directory
        )

    base = run_study("base")
    assert not studykit.diff(base, run_study("reseeded", seed=1))
    assert run_cli("diff", "base", "reseeded", cwd=tmp_path).returncode == 0
    old = base.select(op="Exp", dtype="float32", domain="uniform(-4, 4)")
    for seed in (0, 1):
        noisy_results = run_study(f"noisy{seed}", kernels.run_with_ulp_error, seed, "Exp")
        assert [row["change"] for row in studykit.diff(old, noisy_results)] == ["error"]
    run_study("broken", kernels.run_with_wrong_softmax_axis, ops="Softmax")
    changes = {
        (row["op"], row["change"]) for row in run_cli_json("diff", "base", "broken", cwd=tmp_path, expected_status=1)
    }
    assert {("Softmax", "verdict"), ("Exp", "missing")} <= changes


def test_diff_reports_what_is_missing_or_unjudged(tmp_path):
    all_results = studykit.run(STUDY)
    subset = all_results.select(case=all_results.values("case")[:2])
    changes = studykit.diff(all_results, subset)
    assert {row["change"] for row in changes} == {"missing"}
    assert sum(row["cases"] for row in changes) == len(all_results) - 2
    assert f"Compared 2 of the baseline's {len(all_results)}" in repr(changes)
    assert not studykit.diff(all_results, all_results)
    unjudged_results = studykit.run(STUDY.with_(providers="recorded"))
    assert [row["change"] for row in studykit.diff(unjudged_results, unjudged_results)] == ["unjudged"]
    assert not unjudged_results.clean
