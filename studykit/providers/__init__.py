"""Providers: the implementations that run a case. Each real one runs in a worker process."""

from .base import (
    OptimizerAttribution,
    Outcome,
    Platform,
    Provider,
    ProviderUnavailableError,
    RunStage,
    RunStatus,
    get_processor_name,
)
from .registry import DEFAULT_PROVIDERS, PROVIDER_FACTORIES, make_provider, make_providers, survey_providers
from .spec import ProviderSpec, split_provider_list

__all__ = [
    "DEFAULT_PROVIDERS",
    "PROVIDER_FACTORIES",
    "OptimizerAttribution",
    "Outcome",
    "Platform",
    "Provider",
    "ProviderSpec",
    "ProviderUnavailableError",
    "RunStage",
    "RunStatus",
    "get_processor_name",
    "make_provider",
    "make_providers",
    "split_provider_list",
    "survey_providers",
]
