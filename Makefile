# Each target sets up .venv when it needs to. PYTHON=python3 uses that environment as it is.
# ARGS goes to pytest: make cases ARGS="-k chunk".

ifeq ($(origin PYTHON),command line)
  ENVIRONMENT :=
  GPU_ENVIRONMENT :=
else
  PYTHON := .venv/bin/python
  ENVIRONMENT := .venv/.ready
  GPU_ENVIRONMENT := .venv/.ready-for-gpu
endif

export PYTHONPATH := $(CURDIR)/harness$(if $(PYTHONPATH),:$(PYTHONPATH))
PYTEST = $(PYTHON) -m pytest -q -n auto

.PHONY: cases test test-gpu test-deep lint clean

cases: $(ENVIRONMENT)
	$(PYTHON) -m gradharness run cases -q $(ARGS)

test: lint
	$(PYTEST) tests cases $(ARGS)

# Cases have a timeout of their own. A test that hangs in the driver fails too, with its stacks.
test-gpu: $(GPU_ENVIRONMENT)
	$(PYTHON) -m gradharness doctor --device cuda
	$(PYTEST) tests cases -m "gpu or grad_case" --grad-device=cuda \
	  -o faulthandler_timeout=180 -o faulthandler_exit_on_timeout=true $(ARGS)

# What the default run leaves out: slow cases, deeper fuzzing, and all of torch's OpInfo on sim.
test-deep: $(ENVIRONMENT)
	GRADHARNESS_ALL_OPINFO=1 $(PYTEST) tests cases --grad-slow --grad-fuzz=200 $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as lint; lint()' --no-cache
	@if command -v actionlint >/dev/null; then actionlint; else echo "no actionlint: the workflow was not checked"; fi

clean:
	rm -rf .venv .mypy_cache .pytest_cache .ruff_cache reports/*

.venv/.ready: pyproject.toml requirements-dev.txt
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install -q -r requirements-dev.txt -e .
	.venv/bin/python -m compileall -q harness
	touch $@

# Without a driver there is no point in fetching CUDA's libraries; `doctor` then says what is amiss.
.venv/.ready-for-gpu: .venv/.ready
	if nvidia-smi -L >/dev/null 2>&1; then \
	  .venv/bin/python -m pip install -q -c requirements-dev.txt -e ".[cupy,torch-cuda,jax-cuda]" \
	  && touch $@; \
	fi
