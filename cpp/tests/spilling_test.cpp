// A table that spills is given the same writes as a plain one, and must give the same items. Values
// are forgotten as soon as it no longer lists them.

#include <map>

#include "tests/actor.hpp"

using namespace replaymesh;
using namespace replaymesh::testing;

namespace {

class Spilled {
 public:
  explicit Spilled(const Actor& actor)
      : table(actor.layout, {Selection::kPrioritized, Selection::kFifo, 0, /*spills=*/true},
              std::make_shared<IdCounter>(), 1),
        layout_(*actor.layout) {}

  std::optional<size_t> insert(Bytes batch, const Insertion& insertion) {
    const Holes near = values_near(table.layout(), table.blocks(),
                                   WriteBatch(layout_, batch, insertion.provenance));
    Holes values = large_values(layout_, batch);
    Stub next{++files_, 0, 0};
    for (Hole& value : values) {
      const Bytes bytes = batch.subspan(value.at, value.size);
      const auto known = std::ranges::find_if(near, [&](const Hole& each) {
        return same_bytes(values_.at(each.stub.address()), bytes);
      });
      value.stub = known == near.end() ? next : known->stub;
      values_[value.stub.address()].assign(bytes.begin(), bytes.end());
      next.offset += static_cast<u32>(value.size);
    }
    return table.insert(make_lean(layout_, batch, packed(values)).bytes(), insertion);
  }

  void fill(ByteBuffer& message, const Holes& holes) const {
    for (const Hole& hole : holes) {
      const Value& value = values_.at(hole.stub.address());
      CHECK_EQ(value.size(), hole.size);
      std::ranges::copy(value, message.data() + hole.at);
    }
  }

  void forget_dead_values() {
    std::map<u64, Value> kept;
    size_t bytes = 0;
    for (const auto& [file, file_bytes] : table.blocks().spilled_by_file()) {
      bytes += file_bytes;
      for (const Hole& value : values_in_file(table.blocks(), file)) {
        kept.insert(values_.extract(value.stub.address()));
      }
    }
    CHECK_EQ(bytes, table.blocks().spilled_bytes());
    values_ = std::move(kept);
  }

  std::vector<std::vector<Value>> items() const {
    Holes holes;
    ByteBuffer excerpt =
        table.excerpt(table.by_age({}), kAllColumns, SIZE_MAX, ExcerptForm::kWide, &holes).value();
    fill(excerpt, holes);
    return assemble(layout_, excerpt.bytes());
  }

  Table table;

 private:
  const Layout& layout_;
  std::map<u64, Value> values_;
  u32 files_ = 0;
};

std::vector<Shape> shapes_with_large_values() {
  std::vector<Shape> all = shapes();
  std::erase_if(all, [](const Shape& shape) { return shape.obs_bytes < 43; });
  for (Shape& shape : all) shape.obs_bytes = shape.storage == Storage::kBlob ? 300 : 2048;
  return all;
}

void write_some(Actor& actor, Table& plain, Spilled& spilled) {
  for (u64 steps = actor.random.next() % 12; steps > 0; --steps) actor.step();
  if (actor.random.next() % 4 == 0) actor.queue.forget_blocks();
  const PackedBatch packed = actor.queue.pack(SIZE_MAX, SIZE_MAX, {8, 4096});
  const Insertion insertion{.lane = 1, .provenance = packed.provenance.bytes()};
  CHECK_EQ(plain.insert(packed.batch.bytes(), insertion).value(), packed.item_count);
  CHECK_EQ(spilled.insert(packed.batch.bytes(), insertion).value(), packed.item_count);
  actor.queue.acknowledge(packed.item_count);
}

}  // namespace

