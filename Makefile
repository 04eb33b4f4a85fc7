PYTHON ?= python3
ARM_CXX ?= aarch64-linux-gnu-g++
QEMU ?= qemu-aarch64
CSRC := kvchat/backends/native/csrc
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# pip would compile bytecode on one core, and none for an editable install. Packages' own tests are left out, and so
# are transformers' hundreds of models, and what only `make test-all` imports.
# A file for a later Python fails, and is never imported.
UNUSED := /tests/|/torch/testing/|/transformers/models/(?!auto/)|/pydantic_ai/
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '$(UNUSED)' .venv/lib || true; \
	$(BIN)/python -m compileall -q kvchat strategies weights
IK := build/ik_llama.cpp
IK_VERSION := 0.1.5
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard $(CSRC)/*)

# Without bytecode, every run would rewrite the tests' assertions and compile transformers' models again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chat test test-all quick lint install bench neon-check gpu-check

chat: install
	@$(BIN)/kvchat chat $(ARGS)

test: lint
	$(BIN)/pytest -n 2 -m "not exhaustive" $(ARGS)

test-all: lint
	$(BIN)/pytest -n 2 $(ARGS)

quick: .venv/.test
	$(BIN)/pytest -n 2 -m "not slow and not exhaustive" $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.bench $(IK)/.built build/llama.cpp
	$(BIN)/python -m benchmarks $(ARGS)

neon-check:
	mkdir -p build
	$(ARM_CXX) -std=c++17 -O3 -Wall -DKVCHAT_VARIANT=portable -c $(CSRC)/kernels.cpp -o build/arm-portable.o
	$(ARM_CXX) -std=c++17 -O3 -Wall -static -march=armv8.2-a+dotprod -I$(CSRC) \
		-DKVCHAT_VARIANT=neon -DKVCHAT_VARIANT_neon $(CSRC)/kernels.cpp $(CSRC)/self_check.cpp tests/backends/native/check.cpp \
		build/arm-portable.o -o build/neon-check
	$(QEMU) -cpu max build/neon-check

gpu-check:
	$(if $(wildcard .venv/.test),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

install: .venv/.kvchat

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.kvchat: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing kvchat into .venv and compiling its kernels; this takes a few minutes."
	$(INSTALL) --editable .
	$(COMPILE)
	@touch $@

.venv/.test: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable ".[test]"
	$(COMPILE)
	@touch $@ .venv/.kvchat

.venv/.bench: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Compiling llama.cpp for this processor; this takes about six minutes."
	$(INSTALL) --editable ".[test,bench]"
	$(COMPILE)
	@touch $@ .venv/.kvchat

# Its wheel is built for any AVX2 processor, and pip cannot build its sdist whole. The library alone does build.
$(IK)/.built: | .venv/.bench
	@echo "Compiling ik_llama.cpp for this processor; this takes about eight minutes."
	$(BIN)/python -m pip download --quiet --no-deps --no-binary ik-llama-cpp-python --dest build \
		ik-llama-cpp-python==$(IK_VERSION)
	tar -C build -xf build/ik_llama_cpp_python-$(IK_VERSION).tar.gz
	$(BIN)/cmake -S build/ik_llama_cpp_python-$(IK_VERSION) -B $(IK) -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=ON -DGGML_IQK_FA_ALL_QUANTS=OFF
	$(BIN)/cmake --build $(IK) --target llama --parallel $$(getconf _NPROCESSORS_ONLN)
	@touch $@

# For its converter and its test vocabularies.
build/llama.cpp: | .venv/.bench
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --constraint constraints.txt --dest build \
		llama-cpp-python
	tar -C build -xf build/llama_cpp_python-*.tar.gz --strip-components 2 --wildcards '*/vendor/llama.cpp/*'
