// Steps go from a write queue, in write batches, to tables, and from there in excerpts to a batch.
// What comes out is compared with the steps that went in. Damaged messages must be refused, or be
// harmless.

#include "tests/actor.hpp"

using namespace replaymesh;
using namespace replaymesh::testing;

namespace {

ByteBuffer small_batch(Actor& actor) {
  while (actor.queue.item_count() < 4) actor.step();
  return actor.queue.pack(4, SIZE_MAX, {}).batch;
}

}  // namespace

TEST(items_survive_any_cutting_into_batches_blocks_and_tables) {
  for (const Shape& shape : shapes()) {
    Actor actor(shape);
    Random& random = actor.random;
    const std::unique_ptr<Table> tables[] = {new_table(actor, 9, Selection::kFifo),
                                             new_table(actor, 9, Selection::kUniform)};
    size_t target = 0, delivered = 0;
    for (int round = 0; round < 250; ++round) {
      for (u64 steps = random.next() % 9; steps > 0; --steps) actor.step();
      if (actor.queue.item_count() == 0) continue;
      const BlockLimits limits{static_cast<u32>(1 + random.next() % 12), 1 << 20};
      const auto [batch, provenance, count] = actor.queue.pack(
          1 + random.next() % 12, random.next() % (9000 + 3 * shape.obs_bytes), limits);
      Insertion insertion;
      insertion.max_items = random.next() % 10 ? count : count / 2;
      insertion.closes = random.next() % 10 == 0;
      if (round % 7 > 0) insertion.provenance = provenance.bytes();
      const size_t taken = tables[target]->insert(batch.bytes(), insertion).value();
      CHECK_EQ(taken, insertion.max_items);
      actor.queue.acknowledge(taken);
      delivered += taken;
      if (round % 5 == 0) check_items(actor, *tables[target]);
      if (insertion.closes || taken < count) {
        actor.queue.forget_blocks();
        target = random.next() % 2;
      }
    }
    CHECK(delivered > 100);
    for (const auto& table : tables) {
      delivered -= table->size() + table->counters.evicted_for_capacity;
      table->close_blocks();
      table->erase(packed(table->ids_of(table->by_age({}))));
      CHECK_EQ(table->blocks().pinned_bytes(), 0);
      CHECK_EQ(table->bytes(), 0);
    }
    CHECK_EQ(delivered, 0);
  }
}

TEST(an_export_and_a_replayed_log_give_the_same_items) {
  for (const Shape& shape : shapes()) {
    Actor actor(shape);
    const auto table = new_table(actor, 15, Selection::kUniform);
    const auto replayed = new_table(actor, 15, Selection::kUniform);
    table->record_changes();
    for (int round = 0; round < 20; ++round) {
      const ByteBuffer batch = small_batch(actor);
      Insertion insertion;
      actor.queue.acknowledge(insertion.max_items = table->insert(batch.bytes(), {}).value());
      const Changes changes = table->take_changes();
      replayed->replay_insert(batch.bytes(), insertion, packed(changes.added),
                              changes.default_priority, table->first_arrival());
      replayed->replay_removal(packed(changes.removed));
    }
    const std::vector<u32> numbers = check_items(actor, *table);
    CHECK_EQ(numbers.size(), 15);
    CHECK(check_items(actor, *replayed) == numbers);
    CHECK(replayed->ids_of(replayed->by_age({})) == table->ids_of(table->by_age({})));

    const auto copy = new_table(actor, 15, Selection::kFifo);
    for (const std::vector<Slot> slots = table->by_age({}); copy->size() < 15;) {
      const Export piece = table->exporter().items(std::span(slots).subspan(copy->size()), 700);
      CHECK(piece.ids.size() == 1 || piece.batch.size() <= 700);
      CHECK_EQ(copy->insert(piece.batch.bytes(), {}).value(), piece.ids.size());
    }
    CHECK(check_items(actor, *copy) == numbers);
  }
}

