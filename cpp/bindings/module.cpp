// The `replaymesh.model._store` extension. `_store.pyi` describes it.

#include "bindings/python.hpp"

namespace replaymesh::bindings {

namespace {

void raise_as(const char* error_class, const std::exception& error) {
  py::set_error(py::module_::import("replaymesh.model.errors").attr(error_class), error.what());
}

}  // namespace

PYBIND11_MODULE(_store, module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const InvalidInput& error) {
      raise_as("InvalidInput", error);
    } catch (const Malformed& error) {
      raise_as("ProtocolError", error);
    }
  });
  bind_layout(module);
  bind_write_queue(module);
  bind_table(module);
  bind_batches(module);
  bind_updates(module);
  bind_write_batches(module);
  bind_spilling(module);
  bind_steps(module);
  bind_overwrites(module);
  bind_stages(module);
}

}  // namespace replaymesh::bindings
