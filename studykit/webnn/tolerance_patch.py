"""An audit's proposals, as a patch to the suites of a WPT checkout.

Each suite passes the harness a function that returns a subtest's tolerance. The patch wraps that function, so
it does not depend on the harness, whose own tables differ between versions.
"""

import difflib
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError, read_text_verbatim
from .subtest import ToleranceScript

_HARNESS_CALL_PATTERN = re.compile(r"webnn_conformance_test\s*\([^()]*\)")
_WRAPPER_TEMPLATE = """
// These limits are fitted on this file's vectors, by studykit's audit. They go
// by the operators and the output's type. `times` scales the usual limit.
function {name}(graphResources, intermediateOperands) {{
  const audited = {{
{entries}  }};
  const usual = {original_function}(graphResources, intermediateOperands);
  const operators = new Set(graphResources.operators.map(({{name}}) => name));
  const [output] = Object.values(graphResources.expectedOutputs);
  const limit =
      audited[[...operators].join('+')]?.[output.descriptor.dataType];
  if (limit?.metricType !== usual.metricType) {{
    return usual;
  }}
  const value = limit.value ?? Math.ceil(limit.times * Number(usual.value));
  return {{metricType: limit.metricType, value}};
}}
"""


@dataclass(frozen=True)
class ToleranceProposal:
    """A proposed tolerance for the subtests of some operators in one dtype."""

    op: str
    dtype: str
    metric: str
    value: float
    is_factor: bool  # whether `value` multiplies each subtest's current tolerance
    scripts: frozenset[ToleranceScript]

    def apply_to(self, current_tolerance: float) -> float:
        """Return the tolerance that this proposal gives a subtest that now has `current_tolerance`."""
        return math.ceil(self.value * current_tolerance) if self.is_factor else self.value


def render_patch(proposals: Sequence[ToleranceProposal]) -> str:
    """Return a unified diff that applies `proposals` to WPT's scripts; raise `InputError` if one has no script."""
    proposals_by_path: dict[Path, dict[str, list[ToleranceProposal]]] = defaultdict(lambda: defaultdict(list))
    for proposal in proposals:
        if not proposal.scripts:
            raise InputError("a patch needs WPT's own scripts; name a checkout, and not the suites' JSON form")
        for script in proposal.scripts:
            proposals_by_path[script.file][script.function].append(proposal)
    return "".join(
        _render_file_diff(path, proposals_by_function)
        for path, proposals_by_function in sorted(proposals_by_path.items())
    )


def _render_file_diff(path: Path, proposals_by_function: dict[str, list[ToleranceProposal]]) -> str:
    """Return a unified diff that wraps each tolerance function of the script at `path` with its proposals.

    Raise `InputError` if a function is not passed to `webnn_conformance_test` by name.
    """
    old_text = new_text = read_text_verbatim(path)
    for original_function, proposals in sorted(proposals_by_function.items()):
        candidate_names = (f"getAuditedTolerance{number if number > 1 else ''}" for number in itertools.count(1))
        wrapper_name = next(candidate for candidate in candidate_names if not re.search(rf"\b{candidate}\b", new_text))
        redirected_text = _redirect_harness_calls(new_text, original_function, wrapper_name)
        if redirected_text == new_text:
            raise InputError(
                f"{path}: it does not hand {original_function} to webnn_conformance_test by name, so it cannot be patched"
            )
        entries = _format_entries(proposals)
        wrapper = _WRAPPER_TEMPLATE.format(name=wrapper_name, original_function=original_function, entries=entries)
        if not new_text.endswith("\n"):
            wrapper = "\n" + wrapper
        if "\r\n" in old_text:
            wrapper = wrapper.replace("\n", "\r\n")
        new_text = redirected_text + wrapper
    relative_path = "/".join(path.resolve().parts[-3:])  # webnn/conformance_tests/…
    lines = difflib.unified_diff(
        _split_lines(old_text), _split_lines(new_text), f"a/{relative_path}", f"b/{relative_path}"
    )
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _redirect_harness_calls(text: str, original_function: str, wrapper_name: str) -> str:
    """Return `text` with `original_function` replaced by `wrapper_name` in its `webnn_conformance_test` calls."""
    name_pattern = re.compile(rf"(?<![\w.]){re.escape(original_function)}\b")
    return _HARNESS_CALL_PATTERN.sub(lambda call: name_pattern.sub(wrapper_name, call[0]), text)


def _split_lines(text: str) -> list[str]:
    """Split `text` after each line feed, and only there, keeping the line endings."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _format_entries(proposals: Sequence[ToleranceProposal]) -> str:
    """Return the entries of a JavaScript object literal that holds `proposals` by op and dtype."""

    def format_key(name: str) -> str:
        """Return `name` as a JavaScript object key, quoted unless it is an ASCII identifier."""
        return name if name.isascii() and name.isidentifier() else json.dumps(name)

    lines_by_op = defaultdict(list)
    for proposal in sorted(proposals, key=lambda proposal: (proposal.op, proposal.dtype)):
        value_key = "times" if proposal.is_factor else "value"
        tolerance_fields = f"metricType: {proposal.metric!r}, {value_key}: {proposal.value!r}"
        lines_by_op[proposal.op].append(f"      {format_key(proposal.dtype)}: {{{tolerance_fields}}},\n")
    return "".join(f"    {format_key(op)}: {{\n{''.join(lines)}    }},\n" for op, lines in lines_by_op.items())
