.PHONY: settings-page

settings-page: install
	$(BIN)/python -m tests.docs.settings_page
