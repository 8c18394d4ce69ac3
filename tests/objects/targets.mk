.PHONY: install-seaweedfs test-objects

SEAWEEDFS_VERSION := 4.18

build/seaweedfs/$(SEAWEEDFS_VERSION):
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels \
		--channel conda-forge seaweedfs=$(SEAWEEDFS_VERSION)
	touch $@

install-seaweedfs: build/seaweedfs/$(SEAWEEDFS_VERSION)

test-objects: bytecode install-seaweedfs
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/objects
