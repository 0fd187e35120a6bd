"""The measurement pipeline: run cases on providers, judge the outputs, and build records."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any, Self

import numpy as np

from ..case import Case
from ..diagnosis.explanation import MissingReference
from ..errors import InputError
from ..formats import Array, are_tensors_equal
from ..providers import OptimizerAttribution, Outcome, Platform, Provider, ProviderUnavailableError, make_provider
from ..providers.spec import make_public_label
from ..results.cross_provider_distance import compare_unjudged_outputs
from ..results.large import build_tiled_record, measure_tile
from ..results.record import Details, EmulationSample, Record, Unjudged
from ..results.record_builder import build_record
from ..ulp import ulp_error
from ..verdict import CaseJudge, Judgement
from ..verdicts import FLAGGED, Verdict
from .emulation_samples import EvidenceSampler

CompletedKeys = Collection[tuple[int, str]]  # the (digest, provider label) of each record that already exists
DetailsCallback = Callable[[CaseJudge, Provider, Outcome], tuple[Details, ...]]  # what a source adds to a record
ProgressCallback = Callable[[int], object]  # receives the number of newly judged cases
MeasuredRows = list[Record | EmulationSample]
_MAX_PENDING_CHUNKS = 16
_MAX_CHUNK_CASES = 128
_MAX_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class _FlaggedBatchCase:
    """A case that was flagged in a batch. Other cases in the batch may be the cause, so it is rerun alone."""

    record_index: int
    provider: Provider
    case: Case
    outcome: Outcome


@dataclass(frozen=True)
class _JudgedChunk:
    """The rows of a judged chunk, with the pending reruns of its flagged batched cases."""

    rows: MeasuredRows
    flagged_cases: list[_FlaggedBatchCase]
    reruns: list[Future[Outcome]]  # one for each flagged case


def split_into_chunks(cases: Iterable[Case]) -> Iterator[list[Case]]:
    """Yield lists of consecutive `cases` of one op: the unit of batching, of storage and of a cluster's work.

    A chunk also ends once it reaches `_MAX_CHUNK_CASES` cases or `_MAX_CHUNK_ELEMENTS` elements.
    """
    chunk: list[Case] = []
    element_count = 0
    for case in cases:
        if chunk and case.op != chunk[0].op:
            yield chunk
            chunk, element_count = [], 0
        chunk.append(case)
        element_count += case.size
        if len(chunk) >= _MAX_CHUNK_CASES or element_count >= _MAX_CHUNK_ELEMENTS:
            yield chunk
            chunk, element_count = [], 0
    if chunk:
        yield chunk


def create_labelled_providers(provider_specs: Sequence[Any]) -> list[Provider]:
    """Return a provider for each of `provider_specs`, with a numeric suffix on each duplicate label.

    Two functions may have the same name. A `Provider` instance is reused, so its label may be changed in place.
    """
    providers = [spec if isinstance(spec, Provider) else make_provider(spec) for spec in provider_specs]
    for provider in providers:
        duplicates = [other for other in providers if other.label == provider.label][1:]
        for suffix_number, duplicate in enumerate(duplicates, 2):
            duplicate.label += f"_{suffix_number}"
    return providers


class Runner:
    """Runs cases on providers, each of which has a thread that waits on its worker while the caller judges."""

    def __init__(
        self, provider_specs: Sequence[Any], allow_unavailable: bool = False, wait_on_enter: bool = True
    ) -> None:
        """Create the providers in `provider_specs`, and start them in the background.

        With `allow_unavailable`, those that cannot run here are listed in `unavailable_providers` instead of raising.
        Without `wait_on_enter`, entering the runner does not wait for them to start; `wait_until_ready` does.
        """
        providers = create_labelled_providers(provider_specs)
        self.providers = providers
        self.allow_unavailable = allow_unavailable
        self.wait_on_enter = wait_on_enter
        for provider in providers:
            provider.is_optional = allow_unavailable
        self.unavailable_providers: dict[str, str] = {}
        self._executors = {provider: ThreadPoolExecutor(1) for provider in providers}
        self._startup_futures = {provider: self.submit_call(provider, provider.start) for provider in providers}

    def __enter__(self) -> Self:
        """Wait for the providers to start if `wait_on_enter` is set, closing them if that fails."""
        try:
            if self.wait_on_enter:
                self.wait_until_ready()
        except BaseException:
            self.close()
            raise
        return self

    def wait_until_ready(self) -> None:
        """Wait until every provider has started, and raise `ProviderUnavailableError` if one cannot.

        With `allow_unavailable`, such a provider is instead moved from `providers` to `unavailable_providers`.
        """
        if self._startup_futures:
            ulp_error(np.float32(0), 0.0)  # numba's first call is slow, so overlap it with provider startup
        while self._startup_futures:
            provider = next(iter(self._startup_futures))
            try:
                self._startup_futures.pop(provider).result()
            except ProviderUnavailableError as error:
                if not self.allow_unavailable:
                    raise
                self.unavailable_providers[provider.label] = make_public_label(str(error))
                self.providers.remove(provider)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop every worker now, even in the middle of a case."""
        for provider, executor in self._executors.items():
            executor.shutdown(wait=False, cancel_futures=True)
            provider.close()

    def get_platforms(self) -> dict[str, set[Platform]]:
        """Return the set of platforms of each provider, by label, identifying its build first if necessary.

        Each set has one element here; on a cluster it may have several.
        """
        unidentified_providers = [provider for provider in self.providers if not provider.build]
        futures = [self.submit_call(provider, provider.identify_build) for provider in unidentified_providers]
        for future in futures:
            future.result()
        return {provider.label: {provider.platform} for provider in self.providers}

    def submit_call(self, provider: Provider, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Queue `function(*args)` on the thread of `provider`, and return its future."""
        return self._executors[provider].submit(function, *args)

    def map_tasks(self, function: Callable[[Provider, Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
        """Yield `function(provider, task)` for each of `tasks` in order, round-robin over the identical providers."""
        futures = [
            self.submit_call(provider, function, provider, task) for provider, task in zip(cycle(self.providers), tasks)
        ]
        return (future.result() for future in futures)

    def run_labelled_tasks(
        self, function: Callable[[Provider, Any], Any], tasks: Sequence[tuple[str, Any]]
    ) -> Iterator[Any]:
        """Yield `function(provider, task)` in order for each (provider label, task) pair in `tasks`."""
        providers_by_label = {provider.label: provider for provider in self.providers}
        futures = [
            self.submit_call(providers_by_label[label], function, providers_by_label[label], task)
            for label, task in tasks
        ]
        return (future.result() for future in futures)

    def measure_cases(
        self,
        cases: Iterable[Case],
        completed: CompletedKeys = (),
        get_details: DetailsCallback | None = None,
        report_progress: ProgressCallback = bool,
    ) -> Iterator[MeasuredRows]:
        """Run and judge `cases` on every provider, and yield the rows of each chunk. Providers run ahead of the judge.

        The (digest, label) pairs in `completed` are skipped. `get_details` adds details to each record, and
        `report_progress` is called with 1 after each case. A case flagged in a batch is rerun alone before its chunk is
        yielded.
        """
        pending_chunks: deque[tuple[list[Case], list[tuple[Provider, list[Case], Future[list[Outcome]]]]]] = deque()
        unconfirmed_chunks: deque[_JudgedChunk] = deque()
        for chunk in split_into_chunks(cases):
            self.wait_until_ready()
            runs = []
            for provider in self.providers:
                pending_cases = [
                    case for case in chunk if not completed or (case.digest, provider.label) not in completed
                ]
                runs.append((provider, pending_cases, self.submit_call(provider, provider.run_cases, pending_cases)))
            pending_chunks.append((chunk, runs))
            # Providers and the judge are slow on different ops, so let the providers get well ahead.
            while len(pending_chunks) > 1 and (
                len(pending_chunks) > _MAX_PENDING_CHUNKS
                or sum(case.size for cases, _ in pending_chunks for case in cases)
                > _MAX_PENDING_CHUNKS * _MAX_CHUNK_ELEMENTS // 4
            ):
                unconfirmed_chunks.append(self._judge_chunk(*pending_chunks.popleft(), get_details, report_progress))
                yield from self._pop_confirmed_chunks(unconfirmed_chunks, get_details, _MAX_PENDING_CHUNKS)
        while pending_chunks:
            unconfirmed_chunks.append(self._judge_chunk(*pending_chunks.popleft(), get_details, report_progress))
            yield from self._pop_confirmed_chunks(unconfirmed_chunks, get_details, _MAX_PENDING_CHUNKS)
        yield from self._pop_confirmed_chunks(unconfirmed_chunks, get_details, 0)

    def _judge_chunk(
        self,
        chunk: list[Case],
        runs: list[tuple[Provider, list[Case], Future[list[Outcome]]]],
        get_details: DetailsCallback | None,
        report_progress: ProgressCallback,
    ) -> _JudgedChunk:
        """Wait for the `runs` of `chunk` and judge them; start an unbatched rerun of each flagged batched case.

        The rows include emulation samples for cases with `collect_evidence`. `report_progress` receives 1 per case.
        """
        outcomes = {
            provider: dict(zip(pending_cases, future.result(), strict=True)) for provider, pending_cases, future in runs
        }
        rows: MeasuredRows = []
        flagged_cases = []
        for case in chunk:
            judge = CaseJudge(case)
            case_outcomes = {
                provider: outcomes_by_case.pop(case)
                for provider, outcomes_by_case in outcomes.items()
                if case in outcomes_by_case
            }
            for provider, outcome in case_outcomes.items():
                records = self._build_provider_records(judge, provider, case_outcomes, get_details)
                if outcome.is_batched and records[0].verdict in FLAGGED:  # a batched case has one record
                    flagged_cases.append(_FlaggedBatchCase(len(rows), provider, case, outcome))
                rows += records
            rows += _collect_evidence(judge, list(case_outcomes)) if case.options.collect_evidence else []
            report_progress(1)
        reruns = [
            self.submit_call(flagged_case.provider, flagged_case.provider.run, flagged_case.case)
            for flagged_case in flagged_cases
        ]
        return _JudgedChunk(rows, flagged_cases, reruns)

    def _pop_confirmed_chunks(
        self, chunks: deque[_JudgedChunk], get_details: DetailsCallback | None, max_pending: int
    ) -> Iterator[MeasuredRows]:
        """Pop the leading `chunks` whose reruns are done, waiting until at most `max_pending` remain; yield their rows.

        A rerun runs a case alone that was flagged in a batch. If it fails or gives different outputs, its record
        replaces the batch's.
        """
        while chunks and (len(chunks) > max_pending or all(future.done() for future in chunks[0].reruns)):
            chunk = chunks.popleft()
            for flagged_case, future in zip(chunk.flagged_cases, chunk.reruns, strict=True):
                rerun_outcome = future.result()
                if not rerun_outcome.succeeded:
                    message = f"{rerun_outcome.message} In a batch it gave a flagged result, which is therefore not confirmed."
                    rerun_outcome = replace(rerun_outcome, message=message)
                is_confirmed = rerun_outcome.succeeded and are_tensors_equal(
                    rerun_outcome.outputs, flagged_case.outcome.outputs
                )
                if not is_confirmed:
                    judge = CaseJudge(flagged_case.case)
                    (record,) = self.build_records(judge, {flagged_case.provider: rerun_outcome}, get_details)
                    chunk.rows[flagged_case.record_index] = record
            yield chunk.rows

    def build_records(
        self,
        judge: CaseJudge,
        outcomes: Mapping[Provider, Outcome],
        get_details: DetailsCallback | None = None,
        allow_invalid_graph: bool = False,
    ) -> list[Record]:
        """Judge each provider's outcome in `outcomes` for the case of `judge`, and return the records.

        An invalid graph raises InputError, unless `allow_invalid_graph` is true.
        """
        return [
            record
            for provider in outcomes
            for record in self._build_provider_records(judge, provider, outcomes, get_details, allow_invalid_graph)
        ]

    def _build_provider_records(
        self,
        judge: CaseJudge,
        provider: Provider,
        outcomes: Mapping[Provider, Outcome],
        get_details: DetailsCallback | None,
        allow_invalid_graph: bool = False,
    ) -> list[Record]:
        """Judge `outcomes[provider]` and return its records, with the details from `get_details`.

        A flagged record also names the responsible graph optimization, if any. Outputs without a reference are compared
        with saved outputs and the other `outcomes`. `allow_invalid_graph` is as in `judge_outcome`.
        """
        records = judge_outcome(judge, provider, outcomes[provider], allow_invalid_graph)
        is_flagged = any(record.verdict in FLAGGED for record in records)
        attribution = (
            self._find_responsible_optimizer(judge, provider)
            if is_flagged and provider.uses_graph_optimization(judge.case)
            else None
        )
        completed_records = []
        for record in records:
            with np.errstate(all="ignore"):
                details = get_details(judge, provider, outcomes[provider]) if get_details else ()
                if isinstance(record.explanation, MissingReference):
                    details += _compare_with_other_outputs(judge.case, record.explanation, provider, outcomes)
            record_attribution = attribution if record.verdict in FLAGGED else None
            completed_records.append(
                replace(record, details=(*record.details, *details), optimizer_attribution=record_attribution)
            )
        return completed_records

    def _find_responsible_optimizer(self, judge: CaseJudge, provider: Provider) -> OptimizerAttribution | None:
        """Return the graph optimization of `provider` that causes the case of `judge` to be flagged, or None."""

        def is_flagged(outputs: Sequence[Array]) -> bool:
            """Return True if the judge flags `outputs` under the provider's arithmetic model."""
            return judge.is_flagged(outputs, provider.get_arithmetic_model(judge.case))

        attribution: OptimizerAttribution | None = self.submit_call(
            provider, provider.find_faulty_optimizer, judge.case, is_flagged
        ).result()
        return attribution


def judge_outcome(
    judge: CaseJudge, provider: Provider, outcome: Outcome, allow_invalid_graph: bool = False
) -> list[Record]:
    """Judge `outcome` and return its record, or one record for each output of a user's multi-node graph.

    With `allow_invalid_graph`, a graph that the oracle finds invalid is `undecided` instead of raising. An unsuccessful
    `outcome` is not judged: its status becomes the verdict.
    """
    case, arithmetic_model = judge.case, provider.get_arithmetic_model(judge.case)
    oracle, common_judgement, is_tiled = None, None, False
    try:
        is_tiled = judge.is_tiled(arithmetic_model)
        oracle = None if is_tiled else judge.get_oracle(arithmetic_model)
    except InputError:
        if not allow_invalid_graph:
            raise
        common_judgement = Judgement(MissingReference(f"{case.op} as it is used here"))
    if not outcome.succeeded:
        common_judgement = Judgement(Unjudged(Verdict(outcome.status), outcome.message, outcome.stage))
    judgements: Mapping[Any, Judgement]
    observe_tile = partial(measure_tile, case)
    if case.dataset and len(case.nodes) > 1:
        judgements = (
            dict.fromkeys(case.outputs, common_judgement)
            if common_judgement
            else judge.judge_each_output(outcome.outputs, arithmetic_model, observe_tile)
        )
    else:
        judgements = {None: common_judgement or judge(outcome.outputs, arithmetic_model, observe_tile)}
    platform = provider.get_platform(case)
    with np.errstate(all="ignore"):
        records = [
            build_tiled_record(judge, platform, arithmetic_model, judgement, name)
            if is_tiled
            else build_record(judge, oracle, platform, arithmetic_model, judgement, outcome.outputs, name)
            for name, judgement in judgements.items()
        ]
    return [
        replace(
            record,
            has_evidence=case.options.collect_evidence,
            cpu_fallback_nodes=outcome.cpu_fallback_nodes,
            requested_precision=provider.requested_precision,
        )
        for record in records
    ]


def _compare_with_other_outputs(
    case: Case, missing_reference: MissingReference, provider: Provider, outcomes: Mapping[Provider, Outcome]
) -> tuple[Details, ...]:
    """Compare the outputs that have no reference with stored outputs and other providers'; return the details.

    Stored outputs are skipped for the provider `recorded`, which returns those same outputs. Other providers that
    failed or return stored outputs are ignored. The tuple is empty if nothing is compared.
    """
    other_outputs: dict[str | None, Sequence[Array]] = {}
    if not provider.returns_stored_outputs and (expected := case.recorded_outputs or case.read_saved_outputs()):
        other_outputs[None] = expected
    for other_provider, outcome in outcomes.items():
        if other_provider is not provider and outcome.succeeded and not other_provider.returns_stored_outputs:
            other_outputs[other_provider.label] = outcome.outputs
    comparison = compare_unjudged_outputs(
        case, missing_reference.affected_outputs or case.outputs, outcomes[provider].outputs, other_outputs
    )
    return (comparison,) if comparison else ()


def _collect_evidence(judge: CaseJudge, providers: Sequence[Provider]) -> list[EmulationSample]:
    """Return the error samples of emulations and faults on `judge.case`, for each precision of `providers`.

    Emulations use the default accuracy profile and any matrix unit, whatever the provider's. A precision whose oracle lacks a reference is
    skipped.
    """
    models_by_precision = {}
    provider_models = {provider.get_arithmetic_model(judge.case) for provider in providers}
    for provider_model in sorted(provider_models, key=repr):  # independent of the providers' order
        oracle = judge.get_metadata_judge().get_oracle(provider_model)
        if not oracle.missing_references:
            models_by_precision[oracle.internal_precision] = provider_model.apply_options(profile="default", unit="any")
    with np.errstate(all="ignore"):
        return [
            sample
            for arithmetic_model in models_by_precision.values()
            for sample in EvidenceSampler(judge, arithmetic_model).generate_samples()
        ]
