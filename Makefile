PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: environment demo test lint

demo: $(VENV)/.installed
	$(BIN)/python launch.py --config=configs/digits.py

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses=4 --dist=loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Checks the version first, and replaces an environment that an older Python has left behind.
RECENT = -c 'import sys; sys.exit(sys.version_info < (3, 11))'
environment:
	@$(BIN)/python $(RECENT) 2>/dev/null || { \
	  $(PYTHON) $(RECENT) || { echo "Python 3.11 or later is needed. Name one: make PYTHON=python3.12 ..." >&2; exit 1; }; \
	  rm -f $(BIN)/python* && $(PYTHON) -m venv $(VENV); }

$(VENV)/.installed: pyproject.toml | environment
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | environment
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@ $(VENV)/.installed
