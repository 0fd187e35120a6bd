"""Validate each fitted tolerance on held-out results, injected faults and suite defaults, and build its row."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from ..bounds.kernel_algorithms import format_declaration
from ..formats import DTYPES, is_float
from ..generators.reduction_configs import has_reduction_length
from ..preferred_numbers import round_up_preferred
from ..results.record import Role
from ..results.row import SummaryRow, has_summary
from ..results.summary import compute_histogram_quantile, merge_histograms
from . import qdq
from .columns import FORMAT_VERSION
from .grading import grade_tolerance
from .grouping import ToleranceGroup
from .growth import describe_error_growth
from .row import ANY_SIZE, ToleranceRow
from .suite_defaults import Suite, get_default_tolerance
from .tolerance import TensorSummaries, compute_failure_rate_bound

# The columns of every fitted row, in export order.
_BRIEF_COLUMNS = (
    *("op", "dtype", "provider", "domain", "size", "ulp", "atol", "rtol", "rms", "no_limit", "precision"),
    *("algorithm", "declare", "false_alarm_rate", "max_elements", "shortest_length"),
    *("min_length", "max_length", "largest"),
)
_EVIDENCE_COLUMNS = (
    *("law", "tensors", "elements", "exhaustive", "p50", "p99", "p999"),
    *("max_ulp", "max_abs", "worst_case", "worst_input", "bound_atol", "bound_rtol", "bound_ulp"),
    *("held_out", "false_alarms", "false_alarm_bound", "caught", "missed"),
    *("vs_wpt", "vs_onnxruntime", "vs_onnx", "vs_pytorch"),
    *("inseparable", "flagged", "failing", "note", "measured_on", "format_version"),
)


class _ObservedColumns(TypedDict):
    """The arguments of `ToleranceRow` that summarize the measured errors."""

    tensors: int
    elements: int
    exhaustive: bool
    p50: float | None
    p99: float | None
    p999: float | None
    max_ulp: float | None
    max_abs: float | None
    worst_case: str
    worst_input: str


class _ValidationColumns(TypedDict):
    """The arguments of `ToleranceRow` that report how the tolerance performs."""

    held_out: int
    false_alarms: int
    false_alarm_bound: float
    caught: str
    missed: str
    vs_wpt: str
    vs_onnxruntime: str
    vs_onnx: str
    vs_pytorch: str


_EMPTY_VALIDATION_COLUMNS = _ValidationColumns(
    held_out=0,
    false_alarms=0,
    false_alarm_bound=1.0,
    caught="",
    missed="",
    vs_wpt="",
    vs_onnxruntime="",
    vs_onnx="",
    vs_pytorch="",
)


def build_tolerance_rows(groups: Sequence[ToleranceGroup]) -> list[ToleranceRow]:
    """Return one tolerance row for each of `groups`. docs/tolerances.md describes the columns."""

    def get_series_key(group: ToleranceGroup) -> tuple[str, ...]:
        """Return the key that `group` shares with the groups that differ from it only in size class."""
        return group.op, group.dtype, group.provider, group.precision, group.domain, group.algorithm

    series: dict[Any, list[SummaryRow]] = defaultdict(list)
    for group in groups:
        series[get_series_key(group)] += [row for row in group.correct_tensors.rows if row.role == Role.MEASURED]
    growth_fits = {series_key: describe_error_growth(rows) for series_key, rows in series.items()}
    return [_build_tolerance_row(group, growth_fits[get_series_key(group)]) for group in groups]


def build_brief_row(group: ToleranceGroup) -> ToleranceRow:
    """Return the row of `group` with its tolerance and scope, and without its evidence.

    If `group` has a `no_tolerance_reason`, the limits are None.
    """
    tolerance = None if group.no_tolerance_reason else group.tolerance
    lengths = [row.length for row in group.basis_tensors.rows]
    return ToleranceRow(
        op=group.op,
        dtype=group.dtype,
        provider=group.provider,
        domain=group.domain,
        size=_format_size(group),
        ulp=tolerance.ulp if tolerance else None,
        atol=float(tolerance.atol) if tolerance else None,
        rtol=float(tolerance.rtol) if tolerance else None,
        rms=tolerance.rms if tolerance else None,
        no_limit=str(group.no_tolerance_reason or ""),
        precision=group.precision,
        algorithm=group.algorithm,
        declare=format_declaration(group.algorithm),
        false_alarm_rate=group.target.false_alarm_rate,
        max_elements=group.target.max_elements,
        shortest_length=group.covered_lengths[0],
        min_length=min(lengths),
        max_length=max(lengths),
        largest=group.basis_tensors.typical_max_abs,
        columns=_BRIEF_COLUMNS,
    )


def _build_tolerance_row(group: ToleranceGroup, error_growth_fit: str) -> ToleranceRow:
    """Return the tolerance row of `group` with its evidence; `error_growth_fit` is the text of its `law` column.

    If `group` has a `no_tolerance_reason`, the bound columns are None and validation is skipped.
    """
    bound = group.fit.bound
    is_bound_informative = not group.no_tolerance_reason and not bound.accepts_zeros(
        group.basis_tensors.typical_max_abs
    )
    inseparable_faults = [] if group.no_tolerance_reason else _find_inseparable_faults(group)
    qdq_columns = qdq.build_qdq_columns(group.measured_rows)
    return replace(
        build_brief_row(group),
        law=error_growth_fit,
        **_build_observed_columns(group),
        bound_atol=round_up_preferred(bound.atol) if is_bound_informative else None,
        bound_rtol=round_up_preferred(bound.rtol) if is_bound_informative else None,
        bound_ulp=bound.ulp if is_bound_informative else None,
        **(_EMPTY_VALIDATION_COLUMNS if group.no_tolerance_reason else _build_validation_columns(group)),
        inseparable="; ".join(inseparable_faults),
        flagged=len(group.flagged_rows),
        failing="; ".join(sorted({row.provider for row in group.flagged_rows})),
        note=_build_note(group, inseparable_faults),
        measured_on=" | ".join(sorted({f"{row.provider}: {row.release}; {row.device}" for row in group.measured_rows})),
        format_version=FORMAT_VERSION,
        **qdq_columns,
        columns=(*_BRIEF_COLUMNS, *_EVIDENCE_COLUMNS, *qdq_columns),
    )


def _format_size(group: ToleranceGroup) -> str:
    """Return the `size` column of `group`: the reduction lengths that it covers, or `ANY_SIZE` if the op has none."""
    shortest, longest = group.covered_lengths[0], group.covered_lengths[-1]
    if group.size_class == 1 and not has_reduction_length(group.op):
        return ANY_SIZE
    if shortest == 1:
        return f"K <= {longest}"
    return f"K = {longest}" if shortest == longest else f"{shortest} <= K <= {longest}"


def _find_inseparable_faults(group: ToleranceGroup) -> list[str]:
    """Return the names of the faults that the tolerance of `group` misses, even if scaled down as far as possible.

    The limit is the smallest scale that still accepts every correct tensor.
    """
    tolerance = group.tolerance
    tightest_scale = min(float(group.correct_tensors.compute_error_ratios(tolerance).max(initial=0)), 1)
    tightest_tolerance = tolerance.scale(tightest_scale)
    caught_faults = group.find_caught_faults(tolerance) | group.find_caught_faults(tightest_tolerance)
    return sorted(set(group.injected_faults.names) - caught_faults)


def _build_validation_columns(group: ToleranceGroup) -> _ValidationColumns:
    """Return the columns on cross-validation, caught faults and suite defaults for the tolerance of `group`."""
    held_out_count, false_alarm_count = group.cross_validate()
    caught_faults = group.find_caught_faults(group.tolerance)
    has_no_false_alarms = group.is_exhaustive and not false_alarm_count and not group.rejected_correct_count
    false_alarm_bound = 0.0
    if not has_no_false_alarms:
        false_alarm_bound = math.ceil(1000 * compute_failure_rate_bound(false_alarm_count, held_out_count)) / 1000
    return {
        "held_out": held_out_count,
        "false_alarms": false_alarm_count,
        "false_alarm_bound": false_alarm_bound,
        "caught": "; ".join(sorted(caught_faults)),
        "missed": "; ".join(sorted(set(group.injected_faults.names) - caught_faults)),
        "vs_wpt": _compare_with_suite_default(group, Suite.WPT),
        "vs_onnxruntime": _compare_with_suite_default(group, Suite.ONNXRUNTIME),
        "vs_onnx": _compare_with_suite_default(group, Suite.ONNX),
        "vs_pytorch": _compare_with_suite_default(group, Suite.PYTORCH),
    }


def _build_observed_columns(group: ToleranceGroup) -> _ObservedColumns:
    """Return the columns with the observed error statistics of the unflagged provider results in `group`."""
    rows = [row for row in group.correct_tensors.rows if row.role == Role.MEASURED]
    histogram = merge_histograms(row.histogram for row in rows)
    max_distance = float(max((row.max_distance for row in rows), default=0))  # a bucket's top may lie beyond it
    worst_row = max(rows, key=lambda row: row.max_ulp if row.max_ulp < math.inf else -1, default=None)

    def compute_quantile(probability: float) -> float | None:
        """Return the `probability` quantile of the ULP distance, or None if no tensor was measured."""
        return min(compute_histogram_quantile(histogram, probability), max_distance) if rows else None

    return {
        "tensors": len(rows),
        "elements": sum(row.elements for row in rows),
        "exhaustive": group.is_exhaustive,
        "p50": compute_quantile(0.5),
        "p99": compute_quantile(0.99),
        "p999": compute_quantile(0.999),
        "max_ulp": float(f"{worst_row.max_ulp:.4g}") if worst_row else None,
        "max_abs": float(f"{max(row.envelope[1::2].max(initial=0) for row in rows):.3g}") if rows else None,
        "worst_case": worst_row.case if worst_row else "",
        "worst_input": describe_worst_element(worst_row) if worst_row else "",
    }


def format_hex_float(value: float, dtype: str = "float64") -> str:
    """Format `value` as a C99 hex float without trailing zeros; in decimal if non-finite or of an integer `dtype`."""
    if not math.isfinite(value) or not is_float(DTYPES[dtype]):
        return f"{value:.0f}"
    digits, _, exponent = float(value).hex().partition("p")
    return f"{digits.rstrip('0').rstrip('.')}p{exponent}"


def describe_worst_element(row: SummaryRow) -> str:
    """Describe the worst element of `row`: its inputs or its coordinates, and its actual and exact values.

    Return "" if `row` has no elements, and only the coordinates if its values are not stored.
    """
    if not row.elements:
        return ""
    inputs = () if row.worst_inputs is None else row.worst_inputs
    coordinates = [int(i) for i in np.unravel_index(row.worst_index, tuple(row.shape))]
    if row.worst_actual is None or row.worst_exact is None:  # a user's own values are not stored
        return f"element {coordinates}"
    prefix = f"inputs {', '.join(map(format_hex_float, inputs))} give" if len(inputs) else f"element {coordinates} is"
    return (
        f"{prefix} {format_hex_float(row.worst_actual, row.dtype)} for {format_hex_float(row.worst_exact, row.dtype)}"
    )


def _compare_with_suite_default(group: ToleranceGroup, suite: Suite) -> str:
    """Return the grade of the default tolerance of `suite` for `group` as text, or "" if the suite has none."""
    suite_tolerance = get_default_tolerance(suite, group.op, group.dtype, group.covered_lengths[-1])
    return "" if suite_tolerance is None else str(grade_tolerance(group, suite_tolerance))


def _build_note(group: ToleranceGroup, inseparable_faults: Sequence[str]) -> str:
    """Return the `note` column of `group`: caveats on flagged providers, missing evidence and `inseparable_faults`."""
    notes = list(group.caveats)
    if group.manual_tolerance:
        failure_text = (
            f"It fails {group.rejected_correct_count} of the {len(group.correct_tensors)} correct tensors measured"
        )
        notes.append(f"The tolerance was chosen by hand. {failure_text}, and none was held out.")
    for provider, count in sorted(Counter(row.provider for row in group.flagged_rows).items()):
        provider_rows = [row for row in group.flagged_rows if row.provider == provider]
        summarized_rows = [row for row in provider_rows if has_summary(row)]
        rejection_mask = TensorSummaries(summarized_rows).compute_rejection_mask(group.tolerance)
        rejected_count = count - len(summarized_rows) + int(rejection_mask.sum())
        kinds = "; ".join(sorted({row.verdict + f", {row.mechanism}" * bool(row.mechanism) for row in provider_rows}))
        total_count = sum(row.provider == provider for row in group.measured_rows)
        verb = (
            f"fails this tolerance on {rejected_count}"
            if rejected_count
            else "is within this tolerance, but fails the kit's own test"
        )
        outcome = "" if group.no_tolerance_reason else f" and {verb}"
        notes.append(f"{provider} is flagged on {count} of {total_count} tensors ({kinds}){outcome}.")
    if group.no_tolerance_reason:
        return " ".join(notes)
    if not any(row.role == Role.MEASURED for row in group.correct_tensors.rows):
        notes.append(
            f"The tolerance is that of {'emulated kernels' if len(group.correct_tensors) else 'the derived bound'}."
        )
    if group.is_portable and not group.emulated_rows and not group.injected_faults.names:
        notes.append("No emulation was measured, so the tolerance covers only these providers.")
    if inseparable_faults:
        notes.append(f"No tolerance separates the error of correct results from: {'; '.join(inseparable_faults)}.")
    if mismatch_count := int(group.correct_tensors.mismatch_mask.sum()):
        notes.append(f"{mismatch_count} correct tensor(s) differ in a NaN or an infinity, which no tolerance admits.")
    return " ".join(notes)
