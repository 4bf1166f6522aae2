PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test lint

install: .venv/installed

# torch goes first and alone, so that pip takes the build this machine's index prefers.
.venv/installed: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

run: install
	$(BIN)/real-hpc run $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

# mypy and import-linter ignore package_dir, so they read a copy in the installed shape.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -r real_hpc setup.cfg build/lint/
	cp -r conf jobs launchers sbatch_templates build/lint/real_hpc/
	cd build/lint && ../../$(BIN)/mypy --cache-dir ../../.mypy_cache -p real_hpc
	cd build/lint && ../../$(BIN)/lint-imports --no-cache
