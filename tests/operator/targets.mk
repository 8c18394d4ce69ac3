.PHONY: crd

crd: install
	$(BIN)/python -m replaymesh_operator.crd > helm/replaymesh/files/crd.yaml
