PYTHON ?= python3
BIN := .venv/bin
UV := .tools/uv/bin/uv

.PHONY: install lint protos pins

install: .venv/installed

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

.venv/installed: requirements.txt pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --quiet --python .venv -r requirements.txt --editable .
	touch $@

pins: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--no-header --no-annotate pyproject.toml -o requirements.txt

protos: install
	scripts/generate-protos

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
