#include "store/tape.hpp"

namespace replaymesh {

bool Tape::ghost_holds(const Cell& cell, size_t heap_index, Bytes value) const {
  if (count_ == 0) return false;
  const Rows all = rows();
  if (!cell.in_heap()) return same_bytes({all.row(count_ - 1) + cell.offset, cell.bytes}, value);
  if (cell.storage == Storage::kCompressed) {
    return same_bytes(frames_[heap_index].latest.bytes(), value);
  }
  return same_bytes(all.heap.at(all.ref(count_ - 1, cell)).bytes, value);
}

BlobRef Tape::write_blob(const Cell& cell, size_t heap_index, Bytes value, ByteBuffer& scratch) {
  HeapWriter heap{heap_, first_ref_ + static_cast<u32>(heap_.size() / kHeapUnitBytes)};
  if (cell.storage != Storage::kCompressed) {
    return heap.write({Encoding::kRaw, cell.is_mutable ? kOverwritable : kNoBlob, value});
  }
  return frames_[heap_index].encoder.write(value, cell, heap, scratch);
}

// Whether the closing ghost holds all of the step's paired values, so that the step can replace it.
bool Tape::continues_ghost(std::span<const Bytes> values) {
  bool continues = count_ > 0;
  size_t heap_index = 0;
  const auto& continuous = layout_->rules.ends.continuous_cell;
  const Cell* watched = continuous ? &layout_->cells[*continuous] : nullptr;
  for (const Cell& cell : layout_->cells) {
    const bool is_held = cell.is_paired() && ghost_holds(cell, heap_index, values[cell.column]);
    if (cell.is_paired() && !is_held) continues = false;
    if (&cell == watched) followed_on_ = is_held;
    if (cell.in_heap())
      frames_[heap_index++].held = is_held ? rows().ref(count_ - 1, cell) : kNoBlob;
  }
  return continues;
}

u32 Tape::append(std::span<const Bytes> values, u8 flags, double priority, ByteBuffer& scratch) {
  const size_t row_bytes = layout_->row_bytes;
  const bool replaces_ghost = continues_ghost(values);
  if (replaces_ghost) {
    flags |= rows().flags(count_ - 1) & kAfterCut;
    priorities_.back() = priority;
  } else {
    std::memset(rows_.extend(row_bytes), 0, row_bytes);
    priorities_.push_back(priority);
    ++count_;
  }
  u8* ghost = rows_.extend(row_bytes);
  u8* step = ghost - row_bytes;
  priorities_.push_back(NAN);
  ++count_;
  std::memset(ghost, 0, row_bytes);
  *step = flags;
  *ghost = kGhost;

  size_t heap_index = 0;
  for (const Cell& cell : layout_->cells) {
    if (cell.storage == Storage::kFlag) continue;
    const Bytes value = values[cell.column];
    const Bytes next = cell.is_paired() ? values[cell.next_column] : Bytes{};
    if (!cell.in_heap()) {
      const bool is_held = replaces_ghost && cell.is_paired();
      if (!is_held) copy_few_bytes(step + cell.offset, value.data(), value.size());
      if (cell.is_paired()) copy_few_bytes(ghost + cell.offset, next.data(), next.size());
      continue;
    }
    Frames& frames = frames_[heap_index];
    if (cell.is_shared && !(flags & kEpisodeStart)) frames.held = rows().ref(count_ - 3, cell);
    store(step + cell.offset,
          frames.held != kNoBlob ? frames.held : write_blob(cell, heap_index, value, scratch));
    store(ghost + cell.offset,
          cell.is_paired() ? write_blob(cell, heap_index, next, scratch) : kNoBlob);
    if (cell.is_paired() && cell.storage == Storage::kCompressed) {
      frames.latest.truncate(0);
      frames.latest.append(next);
    }
    ++heap_index;
  }
  return count_ - 2;
}

void Tape::note_episode_rests(u32 first) {
  EpisodeRest rest{};
  for (u32 row = count_ - 1; row-- > first; ++rest.rows) {
    if (*mutable_row(row) & kGhost) continue;
    store(mutable_row(row + 1) - sizeof rest, rest);
    ++rest.steps;
  }
}

void Tape::trim(u32 row, size_t spare_bytes) {
  // Waiting until half is dead makes the moves below cost a constant for each row.
  if (row == 0 || row < count_ - row) return;
  const Rows all = rows();
  size_t dead_bytes = heap_.size();
  const auto keep = [&](BlobRef ref) {
    if (ref != kNoBlob) dead_bytes = std::min(dead_bytes, all.heap.offset(ref));
  };
  for (size_t index = 0; index < frames_.size(); ++index) {
    keep(frames_[index].encoder.key());
    for (u32 live = row; live < count_; ++live) {
      const BlobRef ref = all.ref(live, layout_->cells[layout_->heap_cells[index]]);
      keep(ref);
      if (ref != kNoBlob && !all.heap.at(ref).is_overwritable()) keep(all.heap.at(ref).key);
    }
  }
  counter_.drop_front(all, row);
  heap_.drop_front(dead_bytes);
  first_ref_ += static_cast<u32>(dead_bytes / kHeapUnitBytes);
  rows_.drop_front(size_t{row} * layout_->row_bytes);
  priorities_.erase(priorities_.begin(), priorities_.begin() + row);
  count_ -= row;
  base_ += row;
  if (rows_.capacity() + heap_.capacity() > 4 * bytes() + spare_bytes) {
    rows_.release_spare();
    heap_.release_spare();
    priorities_.shrink_to_fit();
  }
}

}  // namespace replaymesh
