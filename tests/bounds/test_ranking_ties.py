"""Which indices TopK may return when scores differ only by rounding error."""

import numpy as np
from support import draw_uniform, judge_outputs

from studykit.case import Case, Node

f16 = np.float16


def test_any_near_tie_may_be_chosen_and_nothing_else():
    x, w = draw_uniform(0, 1, 400, 32, dtype=f16), draw_uniform(0, 0.2, 32, dtype=f16)
    nodes = [Node("MatMul", ["x", "w"], ["s"]), Node("TopK", ["s", "k"], ["y", "i"])]
    case = Case("top", nodes, {"x": x}, ["y", "i"], {"w": w, "k": np.array([60])})
    scores = (x.astype(float) @ w.astype(float)).astype(f16)
    first = np.argsort(-scores, stable=True)[:60]
    last = np.argsort(scores, stable=True)[::-1][:60]
    assert (first != last).any()
    assert judge_outputs(case, scores[first], first).verdict == "rounding"
    assert judge_outputs(case, scores[last], last).verdict == "rounding"
    tie = int(np.flatnonzero(np.diff(scores[first]) == 0)[0])
    duplicated = first.copy()
    duplicated[tie + 1] = first[tie]
    for invalid_indices in (np.arange(60), first[::-1], duplicated, np.where(first == first[-1], 400, first)):
        assert judge_outputs(case, scores[first], invalid_indices).verdict == "wrong"
    assert judge_outputs(case, scores[:60], first).verdict == "wrong"
