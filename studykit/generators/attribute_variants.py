"""Generate cases that differ in one attribute, to expose a kernel cache whose key is incomplete."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic
from ..case import Case
from ..errors import InputError
from ..formats import DTYPES, is_float
from ..graph import evaluate_graph
from ..ops import MissingFormulaError, Op
from .study_cases import GridPoint, generate_grid_points

_MAX_VALUES_PER_ATTRIBUTE = 3  # in addition to the base configuration's value


def make_attribute_variants(op: Op, dtypes: Sequence[str], seed: int) -> list[Case]:
    """Return cases of `op` in each of `dtypes`: its first configuration, that with one attribute changed, and others.

    The first two kinds share their inputs, and have the label `varies`: "nothing", or the attribute's name. Variants
    that the oracle cannot evaluate are dropped. The others are one sample of each further configuration whose `core` is
    false.
    """
    cases: list[Case] = []
    grid = list(generate_grid_points(op, dtypes, op.grid))
    for dtype in dict.fromkeys(point.dtype for point in grid):
        dtype_points = [point for point in grid if point.dtype == dtype]
        domain = (op.domains if op.is_quantized or is_float(DTYPES[dtype]) else op.integer_domains)[0]
        base_case = dtype_points[0].draw_case(domain, seed, 0)
        inputs = [base_case.tensors.get(name, np.zeros(())) for name in dtype_points[0].input_names]
        cases.append(replace(base_case, generator_spec=None, labels={"varies": "nothing"}))
        for key, point in _vary_attributes(dtype_points):
            case = point.make_case(f"{point.name} {domain} #0", inputs, domain=domain, labels={"varies": key})
            try:
                evaluate_graph(case, Arithmetic())
            except (InputError, MissingFormulaError):  # the value belongs to other shapes
                continue
            cases.append(case)
        cases += [point.draw_case(domain, seed, 0) for point in dtype_points[1:] if not point.config.core]
    return list({case.name: case for case in cases[::-1]}.values())[::-1]


def _vary_attributes(grid: Sequence[GridPoint]) -> Iterator[tuple[str, GridPoint]]:
    """Yield (attribute name, the first point of `grid` with that attribute changed) for each alternative value.

    The alternatives are the values in the other points, then half of a float value (except `momentum`), and at most
    `_MAX_VALUES_PER_ATTRIBUTE`. Setting `auto_pad` removes `pads`.
    """
    base = grid[0]
    base_values = {**base.signature.defaults, **base.config.attrs}
    candidate_values: dict[str, list[Any]] = {
        key: [float(f"{value / 2:.2g}")] if isinstance(value, float) and key != "momentum" else []
        for key, value in base_values.items()
    }
    for point in grid:
        for key, value in point.config.attrs.items():
            candidate_values.setdefault(key, []).insert(0, value)
    signature = base.signature
    for key, values in candidate_values.items():
        if key not in signature.attributes and key not in ("axes", "axis"):
            continue
        distinct_values = {repr(value): value for value in values if value != base_values.get(key)}
        for value in list(distinct_values.values())[:_MAX_VALUES_PER_ATTRIBUTE]:
            attrs = base.config.attrs | {key: value}
            if key == "auto_pad":  # ONNX forbids both at once
                attrs.pop("pads", None)
            yield key, replace(base, config=replace(base.config, attrs=attrs))
