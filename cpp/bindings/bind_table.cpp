// A Table has no lock of its own: its engine is used by one thread at a time.

#include "bindings/excerpts.hpp"

namespace replaymesh::bindings {

namespace {

using namespace py::literals;

Selection selection_named(const std::string& name) {
  return enum_named<Selection>(name,
                               {"prioritized", "uniform", "fifo", "lifo", "highest", "lowest"});
}

std::vector<Slot> slots_of(const Table& table, py::handle ids) {
  std::vector<Slot> slots = table.find(Borrowed(ids).as<u64>());
  if (std::ranges::count(slots, kNoSlot)) throw InvalidInput("an item is not here");
  return slots;
}

py::tuple take_outcome(Table& table) {
  const Counters counters = std::exchange(table.counters, {});
  const Changes changes = table.take_changes();
  return py::make_tuple(table.size(), counters.evicted_for_capacity, counters.evicted_for_memory,
                        counters.evicted_for_policy_lag, to_bytes(changes.added),
                        to_bytes(changes.removed),
                        std::isnan(changes.default_priority) ? 1 : changes.default_priority,
                        counters.evicted_for_volume);
}

py::object write(Table& table, py::handle batch, Lane lane, size_t skip, size_t max_items,
                 bool closes, double now, py::handle provenance, double clock, size_t max_bytes,
                 bool may_evict, size_t max_spilled_bytes) {
  const Borrowed bytes(batch), sidecar(provenance);
  const u64 first_id = table.next_id();
  std::optional<size_t> count;
  try {
    const ReleaseGilFor copying(bytes.bytes().size());
    count =
        table.insert(bytes.bytes(), {lane, skip, max_items, closes, now, clock, sidecar.bytes()});
    if (count && table.exceeds(max_bytes, max_spilled_bytes)) {
      table.shrink_to(max_bytes, may_evict, max_spilled_bytes);
    }
  } catch (const std::bad_alloc&) {
    // The writer will send these items again, so none of them may stay.
    const IdRun added{first_id, table.next_id() - first_id};
    table.replay_removal(Packed<IdRun>({reinterpret_cast<const u8*>(&added), sizeof added}));
    table.close_lane(lane);
    take_outcome(table);
    throw;
  }
  if (!count) return py::none();
  return py::make_tuple(*count, table.first_arrival(), take_outcome(table));
}

ExcerptForm form_of(bool whole, bool narrows) {
  return whole ? ExcerptForm::kWhole : narrows ? ExcerptForm::kNarrow : ExcerptForm::kWide;
}

Holes* holes_in(HoleList* list) { return list ? &list->holes : nullptr; }

py::tuple drawn(Table& table, std::span<const Slot> slots, const py::object& excerpt, double now,
                bool whole, bool with_ids) {
  const py::bytes sidecar = whole ? to_bytes(table.describe(slots)) : py::bytes();
  const double age_seconds = excerpt.is_none() ? 0 : table.note_drawn(slots, now);
  return py::make_tuple(excerpt, with_ids ? to_bytes(table.ids_of(slots)) : py::bytes(),
                        age_seconds, sidecar);
}

py::tuple draw(Table& table, size_t count, u64 seed, py::handle columns, size_t max_bytes,
               double now, bool whole, bool narrows, HoleList* holes) {
  const std::vector<Slot> slots = table.pick(count, seed);
  const py::object excerpt = excerpt_of(table, slots, columns_in(columns), max_bytes,
                                        form_of(whole, narrows), holes_in(holes));
  return drawn(table, slots, excerpt, now, whole, table.leases());
}

py::tuple draw_part(Table& table, size_t count, u64 seed, py::handle packed_columns,
                    size_t max_bytes, double now, bool whole, bool narrows, HoleList* holes,
                    size_t part_bytes, size_t uncut_bytes, py::handle excluded, u32 stage) {
  const std::vector<u32> columns = columns_in(packed_columns);
  const ExcerptForm form = form_of(whole, narrows);
  const std::vector<Slot> slots = table.pick_part(
      count, seed, Borrowed(excluded).as<u64>(),
      [&](std::span<const Slot> all) {
        return items_in_part(table.layout(), table.sources_of(all), columns, form,
                             {part_bytes, uncut_bytes});
      },
      stage);
  const py::object excerpt = excerpt_of(table, slots, columns, max_bytes, form, holes_in(holes));
  return drawn(table, slots, excerpt, now, whole, /*with_ids=*/true);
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
      .def(
          "insert",
          [](Table& self, py::handle batch, Lane lane, size_t skip, size_t max_items, bool closes,
             double now, py::handle provenance, double clock) {
            const Borrowed bytes(batch), sidecar(provenance);
            const ReleaseGilFor copying(bytes.bytes().size());
            return self.insert(bytes.bytes(),
                               {lane, skip, max_items, closes, now, clock, sidecar.bytes()});
          },
          "batch"_a, "lane"_a, "skip"_a, "max_items"_a, "closes"_a, "now"_a,
          "provenance"_a = py::bytes(), "clock"_a = 0.0)
      .def("write", &write)
      .def("update",
           [](Table& self, py::handle updates) {
             return self.update(Borrowed(updates).as<PriorityUpdate>());
           })
      .def("erase", [](Table& self, py::handle ids) { return self.erase(Borrowed(ids).as<u64>()); })
      .def("shrink_to", &Table::shrink_to, "max_bytes"_a, "may_evict"_a,
           "max_spilled_bytes"_a = SIZE_MAX)
      .def("close_lane", &Table::close_lane)
      .def("close_blocks", &Table::close_blocks);
}

void bind_reading(py::class_<Table>& table) {
  table
      .def("draw", &draw, "count"_a, "seed"_a, "columns"_a, "max_bytes"_a, "now"_a,
           "whole"_a = false, "narrows"_a = false, "holes"_a = nullptr)
      .def("draw_part", &draw_part)
      .def("count_in_part",
           [](const Table& self, py::handle ids, py::handle columns, bool narrows,
              size_t part_bytes, size_t uncut_bytes) {
             return items_in_part(self.layout(), self.sources_of(slots_of(self, ids)),
                                  columns_in(columns), form_of(false, narrows),
                                  {part_bytes, uncut_bytes});
           })
      .def("end_lease", [](Table& self, py::handle ids,
                           bool delivered) { self.end_lease(Borrowed(ids).as<u64>(), delivered); })
      .def("step_counts",
           [](const Table& self, py::handle ids) {
             return to_bytes(self.step_counts(Borrowed(ids).as<u64>()));
           })
      .def("first_missing",
           [](const Table& self, py::handle ids) -> std::optional<size_t> {
             const std::vector<Slot> slots = self.find(Borrowed(ids).as<u64>());
             const auto found = std::ranges::find(slots, kNoSlot);
             return found == slots.end() ? std::nullopt : std::optional(found - slots.begin());
           })
      .def(
          "get",
          [](const Table& self, py::handle ids, py::handle columns, size_t max_bytes, bool narrows,
             HoleList* holes) {
            return excerpt_of(self, slots_of(self, ids), columns_in(columns), max_bytes,
                              form_of(false, narrows), holes_in(holes));
          },
          "ids"_a, "columns"_a, "max_bytes"_a, "narrows"_a = false, "holes"_a = nullptr)
      .def(
          "ids_in_order",
          [](const Table& self, u64 begin, u64 end, size_t max_items) {
            const std::vector<Slot> slots = self.by_id({begin, end});
            return to_bytes(self.ids_of(std::span(slots).first(std::min(max_items, slots.size()))));
          })
      .def("has_any", [](Table& self, u64 begin, u64 end) { return self.has_any({begin, end}); })
      .def("ids_by_age",
           [](const Table& self, u64 begin, u64 end, size_t max_items) {
             return to_bytes(self.ids_of(self.by_age({begin, end}, max_items)));
           })
      .def("arrivals_of",
           [](const Table& self, py::handle ids) {
             std::vector<u64> arrivals;
             for (Slot slot : slots_of(self, ids))
               arrivals.push_back(self.index().arrival_of(slot));
             return to_bytes(arrivals);
           })
      .def("count_older",
           [](const Table& self, u64 arrival) { return self.index().count_older(arrival); })
      .def("highest_version", [](const Table& self) { return self.blocks().highest_version(); })
      .def("measure",
           [](Table& self) {
             const u64 oldest =
                 self.size() > 0 ? self.index().arrival_of(self.index().oldest()) : 0;
             return std::tuple(self.size(), self.candidates(), self.total_weight(), self.bytes(),
                               self.blocks().open_count(), oldest, self.blocks().spilled_bytes());
           })
      .def("pinned_bytes", [](Table& self) { return self.blocks().pinned_bytes(); });
}

void bind_logging(py::class_<Table>& table) {
  table.def("record_changes", &Table::record_changes)
      .def("take_outcome", &take_outcome)
      .def("take_unsaved",
           [](Table& self, size_t slot_count) {
             const auto [states, has_ended] = self.take_unsaved(slot_count);
             return py::make_tuple(to_bytes(states), has_ended);
           })
      .def("states_of",
           [](const Table& self, py::handle ids) {
             return to_bytes(self.states_of(Borrowed(ids).as<u64>()));
           })
      .def(
          "replay_insert",
          [](Table& self, py::handle batch, Lane lane, size_t skip, size_t count, bool closes,
             double now, py::handle id_runs, double default_priority, py::handle provenance,
             u64 first_arrival, double clock) {
            const Borrowed sidecar(provenance);
            self.replay_insert(Borrowed(batch).bytes(),
                               {lane, skip, count, closes, now, clock, sidecar.bytes()},
                               Borrowed(id_runs).as<IdRun>(), default_priority, first_arrival);
          },
          "batch"_a, "lane"_a, "skip"_a, "count"_a, "closes"_a, "now"_a, "id_runs"_a,
          "default_priority"_a, "provenance"_a = py::bytes(), "first_arrival"_a = 0,
          "clock"_a = 0.0)
      .def(
          "replay_export",
          [](Table& self, py::handle batch, double now, py::handle provenance, double clock) {
            self.replay_export(Borrowed(batch).bytes(), Borrowed(provenance).bytes(), now, clock);
          },
          "batch"_a, "now"_a, "provenance"_a = py::bytes(), "clock"_a = 0.0)
      .def("replay_states",
           [](Table& self, py::handle states) {
             self.replay_states(Borrowed(states).as<ItemState>());
           })
      .def("replay_removal", [](Table& self, py::handle id_runs) {
        self.replay_removal(Borrowed(id_runs).as<IdRun>());
      });
}

py::tuple exported(Export&& piece) {
  return py::make_tuple(to_memoryview(std::move(piece.batch)), to_bytes(piece.provenance),
                        to_bytes(piece.ids), to_bytes(piece.rest));
}

Exporter exporter_of(const Table& table, HoleList* holes, bool as_held) {
  const Exporter exporter = table.exporter(holes_in(holes));
  if (exporter.is_lean() && !as_held) throw std::logic_error("only the log takes lean batches");
  return exporter;
}

void bind_exporting(py::module_& module, py::class_<Table>& table) {
  module.attr("ALL_STREAMS") = to_bytes(std::vector{kAllStreams});
  module.attr("ARRIVAL_STEP") = kArrivalStep;
  using Range = std::pair<u64, u64>;
  const Range everything{0, UINT64_MAX};
  table
      .def(
          "export_items",
          [](const Table& self, py::handle ids, size_t max_bytes, HoleList* holes) {
            return exported(exporter_of(self, holes, false).items(slots_of(self, ids), max_bytes));
          },
          "ids"_a, "max_bytes"_a, "holes"_a = nullptr)
      .def(
          "export_streams",
          [](const Table& self, py::handle ranges, size_t max_items, size_t wanted_bytes,
             size_t max_bytes, Range ids, Range arrivals, bool skip_leased, HoleList* holes,
             bool as_held) {
            const ItemFilter filter{
                {ids.first, ids.second}, {arrivals.first, arrivals.second}, skip_leased};
            return exported(exporter_of(self, holes, as_held)
                                .streams(Borrowed(ranges).as<StreamRange>(), filter,
                                         {max_items, wanted_bytes, max_bytes}));
          },
          "ranges"_a, "max_items"_a, "wanted_bytes"_a, "max_bytes"_a, "ids"_a = everything,
          "arrivals"_a = everything, "skip_leased"_a = false, "holes"_a = nullptr,
          "as_held"_a = false)
      .def("stripes",
           [](const Table& self, u64 rows) { return to_bytes(self.exporter().stripes(rows)); });
}

}  // namespace

void bind_table(py::module_& module) {
  module.attr("ID_COUNTER_BITS") = kIdCounterBits;
  py::class_<IdCounter, std::shared_ptr<IdCounter>>(module, "IdCounter")
      .def(py::init<u64>())
      .def_readwrite("next", &IdCounter::next)
      .def("next_arrival", &IdCounter::next_arrival);
  py::class_<Table> table(module, "Table");
  table.def(py::init([](std::shared_ptr<Layout> layout, const std::string& sampler,
                        const std::string& remover, u32 max_times_sampled,
                        std::shared_ptr<IdCounter> ids, u64 seed, bool spills) {
              const FixedSettings fixed{selection_named(sampler), selection_named(remover),
                                        max_times_sampled, spills};
              return std::make_unique<Table>(std::move(layout), fixed, std::move(ids), seed);
            }),
            "layout"_a, "sampler"_a, "remover"_a, "max_times_sampled"_a, "ids"_a, "seed"_a,
            "spills"_a = false);
  bind_writing(table);
  bind_reading(table);
  bind_logging(table);
  bind_exporting(module, table);
}

}  // namespace replaymesh::bindings
