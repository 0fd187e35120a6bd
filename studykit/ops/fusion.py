"""Define a fused op of onnxruntime, which wraps the formula of an ONNX op and inherits that op's variants."""

from collections.abc import Callable, Sequence
from typing import Any

from ..arithmetic import Value
from . import activations, conv, elementwise, matmul, norms, tiling_rules
from .definition import (
    AlgorithmVariant,
    Config,
    Formula,
    Op,
    adapt_variants,
    define_accepted_variant,
    define_faulty_variant,
)

BASE_OPS = {op.name: op for family in (activations, conv, elementwise, matmul, norms) for op in family.OPS}
ROUNDED_SUM_DESCRIPTION = "the form that keeps its inner sum in the tensor's type"
_NO_BIAS_DESCRIPTION = "a kernel whose bias is left out"


def add_optional(x: Value, *addends: Value | None) -> Value:
    """Add to `x` each of `addends` that is not None."""
    for addend in addends:
        x = x if addend is None else x + addend
    return x


def define_fused_op(
    name: str,
    base_name: str,
    adapt_formula: Callable[..., Formula],
    grid: Sequence[Config],
    domains: Sequence[str],
    variants: Sequence[AlgorithmVariant] = (),
    **op_options: Any,
) -> Op:
    """Define the op `name` by applying `adapt_formula` to the formula and variants of the ONNX op `base_name`.

    `variants` are added unadapted. With a `tiling` in `op_options`, the output shape defaults to the first input's.
    """
    base_op = BASE_OPS[base_name]
    if "tiling" in op_options:
        op_options.setdefault("infer_output_shape", tiling_rules.get_first_input_shape)
    return Op(
        name,
        adapt_formula(base_op.formula),
        grid,
        domains,
        [*adapt_variants(base_op.variants, adapt_formula), *variants],
        description=base_op.description,
        fast_algorithms=adapt_variants(base_op.fast_algorithms, adapt_formula),
        term_orders=adapt_variants(base_op.term_orders, adapt_formula),
        **op_options,
    )


def define_fused_bias_op(
    name: str,
    base_name: str,
    adapt_formula: Callable[..., Formula],
    grid: Sequence[Config],
    domains: Sequence[str],
    **op_options: Any,
) -> Op:
    """Define an op as `define_fused_op` does, with two more variants for an op that adds a bias to its input.

    The accepted variant rounds that sum to the tensor's type, with `adapt_formula(formula, rounds_sum=True)`. The
    faulty one omits the bias, with `adapt_formula(formula, adds_bias=False)`.
    """
    base_formula = BASE_OPS[base_name].formula
    variants = [
        define_accepted_variant("stored sum", ROUNDED_SUM_DESCRIPTION, adapt_formula(base_formula, rounds_sum=True)),
        define_faulty_variant("no bias", _NO_BIAS_DESCRIPTION, adapt_formula(base_formula, adds_bias=False)),
    ]
    return define_fused_op(name, base_name, adapt_formula, grid, domains, variants, **op_options)
