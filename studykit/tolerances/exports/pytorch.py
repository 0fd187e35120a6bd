"""A module of decorators for PyTorch's OpInfo tests."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from ..suite_defaults import Suite, get_default_tolerance
from ..tolerance import Tolerance, merge_tolerances
from .pytorch_names import OPINFO_NAMES
from .series import ZEROS_PASS_REASON, RenderedExport, ToleranceSeries

_TORCH_DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8")
_DEFAULT_IS_LOOSER_REASON = "PyTorch takes the larger of an override and its own default, which is the larger here"
_MODULE_TEMPLATE = '''\
"""Written by studykit: a decorator for each OpInfo. PyTorch's defaults stand where they are looser."""

import torch
from torch.testing._internal.common_device_type import tol, toleranceOverride


def by_name(entries):
    """Key each entry by each of its OpInfo names, and by the last part of that name."""
    return {{key: entry for names, entry in entries.items() for name in names for key in (name, name.split(".")[-1])}}


# For the longest sums that were measured.
OVERRIDES = by_name({{
{overrides}}})

# By op and type: (a, p) and (r, q) for atol = a * k**p and rtol = r * k**q, the k from which they grow, and the
# shortest and the longest k that they cover.
LAWS = by_name({{
{laws}}})

# By op and type: the limit on the norm of actual - expected over the norm of expected.
RMS = by_name({{
{rms_limits}}})


def override(op, k):
    """The decorator for a test whose sums have k terms."""
    if op not in LAWS:
        return OVERRIDES[op]
    limits = {{}}
    for dtype, ((a, p), (r, q), first, shortest, longest) in LAWS[op].items():
        if not shortest <= k <= longest:
            raise ValueError(f"{{op}} in {{dtype}} was measured only for k from {{shortest}} to {{longest}}")
        limits[dtype] = tol(atol=a * max(k, first) ** p, rtol=r * max(k, first) ** q)
    return toleranceOverride(limits)


def assert_rms(actual, expected, op):
    """Assert that the relative RMS error is within its limit. A tensor of under 256 elements is too small to tell."""
    limit = RMS[op][actual.dtype]
    expected = expected.to(actual.device, actual.dtype).double()
    is_finite = expected.isfinite()
    error, norm = (actual.double() - expected)[is_finite].norm(), expected[is_finite].norm()
    if is_finite.sum() >= 256 and not error <= limit * norm:
        raise AssertionError(f"{{op}}: the relative RMS error is {{error / norm:.3g}}, where {{limit}} is allowed")
'''


def _get_pytorch_default(series: ToleranceSeries) -> Tolerance:
    """Return PyTorch's default tolerance for the dtype of `series`; zero if it has none."""
    return get_default_tolerance(Suite.PYTORCH, series.op, series.dtype) or Tolerance(0, 0)


def _get_effective_tolerance(series: ToleranceSeries, reduction_length: int) -> Tolerance:
    """Return the module's tolerance at `reduction_length`: per term, the larger of `series` and PyTorch's default."""
    tolerance = merge_tolerances([series.evaluate_power_laws(reduction_length), _get_pytorch_default(series)])
    return replace(tolerance, rms=series.loosest_tolerance.rms)


def _find_omission_reason(series: ToleranceSeries) -> str | None:
    """Return why `series` gets no decorator, or None if it gets one."""
    default, tolerance = _get_pytorch_default(series), series.loosest_tolerance
    if series.op not in OPINFO_NAMES:
        return "PyTorch's tests have no such op"
    if series.dtype not in _TORCH_DTYPES:
        return "PyTorch's tests have no such type"
    if tolerance.atol <= default.atol and tolerance.rtol <= default.rtol:
        return _DEFAULT_IS_LOOSER_REASON
    return ZEROS_PASS_REASON if series.accepts_zeros(series.evaluate_power_laws) else None


def _format_entry(series: ToleranceSeries, value: str) -> str:
    """Return the line of a dictionary that gives `value` for the dtype of `series`."""
    return f"        torch.{series.dtype}: {value},  # {series.format_comment()}\n"


def _format_entries(entries_by_op: Mapping[str, str], constructor: str = "dict") -> str:
    """Return the argument of `by_name` with the lines in `entries_by_op`, each op's wrapped in `constructor`."""
    return "".join(
        f"    {OPINFO_NAMES[op]!r}: {constructor}({{\n{body}    }}),\n" for op, body in entries_by_op.items()
    )


def render_pytorch_module(all_series: Sequence[ToleranceSeries]) -> RenderedExport:
    """Return a Python module with a `toleranceOverride` decorator and RMS limits for each op of `all_series`.

    A series gets no decorator for the reasons of `_find_omission_reason`.
    """
    export = RenderedExport("", has_rms_limits=True)
    overrides = {series.op: "" for series in all_series if series.op in OPINFO_NAMES}
    power_laws, rms_limits = defaultdict[str, str](str), defaultdict[str, str](str)
    for series in all_series:
        tolerance = series.loosest_tolerance
        if series.op in overrides and series.dtype in _TORCH_DTYPES and tolerance.rms is not None:
            rms_limits[series.op] += _format_entry(series, repr(tolerance.rms))
        if reason := _find_omission_reason(series):
            export.omitted[series.key] = reason
            continue
        export.rules[series.key] = partial(_get_effective_tolerance, series)
        if series.is_reduction:
            terms = [(term.scale, term.exponent) for term in series.power_laws]
            lengths = series.min_length, series.shortest_length, series.max_length
            power_laws[series.op] += _format_entry(series, repr((*terms, *lengths)))
        if any(tolerance.accepts_zeros(step.typical_max_abs) for step in series.steps):
            export.notes.append(
                f"{series.op} {series.dtype} is only in override(op, k): zeros would pass in short sums."
            )
        else:
            overrides[series.op] += _format_entry(series, f"tol(atol={tolerance.atol!r}, rtol={tolerance.rtol!r})")
    if rms_limits:
        export.notes.append("A decorator has no RMS limit. To apply it, call the module's assert_rms in the test.")
    export.text = _MODULE_TEMPLATE.format(
        overrides=_format_entries(overrides, "toleranceOverride"),
        laws=_format_entries(power_laws),
        rms_limits=_format_entries(rms_limits),
    )
    return export
