"""The emulations of matrix units and of tf32 that can affect a case."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..arithmetic import ArithmeticModel, KernelConfig
from ..arithmetic.arithmetic_model import ALL_MATRIX_UNITS
from ..arithmetic.exact import Primitive
from ..arithmetic.matrix_units import MATRIX_UNITS, PROMOTION_INTERVAL, TF32_OPERANDS, OperandFormats
from ..bounds.oracle import NarrowPart, Oracle, Variant
from ..formats import RoundingMode
from ..graph import EvaluationOptions
from ..ops import OPS
from ..verdicts import Verdict

TF32_ROUNDING_DESCRIPTIONS = {
    RoundingMode.NEAREST: "operands rounded to tf32",
    RoundingMode.TIES_AWAY: "operands rounded to tf32 with ties away from zero",
    RoundingMode.TOWARD_ZERO: "operands truncated to tf32",
}


@dataclass(frozen=True)
class _OperandConversion:
    """The formats and rounding mode in which operands reach a matrix unit."""

    operand_formats: OperandFormats
    rounding: RoundingMode | None  # to tf32
    description: str


def generate_matrix_unit_emulations(oracle: Oracle) -> Iterator[Variant]:
    """Yield an emulation for each matrix unit, operand conversion and term order that can compute the case's products.

    Only the units of the oracle's arithmetic model are used. float8 sums of over PROMOTION_INTERVAL terms also get a
    variant that restarts after that many.
    """
    ops = [OPS[op] for op in dict.fromkeys(oracle.compute_ops) if op in OPS]
    layouts = [None, *(layout for op in ops for layout in op.term_orders)]
    for matrix_unit in oracle.arithmetic_model.matrix_units:
        for conversion in _list_operand_conversions(oracle):
            if not conversion.operand_formats.get_datapath(matrix_unit):
                continue
            may_promote = (
                conversion.operand_formats.common_type == "float8"
                and oracle.graph_statistics.reduction_length > PROMOTION_INTERVAL
            )
            for layout in layouts:
                description = f"{MATRIX_UNITS[matrix_unit].architecture} tensor cores, with {conversion.description}"
                if layout:
                    description += f" and {layout.description}"
                kernel_config = KernelConfig(operand_rounding=conversion.rounding, matrix_unit=matrix_unit)
                variant = Variant(
                    matrix_unit,
                    Verdict.ROUNDING,
                    description,
                    EvaluationOptions(layout.name if layout else None),
                    kernel_config=kernel_config,
                )
                yield variant
                if may_promote:
                    description += f" and a fresh sum every {PROMOTION_INTERVAL} terms"
                    yield replace(
                        variant,
                        description=description,
                        kernel_config=replace(kernel_config, split_length=PROMOTION_INTERVAL),
                    )


def _list_operand_conversions(oracle: Oracle) -> list[_OperandConversion]:
    """Return the ways in which the operands of the case's products can be converted for a matrix unit.

    Of the operand formats other than tf32, only the last in `repr` order is kept.
    """
    conversions: dict[RoundingMode | None, _OperandConversion] = {}
    for operand_formats in sorted(oracle.graph_statistics.matrix_unit_formats, key=repr):
        if operand_formats == TF32_OPERANDS:
            conversions |= {
                rounding: _OperandConversion(operand_formats, rounding, description)
                for rounding, description in TF32_ROUNDING_DESCRIPTIONS.items()
            }
        else:
            conversions[None] = _OperandConversion(operand_formats, None, f"{operand_formats.common_type} operands")
    return list(conversions.values())


def generate_undeclared_hardware_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield emulations of matrix units that the arithmetic model lacks, and of its own units at lower precision.

    Yield nothing if the case has no matrix product, or runs on a CPU.
    """
    arithmetic_model = oracle.arithmetic_model
    if arithmetic_model.is_cpu:
        return
    if oracle.graph_statistics.matrix_unit_formats and arithmetic_model.matrix_units != ALL_MATRIX_UNITS:
        other_units_model = replace(
            arithmetic_model,
            matrix_units=tuple(unit for unit in ALL_MATRIX_UNITS if unit not in arithmetic_model.matrix_units),
        )
        for variant in generate_matrix_unit_emulations(oracle.with_arithmetic_model(other_units_model)):
            yield replace(variant, name="matrix unit", verdict=Verdict.INACCURATE, arithmetic_model=other_units_model)
    if not arithmetic_model.matrix_units or Primitive.DOT not in oracle.graph_statistics.used_primitives:
        return
    if not arithmetic_model.operands:
        yield from _generate_lossy_unit_faults(oracle, replace(arithmetic_model, operands="tf32"), "tf32 inputs", "")
    if oracle.internal_precision == "float32" and any(
        operand_formats.common_type == "float16" for operand_formats in oracle.graph_statistics.matrix_unit_formats
    ):
        narrow_model = replace(arithmetic_model, accumulator="float16")
        yield from _generate_lossy_unit_faults(
            oracle, narrow_model, "float16 accumulator", " and a float16 accumulator"
        )


def _generate_lossy_unit_faults(
    oracle: Oracle, arithmetic_model: ArithmeticModel, name: str, description_suffix: str
) -> Iterator[Variant]:
    """Yield the matrix unit emulations of the less precise `arithmetic_model` as faults called `name`.

    If `description_suffix` is empty, only those that round their operands are yielded.
    """
    for variant in generate_matrix_unit_emulations(oracle.with_arithmetic_model(arithmetic_model)):
        assert variant.kernel_config
        if description_suffix or variant.kernel_config.operand_rounding:
            fault = replace(
                variant, name=name, verdict=Verdict.INACCURATE, description=variant.description + description_suffix
            )
            yield replace(
                fault,
                arithmetic_model=arithmetic_model,
                narrower_format=arithmetic_model.accumulator or arithmetic_model.operands,
                narrow_part=NarrowPart.ACCUMULATOR if description_suffix else NarrowPart.OPERANDS,
            )
