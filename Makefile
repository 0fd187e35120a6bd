# `make` sets up .venv and runs the default study. To use an environment of your own: make test PYTHON=python
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PYTHON ?= $(BIN)/python
SETUP := $(if $(filter $(BIN)/python,$(PYTHON)),.venv/ready)
# Many tests wait for other processes, so two cores keep three busy.
SPREAD := -n 3 --dist worksteal
export ORT_DISABLE_TELEMETRY = 1

.PHONY: study test test-slow test-extended coverage lint docs lab notebooks data bench consumers

study: $(SETUP)
	$(PYTHON) -m studykit run

.venv/ready: pyproject.toml
	$(if $(filter Windows_NT,$(OS)),python,python3) -m venv .venv
	$(PYTHON) -m pip install -q -e ".[all,dev]"
	touch $@

test: $(SETUP)
	$(PYTHON) -m pytest $(SPREAD) -m "not slow"

test-slow: $(SETUP)
	$(PYTHON) -m pytest $(SPREAD) -m "slow and not extended"

test-extended: $(SETUP)
	$(PYTHON) -m pytest $(SPREAD) -m extended

# numba's loops are compiled, so they cannot be traced and count as missed.
coverage: $(SETUP)
	$(PYTHON) -m pytest $(SPREAD) -m "not slow" --cov --cov-report=term:skip-covered --cov-report=html

docs: $(SETUP)
	$(PYTHON) -m mkdocs build

# Too heavy for CI. WPT is a checkout of web-platform-tests.
consumers: $(SETUP)
	$(PYTHON) -m uv pip install -q --python $(PYTHON) torch expecttest jax
	WPT="$(WPT)" $(PYTHON) -m pytest tests/consumers/in_*.py

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as lint; lint()"

lab: $(SETUP)
	$(PYTHON) -m jupyterlab notebooks

notebooks: $(SETUP)
	$(PYTHON) notebooks/refresh.py

data: $(SETUP)
	$(PYTHON) data/refresh.py

bench: $(SETUP)
	$(PYTHON) -m benchmarks.verdicts
	$(PYTHON) -m benchmarks.subtle_faults
	$(PYTHON) -m benchmarks.false_alarms
	$(PYTHON) -m benchmarks.node_tests
	$(PYTHON) -m benchmarks.tolerance_rate
	$(PYTHON) -m benchmarks.speed
