PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: help setup run test test-long test-quick lint bench bench-sparse soak smoke pins vllm-tables
.PHONY: check-vllm check-package check-image check-gpu check-api check-conformance

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 19

setup: ## Install into .venv: official vLLM with an NVIDIA GPU, the CPU build without
	$(PYTHON) -m builder.setup_venv
	@touch $(INSTALLED)

$(INSTALLED): pyproject.toml $(wildcard builder/requirements-*.txt)
	@$(MAKE) --no-print-directory setup

run: $(INSTALLED) ## Start a local endpoint, stream one answer, and keep serving
	$(BIN)/python examples/quickstart.py

lint: $(INSTALLED) ## Check style, types and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint ## Lint, then run all but the longest tests (ARGS go to pytest)
	$(BIN)/pytest -n 2 --dist loadgroup -m "not long" $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m builder.check_vllm --slice)

test-long: $(INSTALLED) ## Run the longest tests: Ray, restarts and large batches
	$(BIN)/pytest -m long $(ARGS)

test-quick: lint ## Lint, then run the tests that need no engine
	$(BIN)/pytest -n 3 --dist worksteal -m "not engine and not slow and not long" $(ARGS)

bench: $(INSTALLED) ## Measure speed against the usual design (ARGS=--help lists the choices)
	$(BIN)/python -m benchmarks $(ARGS)

bench-sparse: $(INSTALLED) ## Measure sparse attention beside dense: speed, passkeys, perplexity
	$(BIN)/python -m benchmarks.sparse $(ARGS)

soak: $(INSTALLED) ## Run a worker through injected faults and account for every job
	$(BIN)/python -m benchmarks.soak $(ARGS)

smoke: $(INSTALLED) ## Check a deployed endpoint: ENDPOINT=id or URL
	$(if $(ENDPOINT),,$(error Name the endpoint: make smoke ENDPOINT=id or URL))
	$(BIN)/python -m podllm.deploy.smoke "$(ENDPOINT)"

check-vllm: $(INSTALLED) ## Run jobs of every kind on an official vLLM wheel: VERSION=x.y.z, else the newest
	$(BIN)/python -m builder.check_vllm $(if $(VERSION),--version $(VERSION)) $(ARGS)

check-package: $(INSTALLED) ## Install the package outside the checkout, in each way, and run it
	$(BIN)/python -m builder.check_package

check-image: $(INSTALLED) ## Build the Dockerfile on a stand-in base, and have the image answer jobs
	$(BIN)/python -m builder.check_image $(ARGS)

check-gpu: $(INSTALLED) ## Run the GPU start on the official vLLM wheel, with stand-in drivers
	$(BIN)/python -m builder.check_gpu $(ARGS)

check-api: $(INSTALLED) ## Hold our requests and the stand-in's replies to RunPod's API: SPEC=file
	$(if $(SPEC),,$(error Name RunPod's OpenAPI description: make check-api SPEC=FILE))
	$(BIN)/python -m builder.check_api "$(SPEC)"

check-conformance: $(INSTALLED) ## Run vLLM's API tests on its server and on ours: FILES=some
	$(BIN)/python -m builder.check_conformance $(FILES)

pins: ## Bring builder/requirements-*.txt in line with pyproject.toml (ARGS=--upgrade for the newest)
	$(PYTHON) -m builder.pin_requirements $(ARGS)

vllm-tables: $(INSTALLED) ## Read each tested vLLM's models, options and cache sizes for `podllm plan`
	$(BIN)/python -m builder.vllm_tables
