"""The benchmark problem type and its precision modes."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx

FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

# The type of the tensors, and the type that a kernel computes in.
MODES: dict[str, tuple[np.dtype, np.dtype]] = {
    "float32": (FLOAT32, FLOAT32),
    "float16, float32 inside": (FLOAT16, FLOAT32),
    "float16, float16 inside": (FLOAT16, FLOAT16),
    "bfloat16, float32 inside": (BFLOAT16, FLOAT32),
}


@dataclass
class Problem:
    """A model, its inputs, the float64 result, and each kernel's output.

    A label describes the kernel, not its output: on some inputs a faulty kernel returns a correct result.
    """

    name: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    exact: np.ndarray
    correct: dict[str, np.ndarray]
    lossy: dict[str, np.ndarray]
    wrong: dict[str, np.ndarray]
