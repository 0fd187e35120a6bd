"""The arithmetic models and summation orders that a fingerprint tries, the simplest first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from ..arithmetic import ArithmeticModel, FaultInjection, KernelConfig, Narrowing
from ..arithmetic.matrix_units import MATRIX_UNITS, OperandFormats
from ..arithmetic.summation_orders import COMMON_ORDERS, SUMMATION_ORDERS, SummationOrder
from ..bounds.oracle import Variant
from ..case import Case
from ..diagnosis.fault_catalogue import NARROWINGS
from ..formats import FORMATS, Array, RoundingMode, get_dtype_name, get_float_format
from ..generators.probes import ProbeFamily, ProbeSet
from ..graph import EvaluationOptions
from ..ops import OPS
from ..verdicts import Verdict

ACCUMULATOR_FORMATS = ("float32", "float64", "float16", "bfloat16")
ROUNDING_MODES = (RoundingMode.NEAREST, RoundingMode.TOWARD_ZERO)
_HALF_FORMATS = ("float16", "bfloat16")
_SPLIT_COUNTS = (2, 4, 8)  # the numbers of parts in which a matrix unit may take a sum of a few hundred terms

_NUMPY_BLOCK_SIZE, _NUMPY_LANE_COUNT = 128, 8
_BLAS_BLOCKS = tuple(product((128, 256), (2, 4, 8)))  # a block fits the cache, and lanes hide an FMA's latency
SEQUENTIAL = replace(SUMMATION_ORDERS["sequential"], description="sequential")


@cache
def list_candidate_orders(term_count: int) -> list[SummationOrder]:
    """Return the summation orders to try on `term_count` terms, each with its name as its description.

    Several share a name if they differ only in how their lanes or blocks are added.
    """
    return [
        *(replace(SUMMATION_ORDERS[name], description=name) for name in COMMON_ORDERS),
        *(SummationOrder(f"lanes{n}", lane_count=n) for n in (3, 4, 8, 16, 32, 64)),
        *(
            SummationOrder(f"lanes{n}", tree_merges=_build_folded_lane_tree(term_count, n))
            for n in (4, 8, 16, 32, 64, 128)
        ),
        *(SummationOrder(f"blocks{n}", block_size=n) for n in (4, 8, 16, 64)),
        *(SummationOrder(f"blocks{n}", block_size=n, is_pairwise=True) for n in (8, 16, 32, 64, 128)),
        *(
            SummationOrder(
                f"blocks{n} of lanes{lane_count}", tree_merges=_build_blocked_lane_tree(term_count, n, lane_count)
            )
            for n, lane_count in _BLAS_BLOCKS
        ),
        SummationOrder(
            f"blocks{_NUMPY_BLOCK_SIZE} of lanes{_NUMPY_LANE_COUNT}",
            tree_merges=tuple(_build_numpy_tree(0, term_count)),
        ),
    ]


def _build_lane_merges(start: int, end: int, lane_count: int) -> list[tuple[int, int]]:
    """Return the additions that sum the terms `start:end` round-robin into `lane_count` accumulators.

    Each is a merge (i, j), which adds the partial sum that starts at term j to the one that starts at term i.
    """
    return [(start + (term - start) % lane_count, term) for term in range(start + lane_count, end)]


def _build_folded_lane_tree(term_count: int, lane_count: int) -> tuple[tuple[int, int], ...]:
    """Return the merges of a sum in lanes whose upper half is repeatedly added to the lower, as in SIMD and warps."""
    tree_merges = _build_lane_merges(0, term_count, lane_count)
    while lane_count := lane_count // 2:
        tree_merges += [(lane, lane + lane_count) for lane in range(lane_count)]
    return tuple(tree_merges)


def _build_blocked_lane_tree(term_count: int, block_size: int, lane_count: int) -> tuple[tuple[int, int], ...]:
    """Return the merges of a sum in sequential blocks of `block_size` terms, each summed in `lane_count` lanes."""
    tree_merges = []
    for start in range(0, term_count, block_size):
        end = min(start + block_size, term_count)
        tree_merges += _build_lane_merges(start, end, lane_count)
        tree_merges += [(start, lane) for lane in range(start + 1, min(start + lane_count, end))]
        tree_merges += [(0, start)] if start else []
    return tuple(tree_merges)


def _build_numpy_tree(start: int, end: int) -> list[tuple[int, int]]:
    """Return the merges of numpy's pairwise sum of the terms `start:end`: recursive halves, then lanes."""
    if end - start > _NUMPY_BLOCK_SIZE:
        middle = start + (end - start) // 2 // _NUMPY_LANE_COUNT * _NUMPY_LANE_COUNT
        return [*_build_numpy_tree(start, middle), *_build_numpy_tree(middle, end), (start, middle)]
    vector_end = end - (end - start) % _NUMPY_LANE_COUNT
    tree_merges = _build_lane_merges(start, vector_end, _NUMPY_LANE_COUNT)
    for stride in (1, 2, 4):
        tree_merges += [(lane, lane + stride) for lane in range(start, start + _NUMPY_LANE_COUNT, 2 * stride)]
    return tree_merges + [(start, term) for term in range(vector_end, end)]


