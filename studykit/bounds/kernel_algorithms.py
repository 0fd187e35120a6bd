"""The algorithms that tolerances are fitted for: the usual ones together, and each one with much larger errors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..arithmetic import ArithmeticModel
from ..arithmetic.arithmetic_model import HALF_FORMATS, TF32, UNFUSED
from ..arithmetic.exact import Primitive
from ..arithmetic.matrix_units import TF32_OPERANDS
from ..arithmetic.real_kernels import MIN_LANE_LENGTH, MIN_SPLIT_LENGTH, KernelStyle
from ..formats import RoundingMode, get_dtype_name
from .algorithm_catalogue import list_accepted_fast_algorithms
from .oracle import Oracle

USUAL = "usual"
_SEQUENTIAL, _EXP2, _STAGED, _SPLIT_SUMS = "sequential", "exp2", "staged", "split sums"
# These can be declared for any case. Where one does not apply, it computes as the usual algorithms do.
GENERAL_ALGORITHMS = (USUAL, _SEQUENTIAL, _EXP2, _STAGED, _SPLIT_SUMS, UNFUSED)
SEQUENTIAL_STYLE = KernelStyle(block_length=0, vectorizes_reductions=False)
# A fast convolution's formula adds its modelled error to that of a direct sum, which must therefore be small.
_TRANSFORM_STYLE = KernelStyle(block_length=48)
_STAGED_VARIANTS = ("staged", "stored sum")  # the ops' variants that store an intermediate result in 16 bits
_RARE_VARIANTS = ("log", "direct", "subtracted")  # few kernels use them, and their errors are several times larger
# Usual variants that round to the tensors' type. A large model is emulated with the first that it has, and no other.
_NARROW_VARIANTS = ("probabilities", "stored weights", "stored state")
# Of the matrix units in today's GPUs, it has the largest errors and takes every operand format.
_USUAL_MATRIX_UNIT = "ada"


@dataclass(frozen=True)
class Kernel:
    """One way to compute a case."""

    arithmetic_model: ArithmeticModel
    style: KernelStyle
    variant_name: str | None = None  # of the ops' formulas; None is their own


@dataclass(frozen=True)
class KernelAlgorithm:
    """The kernels that one tolerance must admit."""

    name: str
    kernels: tuple[Kernel, ...]


def format_declaration(algorithm_name: str) -> str:
    """Return the keyword argument that selects the tolerance of `algorithm_name`; empty for the usual algorithms."""
    if algorithm_name == USUAL:
        return ""
    return f'precision="{UNFUSED}"' if algorithm_name == UNFUSED else f'algorithm="{algorithm_name}"'


def list_usual_kernels(oracle: Oracle, style: KernelStyle) -> tuple[Kernel, ...]:
    """Return a kernel of `style` for each usual variant of the ops of `oracle`, with and without a matrix unit.

    A model that declares one matrix unit gets only kernels that use it.
    """
    names = [variant.name for variant in oracle.accepted_variants]
    names = [name for name in names if name not in (*_STAGED_VARIANTS, *_RARE_VARIANTS)]
    if oracle.exceeds_work_limit:
        return _list_kernels(oracle, style, [next((name for name in _NARROW_VARIANTS if name in names), None)])
    return _list_kernels(oracle, style, [None, *names])


def _list_kernels(oracle: Oracle, style: KernelStyle, variant_names: list[str | None]) -> tuple[Kernel, ...]:
    """Return a kernel of `style` for each of `variant_names`, and kernels on a matrix unit if `oracle` can use one."""
    model = oracle.arithmetic_model
    kernels = [Kernel(model, style, name) for name in variant_names]
    if not oracle.can_use_matrix_unit:
        return tuple(kernels)
    unit_style = replace(style, uses_matrix_unit=True)
    if len(model.matrix_units) == 1:
        return tuple(replace(kernel, style=unit_style) for kernel in kernels)
    # A unit's truncation adds the same error to every variant, so it is emulated with one.
    return *kernels, Kernel(model.apply_options(unit=_USUAL_MATRIX_UNIT), unit_style, variant_names[0])


def generate_kernel_algorithms(oracle: Oracle) -> Iterator[KernelAlgorithm]:
    """Yield the usual algorithms of the case of `oracle` as one, and then each other algorithm that applies to it."""
    usual_style, statistics, model = KernelStyle(), oracle.graph_statistics, oracle.arithmetic_model

    yield KernelAlgorithm(USUAL, list_usual_kernels(oracle, usual_style))
    if {Primitive.SUM, Primitive.CUMSUM} & statistics.used_primitives and statistics.reduction_length > MIN_LANE_LENGTH:
        yield KernelAlgorithm(_SEQUENTIAL, list_usual_kernels(oracle, SEQUENTIAL_STYLE))
    if "exp" in statistics.used_primitives:
        yield KernelAlgorithm(_EXP2, list_usual_kernels(oracle, KernelStyle(uses_exp2=True)))
    if TF32_OPERANDS in statistics.matrix_unit_formats:
        truncating_style = KernelStyle(operand_rounding=RoundingMode.TOWARD_ZERO)
        yield KernelAlgorithm(f"truncated {TF32}", list_usual_kernels(oracle, truncating_style))
    variant_names = [variant.name for variant in oracle.accepted_variants]
    for name in (name for name in variant_names if name in _RARE_VARIANTS):
        yield KernelAlgorithm(f"{name} form", (Kernel(model, usual_style, name),))
    for transform in list_accepted_fast_algorithms(oracle):
        yield KernelAlgorithm(transform.name, (Kernel(model, _TRANSFORM_STYLE, transform.name),))
    yield from _generate_16_bit_algorithms(oracle)


def _generate_16_bit_algorithms(oracle: Oracle) -> Iterator[KernelAlgorithm]:
    """Yield the algorithms that keep more than the result in 16 bits, if `oracle` has such tensors and wider steps."""
    statistics, model = oracle.graph_statistics, oracle.arithmetic_model
    dtypes = [*(expected.dtype for expected in oracle.baseline_bounds), *(x.dtype for x in oracle.case.inputs.values())]
    narrow_format = next((name for name in map(get_dtype_name, dtypes) if name in HALF_FORMATS), None)
    if not narrow_format or model.get_compute_format(dtypes[0]) in HALF_FORMATS:
        return
    staged_style = KernelStyle(separate_bias=True)
    staged_names: list[str | None] = [
        variant.name for variant in oracle.accepted_variants if variant.name in _STAGED_VARIANTS
    ]
    staged_names += [None] if Primitive.SEPARABLE_BIAS in statistics.used_primitives else []
    staged_kernels = tuple(Kernel(model, staged_style, name) for name in staged_names)
    if staged_kernels:
        yield KernelAlgorithm(_STAGED, staged_kernels)
    has_long_product = Primitive.DOT in statistics.used_primitives and statistics.reduction_length >= MIN_SPLIT_LENGTH
    if has_long_product and Primitive.DIV not in statistics.used_primitives:  # attention's parts stay in float32
        yield KernelAlgorithm(_SPLIT_SUMS, (Kernel(model, KernelStyle(splits_sums=True)),))
    if [op for op in oracle.compute_ops if op != "Cast"] == [oracle.case.op]:  # the steps are inside one op
        unfused_model = replace(model, precision=narrow_format, accumulator=model.accumulator or "float32")
    else:
        unfused_model = replace(model, storage=narrow_format)
    yield KernelAlgorithm(UNFUSED, (Kernel(unfused_model, staged_style), *staged_kernels))
