// A table's steps. Blocks come from write batches, and are rebuilt as items come and go, so that
// few rows are held twice and few are held for no item.
//
// Between calls to tidy(), no block or row changes its number. After one, the blocks of a stream
// have their items in disjoint ranges of positions, with at most one item at each.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "store/block_builder.hpp"
#include "store/item_index.hpp"

namespace replaymesh {

// One writer's dealings with one shard.
using Lane = u64;

// Where the rows of a run went: its row r is the block's row r + shift, which may wrap round.
struct RunTarget {
  u32 block;
  u32 shift;
};

struct IdRange {
  u64 begin = 0;
  u64 end = UINT64_MAX;

  bool contains(u64 id) const { return id >= begin && id < end; }
  bool overlaps(const IdRange& other) const { return begin < other.end && other.begin < end; }
  void include(const IdRange& other) {
    *this = {std::min(begin, other.begin), std::max(end, other.end)};
  }
};
inline constexpr IdRange kNoIds{UINT64_MAX, 0};

struct VersionRange {
  i64 lowest = INT64_MAX;
  i64 highest = INT64_MIN;

  bool contains(i64 version) const { return version >= lowest && version <= highest; }
  bool is_within(const VersionRange& other) const {
    return lowest >= other.lowest && highest <= other.highest;
  }
  void include(i64 version) { *this = {std::min(lowest, version), std::max(highest, version)}; }
};

// What a writer will say when it continues a block, in its own numbering of rows and blobs.
struct OpenEnd {
  Lane lane;
  u32 stream;
  u32 ghost_row = 0;
  BlobRef next_ref = 0;
  // For each heap cell.
  std::vector<LastBlobs> last_blobs;
};

// Blocks with items, each under a place that is not after its first item's.
using StreamOrder = std::set<std::pair<StreamPlace, u32>>;

struct StoredBlock : Block {
  // An estimate of what rebuilding it would free, and when that next changes its waste level.
  size_t dead_bytes = 0;
  size_t next_level_bytes = 0;
  size_t bytes_per_row = 0;
  // Its share of the store's totals.
  size_t counted_bytes = 0;
  size_t counted_spare_bytes = 0;
  size_t counted_heap_bytes = 0;
  // Its spilled values are in no file outside these.
  u32 first_file = UINT32_MAX;
  u32 last_file = 0;
  u32 waste_place = 0;
  u8 waste_level = UINT8_MAX;
  // It waits for tidy(), and stays until then even with no item.
  bool is_pending = false;
  bool may_join = false;
  // It is as long as a writer chose to make it.
  bool is_as_written = false;
  // Whether its stream may have a later block here.
  bool has_successor = false;
  // It has been listed after another of its stream, and not yet compared with that.
  bool may_overlap = false;
  bool versions_rise = true;
  // Both include those of all its items.
  VersionRange versions;
  IdRange ids = kNoIds;
  std::unique_ptr<OpenEnd> open;
  std::optional<StreamOrder::iterator> listed;
  // Its first item's row when it was listed.
  u32 listed_row = 0;
  // The block that its writer had open before, which saves a search when it is listed.
  u32 follows = 0;
};

class BlockStore {
 public:
  // The store corrects the block and row of an item in `index` when it moves the item's rows.
  BlockStore(const Layout& layout, ItemIndex& index) : layout_(layout), index_(index), blocks_(1) {}

  // Stores a write batch's rows. Returns nothing, and changes nothing, if rows that it continues
  // are gone. Runs without provenance get keys that follow from `seed`.
  std::optional<std::vector<RunTarget>> append(const WriteBatch& batch, Lane lane, double now,
                                               u64 seed);
  // Stores a block that is complete, and has no item yet. It then counts as a run.
  u32 adopt(Block&& block);
  // Throws unless the batch continues no block, and has values that append() would take.
  void check_alone(const WriteBatch& batch) const;
  void add_item(u32 block, u32 row, Slot slot) { blocks_[block].add_item(row, slot); }
  // Call for each run, once its items have been added with ids in this range or passed over.
  void finish_run(u32 block, IdRange ids, u32 passed_over);
  // Sets the times that note when its items came, from their arrivals.
  void backdate(u32 block, double now, double clock);
  // Bring into the cache what add_item and remove_item change. The second needs the first.
  void touch_accounts(u32 block) const {
    touch(&blocks_[block].slots);
    touch(&blocks_[block].bytes_per_row);
  }
  void touch_slot(u32 block, u32 row) const {
    touch(blocks_[block].slots.data() + size_t{row} * sizeof(Slot));
  }
  void remove_item(u32 index, u32 row) {
    StoredBlock& block = blocks_[index];
    block.set_slot(row, kNoSlot);
    const bool next_row_is_first = row == block.first_item && block.slot(row + 1) != kNoSlot;
    if (!next_row_is_first || block.dead_bytes + block.bytes_per_row >= block.next_level_bytes ||
        layout_.has_variable_cells) {
      return account_for_removal(index, row);
    }
    --block.items;
    ++block.first_item;
    block.dead_bytes += block.bytes_per_row;
    dead_bytes_ += block.bytes_per_row;
  }

