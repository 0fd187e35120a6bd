"""The audit's patch under WPT's own harness. The variable WPT names a checkout, which is copied and not changed."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
from py_mini_racer import MiniRacer

import studykit
from studykit import webnn as wpt
from studykit.providers import make_provider
from studykit.verdict import CaseJudge
from studykit.webnn.builder import UnmappedSubtestError

ASSERTION_SCRIPT = """
const assert_true = (holds, text) => { if (!holds) throw new EvalError(text); };
const assert_array_approx_equals = (actual, expected, epsilon, text) =>
    expected.forEach((value, i) => assert_true(actual[i] === value || Math.abs(actual[i] - value) <= epsilon, text));
function passes(name, outputs, shapes) {
  const {tolerance, graph} = studykit.subtests.findLast((one) => one.name === name);
  const results = Object.entries(graph.expectedOutputs).map(([key, {descriptor}], i) =>
      [key, getTypedArrayData(descriptor.dataType, outputs[i].length, outputs[i])]);
  try { assertResultsEquals(tolerance, Object.fromEntries(results), graph, shapes); }
  catch (error) { if (error instanceof EvalError) return false; throw error; }
  return true;
}
"""


class WptHarness:
    """`assertResultsEquals` of one checkout, with the tolerances that one suite passes to it."""

    def __init__(self, checkout, suite):
        self.engine = MiniRacer()
        for script in Path(wpt.__file__).with_name("stubs.js"), checkout / "webnn" / "resources" / "utils.js":
            self.engine.eval(script.read_text() + ";0")
        text = (checkout / "webnn" / "conformance_tests" / suite).read_text()
        self.engine.eval(f"{ASSERTION_SCRIPT}; studykit.collect((webnn_conformance_test) => {{{text}\n}}); 0")

    def accepts_outputs(self, test, outputs):
        """Return True if the harness accepts `outputs` for the translated subtest `test`."""
        shapes = {}  # of the intermediate operands, as the translation finds them
        replace(
            test.subtest, get_tolerance=lambda intermediate_shapes: shapes.update(intermediate_shapes) or ("ULP", 0)
        ).translate_to_onnx()
        values = [y.astype(float).ravel().tolist() for y in outputs]
        return self.engine.eval(f"passes({json.dumps(test.subtest.name)}, {json.dumps(values)}, {json.dumps(shapes)})")


def test_patched_tolerances_accept_correct_and_reject_faulty_outputs(tmp_path):
    original_checkout, patched_checkout = Path(os.environ["WPT"]), tmp_path
    shutil.copytree(original_checkout / "webnn", patched_checkout / "webnn")
    audit = studykit.wpt_audit(patched_checkout)
    subprocess.run(["git", "apply"], input=audit.patch().encode(), cwd=patched_checkout, check=True)
    changed = {(proposal.op, proposal.dtype) for proposal in audit.proposals}
    cpu = make_provider("cpu")
    checked_count = 0
    newly_passing_count = 0
    caught_fault_count = 0
    for suite in sorted({script.file for proposal in audit.proposals for script in proposal.scripts}):
        old_harness, new_harness = (
            WptHarness(checkout, suite.name) for checkout in (original_checkout, patched_checkout)
        )
        with wpt.read_suites([suite]) as subtests:
            for subtest in (candidate for candidate in subtests if (candidate.op, candidate.dtype) in changed):
                try:
                    test = subtest.translate_to_onnx()
                except UnmappedSubtestError:
                    continue
                outputs = cpu.run(test.case).outputs
                if not outputs or CaseJudge(test.case)(outputs).verdict != "rounding":
                    continue
                assert new_harness.accepts_outputs(test, outputs), subtest.name
                if any(y.any() for y in outputs):
                    assert not new_harness.accepts_outputs(test, [y * 0 for y in outputs]), subtest.name
                checked_count = checked_count + 1
                newly_passing_count = newly_passing_count + (not old_harness.accepts_outputs(test, outputs))
                if {"conv2d", "gemm", "matmul"}.intersection(subtest.op.split("+")):
                    name, x = next(iter(test.case.inputs.items()))
                    input_without_max = np.where(x == np.abs(x).max(), 0, x).astype(x.dtype)
                    faulty = cpu.run(replace(test.case, inputs=test.case.inputs | {name: input_without_max})).outputs
                    if not old_harness.accepts_outputs(test, faulty):
                        assert not new_harness.accepts_outputs(test, faulty), subtest.name
                    caught_fault_count += not new_harness.accepts_outputs(test, faulty)
        for harness in old_harness, new_harness:
            harness.engine.close()
    cpu.close()
    print(
        f"{len(changed)} proposals; {checked_count} correct subtests pass, {newly_passing_count} anew; {caught_fault_count} dropped terms fail."
    )
    assert checked_count
    assert caught_fault_count
    patched_audit = studykit.wpt_audit(patched_checkout)
    assert not [row for row in patched_audit if row["proposed"] is not None and "tight" in row["audit"]]
