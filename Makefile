PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# The CUDA build of JAX is several gigabytes, so only a machine with an NVIDIA GPU gets it. CUDA 13 needs a driver of
# version 580 and a GPU of compute capability 7.5.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, 'NR == 1 && NF == 2 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? ",cuda13" : ",cuda12") }')
EXTRAS ?= dev$(CUDA)
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: run test test-slow test-peers check-device lint install peers

run: install
	$(BIN)/exgrad train --epochs=6 --out=runs/digits
	$(BIN)/exgrad evaluate runs/digits --test-size=20

test: install
	$(PYTEST) -m "not slow"

# Whole runs that are evaluated, killed, resumed and spread over processes, and the guides in docs/.
test-slow: install
	$(PYTEST) -m slow

# The comparisons with PyTorch and pyautoattack.
test-peers: peers
	$(PYTEST) tests/peers

check-device: install
	$(BIN)/python -m tests.device.report

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: $(VENV)/.installed

peers: $(VENV)/peers/.installed

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

# PyTorch's cuDNN would overwrite JAX's if they shared a folder.
$(VENV)/peers/.installed: experiments/benchmarking/requirements.txt | $(VENV)/.installed
	$(BIN)/pip install --quiet --upgrade --target $(@D) --requirement $<
	touch $@
