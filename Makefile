PYTHON ?= python3
HARDWARE ?= auto
BIN := .venv/bin
HAS_VENV := $(realpath $(BIN)/python)
SETUP = $(if $(HAS_VENV),$(BIN)/python,$(PYTHON)) tools/setup_env.py $(call flag,--hardware,HARDWARE)
# Without .venv, gpu-check takes the machine's own Python and the kit's wheels, from inside the kit or beside it.
KIT_WHEELS := $(if $(HAS_VENV),,$(firstword $(wildcard wheels gpu-check-kit/wheels)))

# A variable's text reaches the program as one argument, whatever characters it holds.
quote = '$(subst ','\'',$(value $(1)))'
# make would expand these, and so run any $(shell ...) in them, to pass them on in the environment.
unexport DATA OUTPUT BACKEND GPUS NNODES NODE_RANK MASTER_ADDR MASTER_PORT TINY MODEL STAGE HARDWARE
MAKEOVERRIDES =
flag = $(if $(value $(2)),$(1) $(call quote,$(2)))
FLAGS = $(call flag,--data,DATA) $(call flag,--output-dir,OUTPUT) $(call flag,--backend,BACKEND) \
	$(call flag,--gpus,GPUS) $(call flag,--nnodes,NNODES) $(call flag,--node-rank,NODE_RANK) \
	$(call flag,--master-addr,MASTER_ADDR) $(call flag,--master-port,MASTER_PORT) $(if $(filter-out 0,$(value TINY)),--tiny) $(ARGS)

.PHONY: help setup setup-dev setup-unsloth setup-gguf setup-sandbox setup-eval demo demo-agent demo-tasks bench-rl bench-tries 4b coder-flash coder-max family all-models smoke test \
	test-integration test-autotrain lint soak soak-serve bench bench-sampling bench-length bench-merge gpu-check gpu-check-kit rehearse bench-data bench-resume bench-load bench-plan bench-logs bench-experts

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  make %-18s%s\n", $$1, $$2}' Makefile
	@echo 'Beside bench: bench-length, -merge, -data, -logs, -resume, -load, -experts and -plan; see docs/benchmarks.md'
	@echo 'Variables: GPUS, DATA, OUTPUT, BACKEND, TINY=1, ARGS="..."; MODEL and STAGE for family;'
	@echo 'NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT for several machines; PYTHON and HARDWARE for setup'

setup: ## Create .venv for this hardware and install the project
	@$(SETUP)

setup-dev:
	@$(SETUP) --dev

setup-unsloth: ## Add Unsloth to .venv, for one NVIDIA GPU
	@$(SETUP) --unsloth

setup-gguf: setup ## Install llama.cpp's converter and programs, for GGUF exports
	@$(BIN)/zen-trainer setup-gguf

setup-sandbox: ## Install bubblewrap, in which tries at tasks run, if this Linux machine lacks it
	@$(PYTHON) tools/setup_sandbox.py

setup-eval: ## Add lm-eval to .venv, for standard benchmarks
	@$(SETUP) --eval

demo: setup ## Teach SmolLM2-135M that it is Zen Nano, and judge the result
	@$(BIN)/zen-trainer demo $(FLAGS)

demo-agent: setup ## Teach SmolLM2-135M to call tools, and judge the result
	@$(BIN)/zen-trainer demo-agent $(FLAGS)

demo-tasks: setup setup-sandbox ## Teach SmolLM2-135M shell tasks, from rewards, and judge the result
	@$(BIN)/zen-trainer demo-tasks $(FLAGS)

4b: setup ## Train Zen Coder 4B (Qwen3-4B)
	@$(BIN)/python scripts/train_4b.py $(FLAGS)

coder-flash: setup ## Train Zen Coder Flash (GLM-4.7-Flash)
	@$(BIN)/python scripts/train_coder_flash.py $(FLAGS)

