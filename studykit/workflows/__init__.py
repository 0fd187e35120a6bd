"""The library's entry points. Each joins a source of cases to the runner."""
