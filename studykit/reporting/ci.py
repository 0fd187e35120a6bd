"""Output for CI jobs: the comparison with the known failures as text, and as JUnit XML."""

from collections import defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree

from ..results.expected_failures import CaseOutcome, KnownFailureComparison, ListedCase
from ..verdicts import JUDGED, Verdict
from .explanation_text import format_count
from .tables import Table, format_cell

_MAX_TABLE_ROWS = 20


def _describe_current_outcome(listed_case: ListedCase) -> str:
    """Return a phrase, such as "now passes", for the current outcome of the known failure `listed_case`."""
    test = listed_case.tests[0]
    return "now passes" if test.verdict == Verdict.ROUNDING and not test.is_failure else f"is now {test.verdict}"


def format_known_failure_report(comparison: KnownFailureComparison, file_name: str, was_updated: bool) -> str:
    """Return a text report of the new and outdated failures in `comparison` against the file `file_name`.

    If `was_updated` is true, say whether the file changed instead of listing them. Each list is truncated to
    `_MAX_TABLE_ROWS` rows.
    """
    counts = f"{len(comparison.known_failures):,} known, {len(comparison.new_failures):,} new, {len(comparison.outdated_cases):,} no longer failing as listed"
    lines = [f"Failures against {file_name}: {counts}."]
    if comparison.unmatched_cases:
        lines.append(
            f"{format_count(len(comparison.unmatched_cases), 'listed case')} did not run, and so stayed unchecked."
        )
    if was_updated:
        has_changes = comparison.new_failures or comparison.outdated_cases
        lines.append(f"Updated {file_name}." if has_changes else f"{file_name} needs no change.")
        return "\n".join(lines)
    new_rows = [
        {"new failure": test.name, "provider": test.provider, "verdict": test.verdict, "cause": test.cause}
        for test in comparison.new_failures
    ]
    outdated_rows = [
        {
            "listed case": listed_case.pattern,
            "provider": listed_case.entry.provider,
            "listed as": listed_case.entry.verdict,
            "it": _describe_current_outcome(listed_case),
        }
        for listed_case in comparison.outdated_cases
    ]
    lines += [repr(Table(rows, most=_MAX_TABLE_ROWS)) for rows in (new_rows, outdated_rows) if rows]
    if new_rows or outdated_rows:
        lines.append("If that is expected, add --update and review the file's change.")
    return "\n".join(lines)


def render_junit_xml(comparison: KnownFailureComparison, problems: Sequence[str] = ()) -> str:
    """Return JUnit XML for the tests of `comparison`, with a suite for each provider.

    Known failures and unjudged rows are skipped tests, never passed ones. Each of `problems`, which concern the
    whole run, becomes an error. The first test of each outdated case becomes a failure.
    """
    outdated_by_test = {listed_case.tests[0]: listed_case for listed_case in comparison.outdated_cases}
    suites = defaultdict(list)
    for test in comparison.tests:
        element = ElementTree.Element(
            "testcase", classname=_sanitize_xml_text(f"{test.provider}.{test.op}"), name=_sanitize_xml_text(test.name)
        )
        if outcome := _get_junit_outcome(test, comparison, outdated_by_test.get(test)):
            tag, kind, message = outcome
            message = _sanitize_xml_text(message)
            ElementTree.SubElement(element, tag, type=kind, message=message).text = message
        suites[test.provider].append(element)
    for problem in problems:
        element = ElementTree.Element("testcase", classname="studykit", name=_sanitize_xml_text(problem))
        ElementTree.SubElement(element, "error", message=_sanitize_xml_text(problem))
        suites["studykit"].append(element)
    all_elements = [element for test_elements in suites.values() for element in test_elements]
    root = ElementTree.Element("testsuites", _count_junit_outcomes(all_elements), name="studykit")
    for provider, test_elements in suites.items():
        counts = _count_junit_outcomes(test_elements)
        ElementTree.SubElement(root, "testsuite", counts, name=_sanitize_xml_text(provider)).extend(test_elements)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"


def _get_junit_outcome(
    test: CaseOutcome, comparison: KnownFailureComparison, outdated_case: ListedCase | None
) -> tuple[str, str, str] | None:
    """Return the JUnit (tag, type, message) of `test`, or None if it passes.

    `outdated_case` is the known failure that lists `test` but no longer applies, if there is one.
    """
    if entry := comparison.known_failures.get(test):
        return "skipped", "known failure", f"Known failure ({test.verdict}): {entry.reason or test.cause}"
    if test.is_failure:
        return "failure" if test.verdict in JUDGED else "error", test.verdict, test.cause
    if outdated_case:
        return (
            "failure",
            "outdated",
            f"It is listed as {outdated_case.entry.verdict}, but {_describe_current_outcome(outdated_case)}.",
        )
    if test.verdict not in JUDGED:
        return "skipped", test.verdict, f"Not judged ({test.verdict}): {test.cause}"
    return None


def _count_junit_outcomes(test_elements: Sequence[ElementTree.Element]) -> dict[str, str]:
    """Return the JUnit attributes `tests`, `failures`, `errors` and `skipped` for `test_elements`."""
    tags = [child.tag for element in test_elements for child in element]
    tag_by_attribute = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    return {"tests": str(len(test_elements))} | {name: str(tags.count(tag)) for name, tag in tag_by_attribute.items()}


def _sanitize_xml_text(text: str) -> str:
    """Return `text` as XML can hold it: control characters become spaces, and lone surrogates question marks.

    U+FFFE and U+FFFF are removed.
    """
    return format_cell(text).encode(errors="replace").decode().replace("\ufffe", "").replace("\uffff", "")
