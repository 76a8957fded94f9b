PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin

.PHONY: install serve test lint gpu-bundle

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

serve: install
	$(BIN)/greenroom serve $(MODEL) $(ARGS)

# Every server that a test starts imports the package. torch's threads would spin against the other tests' processes.
test: install
	$(BIN)/python -m compileall -q greenroom
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

gpu-bundle: install
	$(BIN)/python -m tools.gpu_bundle