TEST(a_batch_that_continues_a_missing_block_is_not_taken) {
  Actor actor(shapes()[2]);
  const auto table = new_table(actor, 99, Selection::kFifo);
  while (actor.queue.item_count() < 30) actor.step();
  actor.queue.acknowledge(actor.queue.pack(20, SIZE_MAX, {}).item_count);
  CHECK(!table->insert(small_batch(actor).bytes(), {}));
  CHECK_EQ(table->size(), 0);
  actor.queue.forget_blocks();
  CHECK_EQ(table->insert(small_batch(actor).bytes(), {}).value(), 4);
  check_items(actor, *table);
}

TEST(a_batch_of_the_wrong_length_changes_nothing) {
  Actor actor(shapes()[3]);
  const auto table = new_table(actor, 99, Selection::kFifo);
  ByteBuffer batch = small_batch(actor);
  const size_t bytes_before = table->bytes();
  for (size_t size = 0; size < batch.size(); ++size) {
    const Value cut(batch.data(), batch.data() + size);
    CHECK_THROWS(Malformed, table->insert(cut, {}));
  }
  batch.append_value(u8{0});
  CHECK_THROWS(Malformed, table->insert(batch.bytes(), {}));
  CHECK_EQ(table->size(), 0);
  CHECK_EQ(table->bytes(), bytes_before);
}

TEST(a_damaged_batch_is_refused_whole_or_can_be_drawn_and_exported) {
  size_t refused = 0, taken = 0;
  for (const Shape& shape : shapes()) {
    Actor actor(shape);
    const ByteBuffer first = small_batch(actor);
    actor.queue.acknowledge(4);
    const ByteBuffer second = small_batch(actor);
    for (int attempt = 0; attempt < 150; ++attempt) {
      const auto table = new_table(actor, 99, Selection::kFifo);
      table->insert(first.bytes(), {});
      const size_t reach = attempt % 2 ? second.size() : std::min<size_t>(second.size(), 200);
      const Value batch = damaged(second.bytes(), actor.random.next() % reach, actor.random);
      try {
        taken += table->insert(batch, {}).has_value();
      } catch (const Malformed&) {
        ++refused;
        CHECK_EQ(check_items(actor, *table).size(), 4);
      }
      const auto copy = new_table(actor, 99, Selection::kFifo);
      copy->insert(table->exporter().items(table->by_age({}), SIZE_MAX).batch.bytes(), {});
      CHECK_EQ(assemble(*actor.layout, excerpt_of_all(*table).bytes()).size(), copy->size());
    }
  }
  CHECK(refused > 500 && taken > 500);
}

TEST(a_damaged_excerpt_is_refused_or_stays_inside_its_arrays) {
  size_t refused = 0;
  for (const Shape& shape : shapes()) {
    Actor actor(shape);
    const auto table = new_table(actor, 99, Selection::kFifo);
    table->insert(small_batch(actor).bytes(), {});
    const ByteBuffer excerpt = excerpt_of_all(*table);
    for (int attempt = 0; attempt < 300; ++attempt) {
      const size_t place = actor.random.next() % excerpt.size();
      try {
        CHECK(assemble(*actor.layout, damaged(excerpt.bytes(), place, actor.random)).size() <= 4);
      } catch (const Malformed&) {
        ++refused;
      }
    }
  }
  CHECK(refused > 300);
}

TEST(a_damaged_provenance_is_refused_whole_or_changes_no_item) {
  size_t refused = 0, taken = 0;
  for (const Shape& shape : shapes()) {
    Actor actor(shape);
    const auto source = new_table(actor, 12, Selection::kUniform);
    while (actor.queue.item_count() < 30) actor.step();
    const PackedBatch written = actor.queue.pack(30, SIZE_MAX, {});
    source->insert(written.batch.bytes(), {.provenance = written.provenance.bytes()});
    const Export piece = source->exporter().items(source->by_age({}), SIZE_MAX);
    for (int attempt = 0; attempt < 30; ++attempt) {
      const auto table = new_table(actor, 99, Selection::kFifo);
      table->insert(piece.batch.bytes(), {.provenance = piece.provenance.bytes()});
      const size_t place = actor.random.next() % piece.provenance.size();
      const Value provenance = damaged(piece.provenance.bytes(), place, actor.random);
      size_t expected = 12;
      try {
        expected += table->insert(piece.batch.bytes(), {.provenance = provenance}).value();
        ++taken;
      } catch (const Malformed&) {
        ++refused;
      }
      CHECK_EQ(check_items(actor, *table).size(), expected);
      CHECK_EQ(table->exporter().streams(packed(std::vector{kAllStreams}), {}, {}).ids.size(),
               expected);
    }
  }
  CHECK(refused > 50 && taken > 500);
}

