"""The exception for invalid input, the size limits on input, and validation helpers."""

import difflib
import importlib.util
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

MAX_ELEMENTS = 2**28  # in one tensor
MAX_CASES = 10_000_000  # in one study
MAX_TEXT_BYTES = 2**28  # a study, table, report or suite
MAX_TENSOR_BYTES = 2**31  # a model or tensor file: protobuf's own limit
_MAX_LISTED_NAMES = 8  # enough to recognise a file or a model's part by, in one line


class InputError(ValueError):
    """The user's input is invalid. It is a `ValueError` whose message names the cause; commands exit with 2."""


def resolve_choice(kind: str, name: str, valid_names: Iterable[str]) -> str:
    """Return the entry of `valid_names` that equals `name`, ignoring letter case and surrounding spaces.

    Otherwise raise InputError about an unknown `kind`, suggesting the closest valid name.
    """
    names = {candidate.lower(): candidate for candidate in valid_names}
    if not isinstance(name, str):
        raise InputError(f"the {kind} must be a name, such as {next(iter(names.values()))!r}, not {name!r:.80}")
    key = name.strip().lower()
    if key in names:
        return names[key]
    anagrams = [candidate for candidate in names if sorted(candidate) == sorted(key[:80])]
    nearest = anagrams or difflib.get_close_matches(key[:80], names, n=1, cutoff=0)
    hint = f"; did you mean {names[nearest[0]]!r}?" if nearest else ""
    raise InputError(f"unknown {kind} {name[:80]!r}{hint}")


def check_size(description: str, shape: Sequence[int]) -> None:
    """Raise InputError if a tensor of `shape` would exceed MAX_ELEMENTS. `description` names it in the message."""
    if math.prod(int(n) for n in shape) > MAX_ELEMENTS:
        raise InputError(f"{description} has shape {list(shape)}, over the limit of {MAX_ELEMENTS:,} elements")


def check_file(path: Path, max_bytes: int) -> None:
    """Raise InputError if the file `path` is missing or larger than `max_bytes`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes >> 20:,} MiB")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a UTF-8 file of at most `max_bytes`, with or without a byte-order mark and with any line ends.

    Line ends become LF. Raise InputError if `path` is missing, too large or not UTF-8.
    """
    check_file(path, max_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_text_verbatim(path: Path) -> str:
    """Read the UTF-8 file `path`, preserving its byte-order mark and line endings for in-place editing.

    Raise InputError if it is missing, larger than MAX_TEXT_BYTES or not UTF-8.
    """
    read_text(path)
    return path.read_bytes().decode()


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise InputError if any of `modules` is missing, saying that `purpose` needs the package extra `extra`."""
    for module in modules:
        if not importlib.util.find_spec(module):
            raise InputError(f'{purpose} needs {module}: pip install "tolerance-studykit[{extra}]"')


def format_name_list(names: Sequence[str]) -> str:
    """Join the first `_MAX_LISTED_NAMES` of `names` with commas, followed by "and N more" if there are others."""
    if len(names) <= _MAX_LISTED_NAMES:
        return ", ".join(names)
    return f"{', '.join(names[:_MAX_LISTED_NAMES])} and {len(names) - _MAX_LISTED_NAMES} more"


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, up to 300 characters, or its type name if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
