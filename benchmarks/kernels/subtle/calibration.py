"""Find the instance of a fault whose error is 2 to 8 times that of the kernel without it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..problem import FLOAT64
from .arithmetic import Arithmetic, Kernel
from .faults import AnyFault, Fault
from .problem import FaultRecord
from .sampler import compute_rms

# The benchmark's range: from the customary "twice the reference's error" to an error of three bits.
MIN_ERROR_RATIO = 2.0
MAX_ERROR_RATIO = 8.0

# Each returns, for every index of a flat output, the value that a faulty store would leave there.
ELEMENT_FAULTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "element zeroed": np.zeros_like,
    "stale element": lambda values: np.roll(values, 1),
    "element added twice": lambda values: values + values,
}


@dataclass(frozen=True)
class FaultyOutput:
    """The output of one instance of a fault."""

    name: str
    output: np.ndarray
    record: FaultRecord


@dataclass(frozen=True)
class Baseline:
    """A correct kernel's name, arithmetic and output, with the exact result."""

    name: str
    arithmetic: Arithmetic
    output: np.ndarray
    exact: np.ndarray

    def compute_errors(self, output: np.ndarray) -> np.ndarray:
        """Return the absolute error of each element of `output`."""
        return np.abs(output.astype(FLOAT64) - self.exact)

    def measure_fault(self, kind: str, detail: str, output: np.ndarray, is_local: bool) -> FaultyOutput:
        """Return `output` with its error ratios to the baseline, named after `kind` and `detail`."""
        errors = self.compute_errors(output)
        baseline_errors = self.compute_errors(self.output)
        rms_ratio = compute_rms(errors) / compute_rms(baseline_errors)
        max_ratio = float(errors.max() / baseline_errors.max())
        record = FaultRecord(kind, self.name, is_local, rms_ratio, max_ratio)
        return FaultyOutput(f"{kind} ({detail}) on {self.name}", output, record)


def is_in_range(ratio: float) -> bool:
    """Return True if `ratio` is from MIN_ERROR_RATIO to MAX_ERROR_RATIO. NaN is not."""
    return MIN_ERROR_RATIO <= ratio <= MAX_ERROR_RATIO


def is_subtle(record: FaultRecord) -> bool:
    """Return True if the RMS ratio of `record` is in range, or if the fault is local and its maximum ratio is."""
    return is_in_range(record.rms_ratio) or (record.is_local and is_in_range(record.max_ratio))


def calibrate_fault(fault: AnyFault, baseline: Baseline, rng: np.random.Generator) -> FaultyOutput | None:
    """Return a subtle instance of `fault` on top of `baseline`, or None if none is found.

    The parameter is bisected with random pivots, so that the ratios spread over the range. The search targets the
    maximum ratio for a local fault, and falls back on an instance whose RMS ratio is in range.
    """
    region = fault.region
    mask = region.draw_mask(baseline.output.shape, rng)

    def run_instance(kernel: Kernel, detail: str) -> FaultyOutput:
        """Return the baseline output with the masked elements computed by `kernel`."""
        faulty_output = kernel(baseline.arithmetic).astype(baseline.output.dtype)
        output = baseline.output.copy()
        output[mask] = faulty_output[mask]
        return baseline.measure_fault(fault.kind, detail, output, region.is_local)

    if isinstance(fault, Fault):
        instance = run_instance(fault.kernel, region.value)
        return instance if is_subtle(instance.record) else None

    fallback = None
    parameters = fault.parameters
    while parameters:
        pivot = int(rng.integers(len(parameters)))
        parameter = parameters[pivot]
        instance = run_instance(fault.make_kernel(parameter), f"{parameter:.4g}, {region.value}")
        ratio = instance.record.max_ratio if region.is_local else instance.record.rms_ratio
        if is_in_range(ratio):
            return instance
        if is_subtle(instance.record):
            fallback = instance
        parameters = parameters[pivot + 1 :] if ratio < MIN_ERROR_RATIO else parameters[:pivot]
    return fallback


def calibrate_element_fault(baseline: Baseline, rng: np.random.Generator) -> FaultyOutput | None:
    """Return `baseline` with a random store fault in one element where the maximum ratio is in range, or None."""
    kind = str(rng.choice(list(ELEMENT_FAULTS)))
    shape = baseline.output.shape
    replacements = ELEMENT_FAULTS[kind](baseline.output.ravel()).reshape(shape)
    ratios = baseline.compute_errors(replacements) / baseline.compute_errors(baseline.output).max()
    candidate_indices = np.flatnonzero((ratios >= MIN_ERROR_RATIO) & (ratios <= MAX_ERROR_RATIO))
    if candidate_indices.size == 0:
        return None
    index = rng.choice(candidate_indices)
    output = baseline.output.copy()
    output.flat[index] = replacements.flat[index]
    return baseline.measure_fault(kind, f"index {index}", output, is_local=True)
