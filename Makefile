PYTHON ?= python3
VENV ?= .venv
TPU_VENV ?= .venv-tpu
GPU_VENV ?= .venv-gpu
BIN := $(VENV)/bin

.PHONY: demo test test-full test-slow test-real test-devices test-install gpu-check tpu-check lint docs docs-figures benchmark catalogue

demo: $(VENV)/.run
	$(BIN)/jaxprobe demo

QUICK := not full and not real and not devices and not install

test: $(VENV)/.dev
	$(BIN)/pytest -m "$(QUICK)" -n 2 --dist loadscope

test-full: test-slow test-real test-devices test-install

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m "full and not real and not devices and not install" -n 2 --dist loadscope

test-real: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m real -n 2 --dist loadscope

test-devices: $(VENV)/.dev
	$(BIN)/pytest -m devices

test-install: $(VENV)/.dev
	$(BIN)/pytest -m install

# XLA's GPU compiler and ptxas, without CUDA's libraries: enough to compile, and not to run.
gpu-check: $(GPU_VENV)/.ready
	@test -n "$(DEVICE)" || { echo "Give XLA's description of the GPU: make gpu-check DEVICE=FILE" >&2; exit 2; }
	JAX_PLATFORMS=cpu XLA_FLAGS="--xla_gpu_autotune_level=0 \
		--xla_gpu_cuda_data_dir=$$(echo $(GPU_VENV)/lib/python*/site-packages/nvidia/cuda_nvcc)" \
		$(GPU_VENV)/bin/python -m benchmarks.gpu_check "$(DEVICE)" $(ONLY)

$(GPU_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet --editable .
	jax=$$($(GPU_VENV)/bin/python -c "import jaxlib; print(jaxlib.__version__)") && \
		$(GPU_VENV)/bin/pip install --quiet --no-deps jax-cuda12-pjrt==$$jax jax-cuda12-plugin==$$jax nvidia-cuda-nvcc-cu12
	touch $@

# libtpu asks a cloud metadata address for its settings, so it has an environment of its own and runs with no network.
tpu-check: $(TPU_VENV)/.ready
	unshare -n $$([ "$$(id -u)" = 0 ] || echo --map-root-user) env JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 \
		TPU_ACCELERATOR_TYPE=v5litepod-8 TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0 \
		$(TPU_VENV)/bin/python -m benchmarks.tpu_check $(ONLY)

$(TPU_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(TPU_VENV)
	$(TPU_VENV)/bin/pip install --quiet --editable ".[tpu]"
	touch $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python -m docs.scripts.reference
	$(BIN)/mkdocs build --strict

docs-figures: $(VENV)/.dev
	$(BIN)/python -m docs.scripts.tutorial
	$(BIN)/python -m experiments.readme_picture

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks.sweeps

catalogue: $(VENV)/.run
	$(BIN)/python -m jaxprobe.families.catalogue > weights/README.md

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.run
