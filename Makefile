PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard kvchat/backends/native/csrc/*)

.PHONY: chat test quick lint install gpu-check bench

chat: install
	@$(BIN)/kvchat chat $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

quick: .venv/.test
	$(BIN)/pytest -m "not slow" $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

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
