"""Judge a user's own cases."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..case import Case, compute_digest
from ..errors import InputError
from ..execution.progress import make_progress_bar
from ..execution.runner import MeasuredRows, Runner
from ..frontends.onnx.array_binding import ArraySource
from ..frontends.onnx.load_warnings import LoadWarnings
from ..frontends.onnx.test_data import UnreadableCase
from ..frontends.onnx.user_cases import CaseLocation, UserCaseSource, find_case_locations, load_single_model, to_list
from ..providers import Provider, make_providers
from ..providers.spec import shorten_paths
from ..results.kind import ResultKind
from ..results.record import CaseMetadata, Record, Unjudged
from ..tolerances.model_outputs import add_output_tolerances
from ..verdict import CaseJudge
from ..verdicts import Verdict
from .facades.results import Results
from .stored_outputs import StoredOutputCheck


def check(
    path: CaseLocation | Sequence[CaseLocation],
    inputs: ArraySource | Sequence[ArraySource] | None = None,
    outputs: ArraySource | Sequence[ArraySource] | None = None,
    *,
    provider: Any = None,
    precision: str | None = None,
    layers: bool = False,
    dtype: str | None = None,
    target: float | None = None,
    original: CaseLocation | None = None,
) -> Results:
    """Judge saved cases, or a model with its inputs.

    A directory's stored outputs are judged too: flagged ones get a `recorded` row, or a note if `provider` is
    given. Among several cases, one that cannot be read gets a `failed` row.

    Args:
        path: A saved case directory, a directory of those, a model file or a `ModelProto`; or a list of them.
        inputs: An .npz file or a dictionary of arrays, or a list with one .npy file, .pb file or array for each
            tensor. A longer list gives several input sets.
        outputs: Outputs to judge, in the same forms as `inputs`.
        provider: The providers to run. By default `cpu`, or `recorded` when `outputs` is given.
        precision: The format that the provider is declared to compute in.
        layers: Whether to judge each node on the activations that it receives.
        dtype: With `layers`, "float16" replays the nodes in float16.
        target: With `dtype`, the largest acceptable relative error of the outputs. The nodes to keep in float32
            are chosen to meet it.
        original: The model from which this one was converted.

    Returns:
        Results with a row for each output, input set and provider; with `layers`, also for each node.

    Raises:
        InputError: If the options are inconsistent, or the only case cannot be read.
    """
    input_sets, output_sets = to_list(inputs), to_list(outputs)
    providers = make_providers(provider or ("recorded" if output_sets else "cpu"), precision)
    has_recorded_provider = any(candidate.returns_stored_outputs for candidate in providers)
    if output_sets and not has_recorded_provider:
        providers += make_providers("recorded", precision)
    if dtype and not layers:
        raise InputError("--dtype replays a model's layers, so it needs --layers")
    if target is not None and not (dtype and 0 < target < math.inf):
        raise InputError("--target is a relative error above 0, such as 0.003, and needs --layers --dtype float16")
    if original is not None and dtype:
        raise InputError("--original goes with a model that is converted already; drop it, or --dtype")

    with Runner(providers, wait_on_enter=False) as runner:  # the workers start while the files are read
        case_locations = [
            location
            for case_path in to_list(path)
            for location in find_case_locations(case_path, bool(input_sets or output_sets))
        ]
        if not case_locations:
            raise InputError("name at least one model or directory")
        if original is not None and len(case_locations) > 1:
            raise InputError("--original goes with one model, and there are several")
        source = UserCaseSource(
            case_locations,
            input_sets,
            output_sets,
            has_recorded_provider,
            LoadWarnings(),
            None if original is None else load_single_model(original),
        )
        stored_outputs = StoredOutputCheck(precision, source.notes, adds_rows=not (provider or dtype))
        if layers:
            return _check_layers(runner, source, dtype, target, stored_outputs)
        records: MeasuredRows = []
        with make_progress_bar(None) as progress_bar:
            for case in source.read_cases():
                records += _check_case(
                    runner, case, source.has_multiple_locations, None if has_recorded_provider else stored_outputs
                )
                progress_bar.update()
    source.attaches_stored_outputs = stored_outputs.row_count > 0
    return Results.from_records(
        ResultKind.CHECK,
        add_output_tolerances(records),
        source.read_named_cases,
        source.notes.list_messages(),
        [*providers, *stored_outputs.list_providers()],
    )


def _check_case(
    runner: Runner, case: Case | UnreadableCase, has_several_cases: bool, stored_outputs: StoredOutputCheck | None
) -> MeasuredRows:
    """Run `case` on each provider of `runner` and return its records, with those from `stored_outputs` if given.

    An `UnreadableCase` gives a `failed` record per provider. Each case is measured alone, because the oracle may still
    reject its graph. That gives `failed` records if `has_several_cases` is true, and raises `InputError` otherwise.
    """
    runner.wait_until_ready()  # outside the `try`: a provider that cannot start is no fault of this case
    if isinstance(case, UnreadableCase):
        return [*_make_failed_records(case, runner.providers)]
    try:
        runs = {provider: runner.submit_call(provider, provider.run, case) for provider in runner.providers}
        judge = CaseJudge(case)
        records = runner.build_records(judge, {provider: run.result() for provider, run in runs.items()})
        if stored_outputs:
            records += stored_outputs.check_case(judge, runner.providers[0].get_arithmetic_model(case))
        return [*records]
    except InputError as error:
        if not has_several_cases:
            raise
        return [*_make_failed_records(UnreadableCase(case.name, str(error)), runner.providers)]


def _make_failed_records(unreadable_case: UnreadableCase, providers: Sequence[Provider]) -> list[Record]:
    """Return a `failed` record of `unreadable_case` for each of `providers`."""
    metadata = CaseMetadata(unreadable_case.name, "", "", Case.domain, compute_digest(repr(unreadable_case)))
    explanation = Unjudged(Verdict.FAILED, shorten_paths(unreadable_case.message))
    return [Record(metadata, provider.platform, provider.arithmetic_model, explanation) for provider in providers]


def _check_layers(
    runner: Runner, source: UserCaseSource, dtype: str | None, target: float | None, stored_outputs: StoredOutputCheck
) -> Results:
    """Judge each node of the models in `source` on the providers of `runner`, and return the layer results.

    `dtype` and `target` are as for `check`. `stored_outputs` judges the outputs that are stored with the cases. An
    unreadable case gets `failed` records. `source.attaches_stored_outputs` is set to whether stored outputs added rows.
    """
    from .layers import LayerCheck

    layer_check, records = LayerCheck(runner, dtype, target), []
    for case in source.read_cases():
        runner.wait_until_ready()
        if isinstance(case, UnreadableCase):
            records += _make_failed_records(case, runner.providers)
            continue
        records += layer_check.check_model(case)
        with suppress(InputError):  # the layers of a graph that the oracle refuses as a whole are still reported
            records += stored_outputs.check_case(CaseJudge(case), stored_outputs.provider.arithmetic_model)
    source.attaches_stored_outputs = stored_outputs.row_count > 0
    return layer_check.build_results(records, source.read_valid_cases, source.notes.list_messages())
