"""The public plotting functions, available as `studykit.plots`."""

from .reporting.plots import (
    drift,
    effects,
    error_map,
    exceedance,
    growth,
    heatmap,
    histogram,
    limits,
    magnitude,
    quantisation,
    reported,
    sample_size,
    separation,
)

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
