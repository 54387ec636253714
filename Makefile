PYTHON ?= python3
VENV ?= .venv

PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
CONSTRAINTS ?= --constraint constraints.txt

export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-all lint bench

demo: $(VENV)/.installed
	$(VENV)/bin/python tutorials/demo.py

test: lint
	ci/test

# An empty expression selects the slow tests too.
test-all: lint $(VENV)/.installed-ray
	ci/test -m ""

lint: $(VENV)/.installed-test
	ci/lint

bench: $(VENV)/.installed-bench
	$(VENV)/bin/python -m benchmarks $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg constraints.txt | $(VENV)/bin/python
	$(PIP) $(CONSTRAINTS) --editable .
	touch $@

# The peers may need other versions than the tests do.
$(VENV)/.installed-bench: CONSTRAINTS :=

# The stem names an extra.
$(VENV)/.installed-%: setup.cfg constraints.txt | $(VENV)/bin/python
	$(PIP) $(CONSTRAINTS) --editable '.[$*]'
	touch $@
