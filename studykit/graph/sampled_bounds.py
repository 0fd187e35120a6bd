"""Sampled error bounds for deep graphs. docs/models.md explains the method.

A bound propagated through hundreds of nodes admits anything. So each node gets only the budget of its own
roundings, and a few copies of the graph propagate random errors of that size. Only the last few nodes (the
tail), where a Relu, a Softmax or an ArgMax shapes the errors, use propagated bounds again.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..arithmetic import BudgetArithmetic
from ..arithmetic.bound_variants import hash_to_uniform
from ..arithmetic.summation_bounds import SIGMAS
from ..case import Case, Node
from ..formats import Array, flatten_readonly, is_float
from ..jit import compile_cached
from ..ops import OPS, MissingFormulaError
from ..ops.data_movement import DATA_MOVEMENT_OPS
from .interpreter import GraphInterpreter
from .node_evaluation import DEFAULT_EVALUATION_OPTIONS, EvaluationOptions, RowCenteredNoise, Tensor
from .perturbed_ensemble import PerturbedEnsemble
from .rewrites import SLICE_CONCAT_NODE_NAME, split_large_weights
from .shape_nodes import find_shape_nodes
from .topological_sort import get_input_names, sort_topologically

# A bound that is propagated through a sum forgets which errors cancel later. One transformer layer has nine in a row.
MIN_DEEP_MIXING_COUNT = 8
COPY_COUNT = 4  # on real models, their deviations agree within 15%
# A graph under this many elements has few results to pool, so it gets more copies, which are cheap.
_SMALL_GRAPH_SIZE = 2**20
_SMALL_GRAPH_COPY_COUNT = 8
_MAX_TAIL_DEPTH = 8  # compute nodes on the path to one output
_ROW_WISE_OPS = ("Softmax", "LogSoftmax")
STEP_FUNCTION_OPS = ("Floor", "Ceil", "Round", "Sign", "Hardmax")
_RANKING_OPS = ("ArgMax", "ArgMin", "TopK", "Hardmax")
COMPARISON_OPS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_BIAS_FRACTION = 1 / 2  # the fraction of a node's deviation common to all its results, if they can be biased
# A discontinuity within this many modelled deviations may be crossed. Real errors are under half the modelled.
_STEP_DISTANCE_SIGMAS = 3.0
_MIN_ROW_LENGTH = 16  # a shorter row is too small a sample to estimate its noise
_LONG_ROW_LENGTH = 256
_CORRELATION_SAMPLE_SIZE = 2**16  # elements used to estimate the correlation between errors


def is_deep_graph(case: Case) -> bool:
    """Return True if a path through `case` has at least MIN_DEEP_MIXING_COUNT ops that mix elements.

    A bound that is propagated so far is uninformative, so it is not computed. Elementwise ops and shape arithmetic do
    not count. Composite nodes must already be inlined.
    """
    mixing_nodes = {id(node) for node in case.nodes if node.op in OPS and not OPS[node.op].is_pointwise}
    if len(mixing_nodes) < MIN_DEEP_MIXING_COUNT:
        return False
    mixing_nodes -= {id(node) for node in find_shape_nodes(case)}
    depths: dict[str, int] = {}
    for node in sort_topologically(case):
        input_depth = max((depths.get(name, 0) for name in get_input_names(node)), default=0)
        depths |= dict.fromkeys(node.outputs, input_depth + (id(node) in mixing_nodes))
    return max(depths.values()) >= MIN_DEEP_MIXING_COUNT


@compile_cached(nogil=True, error_model="numpy")
def _add_perturbation(exact: Array, variance: Array, copy: Array, seed: int, bias: float, out: Array) -> None:
    """Write `copy` plus a pseudo-random uniform error of `variance` to `out`.

    `bias` standard deviations are added where `exact` is positive, and subtracted elsewhere. The error is a hash of
    `exact` and `seed`, so equal values get equal errors, as in real rounding. An infinite variance gives NaN.
    """
    for i in range(exact.size):
        error = math.sqrt(3) * hash_to_uniform(exact[i], seed) + (bias if exact[i] > 0 else -bias)
        out[i] = copy[i] + math.sqrt(variance[i]) * error if variance[i] < np.inf else np.nan


class SampledBoundInterpreter(GraphInterpreter):
    """Graph interpreter that estimates each output's error bound from an ensemble of perturbed copies."""

    def __init__(
        self,
        case: Case,
        arithmetic: BudgetArithmetic,
        options: EvaluationOptions = DEFAULT_EVALUATION_OPTIONS,
        control_tensors: Sequence[str] = (),
    ) -> None:
        """Prepare to evaluate `case`, with the nodes from `_find_tail_nodes` ordered last.

        `control_tensors` names the tensors that selected a branch or a loop's trip count. Large weights are split, and
        `options.quantizes_eagerly` is forced on.
        """
        case, folded_constants = split_large_weights(case, options.folded_constants)
        nodes = sort_topologically(case)
        tail = _find_tail_nodes(nodes, case.outputs, _find_constant_tensors(case, nodes))
        body = [node for node_index, node in enumerate(nodes) if node_index not in tail]
        ordered_case = replace(case, nodes=[*body, *(nodes[node_index] for node_index in sorted(tail))])
        super().__init__(
            ordered_case, arithmetic, replace(options, folded_constants=folded_constants, quantizes_eagerly=True)
        )
        self.budget_arithmetic = arithmetic
        self.control_tensor_names = set(control_tensors)
        self.body_node_count = len(body)
        self.constant_names = _find_constant_tensors(case, nodes)
        self.ensemble = PerturbedEnsemble(
            self, _SMALL_GRAPH_COPY_COUNT if case.size < _SMALL_GRAPH_SIZE else COPY_COUNT
        )
        self.control_flow_error: MissingFormulaError | None = None

    def run(self) -> list[Tensor | MissingFormulaError]:
        """Evaluate the graph, and return each output with its sampled bound, or the reason why it has no reference.

        No output has a reference if rounding may change the control flow. This resets the arithmetic's bias and sample
        size statistics, sets its `has_normwise_error`, and turns `quantizes_eagerly` off.
        """
        with np.errstate(all="ignore"):
            for index in range(self.body_node_count):
                self._run_perturbed_node(index)
                self.release_tensors(index)
                self.ensemble.release_tensors(index)
            self.budget_arithmetic.allows_bias = True
            self.budget_arithmetic.has_normwise_error = True
            self.budget_arithmetic.effective_sample_size = np.inf
            row_noise = {name: self._estimate_row_noise(self._find_error_source(name)) for name in self.case.outputs}
            for name in self.ensemble.perturbed_names & self.live_tensors.keys():
                self._attach_sampled_bound(name)
            self.options = replace(self.options, quantizes_eagerly=False)  # only the copies need the producer's step
            for index in range(self.body_node_count, len(self.nodes)):
                self.run_node(index)
                self.release_tensors(index)
            outputs = [self.control_flow_error or self.get_output(name) for name in self.case.outputs]
        return [
            _attach_row_noise(output, row_noise[name]) if isinstance(output, Tensor) else output
            for name, output in zip(self.case.outputs, outputs, strict=True)
        ]

    def _find_error_source(self, name: str) -> str:
        """Trace the output `name` back through the tail's Cast, Identity and constant Add nodes; return that tensor.

        It has the same errors as the output, except for those nodes' roundings.
        """
        for node in reversed(self.nodes[self.body_node_count :]):
            variable_inputs = [input_name for input_name in node.inputs if input_name not in self.constant_names]
            if name in node.outputs and node.op in ("Cast", "Identity", "Add") and len(variable_inputs) == 1:
                name = variable_inputs[0]
        return name

    def _estimate_row_noise(self, name: str) -> tuple[Array, RowCenteredNoise] | None:
        """Return the error variance of tensor `name`, and its noise after subtracting each row's mean error.

        A row is the last axis. Return None if the tensor is unperturbed or integer, has rows shorter than
        _MIN_ROW_LENGTH, or is not finite in some copy.
        """
        tensor = self.live_tensors.get(name)
        if name not in self.ensemble.perturbed_names or not isinstance(tensor, Tensor) or tensor.value.is_integer:
            return None
        exact, copies = tensor.value.data, self.ensemble.get_values(name)
        if not exact.ndim or exact.shape[-1] < _MIN_ROW_LENGTH or not all(np.isfinite(copy).all() for copy in copies):
            return None
        centred = [copy - (copy - exact).mean(-1, keepdims=True) for copy in copies]
        variance = _estimate_pooled_variance(exact, centred)
        row_noise = RowCenteredNoise(variance, _estimate_effective_sample_size(exact, centred, variance))
        return _estimate_pooled_variance(exact, copies), row_noise

    def _run_perturbed_node(self, index: int) -> None:
        """Evaluate node `index` in the base and in every copy, then add its local errors to the copies.

        Nodes with only constant outputs run in the base alone. If a copy fails or changes shape, the outputs are marked
        as having no reference; if a control tensor changes, `control_flow_error` is set.
        """
        node = self.nodes[index]
        self.budget_arithmetic.allows_bias = False
        self.run_node(index)
        outputs = {name: output for name in node.outputs if isinstance(output := self.live_tensors.get(name), Tensor)}
        # A weight's errors count as local errors of its consumer.
        if not outputs or self.constant_names.issuperset(outputs):
            return
        if not self.ensemble.run_node(index):
            self._mark_shape_unsupported(node, outputs)
            return
        discrete_outputs = [
            name
            for name, output in outputs.items()
            if node.op in STEP_FUNCTION_OPS or output.dtype.itemsize == 1 or output.value.is_integer
        ]
        if discrete_outputs and not self._cross_nearby_steps(index, discrete_outputs):
            self._mark_shape_unsupported(node, outputs)
            return
        for name, tensor in outputs.items():
            self._transfer_local_errors(name, tensor, index)
            if name in self.control_tensor_names and any(
                (copy != tensor.value.data).any() for copy in self.ensemble.get_values(name)
            ):
                self.control_flow_error = MissingFormulaError(
                    "a way to follow a branch or a loop that rounding may decide"
                )

    def _mark_shape_unsupported(self, node: Node, output_names: Iterable[str]) -> None:
        """Mark `output_names` as having no reference, because rounding can change the output shape of `node`."""
        error = MissingFormulaError(f"a way to follow a shape of {node.op} that rounding may decide")
        self.live_tensors |= dict.fromkeys(output_names, error)

    def _transfer_local_errors(self, name: str, tensor: Tensor, index: int) -> None:
        """Add random errors sized by the error terms of `tensor` to its copies, and clear those terms in the base.

        `tensor` is the output `name` of node `index`, and its rounding to the storage format is included. For an
        uncertain integer, the copies alternate between the two ends of its `result_range`. An integer tensor with
        unspecified elements and no `result_range` is marked as having no reference instead.
        """
        value, effective_format = tensor.value, tensor.effective_format
        storage_format = effective_format
        if is_float(tensor.dtype):
            storage_format = self.arithmetic.arithmetic_model.get_storage_format(tensor.dtype)
        if tensor.is_finer_than(storage_format) and tensor.dtype.itemsize > 1:
            value = self.arithmetic.round(value, storage_format)
            effective_format = storage_format
        self.live_tensors[name] = replace(
            tensor,
            value=replace(value.without_error(), padding_mask=tensor.value.padding_mask),
            effective_format=effective_format,
        )
        if value.error_bound is None or value.error_variance is None:
            return
        copies = self.ensemble.get_values(name)
        variance = flatten_readonly(np.where(value.error_bound < np.inf, value.error_variance, np.inf))
        for copy_index, copy in enumerate(copies):
            seed = index * len(copies) + copy_index
            sign = 1 if (index + copy_index) % 2 else -1
            if not value.is_integer:
                out = np.empty(value.shape)
                bias = _BIAS_FRACTION * hash_to_uniform(1.0, seed) * math.sqrt(3) * self.budget_arithmetic.allows_bias
                _add_perturbation(
                    flatten_readonly(value.data), variance, flatten_readonly(copy), seed, bias, out.reshape(-1)
                )
                copies[copy_index] = out
            elif value.result_range:  # at a tie, half of the copies go each way
                is_tie = (value.error_bound > 0) & (copy == value.data)
                copies[copy_index] = np.where(is_tie, value.result_range[sign > 0], copy).astype(copy.dtype)
            elif (value.error_bound == np.inf).any():
                self.live_tensors[name] = MissingFormulaError(
                    f"a way to follow integers of {self.nodes[index].op} that ONNX leaves open"
                )
                return
        self.ensemble.set_values(name, copies)

    def _cross_nearby_steps(self, index: int, discrete_outputs: Sequence[str]) -> bool:
        """Force the copies to cross the nearby discontinuities of node `index`; return False if a copy fails.

        A step function hides small errors, except in the rare element near a step. Four copies would miss that
        element, but a provider may not. So in each row where no copy crosses a step unforced, one copy of each pair
        crosses every step within _STEP_DISTANCE_SIGMAS deviations. Ranking ops are forced in every row. Does nothing if
        the node has no perturbed float input.
        """
        node = self.nodes[index]
        ensemble = self.ensemble
        (primary_output, *other_outputs) = discrete_outputs
        sources = [
            name
            for name in get_input_names(node)
            if name in ensemble.perturbed_names and not self.get_value(name).is_integer
        ]
        if not sources:
            return True
        unforced_values = {name: ensemble.get_values(name) for name in (*sources, *filter(None, node.outputs))}
        base_output = self.get_value(primary_output).data
        crossing_mask = np.any([copy != base_output for copy in unforced_values[primary_output]], axis=0)
        if node.op in _RANKING_OPS:
            has_natural_crossing = np.zeros((), bool)
        else:
            has_natural_crossing = crossing_mask.any(_get_long_row_axes(crossing_mask.shape), keepdims=True)
        if node.op in COMPARISON_OPS and len(sources) == 2:  # a value is compared with itself, as in x == max(x)
            is_equal = [a == b for a, b in zip(*(unforced_values[name] for name in sources), strict=True)]
            has_natural_crossing = has_natural_crossing | np.all(is_equal, axis=0)
        if has_natural_crossing.all():
            return True
        for name in sources:
            base = self.get_value(name).data
            variance = np.nan_to_num(_estimate_pooled_variance(base, unforced_values[name]), posinf=0)
            max_offset = _STEP_DISTANCE_SIGMAS * np.sqrt(variance)
            offsets = [
                _make_perturbation_signs(node, base, pair_index) * max_offset
                for pair_index in range(len(ensemble.interpreters) // 2)
            ]
            ensemble.set_values(name, [base + sign * offset for offset in offsets for sign in (1, -1)])
        if not ensemble.run_node(index):
            return False
        for copy_index, forced_values in enumerate(ensemble.get_values(primary_output)):
            # A changed zero point would shift every step.
            if all(
                np.array_equal(ensemble.get_values(name)[copy_index], unforced_values[name][copy_index])
                for name in other_outputs
            ):
                unforced_values[primary_output][copy_index] = np.where(
                    has_natural_crossing, unforced_values[primary_output][copy_index], forced_values
                )
        for name, values in unforced_values.items():
            ensemble.set_values(name, values)
        return True

    def _attach_sampled_bound(self, name: str) -> None:
        """Give the base's tensor `name` the error bound and variance estimated from its copies.

        Where the copies differ, a boolean gets a bound of 1 and an integer wider than 16 bits is unspecified. Other
        types may lower the arithmetic's `effective_sample_size`. A tensor without a reference is skipped.
        """
        tensor = self.live_tensors[name]
        if not isinstance(tensor, Tensor):
            return
        value, copies = tensor.value, self.ensemble.get_values(name)
        if value.is_integer and (tensor.dtype.itemsize > 2 or tensor.dtype.kind == "b"):  # indices are categorical
            differs = np.any([copy != value.data for copy in copies], axis=0)
            if tensor.dtype.kind == "b":
                value = self.arithmetic.add_error_bound(value, differs * 1.0)
            else:
                value = self.arithmetic.mark_unspecified(value, differs)
        else:
            variance = _estimate_pooled_variance(value.data * 1.0, copies)
            if variance.any():
                min_bound = np.minimum(variance > 0, value.is_integer)  # an integer changes by at least 1
                value = replace(
                    value, error_bound=np.maximum(SIGMAS * np.sqrt(variance), min_bound), error_variance=variance
                )
                self.budget_arithmetic.effective_sample_size = min(
                    self.budget_arithmetic.effective_sample_size,
                    _estimate_effective_sample_size(value.data, copies, variance),
                )
        self.live_tensors[name] = replace(tensor, value=value)


def _get_long_row_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the fewest trailing axes of `shape` that hold _LONG_ROW_LENGTH elements, or all axes if none do.

    If no element of such a row crosses a step, its errors are far smaller than a step.
    """
    first_axis = next((axis for axis in reversed(range(len(shape))) if math.prod(shape[axis:]) >= _LONG_ROW_LENGTH), 0)
    return tuple(range(first_axis, len(shape)))


def _attach_row_noise(output: Tensor, noise_estimate: tuple[Array, RowCenteredNoise] | None) -> Tensor:
    """Return `output` with its `row_centered_noise` set from `noise_estimate`, a result of `_estimate_row_noise`.

    The variance that the final nodes added after that estimate is included. Return `output` unchanged if
    `noise_estimate` is None or has another shape, or if `output` is integer or error-free.
    """
    if (
        noise_estimate is None
        or output.value.error_variance is None
        or noise_estimate[0].shape != output.value.shape
        or output.value.is_integer
    ):
        return output
    body_variance, row_noise = noise_estimate
    tail_variance = np.maximum(output.value.error_variance - body_variance, 0)
    return replace(output, row_centered_noise=replace(row_noise, variance=row_noise.variance + tail_variance))


def _make_perturbation_signs(node: Node, base: Array, pair_index: int) -> Array:
    """Return a ±1 direction for each element of `base`, for the pair of copies `pair_index`.

    Signs are random, except that for the first pair of a ranking op they alternate by rank, so that each
    element may overtake its neighbour.
    """
    if node.op in _RANKING_OPS and pair_index == 0 and base.ndim:
        axis = node.attrs.get("axis", 0 if node.op.startswith("Arg") else -1)
        return np.argsort(np.argsort(base, axis), axis) % 2 * 2.0 - 1
    return np.random.default_rng(pair_index).integers(0, 2, base.shape) * 2.0 - 1


def _estimate_pooled_variance(exact: Array, copies: Sequence[Array]) -> Array:
    """Estimate each element's mean square error from the differences between `copies` and `exact`.

    The estimate is the larger of the element's own and the one pooled from its row and column. It is 0 where `exact` is
    not finite, and otherwise infinite where a copy is not.
    """
    mean_squares = np.zeros(exact.shape)
    for copy in copies:
        mean_squares += np.where((copy == exact) | np.isnan(exact), 0, (copy - exact) ** 2) / len(copies)
    mean_squares = np.nan_to_num(mean_squares, nan=np.inf, posinf=np.inf)
    if not mean_squares.size:
        return mean_squares
    matrix = np.where(mean_squares < np.inf, mean_squares, 0).reshape(-1, exact.shape[-1] if exact.ndim else 1)
    row_means = matrix.mean(1, keepdims=True)
    column_factors = (matrix / np.where(row_means > 0, row_means, 1)).mean(0)
    if matrix.shape[1] < _MIN_ROW_LENGTH:
        row_means = np.maximum(row_means, np.median(row_means))
    pooled_variance = (row_means * np.maximum(column_factors, 1)).reshape(exact.shape)
    return np.where(np.isfinite(exact), np.maximum(mean_squares, pooled_variance), 0)


def _estimate_effective_sample_size(exact: Array, copies: Sequence[Array], variance: Array) -> float:
    """Estimate how many independent errors a tensor has, from the correlation between the errors of `copies`.

    Two samples of n independent errors have an expected squared correlation of 1/n. The result is at least 1, and is 1
    if no correlation can be measured. Large tensors are subsampled.
    """
    stride = 1 + exact.size // _CORRELATION_SAMPLE_SIZE
    scale = np.sqrt(variance.ravel()[::stride])
    errors = np.nan_to_num(
        [(copy.ravel()[::stride] - exact.ravel()[::stride] * 1.0) / scale for copy in copies], posinf=0, neginf=0
    )
    gram_matrix = errors @ errors.T
    norm_products = np.outer(gram_matrix.diagonal(), gram_matrix.diagonal())
    pair_mask = np.triu(norm_products > 0, 1)
    if not gram_matrix[pair_mask].any():
        return 1.0
    squared_correlations = gram_matrix[pair_mask] ** 2 / norm_products[pair_mask]
    return max(1 / float(np.mean(squared_correlations)), 1)


def _find_constant_tensors(case: Case, nodes: Sequence[Node]) -> set[str]:
    """Return the names of the constants of `case` and of all tensors that `nodes` compute from constants alone."""
    constants = set(case.constants)
    for node in nodes:
        if constants.issuperset(get_input_names(node)):
            constants.update(node.outputs)
    return constants


def _find_tail_nodes(nodes: Sequence[Node], outputs: Sequence[str], constants: set[str]) -> set[int]:
    """Return the indices of the tail: the final `nodes`, whose error bounds are propagated instead of sampled.

    Eligible nodes are data movement, Add, QuantizeLinear, DequantizeLinear, and pointwise ops or _ROW_WISE_OPS with
    exactly one input outside `constants`. Comparisons that have no such single input, and the Concat of a split weight,
    are excluded. A tail node feeds only `outputs` and other tail nodes, and the tail is at most _MAX_TAIL_DEPTH compute
    nodes deep.
    """
    depth = dict.fromkeys(outputs, 0)  # the number of compute nodes between a tensor and an output
    body_inputs: set[str] = set()
    tail = set()
    for node_index, node in reversed(list(enumerate(nodes))):
        names = get_input_names(node)
        has_one_variable_input = len(set(names) - constants) == 1
        is_eligible = node.op in DATA_MOVEMENT_OPS or (
            node.op in OPS and has_one_variable_input and (OPS[node.op].is_pointwise or node.op in _ROW_WISE_OPS)
        )
        # Only the copies detect identical operands of a comparison.
        is_eligible = is_eligible and (has_one_variable_input or node.op not in COMPARISON_OPS)
        is_eligible = is_eligible or node.op in ("Add", "QuantizeLinear", "DequantizeLinear")
        output_depths = [depth[name] + (node.op not in DATA_MOVEMENT_OPS) for name in node.outputs if name in depth]
        if (
            is_eligible
            and node.name != SLICE_CONCAT_NODE_NAME
            and output_depths
            and max(output_depths) <= _MAX_TAIL_DEPTH
            and body_inputs.isdisjoint(node.outputs)
        ):
            tail.add(node_index)
            depth |= {name: max(*output_depths, depth.get(name, 0)) for name in names}
        else:
            body_inputs.update(names)
    return tail
