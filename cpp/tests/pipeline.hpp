// Groups that pass through two stages, for the test and the fuzzer of those.
#pragma once

#include "store/table.hpp"
#include "store/write_queue.hpp"

namespace replaymesh::pipeline {

inline constexpr u32 kStages = 2;
// An inline cell, a blob that lives outside its block, a compressed one, and a shared ragged one.
inline constexpr u32 kCellsPerStage = 4;

// With `only`, that of an update that brings items so far.
inline std::shared_ptr<Layout> layout_of(ItemKind kind, std::optional<u32> only = {}) {
  std::vector<Cell> cells;
  for (u32 each = only.value_or(0); each <= only.value_or(kStages); ++each) {
    const u32 stage = only ? 0 : each;
    const bool is_shared = kind == ItemKind::kEpisode;
    cells.push_back({.bytes = 3, .number = {}, .stage = stage});
    cells.push_back({Storage::kBlob, kSharedValueBytes + 8, {}, 0, 1, false, false, stage});
    cells.push_back({Storage::kCompressed, 130, {}, 0, 13, false, false, stage});
    cells.push_back({Storage::kVariable, 2, {}, 0, 1, false, is_shared, stage});
  }
  std::vector<Column> columns(cells.size());
  for (u32 index = 0; index < columns.size(); ++index) columns[index].cell = index;
  ItemRules rules;
  rules.kind = kind;
  return std::make_shared<Layout>(std::move(cells), std::move(columns), rules);
}

inline u32 rows_of(const Layout& layout, u8 number) {
  return layout.rules.kind == ItemKind::kStep ? 1 : 1 + number % 3;
}

// All rows of one cell of the item with this number. An author of 0 has written nothing yet.
inline std::vector<u8> values_of(const Layout& layout, u32 cell, u8 number, u8 author) {
  const bool is_ragged = layout.cells[cell].storage == Storage::kVariable;
  const size_t bytes = layout.cells[cell].bytes * (is_ragged ? author % 4 : 1);
  std::vector<u8> values;
  for (u32 row = 0; row < rows_of(layout, number); ++row) {
    values.resize(values.size() + bytes, author);
    if (author && bytes) values.back() = static_cast<u8>(number + (is_ragged ? 0 : row));
  }
  return values;
}

// A write batch with the values of a table's first cells, or of all those of an update.
inline PackedBatch batch_of(const std::shared_ptr<Layout>& layout, std::span<const u8> numbers,
                            u8 author, u64 seed) {
  WriteQueue queue(layout, 1, SIZE_MAX, seed, layout->rules.kind == ItemKind::kEpisode);
  for (u8 number : numbers) {
    const u32 rows = rows_of(*layout, number);
    std::deque<std::vector<u8>> values;
    std::deque<std::vector<i64>> offsets;
    std::vector<ColumnInput> inputs;
    for (u32 cell = 0; cell < layout->cells.size(); ++cell) {
      values.push_back(values_of(*layout, cell, number, cell < kCellsPerStage ? author : 0));
      offsets.emplace_back();
      for (u32 row = 0; row <= rows; ++row) {
        offsets.back().push_back(static_cast<i64>(values.back().size() / rows * row));
      }
      values.back().push_back(0);  // so that even empty ones have an address
      inputs.push_back({values.back().data(), offsets.back().data()});
    }
    queue.add({inputs, rows, nullptr, nullptr});
  }
  return queue.pack(SIZE_MAX, SIZE_MAX, {1, 1});
}

}  // namespace replaymesh::pipeline
