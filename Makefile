PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# DALI's extra follows the CUDA of the torch that is installed; on a CPU build either would do.
CUDA_EXTRA = $$($(BIN)/python -c 'from torch.version import cuda; print("cuda" + (cuda or "13").split(".")[0])')

.PHONY: install demo test lint types

install: .venv/base

demo: .venv/base
	$(BIN)/patchmill demo

test: .venv/test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/lint types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# The four folders are one package only once installed, so mypy reads a copy laid out that way.
types: .venv/lint
	tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && mkdir "$$tree/patchmill" && \
	cp -r ingest pipeline train tools "$$tree/patchmill" && MYPYPATH="$$tree" $(BIN)/mypy -p patchmill

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Patchmill into .venv"
	$(INSTALL) ".[export]"
ifeq ($(shell uname -s),Linux)
	extra=$(CUDA_EXTRA) && $(INSTALL) ".[$$extra]"
endif
	@touch $@

.venv/test .venv/lint: .venv/%: .venv/base
	$(INSTALL) ".[$*]"
	@touch $@
