"""Try every input of a unary op."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..case import Case
from ..errors import InputError, resolve_choice
from ..execution.progress import make_progress_bar
from ..execution.runner import judge_outcome
from ..formats import DTYPES
from ..generators import exhaustive as exhaustive_scan
from ..generators.study_cases import GridPoint
from ..ops import OPS, Config, get_op
from ..providers import Outcome, make_provider
from ..results import summary
from ..results.extra_columns import ExhaustiveDetails
from ..results.kind import ResultKind
from ..results.record import Record
from ..results.row import ALL_INPUTS_DOMAIN
from ..tolerances.validation import format_hex_float
from ..verdict import CaseJudge
from ..verdicts import FLAGGED
from .facades.results import Results
from .study import open_runner


def exhaustive(
    op: str,
    dtype: str = "float16",
    provider: Any = "cpu",
    *,
    low: float | None = None,
    high: float | None = None,
    scheduler: Any = None,
) -> Results:
    """Run a unary op on every input of a dtype, to find its true maximum error.

    The scan stops at the first run that fails, and the row is then not marked as exhaustive.

    Args:
        op: The name of a unary op.
        dtype: "float16", "bfloat16" or "float32".
        provider: A provider's name, or a function.
        low: The smallest input to try. By default there is no lower bound.
        high: The largest input to try. By default there is no upper bound.
        scheduler: A Dask scheduler to run on. By default local processes are used.

    Returns:
        Results with one row.

    Raises:
        InputError: If the op is not unary, or the dtype is not supported for it.
    """
    op_definition, dtype = get_op(op), resolve_choice("dtype", dtype, DTYPES)
    if dtype not in ("float16", "bfloat16", "float32"):
        raise InputError(f"exhaustive runs take float16, bfloat16 or float32, not {dtype}")
    if not op_definition.is_unary or op_definition.required_attributes:
        unary_op_names = ", ".join(
            name for name, definition in OPS.items() if definition.is_unary and not definition.required_attributes
        )
        raise InputError(f"{op_definition.name} is not a unary op; those are {unary_op_names}")
    if not op_definition.select_opset(dtype):
        raise InputError(f"ONNX does not define {op_definition.name} for {dtype}")
    point = GridPoint(op_definition, dtype, Config([[exhaustive_scan.CHUNK_SIZE]]))
    spans = exhaustive_scan.split_input_range(dtype, low, high)
    domain = f"from {-np.inf if low is None else low:g} to {np.inf if high is None else high:g}"
    if low is None and high is None:
        domain = ALL_INPUTS_DOMAIN
    main_provider = make_provider(provider)
    name = f"{op_definition.name} {dtype} {domain} exhaustive"

    def judge_scans(scans: Sequence[exhaustive_scan.ScanResult]) -> tuple[Case, Record]:
        """Return one case made of the inputs that `scans` retained, and the record of judging their outputs.

        If the last scan failed, only its inputs and its failed outcome are used.
        """
        failure = scans[-1].failure
        inputs = np.concatenate([x for scan in (scans[-1:] if failure else scans) for x in scan.inputs])
        case = point.make_case(name, [inputs], domain=domain, selected=dtype == "float32")
        outcome = failure or Outcome([np.concatenate([y for scan in scans for y in scan.outputs])])
        return case, judge_outcome(CaseJudge(case), main_provider, outcome)[0]

    worker_count = 1 if scheduler else min(os.cpu_count() or 1, len(spans), 8)
    with (
        make_progress_bar(sum(stop - start for start, stop in spans), "input") as progress_bar,
        open_runner([provider] * worker_count, scheduler) as runner,
    ):
        scans = _collect_until_failure(
            runner.map_tasks(exhaustive_scan.scan_span, [(point, span) for span in spans]), spans, progress_bar
        )
        case, record = judge_scans(scans)
        failure = scans[-1].failure
        merged_scan = scans[-1] if failure else exhaustive_scan.merge_scans(scans)
        if case.selected and not failure and record.verdict not in FLAGGED:
            unverified_spans = exhaustive_scan.find_unverified_spans(point, main_provider.arithmetic_model, merged_scan)
            progress_bar.total += sum(stop - start for start, stop in unverified_spans)
            tasks = [(point, span, main_provider.arithmetic_model) for span in unverified_spans]
            pending_scans = runner.map_tasks(exhaustive_scan.find_violations, tasks)
            extra_scans = _collect_until_failure(pending_scans, unverified_spans, progress_bar)
            if any(x.size for scan in extra_scans for x in scan.inputs):
                case, record = judge_scans([*scans, *extra_scans])
                failure = extra_scans[-1].failure
    record = replace(
        record, platform=replace(scans[0].platform or main_provider.platform, provider=main_provider.label)
    )
    input_count = sum(int(scan.counts.sum()) for scan in scans)
    record = (
        replace(record, details=(ExhaustiveDetails(False, input_count),))
        if failure
        else _add_exhaustive_details(record, merged_scan, case.selected)
    )
    return Results.from_records(ResultKind.EXHAUSTIVE, [record], lambda _: [case], providers=[main_provider])


def _collect_until_failure(
    scans: Iterable[exhaustive_scan.ScanResult], spans: Sequence[exhaustive_scan.Span], progress_bar: Any
) -> list[exhaustive_scan.ScanResult]:
    """Return `scans` up to and including the first failed one, advancing `progress_bar` by each of `spans`."""
    completed_scans = []
    for scan, (start, stop) in zip(scans, spans, strict=False):
        completed_scans.append(scan)
        progress_bar.update(stop - start)
        if scan.failure:
            break
    return completed_scans


def _add_exhaustive_details(record: Record, scan: exhaustive_scan.ScanResult, is_subsampled: bool) -> Record:
    """Return `record` with the input count of `scan` and the worst input as details.

    If `is_subsampled`, only the worst input of each block was judged, so the counts are taken from `scan`. The error
    sums are then None. An unknown worst input is NaN.
    """
    error_summary = record.summary
    assert error_summary
    worst_input = error_summary.worst_inputs[0] if error_summary.worst_inputs else np.nan
    block_size = exhaustive_scan.BLOCK_SIZE if is_subsampled else 1
    if is_subsampled:
        distances, counts, mismatch_count = scan.get_ulp_histogram()
        error_summary = replace(
            error_summary,
            histogram=summary.build_histogram(distances, counts),
            binade_count=error_summary.binade_count * block_size,
        )
        error_summary = replace(error_summary, mismatched=mismatch_count, error_sum=None, error_squares=None)
    details = ExhaustiveDetails(True, int(scan.counts.sum()), worst_input, format_hex_float(worst_input), block_size)
    return replace(record, summary=error_summary, details=(details,))
