"""The options that make `run`, `check` and `wpt` a step of CI."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import InputError
from ..verdicts import Verdict
from .common import check_output_paths, write_file

ExpectOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.toml", help="The known failures. Exit 1 for any other, and for one that no longer fails."
    ),
]
UpdateOption = Annotated[bool, typer.Option("--update", help="With --expect: write this run's failures to that file.")]
JunitOption = Annotated[Path | None, typer.Option(metavar="FILE.xml", help="Write a JUnit test for each row.")]
_UNFINISHED_MESSAGE = "The command stopped before it had results."


@dataclass(frozen=True)
class GateResult:
    """Whether a command passes as a CI step, and the text that compares it with the known failures."""

    is_success: bool
    text: str


class CiGate:
    """Applies --expect, --update and --junit to a command's results."""

    def __init__(
        self,
        expect_path: Path | None,
        should_update: bool,
        junit_path: Path | None,
        force: bool,
        input_paths: list[Any],
    ) -> None:
        """Validate the options and read the known failures, before any work is done.

        `expect_path`, `should_update` and `junit_path` are the values of --expect, --update and --junit. A JUnit report
        that studykit wrote to `junit_path` is replaced by one that says the command has not finished. `force` allows
        `junit_path` to be one of `input_paths` or a file that studykit did not write. Raises `InputError` if
        `should_update` is true without `expect_path`, both paths name one file, `junit_path` may not be replaced, or
        the known failures cannot be read.
        """
        from ..file_writer import is_ci_report, write_output
        from ..reporting import ci
        from ..results import expected_failures

        if should_update and not expect_path:
            raise InputError("--update writes the file that --expect names; give both")
        if expect_path and junit_path and expect_path.resolve() == junit_path.resolve():
            raise InputError(f"{junit_path} is named for two outputs")
        check_output_paths([junit_path], [*input_paths, expect_path], force)
        self.expect_path = expect_path
        self.should_update = should_update
        self.junit_path = junit_path
        self.force = force
        if junit_path and is_ci_report(junit_path):  # a command that stops early must not leave an earlier run's passes
            empty_comparison = expected_failures.KnownFailureComparison([], [])
            write_output(junit_path, ci.render_junit_xml(empty_comparison, [_UNFINISHED_MESSAGE]).encode(), force)
        self.entries = (
            expected_failures.read_known_failures(expect_path, missing_ok=should_update) if expect_path else []
        )

    def evaluate_results(
        self, results: Any, failing_verdicts: Collection[Verdict], is_success: bool, run_problems: Sequence[str] = ()
    ) -> GateResult:
        """Compare `results` with the known failures, write the JUnit file, and return the outcome and its text.

        Without --expect, the outcome is `is_success` and the text is empty. With it, the step passes unless there is an
        unlisted failure, a listed case that no longer fails as listed, or a problem of the whole run: one of
        `run_problems` or `results.problems`, a provider without a judged row, or a listed provider that could not run.
        A row is a failure if its verdict is in `failing_verdicts` or its `passed` column is False. With --update, the
        file of known failures is rewritten, and the step is judged against its new entries.
        """
        from ..reporting import ci
        from ..results import expected_failures

        if not self.expect_path and not self.junit_path:
            return GateResult(is_success, "")
        unjudged_providers = results.find_unjudged_providers() if results.judged else []
        problems = [
            *results.problems,
            *(f"Nothing was judged on {provider}." for provider in unjudged_providers),
            *run_problems,
        ]
        if not results.judged and not results.clean:
            problems.insert(0, "Nothing was judged.")
        comparison = expected_failures.KnownFailureComparison(
            expected_failures.make_case_outcomes(results, failing_verdicts), self.entries
        )
        text = ""
        if self.expect_path:
            listed_providers = {listed_case.entry.provider for listed_case in comparison.listed_cases}
            unavailable_providers = listed_providers & set(_list_missing_providers(results))
            problems += [f"{name} has known failures, and could not run." for name in sorted(unavailable_providers)]
            if self.should_update:
                expected_failures.update_known_failures(self.expect_path, comparison)
            text = "\n".join(
                [ci.format_known_failure_report(comparison, str(self.expect_path), self.should_update), *problems]
            )
            if self.should_update:
                comparison = expected_failures.KnownFailureComparison(
                    comparison.tests, expected_failures.read_known_failures(self.expect_path, missing_ok=False)
                )
            is_success = not (comparison.new_failures or comparison.outdated_cases or problems)
        write_file(self.junit_path, lambda: ci.render_junit_xml(comparison, problems), self.force)
        return GateResult(is_success, text)


def _list_missing_providers(results: Any) -> list[str]:
    """Return the names of the providers that could not run in any of the provenances of `results`."""
    return [name for provenance in results.provenances for name in provenance.missing]
