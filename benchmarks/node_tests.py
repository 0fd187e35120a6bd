"""The verdicts on the expected outputs of ONNX's own node tests: python -m benchmarks.node_tests"""

import re
from collections import Counter
from typing import Any

import numpy as np
import onnx

import studykit
from studykit.formats import is_float
from studykit.tolerances.node_tests import collect_node_tests, generate_node_test_cases
from studykit.verdict import CaseJudge

NON_TENSOR_VERDICT = "not tensors"  # the test's inputs or outputs are sequences or optionals, which a case cannot hold
_EXCLUDED_TEST_PATTERN = re.compile("test_(bernoulli|training_dropout)")  # these ops are random


def _has_floats(value: Any) -> bool:
    """Return True if `value` is, or is a list that holds, a non-empty float tensor."""
    if isinstance(value, list):
        return any(map(_has_floats, value))
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    return is_float(array.dtype) and array.size > 0


def judge_node_tests() -> dict[str, str]:
    """Return the verdict by name of each node test with a float result, except random, training and ML ops."""
    ops = {
        f"{node.domain}.{node.op_type}".lstrip(".") for test in collect_node_tests() for node in test.model.graph.node
    }
    cases = {case.name: case for case, _, _ in generate_node_test_cases(ops)}
    verdict_by_name = {}
    for test in collect_node_tests():
        domains = {node.domain for node in test.model.graph.node}
        if _EXCLUDED_TEST_PATTERN.match(test.name) or domains & {"ai.onnx.ml", "ai.onnx.preview.training"}:
            continue
        if _has_floats(list(test.data_sets[0][1])):
            case = cases.get(test.name)
            verdict_by_name[test.name] = (
                CaseJudge(case)(case.recorded_outputs or ()).verdict.value if case else NON_TENSOR_VERDICT
            )
    return verdict_by_name


if __name__ == "__main__":
    verdicts_by_test = judge_node_tests()
    print(f"onnx {onnx.__version__}: {len(verdicts_by_test):,} tests, {dict(Counter(verdicts_by_test.values()))}")
    rows = [{"test": name, "verdict": verdict} for name, verdict in verdicts_by_test.items() if verdict != "rounding"]
    print(studykit.Table(rows).whole())
