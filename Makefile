# Each target sets up what it needs in .venv, and needs only Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

# Installs leave bytecode to the first import, which must be able to keep it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-windows test-arm lint docs bench gpu

demo: .venv/has-demo
	$(BIN)/python -m undertow.demo

test: .venv/has-test
	$(BIN)/pytest -q -n auto

# These run the core tests under Wine and under qemu-user.
test-windows test-arm: test-%:
	tests/emulation/$*

lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-docs
	$(BIN)/mkdocs build --quiet

# The peers get an environment of their own. Dr.Jit needs a system libLLVM, such as Debian's libllvm15.
DRJIT_LIBLLVM_PATH ?= $(firstword $(wildcard /usr/lib/*/libLLVM-15.so*))
bench: .venv-bench/has-bench
	DRJIT_LIBLLVM_PATH=$(DRJIT_LIBLLVM_PATH) .venv-bench/bin/python -m benchmarks $(ONLY)

# This runs the GPU's tests and then its benchmarks. The first line fails early if there is no GPU.
gpu:
	nvidia-smi --list-gpus
	$(MAKE) .venv-bench/has-gpu
	.venv-bench/bin/python -c "import undertow; undertow.empty(1, device='cuda')"
	.venv-bench/bin/pytest -q -n 8 tests/gpu
	.venv-bench/bin/python -m benchmarks.gpu --sizes full large

.venv-bench/has-bench: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable ".[bench]"
	touch $@

.venv-bench/has-gpu: .venv-bench/has-bench
	.venv-bench/bin/python -m pip install --quiet --editable ".[cuda,test]" cupy-cuda13x "jax[cuda13]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
