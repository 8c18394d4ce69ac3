PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CPP_SOURCES := $(shell find cpp -name '*.cpp' -o -name '*.hpp')

# Without a cache, each of pytest's workers would compile all the tests at every start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install bytecode demo test test-load test-thorough lint format

$(VENV)/tools: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(VENV)/installed: $(VENV)/tools pyproject.toml cpp/CMakeLists.txt $(filter-out cpp/tests/% cpp/fuzz/%,$(CPP_SOURCES))
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

install: $(VENV)/installed

# Tests start hundreds of processes, and each would compile the sources if it may not cache them.
bytecode: install
	$(BIN)/python -m compileall -q client buffer_pod operator

demo: install
	$(BIN)/python examples/apex_cartpole.py

# More workers than cores, since many tests wait for processes and deadlines.
test: bytecode
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist worksteal -m "not load and not thorough"

test-load: bytecode
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m load

test-thorough: bytecode
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal --timeout 0 -m thorough

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES)

format: $(VENV)/tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_SOURCES)

include $(wildcard benchmarks/targets.mk tests/*/targets.mk cpp/targets.mk)
