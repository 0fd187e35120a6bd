"""LSTM, GRU and RNN. `Arithmetic`'s recurrence support keeps their error bounds tight over many steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, Value, stack
from ..formats import round_to_dtype, widen_array
from . import activations, tiling_rules
from .definition import (
    FLAG_VALUES,
    AlgorithmVariant,
    Config,
    Formula,
    Op,
    Shape,
    define_accepted_variant,
    define_faulty_variant,
    define_spec_alternative,
    round_to_storage_dtype,
)
from .tiling_rules import NodeLayout, Tile, Window

Activation = Callable[[Arithmetic, Value], Value]
_REVERSE_FLAGS_BY_DIRECTION = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class RecurrentAlgorithm:
    """How a kernel computes a step. The first three fields are correct choices, and the others are faults."""

    rounds_state: bool = False  # the state and the gates are rounded to the tensor's type
    uses_tanh_for_sigmoid: bool = False
    clips_cell: bool = False
    gate_order: str = ""  # the order in which it assumes the gates' weights are stored; "" is ONNX's
    adds_input_bias: bool = True
    adds_recurrent_bias: bool = True
    uses_peepholes: bool = True
    uses_sequence_lengths: bool = True
    reverses_direction: bool = False


@dataclass(frozen=True)
class Cell:
    """The settings that all steps of one direction share."""

    algorithm: RecurrentAlgorithm
    gate_order: str
    activations: Sequence[Activation]
    attrs: dict[str, Any]
    dtype: np.dtype

    def slice_gate(self, x: Value, name: str) -> Value:
        """Return the slice of the last axis of `x` that belongs to the gate with the letter `name`."""
        hidden_size = x.shape[-1] // len(self.gate_order)
        start = (self.algorithm.gate_order or self.gate_order).index(name) * hidden_size
        return x[..., start : start + hidden_size]

    def round_state(self, arithmetic: Arithmetic, x: Value) -> Value:
        """Round `x` to the tensor's type if the algorithm stores its state in that type."""
        return round_to_storage_dtype(arithmetic, x, self.dtype) if self.algorithm.rounds_state else x

    def compute_affine(self, arithmetic: Arithmetic, x: Value, weights: Value, addend: Value | None) -> Value:
        """Compute `x`·`weights` + `addend`, which may be None.

        If `algorithm.rounds_state` is true, the product is rounded to the tensor's type before `addend` is added: a
        library stores the product, and another kernel adds to it.
        """
        if not self.algorithm.rounds_state or addend is None:
            return self.round_state(arithmetic, arithmetic.dot(x, weights, addend))
        return self.round_state(arithmetic, arithmetic.dot(x, weights)) + addend

    def apply_activation(
        self, arithmetic: Arithmetic, activation_index: int, x: Value, applies_clip: bool = True
    ) -> Value:
        """Apply the activation at `activation_index` to `x`.

        If `applies_clip` is true and the node has a `clip` attribute, `x` is first clamped to ±clip. If
        `algorithm.rounds_state` is true, the activation's input and result are rounded to the tensor's type.
        """
        if applies_clip and "clip" in self.attrs:
            x = arithmetic.minimum(arithmetic.maximum(x, -self.attrs["clip"]), self.attrs["clip"])
        activated = self.activations[activation_index](arithmetic, self.round_state(arithmetic, x))
        return self.round_state(arithmetic, activated)


def _compute_rnn_step(
    cell: Cell, arithmetic: Arithmetic, state: Sequence[Value], step_inputs: Sequence[Value]
) -> list[Value]:
    """Return the next state `[h]` of an RNN. `step_inputs` is (x·W + input bias, R, recurrent bias, unused)."""
    projected, weights, bias, _ = step_inputs
    return [cell.apply_activation(arithmetic, 0, cell.compute_affine(arithmetic, state[0], weights, projected + bias))]


