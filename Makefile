# Each target sets up .venv with what it needs. With OFFLINE=1 it uses the packages that $(PYTHON)
# has already, and downloads nothing.
PYTHON ?= python3
override PYTHON := $(shell command -v $(PYTHON))
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

# Some dependencies come as source too, and need the last two.
BUILD_TOOLS := scikit-build-core nanobind cmake ninja setuptools wheel
NATIVE_FILES := CMakeLists.txt $(shell find cmake include src ops examples/cpp -type f)
CPP_FILES = $(shell git ls-files '*.h' '*.cpp' '*.cu' '*.cuh')

.PHONY: demo test lint format clean

# WEIGHTS=folder takes the model's weights from there.
demo: $(VENV)/.installed-demo
	$(BIN)/python examples/demo.py $(if $(WEIGHTS),--weights "$(WEIGHTS)")

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(TESTS)

lint: $(VENV)/.installed-lint
	clang-format --dry-run -Werror $(CPP_FILES)
	ruff format --check
	ruff check
	mypy
	.ci/clang-tidy

format: $(VENV)/.installed-lint
	clang-format -i $(CPP_FILES)
	ruff check --select I --fix --quiet
	ruff format

clean:
	rm -rf build $(VENV)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
ifdef OFFLINE
	$(PYTHON) -c 'import sys; print("\n".join(filter(None, sys.path)))' > \
	  "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/offline.pth"
else
	$(BIN)/python -m pip install --quiet $(BUILD_TOOLS)
endif
	touch $@

$(VENV)/.installed-%: pyproject.toml $(NATIVE_FILES) | $(VENV)/.created
	$(BIN)/python -m pip install --quiet --no-build-isolation $(if $(OFFLINE),--no-index --no-deps) -e '.[$*]'
	touch $@
