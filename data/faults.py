"""Write docs/faults.md from the confirmed findings of the catalogue study: python data/faults.py"""

from collections import Counter
from pathlib import Path

import studykit
from studykit.reporting.finding_text import SEVERITY_DESCRIPTIONS, format_case_counts, format_ops_and_dtypes
from studykit.reporting.tables import escape_markdown, render_markdown_table
from studykit.results.severity import Severity

DATA_DIRECTORY = Path(__file__).parent
PAGE_PATH = DATA_DIRECTORY.parent / "docs" / "faults.md"
PAGE_HEADER = """\
# Faults in current releases

These are the findings of the catalogue study in `data/results`. `python data/faults.py` writes this page from it, and lists only those that failed again in a fresh process. Hardware may differ, and a fault of an emulator may lie in it alone. [Notes on the providers](provider-notes.md) says what lies behind some of them, and which are documented behaviour.

To get a reproducer and the text of a bug report, give a finding's id to [`studykit save`](bugs.md#saving-a-finding):

```sh
studykit save data/results ID
```
"""
SECTION_TITLES = {
    Severity.CRASH: "Crashes",
    Severity.WRONG: "Wrong results",
    Severity.LOST_DIGITS: "Lost digits",
    Severity.ERROR: "Errors",
}


def render_page(results: studykit.Results) -> str:
    """Return the Markdown page that lists the confirmed findings of `results` by severity."""
    confirmed_findings = [row for row in results.finding_rows if row.confirmed]
    providers = results.values("provider")
    parts = [PAGE_HEADER.rstrip(), render_markdown_table(results.counts(), ("provider", "ran on"))]
    for severity, title in SECTION_TITLES.items():
        findings = [row for row in confirmed_findings if row.harm == severity]
        findings.sort(key=lambda row: providers.index(row.provider))
        table_rows = [
            row.to_dict() | {"op": format_ops_and_dtypes(row), "fails": format_case_counts(row)} for row in findings
        ]
        parts += [
            f"## {title}",
            SEVERITY_DESCRIPTIONS[severity],
            render_markdown_table(table_rows, ("id", "provider", "op", "fails", "cause")),
        ]
    parts += ["## Findings of low severity", "`studykit findings data/results --all` lists these too."]
    for severity in (severity for severity in Severity if severity.is_collapsed):
        counts = Counter(row.provider for row in confirmed_findings if row.harm == severity)
        count_text = ", ".join(f"{counts[name]} on {escape_markdown(name)}" for name in providers)
        parts.append(f"- **{severity.capitalize()}:** {count_text}. {SEVERITY_DESCRIPTIONS[severity]}")
    return "\n\n".join(parts) + "\n"


def write_page() -> None:
    """Write docs/faults.md from the results stored in data/results."""
    PAGE_PATH.write_text(render_page(studykit.load(DATA_DIRECTORY / "results")), encoding="utf-8")


if __name__ == "__main__":
    write_page()
