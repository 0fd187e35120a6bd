"""Group result rows by op, dtype, domain, reduction length, provider, precision and algorithm."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..bounds.kernel_algorithms import USUAL
from ..formats import BLOCK_INT8, FORMATS
from ..results.record import Role
from ..results.row import ResultRow, SummaryRow, has_summary
from ..verdicts import FLAGGED
from .grouping import FaultSamples, ToleranceGroup, get_size_class
from .row import PORTABLE_PROVIDER


def generate_groups(rows: Sequence[ResultRow]) -> Iterator[ToleranceGroup]:
    """Yield the tolerance groups of the result `rows`.

    For each op, dtype, domain, size class and precision there is a portable group, one for each provider, and one for
    each algorithm that needs a looser tolerance. Rows without a length, and unflagged rows without a summary, are
    skipped, as is a group in which no measured row has a summary.
    """
    cells: dict[tuple[str, str, str, int], list[ResultRow]] = defaultdict(list)
    quantize_16_bit_rows = (row for row in rows if row.dtype in ("int16", "uint16") and row.op == "QuantizeLinear")
    float16_input_digests = {
        row.digest for row in quantize_16_bit_rows if row.role != Role.FAULT and "float16 input" in (row.traits or ())
    }
    for row in rows:
        if row.length is not None and (has_summary(row) or row.verdict in FLAGGED):
            op_name = _get_group_op_name(row, float16_input_digests)
            cells[op_name, row.dtype, row.domain, get_size_class(row.length)].append(row)
    previous_groups: dict[tuple[str, ...], ToleranceGroup] = {}  # of the shorter size classes
    for cell_key, cell in sorted(cells.items(), key=lambda item: item[0]):
        groups: dict[tuple[str, ...], ToleranceGroup] = {}
        for group in _generate_cell_groups(*cell_key, cell):
            key, usual_key = (
                (*cell_key[:3], group.provider, group.precision, name) for name in (group.algorithm, USUAL)
            )
            previous_group = previous_groups.get(key) or previous_groups.get(usual_key)
            groups[key] = replace(group, shorter_rows=_select_longest_rows(previous_group))
            if key == usual_key or groups[key].is_much_looser(groups[usual_key]):
                yield groups[key]
        previous_groups |= groups


def _select_longest_rows(group: ToleranceGroup | None) -> list[SummaryRow]:
    """Return the correct tensors of `group` at its longest length, which the next size class must admit too.

    There are none if a longer sum errs more anyway, or if that length is 1, where a sum is exact.
    """
    if group is None or group.holds_for_shorter_sums:
        return []
    max_length = group.covered_lengths[-1]
    return [row for row in group.correct_tensors.rows if row.length == max_length > 1]


def _generate_cell_groups(
    op: str, dtype: str, domain: str, size_class: int, cell: Sequence[ResultRow]
) -> Iterator[ToleranceGroup]:
    """Yield the portable groups of the rows in `cell`, then the providers' groups, then those of other algorithms."""
    rows_by_provider, emulated_rows, fault_rows = defaultdict(list), defaultdict(list), defaultdict(list)
    for row in cell:
        precision = row.precision or ""
        if row.role == Role.MEASURED:
            rows_by_provider[PORTABLE_PROVIDER, precision].append(row)
            rows_by_provider[row.provider, precision].append(row)
        elif has_summary(row) and row.role == Role.FAULT:
            fault_rows[precision].append(row)
        elif has_summary(row):
            emulated_rows[precision, row.algorithm or USUAL].append(row)
    keys = [key for key, rows in rows_by_provider.items() if any(map(has_summary, rows))]
    faults = {precision: FaultSamples(fault_rows[precision]) for _, precision in keys}
    for provider, precision in sorted(keys, key=lambda key: (key[0] != PORTABLE_PROVIDER, key[0], FORMATS[key[1]].eps)):
        measured_rows, usual_rows = rows_by_provider[provider, precision], emulated_rows.get((precision, USUAL), [])
        yield ToleranceGroup(
            op, dtype, provider, domain, size_class, measured_rows, usual_rows, faults[precision], precision
        )
    for (precision, algorithm), rows in sorted(emulated_rows.items(), key=lambda item: item[0]):
        if algorithm != USUAL and precision in faults:
            yield ToleranceGroup(
                op, dtype, PORTABLE_PROVIDER, domain, size_class, [], rows, faults[precision], precision, algorithm
            )


def _get_group_op_name(row: ResultRow, float16_input_digests: set[int]) -> str:
    """Return the op name under which `row` is grouped: `row.op`, with a suffix for two kinds of narrow arithmetic.

    The suffix is " with int8 activations" for the precision `BLOCK_INT8`, and " from float16" if the row's digest is in
    `float16_input_digests`. It keeps such rows from loosening the tolerance of the op's other nodes.
    """
    if row.precision == BLOCK_INT8:
        return f"{row.op} with int8 activations"
    return f"{row.op} from float16" if row.digest in float16_input_digests else str(row.op)
