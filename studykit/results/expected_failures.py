"""The file of known failures, and the comparison of results with it."""

import fnmatch
import glob
import re
import tomllib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..errors import InputError, read_text, read_text_verbatim, resolve_choice
from ..file_writer import write_atomically
from ..verdicts import Verdict
from .row import ResultRow
from .table import ResultTable

_FILE_HEADER = """\
# Known failures. A failure that is not listed here fails the run, and so does a listed case that no longer fails so.
# --update rewrites the lists of cases, and keeps your reasons and comments. In a case, * stands for any text.
"""


@dataclass(frozen=True)
class CaseOutcome:
    """One result row, viewed as a test that passes or fails."""

    __test__ = False

    provider: str
    op: str
    name: str
    verdict: str
    is_failure: bool
    cause: str


def make_case_outcomes(results: ResultTable, failing_verdicts: Collection[Verdict]) -> list[CaseOutcome]:
    """Return a test outcome for each row of `results`.

    A test fails if its verdict is in `failing_verdicts`, or if its `passed` column, which holds the outcome of WPT's or
    onnxruntime's own criterion, is False.
    """
    rows = results.columns(
        "provider", "op", "case", "verdict", "cause", "suite", "dataset", "output", "passed", "message"
    )
    distinct_values = defaultdict(set)
    for row in rows:
        distinct_values[row.case, "dataset"].add(row.dataset)
        distinct_values[row.case, "output"].add(row.output)

    def make_outcome(row: ResultRow) -> CaseOutcome:
        """Return the outcome of `row`. Its name includes the dataset and the output if the case has several."""
        name_suffixes = [
            value
            for key, value in (("dataset", row.dataset), ("output", row.output))
            if len(distinct_values[row.case, key]) > 1
        ]
        name = " / ".join(filter(None, (row.suite, row.case, *name_suffixes)))
        has_failing_verdict = row.verdict in failing_verdicts
        fails_source_rule = row.passed is False
        cause = f"{row.message} {row.cause}" if fails_source_rule and row.message else row.cause
        return CaseOutcome(
            _strip_directory_hash(row.provider),
            row.op,
            name,
            row.verdict,
            has_failing_verdict or fails_source_rule,
            cause,
        )

    return list(map(make_outcome, rows))


def _strip_directory_hash(label: str) -> str:
    """Return the provider `label` without the hash of its directory, which differs between hosts."""
    return re.sub(r"dir-[0-9a-f]{4}/", "", label)


def _validate_verdict(name: Any) -> Any:
    """Return the verdict that a string `name` spells, ignoring case; raise `InputError` if there is none.

    Other types are returned unchanged, for pydantic to reject.
    """
    return resolve_choice("verdict", name, map(str, Verdict)) if isinstance(name, str) else name


class KnownFailureEntry(BaseModel):
    """One `[[known]]` table of the file: the cases that are expected to have a verdict on a provider."""

    model_config = ConfigDict(extra="forbid")

    provider: str
    op: str = ""  # only for the reader
    verdict: Annotated[Verdict, BeforeValidator(_validate_verdict)]
    reason: str = ""
    cases: Annotated[list[str], Field(strict=True)]


class _KnownFailuresFile(BaseModel):
    """The schema of the file of known failures."""

    model_config = ConfigDict(extra="forbid")

    known: list[KnownFailureEntry] = []


def read_known_failures(path: Path, missing_ok: bool) -> list[KnownFailureEntry]:
    """Return the entries of the TOML file at `path`; an empty list if it is missing and `missing_ok` is true.

    Raises `InputError` if the file is invalid, or is missing and `missing_ok` is false.
    """
    if not path.exists() and missing_ok:
        return []
    if not path.exists():
        raise InputError(f"{path}: no such file; --update writes it")
    try:
        return _KnownFailuresFile(**tomllib.loads(read_text(path))).known
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        location = " ".join(str(part + 1 if isinstance(part, int) else part) for part in first_error["loc"])
        raise InputError(f"{path}: {location}: {first_error['msg'].removeprefix('Value error, ')}") from None


def matches_pattern(pattern: str, name: str) -> bool:
    """Return True if the case `name` matches `pattern`. Only * is a wildcard, since case names contain brackets."""
    return fnmatch.fnmatchcase(name, "*".join(map(glob.escape, pattern.split("*"))))


