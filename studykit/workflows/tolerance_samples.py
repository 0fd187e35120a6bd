"""The cases on which a tolerance is derived on demand: random ones of an op, or a test's own inputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..arithmetic import ArithmeticModel
from ..arithmetic.exact import FLOAT_QUANTIZATION, Primitive
from ..bounds.oracle import Oracle
from ..case import Case
from ..errors import InputError, check_size
from ..execution.emulation_samples import EvidenceSampler
from ..formats import DTYPES, FORMATS, Array, is_float, round_to_dtype, widen_array
from ..frontends.op_call import OPSET, make_op_call_case
from ..generators.reduction_configs import has_reduction_length
from ..generators.study_cases import GridPoint
from ..generators.tolerance_cases import DEFAULT_LENGTH, parse_count, select_grid_points
from ..graph.sampled_bounds import COMPARISON_OPS, STEP_FUNCTION_OPS
from ..graph.tile_planner import TilePlan
from ..graph.topological_sort import sort_topologically
from ..ops import OPS, Op, get_op_signature, input_distributions
from ..ops.tiling_rules import Window
from ..results.error_profile import MIN_RESULT_COUNT, MIN_SCORE_COUNT
from ..results.record import EmulationSample
from ..verdict import CaseJudge

_MAX_GRID_POINTS = 2  # of an op's own grid
_MAX_SAMPLES = 32  # cases of each grid point
_TARGET_INDEPENDENT_COUNT = 2**12  # errors; their 64 largest then lie beyond 2.4 deviations
_MIN_OWN_INDEPENDENT_COUNT = 2**8  # for a test's own inputs, whose tail is extrapolated only to their own size
_INPUT_JITTER = 2**-6  # two ULP of bfloat16, so that it changes how every type rounds
_MAX_SAMPLED_WORK = 2**18  # input elements of all the cases of a grid point; this takes about a tenth of a second
_PRODUCTS_PER_ELEMENT = 16  # this many products cost as much as one element
_EVENLY_SPACED_TILE_COUNT = 3  # of a large output: the first, the middle and the last
_DEFAULT_DOMAIN = "normal(0, 1)"  # of an op outside the catalogue
_DEFAULT_ELEMENT_COUNT = 2**16  # of such an op's input
# A causal mask leaves the first rows few keys, so their results and errors are far larger than those of later rows.
_ATTRIBUTE_ALGORITHMS = {"Attention": {"causal": {"is_causal": 1}}}


@dataclass(frozen=True)
class ToleranceSamples:
    """The cases behind the tolerance of one output."""

    op: str
    domain: str
    samplers: Sequence[EvidenceSampler]
    element_count: int | None = None  # of the test's output, if its inputs are given
    # By name, the algorithms that other attributes select, each with a function that draws its cases.
    attribute_algorithms: Mapping[str, Callable[[], "ToleranceSamples"]] = field(default_factory=dict)

    def list_algorithm_names(self) -> list[str]:
        """Return the names of the algorithms that apply to any of the cases."""
        names = [name for sampler in self.samplers for name in sampler.algorithms]
        return list(dict.fromkeys([*names, *self.attribute_algorithms]))


def draw_op_samples(
    op_name: str,
    dtype: np.dtype,
    length: int | None,
    domain: str | None,
    attributes: Mapping[str, Any],
    arithmetic_model: ArithmeticModel,
) -> ToleranceSamples:
    """Return random cases of `op_name` with results of `dtype`, sums of `length` terms, and inputs from `domain`.

    Raises `InputError` if the op has no such case.
    """
    op = OPS.get(op_name)
    if op is None or not op.grid:
        domain = input_distributions.canonicalize_domain(domain or _DEFAULT_DOMAIN)
        judge = CaseJudge(_draw_unary_case(op_name, dtype, length, domain, attributes))
        try:
            return ToleranceSamples(op_name, domain, [_create_sampler(judge, arithmetic_model, 0)])
        except InputError as error:
            raise InputError(
                f"{op_name} has no random cases, so pass your test's tensors as inputs=. {error}"
            ) from None
    domains = op.domains if op.is_quantized or is_float(dtype) else op.integer_domains
    domain = input_distributions.canonicalize_domain(domain or domains[0])
    grid_points = _filter_by_output_dtype(op, select_grid_points(op, dtype.name, length, attributes), dtype, domain)
    samplers = [
        sampler
        for point in grid_points[:_MAX_GRID_POINTS]
        for sampler in _generate_point_samplers(point, domain, arithmetic_model)
    ]
    max_length = max(sampler.oracle.graph_statistics.reduction_length for sampler in samplers)
    if length and length > max_length > 1 and not has_reduction_length(op_name):
        raise InputError(f"{op_name} has random cases only up to the length {max_length}; pass your own inputs=")

    def bind_attributes(changes: Mapping[str, Any]) -> Callable[[], ToleranceSamples]:
        """Return a function that draws the same cases with the attributes `changes`."""
        return lambda: draw_op_samples(op_name, dtype, length, domain, {**attributes, **changes}, arithmetic_model)

    attribute_algorithms = {
        name: bind_attributes(changes)
        for name, changes in _ATTRIBUTE_ALGORITHMS.get(op_name, {}).items()
        if not changes.keys() & attributes.keys()
    }
    return ToleranceSamples(op_name, domain, samplers, attribute_algorithms=attribute_algorithms)


def _draw_unary_case(
    op_name: str, dtype: np.dtype, length: int | None, domain: str, attributes: Mapping[str, Any]
) -> Case:
    """Return a case of `op_name`, which has no grid, on rows of `length` elements; it must take one tensor."""
    if get_op_signature(op_name, OPSET).min_input_count != 1:
        raise InputError(f"{op_name} has no random cases; pass your test's tensors as inputs=")
    row_length = DEFAULT_LENGTH if length is None else parse_count("the length", length)
    check_size("the input", [row_length])
    shape = (math.ceil(_DEFAULT_ELEMENT_COUNT / row_length), row_length)
    x = input_distributions.sample_input(domain, 0, shape, dtype, np.random.default_rng(0))
    return make_op_call_case(op_name, [x], attributes, [dtype])


def _filter_by_output_dtype(op: Op, grid_points: list[GridPoint], dtype: np.dtype, domain: str) -> list[GridPoint]:
    """Return the `grid_points` whose output has `dtype` on inputs from `domain`; raise `InputError` if none has.

    Only ops that quantize or cast are filtered; for any other `op`, `grid_points` is returned unchanged.
    """
    if not op.is_quantized and op.name != "Cast":
        return grid_points
    output_dtypes = [
        CaseJudge(point.draw_case(domain, 0, 0)).get_oracle().baseline_bounds[0].dtype.name for point in grid_points
    ]
    if dtype.name not in output_dtypes:
        choices = ", ".join(sorted(set(output_dtypes)))
        raise InputError(f"{op.name} has cases with results of {choices}, and none of {dtype.name}")
    return [point for point, name in zip(grid_points, output_dtypes, strict=True) if DTYPES[name] == dtype]


def _generate_point_samplers(
    point: GridPoint, domain: str, arithmetic_model: ArithmeticModel
) -> Iterator[EvidenceSampler]:
    """Yield a sampler for each of 1 to `_MAX_SAMPLES` random cases at `point` from `domain`.

    An elementwise op gets one, since its worst inputs are searched for.
    """
    first_sampler = EvidenceSampler(CaseJudge(point.draw_case(domain, 0, 0)), arithmetic_model)
    yield first_sampler
    sample_count = 1 if point.op.is_pointwise else _count_samples(first_sampler.oracle, _TARGET_INDEPENDENT_COUNT)
    for index in range(1, sample_count):
        yield EvidenceSampler(CaseJudge(point.draw_case(domain, 0, index)), arithmetic_model)


def _count_samples(oracle: Oracle, target_count: int) -> int:
    """Return how many cases like that of `oracle` have `target_count` independent errors, within the limits on work.

    A recurrence gets one, since it has many steps.
    """
    statistics = oracle.graph_statistics
    independent_count = min(
        min(expected.effective_sample_size, expected.exact.size) for expected in oracle.baseline_bounds
    )
    work = max(oracle.case.size, statistics.summed_term_count // _PRODUCTS_PER_ELEMENT, 1)
    max_count = 1 if statistics.has_recurrence else min(_MAX_SAMPLED_WORK // work, _MAX_SAMPLES)
    element_count = min(expected.exact.size for expected in oracle.baseline_bounds)
    return min(
        math.ceil(max(target_count / max(independent_count, 1), MIN_SCORE_COUNT / max(element_count, 1))), max_count
    )


def _create_sampler(judge: CaseJudge, arithmetic_model: ArithmeticModel, output_index: int) -> EvidenceSampler:
    """Return the sampler of an output of a user's case; raise `InputError` if the case has no exact result."""
    sampler = EvidenceSampler(judge, arithmetic_model, output_index)
    if missing_references := sampler.oracle.missing_references:
        raise InputError(
            f"no tolerance can be derived, because the oracle lacks {next(iter(missing_references.values()))}"
        )
    return sampler


