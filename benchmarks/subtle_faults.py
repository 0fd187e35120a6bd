"""Measure verdicts on 16-bit faults of 2 to 8 times a kernel's own error: python -m benchmarks.subtle_faults [SEEDS]

The kernels are those of benchmarks/kernels/subtle, which were written without reading the judge.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np

from benchmarks.kernels.subtle import SubtleProblem, generate_subtle_problems
from benchmarks.verdicts import FIRST_SEED, JUDGE_NAMES, SUITES, exceeds_twice_eager, fails_suite_tolerance
from studykit import Table
from studykit.case import CaseOptions
from studykit.formats import DTYPES, Array
from studykit.frontends.onnx.load_warnings import LoadWarnings
from studykit.frontends.onnx.model_loader import LoadedModel
from studykit.frontends.onnx.test_data import load_model_cases
from studykit.providers import make_provider
from studykit.verdict import CaseJudge

DTYPE_NAMES = ("float16", "bfloat16")
DEFAULT_SEED_COUNT = 5  # one for each of the kernels' input distributions
EAGER_RULE = "twice eager"


@dataclass(frozen=True)
class JudgedOutput:
    """One output of a problem, and the judges that flag it."""

    problem: SubtleProblem
    name: str
    is_faulty: bool
    flagging_judges: list[str]


def generate_distinct_outputs(problem: SubtleProblem) -> Iterator[tuple[str, bool, Array]]:
    """Yield the name of each output of `problem` that differs from the earlier ones, whether it is faulty, and it."""
    seen_outputs = set()
    for is_faulty, outputs in (False, problem.correct), (True, problem.faulty):
        for name, output in outputs.items():
            if output.tobytes() not in seen_outputs:
                seen_outputs.add(output.tobytes())
                yield name, is_faulty, output


def judge_problem(problem: SubtleProblem) -> Iterator[JudgedOutput]:
    """Judge each distinct output of `problem` with default settings, as one recorded from an unknown device."""
    arithmetic_model = make_provider("recorded").arithmetic_model
    (case,) = load_model_cases(LoadedModel.load(problem.model), [problem.inputs], (), LoadWarnings())
    case.options = CaseOptions()
    judge = CaseJudge(case)
    length = judge.get_oracle(arithmetic_model).graph_statistics.reduction_length
    for name, is_faulty, output in generate_distinct_outputs(problem):
        judges = [
            suite.value for suite in SUITES if fails_suite_tolerance(suite, case.op, length, output, problem.exact)
        ]
        judges += [EAGER_RULE] * exceeds_twice_eager(output, problem.eager, problem.exact)
        judges += ["studykit"] * judge.is_flagged([output], arithmetic_model)
        yield JudgedOutput(problem, name, is_faulty, judges)


def count_flagged_outputs(job: tuple[str, int]) -> Counter[tuple[bool, str]]:
    """Count the outputs of `job`, a (dtype, seed) pair, by whether they are faulty and by flagging judge; "" is any."""
    dtype_name, seed = job
    counts = Counter[tuple[bool, str]]()
    with np.errstate(all="ignore"):
        for problem in generate_subtle_problems(seed, DTYPES[dtype_name]):
            for output in judge_problem(problem):
                counts.update((output.is_faulty, judge) for judge in ("", *output.flagging_judges))
    return counts


if __name__ == "__main__":
    seeds = range(FIRST_SEED, FIRST_SEED + int(sys.argv[1] if sys.argv[1:] else DEFAULT_SEED_COUNT))
    with ProcessPoolExecutor() as pool:
        totals = sum(
            pool.map(count_flagged_outputs, itertools.product(DTYPE_NAMES, seeds)), Counter[tuple[bool, str]]()
        )
    fault_count, correct_count = totals[True, ""], totals[False, ""]
    print(f"{fault_count:,} faulty and {correct_count:,} correct outputs.")
    rows = [
        {
            "judged by": judge,
            "caught": f"{totals[True, judge] / fault_count:.2%}",
            "false alarms": f"{totals[False, judge] / correct_count:.2%}",
        }
        for judge in (JUDGE_NAMES[0], EAGER_RULE, *JUDGE_NAMES[1:])
    ]
    print(Table(rows))
