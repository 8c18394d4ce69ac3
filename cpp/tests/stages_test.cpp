// Items keep their ids, places and values from stage to stage, and leases hide them meanwhile.

#include "store/narrow_excerpt.hpp"
#include "tests/actor.hpp"
#include "tests/pipeline.hpp"

using namespace replaymesh;
using namespace replaymesh::pipeline;
using testing::packed;
using testing::Value;

namespace {

using Ids = std::vector<u64>;
constexpr u8 kDriver = 1;

struct Pipeline {
  explicit Pipeline(ItemKind kind = ItemKind::kEpisode, Selection sampler = Selection::kFifo,
                    u32 uses = 1)
      : layout(layout_of(kind)),
        table(layout, {sampler, Selection::kFifo, uses}, std::make_shared<IdCounter>(), 1) {}

  Ids add(u8 count) {
    Ids ids;
    for (; count > 0; --count) {
      const u8 number = next_number++;
      const PackedBatch written = batch_of(layout, {&number, 1}, kDriver, number);
      table.insert(written.batch.bytes(), {.provenance = written.provenance.bytes()});
      ids.push_back(table.ids_of(table.by_age({})).back());
      items[ids.back()] = {number, {kDriver}};
    }
    return ids;
  }

  PackedBatch update_for(u32 stage, const Ids& ids, u8 author) {
    std::vector<u8> numbers;
    for (u64 id : ids) numbers.push_back(items.at(id).number);
    return batch_of(layout_of(layout->rules.kind, stage + 1), numbers, author, 0);
  }

  Advance offer(u32 stage, const Ids& ids, Bytes values, size_t max_bytes = SIZE_MAX) {
    const auto of_stage = layout_of(layout->rules.kind, stage + 1);
    return table.advance(*of_stage, stage, packed(ids), values, max_bytes, 0, 0);
  }

  Advance advance(u32 stage, const Ids& ids, u8 author) {
    const Advance result = offer(stage, ids, update_for(stage, ids, author).batch.bytes());
    for (u64 id : result.ids) items[id].authors.push_back(author);
    return result;
  }

  size_t lease(const Ids& ids, const LeaseRequest& request) {
    const std::vector<Lease> leases = table.grantable(packed(ids), request);
    table.grant(packed(leases), request.is_new);
    return leases.size();
  }

  Ids claim(u32 stage, size_t count, u64 holder, double until) {
    const std::vector<Slot> slots = table.pick_part(count, 0, {}, nullptr, stage);
    table.note_drawn(slots, 0);
    const Ids ids = table.ids_of(slots);
    CHECK_EQ(lease(ids, {stage, holder, until, true}), count);
    return ids;
  }

  size_t waiting(u32 stage) const { return table.selector_at(stage).candidates(); }

  void check(const Table& checked) const {
    std::vector<u32> columns(layout->columns.size());
    for (u32 index = 0; index < columns.size(); ++index) columns[index] = index;
    std::vector<size_t> at_stage(kStages + 1);
    const ByteBuffer excerpt = checked.excerpt(checked.by_age({}), columns, SIZE_MAX).value();
    ExcerptReader reader(*layout, excerpt.bytes());
    for (Slot slot : checked.by_age({})) {
      const auto& [number, authors] = items.at(checked.index().id_of(slot));
      CHECK_EQ(checked.stages().stage_of(slot), authors.size() - 1);
      ++at_stage[authors.size() - 1];
      const Assembly assembly(*layout, {reader.next()});
      for (u32 cell : columns) {
        const u32 stage = cell / kCellsPerStage;
        const Value expected =
            values_of(*layout, cell, number, stage < authors.size() ? authors[stage] : 0);
        Value actual(expected.size(), 0xAA);
        std::vector<i64> lengths(assembly.row_count(cell));
        assembly.fill(std::vector<ColumnOutput>{{cell, actual.data(), lengths.data()}});
        CHECK(actual == expected);
      }
    }
    for (u32 stage = 0; stage <= kStages; ++stage) {
      const StageCount count = checked.stages().counts()[stage];
      CHECK_EQ(count.items, at_stage[stage]);
      CHECK_EQ(count.items, count.leased + checked.selector_at(stage).candidates());
      CHECK_EQ(count.bytes > 0, count.items > 0);
    }
  }

  struct Known {
    u8 number;
    // The driver's, and one for each finished stage.
    std::vector<u8> authors;
  };
  const std::shared_ptr<Layout> layout;
  Table table;
  std::map<u64, Known> items;
  u8 next_number = 0;
};

}  // namespace

TEST(random_calls_leave_every_item_its_own_values_and_a_copy_has_them_too) {
  for (ItemKind kind : {ItemKind::kEpisode, ItemKind::kStep}) {
    for (Selection sampler : {Selection::kFifo, Selection::kPrioritized}) {
      Pipeline line(kind, sampler);
      Table& table = line.table;
      Random random(7);
      for (u8 round = 2; round < 70; ++round) {
        line.add(random.next() % 3);
        Ids some = table.ids_of(table.by_age({}));
        std::erase_if(some, [&](u64) { return random.next() % 3 > 0; });
        const u32 stage = random.next() % (kStages + 1);
        line.claim(stage, line.waiting(stage) / 2, 1, round + random.next() % 5);
        if (!some.empty()) line.advance(random.next() % kStages, some, round);
        if (round % 3 == 0) table.acknowledge(packed(some));
        if (round % 16 == 0) table.erase(packed(some));
        table.erase(packed(table.expire_leases(round, 3)));
        table.shrink_to(0, false);
        line.check(table);
      }
      CHECK(table.size() > 0 && table.size() < line.items.size());
      Pipeline copy(kind, sampler);
      const Export all = table.exporter().items(table.by_age({}), SIZE_MAX);
      copy.table.replay_export(all.batch.bytes(), all.provenance.bytes(), 0, 0);
      CHECK(copy.table.ids_of(copy.table.by_age({})) == table.ids_of(table.by_age({})));
      line.check(copy.table);
      table.erase(packed(all.ids));
      line.check(table);
      CHECK_EQ(table.stages().bytes(), 0);
    }
  }
}

