"""The cases of a study: each op's grid, crossed with its types and domains."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, Protocol

import numpy as np
import onnx

from ..case import Case, CaseOptions, Node
from ..errors import MAX_CASES, InputError, resolve_choice, summarize_error
from ..formats import DTYPES, Array, is_float, round_to_dtype
from ..ops import FAMILY_OF, OPS, Config, Op, input_distributions, register
from ..ops.signature import Signature
from .op_grid import OpGrid

_SCALE_TYPES = ("float32", "float16", "bfloat16")
_INPUT_TYPES = {  # of the inputs that a grid gives as attributes, where it is not the study's type
    **dict.fromkeys(("axes", "axis", "sizes", "nonpad_kv_seqlen", "dft_length", "frame_step", "frame_length"), "int64"),
    **dict.fromkeys(("sequence_lens", "seqlens_k", "total_sequence_length"), "int32"),
    **dict.fromkeys(("mask", "mask_index", "key_padding_mask"), "int32"),
    **dict.fromkeys(("scales", "roi"), "float32"),
}


@dataclass(frozen=True)
class GridPoint:
    """One configuration of one op in one dtype: everything about a case except its input values."""

    op: Op
    dtype: str
    config: Config

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a built-in op by name, and a user-defined op by value."""
        return _unpickle_point, (self.op.name if self.op.name in FAMILY_OF else self.op, self.dtype, self.config)

    @cached_property
    def opset(self) -> int:
        """The configuration's opset if set; otherwise a quantized op's own, or the one selected for `dtype`."""
        return self.config.opset or (self.op.opset if self.op.is_quantized else self.op.select_opset(self.dtype))

    @cached_property
    def input_dtypes(self) -> list[np.dtype]:
        """The dtype of each generated input."""
        dtype_names = [*self.config.types, *[""] * len(self.config.shapes)]
        return [DTYPES[name or self.dtype] for name, _ in zip(dtype_names, self.config.shapes, strict=False)]

    @cached_property
    def name(self) -> str:
        """The point's name: its op, dtypes, shapes and attributes."""
        config = self.config
        types = "/".join(
            dict.fromkeys(dtype.name for dtype, name in zip(self.input_dtypes, self.input_names, strict=False) if name)
        )
        shape_texts = ["-" if shape is None else str(list(shape)).replace(" ", "") for shape in config.shapes]
        parts = [self.op.name, types, "x".join(shape_texts).rstrip("x-")]
        parts += [f"{key}={value}".replace(" ", "") for key, value in config.attrs.items()]
        if config.opset:
            parts.append(f"opset={config.opset}")
        if config.left_out:
            parts.append(f"outputs={config.outputs}")
        return " ".join([*parts, "const"] if config.constant else parts)

    @cached_property
    def signature(self) -> Signature:
        """The op's signature at `opset`."""
        return self.op.get_signature(self.opset)

    @cached_property
    def input_names(self) -> list[str]:
        """The input name for each shape of the configuration; empty where the input is omitted."""
        formal_inputs, shapes = self.signature.inputs, self.config.shapes
        names = (
            formal_inputs
            if self.signature.max_input_count <= len(formal_inputs)
            else [f"x{i}" for i in range(len(shapes))]
        )
        return ["" if shape is None else name for name, shape in zip(names, shapes, strict=False)]

    @cached_property
    def nodes_and_constants(self) -> tuple[list[Node], dict[str, Array]]:
        """The node list, and the constants made from attributes that the op takes as inputs.

        Raises `InputError` for an unknown attribute or a wrong number of inputs.
        """
        signature, shape_count = self.signature, len(self.config.shapes)
        unassigned_inputs = [formal_name for formal_name in signature.inputs if formal_name not in self.input_names]
        attrs, constants = {}, {}
        for attribute_name, value in self.config.attrs.items():
            key = resolve_choice(
                f"attribute of {self.op.name}", attribute_name, [*signature.attributes, *unassigned_inputs]
            )
            if key in signature.float_attributes:
                attrs[key] = np.float32(value).tolist()
            elif key in signature.attributes:
                attrs[key] = int(value) if isinstance(value, bool) else value
            else:
                constants[key] = round_to_dtype(value, DTYPES[_INPUT_TYPES.get(key, self.dtype)])
        names = [
            formal_name if formal_name in constants else name
            for formal_name, name in zip_longest(signature.inputs, self.input_names, fillvalue="")
        ]
        while names and not names[-1]:
            names.pop()
        if len(names) < signature.min_input_count or shape_count > signature.max_input_count:
            raise InputError(
                f"{self.op.name} takes the inputs {', '.join(signature.inputs)}, but {shape_count} shape(s) are given"
            )
        labels = [*signature.outputs, *range(len(signature.outputs), self.config.outputs)]
        output_labels = labels[: self.config.outputs or signature.required_output_count]
        outputs = ["" if index in self.config.left_out else f"out_{label}" for index, label in enumerate(output_labels)]
        return [Node(self.op.name, names, outputs, attrs)], constants

    def serialize_generator_spec(self, domain: str, seed: int, index: int | None) -> str:
        """Return JSON from which `regenerate_from_spec` rebuilds a case, even if the op's grid changes.

        An `index` of None denotes the exhaustive case.
        """
        return json.dumps([self.op.name, self.dtype, vars(self.config), domain, seed, index])

    def format_case_name(self, domain: str, index: int | None) -> str:
        """Return the name of sample `index` on `domain`; None denotes the exhaustive case."""
        if index is None:
            return f"{self.op.name} {self.dtype} {domain} exhaustive"
        return f"{self.name} {domain} #{index}"

    def make_exhaustive_case(self, domain: str, **case_fields: Any) -> Case:
        """Return the case whose input is every value that the 16-bit dtype has in `domain`."""
        values = input_distributions.enumerate_domain_values(domain, self.input_dtypes[0])
        assert values is not None
        name = self.format_case_name(domain, None)
        case = self.make_case(name, [values], domain=domain, labels={"exhaustive": True}, **case_fields)
        case.generator_spec = self.serialize_generator_spec(domain, 0, None)
        return case

    def make_case(self, name: str, input_arrays: Sequence[Array], **case_fields: Any) -> Case:
        """Return the case `name` on `input_arrays`; `case_fields` are passed to `Case`.

        With `config.constant`, the inputs after the first become constants.
        """
        nodes, constants = self.nodes_and_constants
        named_inputs = [(name, array) for name, array in zip(self.input_names, input_arrays, strict=False) if name]
        outputs = list(filter(None, nodes[0].outputs))
        feed_count = 1 if self.config.constant else len(named_inputs)
        return Case(
            name,
            nodes,
            dict(named_inputs[:feed_count]),
            outputs,
            constants | dict(named_inputs[feed_count:]),
            self.opset,
            **case_fields,
        )

    def draw_case(self, domain: str, seed: int, index: int, **case_fields: Any) -> Case:
        """Return random sample `index` on `domain`. Its inputs depend only on its name and `seed`.

        Raise `InputError` if the op's `prepare_inputs` rejects the configuration.
        """
        name = self.format_case_name(domain, index)
        rng = np.random.default_rng([seed, int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])])
        input_arrays = [
            input_distributions.sample_input(domain, input_index, shape or (), dtype, rng)
            for input_index, (shape, dtype) in enumerate(zip(self.config.shapes, self.input_dtypes, strict=True))
        ]
        if self.op.prepare_inputs:
            try:
                self.op.prepare_inputs(input_arrays, self.config, domain)
            except (ValueError, IndexError) as error:
                raise InputError(f"{self.name} is not valid: {summarize_error(error)}") from None
        case = self.make_case(name, [np.asarray(array) for array in input_arrays], domain=domain, **case_fields)
        case.generator_spec = self.serialize_generator_spec(domain, seed, index)
        return case

    def validate_config(self) -> None:
        """Raise `InputError` if ONNX rejects the configuration or its output is too large, without generating data."""
        shapes = [shape or () for shape in self.config.shapes]
        try:
            placeholders = [
                np.broadcast_to(np.ones((), dtype), shape)
                for dtype, shape in zip(self.input_dtypes, shapes, strict=True)
            ]
            model = self.make_case(self.name, placeholders).infer_model_shapes(strict=self.signature.is_onnx_schema)
            node = model.graph.node[0]
            if self.signature.is_onnx_schema:
                onnx.checker.check_node(node, _make_checker_context(self.opset))
        except InputError:
            raise
        except (
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
            TypeError,
            ValueError,
            OverflowError,
        ) as error:
            raise InputError(f"{self.name} is not valid: {summarize_error(error)}") from None