def list_case_samples(case: Case, arithmetic_model: ArithmeticModel) -> list[ToleranceSamples]:
    """Return the samples of each output of `case`: the whole case, or some tiles of a large one."""
    judge = CaseJudge(case)
    if not judge.is_tiled(arithmetic_model):
        samplers = [_create_sampler(judge, arithmetic_model, index) for index in range(len(case.outputs))]
        sizes = [expected.exact.size for expected in samplers[0].oracle.baseline_bounds]
        if not any(sizes):
            raise InputError("the result has no elements, so it needs no tolerance")
        judges = list(map(CaseJudge, _generate_nearby_cases(case, samplers[0].oracle)))
        return [
            ToleranceSamples(
                case.op,
                Case.domain,
                [sampler, *(EvidenceSampler(other, arithmetic_model, sampler.output_index) for other in judges)],
                size,
            )
            for sampler, size in zip(samplers, sizes, strict=True)
        ]
    plan = judge.tile_plan
    assert plan
    return [
        ToleranceSamples(
            case.op,
            Case.domain,
            [
                EvidenceSampler(CaseJudge(plan.make_tile_case(index, window)), arithmetic_model)
                for window in _select_windows(plan, index, arithmetic_model)
            ],
            math.prod(tiling.shape),
        )
        for index, tiling in enumerate(plan.tilings)
    ]


