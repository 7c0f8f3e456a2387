PYTHON ?= python3
BIN := .venv/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
TESTS ?= not slow
LOWEST ?= .venv/lowest

# `make install TORCH=2.11.0+cu128` chooses another torch than that of constraints.txt, and .venv remembers it.
PINNED := $(shell sed -n 's/^torch==//p' constraints.txt)
CHOSEN := $(or $(shell cat .venv/torch 2>/dev/null),$(PINNED))
TORCH ?= $(CHOSEN)
TORCH_INDEX ?= $(addprefix https://download.pytorch.org/whl/,$(word 2,$(subst +, ,$(TORCH))))
INSTALL := $(BIN)/pip install --quiet --constraint .venv/constraints.txt
# DALI's extra follows the CUDA of the torch that is installed; on a CPU build either would do.
CUDA_EXTRA = $$($(BIN)/python -c 'from torch.version import cuda; print("cuda" + (cuda or "13").split(".")[0])')

.PHONY: install demo pretrained test test-all test-lowest rehearse lint types

install: .venv/base

demo: .venv/base
	$(BIN)/patchmill demo

# Makes the model that ships in the package again, from a folder of photos.
pretrained: .venv/base
	@test -d "$(PHOTOS)" || { echo "give a folder of photos: make pretrained PHOTOS=FOLDER" >&2; exit 2; }
	rm -rf build/pretrained
	$(BIN)/patchmill cut "$(PHOTOS)" --out build/pretrained/corpus
	$(BIN)/patchmill train build/pretrained/corpus --out build/pretrained/pretrained
	$(BIN)/patchmill export build/pretrained/pretrained --out build/pretrained/model.onnx
	mkdir -p features/pretrained
	cp build/pretrained/model.onnx build/pretrained/pretrained/best.pt features/pretrained/

test: .venv/test
	$(PYTEST) -m "$(TESTS)"
	@if $(BIN)/python -c 'import sys, torch; sys.exit(torch.cuda.is_available())'; then $(MAKE) -s rehearse; fi

test-all:
	$(MAKE) test TESTS="slow or not slow"

# The tests with every dependency at its lower bound in pyproject.toml, in an environment of their own.
# The bounds become exact pins first, so that no test tool can raise one unseen.
test-lowest: BIN := $(LOWEST)/bin
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --no-deps pyproject.toml \
		$(addprefix --extra ,cuda13 export photos remote tensorboard tiff) > $(LOWEST)/bounds.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/bounds.txt --editable ".[cuda13,test]"
	$(PYTEST) -m "$(TESTS)"

# The tests that need a GPU, on a simulated one.
rehearse: .venv/test
	PYTHONPATH="$(CURDIR)/tests/simulation" $(PYTEST) -m "gpu and ($(TESTS))"

lint: .venv/lint types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: .venv/lint
	MYPYPATH=.venv/source $(BIN)/mypy -p patchmill

# Two CUDAs' libraries overwrite each other, so another torch gets a fresh environment, once pip is known to find it.
ifneq ($(TORCH),$(CHOSEN))
.PHONY: $(BIN)/pip .venv/base
endif
$(BIN)/pip:
	$(PYTHON) -m venv .venv
ifneq ($(TORCH),$(CHOSEN))
	$(BIN)/pip install --quiet --dry-run --no-deps torch==$(TORCH) $(addprefix --index-url ,$(TORCH_INDEX))
	@echo "Making .venv afresh, for torch $(TORCH)"
	$(PYTHON) -m venv --clear .venv
	echo $(TORCH) > .venv/torch
endif

.venv/base: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Patchmill into .venv"
	sed 's/^torch==.*/torch==$(TORCH)/' constraints.txt > .venv/constraints.txt
ifneq ($(TORCH_INDEX),)
	$(INSTALL) torch --index-url $(TORCH_INDEX)
endif
	$(INSTALL) --editable ".[export,photos]"
# The five folders are one package only through an import hook, which mypy and editors cannot follow.
	mkdir -p .venv/source/patchmill && ln -sf $(addprefix ../../../,ingest features pipeline train tools package/__init__.py) .venv/source/patchmill
ifeq ($(shell uname -s),Linux)
	extra=$(CUDA_EXTRA) && $(INSTALL) --editable ".[$$extra]"
endif
	@touch $@

.venv/test .venv/lint: .venv/%: .venv/base
	$(INSTALL) --editable ".[$*]"
	@touch $@
