"""Upgrade result files of earlier format versions to the current one while they are read."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ..providers.spec import make_public_label
from . import schema
from .provenance import Provenance
from .record import Role
from .row import read_rows


def migrate_version_1(
    table: pa.Table, origins: Sequence[dict[str, Any]], is_only_file: bool
) -> tuple[pa.Table, list[Provenance]]:
    """Return `table` and `origins`, read from a version 1 file, converted to the current format.

    Version 1 stored one judge version per file, had directories in its provider labels, and did not record
    whether a study had finished. It merged a directory's files when a run ended, so a study counts as finished
    only if `is_only_file` is true.
    """
    table = schema.concatenate_tables([table])
    rows = read_rows(table.select(["role", "provider"]))
    labels = [make_public_label(row.provider) for row in rows]
    table = schema.replace_column(table, "method", [origins[0]["method"] for _ in rows])
    table = schema.replace_column(table, "provider", labels)
    table = schema.replace_column(table, "own_code", [label.startswith(("python:", "plugin:")) for label in labels])
    providers = list(dict.fromkeys(label for label, row in zip(labels, rows, strict=True) if row.role == Role.MEASURED))
    return table, [
        Provenance(
            kit=origin["kit"],
            study=origin.get("study"),
            providers=providers,
            missing=origin.get("missing", {}),
            finished=is_only_file or "study" not in origin,
        )
        for origin in origins
    ]
