"""Compare two sets of results."""

from os import PathLike

from ..reporting.tables import Table
from ..results.diff import COLUMNS, ResultDiff, diff_results
from .facades.results import Results
from .load import load

_REQUIRED_COLUMNS = (
    "case suite dataset output op dtype provider domain verdict cause max_ulp rms elements digest passed history"
)
_MAX_TABLE_ROWS = 200


class RegressionTable(Table):
    """A table of regressions, under a line that says how much was compared."""

    def __init__(self, result_diff: ResultDiff) -> None:
        """Build the table and its headline from `result_diff`."""
        super().__init__(result_diff.changes, COLUMNS, _MAX_TABLE_ROWS)
        self.headline = f"Compared {result_diff.compared_count:,} of the baseline's {result_diff.old_case_count:,} results, which both judge."

    def __repr__(self) -> str:
        """Return the headline, followed by the table or by a sentence that there is no regression."""
        return f"{self.headline}\n{super().__repr__() if self else 'No regression among them.'}"

    def _repr_html_(self) -> str:
        """Return the headline and the table as HTML, for Jupyter."""
        return f"<p>{self.headline}</p>{super()._repr_html_() if self else '<p>No regression among them.</p>'}"


def diff(old: Results | str | PathLike[str], new: Results | str | PathLike[str]) -> RegressionTable:
    """List the regressions between two sets of results.

    Args:
        old: The baseline, as results or a result directory.
        new: The results to compare with it, in either form.

    Returns:
        A table of the regressions that sampling noise does not explain, and of the cases that `new` lacks.
    """
    old_results, new_results = (
        results_or_path if isinstance(results_or_path, Results) else load(results_or_path)
        for results_or_path in (old, new)
    )
    old_rows = old_results.columns(*_REQUIRED_COLUMNS.split())
    new_rows = new_results.columns(*_REQUIRED_COLUMNS.split())
    return RegressionTable(diff_results(old_rows, new_rows, new_results.finished))
