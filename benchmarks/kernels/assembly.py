"""Turn a graph and its kernels into a problem."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from . import stores, variants
from .arithmetic import KernelArithmetic
from .draws import ProblemSampler
from .problem import FLOAT64, Problem

Kernel = Callable[[KernelArithmetic], np.ndarray]
Outputs = dict[str, np.ndarray]


@dataclass
class ProblemSpec:
    """A graph with the output `y`, the kernel that computes it, and its op-specific kernel variants.

    `uses` names the primitives whose shared variants apply: sum, dot, exp, divide, weight, and nodes for a graph.
    """

    name: str
    nodes: Sequence[onnx.NodeProto]
    inputs: dict[str, np.ndarray]
    kernel: Kernel
    uses: Sequence[str] = ()
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)
    correct: Mapping[str, Kernel] = field(default_factory=dict)
    lossy: Mapping[str, Kernel] = field(default_factory=dict)
    wrong: Mapping[str, Kernel] = field(default_factory=dict)


def make_node(op: str, inputs: str, output: str = "y", **attributes: Any) -> onnx.NodeProto:
    """Return an `op` node whose input names are the space-separated words of `inputs`."""
    return helper.make_node(op, inputs.split(), [output], **attributes)


def round_float_attribute(value: float) -> float:
    """Return `value` rounded to float32, as an ONNX float attribute stores it."""
    return float(np.float32(value))


def make_value_info(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    """Return the ONNX declaration of tensor `name` with the dtype and shape of `array`."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def make_initializer(name: str, array: np.ndarray) -> onnx.TensorProto:
    """Return `array` as an ONNX initializer called `name`."""
    element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor(name, element_type, array.shape, array.tobytes(), raw=True)


def make_model(spec: ProblemSpec, output: np.ndarray) -> onnx.ModelProto:
    """Return the ONNX model of `spec`, whose output `y` has the dtype and shape of `output`."""
    inputs = [make_value_info(name, array) for name, array in spec.inputs.items()]
    constants = [make_initializer(name, array) for name, array in spec.constants.items()]
    graph = helper.make_graph(spec.nodes, spec.name, inputs, [make_value_info("y", output)], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)


def assemble_problem(spec: ProblemSpec, sampler: ProblemSampler) -> Problem:
    """Return the problem with the outputs of the kernel of `spec` under each shared and op-specific variant."""
    baseline = KernelArithmetic(sampler.internal_dtype, sampler.internal_dtype)
    uses = {"data", *spec.uses}

    def run_variants(
        changes: variants.Changes, op_kernels: Mapping[str, Kernel], precomputed_outputs: Outputs
    ) -> Outputs:
        """Return the outputs by name of the shared `changes`, of `op_kernels` and of `precomputed_outputs`."""
        arithmetics = variants.select_variants(baseline, changes, uses)
        outputs = {name: spec.kernel(arithmetic) for name, arithmetic in arithmetics.items()}
        outputs |= {name: kernel(baseline) for name, kernel in op_kernels.items()}
        outputs |= precomputed_outputs
        return {name: output.astype(sampler.tensor_dtype, order="C") for name, output in outputs.items()}

    exact = spec.kernel(KernelArithmetic(FLOAT64, FLOAT64, matmul=np.matmul))
    result = spec.kernel(baseline)
    correct_changes = variants.make_correct_changes(sampler.tensor_dtype, sampler.internal_dtype)
    correct = run_variants(correct_changes, spec.correct, {})
    with np.errstate(all="ignore"):
        lossy_changes = variants.make_lossy_changes(sampler.tensor_dtype, sampler.internal_dtype)
        lossy = run_variants(lossy_changes, spec.lossy, stores.make_lossy_outputs(result, sampler.tensor_dtype))
        wrong = run_variants(variants.WRONG_CHANGES, spec.wrong, stores.make_wrong_outputs(result, sampler.rng))
    model = make_model(spec, correct["plain"])
    name = f"{spec.name}, {sampler.distribution}"
    return Problem(name, model, spec.inputs, np.ascontiguousarray(exact), correct, lossy, wrong)
