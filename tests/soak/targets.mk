.PHONY: soak

soak: install
	$(BIN)/pytest tests/soak --timeout 900 --capture no
