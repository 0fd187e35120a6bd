"""Fit one tolerance to the distribution of correct results' errors. docs/tolerances.md describes the method.

Emulations give the errors' scale and tail, and the variance model their dependence on the result. A provider's own
errors are extrapolated along the same tail. A sample alone would not do: it seldom holds the results that decide atol.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import numpy as np

from ..formats import DTYPES, FORMATS, Array, FloatFormat, is_float
from ..preferred_numbers import round_up_preferred_integer, round_up_to_two_digits
from ..results.error_profile import MIN_INDEPENDENT_COUNT, ErrorProfile, merge_profiles
from ..results.fit_target import FitTarget
from ..results.row import SummaryRow, read_profile
from ..results.summary import merge_envelopes
from .shape import BoundingLines, ResultDistribution
from .tolerance import TensorSummaries, Tolerance

_INTEGER_MARGIN = 2  # over the largest distance of an integer output; its errors have no tail to extrapolate
_TIE_MARGIN = 4  # over the share of elements near a tie, which varies between tensors
_MIN_MARGIN = 1.25  # over any sampled error, for the tensors that were not sampled
_MIN_EXACT_COUNT = 256  # correctly rounded results, from which a provider is taken to have no larger error than 1 ULP
_PROFILE_CACHE_SIZE = 32  # sets of emulations; rows that share one are fitted one after the other
_SINGLE_ROUNDING_ULPS = 0.55  # a bound up to this is that of one rounding
_MIN_FLIP_COUNT = 0.05  # expected results that round to the other neighbour, from which a test fails noticeably often
# A bound is 8 deviations of a model with two to three times the true variance, so this share is about 6 true ones.
_UNMEASURED_BOUND_FRACTION = 1 / 2
_MAX_FLUSH_ERROR = 2  # smallest normal numbers; a result and its expected value may each be flushed to zero
_UNIFORM_VARIANCE = 1 / 12  # of a rounding error, in squared ULP
_MAX_GROWTH = 4.0  # of a provider's largest error to the test's; a smaller sample leaves the tolerance to the bound
_MAX_RELATIVE_LOOSENESS = 6  # a ULP tolerance is given if it allows at most this many times the error of atol and rtol
_MAX_PREFERRED_LOOSENESS = 1.25  # up to this looseness the purely relative line is used, since it holds at any scale
_MAX_ULP_RATIO = 8  # beyond this multiple of rtol, a ULP tolerance is decided by a few subnormal results
_MAX_OBSERVED_ULP_RATIO = 4  # an observed distance beyond this multiple of the modelled one is a flushed subnormal


def _scale_envelope(envelope: Array, factor: float) -> Array:
    """Return `envelope` with its errors multiplied by `factor`."""
    return (envelope.reshape(-1, 2) * (1, factor)).ravel()


class _EmulatedProfiles:
    """The error profiles of some emulations, merged over all of them and for each reduction length."""

    def __init__(self, rows: Sequence[SummaryRow]) -> None:
        """Merge the profiles of those `rows` that have one."""
        profiles = defaultdict[int, list[ErrorProfile]](list)
        for row in rows:
            if profile := read_profile(row):
                profiles[row.length].append(profile)
        self.by_length = {length: merge_profiles(length_profiles) for length, length_profiles in profiles.items()}
        self.merged = merge_profiles(list(self.by_length.values())) if profiles else None
        self.compute_envelope_factor = cache(self._compute_envelope_factor)

    def _compute_envelope_factor(self, probability: float) -> float:
        """Return `ErrorProfile.compute_envelope_factor` of the merged profile, which must exist."""
        assert self.merged
        return self.merged.compute_envelope_factor(probability)


@lru_cache(maxsize=_PROFILE_CACHE_SIZE)
def _read_profiles(rows: tuple[SummaryRow, ...]) -> _EmulatedProfiles:
    """Return the profiles of `rows`. The rows of every provider and every fold share them."""
    return _EmulatedProfiles(rows)


@dataclass(frozen=True)
class ToleranceFit:
    """The evidence for one tolerance, and its fit."""

    dtype: str
    measured_rows: Sequence[SummaryRow]  # results that must pass, and that have no error profile
    emulated_rows: Sequence[SummaryRow]  # one for each case has a profile
    flagged_rows: Sequence[SummaryRow] = ()  # used only if there are no others, and only for their bounds
    admits_emulations: bool = True  # if not, the emulations give only the shape and the tail of the measured errors
    is_exhaustive: bool = False  # whether the measured rows cover every input, so that they need no margin

    @cached_property
    def tensors(self) -> TensorSummaries:
        """The tensors that must pass."""
        return TensorSummaries([*self.measured_rows, *(self.emulated_rows if self.admits_emulations else ())])

    @property
    def _basis_rows(self) -> Sequence[SummaryRow]:
        """The rows that give the results' magnitudes and the error bound."""
        return self.tensors.rows or self.flagged_rows

    @property
    def _fmt(self) -> FloatFormat:
        """The format of the output."""
        return FORMATS[self.dtype]

    @cached_property
    def distribution(self) -> ResultDistribution:
        """The distribution of the results' magnitudes."""
        return ResultDistribution.from_rows(self._basis_rows)

    @cached_property
    def _profiles(self) -> _EmulatedProfiles:
        """The error profiles of the emulations."""
        return _read_profiles(tuple(self.emulated_rows))

    @property
    def _profile(self) -> ErrorProfile | None:
        """The merged error profile of the emulations, or None if there is none."""
        return self._profiles.merged

    @cached_property
    def rounding_ulps(self) -> float:
        """The error that roundings add in a test: half a ULP for the expected value, and half for a narrow output."""
        if self._profile:
            return self._profile.rounding_ulps
        return 1 if any(FORMATS[row.precision].eps < self._fmt.eps for row in self._basis_rows) else 0.5

    @cached_property
    def _bound_envelope(self) -> Array:
        """The envelope of the error bounds, which no correct result exceeds."""
        return merge_envelopes([row.bound for row in self._basis_rows])

    @cached_property
    def bound(self) -> Tolerance:
        """The error bound as a tolerance. That of an integer output has `atol` and `ulp`, and `rtol` 0."""
        if not self._bound_envelope.size or not is_float(DTYPES[self.dtype]):
            steps = int(self._bound_envelope[1::2].max(initial=0))
            return Tolerance(steps, 0, steps)
        lines = self.distribution.fit_lines(self._bound_envelope, self._fmt, self.rounding_ulps)
        ulps = max(math.floor(lines.max_ulps + self.rounding_ulps), 1) if self._has_ulp_tolerance(lines) else None
        return replace(lines.tightest, ulp=ulps)

    def _has_ulp_tolerance(self, lines: BoundingLines) -> bool:
        """Return True if nothing cancels and the errors under `lines` are nearly relative, so ULP errors are bounded."""
        return (
            not any(row.cancels for row in self._basis_rows)
            and lines.max_ulps * self._fmt.eps <= _MAX_ULP_RATIO * lines.relative.rtol
            and self.distribution.compute_looseness(lines.relative, lines.tightest) <= _MAX_RELATIVE_LOOSENESS
        )

    @cached_property
    def _measured_excess(self) -> Array:
        """The envelope of the measured errors, less the roundings in a test. Flushed subnormals are left out."""
        fmt = self._fmt
        magnitudes, errors = merge_envelopes(row.envelope for row in self.measured_rows).reshape(-1, 2).T
        excess = errors - self.rounding_ulps * np.maximum(fmt.eps * magnitudes, fmt.min_subnormal)
        is_flushed = (magnitudes < fmt.min_normal) & (errors <= _MAX_FLUSH_ERROR * fmt.min_normal)
        return merge_envelopes([np.stack([magnitudes, np.where(is_flushed, 0, excess)], 1).ravel()])

    def _compute_growth(self, target: FitTarget) -> float:
        """Return the factor by which the largest error in the test `target` may exceed the largest measured one."""
        element_counts = defaultdict[str, float](float)
        for row in self.measured_rows:
            element_counts[row.provider] += row.elements
        sample_count = min(element_counts.values(), default=0)
        profile = self._profile
        if not profile or profile.independent_count < MIN_INDEPENDENT_COUNT:
            growth = -math.log(target.element_probability) / math.log(max(sample_count, 2))  # an exponential tail
        else:
            sample_count *= profile.independent_count / profile.score_count
            sampled_quantile = profile.compute_score_quantile(1 / max(sample_count, 2))
            growth = profile.compute_score_quantile(target.element_probability) / (sampled_quantile or math.inf)
        return min(max(growth, _MIN_MARGIN), _MAX_GROWTH)

    @cached_property
    def _measured_scale(self) -> float:
        """The factor by which the providers' RMS error exceeds the emulations'; 1 if that cannot be told.

        It is below 1 only if the emulations need not pass. A narrow output's own rounding hides it.
        """
        profile = self._profile
        assert profile
        is_measurable = self.rounding_ulps < 1 and profile.independent_count >= MIN_INDEPENDENT_COUNT
        if not is_measurable or not 0 < profile.internal_squares < math.inf:
            return 1.0
        scale = math.sqrt(
            _compute_max_relative_squares(self.measured_rows) * profile.result_squares / profile.internal_squares
        )
        if not 0 < scale < math.inf:
            return 1.0
        return max(scale, 1.0) if self.admits_emulations else max(scale, min(_MIN_MARGIN * scale, 1.0))

    @property
    def is_single_rounding(self) -> bool:
        """Whether the emulated kernels round once, as IEEE 754 requires of an addition, and so match the expected values."""
        if not self._profile or self.tensors.max_distances.any():
            return False
        magnitudes, bounds = self._profile.kernel_bound.reshape(-1, 2).T
        internal_format = FORMATS[self._basis_rows[0].precision]
        return bool(
            np.all(
                bounds
                <= np.maximum(_SINGLE_ROUNDING_ULPS * internal_format.eps * magnitudes, internal_format.min_subnormal)
            )
        )

    def may_round_differently(self, element_count: int) -> bool:
        """Return True if a tensor of `element_count` elements is likely to round one result to the other neighbour."""
        profile = self._profile
        if not profile or not profile.result_squares:
            return True
        return (
            element_count * math.sqrt(profile.internal_squares / profile.result_squares)
            > _MIN_FLIP_COUNT * self._fmt.eps
        )

    @cached_property
    def _is_correctly_rounded(self) -> bool:
        """Whether a provider's own results show that it rounds correctly, whatever other kernels do."""
        is_measurable = self.rounding_ulps < 1 and sum(row.elements for row in self.measured_rows) >= _MIN_EXACT_COUNT
        return not self.admits_emulations and is_measurable and not self.tensors.max_distances.any()

    def list_error_envelopes(self, target: FitTarget) -> list[Array]:
        """Return envelopes that correct errors exceed no more often than `target` allows; each is enough alone.

        They come from the emulations' tail, from the bound of the emulated kernels and from that of any correct kernel.
        """
        if self._is_correctly_rounded or (self.is_exhaustive and not (self.admits_emulations and self.emulated_rows)):
            return [self._measured_excess]
        growth = 1 if self.is_exhaustive else self._compute_growth(target)
        measured_errors = _scale_envelope(self._measured_excess, growth)
        bound_envelope = merge_envelopes([self._bound_envelope, self._measured_excess])
        profile = self._profile
        if not profile:
            return [merge_envelopes([self._scale_bound_to_measurements(growth), measured_errors]), bound_envelope]
        score = self._profiles.compute_envelope_factor(target.element_probability) * self._measured_scale
        envelopes = [merge_envelopes([_scale_envelope(profile.deviation, score), measured_errors])]
        if not profile.exceeds_bound:  # errors that the inputs make alike can exceed a bound for independent ones
            envelopes.append(merge_envelopes([profile.kernel_bound, measured_errors]))
            envelopes += [bound_envelope] if self.measured_rows else []
        return envelopes

    def _scale_bound_to_measurements(self, growth: float) -> Array:
        """Return the bound's envelope, scaled to the largest measured error times `growth`, if that is smaller.

        It stands in for the variance model where there is no emulation.
        """
        if not self.measured_rows or not self._bound_envelope.size:
            return self._bound_envelope
        if self.rounding_ulps == 1:  # the output's own rounding hides the error that atol is for
            return _scale_envelope(self._bound_envelope, _UNMEASURED_BOUND_FRACTION)
        max_ratio = float(TensorSummaries(self.measured_rows).compute_error_ratios(self.bound).max())
        return _scale_envelope(self._bound_envelope, min(growth * max_ratio, 1))

    def fit_tolerance(self, target: FitTarget) -> Tolerance:
        """Return the tolerance that passes every one of `tensors`, and fails others no more often than `target` says."""
        max_distance = float(self.tensors.max_distances.max(initial=0))
        if not is_float(DTYPES[self.dtype]):
            return self._fit_integer_tolerance(max_distance)
        is_exact = not self._bound_envelope.size or (self.is_exhaustive and not self.admits_emulations)
        if is_exact and not max_distance:
            return Tolerance(0.0, 0.0, 0, rms=self._fit_rms_limit(Tolerance(0.0, 0.0), target))
        all_lines = [
            self.distribution.fit_lines(envelope, self._fmt, self.rounding_ulps)
            for envelope in self.list_error_envelopes(target)
        ]
        lines = min(all_lines, key=lambda candidate: self.distribution.compute_mean_log(candidate.tightest))
        tolerance = self._round_tolerance(lines, self._fit_ulp_distance(lines, max_distance))
        return replace(tolerance, rms=self._fit_rms_limit(tolerance, target))

    def _fit_integer_tolerance(self, max_distance: float) -> Tolerance:
        """Return a margin over `max_distance`, up to the bound; or the bound if there is no tensor.

        Only the elements near a tie may be a step off, so their share gives the RMS limit.
        """
        sampled_steps = max(_INTEGER_MARGIN * max_distance, 1) if len(self.tensors) else math.inf
        steps = round_up_preferred_integer(max(max_distance, min(self.bound.atol, sampled_steps)))
        tolerance, profile = Tolerance(steps, 0.0, steps), self._profile
        if not steps or not profile or not profile.result_squares:
            return tolerance
        limit = math.sqrt(_TIE_MARGIN * (profile.modelled_squares + 1) / profile.result_squares)
        observed_limit = _MIN_MARGIN * self.tensors.compute_relative_rms(tolerance).max(initial=0)
        return replace(tolerance, rms=round_up_to_two_digits(max(limit, observed_limit)))

    def _fit_ulp_distance(self, lines: BoundingLines, max_distance: float) -> int | None:
        """Return the ULP distance that goes with `lines`, or None if none holds. `max_distance` was observed.

        A relative error is twice as many ULP at the top of a binade as at its bottom. Between those two, the observed
        distance is extrapolated as far as the relative line lies beyond the observed errors.
        """
        slope_ulps = lines.relative.rtol / self._fmt.eps - self.rounding_ulps
        min_ulps, max_ulps = slope_ulps + self.rounding_ulps, max(2 * slope_ulps, lines.max_ulps) + self.rounding_ulps
        if not self._has_ulp_tolerance(lines) or max_distance > _MAX_OBSERVED_ULP_RATIO * max_ulps:
            return None
        with_subnormals = replace(lines.relative, atol=max(lines.relative.atol, self._fmt.min_subnormal))
        max_ratio = self.tensors.compute_error_ratios(with_subnormals, use_lower_bound=True).max(initial=0)
        ulps = min(max(max_distance / max_ratio, min_ulps), max_ulps) if max_ratio else max_ulps
        if self.is_exhaustive and not self.admits_emulations:
            ulps = max_distance
        return round_up_preferred_integer(max(math.floor(ulps), max_distance, 1))

    def _round_tolerance(self, lines: BoundingLines, ulps: int | None) -> Tolerance:
        """Return one of `lines` rounded up, with the ULP distance `ulps`, raised to admit all `tensors`."""
        fmt, line = self._fmt, lines.tightest
        if ulps:
            relative_line = Tolerance(
                min(lines.relative.atol, ulps * fmt.min_subnormal), min(lines.relative.rtol, ulps * fmt.eps)
            )
            is_preferred = self.distribution.compute_looseness(relative_line, line) <= _MAX_PREFERRED_LOOSENESS
            line = relative_line if is_preferred else line
        atol, rtol = line.atol, round_up_to_two_digits(line.rtol)
        if fmt.min_normal > FORMATS["float32"].eps:  # ordinary inputs can produce subnormals of this format
            atol = max(atol + fmt.min_subnormal * (ulps is None), (ulps or 1) * fmt.min_subnormal)
        magnitudes, errors, _ = self.tensors.envelope_points
        required_atol = float(np.max(errors - rtol * magnitudes, initial=0))
        if required_atol > atol:
            atol = required_atol * (1 if self.is_exhaustive else _MIN_MARGIN)
        return Tolerance(round_up_to_two_digits(atol), rtol, ulps)

    def _fit_rms_limit(self, tolerance: Tolerance, target: FitTarget) -> float | None:
        """Return the limit on the relative RMS error that goes with `tolerance`, or None if the rows do not give one.

        It is the largest of the limits for each reduction length.
        """
        measured_rows = defaultdict[int, list[SummaryRow]](list)
        for row in self.measured_rows:
            measured_rows[row.length].append(row)
        profiles = self._profiles.by_length
        limits = [
            self._compute_rms_limit(measured_rows[length], profiles.get(length), target)
            for length in {*measured_rows, *profiles}
        ]
        observed_limit = _MIN_MARGIN * self.tensors.compute_relative_rms(tolerance).max(initial=0)
        limit = max((limit for limit in limits if not math.isnan(limit)), default=math.nan)
        if not limit < math.inf:
            return None
        implied_limit = tolerance.rtol if not tolerance.atol else math.inf  # by the test of each element
        return round_up_to_two_digits(max(min(limit, implied_limit), observed_limit))

    def _compute_rms_limit(
        self, measured_rows: Sequence[SummaryRow], profile: ErrorProfile | None, target: FitTarget
    ) -> float:
        """Return the RMS limit for `measured_rows` and the emulations with `profile`; NaN if they give none."""
        measured_squares = _compute_max_relative_squares(measured_rows)
        if not profile:  # nothing says how many errors are independent, so the tensor may have only one
            rounding_variance = _UNIFORM_VARIANCE * self._fmt.eps**2
            return math.sqrt(target.compute_variance_ratio(1) * (measured_squares + rounding_variance))
        measured_internal_squares = max(measured_squares * profile.result_squares - profile.rounding_squares, 0)
        internal_squares = max(profile.internal_squares, measured_internal_squares)  # not NaN
        if not self.admits_emulations and self.rounding_ulps < 1 and measured_squares < math.inf:
            is_measurable = profile.independent_count >= MIN_INDEPENDENT_COUNT
            internal_squares = measured_squares * profile.result_squares if is_measurable else internal_squares
        return target.compute_rms_limit(profile, internal_squares)


def _compute_max_relative_squares(rows: Sequence[SummaryRow]) -> float:
    """Return the largest squared relative RMS error of any provider over its `rows`; NaN if none has one."""
    error_squares, exact_squares = defaultdict[str, float](float), defaultdict[str, float](float)
    for row in rows:
        if row.exact_squares:
            error_squares[row.provider] += row.error_squares or 0
            exact_squares[row.provider] += row.exact_squares
    return max((error_squares[name] / total for name, total in exact_squares.items()), default=math.nan)
