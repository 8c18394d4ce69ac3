// Overwriting a table's mutable fields, and what the log keeps of that.

#include "bindings/python.hpp"
#include "store/table.hpp"

namespace replaymesh::bindings {

void bind_overwrites(py::module_& module) {
  module.def("overwrite", [](Table& table, py::handle request, double clock) {
    const Borrowed bytes(request);
    const ReleaseGilFor copying(bytes.bytes().size());
    return table.overwrites().apply(bytes.bytes(), clock);
  });
  module.def("unsaved_overwrites", [](Table& table) { return table.overwrites().unsaved_count(); });
  module.def("take_overwrites", [](Table& table, size_t max_bytes) {
    return to_memoryview(table.overwrites().take_unsaved(max_bytes));
  });
  module.def("take_overwrites_cut_by",
             [](Table& table, py::handle batch, py::handle provenance, size_t max_bytes) {
               const Borrowed bytes(batch);
               const WriteBatch piece(table.layout(), bytes.bytes(), Borrowed(provenance).bytes());
               auto [saved, are_all] = table.overwrites().take_cut_by(piece, max_bytes);
               return py::make_tuple(to_memoryview(std::move(saved)), are_all);
             });
  module.def("replay_overwrites", [](Table& table, py::handle saved) {
    table.overwrites().replay(Borrowed(saved).bytes());
  });
}

}  // namespace replaymesh::bindings
