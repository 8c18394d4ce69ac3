.PHONY: test-cluster

# On a cluster of your own: make test-cluster CONTEXT=name IMAGE=repository:tag
# Only the command line counts, so that a stray variable never points the tests at a real cluster.
given = $(if $(filter command line,$(origin $(1))),$($(1)))

test-cluster: install
	tests/cluster/run "$(call given,CONTEXT)" "$(call given,IMAGE)"
