# Every target sets up .venv by itself. `make test PYTHON=python3.12` picks the interpreter for a new one.
PYTHON ?= python3
BIN := .venv/bin
PIP_OPTIONS := --quiet --disable-pip-version-check --no-compile
# The tests start many interpreters, which would each compile torch anew.
unexport PYTHONDONTWRITEBYTECODE
C_SOURCES := $(shell find probe -name '*.[ch]')
# The two ends of what is supported.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.13

.PHONY: test demo lint test-slow test-ops test-gpu test-mindspore test-mmcv test-sharded test-peer test-oldest test-newest faults faults-pretrained bench bench-gpu setup

test: setup
	$(BIN)/python -m pytest -n 2 --dist loadfile

demo: setup
	$(BIN)/python examples/demo.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-slow: setup
	$(BIN)/python -m pip install $(PIP_OPTIONS) --constraint constraints.txt peft ray
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow

test-ops: setup
	PROBE_ALL_OPS=1 $(BIN)/python -m pytest -n 2 tests/capture/test_op_db.py

test-gpu: setup
	PROBE_NEEDS_GPU=1 $(BIN)/python -m pytest tests/gpu

test-mindspore: .venv-mindspore/.installed
	.venv-mindspore/bin/python -m pytest tests/monitor/test_mindspore.py

test-mmcv: .venv-mmcv/.installed
	.venv-mmcv/bin/python -m pytest tests/integrations/test_mmcv.py

test-peer: setup .venv-peer/.installed
	PROBE_PEER_PYTHON=$(CURDIR)/.venv-peer/bin/python $(BIN)/python -m pytest -m 'slow or not slow' tests/compat

test-sharded: setup .venv-sharded/.installed
	PYTHONPATH=$(CURDIR)/.venv-sharded DS_ACCELERATOR=cpu $(BIN)/python -m pytest -m slow tests/sharded

test-oldest test-newest: test-%: .venv-%/.installed
	.venv-$*/bin/python -m pytest -n 2 --dist loadfile

faults: setup
	$(BIN)/python -m benchmarks.faults

faults-pretrained: setup
	$(BIN)/python -m pip install $(PIP_OPTIONS) --constraint constraints.txt peft
	$(BIN)/python -m benchmarks.faults.pretrained

bench: setup .venv-peer/.installed
	$(BIN)/python -m benchmarks.speed --peer .venv-peer
	$(BIN)/python -m benchmarks.speed.breakdown llama
	$(BIN)/python -m benchmarks.ranks

bench-gpu: setup .venv-peer/.installed
	$(BIN)/python -m benchmarks.gpu --peer .venv-peer

setup: .venv/.installed

# Installing also compiles the C extensions. An editable install leaves out the .pth file that a wheel has.
.venv/.installed: pyproject.toml constraints.txt $(C_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(PIP_OPTIONS) --constraint constraints.txt --editable '.[dev]'
	cp probe/launch/startup/precision_probe.pth "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')"
	touch $@

.venv-oldest/.installed: ENVIRONMENT := $(OLDEST_PYTHON) -m venv .venv-oldest
.venv-oldest/.installed: TORCH := 'torch==2.6.*'
.venv-newest/.installed: ENVIRONMENT := $(NEWEST_PYTHON) -m venv .venv-newest
.venv-newest/.installed: TORCH := --upgrade torch
.venv-oldest/.installed .venv-newest/.installed: pyproject.toml $(C_SOURCES)
	test -x $(@D)/bin/pip || $(ENVIRONMENT)
	$(@D)/bin/python -m pip install $(PIP_OPTIONS) $(TORCH) --editable '.[dev]'
	touch $@

# The peer also installs a command named msprobe, so it needs an environment of its own.
.venv-peer/.installed: constraints.txt
	test -x .venv-peer/bin/pip || $(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install $(PIP_OPTIONS) --constraint constraints.txt \
		torch transformers mindstudio-probe==26.2.0
	touch $@

# Only a folder of packages, which use the torch of .venv. They stay out of that, since Accelerate and Lightning would
# find DeepSpeed there.
.venv-sharded/.installed: .venv/.installed
	rm -rf $(@D)
	$(BIN)/python -m pip install $(PIP_OPTIONS) --target $(@D) einops hjson msgpack ninja py-cpuinfo pydantic
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/python -m pip install $(PIP_OPTIONS) --target $(@D) --no-deps \
		--no-build-isolation deepspeed==0.19.6 megatron-core==0.16.1
	touch $@

# MindSpore needs NumPy 1. Torch is left out, which shows that the monitor does without it.
.venv-mindspore/.installed: pyproject.toml $(C_SOURCES)
	test -x .venv-mindspore/bin/pip || $(PYTHON) -m venv .venv-mindspore
	.venv-mindspore/bin/python -m pip install $(PIP_OPTIONS) \
		'mindspore==2.10.*' numpy==1.26.4 h5py pyyaml ml_dtypes xxhash hypothesis pytest
	.venv-mindspore/bin/python -m pip install $(PIP_OPTIONS) --no-deps --editable .
	touch $@

# MMCV 1.x builds only with an old setuptools, and imports torchvision, which needs the torch that it was built for.
.venv-mmcv/.installed: pyproject.toml
	test -x .venv-mmcv/bin/pip || $(PYTHON) -m venv .venv-mmcv
	.venv-mmcv/bin/python -m pip install $(PIP_OPTIONS) \
		torch==2.14.1 torchvision==0.29.1 'setuptools<81' wheel hypothesis pytest --editable .
	.venv-mmcv/bin/python -m pip install $(PIP_OPTIONS) --no-build-isolation mmcv==1.7.2
	touch $@