@dataclass(frozen=True)
class Candidate:
    """A hypothesis about a provider: an arithmetic model with one kernel's implementation choices."""

    arithmetic_model: ArithmeticModel
    kernel_config: KernelConfig = KernelConfig(SEQUENTIAL)  # noqa: RUF009
    input_narrowing: Narrowing | None = None
    variant_name: str | None = None

    def emulate_output(self, case: Case) -> Array:
        """Return the first output of `case` as this candidate computes it."""
        variant = Variant(
            "",
            Verdict.ROUNDING,
            "",
            EvaluationOptions(self.variant_name),
            FaultInjection(input_narrowing=self.input_narrowing),
            self.kernel_config,
        )
        return variant.compute_emulation(case, self.arithmetic_model).outputs[0]

    def with_order(self, order: SummationOrder) -> "Candidate":
        """Return a copy of this candidate that sums in `order`."""
        return replace(self, kernel_config=replace(self.kernel_config, order=order))


def list_input_narrowings(probes: ProbeSet) -> list[Narrowing | None]:
    """Return the ways to round the inputs of `probes`: None, for no rounding, then (format, mode) narrowings.

    They are those of `NARROWINGS`, and the 16-bit formats with ties away from zero, whose format is less precise than
    the dtype of `probes`.
    """
    eps = get_float_format(probes.dtype).eps
    all_narrowings = [*NARROWINGS, *(Narrowing(name, RoundingMode.TIES_AWAY) for name in _HALF_FORMATS)]
    return [None, *(narrowing for narrowing in all_narrowings if FORMATS[narrowing.format].eps > eps)]


def generate_format_candidates(probes: ProbeSet) -> Iterator[Candidate]:
    """Yield candidates that sum sequentially, for each combination of formats and rounding modes to try on `probes`.

    They vary the input rounding, the accumulator format, the rounding modes of sums and of other operations, the
    product and result formats, FMA, and whether 16-bit sums round through float32.
    """
    for input_narrowing, accumulator, sum_rounding, operation_rounding in product(
        list_input_narrowings(probes), ACCUMULATOR_FORMATS, ROUNDING_MODES, ROUNDING_MODES
    ):
        if accumulator == "float64" and sum_rounding is not RoundingMode.NEAREST:
            continue  # the emulation's own sums are float64, so it cannot truncate them
        precision = "float64" if accumulator == "float64" else "float32"
        arithmetic_model = ArithmeticModel(
            precision, operation_rounding, accumulator=accumulator, sum_rounding=sum_rounding
        )
        models = [arithmetic_model]
        if probes.family is ProbeFamily.PRODUCT:
            coarser_formats = [
                name for name in ("float32", *_HALF_FORMATS) if FORMATS[name].eps > FORMATS[accumulator].eps
            ]
            models += [replace(arithmetic_model, products=name) for name in coarser_formats]
        if input_narrowing and input_narrowing.format in _HALF_FORMATS:
            models += [replace(model, storage=input_narrowing.format) for model in models]
        for model, fma, through_float32 in product(models, (False, True), (False, True)):
            if not (fma and model.products) and not (through_float32 and accumulator not in _HALF_FORMATS):
                yield Candidate(model, KernelConfig(SEQUENTIAL, fma, through_float32=through_float32), input_narrowing)


def generate_exact_sum_candidates(probes: ProbeSet) -> Iterator[Candidate]:
    """Yield candidates that sum in float64, so that only the operand and result formats cause error."""
    for input_narrowing in list_input_narrowings(probes):
        arithmetic_model = ArithmeticModel("float64", accumulator="float64")
        yield Candidate(arithmetic_model, input_narrowing=input_narrowing)
        if input_narrowing and input_narrowing.format in _HALF_FORMATS:
            yield Candidate(replace(arithmetic_model, storage=input_narrowing.format), input_narrowing=input_narrowing)


def generate_matrix_unit_candidates(probes: ProbeSet) -> Iterator[Candidate]:
    """Yield a candidate for each of `MATRIX_UNITS` with each operand format, accumulator, term order and split.

    The term orders are the op's default and its `term_orders`. A sum is whole, or split into one of `_SPLIT_COUNTS`
    parts. Operand formats that a unit does not support are omitted, and a float16 accumulator needs float16 operands.
    """
    dtype_name = get_dtype_name(probes.dtype)
    operand_narrowings = (
        [Narrowing(dtype_name)] if dtype_name in _HALF_FORMATS else list(filter(None, list_input_narrowings(probes)))
    )
    layouts = [None, *(layout_variant.name for layout_variant in OPS[probes.op].term_orders)]
    split_lengths = [0, *(probes.term_count // split_count for split_count in _SPLIT_COUNTS)]
    for split_length, matrix_unit, narrowing, accumulator, layout in product(
        split_lengths, MATRIX_UNITS, operand_narrowings, ("float32", "float16"), layouts
    ):
        if OperandFormats(narrowing.format, narrowing.format).get_datapath(matrix_unit) and (
            accumulator == "float32" or narrowing.format == "float16"
        ):
            arithmetic_model = ArithmeticModel(
                accumulator=accumulator, operands="" if narrowing.format == dtype_name else narrowing.format
            )
            yield Candidate(
                arithmetic_model,
                KernelConfig(operand_rounding=narrowing.rounding, matrix_unit=matrix_unit, split_length=split_length),
                variant_name=layout,
            )


def generate_internal_models() -> Iterator[ArithmeticModel]:
    """Yield an arithmetic model for each combination of internal format, accumulator and sum rounding mode.

    For an internal format other than float32, the accumulator is only that format or float32.
    """
    for precision, rounding in product(ACCUMULATOR_FORMATS, ROUNDING_MODES):
        for accumulator in ACCUMULATOR_FORMATS if precision == "float32" else dict.fromkeys([precision, "float32"]):
            yield ArithmeticModel(precision, accumulator=accumulator, sum_rounding=rounding)
