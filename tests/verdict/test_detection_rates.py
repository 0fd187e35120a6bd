"""The detection and false-alarm rates on kernels that the benchmark does not use, against the documented rates."""

from collections import Counter

import injected_faults
import numpy as np
import pytest
from scipy.stats import binom
from support import judge_outputs

from benchmarks import subtle_faults
from benchmarks.verdicts import MIN_FAULT_ULPS
from studykit.arithmetic import ArithmeticModel
from studykit.verdict import CaseJudge
from studykit.verdicts import FLAGGED

# The detection rate and the false-alarm rate of each mode in docs/benchmarks.md, whose total the README quotes.
DOCUMENTED_RATES = {
    "float32": (0.988, 0.0009),
    "float16, float32 inside": (0.999, 0),
    "float16, float16 inside": (0.984, 0.0011),
}
CONFIDENCE = 0.99  # a judge with exactly the documented rates passes each assertion on this share of samples
MIN_SAMPLE_COUNT = 300  # with fewer outputs, the binomial allowance would be several times the documented rate
MIN_RATE_WITH_SMALL_FAULTS = 0.97  # the documented rates leave out faults of a few ULP
MIN_ROUNDING_SHARE = 0.9  # of correct outputs, so that `undecided` cannot stand in for a low false-alarm rate


def count_verdicts(mode):
    """Return the verdict counts of the correct outputs, the small faults and the other faults of `mode`."""
    dtype, internal_dtype = injected_faults.MODES[mode]
    correct_counts, small_counts, fault_counts = Counter(), Counter(), Counter()
    for seed in range(1000, 1010):
        for case, _, output, exact, is_fault in injected_faults.generate_trials(seed, mode):
            ulp = np.abs(exact).max() * float(np.finfo(dtype).eps)
            is_small = np.abs(output - exact).max() <= MIN_FAULT_ULPS * ulp
            counts = correct_counts if not is_fault else small_counts if is_small else fault_counts
            if is_fault:  # its cause is not needed, and would take most of the time
                model = ArithmeticModel().apply_options(internal_dtype.__name__)
                counts[FLAGGED[0] if CaseJudge(case).is_flagged([output], model) else None] += 1
            else:
                counts[judge_outputs(case, output, precision=internal_dtype.__name__).verdict] += 1
    return correct_counts, small_counts, fault_counts


def count_flagged(counts):
    return sum(counts[verdict] for verdict in FLAGGED)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        "float32",
        pytest.param("float16, float32 inside", marks=pytest.mark.extended),
        pytest.param("float16, float16 inside", marks=pytest.mark.extended),
    ],
)
def test_the_rates_are_consistent_with_the_documented_ones(mode):
    detection_rate, false_alarm_rate = DOCUMENTED_RATES[mode]
    correct_counts, small_counts, fault_counts = count_verdicts(mode)
    all_fault_counts = small_counts + fault_counts
    assert min(fault_counts.total(), correct_counts.total()) > MIN_SAMPLE_COUNT
    assert count_flagged(fault_counts) >= binom.ppf(1 - CONFIDENCE, fault_counts.total(), detection_rate)
    assert count_flagged(correct_counts) <= binom.ppf(CONFIDENCE, correct_counts.total(), false_alarm_rate)
    assert count_flagged(all_fault_counts) >= MIN_RATE_WITH_SMALL_FAULTS * all_fault_counts.total()
    assert correct_counts["rounding"] >= MIN_ROUNDING_SHARE * correct_counts.total()


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("dtype_name", subtle_faults.DTYPE_NAMES)
def test_subtle_16_bit_faults_are_flagged_at_the_documented_rate(dtype_name):
    counts = subtle_faults.count_flagged_outputs((dtype_name, 1000))
    assert counts[True, "studykit"] >= binom.ppf(1 - CONFIDENCE, counts[True, ""], MIN_RATE_WITH_SMALL_FAULTS)
    assert counts[False, "studykit"] == 0
