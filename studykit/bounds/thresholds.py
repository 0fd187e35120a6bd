"""The thresholds of the comparison, each with its derivation. docs/method.md combines them.

`SIGMAS`, the bound on a long sum, is part of the budget and is defined with the summation bounds.
"""

import math

# The probability that one statistical test flags a correct tensor. There are two tests: RMS and bias.
FALSE_POSITIVE_RATE = 1e-6

# A uniformly distributed error has a standard deviation of 1/√3 of its bound. One that is always at the end
# of its range, as a library function's may be, is therefore √3 deviations.
BIASED_RMS = math.sqrt(3)
# Rounding away one bit errs by 0 or by half a ULP, which has 3/2 of the mean square of a uniform error.
TIES_RMS = math.sqrt(3 / 2)
# Terms near an accumulator's last bit round down more often than up, so correct results have a small bias.
# benchmarks/false_alarms.py calibrates this minimum, in deviations, to keep the bias test's false positive rate.
MIN_BIAS_THRESHOLD = 0.25

# A result has lost all precision if its relative error reaches this: not even its first bit is correct.
PRECISION_LOSS_FRACTION = 1 / 2
# A result is well conditioned if one rounding of each input changes it by at most this fraction (three bits).
WELL_CONDITIONED_FRACTION = 1 / 8

MAX_VECTOR_WIDTH = 16  # elements; a kernel's scalar tail has no more

# A graph's errors are sampled this many times to detect dependence between them. The deviation from
# eight samples is under a quarter of the true one less than once in 10,000 times.
RANDOM_ERROR_PASS_COUNT = 8


def compute_rms_threshold(
    sample_count: float, allows_bias: bool, false_positive_rate: float = FALSE_POSITIVE_RATE
) -> float:
    """Return the RMS, in deviations, that `sample_count` rounding errors exceed at most at `false_positive_rate`.

    The sampling margin is Laurent and Massart's bound on the tail of a χ² variable.
    """
    t = -math.log(false_positive_rate) / sample_count
    sampling_margin = math.sqrt(1 + 2 * math.sqrt(t) + 2 * t) - 1
    return (BIASED_RMS if allows_bias else TIES_RMS) + sampling_margin


def compute_bias_threshold(sample_count: float, rms: float, false_positive_rate: float = FALSE_POSITIVE_RATE) -> float:
    """Return the mean that `sample_count` errors of random sign exceed at most at `false_positive_rate`.

    This is Hoeffding's bound given the errors' `rms`, so it holds for any distribution. The result is at least
    MIN_BIAS_THRESHOLD.
    """
    return max(MIN_BIAS_THRESHOLD, rms * math.sqrt(2 * math.log(2 / false_positive_rate) / sample_count))
