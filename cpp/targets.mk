.PHONY: test-cpp

# The store and the codec on their own, under the address and undefined-behaviour sanitizers.
test-cpp: $(VENV)/tools
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/cmake -S cpp -B build/cpp-tests -G Ninja \
		-DREPLAYMESH_TESTS=ON --log-level=WARNING
	$(BIN)/cmake --build build/cpp-tests --parallel 2
	$(BIN)/ctest --test-dir build/cpp-tests --parallel 2 --output-on-failure --no-tests=error
