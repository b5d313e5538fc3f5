PYTHON ?= python3
UV_VERSION := 0.13.15
MINIO_VERSION := 2025.01.20.14.49.07
AZURITE_VERSION := 3.37.0
BIN := .venv/bin
AZURITE := .tools/azurite/node_modules/.bin/azurite-blob
MINIO := .tools/minio/bin/minio
WITH_RAY := tests/end_to_end tests/test_docs.py
ON_A_DEVICE := tests/test_checkpointer.py tests/test_keras_callback.py tests/test_run.py \
	$(addprefix tests/,saving restoring objects callbacks fit loop updates) --ignore=tests/updates/test_xla_on_gpus.py
# All that is in one process, and one run of each kind with real processes.
CORE_RUNS := tests/end_to_end/test_resume.py tests/end_to_end/test_failures.py tests/end_to_end/test_fit.py tests/end_to_end/test_accelerators.py
# The tests that cover the most for their time.
QUICK := tests/format tests/plan tests/split tests/loop tests/saving/test_unchanged.py tests/restoring/test_restore.py \
	tests/test_checkpointer.py tests/fit/test_fit.py
EXTRAS := --extra gcs --extra azure --extra parquet --extra ray-data --group dev
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode

.PHONY: setup gpt2 setup-versions setup-bench lock demo quick test soak test-cluster test-accelerator test-gpu test-versions lint bench bench-recovery

setup: .venv/.installed $(MINIO) $(AZURITE)

.venv/.installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Shardpoint needs Python 3.11 or newer: make setup PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)
	$(INSTALL) --python .venv --requirements requirements.txt --editable .
	touch $@

# A real S3 server for the tests and benchmarks.
$(MINIO):
	@mkdir -p .tools; \
	conda=$$(command -v micromamba || command -v mamba || command -v conda); \
	if [ -n "$$conda" ]; then \
		"$$conda" create --yes --quiet --prefix $(CURDIR)/.tools/minio --override-channels -c conda-forge minio-server=$(MINIO_VERSION); \
	elif command -v minio >/dev/null; then \
		mkdir -p $(dir $@) && ln -s "$$(command -v minio)" $@; \
	else \
		echo "MinIO was not installed, so the S3 tests will fail. Install micromamba or conda, or put minio on PATH, and run make setup again." >&2; \
	fi

# Microsoft's emulator of Azure Storage.
$(AZURITE):
	@if command -v npm >/dev/null; then \
		mkdir -p .tools/azurite && npm install --silent --no-save --prefix .tools/azurite azurite@$(AZURITE_VERSION); \
	else \
		echo "Azurite was not installed, so the Azure tests will be skipped. Install Node.js, and run make setup again." >&2; \
	fi

# The model of configs/gpt2-lora.yaml, 350 MB from the Hugging Face hub.
gpt2: .tools/distilgpt2/model.safetensors

.tools/distilgpt2/model.safetensors: | .venv/.installed
	$(BIN)/hf download distilbert/distilgpt2 config.json vocab.json merges.txt model.safetensors --local-dir $(dir $@)

setup-bench: .venv-bench/.installed

.venv-bench/.installed: benchmarks/requirements.txt .venv/.installed
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --no-deps $$(grep ^torch== benchmarks/requirements.txt)
	$(INSTALL) --python .venv-bench --no-deps --requirements benchmarks/requirements.txt
	touch $@

lock: .venv/.installed
	$(BIN)/uv pip compile --quiet pyproject.toml $(EXTRAS) --no-header --no-annotate -o requirements.txt
	$(BIN)/uv pip compile --quiet pyproject.toml $(EXTRAS) --no-header --no-annotate --constraints tests/versions/oldest.in -o tests/versions/oldest.txt

demo: .venv/.installed
	$(BIN)/python -m examples.demo

quick: setup lint
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(QUICK)

# The tests that start Ray have deadlines and keep all cores busy, so they run by themselves.
test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(addprefix --ignore=,$(WITH_RAY))
	$(BIN)/python -m pytest $(WITH_RAY)

soak: setup gpt2
	$(BIN)/python -m pytest -m soak --timeout 3600 --numprocesses 2 --dist worksteal $(addprefix --ignore=,$(WITH_RAY))
	$(BIN)/python -m pytest -m soak --timeout 3600 -s $(WITH_RAY)

# It makes hosts out of Linux's namespaces, and so needs root and iproute2.
test-cluster: setup
	unshare --net --pid --fork --mount-proc --kill-child sh -c '$(BIN)/python -m pytest -m cluster tests/cluster $(ARGS); exit $$?'

# XLA_CPU stands in for an accelerator: it holds the variables, and runs each op that names no device.
test-accelerator: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --device device:XLA_CPU:0 $(ON_A_DEVICE) $(ARGS)

test-gpu: setup
	@if [ "$$(nvidia-smi --list-gpus 2>/dev/null | wc -l)" -lt 2 ]; then \
		echo "Skipped: make test-gpu needs two NVIDIA GPUs, and nvidia-smi lists fewer."; \
	else \
		set -ex; \
		$(INSTALL) --python .venv --constraints requirements.txt 'tensorflow[and-cuda]'; \
		$(BIN)/python -c 'import sys, tensorflow as tf; sys.exit(len(tf.config.list_physical_devices("GPU")) < 2 and "TensorFlow cannot use the GPUs")'; \
		$(BIN)/python -m pytest --device GPU:0 $(ON_A_DEVICE) tests/workers/test_devices.py; \
		$(BIN)/python -m pytest tests/end_to_end/test_accelerators.py; \
	fi

OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.12

setup-versions: setup .venv-oldest/.installed .venv-newest/.installed

.venv-oldest/.installed: tests/versions/oldest.txt pyproject.toml | .venv/.installed
	$(BIN)/uv venv --quiet --clear --python $(OLDEST_PYTHON) $(@D)
	$(INSTALL) --python $(@D) --requirements $< --editable .
	touch $@

.venv-newest/.installed: requirements.txt pyproject.toml | .venv/.installed
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) $(@D)
	$(INSTALL) --python $(@D) --requirements $< --editable .
	touch $@

test-versions: setup-versions
	set -e; for set in .venv-oldest .venv-newest; do \
		$$set/bin/python -m pytest --numprocesses 2 --dist worksteal $(addprefix --ignore=,$(WITH_RAY)); \
		$$set/bin/python -m pytest $(CORE_RUNS); \
	done

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup gpt2
	$(BIN)/python -m benchmarks.speed

bench-recovery: setup setup-bench gpt2
	$(BIN)/python -m benchmarks.recovery
