# Each target sets up what it needs in .venv, and rebuilds the kernels when their sources change.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
sources = $(shell find $(1) -name '*.h' -o -name '*.cc' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
NATIVE := $(call sources,common cpu cuda)
BUILD_FILES := pyproject.toml CMakeLists.txt $(wildcard */CMakeLists.txt */*.cmake build_support/*.py)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
extra = $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$(1)"])')

.PHONY: demo test test-newest test-slow test-upstream notebooks lint format bench cuda-report gpu-check clean

demo: $(VENV)/.demo
	$(BIN)/python -m jax_attn demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

# A wheel built with the oldest jaxlib, on the newest jax and flax.
test-newest:
	.ci/newest $(ARGS)

# Sanitizers, other processors, installations and huge arrays. .ci/slow installs their tools.
test-slow: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m slow $(ARGS)

# Compares the models with transformers' own, on real weights that it downloads.
test-upstream: $(VENV)/.upstream
	$(BIN)/python -m pytest -m upstream tests/models $(ARGS)

# Runs them at full size, and stores their outputs.
notebooks: $(VENV)/.test
	$(BIN)/python -m tests.support.notebooks $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(call sources,tests)

format: $(VENV)/.test
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE) $(call sources,tests)

bench: $(VENV)/.demo
	$(BIN)/python -m benchmarks $(ARGS)

cuda-report: $(VENV)/.test
	$(BIN)/python -m tests.cuda.report

# For a GPU host that has the dependencies already. It uses $(PYTHON) itself, and no network.
gpu-check:
	$(PYTHON) -m tests.cuda.gpu_check $(STAGES)

clean:
	rm -rf $(VENV) build

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jax_attn needs Python 3.11 or newer: run make PYTHON=<such a python>")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(NATIVE) $(BUILD_FILES) | $(BIN)/pip
	@echo "Installing dependencies and compiling the kernels. This takes a minute or two."
	nvidia-smi --list-gpus >/dev/null 2>&1 || export JAX_ATTN_CUDA=$${JAX_ATTN_CUDA:-off}; \
	$(INSTALL) --editable ".[demo]"
	@rm -f $(VENV)/.test
	@touch $@

# A superset of the demo's installation. Register counts depend on the compiler's version, so the
# tests use the one that the `nvcc` extra names, which has to be there before the build.
$(VENV)/.test: $(NATIVE) $(BUILD_FILES) | $(BIN)/pip
	@echo "Installing dependencies and compiling the CPU and CUDA kernels. This takes a few minutes."
	$(INSTALL) $(call extra,nvcc)
	CUDACXX=$$(realpath $(VENV)/lib/*/site-packages/nvidia/cu13/bin/nvcc) JAX_ATTN_CUDA=on JAX_ATTN_CUDA_ARCHS=90 \
	$(INSTALL) --editable ".[test,lint]" --config-settings cmake.define.JAX_ATTN_TEST_WIDE=ON
	@touch $@ $(VENV)/.demo

$(VENV)/.upstream: $(VENV)/.test
	$(INSTALL) $(call extra,upstream)
	@touch $@
