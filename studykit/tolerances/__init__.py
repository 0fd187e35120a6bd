"""Fit tolerances to results, validate them on their evidence, and export them in their consumers' formats."""
