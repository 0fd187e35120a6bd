"""Round tolerances up to preferred numbers."""

import bisect
import decimal
import math
from functools import cache

_PREFERRED_MANTISSAS = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)
_TWO_DIGITS = decimal.Context(prec=2, rounding=decimal.ROUND_CEILING)


def round_up_preferred(value: float) -> float:
    """Round `value` up to 1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6 or 8 times a power of ten.

    A `value` that is NaN, not positive or at least 1e300 is returned unchanged. One within a relative 1e-12 above a
    preferred number rounds down to it.
    """
    if not 0 < value < 1e300:
        return float(value)
    decade = math.floor(math.log10(value))
    preferred_numbers = _list_preferred_numbers(decade)
    return preferred_numbers[bisect.bisect_left(preferred_numbers, value * (1 - 1e-12))]


@cache
def _list_preferred_numbers(decade: int) -> list[float]:
    """Return the preferred numbers from 10**`decade` to 10**(`decade` + 1), inclusive."""
    return [float(f"{mantissa}e{decade}") for mantissa in _PREFERRED_MANTISSAS]


def round_up_to_two_digits(value: float) -> float:
    """Round `value` up to two significant digits. The special values are those of `round_up_preferred`."""
    if not 0 < value < 1e300:
        return float(value)
    return float(_TWO_DIGITS.create_decimal_from_float(value * (1 - 1e-12)))


def round_up_preferred_integer(value: float) -> int:
    """Round `value` up to an integer: the next one up to 10, and a preferred number above that."""
    return math.ceil(value) if value <= 10 else math.ceil(round_up_preferred(value))
