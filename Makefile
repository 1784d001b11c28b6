PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu format schema clean

demo: .venv/installed
	$(BIN)/prefetch demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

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
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
