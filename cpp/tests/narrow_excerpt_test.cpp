// Excerpts of some columns must give what the actor wrote, and damaged ones must be refused or be
// harmless.

#include "store/narrow_excerpt.hpp"

#include "store/short_numbers.hpp"
#include "tests/actor.hpp"

using namespace replaymesh;
using namespace replaymesh::testing;

namespace {

using Columns = std::vector<u32>;
constexpr u32 kAllBits = 15;

Columns columns_in(u32 bits) {
  Columns columns;
  for (u32 column : kAllColumns) {
    if (bits >> column & 1) columns.push_back(column);
  }
  return columns;
}

struct Filled {
  Filled(const Shape& shape, size_t count)
      : actor(shape), table(new_table(actor, 999, Selection::kFifo)) {
    while (actor.queue.item_count() < count) actor.step();
    table->insert(actor.queue.pack(count, SIZE_MAX, {}).batch.bytes(), {});
    slots = table->by_age({});
  }

  // Its memory ends where it ends, so that a read past it is caught.
  Value excerpt(const Columns& columns, ExcerptForm form = ExcerptForm::kNarrow) const {
    const ByteBuffer made = table->excerpt(slots, columns, SIZE_MAX, form).value();
    return {made.data(), made.data() + made.size()};
  }
  std::vector<std::vector<Value>> read(const Columns& columns, Bytes bytes) const {
    const Narrowing narrowing(*actor.layout, columns);
    return assemble(narrowing.narrow_layout(), read_narrowed(narrowing, bytes), columns);
  }

  Actor actor;
  std::unique_ptr<Table> table;
  std::vector<Slot> slots;
};

}  // namespace

TEST(any_columns_of_either_form_show_what_was_written) {
  for (const Shape& shape : shapes()) {
    const Filled filled(shape, 25);
    const std::vector<u32> numbers = check_items(filled.actor, *filled.table);
    for (u32 bits = 0; bits <= kAllBits; ++bits) {
      const Columns columns = columns_in(bits);
      for (ExcerptForm form : {ExcerptForm::kNarrow, ExcerptForm::kWide, ExcerptForm::kWhole}) {
        const Value excerpt = filled.excerpt(columns, form);
        CHECK_EQ(is_narrow(excerpt), form == ExcerptForm::kNarrow && bits != kAllBits);
        const auto items = filled.read(columns, excerpt);
        CHECK_EQ(items.size(), numbers.size());
        for (size_t item = 0; item < items.size(); ++item) {
          for (u32 column : columns) {
            CHECK(items[item][column] == filled.actor.expected(numbers[item], column));
          }
        }
      }
    }
  }
}

TEST(short_numbers_are_exact_and_as_short_as_their_spread) {
  Random random(1);
  for (u32 shift = 0; shift < 64; ++shift) {
    for (u32 bits = 0; shift + bits <= 64; ++bits) {
      const u64 spread = bits ? UINT64_MAX >> (64 - bits) << shift : 0;
      const u64 base = random.next() & ~spread;
      std::vector<u64> numbers{base + (random.next() & spread), base + spread, base};
      while (random.next() % 8) numbers.push_back(base + (random.next() & spread));
      ByteBuffer out;
      write_short_numbers(out, numbers.size(), [&](size_t index) { return numbers[index]; });
      CHECK_EQ(out.size(), 10 + (bits + 7) / 8 * numbers.size());
      const Value bytes(out.data(), out.data() + out.size());
      Reader reader(bytes);
      const ShortNumbers read(reader, numbers.size());
      for (size_t index = 0; index < numbers.size(); ++index) CHECK_EQ(read[index], numbers[index]);
    }
  }
}

TEST(the_limit_counts_the_narrow_bytes_exactly) {
  for (const Shape& shape : shapes()) {
    Filled filled(shape, 4);
    for (u32 bits = 0; bits < 2 * kAllBits; ++bits) {
      if (bits == kAllBits) filled.slots.clear();
      const Columns columns = columns_in(bits % kAllBits);
      const Value excerpt = filled.excerpt(columns);
      CHECK(filled.table->excerpt(filled.slots, columns, excerpt.size(), ExcerptForm::kNarrow));
      CHECK(
          !filled.table->excerpt(filled.slots, columns, excerpt.size() - 1, ExcerptForm::kNarrow));
      CHECK_EQ(filled.read(columns, excerpt).size(), filled.slots.size());
    }
  }
}

TEST(other_columns_a_wrong_length_and_a_huge_count_are_refused) {
  const Filled filled(shapes()[6], 4);
  const Columns columns{kNumber, kObs};
  Value excerpt = filled.excerpt(columns);
  CHECK_THROWS(Malformed, filled.read({kNumber, kNextObs}, excerpt));
  CHECK_THROWS(Malformed, filled.excerpt({4}));
  CHECK_THROWS(Malformed, ExcerptReader(*filled.actor.layout, excerpt));
  for (auto end = excerpt.begin(); end != excerpt.end(); ++end) {
    CHECK_THROWS(Malformed, filled.read(columns, Value(excerpt.begin(), end)));
  }
  excerpt.push_back(0);
  CHECK_THROWS(Malformed, filled.read(columns, excerpt));

  // The lists of a single item have the width 0, so they fit any count.
  const Filled single(shapes()[0], 1);
  excerpt = single.excerpt(columns);
  store(excerpt.data(), kNarrowMark + (u64{1} << 50));
  CHECK_THROWS(Malformed, single.read(columns, excerpt));
}

TEST(rows_are_not_allocated_for_values_that_are_missing) {
  // An episode of a million rows of 2 MB would take more memory than can be had.
  constexpr u64 kRows = 1 << 20;
  ItemRules rules;
  rules.kind = ItemKind::kEpisode;
  const auto layout = layout_of({Storage::kInline, 2 << 20, 1, rules});
  const Narrowing narrowing(*layout, Columns{kObs});
  ByteBuffer excerpt;
  excerpt.append_value(kNarrowMark + 1);
  excerpt.append(narrowing.column_bits());
  for (u64 number : std::array<u64, 5>{1, 0, 0, kRows, 0}) {
    write_short_numbers(excerpt, 1, [&](size_t) { return number; });
  }
  excerpt.append_value(u64{0});
  excerpt.append(Value(kRows));
  CHECK_THROWS(Malformed, read_narrowed(narrowing, excerpt.bytes()));
}

TEST(a_damaged_narrow_excerpt_is_refused_or_stays_inside_its_arrays) {
  size_t refused = 0, taken = 0;
  for (const Shape& shape : shapes()) {
    Filled filled(shape, 4);
    Random& random = filled.actor.random;
    for (u32 bits = 0; bits < kAllBits; ++bits) {
      const Columns columns = columns_in(bits);
      const Value excerpt = filled.excerpt(columns);
      for (int attempt = 0; attempt < 40; ++attempt) {
        // Half of them hit the lengths and the flags, which come first.
        const size_t place = random.next() % (attempt % 2 ? 128 : SIZE_MAX) % excerpt.size();
        try {
          filled.read(columns, damaged(excerpt, place, random));
          ++taken;
        } catch (const Malformed&) {
          ++refused;
        }
      }
    }
  }
  CHECK(refused > 2000 && taken > 2000);
}
