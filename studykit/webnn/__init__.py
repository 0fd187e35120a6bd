"""The W3C WebNN conformance suite (WPT) as a source of cases, and its failure reports."""

from .pass_criterion import WptCheckResult, find_first_failure
from .report import ReportedFailure, read_report
from .subtest import Subtest
from .suites import read_suites

__all__ = ["ReportedFailure", "Subtest", "WptCheckResult", "find_first_failure", "read_report", "read_suites"]
