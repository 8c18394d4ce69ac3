// Steps go from a write queue, in write batches, to tables, and from there in excerpts to a batch.
// What comes out is compared with the steps that went in. Damaged messages must be refused, or be
// harmless.

#include "store/assembly.hpp"
#include "store/table.hpp"
#include "store/write_queue.hpp"
#include "tests/check.hpp"

using namespace replaymesh;

namespace {

using Value = std::vector<u8>;
enum ColumnNumber : u32 { kNumber, kEnds, kObs, kNextObs };
constexpr u32 kAllColumns[] = {kNumber, kEnds, kObs, kNextObs};
constexpr u32 kStreams = 3;

struct Shape {
  Storage storage;
  u32 obs_bytes;
  u32 stack;
  ItemRules rules;
};

// Every kind of cell with every kind of item.
std::vector<Shape> shapes() {
  const auto items = [](ItemKind kind, u32 span, u32 stride, Boundary boundary) {
    ItemRules rules;
    rules.kind = kind, rules.span = span, rules.stride = stride, rules.boundary = boundary;
    return rules;
  };
  std::vector<Shape> all;
  for (const ItemRules& rules :
       {items(ItemKind::kStep, 1, 1, Boundary::kPad), items(ItemKind::kStep, 3, 1, Boundary::kPad),
        items(ItemKind::kSequence, 4, 2, Boundary::kPad),
        items(ItemKind::kSequence, 2, 3, Boundary::kDrop),
        items(ItemKind::kSequence, 5, 1, Boundary::kCross),
        items(ItemKind::kEpisode, 1, 1, Boundary::kPad)}) {
    all.push_back({Storage::kInline, 5, 2, rules});
    all.push_back({Storage::kBlob, 43, 1, rules});
    all.push_back({Storage::kCompressed, 256, 4, rules});
    all.push_back({Storage::kVariable, 2, 1, rules});
  }
  return all;
}

std::shared_ptr<const Layout> layout_of(const Shape& shape) {
  std::vector<Cell> cells(3);
  cells[0].bytes = sizeof(u32);
  cells[1].storage = Storage::kFlag, cells[1].bytes = 1, cells[1].flag = kTerminated;
  cells[2].storage = shape.storage, cells[2].bytes = shape.obs_bytes, cells[2].image_row_bytes = 16;
  std::vector<Column> columns(4);
  for (u32 column : kAllColumns) columns[column].cell = std::min<u32>(column, kObs);
  columns[kObs].stack = columns[kNextObs].stack = shape.stack;
  columns[kNextObs].reads_following_row = true;
  columns[kEnds].from_last_step = columns[kNextObs].from_last_step =
      shape.rules.kind == ItemKind::kStep;
  return std::make_shared<const Layout>(cells, columns, shape.rules);
}

// Writes random steps to a write queue, and remembers them all.
class Actor {
 public:
  explicit Actor(const Shape& shape)
      : layout(layout_of(shape)), queue(layout, kStreams, 1 << 20), shape_(shape) {}

  void step() {
    const u32 stream = random.next() % kStreams;
    std::vector<Step>& steps = streams_[stream];
    const bool follows = !steps.empty() && random.next() % 5 > 0;
    const Value obs = follows ? steps.back().next_obs : vary(Value(shape_.obs_bytes));
    const u8 ends = random.next() % 7 == 0;
    const auto number = static_cast<u32>(steps.size() * kStreams + stream);
    steps.push_back({obs, vary(obs), ends, steps.empty() || steps.back().ends});

    // The other streams are masked out, so their values only have to exist.
    Value columns[4];
    i64 offsets[4][kStreams + 1] = {};
    std::vector<ColumnInput> inputs;
    for (u32 column : kAllColumns) {
      const Value one = written(number, column);
      for (u32 copy = 1; copy <= kStreams; ++copy) {
        append(columns[column], one);
        offsets[column][copy] = static_cast<i64>(columns[column].size());
      }
      inputs.push_back({columns[column].data(), offsets[column]});
    }
    u8 mask[kStreams] = {};
    mask[stream] = 1;
    queue.add({inputs, 1, nullptr, mask});
  }

  // One column of the item that starts at the step with this number.
  Value expected(u32 first, u32 column) const {
    const ItemRules& rules = layout->rules;
    std::vector<u32> numbers{first};
    while (numbers.size() < rules.span &&
           (rules.boundary == Boundary::kCross || !at(numbers.back()).ends)) {
      numbers.push_back(numbers.back() + kStreams);
    }
    if (rules.kind == ItemKind::kStep) {
      numbers = {column == kEnds || column == kNextObs ? numbers.back() : first};
    }
    Value all;
    for (u32 number : numbers) append(all, shown(number, column));
    if (rules.kind == ItemKind::kSequence &&
        (column < kObs || shape_.storage != Storage::kVariable)) {
      all.resize(all.size() / numbers.size() * rules.span);
    }
    return all;
  }

  const std::shared_ptr<const Layout> layout;
  WriteQueue queue;
  Random random{1};

 private:
  struct Step {
    Value obs, next_obs;
    u8 ends;
    bool starts;
  };

  static void append(Value& to, const Value& more) {
    to.insert(to.end(), more.begin(), more.end());
  }
  const Step& at(u32 number) const { return streams_[number % kStreams].at(number / kStreams); }

