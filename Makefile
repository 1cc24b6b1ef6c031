# The first of these interpreters that runs. The tests of ONNX Runtime need the version in .python-version.
PYTHON_NAMES = python$(shell cat .python-version) python3.15 python3
PYTHON ?= $(firstword $(foreach name,$(PYTHON_NAMES),$(shell $(name) -c '' 2>/dev/null && echo $(name))) python)
BIN = .venv/bin

.PHONY: demo test test-all test-install test-notebook lint

demo: .venv/.installed-base
	$(BIN)/python train.py
	$(BIN)/python test.py
	$(BIN)/python detect.py

# The tests use small tensors, for which processes are faster than threads.
test: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

# Adds the largest networks of the Darknet family, test-install and test-notebook.
test-all: .venv/.installed
	$(BIN)/python -m pytest -m ""

# The wheel, and the inference-only install without torch.
test-install: .venv/.installed
	$(BIN)/python -m pytest -m "" tests/cli/test_install.py

test-notebook: .venv/.installed
	$(BIN)/python -m pytest -m "" tests/examples/test_notebook.py

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed-base: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed: .venv/.installed-base
	$(BIN)/python -m pip install -e ".[test,lint]"
	touch $@