TEST(a_batch_cannot_name_an_address_or_multiply_a_value) {
  Actor actor({Storage::kBlob, sizeof(SharedBlob), 1, {}, /*is_paired=*/false});
  const auto table = new_table(actor, 99, Selection::kFifo);
  while (actor.queue.item_count() < 20) actor.step();
  const ByteBuffer valid = actor.queue.pack(20, SIZE_MAX, {}).batch;
  const Run run = WriteBatch(*actor.layout, valid.bytes()).runs[0];

  Value shared(valid.data(), valid.data() + valid.size());
  shared[run.rows.heap.bytes.data() - valid.data() + 3] |= 0xC0;
  CHECK_THROWS(Malformed, table->insert(shared, {}));

  // One value that fills the heap, for two cells.
  Actor ragged({Storage::kVariable, 2, 1, {}, /*is_paired=*/false});
  while (ragged.queue.item_count() < 20) ragged.step();
  const ByteBuffer other = ragged.queue.pack(20, SIZE_MAX, {}).batch;
  const Rows rows = WriteBatch(*ragged.layout, other.bytes()).runs[0].rows;
  Value multiplied(other.data(), other.data() + other.size());
  store(&multiplied[rows.heap.bytes.data() - other.data()],
        static_cast<u32>(rows.heap.bytes.size() - sizeof(BlobHead)));
  CHECK_THROWS(Malformed, new_table(ragged, 99, Selection::kFifo)->insert(multiplied, {}));
}

TEST(drawn_items_can_be_given_back_as_they_were) {
  for (const Shape& shape : shapes()) {
    Actor actor(shape);
    Table table(actor.layout, {Selection::kFifo, Selection::kFifo, 2},
                std::make_shared<IdCounter>(), 0);
    while (actor.queue.item_count() < 12) actor.step();
    const PackedBatch written = actor.queue.pack(12, SIZE_MAX, {});
    table.insert(written.batch.bytes(), {.provenance = written.provenance.bytes()});
    const std::vector<u32> numbers = check_items(actor, table);
    const auto deliver = [&](const std::vector<Slot>& slots) {
      table.note_drawn(slots, 0);
      table.end_lease(packed(table.ids_of(slots)), true);
    };
    deliver(table.pick(5, 0));

    // This uses up the first five. The learner has seen two.
    const std::vector<Slot> slots = table.pick(8, 0);
    const std::vector<u64> ids = table.ids_of(slots);
    const ByteBuffer excerpt = table.excerpt(slots, {}, SIZE_MAX, ExcerptForm::kWhole).value();
    const std::vector<DrawnItem> sidecar = table.describe(slots);
    deliver(slots);
    const auto [used_up, other_ids] =
        batch_from_excerpt(*actor.layout, excerpt.bytes(), packed(sidecar), 2, 2);
    CHECK(other_ids == std::vector(ids.begin() + 5, ids.end()));
    CHECK_EQ(
        table.insert(used_up.batch.bytes(), {.lane = 1, .provenance = used_up.provenance.bytes()})
            .value(),
        3);
    CHECK(check_items(actor, table) == std::vector(numbers.begin() + 2, numbers.end()));
    CHECK_EQ(table.describe(table.by_age({}, 1))[0].state.times_sampled, 1);
    CHECK_THROWS(Malformed, batch_from_excerpt(*actor.layout, excerpt.bytes(), {}, 0, 2));
  }
}
