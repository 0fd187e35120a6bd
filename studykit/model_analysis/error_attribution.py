"""Attribute a model's output error to its nodes. docs/models.md explains the method.

Exact evaluations of the model are perturbed by the errors that the provider's nodes made, each with its own
signs. The inner products of their final errors give each node's share, with far fewer evaluations than nodes.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..arithmetic import Arithmetic
from ..case import Case
from ..errors import InputError
from ..formats import Array, is_float, widen_array
from ..graph import GraphInterpreter, Tensor
from ..graph.perturbed_ensemble import PerturbedEnsemble
from ..graph.topological_sort import get_input_names
from ..ops.data_movement import DATA_MOVEMENT_OPS
from ..ulp import ATTENTION_MASK_THRESHOLD, compute_relative_error

_EQUATIONS_PER_NODE = 1.25  # an ensemble of k members gives k(k + 1)/2 equations
_MAX_ENSEMBLE_SIZE = 40
# Up to this product of node count and element count, each node gets its own member, which makes the shares exact.
_MAX_EXACT_ATTRIBUTION_WORK = 2**26
_OUTPUT_SAMPLE_SIZE = 2**16  # elements of each output
# A relative error that rounding cannot cause, so that it is attributed to an earlier infinity.
_CORRUPTION_THRESHOLD = 1 / 16


@dataclass(frozen=True)
class OverflowOrigin:
    """The first node at which the provider's result is not finite although the exact result is."""

    largest_exact_value: float  # the exact result of largest magnitude among those elements
    reaches_output: bool = False


