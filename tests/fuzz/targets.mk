# `make fuzz` runs every target for FUZZ_SECONDS; `make fuzz-log` runs one. They need clang with its
# sanitizer runtime (Debian: clang, libclang-rt-dev). An input that breaks one is left in $(FUZZ).
FUZZ_SECONDS ?= 600
FUZZ_CXX ?= clang++
FUZZ := build/fuzz
FUZZ_PYTHON := wire sockets relay log spill archive values documents
FUZZ_NATIVE := table stages spilling excerpt codec
FUZZ_HEADERS := $(wildcard cpp/store/*.hpp cpp/codec/*.hpp)
FUZZ_OBJECTS := $(patsubst cpp/%.cpp,$(FUZZ)/%.o,$(wildcard cpp/store/*.cpp cpp/codec/*.cpp))
FUZZ_COMPILE := $(FUZZ_CXX) -std=c++20 -O1 -gline-tables-only -fPIC -Icpp -D_GLIBCXX_ASSERTIONS \
	-fsanitize=address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all
# Inputs are small, so a large allocation can only come from believing a claimed length.
FUZZ_FLAGS = -max_total_time=$(FUZZ_SECONDS) -max_len=16384 -len_control=0 -timeout=60 \
	-malloc_limit_mb=128 -print_funcs=0 -print_final_stats=1 -artifact_prefix=$(FUZZ)/$*-

.PHONY: fuzz $(addprefix fuzz-,$(FUZZ_PYTHON) $(FUZZ_NATIVE))

fuzz: $(addprefix fuzz-,$(FUZZ_PYTHON) $(FUZZ_NATIVE))

$(addprefix fuzz-,$(FUZZ_PYTHON)): fuzz-%: install $(FUZZ)/_store.so $(FUZZ)/_sockets.so $(FUZZ)/atheris
	PYTHONPATH=$(FUZZ)/atheris OMP_NUM_THREADS=1 \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=32 \
	LD_PRELOAD="$(FUZZ)/atheris/asan_with_fuzzer.so libstdc++.so.6" \
	$(BIN)/python -m tests.fuzz $* $(FUZZ) $(FUZZ)/corpus/$* $(FUZZ_FLAGS)

$(addprefix fuzz-,$(FUZZ_NATIVE)): fuzz-%: $(FUZZ)/%_fuzzer
	mkdir -p $(FUZZ)/corpus/$*
	$< $(FUZZ)/corpus/$* $(FUZZ_FLAGS)

$(FUZZ)/%.o: cpp/%.cpp $(FUZZ_HEADERS)
	mkdir -p $(@D)
	$(FUZZ_COMPILE) -fsanitize=fuzzer-no-link -c $< -o $@

$(FUZZ)/%_fuzzer: cpp/fuzz/%_fuzzer.cpp $(wildcard cpp/fuzz/*.hpp) cpp/tests/pipeline.hpp $(FUZZ_OBJECTS)
	$(FUZZ_COMPILE) -fsanitize=fuzzer $< $(FUZZ_OBJECTS) -o $@

# As one translation unit, so that pybind11's headers are compiled once.
$(FUZZ)/bindings.o: $(wildcard cpp/bindings/*) $(FUZZ_HEADERS) | $(VENV)/tools
	mkdir -p $(@D)
	printf '#include "%s"\n' $(filter %.cpp,$^) | \
	$(FUZZ_COMPILE) -O0 -fvisibility=hidden $$($(BIN)/python -m pybind11 --includes) -x c++ -c - -o $@

$(FUZZ)/_store.so: $(FUZZ)/bindings.o $(FUZZ_OBJECTS)
	$(FUZZ_CXX) -shared $^ -o $@

$(FUZZ)/_sockets.so: $(wildcard cpp/sockets/*) | $(VENV)/tools
	mkdir -p $(@D)
	$(FUZZ_COMPILE) -fsanitize=fuzzer-no-link $$($(BIN)/python -m pybind11 --includes) \
		-c cpp/sockets/module.cpp -o $(FUZZ)/sockets.o
	$(FUZZ_CXX) -shared $(FUZZ)/sockets.o -o $@

$(FUZZ)/atheris: tests/fuzz/requirements.txt | $(VENV)/tools
	$(BIN)/pip install --quiet --upgrade --target $@ -r $<
	touch $@
