#include "store/step_merge.hpp"

#include <set>

#include "tests/actor.hpp"

using namespace replaymesh;
using namespace replaymesh::testing;

namespace {

constexpr u32 kNumberColumn[] = {kNumber};

// Deals an actor's items out to tables, of which each evicts at random.
std::vector<std::unique_ptr<Table>> fill_tables(Actor& actor, size_t count) {
  std::vector<std::unique_ptr<Table>> tables;
  while (tables.size() < count) tables.push_back(new_table(actor, 15, Selection::kUniform));
  for (int round = 0; round < 20; ++round) {
    for (int step = 0; step < 12; ++step) actor.step();
    actor.queue.forget_blocks();
    const PackedBatch written = actor.queue.pack(SIZE_MAX, SIZE_MAX, {.items = 4});
    tables[actor.random.next() % count]->insert(
        written.batch.bytes(), {.closes = true, .provenance = written.provenance.bytes()});
    actor.queue.acknowledge(written.item_count);
  }
  return tables;
}

std::set<u32> numbers_needed_by(const Table& table, const Layout& layout) {
  std::set<u32> numbers;
  for (const auto& [item, rows, _] : table.sources_of(table.by_age({}))) {
    const Extent extent = extent_of(layout, rows, item.first_step);
    for (u32 row = extent.begin; row + 1 < extent.end; ++row) {
      if (!(rows.flags(row) & kGhost)) numbers.insert(load<u32>(rows.row(row) + 1));
    }
  }
  return numbers;
}

}  // namespace

TEST(a_merge_gives_each_step_once_with_its_place) {
  for (const Shape& shape : shapes()) {
    Actor actor(shape);
    const auto tables = fill_tables(actor, 3);
    std::set<u32> expected;
    for (const auto& table : tables) expected.merge(numbers_needed_by(*table, *actor.layout));

    const Layout written = as_written(*actor.layout);
    std::vector<std::vector<StreamRange>> rest(tables.size(), {kAllStreams});
    StepMerge merge(actor.layout, tables.size());
    std::set<std::pair<i64, i64>> places;
    for (size_t taken = 1; taken > 0;) {
      while (const auto source = merge.gather(7, actor.random.next() % 2 ? 1 : SIZE_MAX)) {
        Export piece = tables[*source]->exporter().streams(packed(rest[*source]), {}, {2});
        rest[*source] = std::move(piece.rest);
        if (piece.ids.empty()) merge.end(*source);
        if (!piece.ids.empty()) merge.feed(*source, piece.batch.bytes(), piece.provenance.bytes());
      }
      const MergedSteps steps = merge.take(kAllColumns);
      const auto values = assemble(written, steps.excerpt.bytes());
      for (taken = 0; taken < values.size(); ++taken) {
        const auto number = load<u32>(values[taken][kNumber].data());
        CHECK_EQ(expected.erase(number), 1);
        CHECK_EQ(static_cast<u64>(steps.indices[taken]) + 1, u64{actor.count_after(number).steps});
        CHECK(places.emplace(steps.episodes[taken], steps.indices[taken]).second);
      }
    }
    CHECK(expected.empty() && !places.empty() && !merge.has_guessed());
  }
}

TEST(a_damaged_piece_is_refused_or_read_within_its_bytes) {
  size_t refused = 0, read = 0;
  for (const Shape& shape : shapes()) {
    if (shape.obs_bytes >= kSharedValueBytes) continue;
    Actor actor(shape);
    const auto tables = fill_tables(actor, 1);
    const Export piece = tables[0]->exporter().streams(packed(std::vector{kAllStreams}), {}, {4});
    for (int round = 0; round < 100; ++round) {
      const auto changed = [&](Bytes bytes) {
        return damaged(bytes, actor.random.next() % bytes.size(), actor.random);
      };
      const Value part = changed((round % 2 ? piece.batch : piece.provenance).bytes());
      StepMerge merge(actor.layout, 1);
      try {
        merge.feed(0, round % 2 ? part : piece.batch.bytes(),
                   round % 2 ? piece.provenance.bytes() : part);
        merge.gather(SIZE_MAX, SIZE_MAX);
        read += !merge.take(round % 4 < 2 ? kAllColumns : Steps(kNumberColumn)).indices.empty();
      } catch (const Malformed&) {
        ++refused;
      }
    }
  }
  CHECK(refused > 0 && read > 0);
}
