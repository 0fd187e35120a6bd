"""A group of result rows: all the evidence behind one tolerance, and what follows from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from itertools import compress

import numpy as np

from ..arithmetic.real_kernels import MAX_UNSPLIT_PRODUCT_LENGTH, MIN_LANE_LENGTH
from ..bounds.kernel_algorithms import USUAL
from ..formats import DTYPES, FORMATS, Array, is_float
from ..generators.reduction_configs import has_growing_error
from ..ops import OPS
from ..preferred_numbers import round_up_preferred
from ..results.extra_columns import NoToleranceReason
from ..results.fit_target import FitTarget
from ..results.record import Role
from ..results.row import ResultRow, SummaryRow, has_summary
from ..verdicts import FLAGGED, Verdict
from .fit import ToleranceFit
from .row import PORTABLE_PROVIDER
from .tolerance import TensorSummaries, Tolerance, merge_tolerances

_FOLD_COUNT = 4
# Another algorithm has its own row if it needs this many times the usual tolerance; that is one preferred number.
_MIN_ALGORITHM_LOOSENESS = 1.26
_SIZE_CLASS_BOUNDS = (1, 16, 256, 4096, 65536, 2**20, 2**28)


def get_size_class(reduction_length: int) -> int:
    """Return the first of `_SIZE_CLASS_BOUNDS` that is at least `reduction_length`, or the last if none is."""
    return next(
        upper_bound
        for upper_bound in _SIZE_CLASS_BOUNDS
        if reduction_length <= upper_bound or upper_bound == _SIZE_CLASS_BOUNDS[-1]
    )


class LaneKind(StrEnum):
    """What the tensors of one line of a separation plot are."""

    CONFORMING = "honest"  # a provider's results that are not flagged
    EMULATED = "emulated"
    FLAGGED = "flagged"
    FAULT = "fault"

    @property
    def must_pass(self) -> bool:
        """Whether a tolerance must admit these tensors."""
        return self in (LaneKind.CONFORMING, LaneKind.EMULATED)


def format_lane_label(kind: LaneKind, name: str) -> str:
    """Return the label of one line of the separation plot: `name`, marked with `kind` unless that is `CONFORMING`.

    A `name` of over 28 characters keeps only its ends, where names differ.
    """
    short_name = name if len(name) <= 28 else f"{name[:9]}…{name[-18:]}"
    return {LaneKind.CONFORMING: "{}", LaneKind.FAULT: "fault: {}"}.get(kind, f"{{}} ({kind})").format(short_name)


class FaultSamples:
    """The results of the injected faults on some cases. The groups of all providers share one instance."""

    def __init__(self, rows: Sequence[SummaryRow]) -> None:
        """Index the fault `rows` by their `mechanism` column."""
        self.tensors = TensorSummaries(rows)
        self.names = sorted({row.mechanism for row in rows})
        self._name_indices = np.array([self.names.index(row.mechanism) for row in rows], int)
        self._detection_thresholds = np.bincount(self._name_indices) / 2
        self._caught_cache: dict[tuple[Tolerance, bool], set[str]] = {}

    @cached_property
    def tensors_by_name(self) -> dict[str, TensorSummaries]:
        """The tensors of each fault, by fault name."""
        return {
            name: TensorSummaries([row for row in self.tensors.rows if row.mechanism == name]) for name in self.names
        }

    def find_caught_faults(self, tolerance: Tolerance, by_ulp: bool) -> set[str]:
        """Return the names of the faults that `tolerance` rejects on at least half of the tensors that they change.

        If `by_ulp` is true, the tolerance's ULP distance applies instead of its atol and rtol.
        """
        if (tolerance, by_ulp) not in self._caught_cache:
            is_caught = (
                np.bincount(self._name_indices, self.tensors.compute_rejection_mask(tolerance, by_ulp))
                >= self._detection_thresholds
            )
            self._caught_cache[tolerance, by_ulp] = set(compress(self.names, is_caught.tolist()))
        return self._caught_cache[tolerance, by_ulp]


@dataclass
class ToleranceGroup:
    """All measurements behind one tolerance row."""

    op: str
    dtype: str
    provider: str
    domain: str
    size_class: int  # the upper bound of its reduction lengths
    measured_rows: Sequence[ResultRow]  # with a result, flagged or not
    emulated_rows: Sequence[SummaryRow]  # the kernels of `algorithm`
    injected_faults: FaultSamples
    precision: str
    algorithm: str = USUAL
    target: FitTarget = field(default_factory=FitTarget)
    shorter_rows: Sequence[SummaryRow] = ()  # the correct tensors at the end of the previous size class
    caveats: Sequence[str] = ()  # sentences on how a correct kernel can still fail
    manual_tolerance: Tolerance | None = None  # overrides the fitted tolerance

    @property
    def is_portable(self) -> bool:
        """Whether the group has the results of every provider."""
        return self.provider == PORTABLE_PROVIDER

    @cached_property
    def flagged_rows(self) -> list[ResultRow]:
        """The measured rows that are `inaccurate` or `wrong`."""
        return [row for row in self.measured_rows if row.verdict in FLAGGED]

    @cached_property
    def _unflagged_rows(self) -> list[SummaryRow]:
        """The measured rows that have a summary and are not flagged."""
        return [row for row in self.measured_rows if row.verdict not in FLAGGED and has_summary(row)]

    @property
    def _admits_emulations(self) -> bool:
        """Whether the emulations must pass: in a portable row, and where every result is flagged."""
        return self.is_portable or not self._unflagged_rows

    @cached_property
    def correct_tensors(self) -> TensorSummaries:
        """The tensors that the tolerance must accept: the unflagged results, and any emulations that must pass."""
        return TensorSummaries([*self._unflagged_rows, *(self.emulated_rows if self._admits_emulations else ())])

    @cached_property
    def is_exhaustive(self) -> bool:
        """Whether `correct_tensors` has rows, and each provider among them, emulations included, has an exhaustive one."""
        exhaustive_providers = {row.provider for row in self.correct_tensors.rows if row.exhaustive}
        all_providers = {row.provider for row in self.correct_tensors.rows}
        return bool(exhaustive_providers) and exhaustive_providers >= all_providers

    @cached_property
    def fit(self) -> ToleranceFit:
        """The evidence that the tolerance is fitted to."""
        return self._make_fit(self.correct_tensors.rows, self.is_exhaustive)

    def _make_fit(self, correct_rows: Sequence[SummaryRow], is_exhaustive: bool) -> ToleranceFit:
        """Return the fit to `correct_rows` and `shorter_rows`; `is_exhaustive` says that they cover every input."""
        admits_emulations = self._admits_emulations
        rows = [*correct_rows, *self.shorter_rows, *(() if admits_emulations else self.emulated_rows)]
        # An emulation that an earlier release stored has no profile, so it counts as a provider's result.
        is_emulated = [row.role == Role.CORRECT and bool(row.algorithm) for row in rows]
        measured_rows = [
            row
            for row, flag in zip(rows, is_emulated, strict=True)
            if not flag and (admits_emulations or row.role == Role.MEASURED)
        ]
        # A flagged result may contribute its error bound, which is the oracle's, but never its errors.
        flagged_rows = list(filter(has_summary, self.flagged_rows))
        emulated_rows = list(compress(rows, is_emulated))
        return ToleranceFit(self.dtype, measured_rows, emulated_rows, flagged_rows, admits_emulations, is_exhaustive)

    @cached_property
    def tolerance(self) -> Tolerance:
        """The manual tolerance if there is one, otherwise the fitted one."""
        return self.manual_tolerance or self._fit_tolerance(self.fit)

    def _fit_tolerance(self, fit: ToleranceFit) -> Tolerance:
        """Return the tolerance of `fit`. If the rows have a quantization `scale`, `atol` is at least the largest one."""
        tolerance = merge_tolerances([fit.fit_tolerance(self.target), *self._interior_tolerances])
        step = max((row.scale or 0 for row in self.measured_rows), default=0)  # other inputs may land on a tie
        if not step:
            return tolerance
        rtol = round_up_preferred(FORMATS["float32"].eps)
        return Tolerance(max(tolerance.atol, round_up_preferred(step)), max(tolerance.rtol, rtol))

    @cached_property
    def holds_for_shorter_sums(self) -> bool:
        """Whether a shorter sum errs less in every term of the tolerance.

        That needs an absolute error that grows with the length, and either results that cancel or a narrow output whose
        own rounding decides rtol. The relative error of a blocked sum of positive terms falls with its length.
        """
        rows = self.basis_tensors.rows
        is_narrow = self.dtype not in FORMATS or FORMATS[self.precision].eps < FORMATS[self.dtype].eps
        return has_growing_error(self.op) and (is_narrow or any(row.cancels for row in rows))

    @cached_property
    def _interior_tolerances(self) -> list[Tolerance]:
        """The tolerance at the length where the relative error peaks, if that lies between the measured lengths.

        It is the longest sum that one accumulator takes, and until then the error grows as the root of the length.
        """
        if not has_growing_error(self.op) or self.holds_for_shorter_sums or self.algorithm != USUAL:
            return []
        peak_length = MAX_UNSPLIT_PRODUCT_LENGTH if OPS[self.op].is_matrix_product else MIN_LANE_LENGTH
        rows = [*self.correct_tensors.rows, *self.shorter_rows]
        base_length = max((row.length for row in rows if row.length <= peak_length), default=1)
        if not 1 < base_length < peak_length < self.covered_lengths[-1]:
            return []
        base_fit = replace(self, shorter_rows=())._make_fit(
            [row for row in rows if row.length == base_length], is_exhaustive=False
        )
        return [base_fit.fit_tolerance(self.target).scale(math.sqrt(peak_length / base_length))]

    @cached_property
    def covered_lengths(self) -> range:
        """The reduction lengths for which the tolerance holds.

        Where a shorter sum errs less, they start at 1. Otherwise they start after the previous size class, whose
        longest tensors are fitted too, or else at the shortest length that was measured.
        """
        lengths = [row.length for row in self.basis_tensors.rows]
        shortest = self.shorter_rows[0].length + 1 if self.shorter_rows else min(lengths)
        return range(1 if self.holds_for_shorter_sums else shortest, max(lengths) + 1)

    def is_much_looser(self, usual_group: "ToleranceGroup") -> bool:
        """Return True if this algorithm needs a row of its own beside `usual_group`."""
        if usual_group.no_tolerance_reason or not is_float(DTYPES[self.dtype]):
            return False
        tolerance, usual_tolerance = self.tolerance, usual_group.tolerance
        rms_ratio = tolerance.rms / usual_tolerance.rms if tolerance.rms and usual_tolerance.rms else 0
        looseness = self.fit.distribution.compute_max_looseness(tolerance, usual_tolerance)
        return max(looseness, rms_ratio) >= _MIN_ALGORITHM_LOOSENESS

    @cached_property
    def basis_tensors(self) -> TensorSummaries:
        """The tensors on which the tolerance is based: the correct ones, or else the flagged ones with a bound."""
        return (
            self.correct_tensors
            if len(self.correct_tensors)
            else TensorSummaries([row for row in self.flagged_rows if has_summary(row)])
        )

    @cached_property
    def no_tolerance_reason(self) -> NoToleranceReason | None:
        """The reason why the group gets no tolerance, or None if it gets one.

        In order: it has no elements, its results are all zero, an all-zero output would pass, or every verdict is
        `undecided`.
        """
        if not any(row.elements for row in self.basis_tensors.rows):
            return NoToleranceReason.NO_ELEMENTS
        if not self.basis_tensors.typical_max_abs:
            return NoToleranceReason.ALL_ZERO
        if self.tolerance.accepts_zeros(self.basis_tensors.typical_max_abs):
            return NoToleranceReason.ZEROS_PASS
        if all(row.verdict == Verdict.UNDECIDED for row in self.basis_tensors.rows):
            return NoToleranceReason.UNDECIDED
        return None

    @property
    def fault_tensors(self) -> dict[str, TensorSummaries]:
        """The tensors of each injected fault, by fault name."""
        return self.injected_faults.tensors_by_name

    def find_caught_faults(self, tolerance: Tolerance, by_ulp: bool = False) -> set[str]:
        """Return the names of the injected faults that `tolerance` rejects on at least half of their tensors.

        If `by_ulp` is true, its ULP distance applies instead of its atol and rtol.
        """
        return self.injected_faults.find_caught_faults(tolerance, by_ulp)

    def count_false_alarms(self, tolerance: Tolerance, by_ulp: bool = False) -> int:
        """Return how many correct tensors `tolerance` certainly rejects; by its ULP distance if `by_ulp` is true.

        Tensors with a NaN or infinity mismatch are not counted.
        """
        return int(
            np.sum(self.correct_tensors.compute_rejection_mask(tolerance, by_ulp) & ~self.correct_tensors.mismatch_mask)
        )

    @cached_property
    def rejected_correct_count(self) -> int:
        """The number of correct tensors that a manual tolerance may reject. A fitted tolerance accepts them all."""
        return (
            int(np.sum(self.correct_tensors.compute_error_ratios(self.manual_tolerance) > 1))
            if self.manual_tolerance
            else 0
        )

    def compute_separation(self) -> list[tuple[LaneKind, str, Array]]:
        """Return (kind, name, each tensor's largest error-to-tolerance ratio) for each line of the separation plot.

        The lines are each provider's unflagged results, the emulations, each provider's flagged results, and each
        fault. Empty ones are omitted. The ratios are upper bounds for the first two kinds, and lower bounds for the
        others.
        """

        def compute_lane_ratios(rows: Sequence[ResultRow], use_lower_bound: bool) -> Array:
            """Return the largest error-to-tolerance ratio of each of `rows`; infinity for those without a summary.

            If `use_lower_bound` is true, return ratios that are certainly reached, and infinity for a non-finite
            mismatch.
            """
            summarized_tensors = TensorSummaries([row for row in rows if has_summary(row)])
            ratios = np.where(
                summarized_tensors.mismatch_mask & use_lower_bound,
                np.inf,
                summarized_tensors.compute_error_ratios(self.tolerance, use_lower_bound),
            )
            return np.concatenate([ratios, np.full(len(rows) - len(summarized_tensors), np.inf)])

        providers = sorted({row.provider for row in self.measured_rows})
        lanes = [
            (
                LaneKind.CONFORMING,
                name,
                [row for row in self.measured_rows if row.provider == name and row.verdict not in FLAGGED],
            )
            for name in providers
        ]
        lanes += [
            (
                LaneKind.EMULATED,
                "usual kernels" if self.algorithm == USUAL else self.algorithm,
                list(self.emulated_rows),
            )
        ]
        lanes += [
            (LaneKind.FLAGGED, name, [row for row in self.flagged_rows if row.provider == name]) for name in providers
        ]
        lanes += [(LaneKind.FAULT, name, list(tensors.rows)) for name, tensors in self.fault_tensors.items()]
        return [(kind, name, compute_lane_ratios(rows, not kind.must_pass)) for kind, name, rows in lanes if rows]

    def generate_folds(self) -> Iterator[tuple[list[SummaryRow], list[SummaryRow]]]:
        """Yield (training rows, test rows) for each cross-validation fold. All results of a case are in the same fold.

        The providers' results are held out, or the emulations if there are none. There are at most `_FOLD_COUNT`
        folds, and none with fewer than two cases.
        """
        tested_rows = self._unflagged_rows or self.correct_tensors.rows
        other_rows = self.correct_tensors.rows[len(tested_rows) :]
        case_indices = {digest: i for i, digest in enumerate(sorted({row.digest for row in tested_rows}))}
        rows_with_fold = [(case_indices[row.digest] % _FOLD_COUNT, row) for row in tested_rows]
        for fold in range(min(_FOLD_COUNT, len(case_indices)) if len(case_indices) > 1 else 0):
            yield (
                [*(row for row_fold, row in rows_with_fold if row_fold != fold), *other_rows],
                [row for row_fold, row in rows_with_fold if row_fold == fold],
            )

    def cross_validate(self) -> tuple[int, int]:
        """Return (cases tested on a tolerance fitted without them, how many of those failed).

        No case is held out from an exhaustive group, nor from a manual tolerance, whose author has seen them all.
        """
        held_out_count, false_alarm_count = 0, 0
        for training_rows, test_rows in () if self.is_exhaustive or self.manual_tolerance else self.generate_folds():
            tolerance = self._fit_tolerance(self._make_fit(training_rows, is_exhaustive=False))
            exceeds_tolerance = TensorSummaries(test_rows).compute_error_ratios(tolerance) > 1
            held_out_count += len({row.digest for row in test_rows})
            false_alarm_count += len(
                {row.digest for row, is_exceeded in zip(test_rows, exceeds_tolerance, strict=True) if is_exceeded}
            )
        return held_out_count, false_alarm_count
