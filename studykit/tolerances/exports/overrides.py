"""Export to onnxruntime's `onnx_backend_test_series_overrides.jsonc`, preserving the file's other entries."""

import json
import re
from collections.abc import Mapping, Sequence

from ...errors import InputError
from . import test_vector_fit
from .series import RenderedExport, ToleranceSeries

EMPTY_OVERRIDES = (
    '{\n    "rtol_default": 1e-3,\n    "atol_default": 1e-5,\n    "atol_overrides": {},\n    "rtol_overrides": {}\n}\n'
)
_BEGIN_MARKER = "// From studykit, fitted on each test's own vectors."
_END_MARKER = "// End of studykit's entries."
_GENERATED_BLOCK = re.compile(
    rf"\r?\n *{re.escape(_BEGIN_MARKER)}.*?{re.escape(_END_MARKER)}(\r?\n +(?=\}}))?", re.DOTALL
)
_INDENT = " " * 8


def _blank_comments(text: str) -> str:
    """Return `text` with its comments and BOM replaced by spaces, so that offsets are preserved.

    Like onnxruntime, it takes everything after // on a line as a comment.
    """
    return re.sub(r"//[^\r\n]*|^\ufeff", lambda match: " " * len(match[0]), text)


def _parse_overrides(text: str) -> dict[str, dict[str, float]]:
    """Return the overrides in the JSONC `text` as {"atol" or "rtol": {test name: value}}, or raise `InputError`."""
    try:
        content = json.loads(_blank_comments(text))
        return {term: dict(content[f"{term}_overrides"]) for term in ("atol", "rtol")}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(
            "it is not an overrides file, which is JSON with atol_overrides, rtol_overrides and only // comments"
        ) from None


def _insert_overrides(text: str, term: str, values: Mapping[str, float], has_entries: bool) -> str:
    """Return `text` with `values` inserted as a marked block at the start of the object `<term>_overrides`.

    `has_entries` says that the object already has entries, so the block needs a trailing comma.
    """
    opening = re.search(rf'"{term}_overrides"\s*:\s*\{{', _blank_comments(text))
    assert opening
    newline = "\r\n" if "\r\n" in text else "\n"
    entries = f",{newline}{_INDENT}".join(f"{json.dumps(name)}: {value!r}" for name, value in values.items())
    block = "".join(f"{newline}{_INDENT}{line}" for line in (_BEGIN_MARKER, entries + "," * has_entries, _END_MARKER))
    remainder = text[opening.end() :]
    is_followed_by_newline = remainder.startswith(("\r", "\n"))
    return text[: opening.end()] + block + ("" if is_followed_by_newline else f"{newline}    ") + remainder


def render_overrides(all_series: Sequence[ToleranceSeries], existing_text: str = EMPTY_OVERRIDES) -> RenderedExport:
    """Return the overrides file `existing_text` with tolerances for ONNX's node tests of the ops in `all_series`.

    A test that already has a manually written entry keeps it. Entries of an earlier export stay unless refitted. Raise
    `InputError` if `existing_text` is invalid.
    """
    fit_result = test_vector_fit.fit_test_tolerances(test_vector_fit.get_node_test_cases(all_series), all_series)
    text = _GENERATED_BLOCK.sub("", existing_text)
    manual_entries = _parse_overrides(text)
    manual_test_names = fit_result.tolerances.keys() & {*manual_entries["atol"], *manual_entries["rtol"]}
    # Entries of an earlier export stay too, unless this table has the test.
    for term, previous_entries in _parse_overrides(existing_text).items():
        values = {name: value for name, value in previous_entries.items() if name not in manual_entries[term]}
        values |= {
            name: getattr(tolerance, term)
            for name, tolerance in fit_result.tolerances.items()
            if name not in manual_test_names
        }
        text = (
            _insert_overrides(text, term, dict(sorted(values.items())), bool(manual_entries[term])) if values else text
        )
    notes = fit_result.format_notes()
    if manual_test_names:
        notes.insert(1, f"{len(manual_test_names)} of them have an entry in the file already, which stands.")
    return RenderedExport(text, notes=notes)
