"""The stored form of results: format version 3. docs/results.md describes each column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .record import Role

FORMAT_VERSION = 3
_DICTIONARY_ENCODING_THRESHOLD = 4096
Row = dict[str, Any]
# The columns that determine whether a row can be reused.
RESUME_COLUMNS = ("method", "build", "arithmetic", "recipe", "own_code", "probed")


def _make_fields(arrow_type: Any, names: str) -> list[tuple[str, Any]]:
    """Return a (name, `arrow_type`) pair for each of the space-separated `names`."""
    return [(name, arrow_type) for name in names.split()]


SCHEMA = pa.schema(
    [
        *_make_fields(pa.string(), "case op dtype provider verdict"),
        *_make_fields(pa.float64(), "max_ulp"),
        *_make_fields(pa.string(), "cause mechanism domain precision profile release device cpu stage role"),
        *_make_fields(pa.bool_(), "exhaustive cancels"),
        *_make_fields(pa.int64(), "length elements outside flushed open nan infinite mismatched worst_index digest"),
        *_make_fields(pa.float64(), "max_distance worst_actual worst_exact error_sum error_squares"),
        *_make_fields(pa.float32(), "over_budget rms bias"),
        *_make_fields(pa.list_(pa.int64()), "shape histogram binade_count"),
        *_make_fields(pa.list_(pa.int16()), "binades input_binades"),
        *_make_fields(pa.list_(pa.int8()), "error_map"),
        *_make_fields(pa.list_(pa.float64()), "worst_inputs binade_ulp input_ulp envelope bound"),
        *_make_fields(pa.list_(pa.string()), "traits"),
        *_make_fields(pa.string(), "method build recipe"),
        *_make_fields(pa.bool_(), "own_code probed"),
        *_make_fields(pa.float64(), "exact_squares"),
        *_make_fields(pa.string(), "algorithm"),
        *_make_fields(pa.list_(pa.float64()), "deviation kernel_bound"),
        *_make_fields(pa.list_(pa.float32()), "score_tail"),
        *_make_fields(pa.list_(pa.int64()), "level_counts"),
        *_make_fields(pa.float64(), "rounding_ulps score_count score_sum score_squares independent_count"),
        *_make_fields(pa.float64(), "result_squares internal_squares modelled_squares rounding_squares"),
        *_make_fields(pa.float64(), "group_sum group_squares"),
        *_make_fields(pa.bool_(), "exceeds_bound"),
    ]
)
# Rows that agree in these are one measurement.
MEASUREMENT_KEY = (
    "digest",
    "role",
    "provider",
    "precision",
    "release",
    "device",
    "cpu",
    "emulation",
    "own_build",
    "output",
)
_REPLACEMENT_KEY = (
    "digest",
    "role",
    "provider",
    "precision",
    "installed_release",
    "device",
    "cpu",
    "emulation",
    "output",
)


def to_table(rows: Sequence[dict[str, Any]]) -> pa.Table:
    """Convert `rows` to an Arrow table. Columns that are not in `SCHEMA` come after the standard ones."""
    columns = {field.name: _make_arrow_array([row.get(field.name) for row in rows], field.type) for field in SCHEMA}
    extra_names = dict.fromkeys(name for row in rows for name in row if name not in columns)
    return pa.table(columns | {name: pa.array([row.get(name) for row in rows]) for name in extra_names})


def _make_arrow_array(values: list[Any], arrow_type: Any) -> Any:
    """Convert `values` to an Arrow array of `arrow_type`; numeric lists are concatenated in numpy for speed."""
    if not pa.types.is_list(arrow_type) or arrow_type.value_type == pa.string():
        return pa.array(values, arrow_type)
    non_empty_values = [value for value in values if value is not None and len(value)]
    flat_values = np.concatenate(non_empty_values) if non_empty_values else np.zeros(0)
    offsets = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
    items = pa.array(flat_values.astype(str(arrow_type.value_type)))
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array([value is None for value in values], pa.bool_()))


def concatenate_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate `tables`, filling the extra columns that some of them lack with nulls."""
    return pa.concat_tables([SCHEMA.empty_table(), *tables], promote_options="permissive")


