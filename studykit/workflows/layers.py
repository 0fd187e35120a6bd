"""Judge every layer of a model on the activations that it receives on the provider."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from ..case import Case
from ..errors import InputError, resolve_choice
from ..execution.runner import Runner
from ..formats import Array
from ..model_analysis import study_export
from ..model_analysis.error_attribution import ErrorAttribution
from ..model_analysis.float16_conversion import convert_layer_to_float16
from ..model_analysis.mixed_precision_search import Float16Replay, search_float32_nodes
from ..model_analysis.optimized_graph import find_new_node_outputs, make_optimized_case
from ..providers import Outcome, Provider
from ..results.extra_columns import (
    AccuracyTargetDetails,
    Float16Details,
    Float16Hazard,
    GraphVariant,
    GraphVariantDetails,
    KeepFloat32Details,
    LayerEffectDetails,
    LayerGridDetails,
)
from ..results.kind import ResultKind
from ..results.record import Details, Record, is_model_layer
from ..tolerances.model_outputs import add_output_tolerances
from ..verdict import CaseJudge
from ..verdicts import FLAGGED
from .facades.results import Results
from .float16_hazards import analyze_float16_layer, classify_float16_hazard, exceeds_float16_range
from .layer_runs import compute_local_errors, run_layers

_OPTIMISED_SUFFIX = " (optimised)"  # ends the names of the optimised graph's layers


class LayerCheck:
    """Judges the nodes of models one by one, optionally replaying them in float16."""

    def __init__(self, runner: Runner, dtype: str | None, target: float | None) -> None:
        """Prepare a check on the providers of `runner`.

        With `dtype` ("float16"), each node is replayed in that dtype on its float32 activations. `target` is the
        relative error that a converted model must meet. Raises `InputError` for another `dtype`, for the provider
        `recorded`, or for a `target` with several providers.
        """
        self.runner, self.target = runner, target
        self.replays_in_float16 = dtype is not None and resolve_choice("replay dtype", dtype, ("float16",)) == "float16"
        self.replays: list[Float16Replay] = []
        self.notes: list[str] = []
        if any(provider.returns_stored_outputs for provider in runner.providers):
            raise InputError("--layers runs each node, so it needs a provider other than recorded")
        if target is not None and len(runner.providers) > 1:
            raise InputError("--target converts the model for one provider; name only one")

    def check_model(self, model: Case) -> list[Record]:
        """Return records on each provider for the nodes of `model`, those the optimizer adds, and its outputs.

        In a float16 replay, only the nodes of the unoptimized graph get records.
        """
        records = []
        for provider in self.runner.providers:
            if self.replays_in_float16:
                records += self._replay_layers_in_float16(provider, model)
                continue
            records += self._check_original_layers(provider, model)
            records += self._check_optimised_layers(provider, model)
            records += self._check_whole_model(provider, model)
        return records

    def build_results(
        self, records: list[Record], load_models: Callable[[], Iterator[Case]], notes: list[str]
    ) -> Results:
        """Return the layer results of `records` and `notes`, after converting the model if there is a target.

        `load_models` yields each whole model again, with one of its input sets, so that cases can be regenerated.
        """
        converted_cases: Sequence[Case] = ()
        if self.target is not None and self.replays:
            records, converted_cases = self._convert_to_meet_target(records, self.target)

        def regenerate_cases(names: Collection[str]) -> Iterator[Case]:
            """Yield the converted and whole models, and rerun the layers to yield those whose case name is in `names`."""
            yield from converted_cases
            with Runner([provider.reopen() for provider in self.runner.providers]) as new_runner:
                for model in load_models():
                    yield model
                    optimised_flags = {case_name.endswith(_OPTIMISED_SUFFIX) for case_name in names}
                    for provider, is_optimised in product(new_runner.providers, optimised_flags):
                        graph = _get_optimised_graph(new_runner, provider, model) if is_optimised else model
                        for layer_run in run_layers(new_runner, provider, graph or model):
                            case = _add_optimised_suffix(layer_run.case, is_optimised)
                            if case.name in names:
                                yield convert_layer_to_float16(case) if self.replays_in_float16 else case

        notes = [*notes, *dict.fromkeys(self.notes)]
        results = Results.from_records(
            ResultKind.LAYERS,
            add_output_tolerances(sorted(records, key=_compute_sort_key)),
            regenerate_cases,
            notes,
            self.runner.providers,
        )
        results.converted_model = converted_cases[0].to_model() if converted_cases else None
        return results

    def _build_layer_record(
        self, provider: Provider, judge: CaseJudge, outcome: Outcome, *details: Details | None
    ) -> Record:
        """Judge the `outcome` of one layer on `provider`, and return its record with the non-None `details` added.

        A node that the oracle cannot read, or that lacks an input, gets a record instead of raising an exception.
        """
        (record,) = self.runner.build_records(judge, {provider: outcome}, allow_invalid_graph=True)
        return replace(record, details=(*filter(None, details), *record.details))

    def _check_whole_model(self, provider: Provider, model: Case) -> list[Record]:
        """Run the whole `model` on `provider`, and return the records of its outputs."""
        outcome = self.runner.submit_call(provider, provider.run, model).result()
        return self.runner.build_records(CaseJudge(model), {provider: outcome}, allow_invalid_graph=True)

    def _check_original_layers(self, provider: Provider, model: Case) -> list[Record]:
        """Return a record for each layer of the unoptimized `model` on `provider`.

        Its details hold the layer's share of the final error (`effect`) and the error accumulated up to it (`drift`).
        """
        records, effects, drifts = [], ErrorAttribution(model), []
        for layer_run in run_layers(self.runner, provider, model):
            judge = CaseJudge(layer_run.case)
            records.append(
                self._build_layer_record(
                    provider,
                    judge,
                    layer_run.outcome,
                    GraphVariantDetails(GraphVariant.AS_WRITTEN),
                    _describe_layer_grid(layer_run.case),
                )
            )
            exact = judge.compute_exact_outputs(provider.get_arithmetic_model(layer_run.case))
            outputs = dict(zip(layer_run.case.outputs, layer_run.outputs, strict=False))
            errors = (
                compute_local_errors(layer_run.case, layer_run.outputs, exact) if layer_run.outcome.succeeded else {}
            )
            drifts.append(effects.add_layer(layer_run.layer_index, outputs, errors))
        return _add_effect_details(records, effects, drifts)

    def _check_optimised_layers(self, provider: Provider, model: Case) -> list[Record]:
        """Return a record for each node that the optimizer of `provider` adds to the original `model`.

        If the optimized graph is unavailable, return an empty list, and add a note if `provider` optimizes `model`.
        """
        graph = _get_optimised_graph(self.runner, provider, model)
        if graph is None:
            if provider.uses_graph_optimization(model):
                self.notes.append(f"{provider.label} cannot save its optimised graph, so those nodes were not judged.")
            return []
        new_output_names = find_new_node_outputs(model, graph)
        layer_runs = run_layers(self.runner, provider, graph) if new_output_names else ()
        return [
            self._build_layer_record(
                provider,
                CaseJudge(_add_optimised_suffix(layer_run.case, is_optimised=True)),
                layer_run.outcome,
                GraphVariantDetails(GraphVariant.OPTIMISED),
            )
            for layer_run in layer_runs
            if layer_run.case.nodes[0].outputs[0] in new_output_names
        ]

    def _replay_layers_in_float16(self, provider: Provider, model: Case) -> list[Record]:
        """Rerun each float32 layer of `model` in float16 on `provider`, and return a record for every layer.

        Each has the layer's `Float16Hazard` and its share of the final error. A layer without float32 tensors or
        without outputs is not rerun. With a target, the replay is also appended to `replays`, from which the nodes to
        keep in float32 are chosen. Raises `InputError` if no node other than a Cast has a float32 tensor.
        """
        records = []
        effects = ErrorAttribution(model)
        float16_nodes = {}
        overflowing_layers = set()
        converted_count = 0
        for layer_run in run_layers(self.runner, provider, model):
            case, errors = layer_run.case, dict[str, Array]()
            has_float32 = any(x.dtype == np.float32 for x in (*case.tensors.values(), *layer_run.outputs))
            converted_count += has_float32 and case.op != "Cast"
            if not layer_run.outputs:  # nothing shows what it does in float32 either
                records.append(
                    self._build_layer_record(
                        provider, CaseJudge(case), layer_run.outcome, Float16Details(Float16Hazard.UNTESTED)
                    )
                )
            elif not has_float32:
                records.append(
                    self._build_layer_record(
                        provider,
                        CaseJudge(case),
                        layer_run.outcome,
                        Float16Details(Float16Hazard.NONE),
                        _describe_layer_grid(case),
                    )
                )
            else:
                float16_case = convert_layer_to_float16(case)
                outcome = self.runner.submit_call(provider, provider.run, float16_case).result()
                record = self._build_layer_record(
                    provider, CaseJudge(float16_case), outcome, _describe_layer_grid(float16_case)
                )
                hazard_details = classify_float16_hazard(layer_run, outcome, record.explanation)
                records.append(replace(record, details=(hazard_details, *record.details)))
                if outcome.succeeded:
                    float16_nodes[layer_run.layer_index], errors = analyze_float16_layer(
                        layer_run, float16_case, outcome.outputs
                    )
                    overflowing_layers |= {layer_run.layer_index} if exceeds_float16_range(layer_run) else set()
            effects.add_layer(layer_run.layer_index, dict(zip(case.outputs, layer_run.outputs, strict=False)), errors)
        if not converted_count:
            raise InputError(f"{model.name}: no node computes in float32, so none can be replayed; drop --dtype")
        if self.target is not None:
            self.replays.append(
                Float16Replay(
                    model,
                    float16_nodes,
                    effects.compute_shares(),
                    frozenset(overflowing_layers),
                    effects.get_exact_outputs(),
                )
            )
        return _add_effect_details(records, effects, [None] * len(records))

    def _convert_to_meet_target(self, records: list[Record], target: float) -> tuple[list[Record], Sequence[Case]]:
        """Search for the nodes to keep in float32 so that the replayed model meets the relative error `target`.

        Return (`records` with those nodes marked, plus the converted model's records; its case for each input set).
        Adds a note if the provider computes float16 in float32. Raises `InputError` if several models were replayed.
        """
        if len({replay.model.name for replay in self.replays}) > 1:
            raise InputError("--target converts one model; name only one")
        (provider,) = self.runner.providers
        mixed_model = search_float32_nodes(self.runner, provider, self.replays, target)
        if provider.arithmetic_model.get_compute_format(np.dtype(np.float16)) != "float16":
            self.notes.append(
                f"{provider.label} computes float16 nodes in float32, so a device that computes in float16 will err "
                "more. Give the provider that the model is meant for."
            )

        def add_keep_details(record: Record) -> Record:
            """Return `record` with whether its node stays in float32. An untested node always does."""
            is_untested = Float16Details(Float16Hazard.UNTESTED) in record.details
            stays_float32 = is_untested or record.metadata.labels.get("layer") in mixed_model.float32_layers
            return replace(record, details=(*record.details, KeepFloat32Details(stays_float32)))

        target_details = AccuracyTargetDetails(target, mixed_model.error, mixed_model.float16_fraction)
        model_records = [record for case in mixed_model.cases for record in self._check_whole_model(provider, case)]
        model_records = [replace(record, details=(*record.details, target_details)) for record in model_records]
        return [*map(add_keep_details, records), *model_records], mixed_model.cases


def _compute_sort_key(record: Record) -> tuple[bool, bool, float]:
    """Return a key that sorts `record`: flagged layers first, then other layers, then whole models.

    Flagged layers go by descending ratio of error to bound, and other layers by descending share of the final error.
    """
    if not is_model_layer(record.metadata):
        return True, True, 0
    if record.verdict in FLAGGED:
        return False, False, -(record.bound_statistics.over_budget if record.bound_statistics else math.inf)
    effects = [details.effect or 0 for details in record.details if isinstance(details, LayerEffectDetails)]
    return False, True, -max(effects, default=-1)


def _describe_layer_grid(case: Case) -> LayerGridDetails | None:
    """Return the details from which a study generates cases like the layer `case`, or None if it cannot."""
    grid_and_values = study_export.describe_layer(case)
    return grid_and_values and LayerGridDetails(*grid_and_values)


def _add_optimised_suffix(case: Case, is_optimised: bool) -> Case:
    """Return `case`, with " (optimised)" appended to its name if `is_optimised` is true."""
    return replace(case, name=case.name + _OPTIMISED_SUFFIX) if is_optimised else case


def _get_optimised_graph(runner: Runner, provider: Provider, model: Case) -> Case | None:
    """Return `model` as the optimizer of `provider` rewrites it, or None if the provider cannot save that graph."""
    saved_graph = runner.submit_call(provider, provider.get_optimized_model, model).result()
    return make_optimized_case(model, saved_graph) if saved_graph else None


def _add_effect_details(
    records: Sequence[Record], effects: ErrorAttribution, drifts: Sequence[float | None]
) -> list[Record]:
    """Return the layer `records`, each with its share of the final error from `effects` and its entry of `drifts`."""
    shares = effects.compute_shares()

    def add_effect(record: Record, drift: float | None) -> Record:
        """Return `record` with its layer's effect, its `drift`, and any overflow that originates there."""
        layer_index = record.metadata.labels["layer"]
        infinity = effects.overflow_origins.get(layer_index)
        effect = LayerEffectDetails(shares[layer_index], drift, infinity.largest_exact_value if infinity else None)
        return replace(record, details=(*record.details, effect))

    return list(map(add_effect, records, drifts))
