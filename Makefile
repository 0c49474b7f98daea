PYTHON ?= python$(shell cat .python-version)
OLDER_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
# The CUDA build of JAX is several gigabytes, so only a machine with an NVIDIA GPU gets it. CUDA 13 needs a driver of
# version 580 and a GPU of compute capability 7.5.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, 'NR == 1 && NF == 2 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? ",cuda13" : ",cuda12") }')
EXTRAS ?= dev$(CUDA)
PYTEST := pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: run test test-slow test-peers test-older check-device lint install peers

run: install
	$(BIN)/exgrad train --epochs=6 --out=runs/digits
	$(BIN)/exgrad evaluate runs/digits --test-size=20

test: install
	$(BIN)/$(PYTEST) -m "not slow"

# Whole runs that are evaluated, killed, resumed and spread over processes, and the guides in docs/.
test-slow: install
	$(BIN)/$(PYTEST) -m slow

# The comparisons with PyTorch and pyautoattack.
test-peers: peers
	$(BIN)/$(PYTEST) tests/peers

# The core on Python 3.12 and jax 0.11, which many GPU images have.
test-older: $(VENV)/older/.installed
	$(<D)/bin/$(PYTEST) -m "not slow" tests/method tests/attacks tests/models tests/backend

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

$(VENV)/older/.installed: requirements.txt
	$(OLDER_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "jax==0.11.*" $$(grep -vE '^(#|\.|jax|nvidia)' $<) hypothesis markdown-it-py pytest-xdist
	touch $@
