"""Rounding or bug? Numerical tolerance studies for ONNX Runtime execution providers."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

# onnxruntime reads this once, when it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from . import plots
    from .errors import InputError
    from .generators.study import Study
    from .ops import Op, register
    from .reporting.conclusion import Conclusion
    from .reporting.tables import Table
    from .ulp import ulp_distance, ulp_error
    from .workflows.assertion import assert_rounding
    from .workflows.bisect import bisect
    from .workflows.check import check
    from .workflows.determinism import history
    from .workflows.diff import diff
    from .workflows.exhaustive import exhaustive
    from .workflows.explore import explore
    from .workflows.facades.results import Results
    from .workflows.facades.tolerances import Tolerances
    from .workflows.fingerprint import fingerprint, save_probes
    from .workflows.load import load
    from .workflows.qdq import qdq
    from .workflows.shrink import shrink
    from .workflows.study import run, usable_providers
    from .workflows.tolerance import tolerance
    from .workflows.triage import triage
    from .workflows.wpt import wpt
    from .workflows.wpt_audit import wpt_audit
    from .workflows.write_reports import report

# Each name loads on first use, so that `ulp_distance` and `studykit --help` wait for nothing else.
_EXPORT_MODULES = {
    "Conclusion": "reporting.conclusion",
    "InputError": "errors",
    "Op": "ops",
    "Results": "workflows.facades.results",
    "Study": "generators.study",
    "Table": "reporting.tables",
    "Tolerances": "workflows.facades.tolerances",
    "assert_rounding": "workflows.assertion",
    "bisect": "workflows.bisect",
    "check": "workflows.check",
    "diff": "workflows.diff",
    "exhaustive": "workflows.exhaustive",
    "explore": "workflows.explore",
    "fingerprint": "workflows.fingerprint",
    "history": "workflows.determinism",
    "load": "workflows.load",
    "qdq": "workflows.qdq",
    "register": "ops",
    "report": "workflows.write_reports",
    "run": "workflows.study",
    "save_probes": "workflows.fingerprint",
    "shrink": "workflows.shrink",
    "tolerance": "workflows.tolerance",
    "triage": "workflows.triage",
    "ulp_distance": "ulp",
    "ulp_error": "ulp",
    "usable_providers": "workflows.study",
    "wpt": "workflows.wpt",
    "wpt_audit": "workflows.wpt_audit",
}
_NOTEBOOK_DEPENDENCIES = {"plots": ["matplotlib"], "explore": ["matplotlib", "ipywidgets"]}
__all__ = [
    "Conclusion",
    "InputError",
    "Op",
    "Results",
    "Study",
    "Table",
    "Tolerances",
    "assert_rounding",
    "bisect",
    "check",
    "diff",
    "exhaustive",
    "explore",
    "fingerprint",
    "history",
    "load",
    "plots",
    "qdq",
    "register",
    "report",
    "run",
    "save_probes",
    "shrink",
    "tolerance",
    "triage",
    "ulp_distance",
    "ulp_error",
    "usable_providers",
    "wpt",
    "wpt_audit",
]


def _import_public_name(name: str) -> Any:
    """Import the public attribute `name` on first use, and cache it in the package."""
    if name not in __all__:
        raise AttributeError(f"module 'studykit' has no attribute {name!r}")
    if name in _NOTEBOOK_DEPENDENCIES:
        from .errors import require_extra

        require_extra("notebooks", f"studykit.{name}", *_NOTEBOOK_DEPENDENCIES[name])
    module = importlib.import_module(f".{_EXPORT_MODULES.get(name, name)}", __name__)
    globals()[name] = getattr(module, name) if name in _EXPORT_MODULES else module
    return globals()[name]


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = _import_public_name


def __dir__() -> list[str]:
    """Return the public names, including those that are not imported yet."""
    return __all__
