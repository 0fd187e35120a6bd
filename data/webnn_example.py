"""A few example subtests in the JSON form of WPT's suites, and a synthetic report of their failures.

The report's distances come from the small numpy kernels below, which simulate a device.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from studykit.webnn.pass_criterion import compute_wpt_distances


def _make_tensor_json(array: Any, **extra_fields: Any) -> dict[str, Any]:
    """Return `array` as a WPT tensor description, with `extra_fields` added."""
    return {
        "data": array.ravel().tolist(),
        "descriptor": {"shape": array.shape, "dataType": array.dtype.name},
        **extra_fields,
    }


def _make_subtest(name: str, inputs: dict[str, Any], options: Any, expected: Any, ulp_tolerance: int) -> dict[str, Any]:
    """Return a WPT subtest of the operator that `name` starts with, expecting `expected` within `ulp_tolerance`."""
    arguments: list[dict[str, Any]] = [{key: key} for key in inputs if key not in options.values()]
    if options:
        arguments.append({"options": options})
    graph = {
        "inputs": {key: _make_tensor_json(value, constant=key != "input") for key, value in inputs.items()},
        "operators": [{"name": name.split()[0], "arguments": arguments, "outputs": "output"}],
        "expectedOutputs": {"output": _make_tensor_json(expected)},
    }
    return {
        "name": name,
        "graph": graph,
        "tolerance": {"metric": "ULP", "value": ulp_tolerance},
        "required": "float32" in name,
    }


def _generate_examples() -> Iterator[tuple[str, dict[str, Any], Any]]:
    """Yield the suite name, the subtest and the simulated device's output of each example."""
    rng = np.random.default_rng(3)
    x, mean, scale, bias = (rng.uniform(-100, 100, shape).astype(np.float32) for shape in ((8, 6), 6, 6, 6))
    variance = rng.uniform(1, 100, 6).astype(np.float32)
    epsilon = np.float32(1e-5)
    exact = (x.astype(float) - mean) / np.sqrt(variance.astype(float) + epsilon) * scale + bias
    inputs = {"input": x, "mean": mean, "variance": variance, "scale": scale, "bias": bias}
    options = {"scale": "scale", "bias": "bias"}
    factor = scale / np.sqrt(variance + epsilon)
    test = _make_subtest("batchNormalization float32 8x6", inputs, options, exact.astype(np.float32), 6)
    yield "batch_normalization", test, x * factor + (bias - mean * factor)

    q = rng.integers(-100, 100, (3, 3)).astype(np.int8)
    scale = rng.uniform(0.1, 2, (3, 1)).astype(np.float32)
    zero_point = np.zeros((3, 1), np.int8)
    quantized_inputs = {"input": q, "scale": scale, "zeroPoint": zero_point}
    test = _make_subtest("dequantizeLinear float32 per row", quantized_inputs, {}, q * scale, 1)
    yield "dequantizeLinear", test, q * scale.ravel()

    x = rng.uniform(60, 120, (1, 2, 3, 3)).astype(np.float16)
    exact = np.sqrt(np.square(x.astype(float)).sum((2, 3), keepdims=True)).astype(np.float16)
    with np.errstate(over="ignore"):
        actual = np.sqrt((x * x).sum((2, 3), keepdims=True))
    yield "l2Pool2d", _make_subtest("l2Pool2d float16 3x3", {"input": x}, {}, exact, 11), actual

    x = rng.uniform(-3, 3, 24).astype(np.float32)
    exact = np.tanh(x.astype(float)).astype(np.float32)
    yield "tanh", _make_subtest("tanh float32 24", {"input": x}, {}, exact, 16), np.tanh(x)


def write_example_files(directory: Path) -> None:
    """Write the example suites and report.md into `directory`."""
    directory.mkdir(exist_ok=True)
    lines = ["# A made-up failure report", "", "No device was run: data/webnn_example.py computes these numbers."]
    for suite, test, actual in _generate_examples():
        (directory / f"{suite}.json").write_text(json.dumps([test]) + "\n")
        expected = np.array(test["graph"]["expectedOutputs"]["output"]["data"], actual.dtype)
        ulp_distances = compute_wpt_distances(actual.ravel(), expected)
        ulp_tolerance = test["tolerance"]["value"]
        for distance in ulp_distances[ulp_distances > ulp_tolerance][:1]:
            tag = "required" if test["required"] else "optional"
            lines += ["", f"## {suite} (1 failing / 1 total)", "", "| Subtest | Error |", "|---|---|"]
            lines.append(f"| [{tag}] {test['name']} | ULP distance {distance:.0f} (expected ≤{ulp_tolerance}) |")
    (directory / "report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
