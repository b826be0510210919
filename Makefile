PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
TOOL_ENVIRONMENTS := .venv/tools .venv/llamafactory/ready .venv/swift/ready

.PHONY: demo test test-all pytest test-gpu lint bench bench-autotune bench-methods bench-mesh compare-deepspeed compare-tools docs

# Two ranks, unless the host has exactly one GPU.
DEMO_RANKS = $(if $(filter 1,$(shell $(BIN)/python -c 'import torch; print(torch.cuda.device_count())')),1,2)
demo: .venv/core
	$(BIN)/zerofit launch --num-procs $(DEMO_RANKS) examples/pretrain_gpt.py

# TEST holds flags for pytest.
test: lint pytest

test-all: override TEST += --whole-matrix
test-all: $(TOOL_ENVIRONMENTS) test

pytest: .venv/dev
	$(BIN)/python -m compileall -q zerofit tests
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal $(TEST)

test-gpu: .venv/dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU.")'
	$(BIN)/zerofit doctor | grep 'cuda kernels  ready' || { $(BIN)/zerofit doctor; exit 1; }
	ZEROFIT_TEST_DEVICE=cuda $(BIN)/pytest -q --whole-matrix tests/checkpoint tests/comm tests/engine tests/integrations tests/low_precision tests/ops/test_kernels.py tests/optim tests/parallel tests/tiling tests/training tests/zero

# RACE holds flags for the race, as in: make bench RACE="--device cuda --ranks 8"
bench: .venv/bench
	$(BIN)/python benchmarks/race.py $(RACE)
	$(BIN)/python benchmarks/race.py $(RACE) --name 512-tokens --tokens 512 --no-memory --only floor ddp zerofit3 zerofit3-gloo
	$(BIN)/python benchmarks/race.py $(RACE) --name offload --no-memory --only deepspeed2-offload zerofit2-offload
	$(BIN)/python benchmarks/optimizer_step.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/disk_offload.py
	$(BIN)/python benchmarks/disk_offload.py --tokens 128 --no-recompute
	CUDA_VISIBLE_DEVICES= $(BIN)/zerofit launch --num-procs 2 benchmarks/scaling.py
	$(BIN)/python benchmarks/host_time.py
	$(BIN)/python benchmarks/overlap.py
	$(BIN)/python benchmarks/long_sequences.py
	$(BIN)/python benchmarks/qlora.py
	$(BIN)/python benchmarks/experts.py
	$(BIN)/python benchmarks/pipeline.py

bench-autotune: .venv/dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python benchmarks/autotuning.py

bench-methods: .venv/dev
	$(BIN)/zerofit launch --num-procs 2 benchmarks/monitor_cost.py
	$(BIN)/zerofit launch --num-procs 2 benchmarks/time_to_loss.py search
	$(BIN)/zerofit launch --num-procs 2 benchmarks/time_to_loss.py race

bench-mesh: .venv/dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python benchmarks/link_traffic.py
	$(BIN)/zerofit launch --num-procs 4 benchmarks/quantised_loss.py
	CUDA_VISIBLE_DEVICES= $(BIN)/python benchmarks/large_world.py

compare-deepspeed: .venv/dev .venv/bench
	$(BIN)/pytest -q tests/against_deepspeed
	$(BIN)/python benchmarks/migration.py

compare-tools: $(TOOL_ENVIRONMENTS) .venv/bench
	for tool in llamafactory swift; do .venv/$$tool/bin/pip install --quiet $$(grep ^deepspeed== constraints.txt); done
	$(BIN)/python benchmarks/tools.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/core
	$(BIN)/python -c 'from zerofit.config.reference import markdown; print(markdown(), end="")' > docs/config-reference.md

.venv/core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/core
	$(INSTALL) --editable '.[dev]'
	touch $@

.venv/bench: .venv/core
	$(INSTALL) --editable '.[bench]'
	touch $@

.venv/tools: .venv/dev
	$(INSTALL) --editable '.[tools]'
	touch $@

# These two tools pin other versions of transformers and TRL, so each has an environment of its own.
define tool_environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --requirement $< --editable .
endef

.venv/swift/ready: tests/tools/requirements/swift.txt .venv/core
	$(tool_environment)
	touch $@

# It imports torchaudio, whose compiled part cannot load beside a CPU build of torch, and is not needed for text.
.venv/llamafactory/ready: tests/tools/requirements/llamafactory.txt .venv/core
	$(tool_environment)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-deps llamafactory==0.9.5
	$(@D)/bin/python -c 'import torchaudio' 2> /dev/null || rm $(@D)/lib/*/site-packages/torchaudio/lib/*.so
	touch $@
