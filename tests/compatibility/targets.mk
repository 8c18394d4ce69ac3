RELEASES := $(shell grep '^[0-9a-f]' tests/compatibility/releases.txt)
INSTALL_RELEASES := $(addprefix install-release-,$(RELEASES))
INSTALL_COMMIT := tests/compatibility/install-commit $(BIN)/python

.PHONY: test-compatibility $(INSTALL_RELEASES)

$(INSTALL_RELEASES): install-release-%: $(VENV)/tools
	@$(INSTALL_COMMIT) $* .venv-release-$*

test-compatibility: bytecode $(INSTALL_RELEASES)
	$(BIN)/pytest --numprocesses 2 --dist worksteal --timeout 300 tests/compatibility
