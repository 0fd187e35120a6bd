"""WebNN's gru, lstm and their cells, as ONNX's GRU and LSTM."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .builder import SubtestGraphBuilder, get_layout_permutation

_DIRECTIONS = {"forward": "forward", "backward": "reverse", "both": "bidirectional"}
_ONNX_GATE_ORDER = {"GRU": "zrn", "LSTM": "iofg"}  # in WebNN's letters
_STATE_OPTIONS = {"GRU": ("initialHiddenState",), "LSTM": ("initialHiddenState", "initialCellState")}


def _reorder_gates(builder: SubtestGraphBuilder, name: str, layout: str, target_layout: str) -> str:
    """Return tensor `name` with the gate blocks on its second axis reordered from `layout` to `target_layout`."""
    if layout == target_layout:
        return name
    rows_by_gate = np.arange(builder.get_shape(name)[1]).reshape(len(layout), -1)
    row_indices = rows_by_gate[get_layout_permutation(layout, target_layout)].ravel()
    if name in builder.known_arrays:
        reordered = builder.known_arrays[name].take(row_indices, 1)
        return builder.add_constant(reordered, builder.get_dtype(name), replaces=name)
    return builder.add_node("Gather", name, builder.add_constant(row_indices), axis=1)


def _concatenate_biases(
    builder: SubtestGraphBuilder, parts: Sequence[str], shape: Sequence[int], dtype: np.dtype
) -> str:
    """Return the two bias tensors `parts` as ONNX's single one, with zeros for an omitted one; "" if both are."""
    if not any(parts):
        return ""
    parts = [part or builder.add_constant(np.zeros(shape), dtype) for part in parts]
    if not all(part in builder.known_arrays for part in parts):
        return builder.add_node("Concat", *parts, axis=1)
    graph_input_name = next((part for part in parts if part not in builder.constant_names), None)
    concatenated = np.concatenate([builder.known_arrays[part] for part in parts], 1)
    return builder.add_constant(concatenated, dtype, replaces=graph_input_name)


def _translate_layer(
    op: str, builder: SubtestGraphBuilder, x: str, w: str, r: str, step_count: int, hidden_size: int, **options: Any
) -> list[str]:
    """Add the GRU or LSTM node `op`; return its final states, then all hidden states if `returnSequence` is set.

    `step_count` is ignored.
    """
    layout = options.get("layout", _ONNX_GATE_ORDER[op])
    parameter_names = (w, r, options.get("bias", ""), options.get("recurrentBias", ""))
    w, r, *biases = (name and _reorder_gates(builder, name, layout, _ONNX_GATE_ORDER[op]) for name in parameter_names)
    inputs = [x, w, r, _concatenate_biases(builder, biases, builder.get_shape(w)[:2], builder.get_dtype(w)), ""]
    inputs += [options.get(key, "") for key in (*_STATE_OPTIONS[op], "peepholeWeight")]
    while not inputs[-1]:
        inputs.pop()
    activations = [name.capitalize() for name in options.get("activations", ())] * builder.get_shape(w)[0]
    hidden_sequence, *final_states = builder.add_multi_output_node(
        op,
        1 + len(_STATE_OPTIONS[op]),
        *inputs,
        hidden_size=hidden_size,
        direction=_DIRECTIONS[options.get("direction", "forward")],
        activations=activations or None,
        linear_before_reset=int(options.get("resetAfter", True)) if op == "GRU" else None,
    )
    return [*final_states, hidden_sequence] if options.get("returnSequence") else final_states


def _translate_cell(
    op: str, builder: SubtestGraphBuilder, x: str, w: str, r: str, *states_and_size: Any, **options: Any
) -> list[str]:
    """Add one step of the GRU or LSTM `op`, and return the new states."""
    *states, hidden_size = states_and_size

    def add_leading_axis(name: str) -> str:
        """Return tensor `name` with a leading axis of length 1."""
        return builder.add_reshape(name, [1, *builder.get_shape(name)])

    options |= dict(zip(_STATE_OPTIONS[op], states, strict=True))
    options |= {key: add_leading_axis(value) for key, value in options.items() if key in OPERAND_OPTIONS}
    final_states = _translate_layer(
        op, builder, add_leading_axis(x), add_leading_axis(w), add_leading_axis(r), 1, hidden_size, **options
    )
    return [builder.add_reshape(name, builder.get_shape(states[0])) for name in final_states]


OPERAND_OPTIONS = ("bias", "recurrentBias", "peepholeWeight", *_STATE_OPTIONS["LSTM"])
OPERATORS = {
    "gru": lambda *arguments, **options: _translate_layer("GRU", *arguments, **options),
    "gruCell": lambda *arguments, **options: _translate_cell("GRU", *arguments, **options),
    "lstm": lambda *arguments, **options: _translate_layer("LSTM", *arguments, **options),
    "lstmCell": lambda *arguments, **options: _translate_cell("LSTM", *arguments, **options),
}
