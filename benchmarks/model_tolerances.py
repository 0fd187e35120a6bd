"""Check whole models' tolerances on fresh inputs: python -m benchmarks.model_tolerances DIRECTORY [SETS [NETWORK ...]]

DIRECTORY caches the models. Each tolerance is derived from one input set, and is tried on SETS others. cpu keeps
float32 between the nodes of a float16 model, so there `stored` stands for a runtime that computes as that model declares:
it is cpu with every node run alone, which makes it store each tensor.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

import studykit
from benchmarks import networks
from studykit.arithmetic import Arithmetic
from studykit.case import Case
from studykit.frontends.onnx.model_loader import LoadedModel
from studykit.frontends.onnx.test_data import load_model_cases
from studykit.graph import evaluate_graph
from studykit.graph.topological_sort import sort_topologically
from studykit.providers import Provider, make_provider
from studykit.results.output_bounds import compute_output_bounds
from studykit.tolerances.model_outputs import fit_output_tolerance
from studykit.verdict import CaseJudge


def measure_network(
    name: str, dtype: str, directory: Path, set_count: int, providers: dict[str, Provider]
) -> Iterator[dict[str, Any]]:
    """Yield a row for each of `providers`, on how the tolerance from one input set compares with `set_count` others."""
    model = LoadedModel.load(networks.ensure_model_file(name, dtype, directory))
    first_case, *cases = load_model_cases(model, list(networks.generate_input_sets(name, 1 + set_count, seed=5)), [])
    exact_outputs = [evaluate_graph(case, Arithmetic())[0].value.data for case in cases]
    for label, provider in providers.items():
        bounds = compute_output_bounds(CaseJudge(first_case).get_oracle(provider.get_arithmetic_model(first_case)), 0)
        assert bounds
        tolerance = fit_output_tolerance("y", [bounds])
        assert tolerance.atol is not None
        assert tolerance.rtol is not None
        assert tolerance.rms_limit
        rms_errors, error_ratios = [], []
        for case, exact in zip(cases, exact_outputs, strict=True):
            errors = np.abs(run_case(provider, case, label == "stored") - exact)
            rms_errors.append(np.linalg.norm(errors) / np.linalg.norm(exact))
            error_ratios.append(np.max(errors / (tolerance.atol + tolerance.rtol * np.abs(exact))))
        row = {
            "model": f"{name} {dtype}",
            "runtime": label,
            "RMS error": float(np.median(rms_errors)),
            "rms_limit": tolerance.rms_limit,
            "limit/error": tolerance.rms_limit / float(np.median(rms_errors)),
            "pass rms_limit": f"{sum(error <= tolerance.rms_limit for error in rms_errors)}/{set_count}",
            "atol": tolerance.atol,
            "rtol": tolerance.rtol,
            "slack": 1 / float(np.median(error_ratios)),
            "pass atol, rtol": f"{sum(ratio <= 1 for ratio in error_ratios)}/{set_count}",
        }
        print(row, file=sys.stderr, flush=True)
        yield row


def run_case(provider: Provider, case: Case, stores_tensors: bool) -> Any:
    """Return the first output of `case` on `provider`. With `stores_tensors`, the nodes run one by one."""
    if not stores_tensors:
        return provider.run(case).outputs[0]
    tensors = case.tensors
    for node in sort_topologically(case):
        inputs = {name: tensors[name] for name in node.inputs if name}
        outputs = provider.run(Case(node.op, [node], inputs, node.outputs, opset=case.opset)).outputs
        tensors |= dict(zip(node.outputs, outputs, strict=True))
    return tensors[case.outputs[0]]


if __name__ == "__main__":
    model_directory = Path(sys.argv[1])
    input_set_count = int(sys.argv[2]) if sys.argv[2:] else 20
    model_directory.mkdir(exist_ok=True)
    rows: list[dict[str, Any]] = []
    with ExitStack() as stack, np.errstate(all="ignore"):
        cpu, webgpu = (stack.enter_context(closing(make_provider(spec))) for spec in ("cpu", "webgpu"))
        runtimes = {"float32": {"cpu": cpu, "webgpu": webgpu}, "float16": {"stored": cpu, "webgpu": webgpu}}
        for network in sys.argv[3:] or networks.NETWORKS:
            for dtype_name, selected_providers in runtimes.items():
                rows += measure_network(network, dtype_name, model_directory, input_set_count, selected_providers)
    print(studykit.Table(rows).whole())
