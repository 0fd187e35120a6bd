"""Turn a failing row into a small case that fails in a new process, and into a standalone reproducer."""
