"""Verdicts by op and provider."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from ...results.table import ResultTable
from ..verdict_counts import describe_unavailable_providers
from ..verdict_matrix import build_verdict_matrix
from .common import escape_label, label_axes, prepare_axes

_ERROR_COLOUR = "#d9a0d0"  # a crash or an error, in a hue that no share has


def heatmap(results: ResultTable, ax: Axes | None = None) -> Axes:
    """Plot the fraction of judged cases that are flagged, by op and provider. A cell without a result says why.

    Args:
        results: The results to plot.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.
    """
    matrix = build_verdict_matrix(results)
    ops, providers, cells = matrix.ops, matrix.providers, matrix.cells
    ax = prepare_axes(results, ax, height=1.3 + 0.24 * len(ops), width=2.6 + 1.15 * max(len(providers), 3))
    fractions = [[cells[op, provider].flagged_fraction for provider in providers] for op in ops]
    shares = np.array(fractions, float).reshape(len(ops), -1)
    ax.imshow(shares, cmap=colormaps["Oranges"].with_extremes(bad="#eeeeee"), vmin=0, vmax=1.25, aspect="auto")
    for y, op in enumerate(ops):
        for x, provider in enumerate(providers):
            share = cells[op, provider].flagged_fraction
            label = cells[op, provider].label
            text_colour = "#666666" if share != share else "white" if share > 0.7 else "black"
            if cells[op, provider].error_count:
                ax.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, color=_ERROR_COLOUR, linewidth=0))
                text_colour = "black"
            ax.text(x, y, label, ha="center", va="center", fontsize=8, color=text_colour).set_in_layout(False)
    ax.set_xticks(range(len(providers)), [escape_label(name.replace(":", ": "), 16) for name in providers])
    ax.set_yticks(range(len(ops)), [escape_label(op[:40]) for op in ops])
    ax.tick_params(length=0, labeltop=True, labelbottom=len(ops) > 30)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    unavailable_note = "\n".join(escape_label(note, 80) for note in describe_unavailable_providers(results))
    return label_axes(ax, "Cases flagged, of those judged", unavailable_note, "", show_legend=False)