class ErrorAttribution:
    """Runs the exact evaluation and its perturbed ensemble alongside a provider's layer outputs.

    Layers are identified by their index among the model's nodes.
    """

    def __init__(self, model: Case) -> None:
        """Prepare the exact evaluation of `model`, and the perturbed copies of it (the ensemble's members).

        Each compute node gets its own member if that is no more costly, or within `_MAX_EXACT_ATTRIBUTION_WORK`.
        Otherwise at most `_MAX_ENSEMBLE_SIZE` members each receive every node's error with a random sign.
        """
        self._interpreter = interpreter = GraphInterpreter(model, Arithmetic())
        compute_indices = [index for index, node in enumerate(interpreter.nodes) if node.op not in DATA_MOVEMENT_OPS]
        node_count = len(compute_indices)
        self._column_by_node = {node_index: column for column, node_index in enumerate(compute_indices)}
        ensemble_size = min(math.ceil(math.sqrt(2 * _EQUATIONS_PER_NODE * node_count)), _MAX_ENSEMBLE_SIZE)
        # The sign with which each member (row) receives the error of each node (column).
        self._signs = np.random.default_rng(0).integers(0, 2, (ensemble_size, node_count)) * 2.0 - 1
        exact_attribution_work = node_count * (model.size + _OUTPUT_SAMPLE_SIZE)
        if node_count <= ensemble_size or exact_attribution_work <= _MAX_EXACT_ATTRIBUTION_WORK:
            self._signs = np.eye(node_count)
        self._ensemble = PerturbedEnsemble(interpreter, len(self._signs))
        self._next_index = 0
        self._error_sources: dict[str, frozenset[int]] = {}  # the nodes whose errors each tensor carries
        self._untracked_nodes: set[int] = set()  # nodes whose errors reached a node that the oracle cannot evaluate
        # For each tensor with a spurious infinity or NaN, the index of the node where it originated.
        self._overflow_origin_by_tensor: dict[str, int] = {}
        self._output_errors: list[Array] = []  # for each output, its relative errors: members × elements
        self.overflow_origins: dict[int, OverflowOrigin] = {}

    def add_layer(self, layer_index: int, outputs: Mapping[str, Array], errors: Mapping[str, Array]) -> float | None:
        """Evaluate the nodes up to `layer_index`, and add that layer's own `errors` to the perturbed evaluations.

        Return the relative RMS distance of the provider's first output in `outputs` from the exact evaluation, or None
        if that is unavailable, not a float or of another shape. Outputs that the oracle cannot evaluate, and indices
        and masks, take the provider's values.
        """
        interpreter, ensemble = self._interpreter, self._ensemble
        for index in range(self._next_index, layer_index + 1):  # includes the Constant nodes, which are not layers
            with contextlib.suppress(InputError):
                interpreter.run_node(index)
        node = interpreter.nodes[layer_index]
        is_evaluated = ensemble.run_node(layer_index)
        error_sources = frozenset[int]().union(*(self._error_sources.get(name, ()) for name in get_input_names(node)))
        first_exact = interpreter.live_tensors.get(next(iter(outputs), ""))
        for name, array in outputs.items():
            exact = interpreter.live_tensors.get(name)
            if not (is_evaluated and isinstance(exact, Tensor) and exact.value.shape == array.shape):
                self._untracked_nodes |= error_sources | {layer_index}
                self._reset_tensor(name, array)
            elif _can_carry_error(node.op, array):
                self._error_sources[name] = error_sources | {layer_index}
                self._add_perturbation(layer_index, name, array, errors.get(name))
            else:  # use the provider's indices and masks, so that every evaluation selects the same elements
                self._reset_tensor(name, array)
        for index in range(self._next_index, layer_index + 1):
            interpreter.release_tensors(index)
            ensemble.release_tensors(index)
        self._error_sources = {
            name: source_indices
            for name, source_indices in self._error_sources.items()
            if name in interpreter.live_tensors
        }
        self._next_index = layer_index + 1
        if not isinstance(first_exact, Tensor) or not is_float(first_exact.dtype):
            return None
        array = next(iter(outputs.values()))
        return compute_relative_error(array, first_exact.value.data) if array.shape == first_exact.value.shape else None

    def _reset_tensor(self, name: str, array: Array) -> None:
        """Set tensor `name` to the provider's `array` and discard its perturbations."""
        self._interpreter.set_tensor(name, array)
        self._ensemble.reset_tensor(name)

    def _add_perturbation(self, layer_index: int, name: str, array: Array, error: Array | None) -> None:
        """Add `error` to tensor `name` in each ensemble member, with that member's sign for the responsible node.

        If `name` is a model output, also record a sample of each member's relative error.
        """
        exact = self._interpreter.get_value(name).data
        source_index, error = self._attribute_overflow(layer_index, name, array, exact, error)
        if error is not None and source_index in self._column_by_node and error.any():
            signs = self._signs[:, self._column_by_node[source_index]]
            values = self._ensemble.get_values(name)
            perturbed = [_add_signed_error(x, error, sign) for x, sign in zip(values, signs, strict=True)]
            self._ensemble.set_values(name, perturbed)
        if name in self._interpreter.case.outputs and name in self._ensemble.perturbed_names:
            stride = 1 + exact.size // _OUTPUT_SAMPLE_SIZE
            sample = exact.ravel()[::stride] * 1.0
            deviations = np.array([member.ravel()[::stride] - sample for member in self._ensemble.get_values(name)])
            is_usable = (np.abs(sample) < ATTENTION_MASK_THRESHOLD) & np.isfinite(deviations).all(0)
            self._output_errors.append(deviations[:, is_usable] / (np.linalg.norm(sample[is_usable]) or 1))

    def _attribute_overflow(
        self, layer_index: int, name: str, array: Array, exact: Array, error: Array | None
    ) -> tuple[int, Array | None]:
        """Return (the index of the node to attribute the error of tensor `name` to, the error to inject).

        Normally that is `layer_index` and `error`, with non-finite errors and those of attention masks set to 0. Where
        `array` is not finite but `exact` is, the node at which that began is recorded in `overflow_origins`. If only an
        input had such values, and the relative error exceeds `_CORRUPTION_THRESHOLD`, return that node and `array -
        exact`. A non-float `array` returns `error` unchanged.
        """
        if not is_float(array.dtype):
            return layer_index, error
        values = widen_array(array)
        is_spurious = ~np.isfinite(values) & np.isfinite(exact)
        input_origins = [
            self._overflow_origin_by_tensor[input_name]
            for input_name in get_input_names(self._interpreter.nodes[layer_index])
            if input_name in self._overflow_origin_by_tensor
        ]
        if is_spurious.any():
            reaches_output = name in self._interpreter.case.outputs
            if input_origins:
                origin = input_origins[0]
                largest_exact_value = self.overflow_origins[origin].largest_exact_value
                reaches_output = reaches_output or self.overflow_origins[origin].reaches_output
            else:
                origin = layer_index
                overflowed_values = exact[is_spurious]
                largest_exact_value = float(overflowed_values[np.abs(overflowed_values).argmax()])
            self._overflow_origin_by_tensor[name] = origin
            self.overflow_origins[origin] = OverflowOrigin(largest_exact_value, reaches_output)
        elif input_origins and compute_relative_error(values, exact) > _CORRUPTION_THRESHOLD:
            return input_origins[0], np.nan_to_num(values - exact, posinf=0, neginf=0)
        if error is None:
            return layer_index, None
        # A mask that saturates still masks, but an error of its size would cancel it in an ensemble member.
        is_mask = (values <= -ATTENTION_MASK_THRESHOLD) & (exact <= -ATTENTION_MASK_THRESHOLD)
        return layer_index, np.where(np.isfinite(error) & ~is_mask, error, 0)

    def compute_shares(self) -> dict[int, float | None]:
        """Return each layer's share of the outputs' squared error; None where an op without a reference hides it.

        If overflows reach an output, the layers where they originate share it equally, and all others get 0.
        """
        node_indices = range(len(self._interpreter.nodes))
        overflow_indices = [index for index, origin in self.overflow_origins.items() if origin.reaches_output]
        if overflow_indices:
            return {node_index: (node_index in overflow_indices) / len(overflow_indices) for node_index in node_indices}
        products = np.zeros((len(self._signs),) * 2)
        for output_errors in self._output_errors:
            products = products + output_errors @ output_errors.T
        variances = _fit_variances(self._signs, products)
        shares = dict(zip(self._column_by_node, (variances / (variances.sum() or 1)).tolist(), strict=True))
        return {
            node_index: None if node_index in self._untracked_nodes else shares.get(node_index, 0.0)
            for node_index in node_indices
        }

    def get_exact_outputs(self) -> Sequence[Array | None]:
        """Return the exact model outputs once every layer has been added; None for any that is unavailable."""
        tensors = [self._interpreter.live_tensors.get(name) for name in self._interpreter.case.outputs]
        return [tensor.value.data if isinstance(tensor, Tensor) else None for tensor in tensors]


