# Each target sets up .venv first if need be. PYTHON makes it; TORCH overrides the choice of torch.
# TORCH_BUILD, such as cu126, pypi or cpu, also replaces the torch of a .venv that is already set up.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo test test-full test-gpu lint benchmark
ifdef TORCH_BUILD
.PHONY: .venv/.installed
endif

setup: .venv/.installed

.venv/.installed: setup.py scripts/install.sh
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" bash scripts/install.sh .venv -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/mrc-ds demo

# Three workers keep two cores busy, as a test often waits for its jobs.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile

test-full: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile -m "not gpu"

test-gpu: setup
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('These checks need a GPU.')"
	$(BIN)/pytest -m gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/python -m benchmarks
