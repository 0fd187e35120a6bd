"""Helpers shared by the tests."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from forked_cli import run_forked
from matplotlib.text import Text

from studykit.arithmetic import ArithmeticModel
from studykit.case import Case, Node
from studykit.providers import ProviderUnavailableError, make_provider
from studykit.reporting.explanation_text import format_explanation
from studykit.verdict import CaseJudge

ROOT = Path(__file__).parent.parent
SHARED_DIRECTORY = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED_DIRECTORY.is_dir(), reason="the directory ../shared is absent")
_WEBNN_BROWSER = os.environ.get("STUDYKIT_WEBNN_BROWSER")
WEBNN_PROVIDER = "webnn" if _WEBNN_BROWSER is None else f"webnn:browser={_WEBNN_BROWSER}"


def skip_or_fail(reason):
    """Skip the test for `reason`, or fail it in CI, where every dependency is installed."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@cache
def _get_unavailable_reason(name):
    """Return why the provider `name` cannot start, or None if it can."""
    provider = make_provider(name)
    try:
        provider.start()
    except ProviderUnavailableError as error:
        return str(error)
    finally:
        provider.close()


def require_providers(*names):
    """Skip the test, or fail it in CI, unless every provider in `names` can start."""
    for name in names:
        if reason := _get_unavailable_reason(name):
            skip_or_fail(reason)


def run_cli(*args, cwd=None, **options):
    """Run the CLI with `args` in a separate process: a fork, unless `options` for `subprocess.run` are given."""
    command = [sys.executable, "-m", "studykit", *map(str, args)]
    if options or sys.platform != "linux":
        process = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=cwd, **options)
    else:
        process = run_forked(command, cwd)
    assert "Traceback" not in process.stderr, process.stderr
    return process


def run_cli_json(*args, expected_status=(0, 1), **options):
    """Run the CLI with `args` and --json, assert an exit status in `expected_status`, and return the rows."""
    process = run_cli(*args, "--json", **options)
    assert process.returncode in np.ravel(expected_status), process.stderr
    return json.loads(process.stdout)


def make_single_node_case(op, *inputs, opset=21, **attrs):
    """Return a case with one `op` node on `inputs`, named x0, x1, ..., and the output y."""
    named_inputs = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
    return Case(op, [Node(op, list(named_inputs), ["y"], attrs)], named_inputs, ["y"], opset=opset)


def judge_outputs(case, *outputs, precision="float32", profile="default", unit=None):
    """Judge `outputs` for `case`, and return the verdict, mechanism, cause, explanation and suggested option."""
    judgement = CaseJudge(case)(
        [np.asarray(y) for y in outputs], ArithmeticModel().apply_options(precision, profile, unit)
    )
    explanation = judgement.explanation
    return SimpleNamespace(
        verdict=explanation.verdict,
        mechanism=explanation.mechanism,
        cause=format_explanation(explanation),
        explanation=explanation,
        declaration=judgement.suggested_option and str(judgement.suggested_option),
    )


def save_case_directory(directory, case, *outputs):
    """Write `case` and `outputs` into `directory` in ONNX's test-data layout, and return `directory`."""
    (data_directory := directory / "test_data_set_0").mkdir(parents=True)
    onnx.save(onnx.shape_inference.infer_shapes(case.to_model()), directory / "model.onnx")
    for role, arrays in (("input", case.inputs.values()), ("output", outputs)):
        for i, array in enumerate(arrays):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), data_directory / f"{role}_{i}.pb")
    return directory


def draw_normal(*shape, dtype=np.float32, seed=0):
    """Return a reproducible standard normal array of `shape` and `dtype`."""
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def list_plot_texts(ax):
    """Draw the figure of `ax` and return all its text strings."""
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.figure.findobj(Text)]


def summarize_rows(results):
    """Return the sorted (case, provider, verdict, max_ulp, cause) of each row of `results`."""
    return sorted(
        (row["case"], row["provider"], row["verdict"], row["max_ulp"], row["cause"]) for row in results.records()
    )


def draw_positive(*shape, dtype=np.float32):
    """Return a reproducible uniform(0, 1) array of `shape` and `dtype`."""
    return np.random.default_rng(shape).uniform(0, 1, shape).astype(dtype)


def build_model(nodes, inputs, constants, outputs=("y",)):
    """Return a shape-inferred model from `nodes`, each a tuple (op, inputs, outputs, attributes)."""
    graph_nodes = [
        Node(op, input_names, output_names, attrs, f"{op.rpartition('.')[2]}_{output_names[0]}")
        for op, input_names, output_names, attrs in nodes
    ]
    return onnx.shape_inference.infer_shapes(Case("m", graph_nodes, inputs, outputs, constants, opset=17).to_model())


def draw_uniform(low, high, *shape, dtype=np.float32):
    """Return a reproducible uniform(`low`, `high`) array of `shape` and `dtype`."""
    return np.random.default_rng([7, *shape]).uniform(low, high, shape).astype(dtype)


def count_junit_problems(path):
    """Return the number of failures and errors in the JUnit file `path`."""
    root = ElementTree.parse(path).getroot()
    return int(root.get("failures")) + int(root.get("errors"))
