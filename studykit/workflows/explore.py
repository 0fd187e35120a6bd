"""Open the notebook widget that explores tolerances."""

from pathlib import Path

from ..reporting.explorer import Explorer
from .facades.results import Results
from .facades.tolerances import Tolerances


def explore(results: Results | Tolerances, path: str = "chosen-limit.json") -> Explorer[Tolerances]:
    """Create the notebook widget for scaling tolerances and exporting them.

    Args:
        results: Results to fit tolerances to, or a fitted tolerance table.
        path: The export path that the widget offers initially.

    Returns:
        The widget. Its `chosen` is the row that is shown, and `built` the table of the rows that were added.

    Raises:
        InputError: If there is no row with a tolerance.
    """
    if isinstance(results, Results):
        results.require_rows()
    return Explorer(results.tolerances() if isinstance(results, Results) else results, path, _export_with_evidence)


def _export_with_evidence(table: Tolerances, path: Path, format: str | None) -> list[str]:
    """Write `table` to `path` with each row's evidence, and return the export's notes."""
    return table.export(path, format, detail=True)