  void close(u32 block);
  void close_lane(Lane lane);
  void close_all(bool only_if_empty);

  // Joins the blocks that have changed to their neighbours, and trims blocks if much is wasted.
  void tidy();
  // Trims one block, if more than one part in `share` is wasted. Returns whether it did.
  bool trim_worst(size_t share);

  // The blocks that may have an item whose policy version is outside `allowed`.
  std::vector<u32> blocks_outside(VersionRange allowed) const;
  void set_versions(u32 block, VersionRange versions);
  // Of any step that has been here lately.
  std::optional<i64> highest_version() const;

  const StoredBlock& operator[](u32 block) const { return blocks_[block]; }
  // For changing its mutable cells, and nothing else.
  Block& for_overwriting(u32 block) { return blocks_[block]; }
  Rows rows(u32 block) const { return blocks_[block].view(layout_); }
  const StreamOrder& in_stream_order() const { return by_place_; }
  // In memory.
  size_t bytes() const { return bytes_ - spilled_bytes_ + open_count_ * kBytesPerOpenBlock; }
  // A value counts once for each stub that stands for it.
  size_t spilled_bytes() const { return spilled_bytes_; }
  const std::map<u32, size_t>& spilled_by_file() const { return spilled_by_file_; }
  // Calls visit(block) for those that may have values in these files, or in one between them.
  template <class Visit>
  void for_each_block_in_files(u32 first, u32 last, Visit visit) const {
    for (const StoredBlock& block : blocks_) {
      if (block.first_file <= last && block.last_file >= first) visit(block);
    }
  }
  size_t open_count() const { return open_count_; }
  // An estimate of the bytes that no item needs any more.
  size_t pinned_bytes() const { return dead_bytes_; }

 private:
  static constexpr size_t kBytesPerOpenBlock = 112;
  // Level n has the blocks of which between 2^-(n+1) and 2^-n is dead.
  static constexpr u8 kWasteLevels = 6;
  // Waste and spare room below this are not worth any work.
  static constexpr size_t kNegligibleBytes = 128 << 10;

  // block_appending.cpp
  u32 find_open(Lane lane, const Run& run) const;
  size_t check_values(const Run& run, u32 block) const;
  u32 allocate();
  u32 open(Lane lane, u32 stream);
  void extend(u32 block, const Run& run, size_t heap_bytes);
  void widen_versions(u32 block, u32 first_row);

  // block_store.cpp
  void account_for_removal(u32 block, u32 row);
  void note_closed(u32 block);
  size_t allowed_spare_bytes() const { return std::max(bytes() / 16, kNegligibleBytes); }
  size_t dying_bytes(const StoredBlock& block, u32 row) const;
  void add_dead(u32 block, size_t bytes);
  void recount(u32 block);
  void count_spilled(StoredBlock& block, size_t begin, size_t end, bool is_added);
  void set_waste_level(u32 block, u8 level);
  void make_pending(u32 block, bool may_join);
  void unlist(StoredBlock& block);
  void free(u32 block);

  // block_repacking.cpp
  void list(u32 block);
  void arrange(u32 block);
  bool merge_interleaved(u32 block);
  bool is_worth_joining(const StoredBlock& earlier, const StoredBlock& later) const;
  void join(u32 earlier, u32 later);
  void trim(u32 block);
  void replace(std::span<const u32> sources, BlockBuilder& builder, u32 resumed);

  const Layout& layout_;
  ItemIndex& index_;
  // Block 0 stays empty, and stands for none.
  std::vector<StoredBlock> blocks_;
  std::vector<u32> free_blocks_;
  std::vector<u32> pending_;
  StreamOrder by_place_;
  std::set<std::pair<i64, u32>> by_lowest_version_, by_highest_version_;
  std::vector<u32> by_waste_[kWasteLevels];
  std::unordered_map<Lane, std::unordered_map<u32, u32>> open_by_stream_;
  size_t open_count_ = 0;
  // Spilled bytes count here too, so that waste on the volume is trimmed like any other.
  size_t bytes_ = 0;
  size_t spilled_bytes_ = 0;
  std::map<u32, size_t> spilled_by_file_;
  size_t dead_bytes_ = 0;
  size_t spare_bytes_ = 0;
  // Scratch space.
  std::vector<ValueCopier> copiers_;
  std::vector<u8> ghost_;
};

}  // namespace replaymesh
