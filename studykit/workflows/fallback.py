"""Use stored rows instead of those of a provider that cannot run here."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from ..providers import Provider, ProviderUnavailableError
from ..results.kind import ResultKind
from .facades.results import Results
from .load import load


def load_stored_rows(directory: str | PathLike[str], **filters: Any) -> tuple[Results, list[str]]:
    """Return the results in `directory` whose columns match `filters`, and a note for each provider among them."""
    stored_results = load(directory).select(**filters)
    notes = [
        f"{row['provider']} cannot run here, so its rows are stored ones, from {row['ran on']}."
        for row in stored_results.counts()
    ]
    return stored_results, notes


def load_fallback_results(
    result_kind: ResultKind,
    error: ProviderUnavailableError,
    directory: str | PathLike[str] | None,
    providers: Sequence[Provider],
    case_names: Sequence[str],
    op_names: Sequence[str],
) -> Results:
    """Return the stored rows of `case_names` on `providers` from `directory`, as results of `result_kind`.

    Re-raises `error` if `directory` is None, or lacks one of `providers` or of `op_names`.
    """
    if directory is None:
        raise error
    labels = [provider.label for provider in providers]
    stored_results, notes = load_stored_rows(directory, provider=labels, case=list(case_names))
    if set(stored_results.values("provider")) != set(labels) or not set(op_names) <= set(stored_results.values("op")):
        raise error
    return Results(stored_results.table, stored_results.provenances, notes=notes, kind=result_kind)
