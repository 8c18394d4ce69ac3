#include "store/overwrites.hpp"

namespace replaymesh {

namespace {

// Fewer unsaved overwrites take too little memory to be worth a search for superseded ones.
constexpr size_t kFewUnsaved = 1024;

}  // namespace

// --- The copies of a step ---

// Calls visit(copy), block by block. It may miss a row that no item needs.
template <class Visit>
void Overwrites::for_each_copy(u64 key, Positions positions, Visit visit) {
  const StreamOrder& order = blocks_.in_stream_order();
  auto at = order.upper_bound({{key, positions.begin}, UINT32_MAX});
  while (at != order.begin() && std::prev(at)->first.key == key &&
         blocks_[std::prev(at)->second].end_position() > positions.begin) {
    --at;
  }
  for (; at != order.end() && at->first.key == key; ++at) {
    Block& block = blocks_.for_overwriting(at->second);
    if (block.place.position >= positions.end) break;
    const Rows rows = block.view(layout_);
    for (u32 row = block.row_at(positions.begin), end = block.row_at(positions.end); row < end;
         ++row) {
      if (!(rows.flags(row) & kGhost)) visit(Copy{block, row, block.position_of(row)});
    }
  }
}

u64 Overwrites::stamp_of(const Copy& copy, const Cell& cell) const {
  return copy.block.view(layout_).stamp(copy.row, cell);
}

const u8* Overwrites::value_of(const Copy& copy, const Cell& cell) const {
  const Rows rows = copy.block.view(layout_);
  return cell.in_heap() ? rows.heap.at(rows.ref(copy.row, cell)).bytes.data()
                        : rows.row(copy.row) + cell.offset;
}

void Overwrites::write(const Copy& copy, const Cell& cell, u64 stamp, const u8* value) {
  u8* row = copy.block.rows.data() + size_t{copy.row} * layout_.row_bytes;
  u8* to = row + cell.offset;
  copy_bytes(cell.in_heap() ? copy.block.room_to_overwrite(load<BlobRef>(to)) : to, value,
             cell.bytes);
  store(row + cell.stamp_offset, stamp);
}

void Overwrites::reconcile(u32 index, u32 first_row, bool is_continued) {
  Block& block = blocks_.for_overwriting(index);
  const u64 key = block.place.key;
  const Rows rows = block.view(layout_);
  for_each_copy(key, {block.position_of(first_row), block.end_position()}, [&](const Copy& other) {
    if (&other.block == &block) return;
    const Copy own{block, block.row_at(other.position), other.position};
    if (block.position_of(own.row) != own.position || (rows.flags(own.row) & kGhost)) return;
    for (u32 number : layout_.mutable_cells) {
      const Cell& cell = layout_.cells[number];
      const u64 mine = stamp_of(own, cell), theirs = stamp_of(other, cell);
      if (mine > theirs) write(other, cell, mine, value_of(own, cell));
      if (mine >= theirs) continue;
      write(own, cell, theirs, value_of(other, cell));
      // The log may drop the other copy's entries before this block's, which has the old value.
      note_unsaved({theirs, key}, {own.position, own.position + 1});
    }
  });
  if (blocks_[index].listed || !is_continued) return;
  // While it had no item, saving passed its rows over.
  for (u32 row = first_row; row < rows.count; ++row) {
    const u64 position = block.position_of(row);
    for (u32 number : layout_.mutable_cells) {
      const u64 stamp = rows.stamp(row, layout_.cells[number]);
      if (stamp > 0) note_unsaved({stamp, key}, {position, position + 1});
    }
  }
}

// --- A client's request ---

std::vector<Overwrites::Given> Overwrites::parse_columns(Reader& reader, OverwriteHead head) const {
  const auto numbers = reader.many<u32>(head.column_count);
  require_format(numbers.size() <= layout_.mutable_cells.size(), "a column is given twice");
  std::vector<Given> columns;
  for (size_t index = 0; index < numbers.size(); ++index) {
    const u32 number = numbers[index];
    require_format(number < layout_.columns.size() && layout_.columns[number].role == Role::kCopy &&
                       layout_.cell_of(number).is_mutable,
                   "a column is not mutable");
    const auto counts = reader.many<u32>(head.item_count);
    u64 steps = 0;
    for (size_t item = 0; item < counts.size(); ++item) steps += counts[item];
    const u32 bytes = layout_.cell_of(number).bytes;
    columns.push_back(
        {layout_.columns[number], counts, bytes ? reader.take(steps, bytes) : Bytes{}});
  }
  require_format(reader.rest().empty(), "an update is longer than it claims");
  return columns;
}

size_t Overwrites::apply(Bytes request, double clock) {
  Reader reader(request);
  const auto head = reader.one<OverwriteHead>();
  const auto ids = reader.many<u64>(head.item_count);
  std::vector<Given> columns = parse_columns(reader, head);
  last_stamp_ = std::max(last_stamp_, arrival_at(clock));
  size_t found = 0;
  for (size_t number = 0; number < ids.size(); ++number) {
    if (const Slot slot = index_.find(ids[number]); slot != kNoSlot) {
      overwrite_item(index_[slot], columns, number, head.start);
      ++found;
    }
    for (auto& [column, counts, values] : columns) {
      values = values.subspan(size_t{counts[number]} * layout_.cells[column.cell].bytes);
    }
  }
  return found;
}

void Overwrites::overwrite_item(const Item& item, std::span<const Given> columns, size_t number,
                                u32 start) {
  const Block& block = blocks_[item.block];
  const Rows rows = block.view(layout_);
  u64 stamp = last_stamp_ + 1;
  steps_.clear();
  for_each_step(layout_, rows, item.row, [&](u32 row) {
    steps_.push_back(block.position_of(row));
    // The steps may have come from a shard whose clock is ahead.
    for (u32 cell : layout_.mutable_cells) {
      stamp = std::max(stamp, rows.stamp(row, layout_.cells[cell]) + 1);
    }
  });
  last_stamp_ = stamp;

  const u64 key = block.place.key;
  for (const Given& given : columns) {
    const size_t first = given.column.from_last_step ? steps_.size() - 1 : start;
    const size_t end = std::min(first + given.counts[number], steps_.size());
    if (first >= end) continue;
    const auto steps = std::span(steps_).subspan(first, end - first);
    const Positions positions{steps.front(), steps.back() + 1};
    const Cell& cell = layout_.cells[given.column.cell];
    // First, since it may fail.
    note_unsaved({stamp, key}, positions);
    for_each_copy(key, positions, [&](const Copy& copy) {
      const auto step = std::ranges::lower_bound(steps, copy.position);
      if (step == steps.end() || *step != copy.position) return;
      write(copy, cell, stamp, given.values.data() + (step - steps.begin()) * cell.bytes);
    });
  }
  // Two for each new one, so that at most half are superseded, however slowly they are saved.
  for (int round = 0; round < 2 && unsaved_.size() > kFewUnsaved; ++round) {
    forget_a_superseded_one();
  }
}

// --- Saving ---

void Overwrites::note_unsaved(Name name, Positions positions) {
  if (!records_) return;
  Positions& known = unsaved_.try_emplace(unsaved_.end(), name, positions)->second;
  known = {std::min(known.begin, positions.begin), std::max(known.end, positions.end)};
}

void Overwrites::forget_a_superseded_one() {
  auto at = unsaved_.upper_bound(checked_);
  if (at == unsaved_.end()) at = unsaved_.begin();
  const auto [stamp, key] = checked_ = at->first;
  bool is_shown = false;
  for_each_copy(key, at->second, [&, stamp = stamp](const Copy& copy) {
    for (u32 cell : layout_.mutable_cells) is_shown |= stamp_of(copy, layout_.cells[cell]) == stamp;
  });
  if (!is_shown) unsaved_.erase(at);
}

// Later overwrites have replaced some of its values, and it is whole only together with those. So
// they go first. Returns false if `max_bytes` came before its turn.
bool Overwrites::save(Name wanted, size_t max_bytes, ByteBuffer& out) {
  for (std::vector<Name> due{wanted}; !due.empty();) {
    const Name name = due.back();
    const auto at = unsaved_.find(name);
    if (at == unsaved_.end()) {
      due.pop_back();
      continue;
    }
    if (out.size() >= max_bytes) return false;
    for_each_copy(name.second, at->second, [&](const Copy& copy) {
      for (u32 cell : layout_.mutable_cells) {
        const Name other{stamp_of(copy, layout_.cells[cell]), name.second};
        if (other > name && other != due.back() && unsaved_.contains(other)) due.push_back(other);
      }
    });
    if (due.back() != name) continue;
    append_values(name, at->second, out);
    unsaved_.erase(at);
  }
  return true;
}

void Overwrites::append_values(Name name, Positions positions, ByteBuffer& out) {
  for (u32 number : layout_.mutable_cells) {
    const Cell& cell = layout_.cells[number];
    SavedStretch stretch{{name.second, 0}, name.first, number, 0};
    size_t stretch_at = 0;
    for_each_copy(name.second, positions, [&](const Copy& copy) {
      const u64 next = stretch.place.position + stretch.count;
      if (copy.position < next && copy.position >= stretch.place.position) return;
      if (stamp_of(copy, cell) != stretch.stamp) return;
      if (stretch.count == 0 || copy.position != next) {
        stretch.place.position = copy.position;
        stretch.count = 0;
        stretch_at = out.size();
        out.extend(sizeof stretch);
      }
      ++stretch.count;
      store(out.data() + stretch_at, stretch);
      out.append({value_of(copy, cell), cell.bytes});
    });
  }
}

ByteBuffer Overwrites::take_unsaved(size_t max_bytes) {
  ByteBuffer out;
  // Those that have no value left add no bytes, and must not make a call long.
  for (size_t left = max_bytes / sizeof(SavedStretch) + 1; left > 0 && !unsaved_.empty(); --left) {
    if (!save(unsaved_.begin()->first, max_bytes, out)) break;
  }
  return out;
}

std::pair<ByteBuffer, bool> Overwrites::take_cut_by(const WriteBatch& piece, size_t max_bytes) {
  ByteBuffer out;
  const auto save_cut = [&](const Rows& rows, u32 begin, u32 end, StreamPlace place) {
    // The last row is a ghost, which holds no mutable value.
    const Positions held{place.position, place.position + (end - begin) - 1};
    for (u32 row = begin; row + 1 < end; ++row) {
      for (u32 cell : layout_.mutable_cells) {
        const auto at = unsaved_.find({rows.stamp(row, layout_.cells[cell]), place.key});
        if (at == unsaved_.end()) continue;
        const bool is_cut = at->second.begin < held.begin || at->second.end > held.end;
        if (is_cut && !save(at->first, max_bytes, out)) return false;
      }
    }
    return true;
  };
  // An item of one step is in a piece whole, or not at all.
  const size_t run_count = layout_.rules.span > 1 ? piece.provenance.places.size() : 0;
  for (size_t number = 0; number < run_count && !unsaved_.empty(); ++number) {
    const Run& run = piece.runs[number];
    StreamPlace place = piece.provenance.places[number];
    u32 begin = 0;
    for (const RunJump& jump : run.jumps) {
      if (!save_cut(run.rows, begin, jump.row, place)) return {std::move(out), false};
      begin = jump.row;
      place.position = jump.position;
    }
    if (!save_cut(run.rows, begin, run.rows.count, place)) return {std::move(out), false};
  }
  return {std::move(out), true};
}

void Overwrites::replay(Bytes saved) {
  for (const bool only_checks : {true, false}) {
    for (Reader reader(saved); !reader.rest().empty();) {
      const auto stretch = reader.one<SavedStretch>();
      const u64 begin = stretch.place.position;
      require_format(stretch.cell < layout_.cells.size() &&
                         layout_.cells[stretch.cell].is_mutable && begin <= kMaxPosition,
                     "a logged update is invalid");
      const Cell& cell = layout_.cells[stretch.cell];
      const Bytes values = cell.bytes ? reader.take(stretch.count, cell.bytes) : Bytes{};
      if (only_checks) continue;
      for_each_copy(stretch.place.key, {begin, begin + stretch.count}, [&](const Copy& copy) {
        if (stamp_of(copy, cell) >= stretch.stamp) return;
        write(copy, cell, stretch.stamp, values.data() + (copy.position - begin) * cell.bytes);
      });
    }
  }
}

}  // namespace replaymesh
