"""Shrink a graph to a minimal set of nodes, each fed the values that it receives in the full graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ...case import Case, Node
from ...formats import Array, round_to_dtype
from ...graph.topological_sort import get_input_names, remove_dead_nodes, sort_topologically
from ...minimization import generate_halves_and_complements, minimize_subset
from ...model_analysis.layer_cases import LayerCaseIterator
from ...verdicts import FLAGGED, Verdict
from ..judged_run import JudgedRun
from .state import ShrinkState, derive_case, is_valid_case


@dataclass(frozen=True)
class _LayerRuns:
    """The results of running a model one node at a time."""

    model: Case
    values: dict[str, Array]  # of its tensors, without the errors of failing nodes
    constants: dict[str, Array]  # including those of Constant nodes
    nodes: list[Node]  # other than Constant nodes
    failing_runs: list[JudgedRun]

    def extract_subgraph(self, nodes: Sequence[Node]) -> Case | None:
        """Return a case of only `nodes`, fed the recorded values; None if it has no output or lacks an input.

        Tensors that the rest of the model reads become outputs, so that the same fusions apply.
        """
        produced_names = dict.fromkeys(name for node in nodes for name in node.outputs if name)
        consumed_names = [name for node in nodes for name in get_input_names(node)]
        node_ids = set(map(id, nodes))
        externally_consumed = {
            name for node in self.nodes if id(node) not in node_ids for name in get_input_names(node)
        }
        outputs = [name for name in produced_names if name in externally_consumed or name in self.model.outputs]
        input_names = [name for name in consumed_names if name not in produced_names and name not in self.constants]
        if not outputs or not all(name in self.values for name in input_names):
            return None
        inputs = {name: self.values[name] for name in input_names}
        return derive_case(self.model, nodes=list(nodes), inputs=inputs, constants=self.constants, outputs=outputs)


def inline_control_flow(state: ShrinkState) -> None:
    """Replace each If, Loop and Scan in the case of `state` by the nodes it ran, if the symptom stays the same.

    The symptom is the verdict and the normalized error message. Does nothing if the oracle cannot compute some node, or
    the inlined case is invalid.
    """
    full_run = state.best_run
    if not any(isinstance(value, onnx.GraphProto) for node in full_run.case.nodes for value in node.attrs.values()):
        return
    oracle = full_run.judge.get_oracle(full_run.arithmetic_model)
    inlined_case = _prune_to_outputs(oracle.case, oracle.case.outputs)
    if oracle.missing_references or not is_valid_case(inlined_case):
        return
    judged_run = state.run_candidate(inlined_case)
    if judged_run and full_run.has_same_symptom(judged_run):
        state.restart_from(judged_run)


def minimize_nodes(state: ShrinkState) -> None:
    """Reduce the case of `state` to one node that causes its failure, or else to a minimal failing subgraph.

    If the full model does not fail, a node that fails by itself is used instead. If there is no such node either, the
    case is unchanged.
    """
    full_run = state.best_run
    layer_runs = _run_layers(state)
    if single_node_run := _find_failing_node(state, layer_runs):
        state.restart_from(single_node_run)
        return
    if not full_run.is_failing:
        return

    def try_subgraph(nodes: Sequence[Node]) -> bool:
        """Run the subgraph of `nodes`; return True if it has the full model's verdict and error message.

        If so, that run becomes the failure that `state` preserves.
        """
        subgraph = layer_runs.extract_subgraph(nodes)
        judged_run = state.run_candidate(subgraph) if subgraph else None
        if judged_run is None or not full_run.has_same_symptom(judged_run):
            return False
        state.restart_from(judged_run)
        return True

    minimize_subset(layer_runs.nodes, try_subgraph, generate_halves_and_complements)
    if state.best_run is not full_run:
        _minimize_outputs(state)


def _run_layers(state: ShrinkState) -> _LayerRuns:
    """Run the case of `state` one node at a time, and return its tensors' values and the failing runs.

    A failing node's outputs are replaced by correct ones before later nodes read them. It stops at the first failing
    node with the full model's verdict and error message, unless that verdict is `inaccurate`, which may be unrelated.
    Nodes with missing inputs or an invalid graph are not run.
    """
    full_run, layers = state.best_run, LayerCaseIterator(state.case)
    values = dict(state.case.inputs)
    nodes = list[Node]()
    failing_runs = list[JudgedRun]()
    for layer, missing_inputs in layers:
        nodes += layer.nodes
        if missing_inputs:
            continue
        options = replace(layer.options, optimize_graph=full_run.case.options.optimize_graph)
        judged_run = state.run_candidate(derive_case(layer, name=full_run.case.name, options=options))
        if judged_run is None:
            continue
        if judged_run.is_failing:
            failing_runs.append(judged_run)
            if full_run.has_same_symptom(judged_run) and judged_run.verdict is not Verdict.INACCURATE:
                break
        outputs = _get_correct_outputs(state, judged_run)
        layers.record_outputs(layer, outputs)
        values |= zip(layer.outputs, outputs, strict=False)
    return _LayerRuns(state.case, values, layers.constants, nodes, failing_runs)


def _get_correct_outputs(state: ShrinkState, judged_run: JudgedRun) -> Sequence[Array]:
    """Return the outputs of `judged_run` if it produced them and is not failing, or else the oracle's, rounded.

    If the oracle cannot compute some node, the outputs of `state.validation_provider` replace the oracle's.
    """
    if judged_run.outcome.succeeded and not judged_run.is_failing:
        return judged_run.outcome.outputs
    oracle = judged_run.judge.get_oracle(judged_run.arithmetic_model)
    if oracle.missing_references:
        return state.validation_provider.run(judged_run.case).outputs
    return [round_to_dtype(output.exact, output.dtype) for output in oracle.baseline_bounds]


def _find_failing_node(state: ShrinkState, layer_runs: _LayerRuns) -> JudgedRun | None:
    """Return the single-node run in `layer_runs` that accounts for the model's failure, or None.

    If the model itself does not fail, that is the most severe run whose verdict is not `failed`. Otherwise it is the
    last failing run, if that has the model's verdict and error message and is not `inaccurate`. Otherwise, if the model
    is `inaccurate` or `wrong`, it is the most severe such run of an op whose flagged nodes cause the failure: the model
    is rerun without them, and must pass or have no output left to compute.
    """
    full_run = state.best_run
    ranked_runs = sorted(layer_runs.failing_runs, key=_get_severity_key, reverse=True)
    if not full_run.is_failing:
        return next((judged_run for judged_run in ranked_runs if judged_run.verdict is not Verdict.FAILED), None)
    if (
        layer_runs.failing_runs
        and full_run.has_same_symptom(layer_runs.failing_runs[-1])
        and full_run.verdict is not Verdict.INACCURATE
    ):
        return layer_runs.failing_runs[-1]
    flagged_runs = [
        judged_run for judged_run in ranked_runs if judged_run.verdict in FLAGGED and full_run.verdict in FLAGGED
    ]
    # The nodes of one op cause the failure if the model passes without them.
    for op in dict.fromkeys(judged_run.case.op for judged_run in flagged_runs):
        candidate_runs = [judged_run for judged_run in flagged_runs if judged_run.case.op == op]
        dropped_ids = {id(judged_run.case.nodes[0]) for judged_run in candidate_runs}
        remaining_case = layer_runs.extract_subgraph([node for node in layer_runs.nodes if id(node) not in dropped_ids])
        if remaining_case and (
            output_names := [name for name in remaining_case.outputs if name in full_run.case.outputs]
        ):
            remaining_run = state.run_candidate(_prune_to_outputs(remaining_case, output_names))
            if remaining_run is None or remaining_run.is_failing:
                continue
        return candidate_runs[0]
    return None


def _get_severity_key(judged_run: JudgedRun) -> tuple[int, float]:
    """Return the sort key of `judged_run`: its verdict's severity, then its largest ratio of error to bound.

    The ratio is infinite for a run without a comparison.
    """
    return judged_run.verdict.severity_rank, judged_run.comparison.max_error_ratio if judged_run.comparison else np.inf


def _prune_to_outputs(case: Case, outputs: Sequence[str]) -> Case:
    """Return `case` with the given `outputs` and only the nodes that they depend on."""
    return derive_case(case, nodes=remove_dead_nodes(sort_topologically(case), outputs), outputs=list(outputs))


def _minimize_outputs(state: ShrinkState) -> None:
    """Remove each output of the case of `state` that the failure does not need, keeping at least one."""
    for name in state.case.outputs:
        if len(state.case.outputs) > 1:
            other_outputs = [other_name for other_name in state.case.outputs if other_name != name]
            state.try_candidate(_prune_to_outputs(state.case, other_outputs))


def simplify_nodes(state: ShrinkState) -> None:
    """Remove each optional output, input and attribute that the failure in `state` does not need."""
    for node_index in range(len(state.case.nodes)):
        for name in state.case.nodes[node_index].outputs[:0:-1]:
            _try_node_change(state, node_index, outputs=_omit_name(state.case.nodes[node_index].outputs, name))
        for name in state.case.nodes[node_index].inputs[:0:-1]:
            _try_node_change(state, node_index, inputs=_omit_name(state.case.nodes[node_index].inputs, name))
        for name in list(state.case.nodes[node_index].attrs):
            attrs = state.case.nodes[node_index].attrs
            _try_node_change(state, node_index, attrs={key: value for key, value in attrs.items() if key != name})


def _omit_name(names: Sequence[str], omitted_name: str) -> list[str]:
    """Return a node's `names` with `omitted_name` replaced by "", and with trailing empty names removed."""
    remaining_names = ["" if name == omitted_name else name for name in names]
    while remaining_names and not remaining_names[-1]:
        remaining_names.pop()
    return remaining_names


def _try_node_change(state: ShrinkState, node_index: int, **changes: object) -> None:
    """Apply `changes` to the node at `node_index`, and keep the result in `state` if it fails in the same way.

    Removed node outputs are dropped from the case's outputs; nothing is tried if none would remain.
    """
    nodes = list(state.case.nodes)
    original_node = nodes[node_index]
    nodes[node_index] = replace(original_node, **changes)  # type: ignore[arg-type]
    removed_outputs = set(original_node.outputs) - set(nodes[node_index].outputs)
    outputs = [name for name in state.case.outputs if name not in removed_outputs]
    if outputs:
        state.try_candidate(derive_case(state.case, nodes=nodes, outputs=outputs))
