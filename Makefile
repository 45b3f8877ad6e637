PYTHON ?= python3
BIN := .venv/bin

# Without cached bytecode, each process that the tests start would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test gpu lint

# LipFed in Flower's simulation on Ray. Pass settings as in: make run ARGS="--method fedavg"
run: .venv/.installed
	@$(BIN)/lipfed run --engine ray $(ARGS)

# Three workers suit two cores, since the tests of Flower and Ray often wait.
test: .venv/.installed-dev
	$(BIN)/pytest -n 3 --dist load --maxschedchunk 1 $(ARGS)

# The GPU tests and the GPU benchmark. They take at most eight minutes, once all is installed.
gpu: .venv/.installed-dev
	$(BIN)/python -m experiments.benchmarks.gpu $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(PIP_FLAGS) -e '.[dev]'
	@touch $@ .venv/.installed