def _unpickle_point(op: str | Op, dtype: str, config: Config) -> GridPoint:
    """Rebuild a pickled grid point; `op` is a built-in op's name or a user-defined op to register."""
    return GridPoint(OPS[op] if isinstance(op, str) else register(op), dtype, config)


def _make_checker_context(opset: int) -> Any:
    """Return an ONNX checker context for `opset`."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    return context


@dataclass(frozen=True)
class CaseSeries:
    """The samples of one grid point on one domain. A `sample_count` of 0 denotes the exhaustive case."""

    point: GridPoint
    domain: str
    sample_count: int

    def generate_cases(self, seed: int, collect_evidence: bool) -> Iterator[Case]:
        """Yield `sample_count` random cases from `seed`, or the one exhaustive case if that is 0.

        With `collect_evidence`, the first case gets the option of that name, so that emulations and faults are measured
        on it. A random case of a pointwise op gets it only if its configuration has `core` set.
        """
        point = self.point
        if not self.sample_count:
            yield point.make_exhaustive_case(self.domain, options=CaseOptions(collect_evidence=collect_evidence))
        # The small shapes of an elementwise op add no evidence to what its large one gives.
        needs_evidence = collect_evidence and (point.config.core or not point.op.is_pointwise)
        for index in range(self.sample_count):
            options = CaseOptions(collect_evidence=needs_evidence and index == 0)
            yield point.draw_case(self.domain, seed, index, options=options)


class StudyDefinition(Protocol):
    """The keys of a study that determine its cases."""

    ops: list[str]
    dtypes: list[str]
    op: dict[str, list[OpGrid]]
    seed: int
    draws: int | None
    evidence: bool


class StudyCaseGenerator:
    """Iterates over a study's cases. Construction validates the whole study and generates no data."""

    def __init__(self, study: StudyDefinition) -> None:
        """Plan the case series of `study`; raise `InputError` if it has no case or too many."""
        self.study = study
        planned_series = [
            series
            for name in study.ops
            for grid in study.op.get(name) or [OpGrid()]
            for series in self._plan_series(OPS[name], grid)
        ]
        # Of several series that give the same case names, the last one is used.
        series_by_key = {
            (series.point.name, series.domain, not series.sample_count): series for series in planned_series
        }
        self.series = list(series_by_key.values())
        self.case_count = sum(max(series.sample_count, 1) for series in self.series)
        if not self.case_count:
            raise InputError(f"ONNX defines none of these ops for {', '.join(study.dtypes)}")
        if self.case_count > MAX_CASES:
            raise InputError(f"the study has {self.case_count:,} cases, over the limit of {MAX_CASES:,}")

    def __len__(self) -> int:
        return self.case_count

    def __iter__(self) -> Iterator[Case]:
        for series in self.series:
            yield from series.generate_cases(self.study.seed, self.study.evidence)

    def iterate_case_names(self) -> Iterator[str]:
        """Yield the name of each case, without generating it."""
        for series in self.series:
            for index in range(series.sample_count) or [None]:
                yield series.point.format_case_name(series.domain, index)

    def list_undefined_combinations(self) -> list[str]:
        """Return "<op> in <dtype>" for each combination in the study that ONNX does not define.

        Quantized ops are skipped.
        """
        ops = [OPS[name] for name in self.study.ops if not OPS[name].is_quantized]
        return [f"{op.name} in {dtype}" for op in ops for dtype in self.study.dtypes if not op.select_opset(dtype)]

    def find_cases(self, name: str) -> Iterator[Case]:
        """Yield the study's cases called `name`."""
        index_text = name.rpartition(" #")[2]
        for series in self.series:
            point, domain = series.point, series.domain
            if not series.sample_count and name == point.format_case_name(domain, None):
                yield point.make_exhaustive_case(domain)
            elif (
                series.sample_count and index_text.isdigit() and name == point.format_case_name(domain, int(index_text))
            ):
                yield point.draw_case(domain, self.study.seed, int(index_text))

    def _plan_series(self, op: Op, grid: OpGrid) -> Iterator[CaseSeries]:
        """Yield a case series for each grid point and domain of `op`, with the overrides in `grid`.

        A point whose `core` is false gets one sample of the first domain only. If it is a pointwise op on shape [15],
        which reaches a kernel's unvectorized remainder loop, it also gets one of the domain "special" if that is
        selected. A unary op on 16-bit floats, without attributes or overridden shapes, also gets exhaustive series.
        Invalid overrides raise `InputError`.
        """
        for point in generate_grid_points(op, self.study.dtypes, _resolve_configs(op, grid)):
            if grid.shapes or grid.attributes:
                point.validate_config()
            uses_float_domains = op.is_quantized or is_float(DTYPES[point.dtype])
            selected_domains = grid.domains or (op.domains if uses_float_domains else op.integer_domains)
            if not point.config.core:
                # A kernel's scalar tail has its own code for special values.
                tests_scalar_tail = (
                    op.is_pointwise and "special" in selected_domains[1:] and list(point.config.shapes[0] or ()) == [15]
                )
                yield from (CaseSeries(point, domain, 1) for domain in selected_domains[:1])
                if tests_scalar_tail:
                    yield CaseSeries(point, "special", 1)
                continue
            element_count = sum(math.prod(shape or ()) for shape in point.config.shapes)
            # Explicit shapes or domains are used to fit a tolerance, which needs more samples.
            default_sample_count = (
                int(np.clip(2**22 // max(element_count, 1), 8, 48)) if grid.shapes or grid.domains else 8
            )
            yield from (
                CaseSeries(point, domain, grid.draws or self.study.draws or default_sample_count)
                for domain in selected_domains
            )
            if (
                op.is_unary
                and uses_float_domains
                and not point.config.attrs
                and not grid.shapes
                and point.input_dtypes[0].itemsize == 2
            ):
                for domain in grid.domains or [*selected_domains, "all"]:
                    if input_distributions.enumerate_domain_values(domain, point.input_dtypes[0]) is not None:
                        yield CaseSeries(point, domain, 0)


def regenerate_from_spec(generator_spec: str) -> Case:
    """Return the case that `generator_spec`, from `GridPoint.serialize_generator_spec`, describes."""
    op, dtype, config, domain, seed, index = json.loads(generator_spec)
    point = GridPoint(OPS[op], dtype, Config(**config))
    return point.make_exhaustive_case(domain) if index is None else point.draw_case(domain, seed, index)


def _resolve_configs(op: Op, grid: OpGrid) -> Sequence[Config]:
    """Return the configurations of `op` after applying the overrides in `grid`.

    Raise `InputError` if `op` has no grid and `grid` has no shapes.
    """
    if not grid.shapes and not op.grid:
        raise InputError(f"{op.name} has no grid of its own; give its shapes in a study file, or judge it with check")
    if not grid.shapes:
        builtin_configs = [replace(config, constant=True) if grid.constant else config for config in op.grid]
        return [
            replace(config, attrs=config.attrs | attrs)
            for config in builtin_configs
            for attrs in grid.attributes or [{}]
        ]

    def get_required_attributes(shapes: Sequence[Sequence[int]], attrs: dict[str, Any]) -> dict[str, Any]:
        """Return the attributes that the op requires for `shapes`, omitting `scales` if `attrs` has `sizes`."""
        defaults = op.required_attributes(shapes) if op.required_attributes else {}
        return {key: value for key, value in defaults.items() if not (key == "scales" and "sizes" in attrs)}

    first_config = op.grid[0] if op.grid else Config([])
    return [
        Config(
            shapes,
            get_required_attributes(shapes, attrs) | attrs,
            True,
            grid.constant,
            first_config.types,
            outputs=first_config.outputs,
        )
        for shapes in grid.shapes
        for attrs in grid.attributes or [{}]
    ]


def generate_grid_points(op: Op, dtypes: Sequence[str], configs: Sequence[Config]) -> Iterator[GridPoint]:
    """Yield a grid point for each of `configs` in each of `dtypes` that ONNX allows for `op`.

    A quantized op has its own storage types. Float types in `dtypes` select the type of its scales;
    if there is none, `dtypes` selects among its storage types. For other ops, a configuration is skipped if its
    `integers` excludes the dtype, and integer dtypes are skipped if `op` has no `integer_domains`.
    """
    scale_dtypes = [name for name in dtypes if name in _SCALE_TYPES]
    if not op.is_quantized:
        for dtype in filter(op.select_opset, dtypes):
            is_integer = not is_float(DTYPES[dtype])
            applicable_configs = (config for config in configs if config.integers in (None, is_integer))
            yield from (
                GridPoint(op, dtype, config) for config in applicable_configs if op.integer_domains or not is_integer
            )
        return
    for dtype in scale_dtypes or ["float32"]:
        for config in configs:
            if scale_dtypes or next(filter(None, config.types)) in dtypes:
                yield GridPoint(op, dtype, config)
