// A table's stages, and the leases that users ask for.

#include "bindings/python.hpp"
#include "store/table.hpp"

namespace replaymesh::bindings {

void bind_stages(py::module_& module) {
  module.def("stage_counts", [](Table& table) {
    std::vector<std::tuple<size_t, size_t, size_t, size_t>> counts;
    for (const auto& [items, leased, bytes] : table.stages().counts()) {
      const size_t waiting = table.selector_at(static_cast<u32>(counts.size())).candidates();
      counts.emplace_back(items, waiting, leased, bytes);
    }
    return std::pair(counts, table.stages().first_to_end().first);
  });
  module.def("oldest_arrivals", [](Table& table, u32 stage, size_t count) {
    return to_bytes(table.oldest_arrivals(stage, count));
  });
  module.def("grantable", [](const Table& table, py::handle ids, std::optional<u32> stage,
                             u64 holder, double until, bool is_new) {
    return to_bytes(table.grantable(Borrowed(ids).as<u64>(), {stage, holder, until, is_new}));
  });
  module.def("grant", [](Table& table, py::handle leases, bool are_attempts) {
    table.grant(Borrowed(leases).as<Lease>(), are_attempts);
  });
  module.def("leases_of", [](const Table& table, py::handle ids) {
    return to_bytes(table.leases_of(Borrowed(ids).as<u64>()));
  });
  module.def("expire_leases", [](Table& table, double clock, u32 max_attempts) {
    return to_bytes(table.expire_leases(clock, max_attempts));
  });
  module.def("acknowledge", [](Table& table, py::handle ids) {
    return to_bytes(table.acknowledge(Borrowed(ids).as<u64>()));
  });
  module.def("acknowledged_among", [](const Table& table, py::handle ids) {
    return to_bytes(table.acknowledged_among(Borrowed(ids).as<u64>()));
  });
  module.def("replay_acknowledgement", [](Table& table, py::handle states) {
    table.replay_acknowledgement(Borrowed(states).as<ItemState>());
  });
  module.def("advance", [](Table& table, const Layout& of_stage, u32 stage, py::handle ids,
                           py::handle values, size_t max_item_bytes, double now, double clock) {
    const Borrowed id_bytes(ids), bytes(values);
    Advance advance;
    {
      const ReleaseGilFor copying(bytes.bytes().size());
      advance = table.advance(of_stage, stage, id_bytes.as<u64>(), bytes.bytes(), max_item_bytes,
                              now, clock);
    }
    return py::make_tuple(to_bytes(advance.ids), advance.too_early);
  });
}

}  // namespace replaymesh::bindings
