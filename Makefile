PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := $(wildcard backends/moe_backends/cpu/csrc/*)
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
USABLE_VARIANTS = $(shell $(BIN)/python -c 'from moe_backends.cpu import library; \
	print(*(v for v in library.VARIANTS if not library.why_unusable(v)))')

.PHONY: train test lint docs test-asan

# For example: make train ARGS="data.path=book.txt trainer.max_steps=3000"
train: $(VENV)/installed
	$(BIN)/moe-train $(ARGS)

test: $(VENV)/installed-for-tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) backends/moe_backends/xpu/*.cpp

docs: $(VENV)/installed-for-tests
	$(BIN)/mkdocs build

# The conformance suite on a copy of the kernels that is built with GCC's AddressSanitizer.
test-asan: $(VENV)/installed-for-tests
	rm -rf build/asan
	CC=gcc CXX=g++ MOE_ASAN="$(USABLE_VARIANTS)" LDFLAGS=-fsanitize=address \
		$(BIN)/python setup.py --quiet build --build-lib build/asan/lib --build-temp build/asan/temp
	nm -D build/asan/lib/moe_backends/cpu/_kernels_portable* | grep -q __asan_report
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=build/asan/lib $(BIN)/pytest -q --capture=sys \
		tests/backends -k cpu-

$(VENV)/installed: pyproject.toml setup.py constraints.txt $(KERNELS)
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable .
	touch $@

$(VENV)/installed-for-tests: $(VENV)/installed
	$(PIP) --editable '.[test,lint,docs]'
	-$(BIN)/moe setup fairseq
	touch $@
