"""Faults of a case's vectors of parameters: a bias that is left out or added twice, and wrong indices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..bounds.oracle import Oracle, Variant
from ..case import Case
from ..formats import Array, is_float
from ..graph import EvaluationOptions, TensorScaling
from ..ops.data_movement import DATA_MOVEMENT_OPS
from ..verdicts import Verdict

_BIAS_INPUT_INDEX = 2  # of the ops in _BIASED_OPS
_BIASED_OPS = (
    *("Gemm", "Conv", "ConvTranspose"),
    *("LayerNormalization", "GroupNormalization", "InstanceNormalization", "BatchNormalization"),
)
_LANE_COUNTS = (2, 4, 8)
_MAX_EDITED_VECTORS = 6  # a model has too many to try each; a shift also correlates with the loss of the vector


def generate_bias_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield the faults that leave out one bias, or add it twice."""
    for name in _list_bias_tensors(oracle):
        for factor, description in (0.0, "left out"), (2.0, "added twice"):
            options = EvaluationOptions(tensor_scaling=TensorScaling(frozenset([name]), factor))
            yield Variant("bias", Verdict.WRONG, f"the bias {name!r} {description}", options)


def _list_bias_tensors(oracle: Oracle) -> list[str]:
    """Return the names of the case's float vectors that are added to a result, directly or after a Cast or a reshape."""
    sources = {name: name for name in _list_vectors(oracle)}
    bias_names = []
    for node in oracle.case.nodes:
        is_conversion = node.op == "Cast" or (node.op in DATA_MOVEMENT_OPS and DATA_MOVEMENT_OPS[node.op].is_reshape)
        if (is_conversion or node.op == "Slice") and node.inputs[0] in sources:
            sources[node.outputs[0]] = sources[node.inputs[0]]
        elif node.op in _BIASED_OPS:
            bias_names += [sources.get(name) for name in node.inputs[_BIAS_INPUT_INDEX : _BIAS_INPUT_INDEX + 1]]
        elif node.op == "Add" and not all(name in sources for name in node.inputs):
            bias_names += [sources.get(name) for name in node.inputs]
    return [name for name in dict.fromkeys(bias_names) if name]


def _list_vectors(oracle: Oracle) -> list[str]:
    """Return the names of the case's float tensors that have several elements along one axis only."""
    return [
        name
        for name, tensor in oracle.case.tensors.items()
        if is_float(tensor.dtype) and 1 < tensor.size == max(tensor.shape, default=0)
    ]


@dataclass(frozen=True)
class _VectorRewrite:
    """Applies `edit`, with `argument`, to the case's tensor `name`."""

    name: str
    edit: Callable[[Array, int], Array]
    argument: int

    def __call__(self, case: Case) -> Case:
        """Return `case` with that tensor edited."""
        inputs, constants = (
            {
                name: self.edit(tensor, self.argument) if name == self.name else tensor
                for name, tensor in tensors.items()
            }
            for tensors in (case.inputs, case.constants)
        )
        return replace(case, inputs=inputs, constants=constants)


def _repeat_first_lane(vector: Array, lane_count: int) -> Array:
    """Return `vector` with each group of `lane_count` elements set to the group's first."""
    return vector.ravel()[np.arange(vector.size) // lane_count * lane_count].reshape(vector.shape)


def _move_to_axis(vector: Array, axis: int) -> Array:
    """Return `vector` shaped to broadcast along the negative `axis`."""
    return vector.reshape(-1, *[1] * (-axis - 1))


def _make_vector_fault(name: str, description: str, rewrite: _VectorRewrite) -> Variant:
    """Return the position-dependent fault `name` that applies `rewrite`."""
    return Variant(name, Verdict.WRONG, description, EvaluationOptions(rewrite=rewrite), is_position_dependent=True)


def generate_shift_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield the faults that read a vector of parameters one index too early or too late."""
    bias_names = _list_bias_tensors(oracle)
    for name in _list_vectors(oracle)[-_MAX_EDITED_VECTORS:]:
        description = f"the {'bias' if name in bias_names else 'input'} {name!r} shifted by one index"
        for offset in 1, -1:
            yield _make_vector_fault("shift", description, _VectorRewrite(name, np.roll, offset))


def generate_broadcast_faults(oracle: Oracle) -> Iterator[Variant]:
    """Yield the faults that apply a graph's vector along the wrong axis, or give a group of lanes one value of it."""
    rank = max(len(expectation.shape) for expectation in oracle.baseline_bounds)
    for name in _list_vectors(oracle)[-_MAX_EDITED_VECTORS:] if len(oracle.compute_ops) > 1 else ():
        for axis in range(-rank, 0):
            description = f"{name!r} applied along axis {rank + axis}"
            yield _make_vector_fault("axis", description, _VectorRewrite(name, _move_to_axis, axis))
        for lane_count in _LANE_COUNTS:
            description = f"each vector of {lane_count} channels using its first lane's value of {name!r}"
            yield _make_vector_fault("lane", description, _VectorRewrite(name, _repeat_first_lane, lane_count))
