// Items are written to several tables, and then moved, deleted, trimmed, compacted and archived at
// random. The model is a map from arrival to item for each table.

#include <map>

#include "store/batch_chain.hpp"
#include "tests/actor.hpp"

using namespace replaymesh;
using namespace replaymesh::testing;

namespace {

const std::vector<StreamRange> kEverything{kAllStreams};

// A table, a second one that follows its log, and what both should hold.
struct Shard {
  Shard(const Actor& actor, u64 ordinal, Selection remover) {
    for (auto* each : {&live, &replayed}) {
      const auto ids = std::make_shared<IdCounter>(IdCounter{ordinal << kIdCounterBits});
      *each = std::make_unique<Table>(actor.layout, FixedSettings{Selection::kUniform, remover, 0},
                                      ids, 1);
    }
    live->record_changes();
  }

  std::optional<size_t> insert(Bytes batch, Insertion insertion) {
    const auto taken = live->insert(batch, insertion);
    if (!taken) return taken;
    insertion.max_items = *taken;
    const Changes changes = live->take_changes();
    replayed->replay_insert(batch, insertion, packed(changes.added), changes.default_priority,
                            live->first_arrival());
    return taken;
  }

  // Returns what the model had for them.
  std::vector<std::pair<u64, u32>> erase(const std::vector<u64>& ids) {
    std::vector<std::pair<u64, u32>> erased;
    for (Slot slot : live->find(packed(ids))) {
      const auto node = model.extract(live->index().arrival_of(slot));
      CHECK(!node.empty());
      erased.emplace_back(node.key(), node.mapped());
    }
    live->erase(packed(ids));
    replayed->replay_removal(packed(live->take_changes().removed));
    return erased;
  }

  std::unique_ptr<Table> live, replayed;
  // From arrival to the number of the item's first step.
  std::map<u64, u32> model;
};

void check_against(const Actor& actor, const Table& table, const std::map<u64, u32>& model) {
  const std::vector<u32> numbers = check_items(actor, table);
  const std::vector<Slot> slots = table.by_age({});
  CHECK_EQ(slots.size(), model.size());
  size_t index = 0;
  for (const auto& [arrival, number] : model) {
    CHECK_EQ(table.index().arrival_of(slots[index]), arrival);
    const Item& item = table.index()[slots[index]];
    const Block& block = table.blocks()[item.block];
    const StepCount before = BlockCounter().before(*actor.layout, block, item.row);
    const StepCount count = before.after(block.view(*actor.layout), item.row, item.row + 1);
    CHECK(!count.is_known() || count == actor.count_after(number));
    CHECK_EQ(numbers[index++], number);
  }
}

template <class Take>
void export_all(const Table& table, ItemFilter filter, Random& random, Take take) {
  for (std::vector<StreamRange> rest = kEverything; !rest.empty();) {
    Export piece = table.exporter().streams(packed(rest), filter, {1 + random.next() % 9});
    take(piece);
    rest = std::move(piece.rest);
  }
}

class World {
 public:
  World(const Shape& shape, u64 seed) : actor_(shape, seed), random_(seed + 1) {
    shards_.emplace_back(actor_, 0, Selection::kFifo);
    shards_.emplace_back(actor_, 1, Selection::kLowest);
  }

  void act() {
    Shard& shard = shards_[random_.next() % 2];
    const u64 choice = random_.next() % 20;
    if (choice < 8) return write();
    if (choice < 12) return move(shard, shards_[random_.next() % 2]);
    if (choice < 15) return erase_some(shard);
    if (choice == 15) return compact(shard);
    if (choice == 16) return archive(shard);
    if (choice == 17) return shard.live->close_lane(1);
    // Trimming differs between the two, and neither may notice. A replay closes no block.
    if (choice == 18) return shard.live->shrink_to(0, false);
    for (Table* table : {shard.live.get(), shard.replayed.get()}) trim(*table);
  }

  void check() {
    for (Shard& shard : shards_) {
      check_against(actor_, *shard.live, shard.model);
      check_against(actor_, *shard.replayed, shard.model);
    }
  }

  void empty() {
    for (Shard& shard : shards_) {
      shard.erase(shard.live->ids_of(shard.live->by_age({})));
      shard.live->close_blocks();
      CHECK_EQ(shard.live->bytes(), 0);
      CHECK_EQ(shard.live->blocks().pinned_bytes(), 0);
    }
  }

