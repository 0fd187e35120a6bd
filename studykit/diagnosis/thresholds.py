"""The thresholds of the explainers, each with its reason. Evidence is in bits: −log2 of a probability."""

import math

# Explanations are tried on this many elements around the worst one, whatever the case's size. Each element
# that an explanation accounts for gives at least half a bit, so this is many times the required evidence.
DIAGNOSIS_TILE_SIZE = 1024
# If a tile has more products than MIN_PRECHECK_WORK, each emulation is first tried on this many elements.
# Nearly all emulations are rejected there.
PRECHECK_WINDOW_SIZE = 32
MIN_PRECHECK_WORK = 2**17

# The probability that a match with a fault flags a correct output that is within its budget. It is a tenth of
# the false-alarm rate that the kit aims for; a smaller one would need more rows than most tests have.
FALSE_FAULT_RATE = 1e-4
REJECTION_BITS = -math.log2(FALSE_FAULT_RATE)
# An output outside its budget is flagged anyway. Its cause may be a coincidence once in 1,000 times.
ATTRIBUTION_BITS = -math.log2(1e-3)

# An explanation must account for more of the squared error than it leaves.
MAX_UNEXPLAINED_FRACTION = 1 / 2
# One that has a free parameter, or leaves more than rounding error, must predict the error's first digit.
CLOSE_MATCH_FRACTION = 1 / 100

# Errors within this factor count as similar. One accumulator's error varies this much between orders, and
# it is half of the factor between float16 and bfloat16, the nearest two formats.
SIMILARITY_FACTOR = 4.0

# The probability that one of the four structure tests flags a correct output. Together with FALSE_FAULT_RATE they
# stay well under the false-alarm rate that the kit aims for, which leaves room for errors of the noise model.
STRUCTURE_FALSE_ALARM_RATE = 2e-5
