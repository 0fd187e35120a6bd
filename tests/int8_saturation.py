"""Detection of cpu's 16-bit saturation of uint8 × int8 product pairs, which occurs on x86 without VNNI."""

from functools import cache

import kernels
import numpy as np
from support import make_single_node_case

import studykit


@cache
def is_cpu_saturating():
    """Return True if onnxruntime's MatMulInteger saturates on this CPU, checked without studykit's judge."""
    case = make_single_node_case("MatMulInteger", np.full((4, 4), 255, np.uint8), np.full((4, 4), 127, np.int8))
    (sums,) = kernels.run_correct(case.to_model(), case.inputs)
    two_saturated_pairs = 2 * np.iinfo(np.int16).max
    return bool(np.all(sums == two_saturated_pairs))


def find_wrong_cases_excluding_saturation(results):
    """Return the `wrong` cases of a one-draw cpu study, except those that are `rounding` with unsigned weights."""
    wrong_rows = results.frame[results.frame.verdict == "wrong"]
    if wrong_rows.empty or not is_cpu_saturating():
        return set(wrong_rows.case)
    study = studykit.Study(
        ops=sorted(set(wrong_rows.op)), providers=[kernels.run_with_unsigned_weights], draws=1, evidence=False
    )
    unsigned_rows = studykit.run(study).frame
    return set(wrong_rows.case) - set(unsigned_rows.case[unsigned_rows.verdict == "rounding"])
