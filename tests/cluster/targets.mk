.PHONY: test-cluster cluster-image cluster-images

TESTCLUSTER := tests/cluster/testcluster

# On a cluster of your own: make test-cluster CONTEXT=name IMAGE=repository:tag
# Only the command line counts, so that a stray variable never points the tests at a real cluster.
given = $(if $(filter command line,$(origin $(1))),$($(1)))

# Apart from the rest, so that it can compile while the releases do.
cluster-image:
	$(TESTCLUSTER) install
	$(TESTCLUSTER) down
	TESTCLUSTER_NAME=second $(TESTCLUSTER) down
	$(TESTCLUSTER) build-image . replaymesh:test --jobs 2 --quiet

# All that test-cluster needs before it starts a cluster. It takes seconds when nothing has changed.
cluster-images: cluster-image install-releases install-seaweedfs
	for commit in $(RELEASES); do \
	  $(TESTCLUSTER) build-image .venv-release-$$commit/lib/python3*/site-packages replaymesh:$$commit \
	    --file $(CURDIR)/tests/cluster/release.Dockerfile --build-arg COMMIT=$$commit --quiet || exit; \
	done
	$(TESTCLUSTER) preload replaymesh:test $(addprefix replaymesh:,$(RELEASES))

test-cluster: install $(if $(call given,CONTEXT),,cluster-images)
	tests/cluster/run "$(call given,CONTEXT)" "$(call given,IMAGE)"
