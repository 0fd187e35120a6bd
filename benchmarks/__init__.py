"""Timings and detection rates. See docs/benchmarks.md."""
