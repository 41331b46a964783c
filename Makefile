PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# uv installs no bytecode, so with this set each of the tests' many processes would compile every library again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint lock generated

demo: $(READY)
	$(BIN)/epp demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

generated: $(READY)
	$(BIN)/epp check --schema > docs/configuration.schema.json
	$(BIN)/python deploy/chart_schema.py
	$(BIN)/python -m grpc_tools.protoc -Iepp/dataplane/extproc=proto --python_out=. --pyi_out=. proto/ext_proc.proto

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.14.0

$(READY): pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --requirement requirements.lock --editable .
	touch $@
