PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CPU := backends/moe_backends/cpu
KERNELS := $(wildcard $(CPU)/csrc/*.* $(CPU)/csrc/*/*)
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: train test test-all lint docs test-asan test-arm

# For example: make train ARGS="data.path=book.txt trainer.max_steps=3000"
train: $(VENV)/installed
	$(BIN)/moe-train $(ARGS)

test: $(VENV)/installed-for-tests
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/installed-for-tests
	$(PYTEST) $(ARGS)

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) backends/moe_backends/xpu/*.cpp \
		tests/backends/native/*.h tests/backends/native/*.cpp

docs: $(VENV)/installed-for-tests
	$(BIN)/mkdocs build

# The conformance suite under GCC's AddressSanitizer, with AMX's tiles emulated.
test-asan: $(VENV)/installed-for-tests
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -m pytest -q --capture=sys \
		-o timeout_func_only=true -p tests.backends.native.sanitized tests/backends \
		-k "cpu- and not 1-thread"

# The conformance suite on the Arm kernels. It needs aarch64-linux-gnu-g++ and qemu-aarch64.
test-arm: $(VENV)/installed-for-tests
	$(BIN)/python -m pytest -q -p tests.backends.native.on_arm tests/backends/test_conformance.py \
		-o timeout_func_only=true -k "cpu-portable and 2-threads and not long"

$(VENV)/installed: pyproject.toml setup.py constraints.txt $(CPU)/instruction_sets.py $(KERNELS)
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable .
	touch $@

$(VENV)/installed-for-tests: $(VENV)/installed
	$(PIP) --editable '.[test,lint,docs]'
	-$(BIN)/moe setup fairseq
	touch $@
