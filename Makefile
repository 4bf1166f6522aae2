PYTHON ?= python3
BIN := .venv/bin
TORCH ?= 2.13.0
# One environment per version: .venv-cuda for the default, and .venv-cuda-VERSION for another.
CUDA_VENV := $(patsubst %-2.13.0,%,.venv-cuda-$(TORCH))
# Most tests wait or use one core. The tests of a file stay together, because they share fixtures.
AT_ONCE := -n 3 --dist loadfile
CPU_TESTS := not (cuda or vllm or docs or sites or large)

.PHONY: install run test test-quick test-benchmarks test-docs test-cuda test-vllm test-oldest test-sites test-large lint

install: .venv/installed

# torch goes first and alone, so that pip takes the build this machine's index prefers.
.venv/installed: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

run: install
	$(BIN)/real-hpc run $(ARGS)

# The runs sync thousands of small files. So they go to memory, if it has 4 GiB free and may hold programs.
test test-quick test-docs test-oldest: export PYTEST_DEBUG_TEMPROOT ?= $(shell findmnt --noheadings --bytes --output AVAIL,OPTIONS \
	/dev/shm 2>/dev/null | awk '$$1 > 2^32 && !/noexec/ { print "/dev/shm"; exit }')

test: install
	$(BIN)/python -m compileall -q real_hpc launchers jobs tests/support  # hundreds of processes import them
	$(BIN)/pytest $(AT_ONCE) -m '$(CPU_TESTS)' $(ARGS)

test-quick: install
	$(BIN)/pytest $(AT_ONCE) -m 'not (cuda or vllm or docs or slow or network or slurm or large)' $(ARGS)

test-benchmarks: install
	$(BIN)/pytest -n 2 tests/benchmarks/run_*.py $(ARGS)

test-docs: install
	$(BIN)/python -m compileall -q real_hpc launchers jobs
	tests/vllm/run $(BIN)/pytest -n 2 -m docs tests/docs $(ARGS)

# Three equals signs rule out local versions such as +cpu, which leaves the CUDA build.
$(CUDA_VENV)/installed: setup.cfg
	test -x $(CUDA_VENV)/bin/pip || $(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet 'torch===$(TORCH)' --editable '.[dev]'
	touch $@

test-cuda: export PATH := $(CURDIR)/$(CUDA_VENV)/bin:$(PATH)
test-cuda: export REQUIRE_CUDA := 1
test-cuda: $(CUDA_VENV)/installed
	if ! command -v g++ >/dev/null && [ "$$(id -u)" = 0 ]; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y g++ >/dev/null; \
	fi
	if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then pytest -m cuda $(ARGS); \
	else tests/standin/run pytest -n 2 -m cuda $(ARGS); fi

# vLLM needs another torch than ours. uv installs it, because it is many times faster at these 9 GB.
.venv-vllm/installed: setup.cfg
	test -x .venv-vllm/bin/python || $(PYTHON) -m venv .venv-vllm
	test -x .venv-vllm/bin/uv || .venv-vllm/bin/python -m pip install --quiet uv
	UV_NATIVE_TLS=1 .venv-vllm/bin/uv pip install --quiet --python .venv-vllm/bin/python \
		$$(sed -n 's/^vllm = //p' setup.cfg)
	touch $@

test-vllm:
	tests/vllm/run $(BIN)/pytest -n 2 -m vllm tests/vllm $(ARGS)

# Every dependency at its lower bound, on CPU and CUDA. It takes too long for CI.
# verifiers is left out, because it needs a newer NumPy than our oldest.
.venv-oldest/installed: setup.cfg
	test -x .venv-oldest/bin/pip || $(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable . \
		$$(sed -nE '/^dev =/,/^$$/ { /verifiers/d; s/^ +//p }' setup.cfg) \
		$$(sed -nE '/^install_requires/,/^$$/ s/^ +(.+)>=([0-9.]+).*/\1==\2/p' setup.cfg)
	touch $@

test-oldest: .venv-oldest/installed
	CUDA_VISIBLE_DEVICES= .venv-oldest/bin/pytest $(AT_ONCE) -m '$(CPU_TESTS)' -k 'not verifiers' $(ARGS)
	$(MAKE) test-cuda CUDA_VENV=.venv-oldest

test-large: install
	$(BIN)/pytest -m large $(ARGS)

test-sites: install
	tests/real-parts $(ARGS)

# mypy and import-linter ignore package_dir, so they read a copy in the installed shape.
# Of the tests, the benchmarks use only the stand-in's interface.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -r real_hpc setup.cfg build/lint/
	cp -r conf jobs launchers sbatch_templates build/lint/real_hpc/
	cp -r benchmarks build/lint/
	mkdir build/lint/tests && cp tests/standin/__init__.py build/lint/tests/standin.py
	cd build/lint && ../../$(BIN)/mypy --cache-dir ../../.mypy_cache -p real_hpc -p benchmarks
	cd build/lint && ../../$(BIN)/lint-imports --no-cache
