"""Derive a fingerprint from what the candidates that fit a provider's outputs have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..arithmetic.summation_orders import SummationOrder
from ..formats import FORMATS, RoundingMode, get_dtype_name, get_float_format
from ..generators.probes import ProbeFamily, ProbeSet
from .candidates import Candidate

_Property = TypeVar("_Property")


@dataclass(frozen=True)
class Fingerprint:
    """The identified properties of a provider's arithmetic. A field is None if the probes do not determine it."""

    operands: str | None = None
    operand_rounding: RoundingMode | None = None  # where the operands are narrower than the tensors
    accumulator: str | None = None
    rounding: RoundingMode | None = None  # of the sums
    fma: bool | None = None
    flush: bool | None = None
    order: str | None = None
    unit: str | None = None
    alike: tuple[str, ...] = ()  # the other matrix units that fit
    form: str | None = None  # the name of the op's algorithm, if it is not the first
    reproduced: float = 0.0  # the fraction of held-out elements that the best candidate gives bit for bit


def get_common_value(
    candidates: Sequence[Candidate], get_property: Callable[[Candidate], _Property]
) -> _Property | None:
    """Return the value of `get_property` if it is the same for all `candidates`, else None."""
    values = {get_property(candidate) for candidate in candidates}
    return values.pop() if len(values) == 1 else None


def make_operand_fingerprint(candidates: Sequence[Candidate], probes: ProbeSet) -> Fingerprint:
    """Return a fingerprint with only the operand format and rounding that `candidates` share.

    That is all that is known if no summation order fits. The rounding is None unless that format differs from the dtype
    of `probes`.
    """
    operand_format = get_common_value(candidates, lambda candidate: _get_operand_format(candidate, probes))
    is_narrowed = operand_format not in (None, get_dtype_name(probes.dtype))
    return Fingerprint(operand_format, get_common_value(candidates, _get_operand_rounding) if is_narrowed else None)


def make_fingerprint(candidates: Sequence[Candidate], probes: ProbeSet) -> Fingerprint:
    """Return a fingerprint of the properties that all `candidates` share, with None where they differ.

    If all use matrix units, the first is `unit` and the others, which give the same bits, are `alike`. `fma` is None
    for a matrix unit or a plain sum. For 16-bit probes, a tie between float32 and float64 accumulators gives float32.
    `flush` and `reproduced` are not set.
    """
    units = list(dict.fromkeys(candidate.kernel_config.matrix_unit for candidate in candidates))
    unit, *equivalent_units = [None] if None in units else units
    operand_fingerprint = make_operand_fingerprint(candidates, probes)
    accumulators = {candidate.arithmetic_model.accumulator for candidate in candidates}
    if accumulators == {"float32", "float64"} and probes.dtype.itemsize == 2:  # a narrow result hides the difference
        accumulators = {"float32"}
    return Fingerprint(
        operand_fingerprint.operands,
        operand_fingerprint.operand_rounding,
        accumulator=accumulators.pop() if len(accumulators) == 1 else None,
        rounding=get_common_value(candidates, _get_sum_rounding),
        fma=None if unit or probes.family is ProbeFamily.SUM else get_common_value(candidates, _uses_fma),
        order=get_common_value(candidates, _get_order_name),
        unit=unit,
        alike=tuple(filter(None, equivalent_units)),
        form=get_common_value(candidates, lambda candidate: candidate.variant_name),
    )


def get_min_normal(candidate: Candidate, probes: ProbeSet) -> float:
    """Return the smallest number that is normal in every format of `candidate` and in the dtype of `probes`."""
    arithmetic_model = candidate.arithmetic_model
    names = [
        _get_operand_format(candidate, probes),
        arithmetic_model.accumulator,
        arithmetic_model.products,
        arithmetic_model.storage,
    ]
    return max(get_float_format(probes.dtype).min_normal, *(FORMATS[name].min_normal for name in names if name))


def _get_operand_format(candidate: Candidate, probes: ProbeSet) -> str:
    """Return the narrowest format to which `candidate` effectively rounds the operands of `probes`."""
    arithmetic_model = candidate.arithmetic_model
    narrowed_format = candidate.input_narrowing.format if candidate.input_narrowing else ""
    format_names = [
        get_dtype_name(probes.dtype),
        narrowed_format,
        arithmetic_model.operands,
        arithmetic_model.precision,
    ]
    if probes.family is ProbeFamily.SUM and not candidate.kernel_config.fma:
        # Without FMA, rounding a term to the accumulator is the same as rounding an operand.
        format_names.append(arithmetic_model.accumulator)
    elif probes.family is ProbeFamily.SUM and "tf32" in format_names and arithmetic_model.accumulator == "float16":
        format_names.append("float16")  # tf32's wider range is lost in that accumulator
    return max(filter(None, format_names), key=lambda name: (FORMATS[name].eps, FORMATS[name].min_normal))


def _get_operand_rounding(candidate: Candidate) -> RoundingMode | None:
    """Return the mode in which `candidate` rounds its operands.

    With a matrix unit, that is the kernel's `operand_rounding`, which may be None. Otherwise it is that of
    `input_narrowing`, or NEAREST if there is none.
    """
    if candidate.kernel_config.matrix_unit:
        return candidate.kernel_config.operand_rounding
    return candidate.input_narrowing.rounding if candidate.input_narrowing else RoundingMode.NEAREST


def _get_sum_rounding(candidate: Candidate) -> RoundingMode:
    """Return the rounding mode of the sums of `candidate`; a matrix unit truncates float32 sums."""
    if candidate.kernel_config.matrix_unit and candidate.arithmetic_model.accumulator == "float32":
        return RoundingMode.TOWARD_ZERO
    return candidate.arithmetic_model.sum_rounding


def _uses_fma(candidate: Candidate) -> bool:
    """Return True if `candidate` uses a fused multiply-add with a single rounding."""
    return candidate.kernel_config.fma and not candidate.kernel_config.through_float32


def _get_order_name(candidate: Candidate) -> str:
    """Return the name of the summation order of `candidate`, such as "lanes8" or "blocks128".

    A sum that is split every N terms is named "blocksN", whatever its order.
    """
    kernel_config = candidate.kernel_config
    if kernel_config.split_length:
        return f"blocks{kernel_config.split_length}"
    return kernel_config.order.description if isinstance(kernel_config.order, SummationOrder) else kernel_config.order
