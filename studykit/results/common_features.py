"""Find the features that distinguish failing cases from passing ones."""

from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from operator import and_, attrgetter

from .row import ResultRow

_MAX_FEATURES = 3  # a longer list explains nothing
_MAX_DOMAINS = 3  # likewise
_FEATURE_PENALTY = 1.5  # in passing cases: a further feature must exclude at least two more, or it may be chance
_MAX_PASSING_FRACTION = 1 / 3  # the fraction of the passing cases that may also have the features


def describe_common_features(failing_rows: Sequence[ResultRow], passing_rows: Sequence[ResultRow]) -> str:
    """Return a phrase with up to `_MAX_FEATURES` features that all `failing_rows` have and few `passing_rows` share.

    Features are the rows' `traits`, domains and dtypes. The chosen set minimizes the number of passing rows that have
    it, plus `_FEATURE_PENALTY` per feature. Return "" if there is no set, or if those passing rows exceed
    `_MAX_PASSING_FRACTION` of all or twice the number of `failing_rows`. Return "no case passes" if `passing_rows` is
    empty.
    """
    if not passing_rows:
        return "no case passes"
    common_features = set.intersection(*(_get_features(row) for row in failing_rows))
    passing_bitmasks = {
        feature: _to_bitmask([feature in _get_features(row) for row in passing_rows])
        for feature in _order_features(failing_rows[0], common_features)
    }
    for get_value, prefix in (attrgetter("domain"), "domain "), (attrgetter("dtype"), ""):
        values = sorted({get_value(row) for row in failing_rows})
        if len(values) <= _MAX_DOMAINS:
            passing_bitmasks[prefix + " or ".join(values)] = _to_bitmask(
                [get_value(row) in values for row in passing_rows]
            )
    discriminating_features = [
        feature for feature, bits in passing_bitmasks.items() if bits.bit_count() < len(passing_rows)
    ]

    def count_matching_passes(features: Sequence[str]) -> int:
        """Return the number of passing rows that have all of `features`."""
        return reduce(and_, (passing_bitmasks[feature] for feature in features)).bit_count()

    feature_sets = (
        features for count in range(1, _MAX_FEATURES + 1) for features in combinations(discriminating_features, count)
    )
    best_features = min(
        feature_sets,
        key=lambda features: count_matching_passes(features) + _FEATURE_PENALTY * len(features),
        default=(),
    )
    if not best_features:
        return ""
    matching_pass_count = count_matching_passes(best_features)
    if matching_pass_count > min(len(passing_rows) * _MAX_PASSING_FRACTION, 2 * len(failing_rows)):
        return ""
    description = ", ".join(best_features)
    return f"{description} (and {matching_pass_count} passing)" if matching_pass_count else description


def _get_features(row: ResultRow) -> set[str]:
    """Return the `traits` column of `row`, which describes its opset, attributes, dtypes and shape, as a set."""
    return set(row.traits or ())


def _order_features(row: ResultRow, features: set[str]) -> list[str]:
    """Return `features` in the order in which `row` lists them."""
    return [feature for feature in row.traits or () if feature in features]


def _to_bitmask(flags: Sequence[bool]) -> int:
    """Return an integer whose bit i is set if `flags[i]` is true."""
    return sum(1 << index for index, flag in enumerate(flags) if flag)
