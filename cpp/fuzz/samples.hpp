// What the store's fuzzers share. Random bytes are hardly ever a valid message, so an input mostly
// says how to build a real one and then how to corrupt it.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdio>

#include "store/assembly.hpp"
#include "store/frame_list.hpp"
#include "store/table.hpp"
#include "store/write_queue.hpp"

namespace replaymesh::fuzz {

using Choices = FuzzedDataProvider;
inline constexpr u32 kStreams = 2;

inline void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "expected: %s\n", what);
  std::abort();
}

// Every kind of cell, under any kind of item. Large values are those that a table would spill.
inline std::shared_ptr<Layout> choose_layout(Choices& choices, bool has_large_values = false) {
  enum : u32 { kDone, kReward, kValue, kVersion, kFrame, kBlob, kText };
  constexpr NumberType kFloat{NumberKind::kFloat, 4};
  std::vector<Cell> cells{{.storage = Storage::kFlag, .bytes = 1, .flag = kTerminated},
                          {.bytes = 4, .number = kFloat},
                          {.bytes = 2, .number = {NumberKind::kFloat, 2}},
                          {.bytes = 1, .number = {NumberKind::kSigned, 1}},
                          {.storage = Storage::kCompressed, .bytes = 130, .image_row_bytes = 13},
                          {.storage = Storage::kBlob, .bytes = 5},
                          {.storage = Storage::kVariable, .bytes = 2}};
  if (has_large_values) cells[kFrame].bytes = cells[kBlob].bytes = 390;
  cells[kValue].is_mutable = cells[kBlob].is_mutable = choices.ConsumeBool();
  std::vector<Column> columns(cells.size());
  for (u32 index = 0; index < columns.size(); ++index) columns[index].cell = index;

  ItemRules rules;
  rules.kind = choices.PickValueInArray({ItemKind::kStep, ItemKind::kSequence, ItemKind::kEpisode});
  rules.span = choices.ConsumeIntegralInRange<u32>(1, 4);
  rules.reward = kReward;
  rules.policy_version = kVersion;
  const bool is_step = rules.kind == ItemKind::kStep;
  const u32 stack = columns[kFrame].stack = choices.ConsumeIntegralInRange<u32>(1, 3);
  columns.push_back(
      {.cell = kFrame, .reads_following_row = true, .from_last_step = is_step, .stack = stack});
  if (is_step) {
    columns[kDone].from_last_step = true;
    columns[kReward] = {.role = Role::kSum, .cell = kReward, .number = kFloat};
    columns.push_back({.role = Role::kDiscount, .cell = kReward, .number = kFloat});
    if (stack == 1 && choices.ConsumeBool()) {
      columns.push_back({.role = Role::kFuture, .cell = kFrame, .reads_following_row = true});
      columns.push_back({.role = Role::kFutureSteps, .cell = kFrame});
    }
  } else {
    rules.value = kValue;
    columns.push_back({.role = Role::kLambdaReturn, .cell = kReward, .number = kFloat});
  }
  if (rules.kind == ItemKind::kSequence) {
    rules.boundary = choices.PickValueInArray(
        {Boundary::kPad, Boundary::kDrop, Boundary::kCross, Boundary::kOverhang});
    columns[kBlob].first_step_only = choices.ConsumeBool();
  }
  return std::make_shared<Layout>(std::move(cells), std::move(columns), rules);
}

