"""Convert the explanation of a window into an explanation of the whole output."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

from ..ops.tiling_rules import Window
from .error_summary import Discrepancy, Violations
from .explanation import Explanation, OutputElement
from .residual import Region


def offset_coordinates(coordinates: Sequence[Any], window: Window) -> tuple[int, ...]:
    """Convert `coordinates` within `window` to coordinates in the whole output."""
    return tuple(int(coordinate) + axis_range.start for coordinate, axis_range in zip(coordinates, window, strict=True))


def _offset_range(indices: range | None, axis_range: range) -> range | None:
    """Convert `indices` within `axis_range` to indices of the whole axis. None, the whole axis, stays None."""
    return indices and axis_range[indices.start : indices.stop]


def _map_fields(explanation: Explanation, transform: Callable[[Any], Any]) -> Explanation:
    """Return a copy of `explanation` with `transform` applied to the value of every field."""
    return replace(
        explanation, **{field.name: transform(getattr(explanation, field.name)) for field in fields(explanation)}
    )


def to_output_coordinates(explanation: Explanation, window: Window) -> Explanation:
    """Return `explanation` with its elements' coordinates converted from `window` to the whole output."""

    def offset_field(field_value: Any) -> Any:
        """Offset the coordinates in `field_value` if it is an element, a region or a discrepancy."""
        if isinstance(field_value, OutputElement):
            return replace(field_value, coordinates=offset_coordinates(field_value.coordinates, window))
        if isinstance(field_value, Region):
            return Region(tuple(map(_offset_range, field_value.ranges, window)))
        if isinstance(field_value, Discrepancy):
            return replace(field_value, worst_element=offset_field(field_value.worst_element))
        return field_value

    return _map_fields(explanation, offset_field)


def with_output_totals(explanation: Explanation, violations: Violations | None, element_count: int) -> Explanation:
    """Return `explanation` with the whole output's `violations` and `element_count` in its discrepancies.

    Only `element_count` is set if `violations` is None or a discrepancy has no violations of its own.
    """

    def update_discrepancy(field_value: Any) -> Any:
        """Give `field_value` the whole output's counts if it is a discrepancy; else return it unchanged."""
        if not isinstance(field_value, Discrepancy):
            return field_value
        if violations and field_value.violation_count:
            return field_value.with_violations(violations, element_count)
        return replace(field_value, element_count=element_count)

    return _map_fields(explanation, update_discrepancy)
