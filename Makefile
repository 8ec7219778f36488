# Each target sets up what it needs in .venv, and rebuilds the kernels when their sources change.
PYTHON ?= python3
VENV ?= .venv
DIST ?= dist
BIN := $(VENV)/bin

# Compiling JAX's Python takes seconds, and the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE
# gpu-check uses the host's own environment, whose compiled Python a prefix would hide.
ifeq ($(filter gpu-check,$(MAKECMDGOALS)),)
export PYTHONPYCACHEPREFIX ?= $(abspath build/pycache)
endif

# The extra that installs JAX for this machine's GPU, if it has one that the kernels run on.
GPU := $(shell $(PYTHON) build_support/gpus.py)

# The suite needs nvcc 13 and the kernels for an H100, whatever the machine. JAX for CUDA 12 would
# take that compiler's parts for its own, so beside a GPU the suite gets an environment to itself.
SUITE := $(VENV)$(if $(GPU),/suite)
SUITE_BIN := $(SUITE)/bin
DEMO := $(VENV)/.demo$(GPU:%=-%)
# Once the suite has this environment, its installation serves the demo too, and is incremental.
INSTALLED := $(if $(wildcard $(VENV)/.tools),$(if $(GPU),$(DEMO),$(SUITE)/.test),$(DEMO))

