"""Judge an output tile by tile. Memory use is the tensors themselves plus one tile for each thread."""

import os
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from ..bounds.algorithm_catalogue import AcceptedAlgorithm
from ..bounds.comparison import FLUSHED, INEXACT, VIOLATION
from ..bounds.thresholds import compute_rms_threshold
from ..diagnosis.bit_exact_match import BitExactMatch
from ..diagnosis.error_summary import Discrepancy, Unexplained, Violations
from ..diagnosis.explanation import (
    CorrectlyRounded,
    Explanation,
    UnspecifiedResult,
    VacuousBound,
    WithinBudget,
)
from ..diagnosis.fault_match import MatchedFault
from ..diagnosis.precision_loss import TotalPrecisionLoss
from ..diagnosis.structure import measure_suspicion
from ..diagnosis.thresholds import DIAGNOSIS_TILE_SIZE
from ..diagnosis.window_coordinates import to_output_coordinates, with_output_totals
from ..formats import compute_abs_difference
from ..graph.slicing import find_window_around
from ..ops.tiling_rules import Window
from ..verdicts import FLAGGED, Verdict
from .classification import check_precision_loss, classify_output
from .tiles import JudgedTile, Tiles

_MIN_DIAGNOSIS_SIZE = 4 * DIAGNOSIS_TILE_SIZE  # enough elements to identify a kernel's algorithm and a cause
# A cause must account for its whole tile, since a few elements can match anything by chance. If emulating that
# would take more products than this, it must account for a part.
_MAX_DIAGNOSIS_WORK = 2**27
_OUTLIER_TILE_RMS_FACTOR = 16  # the rows of one lossy kernel differ by only a few times
_MAX_SUSPECT_TILES = 3  # a legitimate pattern makes every tile suspect, and a fault stands out more than that does
_THREAD_COUNT = min(os.cpu_count() or 1, 4)  # each holds a tile, so the cap bounds memory use


@dataclass(frozen=True)
class _TileSummary:
    """The statistics that are retained of a judged tile."""

    window: Window
    algorithm: AcceptedAlgorithm
    diagnosis_size: int  # the number of its elements on which a cause is tried
    is_within_bound: bool
    sample_count: int
    rms: float
    effective_sample_size: float
    allows_bias: bool
    is_inexact: bool
    flushed_count: int
    is_vacuous: bool
    unspecified_count: int
    precision_loss: Explanation | None  # of a tile that is within budget
    suspicion: float = 0.0  # of a tile that is within budget: the deviations by which a part of it stands out
    violations: Violations | None = None
    max_ratio_location: tuple[float, tuple[int, ...]] = (0.0, ())  # (error over budget, coordinates)
    max_error_location: tuple[float, tuple[int, ...]] = (0.0, ())  # (absolute error, coordinates)


TileObserver = Callable[[JudgedTile], Any]  # reduces each tile to a small result


@dataclass(frozen=True)
class OutputResult:
    """The result of judging one output tile by tile."""

    explanation: Explanation  # of the whole output
    diagnosed_tile: JudgedTile  # the part from which the explanation was derived
    tile_observations: list[Any]


def map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """Yield `function(item)` for each of `items` in order, computing a few ahead in a thread pool.

    BLAS is limited to one thread per call, so that the threads do not oversubscribe the cores. That limit is
    process-wide until the iteration ends. numpy's floating-point warnings are disabled in `function`.
    """

    def call_without_warnings(item: Any) -> Any:
        """Call the function on `item` with numpy's floating-point warnings disabled."""
        with np.errstate(all="ignore"):
            return function(item)

    pending_futures: deque[Future[Any]] = deque()
    with _get_threadpool_controller().limit(limits=1, user_api="blas"), ThreadPoolExecutor(_THREAD_COUNT) as executor:
        for item in items:
            pending_futures.append(executor.submit(call_without_warnings, item))
            if len(pending_futures) > _THREAD_COUNT:
                yield pending_futures.popleft().result()
        yield from (future.result() for future in pending_futures)


_get_threadpool_controller = cache(ThreadpoolController)


