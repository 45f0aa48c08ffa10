PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Slow things that outlive a checkout: the llama.cpp wheel, test models and the Hindsight server.
export AFTERWORD_DEV_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/afterword-dev
WHEELS := $(AFTERWORD_DEV_CACHE)/wheels
# Tests start many processes, and without cached bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
# The source folders install under other names, so an editable install is a tree of links, one a file.
EDITABLE := --config-settings editable_mode=strict --editable
SOURCE_FOLDERS := $(shell find memory backends migrations -type d ! -name __pycache__)

.PHONY: demo ui service check test lint dev bench soak

demo: $(VENV)/.linked
	@$(BIN)/python examples/demo.py

ui: $(VENV)/.linked
	@$(BIN)/python examples/viewer.py $(ARGS)

service: $(VENV)/.linked
	@$(BIN)/python -c "import fastapi" 2>/dev/null || $(PIP) install --constraint constraints.txt fastapi
	@$(BIN)/python examples/service.py $(ARGS)

# For daily work. It compiles nothing, and installs and starts no real server or host program.
check: lint
	$(BIN)/pytest -m "not slow" --numprocesses auto $(ARGS)

test: lint $(VENV)/.llama
	$(BIN)/pytest $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p afterword
	$(BIN)/lint-imports --no-cache

dev: $(VENV)/.dev $(VENV)/.linked

# Compiled first, as any ordinary install is, so that start-up times are a user's.
bench: dev $(VENV)/.llama
	$(BIN)/python -m compileall -q build
	$(BIN)/python benchmarks/run.py --data $(or $(DATA),$(error Set DATA: see docs/benchmarks.md)) $(ARGS)

soak: dev
	$(BIN)/python benchmarks/soak.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.linked: pyproject.toml $(SOURCE_FOLDERS) | $(BIN)/python
	$(PIP) install --constraint constraints.txt $(EDITABLE) .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install --constraint constraints.txt $(EDITABLE) '.[dev]'
	@touch $@ $(VENV)/.linked

$(VENV)/.llama: constraints.txt | $(BIN)/python
	@echo "Getting llama-cpp-python. The first time, it compiles for about eight minutes."
	$(PIP) wheel --constraint constraints.txt --no-deps --find-links "$(WHEELS)" --wheel-dir "$(WHEELS)" llama-cpp-python
	$(PIP) install --constraint constraints.txt --find-links "$(WHEELS)" llama-cpp-python
	@touch $@
