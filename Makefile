PYTHON ?= python3

.PHONY: demo test test-slow test-all demo-newest lint bench

demo: .venv/demo.stamp
	@home=$$(mktemp -d) && export FLEETD_HOME="$$home" && \
	trap '.venv/bin/fleetd reap --all --yes >/dev/null 2>&1; .venv/bin/fleetd stop 2>/dev/null; rm -rf "$$home"' EXIT && \
	unset RUNPOD_API_KEY && .venv/bin/fleetd submit configs/demo/grid.yaml --rerun

# The end-to-end tests mostly wait, so there are more workers than cores.
test: .venv/test.stamp
	.venv/bin/pytest -n 5 --dist worksteal -m 'not slow'

# The simulations run apart, one on each core. They keep the cores so busy that other tests would time out beside them.
test-slow: .venv/test.stamp .venv/skypilot/bin/sky
	.venv/bin/pytest -n 4 --dist worksteal -m slow --ignore tests/sim
	.venv/bin/pytest -n logical --dist worksteal -m slow tests/sim

test-all: test test-slow

# The wheel, with its dependencies as a user gets them today, on the newest Python that conda-forge has.
demo-newest: .venv/test.stamp
	.ci/demo-newest

# ONLY="gap fetch" picks some. It needs what the tests need, and rsync and GNU parallel.
bench: .venv/test.stamp
	OPENBLAS_NUM_THREADS=1 .venv/bin/python -m tests.bench $(ONLY)

lint: .venv/lint.stamp
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	shellcheck -x $$(find fleetd -name "*.sh") .ci/run .ci/demo-newest

.venv/bin/python:
	$(PYTHON) -m venv .venv

# On its own, because it pins what it depends on.
.venv/skypilot/bin/sky: | .venv/bin/python
	$(PYTHON) -m venv .venv/skypilot
	.venv/skypilot/bin/python -m pip install --quiet --no-compile skypilot

.venv/demo.stamp: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/%.stamp: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
