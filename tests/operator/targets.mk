.PHONY: crd

# By way of another file, so that a generator that fails leaves the old one whole.
crd: install
	mkdir -p build
	$(BIN)/python -m replaymesh_operator.crd > build/crd.yaml
	mv build/crd.yaml helm/replaymesh/files/crd.yaml
