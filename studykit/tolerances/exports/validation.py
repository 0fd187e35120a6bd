"""Validate the exported tolerances, under the consumer's formula, on the evidence of each row."""

from collections import defaultdict
from collections.abc import Sequence

from ...errors import format_name_list
from ...results.row import SummaryRow
from ..grouping import ToleranceGroup
from ..row import ToleranceRow
from ..tolerance import TensorSummaries
from .series import RenderedExport, ToleranceRule

_SELECTION_COLUMNS = ("provider", "domain", "precision", "algorithm")


def validate_export(
    export: RenderedExport, rows: Sequence[ToleranceRow], groups: Sequence[ToleranceGroup]
) -> list[str]:
    """Return notes on the correct tensors that `export` rejects, the faults it no longer catches, and omitted rows.

    If its rules cause neither problem, a note says so. `rows` are those that the export was to cover, and `groups` the
    results behind them; that is empty for a loaded table, which is not checked.
    """
    notes = []
    lost_detections = defaultdict[str, set[str]](set)
    false_alarm_counts = defaultdict[str, int](int)
    for group in groups:
        if (rule := export.rules.get((group.op, group.dtype))) and not group.no_tolerance_reason:
            name = f"{group.op} {group.dtype}"
            still_caught_faults = {
                fault
                for fault, tensors in group.fault_tensors.items()
                if 2 * _count_rejected(tensors.rows, rule) >= len(tensors)
            }
            lost_detections[name] |= group.find_caught_faults(group.tolerance) - still_caught_faults
            finite_rows = [row for row in group.correct_tensors.rows if not row.mismatched]
            false_alarm_counts[name] += _count_rejected(finite_rows, rule)
    notes += [
        f"{name}: no longer caught everywhere: {'; '.join(sorted(fault_names))}."
        for name, fault_names in lost_detections.items()
        if fault_names
    ]
    notes += [
        f"{name}: {count} correct tensor(s) fail the exported tolerance."
        for name, count in false_alarm_counts.items()
        if count
    ]
    if export.rules and not notes:
        success_note = "Checked again under the consumer's formula: no false alarm, and no detection lost."
        notes.append(success_note if groups else "Not checked again: that needs the results, not only the table.")
    if not export.has_rms_limits and any(row.rms and (row.op, row.dtype) in export.rules for row in rows):
        notes.append("Left out, because the consumer has no such test: the limits on the RMS error.")
    reasons = defaultdict(list)
    for row in rows:
        if row.no_limit:
            reasons[row.no_limit].append(f"{row.op} {row.dtype} from the size {row.size} on")
    for (op, dtype), reason in export.omitted.items():
        reasons[reason].append(f"{op} {dtype}")
    return notes + [
        f"Left out, because {omission_reason}: {format_name_list(list(dict.fromkeys(names)))}."
        for omission_reason, names in reasons.items()
    ]


def describe_unselected_rows(rows: Sequence[ToleranceRow], exported_rows: Sequence[ToleranceRow]) -> list[str]:
    """Return notes on those `rows` that are not among `exported_rows`, by the column that sets them apart.

    A note also names each op and dtype whose one exported tolerance is the loosest of several domains or providers.
    """
    exported_by_key = defaultdict(list)
    for row in exported_rows:
        exported_by_key[row.op, row.dtype].append(row)
    exported_ids = set(map(id, exported_rows))
    names_by_column = defaultdict(list)
    for row in (row for row in rows if id(row) not in exported_ids):
        siblings = exported_by_key[row.op, row.dtype]
        column = next(
            (
                name
                for name in _SELECTION_COLUMNS
                if all(other.get_column(name) != row.get_column(name) for other in siblings)
            ),
            "size",
        )
        names_by_column[column].append(f"{row.op} {row.dtype} ({row.get_column(column)})")
    notes = [
        f"Left out, because the export has one {column} for each op and type (choose it with "
        f"--{'length' if column == 'size' else column}): {format_name_list(list(dict.fromkeys(names)))}."
        for column, names in names_by_column.items()
    ]
    for column in "domain", "provider":
        merged_names = [
            f"{op} {dtype}"
            for (op, dtype), siblings in exported_by_key.items()
            if len({row.get_column(column) for row in siblings}) > 1
        ]
        if merged_names:
            notes.append(
                f"The loosest tolerance of several values of {column} is given for {format_name_list(merged_names)}."
            )
    return notes


def _count_rejected(rows: Sequence[SummaryRow], rule: ToleranceRule) -> int:
    """Return how many tensors in `rows` fail the tolerance that `rule` gives for their reduction length."""
    rows_by_length = defaultdict(list)
    for row in rows:
        rows_by_length[row.length].append(row)
    return sum(
        int(TensorSummaries(length_rows).compute_rejection_mask(rule(length)).sum())
        for length, length_rows in rows_by_length.items()
    )
