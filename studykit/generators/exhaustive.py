"""Test every input of a unary op.

float32 has too many inputs to store or to bound individually. Each is run and measured against the oracle,
and the worst input of each block of adjacent values forms the case to judge, so the true maximum is included.
If that case passes, a block is accepted only if its worst error is under its smallest budget. Every input of
any other block is then compared with its own budget.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..arithmetic import ArithmeticModel
from ..bounds.accepted_algorithms import compare_with_bounds
from ..bounds.comparison import VIOLATION
from ..bounds.expectation import Observation
from ..bounds.oracle import Oracle
from ..case import Case
from ..errors import InputError
from ..formats import DTYPES, Array, compute_ulps, get_float_format, round_to_dtype
from ..jit import compile_cached
from ..providers import Outcome, Platform, Provider, RunStatus
from .piecewise_reference import PiecewiseReference
from .study_cases import GridPoint

BLOCK_SIZE = 2**14  # consecutive inputs, of which the one with the largest error is judged
CHUNK_SIZE = 2**18  # inputs in one run of the provider: its tensors stay in the CPU's cache
_TASK_SIZE = 2**24  # inputs in one task
_PROBES_PER_BLOCK = 5  # evenly spaced inputs of a block at which its budget is computed
# A block's probed budgets may differ by this factor, and the budgets between them are assumed to be no further below.
_MIN_BUDGET_RATIO = 0.9
_MAX_VIOLATIONS_PER_CHUNK = 2**12  # added to the case; the verdict needs no more
_LINEAR_BIN_COUNT = 2**12  # each distance below this has its own bin; larger ones are binned by power of two
Span = tuple[int, int]  # half-open range of bit patterns


@dataclass
class ScanResult:
    """The worst inputs and the error histogram of a span of inputs."""

    inputs: list[Array] = field(default_factory=list)  # the worst of each block
    outputs: list[Array] = field(default_factory=list)
    errors: list[Array] = field(default_factory=list)  # of `outputs`, in ULP
    blocks: list[Array] = field(default_factory=list)  # the span of each block
    counts: Array = field(default_factory=lambda: np.zeros(_LINEAR_BIN_COUNT + 66, np.int64))
    failure: Outcome | None = None
    platform: Platform | None = None

    def get_ulp_histogram(self) -> tuple[Array, Array, int]:
        """Return (ULP distances, the count at each, the number of results that are a wrong NaN or infinity)."""
        distances = np.concatenate([np.arange(_LINEAR_BIN_COUNT), 2.0 ** np.arange(65)])
        return distances, self.counts[:-1], int(self.counts[-1])


def split_input_range(dtype: str, low: float | None, high: float | None) -> list[Span]:
    """Return spans of at most `_TASK_SIZE` bit patterns that cover the `dtype` inputs from `low` to `high`.

    None means unbounded, and NaNs are included only if both are None. Raise `InputError` if `low` exceeds `high` or
    either is NaN.
    """
    numpy_dtype = DTYPES[dtype]
    sign_bit = 1 << (8 * numpy_dtype.itemsize - 1)
    ranges = [(0, 2 * sign_bit)]
    if low is not None or high is not None:
        endpoints = round_to_dtype([-np.inf if low is None else low, np.inf if high is None else high], numpy_dtype)
        if not endpoints[0] <= endpoints[1]:
            raise InputError("the range's low end must not be above its high end")
        first, last = (int(bits) & (sign_bit - 1) for bits in endpoints.view(f"u{numpy_dtype.itemsize}"))
        ranges = [(sign_bit + (last if endpoints[1] < 0 else 0), sign_bit + first + 1)] * bool(endpoints[0] <= 0)
        ranges += [(first if endpoints[0] > 0 else 0, last + 1)] * bool(endpoints[1] >= 0)
    return [
        (start, min(start + _TASK_SIZE, stop)) for begin, stop in ranges for start in range(begin, stop, _TASK_SIZE)
    ]


@compile_cached(nogil=True)
def _summarize_errors(errors: Array, block_size: int, counts: Array, worst_indices: Array) -> None:
    """Add the ULP `errors` to the histogram `counts`, and write each block's worst index to `worst_indices`.

    A block is `block_size` consecutive errors, and its worst is the one of largest magnitude. Infinite errors go into
    the last bin.
    """
    for b in range(worst_indices.size):
        # As integers, the magnitudes of floats keep their order and the loops vectorise.
        error_bits = errors[b * block_size : (b + 1) * block_size].view(np.int64)
        max_magnitude = zero_ulp_count = within_one_ulp_count = 0
        for i in range(error_bits.size):
            magnitude = error_bits[i] & 0x7FFFFFFFFFFFFFFF
            max_magnitude = max(max_magnitude, magnitude)
            zero_ulp_count += magnitude <= 0x3FE0000000000000  # 0.5
            within_one_ulp_count += magnitude < 0x3FF8000000000000  # 1.5
        counts[0] += zero_ulp_count
        counts[1] += within_one_ulp_count - zero_ulp_count
        max_index = 0
        for i in range(error_bits.size):
            max_index = max(max_index, i if error_bits[i] & 0x7FFFFFFFFFFFFFFF == max_magnitude else 0)
        worst_indices[b] = b * block_size + max_index
        for i in range(error_bits.size if within_one_ulp_count < error_bits.size else 0):
            error = abs(errors[b * block_size + i])
            if error >= 1.5:
                power = min(((error_bits[i] >> 52) & 0x7FF) - 1023, 64)
                if error == np.inf:
                    counts[-1] += 1
                elif error < _LINEAR_BIN_COUNT - 1:
                    counts[int(error + 0.5)] += 1
                else:
                    counts[_LINEAR_BIN_COUNT + power] += 1


def _make_chunk_case(point: GridPoint, bits: Array) -> Case:
    """Return the case that applies the op of `point` to the inputs with the bit patterns `bits`."""
    return point.make_case("chunk", [bits.view(point.input_dtypes[0])], op=point.op.name, selected=True)


def _run_chunks(provider: Provider, point: GridPoint, span: Span) -> Iterator[tuple[int, Case, Outcome]]:
    """Run `span` on `provider` in chunks, yielding (first bit pattern, case, outcome) for each.

    Each chunk's input array is overwritten by the next. An output whose shape or dtype differs from the input's becomes
    a failed outcome.
    """
    unsigned_dtype = np.dtype(f"u{point.input_dtypes[0].itemsize}")
    offsets = np.arange(min(CHUNK_SIZE, span[1] - span[0]), dtype=unsigned_dtype)
    bits = np.empty_like(offsets)
    for start in range(*span, CHUNK_SIZE):
        case = _make_chunk_case(point, np.add(offsets, unsigned_dtype.type(start), out=bits)[: span[1] - start])
        outcome, (x,) = provider.run(case), case.inputs.values()
        if outcome.succeeded and [(y.shape, y.dtype) for y in outcome.outputs] != [(x.shape, x.dtype)]:
            outcome = Outcome(status=RunStatus.FAILED, message="The output has another shape or type than the input.")
        if outcome.status not in (RunStatus.OK, RunStatus.UNSUPPORTED):
            outcome.message += f" (At the inputs from {float(x[0]).hex()}.)"
        yield start, case, outcome


def scan_span(provider: Provider, task: tuple[GridPoint, Span]) -> ScanResult:
    """Run the span of inputs in `task` on `provider`; return its ULP histogram and the worst input of each block.

    A block is `BLOCK_SIZE` consecutive inputs in float32, and one input otherwise. If a chunk fails, return only its
    inputs and its `failure`.
    """
    result, (point, span) = ScanResult(platform=provider.platform), task
    block_size = BLOCK_SIZE if point.dtype == "float32" else 1
    reference = PiecewiseReference(point, span)
    for start, case, outcome in _run_chunks(provider, point, span):
        (x,) = case.inputs.values()
        if not outcome.succeeded:
            return ScanResult([x], failure=outcome, platform=result.platform)
        errors = reference.compute_ulp_errors(start, x, outcome.outputs[0])
        worst_indices = np.empty(-(-x.size // block_size), np.int64)
        _summarize_errors(errors, block_size, result.counts, worst_indices)
        result.inputs.append(x[worst_indices])
        result.outputs.append(outcome.outputs[0][worst_indices])
        result.errors.append(np.abs(errors[worst_indices]))
    block_starts = np.arange(*span, block_size)
    result.blocks.append(np.stack([block_starts, np.minimum(block_starts + block_size, span[1])], 1))
    return merge_scans([result])


def find_unverified_spans(point: GridPoint, arithmetic_model: ArithmeticModel, scan_result: ScanResult) -> list[Span]:
    """Return the blocks of `scan_result` in which an input may exceed its error bound, as merged spans.

    A block is left out if its worst error is at most half a ULP. It is also left out if, at `_PROBES_PER_BLOCK` inputs,
    the smallest bound is at least `_MIN_BUDGET_RATIO` times the largest, and the worst error is at most that ratio
    times the smallest.
    """
    (errors,), (blocks,) = scan_result.errors, scan_result.blocks
    is_misrounded = errors > 1 / 2
    errors, blocks = errors[is_misrounded], blocks[is_misrounded]
    if not errors.size:
        return []
    probes = np.linspace(blocks[:, 0], blocks[:, 1] - 1, _PROBES_PER_BLOCK, axis=1).astype(np.uint32)
    expected = Oracle(_make_chunk_case(point, probes), arithmetic_model).widest_bounds[0]
    with np.errstate(all="ignore"):
        budgets = expected.bound / compute_ulps(expected.exact, get_float_format(expected.dtype))
        is_budget_uniform = budgets.min(1) >= _MIN_BUDGET_RATIO * budgets.max(1)
        is_verified = is_budget_uniform & (errors <= _MIN_BUDGET_RATIO * budgets.min(1))
    merged_spans: list[Span] = []
    for first, stop in blocks[~is_verified].tolist():
        if merged_spans and merged_spans[-1][1] == first and stop - merged_spans[-1][0] <= _TASK_SIZE:
            first = merged_spans.pop()[0]
        merged_spans.append((first, stop))
    return merged_spans


def find_violations(provider: Provider, task: tuple[GridPoint, Span, ArithmeticModel]) -> ScanResult:
    """Rerun the span in `task` on `provider`, and return the inputs whose results exceed their own budgets.

    Each chunk contributes at most its `_MAX_VIOLATIONS_PER_CHUNK` worst. If a chunk fails, return only its inputs and
    its `failure`.
    """
    (point, span, arithmetic_model), result = task, ScanResult()
    for _, case, outcome in _run_chunks(provider, point, span):
        (x,) = case.inputs.values()
        if not outcome.succeeded:
            return ScanResult([x], failure=outcome)
        observed = Observation(outcome.outputs[0], has_selection_bias=True)
        with np.errstate(all="ignore"):
            comparison = compare_with_bounds(Oracle(case, arithmetic_model), 0, observed).comparison
        violation_indices = np.flatnonzero(comparison.get_mask(VIOLATION))
        worst_first = np.argsort(-comparison.error_ratio[violation_indices], kind="stable")
        violation_indices = violation_indices[worst_first[:_MAX_VIOLATIONS_PER_CHUNK]]
        result.inputs.append(x[violation_indices])
        result.outputs.append(outcome.outputs[0][violation_indices])
    return result


def merge_scans(scans: Sequence[ScanResult]) -> ScanResult:
    """Return the concatenation of `scans`, with their histograms summed.

    The platform is that of the first scan, and `failure` is not carried over.
    """
    inputs, outputs, errors, blocks = (
        [np.concatenate([part for scan_result in scans for part in getattr(scan_result, name)])]
        for name in ("inputs", "outputs", "errors", "blocks")
    )
    return ScanResult(
        inputs,
        outputs,
        errors,
        blocks,
        np.sum([scan_result.counts for scan_result in scans], 0),
        platform=scans[0].platform,
    )
