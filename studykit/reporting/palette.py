"""One colour per provider, in every plot and page. They are from Okabe and Ito's and Tol's colour-blind-safe sets."""

import zlib
from collections.abc import Sequence

from ..tolerances.grouping import LaneKind

PROVIDER_COLOURS = {
    "cpu": "#0072B2",
    "reference": "#009E73",
    "webgpu": "#D55E00",
    "qnn": "#CC79A7",
    "openvino": "#E69F00",
    "wasm": "#56B4E9",
    "webgpu-browser": "#882255",
    "webnn": "#332288",
    "recorded": "#000000",
}
_FALLBACK_COLOURS = ("#44AA99", "#999933", "#AA4499", "#117733", "#661100", "#6699CC", "#CC6677")
_LANE_COLOURS = {LaneKind.EMULATED: "#777777", LaneKind.FAULT: "#222222"}


def get_provider_colour(provider: str) -> str:
    """Return the hex colour of `provider`. A label that is not listed gets a fallback colour, always the same one."""
    return PROVIDER_COLOURS.get(provider) or _FALLBACK_COLOURS[zlib.crc32(provider.encode()) % len(_FALLBACK_COLOURS)]


def get_lane_colour(kind: LaneKind, name: str) -> str:
    """Return the colour of a separation plot's lane: fixed for emulations and faults, else that of provider `name`."""
    return _LANE_COLOURS.get(kind) or get_provider_colour(name)


def assign_provider_colours(providers: Sequence[str]) -> dict[str, str]:
    """Return a colour for each of `providers` in one figure. If a colour is in use, the next unused one is taken.

    Colours repeat once all are in use.
    """
    colour_by_provider = {
        provider: PROVIDER_COLOURS[provider] for provider in providers if provider in PROVIDER_COLOURS
    }
    for provider in (provider for provider in providers if provider not in PROVIDER_COLOURS):
        unused_colours = (
            candidate
            for candidate in (get_provider_colour(provider), *_FALLBACK_COLOURS, *PROVIDER_COLOURS.values())
            if candidate not in colour_by_provider.values()
        )
        colour_by_provider[provider] = next(unused_colours, get_provider_colour(provider))
    return colour_by_provider
