.PHONY: network-tools test-network test-one-address

network-tools:
	@{ command -v ip && command -v tc && command -v setpriv; } >/dev/null || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends iproute2 util-linux; }

# Tests on slow links mostly wait, so many run at once. Those marked `load` fill a fast link.
test-network: bytecode network-tools
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/network --numprocesses 10 --dist worksteal -m "not load"
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/network --numprocesses 2 -m load

# The contract tests again, with every client kept to the one address that it was given.
test-one-address: bytecode
	REPLAYMESH_DIRECT=false OMP_NUM_THREADS=1 $(BIN)/pytest tests/contract --numprocesses 3 \
		--dist worksteal -k "not in-process"