  Value vary(Value value) {
    if (shape_.storage == Storage::kVariable) value.resize(random.next() % 4 * 6);
    for (u64 count = random.next() % 40 ? 2 : 500; count > 0 && !value.empty(); --count) {
      value[random.next() % value.size()] = static_cast<u8>(random.next());
    }
    return value;
  }

  Value written(u32 number, u32 column) const {
    if (column == kEnds) return Value(1, at(number).ends);
    if (column != kNumber) return column == kObs ? at(number).obs : at(number).next_obs;
    Value bytes(sizeof number);
    store(bytes.data(), number);
    return bytes;
  }

  Value shown(u32 number, u32 column) const {
    Value frames = written(number, column);
    for (u32 count = 1; column >= kObs && count < shape_.stack; ++count) {
      const bool steps_back = !(column == kNextObs && count == 1) && !at(number).starts;
      if (steps_back) number -= kStreams;
      frames.insert(frames.begin(), at(number).obs.begin(), at(number).obs.end());
    }
    return frames;
  }

  Shape shape_;
  std::vector<Step> streams_[kStreams];
};

std::unique_ptr<Table> new_table(const Actor& actor, size_t capacity, Selection remover) {
  const FixedSettings fixed{Selection::kPrioritized, remover, 0};
  auto table = std::make_unique<Table>(actor.layout, fixed, std::make_shared<IdCounter>(), 1);
  LiveSettings live;
  live.capacity = capacity;
  table->configure(live);
  return table;
}

// For each item of an excerpt, its columns. The arrays have no slack, so an overrun is caught.
std::vector<std::vector<Value>> assemble(const Layout& layout, Bytes excerpt) {
  std::vector<std::vector<Value>> items;
  for (ExcerptReader reader(layout, excerpt); reader.remaining() > 0;) {
    const Assembly assembly(layout, {reader.next()});
    std::vector<Value>& columns = items.emplace_back(4);
    std::vector<i64> lengths(assembly.row_count(kObs));
    std::vector<ColumnOutput> outputs;
    for (u32 column : kAllColumns) {
      const Cell& cell = layout.cell_of(column);
      const size_t count = cell.storage == Storage::kVariable
                               ? assembly.variable_elements(column)
                               : assembly.row_count(column) * layout.columns[column].stack;
      columns[column].assign(count * cell.bytes, 0xAA);
      outputs.push_back({column, columns[column].data(), lengths.data()});
    }
    assembly.fill(outputs);
  }
  return items;
}

ByteBuffer excerpt_of_all(const Table& table) {
  return table.excerpt(table.in_order({}), kAllColumns, SIZE_MAX).value();
}

// Returns the items' first steps' numbers, oldest item first.
std::vector<u32> check_items(const Actor& actor, const Table& table) {
  std::vector<u32> numbers;
  for (const auto& columns : assemble(*actor.layout, excerpt_of_all(table).bytes())) {
    numbers.push_back(load<u32>(columns[kNumber].data()));
    for (u32 column : kAllColumns) CHECK(columns[column] == actor.expected(numbers.back(), column));
  }
  CHECK_EQ(numbers.size(), table.size());
  return numbers;
}

template <class T>
Packed<T> packed(const std::vector<T>& values) {
  return Packed<T>({reinterpret_cast<const u8*>(values.data()), values.size() * sizeof(T)});
}

ByteBuffer small_batch(Actor& actor) {
  while (actor.queue.item_count() < 4) actor.step();
  return actor.queue.pack(4, SIZE_MAX, {}).first;
}

// One byte changed, in a copy that ends where its memory ends.
Value damaged(Bytes bytes, size_t place, Random& random) {
  Value copy(bytes.begin(), bytes.end());
  copy[place] ^= random.next() % 2 ? 1 << random.next() % 8 : 0xFF;
  return copy;
}

}  // namespace

TEST(items_survive_any_cutting_into_batchs_blocks_and_tables) {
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
      const auto [batch, count] =
          actor.queue.pack(1 + random.next() % 12, random.next() % 9000, limits);
      Insertion insertion;
      insertion.max_items = random.next() % 10 ? count : count / 2;
      insertion.closes = random.next() % 10 == 0;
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
      table->blocks().close_all(false);
      table->erase(packed(table->ids_of(table->in_order({}))));
      CHECK_EQ(table->blocks().pinned_bytes(), 0);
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
                              changes.default_priority);
      replayed->replay_removal(packed(changes.removed));
    }
    const std::vector<u32> numbers = check_items(actor, *table);
    CHECK_EQ(numbers.size(), 15);
    CHECK(check_items(actor, *replayed) == numbers);
    CHECK(replayed->ids_of(replayed->in_order({})) == table->ids_of(table->in_order({})));

    const auto copy = new_table(actor, 15, Selection::kFifo);
    for (IdRange range; copy->size() < 15;) {
      const Export piece = table->export_items(range, 700, {3, 1 << 20}, false);
      CHECK_EQ(copy->insert(piece.batch.bytes(), {}).value(), piece.ids.size());
      range.begin = piece.ids.at(piece.ids.size() - 1) + 1;
    }
    CHECK(check_items(actor, *copy) == numbers);
  }
}

TEST(a_batch_that_continues_a_missing_block_is_not_taken) {
  Actor actor(shapes()[2]);
  const auto table = new_table(actor, 99, Selection::kFifo);
  while (actor.queue.item_count() < 30) actor.step();
  actor.queue.acknowledge(actor.queue.pack(20, SIZE_MAX, {}).second);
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
      copy->insert(table->export_items({}, SIZE_MAX, {}, false).batch.bytes(), {});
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