 private:
  static void trim(Table& table) {
    auto& blocks = const_cast<BlockStore&>(table.blocks());
    while (blocks.trim_worst(SIZE_MAX)) blocks.tidy();
  }

  void write() {
    for (u64 steps = random_.next() % 14; steps > 0; --steps) actor_.step();
    if (actor_.queue.item_count() == 0) return;
    const PackedBatch packed = actor_.queue.pack(1 + random_.next() % 20, SIZE_MAX, {.items = 9});
    Insertion insertion{.lane = 1, .clock = clock_ += 1};
    insertion.max_items = random_.next() % 10 ? packed.item_count : packed.item_count / 2;
    insertion.closes = random_.next() % 10 == 0;
    if (random_.next() % 20) insertion.provenance = packed.provenance.bytes();
    Shard& shard = shards_[target_];
    const size_t taken = shard.insert(packed.batch.bytes(), insertion).value_or(0);
    const std::vector<Slot> slots = shard.live->by_age({arrival_at(clock_)});
    CHECK_EQ(slots.size(), taken);
    const auto items =
        assemble(*actor_.layout, shard.live->excerpt(slots, kAllColumns, SIZE_MAX)->bytes());
    for (size_t index = 0; index < taken; ++index) {
      shard.model[arrival_at(clock_) + index * kArrivalStep + target_] =
          load<u32>(items[index][kNumber].data());
    }
    actor_.queue.acknowledge(taken);
    // A writer may also go elsewhere and leave its blocks open.
    if (insertion.closes || taken < packed.item_count || random_.next() % 15 == 0) {
      actor_.queue.forget_blocks();
      target_ = random_.next() % 2;
    }
  }

  void move(Shard& from, Shard& to) {
    const auto stripes = from.live->exporter().stripes(1 + random_.next() % 30);
    const Export piece =
        from.live->exporter().streams(packed(stripes), {}, {1 + random_.next() % 30});
    for (const auto& item : from.erase(piece.ids)) to.model.insert(item);
    Insertion insertion{.lane = 2, .closes = true, .provenance = piece.provenance.bytes()};
    while (insertion.skip < piece.ids.size()) {
      insertion.max_items = 1 + random_.next() % 30;
      insertion.skip += to.insert(piece.batch.bytes(), insertion).value();
    }
  }

  void erase_some(Shard& shard) {
    std::vector<u64> ids = shard.live->ids_of(shard.live->by_age({}));
    if (random_.next() % 3) random_.shuffle(std::span(ids));
    ids.resize(ids.size() / 5);
    shard.erase(ids);
  }

  // Copies some ids over the replayed table, and then all of them into an empty one.
  void compact(Shard& shard) {
    if (shard.model.empty()) return;
    const std::vector<u64> ids = shard.live->ids_of(shard.live->by_id({}));
    const u64 middle = ids[random_.next() % ids.size()];
    Shard restored(actor_, middle >> kIdCounterBits, Selection::kFifo);
    for (const IdRange range : {IdRange{middle}, IdRange{0, middle}}) {
      size_t count = 0;
      export_all(*shard.live, {.ids = range}, random_, [&](const Export& piece) {
        for (Table* table : {shard.replayed.get(), restored.live.get()}) {
          table->replay_export(piece.batch.bytes(), piece.provenance.bytes(), 0, 0);
        }
        count += piece.ids.size();
      });
      CHECK_EQ(count, std::ranges::count_if(ids, [&](u64 id) { return range.contains(id); }));
      CHECK_EQ(shard.live->has_any(range), count > 0);
    }
    check_against(actor_, *restored.live, shard.model);
  }

  // As a loader does, through a table that holds one piece at a time.
  void archive(const Shard& shard) {
    BatchChain chain(actor_.layout);
    Shard scratch(actor_, 0, Selection::kFifo), loaded(actor_, 0, Selection::kFifo);
    export_all(*shard.live, {}, random_, [&](const Export& piece) {
      const PackedBatch linked = chain.link(piece.batch.bytes(), piece.provenance.bytes());
      CHECK(scratch.live->insert(linked.batch.bytes(), {.provenance = linked.provenance.bytes()}));
      const Export whole = scratch.live->exporter().streams(packed(kEverything), {}, {});
      scratch.live->erase(packed(whole.ids));
      trim(*scratch.live);
      loaded.insert(whole.batch.bytes(), {.closes = true, .provenance = whole.provenance.bytes()});
    });
    check_against(actor_, *loaded.live, shard.model);
  }

