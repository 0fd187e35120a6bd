"""Input domains: the distributions from which a case's inputs are sampled.

A domain is written `name` or `name(a, b)`. Several joined by `;` give one per input, and the last one
applies to all remaining inputs.
"""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ..errors import InputError, resolve_choice
from ..formats import Array, get_float_format, get_integer_range, is_float, round_to_dtype, widen_array

DISTRIBUTION_PARAMETERS = {
    "uniform": ("low", "high"),
    "normal": ("mean", "deviation"),
    "loguniform": ("low", "high"),  # positive, even across binades
    "signed": ("low", "high"),  # the same magnitudes, with either sign
    "halves": ("low", "high"),  # multiples of ½: the ties of rounding
    "constant": ("value",),
    "subnormal": (),
    "huge": (),  # the top three binades
    "wide": (),  # magnitudes across most of the type's range
    "full": (),  # any finite value, evenly by bit pattern
    "special": (),  # zeros, ones, extremes, infinities and NaN among ordinary values
}
_CHUNK_SIZE = 2**16  # values are sampled in float64, this many at a time
_TRUE_PROBABILITY = 3 / 4  # for each element of a boolean input, in any domain
_DISTRIBUTION_PATTERN = re.compile(r"\s*([A-Za-z]+)\s*(?:\(([^()]*)\))?\s*")
Distribution = tuple[str, tuple[float, ...]]


@lru_cache(maxsize=1024)
def parse_domain(domain: str) -> tuple[Distribution, ...]:
    """Parse `domain` into one (distribution name, arguments) pair per input; raise InputError if it is invalid."""
    return tuple(_parse_distribution(text) for text in domain.replace("−", "-").split(";"))


def _parse_distribution(text: str) -> Distribution:
    """Parse and validate `text`, such as "uniform(-1, 1)", and return the distribution's name and arguments.

    Raises InputError if the syntax, the name or an argument is invalid.
    """
    match = _DISTRIBUTION_PATTERN.fullmatch(text)
    if not match:
        raise InputError(f"cannot read the domain {text.strip()[:80]!r}; write it like 'uniform(-1, 1)'")
    name = resolve_choice("domain", match[1], DISTRIBUTION_PARAMETERS)
    usage = f"{name}({', '.join(DISTRIBUTION_PARAMETERS[name])})"
    try:
        arguments = tuple(float(number) for number in match[2].split(",")) if (match[2] or "").strip() else ()
    except ValueError:
        raise InputError(f"the domain {text.strip()[:80]!r} needs numbers: {usage}") from None
    if len(arguments) != len(DISTRIBUTION_PARAMETERS[name]) or not all(abs(number) < 1e300 for number in arguments):
        raise InputError(f"the domain {text.strip()[:80]!r} needs finite numbers: {usage}")
    if (name == "normal" and arguments[1] < 0) or (name in ("loguniform", "signed") and arguments[0] <= 0):
        parameter_name = "deviation" if name == "normal" else "low"
        raise InputError(f"the domain {text.strip()!r} needs a positive {parameter_name}")
    if "low" in DISTRIBUTION_PARAMETERS[name] and arguments[0] > arguments[1]:
        raise InputError(f"the domain {text.strip()!r} has its low above its high")
    return name, arguments


def canonicalize_domain(domain: str) -> str:
    """Return the canonical spelling of `domain`, by which result rows are looked up."""
    return "; ".join(
        f"{name}({', '.join(f'{number:.15g}' for number in arguments)})" if arguments else name
        for name, arguments in parse_domain(domain)
    )


def is_edge_domain(domain: str) -> bool:
    """Return True if the first distribution of `domain` is "subnormal", "huge", "wide", "special" or "all".

    These test a format's edge cases, which reveal faults but are not typical test inputs.
    """
    return domain.split(";")[0] in ("subnormal", "huge", "wide", "special", "all")


