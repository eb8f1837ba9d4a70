PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: repro test lint pytest ui lock

repro: .venv/installed  ## Train on the lines data, register the model and score a directory
	.venv/bin/dvc repro

test: .venv/installed  ## Lint, check types and imports, and run the tests
	$(MAKE) --jobs 2 lint pytest

lint: .venv/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

pytest: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

ui: .venv/installed  ## The MLflow UI, at the address that it prints
	.venv/bin/langcbm ui

lock: .venv/installed  ## Pin what is installed. PyPI knows no builds such as `+cpu`.
	.venv/bin/pip freeze --exclude-editable | sed 's/+.*//' > requirements.lock

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@
