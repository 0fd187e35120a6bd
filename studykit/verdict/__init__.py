"""Classify a provider's outputs. No other package assigns a verdict to an output."""

from .case_judge import CaseJudge, Judgement

__all__ = ["CaseJudge", "Judgement"]
