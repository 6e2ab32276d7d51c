# Every target sets up .venv first, if it has to.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile
TORCH := $(shell grep -m1 -o 'torch==[0-9.]*' pyproject.toml)
# The GPU targets have an environment for each version of CUDA, since two builds of CuPy cannot share one.
CUDA ?= 12
GPU := .venv/cuda$(CUDA)
# test-lowest and test-newest each have an environment in this folder, and an interpreter of their own.
ENVS ?= .venv/versions
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.14
# What to ask pip for to get a CPU build of PyTorch. Without it, those two targets leave out the tests that need one.
CPU_TORCH ?=
TORCH_TESTS := --ignore tests/torch \
	$(foreach page,pytorch moving,--deselect 'tests/test_docs.py::test_python_runs[$(page).md]')
# Each worker has one core, so a second thread in BLAS would only spin.
ONE_THREAD := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1
# Page faults are a tenth of the tests' time. This has glibc keep freed memory, and grow its heap by huge pages.
HEAP := glibc.malloc.top_pad=0x1000000:glibc.malloc.mmap_threshold=0x2000000:glibc.malloc.trim_threshold=0x10000000
FEW_FAULTS := GLIBC_TUNABLES=glibc.malloc.hugetlb=1:$(HEAP)
TESTS ?= -n auto --dist worksteal
KERNEL_TESTS := tests/backends/test_elementwise.py tests/runtime/native/test_native_calls.py \
	$(addprefix tests/inference/,test_contract.py arc_factored/test_arc_contract.py chain/test_kernels.py \
	lattice/test_lattice_kernels.py generated/test_recurrences.py)

# Python compiles only what it imports, which is quicker than pip compiling it all; but it must keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest test-newest test-platforms test-gpu fuzz lint bench bench-gpu gallery clean

demo: .venv/.demo
	$(BIN)/ebmdsl demo

test: .venv/.dev
	$(ONE_THREAD) $(FEW_FAULTS) $(BIN)/pytest -q $(TESTS)

# The lower bounds of pyproject.toml, for the dependencies and every extra that users install. That Matplotlib
# makes later releases of pyparsing warn, and warnings are errors in the tests.
test-lowest: $(ENVS)/lowest/bin/uv
	$< pip compile --quiet --python $(<D)/python --resolution lowest-direct --no-deps pyproject.toml \
		$(foreach extra,cc cuda12 dask draw lsp plot sklearn,--extra $(extra)) > $(ENVS)/lowest/bounds.txt
	$< pip install --quiet --python $(<D)/python --constraints $(ENVS)/lowest/bounds.txt --editable ".[cc,test]" \
		"pyparsing<3.3"
	$(test-in-environment)

test-newest: $(ENVS)/newest/bin/uv
	$< pip install --quiet --python $(<D)/python --upgrade --editable ".[cc,test]"
	$(test-in-environment)

define test-in-environment
$(if $(CPU_TORCH),$(<D)/python -m pip install --quiet --no-compile $(CPU_TORCH))
$(if $(CPU_TORCH),$< pip install --quiet --python $(<D)/python pytorch-crf)
$(if $(CPU_TORCH),,@echo "The tests of PyTorch are left out, since CPU_TORCH is not set.")
$(ONE_THREAD) $(<D)/pytest -q $(if $(CPU_TORCH),,$(TORCH_TESTS)) $(TESTS)
endef

# This needs clang, qemu-aarch64 and node. It runs standalone C under each, and then the library's kernels under clang.
test-platforms: .venv/.dev
	$(ONE_THREAD) $(BIN)/pytest -q $(TESTS) --platforms tests/standalone
	CC=clang $(ONE_THREAD) $(BIN)/pytest -q $(TESTS) $(KERNEL_TESTS)

test-gpu: $(GPU)/.test
	$(GPU)/bin/pytest -q --gpu -m cuda

fuzz: SECONDS ?= 30
fuzz: .venv/.dev
	$(BIN)/python -m pip install --quiet atheris
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tests.support.fuzz $(SECONDS) $(TARGETS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(if $(DATA),,$(error name the data folder: make bench DATA=FOLDER))
	@# PGMax asks for TensorFlow and Jupyter, which only its examples use.
	$(BIN)/python -m pip install --quiet --no-deps pgmax==0.6.1
	$(BIN)/python -m benchmarks "$(DATA)" --write

bench-gpu: $(GPU)/.bench
	$(GPU)/bin/python -m benchmarks.gpu $(if $(DATA),"$(DATA)")

gallery: .venv/.demo
	$(BIN)/python docs/gallery/redraw.py

clean:
	rm -rf .venv ebmdsl-demo

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: EXTRAS = draw
.venv/.bench: EXTRAS = bench
.venv/.demo .venv/.bench: pyproject.toml | $(BIN)/python
	$(PIP_INSTALL) --editable ".[$(EXTRAS)]"
	touch $@

# uv is several times quicker than pip, but reads none of pip's settings. So pip chooses the build of PyTorch, and
# takes over where uv fails.
.venv/.dev: pyproject.toml | $(BIN)/python
	rm -rf .venv/wheels
	$(PIP_INSTALL) uv & $(BIN)/python -m pip download --quiet --no-deps --dest .venv/wheels $(TORCH); wait
	$(BIN)/uv pip install --quiet --python $(BIN)/python .venv/wheels/torch-*.whl --editable ".[dev]" \
		|| $(PIP_INSTALL) --editable ".[dev]"
	rm -rf .venv/wheels
	touch $@

$(ENVS)/lowest/bin/uv: INTERPRETER = $(OLDEST_PYTHON)
$(ENVS)/newest/bin/uv: INTERPRETER = $(NEWEST_PYTHON)
$(ENVS)/%/bin/uv:
	$(INTERPRETER) -m venv $(ENVS)/$*
	$(@D)/python -m pip install --quiet uv

$(GPU)/bin/python:
	$(if $(filter 12 13,$(CUDA)),,$(error choose CUDA=12 or CUDA=13))
	$(PYTHON) -m venv $(GPU)

$(GPU)/.test: PACKAGES = --editable ".[cuda$(CUDA),draw,plot]" hypothesis pytest pytorch-crf scipy torch
$(GPU)/.bench: PACKAGES = --editable ".[cuda$(CUDA)]" torch pytorch-crf
$(GPU)/.test $(GPU)/.bench: pyproject.toml | $(GPU)/bin/python
	$(GPU)/bin/python -m pip install --quiet $(PACKAGES)
	touch $@
