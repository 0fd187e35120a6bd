"""Open result directories as the kind of results that they hold."""

from collections.abc import Sequence
from os import PathLike

from ..file_writer import expand_user_path
from ..results import store
from .facades.results import Results


def load(folder: str | PathLike[str] | Sequence[str | PathLike[str]]) -> Results:
    """Open a result directory, or merge several.

    Args:
        folder: A result directory, or a list of them. A measurement that is in several counts once.

    Returns:
        The results. If all rows are from one command, they support that command's members, such as `changes()`.

    Raises:
        InputError: If a directory is missing, has no results, or holds a corrupt file.
    """
    directories = [
        expand_user_path(directory) for directory in ([folder] if isinstance(folder, str | PathLike) else folder)
    ]
    stored = store.read_results(directories)
    results = Results(stored.table, stored.provenances, directories=directories)
    kinds = set(results.decode_row_kinds())
    if len(kinds) == 1:
        results.kind = kinds.pop()
    return results