sources = $(shell find $(1) -name '*.h' -o -name '*.cc' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
NATIVE := $(call sources,common cpu cuda)
OPERANDS := $(wildcard jax_attn/_kernels/*/operands.py)
BUILD_FILES := pyproject.toml CMakeLists.txt $(wildcard */CMakeLists.txt */*.cmake build_support/*.py)
PIP := python -m pip --quiet --disable-pip-version-check
extra = $$($(PYTHON) -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$(1)"])')

PYTEST := $(SUITE_BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo wheel test test-quick test-gpu test-newest test-slow test-upstream notebooks lint format docs bench cuda-report gpu-check clean

demo: $(INSTALLED)
	$(BIN)/python -m jax_attn demo $(ARGS)

# For the version of $(PYTHON), with the CPU kernels and those for every GPU. It needs no GPU.
wheel: build/wheel/.tools
	build/wheel/tools/bin/python build_support/manylinux.py "$$(command -v $(PYTHON))" "$(DIST)"

# With ARGS, which are pytest's, it runs that part of the suite alone.
test: $(if $(ARGS),,$(if $(GPU),test-gpu)) $(SUITE)/.h100-compiler $(SUITE)/.test
	$(PYTEST) $(ARGS)

# After an edit to Python or to a CPU kernel.
test-quick: $(SUITE)/.test
	$(PYTEST) -m "quick and not slow" -k "not xla and not cuda" $(ARGS)

test-gpu: $(INSTALLED)
	$(BIN)/$(PIP) install $(call extra,gpu-tests)
	$(BIN)/python -m tools.gpu_check --installed --minutes 120 wgmma doctor kernels wgmma-kernels small-windows tangents suite sweep models

# A wheel built with the oldest jaxlib, on the newest jax and flax.
test-newest:
	.ci/newest $(ARGS)

# Sanitizers, other processors, installations and huge arrays. .ci/slow installs their tools.
test-slow: $(SUITE)/.whole
	$(SUITE_BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m slow $(ARGS)

# Compares the models with transformers' own, on real weights that it downloads.
test-upstream: $(SUITE)/.upstream
	$(SUITE_BIN)/python -m pytest -m upstream tests/models tests/ops $(ARGS)

# Runs them at full size, and stores their outputs.
notebooks: $(SUITE)/.test
	$(SUITE_BIN)/python -m tests.support.notebooks $(ARGS)

lint: $(SUITE)/.tools
	$(SUITE_BIN)/ruff check .
	$(SUITE_BIN)/ruff format --check .
	$(SUITE_BIN)/mypy
	$(SUITE_BIN)/lint-imports --no-cache
	$(SUITE_BIN)/python -m tools.operands --check
	@$(SUITE_BIN)/clang-format --dry-run --Werror $(NATIVE) $(call sources,tests tools)

format: $(SUITE)/.tools
	$(SUITE_BIN)/ruff check --select I --fix .
	$(SUITE_BIN)/ruff format .
	@$(SUITE_BIN)/clang-format -i $(NATIVE) $(call sources,tests tools)

docs: $(SUITE)/.tools
	$(SUITE_BIN)/mkdocs build --strict

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

cuda-report: $(SUITE)/.whole
	$(SUITE_BIN)/python -m tools.cuda_report

# For a GPU host that has the dependencies already. It uses $(PYTHON) itself, and no network.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(if $(REPORT),--report "$(REPORT)") $(if $(WHEEL),--wheel "$(WHEEL)") $(ARGS) $(STAGES)

clean:
	rm -rf $(VENV) build

$(sort $(BIN)/pip $(SUITE_BIN)/pip) build/wheel/tools/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jax_attn needs Python 3.11 or newer: run make PYTHON=<such a python>")'
	$(PYTHON) -m venv $(@:%/bin/pip=%)

$(DEMO): $(NATIVE) $(BUILD_FILES) | $(BIN)/pip
ifeq ($(GPU),)
	@echo "Installing dependencies and compiling the CPU kernels. This takes a minute or two."
	JAX_ATTN_CUDA=$${JAX_ATTN_CUDA:-off} $(BIN)/$(PIP) install --editable ".[demo]"
else
	@echo "Installing JAX for $(GPU:cuda%=CUDA %) and compiling the kernels for this machine's GPU. This takes a few minutes."
	@$(BIN)/$(PIP) --quiet uninstall --yes $(foreach other,$(filter-out $(GPU),cuda12 cuda13),jax-$(other)-plugin jax-$(other)-pjrt)
	JAX_ATTN_CUDA=on $(BIN)/$(PIP) install --editable ".[demo,$(GPU)]"
endif
	@rm -f $(VENV)/.tools $(VENV)/.test $(VENV)/.whole $(VENV)/.demo*
	@touch $@

build/wheel/.tools: pyproject.toml | build/wheel/tools/bin/pip
	build/wheel/tools/bin/$(PIP) install $(call extra,wheel)
	@touch $@

# All that development needs, with the package's Python alone.
$(SUITE)/.tools: pyproject.toml | $(SUITE_BIN)/pip
	@echo "Installing dependencies. This takes a minute."
	$(SUITE_BIN)/$(PIP) install scikit-build-core
	JAX_ATTN_NATIVE=off JAX_ATTN_CUDA=off $(SUITE_BIN)/$(PIP) install --no-compile --no-build-isolation --editable ".[test,lint,docs]"
	@rm -f $(SUITE)/.demo*
	@touch $@

# The build keeps its folder and uses the environment's own packages, so it compiles only what has
# changed. Register counts depend on the compiler's version, so that is the `nvcc` extra's.
# `.test` has some CUDA kernels only as drafts (cuda/CMakeLists.txt), and `.whole` has them all.
$(SUITE)/.test $(SUITE)/.whole: $(SUITE)/.tools $(NATIVE) $(OPERANDS) $(BUILD_FILES)
	@echo "Compiling the CPU and CUDA kernels. The first time, this takes a few minutes."
	$(SUITE_BIN)/python -m tools.operands
	@rm -f $(SUITE)/.whole
	@touch $@.started
	PATH="$(abspath $(SUITE_BIN)):$$PATH" CUDACXX=$$(realpath $(SUITE)/lib/*/site-packages/nvidia/cu13/bin/nvcc) JAX_ATTN_CUDA=on JAX_ATTN_CUDA_ARCHS=90 \
	$(SUITE_BIN)/$(PIP) install --no-compile --no-deps --no-build-isolation --editable . \
		--config-settings build-dir=$(SUITE)/native --config-settings cmake.define.JAX_ATTN_TEST_WIDE=ON \
		--config-settings cmake.define.JAX_ATTN_REFUSE_NOTES=ON \
		--config-settings cmake.define.JAX_ATTN_DRAFT_CUDA=$(if $(filter %.test,$@),ON,OFF)
	@touch -r $@.started $(SUITE)/.test
	@mv $@.started $@

# XLA's GPU compiler, at jax's own version. It lies apart, or JAX would complain of its missing
# libraries in every process.
$(SUITE)/.h100-compiler: pyproject.toml | $(SUITE)/.tools
	version=$$($(SUITE_BIN)/python -c 'from importlib.metadata import version; print(version("jaxlib"))'); \
	$(SUITE_BIN)/$(PIP) install --no-deps --upgrade --target $(SUITE)/h100-compiler jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version
	@touch $@

$(SUITE)/.upstream: $(SUITE)/.test
	$(SUITE_BIN)/$(PIP) install $(call extra,upstream)
	@touch $@
