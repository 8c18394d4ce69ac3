#include "store/block_store.hpp"

#include "codec/frame_codec.hpp"

namespace replaymesh {

namespace {

size_t allocated_bytes(const Block& block) {
  constexpr size_t kAllocatorOverhead = 32;
  const size_t bytes = block.rows.capacity() + block.heap.capacity();
  return bytes ? bytes + kAllocatorOverhead : 0;
}

bool fits(const Blob& blob, const Cell& cell) {
  if (blob.encoding == Encoding::kRaw) {
    return cell.storage == Storage::kVariable ? blob.bytes.size() % cell.bytes == 0
                                              : blob.bytes.size() == cell.bytes;
  }
  return cell.storage == Storage::kCompressed && blob.encoding <= Encoding::kDelta &&
         codec::is_well_formed(blob.bytes, cell.bytes);
}

}  // namespace

u32 BlockStore::find_open(Lane lane, const RunHead& head) const {
  const auto streams = open_by_stream_.find(lane);
  if (streams == open_by_stream_.end()) return 0;
  const auto found = streams->second.find(head.stream);
  if (found == streams->second.end()) return 0;
  const Block& block = blocks_[found->second];
  const bool adjoins =
      head.first_row + 1 == block.row_count && head.first_ref * kHeapUnitBytes == block.heap.size();
  return adjoins ? found->second : 0;
}

// What is let in here is later drawn without a second thought.
void BlockStore::check_values(const Run& run, u32 block) const {
  const HeapView earlier = rows(block).heap;
  const auto blob_at = [&](BlobRef ref) {
    return (ref < run.head.first_ref ? earlier : run.rows.heap).at(ref);
  };
  for (u32 index : layout_->heap_cells) {
    const Cell& cell = layout_->cells[index];
    BlobRef checked_key = kNoBlob;
    for (u32 row = 0; row < run.rows.count; ++row) {
      const BlobRef ref = run.rows.ref(row, cell);
      if ((run.rows.flags(row) & kGhost) && !cell.is_paired()) {
        require_format(ref == kNoBlob, "a ghost row holds a value that is no next_ field's");
        continue;
      }
      const Blob blob = blob_at(ref);
      require_format(fits(blob, cell), "a value does not fit its field");
      if (blob.encoding != Encoding::kDelta) continue;
      const Blob key = blob_at(blob.key);
      require_format(
          blob.key == checked_key || (key.encoding != Encoding::kDelta && fits(key, cell)),
          "a frame's key frame is invalid");
      checked_key = blob.key;
    }
  }
}

std::optional<std::vector<u32>> BlockStore::append(const WriteBatch& batch, Lane lane, double now) {
  std::vector<u32> targets(batch.runs.size()), continued;
  for (size_t index = 0; index < targets.size(); ++index) {
    const Run& run = batch.runs[index];
    if (run.head.continues) {
      targets[index] = find_open(lane, run.head);
      if (targets[index] == 0) return std::nullopt;
      continued.push_back(targets[index]);
    }
    check_values(run, targets[index]);
  }
  std::ranges::sort(continued);
  require_format(std::ranges::adjacent_find(continued) == continued.end(),
                 "a write batch continues one block twice");
  for (size_t index = 0; index < batch.items.size(); ++index) {
    const WrittenItem item = batch.items[index];
    const auto& [head, new_rows] = batch.runs[item.run];
    const u8 flags = item.row < head.first_row ? rows(targets[item.run]).flags(item.row)
                                               : new_rows.flags(item.row - head.first_row);
    require_format(!(flags & kGhost), "an item starts at a ghost row");
  }

  // Continued blocks go first, since a stream's new block closes its old one.
  for (const bool continues : {true, false}) {
    for (size_t index = 0; index < targets.size(); ++index) {
      const Run& run = batch.runs[index];
      if ((run.head.continues != 0) != continues) continue;
      if (!continues) targets[index] = open(lane, run.head.stream, now);
      extend(targets[index], run, now);
      ++blocks_[targets[index]].items;
    }
  }
  return targets;
}

u32 BlockStore::open(Lane lane, u32 stream, double now) {
  if (const auto streams = open_by_stream_.find(lane); streams != open_by_stream_.end()) {
    if (const auto old = streams->second.find(stream); old != streams->second.end()) {
      close(old->second);
    }
  }
  if (free_blocks_.empty()) {
    free_blocks_.push_back(static_cast<u32>(blocks_.size()));
    blocks_.emplace_back();
  }
  const u32 index = free_blocks_.back();
  free_blocks_.pop_back();
  blocks_[index].lane = lane;
  blocks_[index].stream = stream;
  blocks_[index].created_at = now;
  open_by_stream_[lane][stream] = index;
  ++open_count_;
  return index;
}

void BlockStore::extend(u32 index, const Run& run, double now) {
  Block& block = blocks_[index];
  data_bytes_ -= allocated_bytes(block);
  block.rows.truncate(size_t{run.head.first_row} * layout_->row_bytes);
  block.rows.append({run.rows.data, size_t{run.rows.count} * layout_->row_bytes});
  block.heap.append(run.rows.heap.bytes);
  block.row_count = run.head.first_row + run.rows.count;
  block.seconds_per_row = (now - block.created_at) / block.row_count;
  data_bytes_ += allocated_bytes(block);

  for (u32 row = 0; layout_->rules.policy_version && row < run.rows.count; ++row) {
    if (run.rows.flags(row) & kGhost) continue;
    const i64 version = policy_version_at(*layout_, run.rows, row);
    block.lowest_version = std::min(block.lowest_version, version);
    block.highest_version = std::max(block.highest_version, version);
  }
}

void BlockStore::close(u32 index) {
  Block& block = blocks_[index];
  if (!block.lane) return;
  const auto streams = open_by_stream_.find(*std::exchange(block.lane, std::nullopt));
  streams->second.erase(block.stream);
  if (streams->second.empty()) open_by_stream_.erase(streams);
  --open_count_;
  if (block.items == 0) return free(index);
  data_bytes_ -= allocated_bytes(block);
  block.rows.release_spare();
  block.heap.release_spare();
  data_bytes_ += allocated_bytes(block);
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
  data_bytes_ -= allocated_bytes(blocks_[index]);
  blocks_[index] = Block{};
  free_blocks_.push_back(index);
}

size_t BlockStore::pinned_bytes() const {
  size_t pinned = 0;
  for (const Block& block : blocks_) {
    if (block.items_ever <= block.items) continue;
    pinned += allocated_bytes(block) * (block.items_ever - block.items) / block.items_ever;
  }
  return pinned;
}

}  // namespace replaymesh
