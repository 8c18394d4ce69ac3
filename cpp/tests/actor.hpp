// What the tests of tables share: an actor that writes random steps and remembers them, and a check
// of a table's items against that memory.
#pragma once

#include "store/assembly.hpp"
#include "store/table.hpp"
#include "store/write_queue.hpp"
#include "tests/check.hpp"

namespace replaymesh::testing {

using Value = std::vector<u8>;
enum ColumnNumber : u32 { kNumber, kEnds, kObs, kNextObs };
inline constexpr u32 kAllColumns[] = {kNumber, kEnds, kObs, kNextObs};
inline constexpr u32 kStreams = 3;

struct Shape {
  Storage storage;
  u32 obs_bytes;
  u32 stack;
  ItemRules rules;
  // Otherwise next_obs has a cell of its own.
  bool is_paired = true;
  // Of obs, which must not be paired then.
  bool is_mutable = false;
};

// Every kind of cell with every kind of item.
inline std::vector<Shape> shapes() {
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
  // Values that are large enough to be shared, and steps with no next_obs.
  for (size_t index = 0; index < 24; index += 4) {
    const ItemRules rules = all[index].rules;
    all.push_back({Storage::kCompressed, kSharedValueBytes + 512, 2, rules, index % 8 == 0});
    all.push_back({Storage::kBlob, kSharedValueBytes + 52, 1, rules, false});
  }
  all.push_back({Storage::kInline, 5, 1, all[0].rules, false});
  all.push_back({Storage::kCompressed, 256, 1, all[0].rules, false});
  return all;
}

inline std::shared_ptr<const Layout> layout_of(const Shape& shape) {
  std::vector<Cell> cells(3);
  cells[0].bytes = sizeof(u32);
  cells[1].storage = Storage::kFlag, cells[1].bytes = 1, cells[1].flag = kTerminated;
  cells[2].storage = shape.storage, cells[2].bytes = shape.obs_bytes, cells[2].image_row_bytes = 16;
  std::vector<Column> columns(4);
  for (u32 column : kAllColumns) columns[column].cell = std::min<u32>(column, kObs);
  columns[kObs].stack = columns[kNextObs].stack = shape.stack;
  columns[kNextObs].reads_following_row = shape.is_paired;
  if (!shape.is_paired) {
    cells.push_back(cells[kObs]);
    columns[kNextObs].cell = kNextObs;
    columns[kNextObs].stack = 1;
  }
  cells[kObs].is_mutable = shape.is_mutable;
  columns[kEnds].from_last_step = columns[kNextObs].from_last_step =
      shape.rules.kind == ItemKind::kStep;
  return std::make_shared<const Layout>(cells, columns, shape.rules);
}

// Writes random steps to a write queue, and remembers them all.
class Actor {
 public:
  explicit Actor(const Shape& shape, u64 seed = 1)
      : layout(layout_of(shape)),
        queue(layout, kStreams, 1 << 26, seed),
        random(seed),
        shape_(shape) {}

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

  // With the step of this number counted.
  StepCount count_after(u32 number) const {
    StepCount count{0, 0};
    for (u32 each = number % kStreams; each <= number; each += kStreams) {
      count = at(each).starts ? StepCount{count.episodes + 1, 1}
                              : StepCount{count.episodes, count.steps + 1};
    }
    return count;
  }

  const std::shared_ptr<const Layout> layout;
  WriteQueue queue;
  Random random;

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
    for (u32 count = 1; count < layout->columns[column].stack; ++count) {
      const bool steps_back = !(column == kNextObs && count == 1) && !at(number).starts;
      if (steps_back) number -= kStreams;
      frames.insert(frames.begin(), at(number).obs.begin(), at(number).obs.end());
    }
    return frames;
  }

  Shape shape_;
  std::vector<Step> streams_[kStreams];
};

inline std::unique_ptr<Table> new_table(const Actor& actor, size_t capacity, Selection remover) {
  const FixedSettings fixed{Selection::kPrioritized, remover, 0};
  auto table = std::make_unique<Table>(actor.layout, fixed, std::make_shared<IdCounter>(), 1);
  LiveSettings live;
  live.capacity = capacity;
  table->configure(live);
  return table;
}

// For each item of an excerpt, its columns. The arrays have no slack, so an overrun is caught.
inline std::vector<std::vector<Value>> assemble(const Layout& layout, ExcerptReader reader,
                                                std::span<const u32> wanted) {
  std::vector<std::vector<Value>> items;
  while (reader.remaining() > 0) {
    const Assembly assembly(layout, {reader.next()});
    std::vector<Value>& columns = items.emplace_back(4);
    std::vector<i64> lengths(assembly.row_count(kObs));
    std::vector<ColumnOutput> outputs;
    for (u32 column : wanted) {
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

inline std::vector<std::vector<Value>> assemble(const Layout& layout, Bytes excerpt) {
  return assemble(layout, ExcerptReader(layout, excerpt), kAllColumns);
}

// One byte changed, in a copy that ends where its memory ends.
inline Value damaged(Bytes bytes, size_t place, Random& random) {
  Value copy(bytes.begin(), bytes.end());
  copy[place] ^= random.next() % 2 ? 1 << random.next() % 8 : 0xFF;
  return copy;
}

inline ByteBuffer excerpt_of_all(const Table& table) {
  return table.excerpt(table.by_age({}), kAllColumns, SIZE_MAX).value();
}

// Returns the items' first steps' numbers, oldest item first.
inline std::vector<u32> check_items(const Actor& actor, const Table& table) {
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

}  // namespace replaymesh::testing
