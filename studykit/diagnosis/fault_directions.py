"""The directions in which faults move an output. Rounding error does not correlate with them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..arithmetic import FaultInjection
from ..arithmetic.exact import Primitive
from ..arithmetic.fault_injection import TermRangeFault
from ..bounds.oracle import Oracle, Variant
from ..formats import Array
from ..graph import EvaluationOptions
from ..verdicts import Verdict
from . import dropped_terms, fault_catalogue
from .context import DiagnosisContext
from .parameters import FINITE_DIFFERENCE_STEP, FormulaParameter, list_parameters
from .residual import Residual
from .vector_faults import generate_bias_faults, generate_shift_faults

_TAIL_LENGTHS = (2, 4, 8, 16, 32, 64, 128)  # the numbers of terms that kernels process in one step
_MAX_TAIL_FRACTION = 1 / 4  # dropping more of a sum is far outside any budget
_TRUNCATING_STORE = Variant("truncation", Verdict.INACCURATE, "a final store that truncates instead of rounding")


@dataclass(frozen=True)
class FaultDirection:
    """The change of an output under a fault, or for each unit by which a parameter changes."""

    cause: Variant | FormulaParameter
    change: Array  # flat


def generate_directions(context: DiagnosisContext, residual: Residual) -> Iterator[FaultDirection]:
    """Yield the direction of each fault and parameter of the case in `context`, the most specific first."""
    oracle = context.oracle

    def compute_change(options: EvaluationOptions, fault_injection: FaultInjection | None = None) -> Array:
        """Return the change of the exact output under `options` and `fault_injection`; zeros if they are invalid."""
        results = oracle.compute_exact_outputs(options, fault_injection)
        if results is None or results[context.output_index].shape != context.values.shape:
            return np.zeros(residual.exact.size)
        change = results[context.output_index].ravel() - oracle.baseline_bounds[context.output_index].exact.ravel()
        return np.where(residual.mask, np.nan_to_num(change, posinf=0, neginf=0), 0)

    faults = (
        *generate_bias_faults(oracle),
        *generate_shift_faults(oracle),
        *fault_catalogue.generate_logic_faults(oracle),
        *_generate_tail_faults(oracle),
        *dropped_terms.generate_term_range_faults(context),
    )
    for fault in faults:
        yield FaultDirection(fault, compute_change(fault.options, fault.fault_injection))
    if not oracle.arithmetic_model.faithful_rounding:
        yield FaultDirection(_TRUNCATING_STORE, -np.sign(residual.exact) * residual.ulps / 2)
    for parameter in list_parameters(context):
        step = FINITE_DIFFERENCE_STEP * (abs(parameter.value) or FINITE_DIFFERENCE_STEP)
        yield FaultDirection(parameter, compute_change(parameter.make_options(parameter.value + step)) / step)


def _generate_tail_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield the faults that drop the last terms of the case's longest sum."""
    term_count = oracle.graph_statistics.reduction_length
    for length in _TAIL_LENGTHS if Primitive.SUM in oracle.graph_statistics.used_primitives else ():
        if length <= _MAX_TAIL_FRACTION * term_count:
            fault_injection = FaultInjection(term_range=TermRangeFault(term_count, term_count - length, term_count, 0))
            description = f"a sum that drops the last {length} of its {term_count:,} terms"
            yield Variant("tail", Verdict.WRONG, description, fault_injection=fault_injection)