@dataclass(frozen=True)
class ListedCase:
    """One case pattern of one entry, with the tests that it matches."""

    entry: KnownFailureEntry
    pattern: str
    tests: Sequence[CaseOutcome]

    @property
    def expected_failures(self) -> list[CaseOutcome]:
        """The matched tests that fail with the verdict that the entry lists."""
        return [test for test in self.tests if test.is_failure and test.verdict == self.entry.verdict]

    @property
    def is_outdated(self) -> bool:
        """Whether the pattern matches tests, none of which still fails with the listed verdict."""
        return bool(self.tests) and not self.expected_failures


@dataclass(frozen=True)
class KnownFailureComparison:
    """The comparison of test outcomes with the entries of the file of known failures."""

    tests: Sequence[CaseOutcome]
    entries: Sequence[KnownFailureEntry]

    @cached_property
    def listed_cases(self) -> list[ListedCase]:
        """Each case pattern of each entry, with the tests that it matches."""
        tests_by_provider: dict[str, dict[str, list[CaseOutcome]]] = defaultdict(lambda: defaultdict(list))
        for test in self.tests:
            tests_by_provider[test.provider.lower()][test.name].append(test)

        def find_matching_tests(entry: KnownFailureEntry, pattern: str) -> list[CaseOutcome]:
            """Return the tests of the provider of `entry` whose names match `pattern`.

            If a test is named exactly `pattern`, * is not a wildcard.
            """
            tests_by_name = tests_by_provider[_strip_directory_hash(entry.provider).strip().lower()]
            if "*" not in pattern or pattern in tests_by_name:
                return tests_by_name.get(pattern, [])
            return [
                test
                for name, named_tests in tests_by_name.items()
                if matches_pattern(pattern, name)
                for test in named_tests
            ]

        return [
            ListedCase(entry, pattern, find_matching_tests(entry, pattern))
            for entry in self.entries
            for pattern in entry.cases
        ]

    @cached_property
    def known_failures(self) -> dict[CaseOutcome, KnownFailureEntry]:
        """A mapping from each test that fails as listed to its entry."""
        return {test: listed_case.entry for listed_case in self.listed_cases for test in listed_case.expected_failures}

    @cached_property
    def new_failures(self) -> list[CaseOutcome]:
        """The failing tests that no entry lists with their verdict."""
        return [test for test in self.tests if test.is_failure and test not in self.known_failures]

    @cached_property
    def outdated_cases(self) -> list[ListedCase]:
        """The listed cases that ran and no longer fail with the listed verdict."""
        return [listed_case for listed_case in self.listed_cases if listed_case.is_outdated]

    @property
    def unmatched_cases(self) -> list[ListedCase]:
        """The listed cases that match no test that ran."""
        return [listed_case for listed_case in self.listed_cases if not listed_case.tests]


def update_known_failures(path: Path, comparison: KnownFailureComparison) -> None:
    """Rewrite the file at `path`: remove the outdated cases of `comparison` and add its new failures.

    Entries of cases that did not run are preserved. Entries left without cases are deleted. A missing file is created,
    and an unchanged one is not written.
    """
    import tomlkit

    old_text = read_text_verbatim(path) if path.exists() else _FILE_HEADER
    document = tomlkit.parse(old_text.removeprefix("\ufeff").replace("\r\n", "\n"))
    tables = document.setdefault("known", tomlkit.aot())
    outdated_keys = {(id(listed_case.entry), listed_case.pattern) for listed_case in comparison.outdated_cases}
    new_failure_groups = defaultdict(list)
    for test in comparison.new_failures:
        new_failure_groups[test.provider, test.op, test.verdict].append(test)
    for entry_index, entry in reversed(list(enumerate(comparison.entries))):
        cases = tables[entry_index]["cases"]
        for case_index in reversed(range(len(entry.cases))):
            if (id(entry), entry.cases[case_index]) in outdated_keys:
                del cases[case_index]
        if not cases:
            del tables[entry_index]
    # A hand-written reason applies only to the cases that its entry had, so new failures get new entries.
    for (provider, op, verdict), tests in new_failure_groups.items():
        cases = tomlkit.item(list(dict.fromkeys(test.name for test in tests))).multiline(True)
        tables.append({"provider": provider, "op": op, "verdict": verdict, "reason": tests[0].cause, "cases": cases})
    text = tomlkit.dumps(document)
    text = text.replace("\n", "\r\n") if "\r\n" in old_text else text
    text = "\ufeff" + text if old_text.startswith("\ufeff") else text
    if text != old_text or not path.exists():
        write_atomically(path, text.encode())
