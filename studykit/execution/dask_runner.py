"""A runner that distributes its work over an existing Dask cluster.

Each Dask worker keeps ordinary `Runner`s, whose providers run in subprocesses as they do locally. Cases and
rows are transferred through Dask, so the hosts need no shared disk.
"""

import contextlib
import queue
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from ..case import Case
from ..errors import InputError, summarize_error
from ..providers import Platform, Provider, ProviderUnavailableError
from ..results.judge_version import compute_judge_version
from .runner import CompletedKeys, MeasuredRows, ProgressCallback, Runner, create_labelled_providers, split_into_chunks

_POOL_ATTRIBUTE = "studykit_runners"


def _get_runner_pool(worker: Any, run_id: str) -> dict[str, Any]:
    """Return the pool of the run `run_id` on the Dask `worker`: all its runners, and a queue of the idle ones.

    It is created if absent.
    """
    return dict(
        worker.__dict__.setdefault(_POOL_ATTRIBUTE, {}).setdefault(run_id, {"all": [], "idle": queue.SimpleQueue()})
    )


@contextlib.contextmanager
def _borrow_runner(run_id: str, provider_specs: Sequence[Any]) -> Iterator[Runner]:
    """Yield an idle runner from this Dask worker's pool, creating one for `provider_specs` if there is none."""
    from distributed import get_worker

    pool = _get_runner_pool(get_worker(), run_id)
    try:
        runner = pool["idle"].get_nowait()
    except queue.Empty:
        pool["all"].append(runner := Runner(provider_specs, allow_unavailable=True))
        runner.wait_until_ready()
    try:
        yield runner
    finally:
        pool["idle"].put(runner)


def _inspect_worker(run_id: str, provider_specs: Sequence[Any]) -> tuple[str, dict[str, Any], dict[str, str]]:
    """Return this worker's judge version, its providers' platforms, and why any provider is unavailable."""
    with _borrow_runner(run_id, provider_specs) as runner:
        return compute_judge_version(), runner.get_platforms(), runner.unavailable_providers


def _measure_on_worker(
    run_id: str, provider_specs: Sequence[Any], cases: "_Opaque", completed: "_Opaque"
) -> MeasuredRows:
    """Measure `cases` on this Dask worker, skipping the (digest, label) pairs in `completed`; return the rows."""
    with _borrow_runner(run_id, provider_specs) as runner:
        return [row for rows in runner.measure_cases(cases.content, completed.content) for row in rows]


def _apply_on_worker(
    run_id: str, provider_specs: Sequence[Any], function: Callable[[Provider, Any], Any], label: str, task: "_Opaque"
) -> Any:
    """Return `function(provider, task)` for the provider `label` on this Dask worker."""
    with _borrow_runner(run_id, provider_specs) as runner:
        return next(runner.run_labelled_tasks(function, [(label, task.content)]))


def _close_runner_pool(run_id: str, dask_worker: Any) -> None:
    """Close all runners of the run `run_id` on `dask_worker`, and delete its pool."""
    for runner in _get_runner_pool(dask_worker, run_id)["all"]:
        runner.close()
    del dask_worker.__dict__[_POOL_ATTRIBUTE][run_id]


