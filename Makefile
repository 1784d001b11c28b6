PYTHON ?= python3
BIN := .venv/bin
# Tests start many processes, and each would otherwise compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest versions benchmark fuzz soak gpu format schema clean

demo: .venv/installed
	$(BIN)/prefetch demo

test: .venv/installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# The tests on another Python, less those that need a framework. With OLDEST=1, every dependency is
# the oldest that setup.cfg allows: make versions PYTHON=python3.10 OLDEST=1
OTHER ?= build/versions
versions:
	$(PYTHON) -m venv --clear $(OTHER)
	sed -nE '$(if $(OLDEST),s/^ +([a-z0-9_-]+)(\[.*\])?>=/\1==/p)' setup.cfg > $(OTHER)/pins.txt
	$(OTHER)/bin/pip install --quiet --editable '.[test]' --constraint $(OTHER)/pins.txt
	$(OTHER)/bin/pytest --ignore tests/test_frameworks.py --ignore tests/test_examples.py

# Rewrites the first two tables of docs/performance.md, and their charts.
benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/compare.py $(DATA) $(PEERS) --publish
	$(BIN)/python benchmarks/wide.py $(DATA) $(PEERS) --publish

# The long forms of two tests. See docs/reliability.md.
INPUTS ?= 100000
fuzz: .venv/installed-dev
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$$(mktemp -d) $(BIN)/python -m tests.reliability.fuzz $(INPUTS) $(TARGETS)

LAYERS ?= 10000
MINUTES ?= 20
soak: .venv/installed-dev
	$(BIN)/python -m tests.reliability.soak $(LAYERS) $(MINUTES)

# On a machine with a GPU: make gpu DATA=folder [CUDA=13]. See docs/gpu.md.
CUDA ?= 12
gpu: .venv/installed-dev
	$(BIN)/pip install --quiet --editable '.[cuda$(CUDA)]' torch torchvision 'jax[cuda$(CUDA)]'
	REQUIRE_GPU=1 XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/pytest tests/gpu
	$(if $(DATA),$(BIN)/python benchmarks/gpu.py $(DATA))

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix --output-format concise .

schema: .venv/installed-dev
	$(BIN)/python -m grpc_tools.protoc -Iproto --descriptor_set_out=prefetch/proto/schema.binpb prefetch.proto

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
