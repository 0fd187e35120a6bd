"""A header for onnxruntime's C++ tests."""

from collections.abc import Sequence

from .series import INTEGER_DTYPE_REASON, ZEROS_PASS_REASON, PowerLaw, RenderedExport, ToleranceSeries

_HEADER_PREAMBLE = """\
// Written by studykit. Call it after AddOutput, with k the number of terms in the op's sums.
// Without k it sets the tolerance of the longest sum measured. It returns false where it has no tolerance.
#pragma once
#include <algorithm>
#include <cmath>
#include <string_view>

template <typename Tester>
bool SetStudiedTolerance(Tester& test, std::string_view op, std::string_view dtype, [[maybe_unused]] double k = 0) {
"""
_RMS_PREAMBLE = """
// The limit on the norm of actual - expected over the norm of expected, for outputs of 256 elements or more.
// It is negative where there is none.
inline double StudiedRmsLimit([[maybe_unused]] std::string_view op, [[maybe_unused]] std::string_view dtype) {
"""
_MIN_FLOAT32, _MAX_FLOAT32 = 1.5e-45, 3e38  # the API takes floats


def _format_string_literal(text: str) -> str:
    """Return `text` as a C++ string literal, with octal escapes for all but ASCII letters and digits."""
    return (
        '"'
        + "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\{byte:03o}" for byte in text.encode())
        + '"'
    )


def _format_power_law(power_law: PowerLaw) -> str:
    """Return a C++ float expression in `n` for `power_law`, with a nonzero scale clamped to the float32 range."""
    scale = float(power_law.scale and min(max(power_law.scale, _MIN_FLOAT32), _MAX_FLOAT32))
    return (
        f"static_cast<float>({scale!r} * std::pow(n, {power_law.exponent!r}))" if power_law.exponent else f"{scale!r}f"
    )


def _format_uncovered_condition(series: ToleranceSeries) -> str:
    """Return a C++ condition that is true for a reduction length `k` that `series` does not cover."""
    is_short = f" || (k > 0 && k < {series.shortest_length})" if series.shortest_length > 1 else ""
    return f"k > {series.max_length}{is_short}"


def _format_match_condition(series: ToleranceSeries) -> str:
    """Return a C++ condition that is true for the `op` and `dtype` of `series`."""
    return f"op == {_format_string_literal(series.op)} && dtype == {_format_string_literal(series.dtype)}"


def _format_rms_branch(series: ToleranceSeries) -> str:
    """Return the C++ statement that returns the RMS limit of `series`; empty if it has none."""
    rms = series.loosest_tolerance.rms
    return "" if rms is None else f"  if ({_format_match_condition(series)}) return {rms!r};\n"


def _format_branch(series: ToleranceSeries) -> str:
    """Return the C++ `if` block that sets the tolerance for the op and dtype of `series`."""
    lines = [
        f"// {series.format_comment()}",
        f"if ({_format_match_condition(series)}) {{",
    ]
    if series.is_reduction:
        lines.append(f"  if ({_format_uncovered_condition(series)}) return false;")
    if any(term.exponent for term in series.power_laws):
        lines.append(f"  const double n = k > 0 ? std::max(k, {series.min_length}.0) : {series.max_length}.0;")
    lines += [
        f"  test.SetOutputTolerance({', '.join(map(_format_power_law, series.power_laws))});",
        "  return true;",
        "}",
    ]
    return "".join(f"  {line}\n" for line in lines)


def render_cpp_header(all_series: Sequence[ToleranceSeries]) -> RenderedExport:
    """Return a C++ header whose `SetStudiedTolerance` applies the tolerances of `all_series`.

    Integer dtypes are omitted, as are series whose tolerance would accept an all-zero output.
    """
    export = RenderedExport(_HEADER_PREAMBLE)
    for series in all_series:
        if "float" not in series.dtype:
            export.omitted[series.key] = INTEGER_DTYPE_REASON
        elif series.accepts_zeros(series.evaluate_power_laws):
            export.omitted[series.key] = ZEROS_PASS_REASON
        else:
            export.text += _format_branch(series)
            export.rules[series.key] = series.evaluate_power_laws
    rms_branches = "".join(_format_rms_branch(series) for series in all_series if series.key in export.rules)
    export.text += f"  return false;\n}}\n{_RMS_PREAMBLE}{rms_branches}  return -1;\n}}\n"
    if rms_branches:
        export.has_rms_limits = True
        export.notes.append("OpTester has no RMS limit. To apply it, call StudiedRmsLimit in a custom output verifier.")
    return export
