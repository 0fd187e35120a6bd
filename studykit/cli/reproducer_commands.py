"""The commands that turn a finding into a bug report."""

from pathlib import Path
from typing import Annotated

import typer

import studykit

from .common import (
    InputsOption,
    JsonOption,
    OutputDirectoryOption,
    PrecisionOption,
    ResultDirectoriesArgument,
    check_output_paths,
    finish_command,
    print_stderr,
)

CaseArgument = Annotated[Path, typer.Argument(metavar="CASE", help="A test-data directory, or a model.")]


def findings(
    directories: ResultDirectoriesArgument,
    provider: Annotated[str | None, typer.Option(metavar="P", help="Only this provider's.")] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Also those of small results and extreme inputs.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List a result directory's findings, from the most severe; exit 1 if nothing was judged."""
    from ..errors import resolve_choice
    from ..providers.spec import make_public_label
    from ..reporting.finding_text import add_save_commands, format_finding_list

    results = studykit.load(directories)
    label = provider and resolve_choice("provider", make_public_label(provider), results.values("provider"))
    rows = [row for row in results.finding_rows if label in (None, row.provider)]
    print_stderr(*results.notes)
    finish_command(
        add_save_commands(rows, results.directories),
        as_json,
        text=format_finding_list(results, rows, directories, show_all),
        is_success=bool(results.judged or rows),
    )


def save(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A result directory.")],
    finding: Annotated[str, typer.Argument(metavar="ID", help="A finding's id, or the name of a case.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The new directory; by default bug-ID.")] = None,
    provider: Annotated[
        str | None, typer.Option(metavar="P", help="By default the finding's, or the one with the most severe verdict.")
    ] = None,
    shrink: Annotated[bool, typer.Option(help="Shrink the case first.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Write a reproducer that needs no studykit, and a bug report; exit 1 unless it reproduces."""
    from ..workflows.save_reproducer import make_directory_name, save_named_reproducer

    saved_reproducer = save_named_reproducer(
        studykit.load(directory), finding, out or Path(f"bug-{make_directory_name(finding)}"), provider, shrink
    )
    finish_command(
        [saved_reproducer.to_row()],
        as_json,
        text=saved_reproducer.format_message(),
        is_success=saved_reproducer.is_successful,
    )


def shrink(
    case: CaseArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The new directory, for the reproducer and issue.md.")],
    provider: Annotated[str, typer.Option(metavar="P", help="The provider that fails on it.")] = "cpu",
    inputs: InputsOption = None,
    precision: PrecisionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Shrink a failing case or model to a reproducer; exit 1 unless there is one, and it reproduces."""
    results = studykit.shrink(case, provider, out, inputs=inputs, precision=precision)
    if as_json:
        print_stderr(results.outcome_message)
    finish_command(results, as_json, is_success=results.reproduces)


def bisect(
    case: CaseArgument,
    provider: Annotated[str, typer.Option(metavar="NAME", help="The provider whose releases to try.")] = "cpu",
    from_: Annotated[str | None, typer.Option("--from", metavar="RELEASE", help="The oldest to try.")] = None,
    to: Annotated[str | None, typer.Option(metavar="RELEASE", help="The newest to try.")] = None,
    inputs: InputsOption = None,
    precision: PrecisionOption = None,
    out: OutputDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the releases between which a case's verdict changed; exit 1 if there are none."""
    check_output_paths([], [], False, out)
    results = studykit.bisect(case, provider, from_, to, inputs=inputs, precision=precision)
    finish_command(results, as_json, out, is_success=bool(results.changes()))
