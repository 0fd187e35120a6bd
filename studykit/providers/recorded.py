"""The provider that returns a case's own saved outputs: results from a device elsewhere."""

from dataclasses import replace

from ..case import Case, compute_digest
from .base import Outcome, Platform, Provider, RunStatus
from .spec import ProviderSpec


class RecordedProvider(Provider):
    """Returns the outputs that are saved with a case, instead of computing them."""

    returns_stored_outputs = True

    def __init__(self, spec: ProviderSpec) -> None:
        """Take the device's name from the option `device` of `spec`; raise InputError for an unknown option."""
        super().__init__(spec)
        self.release, self.device = "recorded outputs", self.options.pop("device", "a device elsewhere")
        self.reject_unknown_options(("device",))

    def get_platform(self, case: Case) -> Platform:
        """Return the platform, with a hash of the recorded outputs of `case` as its build.

        Each recording of a case thus counts as a different build of whatever produced it. Without recorded outputs, the
        platform is returned unchanged.
        """
        if case.recorded_outputs is None:
            return self.platform
        return replace(self.platform, build=f"{compute_digest('', *case.recorded_outputs):x}", own_code=True)

    def run(self, case: Case) -> Outcome:
        """Return the recorded outputs of `case`, or an `unsupported` outcome if it has none."""
        if case.recorded_outputs is None:
            return Outcome(status=RunStatus.UNSUPPORTED, message="This case has no saved outputs.")
        return Outcome(case.recorded_outputs)
