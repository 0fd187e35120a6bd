"""Shrink a case's axes, independently of its ops: the oracle and ONNX decide which candidates are valid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from ...case import Case
from ...formats import Array
from ...graph.slicing import find_window_around, slice_case
from ...ops.tiling_rules import TILE_ATTRIBUTE_PREFIX
from .state import ShrinkState, derive_case, is_valid_case, replace_tensors

Axis = tuple[str, int]  # a tensor's name, and one of its axes
_MAX_GROUP_SIZE = 3  # axes tried as one dimension, apart from the group of all axes of that length
_MAX_CANDIDATE_AXES = 12  # of one length, from which such groups are formed
_MAX_SHAPE_TENSOR_SIZE = 8  # integer tensors with at most this many elements may hold lengths
_ALIGNMENTS = (1, 2, 4, 8, 16, 32)  # of which an op may need a length to be a multiple
_MAX_CHUNK_COUNT = 8  # chunks of an axis, each of which is omitted in turn


@dataclass(frozen=True)
class _Dimension:
    """A group of axes that shrink together.

    An axis whose length is a multiple of the group's, as with an LSTM's four gates, shrinks in blocks.
    """

    axes: tuple[Axis, ...]
    updates_length_references: bool  # in attributes and small integer tensors

    def get_length(self, case: Case) -> int:
        """Return the length of the shortest of these axes in `case`."""
        return min(case.tensors[name].shape[axis] for name, axis in self.axes)

    def select_indices(self, case: Case, indices: Sequence[int] | Array) -> Case:
        """Return `case` with only `indices` along these axes; a longer axis keeps them in each block of this length.

        If `updates_length_references` is true, integer attributes equal to the old length become the new length. So do
        elements of signed integer tensors of at least 32 bits and at most `_MAX_SHAPE_TENSOR_SIZE` elements, in which
        the old last index also becomes the new one.
        """
        length, tensors = self.get_length(case), case.tensors
        for name, axis in self.axes:
            blocks = np.arange(tensors[name].shape[axis]).reshape(-1, length)
            tensors[name] = tensors[name].take(blocks[:, indices].ravel(), axis)
        if not self.updates_length_references:
            return replace_tensors(case, tensors)
        replacements = {length: len(indices), length - 1: len(indices) - 1}  # a length, or the last index
        for name, x in tensors.items():
            if x.dtype.kind == "i" and x.itemsize >= 4 and x.size <= _MAX_SHAPE_TENSOR_SIZE:
                tensors[name] = np.array([replacements.get(n, n) for n in x.ravel().tolist()], x.dtype).reshape(x.shape)
        nodes = []
        for node in case.nodes:
            attrs = {key: _replace_length(value, length, len(indices)) for key, value in node.attrs.items()}
            nodes.append(replace(node, attrs=attrs))
        return derive_case(replace_tensors(case, tensors), nodes=nodes)


def _replace_length(value: object, old_length: int, new_length: int) -> object:
    """Return the attribute `value`, or each element of it, with the integer `old_length` replaced by `new_length`."""
    if isinstance(value, list):
        return [_replace_length(element, old_length, new_length) for element in value]
    return new_length if isinstance(value, int) and value == old_length else value


def minimize_shapes(state: ShrinkState) -> None:
    """Shorten the axes of the case of `state`, longest first, as far as its failure allows.

    No further axis is tried once `state` has timed out.
    """
    _shrink_to_tile(state)
    lengths = {length for x in state.case.tensors.values() for length in x.shape if length > 1}
    for length in sorted(lengths, reverse=True):
        for dimension in _generate_dimensions(state.case, length):
            case = state.case
            is_divisible = all(case.tensors[name].shape[axis] % length == 0 for name, axis in dimension.axes)
            if is_divisible and dimension.get_length(case) == length and not state.is_timed_out:
                _shorten_dimension(state, dimension)


def minimize_rank(state: ShrinkState) -> None:
    """Drop leading axes of length 1 from the highest-rank tensors in `state`, as long as the case still fails.

    It stops at rank 1, or when any of those tensors has a leading length other than 1.
    """
    while rank := max((x.ndim for x in state.case.tensors.values()), default=0):
        max_rank_tensors = {name: x for name, x in state.case.tensors.items() if x.ndim == rank}
        if rank == 1 or any(x.shape[0] != 1 for x in max_rank_tensors.values()):
            return
        if not state.try_candidate(replace_tensors(state.case, {name: x[0] for name, x in max_rank_tensors.items()})):
            return


def _shrink_to_tile(state: ShrinkState) -> None:
    """Try to replace a single-node case in `state` by the input slices that its worst output element needs.

    The op's tiling rule gives those slices. Does nothing for several nodes or a run without compared elements, or if
    the sliced case is no smaller, has another op or needs attributes with `TILE_ATTRIBUTE_PREFIX`, which no runtime
    knows.
    """
    judged_run = state.best_run
    if len(judged_run.case.nodes) > 1 or judged_run.comparison is None or not judged_run.comparison.actual.size:
        return
    diagnosed_tile = judged_run.judgement.diagnosed_tile
    if diagnosed_tile:
        oracle, output_index = diagnosed_tile.oracle, 0
    else:
        oracle = judged_run.judge.get_oracle(judged_run.arithmetic_model)
        output_index = judged_run.judgement.output_index
    window = find_window_around(judged_run.comparison.worst_index, judged_run.comparison.expected.shape, 1)
    tile = slice_case(oracle.case, oracle.trace, oracle.case.outputs[output_index], window)
    node = tile.nodes[0]
    if node.op != judged_run.case.nodes[0].op or any(key.startswith(TILE_ATTRIBUTE_PREFIX) for key in node.attrs):
        return
    tile_case = derive_case(
        judged_run.case, nodes=[node], inputs=tile.inputs, constants=tile.constants, outputs=node.outputs[:1]
    )
    if tile_case.size < judged_run.case.size:
        state.try_candidate(tile_case)


def _generate_dimensions(case: Case, length: int) -> Iterator[_Dimension]:
    """Yield the groups of axes of `case` to try shortening together, each distinct nonempty group in this order.

    First come all axes of `length`, then all axes whose length is a multiple of it. Then come the combinations of the
    first `_MAX_CANDIDATE_AXES` axes of `length`, from `_MAX_GROUP_SIZE` axes down to one. Each of the first two groups
    is yielded a second time with `updates_length_references`, which also rewrites attributes and small integer tensors
    that hold the old length.
    """
    all_axes = [(name, axis, n) for name, x in case.tensors.items() for axis, n in enumerate(x.shape) if n]
    equal_axes = tuple((name, axis) for name, axis, n in all_axes if n == length)
    multiple_axes = tuple((name, axis) for name, axis, n in all_axes if n % length == 0)
    axis_groups = [equal_axes, multiple_axes]
    for count in range(_MAX_GROUP_SIZE, 0, -1):
        axis_groups += combinations(equal_axes[:_MAX_CANDIDATE_AXES], count)
    for axes in filter(None, dict.fromkeys(axis_groups)):
        yield _Dimension(axes, updates_length_references=False)
        if axes in (equal_axes, multiple_axes):
            yield _Dimension(axes, updates_length_references=True)


def _shorten_dimension(state: ShrinkState, dimension: _Dimension) -> None:
    """Bisect for the shortest index range of `dimension` that still fails, then try to omit inner chunks of it.

    Chunks are tried only if the run has outputs, and neither length 1 nor 2 was accepted. Updates `state`.
    """

    def is_valid_size(size: int) -> bool:
        """Return True if the case is still a valid graph with `dimension` shortened to `size`."""
        return is_valid_case(dimension.select_indices(state.case, range(size)))

    def try_size(size: int) -> bool:
        """Return True if `state` accepts the case with `dimension` reduced to some range of `size` indices."""
        index_ranges = _list_candidate_ranges(state, dimension.get_length(state.case), size)
        return any(
            state.try_candidate(dimension.select_indices(state.case, index_range)) for index_range in index_ranges
        )

    if try_size(1) or (dimension.get_length(state.case) > 2 and try_size(2)):
        return
    passing_size = 2
    while (length := dimension.get_length(state.case)) > passing_size + 1:
        middle = (passing_size + length) // 2
        aligned_sizes = (-(-middle // step) * step for step in _ALIGNMENTS)
        size = next((size for size in aligned_sizes if size < length and is_valid_size(size)), middle)
        if not try_size(size):
            passing_size = size
    if state.best_run.outcome.succeeded:
        while any(
            state.try_candidate(dimension.select_indices(state.case, indices))
            for indices in _generate_gapped_indices(state, dimension)
        ):
            pass


def _list_candidate_ranges(state: ShrinkState, length: int, size: int) -> list[range]:
    """Return ranges of `size` indices on an axis of `length`: around the worst element, at the start and at the end.

    There is a range around the worst element's coordinate on each output axis of `length`. A run without outputs, such
    as a crash, has no worst element.
    """
    comparison = state.best_run.comparison
    if comparison is None or not comparison.actual.size:
        return [range(size), range(length - size, length)]
    diagnosed_tile = state.best_run.judgement.diagnosed_tile
    shape = diagnosed_tile.output_shape if diagnosed_tile else comparison.expected.shape
    coordinates: Sequence[Any] = (
        diagnosed_tile.get_output_coordinates(comparison.worst_index)
        if diagnosed_tile
        else np.unravel_index(comparison.worst_index, shape)
    )
    worst_indices = [int(index) for index, n in zip(coordinates, shape, strict=True) if n == length]
    starts = [*(min(max(index - size // 2, 0), length - size) for index in worst_indices), 0, length - size]
    return [range(start, start + size) for start in dict.fromkeys(starts)]


def _generate_gapped_indices(state: ShrinkState, dimension: _Dimension) -> Iterator[Array]:
    """Yield the indices of `dimension` with one inner chunk omitted, for each chunk in turn.

    A failure may need two values that are far apart, such as an infinity of each sign in one sum. There are at most
    `_MAX_CHUNK_COUNT` chunks, and nothing is yielded for a length of 2 or less.
    """
    length = dimension.get_length(state.case)
    if length > 2:
        for chunk in np.array_split(np.arange(length), min(length, _MAX_CHUNK_COUNT))[1:-1]:
            yield np.delete(np.arange(length), chunk)