def sample_input(
    domain: str, input_index: int, shape: Sequence[int], dtype: np.dtype, rng: np.random.Generator
) -> Array:
    """Sample an array of `shape` and `dtype` from the distribution that `domain` gives input `input_index`.

    Values beyond the type's range are clamped to it. A boolean `dtype` ignores the distribution: each element is true
    with `_TRUE_PROBABILITY`.
    """
    distributions = parse_domain(domain)
    name, arguments = distributions[min(input_index, len(distributions) - 1)]
    size = math.prod(shape)
    if dtype.kind == "b":
        return rng.random(shape) < _TRUE_PROBABILITY
    if not is_float(dtype):
        return _sample_integers(name, arguments, size, dtype, rng, input_index).reshape(shape)
    fmt = get_float_format(dtype)
    if name == "special":
        special_values = [
            0.0,
            -0.0,
            np.inf,
            -np.inf,
            np.nan,
            1,
            -1,
            fmt.max_finite,
            -fmt.max_finite,
            fmt.min_normal,
            fmt.min_subnormal,
        ]
        values = _insert_special_values(np.array(special_values), rng.normal(size=size), rng)
        return round_to_dtype(values, dtype).reshape(shape)
    ranges = {
        "subnormal": (fmt.min_subnormal, fmt.min_normal * (1 - fmt.eps)),
        "huge": (fmt.max_finite / 8, fmt.max_finite),
        "wide": (fmt.min_normal**0.75, fmt.max_finite**0.75),
        "full": (fmt.min_normal, fmt.max_finite),
    }
    name, arguments = ("signed", ranges[name]) if name in ranges else (name, arguments)
    samples = np.empty(size, dtype)
    is_signed = name == "signed"
    for start in range(0, size, _CHUNK_SIZE):
        values = _sample_reals("loguniform" if is_signed else name, arguments, min(_CHUNK_SIZE, size - start), rng)
        np.clip(values, -fmt.max_finite, fmt.max_finite, out=values)
        samples[start : start + _CHUNK_SIZE] = round_to_dtype(values, dtype)
    if is_signed:
        for start in range(0, size, _CHUNK_SIZE):
            chunk = samples[start : start + _CHUNK_SIZE]
            chunk[:] = np.where(rng.choice([True, False], chunk.size), -chunk, chunk)
    return samples.reshape(shape)


def enumerate_domain_values(domain: str, dtype: np.dtype) -> Array | None:
    """Return every value of the 16-bit `dtype` in `domain`, or None if `domain` is not an interval.

    The domain "all" is every bit pattern. Otherwise only the first input's distribution counts, which must be uniform,
    loguniform or signed, and only finite values are returned.
    """
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    if domain == "all":
        return values
    name, arguments = parse_domain(domain)[0]
    if name not in ("uniform", "loguniform", "signed"):
        return None
    float64_values = np.abs(widen_array(values)) if name == "signed" else widen_array(values)
    low, high = widen_array(round_to_dtype(arguments, dtype))
    return values[(float64_values >= low) & (float64_values <= high) & np.isfinite(float64_values)]


def _sample_reals(name: str, arguments: Sequence[float], size: int, rng: np.random.Generator) -> Array:
    """Sample `size` float64 values from the distribution `name` with `arguments`."""
    match name:
        case "uniform":
            return rng.uniform(arguments[0], arguments[1], size)
        case "normal":
            return rng.normal(arguments[0], arguments[1], size)
        case "halves":
            return np.rint(rng.uniform(arguments[0], arguments[1], size) * 2) / 2
        case "constant":
            return np.full(size, arguments[0])
    magnitudes = np.exp(rng.uniform(math.log(arguments[0]), math.log(arguments[1]), size))
    return magnitudes * rng.choice([-1.0, 1.0], size) if name == "signed" else magnitudes


def _sample_integers(
    name: str, arguments: Sequence[float], size: int, dtype: np.dtype, rng: np.random.Generator, input_index: int
) -> Array:
    """Sample `size` integers of `dtype` from the distribution `name`, for the input at `input_index`.

    "full", "huge" and "wide" are uniform over the type's range, but "wide" shifts types of 32 bits or more right by a
    random count. "special" and "subnormal" choose among the type's limits, −1, 0, 1 and 2; the last element is the
    minimum if `input_index` is 0, and otherwise −1 (0 if unsigned). Other distributions are rounded and clamped to the
    type's range.
    """
    low, high = get_integer_range(dtype)
    storage_dtype = np.uint64 if high >= 2**63 else np.int64
    if name in ("full", "wide", "huge"):
        values = rng.integers(low, high, size, dtype=storage_dtype, endpoint=True)
        if name == "wide" and dtype.itemsize >= 4:  # leave room for sums, and keep the low bits random
            values >>= rng.integers(6, 8 * dtype.itemsize - 4, size).astype(storage_dtype)
    elif name in ("special", "subnormal"):
        values = rng.choice(np.array([low, high, 0, 1, max(low, -1), 2], storage_dtype), size)
        values[-1:] = max(low, -1) if input_index else low  # the one pair whose quotient and product overflow
    else:
        values = np.clip(np.rint(_sample_reals(name, arguments, size, rng)), low, np.nextafter(high + 1.0, 0))
    return values.astype(storage_dtype).astype(dtype)


def _insert_special_values(special_values: Array, values: Array, rng: np.random.Generator) -> Array:
    """Overwrite random elements of `values` with `special_values`, in place, and return `values`.

    The count is that of `special_values` or 1/16 of `values`, whichever is larger, so that a reduction over a large
    tensor still has ordinary results too.
    """
    indices = rng.permutation(values.size)[: max(len(special_values), values.size // 16)]
    values[indices] = np.resize(rng.permutation(special_values), indices.size)
    return values
