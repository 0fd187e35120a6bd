"""The judge of one case: a verdict on each of a provider's outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic, ArithmeticModel
from ..arithmetic.arithmetic_model import NATIVE
from ..bounds.accepted_algorithms import compare_with_bounds
from ..bounds.comparison import Comparison
from ..bounds.expectation import Observation
from ..bounds.oracle import Oracle
from ..case import Case
from ..diagnosis import bit_exact_match, fault_match
from ..diagnosis.context import DiagnosisContext
from ..diagnosis.correlation import CorrelatedError
from ..diagnosis.explanation import (
    CorrectlyRounded,
    EmptyOutput,
    Explanation,
    MissingReference,
    ShapeMismatch,
    TensorSpec,
    UnspecifiedResult,
)
from ..diagnosis.parameters import FormulaParameter
from ..diagnosis.structure import can_test_structure
from ..diagnosis.thresholds import MAX_UNEXPLAINED_FRACTION
from ..diagnosis.window_coordinates import to_output_coordinates
from ..errors import InputError
from ..formats import Array, is_float
from ..graph import GraphInterpreter, Tensor, evaluate_graph
from ..graph.rewrites import split_large_weights
from ..graph.slicing import window_to_slices
from ..graph.tile_planner import TilePlan, plan_tiles
from ..verdicts import FLAGGED, Verdict
from .classification import check_precision_loss
from .option_suggestion import OptionSuggestion, can_hide_fault, suggest_options
from .output_judge import OutputJudge, OutputResult, TileObserver
from .tiles import JudgedTile, PlannedTiles, SingleTile, Tiles


@dataclass(frozen=True)
class Judgement:
    """The explanation of the output with the most severe verdict, and the comparison of each comparable output."""

    explanation: Explanation
    comparisons: dict[int, Comparison] = field(default_factory=dict)  # by index among the oracle's outputs
    output_index: int = 0  # of the output that is explained
    suggested_option: OptionSuggestion | None = None  # makes a flagged result `rounding`
    diagnosed_tile: JudgedTile | None = None  # of a large output: the part that was compared and explained
    tile_observations: dict[int, list[Any]] = field(default_factory=dict)  # the callback's result for each tile

    @property
    def verdict(self) -> Verdict:
        """The verdict of the explanation."""
        return self.explanation.verdict


class CaseJudge:
    """Judges any number of providers on one case, evaluating the oracle once for each arithmetic model."""

    def __init__(self, case: Case) -> None:
        """Prepare to judge `case`. Nothing is evaluated until it is needed."""
        self.case = case
        self._oracles: dict[ArithmeticModel, Oracle] = {}
        self._metadata_tile_judges: dict[int, CaseJudge] = {}

    def get_oracle(self, arithmetic_model: ArithmeticModel | None = None) -> Oracle:
        """Return the cached oracle of the case under `arithmetic_model` (default: float32).

        Raise InputError if the graph is invalid.
        """
        arithmetic_model = arithmetic_model or ArithmeticModel()
        if arithmetic_model not in self._oracles:
            oracle = self._find_float32_oracle(arithmetic_model) or Oracle(self.case, arithmetic_model)
            self._oracles[arithmetic_model] = oracle
        return self._oracles[arithmetic_model]

    @cached_property
    def tile_plan(self) -> TilePlan | None:
        """The tiling of a case that is too large to be judged whole, or None."""
        return plan_tiles(self.case)

    @cached_property
    def first_tile_judge(self) -> "CaseJudge":
        """The judge of the first tile of a tiled case, or this judge if the case is not tiled."""
        if self.tile_plan is None:
            return self
        first_window = self.tile_plan.tilings[0].list_windows()[0]
        return CaseJudge(self.tile_plan.make_tile_case(0, first_window))

    def get_metadata_judge(self, output_index: int = 0) -> "CaseJudge":
        """Return the judge of a one-element tile of the output `output_index`, or this judge if there are no tiles.

        That tile is enough to determine the output's formats and reduction lengths.
        """
        if self.tile_plan is None:
            return self
        if output_index not in self._metadata_tile_judges:
            window = (range(1),) * len(self.tile_plan.tilings[output_index].shape)
            self._metadata_tile_judges[output_index] = CaseJudge(self.tile_plan.make_tile_case(output_index, window))
        return self._metadata_tile_judges[output_index]

    def is_tiled(self, arithmetic_model: ArithmeticModel) -> bool:
        """Return True if the case is judged tile by tile under `arithmetic_model`.

        Raise InputError if a large graph is invalid. A case with an output that has no reference is never tiled.
        """
        metadata_judges = (self.get_metadata_judge(output_index) for output_index in range(len(self.case.outputs)))
        return self.tile_plan is not None and not any(
            metadata_judge.get_oracle(arithmetic_model).missing_references for metadata_judge in metadata_judges
        )

    def _find_float32_oracle(self, arithmetic_model: ArithmeticModel) -> Oracle | None:
        """Return the float32 model's oracle if `arithmetic_model` is native and the case has no 16-bit float.

        The two models then compute identically. The result depends only on the case, not on earlier calls. Otherwise
        return None.
        """
        if arithmetic_model.precision != NATIVE or _has_16_bit_float(x.dtype for x in self.case.tensors.values()):
            return None
        oracle = self.get_oracle(replace(arithmetic_model, precision="float32", native_ops=()))
        return None if _has_16_bit_float(oracle.trace.dtypes.values()) else oracle

    def has_acceptable_precision(self, actuals: Sequence[Array], arithmetic_model: ArithmeticModel) -> bool:
        """Return True if each of `actuals` is within a budget or equals a correct emulation, with no precision loss.

        Precision loss is as in `check_precision_loss`. This is meant for the outputs of an accepted algorithm, so it
        skips the search for faults, and it never uses tiles.
        """
        oracle = self.get_oracle(arithmetic_model)
        for output_index, actual in enumerate(actuals):
            bound_check = compare_with_bounds(oracle, output_index, Observation(actual))
            context = DiagnosisContext(oracle, output_index, bound_check.comparison)
            loss = check_precision_loss(context, bound_check.algorithm)
            if loss and loss.verdict in FLAGGED:
                return False
            if not bound_check.comparison.is_within_bound and not bit_exact_match.find_bit_exact_match(context):
                return False
        return True

    def compute_exact_outputs(self, arithmetic_model: ArithmeticModel) -> dict[str, Array]:
        """Return the exact value of each output that has a reference, by name; empty if the graph is invalid."""
        try:
            if self.is_tiled(arithmetic_model):
                return self._compute_exact_by_tiles()
            oracle = self.get_oracle(arithmetic_model)
        except InputError:
            return {}
        return {
            name: expectation.exact
            for name, expectation in zip(oracle.case.outputs, oracle.baseline_bounds, strict=True)
        }

    def _compute_exact_by_tiles(self) -> dict[str, Array]:
        """Compute the exact outputs of a tiled case one tile at a time, and return them by name."""
        assert self.tile_plan
        exact: dict[str, Array] = {}
        for output_index, tiling in enumerate(self.tile_plan.tilings):
            for window in tiling.list_windows():
                tile_case = self.tile_plan.make_tile_case(output_index, window)
                tile_values = evaluate_graph(tile_case, Arithmetic())[0].value.data
                output = exact.setdefault(tiling.name, np.empty(tiling.shape, tile_values.dtype))
                output[window_to_slices(window)] = tile_values
        return exact

    @cached_property
    def original_exact_outputs(self) -> dict[str, Array]:
        """The exact outputs of the model that the case was converted from, under the case's own names.

        Empty if the case has no `original_case`. Outputs without a reference are omitted.
        """
        original = self.case.original_case
        if original is None:
            return {}
        outputs = GraphInterpreter(split_large_weights(original, frozenset())[0], Arithmetic()).run()
        return {
            name: tensor.value.data
            for name, tensor in zip(self.case.outputs, outputs, strict=True)
            if isinstance(tensor, Tensor)
        }

    def __call__(
        self, actuals: Sequence[Array], arithmetic_model: ArithmeticModel | None = None, observe_tile: TileObserver = id
    ) -> Judgement:
        """Judge the outputs `actuals` under `arithmetic_model`, and return the most severe judgement.

        `observe_tile` is called with each tile of a large output. It runs in worker threads. `arithmetic_model`
        defaults to float32. Raise InputError if the graph is invalid.
        """
        return self._judge_and_suggest_option(
            actuals, arithmetic_model or ArithmeticModel(), self.case.outputs, observe_tile
        )

    def is_flagged(self, actuals: Sequence[Array], arithmetic_model: ArithmeticModel) -> bool:
        """Return True if the verdict on the outputs `actuals` is in FLAGGED. No cause is searched for."""
        return (
            self._judge_outputs(actuals, arithmetic_model, self.case.outputs, id, seeks_cause=False).verdict in FLAGGED
        )

    def judge_each_output(
        self, actuals: Sequence[Array], arithmetic_model: ArithmeticModel | None = None, observe_tile: TileObserver = id
    ) -> dict[str, Judgement]:
        """Return a separate judgement for each of the outputs `actuals`, by output name.

        `arithmetic_model` and `observe_tile` are as in `__call__`.
        """
        return {
            name: self._judge_and_suggest_option(actuals, arithmetic_model or ArithmeticModel(), [name], observe_tile)
            for name in self.case.outputs
        }

    def _judge_and_suggest_option(
        self,
        actuals: Sequence[Array],
        arithmetic_model: ArithmeticModel,
        output_names: Sequence[str],
        observe_tile: TileObserver,
    ) -> Judgement:
        """Judge the outputs in `output_names`; if they are `inaccurate`, judge them under the arithmetic that is named.

        An option that makes them `rounding` is suggested, unless it can hide a fault. If a fault shows under it, that
        is the explanation.
        """
        judgement = self._judge_outputs(actuals, arithmetic_model, output_names, observe_tile)
        if judgement.verdict is not Verdict.INACCURATE:
            return judgement
        judge, tile = self, judgement.diagnosed_tile
        if tile:  # options are tried on the diagnosed tile only
            judge = CaseJudge(tile.oracle.uninlined_case)
            actuals, output_names = [tile.bound_check.comparison.observed.values], tile.oracle.case.outputs
        oracle = tile.oracle if tile else self.get_oracle(arithmetic_model)
        for suggestion in suggest_options(judgement.explanation, oracle):
            explanation = judge._judge_outputs(actuals, suggestion.apply_to(oracle), output_names, id).explanation
            if explanation.verdict is Verdict.ROUNDING:
                comparison = judgement.comparisons[judgement.output_index]
                context = (
                    tile.diagnosis_context if tile else DiagnosisContext(oracle, judgement.output_index, comparison)
                )
                with np.errstate(all="ignore"):
                    if can_hide_fault(judgement.explanation, context):
                        return judgement
                suggestion = replace(suggestion, is_structure_tested=can_test_structure(oracle))
                return replace(judgement, suggested_option=suggestion)
            if _shows_fault(explanation):
                return replace(
                    judgement, explanation=to_output_coordinates(explanation, tile.window) if tile else explanation
                )
        return judgement

    def _judge_outputs(
        self,
        actuals: Sequence[Array],
        arithmetic_model: ArithmeticModel,
        output_names: Sequence[str],
        observe_tile: TileObserver,
        seeks_cause: bool = True,
    ) -> Judgement:
        """Judge the outputs in `output_names`, and return the most severe judgement.

        An output without a reference gives a MissingReference, unless another output is worse than `rounding`. A wrong
        number of `actuals` gives a ShapeMismatch.
        """
        oracle = None if self.is_tiled(arithmetic_model) else self.get_oracle(arithmetic_model)
        missing_references = oracle.missing_references if oracle else {}
        expected_specs = self._list_expected_specs(arithmetic_model, oracle)
        actual_specs = tuple(TensorSpec(actual.dtype, actual.shape) for actual in actuals)
        shape_mismatch = ShapeMismatch(actual_specs, tuple(expected_specs.values()), None)
        actuals_by_name = dict(zip(self.case.outputs, actuals, strict=False))
        selected_names = {index: name for index, name in enumerate(expected_specs) if name in output_names}
        has_wrong_count = len(actuals) != len(self.case.outputs) and not missing_references
        if has_wrong_count or not actuals_by_name.keys() >= set(selected_names.values()):
            return Judgement(shape_mismatch)
        explanations: dict[int, Explanation] = {}
        results: dict[int, OutputResult] = {}
        with np.errstate(all="ignore"):
            for index, name in selected_names.items():
                actual = actuals_by_name[name]
                if TensorSpec(actual.dtype, actual.shape) != expected_specs[name]:
                    explanations[index] = _explain_shape_mismatch(shape_mismatch, oracle, index, actual)
                    continue
                tiles = self._divide_output(arithmetic_model, oracle, index, actual)
                results[index] = OutputJudge(tiles, seeks_cause).run(observe_tile)
                explanations[index] = results[index].explanation
        comparisons = {index: result.diagnosed_tile.bound_check.comparison for index, result in results.items()}
        worst_index = max(explanations, key=lambda index: _get_severity_key(explanations[index]), default=None)
        affected_outputs = tuple(name for name in output_names if name in missing_references)
        if worst_index is None or (affected_outputs and explanations[worst_index].verdict is Verdict.ROUNDING):
            description = str(missing_references[affected_outputs[0]])
            return Judgement(MissingReference(description, affected_outputs, len(explanations)), comparisons)
        judgement = Judgement(explanations[worst_index], comparisons, worst_index)
        if oracle or worst_index not in results:
            return judgement
        observations = {
            index: result.tile_observations or [observe_tile(result.diagnosed_tile)]
            for index, result in results.items()
        }
        return replace(judgement, diagnosed_tile=results[worst_index].diagnosed_tile, tile_observations=observations)

    def _list_expected_specs(self, arithmetic_model: ArithmeticModel, oracle: Oracle | None) -> dict[str, TensorSpec]:
        """Return the type and shape of each output that has a reference, by name. `oracle` is None for a tiled case."""
        if oracle:
            expectations = zip(oracle.case.outputs, oracle.baseline_bounds, strict=True)
            return {name: TensorSpec(expected.dtype, expected.shape) for name, expected in expectations}
        assert self.tile_plan
        return {
            tiling.name: TensorSpec(
                self.get_metadata_judge(index).get_oracle(arithmetic_model).baseline_bounds[0].dtype, tiling.shape
            )
            for index, tiling in enumerate(self.tile_plan.tilings)
        }

    def _divide_output(
        self, arithmetic_model: ArithmeticModel, oracle: Oracle | None, output_index: int, actual: Array
    ) -> Tiles:
        """Return the tiles of `actual`, the output `output_index`: one if the case has an `oracle` of its own."""
        if not oracle:
            assert self.tile_plan
            return PlannedTiles(self.tile_plan, output_index, arithmetic_model, actual)
        known_masks = dict(zip(self.case.outputs, self.case.known_output_masks or (), strict=False))
        observed = Observation(actual, known_masks.get(oracle.case.outputs[output_index]), self.case.selected)
        return SingleTile(oracle, output_index, observed)


def _shows_fault(explanation: Explanation) -> bool:
    """Return True if `explanation` is `wrong` on evidence of its own, and not for lack of another explanation.

    A fitted parameter must account for most of the error, since a precision loss resembles a change of one.
    """
    if isinstance(explanation, CorrelatedError) and isinstance(explanation.cause, FormulaParameter):
        return explanation.explained_fraction >= 1 - MAX_UNEXPLAINED_FRACTION
    return explanation.verdict is Verdict.WRONG and bool(explanation.mechanism)


def _explain_shape_mismatch(
    mismatch: ShapeMismatch, oracle: Oracle | None, output_index: int, actual: Array
) -> Explanation:
    """Return `mismatch` with a fault that gives `actual`, if there is one; or that ONNX leaves its type unspecified."""
    if oracle is None:
        return mismatch
    expected = oracle.baseline_bounds[output_index]
    if expected.shape == actual.shape and np.all(expected.bound == np.inf):
        return UnspecifiedResult(actual.size, None)
    if oracle.exceeds_work_limit:
        return mismatch
    return replace(
        mismatch, fault_description=fault_match.describe_shape_fault(oracle, output_index, Observation(actual))
    )


def _has_16_bit_float(dtypes: Iterable[np.dtype]) -> bool:
    """Return True if `dtypes` contains float16 or bfloat16."""
    return any(is_float(dtype) and dtype.itemsize == 2 for dtype in dtypes)


def _get_severity_key(explanation: Explanation) -> tuple[int, bool, bool]:
    """Return a sort key for `explanation`: its verdict's severity, then how informative it is.

    At equal severity, EmptyOutput is lowest and CorrectlyRounded is next, since an inexact output says more about the
    provider than an exact or empty one.
    """
    return (
        explanation.verdict.severity_rank,
        not isinstance(explanation, EmptyOutput),
        not isinstance(explanation, CorrectlyRounded),
    )