def _compute_gru_step(
    cell: Cell, arithmetic: Arithmetic, state: Sequence[Value], step_inputs: Sequence[Value]
) -> list[Value]:
    """Return the next state `[h]` of a GRU. `step_inputs` is (x·W + input bias, R, recurrent bias, unused)."""
    (h,), (projected, weights, bias, _) = state, step_inputs

    def compute_recurrent_term(x: Value, name: str) -> Value:
        """Compute `x`·R + bias for the gate `name`."""
        return cell.compute_affine(arithmetic, x, cell.slice_gate(weights, name), cell.slice_gate(bias, name))

    update, reset = (
        cell.apply_activation(arithmetic, 0, cell.slice_gate(projected, name) + compute_recurrent_term(h, name))
        for name in "zr"
    )
    if cell.attrs.get("linear_before_reset"):
        recurrent_term = reset * compute_recurrent_term(h, "h")
    else:
        recurrent_term = compute_recurrent_term(cell.round_state(arithmetic, reset * h), "h")
    candidate = cell.apply_activation(arithmetic, 1, cell.slice_gate(projected, "h") + recurrent_term)
    if cell.algorithm.uses_tanh_for_sigmoid:
        return [candidate + update * (h - candidate)]
    return [cell.round_state(arithmetic, (1 - update) * candidate + update * h)]


def _compute_lstm_step(
    cell: Cell, arithmetic: Arithmetic, state: Sequence[Value], step_inputs: Sequence[Value]
) -> list[Value]:
    """Return the next state `[h, c]` of an LSTM. `step_inputs` is (x·W + input bias, R, recurrent bias, peepholes)."""
    (h, c), (projected, weights, bias, peepholes) = state, step_inputs
    preactivations = cell.compute_affine(arithmetic, h, weights, projected + bias)

    def compute_gate(name: str, cell_state: Value) -> Value:
        """Return the activation of the gate `name`, with a peephole on `cell_state` if there are peepholes."""
        x = cell.slice_gate(preactivations, name)
        if peepholes.ndim:
            x = x + peepholes["iof".index(name)] * cell_state
        return cell.apply_activation(arithmetic, 0, x)

    input_gate = compute_gate("i", c)
    forget_gate = 1 - input_gate if cell.attrs.get("input_forget") else compute_gate("f", c)
    retained_state = forget_gate * c
    candidate = cell.apply_activation(arithmetic, 1, cell.slice_gate(preactivations, "c"))
    c = cell.round_state(arithmetic, retained_state + input_gate * candidate)
    output_gate = compute_gate("o", c)
    h = cell.round_state(arithmetic, output_gate * cell.apply_activation(arithmetic, 2, c, cell.algorithm.clips_cell))
    return [h, c]


@dataclass(frozen=True)
class CellType:
    """What distinguishes RNN, GRU and LSTM: the step function, gate letters, activations and number of states."""

    compute_step: Callable[..., list[Value]]
    gate_order: str
    default_activations: Sequence[str]
    state_count: int = 1


_ACTIVATION_OPS = {op.name.lower(): op for op in activations.OPS}


def _generate_activations(
    names: Sequence[str], attrs: dict[str, Any], algorithm: RecurrentAlgorithm
) -> Iterator[Activation]:
    """Yield the function for each activation in `names`; each consumes its alpha and beta from `attrs` in order.

    With `algorithm.uses_tanh_for_sigmoid`, Sigmoid is ½ + ½·tanh(x/2), and other activations use their "definition"
    variant if they have one. Raises ValueError for an unknown name.
    """
    parameter_iterators = {key: iter(attrs.get(f"activation_{key}", ())) for key in ("alpha", "beta")}

    def consume_parameters(**defaults: float) -> dict[str, float]:
        """Return the next unused value of each parameter in `defaults`, or its default if none remains."""
        return {key: next(parameter_iterators[key], value) for key, value in defaults.items()}

    for name in map(str.lower, names):
        if name == "tanh":
            yield lambda arithmetic, x: arithmetic.call("tanh", x)
        elif name == "sigmoid" and algorithm.uses_tanh_for_sigmoid:
            yield _ACTIVATION_OPS[name].get_formula("tanh")
        elif name == "affine":
            yield partial(
                lambda arithmetic, x, alpha, beta: alpha * x + beta, **consume_parameters(alpha=1.0, beta=0.0)
            )
        elif name == "scaledtanh":
            yield partial(
                lambda arithmetic, x, alpha, beta: alpha * arithmetic.call("tanh", beta * x),
                **consume_parameters(alpha=1.0, beta=1.0),
            )
        elif name in _ACTIVATION_OPS:
            op = _ACTIVATION_OPS[name]
            formula = op.get_formula("definition" if algorithm.uses_tanh_for_sigmoid else None)
            yield partial(formula, **consume_parameters(**op.get_signature(op.opset).defaults))
        else:
            raise ValueError(f"it has no activation {name!r}")