def _build_key_table(table: pa.Table) -> pa.Table:
    """Return the columns of `table` that identify a measurement, plus the row index in the column `row`.

    The user's own code is identified by its build, and installed code by its release.
    """
    import pyarrow.compute as pc

    is_user_code = pc.fill_null(table["own_code"], False)
    keys = table.select(["digest", "role", "provider", "precision", "release", "device", "cpu"])
    is_fault = pc.equal(table["role"], Role.FAULT.value)
    keys = keys.append_column("emulation", pc.if_else(is_fault, table["mechanism"], table["algorithm"]))
    keys = keys.append_column("own_build", pc.if_else(is_user_code, table["build"], ""))
    keys = keys.append_column("installed_release", pc.if_else(is_user_code, "", table["release"]))
    outputs = table["output"].cast(pa.string()) if "output" in table.column_names else pa.nulls(len(table), pa.string())
    keys = keys.append_column("output", outputs)
    return keys.append_column("row", pa.array(np.arange(len(table))))


def drop_duplicate_rows(table: pa.Table) -> pa.Table:
    """Return `table` with only the first of each set of rows that agree in `MEASUREMENT_KEY`."""
    first_indices = _build_key_table(table).group_by(MEASUREMENT_KEY).aggregate([("row", "min")])["row_min"].to_numpy()
    return table if len(first_indices) == len(table) else table.take(np.sort(first_indices))


def upsert_rows(old_table: pa.Table, new_table: pa.Table) -> pa.Table:
    """Return the rows of `old_table` that `new_table` does not measure again, followed by all of `new_table`.

    A row is measured again if one of `new_table` agrees with it in `_REPLACEMENT_KEY`, which ignores the build of the
    user's own code.
    """
    table = concatenate_tables([old_table, new_table])
    if not len(old_table):
        return table
    groups = _build_key_table(table).group_by(_REPLACEMENT_KEY).aggregate([("row", "list"), ("row", "max")])
    unreplaced_groups = groups.filter(pa.array(groups["row_max"].to_numpy() < len(old_table)))
    retained_indices = np.sort(unreplaced_groups["row_list"].combine_chunks().flatten().to_numpy())
    return table.take(np.concatenate([retained_indices, np.arange(len(old_table), len(table))]))


def to_rows(table: pa.Table) -> list[dict[str, Any]]:
    """Convert `table` to a list of dictionaries. Numeric lists become slices of one array, which is much faster."""
    names = table.column_names
    columns = [column_to_list(column) for column in table.columns]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def column_to_list(column: Any) -> list[Any]:
    """Convert the Arrow `column` to a list of Python values; numeric lists become numpy arrays."""
    # Most strings repeat, so create each only once.
    if pa.types.is_string(column.type) and len(column) > _DICTIONARY_ENCODING_THRESHOLD:
        encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
        return list(np.array(encoded.dictionary.to_pylist(), object)[encoded.indices.to_numpy()])
    if not pa.types.is_list(column.type) or not pa.types.is_primitive(column.type.value_type) or not len(column):
        return list(column.to_pylist())
    lists = column.combine_chunks()
    items = lists.values.to_numpy(zero_copy_only=False)
    offsets = lists.offsets.to_pylist()
    validity = lists.is_valid().to_pylist()
    return [items[offsets[i] : offsets[i + 1]] if validity[i] else None for i in range(len(lists))]


def replace_column(table: pa.Table, name: str, values: Sequence[Any]) -> pa.Table:
    """Return `table` with its column `name` replaced by `values`."""
    column_type = SCHEMA.field(name).type if name in SCHEMA.names else table[name].type
    return table.set_column(table.column_names.index(name), name, pa.array(values, column_type))
