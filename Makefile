PYTHON ?= python3
ARM_CXX ?= aarch64-linux-gnu-g++
QEMU ?= qemu-aarch64
CSRC := kvchat/backends/native/csrc
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard $(CSRC)/*)

.PHONY: chat test quick lint install bench neon-check gpu-check

chat: install
	@$(BIN)/kvchat chat $(ARGS)

test: lint
	$(BIN)/pytest -n 2 $(ARGS)

quick: .venv/.test
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

neon-check:
	mkdir -p build
	$(ARM_CXX) -std=c++17 -O3 -Wall -static -march=armv8.2-a+dotprod -DKVCHAT_ISA=neon -I$(CSRC) \
		$(CSRC)/kernels.cpp tests/kernel_check.cpp -o build/neon-check
	$(QEMU) -cpu max build/neon-check

gpu-check:
	$(if $(wildcard .venv/.test),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

install: .venv/.kvchat

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.kvchat: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing kvchat into .venv and compiling its kernels; this takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

.venv/.test: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable ".[test]"
	@touch $@ .venv/.kvchat

.venv/.bench: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Compiling llama.cpp for this processor; this takes about six minutes."
	$(INSTALL) --editable ".[bench]"
	@touch $@ .venv/.kvchat
