"""Compare verdicts on whole models with default tolerances: python -m benchmarks.models DIRECTORY [SETS [NETWORK ...]]

DIRECTORY caches the models between runs, and takes 1.5 GB. Each provider runs each of SETS input sets. Faults
are injected into its correct output, and judged with that provider's arithmetic model.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

import studykit
from benchmarks import networks
from studykit.execution.runner import judge_outcome
from studykit.formats import Array
from studykit.frontends.onnx.model_loader import LoadedModel
from studykit.frontends.onnx.test_data import load_model_cases
from studykit.providers import Outcome, Provider, make_provider
from studykit.results.extra_columns import OutputToleranceDetails
from studykit.results.record import Record
from studykit.tolerances.model_outputs import add_output_tolerances
from studykit.verdict import CaseJudge
from studykit.verdicts import FLAGGED, Verdict

NOISE_LEVELS = {"float32": 3e-4, "float16": 0.05}  # as a fraction of the output's standard deviation
# The atol and rtol of torch.testing.assert_close.
PYTORCH_TOLERANCES = {"float32": (1e-5, 1.3e-6), "float16": (1e-5, 1e-3), "int8": (1e-5, 1.3e-6)}
POLYGRAPHY_TOLERANCE = 1e-5  # its atol and its rtol; an element may pass either
FAULTY_SET_COUNT = 3  # the number of input sets whose outputs get faults


class FaultKind(StrEnum):
    """How an output was corrupted. The values are column names."""

    GROSS = "permuted or negated"
    NOISE = "noisy"


@dataclass
class ProviderMeasurements:
    """The runs of one provider on one model, with a list item for each input set."""

    records: list[Record] = field(default_factory=list)
    errors: list[Array] = field(default_factory=list)  # the absolute error of each output element
    magnitudes: list[Array] = field(default_factory=list)  # the absolute exact value of each output element
    # By ("correct" or a FaultKind, tool name), the outputs that the tool rejects. The tool "all" counts every fault.
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)


def _generate_faulty_outputs(y: Any, dtype: str) -> Iterator[tuple[FaultKind, Any]]:
    """Yield (fault kind, corrupted copy of the output `y`) for each fault that applies to `dtype`."""
    rng = np.random.default_rng(0)
    yield FaultKind.GROSS, y[..., rng.permutation(y.shape[-1])]
    yield FaultKind.GROSS, -y
    if dtype in NOISE_LEVELS:
        yield FaultKind.NOISE, (y + rng.normal(0, NOISE_LEVELS[dtype] * y.std(), y.shape)).astype(y.dtype)


def _list_failing_tools(y: Any, exact: Any, dtype: str) -> list[str]:
    """Return the names of the other tools whose default tolerance for `dtype` rejects `y` against `exact`."""
    error = np.abs(y - exact)
    magnitude = np.abs(exact)
    atol, rtol = PYTORCH_TOLERANCES[dtype]
    failure_masks = {
        "PyTorch": error > atol + rtol * magnitude,
        "Polygraphy": (error > POLYGRAPHY_TOLERANCE) & (error > POLYGRAPHY_TOLERANCE * magnitude),
    }
    return [name for name, failure_mask in failure_masks.items() if failure_mask.any()]


def _summarize_measurements(measurements: ProviderMeasurements, set_count: int) -> dict[str, Any]:
    """Return the table columns for `measurements`, which cover `set_count` input sets."""
    first_record = add_output_tolerances(measurements.records)[0]
    assert isinstance(first_record, Record)
    tolerance = next(detail for detail in first_record.details if isinstance(detail, OutputToleranceDetails))
    atol = tolerance.atol or 0
    rtol = tolerance.rtol or 0
    runs = list(zip(measurements.errors, measurements.magnitudes, strict=True))
    pass_count = sum(bool(np.all(error <= atol + rtol * magnitude)) for error, magnitude in runs)
    relative_errors = [np.linalg.norm(error) / np.linalg.norm(magnitude) for error, magnitude in runs]
    noise_levels = [getattr(record.explanation, "relative_noise", np.nan) for record in measurements.records]
    counts = measurements.counts
    detection_counts = [sum(counts[kind, tool] for kind in FaultKind) for tool in ("PyTorch", "Polygraphy", "all")]
    return {
        "error": float(np.median(relative_errors)),
        "noise": float(np.nanmedian(noise_levels)),
        "atol": tolerance.atol,
        "rtol": tolerance.rtol,
        "pass it": f"{pass_count}/{set_count}",
        **{f"{tool} fails correct": counts["correct", tool] for tool in ("studykit", "PyTorch", "Polygraphy")},
        **{kind.value: f"{counts[kind, 'studykit']}/{counts[kind, 'all']}" for kind in FaultKind},
        "peers catch": "/".join(map(str, detection_counts)),
    }


def measure_network(
    name: str, dtype: str, directory: Path, set_count: int, providers: list[Provider]
) -> Iterator[dict[str, Any]]:
    """Run network `name` in `dtype` on `set_count` input sets, and yield a summary row for each of `providers`."""
    model = LoadedModel.load(networks.ensure_model_file(name, dtype, directory))
    input_sets = list(networks.generate_input_sets(name, set_count))
    measurements_by_provider: dict[Provider, ProviderMeasurements] = defaultdict(ProviderMeasurements)
    for set_index, case in enumerate(load_model_cases(model, input_sets, [])):
        judge = CaseJudge(case)
        for provider in providers:
            outcome = provider.run(case)
            (record,) = judge_outcome(judge, provider, outcome)
            (y,) = outcome.outputs
            (exact,) = judge.compute_exact_outputs(provider.arithmetic_model).values()
            measurements = measurements_by_provider[provider]
            measurements.records.append(record)
            measurements.errors.append(np.abs(y - exact).astype(np.float32))
            measurements.magnitudes.append(np.abs(exact).astype(np.float32))
            counts = measurements.counts
            counts.update(("correct", tool) for tool in _list_failing_tools(y, exact, dtype))
            counts["correct", "studykit"] += record.verdict is not Verdict.ROUNDING
            if set_index >= FAULTY_SET_COUNT:
                continue
            for fault_kind, faulty_output in _generate_faulty_outputs(y, dtype):
                (faulty_record,) = judge_outcome(judge, provider, Outcome([faulty_output]))
                counts.update((fault_kind, tool) for tool in ("all", *_list_failing_tools(faulty_output, exact, dtype)))
                expected_verdicts = FLAGGED if fault_kind is FaultKind.NOISE else (Verdict.WRONG,)
                counts[fault_kind, "studykit"] += faulty_record.verdict in expected_verdicts
    for provider, measurements in measurements_by_provider.items():
        yield {
            "model": f"{name} {dtype}",
            "provider": provider.label,
            **_summarize_measurements(measurements, set_count),
        }


if __name__ == "__main__":
    model_directory = Path(sys.argv[1])
    input_set_count = int(sys.argv[2]) if sys.argv[2:] else 20
    model_directory.mkdir(exist_ok=True)
    rows: list[dict[str, Any]] = []
    with ExitStack() as stack, np.errstate(all="ignore"):
        cpu, webgpu = (stack.enter_context(closing(make_provider(spec))) for spec in ("cpu", "webgpu"))
        for network in sys.argv[3:] or networks.NETWORKS:
            for dtype_name, selected_providers in (
                ("float32", [cpu, webgpu]),
                ("float16", [cpu, webgpu]),
                ("int8", [cpu]),
            ):
                rows += measure_network(network, dtype_name, model_directory, input_set_count, selected_providers)
                print(rows[-len(selected_providers) :], file=sys.stderr)
    print(studykit.Table(rows).whole())
