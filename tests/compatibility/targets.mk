RELEASES := $(shell grep '^[0-9a-f]' tests/compatibility/releases.txt)
INSTALL_RELEASES := $(addprefix install-release-,$(RELEASES))
INSTALL_COMMIT := tests/compatibility/install-commit $(BIN)/python

.PHONY: test-compatibility install-releases $(INSTALL_RELEASES)

$(INSTALL_RELEASES): install-release-%: $(VENV)/tools
	@$(INSTALL_COMMIT) $* .venv-release-$*

install-releases: $(INSTALL_RELEASES)

test-compatibility: bytecode install-releases
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal --timeout 300 tests/compatibility
