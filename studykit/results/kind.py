"""Which command produced some results, and how that is decoded from stored rows."""

from collections.abc import Sequence
from enum import Enum, auto

from .row import ResultRow, is_layer

# The columns that `decode_kinds` reads.
KIND_COLUMNS = (
    *("category", "passed", "history", "reproduced", "version", "worst_input_hex", "layer"),
    *("dataset", "domain", "case", "target"),
)


class ResultKind(Enum):
    """The command that produced some results. It selects their summary and the members that they support."""

    STUDY = auto()  # also a result directory with the rows of several commands
    CHECK = auto()
    LAYERS = auto()
    WPT = auto()
    PASSING_WPT_REPORT = auto()  # a report in which subtests ran and none failed, so there are no rows
    QDQ = auto()
    HISTORY = auto()
    FINGERPRINT = auto()
    BISECT = auto()
    EXHAUSTIVE = auto()
    SHRINK = auto()


def decode_kinds(rows: Sequence[ResultRow]) -> list[ResultKind]:
    """Return the kind of each of the measured `rows`.

    Format version 2 stores no kind, so it follows from a column that only one command fills.
    """
    layered_models = {row.domain for row in rows if is_layer(row)}  # a layer's domain is its model's name
    return [_decode_kind(row, layered_models) for row in rows]


def _decode_kind(row: ResultRow, layered_models: set[str]) -> ResultKind:
    """Return the command that produced `row`, inferred from which command-specific column has a value.

    A row without one is `STUDY`, or `CHECK` if the user supplied its inputs. Such a user's row is `LAYERS` if it has a
    `target` or its case is in `layered_models`, the models that have a row for each node.
    """
    if row.category is not None:
        return ResultKind.WPT
    if row.passed is not None:
        return ResultKind.QDQ
    if row.history is not None:
        return ResultKind.HISTORY
    if row.reproduced is not None:
        return ResultKind.FINGERPRINT
    if row.version is not None:
        return ResultKind.BISECT
    if row.worst_input_hex is not None:
        return ResultKind.EXHAUSTIVE
    if row.layer is not None:
        return ResultKind.LAYERS
    if not row.is_user_case:
        return ResultKind.STUDY
    return ResultKind.LAYERS if row.case in layered_models or row.target else ResultKind.CHECK
