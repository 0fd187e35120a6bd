"""A directory of results: Parquet files that are written atomically and named by the hash of their content."""

import contextlib
import hashlib
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import MAX_TENSOR_BYTES, InputError, check_file
from ..file_writer import (
    HASH_DIRECTORY_NAME,
    PARTIAL_SUFFIX,
    check_output_directory,
    find_unused_path,
    write_atomically,
)
from ..log import LOGGER
from . import schema
from .judge_version import compute_judge_version
from .migration import migrate_version_1
from .provenance import Provenance, deduplicate_provenances

_FILE_NAME_PATTERN = re.compile(r"results-([0-9a-f]{16}).*\.parquet")  # a copy may be called "… (2)"
_FLUSH_INTERVAL_SECONDS = 1.0
_FAST_COMPRESSION_LEVEL, _HIGH_COMPRESSION_LEVEL = 3, 12  # zstd levels: for a running study, and for the merged file


class CorruptResultFileError(InputError):
    """A result file whose content does not match the hash in its name."""


@dataclass(frozen=True)
class StoredResults:
    """A table of result rows with the provenance of the runs that produced them."""

    table: pa.Table
    provenances: Sequence[Provenance]


def _hash_content(content: bytes) -> str:
    """Return the first 16 hex digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:16]


def list_result_files(directory: Path) -> list[Path]:
    """Return the sorted paths of the result files in `directory`, ignoring all other files."""
    return sorted(path for path in directory.glob("results-*") if _FILE_NAME_PATTERN.fullmatch(path.name))


def _fill_judge_versions(table: pa.Table) -> pa.Table:
    """Return `table` with the current judge version in every row whose `method` column is empty."""
    pairs = zip(table["method"].to_pylist(), table["op"].to_pylist(), strict=True)
    return schema.replace_column(
        table, "method", [judge_version or compute_judge_version(op) for judge_version, op in pairs]
    )


def _write_result_file(directory: Path, stored: StoredResults, compression_level: int) -> Path:
    """Write `stored` to a Parquet file in `directory`, named by its content hash, and return its path.

    Rows without a judge version are written with the current one.
    """
    metadata = {
        "format": schema.FORMAT_VERSION,
        "origins": [provenance.model_dump() for provenance in stored.provenances],
    }
    table = _fill_judge_versions(stored.table).replace_schema_metadata({"studykit": json.dumps(metadata)})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", compression_level=compression_level, write_statistics=False)
    content = sink.getvalue().to_pybytes()
    path = directory / f"results-{_hash_content(content)}.parquet"
    write_atomically(path, content)
    return path


def _read_result_file(path: Path, is_only_file: bool) -> StoredResults:
    """Read the result file at `path`, verifying its hash and migrating older formats.

    `is_only_file` tells whether its directory has no other result file. Raises `CorruptResultFileError` if the
    hash differs, and `InputError` if the format is too new.
    """
    check_file(path, MAX_TENSOR_BYTES)
    content = path.read_bytes()
    if not path.name.startswith(f"results-{_hash_content(content)}"):
        raise CorruptResultFileError(f"{path} is damaged; run the study into its directory again to recompute it")
    # One of Arrow's threads that still holds these bytes when Python exits aborts the process.
    table = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False).read(use_threads=False)
    metadata = json.loads(table.schema.metadata[b"studykit"])
    table = table.replace_schema_metadata()
    if metadata["format"] > schema.FORMAT_VERSION:
        raise InputError(f"{path} has format version {metadata['format']}, which needs a newer studykit")
    if metadata["format"] == 1:
        return StoredResults(*migrate_version_1(table, metadata["origins"], is_only_file))
    return StoredResults(table, [Provenance(**provenance) for provenance in metadata["origins"]])


def _merge_stored_results(stored_files: Sequence[StoredResults]) -> StoredResults:
    """Merge the rows and provenances of `stored_files`, dropping duplicates."""
    table = schema.concatenate_tables([stored_file.table for stored_file in stored_files])
    provenances = deduplicate_provenances(
        provenance for stored_file in stored_files for provenance in stored_file.provenances
    )
    return StoredResults(schema.drop_duplicate_rows(table) if len(stored_files) > 1 else table, provenances)


def read_results(directories: Sequence[Path]) -> StoredResults:
    """Read and merge the results in `directories`, each measurement once. Raises `InputError` if one has none."""
    stored_files = []
    for directory in directories:
        paths = list_result_files(directory)
        if not paths:
            raise InputError(
                f"{directory}: {'no results in this directory' if directory.is_dir() else 'no such directory'}"
            )
        stored_files += [_read_result_file(path, len(paths) == 1) for path in paths]
    return _merge_stored_results(stored_files)


class ResultStore:
    """A context manager that locks a result directory and writes rows to it.

    `contents` is what the directory holds, apart from the rows passed to `append_rows`.
    """

    def __init__(self, directory: Path) -> None:
        """Create a store for `directory`; nothing is locked or read until the context is entered."""
        self.directory = directory
        self._paths: list[Path] = []
        self._pending: list[StoredResults] = []
        self._last_flush_time = 0.0

    def __enter__(self) -> Self:
        """Lock the directory and load its contents. Raises `InputError` if another run holds the lock.

        The directory is created if needed; partial files are deleted, and corrupt ones are renamed.
        """
        check_output_directory(self.directory)
        (self.directory / HASH_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self.directory / ".lock", timeout=0)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"another run is writing to {self.directory}; wait for it, or use another directory"
            ) from None
        try:
            self.contents = _merge_stored_results(self._read_intact_files())
        except BaseException:
            self._lock.release()
            raise
        return self

    def _read_intact_files(self) -> list[StoredResults]:
        """Return the contents of the intact result files; delete partial files and rename corrupt ones."""
        for partial_path in self.directory.glob(f".results-*{PARTIAL_SUFFIX}"):  # left by a run that was killed
            partial_path.unlink()
        intact_files, paths = [], list_result_files(self.directory)
        for path in paths:
            try:
                intact_files.append(_read_result_file(path, len(paths) == 1))
                self._paths.append(path)
            except CorruptResultFileError:
                LOGGER.warning("%s is damaged: setting it aside, and recomputing its rows.", path)
                path.replace(find_unused_path(path.with_suffix(".damaged"), Path.exists))
        return intact_files

    def append_rows(self, table: pa.Table, provenance: Provenance) -> None:
        """Buffer the rows of `table` with their `provenance`.

        All buffered rows are written to a new file if the last write is over `_FLUSH_INTERVAL_SECONDS` old.
        """
        self._pending.append(StoredResults(table, [provenance]))
        if time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_SECONDS:
            self._flush_pending_rows()

    def _flush_pending_rows(self) -> None:
        """Write the buffered rows, if any, to a new result file with the provenance of the first of them."""
        if self._pending:
            table = schema.concatenate_tables([stored_file.table for stored_file in self._pending])
            pending_results = StoredResults(table, self._pending[0].provenances)
            self._paths.append(_write_result_file(self.directory, pending_results, _FAST_COMPRESSION_LEVEL))
            self._pending, self._last_flush_time = [], time.monotonic()

    def replace_contents(self, stored: StoredResults) -> None:
        """Replace all result files with one that holds `stored`. The old files stay until the new one is complete.

        Buffered rows are discarded.
        """
        merged_path = _write_result_file(self.directory, stored, _HIGH_COMPRESSION_LEVEL)
        for path in set(self._paths) - {merged_path}:
            path.unlink()
        self.contents, self._paths, self._pending = stored, [merged_path], []

    def __exit__(self, exception_type: object, *_: object) -> None:
        """Flush the buffered rows and release the lock.

        An `OSError` from the flush is suppressed if `exception_type` is set.
        """
        try:
            # During an exception, such as a full disk, a second one would only hide the first.
            with contextlib.suppress(OSError) if exception_type else contextlib.nullcontext():
                self._flush_pending_rows()
        finally:
            self._lock.release()


def save_results(directory: Path, stored: StoredResults) -> StoredResults:
    """Add `stored` to `directory`, replacing earlier rows of the same measurements; return all its contents."""
    with ResultStore(directory) as store:
        provenances = deduplicate_provenances([*store.contents.provenances, *stored.provenances])
        store.replace_contents(StoredResults(schema.upsert_rows(store.contents.table, stored.table), provenances))
        return store.contents
