"""Read a failure report: a wptreport.json, or Markdown pasted from an issue."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, read_text, summarize_error
from .column_detection import REQUIREMENT_TAG_PATTERN, TableHeading, is_failure_message, parse_failure_rows
from .suites import parse_suite_name
from .tables import ProseLine, parse_blocks

CATEGORY_PATTERNS = {
    "precision": r"ULP|approx_equals|precision",
    "context lost": r"context (is |was )?lost|device (is |was )?(lost|removed)|CRASH|TIMEOUT|process died|No answer",
    "data type support": r"unsupported (\w+ )?(data )?type|data ?type|not support",
    "session creation": r"create (the )?session|session creation|build (the )?graph|compil",
    "API gap": r"",
}
_NUMBER_PATTERN = r"([-+]?(?:\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?|Infinity|inf|NaN))n?"
_ABSOLUTE_MESSAGE_PATTERNS = {  # in the message for an absolute tolerance, "but got" gives the value
    "actual": (rf"but got {_NUMBER_PATTERN}", rf"actual:? {_NUMBER_PATTERN}"),
    "expected": (rf"expected {_NUMBER_PATTERN} but got", rf"enough to expected {_NUMBER_PATTERN}"),
}
_ULP_MESSAGE_PATTERNS = {
    "distance": (
        rf"but got {_NUMBER_PATTERN}",
        rf"they have {_NUMBER_PATTERN} ULP",
        rf"ULP distance:? {_NUMBER_PATTERN}",
    ),
    "tolerance": (
        rf"less than or equal to {_NUMBER_PATTERN}",
        rf"acceptable {_NUMBER_PATTERN} ULP",
        rf"expected ?(?:≤|<=) ?{_NUMBER_PATTERN}",
    ),
    "actual": (rf"actual:? {_NUMBER_PATTERN}",),
    "expected": (rf"enough to expected {_NUMBER_PATTERN}", rf"expected: {_NUMBER_PATTERN}"),
}
_HEADING_PATTERN = re.compile(
    r"[#*_`\s]*(?:\d+\\?[.)]\s*)?[*_`]*([\w\\./-]+?)[*_`]*\s*\(\s*(\d{1,9})\s+failing", re.IGNORECASE
)
_MAX_HEADING_LENGTH = 300  # characters; a suite's heading is far shorter, and the pattern is slow on a long line
_PASS_HEADING_PATTERN = re.compile(r"\W*pass", re.IGNORECASE)
_ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[\d;]*m")  # present in text copied from a terminal
_FENCED_JSON_PATTERN = re.compile(r"\s*```\w*\s*(\{.*\})\s*```\s*", re.DOTALL)
_WHOLE_SUITE_NAME = "(the whole suite)"


@dataclass
class ReportedFailure:
    """One failing subtest, as reported."""

    suite: str
    name: str
    message: str
    required: bool | None = None
    distance: float | None = None
    tolerance: float | None = None  # the reported tolerance, in ULP
    actual: float | None = None
    expected: float | None = None

    @classmethod
    def from_message(cls, suite: str, name: str, message: str) -> "ReportedFailure":
        """Return the failure with its requirement tag parsed from `name` and its numbers parsed from `message`."""
        name = " ".join(_ANSI_COLOR_PATTERN.sub("", name).split())
        required = None
        if tag := REQUIREMENT_TAG_PATTERN.match(name):
            name = name[tag.end() :]
            required = tag[1].lower() == "required"
        return cls(
            suite,
            name,
            message,
            required,
            distance=_extract_number("distance", message),
            tolerance=_extract_number("tolerance", message),
            actual=_extract_number("actual", message),
            expected=_extract_number("expected", message),
        )

    @property
    def category(self) -> str:
        """The first of `CATEGORY_PATTERNS` that the message matches, or "not stated" without a message.

        A message that starts with "CRASH:" or "TIMEOUT:" is always "context lost".
        """
        if not self.message:
            return "not stated"
        if self.message.startswith(("CRASH:", "TIMEOUT:")):
            return "context lost"  # whatever the log that follows may mention
        return next(
            name for name, pattern in CATEGORY_PATTERNS.items() if re.search(pattern, self.message, re.IGNORECASE)
        )


def _extract_number(field_name: str, message: str) -> float | None:
    """Return the number `field_name` (distance, tolerance, actual or expected) in a failure `message`, or None."""
    patterns = _ULP_MESSAGE_PATTERNS if "ulp" in message.lower() else _ABSOLUTE_MESSAGE_PATTERNS
    normalized_message = " ".join(message.split())
    for pattern in patterns.get(field_name, ()):
        if pattern_match := re.search(pattern, normalized_message, re.IGNORECASE):
            return float(pattern_match[1].replace(",", ""))
    return None


def read_report(path: Path) -> list[ReportedFailure]:
    """Return the failing subtests in the report file `path`, in order; empty only if some ran and all passed.

    Raise `InputError` if the file is unreadable or invalid.
    """
    return parse_report(read_text(path), str(path))


def parse_report(text: str, source_label: str) -> list[ReportedFailure]:
    """Return the failing subtests in the JSON or Markdown report `text`; `source_label` names it in errors.

    Raise `InputError` if it is invalid, if no test ran, or if a Markdown report lists no failure.
    """
    if fence_match := _FENCED_JSON_PATTERN.fullmatch(text):
        return _parse_json_report(fence_match[1], source_label)
    if text.lstrip().startswith("{") or source_label.lower().endswith(".json"):
        return _parse_json_report(text, source_label)
    return _parse_markdown_report(_ANSI_COLOR_PATTERN.sub("", text), source_label)


def _parse_json_report(text: str, source_label: str) -> list[ReportedFailure]:
    """Return the failures in the wptreport.json `text`; raise `InputError` if it is invalid or no test ran."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source_label}: not valid JSON: {summarize_error(error)}") from None
    try:
        results = document["results"]
        failures = [failure for result in results for failure in _iterate_suite_failures(result)]
        has_any_run = any(_has_run(result) for result in results)
    except (KeyError, TypeError, AttributeError):
        raise InputError(
            f"{source_label}: not a wptreport.json; expected results[].subtests[] with name and status"
        ) from None
    if not failures and not has_any_run:
        raise InputError(f"{source_label}: no test ran: the report has no subtests, or every suite was skipped")
    return failures


