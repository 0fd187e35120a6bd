"""Create the providers that other packages declare, and turn their mistakes into messages and failed rows."""

import copy
from typing import Any

import numpy as np

from ..case import Case
from ..errors import InputError
from ..extensions import describe_exception, load_entry_point
from .base import Outcome, Provider, ProviderUnavailableError, RunStatus
from .launch import LaunchConfig
from .spec import ProviderSpec

ENTRY_POINT_GROUP = "studykit.providers"  # other packages declare `name = "module:ProviderClass"` there


class _ExtensionGuard(Provider):
    """A mixin that precedes another package's provider class in the method resolution order, and checks its calls."""

    _is_started = False

    def start(self) -> None:
        """Start the provider once. Raise `ProviderUnavailableError` if that fails or its release is not listed.

        An `InputError` from the provider propagates unchanged.
        """
        if self._is_started:
            return
        try:
            if self.spec.release and self.spec.release not in self.list_releases():
                raise ProviderUnavailableError(f"there is no release {self.spec.release} of {self.release_package}")
            super().start()
        except InputError:
            raise
        except Exception as error:
            raise ProviderUnavailableError(f"{self.label} cannot start: {describe_exception(error)}") from error
        self._is_started = True

    def restart(self) -> None:
        """Discard the provider's state, so that the next run starts it again."""
        self._is_started = False
        super().restart()

    def close(self) -> None:
        """Stop the provider, so that it is started again if it is reopened."""
        self._is_started = False
        super().close()

    def run(self, case: Case, **request: Any) -> Outcome:
        """Run a copy of `case`, whose tensors the provider may overwrite.

        An exception, or a result that is no `Outcome` with a list of arrays, gives the status `failed`.
        """
        try:
            self.start()
            outcome = super().run(_copy_tensors(case), **request)
        except Exception as error:
            return Outcome(status=RunStatus.FAILED, message=describe_exception(error))
        if not _is_valid_outcome(outcome):
            message = f"The method run of {self.spec.name} must return an Outcome with a list of numpy arrays."
            return Outcome(status=RunStatus.FAILED, message=message)
        # The provider may reuse its output buffers in the next run.
        outcome.outputs = [np.array(output) for output in outcome.outputs]
        outcome.status = RunStatus(outcome.status)
        return outcome

    def get_launch_config(self, case: Case, release: str) -> LaunchConfig:
        """Return the provider's launch configuration, or raise `InputError` with the exception that it raised."""
        try:
            return super().get_launch_config(case, release)
        except Exception as error:
            raise InputError(f"{self.label} cannot launch a reproducer: {describe_exception(error)}") from error


def make_extension_provider(spec: ProviderSpec) -> Provider:
    """Return the provider that another package declares as `spec.name`, guarded against its mistakes.

    Its stored rows are never reused unless it implements `identify_build`, because its code may change within a release.

    Raises:
        InputError: The entry point is no subclass of `Provider` with a method `run`, or its constructor fails.
    """
    provider_class = load_entry_point(ENTRY_POINT_GROUP, spec.name)
    entry_point = f"the entry point {spec.name} of {ENTRY_POINT_GROUP}"
    if not isinstance(provider_class, type) or not issubclass(provider_class, Provider):
        raise InputError(f"{entry_point} is not a subclass of Provider")
    if provider_class.run is Provider.run:
        raise InputError(f"{entry_point} has no method run")
    has_build_id = provider_class.identify_build is not Provider.identify_build
    overrides = {} if has_build_id else {"identify_build": lambda _: None}
    guarded_class = type(provider_class.__name__, (_ExtensionGuard, provider_class), overrides)
    try:
        return guarded_class(spec)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{entry_point} cannot be constructed: {describe_exception(error)}") from error


def _copy_tensors(case: Case) -> Case:
    """Return a shallow copy of `case` that has its own copies of the inputs and constants."""
    case_copy = copy.copy(case)
    case_copy.inputs = {name: tensor.copy() for name, tensor in case.inputs.items()}
    case_copy.constants = {name: tensor.copy() for name, tensor in case.constants.items()}
    return case_copy


def _is_valid_outcome(outcome: object) -> bool:
    """Return True if `outcome` is an `Outcome` with a known status and a list or tuple of numpy arrays or scalars."""
    return (
        isinstance(outcome, Outcome)
        and outcome.status in list(RunStatus)
        and isinstance(outcome.outputs, list | tuple)
        and all(isinstance(output, np.ndarray | np.generic) for output in outcome.outputs)
    )