def _can_carry_error(op: str, output: Array) -> bool:
    """Return True if `output` is a float or an integer of under 32 bits, or if the name `op` ends in "Integer".

    Other outputs are taken to be indices, shapes or booleans.
    """
    is_narrow_integer = output.itemsize < 4 and output.dtype.kind != "b"
    return is_float(output.dtype) or is_narrow_integer or op.endswith("Integer")


def _add_signed_error(values: Array, error: Array, sign: float) -> Array:
    """Return `values` plus or minus `error` according to `sign`; unchanged if `sign` is 0."""
    if not sign:
        return np.asarray(values)
    return np.asarray(values + error if sign > 0 else values - error)


def _fit_variances(signs: Array, products: Array) -> Array:
    """Return the w ≥ 0 that minimizes the Frobenius norm of signs·diag(w)·signsᵀ − products / trace(products).

    Return zeros if `signs` is empty or `products` is all zero.
    """
    from scipy.optimize import nnls  # its import takes half a second

    if not signs.size or not products.any():
        return np.zeros(signs.shape[1])
    # One equation for each pair of members that perturb a common node. The matrix is symmetric, so a pair off the
    # diagonal counts twice.
    rows, columns = np.nonzero(np.triu(np.abs(signs) @ np.abs(signs).T))
    scales = np.where(rows == columns, 1, math.sqrt(2))
    coefficients = signs[rows] * signs[columns] * scales[:, None]
    variances, _ = nnls(coefficients, products[rows, columns] * scales / products.trace())
    return variances
