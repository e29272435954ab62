PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check

# Tests put one release at a time on the path. Without its compiled parts, each is a few megabytes of Python.
RELEASES := $(addprefix .venv/releases/, \
	$(addprefix transformer-engine-, 1.13.0 2.9.0 2.10.0 2.21.0 2.22.0) megatron-core-0.21.0)

.PHONY: demo test test-gpu

demo: .venv/demo-ready
	$(BIN)/te-quant train

test: .venv/test-ready $(RELEASES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# In the active environment, which must have Transformer Engine, Megatron-Core 0.21 and pytest. One card is enough.
test-gpu:
	$(PYTHON) -m pytest tests/te
	$(PYTHON) -m pytest tests/test_kernels.py tests/test_api.py tests/test_examples.py
	$(PYTHON) -m tests.support.launch 1 -m pytest -rP tests/ranks
	$(PYTHON) -m tests.support.launch 2 -m pytest -x tests/ranks

.venv/demo-ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) -c constraints.txt torch==2.13.0
	@# A CUDA build of torch has brought the Triton that it needs.
	$(BIN)/pip show --quiet triton 2>/dev/null || $(PIP) "triton==3.6.0; sys_platform == 'linux'"
	$(PIP) -c constraints.txt --editable ".[megatron,huggingface]"
	touch $@

.venv/test-ready: .venv/demo-ready
	$(PIP) -c constraints.txt --editable ".[megatron,test]"
	touch $@

.venv/releases/%: | .venv/demo-ready
	$(PIP) --no-deps --only-binary :all: --python-version 3.12 --ignore-requires-python --target $@.partial --upgrade \
		$(subst -core-,-core==,$(subst -engine-,-engine==,$*))
	mv $@.partial $@
