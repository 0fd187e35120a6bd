"""Compare predicted and measured gains of keeping an op in float32: python -m benchmarks.effects DIRECTORY

DIRECTORY is that of benchmarks.models. The model is MiniLM on webgpu, converted by onnxruntime's converter.
"""

import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
from onnxruntime.transformers.onnx_model import OnnxModel

import studykit
from benchmarks import networks

TARGET_ERROR = 0.003
OP_COUNT = 5  # the number of ops to measure, taken in order of their effects


def measure_float16_error(float32_ops: list[str], original_path: Path, inputs: Any) -> float:
    """Return the error of the model `original_path` on `inputs` once converted to float16 except `float32_ops`."""
    model = OnnxModel(onnx.load(original_path))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, op_block_list=float32_ops)
    model.remove_cascaded_cast_nodes()
    results = studykit.check(model.model, inputs, provider="webgpu", original=original_path)
    return float(results.verdict()["from_original"])


if __name__ == "__main__":
    path = networks.ensure_model_file("MiniLM", "float32", Path(sys.argv[1]))
    (input_set,) = networks.generate_input_sets("MiniLM", 1)
    layer_results = studykit.check(
        path, input_set, provider="webgpu", layers=True, dtype="float16", target=TARGET_ERROR
    )
    shares: Any = Counter()  # of the squared output error, by op
    for row in layer_results.records():
        shares[row["op"]] += row.get("effect") or 0
    baseline_error = measure_float16_error([], path, input_set)
    rows = [
        {
            "kept": op,
            "effect": share,
            "predicted": baseline_error * math.sqrt(1 - share),
            "measured": measure_float16_error([op], path, input_set),
        }
        for op, share in shares.most_common(OP_COUNT)
    ]
    print(layer_results, f"With no node kept, the error is {baseline_error:.2g}.", studykit.Table(rows), sep="\n\n")
