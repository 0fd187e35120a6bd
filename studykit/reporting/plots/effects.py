"""Which nodes the error of a model's outputs comes from."""

from collections import Counter, defaultdict

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from ...errors import InputError
from ...results.table import ResultTable
from ..palette import assign_provider_colours
from .common import escape_label, label_axes, prepare_axes

_MAX_NODES = 10
_PREFIX_LENGTH, _SUFFIX_LENGTH = 22, 16  # the characters that a long name keeps; its start has the block's number


def _abbreviate_name(name: str) -> str:
    """Return `name` with any characters between its first `_PREFIX_LENGTH` and last `_SUFFIX_LENGTH` as an ellipsis."""
    return name if len(name) <= _PREFIX_LENGTH + _SUFFIX_LENGTH else f"{name[:_PREFIX_LENGTH]}…{name[-_SUFFIX_LENGTH:]}"


def effects(results: ResultTable, ax: Axes | None = None) -> Axes:
    """Plot the nodes with the largest shares of a model's final squared error.

    At most 10 nodes are shown, with their shares averaged over the input sets.

    Args:
        results: The results of `check(..., layers=True)`.
        ax: The axes to draw on. By default a new figure is created.

    Returns:
        The axes.

    Raises:
        InputError: If no node has an effect.
    """
    results.require_rows()
    rows = [row for row in results.columns("provider", "case", "op", "dataset", "effect") if row.effect]
    if not rows:
        raise InputError("no node has an effect: that needs check(..., layers=True), and some error in the outputs")
    input_set_count = len({row.dataset for row in rows})
    effect_sums: dict[str, dict[tuple[str, str], float]] = defaultdict(lambda: defaultdict(float))
    for row in rows:
        effect_sums[row.provider][row.case, row.op] += (row.effect or 0) / input_set_count
    shares = {provider: Counter(node_effects) for provider, node_effects in effect_sums.items()}
    nodes = [node for node, _ in sum(shares.values(), Counter[tuple[str, str]]()).most_common(_MAX_NODES)]
    ax = prepare_axes(results, ax, height=1.6 + 0.16 * len(nodes) * (len(shares) + 0.5))
    height, provider_colours = 0.8 / len(shares), assign_provider_colours(list(shares))
    for index, (provider, node_shares) in enumerate(shares.items()):
        positions = [y - 0.4 + height * (index + 0.5) for y in range(len(nodes))]
        ax.barh(
            positions,
            [node_shares[node] for node in nodes],
            height,
            color=provider_colours[provider],
            label=escape_label(provider, 60),
        )
    ax.set_yticks(range(len(nodes)), [escape_label(f"{_abbreviate_name(name)} ({op})") for name, op in nodes])
    ax.invert_yaxis()
    ax.grid(False, axis="y")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return label_axes(ax, "The nodes that matter most", "share of the final outputs' squared error", "")
