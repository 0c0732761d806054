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
UV = $(PYTHON) -m uv --quiet
# A version, which uv finds or downloads, or the path of an interpreter.
NEWEST_PYTHON ?= 3.13
# The five reported bugs that the harness was written to catch.
REPORTED_BUGS = $(patsubst %,cases/%.yaml,chunk componentarray_dot oneelement_matmul restructure struct_wrapped)

.PHONY: cases test test-gpu test-deep test-lowest test-newest-jax test-unpinned field hunt lint clean

# The five reported bugs come first, so that their verdict does not wait for the whole library.
cases: $(ENVIRONMENT)
	$(if $(ARGS),,-$(PYTHON) -m gradharness run $(REPORTED_BUGS) -q --grad-fuzz=0)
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

# The next three each make an environment afresh, in .venvs, and report to a folder of their name.
TEST_THERE = .venvs/$@/bin/python -m pytest -q -n auto --grad-report=reports/$@

# The lower bound of each dependency in pyproject.toml, with the tests that depend on one.
test-lowest: $(ENVIRONMENT)
	$(UV) venv --clear --python 3.11 .venvs/$@
	$(UV) pip install --python .venvs/$@ --resolution lowest-direct \
	  -r pyproject.toml --extra torch --extra jax --extra bisect \
	  $(shell grep array-api-strict requirements-dev.txt)
	$(TEST_THERE) tests/backends --ignore tests/backends/torch/test_opinfo.py tests/conformance \
	  tests/cli/bisect/test_releases.py $(REPORTED_BUGS) cases/ops/indexing.yaml $(ARGS)

# Pinned, so that a new release cannot fail a change that has nothing to do with it.
test-newest-jax: $(ENVIRONMENT)
	$(UV) venv --clear --python $(NEWEST_PYTHON) .venvs/$@
	$(UV) pip install --python .venvs/$@ -r pyproject.toml --extra jax -c requirements-newest-jax.txt
	$(TEST_THERE) tests/backends/jax tests/conformance $(REPORTED_BUGS) -k jax $(ARGS)

# Every test, on whatever is newest today.
test-unpinned: $(ENVIRONMENT)
	$(UV) venv --clear --python $(NEWEST_PYTHON) .venvs/$@
	sed 's/==.*//' requirements-dev.txt | $(UV) pip install --python .venvs/$@ -r - -e .
	$(TEST_THERE) tests cases $(ARGS)

# The benchmarks on public libraries, with no GPU: make field ARGS="--jobs 4".
field: .venvs/field/.ready
	CUDA_VISIBLE_DEVICES= .venvs/field/bin/python benchmarks/field/table.py $(ARGS)

# Sweeps the frameworks that are installed: make hunt PYTHON=python3 ARGS="opinfo --device cuda".
hunt: $(ENVIRONMENT)
	$(PYTHON) benchmarks/field/hunt.py $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as lint; lint()' --no-cache
	@if command -v actionlint >/dev/null; then actionlint; else echo "no actionlint: the workflow was not checked"; fi

clean:
	rm -rf .venv .venvs .mypy_cache .pytest_cache .ruff_cache reports/*

.venv/.ready: pyproject.toml requirements-dev.txt
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install -q -r requirements-dev.txt -e .
	.venv/bin/python -m compileall -q harness
	touch $@

.venvs/field/.ready: pyproject.toml benchmarks/field/requirements.txt | $(ENVIRONMENT)
	$(UV) venv --clear --python 3.11 $(@D)
	$(UV) pip install --compile-bytecode --python $(@D) -r pyproject.toml -r benchmarks/field/requirements.txt
	touch $@

# Without a driver there is no point in fetching CUDA's libraries; `doctor` then says what is amiss.
.venv/.ready-for-gpu: .venv/.ready
	if nvidia-smi -L >/dev/null 2>&1; then \
	  .venv/bin/python -m pip install -q -c requirements-dev.txt -e ".[cupy,torch-cuda,jax-cuda]" \
	  && touch $@; \
	fi