// Queues a few steps of every stream, and returns a valid write batch of whatever items there are.
inline PackedBatch write_batch(const Layout& layout, WriteQueue& queue, Choices& choices) {
  std::vector<u8> zeros(1024), frames(1024, 7), next_frames(1024, 7);
  for (int count = choices.ConsumeIntegralInRange(1, 6); count > 0; --count) {
    const u8 choice = choices.ConsumeIntegral<u8>();
    const u8 dones[kStreams]{choice % 4 == 0, choice % 5 == 0};
    const i64 offsets[kStreams + 1]{0, choice % 3 * 2, 8};
    frames = next_frames;
    next_frames[choice] = choice;
    if (choice % 7 == 6) {
      std::ranges::generate(next_frames,
                            [noise = Random(choice)]() mutable { return noise.next(); });
    }
    std::vector<ColumnInput> inputs;
    for (const Column& column : layout.columns) {
      if (!column.is_written()) continue;
      const Storage storage = layout.cells[column.cell].storage;
      const u8* data = storage == Storage::kFlag ? dones : zeros.data();
      if (storage == Storage::kCompressed) {
        data = (column.reads_following_row ? next_frames : frames).data();
      }
      inputs.push_back({data, storage == Storage::kVariable ? offsets : nullptr});
    }
    queue.add({.columns = inputs});
  }
  PackedBatch packed =
      queue.pack(SIZE_MAX, SIZE_MAX, {.items = choices.ConsumeIntegralInRange<u32>(1, 16)});
  queue.acknowledge(packed.item_count);
  return packed;
}

// The result has no spare room, so that AddressSanitizer sees a read just past its end.
inline std::vector<u8> corrupt(Bytes valid, Choices& choices) {
  std::vector<u8> bytes(valid.begin(), valid.end());
  for (int edits = choices.ConsumeIntegralInRange(0, 5); edits > 0; --edits) {
    const size_t at = choices.ConsumeIntegralInRange<size_t>(0, bytes.size());
    const u8 choice = choices.ConsumeIntegral<u8>();
    const std::vector<u8> patch = choices.ConsumeBytes<u8>(choice % 9);
    if (choice == 255 || at + patch.size() > bytes.size()) bytes.resize(at + patch.size());
    std::ranges::copy(patch, bytes.begin() + at);
  }
  return {bytes.begin(), bytes.end()};
}

inline std::vector<u32> all_columns(const Layout& layout) {
  std::vector<u32> columns(layout.columns.size());
  for (u32 index = 0; index < columns.size(); ++index) columns[index] = index;
  return columns;
}

// Without future columns, which differ from read to read.
inline std::vector<u32> choose_columns(const Layout& layout, Choices& choices) {
  std::vector<u32> columns = all_columns(layout);
  const auto unwanted = choices.ConsumeIntegral<std::uint16_t>();
  std::erase_if(columns, [&](u32 column) {
    const Role role = layout.columns[column].role;
    return (unwanted >> column & 1) || role == Role::kFuture || role == Role::kFutureSteps;
  });
  return columns;
}

// As if the column's values were JPEG frames of one pixel.
inline void list_frames(const Layout& layout, const Assembly& assembly, u32 column) {
  std::vector<u8> pixels(3 * assembly.row_count(column));
  const FrameList list(layout, assembly, {{column, pixels.data(), 3, true, true}});
  for (size_t frame = 0; frame < list.frames().size(); ++frame) list.spread(frame);
  list.zero_blanks();
}

// Does what a learner does, into arrays of exactly the promised size. May throw Malformed.
inline std::deque<std::vector<u8>> assemble(const Layout& layout, ExcerptReader reader,
                                            std::span<const u32> columns) {
  std::vector<ExcerptSource> items;
  while (reader.remaining() > 0) items.push_back(reader.next());
  const Assembly assembly(layout, std::move(items));
  std::deque<std::vector<u8>> arrays;
  std::deque<std::vector<i64>> lengths;
  std::vector<ColumnOutput> outputs;
  for (u32 index : columns) {
    const Column& column = layout.columns[index];
    const Cell& cell = layout.cell_of(index);
    if (cell.storage == Storage::kVariable) list_frames(layout, assembly, index);
    const size_t rows = assembly.row_count(index);
    const size_t values = cell.storage == Storage::kVariable ? assembly.variable_elements(index)
                                                             : rows * column.stack;
    const size_t bytes = column.role == Role::kFutureSteps ? sizeof(i64) : cell.bytes;
    outputs.push_back(
        {index, arrays.emplace_back(values * bytes).data(), lengths.emplace_back(rows).data()});
  }
  assembly.fill(outputs);
  return arrays;
}

inline void assemble(const Layout& layout, Bytes excerpt) {
  assemble(layout, ExcerptReader(layout, excerpt), all_columns(layout));
}

}  // namespace replaymesh::fuzz
