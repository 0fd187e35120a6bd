"""The files that the results of a model's layers give: a block list and a study."""

from ..errors import InputError
from ..model_analysis import study_export
from ..reporting.explanation_text import format_count
from ..reporting.layers import is_target_met
from ..reproduce.case_loader import CaseLoader
from ..results.row import is_layer
from ..results.table import ResultTable


def build_block_list(results: ResultTable) -> list[str]:
    """Return the names of the nodes to keep in float32, in graph order.

    They are those chosen to meet the accuracy target, or without a target those that have a float16 hazard. Raises
    `InputError` if the layers were not replayed in float16, the target is not met, or such a node has no name.
    """
    if not results.has("float16"):
        raise InputError('a block list needs the layers replayed in float16: give dtype="float16"')
    if results.has("target") and not is_target_met(results):
        raise InputError("no set of nodes meets the target, so there is no block list")
    column = "keep" if results.has("keep") else "float16"
    rows = [row for row in results.columns("node", "layer", column) if is_layer(row) and getattr(row, column)]
    if unnamed_layers := {row.layer for row in rows if not row.node}:
        raise InputError(
            f"{format_count(len(unnamed_layers), 'node')} to keep in float32 without a name, which a block list cannot hold; "
            "name the model's nodes first"
        )
    return list(dict.fromkeys(row.node or "" for row in sorted(rows, key=lambda row: row.layer)))


def _is_usable_in_study_file(label: str) -> bool:
    """Return False if the provider `label` is that of a Python function or of recorded outputs."""
    return not label.startswith(("python", "recorded"))


def format_study(results: CaseLoader) -> str:
    """Return a study file with the layers' ops, shapes and value ranges. Raises `InputError` if the rows lack those.

    Function providers and `recorded` are omitted from its providers.
    """
    if "layer_grid" in results.table.column_names and not results.has("layer_grid"):
        raise InputError("stored results do not keep the model's value ranges; run check --layers --study FILE")
    if not results.has("layer_grid"):
        raise InputError("the model has no float op that a study can draw")
    labels = [label for label in results.values("provider") if _is_usable_in_study_file(label)]
    providers = [str(results.providers[label].spec) if label in results.providers else label for label in labels]
    return study_export.format_study_file(results.columns("op", "layer_grid", "layer_values"), providers)
