// A table's steps. A block is freed with its last item, unless its writer may still extend it.
#pragma once

#include <unordered_map>

#include "store/write_batch.hpp"

namespace replaymesh {

// One writer's dealings with one shard.
using Lane = u64;

struct Block {
  ByteBuffer rows;
  ByteBuffer heap;
  u32 row_count = 0;
  u32 items = 0;
  double created_at = 0;
  double seconds_per_row = 0;
  u32 items_ever = 0;
  u32 stream = 0;
  // Set while the block is open.
  std::optional<Lane> lane;
  i64 lowest_version = INT64_MAX;
  i64 highest_version = INT64_MIN;
};

class BlockStore {
 public:
  explicit BlockStore(const Layout& layout) : layout_(&layout), blocks_(1) {}

  // Stores a write batch's rows, and returns each run's block with a reference that the caller must
  // release. Returns nothing, and changes nothing, if a block that it continues is gone.
  std::optional<std::vector<u32>> append(const WriteBatch& batch, Lane lane, double now);

  void retain(u32 block) {
    ++blocks_[block].items;
    ++blocks_[block].items_ever;
  }
  void release(u32 block) {
    if (--blocks_[block].items == 0 && !blocks_[block].lane) free(block);
  }

  void close(u32 block);
  void close_lane(Lane lane);
  void close_all(bool only_if_empty);

  const Block& operator[](u32 block) const { return blocks_[block]; }
  Rows rows(u32 index) const {
    const Block& block = blocks_[index];
    return {block.rows.data(), layout_->row_bytes, block.row_count, {block.heap.bytes(), 0}};
  }
  size_t bytes() const {
    return data_bytes_ + (blocks_.size() - free_blocks_.size()) * sizeof(Block) +
           open_count_ * kBytesPerOpenBlock;
  }
  size_t open_count() const { return open_count_; }
  // An estimate: each block's bytes, times the share of its items that have left.
  size_t pinned_bytes() const;

 private:
  static constexpr size_t kBytesPerOpenBlock = 48;

  u32 find_open(Lane lane, const RunHead& head) const;
  void check_values(const Run& run, u32 block) const;
  u32 open(Lane lane, u32 stream, double now);
  void extend(u32 block, const Run& run, double now);
  void free(u32 block);

  const Layout* layout_;
  // Block 0 stays empty, and stands for none.
  std::vector<Block> blocks_;
  std::vector<u32> free_blocks_;
  std::unordered_map<Lane, std::unordered_map<u32, u32>> open_by_stream_;
  size_t open_count_ = 0;
  size_t data_bytes_ = 0;
};

}  // namespace replaymesh
