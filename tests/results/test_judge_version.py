"""The hash of the judging code covers files that exist."""

import pytest
from support import ROOT

from studykit.results import judge_version


@pytest.mark.parametrize("pattern", judge_version._JUDGING_SOURCE_PATTERNS.split())
def test_each_source_pattern_matches_a_file(pattern):
    """A module that was moved would silently drop out of the hash, and outdated rows would be reused."""
    assert list((ROOT / "studykit").glob(pattern))
