# The hooks run the tools of the active environment, so they give the same results as `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: python -m ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: python -m ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: python -m mypy
        language: system
        files: ^studykit/
        pass_filenames: false
      - id: import-linter
        name: import layers
        entry: lint-imports
        language: system
        files: ^(studykit/|pyproject\.toml$)
        pass_filenames: false
