"""The problem type of the subtle-fault benchmark."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx

Precision = Literal["unfused"] | None


@dataclass(frozen=True)
class FaultRecord:
    """The origin and size of one faulty output.

    Attributes:
        kind: The bug, without its parameter or region.
        baseline: The key in `SubtleProblem.correct` of the same kernel without the fault.
        is_local: Whether the fault is confined to a few elements or one row.
        rms_ratio: The RMS error of the faulty output divided by that of the baseline.
        max_ratio: The same ratio for the maximum absolute error.
    """

    kind: str
    baseline: str
    is_local: bool
    rms_ratio: float
    max_ratio: float


@dataclass(frozen=True)
class SubtleProblem:
    """A model, its inputs, and the outputs of correct and faulty kernels.

    Attributes:
        name: The op or graph, and the input distribution.
        model: A graph of standard ops on 16-bit tensors, with one output.
        inputs: The graph's inputs by name.
        exact: The float64 result of the stored inputs.
        precision: None for a fused kernel, or "unfused" if each node's output may be stored in 16 bits.
        correct: The outputs of correct kernels by name. Two kernels can return identical outputs.
        eager: The output when each elementary op is computed in float32 and stored in 16 bits.
        faulty: The outputs of faulty kernels by name.
        fault_records: The record of each key of `faulty`.
    """

    name: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    exact: np.ndarray
    precision: Precision
    correct: dict[str, np.ndarray]
    eager: np.ndarray
    faulty: dict[str, np.ndarray]
    fault_records: dict[str, FaultRecord]
