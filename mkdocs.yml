site_name: studykit
site_description: Rounding or bug? Numerical tolerance studies for ONNX Runtime execution providers.
strict: true
theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from another host
exclude_docs: "*.py"
extra_css:
  - site.css
hooks:
  - docs/site_hooks.py
validation:
  links:
    anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            filters: ["!^_"]
nav:
  - Overview: index.md
  - Guides:
      - testing.md
      - check.md
      - bugs.md
      - ci.md
      - models.md
      - studies.md
      - tolerances.md
      - quantized.md
      - wpt.md
  - Background:
      - method.md
      - hardware.md
      - faults.md
      - provider-notes.md
      - benchmarks.md
  - Reference:
      - providers.md
      - ops.md
      - files.md
      - results.md
      - api.md
      - docstrings.md
  - Project:
      - CONTRIBUTING.md
      - CHANGELOG.md
