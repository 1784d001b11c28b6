PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test format schema clean

demo: .venv/installed
	$(BIN)/prefetch demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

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
