PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test goldens pins schemas pictures calibration accuracy bench replay oracles gpu-check

demo: .venv/base
	@$(BIN)/met check examples/deploy/chat.yaml || test $$? = 1
	@$(BIN)/met search Qwen/Qwen3-8B --traffic examples/traffic.csv --rate 36 --percentile 95 --ttft-ms 800 --tpot-ms 50 --price H100=2.5 --price L40S=0.9

test: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto

goldens: .venv/dev
	$(BIN)/met circuit matrix
	$(BIN)/pytest -q --snapshot-update -m snapshot

pins schemas pictures bench: .venv/dev
	$(BIN)/python -m tools.$@ $(ONLY)

# One thread, so that sums are taken in one order and a refit gives the same bytes.
calibration accuracy: .venv/dev
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tools.$@ $(ONLY)

# ONLY takes case names and flags, as in `make replay BASE=main ONLY="plan --diff"`.
replay: .venv/dev
	$(BIN)/python -m tools.replay $(if $(BASE),--base $(BASE)) $(ONLY)

oracles: .venv/dev
	$(BIN)/python -m tools.oracles.parser_check 0.24.0 0.35.0
	MET_ORACLE_PYTHON=$${MET_ORACLE_PYTHON:-.cache/oracle-venv/bin/python} $(BIN)/pytest -q tests/commands/test_launch_lines.py
	$(BIN)/python -m tools.oracles.logits
	$(BIN)/python -m tools.oracles.scheduler
	PYTHONPATH=$$(echo .venv-transformers/lib/*/site-packages) $(BIN)/pytest -q tests/checkpoint/test_oracle.py

# A GPU machine may have no network, so this installs nothing.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m tools.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@$(BIN)/python -m compileall -q met
	@touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/base
