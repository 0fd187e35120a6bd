"""`history`, which detects results that depend on execution order or vary between runs."""

import kernels
import pytest
from support import run_cli_json

import studykit


@pytest.mark.extended
@pytest.mark.slow
def test_history_detects_a_cache_without_epsilon_and_passes_cpu():
    frame = studykit.history("LayerNormalization", kernels.run_with_stale_epsilon).frame
    order_dependent_rows = frame[frame.history == "order"]
    assert len(order_dependent_rows) >= 2
    assert set(order_dependent_rows.verdict) == {"wrong"}
    assert order_dependent_rows.cause.str.contains("epsilon").all()
    cpu_rows = run_cli_json("history", "--ops", "BatchNormalization,Conv", expected_status=0)
    assert {row["history"] for row in cpu_rows} == {"stable"}


def test_history_catches_results_that_vary():
    assert studykit.history("GlobalMaxPool", kernels.run_with_random_noise).values("history") == ["run to run"]
