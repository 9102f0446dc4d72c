# Needs only Python 3.11 or later. Everything else is installed inside this folder.
PYTHON ?= python3
UV := .tools/uv/bin/uv
BIN := .venv/bin
READY := .venv/.synced
STUBS ?= libs

.PHONY: run demo test lint stubs

run: $(READY)
	$(BIN)/warmline serve $(ARGS)

demo: $(READY)
	$(BIN)/warmline demo $(ARGS)

test: $(READY)
	$(BIN)/pytest -q -n 2 $(ARGS)

lint: $(READY)
	$(UV) lock --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint

stubs:
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -Iprotos --python_out=$(STUBS) \
		--grpc_python_out=$(STUBS) --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) protos/warmline/v1/*.proto

$(READY): pyproject.toml uv.lock | $(UV)
	$(UV) sync --quiet --frozen --all-extras --compile-bytecode --python $(PYTHON)
	touch $@

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv
