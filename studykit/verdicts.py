"""The verdicts. docs/method.md says what each means."""

from enum import StrEnum


class Verdict(StrEnum):
    """The verdicts on a result from best to worst, followed by the ways in which a run can give no result."""

    ROUNDING = "rounding"
    UNDECIDED = "undecided"
    INACCURATE = "inaccurate"
    WRONG = "wrong"
    UNSUPPORTED = "unsupported"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMEOUT = "timeout"

    @property
    def severity_rank(self) -> int:
        """The verdict's index in the order of definition; higher is more severe."""
        return list(Verdict).index(self)


FLAGGED = (Verdict.INACCURATE, Verdict.WRONG)
JUDGED = (Verdict.ROUNDING, *FLAGGED)
FAILING = (*FLAGGED, Verdict.FAILED, Verdict.CRASHED, Verdict.TIMEOUT)  # what makes a finding
NOT_ROUNDING = tuple(verdict for verdict in Verdict if verdict is not Verdict.ROUNDING)
NO_RESULT = (Verdict.UNSUPPORTED, Verdict.FAILED, Verdict.CRASHED, Verdict.TIMEOUT)
