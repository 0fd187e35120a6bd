"""The first evaluation of a case. Its bound is propagated, unless only a sampled one is informative."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..arithmetic import ArithmeticModel, BudgetArithmetic
from ..arithmetic.bound_variants import AverageCaseBound, RandomErrorArithmetic
from ..case import Case
from ..errors import InputError
from ..formats import FORMATS, Array, is_float
from ..graph import GraphInterpreter, Tensor
from ..graph.sampled_bounds import SampledBoundInterpreter, is_deep_graph
from ..ops import OPS, MissingFormulaError

# A deviation below this many unit roundoffs of the output's RMS is that of one long sum, so it is informative.
_MAX_NARROW_DEVIATION = 64
# A propagated deviation counts shared errors as independent. It is uninformative beyond this multiple of a sampled one.
_MAX_OVERESTIMATE = 8


@dataclass(frozen=True)
class BaselineEvaluation:
    """A finished evaluation of a case's own formulas, with error bounds."""

    interpreter: GraphInterpreter
    arithmetic: BudgetArithmetic
    outputs: list[Tensor | MissingFormulaError]

    @property
    def reference_count(self) -> int:
        """The number of outputs that have a reference."""
        return sum(isinstance(output, Tensor) for output in self.outputs)


def evaluate_baseline(
    case: Case,
    inlined_case: Case,
    arithmetic_model: ArithmeticModel,
    control_tensors: Sequence[str],
    is_sampled: bool | None,
) -> BaselineEvaluation:
    """Evaluate `case` with a propagated bound, or `inlined_case` with a sampled one if that would be uninformative.

    `is_sampled` makes that choice, unless it is None. `control_tensors` decided the control flow of `inlined_case`.
    Raise InputError if the graph is invalid.
    """

    def sample_bounds() -> BaselineEvaluation:
        """Evaluate the case with sampled bounds."""
        arithmetic = AverageCaseBound(arithmetic_model)
        interpreter = SampledBoundInterpreter(inlined_case, arithmetic, control_tensors=control_tensors)
        return BaselineEvaluation(interpreter, arithmetic, interpreter.run())

    if is_sampled or (is_sampled is None and is_deep_graph(inlined_case)):
        return sample_bounds()
    arithmetic = BudgetArithmetic(arithmetic_model)
    interpreter = GraphInterpreter(case, arithmetic)
    propagated = BaselineEvaluation(interpreter, arithmetic, interpreter.run())
    if is_sampled is not None or not _is_uninformative(propagated, inlined_case):
        return propagated
    sampled = sample_bounds()
    return sampled if sampled.reference_count == propagated.reference_count else propagated


def _is_uninformative(propagated: BaselineEvaluation, inlined_case: Case) -> bool:
    """Return True if some output's propagated deviation is wide, and far above the error of a random evaluation."""
    if sum(node.op in OPS for node in inlined_case.nodes) < 2:
        return False
    arithmetic_model = propagated.arithmetic.arithmetic_model
    float_dtypes = {
        dtype for dtype in propagated.interpreter.trace.dtypes.values() if is_float(dtype) and dtype.itemsize > 1
    }
    formats = {
        propagated.arithmetic.narrowest_format or "float32",
        *map(arithmetic_model.get_storage_format, float_dtypes),
    }
    roundoff = max(FORMATS[name].eps for name in formats) / 2
    wide_outputs = {
        index: output
        for index, output in enumerate(propagated.outputs)
        if isinstance(output, Tensor) and _is_wide(output, roundoff)
    }
    if not wide_outputs:
        return False
    try:
        samples = GraphInterpreter(inlined_case, RandomErrorArithmetic(arithmetic_model, seed=0)).run()
    except InputError:
        return False
    return any(
        isinstance(sample := samples[index], Tensor) and _overestimates(output, sample.value.data)
        for index, output in wide_outputs.items()
    )


def _is_wide(output: Tensor, roundoff: float) -> bool:
    """Return True if most deviations of `output` exceed _MAX_NARROW_DEVIATION times `roundoff` of its RMS."""
    value = output.value
    is_finite = np.isfinite(value.data)
    if value.error_variance is None or not is_finite.any():
        return False
    mean_square = np.mean(np.square(value.data[is_finite], dtype=float))
    is_wide = value.error_variance[is_finite] > (_MAX_NARROW_DEVIATION * roundoff) ** 2 * mean_square
    return bool(2 * np.count_nonzero(is_wide) > is_wide.size)


def _overestimates(output: Tensor, sample: Array) -> bool:
    """Return True if the deviations of `output` exceed the errors of `sample` by over _MAX_OVERESTIMATE, in RMS."""
    value = output.value
    if sample.shape != value.shape or value.error_variance is None:
        return False
    with np.errstate(all="ignore"):
        ratios = (sample * 1.0 - value.data) ** 2 / value.error_variance
    ratios = ratios[np.isfinite(ratios)]
    return bool(ratios.size and ratios.mean() < _MAX_OVERESTIMATE**-2)
