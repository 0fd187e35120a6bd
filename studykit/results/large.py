"""The record of a case that is judged tile by tile: each tile is measured, and the measurements merge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arithmetic import ArithmeticModel
from ..bounds.comparison import FLUSHED, UNSPECIFIED, VIOLATION, compare_output
from ..case import Case
from ..diagnosis.error_summary import Discrepancy
from ..formats import Array, get_dtype_name
from ..providers import Platform
from ..verdict import CaseJudge, Judgement
from ..verdict.tiles import JudgedTile
from ..verdicts import FLAGGED
from . import error_map
from .binade_bounds import ErrorBoundByBinade, merge_binade_bounds
from .extra_columns import PartialDiagnosisDetails
from .output_bounds import compute_output_bounds
from .record import BoundStatistics, CaseMetadata, Record, is_model_layer
from .record_builder import compute_max_error_ratio, extract_case_features, summarize_comparison
from .summary import Summary, merge_summaries


@dataclass(frozen=True)
class TileMeasurement:
    """The statistics of one tile. `summary.worst_index` is a flat index into the whole output."""

    summary: Summary
    bound_statistics: BoundStatistics
    sample_count: int
    error_cells: Array
    binade_bounds: ErrorBoundByBinade | None


def measure_tile(case: Case, tile: JudgedTile) -> TileMeasurement:
    """Return the error statistics of the judged `tile` of `case`.

    `binade_bounds` is None unless `case` has a dataset and is not a model's layer.
    """
    comparison = tile.bound_check.comparison
    baseline_expectation = tile.oracle.baseline_bounds[0]
    baseline_comparison = (
        comparison
        if comparison.expected is baseline_expectation
        else compare_output(comparison.observed, baseline_expectation)
    )
    summary = summarize_comparison(tile.oracle.case, comparison, baseline_expectation)
    summary = replace(
        summary,
        worst_index=int(np.ravel_multi_index(tile.get_output_coordinates(summary.worst_index), tile.output_shape)),
    )
    violation_count, flushed_count, unspecified_count = (
        comparison.count_flagged(flag) for flag in (VIOLATION, FLUSHED, UNSPECIFIED)
    )
    bound_statistics = BoundStatistics(
        compute_max_error_ratio(comparison),
        baseline_comparison.rms,
        baseline_comparison.bias,
        violation_count,
        flushed_count,
        unspecified_count,
        None,
    )
    error_cells = error_map.compute_cell_maxima(comparison.error_ratio, tile.window, tile.output_shape)
    binade_bounds = None
    if case.dataset and not is_model_layer(case):
        binade_bounds = compute_output_bounds(tile.oracle, 0, element_count=math.prod(tile.output_shape))
    return TileMeasurement(summary, bound_statistics, baseline_comparison.sample_count, error_cells, binade_bounds)


def make_tiled_case_metadata(
    judge: CaseJudge, arithmetic_model: ArithmeticModel, output_index: int = 0
) -> CaseMetadata:
    """Return the case metadata of output `output_index` of `judge.case`, which is judged tile by tile."""
    assert judge.tile_plan
    tiling = judge.tile_plan.tilings[output_index]
    oracle = judge.get_metadata_judge(output_index).get_oracle(arithmetic_model)
    dtype = get_dtype_name(oracle.baseline_bounds[0].dtype)
    fields = {
        "precision": oracle.internal_precision,
        "length": oracle.graph_statistics.reduction_length,
        "shape": tiling.shape,
    }
    return CaseMetadata.from_case(judge.case, dtype, tiling.name, traits=extract_case_features(judge.case), **fields)


def build_tiled_record(
    judge: CaseJudge,
    platform: Platform,
    arithmetic_model: ArithmeticModel,
    judgement: Judgement,
    output_name: str | None,
) -> Record:
    """Return the record of a case that was judged tile by tile, merging the tile statistics in `judgement`.

    The statistics are those of `output_name`; if it is None, of the flagged output, or else of the first. The maximum
    error ratio and the flag counts cover all outputs. The record has no statistics if `judgement` has no tiles of the
    selected output.
    """
    case, is_flagged = judge.case, judgement.verdict in FLAGGED
    output_index = judgement.output_index if is_flagged else 0
    output_index = list(case.outputs).index(output_name) if output_name else output_index
    metadata = make_tiled_case_metadata(judge, arithmetic_model, output_index)
    record = Record(
        metadata, platform, arithmetic_model, judgement.explanation, suggested_option=judgement.suggested_option
    )
    if output_index not in judgement.tile_observations:
        return record
    tiles: Sequence[TileMeasurement] = judgement.tile_observations[output_index]
    all_statistics = [
        tile.bound_statistics for output_tiles in judgement.tile_observations.values() for tile in output_tiles
    ]
    sample_count = max(sum(tile.sample_count for tile in tiles), 1)
    rms = bias = encoded_error_map = None
    if not case.selected:
        rms = math.sqrt(sum((tile.bound_statistics.rms or 0) ** 2 * tile.sample_count for tile in tiles) / sample_count)
        bias = sum((tile.bound_statistics.bias or 0) * tile.sample_count for tile in tiles) / sample_count
    if case.options.explain_correct_results or is_flagged:
        encoded_error_map = error_map.encode_error_map(np.maximum.reduce([tile.error_cells for tile in tiles]))
    bound_statistics = BoundStatistics(
        over_budget=max(statistics.over_budget for statistics in all_statistics),
        rms=rms,
        bias=bias,
        outside=sum(statistics.outside for statistics in all_statistics),
        flushed=sum(statistics.flushed for statistics in all_statistics),
        open=sum(statistics.open for statistics in all_statistics),
        error_map=encoded_error_map,
    )
    summary = replace(
        merge_summaries([tile.summary for tile in tiles]), cancels=any(tile.summary.cancels for tile in tiles)
    )
    binade_bounds = [tile.binade_bounds for tile in tiles if tile.binade_bounds]
    has_discrepancy = any(isinstance(component, Discrepancy) for component in vars(judgement.explanation).values())
    if is_flagged and judgement.diagnosed_tile and not has_discrepancy:
        diagnosed_element_count = judgement.diagnosed_tile.bound_check.comparison.actual.size
        record = replace(record, details=(PartialDiagnosisDetails(diagnosed_element_count),))
    return replace(
        record, summary=summary, bound_statistics=bound_statistics, binade_bounds=merge_binade_bounds(binade_bounds)
    )
