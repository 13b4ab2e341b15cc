PYTHON ?= python3
BIN := .venv/bin
# A Ray worker may take two threads. On busy cores they would spend most of their time spinning.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2
INSTALLED := .venv/installed

.PHONY: demo test test-all test-torchvision fast gpu-check lint install tools

demo: $(INSTALLED)
	$(BIN)/raytune-llm demo

# The tests start hundreds of processes. Where Python may not cache, each would compile the package.
test: lint
	$(BIN)/python -m compileall -q raytune_llm
	$(PYTEST) -m "not exhaustive" --quick-starts

# With the full matrices of stages, models and settings. Each process starts as a user's does.
test-all: lint
	$(BIN)/python -m compileall -q raytune_llm
	$(PYTEST)

# Llama 4's processor needs torchvision, and the other tests show that the rest do without it.
# conda-forge's build runs on a CPU-only torch, given its own C++ library.
TORCHVISION := $(CURDIR)/.venv/tools/torchvision
test-torchvision: $(INSTALLED)
	test -d $(TORCHVISION) || micromamba create --quiet --yes --no-deps --prefix $(TORCHVISION) --channel conda-forge "torchvision=0.28=cpu_py311*" libstdcxx libgcc
	LD_PRELOAD=$(TORCHVISION)/lib/libstdc++.so.6 PYTHONPATH=$(TORCHVISION)/lib/python3.11/site-packages $(PYTEST) -k llama4 -m "not exhaustive"

# Without Ray or DeepSpeed.
fast: lint
	$(PYTEST) -m "not slow and not exhaustive"

# It installs nothing, since the host may be offline. See `make gpu-check ARGS=--help`.
gpu-check:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m tests.gpu $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,openenv]"
	touch $@

# An S3 server and llama.cpp. The tests that need them skip without them.
tools: $(INSTALLED)
	test -x .venv/tools/bin/weed || micromamba create --quiet --yes --prefix $(CURDIR)/.venv/tools --channel conda-forge seaweedfs
	test -x .venv/tools/llama.cpp/bin/llama-server || micromamba create --quiet --yes --prefix $(CURDIR)/.venv/tools/llama.cpp --channel conda-forge "llama.cpp=*=cpu*"
