"""Generators of `Case` objects: study grids, exhaustive scans, probes and QDQ pairs."""
