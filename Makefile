PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
PIN := $(BIN)/uv pip compile --quiet --python-version 3.11 --no-header --no-annotate
# One more than the cores, since tests with servers spend much of their time waiting.
TEST_WORKERS ?= 3
PYTEST := $(BIN)/pytest --numprocesses $(TEST_WORKERS) --dist loadfile --no-loadscope-reorder --durations 20
VLLM_VERSION := 0.36.0
# The oldest and the newest that pyproject.toml allows.
PYTHONS ?= python3.11 python3.14

.PHONY: run test test-all test-slow test-installs test-models compile lint pin settings vllm

run: .venv/installed  ## Clean the example corpus into output/
	$(BIN)/jori run interleaved --source examples/interleaved --output output/interleaved

test: compile  ## The quick tier
	$(PYTEST) -m "not integration and not slow"

test-all: compile test-models  ## Also the tests with clusters, servers, faults, a browser and small real models
	$(PYTEST) -m "not slow"

test-slow: compile test-models  ## Whole flows on real small models
	$(BIN)/pytest -m slow

test-installs: .venv/installed-dev  ## Install the last commit from a wheel and a Git URL, and use it, on each of PYTHONS
	$(BIN)/python -m tests.installs $(PYTHONS)

compile: .venv/installed-dev  ## Cache the bytecode and the text kernels, or each process of the tests would compile them
	$(BIN)/python -m compileall -q jori tests
	$(BIN)/python -m tests.kernels

test-models: .venv/installed-dev  ## Download the small models that the tests run, 0.8 GB, since tests stay offline
	$(BIN)/python -m tests.small_models

vllm: .vllm/installed  ## Install vLLM, for url=vllm, in an environment of its own: it does not resolve with Prefect

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pin: .venv/installed-dev  ## Rewrite the pins after a change to the dependencies or to VLLM_VERSION
	$(PIN) pyproject.toml --all-extras -o constraints.txt
	echo vllm==$(VLLM_VERSION) | $(PIN) - --python-platform x86_64-manylinux_2_31 -o requirements-vllm.txt

settings: .venv/installed  ## Rewrite docs/settings.md after a change to jori/schemas
	$(BIN)/python -m docs.make_settings > docs/settings.md

docker/.env:  ## Write random secrets for docker/compose.yaml, once
	umask 077 && $(PYTHON) -c 'import secrets, sys; [print(f"{name}={secrets.token_hex(20)}") for name in sys.argv[1:]]' \
	  POSTGRES_PASSWORD PREFECT_PASSWORD RAY_AUTH_TOKEN S3_ACCESS_KEY S3_SECRET_KEY VLLM_API_KEY > $@.new
	mv $@.new $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# uv takes a third of pip's time over these 200 packages. It reads none of pip's settings, such as a folder of wheels.
.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode $(addprefix --find-links ,$(PIP_FIND_LINKS)) \
	  --constraint constraints.txt --editable '.[all,dev]'
	touch $@ .venv/installed

.vllm/installed: requirements-vllm.txt
	$(PYTHON) -m venv .vllm
	.vllm/bin/pip install --requirement requirements-vllm.txt
	touch $@
