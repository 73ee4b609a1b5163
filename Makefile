PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal

.PHONY: demo test test-slow test-gpu-compile check-gpu lint benchmark

demo: $(VENV)/.installed
	$(BIN)/fedjax-sim train --dataset=synthetic

test: $(VENV)/.installed
	$(PYTEST) -m 'not slow and not four_devices'

# A process has one count of devices, so the tests that need four get a call of their own.
# ORACLES=1 installs PyTorch, transformers and PEFT, without which the comparisons with them skip.
# TESTS names the folders whose slow tests run, in place of all.
test-slow: $(VENV)/.installed $(if $(ORACLES),$(VENV)/.oracles)
	$(PYTEST) -m 'slow and not four_devices' $(TESTS)
	$(PYTEST) --four-devices

# Needs Linux and Python 3.12 or later, and no GPU. The CUDA wheels take 4 GB.
test-gpu-compile: .venv-cuda/.installed
	JAX_PLATFORMS=cpu .venv-cuda/bin/python -m pytest --numprocesses=2 --dist=worksteal \
		tests/gpu_compile

# Installs nothing: PYTHON must have JAX with CUDA, PyTorch and this project's main dependencies.
check-gpu:
	$(PYTHON) -m benchmarks.gpu_check $(if $(PARTS),--parts=$(PARTS)) $(if $(OUT),--out=$(OUT)) \
		$(FLAGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Give DATA, a folder that holds femnist/, mnist/ and shakespeare/, to time real examples.
benchmark: $(VENV)/.installed .venv-peers/.installed
	$(BIN)/python -m benchmarks.compare --peers_python=.venv-peers/bin/python \
		$(if $(DATA),--data=$(DATA)) $(FLAGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/.oracles: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[oracles]'
	$(BIN)/python -c 'import peft, torch, transformers'
	touch $@

.venv-cuda/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet --no-compile --editable '.[gpu-compile]'
	touch $@

# FedJAX declares old versions of JAX and TensorFlow that it does not need here.
.venv-peers/.installed: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	.venv-peers/bin/python -m pip install --quiet --no-deps fedjax==0.0.17
	touch $@
