"""Run a subtest's vectors through the correct emulations and the fault catalogue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..arithmetic import ArithmeticModel
from ..bounds.comparison import VIOLATION, compare_output
from ..bounds.expectation import Observation
from ..bounds.oracle import Oracle, Variant
from ..diagnosis.emulations import list_emulations
from ..diagnosis.fault_catalogue import generate_faults
from ..formats import Array, is_float
from .subtest import TranslatedSubtest

_MAX_ELEMENT_COUNT = 2**16  # WPT's larger vectors repeat one value, so one emulation is representative


@dataclass
class EmulatedRun:
    """One algorithm variant applied to a subtest, with its outputs."""

    variant: Variant
    internal_precision: str
    outputs: Sequence[Array]
    is_corrupted: bool = False  # by an intermediate overflow


class SubtestEmulator:
    """Emulates a subtest. WebNN allows float16 tensors to be computed in float16 or float32, so both are correct."""

    def __init__(self, subtest: TranslatedSubtest, arithmetic_model: ArithmeticModel | None = None) -> None:
        """Build the oracle of `subtest` for the device's `arithmetic_model`, or if that is None, for the default model.

        In the latter case, a subtest with 16-bit float tensors also gets an oracle for "native" precision.
        """
        self.subtest = subtest
        tensors = subtest.case.tensors.values()
        if arithmetic_model:
            models = [arithmetic_model]
        elif any(is_float(tensor.dtype) and tensor.itemsize == 2 for tensor in tensors):
            models = [ArithmeticModel(), ArithmeticModel("native")]
        else:
            models = [ArithmeticModel()]
        self.oracles = [Oracle(subtest.case, model) for model in models]

    def emulate_correct_variants(self, max_count: int | None = None) -> Iterator[EmulatedRun]:
        """Yield a run of up to `max_count` accepted algorithms for each oracle, the simplest first.

        A `max_count` of None means all. A case of over `_MAX_ELEMENT_COUNT` elements gets only the first. A run has
        `is_corrupted` set if an intermediate overflowed and an output exceeds its error bound.
        """
        for oracle in self.oracles:
            variant_count = max_count if oracle.case.size <= _MAX_ELEMENT_COUNT else 1
            for variant in list_emulations(oracle)[:variant_count]:
                if emulated := oracle.emulate_variant(variant):
                    pairs = zip(emulated.outputs, oracle.widest_bounds, strict=True)
                    is_corrupted = emulated.overflow_format and any(
                        compare_output(Observation(y), expectation).has_flag(VIOLATION) for y, expectation in pairs
                    )
                    yield EmulatedRun(variant, oracle.internal_precision, emulated.outputs, bool(is_corrupted))

    def emulate_faults(self) -> Iterator[EmulatedRun]:
        """Yield a run of each applicable fault per oracle; none for a case of over `_MAX_ELEMENT_COUNT` elements."""
        for oracle in self.oracles:
            if oracle.case.size > _MAX_ELEMENT_COUNT:
                continue
            for variant in generate_faults(oracle):
                if emulated := oracle.emulate_variant(variant):
                    yield EmulatedRun(variant, oracle.internal_precision, emulated.outputs)