TEST(only_the_first_update_at_an_items_own_stage_counts) {
  Pipeline line;
  const Ids ids = line.add(3);
  CHECK_EQ(line.advance(1, ids, 5).too_early, 3);
  CHECK(line.advance(0, {ids[2], ids[0], ids[2]}, 6).ids == Ids{ids[2], ids[0]});
  const Advance late = line.advance(0, ids, 7);
  CHECK(late.ids == Ids{ids[1]} && late.too_early == 0);
  CHECK_EQ(line.table.candidates(), 0);
  CHECK(line.claim(1, 3, 1, 9) == ids);
  line.check(line.table);
}

TEST(a_refused_update_changes_no_item) {
  Pipeline line;
  const Ids ids = line.add(3);
  const PackedBatch valid = line.update_for(0, ids, 5);
  CHECK_THROWS(InvalidInput, line.offer(0, {ids[0], ids[2], ids[1]}, valid.batch.bytes()));
  CHECK_THROWS(InvalidInput, line.offer(0, ids, valid.batch.bytes(), 5 * kSharedValueBytes));
  CHECK_THROWS(Malformed, line.offer(0, {ids[0]}, valid.batch.bytes()));
  CHECK_THROWS(Malformed, line.offer(kStages, ids, valid.batch.bytes()));
  CHECK_THROWS(Malformed, line.offer(0, ids, valid.batch.bytes().first(200)));
  line.check(line.table);
  CHECK_EQ(line.advance(0, ids, 5).ids.size(), 3);
}

TEST(a_lease_is_its_holders_until_it_ends_and_then_the_item_returns_to_its_place) {
  Pipeline line;
  const Ids ids = line.add(3), mine = line.claim(0, 2, 1, 10);
  CHECK_EQ(line.lease(mine, {0, 2, 99, true}) + line.lease(mine, {0, 2, 0, false}), 0);
  CHECK_EQ(line.lease(mine, {1, 1, 99, false}), 0);
  CHECK_EQ(line.lease({ids[1], ids[1], ids[2]}, {std::nullopt, 2, 20, false}), 1);
  CHECK(line.table.expire_leases(9.9, 1).empty());
  CHECK(line.table.expire_leases(10, 2).empty());
  CHECK_EQ(line.table.stages().first_to_end().first, 20);
  CHECK(line.claim(0, 2, 2, 15) == Ids{ids[0], ids[2]});
  CHECK(line.table.expire_leases(30, 2) == Ids{ids[0]});
  CHECK_THROWS(Malformed, line.table.grant(packed(std::vector<Lease>{{ids[0], 1, NAN}}), true));

  // Each stage has its own attempts.
  line.advance(0, ids, 5);
  line.claim(1, 3, 1, 40);
  CHECK(line.table.expire_leases(40, 2).empty());
  line.check(line.table);
}

TEST(each_lease_has_one_acknowledgement_and_a_replay_repeats_it) {
  Pipeline line(ItemKind::kStep, Selection::kFifo, 2),
      replayed(ItemKind::kStep, Selection::kFifo, 2);
  Ids ids;
  for (Pipeline* each : {&line, &replayed}) {
    ids = each->add(2);
    each->advance(0, ids, 5), each->advance(1, {ids[0]}, 6);
    each->claim(kStages, 1, 1, 10);
  }
  CHECK(line.table.acknowledge(packed(ids)) == Ids{ids[0]});
  replayed.table.replay_acknowledgement(packed(line.table.states_of(packed(Ids{ids[0]}))));
  for (Pipeline* each : {&line, &replayed}) {
    CHECK(each->table.acknowledge(packed(ids)).empty());
    each->claim(kStages, 1, 1, 10);
    CHECK(each->table.acknowledge(packed(Ids{ids[0], ids[0]})) == Ids{ids[0]});
    CHECK_EQ(each->table.size(), 1);
    each->check(each->table);
  }
}

TEST(a_logged_copy_replaces_an_item_only_if_it_is_at_a_later_stage) {
  Pipeline line, replayed;
  const Ids ids = line.add(2);
  const Export early = line.table.exporter().items(line.table.by_age({}), SIZE_MAX);
  line.advance(0, {ids[1]}, 5);
  const Export late = line.table.exporter().items(line.table.by_age({}), SIZE_MAX);
  for (const Export* copy : {&early, &late, &early}) {
    replayed.table.replay_export(copy->batch.bytes(), copy->provenance.bytes(), 0, 0);
  }
  CHECK_EQ(replayed.table.size(), 2);
  line.check(replayed.table);
}

TEST(a_narrow_excerpt_is_refused_as_it_has_no_room_for_a_stage) {
  Pipeline line;
  line.add(2);
  const Narrowing narrowing(line.table.layout(), std::vector<u32>{0});
  std::vector<ExcerptSource> sources = line.table.sources_of(line.table.by_age({}));
  const ByteBuffer excerpt = write_narrow_excerpt(narrowing, sources, SIZE_MAX).value();
  CHECK_THROWS(Malformed, read_narrowed(narrowing, excerpt.bytes()));
}
