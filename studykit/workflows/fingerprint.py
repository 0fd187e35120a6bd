"""Infer a provider's arithmetic model from probes, and compare it with the declared one."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from ..case import Case
from ..errors import InputError
from ..execution.progress import make_progress_bar
from ..execution.runner import Runner
from ..file_writer import expand_user_path
from ..formats import Array, parse_dtype
from ..generators.probes import OPERAND_RANGE_PROBE_NAME, PROBE_FAMILIES, ROW_COUNT, ProbeSet
from ..identify import Fingerprint, identify_fingerprint, probe_io
from ..ops import get_op
from ..providers import Outcome, Provider, make_providers, split_provider_list
from ..results.extra_columns import FingerprintDetails
from ..results.kind import ResultKind
from ..results.record import Record
from ..verdict import CaseJudge
from .facades.results import Results

DEFAULT_OPS = ("MatMul", "Conv", "ReduceSum", "Softmax", "LayerNormalization")
_PROBED_DTYPES = ("float32", "float16", "bfloat16")
Names = str | Sequence[str] | None


def fingerprint(
    provider: Any = None,
    ops: Names = None,
    dtypes: Names = None,
    *,
    precision: str | None = None,
    recorded: str | PathLike[str] | None = None,
) -> Results:
    """Infer each op's formats, rounding, summation order and matrix unit, and verify them on new inputs.

    Args:
        provider: The providers to probe. By default `cpu`, or `recorded` when `recorded` is given.
        ops: The ops to probe, or "all". By default `DEFAULT_OPS`, or those that `recorded` holds.
        dtypes: The dtypes to probe. By default float32, or those that `recorded` holds.
        precision: The format that the provider is declared to compute in.
        recorded: A directory that `save_probes` wrote, with a device's outputs added.

    Returns:
        Results with a row for each provider, op and dtype. A row's verdict is that of the verification case
        under the declared arithmetic model.

    Raises:
        InputError: If an op or a dtype has no probes, or `recorded` does not go with the provider.
    """
    directory = expand_user_path(recorded) if recorded else None
    providers = make_providers(provider or ("recorded" if directory else "cpu"), precision)
    if any(current_provider.returns_stored_outputs for current_provider in providers) != bool(directory):
        raise InputError("a directory of probes with their outputs goes with the provider recorded, and only with it")
    probe_sets = (
        _select_recorded_probe_sets(directory, ops, dtypes)
        if directory
        else _make_probe_sets(ops or DEFAULT_OPS, dtypes or "float32")
    )
    records = []
    with make_progress_bar(len(probe_sets) * len(providers), "op") as progress_bar, Runner(providers) as runner:
        for current_provider in runner.providers:
            for probes in probe_sets:
                records.append(_fingerprint_op(runner, current_provider, probes, directory))
                progress_bar.update()
    return Results.from_records(
        ResultKind.FINGERPRINT,
        records,
        lambda _: (probes.build_dense_probe("fresh") for probes in probe_sets),
        (),
        providers,
    )


def save_probes(folder: str | PathLike[str], ops: Names = None, dtypes: Names = None) -> int:
    """Write a fingerprint's probes as case directories, to run on a device elsewhere.

    Args:
        folder: The directory to write.
        ops: The ops to probe, or "all". By default `DEFAULT_OPS`.
        dtypes: The dtypes to probe. By default float32.

    Returns:
        The number of probes written.

    Raises:
        InputError: If an op or a dtype has no probes.
    """
    return probe_io.write_probes(_make_probe_sets(ops or DEFAULT_OPS, dtypes or "float32"), expand_user_path(folder))


def _make_probe_sets(ops: str | Sequence[str], dtypes: str | Sequence[str]) -> list[ProbeSet]:
    """Return the probes for each combination of `ops` and `dtypes`; raise `InputError` if one has none."""

    def to_name_list(names: str | Sequence[str]) -> list[str]:
        """Return `names` as a list, splitting it if it is a comma-separated string."""
        return split_provider_list(names) if isinstance(names, str) else list(names)

    has_all_ops = "all" in (name.lower() for name in to_name_list(ops))
    names = list(PROBE_FAMILIES) if has_all_ops else [get_op(name).name for name in to_name_list(ops)]
    for name in names:
        if name not in PROBE_FAMILIES:
            raise InputError(f"{name} has no probes; these do: {', '.join(PROBE_FAMILIES)}")
    numpy_dtypes = [parse_dtype(name) for name in to_name_list(dtypes)]
    for dtype in numpy_dtypes:
        if dtype.name not in _PROBED_DTYPES:
            raise InputError(f"{dtype.name} has no probes; these types do: {', '.join(_PROBED_DTYPES)}")
    if not names or not numpy_dtypes:
        raise InputError("name at least one op and one type")
    return list(dict.fromkeys(ProbeSet(name, dtype) for name in names for dtype in numpy_dtypes))


def _select_recorded_probe_sets(directory: Path, ops: Names, dtypes: Names) -> list[ProbeSet]:
    """Return the probe sets stored in `directory` if neither `ops` nor `dtypes` is given.

    Otherwise return one for each combination of `ops` and `dtypes`, where the missing one is taken from the stored
    sets.
    """
    stored_probe_sets = probe_io.find_saved_probe_sets(directory)
    if not (ops or dtypes):
        return stored_probe_sets
    return _make_probe_sets(
        ops or [probes.op for probes in stored_probe_sets],
        dtypes or [probes.dtype.name for probes in stored_probe_sets],
    )


def _fingerprint_op(runner: Runner, provider: Provider, probes: ProbeSet, directory: Path | None) -> Record:
    """Run `probes` on `provider`, infer its arithmetic model, and return a record with that model as details.

    The record is that of the verification case, a dense input on which the inferred model is tested. If `directory` is
    not None, the outputs are read from it. If the verification case gives no single output of the right shape and
    dtype, no probe runs and the model is empty. Among matrix units that fit equally, the declared one is preferred.
    """

    def attach_recorded_outputs(case: Case) -> Case:
        """Return `case` with its outputs from `directory` attached, or unchanged if there is no directory."""
        return probe_io.attach_saved_outputs(case, directory) if directory else case

    def run_case(case: Case) -> Outcome:
        """Run `case` on the provider and return its outcome."""
        return runner.submit_call(provider, provider.run, case).result()

    def run_probe(case: Case) -> Array | None:
        """Return the single output of the probe `case`; None if it is missing or has the wrong dtype or shape."""
        if directory and case.name.endswith(OPERAND_RANGE_PROBE_NAME) and not (directory / case.name).exists():
            return None
        outcome = run_case(attach_recorded_outputs(case))
        output = outcome.outputs[0] if outcome.succeeded and len(outcome.outputs) == 1 else None
        if output is None or output.dtype != probes.dtype:
            return None
        shape = expected.shape if case.op == probes.op else (ROW_COUNT, 1)
        return output if output.shape == shape else None

    verification_case = attach_recorded_outputs(probes.build_dense_probe("fresh"))
    judge, outcome = CaseJudge(verification_case), run_case(verification_case)
    (record,) = runner.build_records(judge, {provider: outcome})
    expected = judge.get_oracle(provider.arithmetic_model).baseline_bounds[0]
    is_usable = outcome.succeeded and len(outcome.outputs) == 1 and expected.matches_shape_and_dtype(outcome.outputs[0])
    inferred = (
        identify_fingerprint(probes, run_probe, verification_case, outcome.outputs[0]) if is_usable else Fingerprint()
    )
    declared_units = provider.arithmetic_model.matrix_units
    # Prefer the declared matrix unit if the probes do not contradict it.
    if inferred.unit and len(declared_units) == 1 and declared_units[0] in inferred.alike:
        other_units = tuple(unit for unit in (inferred.unit, *inferred.alike) if unit != declared_units[0])
        inferred = replace(inferred, unit=declared_units[0], alike=other_units)
    return replace(record, details=(FingerprintDetails(**vars(inferred)),))
