"""The settings with which a reproducer starts a provider without the kit, and the result of running it."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any


class LaunchKind(StrEnum):
    """The kind of runtime that a reproducer starts."""

    ONNXRUNTIME = "onnxruntime"
    REFERENCE = "reference"
    FUNCTION = "function"
    BROWSER = "browser"
    RECORDED = "recorded"  # nothing can run it, so the directory contains the outputs


@dataclass(frozen=True)
class LaunchConfig:
    """What a reproducer needs to start a provider: its kind, its settings and its pip requirements."""

    kind: LaunchKind
    settings: dict[str, Any] = field(default_factory=dict)  # for the script or the page
    requirements: list[str] = field(default_factory=lambda: ["numpy"])
    source_file: Path | None = None  # the user's file, which is copied into the reproducer
    environment: dict[str, str] = field(default_factory=dict)  # variables needed on this machine only; not saved


class ReproductionStatus(StrEnum):
    """The outcome of running a reproducer, in the order of the script's exit statuses."""

    NOT_REPRODUCED = "not reproduced"
    REPRODUCED = "reproduced"
    CANNOT_RUN = "cannot run"


@dataclass(frozen=True)
class ReproductionResult:
    """The status that a reproducer reported, and its reason."""

    status: ReproductionStatus
    reason: str
