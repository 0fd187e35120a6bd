"""Cached evaluations of a case under one arithmetic model. All providers of the case share the results."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import TypeVar

import numpy as np

from ..arithmetic import (
    Arithmetic,
    ArithmeticModel,
    BudgetArithmetic,
    EmulatedArithmetic,
    FaultInjection,
    KernelConfig,
    MatmulBoundOptions,
)
from ..arithmetic.bound_variants import AverageCaseBound, RandomErrorArithmetic
from ..case import Case
from ..errors import InputError
from ..formats import Array, get_float_format, is_float, round_to_dtype, widen_array
from ..graph import EvaluationOptions, GraphInterpreter, Tensor, evaluate_graph, round_outputs
from ..graph.inlining import CONTROL_FAULTS, INLINING_FAILED_OP, is_composite_op
from ..graph.rewrites import remove_neutral_operations
from ..graph.sampled_bounds import SampledBoundInterpreter
from ..graph.slicing import slice_case
from ..ops import OPS, AlgorithmVariant, MissingFormulaError
from ..ops.data_movement import DATA_MOVEMENT_OPS
from ..ops.definition import FastAlgorithm
from ..ops.tiling_rules import Window
from ..verdicts import Verdict
from .baseline import evaluate_baseline
from .expectation import Expectation
from .thresholds import RANDOM_ERROR_PASS_COUNT

_MAX_CACHED_ELEMENTS = 2**23  # evaluations are cached up to this many elements; this affects no result
_NODE_OVERHEAD_WORK = 2**15  # the fixed cost of a node, in products
_MAX_DIAGNOSIS_WORK = 2**22  # of an evaluation that diagnosis may repeat some hundred times
_CachedResult = TypeVar("_CachedResult")
WIDEST_BOUND_OPTIONS = EvaluationOptions(use_widest_bound=True)


@dataclass(frozen=True)
class BoundAssumptions:
    """The options under which an error budget is computed."""

    options: EvaluationOptions = WIDEST_BOUND_OPTIONS
    fault_injection: FaultInjection = field(default_factory=FaultInjection)
    arithmetic_model: ArithmeticModel | None = None  # overrides the oracle's
    flush_subnormals: bool = False
    simulate_sums: bool = False
    arithmetic_class: type[BudgetArithmetic] = BudgetArithmetic
    matmul_options: MatmulBoundOptions = field(default_factory=MatmulBoundOptions)


class NarrowPart(Enum):
    """The part of a computation that uses a narrower format than is declared."""

    OPERANDS = "operands"
    ACCUMULATOR = "accumulator"
    TENSORS = "tensors"
    STEPS = "steps"


@dataclass(frozen=True)
class Variant:
    """One way to compute a case, and the verdict on a provider that computes it so."""

    name: str  # short; findings and tolerance rows are grouped by it
    verdict: Verdict
    description: str  # a noun phrase, for causes
    options: EvaluationOptions = field(default_factory=EvaluationOptions)
    fault_injection: FaultInjection = field(default_factory=FaultInjection)
    kernel_config: KernelConfig | None = None  # None: it changes the exact result, so no emulation is needed
    arithmetic_model: ArithmeticModel | None = None  # overrides the provider's
    detail: str | None = None  # what distinguishes it from other variants of the same name
    is_local: bool = False  # it is an algorithm variant that is detectable in any tile
    is_position_dependent: bool = False  # it depends on an element's position, so a tile cannot detect it
    narrower_format: str | None = None  # the format that it uses instead of a declared one
    narrow_part: NarrowPart = NarrowPart.STEPS  # what has that format
    candidate_count: int = 1  # the number of similar candidates from which it was chosen as the best fit

    @property
    def full_description(self) -> str:
        """The description, followed by `detail` if there is one."""
        return f"{self.description}, {self.detail}" if self.detail else self.description

    def compute_emulation(self, case: Case, arithmetic_model: ArithmeticModel) -> "EmulationResult":
        """Emulate this variant on `case`, under its own arithmetic model if it has one, else `arithmetic_model`.

        Raises the same exceptions as `evaluate_graph`.
        """
        arithmetic = EmulatedArithmetic(
            self.arithmetic_model or arithmetic_model, self.fault_injection, self.kernel_config
        )
        outputs = round_outputs(evaluate_graph(case, arithmetic, self.options), arithmetic)
        return EmulationResult(outputs, arithmetic.overflow_format)


@dataclass(frozen=True)
class EmulationResult:
    """The outputs of an emulation, and any intermediate overflow."""

    outputs: list[Array]
    overflow_format: str | None  # the format in which a finite intermediate value became infinite


def _inline_composite_nodes(case: Case) -> tuple[Case, list[str]]:
    """Return `case` with its composite nodes inlined, and the names of the tensors that decided control flow.

    This evaluates the graph; a `case` without composite nodes is returned as is.
    """
    if not any(is_composite_op(node.op) for node in case.nodes):
        return case, []
    interpreter = GraphInterpreter(case, Arithmetic())
    interpreter.run()
    return replace(case, nodes=interpreter.executed_nodes), interpreter.control_tensors


def _needs_composite_nodes(options: EvaluationOptions) -> bool:
    """Return True if `options` inject one of CONTROL_FAULTS, or override an attribute of an op outside OPS."""
    override = options.attribute_override
    return options.variant_name in CONTROL_FAULTS or bool(override and override.op not in OPS)


class Oracle:
    """Computes and caches the exact results, error budgets and emulations of a case.

    Outputs are identified by their index in `case.outputs`. Those without a reference formula are in
    `missing_references`. A method returns None if its request is invalid for the case's shapes.
    """

    def __init__(self, case: Case, arithmetic_model: ArithmeticModel, is_sampled: bool | None = None) -> None:
        """Evaluate `case` once under `arithmetic_model`, to get its baseline bounds, trace and graph statistics.

        `is_sampled` says whether bounds are sampled; by default they are only where propagated ones are uninformative.
        Outputs without a reference move from `self.case.outputs` to `missing_references`. Raise InputError if the graph
        is invalid.
        """
        self.arithmetic_model = arithmetic_model
        case = remove_neutral_operations(case)
        inlined_case, self._control_tensors = _inline_composite_nodes(case)
        baseline = evaluate_baseline(case, inlined_case, arithmetic_model, self._control_tensors, is_sampled)
        interpreter = baseline.interpreter
        self.uses_sampled_bounds = isinstance(interpreter, SampledBoundInterpreter)
        # The arithmetic of the baseline evaluation, which records the primitives and formats that the case uses.
        self.graph_statistics = baseline.arithmetic
        outputs = dict(zip(case.outputs, baseline.outputs, strict=True))
        self.trace = interpreter.trace
        self.missing_references = {
            name: output for name, output in outputs.items() if isinstance(output, MissingFormulaError)
        }
        supported_outputs = {name: output for name, output in outputs.items() if isinstance(output, Tensor)}
        self.uninlined_case = (
            case if list(supported_outputs) == list(case.outputs) else replace(case, outputs=list(supported_outputs))
        )
        # Composite nodes are inlined, so that variants, faults and tiles apply to their parts.
        self.case = (
            self.uninlined_case if inlined_case is case else replace(self.uninlined_case, nodes=inlined_case.nodes)
        )
        if interpreter.has_inlined_nodes:
            self.case = replace(self.uninlined_case, nodes=interpreter.executed_nodes)
        self.baseline_bounds = [
            Expectation.from_tensor(output, self.graph_statistics) for output in supported_outputs.values()
        ]
        self._output_element_count = sum(expectation.exact.size for expectation in self.baseline_bounds)
        self._cache: dict[Hashable, object] = {}

    def _get_or_compute(self, key: Hashable, compute: Callable[[], _CachedResult]) -> _CachedResult | None:
        """Return the result cached under `key`, or call `compute` and cache its result if there is room.

        The result is None if the evaluation is invalid or has no reference formula.
        """
        if key in self._cache:
            return self._cache[key]  # type: ignore[return-value]
        result: _CachedResult | None
        try:
            result = compute()
        except (InputError, MissingFormulaError):
            result = None
        if (len(self._cache) + 1) * self._output_element_count <= _MAX_CACHED_ELEMENTS:
            self._cache[key] = result
        return result

    def _select_case(self, options: EvaluationOptions) -> Case:
        """Return the case that `options` apply to: the inlined one, with any rewrite, unless they need composite nodes."""
        if _needs_composite_nodes(options):
            return self.uninlined_case
        return options.rewrite(self.case) if options.rewrite else self.case

    def compute_expectations(self, assumptions: BoundAssumptions) -> list[Expectation] | None:
        """Return each output's exact value and error budget under `assumptions`, or None if evaluation fails."""
        if assumptions.options.use_widest_bound and not self.accepted_variants:
            assumptions = replace(assumptions, options=replace(assumptions.options, use_widest_bound=False))
        if assumptions == BoundAssumptions(EvaluationOptions()):
            return self.baseline_bounds

        def evaluate_assumptions() -> list[Expectation]:
            """Evaluate the case under the assumptions, and return the expectation of each output."""
            is_budget = assumptions.arithmetic_class is BudgetArithmetic
            uses_sampling = self.uses_sampled_bounds and is_budget and not _needs_composite_nodes(assumptions.options)
            arithmetic_class = AverageCaseBound if uses_sampling else assumptions.arithmetic_class
            arithmetic = arithmetic_class(
                assumptions.arithmetic_model or self.arithmetic_model,
                assumptions.fault_injection,
                flush_subnormals=assumptions.flush_subnormals,
                simulate_sums=assumptions.simulate_sums,
                matmul_options=assumptions.matmul_options,
            )
            return self.evaluate_bounds(arithmetic, assumptions.options, allows_sampling=uses_sampling)

        return self._get_or_compute(assumptions, evaluate_assumptions)

    def evaluate_bounds(
        self, arithmetic: BudgetArithmetic, options: EvaluationOptions, allows_sampling: bool = True
    ) -> list[Expectation]:
        """Return each output's expectation in `arithmetic`, without caching it.

        Its bound is sampled if the baseline's is and `allows_sampling` is true, and is otherwise propagated. Raises the
        same exceptions as `evaluate_graph`.
        """
        case = self._select_case(options)
        interpreter = (
            SampledBoundInterpreter(case, arithmetic, options, self._control_tensors)
            if self.uses_sampled_bounds and allows_sampling
            else GraphInterpreter(case, arithmetic, options)
        )
        return [Expectation.from_tensor(output, arithmetic) for output in interpreter.run_strict()]

    @property
    def widest_bounds(self) -> list[Expectation]:
        """The expectation of each output, with the widest budget among the ops' accepted algorithms.

        The baseline bounds if that evaluation fails.
        """
        return self.compute_expectations(BoundAssumptions()) or self.baseline_bounds

    def compute_exact_outputs(
        self, options: EvaluationOptions, fault_injection: FaultInjection | None = None
    ) -> list[Array] | None:
        """Return the outputs in exact arithmetic under `options` and `fault_injection`, or None if that fails."""

        def evaluate_exactly() -> list[Array]:
            """Evaluate the case in exact arithmetic, and return the data of each output."""
            outputs = evaluate_graph(self._select_case(options), Arithmetic(fault_injection=fault_injection), options)
            return [output.value.data for output in outputs]

        return self._get_or_compute((options, fault_injection), evaluate_exactly)

    def emulate_variant(self, variant: Variant) -> EmulationResult | None:
        """Return the cached emulation of `variant` on this case, or None if it cannot be evaluated."""
        return self._get_or_compute(
            variant, lambda: variant.compute_emulation(self._select_case(variant.options), self.arithmetic_model)
        )

    def sample_error_variance(self) -> list[Array] | None:
        """Return each output's mean square error over evaluations with random rounding errors, or None on failure."""

        def average_squared_errors() -> list[Array]:
            """Run the randomly perturbed evaluations, and return the mean of each output's squared errors.

            Non-finite errors, and outputs whose shape changes, contribute 0.
            """
            totals = [np.zeros(expectation.shape) for expectation in self.baseline_bounds]
            for seed in range(RANDOM_ERROR_PASS_COUNT):
                outputs = evaluate_graph(self.case, RandomErrorArithmetic(self.arithmetic_model, seed))
                for total, output, baseline in zip(totals, outputs, self.baseline_bounds, strict=True):
                    if output.value.shape == baseline.shape:
                        total += np.nan_to_num((output.value.data * 1.0 - baseline.exact) ** 2, posinf=0)
            return [total / RANDOM_ERROR_PASS_COUNT for total in totals]

        return self._get_or_compute(RandomErrorArithmetic, average_squared_errors)

    def get_tile_oracle(self, output_index: int, window: Window) -> "Oracle":
        """Return the cached oracle of the case sliced to `window` of the output `output_index`."""
        if (output_index, window) not in self._cache:
            sliced_case = slice_case(self.case, self.trace, self.case.outputs[output_index], window)
            self._cache[output_index, window] = Oracle(sliced_case, self.arithmetic_model, self.uses_sampled_bounds)
        tile_oracle = self._cache[output_index, window]
        assert isinstance(tile_oracle, Oracle)
        return tile_oracle

    def with_arithmetic_model(self, arithmetic_model: ArithmeticModel) -> "Oracle":
        """Return an oracle of the same case under `arithmetic_model`, or this oracle if that cannot be evaluated."""
        return self._get_or_compute(arithmetic_model, lambda: Oracle(self.case, arithmetic_model)) or self

    def get_oracle_before_reshapes(self, output_index: int) -> "Oracle | None":
        """Return the oracle of the tensor that the output `output_index` is a reshape of, or None if there is none.

        Also None if that tensor has the output's shape, or cannot be evaluated.
        """
        producers = {node.outputs[0]: node for node in self.case.nodes}
        name = self.case.outputs[output_index]
        while (
            name in producers
            and producers[name].op in DATA_MOVEMENT_OPS
            and DATA_MOVEMENT_OPS[producers[name].op].is_reshape
        ):
            name = producers[name].inputs[0]
        output_shape = self.baseline_bounds[output_index].shape
        if self.trace.shapes.get(name, output_shape) == output_shape:
            return None
        return self._get_or_compute(
            name, lambda: Oracle(replace(self.case, outputs=[name]), self.arithmetic_model, self.uses_sampled_bounds)
        )

    # Properties of the case

    @cached_property
    def compute_ops(self) -> list[str]:
        """The op of each node that computes, excluding data movement."""
        return [
            node.op for node in self.case.nodes if node.op not in DATA_MOVEMENT_OPS and node.op != INLINING_FAILED_OP
        ]

    @cached_property
    def is_pointwise(self) -> bool:
        """Whether every op that computes is elementwise."""
        return all(op in OPS and OPS[op].is_pointwise for op in self.compute_ops)

    @cached_property
    def algorithm_variants(self) -> list[AlgorithmVariant]:
        """The algorithm variants of the case's ops, one for each name and verdict."""
        variants: dict[tuple[str, Verdict], AlgorithmVariant] = {}
        for op in dict.fromkeys(self.compute_ops):
            for variant in OPS[op].variants if op in OPS else ():
                variants.setdefault((variant.name, variant.verdict), variant)
        return list(variants.values())

    @cached_property
    def accepted_variants(self) -> list[AlgorithmVariant]:
        """The accepted algorithm variants whose exact result equals the definition's."""
        return [
            variant
            for variant in self.algorithm_variants
            if variant.verdict is Verdict.ROUNDING and not variant.changes_exact_result
        ]

    @cached_property
    def fast_algorithms(self) -> list[FastAlgorithm]:
        """The tile-based fast algorithms, such as Winograd's, that apply to one of the case's nodes."""
        ops = [OPS[op] for op in dict.fromkeys(self.compute_ops) if op in OPS]
        return [
            transform
            for op in ops
            for transform in op.fast_algorithms
            if transform.required_primitive in self.graph_statistics.used_primitives
        ]

    @property
    def evaluation_work(self) -> int:
        """The cost of one evaluation, in products: the summed terms, the case's size and the nodes' overhead."""
        return self.graph_statistics.summed_term_count + self.case.size + _NODE_OVERHEAD_WORK * len(self.case.nodes)

    @property
    def exceeds_work_limit(self) -> bool:
        """Whether the case uses sampled bounds and is too large to evaluate again for each fault of the catalogue."""
        return self.uses_sampled_bounds and self.evaluation_work > _MAX_DIAGNOSIS_WORK

    @property
    def can_use_matrix_unit(self) -> bool:
        """Whether a matrix unit of the arithmetic model can compute one of the case's products."""
        return any(
            operand_formats.get_datapath(unit)
            for operand_formats in self.graph_statistics.matrix_unit_formats
            for unit in self.arithmetic_model.matrix_units
        )

    @property
    def internal_precision(self) -> str:
        """The narrowest format that any node computes in."""
        return self.graph_statistics.narrowest_format or self.graph_statistics.internal_precision

    @cached_property
    def formula_description(self) -> str:
        """A noun phrase for the oracle's own formula, for use in messages.

        It is "the graph as written" for several compute ops, the op's description for one, and otherwise "the
        definition".
        """
        if len(self.compute_ops) > 1:
            return "the graph as written"
        return next((OPS[op].description for op in self.compute_ops if op in OPS), "the definition")

    @cached_property
    def has_non_finite_values(self) -> bool:
        """Whether any input or constant is NaN or infinite, or any result would be."""
        results = [
            round_to_dtype(expectation.exact, expectation.dtype)
            for expectation in self.baseline_bounds
            if is_float(expectation.dtype)
        ]
        float_tensors = [tensor for tensor in self.case.tensors.values() if is_float(tensor.dtype)]
        return not all(np.isfinite(widen_array(tensor)).all() for tensor in (*float_tensors, *results))

    @cached_property
    def has_subnormals(self) -> bool:
        """Whether any input or constant has a subnormal element, in a format that hardware may flush."""
        for tensor in self.case.tensors.values():
            if is_float(tensor.dtype) and tensor.itemsize > 1:
                magnitudes = np.abs(widen_array(tensor))
                if np.any((magnitudes > 0) & (magnitudes < get_float_format(tensor.dtype).min_normal)):
                    return True
        return False