coder-max: setup ## Train Zen Coder Max (Kimi K2)
	@$(BIN)/python scripts/train_coder_max.py $(FLAGS)

family: setup ## Train a member of the Zen family with LoRA
	@$(BIN)/python scripts/train_family.py --use-lora $(call flag,--model,MODEL) $(call flag,--stage,STAGE) $(FLAGS)

all-models: setup ## Train the four Zen Coder models that fit, one after another
	@$(BIN)/zen-trainer train-all $(FLAGS)

smoke: setup ## Train every script's tiny twin in NF4
	@$(BIN)/python tools/smoke.py $(FLAGS)

test: setup-dev setup-sandbox ## Run the tests, offline, on tiny models
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-integration: setup-dev setup-sandbox ## Run the tests that download something, or are slow
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m integration -n 2 --dist loadfile $(ARGS)

rehearse: setup-dev ## Take the CUDA path on fake cards, and compile its kernels for real ones; needs Linux
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -o addopts= tests/rehearsal -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-autotrain: setup-dev ## Install AutoTrain, which takes several GB, and train with it
	$(BIN)/python -m pytest -m autotrain $(ARGS)

lint: setup-dev ## Run ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: setup ## Kill a run 30 times, and compare it with an undisturbed one
	@$(BIN)/python tools/soak.py $(ARGS)

soak-serve: setup ## Keep 32 clients on a server for ten minutes, with hang-ups and bad requests
	@$(BIN)/python tools/soak_server.py $(ARGS)

bench: setup-dev ## Time training beside TRL, and Unsloth on a GPU; DATA=FILE uses your rows
	@$(BIN)/python -m benchmarks.speed $(call flag,--data,DATA) $(ARGS)

bench-sampling: setup ## Time the sampler beside transformers' generate and llama.cpp
	@$(BIN)/python -m benchmarks.sampling $(ARGS)

bench-rl: setup-dev ## Time a step of learning from rewards beside TRL's GRPOTrainer
	@$(BIN)/python -m benchmarks.rl $(ARGS)

gpu-check: $(if $(KIT_WHEELS),,setup) ## Check the CUDA path, the plan and the speed on this GPU; writes gpu-check.json
	@$(if $(KIT_WHEELS),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(KIT_WHEELS:%=--wheels %) $(ARGS)

gpu-check-kit: ## Gather a folder with which gpu-check runs on a rented image, without a network
	@$(if $(HAS_VENV),$(BIN)/python,$(PYTHON)) tools/gather_kit.py $(ARGS)

# Measure a step's memory from 800 to 8,000 tokens in a sequence
bench-length: setup-dev
	@$(BIN)/python -m benchmarks.length $(ARGS)

# Time the sandboxes beside the model of demo-tasks, and see whether 1,000 tries leave anything behind
bench-tries: setup setup-sandbox
	@$(BIN)/python -m benchmarks.tries $(ARGS)

# Measure the memory of a merged export, on each twin
bench-merge: setup
	@$(BIN)/python -m benchmarks.merging $(ARGS)

# Time the start of a run on 3.35 million generated rows
bench-data: setup
	@$(BIN)/python -m benchmarks.data_scale $(ARGS)

# Time the reading of 0.2 and 2 GB of interleaved agent logs
bench-logs: setup
	@$(BIN)/python -m benchmarks.logs $(ARGS)

# Time a resume at 1% and at 90% of a million rows
bench-resume: setup
	@$(BIN)/python -m benchmarks.resume $(ARGS)

# Measure loading and a step on an FP8 twin of a billion parameters
bench-load: setup
	@$(BIN)/python -m benchmarks.loading $(ARGS)

# Time expert parallelism beside ZeRO-3, on that twin
bench-experts: setup-dev
	@$(BIN)/python -m benchmarks.experts $(ARGS)

# Compare the plan's memory with measured peaks
bench-plan: setup
	@$(BIN)/python -m benchmarks.plan_accuracy $(ARGS)
