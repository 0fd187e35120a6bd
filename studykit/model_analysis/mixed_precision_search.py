"""Find a small set of nodes to keep in float32, so that a float16 model meets a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..case import Case
from ..errors import InputError
from ..execution.progress import make_progress_bar
from ..execution.runner import Runner
from ..formats import Array, is_float
from ..providers import Provider
from ..ulp import compute_relative_error
from .float16_conversion import Float16Node, convert_model, extend_with_data_movement


@dataclass(frozen=True)
class Float16Replay:
    """The measurements from replaying a model's layers in float16 on one input set."""

    model: Case
    float16_nodes: Mapping[int, Float16Node]  # the layers that ran in float16, by layer index
    effects: Mapping[int, float | None]  # each layer's share of the outputs' squared error
    overflowing_layers: frozenset[int]  # those whose results leave float16's range
    exact_outputs: Sequence[Array | None]  # the model's outputs


@dataclass(frozen=True)
class MixedPrecisionModel:
    """A model converted to float16 except for `float32_layers`, with its measured error."""

    cases: Sequence[Case]  # one for each set of inputs
    float32_layers: frozenset[int]
    error: float  # the largest relative RMS error of any output
    float16_fraction: float  # of the arithmetic that is in float16


def search_float32_nodes(
    runner: Runner, provider: Provider, replays: Sequence[Float16Replay], target: float
) -> MixedPrecisionModel:
    """Return a float16 conversion of the model in `replays` with few float32 layers, aiming at relative error `target`.

    Layers stay in float32 in descending order of their share of the output error, and their number is bisected by
    running on `provider`. If keeping all of them misses `target`, that conversion is returned, so check its `error`.
    Layers that overflow always stay, since a provider that computes in higher precision would hide that.
    """
    first_replay = replays[0]
    float16_nodes = {
        layer_index: float16_node
        for layer_index, float16_node in first_replay.float16_nodes.items()
        if all(layer_index in replay.float16_nodes for replay in replays)
    }
    original_graph = first_replay.model.to_model().graph

    def compute_priority(layer_index: int) -> tuple[bool, float]:
        """Return (whether layer `layer_index` overflows in any replay, its mean share of the output error).

        An unknown share counts as 1.
        """
        effects = [replay.effects[layer_index] for replay in replays]
        filled_effects = [1.0 if effect is None else effect for effect in effects]
        return any(layer_index in replay.overflowing_layers for replay in replays), float(np.mean(filled_effects))

    def evaluate_conversion(count: int) -> MixedPrecisionModel:
        """Convert the model with its `count` highest-priority layers in float32, and measure it on every input set.

        The data-movement nodes between them stay float32 too. Each call advances the progress bar.
        """
        selected_layers = layers_by_priority[:count]
        float32_layers = frozenset(extend_with_data_movement(first_replay.model, float16_nodes, selected_layers))
        case = convert_model(first_replay.model, float16_nodes, float32_layers, original_graph)
        cases = [
            replace(
                case,
                inputs=replay.model.inputs,
                dataset=replay.model.dataset,
                labels=replay.model.labels,
                original_case=replay.model,
            )
            for replay in replays
        ]
        error = max(
            _measure_output_error(runner, provider, case, replay.exact_outputs)
            for case, replay in zip(cases, replays, strict=True)
        )
        total_operation_count = sum(node.operation_count for node in float16_nodes.values())
        float16_operation_count = sum(
            node.operation_count for layer_index, node in float16_nodes.items() if layer_index not in float32_layers
        )
        progress_bar.update()
        return MixedPrecisionModel(cases, float32_layers, error, float16_operation_count / (total_operation_count or 1))

    layers_by_priority = sorted(float16_nodes, key=compute_priority, reverse=True)
    insufficient_count = sum(compute_priority(layer_index)[0] for layer_index in layers_by_priority)
    with make_progress_bar(len(layers_by_priority).bit_length() + 2, "run") as progress_bar:
        best = evaluate_conversion(insufficient_count)
        if best.error <= target:
            return best
        sufficient_count = len(layers_by_priority)
        best = evaluate_conversion(sufficient_count)
        if best.error > target:
            return best
        while sufficient_count - insufficient_count > 1:
            middle = (insufficient_count + sufficient_count) // 2
            if (candidate := evaluate_conversion(middle)).error <= target:
                best, sufficient_count = candidate, middle
            else:
                insufficient_count = middle
    return best


def _measure_output_error(
    runner: Runner, provider: Provider, case: Case, exact_outputs: Sequence[Array | None]
) -> float:
    """Run `case` on `provider` and return the largest relative RMS error of a float output against `exact_outputs`.

    Return infinity if the run fails or a shape differs. Raise `InputError` if there is no output to compare.
    """
    outcome = runner.submit_call(provider, provider.run, case).result()
    if not outcome.succeeded:
        return np.inf
    pairs = [
        (actual, expected)
        for actual, expected in zip(outcome.outputs, exact_outputs, strict=True)
        if is_float(actual.dtype)
    ]
    if not pairs or any(expected is None for _, expected in pairs):
        raise InputError(f"{case.name}: --target needs float outputs that the model computes")
    with np.errstate(all="ignore"):
        return max(compute_relative_error(a, b) if b is not None and a.shape == b.shape else np.inf for a, b in pairs)
