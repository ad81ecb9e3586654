PYTHON ?= python3
BIN := .venv/bin
# Twice the cores, as many tests mostly wait.
JOBS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) \* 2)

.PHONY: demo test lint bench acceptance systemd man

demo: .venv/installed
	$(BIN)/cyberine demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses=$(JOBS) --dist=worksteal $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: .venv/installed-dev
	cd benchmarks && npm install --silent --no-package-lock --no-audit --no-fund
	$(BIN)/python -m compileall -q cyberined
	$(BIN)/python -m benchmarks $(ARGS)

acceptance: .venv/installed-dev
	$(BIN)/python -m benchmarks.acceptance $(ARGS)

systemd: .venv/installed-dev
	$(BIN)/pytest tests/systemd/units.py $(ARGS)

man: .venv/installed
	$(BIN)/python contrib/man/generate.py > contrib/man/git-cyberine.1

# A virtualenv that exists is not made again: another Python would mix its libraries into it.
.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
