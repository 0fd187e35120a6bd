"""One plot per function: the data first, an optional `ax`, and the Axes returned. All draw from summaries."""

from .distribution import exceedance, histogram
from .drift import drift
from .effects import effects
from .error_map import error_map
from .growth import growth
from .heatmap import heatmap
from .limits import limits
from .magnitude import magnitude
from .quantisation import quantisation
from .reported import reported
from .sample_size import sample_size
from .separation import separation

__all__ = [
    "drift",
    "effects",
    "error_map",
    "exceedance",
    "growth",
    "heatmap",
    "histogram",
    "limits",
    "magnitude",
    "quantisation",
    "reported",
    "sample_size",
    "separation",
]
