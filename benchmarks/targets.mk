# make bench [ONLY=regex] [PEERS=no] [BASE=commit] [ROUNDS=5] [ROUND_SECONDS=0.5]
# make bench-links [ONLY=regex] [ROUNDS=3] [ENCRYPTION=yes]
.PHONY: bench bench-base bench-docs bench-links

BENCH_WORK := build/bench
BENCH_PEERS := $(if $(BASE)$(filter no,$(PEERS)),,.venv-reverb/installed .venv-cpprb/installed \
	.venv-valkey/installed .venv-valkey/server/installed .venv-transferqueue/installed \
	.venv-integrations/installed build/torchrl/_torchrl.so install-release-8a82d44)
# Reverb's wheel is for this Python at the latest.
PEER_PYTHON ?= python3.11

.venv-reverb/installed: PYTHON := $(PEER_PYTHON)
.venv-reverb/installed .venv-cpprb/installed .venv-atari/installed .venv-cameras/installed \
		.venv-valkey/installed .venv-transferqueue/installed: \
		.venv-%/installed: benchmarks/requirements/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

.venv-valkey/server/installed: benchmarks/requirements/valkey-server.txt | .venv-valkey/installed
	@command -v micromamba >/dev/null || \
		{ echo "Valkey is installed with micromamba: get that, or use PEERS=no" >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels \
		--channel conda-forge --file $<
	touch $@

$(BENCH_WORK)/atari.npz: GAMES := pong breakout seaquest
$(BENCH_WORK)/scrolling.npz: GAMES := riverraid
$(BENCH_WORK)/atari.npz $(BENCH_WORK)/scrolling.npz: benchmarks/record_atari.py | .venv-atari/installed
	.venv-atari/bin/python -m benchmarks.record_atari $@ $(GAMES)

$(BENCH_WORK)/cameras/recorded: benchmarks/record_cameras.py | .venv-cameras/installed
	.venv-cameras/bin/python -m benchmarks.record_cameras $(@D)
	touch $@

build/torchrl/_torchrl.so: benchmarks/torchrl_extension.py .venv-integrations/tools
	.venv-integrations/bin/python -m benchmarks.torchrl_extension

# The other commit's library, under the working tree's benchmarks.
bench-base: $(VENV)/tools
	@$(INSTALL_COMMIT) "$$BASE" .venv-base
	@.venv-base/bin/pip install --quiet -c requirements-dev.txt simplejpeg

# Unexpanded, so that a regular expression may hold $, quotes and spaces.
bench bench-links: export BENCH_ONLY := $(value ONLY)
bench: install $(BENCH_WORK)/atari.npz $(BENCH_WORK)/scrolling.npz \
		$(BENCH_WORK)/cameras/recorded $(BENCH_PEERS) $(if $(BASE),bench-base)
	$(BIN)/python -m benchmarks --only "$$BENCH_ONLY" $(if $(filter no,$(PEERS)),--no-peers) \
		$(if $(BASE),--base "$$BASE") $(if $(ROUNDS),--rounds $(ROUNDS)) \
		$(if $(ROUND_SECONDS),--seconds $(ROUND_SECONDS))

bench-links: install network-tools
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.links --only "$$BENCH_ONLY" \
		$(if $(ROUNDS),--rounds $(ROUNDS)) $(if $(filter yes,$(ENCRYPTION)),--encryption)

# Takes the last run, which must be a full one, as the published figures.
bench-docs:
	$(BIN)/python -m benchmarks.publish $(BENCH_WORK)/results.json