def _make_recurrent_formula(cell_type: CellType, algorithm: RecurrentAlgorithm) -> Formula:
    """Return the formula of the recurrent op with `cell_type`, computed with `algorithm`."""

    def compute_outputs(
        arithmetic: Arithmetic, x: Value, w: Value, r: Value, *optional_inputs: Value | None, **attrs: Any
    ) -> list[Value]:
        """Run the cell over the sequence `x` in each direction; return all hidden states, then the final states.

        `optional_inputs` are the bias, the sequence lengths, the initial states and the peepholes. Steps beyond a
        sequence's length give zeros, and the final states of an empty sequence are unspecified. Raises ValueError if
        `w` or `r` does not fit the direction or the gates.
        """
        bias, lengths, *initial_states, peepholes = (*optional_inputs, None, None, None, None, None)[:5]
        reverse_flags = _REVERSE_FLAGS_BY_DIRECTION[attrs["direction"]]
        is_batch_first = attrs.get("layout", 0)
        if w.shape[0] != len(reverse_flags) or r.shape[1] != len(cell_type.gate_order) * r.shape[2]:
            raise ValueError(f"R has shape {list(r.shape)}, which does not fit its direction and its gates")
        if is_batch_first:
            x = x.transpose(1, 0, 2)
            initial_states = [
                None if state_value is None else state_value.transpose(1, 0, 2) for state_value in initial_states
            ]
        step_count = x.shape[0]
        batch_size = x.shape[1]
        hidden_size = r.shape[2]
        activation_count = len(cell_type.default_activations)
        if lengths is None or not algorithm.uses_sequence_lengths:
            end_steps = np.full(batch_size, step_count)
        else:
            end_steps = lengths.data
        active_mask = np.arange(step_count).reshape(-1, 1, 1) < end_steps[:, None]
        activation_names = attrs.get("activations") or [*cell_type.default_activations] * 2
        functions = list(_generate_activations(activation_names, attrs, algorithm))
        zeros = Value(arithmetic, np.zeros((batch_size, hidden_size)))
        zero_bias = Value(arithmetic, np.zeros(r.shape[1]))
        outputs, final_states = [], []
        for direction_index, is_reversed in enumerate(reverse_flags):
            first_activation = direction_index * activation_count
            direction_activations = functions[first_activation : first_activation + activation_count]
            cell = Cell(algorithm, cell_type.gate_order, direction_activations, attrs, arithmetic.dtype)
            biases = None if bias is None else bias[direction_index].reshape(2, -1)
            input_bias = biases[0] if biases and algorithm.adds_input_bias else None
            projected = cell.compute_affine(arithmetic, x, w[direction_index].transpose(1, 0), input_bias)
            recurrent_bias = biases[1] if biases and algorithm.adds_recurrent_bias else zero_bias
            if peepholes and algorithm.uses_peepholes:
                peephole_weights = peepholes[direction_index].reshape(3, hidden_size)
            else:
                peephole_weights = arithmetic.to_value(0.0)
            shared_inputs = (r[direction_index].transpose(1, 0), recurrent_bias, peephole_weights)
            step_order = slice(None, None, -1 if is_reversed != algorithm.reverses_direction else 1)
            state = [
                zeros if state_value is None else state_value[direction_index]
                for state_value in initial_states[: cell_type.state_count]
            ]
            states = arithmetic.run_recurrence(
                partial(_compute_masked_step, cell_type, cell),
                state,
                [Value(arithmetic, active_mask[step_order]), projected[step_order]],
                shared_inputs,
            )
            outputs.append(arithmetic.where(Value(arithmetic, active_mask), states[0][step_order], 0.0))
            final_states.append([state_value[-1] for state_value in states])
        y = stack(outputs, 1)
        stacked_final_states = [
            arithmetic.mark_unspecified(stack(direction_states), end_steps[:, None] == 0)
            for direction_states in zip(*final_states, strict=True)
        ]
        if is_batch_first:
            return [y.transpose(2, 0, 1, 3), *(final_state.transpose(1, 0, 2) for final_state in stacked_final_states)]
        return [y, *stacked_final_states]

    return compute_outputs


