#include "store/tape.hpp"

namespace replaymesh {

namespace {

bool same_bytes(Bytes left, Bytes right) {
  return left.size() == right.size() &&
         (left.empty() || std::memcmp(left.data(), right.data(), left.size()) == 0);
}

}  // namespace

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
  if (cell.storage != Storage::kCompressed) return heap.write({Encoding::kRaw, kNoBlob, value});
  return frames_[heap_index].encoder.write(value, cell, heap, scratch);
}

u32 Tape::append(std::span<const Bytes> values, u8 flags, double priority, ByteBuffer& scratch) {
  // The step and its ghost are written behind the old ghost, which the step then replaces unless
  // one of its values differs.
  const u32 row_bytes = layout_->row_bytes;
  u8* step = rows_.extend(2 * size_t{row_bytes});
  u8* ghost = step + row_bytes;
  std::memset(ghost, 0, row_bytes);
  *step = flags;
  *ghost = kGhost;

  bool replaces_ghost = count_ > 0;
  size_t heap_index = 0;
  for (const Cell& cell : layout_->cells) {
    if (cell.storage == Storage::kFlag) continue;
    const Bytes value = values[cell.column];
    const bool is_held = cell.is_paired() && ghost_holds(cell, heap_index, value);
    if (cell.is_paired() && !is_held) replaces_ghost = false;
    const Bytes next = cell.is_paired() ? values[cell.next_column] : Bytes{};
    if (!cell.in_heap()) {
      copy_bytes(step + cell.offset, value.data(), value.size());
      copy_bytes(ghost + cell.offset, next.data(), next.size());
      continue;
    }
    store(step + cell.offset,
          is_held ? rows().ref(count_ - 1, cell) : write_blob(cell, heap_index, value, scratch));
    store(ghost + cell.offset,
          cell.is_paired() ? write_blob(cell, heap_index, next, scratch) : kNoBlob);
    if (cell.is_paired() && cell.storage == Storage::kCompressed) {
      frames_[heap_index].latest.truncate(0);
      frames_[heap_index].latest.append(next);
    }
    ++heap_index;
  }

  if (replaces_ghost) {
    *step |= *(step - row_bytes) & kAfterCut;
    std::memmove(step - row_bytes, step, 2 * size_t{row_bytes});
    rows_.truncate(rows_.size() - row_bytes);
    priorities_.back() = priority;
  } else {
    priorities_.push_back(priority);
  }
  priorities_.push_back(NAN);
  count_ += replaces_ghost ? 1 : 2;
  return count_ - 2;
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
      if (ref != kNoBlob) keep(all.heap.at(ref).key);
    }
  }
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
