"""Measure how often studykit and common fixed tolerances are right: python -m benchmarks.verdicts [SEEDS]

The kernels are those of benchmarks/kernels, which were written without reading the judge. docs/benchmarks.md
explains the filter on small faults.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks import kernels
from studykit import Table, ulp_distance
from studykit.case import CaseOptions
from studykit.formats import Array, get_float_format
from studykit.frontends.onnx.load_warnings import LoadWarnings
from studykit.frontends.onnx.model_loader import LoadedModel
from studykit.frontends.onnx.test_data import load_model_cases
from studykit.providers import make_provider
from studykit.tolerances.suite_defaults import Suite, get_default_tolerance
from studykit.verdict import CaseJudge
from studykit.verdicts import FLAGGED

SUITES = tuple(map(Suite, ("onnxruntime", "onnx", "pytorch", "polygraphy")))
JUDGE_NAMES = ("studykit", *(suite.value for suite in SUITES))
FIRST_SEED = 9000  # the tests use none from here on
DEFAULT_SEED_COUNT = 18  # the kernels' nine input distributions, twice
MIN_NOISE_FACTOR = 3  # a fault's largest error must be this many times that of the worst correct kernel
MIN_FAULT_ULPS = 8  # ... and this many ULP of the largest result, since OpenCL lets one function err by 2 to 16


def fails_suite_tolerance(suite: Suite, op: str, reduction_length: int, actual: Array, exact: Array) -> bool:
    """Return True if `actual` differs from the rounded `exact` by more than the default tolerance of `suite`."""
    tolerance = get_default_tolerance(suite, op, actual.dtype.name, reduction_length)
    expected = exact.astype(actual.dtype)
    assert tolerance
    if tolerance.ulp is not None:
        return bool(ulp_distance(actual, expected).max() > tolerance.ulp)
    expected_float64 = expected.astype(float)
    allowed_error = tolerance.compute_allowed_error(np.abs(expected_float64))
    return not np.all(np.abs(actual.astype(float) - expected_float64) <= allowed_error)


def exceeds_twice_eager(actual: Array, eager: Array, exact: Array) -> bool:
    """Return True if the largest error of `actual` is over twice that of `eager`, a run that rounds after every op."""
    actual_error, eager_error = (np.abs(output.astype(float) - exact).max() for output in (actual, eager))
    return not actual_error <= 2 * eager_error


def generate_labelled_outputs(problem: kernels.Problem) -> Iterator[tuple[str, Array]]:
    """Yield each distinct output of `problem` with its kind: "correct", "small", "lossy" or "wrong".

    Faults whose error is within MIN_NOISE_FACTOR of the correct kernels' are skipped.
    """

    def compute_max_error(output: Array) -> float:
        """Return the largest absolute error of `output`."""
        return float(np.abs(output.astype(float) - problem.exact).max())

    max_correct_error = max(map(compute_max_error, problem.correct.values()))
    seen_outputs = set()
    for kind, outputs in ("correct", problem.correct), ("lossy", problem.lossy), ("wrong", problem.wrong):
        for output in outputs.values():
            if output.tobytes() in seen_outputs:
                continue
            seen_outputs.add(output.tobytes())
            ulp = np.abs(problem.exact).max() * get_float_format(output.dtype).eps
            if kind == "correct":
                yield kind, output
            elif not compute_max_error(output) <= MIN_NOISE_FACTOR * max_correct_error:
                yield "small" if compute_max_error(output) <= MIN_FAULT_ULPS * ulp else kind, output


def count_verdicts(job: tuple[str, int]) -> Counter[Any]:
    """Judge all problems of `job`, a (mode, seed) pair; count outputs by kind, verdict and flagging judge."""
    mode, seed = job
    counts = Counter[Any]()
    _, internal_dtype = kernels.MODES[mode]
    arithmetic_model = make_provider(f"recorded:precision={internal_dtype.name}").arithmetic_model
    with np.errstate(all="ignore"):
        for problem in kernels.generate_problems(seed, mode):
            (case,) = load_model_cases(LoadedModel.load(problem.model), [problem.inputs], (), LoadWarnings())
            case.options = CaseOptions()
            judge = CaseJudge(case)
            for kind, output in generate_labelled_outputs(problem):
                verdict = judge([output], arithmetic_model).verdict
                reduction_length = judge.get_oracle(arithmetic_model).graph_statistics.reduction_length
                flagging_judges = [
                    suite.value
                    for suite in SUITES
                    if fails_suite_tolerance(suite, case.op, reduction_length, output, problem.exact)
                ]
                flagging_judges += ["studykit"] if verdict in FLAGGED else []
                counts.update([kind, (kind, verdict.value), *((kind, name) for name in flagging_judges)])
    return counts


def format_percentage(counts: Counter[Any], kinds: tuple[str, ...], outcome: str) -> str:
    """Return the percentage of the outputs of `kinds` in `counts` that have `outcome`, as text."""
    return f"{sum(counts[kind, outcome] for kind in kinds) / sum(counts[kind] for kind in kinds):.2%}"


def generate_table_rows(mode: str, counts: Counter[Any]) -> Iterator[dict[str, Any]]:
    """Yield a table row of detection and false alarm rates in `mode` for studykit and for each suite."""
    fault_count = counts["lossy"] + counts["wrong"]
    description = f"{mode} ({fault_count:,} faulty, {counts['small']:,} small, {counts['correct']:,} correct)"
    for name in JUDGE_NAMES:
        is_studykit = name == "studykit"
        yield {
            "outputs": description if is_studykit else "",
            "judged by": name,
            "caught": format_percentage(counts, ("lossy", "wrong"), name),
            "with small": format_percentage(counts, ("lossy", "wrong", "small"), name),
            "false alarms": format_percentage(counts, ("correct",), name),
            "correct: rounding": format_percentage(counts, ("correct",), "rounding") if is_studykit else "",
            "lossy: inaccurate": format_percentage(counts, ("lossy",), "inaccurate") if is_studykit else "",
            "wrong: wrong": format_percentage(counts, ("wrong",), "wrong") if is_studykit else "",
        }


if __name__ == "__main__":
    seeds = range(FIRST_SEED, FIRST_SEED + int(sys.argv[1] if sys.argv[1:] else DEFAULT_SEED_COUNT))
    with ProcessPoolExecutor() as pool:
        totals = {
            mode: sum(pool.map(count_verdicts, [(mode, seed) for seed in seeds]), Counter[Any]())
            for mode in kernels.MODES
        }
    totals["all"] = sum(totals.values(), Counter[Any]())
    print(Table([row for mode, counts in totals.items() for row in generate_table_rows(mode, counts)]))
