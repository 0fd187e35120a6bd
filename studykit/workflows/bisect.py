"""Find the releases between which a case's verdict changed."""

from collections.abc import Sequence
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from ..case import Case
from ..errors import InputError
from ..execution.runner import judge_outcome
from ..frontends.onnx.array_binding import ArraySource
from ..frontends.onnx.user_cases import CaseLocation, load_prerequisite_cases, make_single_case_source
from ..providers import Provider, ProviderUnavailableError, RunStatus, make_provider, make_providers, releases
from ..reporting.explanation_text import format_count
from ..reproduce.bisection import Bisection
from ..reproduce.judged_run import run_and_judge
from ..results.extra_columns import BisectDetails
from ..results.kind import ResultKind
from ..results.record import CaseMetadata, Record, Unjudged
from ..verdict import CaseJudge
from ..verdicts import FAILING, Verdict
from .facades.results import Results


def bisect(
    case: CaseLocation,
    provider: str = "cpu",
    from_: str | None = None,
    to: str | None = None,
    *,
    inputs: ArraySource | Sequence[ArraySource] | None = None,
    precision: str | None = None,
) -> Results:
    """Run a case on some of a provider's releases, and narrow each change of verdict to two adjacent releases.

    Args:
        case: A saved case directory, a model file or a `ModelProto`.
        provider: The provider whose releases are tried, such as "cpu", "webgpu" or "reference".
        from_: The oldest release to consider. By default the oldest available.
        to: The newest release to consider. By default the newest available.
        inputs: The inputs of a model, as for `check`.
        precision: The format that the provider is declared to compute in.

    Returns:
        Results with a row for each release that was tried. Their `changes()` lists the changes of verdict.

    Raises:
        InputError: If the provider has no releases, several providers are named, or a release does not exist.
    """
    base_provider, *other_providers = make_providers(provider, precision)
    package = _get_package_name(base_provider)
    if other_providers:
        raise InputError("releases are bisected for one provider; name only one")
    case_source = make_single_case_source(case, inputs, needs_outputs=False)
    judges = [CaseJudge(input_case) for input_case in case_source.read_valid_cases()]
    prerequisite_cases = load_prerequisite_cases(case_source.locations[0])
    all_versions = base_provider.list_releases()
    low = _find_release_index(all_versions, from_, package, use_first_patch=True) if from_ else 0
    high = _find_release_index(all_versions, to, package, use_first_patch=False) if to else len(all_versions) - 1
    versions = all_versions[min(low, high) : max(low, high) + 1]
    records: dict[int, Record] = {}

    def judge_release(index: int) -> str | None:
        """Run the case on the release at `index`, store its record, and return its verdict.

        Return None if the verdict is `undecided` or `unsupported`.
        """
        release_provider = make_provider(str(replace(base_provider.spec, release=versions[index])))
        release_provider.set_requested_precision(precision)
        records[index] = _run_for_most_severe_record(release_provider, judges, prerequisite_cases)
        return records[index].verdict if records[index].verdict in (*FAILING, Verdict.ROUNDING) else None

    installed_indices = [index for index, version in enumerate(versions) if releases.is_installed(package, version)]
    hint_indices = [versions.index(base_provider.spec.release)] if base_provider.spec.release in versions else []
    changes = Bisection(len(versions), judge_release, installed_indices).run([*hint_indices, *([0] if from_ else [])])
    previous_version_by_index = {new_index: versions[old_index] for old_index, new_index in changes}
    tagged_records = [
        replace(
            records[record_index],
            details=(BisectDetails(versions[record_index], previous_version_by_index.get(record_index)),),
        )
        for record_index in sorted(records)
    ]
    untried_count = len(versions) - len(records)
    untried_note = " The verdict may also change among the others." if untried_count else ""
    notes = [
        f"Tried {len(records)} of {format_count(len(versions), 'release')}.{untried_note}",
        *case_source.notes.list_messages(),
    ]
    return Results.from_records(ResultKind.BISECT, tagged_records, lambda _: [judge.case for judge in judges], notes)


def _get_package_name(provider: Provider) -> str:
    """Return the PyPI or npm package whose releases `provider` runs; raise `InputError` if it has none."""
    if provider.runs_user_code or not provider.release_package:
        raise InputError(f"{provider.label} has no releases to choose among; name one such as cpu, webgpu or reference")
    return provider.release_package


def _find_release_index(all_versions: Sequence[str], release: str, package: str, use_first_patch: bool) -> int:
    """Return the index of `release` in `all_versions`, the releases of `package`, or raise `InputError`.

    A prefix such as `1.24` stands for its first patch release if `use_first_patch` is true, else for its last.
    """
    try:
        version_prefix = Version(release).release
    except InvalidVersion:
        raise InputError(f"{release[:80]!r} is not a release; write it like {all_versions[-1]}") from None
    matching_indices = [
        index
        for index, version in enumerate(all_versions)
        if Version(version).release[: len(version_prefix)] == version_prefix
    ]
    if not matching_indices:
        raise InputError(
            f"{package} has no release {release} for this Python; it has {all_versions[0]} to {all_versions[-1]}"
        )
    return matching_indices[0 if use_first_patch else -1]


def _run_for_most_severe_record(
    provider: Provider, judges: Sequence[CaseJudge], prerequisite_cases: Sequence[Case]
) -> Record:
    """Run the case of each of `judges` on `provider`, and return the record with the most severe verdict.

    Each runs in a new process, after `prerequisite_cases`. An unavailable provider gives an `unsupported` record. An
    unsupported case is retried with a rebuilt model. `provider` is closed afterwards.
    """
    records: list[Record] = []
    try:
        provider.start()
        for judge in judges:
            outcome = run_and_judge(provider, judge, prerequisite_cases, restart_worker=bool(records)).outcome
            # An old release may reject only the file's version, and not its graph.
            if outcome.status is RunStatus.UNSUPPORTED:
                rebuilt_judge = CaseJudge(replace(judge.case, source_model=None))
                outcome = run_and_judge(provider, rebuilt_judge, prerequisite_cases).outcome
            records += judge_outcome(judge, provider, outcome)
    except ProviderUnavailableError as error:
        explanation = Unjudged(Verdict.UNSUPPORTED, str(error))
        return Record(
            CaseMetadata.from_case(judges[0].case, ""), provider.platform, provider.arithmetic_model, explanation
        )
    finally:
        provider.close()
    return max(records, key=lambda record: (record.verdict in FAILING, record.verdict.severity_rank))
