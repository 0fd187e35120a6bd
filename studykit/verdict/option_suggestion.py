"""The options that declare the arithmetic which an explanation names."""

from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic import ArithmeticModel
from ..arithmetic.arithmetic_model import HALF_FORMATS, TF32, UNFUSED
from ..bounds.oracle import NarrowPart, Oracle
from ..bounds.thresholds import TIES_RMS
from ..diagnosis.context import DiagnosisContext
from ..diagnosis.explanation import Explanation
from ..diagnosis.fault_match import MatchedFault
from ..diagnosis.narrow_arithmetic import can_round_operands, get_tensor_format, get_unfused_model
from ..diagnosis.residual import Residual
from ..diagnosis.statistical_match import StatisticalMatch
from ..diagnosis.structure import resembles_fault

_MIN_SUM_COUNT = 128  # among fewer errors, a fault of their own size is under the threshold of the structure tests


@dataclass(frozen=True)
class OptionSuggestion:
    """An option, with its value, that changes the arithmetic model."""

    option: str
    value: str
    is_structure_tested: bool = True  # False for a model that is too large for the structure tests

    def __str__(self) -> str:
        return f"{self.option}={self.value}"

    @property
    def is_precision(self) -> bool:
        """Whether the option is `precision`, which commands also take directly."""
        return self.option == "precision"

    def apply_to(self, oracle: Oracle) -> ArithmeticModel:
        """Return the arithmetic model of `oracle` with this option applied."""
        model = oracle.arithmetic_model
        if self.is_precision and oracle.case.options.is_assertion:  # it replaces an earlier "unfused"
            model = replace(model, storage="")
        if self.value == UNFUSED:
            return replace(model, storage=get_tensor_format(oracle) or "")
        return model.apply_options(**{self.option: self.value})


def can_hide_fault(explanation: Explanation, context: DiagnosisContext) -> bool:
    """Return True if the only evidence of narrow arithmetic is the size of the errors of a few sums.

    A fault of those sums, such as a dropped term, looks the same, and the structure tests cannot tell them apart. The
    results of a normalisation or a Softmax share one sum in each row.
    """
    comparison = context.comparison
    if not isinstance(explanation, StatisticalMatch) or not comparison.sample_count:
        return False
    sum_count = min(comparison.expected.effective_sample_size, comparison.sample_count)
    if sum_count >= _MIN_SUM_COUNT or explanation.narrow_part is NarrowPart.OPERANDS:
        return False
    if explanation.narrow_part is NarrowPart.ACCUMULATOR:
        return True
    if sum_count == comparison.sample_count or context.oracle.uses_sampled_bounds:
        return False
    return _has_only_row_factors(Residual.from_comparison(comparison)) or resembles_fault(context)


def _has_only_row_factors(residual: Residual) -> bool:
    """Return True if, apart from one factor for each row, the error is about that of correct rounding."""
    row_length = residual.comparison.expected.shape[-1]
    error, exact = (np.reshape(array / residual.ulps, (-1, row_length)) for array in (residual.error, residual.exact))
    factors = np.nan_to_num((error * exact).sum(1, keepdims=True) / (exact * exact).sum(1, keepdims=True))
    mean_square = np.sum((error - factors * exact) ** 2) / residual.mask.sum()
    return bool(mean_square <= TIES_RMS**2 / 12)


def suggest_options(explanation: Explanation, oracle: Oracle) -> list[OptionSuggestion]:
    """Return the options that declare the arithmetic which `explanation` names, the narrowest first.

    The judge verifies each candidate before suggesting it. The list is empty unless `explanation` names an undeclared
    matrix unit or a narrower format.
    """
    model = oracle.arithmetic_model
    matrix_unit = explanation.matrix_unit if isinstance(explanation, MatchedFault) else None
    if matrix_unit and matrix_unit not in model.matrix_units:
        return [OptionSuggestion("unit", matrix_unit)]
    format_name, part = explanation.narrower_format, explanation.narrow_part
    if format_name == TF32:
        return [OptionSuggestion("precision", TF32)] if can_round_operands(oracle, TF32) else []
    if format_name not in HALF_FORMATS or (format_name, get_tensor_format(oracle)) == ("float16", "bfloat16"):
        return []
    candidates = []
    if part is NarrowPart.OPERANDS and can_round_operands(oracle, format_name):
        candidates.append(OptionSuggestion("operands", format_name))
    if part is NarrowPart.ACCUMULATOR and not model.accumulator:
        candidates.append(OptionSuggestion("accumulator", format_name))
    unfused_model = get_unfused_model(oracle)
    if part is not NarrowPart.ACCUMULATOR and unfused_model and unfused_model.storage == format_name:
        candidates.append(OptionSuggestion("precision", UNFUSED))
    if model.precision not in HALF_FORMATS:
        candidates.append(OptionSuggestion("precision", format_name))
    return candidates
