.PHONY: test-install test-oldest test-newest dist surface fixtures

# Two builds of the extension, side by side. With ccache they reuse the objects of `make install`.
test-install: install
	$(BIN)/pytest -n 2 --timeout 600 tests/release/installs.py

NEWEST_PYTHON := 3.14
# The extras that `make test` uses, and its own tools. The operator's are pinned, so it has no oldest.
VERSIONED := numpy pyzmq msgspec prometheus-client PyYAML xxhash greenlet gymnasium ml_dtypes \
	obstore pillow pyarrow simplejpeg hypothesis psutil pytest pytest-timeout pytest-xdist scipy
TESTS ?= tests

.venv-oldest/tools: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(PYTHON) tests/release/oldest.py >$(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/constraints.txt $(VERSIONED)
	touch $@

.venv-newest/tools: pyproject.toml
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels \
		--channel conda-forge python=$(NEWEST_PYTHON) pip
	$(@D)/bin/pip install --quiet $(VERSIONED)
	touch $@

test-oldest: IGNORED := --ignore tests/operator
test-newest: EXTRAS := [operator]

# `make test` with the oldest dependencies that pyproject.toml admits, or with the newest of all.
test-oldest test-newest: test-%: .venv-%/tools
	.venv-$*/bin/pip install --quiet ".$(EXTRAS)"
	OMP_NUM_THREADS=1 .venv-$*/bin/pytest --numprocesses 3 --dist worksteal \
		-m "not load and not thorough" $(IGNORED) $(TESTS)

dist: install
	rm -rf dist
	$(BIN)/python -c 'from scikit_build_core.build import build_sdist; build_sdist("dist")'
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist dist/*.tar.gz

surface: install
	$(BIN)/python -m tests.release.surface

fixtures: install
	$(BIN)/python -m tests.release.write_fixtures
