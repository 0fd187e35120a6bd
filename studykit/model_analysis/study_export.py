"""Write a study file from the ops, shapes and value ranges that a model's layers have."""

import json
from typing import Any

import numpy as np

from ..case import Case
from ..formats import Array, is_float, widen_array
from ..ops import OPS
from ..results.row import ResultRow

_ATTRIBUTE_INPUTS = ("axes", "axis", "sizes", "scales", "min", "max")


def describe_layer(case: Case) -> tuple[str, list[float]] | None:
    """Return ([dtype, study grid] of the one-node `case` as JSON, the min, max, mean and std of each data input).

    Return None if a study cannot generate it: the op has no grid, fixed input types or index inputs; an input is
    missing or omitted; or the data inputs are empty or not all of one float dtype.
    """
    (node,) = case.nodes
    op = OPS.get(case.op)
    if not op or not op.grid or op.grid[0].types:
        return None
    if not node.inputs or any(name and name not in case.tensors for name in node.inputs):
        return None
    signature = op.get_signature(op.opset)
    input_names = list(signature.inputs)
    if op.index_inputs or ("" in node.inputs[:-1] and op.name not in ("Resize", "Clip")):
        return None  # a study draws no indices, and omits no input
    attrs = {key: value for key, value in node.attrs.items() if key in (*input_names, *signature.attributes)}
    data_inputs = []
    # The last formal input of a variadic op repeats.
    formal_names = [*input_names, *input_names[-1:] * len(node.inputs)]
    for input_name, name in zip(formal_names, node.inputs, strict=False):
        if name and input_name in _ATTRIBUTE_INPUTS and case.tensors[name].size:
            attrs[input_name] = case.tensors[name].tolist()
        elif name and input_name not in (*_ATTRIBUTE_INPUTS, "roi"):
            data_inputs.append(case.tensors[name])
    if not all(is_float(x.dtype) and x.dtype == data_inputs[0].dtype and x.size for x in data_inputs):
        return None
    weight_names = node.inputs[1 : len(data_inputs)]
    has_constant_weights = len(data_inputs) > 1 and all(name in case.constants for name in weight_names)
    grid = {"shapes": [[list(x.shape) for x in data_inputs]], "attributes": [attrs], "constant": has_constant_weights}
    grid_json = json.dumps([data_inputs[0].dtype.name, grid])
    return grid_json, [statistic for x in data_inputs for statistic in _compute_statistics(x, op.name)]


def _compute_statistics(tensor: Array, op: str) -> list[float]:
    """Return [min, max, mean, std] of a sample of the finite values of `tensor`, an input of `op`.

    All are 0 if there is none. For Softmax and LogSoftmax, values over 1000 below the maximum are excluded.
    """
    values = widen_array(tensor.ravel()[:: 1 + tensor.size // 8191])
    values = values[np.isfinite(values)]
    if op.endswith("Softmax"):  # masked scores add nothing to a row, and would dominate the range of the others
        values = values[values >= values.max(initial=-np.inf) - 1000]
    return [float(statistic(values)) if values.size else 0.0 for statistic in (np.min, np.max, np.mean, np.std)]


def _format_domain(statistics: Array) -> str:
    """Return the domain expression for one input, from the (min, max, mean, std) rows of `statistics`.

    It is `constant` if all values are equal, `uniform` if they have one sign, and otherwise `normal`.
    """
    low = statistics[:, 0].min()
    high = statistics[:, 1].max()
    mean = statistics[:, 2].mean()
    deviation = float(np.sqrt(np.mean(statistics[:, 3] ** 2) + statistics[:, 2].var()))
    if low == high:
        return f"constant({low:.7g})"
    if low >= 0 or high <= 0:  # a sign that an op may rely on
        return f"uniform({low:.2g}, {high:.2g})"
    return f"normal({mean if abs(mean) > deviation / 10 else 0:.2g}, {deviation:.2g})"


def _format_toml(value: Any) -> str:
    """Return `value` as an inline TOML value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_format_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def format_study_file(rows: list[ResultRow], providers: list[str]) -> str:
    """Return a study file for the layer `rows` on `providers`. Layers with equal op, shapes and attributes merge.

    Rows without `layer_grid` or `layer_values` are skipped.
    """
    grids: dict[tuple[str, str], list[Array]] = {}
    for row in rows:
        if row.layer_grid and row.layer_values is not None:
            grids.setdefault((row.op, row.layer_grid), []).append(np.reshape(row.layer_values, (-1, 4)))
    lines = [
        "# The ops of a model, with the shapes and value ranges that its layers have.",
        f"ops = {_format_toml(sorted({op for op, _ in grids}))}",
        f"dtypes = {_format_toml(sorted({json.loads(grid)[0] for _, grid in grids}))}",
        f"providers = {_format_toml(providers)}",
        "draws = 8",
    ]
    for (op, grid), layer_statistics in sorted(grids.items(), key=lambda item: item[0]):
        domain = "; ".join(map(_format_domain, np.swapaxes(layer_statistics, 0, 1)))
        grid_fields = json.loads(grid)[1] | {"domains": [domain]}
        lines += ["", f"[[op.{op if op.isalnum() else _format_toml(op)}]]"]
        lines += [f"{key} = {_format_toml(value)}" for key, value in grid_fields.items() if value not in (False, [{}])]
    return "\n".join(lines) + "\n"
