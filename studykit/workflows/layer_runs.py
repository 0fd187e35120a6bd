"""Run the layers of a model one by one, each on the activations that the previous ones produced."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from ..case import Case
from ..execution.progress import make_progress_bar
from ..execution.runner import Runner
from ..formats import Array, widen_array
from ..graph.shape_nodes import find_shape_nodes
from ..model_analysis.layer_cases import LayerCaseIterator
from ..ops.data_movement import DATA_MOVEMENT_OPS
from ..providers import Outcome, Provider, RunStatus, make_provider


@dataclass(frozen=True)
class LayerRun:
    """One layer of a model, run on a provider."""

    case: Case  # one layer
    outcome: Outcome  # the provider's outcome
    outputs: Sequence[Array]  # the values that the next layer receives

    @property
    def layer_index(self) -> int:
        """The index of the layer's node in the model."""
        return int(self.case.labels["layer"])


def run_layers(runner: Runner, provider: Provider, model: Case) -> Iterator[LayerRun]:
    """Run the layers of `model` one by one on `provider`, and yield each run.

    The provider works on the next layer while the caller judges this one. If it gives no result, cpu supplies the
    activations for the next layer. A layer with missing inputs is not run, and is `unsupported`. A shape computation
    that `provider` does not support takes cpu's outcome, marked as a CPU fallback.
    """
    layers, previous_run = LayerCaseIterator(model), None
    shape_value_names = {name for node in find_shape_nodes(model) for name in node.outputs}
    # cpu is started only if the provider leaves a gap in the chain.
    with (
        closing(make_provider("cpu")) as cpu,
        make_progress_bar(len(model.nodes), "node") as progress_bar,
        np.errstate(all="ignore"),
    ):
        for case, missing_inputs in layers:
            progress_bar.update(case.labels["layer"] - progress_bar.n)
            future: Future[Outcome] | None = (
                None if missing_inputs else runner.submit_call(provider, provider.run, case)
            )
            if previous_run:
                yield previous_run
            missing_input_outcome = Outcome(
                status=RunStatus.UNSUPPORTED, message=f"No earlier node could give {', '.join(missing_inputs)}."
            )
            outcome = future.result() if future else missing_input_outcome
            effective_outcome = outcome if outcome.succeeded or missing_inputs else cpu.run(case)
            outputs = effective_outcome.outputs
            if (
                outcome.status is RunStatus.UNSUPPORTED
                and effective_outcome.succeeded
                and case.outputs[0] in shape_value_names
            ):
                # In the whole model, this shape computation runs on the CPU too.
                outcome = replace(effective_outcome, cpu_fallback_nodes=(case.name,))
            layers.record_outputs(case, outputs)
            previous_run = LayerRun(case, outcome, outputs)
        if previous_run:
            yield previous_run


def compute_local_errors(case: Case, outputs: Sequence[Array], exact: dict[str, Array]) -> dict[str, Array]:
    """Return `outputs` minus the `exact` results of the layer `case`, by output name.

    Outputs without an exact result of the same shape, and those of data-movement ops, are omitted.
    """
    pairs = ((name, widen_array(array)) for name, array in zip(case.outputs, outputs, strict=False) if name in exact)
    return {
        name: array - exact[name] if array.dtype.kind == "f" else array.astype(np.int64) - exact[name]
        for name, array in pairs
        if array.shape == exact[name].shape and case.nodes[0].op not in DATA_MOVEMENT_OPS
    }