  Actor actor_;
  Random random_;
  std::vector<Shard> shards_;
  size_t target_ = 0;
  double clock_ = 1000;
};

}  // namespace

TEST(tables_agree_with_the_model_through_any_mix_of_changes) {
  u64 seed = 0;
  for (const Shape& shape : shapes()) {
    World world(shape, ++seed);
    for (int round = 1; round <= 200; ++round) {
      world.act();
      if (round % 20 == 0) world.check();
    }
    world.empty();
  }
}

TEST(pieces_join_up_in_any_order_and_a_chain_repeats_nothing) {
  for (const Shape& shape : shapes()) {
    Actor actor(shape);
    const auto table = new_table(actor, SIZE_MAX, Selection::kFifo);
    for (int step = 0; step < 900; ++step) actor.step();
    const PackedBatch written = actor.queue.pack(SIZE_MAX, SIZE_MAX, {});
    table->insert(written.batch.bytes(),
                  {.closes = true, .provenance = written.provenance.bytes()});
    const size_t whole = table->exporter().streams(packed(kEverything), {}, {}).batch.size();

    std::vector<Export> pieces;
    BatchChain chain(actor.layout);
    size_t chained = 0;
    export_all(*table, {}, actor.random, [&](Export& piece) {
      chained += chain.link(piece.batch.bytes(), piece.provenance.bytes()).batch.size();
      pieces.push_back({std::move(piece.batch), std::move(piece.provenance), {}, {}});
    });
    // Each piece has its heads and a ghost row, and may need a key frame that is in no shared row.
    const bool repeats_keys = shape.storage == Storage::kCompressed;
    const size_t each = sizeof(WriteBatchHead) + sizeof(RunHead) + actor.layout->row_bytes +
                        repeats_keys * (2 - shape.is_paired) * (shape.obs_bytes + sizeof(BlobHead));
    // Sequences with gaps between them share no row, but their pieces would share key frames.
    if (shape.rules.stride <= shape.rules.span) CHECK(chained <= whole + pieces.size() * each);

    actor.random.shuffle(std::span(pieces));
    const auto joined = new_table(actor, SIZE_MAX, Selection::kFifo);
    for (const Export& piece : pieces) {
      joined->insert(piece.batch.bytes(), {.closes = true, .provenance = piece.provenance.bytes()});
    }
    CHECK(check_items(actor, *joined) == check_items(actor, *table));
    CHECK(joined->blocks().bytes() <= table->blocks().bytes() * 1.15);
  }
}

TEST(a_policy_lag_evicts_what_a_search_of_all_items_finds) {
  for (const bool versions_rise : {true, false}) {
    std::vector<Cell> cells(1);
    cells[0].bytes = sizeof(i64), cells[0].number = {NumberKind::kSigned, sizeof(i64)};
    ItemRules rules;
    rules.kind = ItemKind::kSequence, rules.span = 3, rules.policy_version = 0;
    const auto layout = std::make_shared<const Layout>(cells, std::vector<Column>(1), rules);
    Table table(layout, {}, std::make_shared<IdCounter>(), 0);
    WriteQueue queue(layout, 1, SIZE_MAX, 0);
    Random random(8);
    LiveSettings live;
    std::vector<i64> steps, expected;
    const auto is_stale = [&](i64 version) {
      return version < live.lowest_version || version > live.highest_version;
    };
    for (i64 round = 0; round < 3000; ++round) {
      steps.push_back(round / 10 - (versions_rise ? 0 : static_cast<i64>(random.next() % 6)));
      const ColumnInput input{reinterpret_cast<const u8*>(&steps.back())};
      queue.add({{&input, 1}});
      if (queue.item_count() == 0) continue;
      const PackedBatch packed = queue.pack(1, SIZE_MAX, {.items = 40});
      queue.acknowledge(
          table.insert(packed.batch.bytes(), {.provenance = packed.provenance.bytes()}).value());
      expected.push_back(*std::min_element(steps.end() - 3, steps.end()));
      std::erase_if(expected, is_stale);
      if (random.next() % 7 == 0) {
        live.lowest_version = round / 10 - static_cast<i64>(random.next() % 30);
        live.highest_version = random.next() % 9 ? INT64_MAX : round / 10 - 2;
        table.configure(live);
        CHECK(table.blocks().blocks_outside({live.lowest_version, live.highest_version}).empty());
      }
      std::erase_if(expected, is_stale);
      CHECK_EQ(table.size(), expected.size());
    }
  }
}
