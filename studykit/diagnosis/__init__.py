"""Explainers, which each return a typed explanation of an output's error with its evidence, or None."""
