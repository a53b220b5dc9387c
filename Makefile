PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test test-slow test-lowest gpu-report docs results verify site lint tree install

demo: $(READY)
	$(BIN)/plbench run --methods ai,an,apl --settings bdl,partial --proportions 0.1 --out runs

test: $(READY)
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 -m slow

test-lowest: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" .ci/lowest

gpu-report: $(READY)
	$(BIN)/python -m scripts.gpu_report

docs: $(READY)
	$(BIN)/python -m scripts.docs.reference docs
	$(BIN)/python -m scripts.docs.method_sheets docs/methods.md

results: $(READY)
	$(BIN)/python -m scripts.studies.results leaderboards/results

verify: $(READY)
	$(BIN)/plbench verify leaderboards

site: $(READY)
	rm -rf build/site
	$(BIN)/python -m scripts.studies.site leaderboards build/site

lint: $(READY) tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p plbench -p scripts

# mypy and editors cannot follow setuptools' package-dir, so they read links shaped like the installed package.
tree:
	rm -rf .tree
	mkdir -p .tree/plbench
	cd .tree/plbench && ln -s ../../benchmark/* ../../methods ../../datasets ../../leaderboards ../../tools .

install: $(READY)

$(READY): pyproject.toml
	@echo "Installing plbench into $(VENV), which takes a few minutes the first time."
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install -q --disable-pip-version-check -e ".[dev]"
	@touch $@
