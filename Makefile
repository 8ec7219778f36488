# Each target sets up what it needs in .venv, and rebuilds the kernels when their sources change.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find common cpu -name '*.h' -o -name '*.cc')
BUILD_FILES := pyproject.toml CMakeLists.txt common/CMakeLists.txt cpu/CMakeLists.txt
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint format bench clean

demo: $(VENV)/.demo
	$(BIN)/python -m jax_attn demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.test
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)

bench: $(VENV)/.demo
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jax_attn needs Python 3.11 or newer: run make PYTHON=<such a python>")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(NATIVE) $(BUILD_FILES) | $(BIN)/pip
	@echo "Installing dependencies and compiling the kernels. This takes a minute or two."
	$(INSTALL) --editable ".[demo]"
	@rm -f $(VENV)/.test
	@touch $@

# A superset of the demo's installation.
$(VENV)/.test: $(NATIVE) $(BUILD_FILES) | $(BIN)/pip
	@echo "Installing dependencies and compiling the kernels. This takes a minute or two."
	$(INSTALL) --editable ".[test,lint]" --config-settings cmake.define.JAX_ATTN_TEST_WIDE=ON
	@touch $@ $(VENV)/.demo
