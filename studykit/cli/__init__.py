"""The command line. It only parses arguments and prints; each command imports what it needs."""

import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
from . import check_commands, reproducer_commands, result_commands, studies
from .common import print_stderr

app = typer.Typer(
    help="Rounding or bug? Numerical tolerance studies for ONNX Runtime execution providers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for _command in (
    studies.run,
    check_commands.check,
    reproducer_commands.findings,
    reproducer_commands.save,
    reproducer_commands.shrink,
    reproducer_commands.bisect,
    result_commands.tolerance,
    result_commands.export,
    result_commands.report,
    studies.exhaustive,
    result_commands.diff,
    check_commands.wpt,
    studies.qdq,
    studies.history,
    studies.fingerprint,
    result_commands.merge,
    studies.providers,
):
    app.command()(_command)


@app.callback()
def _load_user_ops(
    with_ops: Annotated[
        list[Path] | None, typer.Option(metavar="FILE.py", help="First run this file, which registers ops of your own.")
    ] = None,
) -> None:
    """Execute each file in `with_ops`, which registers user-defined ops, before the command runs."""
    for path in with_ops or ():
        from ..ops import load_op_file

        load_op_file(path)


def main() -> None:
    """Run the command line. Bad input, an OS error or a lack of memory prints one line and exits with status 2.

    It also reconfigures the error handling of stdout and stderr, and tunes and freezes the garbage collector.
    """
    for stream in (sys.stdout, sys.stderr):  # a console may lack a character of a user's text
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(100_000)  # imports make many objects and no garbage
    try:
        app(prog_name="studykit")
    except (InputError, OSError, MemoryError) as error:
        file_error = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else None
        print_stderr(f"studykit: {file_error or str(error) or 'out of memory'}")
        sys.exit(2)
    finally:
        gc.freeze()  # so the exit need not collect any either
