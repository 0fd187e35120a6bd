"""Turn a graph, its kernel and its faults into a subtle problem."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from ..assembly import make_initializer, make_value_info
from ..problem import FLOAT64
from .arithmetic import Arithmetic, Kernel, Storage, Variants, add_unfused_variants
from .calibration import Baseline, FaultyOutput, calibrate_element_fault, calibrate_fault
from .faults import AnyFault, make_truncating_store_fault
from .problem import Precision, SubtleProblem
from .sampler import Sampler

# The first opset with Attention and RMSNormalization, and its IR version.
OPSET_VERSION = 23
IR_VERSION = 11


@dataclass(frozen=True)
class SubtleSpec:
    """A graph with the output `y`, its kernel, the correct arithmetics of that kernel, and candidate faults.

    Floating-point `inputs` and `constants` are float32 arrays that are exactly representable in the tensor dtype.
    """

    name: str
    nodes: Sequence[onnx.NodeProto]
    inputs: Mapping[str, np.ndarray]
    kernel: Kernel
    variants: Variants
    faults: Sequence[AnyFault]
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def precision(self) -> Precision:
        """None for a single node, and "unfused" for a graph."""
        return "unfused" if len(self.nodes) > 1 else None


def convert_tensors(tensors: Mapping[str, np.ndarray], dtype: np.dtype) -> dict[str, np.ndarray]:
    """Return `tensors` with the floating-point ones converted to `dtype`."""
    return {
        name: tensor.astype(dtype, order="C") if tensor.dtype.kind == "f" else tensor
        for name, tensor in tensors.items()
    }


def make_model(spec: SubtleSpec, inputs: Mapping[str, np.ndarray], output: np.ndarray) -> onnx.ModelProto:
    """Return the ONNX model of `spec`, declared with the dtypes and shapes of `inputs` and `output`."""
    input_infos = [make_value_info(name, tensor) for name, tensor in inputs.items()]
    constants = convert_tensors(spec.constants, output.dtype)
    initializers = [make_initializer(name, tensor) for name, tensor in constants.items()]
    graph = helper.make_graph(spec.nodes, spec.name, input_infos, [make_value_info("y", output)], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET_VERSION)], ir_version=IR_VERSION)


def calibrate_faults(spec: SubtleSpec, baselines: Sequence[Baseline], sampler: Sampler) -> list[FaultyOutput]:
    """Apply each fault of `spec`, and two store faults, to a random baseline; return the distinct subtle outputs."""
    faults = [*spec.faults, make_truncating_store_fault(spec.kernel)]
    instances = [calibrate_fault(fault, sampler.choose_option(baselines), sampler.rng) for fault in faults]
    instances.append(calibrate_element_fault(sampler.choose_option(baselines), sampler.rng))
    distinct_instances = {instance.output.tobytes(): instance for instance in instances if instance is not None}
    return list(distinct_instances.values())


def assemble_problem(spec: SubtleSpec, sampler: Sampler) -> SubtleProblem:
    """Return the problem of `spec`, with every correct output and the faults that could be calibrated."""
    dtype = sampler.dtype

    def run_kernel(arithmetic: Arithmetic) -> np.ndarray:
        """Return the stored output of the kernel under `arithmetic`."""
        return spec.kernel(arithmetic).astype(dtype, order="C")

    exact = np.ascontiguousarray(spec.kernel(Arithmetic(dtype, compute_dtype=FLOAT64)))
    eager = run_kernel(Arithmetic(dtype, storage=Storage.STEPS))
    variants = spec.variants if spec.precision is None else add_unfused_variants(spec.variants)
    baselines = [Baseline(name, arithmetic, run_kernel(arithmetic), exact) for name, arithmetic in variants.items()]
    # A faulty kernel may overflow or divide by zero. Its ratios are then out of range.
    with np.errstate(all="ignore"):
        instances = calibrate_faults(spec, baselines, sampler)
    inputs = convert_tensors(spec.inputs, dtype)
    return SubtleProblem(
        name=f"{spec.name}, {sampler.distribution}",
        model=make_model(spec, inputs, eager),
        inputs=inputs,
        exact=exact,
        precision=spec.precision,
        correct={baseline.name: baseline.output for baseline in baselines},
        eager=eager,
        faulty={instance.name: instance.output for instance in instances},
        fault_records={instance.name: instance.record for instance in instances},
    )