class DaskRunner:
    """Runs cases on a Dask cluster, with the methods of `Runner` that studies and exhaustive runs use."""

    def __init__(self, provider_specs: Sequence[Any], scheduler: Any, allow_unavailable: bool = False) -> None:
        """Connect to `scheduler`, an address or a Dask client, to run the providers in `provider_specs`.

        With `allow_unavailable`, providers that no worker can run are skipped instead of raising. Raise `InputError` if
        Dask is not installed or `scheduler` is unreachable.
        """
        try:
            import distributed
        except ImportError:
            raise InputError("a cluster needs Dask: pip install 'dask[distributed]'") from None
        self._finished_futures: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._provider_specs = list(provider_specs)
        self._allow_unavailable = allow_unavailable
        self._labels = [provider.label for provider in create_labelled_providers(provider_specs)]
        self._owns_client = not isinstance(scheduler, distributed.Client)
        try:
            self._client = (
                distributed.Client(scheduler, timeout=10, set_as_default=False) if self._owns_client else scheduler
            )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach the Dask scheduler {scheduler}: {summarize_error(error)}") from None
        self._run_id, self._pending = uuid.uuid4().hex, dict[Any, Any]()
        self._workers_by_provider: dict[str, set[str]] = {}  # the workers that have each provider
        self._platforms: dict[str, set[Platform]] = {}
        self.unavailable_providers: dict[str, str] = {}

    def __enter__(self) -> Self:
        """Discover which workers can run each provider, and clean up if that fails."""
        try:
            self._discover_providers()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _discover_providers(self) -> None:
        """Record which workers can run each provider, with their platforms and the `unavailable_providers`.

        Raise `InputError` if there is no worker, or studykit versions or provider releases differ. Raise
        `ProviderUnavailableError` if no provider is available, or if any is not and `allow_unavailable` is false.
        """
        workers = list(self._client.nthreads())
        if not workers:
            raise InputError("the Dask cluster has no workers")
        futures = [
            self._client.submit(
                _inspect_worker, self._run_id, self._provider_specs, workers=[worker_address], pure=False
            )
            for worker_address in workers
        ]
        for worker, (version, platforms, unavailable) in zip(workers, self._client.gather(futures), strict=True):
            if version != compute_judge_version():
                raise InputError(f"the Dask worker {worker} has another version of studykit")
            self.unavailable_providers |= unavailable
            for label, worker_platforms in platforms.items():
                self._workers_by_provider.setdefault(label, set()).add(worker)
                self._platforms.setdefault(label, set()).update(worker_platforms)
        self.unavailable_providers = {
            label: reason
            for label, reason in self.unavailable_providers.items()
            if label not in self._workers_by_provider
        }
        for label, platforms in self._platforms.items():
            if len(releases := {platform.release for platform in platforms}) > 1:
                raise InputError(f"the workers have different releases of {label}: {' and '.join(sorted(releases))}")
        if (self.unavailable_providers and not self._allow_unavailable) or not self._workers_by_provider:
            raise ProviderUnavailableError(
                f"no Dask worker can run it: {next(iter(self.unavailable_providers.values()))}"
            )

    def __exit__(self, *_: object) -> None:
        """Cancel pending jobs, close the workers' runners, and close the client if this object created it."""
        with contextlib.suppress(Exception):  # the cluster may be what went wrong
            self._client.cancel(list(self._pending))
            self._client.run(_close_runner_pool, self._run_id, on_error="ignore")
        if self._owns_client:
            self._client.close()

    def get_platforms(self) -> dict[str, set[Platform]]:
        """Return the set of platforms of each available provider, by label."""
        return self._platforms

    def _run_jobs(self, jobs: Iterable[tuple[Any, set[str], tuple[Any, ...]]]) -> Iterator[tuple[Any, Any]]:
        """Submit (tag, workers, call) `jobs`, and yield (tag, result) as each finishes.

        At most two jobs per thread are pending at a time. Dask reruns the jobs of a worker that dies.
        """
        max_pending = 2 * sum(self._client.nthreads().values())
        for tag, workers, (function, *args) in jobs:
            future = self._client.submit(
                function, self._run_id, self._provider_specs, *args, workers=sorted(workers), pure=False
            )
            self._pending[future] = tag, workers
            future.add_done_callback(self._finished_futures.put)
            while len(self._pending) >= max_pending:
                yield from self._wait_for_result()
        while self._pending:
            yield from self._wait_for_result()

    def _wait_for_result(self) -> Iterator[tuple[Any, Any]]:
        """Yield the (tag, result) of the next job to finish, or nothing after 5 seconds.

        Raise InputError if a pending job has no live worker left. A failed job's exception propagates.
        """
        try:
            future = self._finished_futures.get(timeout=5)
        except queue.Empty:
            live_workers = set(self._client.nthreads())
            if any(not workers & live_workers for _, workers in self._pending.values()):
                raise InputError("every Dask worker that had a provider is gone; run again to resume") from None
            return
        yield self._pending.pop(future)[0], future.result()

    def measure_cases(
        self, cases: Iterable[Case], completed: CompletedKeys = (), report_progress: ProgressCallback = bool
    ) -> Iterator[MeasuredRows]:
        """Measure `cases` on the cluster, and yield the rows of each chunk as it finishes.

        The (digest, label) pairs in `completed` are skipped. `report_progress` receives each number of cases done.
        """
        # Providers on the same workers are grouped, so that they share one evaluation of the oracle.
        provider_groups: dict[frozenset[str], list[str]] = {}
        for label, workers in self._workers_by_provider.items():
            provider_groups.setdefault(frozenset(workers), []).append(label)

        def generate_jobs() -> Iterator[tuple[int, set[str], tuple[Any, ...]]]:
            """Yield a (case count, workers, call) job for each chunk of cases and each group of providers.

            The count is for the progress bar, and is 0 for all groups but the first.
            """
            for chunk in split_into_chunks(cases):
                for index, (workers, group_labels) in enumerate(provider_groups.items()):
                    keys = ((case.digest, label) for case in chunk for label in self._labels)
                    skipped_keys = {key for key in keys if key[1] not in group_labels or key in completed}
                    pending_cases = [
                        case
                        for case in chunk
                        if any((case.digest, label) not in skipped_keys for label in group_labels)
                    ]
                    case_count = len(chunk) if index == 0 else 0  # progress counts each chunk once
                    call = _measure_on_worker, _Opaque(pending_cases), _Opaque(skipped_keys)
                    yield case_count, set(workers), call

        for case_count, rows in self._run_jobs(generate_jobs()):
            report_progress(case_count)
            yield rows

    def map_tasks(self, function: Callable[[Provider, Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
        """Yield `function(provider, task)` for each of `tasks` in order, on the only provider."""
        (label,) = self._workers_by_provider
        return self.run_labelled_tasks(function, [(label, task) for task in tasks])

    def run_labelled_tasks(
        self, function: Callable[[Provider, Any], Any], tasks: Sequence[tuple[str, Any]]
    ) -> Iterator[Any]:
        """Yield `function(provider, task)` in order for each (provider label, task) pair in `tasks`."""
        jobs = (
            (i, self._workers_by_provider[label], (_apply_on_worker, function, label, _Opaque(task)))
            for i, (label, task) in enumerate(tasks)
        )
        buffered_results, next_index = {}, 0
        for index, result in self._run_jobs(jobs):
            buffered_results[index] = result
            while next_index in buffered_results:
                yield buffered_results.pop(next_index)
                next_index += 1


class _Opaque:
    """Wraps `content` so that Dask does not traverse and rebuild it, as it does lists and dataclasses."""

    def __init__(self, content: Any) -> None:
        """Store `content` without copying it."""
        self.content = content
