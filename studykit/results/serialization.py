"""Convert records to an Arrow table in the stored format."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from enum import Enum

import pyarrow as pa

from . import schema
from .error_profile import PROFILE_COLUMNS
from .record import CaseMetadata, EmulationSample, Record, Role, Unjudged
from .schema import Row

# All that is needed to test a tolerance on a fault.
_FAULT_SUMMARY_FIELDS = ("envelope", "mismatched", "max_distance", "error_squares", "exact_squares")


def records_to_table(records: Iterable[Record | EmulationSample], format_cause: Callable[[Record], str]) -> pa.Table:
    """Return a table with a row for each of `records`. `format_cause` gives a record's `cause` column."""
    return schema.to_table(
        [
            _record_to_row(record, format_cause(record)) if isinstance(record, Record) else _sample_to_row(record)
            for record in records
        ]
    )


def _metadata_to_row(metadata: CaseMetadata) -> Row:
    """Return the fields of the case `metadata` as columns, with each of its labels as a column of its own."""
    row = dict(vars(metadata))
    return row | row.pop("labels")


def _record_to_row(record: Record, cause: str) -> Row:
    """Convert a provider's `record` to a result row whose `cause` column is the text `cause`."""
    explanation = record.explanation
    row = _metadata_to_row(record.metadata) | vars(record.platform)
    row |= {
        "role": Role.MEASURED.value,
        "profile": record.arithmetic_model.library.profile,
        "verdict": record.verdict.value,
        "cause": cause,
        "mechanism": record.optimizer_attribution.name if record.optimizer_attribution else explanation.mechanism,
        "probed": record.has_evidence,
    }
    if explanation.attribute:
        row["attribute"] = explanation.attribute
    if record.requested_precision:
        row["declared"] = record.requested_precision
    if record.suggested_option:
        row["declare"] = str(record.suggested_option)
    if record.cpu_fallback_nodes:
        row["on_cpu"] = ", ".join(record.cpu_fallback_nodes)
    if isinstance(explanation, Unjudged):
        row["stage"] = explanation.stage
    for statistics in filter(None, (record.summary, record.bound_statistics)):
        row |= vars(statistics)
    for details in record.details:
        for field in fields(details):
            if field.metadata.get("column", True):
                value = getattr(details, field.name)
                row[field.name] = value.value if isinstance(value, Enum) else value
    return row


def _sample_to_row(sample: EmulationSample) -> Row:
    """Convert the emulation `sample` to a result row with the role "fault" or "honest".

    A fault's row keeps only the `_FAULT_SUMMARY_FIELDS` of its summary.
    """
    row = _metadata_to_row(sample.metadata) | {"provider": "emulated", "mechanism": sample.fault or "", "recipe": None}
    if sample.fault:
        return row | {"role": Role.FAULT.value} | {key: getattr(sample.summary, key) for key in _FAULT_SUMMARY_FIELDS}
    profile_columns = {name: getattr(sample.profile, name) for name in PROFILE_COLUMNS} if sample.profile else {}
    return row | {"role": Role.CORRECT.value, "algorithm": sample.algorithm} | vars(sample.summary) | profile_columns
