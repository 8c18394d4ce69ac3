// Overwritten values stay with their steps through rebuilt blocks, exports and a replayed log.

#include "tests/actor.hpp"

using namespace replaymesh;
using namespace replaymesh::testing;

namespace {

constexpr u32 kSpan = 4;

std::vector<Shape> mutable_shapes() {
  ItemRules rules;
  rules.kind = ItemKind::kSequence, rules.span = kSpan, rules.boundary = Boundary::kCross;
  return {{Storage::kInline, 5, 1, rules, false, true},
          {Storage::kBlob, 43, 1, rules, false, true},
          {Storage::kBlob, kSharedValueBytes + 52, 1, rules, false, true}};
}

std::vector<std::vector<Value>> items_of(const Table& table, std::span<const Slot> slots) {
  const auto excerpt = table.excerpt(slots, kAllColumns, SIZE_MAX);
  return assemble(table.layout(), ExcerptReader(table.layout(), excerpt->bytes()), kAllColumns);
}

// By the number of a step.
using Latest = std::map<u32, u8>;

void overwrite(Table& table, Slot slot, u32 start, u8 value, Latest& latest) {
  const u32 first = load<u32>(items_of(table, std::vector{slot})[0][kNumber].data());
  ByteBuffer request;
  request.append(bytes_of<OverwriteHead>({{1, 1, start}}));
  request.append(bytes_of(table.ids_of(std::vector{slot})));
  request.append(bytes_of<u32>({kObs, kSpan - start}));
  request.append(Value((kSpan - start) * table.layout().cells[kObs].bytes, value));
  CHECK_EQ(table.overwrites().apply(request.bytes(), 0), 1);
  for (u32 step = start; step < kSpan; ++step) latest[first + step * kStreams] = value;
}

void check_latest(const Actor& actor, const Table& table, const Latest& latest) {
  const u32 bytes = table.layout().cells[kObs].bytes;
  for (const std::vector<Value>& item : items_of(table, table.by_age({}))) {
    const u32 first = load<u32>(item[kNumber].data());
    Value expected = actor.expected(first, kObs);
    for (u32 step = 0; step < kSpan; ++step) {
      const auto at = latest.find(first + step * kStreams);
      if (at != latest.end()) std::fill_n(expected.begin() + step * bytes, bytes, at->second);
    }
    CHECK(item[kObs] == expected);
    CHECK(item[kNextObs] == actor.expected(first, kNextObs));
  }
}

void copy_items(const Table& from, Table& to) {
  for (std::vector<StreamRange> rest{kAllStreams}; !rest.empty();) {
    Export piece = from.exporter().streams(packed(rest), {}, {.max_items = 5});
    to.insert(piece.batch.bytes(), {.closes = true, .provenance = piece.provenance.bytes()});
    rest = std::move(piece.rest);
  }
}

}  // namespace

TEST(every_copy_of_a_step_shows_its_latest_value) {
  for (const Shape& shape : mutable_shapes()) {
    Actor actor(shape);
    Random& random = actor.random;
    const auto table = new_table(actor, 1000, Selection::kFifo);
    const auto replayed = new_table(actor, 1000, Selection::kFifo);
    table->record_changes();
    while (table->size() < 150) {
      while (actor.queue.item_count() < 7) actor.step();
      const auto [batch, provenance, count] = actor.queue.pack(7, SIZE_MAX, {5, 1 << 20});
      for (Table* each : {table.get(), replayed.get()}) {
        each->insert(batch.bytes(), {.provenance = provenance.bytes()});
      }
      actor.queue.acknowledge(count);
    }
    table->close_blocks();

    Latest latest;
    const auto overwrite_some = [&] {
      const std::vector<Slot> slots = table->by_age({});
      for (int count = 0; count < 30; ++count) {
        overwrite(*table, slots[random.next() % slots.size()], random.next() % kSpan,
                  static_cast<u8>(random.next()), latest);
      }
      check_latest(actor, *table, latest);
    };
    overwrite_some();
    while (table->overwrites().unsaved_count() > 0) {
      replayed->overwrites().replay(table->overwrites().take_unsaved(100).bytes());
    }
    check_latest(actor, *replayed, latest);

    while (table->size() > 10) {
      std::vector<u64> ids = table->ids_of(table->by_age({}));
      std::erase_if(ids, [&](u64) { return random.next() % 3 > 0; });
      table->erase(packed(ids));
      overwrite_some();
      const auto copy = new_table(actor, 1000, Selection::kFifo);
      copy_items(*table, *copy);
      CHECK_EQ(copy->size(), table->size());
      check_latest(actor, *copy, latest);
    }
  }
}

TEST(copies_of_one_row_share_its_value_unless_it_is_mutable) {
  for (const BlobRef key : {kNoBlob, kOverwritable}) {
    const Value value(43, 7);
    ByteBuffer source;
    const BlobRef ref = HeapWriter{source, 0}.write({Encoding::kRaw, key, value});
    Block block;
    ValueCopier copier;
    const BlobRef first = copier.copy({source.bytes()}, nullptr, ref, block);
    const BlobRef second = copier.copy({source.bytes()}, nullptr, ref, block);
    CHECK_EQ(first == second, key != kOverwritable);
    const HeapView copies{block.heap.bytes()};
    CHECK(same_bytes(copies.at(first).bytes, value));
    CHECK(same_bytes(copies.at(second).bytes, value));
  }
}
