PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/uv pip install --quiet --python $(BIN)/python

# Tests put one release at a time on the path. Without its compiled parts, each is a few megabytes of Python.
RELEASES := $(addprefix .venv/releases/, \
	$(addprefix transformer-engine-, 1.13.0 2.9.0 2.10.0 2.21.0 2.22.0) megatron-core-0.16.1 \
	deepspeed-0.18.9 deepspeed-0.20.4)
TE_RELEASES := 1.9.0.post1 1.10.0 1.11.0 1.12.0 1.13.0 2.1.0 2.2.0 2.3.0 2.4.0 2.5.0 2.6.0.post1 2.7.0 2.8.0 2.9.0 \
	2.10.0 2.11.0 2.12.0 2.13.0 2.14.1 2.15.0 2.16.1 2.17.1 2.18.0 2.19.0 2.20.2 2.21.0 2.22.0

# The tests start many processes, each of which would otherwise compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-releases test-slow

demo: .venv/demo-ready
	$(BIN)/te-quant train

test: .venv/test-ready $(RELEASES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not slow"

# The long runs of several processes that `test` leaves out.
test-slow: .venv/test-ready $(RELEASES)
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m slow

# Slow: the layer tests on every supported release of Transformer Engine.
test-releases: .venv/test-ready $(addprefix .venv/releases/transformer-engine-, $(TE_RELEASES))
	TE_RELEASES="$(TE_RELEASES)" CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 tests/test_suites.py::test_transformer_engine

# In the active environment, which must have Transformer Engine, Megatron-Core 0.21, DeepSpeed and pytest.
# One card is enough.
test-gpu:
	$(PYTHON) -m pytest tests/te
	$(PYTHON) -m pytest tests/test_kernels.py tests/test_encoded.py tests/test_packed_gemm.py tests/test_gptq_solver.py
	$(PYTHON) -m pytest tests/test_api.py tests/test_methods.py tests/test_export.py tests/test_load.py tests/test_eval.py
	$(PYTHON) -m pytest tests/test_layerwise.py tests/test_post_training.py tests/test_cli.py tests/test_examples.py
	$(PYTHON) -m pytest tests/test_transformers_layers.py tests/test_offload.py tests/test_low_memory.py tests/test_trainer.py
	$(PYTHON) -m pytest tests/test_distillation.py tests/test_moving_scales.py tests/test_report.py
	$(PYTHON) -m tests.support.launch 2 -m pytest -x tests/sharded
	$(PYTHON) -m tests.support.launch 1 -m pytest -rP tests/ranks
	$(PYTHON) -m tests.support.launch 2 -m pytest -x tests/ranks

.venv/demo-ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.14.0
	$(PIP) -c constraints.txt --editable ".[megatron,huggingface]"
	touch $@

.venv/test-ready: .venv/demo-ready
	$(PIP) -c constraints.txt --editable ".[megatron,test]"
	touch $@

# DeepSpeed comes as source, and compiles nothing until it is asked to.
.venv/releases/deepspeed-%: | .venv/test-ready
	DS_ACCELERATOR=cpu $(PIP) --no-deps --no-build-isolation --target $@.partial deepspeed==$*
	mv $@.partial $@

# Megatron-Core's wheels end at Python 3.13, and the tests use only their Python code.
.venv/releases/%: | .venv/demo-ready
	$(PIP) --no-deps --only-binary :all: --python-version 3.12 --target $@.partial \
		$(subst -core-,-core==,$(subst -engine-,-engine==,$*))
	mv $@.partial $@