def _generate_nearby_cases(case: Case, oracle: Oracle) -> Iterator[Case]:
    """Yield copies of `case` with slightly different inputs, if it has too few independent errors to show their tail.

    The copies round differently, and have errors of the same size. If the results are few, or are running sums, the
    inputs' rows are also resampled, since other inputs of the same kind give results of other sizes. Scalars and tensors
    of whole numbers, such as masks, stay as they are. A graph with a step function gets no copies, since its inputs may
    be on a step on purpose.
    """
    rng, statistics = np.random.default_rng(0), oracle.graph_statistics
    values = {name: widen_array(x) for name, x in case.inputs.items() if is_float(x.dtype) and x.itemsize > 1}
    values = {name: x for name, x in values.items() if x.size > 1 and np.any(x % 1 > 0)}
    has_few_results = min(expected.exact.size for expected in oracle.baseline_bounds) < MIN_RESULT_COUNT
    resamples_rows = has_few_results or Primitive.CUMSUM in statistics.used_primitives

    def vary_tensor(x: Array) -> Array:
        """Return a slightly smaller copy of `x`, whose rows are resampled if `resamples_rows` is true."""
        if resamples_rows:
            x = np.take_along_axis(x, rng.integers(0, x.shape[-1], x.shape), -1)
        return x * rng.uniform(1 - _INPUT_JITTER, 1, x.shape)

    is_usable = values and not statistics.has_step_functions
    for _ in range(1, _count_samples(oracle, _MIN_OWN_INDEPENDENT_COUNT) if is_usable else 0):
        inputs = {name: round_to_dtype(vary_tensor(x), case.inputs[name].dtype) for name, x in values.items()}
        yield replace(case, inputs=case.inputs | inputs)


def _select_windows(plan: TilePlan, output_index: int, arithmetic_model: ArithmeticModel) -> list[Window]:
    """Return a few evenly spaced tiles of an output, and those whose bounds decide atol, rtol and the RMS limit."""
    windows = plan.tilings[output_index].list_windows()
    indices = set(np.linspace(0, len(windows) - 1, _EVENLY_SPACED_TILE_COUNT).astype(int).tolist())
    if len(windows) > len(indices):
        scores = [_score_tile(plan.make_tile_case(output_index, window), arithmetic_model) for window in windows]
        indices |= set(np.nan_to_num(scores, posinf=0).argmax(0).tolist())
    return [windows[index] for index in sorted(indices)]


def _score_tile(case: Case, arithmetic_model: ArithmeticModel) -> tuple[float, float, float]:
    """Return the largest bound of the tile `case`, its relative RMS deviation, and its largest relative bound."""
    (expected,) = CaseJudge(case).get_oracle(arithmetic_model).baseline_bounds
    bound, magnitudes = np.nan_to_num(expected.bound, posinf=0), np.nan_to_num(np.abs(expected.exact * 1.0), posinf=0)
    relative_variance = np.nan_to_num(expected.variance, posinf=0).sum() / np.square(magnitudes).sum()
    return bound.max(), relative_variance, np.max(bound / magnitudes, where=magnitudes > 0, initial=0)


def list_caveats(samples: ToleranceSamples, first_sample: EmulationSample) -> list[str]:
    """Return sentences on how the tolerance for `samples` can fail a correct kernel; `first_sample` has a profile."""
    caveats = []
    if first_sample.overflow_format:
        caveats.append(
            f"An intermediate result overflows {first_sample.overflow_format} here, and a kernel in which it does so fails."
        )
    oracle = samples.samplers[0].oracle
    if not samples.element_count or not first_sample.profile or first_sample.metadata.dtype not in FORMATS:
        return caveats
    if _has_inexact_decision(oracle.case) or FLOAT_QUANTIZATION in oracle.graph_statistics.used_primitives:
        caveats.append("It holds for these inputs only, since others may lie nearer to a step or a comparison's tie.")
    elif first_sample.profile.is_decided_by_outliers:
        caveats.append("It holds for these inputs only, since a few ill-conditioned results decide it.")
    return caveats


def _has_inexact_decision(case: Case) -> bool:
    """Return True if a step function or a comparison in `case` takes a value that was computed with rounding."""
    inexact_names: set[str] = set()
    for node in sort_topologically(case):
        has_inexact_input = not inexact_names.isdisjoint(node.inputs)
        if has_inexact_input and node.op in (*STEP_FUNCTION_OPS, *COMPARISON_OPS):
            return True
        if has_inexact_input or (node.op in OPS and node.op != "Cast" and not OPS[node.op].is_selection):
            inexact_names.update(node.outputs)
    return False
