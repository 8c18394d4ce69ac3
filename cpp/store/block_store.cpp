// The part of BlockStore that lets rows go, and keeps the accounts of bytes, waste and versions.

#include "store/block_store.hpp"

#include "store/spilling.hpp"

namespace replaymesh {

// --- Letting rows go ---

void BlockStore::account_for_removal(u32 index, u32 row) {
  StoredBlock& block = blocks_[index];
  if (--block.items == 0) {
    if (!block.open && !block.is_pending) return free(index);
    block.first_item = kNoRow;
    block.last_item = 0;
    unlist(block);
    return add_dead(index, block.counted_bytes);
  }
  if (row == block.first_item) {
    while (block.slot(++block.first_item) == kNoSlot) continue;
    // The usual case, in which no row need be read.
    if (!layout_.has_variable_cells && block.jumps.empty()) {
      return add_dead(index, (block.first_item - row) * block.bytes_per_row);
    }
  } else if (row == block.last_item) {
    while (block.slot(--block.last_item) == kNoSlot) continue;
  }
  add_dead(index, dying_bytes(block, row));
}

// Of the rows that the item at `row` needed, and its neighbours do not.
size_t BlockStore::dying_bytes(const StoredBlock& block, u32 row) const {
  const Rows all = block.view(layout_);
  u32 begin = row, end = row + 1;
  if (!layout_.rows_stand_alone) {
    const Extent own = extent_of(layout_, all, row);
    begin = own.begin, end = own.end;
    // Every other row may be a ghost.
    const u32 reach = layout_.has_future ? block.row_count
                      : layout_.rules.kind == ItemKind::kEpisode
                          ? 0
                          : 2 * (layout_.rules.span + layout_.context_steps);
    for (u32 other = row; other > block.first_item && row - other < reach;) {
      if (block.slot(--other) == kNoSlot) continue;
      // The row that becomes its ghost loses only values that are in the heap and not paired.
      begin = std::max(begin, extent_of(layout_, all, other).end - layout_.has_unpaired_blobs);
      break;
    }
    for (u32 other = row; other < block.last_item && other - row < reach;) {
      if (block.slot(++other) == kNoSlot) continue;
      end = std::min(end, context_start(layout_, all, other));
      break;
    }
  }
  if (begin >= end) return 0;
  return layout_.has_variable_cells ? packed_bytes(layout_, all, begin, end, false)
                                    : (end - begin) * block.bytes_per_row;
}

void BlockStore::close(u32 index) {
  StoredBlock& block = blocks_[index];
  if (!block.open) return;
  const auto streams = open_by_stream_.find(block.open->lane);
  streams->second.erase(block.open->stream);
  if (streams->second.empty()) open_by_stream_.erase(streams);
  block.open.reset();
  --open_count_;
  note_closed(index);
}

void BlockStore::note_closed(u32 index) {
  StoredBlock& block = blocks_[index];
  if (block.items == 0 && !block.is_pending) return free(index);
  block.release_spare(0);
  recount(index);
  // Trimming has kept the last rows for items that now will not come.
  if (!block.is_pending) {
    const u32 needed = extent_of(layout_, rows(index), block.last_item).end;
    add_dead(index, (block.row_count - needed) * block.bytes_per_row);
  }
  make_pending(index, /*may_join=*/true);
}

void BlockStore::close_lane(Lane lane) {
  for (auto streams = open_by_stream_.find(lane); streams != open_by_stream_.end();
       streams = open_by_stream_.find(lane)) {
    close(streams->second.begin()->second);
  }
}

void BlockStore::close_all(bool only_if_empty) {
  std::vector<u32> closing;
  for (const auto& [lane, streams] : open_by_stream_) {
    for (const auto& [stream, block] : streams) {
      if (!only_if_empty || blocks_[block].items == 0) closing.push_back(block);
    }
  }
  for (u32 block : closing) close(block);
}

void BlockStore::free(u32 index) {
  StoredBlock& block = blocks_[index];
  unlist(block);
  set_waste_level(index, UINT8_MAX);
  set_versions(index, {});
  if (layout_.is_lean) count_spilled(block, 0, block.counted_heap_bytes, /*is_added=*/false);
  bytes_ -= block.counted_bytes;
  dead_bytes_ -= block.dead_bytes;
  spare_bytes_ -= block.counted_spare_bytes;
  block = StoredBlock{};
  free_blocks_.push_back(index);
}

// --- Accounts ---

void BlockStore::add_dead(u32 index, size_t bytes) {
  StoredBlock& block = blocks_[index];
  bytes = std::min(bytes, block.counted_bytes - block.dead_bytes);
  block.dead_bytes += bytes;
  dead_bytes_ += bytes;
  if (block.dead_bytes < block.next_level_bytes) return;
  u8 level = 0;
  while (level < kWasteLevels && block.dead_bytes <= block.counted_bytes >> (level + 1)) ++level;
  block.next_level_bytes = (block.counted_bytes >> level) + 1;
  set_waste_level(index, level < kWasteLevels ? level : UINT8_MAX);
}

// Call when a block's allocations have changed.
void BlockStore::recount(u32 index) {
  StoredBlock& block = blocks_[index];
  if (layout_.is_lean) {
    const size_t counted = std::exchange(block.counted_heap_bytes, block.heap.size());
    count_spilled(block, counted, block.heap.size(), /*is_added=*/true);
  }
  const size_t bytes = block.allocated_bytes() + kBytesPerBlock, spare = block.spare_bytes();
  bytes_ += bytes - std::exchange(block.counted_bytes, bytes);
  spare_bytes_ += spare - std::exchange(block.counted_spare_bytes, spare);
  block.bytes_per_row = block.used_bytes() / std::max(1u, block.row_count - 1);
  block.next_level_bytes = bytes >> kWasteLevels;
  if (block.dead_bytes == 0) return;
  block.next_level_bytes = 0;
  dead_bytes_ -= block.dead_bytes;
  add_dead(index, std::exchange(block.dead_bytes, 0));
}

// For the values in a stretch of the block's heap, which only ever grows.
void BlockStore::count_spilled(StoredBlock& block, size_t begin, size_t end, bool is_added) {
  const HeapView heap{block.heap.bytes().subspan(begin, end - begin), 0, HeapForm::kLean};
  for_each_blob(heap, [&](BlobRef, const Blob& blob) {
    if (!blob.is_spilled()) return;
    const u32 file = blob.stub().file;
    const size_t change = is_added ? blob.size() : -blob.size();
    spilled_bytes_ += change;
    if ((spilled_by_file_[file] += change) == 0) spilled_by_file_.erase(file);
    block.first_file = std::min(block.first_file, file);
    block.last_file = std::max(block.last_file, file);
  });
}

void BlockStore::set_waste_level(u32 index, u8 level) {
  StoredBlock& block = blocks_[index];
  if (level == block.waste_level) return;
  if (block.waste_level < kWasteLevels) {
    std::vector<u32>& peers = by_waste_[block.waste_level];
    blocks_[peers.back()].waste_place = block.waste_place;
    peers[block.waste_place] = peers.back();
    peers.pop_back();
  }
  block.waste_level = level;
  if (level >= kWasteLevels) return;
  block.waste_place = static_cast<u32>(by_waste_[level].size());
  by_waste_[level].push_back(index);
}

void BlockStore::make_pending(u32 index, bool may_join) {
  blocks_[index].may_join |= may_join;
  if (!std::exchange(blocks_[index].is_pending, true)) pending_.push_back(index);
}

void BlockStore::unlist(StoredBlock& block) {
  if (block.listed) by_place_.erase(*std::exchange(block.listed, std::nullopt));
}

void BlockStore::set_versions(u32 index, VersionRange versions) {
  const VersionRange old = std::exchange(blocks_[index].versions, versions);
  const auto move = [&](auto& order, i64 from, i64 to, i64 none) {
    if (from == to) return;
    order.erase({from, index});
    if (to != none) order.emplace(to, index);
  };
  move(by_lowest_version_, old.lowest, versions.lowest, INT64_MAX);
  move(by_highest_version_, old.highest, versions.highest, INT64_MIN);
}

std::vector<u32> BlockStore::blocks_outside(VersionRange allowed) const {
  std::vector<u32> found;
  for (const auto& [version, block] : by_lowest_version_) {
    if (version >= allowed.lowest) break;
    found.push_back(block);
  }
  for (auto at = by_highest_version_.upper_bound({allowed.highest, UINT32_MAX});
       at != by_highest_version_.end(); ++at) {
    if (blocks_[at->second].versions.lowest >= allowed.lowest) found.push_back(at->second);
  }
  return found;
}

std::optional<i64> BlockStore::highest_version() const {
  if (by_highest_version_.empty()) return std::nullopt;
  return by_highest_version_.rbegin()->first;
}

}  // namespace replaymesh
