# Each target makes the environment that it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := dev
READY := $(VENV)/.ready
XLA_VENV ?= .venv-xla
PYTEST := $(BIN)/pytest
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile
LATEST := $(VENV)-latest
OLDEST := $(VENV)-oldest
LIBRARIES := $(VENV)-integrations
CPP := $(wildcard inductor_detops/kernels/cpu/*.h inductor_detops/convolution/kernels/*.h inductor_detops/torch_fixes/*.h inductor_detops/compile_time/*.h tests/kernels/*.cpp tests/kernels/*.h examples/cpp/*.cpp)

.PHONY: demo test lint format test-slow test-zoo test-examples test-latest test-oldest test-sanitize test-onnx test-xla test-integrations bench test-triton test-gpu bench-gpu gpu-report gpu-report-rehearsal

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

demo: $(READY)
	$(BIN)/detops run "$$($(BIN)/python -c 'import skimage.data; print(skimage.data.data_dir)')/astronaut.png"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)
	$(BIN)/python docs/generate_changes.py

test: lint
	$(PYTEST) $(PARALLEL)

test-slow: $(READY)
	$(PYTEST) -m slow

test-zoo: $(READY)
	$(PYTEST) -m zoo

test-examples: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[examples]'
	$(PYTEST) -m examples

# The newest and the oldest torch that pyproject.toml admits, each with its torchvision in an environment of its own.
test-latest:
	test -x $(LATEST)/bin/python || $(PYTHON) -m venv $(LATEST)
	$(LATEST)/bin/pip install --quiet --upgrade torch torchvision --editable '.[$(EXTRAS)]'
	$(LATEST)/bin/python -c 'import torch; print("torch", torch.__version__)'
	$(LATEST)/bin/pytest $(PARALLEL)

test-oldest:
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet 'torch==2.11.*' torchvision 'onnxruntime==1.19.*' --editable '.[$(EXTRAS)]'
	$(OLDEST)/bin/pytest $(PARALLEL)
	$(OLDEST)/bin/pytest -m onnx tests/deploy/test_onnx_detectors.py

test-sanitize: $(READY)
	$(PYTEST) -m sanitize

test-onnx: $(READY)
	$(PYTEST) -m onnx

# torch_xla needs an older torch than the package declares, so this has an environment of its own.
$(XLA_VENV)/.ready: tests/xla/requirements.txt pyproject.toml
	test -x $(XLA_VENV)/bin/python || $(PYTHON) -m venv $(XLA_VENV)
	$(XLA_VENV)/bin/pip install --quiet --requirement $<
	$(XLA_VENV)/bin/pip install --quiet --no-deps --editable .
	touch $@

test-xla: $(XLA_VENV)/.ready
	PJRT_DEVICE=$${PJRT_DEVICE:-CPU} $(XLA_VENV)/bin/pytest tests/xla -m xla

# detectron2 has no package to pin. Its tests run once you have installed it in this environment, and are skipped until then.
$(LIBRARIES)/.ready: $(wildcard tests/libraries/*.txt) pyproject.toml constraints.txt
	test -x $(LIBRARIES)/bin/python || $(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/pip install --quiet --constraint constraints.txt --requirement tests/libraries/requirements.txt --editable '.[$(EXTRAS)]'
	$(LIBRARIES)/bin/pip install --quiet --no-deps --requirement tests/libraries/without-dependencies.txt
	touch $@

test-integrations: $(LIBRARIES)/.ready
	$(LIBRARIES)/bin/pytest tests/libraries -m integrations -rs $(PARALLEL)

bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks $(BENCH)

# Part of `make test`. Alone it also prints each kernel's registers.
test-triton: $(READY)
	$(PYTEST) tests/gpu_kernels --ignore tests/gpu_kernels/test_compiled.py
	$(PYTEST) tests/gpu_kernels/test_compiled.py -rP --show-capture=stdout

test-gpu: $(READY)
	$(PYTEST) tests/gpu_kernels -m gpu -rsP --numprocesses auto --maxprocesses 4

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu $(BENCH)

# With a Python that has torch, these install nothing.
gpu-report gpu-report-rehearsal:
	@python=$(PYTHON); $$python -c 'import importlib.util as u; exit(not u.find_spec("torch"))' || { $(MAKE) $(READY) && python=$(BIN)/python; } && \
	$$python -m benchmarks.gpu_report $(if $(findstring rehearsal,$@),--rehearsal) $(REPORT)
