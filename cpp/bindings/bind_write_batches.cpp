// Write batches that a client makes of what a table gave out: for archives, loads and returns.

#include "bindings/python.hpp"
#include "store/batch_chain.hpp"
#include "store/give_back.hpp"

namespace replaymesh::bindings {

void bind_write_batches(py::module_& module) {
  py::class_<BatchChain>(module, "BatchChain")
      .def(py::init<std::shared_ptr<Layout>>())
      .def("link", [](BatchChain& self, py::handle batch, py::handle provenance) {
        PackedBatch linked = self.link(Borrowed(batch).bytes(), Borrowed(provenance).bytes());
        return py::make_tuple(to_memoryview(std::move(linked.batch)), to_bytes(linked.provenance));
      });
  module.def("batch_from_excerpt", [](const Layout& layout, py::handle excerpt, py::handle sidecar,
                                      size_t skip, u32 max_times_sampled) {
    GivenBack given =
        batch_from_excerpt(layout, Borrowed(excerpt).bytes(), Borrowed(sidecar).as<DrawnItem>(),
                           skip, max_times_sampled);
    return py::make_tuple(to_memoryview(std::move(given.used_up.batch)),
                          to_bytes(given.used_up.provenance), given.used_up.item_count,
                          to_bytes(given.other_ids));
  });
  module.def("relabel", [](py::handle packed, u64 salt, py::handle arrivals) {
    Provenance provenance = Provenance::parse(Borrowed(packed).bytes());
    for (StreamPlace& place : provenance.places) place.key = mixed(salt, place.key);
    provenance.arrivals = Borrowed(arrivals).as<u64>().unpacked();
    return to_bytes(provenance.packed());
  });
}

}  // namespace replaymesh::bindings
