PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
OLD_TRITON := build/triton-3.6.0
AGENTS := build/agents

.PHONY: serve demo test test-quick test-large test-agents test-old-triton soak lint bench-peers gpu-check gpu-rehearse

# make serve MODEL=openai-community/gpt2 ARGS="--port 8080"
serve: .venv/.serve
	$(BIN)/tokenloom serve $(MODEL) $(ARGS)

# A model with its draft, and a pool so small that the inspector soon shows evictions.
demo: .venv/.serve
	$(BIN)/tokenloom serve HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct --kv-cache-tokens 2048 $(ARGS)

test: .venv/.test
	$(PYTEST) $(ARGS)

test-quick: .venv/.test
	$(PYTEST) -m "not slow and not large" $(ARGS)

test-large: .venv/.test
	$(BIN)/pytest -m large --capture no $(ARGS)

# Real coding agents, in a network namespace where they can reach nothing but the server. Needs Linux and npm.
test-agents: .venv/.test $(AGENTS)/.installed
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - $(BIN)/pytest -m agents tests/clients $(ARGS)

# The oldest Triton that the kernels are meant for, which is also the test GPU's, compiles them for an H100.
test-old-triton: .venv/.test $(OLD_TRITON)
	PYTHONPATH=$(CURDIR)/$(OLD_TRITON) CAPABILITIES=90 $(BIN)/pytest tests/kernels/cuda/test_compiles.py $(ARGS)

soak: .venv/.test
	SOAK_SECONDS=600 $(BIN)/pytest tests/server/test_soak.py --capture no

# Builds llama.cpp, which takes a C++ compiler and a few minutes. MODEL may be a GGUF file.
# Without the two flags, GCC 12 drops the stores that set up AMX, and llama.cpp crashes on a Xeon that has it.
bench-peers: .venv/.serve
	CXXFLAGS="$$($(CXX) --version | grep -q 'Free Software' && echo -fno-tree-dse -fno-dse)" $(INSTALL) '.[peers]'
	$(BIN)/python bench/peers.py $(MODEL)

# Installs nothing: it uses .venv if there is one, or else the packages that $(PYTHON) has.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m gate $(ARGS)

gpu-rehearse: .venv/.test
	$(BIN)/python -m gate --rehearse $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tokenloom needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv. The first time takes a few minutes."
	$(INSTALL) .
	@touch $@

.venv/.test: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv. The first time takes a few minutes."
	$(INSTALL) '.[test]'
	@touch $@ .venv/.serve

$(AGENTS)/.installed: tests/clients/package.json
	@echo "Installing about 1 GB into $(AGENTS)."
	mkdir -p $(AGENTS) && cp $< $(AGENTS)
	npm install --prefix $(AGENTS) --no-audit --no-fund
	@touch $@

$(OLD_TRITON): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ $(subst -,==,$(notdir $@))