class OutputJudge:
    """Judges one output, tile by tile."""

    def __init__(self, tiles: Tiles, seeks_cause: bool) -> None:
        """Prepare to judge the output that `tiles` divides. `seeks_cause` is as in `classify_output`."""
        self.seeks_cause = seeks_cause
        self.tiles, self.actual, self.windows = tiles, tiles.actual, tiles.windows

    def run(self, observe_tile: TileObserver) -> OutputResult:
        """Judge every tile, and return the result for the whole output.

        If there are several tiles, `observe_tile` is called on each, from worker threads.
        """
        if len(self.windows) == 1:  # its explanation is the output's, and the caller keeps its comparison
            return OutputResult(*self._classify_window(self.windows[0]), [])
        # A small part of the first tile identifies the kernel's algorithm at a fraction of the cost.
        reference_window = self._find_window_around([0] * self.actual.ndim, _MIN_DIAGNOSIS_SIZE)
        reference_check = self.tiles.compare_tile(reference_window).bound_check

        def process_window(window: Window) -> tuple[_TileSummary, Any]:
            """Compare the tile at `window`, and return its summary and the observer's result."""
            tile = self.tiles.compare_tile(window, reference_check)
            return _summarize_tile(tile), observe_tile(tile)

        summaries, tile_observations = zip(*map_in_threads(process_window, self.windows), strict=True)
        failure = self._diagnose_failing_tiles(summaries)
        is_flagged = failure and failure[0].verdict in FLAGGED
        explanation, diagnosed_tile = (
            (failure if is_flagged else self._diagnose_suspect_tiles(summaries) or failure)
            or self._diagnose_pooled_rms(summaries)
            or self._explain_passing_tiles(summaries)
        )
        return OutputResult(explanation, diagnosed_tile, list(tile_observations))

    def _diagnose_suspect_tiles(self, summaries: Sequence[_TileSummary]) -> tuple[Explanation, JudgedTile] | None:
        """Return the first flagged explanation of the passing tiles in which most stands out, with its tile; or None."""
        suspects = sorted(
            (summary for summary in summaries if summary.suspicion), key=lambda summary: -summary.suspicion
        )
        for summary in suspects[:_MAX_SUSPECT_TILES]:
            explanation, tile = self._classify_window(summary.window)
            if explanation.verdict in FLAGGED:
                return with_output_totals(explanation, None, self.actual.size), tile
        return None

    def _classify_window(self, window: Window, tile_count: int = 1) -> tuple[Explanation, JudgedTile]:
        """Compare and classify `window`; return its explanation, in whole-output coordinates, and the judged tile."""
        tile = self.tiles.compare_tile(window, tile_count=tile_count)
        explanation = classify_output(tile.diagnosis_context, tile.bound_check.algorithm, self.seeks_cause)
        return to_output_coordinates(explanation, window), tile

    def _find_window_around(self, coordinates: Sequence[int], size: int) -> Window:
        """Return a window of about `size` elements around `coordinates`.

        It lies within one tile, since a wider window may need far more of the inputs.
        """
        tile_window = next(
            window
            for window in self.windows
            if all(coordinate in axis_range for coordinate, axis_range in zip(coordinates, window, strict=True))
        )
        shape = tuple(map(len, tile_window))
        index = np.ravel_multi_index(
            [coordinate - axis_range.start for coordinate, axis_range in zip(coordinates, tile_window, strict=True)],
            shape,
        )
        inner_window = find_window_around(int(index), shape, size)
        return tuple(
            tile_range[axis_range.start : axis_range.stop]
            for tile_range, axis_range in zip(tile_window, inner_window, strict=True)
        )

    def _diagnose_failing_tiles(self, summaries: Sequence[_TileSummary]) -> tuple[Explanation, JudgedTile] | None:
        """Return the most severe explanation of the failing tiles, with the tile that it was derived from.

        The window around the largest error ratio is diagnosed first. Precision loss may exceed the budget further than
        a bug does, so unless that is `wrong`, the largest absolute error is diagnosed too. Then each failing tile is,
        until one is flagged. Return None if no tile fails, or if none is flagged and some tile has a precision loss, a
        vacuous bound or differing unspecified elements.
        """
        failing_summaries = sorted(
            (summary for summary in summaries if not summary.is_within_bound),
            key=lambda summary: summary.max_ratio_location[0],
            reverse=True,
        )
        if not failing_summaries:
            return None
        worst_summary = failing_summaries[0]
        worst_window = self._find_window_around(worst_summary.max_ratio_location[1], worst_summary.diagnosis_size)
        explanation, tile = self._classify_window(worst_window)
        diagnoses = [(explanation, tile)]
        max_error_summary = max(failing_summaries, key=lambda summary: summary.max_error_location[0])
        _, max_error_coordinates = max_error_summary.max_error_location
        is_in_diagnosed_window = all(
            coordinate in axis_range for coordinate, axis_range in zip(max_error_coordinates, tile.window, strict=False)
        )
        if explanation.verdict is not Verdict.WRONG and not is_in_diagnosed_window:
            max_error_window = self._find_window_around(max_error_coordinates, worst_summary.diagnosis_size)
            diagnoses.append(self._classify_window(max_error_window))
        # A part that is accepted says nothing about the rest, so each failing tile then needs its own evidence.
        for summary in failing_summaries:
            if any(explanation.verdict in FLAGGED for explanation, _ in diagnoses):
                break
            diagnoses = [
                max([*diagnoses, self._classify_window(summary.window)], key=lambda pair: pair[0].verdict.severity_rank)
            ]
        explanation, tile = max(diagnoses, key=lambda pair: pair[0].verdict.severity_rank)
        if explanation.verdict not in FLAGGED:
            if any(summary.precision_loss or summary.is_vacuous or summary.unspecified_count for summary in summaries):
                return None
            return explanation, tile
        if _is_coincidental_precision_match(explanation, tile, summaries):
            explanation = to_output_coordinates(
                Unexplained(Discrepancy.from_comparison(tile.bound_check.comparison)), tile.window
            )
        violations = [
            summary.violations.to_output_coordinates(summary.window, self.actual.shape)
            for summary in failing_summaries
            if summary.violations
        ]
        merged_violations = Violations.merge_tiles(violations) if violations else None
        return with_output_totals(explanation, merged_violations, self.actual.size), tile

    def _diagnose_pooled_rms(self, summaries: Sequence[_TileSummary]) -> tuple[Explanation, JudgedTile] | None:
        """Return a flagged explanation with its tile if the RMS error pooled over all tiles is too high, else None.

        If each row shares one error, a single tile has too few rows to detect that. Always None if the tiles
        share errors, or if the median tile is not flagged.
        """
        sample_count = sum(summary.sample_count for summary in summaries)
        if not sample_count or not self.tiles.has_independent_errors:
            return None
        rms = np.sqrt(sum(summary.rms**2 * summary.sample_count for summary in summaries) / sample_count)
        effective_sample_size = min(sample_count, sum(summary.effective_sample_size for summary in summaries))
        allows_bias = any(summary.allows_bias for summary in summaries)
        if rms <= compute_rms_threshold(effective_sample_size, allows_bias):
            return None
        median_summary = sorted(summaries, key=lambda summary: summary.rms)[len(summaries) // 2]
        explanation, tile = self._classify_window(median_summary.window, tile_count=len(summaries))
        if explanation.verdict not in FLAGGED:
            return None
        return with_output_totals(explanation, None, self.actual.size), tile

    def _explain_passing_tiles(self, summaries: Sequence[_TileSummary]) -> tuple[Explanation, JudgedTile]:
        """Return the whole output's explanation and its tile, when no tile has a flagged budget failure.

        Only one tile is classified: by preference one with a precision loss, then with differing unspecified elements,
        then a non-vacuous one, then an inexact one, with the largest RMS error. Its counts are replaced by the totals
        of all tiles. If most tiles are vacuous the result is VacuousBound, unless that tile is flagged or matches bit
        for bit.
        """
        noisiest = max(
            summaries,
            key=lambda summary: (
                summary.precision_loss is not None,
                summary.unspecified_count > 0,
                not summary.is_vacuous,
                summary.is_inexact,
                summary.rms,
            ),
        )
        explanation, tile = self._classify_window(noisiest.window)
        flushed_count = sum(summary.flushed_count for summary in summaries)
        if isinstance(explanation, TotalPrecisionLoss):
            losses = (summary.precision_loss for summary in summaries)
            element_count = sum(loss.element_count for loss in losses if isinstance(loss, TotalPrecisionLoss))
            return replace(explanation, element_count=element_count), tile
        if explanation.verdict in FLAGGED:
            return with_output_totals(explanation, None, self.actual.size), tile
        is_mostly_vacuous = 2 * sum(summary.is_vacuous for summary in summaries) > len(summaries)
        if is_mostly_vacuous and not isinstance(explanation, BitExactMatch):
            return VacuousBound(bool(flushed_count)), tile
        if isinstance(explanation, UnspecifiedResult):
            return replace(explanation, unspecified_count=sum(summary.unspecified_count for summary in summaries)), tile
        if isinstance(explanation, BitExactMatch):
            checked_count = explanation.checked_element_count or tile.bound_check.comparison.actual.size
            return replace(explanation, checked_element_count=checked_count), tile
        algorithm = next(
            (summary.algorithm for summary in (noisiest, *summaries) if summary.algorithm.name), noisiest.algorithm
        )
        is_understated = isinstance(explanation, CorrectlyRounded) or (
            isinstance(explanation, WithinBudget) and algorithm.name
        )
        if is_understated and any(summary.is_inexact for summary in summaries):
            internal_precision = tile.oracle.internal_precision
            return WithinBudget(algorithm.name, algorithm.description, internal_precision, flushed_count), tile
        if isinstance(explanation, CorrectlyRounded | WithinBudget):
            return replace(explanation, flushed_count=flushed_count), tile
        return explanation, tile


def _is_coincidental_precision_match(
    explanation: Explanation, tile: JudgedTile, summaries: Sequence[_TileSummary]
) -> bool:
    """Return True if `explanation` claims a narrower format although most tiles are far more accurate than `tile`.

    The RMS error of `tile` must exceed _OUTLIER_TILE_RMS_FACTOR times the larger of 1 and the median RMS of
    `summaries`. False for a fault that reproduces the output.
    """
    if not explanation.narrower_format or (isinstance(explanation, MatchedFault) and explanation.reproduces_output):
        return False
    median_rms = statistics.median(summary.rms for summary in summaries)
    return tile.bound_check.comparison.rms > _OUTLIER_TILE_RMS_FACTOR * max(median_rms, 1)


def _summarize_tile(tile: JudgedTile) -> _TileSummary:
    """Return the statistics to retain of the judged `tile`."""
    comparison, algorithm = tile.bound_check.comparison, tile.bound_check.algorithm
    work = max(tile.oracle.graph_statistics.summed_term_count, _MAX_DIAGNOSIS_WORK)
    diagnosis_size = max(comparison.actual.size * _MAX_DIAGNOSIS_WORK // work, _MIN_DIAGNOSIS_SIZE)
    loss = check_precision_loss(tile.diagnosis_context, algorithm) if comparison.is_within_bound else None
    summary = _TileSummary(
        tile.window,
        algorithm,
        diagnosis_size,
        comparison.is_within_bound,
        comparison.sample_count,
        comparison.rms,
        comparison.expected.effective_sample_size,
        comparison.expected.allows_bias,
        is_inexact=bool(algorithm.name) or comparison.count_flagged(INEXACT) > comparison.count_flagged(FLUSHED),
        flushed_count=comparison.count_flagged(FLUSHED),
        is_vacuous=comparison.is_vacuous,
        unspecified_count=comparison.unspecified_count,
        precision_loss=loss if loss and loss.verdict in FLAGGED else None,
    )
    if comparison.is_within_bound:
        return replace(summary, suspicion=measure_suspicion(comparison))
    max_ratio_location = comparison.max_error_ratio, tile.get_output_coordinates(comparison.worst_index)
    if not comparison.has_flag(VIOLATION):
        return replace(summary, max_ratio_location=max_ratio_location, max_error_location=(0.0, max_ratio_location[1]))
    errors = np.where(
        comparison.get_mask(VIOLATION), compute_abs_difference(comparison.actual * 1.0, comparison.exact * 1.0), 0
    )
    max_error_location = float(errors.max()), tile.get_output_coordinates(int(errors.argmax()))
    return replace(
        summary,
        violations=Violations.from_comparison(comparison),
        max_ratio_location=max_ratio_location,
        max_error_location=max_error_location,
    )
