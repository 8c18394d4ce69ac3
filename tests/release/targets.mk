.PHONY: test-install dist surface fixtures

# Two builds of the extension, side by side. With ccache they reuse the objects of `make install`.
test-install: install
	$(BIN)/pytest -n 2 --timeout 600 tests/release/installs.py

dist: install
	rm -rf dist
	$(BIN)/python -c 'from scikit_build_core.build import build_sdist; build_sdist("dist")'
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist dist/*.tar.gz

surface: install
	$(BIN)/python -m tests.release.surface

fixtures: install
	$(BIN)/python -m tests.release.write_fixtures
