"""Decide which stored rows a resumed study reuses and which it recomputes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pyarrow as pa

from ..errors import InputError
from ..generators.study import Study
from ..generators.study_cases import StudyCaseGenerator
from ..providers import Platform
from ..verdicts import Verdict
from .judge_version import compute_judge_version
from .provenance import Provenance
from .record import Role
from .row import ResultRow, read_rows
from .store import StoredResults

# A crash, a failure or a timeout may be caused by the host and not by the provider.
_RETRIED_VERDICTS = (Verdict.FAILED, Verdict.CRASHED, Verdict.TIMEOUT)
_REQUIRED_COLUMNS = (
    "case",
    "op",
    "digest",
    "role",
    "provider",
    "verdict",
    "release",
    "device",
    "method",
    "build",
    "arithmetic",
    "probed",
    "history",
)
PlatformsByLabel = Mapping[str, set[Platform]]  # on a cluster, a provider has several platforms


@dataclass(frozen=True)
class ResumePlan:
    """The partition of stored rows into those that a study reuses, recomputes and leaves alone."""

    reused_rows: pa.Table  # the study's rows that are still valid, with their evidence
    unrelated_rows: pa.Table  # the rows that are not the study's
    completed_keys: set[tuple[int, str]]  # the digest and provider of each measured row that is reused
    replaced_count: int  # the measured rows that are recomputed
    stale_count: int  # the measured rows in `unrelated_rows` from an earlier build of the user's code


def check_compatible(directory: Path, stored: StoredResults, study: Study, platforms: PlatformsByLabel) -> None:
    """Raise `InputError` if the results `stored` in `directory` cannot be combined with those of `study`.

    That is so if a stored study has another seed, or another parameter grid for an op of `study`, or if a provider in
    `platforms` has rows from another release or device. Refusing keeps both sets of results. The release and device of
    the user's own code are not compared.
    """

    def raise_incompatible(difference: str) -> None:
        """Raise `InputError` saying that the directory holds results with `difference`."""
        raise InputError(f"{directory} holds results {difference}; use another --out directory")

    definition = study.dump_definition()
    for stored_definition in (provenance.study for provenance in stored.provenances if provenance.study):
        if stored_definition["seed"] != definition["seed"]:
            raise_incompatible(f"of seed {stored_definition['seed']}, not {definition['seed']}")
        for op in set(stored_definition["ops"]) & set(definition["ops"]):
            if stored_definition["op"].get(op) != definition["op"].get(op):
                raise_incompatible(f"of another grid for {op}")
    columns = ["provider", "release", "device"]
    for row in read_rows(stored.table.select(columns).group_by(columns).aggregate([])):
        current_platforms = {
            (platform.release, platform.device) for platform in platforms.get(row.provider, ()) if not platform.own_code
        }
        if current_platforms and row.release and (row.release, row.device) not in current_platforms:
            raise_incompatible(
                f"of {row.provider} from {row.release} on {row.device}, not {' on '.join(min(current_platforms))}"
            )


def plan_resume(
    stored: StoredResults, case_generator: StudyCaseGenerator, provenance: Provenance, platforms: PlatformsByLabel
) -> ResumePlan:
    """Partition the `stored` rows into reused, replaced and unrelated ones for the cases of `case_generator`.

    `provenance` is that of the study which is about to run, and `platforms` are those of its providers.
    """
    table = stored.table
    cases = {case.name: (case.digest, case.options.collect_evidence) for case in case_generator} if len(table) else {}
    was_interrupted = any(
        not stored_provenance.finished
        and (stored_provenance.study, stored_provenance.providers) == (provenance.study, provenance.providers)
        for stored_provenance in stored.provenances
    )

    def is_reusable(row: ResultRow) -> bool:
        """Return True if the stored `row` need not be computed again.

        Its case digest and judge version must be unchanged. A measured row also needs an unchanged provider build and
        arithmetic model, a verdict outside `_RETRIED_VERDICTS`, and its emulation samples if its case requires them.
        One of the user's own code is reusable only if the study was interrupted.
        """
        digest, needs_evidence = cases[row.case]
        if row.digest != digest or row.method != compute_judge_version(row.op):
            return False
        if row.role != Role.MEASURED:
            return True
        # The user's own code may read files that no fingerprint sees, so only an interrupted study trusts one.
        trusted_platforms = [
            platform
            for platform in platforms[row.provider]
            if platform.build and (was_interrupted or not platform.own_code)
        ]
        is_unchanged = (row.build, row.arithmetic) in {
            (platform.build, platform.arithmetic) for platform in trusted_platforms
        }
        return is_unchanged and row.verdict not in _RETRIED_VERDICTS and (row.probed or not needs_evidence)

    def belongs_to_study(row: ResultRow) -> bool:
        """Return True if `row` is of one of the study's cases and providers, and is not from a determinism check."""
        has_study_provider = row.provider in platforms or row.role != Role.MEASURED
        return has_study_provider and row.case in cases and not row.history  # a history check has the same names

    rows = read_rows(table.select([name for name in _REQUIRED_COLUMNS if name in table.column_names]))
    study_mask = list(map(belongs_to_study, rows))
    reuse_mask = [is_in_study and is_reusable(row) for row, is_in_study in zip(rows, study_mask, strict=True)]
    completed_keys, replaced_count, stale_count = set(), 0, 0
    for row, is_in_study, is_reused in zip(rows, study_mask, reuse_mask, strict=True):
        if row.role != Role.MEASURED:
            continue
        if is_reused:
            completed_keys.add((row.digest, row.provider))
        elif is_in_study:
            replaced_count += 1
        else:
            stale_count += _is_stale(row, platforms)
    return ResumePlan(
        _filter_rows(table, reuse_mask),
        _filter_rows(table, [not is_in_study for is_in_study in study_mask]),
        completed_keys,
        replaced_count,
        stale_count,
    )


def _is_stale(row: ResultRow, platforms: PlatformsByLabel) -> bool:
    """Return True if `row` came from the user's own code, and its build is no longer among `platforms`."""
    builds = {platform.build for platform in platforms.get(row.provider, ()) if platform.own_code}
    return bool(builds) and row.build is not None and row.build not in builds


def _filter_rows(table: pa.Table, mask: Sequence[bool]) -> pa.Table:
    """Return the rows of `table` for which `mask` is true."""
    return table.filter(pa.array(mask, pa.bool_()))


def update_finished_flags(
    provenances: Iterable[Provenance], table: pa.Table, platforms: PlatformsByLabel
) -> list[Provenance]:
    """Return `provenances` with each study marked finished if `table` has all its rows and none is stale.

    A row is stale if it came from a build of the user's own code that is no longer among `platforms`. A finished study
    becomes unfinished only if it has stale rows.
    """
    rows = [row for row in read_rows(table.select(["case", "provider", "role", "build"])) if row.role == Role.MEASURED]
    present_keys = {(row.case, row.provider) for row in rows}
    stale_keys = {(row.case, row.provider) for row in rows if _is_stale(row, platforms)}

    def update_finished_flag(provenance: Provenance) -> Provenance:
        """Return `provenance` with `finished` recomputed from the stored rows; unchanged if it has no study."""
        if not provenance.study or (provenance.finished and not stale_keys):
            return provenance
        expected_keys = set(
            product(StudyCaseGenerator(Study(**provenance.study)).iterate_case_names(), provenance.providers)
        )
        is_complete = provenance.finished or expected_keys <= present_keys
        return provenance.model_copy(update={"finished": is_complete and not expected_keys & stale_keys})

    return list(map(update_finished_flag, provenances))
