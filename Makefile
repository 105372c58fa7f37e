# Each target sets up what it needs in .venv. It takes Python 3.11+, make and a C and C++ compiler.
PYTHON ?= python3
# `wheel` tests the package as users get it; `editable` sees Python edits at once.
INSTALL ?= editable
FUZZ_SECONDS ?= 60
# The wheel's oldest glibc. micromamba fetches a compiler for it; if this is empty, yours is used.
GLIBC ?= $(if $(shell command -v micromamba),2.17)

VENV := .venv
PIP := $(VENV)/bin/pip --quiet --disable-pip-version-check
BUILD := --no-deps --no-build-isolation --config-settings build-dir=build/package
ARCH := $(shell uname -m)
TOOLCHAIN := $(if $(GLIBC),build/toolchain-$(GLIBC))
HOST_HEADERS := $(if $(shell command -v micromamba),$(VENV)/host-headers)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
export DO_NOT_TRACK := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export ORT_DISABLE_TELEMETRY := 1
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-slow test-large bench lint fuzz compat wheel install install-editable install-wheel optional models clean
.NOTPARALLEL:

demo: install $(VENV)/group-demo
	$(VENV)/bin/python examples/demo.py

# Tests of real models skip where the download fails.
test: SELECT := not slow and not large
test-slow: SELECT := slow and not large
test test-slow: install $(VENV)/group-test $(VENV)/other-host $(HOST_HEADERS)
	-$(MAKE) --no-print-directory models
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile -m "$(SELECT)" $(ARGS)

test-large: install $(VENV)/group-test $(VENV)/group-convnets $(VENV)/libraries/ready $(VENV)/serving/ready $(VENV)/transformers/ready
	$(VENV)/bin/pytest -m large $(ARGS)

bench: install $(VENV)/group-bench $(VENV)/transformers/ready
	$(VENV)/bin/python -P -m annc_opt build-xla
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(VENV)/bin/python -m benchmarks $(ARGS)

lint: install $(VENV)/group-lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	tests/lint_c.sh

fuzz: $(VENV)/group-build
	tests/c/fuzz.sh $(FUZZ_SECONDS)

compat: wheel
	PYTHON=$(PYTHON) tests/compat.sh dist/*.whl $(ARGS)

# A system with an old glibc has an old libstdc++ too, so the wheel then brings its own.
wheel: $(VENV)/group-wheel $(TOOLCHAIN)
	rm -rf dist build/wheel
	$(if $(GLIBC),CC=$(CURDIR)/$(TOOLCHAIN)/bin/$(ARCH)-conda-linux-gnu-gcc \
	  CXX=$(CURDIR)/$(TOOLCHAIN)/bin/$(ARCH)-conda-linux-gnu-g++ \
	  LDFLAGS="-static-libstdc++ -static-libgcc") \
	  $(PIP) wheel $(BUILD)$(GLIBC) --wheel-dir build/wheel .
	$(VENV)/bin/auditwheel repair --wheel-dir dist build/wheel/*.whl \
	  $(if $(GLIBC),--plat manylinux_$(subst .,_,$(GLIBC))_$(ARCH))

# Without its specs file, this compiler does not write its own folder into each library's RPATH.
build/toolchain-%:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge \
	  gxx_impl_linux-$(ARCH:x86_64=64)=12 sysroot_linux-$(ARCH:x86_64=64)=$*
	rm -f $@/lib/gcc/*/*/specs

install: install-$(INSTALL) $(VENV)/extra-tensorflow

install-editable: $(VENV)/group-build
	$(PIP) install $(BUILD) --editable .

install-wheel: wheel
	$(PIP) install --no-deps --force-reinstall dist/*.whl

# PyTorch and Ray are large, so their tests skip until this has run.
optional: install $(VENV)/group-exporters $(VENV)/extra-ray

models: $(VENV)/group-demo
	$(VENV)/bin/hf download --quiet Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json

# A second release of ONNX Runtime, for the test that serves two in one process.
$(VENV)/other-host: | $(VENV)/pyvenv.cfg
	$(PIP) install --no-deps --target $@ "onnxruntime==1.23.*"

# No wheel has ONNX Runtime's C header, which tests/onnx_models/test_abi.py compares ours with.
$(VENV)/host-headers: | $(VENV)/pyvenv.cfg
	micromamba create --quiet --yes --no-deps --prefix $(CURDIR)/$@ --channel conda-forge \
	  "onnxruntime-cpp=1.24.*=*cpu"

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install "pip>=25.1"

$(VENV)/group-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PIP) install --group $*
	touch $@

# These need older packages than the tests do, so they lie over .venv in an environment of their own.
$(VENV)/%/ready: pyproject.toml | $(VENV)/group-exporters
	$(VENV)/bin/python -m venv --without-pip $(@D)
	packages=$$(cd $(VENV) && echo lib/python3*/site-packages) && \
	  echo "import site; site.addsitedir('$(CURDIR)/$(VENV)/$$packages')" >$(@D)/$$packages/base.pth
	$(PIP) --python $(@D)/bin/python install --no-warn-conflicts --group $*
	touch $@

# The package is installed by now, so its name resolves to this checkout's build.
$(VENV)/extra-%: pyproject.toml | install-$(INSTALL)
	$(PIP) install "annc-opt[$*]"
	touch $@

clean:
	rm -rf $(VENV) build dist
