"""Analyze a whole model: its layers as cases, error attribution, and conversion to mixed precision."""
