PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The CUDA build of JAX is several gigabytes, so only a machine with an NVIDIA GPU gets it.
EXTRAS := dev$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda12)

.PHONY: run test test-peers lint install

run: install
	$(BIN)/exgrad train --epochs=6 --out=runs/digits
	$(BIN)/exgrad evaluate runs/digits --test-size=20

test: install
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

# The comparisons with PyTorch and pyautoattack.
test-peers: $(VENV)/.peers
	$(BIN)/pytest --numprocesses=auto --maxprocesses=2 --dist=loadfile tests/peers

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

$(VENV)/.peers: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[peers]"
	touch $@