TEST(items_keep_their_values_through_removals_and_moves) {
  for (const Shape& shape : shapes_with_large_values()) {
    Actor actor(shape);
    const auto plain = new_table(actor, SIZE_MAX, Selection::kFifo);
    Spilled spilled(actor), taker(actor);
    for (int round = 0; round < 30; ++round) {
      write_some(actor, *plain, spilled);
      std::vector<u64> ids = plain->ids_of(plain->by_age({}));
      std::erase_if(ids, [&](u64) { return actor.random.next() % 12 > 0; });
      CHECK_EQ(plain->erase(packed(ids)), spilled.table.erase(packed(ids)));
      spilled.forget_dead_values();
    }
    CHECK(spilled.table.blocks().spilled_bytes() > 0);
    const auto expected = assemble(*actor.layout, excerpt_of_all(*plain).bytes());
    spilled.table.shrink_to(0, false);
    spilled.forget_dead_values();
    CHECK(spilled.items() == expected);

    for (std::vector<StreamRange> rest{kAllStreams}; !rest.empty();) {
      Holes holes;
      Export piece = spilled.table.exporter(&holes).streams(packed(rest), {}, {3});
      spilled.fill(piece.batch, holes);
      CHECK(taker.insert(piece.batch.bytes(),
                         {.closes = true, .provenance = piece.provenance.bytes()}));
      taker.forget_dead_values();
      rest = std::move(piece.rest);
    }
    CHECK(taker.items() == expected);

    taker.table.shrink_to(SIZE_MAX, true, 0);
    CHECK(taker.table.blocks().spilled_by_file().empty());
    CHECK_EQ(taker.table.counters.evicted_for_volume + taker.table.size(), expected.size());
  }
}

TEST(the_items_that_need_a_value_are_those_whose_exports_have_it) {
  for (const Shape& shape : shapes_with_large_values()) {
    Actor actor(shape);
    const auto plain = new_table(actor, SIZE_MAX, Selection::kFifo);
    Spilled spilled(actor);
    for (int round = 0; round < 12; ++round) write_some(actor, *plain, spilled);
    const Table& table = spilled.table;
    std::map<u64, std::set<Slot>> users;
    for (const Slot slot : table.by_age({})) {
      Holes holes;
      table.exporter(&holes).items({&slot, 1}, SIZE_MAX);
      for (const Hole& hole : holes) users[hole.stub.address()].insert(slot);
    }
    for (const auto& [address, slots] : users) {
      const AddressRange range{address + 5, address + 6};
      const std::vector<Slot> found = items_needing(table.layout(), table.blocks(), {&range, 1});
      CHECK(std::set(found.begin(), found.end()) == slots);
    }
  }
}

TEST(a_damaged_batch_is_refused_or_harmless) {
  for (const Shape& shape : shapes_with_large_values()) {
    Actor actor(shape);
    for (int step = 0; step < 30; ++step) actor.step();
    const PackedBatch packed = actor.queue.pack(4, SIZE_MAX, {});
    for (size_t place = 0; place < std::min<size_t>(packed.batch.size(), 200); ++place) {
      Spilled spilled(actor);
      try {
        spilled.insert(damaged(packed.batch.bytes(), place, actor.random), {});
      } catch (const Malformed&) {
        CHECK_EQ(spilled.table.size(), size_t{0});
      }
      CHECK_EQ(spilled.items().size(), spilled.table.size());
    }
  }
}

TEST(a_part_ends_with_the_item_that_fills_it) {
  for (const Shape& shape : shapes_with_large_values()) {
    Actor actor(shape);
    const auto table = new_table(actor, SIZE_MAX, Selection::kFifo);
    Spilled spilled(actor);
    for (int round = 0; round < 30; ++round) write_some(actor, *table, spilled);
    const std::vector<Slot> slots = table->by_age({});
    const auto bytes_of_first = [&](size_t count) {
      return table->excerpt(std::span(slots).first(count), kAllColumns, SIZE_MAX)->size() - 8;
    };
    const size_t all = bytes_of_first(slots.size());
    for (const Table* each : {table.get(), &spilled.table}) {
      const auto count = [&](PartLimits limits) {
        return items_in_part(each->layout(), each->sources_of(each->by_age({})), kAllColumns,
                             ExcerptForm::kWide, limits);
      };
      CHECK(bytes_of_first(count({all / 2}) - 1) < all / 2);
      CHECK(bytes_of_first(count({all / 2})) >= all / 2);
      CHECK_EQ(count({1, all}), slots.size());
      CHECK_EQ(count({1, all - 1}), size_t{1});
    }
  }
}
