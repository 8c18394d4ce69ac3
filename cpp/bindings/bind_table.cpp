// A Table has no lock of its own: its engine is used by one thread at a time.

#include "bindings/excerpts.hpp"

namespace replaymesh::bindings {

namespace {

using namespace py::literals;

Selection selection_named(const std::string& name) {
  return enum_named<Selection>(name,
                               {"prioritized", "uniform", "fifo", "lifo", "highest", "lowest"});
}

std::vector<u32> columns_in(py::handle buffer) {
  const Borrowed bytes(buffer);
  const auto packed = bytes.as<u32>();
  std::vector<u32> columns(packed.size());
  for (size_t index = 0; index < columns.size(); ++index) columns[index] = packed[index];
  return columns;
}

void bind_writing(py::class_<Table>& table) {
  table
      .def(
          "configure",
          [](Table& self, size_t capacity, double alpha, double epsilon, double priority_decay,
             i64 lowest_version, i64 highest_version) {
            self.configure(
                {capacity, {alpha, epsilon}, priority_decay, lowest_version, highest_version});
          },
          "capacity"_a, "alpha"_a, "epsilon"_a, "priority_decay"_a, "lowest_version"_a,
          "highest_version"_a)
      .def("insert",
           [](Table& self, py::handle batch, Lane lane, size_t skip, size_t max_items, bool closes,
              double now) {
             const Borrowed bytes(batch);
             const ReleaseGilFor copying(bytes.bytes().size());
             return self.insert(bytes.bytes(), {lane, skip, max_items, closes, now});
           })
      .def("update",
           [](Table& self, py::handle updates) {
             self.update(Borrowed(updates).as<PriorityUpdate>());
           })
      .def("erase", [](Table& self, py::handle ids) { return self.erase(Borrowed(ids).as<u64>()); })
      .def("shrink_to", &Table::shrink_to)
      .def("close_lane", [](Table& self, Lane lane) { self.blocks().close_lane(lane); })
      .def("close_blocks", [](Table& self) { self.blocks().close_all(/*only_if_empty=*/false); });
}

void bind_reading(py::class_<Table>& table) {
  table
      .def("draw",
           [](Table& self, size_t count, u64 seed, py::handle columns, size_t max_bytes,
              double now) {
             const std::vector<Slot> slots = self.pick(count, seed);
             py::object excerpt = excerpt_of(self, slots, columns_in(columns), max_bytes);
             if (!excerpt.is_none()) self.note_drawn(slots, now);
             return py::make_tuple(
                 excerpt, to_bytes(self.leases() ? self.ids_of(slots) : std::vector<u64>{}));
           })
      .def("end_lease", [](Table& self, py::handle ids,
                           bool delivered) { self.end_lease(Borrowed(ids).as<u64>(), delivered); })
      .def("first_missing",
           [](const Table& self, py::handle ids) -> std::optional<size_t> {
             const std::vector<Slot> slots = self.find(Borrowed(ids).as<u64>());
             const auto found = std::ranges::find(slots, kNoSlot);
             return found == slots.end() ? std::nullopt : std::optional(found - slots.begin());
           })
      .def("get",
           [](const Table& self, py::handle ids, py::handle columns, size_t max_bytes) {
             const std::vector<Slot> slots = self.find(Borrowed(ids).as<u64>());
             if (std::ranges::count(slots, kNoSlot)) throw InvalidInput("an item is not here");
             return excerpt_of(self, slots, columns_in(columns), max_bytes);
           })
      .def("ids_in_order",
           [](const Table& self, u64 begin, u64 end, size_t max_items) {
             return to_bytes(self.ids_of(self.in_order({begin, end, max_items})));
           })
      .def("export",
           [](const Table& self, u64 begin, u64 end, size_t max_items, size_t max_bytes,
              u32 block_items, size_t block_bytes, bool skip_leased) {
             Export result = self.export_items({begin, end, max_items}, max_bytes,
                                               {block_items, block_bytes}, skip_leased);
             return py::make_tuple(to_memoryview(std::move(result.batch)), to_bytes(result.ids));
           })
      .def("measure",
           [](Table& self) {
             return std::tuple(self.size(), self.candidates(), self.total_weight(), self.bytes(),
                               self.blocks().open_count());
           })
      .def("next_id", &Table::next_id)
      .def("pinned_bytes", [](Table& self) { return self.blocks().pinned_bytes(); })
      .def("take_counters", [](Table& self) {
        const Counters taken = std::exchange(self.counters, {});
        return std::tuple(taken.evicted_for_capacity, taken.evicted_for_memory,
                          taken.evicted_for_policy_lag, taken.stale_updates, taken.drawn,
                          taken.drawn_age_seconds);
      });
}

void bind_logging(py::class_<Table>& table) {
  table.def("record_changes", &Table::record_changes)
      .def("take_changes",
           [](Table& self) {
             const Changes changes = self.take_changes();
             return py::make_tuple(to_bytes(changes.added), to_bytes(changes.removed),
                                   changes.default_priority);
           })
      .def("take_unsaved",
           [](Table& self, size_t slot_count) {
             const auto [states, has_ended] = self.take_unsaved(slot_count);
             return py::make_tuple(to_bytes(states), has_ended);
           })
      .def("states_of",
           [](const Table& self, py::handle ids) {
             return to_bytes(self.states_of(Borrowed(ids).as<u64>()));
           })
      .def("replay_insert",
           [](Table& self, py::handle batch, Lane lane, size_t skip, size_t count, bool closes,
              double now, py::handle id_runs, double default_priority) {
             self.replay_insert(Borrowed(batch).bytes(), {lane, skip, count, closes, now},
                                Borrowed(id_runs).as<IdRun>(), default_priority);
           })
      .def("replay_export", [](Table& self, py::handle batch,
                               double now) { self.replay_export(Borrowed(batch).bytes(), now); })
      .def("replay_states",
           [](Table& self, py::handle states) {
             self.replay_states(Borrowed(states).as<ItemState>());
           })
      .def("replay_removal", [](Table& self, py::handle id_runs) {
        self.replay_removal(Borrowed(id_runs).as<IdRun>());
      });
}

}  // namespace

void bind_table(py::module_& module) {
  module.attr("ID_COUNTER_BITS") = kIdCounterBits;
  py::class_<IdCounter, std::shared_ptr<IdCounter>>(module, "IdCounter")
      .def(py::init<u64>())
      .def_readwrite("next", &IdCounter::next);
  py::class_<Table> table(module, "Table");
  table.def(py::init([](std::shared_ptr<Layout> layout, const std::string& sampler,
                        const std::string& remover, u32 max_times_sampled,
                        std::shared_ptr<IdCounter> ids, u64 seed) {
    const FixedSettings fixed{selection_named(sampler), selection_named(remover),
                              max_times_sampled};
    return std::make_unique<Table>(std::move(layout), fixed, std::move(ids), seed);
  }));
  bind_writing(table);
  bind_reading(table);
  bind_logging(table);
}

}  // namespace replaymesh::bindings