def _compute_masked_step(
    cell_type: CellType, cell: Cell, arithmetic: Arithmetic, state: Sequence[Value], step_inputs: Sequence[Value]
) -> list[Value]:
    """Return the state after one step. Batch entries that are false in `step_inputs[0]` keep their state."""
    active_mask, *arguments = step_inputs
    next_state = cell_type.compute_step(cell, arithmetic, state, arguments)
    if active_mask.data.all():
        return next_state
    return [arithmetic.where(active_mask, new, old) for new, old in zip(next_state, state, strict=True)]


def _make_recurrent_tile(layout: NodeLayout, window: Window) -> Tile:
    """Return the tile for `window`: its batch entries and, for a forward pass, only the steps up to its end.

    With sequence lengths, it has all steps. It is the whole node for a batch-first layout or a `window` not of rank 4.
    """
    if layout.attrs.get("layout") or len(window) != 4:
        return tiling_rules.make_full_tile(layout, window)
    x, *other_shapes = layout.shapes
    batch_range = window[2]
    needs_all_steps = layout.attrs["direction"] != "forward" or any(layout.shapes[4:5])
    step_range = range(x[0] if needs_all_steps else window[0].stop)
    inputs = [(step_range, batch_range, range(x[2])), *map(tiling_rules.make_full_window, other_shapes)]
    for input_index, shape in enumerate(layout.shapes[4:7], 4):
        if shape and input_index == 4:  # sequence_lens
            inputs[input_index] = (batch_range,)
        elif shape:  # an initial state
            inputs[input_index] = (range(shape[0]), batch_range, range(shape[2]))
    return Tile(inputs, (step_range, range(layout.output_shape[1]), batch_range, range(layout.output_shape[3])))


def _prepare_weights(inputs: list[Any], *_: Any) -> None:
    """Divide the weights W and R in `inputs` by sqrt(fan-in) in place, as trained weights are scaled.

    Otherwise the network is chaotic, and rounding errors grow until no digit is correct.
    """
    for input_index in 1, 2:
        weights = inputs[input_index]
        inputs[input_index] = round_to_dtype(widen_array(weights) / np.sqrt(weights.shape[-1]), weights.dtype)


def _generate_grid(cell_type: CellType) -> Iterator[Config]:
    """Yield the test configurations of the recurrent op with `cell_type`."""
    gate_count = len(cell_type.gate_order)

    def make_recurrent_config(
        step_count: int,
        hidden_size: int,
        batch_size: int = 2,
        extra_input_count: int = 0,
        is_core: bool = False,
        **attrs: Any,
    ) -> Config:
        """Return a configuration of `step_count` steps, with `extra_input_count` inputs after sequence_lens."""
        direction_count = len(_REVERSE_FLAGS_BY_DIRECTION[attrs.get("direction", "forward")])
        x_shape = [step_count, batch_size, 5]
        state_shape = [direction_count, batch_size, hidden_size]
        if attrs.get("layout"):
            x_shape = [batch_size, step_count, 5]
            state_shape = [batch_size, direction_count, hidden_size]
        shapes: list[Shape | None] = [
            x_shape,
            [direction_count, gate_count * hidden_size, 5],
            [direction_count, gate_count * hidden_size, hidden_size],
            [direction_count, 2 * gate_count * hidden_size],
        ]
        if extra_input_count:
            extra_shapes = [state_shape, state_shape, [direction_count, 3 * hidden_size]]
            shapes += [None, *extra_shapes[:extra_input_count]]
        return Config(
            shapes,
            {"hidden_size": hidden_size} | attrs,
            core=is_core,
            constant=not extra_input_count,
            outputs=1 + cell_type.state_count,
        )

    yield make_recurrent_config(16, 15, is_core=True)
    yield make_recurrent_config(100, 24, batch_size=1, is_core=True)
    yield from (make_recurrent_config(3, size) for size in (1, 2, 4, 7, 17))
    yield from (
        make_recurrent_config(4, 4, batch_size=4, direction=direction) for direction in _REVERSE_FLAGS_BY_DIRECTION
    )
    yield replace(make_recurrent_config(3, 6), shapes=make_recurrent_config(3, 6).shapes[:3], constant=False)
    yield make_recurrent_config(3, 6, extra_input_count=cell_type.state_count)
    yield make_recurrent_config(3, 6, extra_input_count=cell_type.state_count, layout=1)
    yield make_recurrent_config(5, 6, clip=0.5)
    yield from (
        make_recurrent_config(5, 6, extra_input_count=cell_type.state_count, sequence_lens=[5, 3], direction=direction)
        for direction in ("forward", "bidirectional")
    )
    yield make_recurrent_config(3, 6, activations=["Relu"] * len(cell_type.default_activations))
    yield make_recurrent_config(
        3,
        6,
        activations=["HardSigmoid", *cell_type.default_activations[1:]],
        activation_alpha=[0.25],
        activation_beta=[0.5],
    )
    if cell_type.compute_step is _compute_gru_step:
        yield make_recurrent_config(16, 15, is_core=True, linear_before_reset=1)
        yield make_recurrent_config(4, 6, extra_input_count=1, linear_before_reset=1, direction="bidirectional")
    if cell_type.compute_step is _compute_lstm_step:
        yield make_recurrent_config(4, 6, extra_input_count=3)
        yield make_recurrent_config(4, 6, input_forget=1)


