"""The tiles in which an output is compared with its budget. A small output is a single tile."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ..arithmetic import ArithmeticModel
from ..bounds.accepted_algorithms import BoundCheck, compare_under_algorithm, compare_with_bounds
from ..bounds.expectation import Observation
from ..bounds.oracle import BoundAssumptions, Oracle
from ..diagnosis.context import DiagnosisContext
from ..diagnosis.window_coordinates import offset_coordinates
from ..formats import Array
from ..graph import EvaluationOptions
from ..graph.slicing import window_to_slices
from ..graph.tile_planner import TilePlan
from ..ops import OPS
from ..ops.tiling_rules import Window, make_full_window


@dataclass(frozen=True)
class JudgedTile:
    """One window of an output, compared with its budget."""

    window: Window
    output_shape: tuple[int, ...]
    oracle: Oracle
    bound_check: BoundCheck
    output_index: int = 0  # among the outputs of `oracle`

    @property
    def diagnosis_context(self) -> DiagnosisContext:
        """A new diagnosis context for this tile."""
        return DiagnosisContext(self.oracle, self.output_index, self.bound_check.comparison)

    def get_output_coordinates(self, index: int) -> tuple[int, ...]:
        """Convert the flat `index` within this tile to coordinates in the whole output."""
        return offset_coordinates(np.unravel_index(index, self.bound_check.comparison.expected.shape), self.window)


class Tiles(Protocol):
    """An output, divided into the windows that are compared one at a time."""

    @property
    def actual(self) -> Array:
        """The whole output."""

    @property
    def windows(self) -> list[Window]:
        """The window of each tile."""

    @property
    def has_independent_errors(self) -> bool:
        """Whether the tiles share no errors, so that their statistics can be pooled."""

    def compare_tile(
        self, window: Window, reference_check: BoundCheck | None = None, tile_count: int = 1
    ) -> JudgedTile:
        """Compare `window` of the output with its budget, and return the judged tile."""


@dataclass(frozen=True)
class SingleTile:
    """An output that fits in memory with its budget. It uses the case's own oracle, which all providers share."""

    oracle: Oracle
    output_index: int
    observed: Observation
    has_independent_errors = False

    @property
    def actual(self) -> Array:
        """The whole output."""
        return self.observed.values

    @property
    def windows(self) -> list[Window]:
        """The window of the whole output."""
        return [make_full_window(self.actual.shape)]

    def compare_tile(
        self, window: Window, reference_check: BoundCheck | None = None, tile_count: int = 1
    ) -> JudgedTile:
        """Compare the whole output, which `window` must cover, with its budget."""
        bound_check = compare_with_bounds(self.oracle, self.output_index, self.observed)
        return JudgedTile(window, self.actual.shape, self.oracle, bound_check, self.output_index)


@dataclass(frozen=True)
class PlannedTiles:
    """The output `output_index` of a tile plan. Each tile gets an oracle of its own, which is then freed."""

    plan: TilePlan
    output_index: int
    arithmetic_model: ArithmeticModel
    actual: Array

    @property
    def windows(self) -> list[Window]:
        """The window of each tile."""
        return self.plan.tilings[self.output_index].list_windows()

    @property
    def has_independent_errors(self) -> bool:
        """Whether the case is a single op whose first input has the output's shape, so that its tiles share no errors.

        False for a pointwise op, a data movement op, BatchNormalization, and elements selected for their errors.
        """
        case = self.plan.case
        node, *other_nodes = case.nodes
        preserves_shape = not other_nodes and case.tensors[node.inputs[0]].shape == self.actual.shape
        mixes_elements = node.op in OPS and not OPS[node.op].is_pointwise and node.op != "BatchNormalization"
        return preserves_shape and mixes_elements and not case.selected

    def compare_tile(
        self, window: Window, reference_check: BoundCheck | None = None, tile_count: int = 1
    ) -> JudgedTile:
        """Compare `window` of the output with its budget, and return the judged tile.

        The algorithm of `reference_check`, from another tile, is tried first, since one kernel produced all tiles.
        `tile_count` is the number of tiles with similar but independent errors. If both tiles fail under that
        algorithm, no other is tried.
        """
        case = replace(self.plan.make_tile_case(self.output_index, window), options=self.plan.case.options)
        oracle = Oracle(case, self.arithmetic_model)
        observed = Observation(self.actual[window_to_slices(window)], None, case.selected, tile_count, self.actual)
        if reference_check and (reference_check.algorithm.name or not reference_check.comparison.is_within_bound):
            algorithm, assumptions = reference_check.algorithm, BoundAssumptions()
            if any(variant.name == algorithm.name for variant in oracle.accepted_variants):
                # That variant alone admitted the reference tile.
                assumptions = BoundAssumptions(EvaluationOptions(algorithm.name))
                algorithm = replace(algorithm, allows_variants=False)
            comparison = compare_under_algorithm(algorithm, oracle, 0, observed, assumptions)
            both_fail = not comparison.is_within_bound and not reference_check.comparison.is_within_bound
            if comparison.is_conclusive_pass or both_fail:
                return JudgedTile(window, self.actual.shape, oracle, BoundCheck(reference_check.algorithm, comparison))
        return JudgedTile(window, self.actual.shape, oracle, compare_with_bounds(oracle, 0, observed))
