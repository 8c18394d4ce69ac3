#include "store/narrowing.hpp"

namespace replaymesh {

Narrowing::Narrowing(const Layout& layout, std::span<const u32> columns)
    : layout_(layout),
      column_bits_((layout.columns.size() + 7) / 8),
      // Every batch of sequences or episodes has their lengths.
      needs_all_steps_(layout.rules.kind != ItemKind::kStep) {
  std::vector<CellReading> readings;
  for (u32 index : columns) {
    require_format(index < layout.columns.size(), "no such column");
    column_bits_[index / 8] |= 1 << index % 8;
    add_column(layout.columns[index], readings);
  }
  needs_all_steps_ &= layout.rules.span > 1;
  std::ranges::sort(readings);
  readings.erase(std::unique(readings.begin(), readings.end()), readings.end());
  std::vector<Reading> of_cell;
  for (size_t index = 0; index < readings.size(); ++index) {
    const auto& [cell, reading] = readings[index];
    of_cell.push_back(reading);
    if (index + 1 < readings.size() && readings[index + 1].first == cell) continue;
    add_cell(cell, of_cell);
    of_cell.clear();
  }
}

void Narrowing::add_column(const Column& column, std::vector<CellReading>& readings) {
  const ItemRules& rules = layout_.rules;
  const auto read = [&](const Column& source, Reading::Which which) {
    readings.push_back({source.cell, {which, source.reads_following_row, source.stack}});
    context_steps_ = std::max(context_steps_, source.stack - 1);
  };
  shows_future_ |= column.role == Role::kFuture || column.role == Role::kFutureSteps;
  needs_all_steps_ |= column.role != Role::kCopy || column.from_last_step;
  if (column.role == Role::kSum) {
    read(column, Reading::kEveryStep);
  } else if (column.role == Role::kLambdaReturn) {
    for (const std::optional<u32>& source : {rules.reward, rules.value, rules.next_value}) {
      if (source) read(layout_.columns[*source], Reading::kEveryStep);
    }
  } else if (column.role == Role::kCopy) {
    const auto [begin, end] = shown_positions(layout_, column, 2);
    read(column, begin > 0 ? Reading::kLastStep
                 : end < 2 ? Reading::kFirstStep
                           : Reading::kEveryStep);
  }
}

void Narrowing::add_cell(u32 index, const std::vector<Reading>& readings) {
  const Cell& cell = layout_.cells[index];
  const u32 bytes = cell.bytes_in_row();
  if (bytes == 0) return;
  cells_.push_back(index);
  Piece* last = pieces_.empty() ? nullptr : &pieces_.back();
  if (last && !last->in_heap && !cell.in_heap() && last->offset + last->bytes == cell.offset &&
      readings_.back() == readings) {
    last->bytes += bytes;
    return;
  }
  pieces_.push_back({cell.offset, row_bytes(), bytes, cell.in_heap()});
  readings_.push_back(readings);
}

Layout Narrowing::narrow_layout() const {
  Layout narrow = layout_;
  narrow.row_bytes = 1;
  for (Cell& cell : narrow.cells) cell.offset = 0;
  for (u32 index : cells_) {
    narrow.cells[index].offset = narrow.row_bytes;
    narrow.row_bytes += narrow.cells[index].bytes_in_row();
  }
  return narrow;
}

const Shown& ShownFinder::look_up(Bytes flags, u32 first_step) {
  size_t hash = first_step;
  for (u8 each : flags) hash = hash * 37 + each;
  // The first entry is kept for items of two rows.
  Entry& entry = entries_[flags.size() == 2 ? 0 : 1 + hash % (entries_.size() - 1)];
  if (entry.first_step != first_step || !same_bytes(entry.flags, flags)) {
    entry.flags.assign(flags.begin(), flags.end());
    entry.first_step = first_step;
    work_out(entry);
  }
  return entry.shown;
}

void ShownFinder::work_out(Entry& entry) {
  const Rows rows{entry.flags.data(), 1, static_cast<u32>(entry.flags.size()), {}};
  steps_.clear();
  for_each_step(narrowing_.layout_, rows, entry.first_step,
                [&](u32 row) { steps_.push_back(row); });
  Shown& shown = entry.shown;
  shown.stretches.clear();
  shown.bytes = 0;
  const auto& readings = narrowing_.readings_;
  for (size_t index = 0; index < readings.size(); ++index) {
    if (index == 0 || readings[index] != readings[index - 1]) {
      is_shown_.assign(rows.count, false);
      for (const Narrowing::Reading& reading : readings[index]) mark(rows, reading);
    }
    const Narrowing::Piece& piece = narrowing_.pieces_[index];
    for (u32 row = 0; row < rows.count; ++row) {
      if (!is_shown_[row]) continue;
      if (row == 0 || !is_shown_[row - 1]) shown.stretches.push_back({piece, row, row});
      ++shown.stretches.back().end;
      shown.bytes += piece.bytes;
    }
  }
}

void ShownFinder::mark(const Rows& rows, const Narrowing::Reading& reading) {
  Steps steps = steps_;
  if (reading.which == Narrowing::Reading::kFirstStep) steps = steps.first(1);
  if (reading.which == Narrowing::Reading::kLastStep) steps = steps.last(1);
  Column column;
  column.reads_following_row = reading.reads_following_row;
  column.stack = reading.stack;
  for (u32 step : steps) {
    for_each_frame(rows, column, step, [&](u32, u32 row) { is_shown_[row] = true; });
  }
}

}  // namespace replaymesh
