"""Identify a provider's arithmetic model from its outputs on probes. Nothing here changes a verdict."""

from .common_properties import Fingerprint
from .search import ProbeRunner, identify_fingerprint

__all__ = ["Fingerprint", "ProbeRunner", "identify_fingerprint"]
