"""Write the tolerance table and the HTML report of a result directory, from all the results that it holds."""

from os import PathLike
from pathlib import Path

from ..file_writer import expand_user_path, find_unused_path, is_safe_to_overwrite, write_output
from ..log import LOGGER
from ..results.table import ResultTable

TOLERANCES_FILE_NAME, REPORT_FILE_NAME = "tolerances.csv", "report.html"


def report(results: ResultTable, path: str | PathLike[str], *, force: bool = False) -> Path:
    """Write a report as one self-contained HTML page.

    Args:
        results: The results to report.
        path: The file to write.
        force: Whether to replace an existing file that studykit did not write.

    Returns:
        The path of the page.
    """
    from ..reporting.report import render_report  # slow to import, and most commands write no report

    write_output(expand_user_path(path), render_report(results).encode(), force)
    return expand_user_path(path)


def refresh_reports(directory: Path, all_results: ResultTable) -> None:
    """Rewrite the tolerance table and the report of `all_results` if `directory` has either; log their paths."""
    if (directory / TOLERANCES_FILE_NAME).exists() or (directory / REPORT_FILE_NAME).exists():
        LOGGER.info("\n".join(write_reports(directory, all_results)))


def write_reports(directory: Path, all_results: ResultTable, force: bool = False) -> list[str]:
    """Write the tolerance table and the HTML report of `all_results` to `directory`; return a line on each path.

    Unless `force` is true, a file that someone has changed is preserved, and a numbered name is used instead.
    """
    from ..reporting.report import render_report  # slow to import, and most commands write no report
    from ..tolerances.serialization import to_csv
    from ..tolerances.table import get_fitted_table

    texts = {
        TOLERANCES_FILE_NAME: ("Every row with its evidence", to_csv(get_fitted_table(all_results).typed_rows)),
        REPORT_FILE_NAME: ("Report", render_report(all_results)),
    }
    messages = []
    for name, (title, text) in texts.items():
        path = (
            directory / name
            if force
            else find_unused_path(directory / name, lambda candidate: not is_safe_to_overwrite(candidate))
        )
        write_output(path, text.encode(), force)
        preserved_note = (
            "" if path.name == name else f" ({name} is not as studykit wrote it, so it is kept; --force replaces it)"
        )
        messages.append(f"{title}: {path}{preserved_note}")
    return messages