def _define_recurrent_op(
    name: str, cell_type: CellType, faulty_gate_orders: Sequence[str] = (), *extra_variants: AlgorithmVariant
) -> Op:
    """Define the recurrent op `name`, with the variants common to all recurrent ops and `extra_variants`.

    Each of `faulty_gate_orders`, a string of gate letters, adds a faulty variant that reads the weights in that order.
    """

    def make_formula(**algorithm_fields: Any) -> Formula:
        """Return the op's formula for `RecurrentAlgorithm(**algorithm_fields)`."""
        return _make_recurrent_formula(cell_type, RecurrentAlgorithm(**algorithm_fields))

    variants = [
        define_accepted_variant(
            "stored state",
            "the form that keeps its state and gates in the tensor's type",
            make_formula(rounds_state=True),
        ),
        define_accepted_variant(
            "gates by tanh", "the form with each sigmoid as ½ + ½·tanh(x/2)", make_formula(uses_tanh_for_sigmoid=True)
        ),
        *(
            define_faulty_variant(
                f"gate order {order}",
                f"the gate order {order} instead of {cell_type.gate_order}",
                make_formula(gate_order=order),
                is_tile_local=True,
            )
            for order in faulty_gate_orders
        ),
        define_faulty_variant(
            "direction", "a sequence that is run in the other direction", make_formula(reverses_direction=True)
        ),
        define_faulty_variant(
            "recurrent bias",
            "a cell whose recurrent bias is left out",
            make_formula(adds_recurrent_bias=False),
            is_tile_local=True,
        ),
        define_faulty_variant(
            "input bias", "a cell whose input bias is left out", make_formula(adds_input_bias=False), is_tile_local=True
        ),
        define_faulty_variant(
            "both biases",
            "a cell whose bias is left out",
            make_formula(adds_input_bias=False, adds_recurrent_bias=False),
            is_tile_local=True,
        ),
        define_faulty_variant(
            "lengths", "a pass with sequence_lens ignored", make_formula(uses_sequence_lengths=False)
        ),
        *extra_variants,
    ]
    return Op(
        name,
        make_formula(),
        list(_generate_grid(cell_type)),
        ("normal(0, 1); uniform(-1, 1)", "uniform(0, 4); uniform(-1, 1)"),
        variants,
        tiling=_make_recurrent_tile,
        prepare_inputs=_prepare_weights,
        required_attributes=lambda shapes: {"hidden_size": shapes[2][-1]} if len(shapes) > 2 else {},
        is_matrix_product=True,
        index_inputs=(4,),
        attribute_choices={"linear_before_reset": FLAG_VALUES, "input_forget": FLAG_VALUES},
    )


_LSTM = CellType(_compute_lstm_step, "iofc", ("Sigmoid", "Tanh", "Tanh"), state_count=2)

OPS = [
    _define_recurrent_op("RNN", CellType(_compute_rnn_step, "i", ("Tanh",))),
    _define_recurrent_op("GRU", CellType(_compute_gru_step, "zrh", ("Sigmoid", "Tanh")), ["rzh"]),
    _define_recurrent_op(
        "LSTM",
        _LSTM,
        ["ifco", "icfo", "ifoc", "icof", "iocf"],
        define_spec_alternative(
            "clipped cell",
            "a clip that also bounds the cell state's activation",
            _make_recurrent_formula(_LSTM, RecurrentAlgorithm(clips_cell=True)),
        ),
        define_faulty_variant(
            "peepholes",
            "a cell whose peepholes are left out",
            _make_recurrent_formula(_LSTM, RecurrentAlgorithm(uses_peepholes=False)),
        ),
    ),
]