def _get_status(result: dict[str, Any]) -> str:
    """Return the status of the suite `result` in upper case, defaulting to "OK"."""
    return str(result.get("status") or "OK").strip().upper()


def _has_run(result: dict[str, Any]) -> bool:
    """Return True if the suite `result` has subtests, or is a test without any (such as a crash test) that passed."""
    return bool(result.get("subtests")) or _get_status(result) == "PASS"


def _iterate_suite_failures(result: dict[str, Any]) -> Iterator[ReportedFailure]:
    """Yield each subtest of the suite `result` that did not pass, and the suite itself if it ended abnormally."""
    suite = parse_suite_name((result.get("test") or "").strip())
    for subtest in result.get("subtests") or []:
        status = subtest["status"].strip().upper()
        message = (subtest.get("message") or "").strip()
        if status == "FAIL":
            yield ReportedFailure.from_message(suite, subtest["name"], message)
        elif status != "PASS":
            yield ReportedFailure.from_message(suite, subtest["name"], f"{status}: {message}")
    # A suite that ends abnormally has subtests that never ran, however many passed before.
    status = _get_status(result)
    if status not in ("OK", "PASS", "SKIP"):
        yield ReportedFailure(suite, _WHOLE_SUITE_NAME, f"{status}: {result.get('message') or ''}")


def _parse_markdown_report(text: str, source_label: str) -> list[ReportedFailure]:
    """Return the deduplicated failures in the tables of the Markdown `text`.

    Raise `InputError` if there are none, if any cannot be read, or if a heading announces failures that no table lists.
    """
    failures: list[ReportedFailure] = []
    suite = ""
    heading = TableHeading()
    # By suite, the line number of a heading that announces failures, until some are read under it.
    pending_heading_lines: dict[str, int] = {}
    for block in parse_blocks(text):
        if isinstance(block, ProseLine):
            _reject_failure_outside_table(block, source_label)
            heading = TableHeading(describes_passes=bool(_PASS_HEADING_PATTERN.match(block.text)))
            if pattern_match := _HEADING_PATTERN.match(block.text[:_MAX_HEADING_LENGTH]):
                suite = parse_suite_name(pattern_match[1].replace("\\_", "_"))
                heading = TableHeading(failure_count=int(pattern_match[2]))
                if heading.failure_count and not any(failure.suite == suite for failure in failures):
                    pending_heading_lines[suite] = block.line
            continue
        for row in parse_failure_rows(block, heading, source_label):
            failures.append(ReportedFailure.from_message(row.suite or suite, row.name, row.message))
            pending_heading_lines.pop(suite, None)
        heading = TableHeading(describes_passes=heading.describes_passes)  # a count applies to one table only

    if pending_heading_lines:
        name, line = next(iter(pending_heading_lines.items()))
        raise InputError(f"{source_label}, line {line}: {name[:60]} is said to have failures, but no table lists them")
    if not failures:
        raise InputError(
            f"{source_label}: no failures found; expected a table of subtests and errors, or a wptreport.json"
        )
    return _deduplicate_failures(failures)


def _reject_failure_outside_table(prose: ProseLine, source_label: str) -> None:
    """Raise `InputError` if `prose` starts with "[required]" or "[optional]", or is an HTML cell with an error message.

    Such a failure would otherwise be silently dropped.
    """
    is_in_html_table = re.search(r"<td\b", prose.text, re.IGNORECASE) and is_failure_message(prose.text)
    starts_with_subtest = REQUIREMENT_TAG_PATTERN.match(prose.text.lstrip('-*+`" '))
    if is_in_html_table or starts_with_subtest:
        raise InputError(
            f"{source_label}, line {prose.line}: this failure is not in a Markdown table; write | subtest | error |"
        )


def _deduplicate_failures(failures: list[ReportedFailure]) -> list[ReportedFailure]:
    """Return `failures` without repeats that lack a message, taking any missing suite name from those repeats.

    Issues often list their failures a second time, with a link to each. Suite names are set in place.
    """
    names_with_message = {failure.name for failure in failures if failure.message}
    suite_by_name = {failure.name: failure.suite for failure in failures if not failure.message}
    unique_failures = [failure for failure in failures if failure.message or failure.name not in names_with_message]
    for failure in unique_failures:
        failure.suite = failure.suite or suite_by_name.get(failure.name, "")
    return unique_failures
