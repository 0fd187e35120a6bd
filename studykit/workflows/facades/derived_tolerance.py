"""`DerivedTolerance`: the result of `tolerance`, fitted to emulations of the cases that it is given."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ...arithmetic.arithmetic_model import UNFUSED
from ...bounds.kernel_algorithms import USUAL, format_declaration
from ...errors import InputError
from ...formats import FORMATS
from ...frontends.tensor_conversion import to_array
from ...reporting.cause_text import format_cause
from ...reporting.tables import Table, format_cell
from ...reporting.tolerance_text import format_evidence
from ...results.extra_columns import NoToleranceReason
from ...results.fit_target import FitTarget
from ...results.record import EmulationSample
from ...results.row import SummaryRow, has_summary, read_rows
from ...results.serialization import records_to_table
from ...tolerances.columns import REQUIRED_COLUMNS
from ...tolerances.grading import Grade
from ...tolerances.grouping import FaultSamples, ToleranceGroup, get_size_class
from ...tolerances.row import PORTABLE_PROVIDER, ToleranceRow
from ...tolerances.table import assert_close
from ...tolerances.validation import build_brief_row, build_tolerance_rows
from ..tolerance_samples import ToleranceSamples, list_caveats
from .tolerances import Tolerances

_FAULT_CASE_COUNT = 2  # faults are emulated on this many of the cases


def _read_sample_rows(samples: Iterable[EmulationSample]) -> list[SummaryRow]:
    """Return the result rows of `samples`, which are computed as they are read."""
    with np.errstate(all="ignore"):
        return list(filter(has_summary, read_rows(records_to_table(samples, format_cause))))


class DerivedTolerance:
    """A derived tolerance: |actual − expected| ≤ atol + rtol·|expected|, with a relative RMS error of at most `rms`.

    A ULP distance of `ulp`, if that is set, can replace the first test. If no tolerance holds, all four are None, and
    `no_limit` says why.
    """

    def __init__(self, samples: ToleranceSamples, algorithm: str, target: FitTarget, arithmetic_text: str) -> None:
        """Fit the tolerance for `target` to the kernels of `algorithm` on `samples`.

        `arithmetic_text` describes the declared options that the row's precision does not show.
        """
        self._samples = samples
        self._target = replace(target, element_count=target.element_count or samples.element_count)
        self._arithmetic_text = arithmetic_text
        self._group = self._make_group(algorithm)
        self._row = row = build_brief_row(self._group) if self._group else self._make_no_tolerance_row()
        self.op, self.dtype, self.domain, self.algorithm = row.op, row.dtype, row.domain, algorithm
        self.atol: float | None = row.atol
        self.rtol: float | None = row.rtol
        self.rms: float | None = row.rms
        self.ulp: int | None = row.ulp
        self.no_limit: str = row.no_limit or ""
        self.precision: str = row.precision or ""
        self.length: int = row.max_length or 0
        self.false_alarm_rate, self.elements = self._target.false_alarm_rate, self._target.max_elements
        self.caveats = list(self._group.caveats) if self._group else []
        self.graded: Grade | None = None  # the grade of the `atol` and `rtol` that `tolerance` was given

    def _make_no_tolerance_row(self) -> ToleranceRow:
        """Return a row without a tolerance, for the case that no kernel keeps any correct digit."""
        sampler = self._samples.samplers[0]
        return ToleranceRow(
            op=self._samples.op,
            dtype=sampler.oracle.baseline_bounds[sampler.output_index].dtype.name,
            provider=PORTABLE_PROVIDER,
            domain=self._samples.domain,
            no_limit=str(NoToleranceReason.NO_DIGITS),
            precision=sampler.oracle.internal_precision,
            max_length=sampler.oracle.graph_statistics.reduction_length,
            columns=(*REQUIRED_COLUMNS, "no_limit", "precision", "max_length"),
        )

    def _make_group(self, algorithm: str) -> ToleranceGroup | None:
        """Return the evidence for `algorithm`, without faults; None if none of its kernels keeps the digits.

        A case to which it does not apply gets the usual algorithms.
        """
        draw_samples = self._samples.attribute_algorithms.get(algorithm)
        samples = draw_samples() if draw_samples else self._samples
        with np.errstate(all="ignore"):
            emulations = [
                sample
                for sampler in samples.samplers
                for sample in sampler.sample_algorithm(sampler.algorithms.get(algorithm, sampler.algorithms[USUAL]))
            ]
        rows = _read_sample_rows(emulations)
        if not rows:
            return None
        return ToleranceGroup(
            op=samples.op,
            dtype=rows[0].dtype,
            provider=PORTABLE_PROVIDER,
            domain=samples.domain,
            size_class=get_size_class(max(row.length for row in rows)),
            measured_rows=[],
            emulated_rows=rows,
            injected_faults=FaultSamples([]),
            precision=rows[0].precision,
            algorithm=algorithm,
            target=self._target,
            caveats=list_caveats(samples, emulations[0]),
        )

    @cached_property
    def _faults(self) -> FaultSamples:
        """The faults, emulated on the first cases."""
        draw_samples = self._samples.attribute_algorithms.get(self.algorithm)
        samplers = (draw_samples() if draw_samples else self._samples).samplers[:_FAULT_CASE_COUNT]
        return FaultSamples(
            _read_sample_rows(sample for sampler in samplers for sample in sampler.generate_fault_samples())
        )

    @cached_property
    def table(self) -> Tolerances:
        """The tolerance as a one-row table, which can be exported and plotted. Faults are emulated on first access."""
        if not self._group:
            return Tolerances([self._row])
        group = replace(self._group, injected_faults=self._faults)
        return Tolerances(build_tolerance_rows([group]), [group])

    @cached_property
    def beside(self) -> Tolerances:
        """The table of the other algorithms that need a looser tolerance, each with the argument that declares it."""
        if not self._group:
            return Tolerances([])
        names = [name for name in self._samples.list_algorithm_names() if name not in (USUAL, self.algorithm)]
        groups = [group for group in map(self._make_group, names) if group and group.is_much_looser(self._group)]
        return Tolerances(list(map(build_brief_row, groups)))

    def evidence(self) -> Table:
        """Return the tolerance, those of other algorithms and the evidence, as a table of labelled sentences."""
        lines = format_evidence(self.table.typed_rows[0], self.beside.typed_rows)
        return Table([{"": key, "evidence": text} for key, text in lines])

    def grade(self, atol: float = 0.0, rtol: float = 0.0) -> Grade:
        """Grade your own tolerance for this computation.

        Args:
            atol: The absolute tolerance.
            rtol: The relative tolerance.

        Returns:
            An object whose `rating` is "too tight", "too loose" or "about right", and whose text gives the reasons.

        Raises:
            InputError: If a number is negative or not finite, or no tolerance holds.
        """
        return self.table.grade(atol, rtol)

    def assert_close(self, actual: ArrayLike, expected: ArrayLike) -> None:
        """Assert that each element is within `atol` and `rtol`, and the relative RMS error within `rms`.

        Args:
            actual: The result to test, as an array or a tensor.
            expected: The exact result, preferably in float64. It is rounded to the dtype of `actual`.

        Raises:
            AssertionError: If the shapes differ, or an error exceeds a limit.
            InputError: If no tolerance holds, or `actual` is empty or has another dtype.
        """
        __tracebackhide__ = True
        actual = to_array(actual, "actual")
        if actual.dtype.name != self.dtype:
            raise InputError(f"the tolerance is for {self.dtype}, but actual has the type {actual.dtype.name}")
        expected = to_array(expected, "expected")
        assert_close(actual, expected, self._row, self._describe_tolerance, lambda: self.beside.typed_rows)

    def _describe_tolerance(self) -> list[tuple[str, str]]:
        """Return the labelled lines that end the message of a failed assertion."""
        return [*format_evidence(self._row), *(("caveat", caveat) for caveat in self.caveats)]

    def __repr__(self) -> str:
        """Return a sentence with the tolerance and its scope, or with the reason why none holds; and any grade."""
        precision_text = "" if self.algorithm == UNFUSED else f"{self.precision} inside"
        if self.dtype == "float32" and self._samples.samplers[0].oracle.can_use_matrix_unit:
            precision_text += " and any matrix unit"  # its truncation is then the largest error
        declarations = [self._arithmetic_text or precision_text, format_declaration(self.algorithm)]
        arithmetic_text = " and ".join(filter(None, declarations))
        inputs_text = "the given inputs" if self._samples.element_count else self.domain
        length_text = f", K = {self.length:,}" if self.length > 1 else ""
        arithmetic_text = f" with {arithmetic_text}" if self.dtype in FORMATS else ""
        description = f"{self.op} in {self.dtype}{arithmetic_text}, on {inputs_text}{length_text}"
        if self.no_limit:
            return f"{description}: no tolerance, because {self.no_limit}."
        ulp_text = "" if self.ulp is None else f", or {format_cell(self.ulp)} ULP"
        rms_text = f"; rms {self.rms:g}" if self.rms else ""
        grade_text = f"\nYours is {self.graded}." if self.graded else ""
        caveat_text = "".join(f" {caveat}" for caveat in self.caveats)
        return f"{description}: atol {self.atol:g}, rtol {self.rtol:g}{ulp_text}{rms_text}.{caveat_text}{grade_text}"
