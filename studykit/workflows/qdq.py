"""The three-way QDQ study: float on cpu, QDQ on cpu, and QDQ on the provider under test."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from ..arithmetic import Arithmetic
from ..bounds.expectation import Expectation
from ..bounds.oracle import Oracle
from ..diagnosis.emulations import list_emulations
from ..diagnosis.fault_catalogue import generate_logic_faults
from ..errors import InputError, resolve_choice
from ..execution.emulation_samples import limit_variants_by_work
from ..execution.progress import make_progress_bar
from ..execution.runner import Runner
from ..file_writer import expand_user_path
from ..formats import Array, are_tensors_equal, widen_array
from ..frontends.onnx import test_data
from ..frontends.onnx.array_binding import ArraySource
from ..frontends.onnx.load_warnings import LoadWarnings
from ..frontends.onnx.model_loader import LoadedModel
from ..generators import qdq as qdq_cases
from ..generators.qdq import QdqPair
from ..generators.study import Study
from ..graph import evaluate_graph
from ..ops import OPS, MissingFormulaError, input_distributions
from ..providers import Outcome, Provider, ProviderUnavailableError, make_provider, make_providers, split_provider_list
from ..reporting.cause_text import describe_clipped_biases
from ..results.clipped_bias import find_clipped_biases
from ..results.extra_columns import QdqErrorDetails, QdqOutcomeDetails
from ..results.kind import ResultKind
from ..results.record import Details
from ..tolerances.qdq import DEFAULT_QDQ_TOLERANCE
from ..verdict import CaseJudge
from .facades.results import Results
from .fallback import load_fallback_results

# The evidence for a tolerance is a sample, limited in emulations and in element operations.
_MAX_CORRECT_VARIANTS, _MAX_FAULT_VARIANTS, _MAX_WORK = 4, 64, 2**28
DEFAULT_OPS = (
    "Add,Mul,Abs,Ceil,Cos,ReduceProd,Sub,Relu,Sigmoid,Tanh,Exp,Sqrt,Softmax,ReduceMean,MatMul,Conv,AveragePool"
)


def qdq(
    ops: str | Sequence[str] | None = None,
    provider: Any = "cpu",
    types: str | Sequence[str] = "uint8",
    *,
    per_channel: bool = False,
    domain: str | None = None,
    draws: int = 4,
    seed: int = 0,
    tolerance: float = DEFAULT_QDQ_TOLERANCE,
    models: Sequence[str | PathLike[str]] = (),
    inputs: Sequence[ArraySource] = (),
    fallback: str | PathLike[str] | None = None,
) -> Results:
    """Run the three-way study of quantized ops: float on cpu, QDQ on cpu, and QDQ on the providers under test.

    Args:
        ops: The ops to build cases for. By default `DEFAULT_OPS`.
        provider: The providers under test.
        types: The quantized types.
        per_channel: Whether weights are quantized per channel.
        domain: The input domain. By default that of each op.
        draws: The number of random input sets for each configuration.
        seed: The seed of the random inputs.
        tolerance: The `QDQTolerance` of onnxruntime's pass criterion, as a fraction of the output's range.
        models: A float model and its QDQ form, to use instead of `ops`.
        inputs: The inputs of `models`, as for `check`.
        fallback: A result directory whose rows of these cases are used if a provider cannot run here.

    Returns:
        Results with a row per QDQ case and provider, with onnxruntime's `passed` in addition to the verdict.

    Raises:
        InputError: If a type, the tolerance or the models are invalid.
    """
    study = Study().with_(ops=ops or DEFAULT_OPS, seed=seed, draws=draws)
    quantized_types = [
        resolve_choice("quantized type", quantized_type, qdq_cases.QUANTIZED_DTYPES)
        for quantized_type in (split_provider_list(types) if isinstance(types, str) else types)
    ]
    domain = domain and input_distributions.canonicalize_domain(domain)
    if not 0 <= tolerance < math.inf:
        raise InputError("the tolerance must be a number from 0 up")

    notes = LoadWarnings()

    def generate_pairs() -> Iterator[QdqPair]:
        """Yield the (float, quantized) case pairs: from the models if given, else for each op and quantized type."""
        if models:
            yield from _load_model_pairs(models, inputs, notes)
            return
        for name in study.ops:
            for quantized_type in quantized_types:
                yield from qdq_cases.generate_qdq_pairs(OPS[name], quantized_type, per_channel, draws, seed, domain)

    unique_pairs = list({pair.quantized_case.digest: pair for pair in generate_pairs()}.values())
    tested_providers, cpu, records = make_providers(provider), make_provider("cpu"), []
    try:
        with make_progress_bar(len(unique_pairs)) as progress_bar, Runner([*tested_providers, cpu]) as runner:
            for pair in unique_pairs:
                futures = {
                    run_provider: runner.submit_call(run_provider, run_provider.run, pair.quantized_case)
                    for run_provider in (*tested_providers, cpu)
                }
                float_outcome = runner.submit_call(cpu, cpu.run, pair.float_case).result()
                comparison = _ThreeWayComparison(pair, float_outcome, futures.pop(cpu).result(), tolerance)
                outcomes = {run_provider: future.result() for run_provider, future in futures.items()}
                records += runner.build_records(CaseJudge(pair.quantized_case), outcomes, comparison.build_details)
                progress_bar.update()
    except ProviderUnavailableError as error:
        cases = [pair.quantized_case for pair in unique_pairs]
        fallback_filters = {"case_names": [case.name for case in cases], "op_names": list({case.op for case in cases})}
        return load_fallback_results(
            ResultKind.QDQ,
            error,
            fallback if tolerance == DEFAULT_QDQ_TOLERANCE else None,
            tested_providers,
            **fallback_filters,
        )
    return Results.from_records(
        ResultKind.QDQ,
        records,
        lambda _: (pair.quantized_case for pair in unique_pairs),
        notes.list_messages(),
        tested_providers,
    )


def _load_model_pairs(
    paths: Sequence[str | PathLike[str]], inputs: Sequence[ArraySource], notes: LoadWarnings
) -> Iterator[QdqPair]:
    """Yield a case pair for each of the input sets `inputs`, from the float model and the QDQ model at `paths`.

    Load warnings and any clipped bias are added to `notes`. Raises `InputError` unless there are two `paths` whose
    models have equally many outputs.
    """
    if len(paths) != 2:
        raise InputError("give two models: the float one, and then its QDQ form")
    float_model, quantized_model = (LoadedModel.load(expand_user_path(path)) for path in paths)
    if len(float_model.template.outputs) != len(quantized_model.template.outputs):
        raise InputError(f"{quantized_model.source_label} and {float_model.source_label} have different outputs")
    for case in test_data.load_model_cases(float_model, inputs, (), notes):
        quantized_case = next(test_data.load_model_cases(quantized_model, [case.inputs], (), notes))
        for biases in find_clipped_biases(quantized_case, case).values():
            notes.add(describe_clipped_biases(biases))
        yield QdqPair.from_cases(case, replace(quantized_case, domain=case.domain, labels=case.labels))


def _concatenate_flat(arrays: Sequence[Array]) -> Array:
    """Widen and flatten each of `arrays`, and concatenate them."""
    return np.concatenate([widen_array(np.asarray(array)).ravel() for array in arrays])


def _compute_rms(values: Array) -> float:
    """Return the root mean square of `values`; 0 if it is empty."""
    return float(np.sqrt(np.mean(values**2))) if values.size else 0.0


class _ThreeWayComparison:
    """The float and QDQ runs of a case pair on cpu, against which each provider's run is measured."""

    def __init__(self, pair: QdqPair, float_outcome: Outcome, cpu_outcome: Outcome, tolerance: float) -> None:
        """Store the cpu outcomes of the float and the quantized case of `pair`, and the `QDQTolerance` to apply."""
        self.pair = pair
        self.float_outcome = float_outcome
        self.cpu_outcome = cpu_outcome
        self.tolerance = tolerance

    def _broadcast_to_outputs(self, per_output: Sequence[Array]) -> Array:
        """Broadcast each array of `per_output` to the shape of its output, and return them as one flat array."""
        return _concatenate_flat(
            [np.broadcast_to(x, y.shape) for x, y in zip(per_output, self.cpu_outcome.outputs, strict=True)]
        )

    def compute_excess(self, outputs: Sequence[Array]) -> float:
        """Return onnxruntime's QDQ error measure of `outputs`, as a fraction of the output's range.

        That is the most by which an element is further from the float result than cpu's. It is computed in float32, as
        in onnxruntime, so that a value at the tolerance falls on the same side. The result is at least 0, and a NaN
        becomes infinity.
        """
        float_values, cpu_values, tested_values, output_range = (
            array.astype(np.float32)
            for array in (
                *map(_concatenate_flat, (self.float_outcome.outputs, self.cpu_outcome.outputs, outputs)),
                self._broadcast_to_outputs(self.pair.ranges),
            )
        )
        max_excess = np.max(
            np.abs(float_values - tested_values) / output_range - np.abs(float_values - cpu_values) / output_range,
            initial=0,
        )
        return float(max_excess) if max_excess == max_excess else math.inf

    def build_details(self, judge: CaseJudge, provider: Provider, outcome: Outcome) -> tuple[Details, ...]:
        """Return the QDQ details of the `outcome` of `provider` on `judge.case`.

        They say whether `compute_excess` is within the tolerance, which is onnxruntime's criterion. If the oracle
        covers the case, they also hold the errors in quantization steps and the evidence of `_add_evidence`. If a cpu
        run failed or the output shapes differ, the criterion fails and nothing is measured.
        """
        if failed_baseline := next((run for run in (self.float_outcome, self.cpu_outcome) if not run.succeeded), None):
            return (QdqOutcomeDetails(False, baseline_error=failed_baseline.message if outcome.succeeded else None),)
        shapes = [[y.shape for y in run.outputs] for run in (self.float_outcome, self.cpu_outcome, outcome)]
        if not shapes[0] == shapes[1] == shapes[2]:
            return (QdqOutcomeDetails(False),)
        excess = self.compute_excess(outcome.outputs)
        steps = self._broadcast_to_outputs(self.pair.steps)
        step = float(np.max(steps / self._broadcast_to_outputs(self.pair.ranges), initial=0))
        outcome_details = QdqOutcomeDetails(
            bool(np.float32(excess) <= np.float32(self.tolerance)), excess, step, float(steps.max(initial=0))
        )
        oracle = judge.get_oracle(provider.get_arithmetic_model(judge.case))
        try:
            exact = _concatenate_flat(
                [output.value.data for output in evaluate_graph(self.pair.float_case, Arithmetic())]
            )
        except MissingFormulaError:
            return (outcome_details,)
        if oracle.missing_references:
            return (outcome_details,)
        ideal = _concatenate_flat([output.exact for output in oracle.baseline_bounds])
        tested_values = _concatenate_flat(outcome.outputs)
        cpu_values = _concatenate_flat(self.cpu_outcome.outputs)

        def compute_sqnr_db(values: Array) -> float:
            """Return the signal-to-quantization-noise ratio of `values` against the exact float result, in dB."""
            return float(20 * np.log10(np.float64(_compute_rms(exact)) / _compute_rms(values - exact)))

        errors = QdqErrorDetails(
            steps=float(np.rint(np.abs(tested_values - ideal) / steps).max(initial=0)),
            cpu_steps=float(np.rint(np.abs(cpu_values - ideal) / steps).max(initial=0)),
            cpu_verdict=judge(self.cpu_outcome.outputs).verdict,
            float_verdict=CaseJudge(self.pair.float_case)(self.float_outcome.outputs).verdict,
            float_error=_compute_rms((_concatenate_flat(self.float_outcome.outputs) - exact) / steps),
            noise=_compute_rms((ideal - exact) / steps),
            kernel_error=_compute_rms((tested_values - ideal) / steps),
            cpu_kernel_error=_compute_rms((cpu_values - ideal) / steps),
            sqnr_db=compute_sqnr_db(tested_values),
            cpu_sqnr_db=compute_sqnr_db(cpu_values),
            ideal_sqnr_db=compute_sqnr_db(ideal),
        )
        return self._add_evidence(outcome_details, oracle, ideal, steps), errors

    def _add_evidence(
        self, outcome_details: QdqOutcomeDetails, oracle: Oracle, ideal: Array, steps: Array
    ) -> QdqOutcomeDetails:
        """Return `outcome_details` with the largest `compute_excess` of the accepted algorithms, and each fault's.

        `ideal` is the exact QDQ result and `steps` the quantization step of each element; the faults include `ideal`
        plus 2 and plus 4 steps. The emulations are limited by `_MAX_CORRECT_VARIANTS`, `_MAX_FAULT_VARIANTS` and
        `_MAX_WORK`. Faults with a wrong shape or dtype, or with the outputs of an accepted algorithm, are omitted.
        """
        emulation_results = map(
            oracle.emulate_variant,
            limit_variants_by_work(oracle, list_emulations(oracle), _MAX_CORRECT_VARIANTS, _MAX_WORK),
        )
        correct_outputs = [emulation.outputs for emulation in emulation_results if emulation]
        excesses = {f"{n} steps off": self.compute_excess([ideal + n * steps]) for n in (2, 4)}
        fault_variants = list(generate_logic_faults(oracle))
        for variant in limit_variants_by_work(oracle, fault_variants, _MAX_FAULT_VARIANTS, _MAX_WORK):
            faulty_emulation = None if variant.name in excesses else oracle.emulate_variant(variant)
            if not faulty_emulation:
                continue
            if not all(map(Expectation.matches_shape_and_dtype, oracle.baseline_bounds, faulty_emulation.outputs)):
                continue
            if not any(are_tensors_equal(faulty_emulation.outputs, outputs) for outputs in correct_outputs):
                excesses[variant.name] = self.compute_excess(faulty_emulation.outputs)
        correct_excess = max(map(self.compute_excess, correct_outputs), default=0.0)
        return replace(
            outcome_details,
            honest_excess=correct_excess,
            fault_names=list(excesses),
            fault_excess=list(excesses.values()),
        )
