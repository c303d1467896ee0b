VENV ?= .venv
PIP_OPTIONS ?=
BIN := $(VENV)/bin
PYTHON_VERSION := $(shell cat .python-version)
NEWEST_PYTHON_VERSION := 3.15

# All the goals of one call share one installation, so parallel jobs never run pip at the same time.
comma := ,
EXTRAS := $(if $(filter-out run,$(MAKECMDGOALS)),dev$(if $(CI),$(comma)chronos))
EXTRAS := $(EXTRAS)$(if $(filter benchmarks,$(MAKECMDGOALS)),$(comma)peers)
INSTALLED := $(VENV)/.installed-$(EXTRAS)

.PHONY: run test quick lint test-wheel reference sample signatures benchmarks

run: $(INSTALLED)
	$(BIN)/streamlit run app.py

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

quick: $(INSTALLED)
	$(BIN)/pytest -m quick

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# `make test` runs the wheel on PYTHON_VERSION.
test-wheel:
	scripts/test_wheel.sh $(NEWEST_PYTHON_VERSION)

reference: $(INSTALLED)
	$(BIN)/python -m trajcal.cli.reference

# Each commit of the archive adds its size to the history, so rebuild it only when its test fails.
sample: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m trajcal.cli.sample_builder

signatures: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m trajcal.cli.signature_recorder

benchmarks: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --only-binary :all: $(PIP_OPTIONS) -c constraints.txt -e ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@

# An environment that another Python made, or whose interpreter or pip is gone, is rebuilt.
VENV_VERSION := $(shell $(BIN)/python -c "import pip, sys; print(*sys.version_info[:2], sep='.')" 2>/dev/null)
ifneq ($(VENV_VERSION),$(PYTHON_VERSION))
.PHONY: $(VENV)/pyvenv.cfg
endif

$(VENV)/pyvenv.cfg:
	@python=$$(PYTHON="$(PYTHON)" scripts/find_python.sh $(PYTHON_VERSION)) && \
	echo "Creating $(VENV) with $$python" && \
	"$$python" -m venv $(if $(wildcard $@),--clear) $(VENV)
