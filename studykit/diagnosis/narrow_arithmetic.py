"""Diagnose a graph whose products take 16-bit operands, or whose steps are stored in the 16-bit type of its tensors."""

from dataclasses import replace

import numpy as np

from ..arithmetic import ArithmeticModel
from ..arithmetic.arithmetic_model import HALF_FORMATS
from ..bounds.accepted_algorithms import compare_with_bounds
from ..bounds.oracle import NarrowPart, Oracle
from ..formats import FORMATS, get_dtype_name, get_float_format, is_float
from ..ops import OPS
from .context import DiagnosisContext
from .error_summary import Discrepancy
from .residual import MIN_FIT_SIZE
from .statistical_match import StatisticalMatch
from .thresholds import SIMILARITY_FACTOR


def get_tensor_format(oracle: Oracle) -> str | None:
    """Return the first 16-bit float type among the case's outputs and inputs, or None."""
    dtypes = [expectation.dtype for expectation in oracle.baseline_bounds]
    dtypes += [tensor.dtype for tensor in oracle.case.inputs.values()]
    return next((name for name in map(get_dtype_name, dtypes) if name in HALF_FORMATS), None)


def get_unfused_model(oracle: Oracle) -> ArithmeticModel | None:
    """Return the model that "unfused" declares, or None if the case cannot declare it or has done so."""
    format_name = get_tensor_format(oracle)
    if not format_name or not oracle.case.options.is_assertion or oracle.arithmetic_model.storage:
        return None
    return replace(oracle.arithmetic_model, storage=format_name)


def can_round_operands(oracle: Oracle, format_name: str) -> bool:
    """Return True if a product of the case has operands more precise than `format_name`, and none are declared."""
    products = [node for node in oracle.case.nodes if node.op in OPS and OPS[node.op].is_matrix_product]
    dtypes = [
        dtype for node in products if (dtype := oracle.trace.dtypes.get(node.inputs[0])) is not None and is_float(dtype)
    ]
    is_narrower = any(get_float_format(dtype).eps < FORMATS[format_name].eps for dtype in dtypes if dtype != np.float64)
    return is_narrower and not oracle.arithmetic_model.operands


def diagnose_narrow_operands(context: DiagnosisContext) -> StatisticalMatch | None:
    """Return an explanation if rounding computed operands to the tensors' 16-bit type errs as the output does."""
    oracle = context.oracle
    format_name = get_tensor_format(oracle)
    if not format_name or not can_round_operands(oracle, format_name):
        return None
    if not _errs_like(context, replace(oracle.arithmetic_model, operands=format_name)):
        return None
    description = f"products of operands rounded to {format_name}"
    discrepancy = Discrepancy.from_comparison(context.comparison)
    return StatisticalMatch(f"{format_name} inputs", description, discrepancy, format_name, NarrowPart.OPERANDS)


def diagnose_narrow_storage(context: DiagnosisContext) -> StatisticalMatch | None:
    """Return an explanation if storing a formula's steps in the tensors' 16-bit type errs as the output does."""
    unfused_model = get_unfused_model(context.oracle)
    if not unfused_model or not _errs_like(context, unfused_model):
        return None
    format_name = unfused_model.storage
    description = f"steps that are stored in {format_name}"
    discrepancy = Discrepancy.from_comparison(context.comparison)
    return StatisticalMatch(f"{format_name} tensors", description, discrepancy, format_name, NarrowPart.TENSORS)


def _errs_like(context: DiagnosisContext, arithmetic_model: ArithmeticModel) -> bool:
    """Return True if the budget of `arithmetic_model` admits the output, whose error is not far below that budget's."""
    if not context.is_float or context.comparison.sample_count < MIN_FIT_SIZE:
        return False
    narrow_oracle = context.oracle.with_arithmetic_model(arithmetic_model)
    comparison = compare_with_bounds(narrow_oracle, context.output_index, context.comparison.observed).comparison
    return comparison.is_conclusive_pass and comparison.rms >= 1 / SIMILARITY_FACTOR
