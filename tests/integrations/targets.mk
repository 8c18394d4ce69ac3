# PyTorch is large, so it and what needs it have a venv of their own.
INTEGRATIONS := .venv-integrations

.PHONY: install-integrations test-integrations sac-comparison torchrl-comparison her-comparison \
	learning-curves

$(INTEGRATIONS)/tools: tests/integrations/requirements.txt requirements-dev.txt
	$(PYTHON) -m venv $(INTEGRATIONS)
	$(INTEGRATIONS)/bin/pip install --quiet -c requirements-dev.txt -r $< \
		greenlet ml_dtypes msgspec prometheus_client psutil pytest pytest-timeout pytest-xdist \
		PyYAML pyzmq scipy xxhash
	touch $@

# The main venv builds the extension, as a wheel that is installed here as a user would install it.
$(INTEGRATIONS)/installed: $(INTEGRATIONS)/tools $(VENV)/installed \
		$(shell find client buffer_pod -name '*.py')
	rm -rf $(INTEGRATIONS)/wheel
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip wheel --quiet --no-build-isolation --no-deps \
		--wheel-dir $(INTEGRATIONS)/wheel .
	$(INTEGRATIONS)/bin/pip install --quiet --no-deps --force-reinstall $(INTEGRATIONS)/wheel/*.whl
	touch $@

install-integrations: $(INTEGRATIONS)/installed

test-integrations: install-integrations
	OMP_NUM_THREADS=1 $(INTEGRATIONS)/bin/pytest -n 2 --dist worksteal --timeout 300 tests/integrations

sac-comparison: $(INTEGRATIONS)/installed
	$(INTEGRATIONS)/bin/python -m tests.integrations.sac_comparison

torchrl-comparison: $(INTEGRATIONS)/installed build/torchrl/_torchrl.so
	$(INTEGRATIONS)/bin/python -m tests.integrations.torchrl_comparison

her-comparison: $(INTEGRATIONS)/installed
	$(INTEGRATIONS)/bin/python -m tests.integrations.her_comparison

learning-curves: $(INTEGRATIONS)/installed
	$(INTEGRATIONS)/bin/pip install --quiet matplotlib
	$(INTEGRATIONS)/bin/python -m tests.integrations.learning_curves
