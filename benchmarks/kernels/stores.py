"""Faults in storing a result that was computed correctly."""

import ml_dtypes
import numpy as np

from .arithmetic import round_significand
from .problem import FLOAT32, FLOAT64


def make_lossy_outputs(result: np.ndarray, tensor_dtype: np.dtype) -> dict[str, np.ndarray]:
    """Return, by name, versions of `result` stored less precisely than `tensor_dtype` allows."""
    bits = ml_dtypes.finfo(tensor_dtype).nmant + 1
    reduced_bits = bits - (6 if tensor_dtype == FLOAT32 else 3)
    float64_result = result.astype(FLOAT64)
    outputs = {f"output rounded to {reduced_bits} bits": round_significand(float64_result, reduced_bits)}
    if result.dtype != tensor_dtype:
        outputs["output truncated"] = round_significand(float64_result, bits, np.trunc)
    return outputs


def make_wrong_outputs(result: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return, by name, `result` corrupted by each of four randomly selected store faults."""
    flat = result.ravel()
    index = np.arange(flat.size)
    fault_index = rng.integers(flat.size)
    previous = np.roll(flat, 1)
    outputs = {
        "last element unwritten": np.where(index == flat.size - 1, 0, flat),
        "one stale element": np.where(index == fault_index, previous, flat),
        "one lane copies its neighbour": np.where(index % 16 == fault_index % 16, previous, flat),
        "one tile written twice": np.where(index // 8 == fault_index // 8, flat + flat, flat),
        "one sign lost": np.where(index == fault_index, -flat, flat),
        "one element off by 3%": np.where(index == fault_index, flat * 1.03, flat),
        "scaled by 255/256": flat * (255 / 256),
    }
    selected_names = rng.choice(list(outputs), 4, replace=False)
    return {str(name): outputs[name].reshape(result.shape) for name in selected_names}
