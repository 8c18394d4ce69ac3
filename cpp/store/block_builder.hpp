// Makes new blocks that hold chosen items, with each row that they need once and no other. Joining
// blocks, trimming one and exporting items are all this.
#pragma once

#include "store/block.hpp"

namespace replaymesh {

// What a block costs besides its rows: its own fields, and its entries in the store's maps.
inline constexpr size_t kBytesPerBlock = 432;

// An item in the block that it is taken from.
struct SourceItem {
  const Block* block;
  Extent extent;
  // Of its first step.
  u64 position;
  Slot slot;
};

// Calls visit(item) for a block's items from the row `begin` on, while it returns true.
template <class Visit>
bool for_each_item(const Layout& layout, const Block& block, u32 begin, Visit visit) {
  ExtentWalker extents(layout, block.view(layout));
  for (u32 row = std::max(begin, block.first_item); row <= block.last_item; ++row) {
    const Slot slot = block.slot(row);
    if (slot == kNoSlot) continue;
    if (!visit(SourceItem{&block, extents.at(row), block.position_of(row), slot})) return false;
  }
  return true;
}

// Items share rows if they come in the order of their stream. One that is out of order, or whose
// rows differ from those at their positions, begins another block, so every item keeps its content.
// The sources must stay in place until finish().
class BlockBuilder {
 public:
  // With `limits_size`, blocks are kept small enough to be rebuilt quickly.
  BlockBuilder(const Layout& layout, bool limits_size)
      : layout_(layout), limits_size_(limits_size) {}

  // Goes on after the last item of a block, whose rows up to there stay where they are.
  void resume(Block&& block);
  // Returns the item's row in the last block.
  u32 add(const SourceItem& item);
  // Adds the rows from `begin` to the end of `source`, so that the last block ends as that does.
  void add_tail(const Block& source, u32 begin, bool in_own_block);
  // About how many bytes of rows and values add(item) would add to a write batch.
  size_t bytes_for(const SourceItem& item, bool as_lean) const;

  size_t block_count() const { return blocks_.size(); }
  std::vector<Block> finish();

 private:
  bool is_long_enough() const;
  bool can_follow(const Block& source, u32 begin, u32 end, u64 origin) const;
  void add_rows(const Block& source, u32 begin, u32 end, u64 origin, bool in_new_block);
  void begin_block(StreamPlace place, StepCount before);
  void end_block();
  void flush();

  const Layout& layout_;
  bool limits_size_;
  std::vector<Block> blocks_;
  std::vector<ValueCopier> copiers_;
  BlockCounter in_sources_, in_last_block_;
  // Of the last block, with the rows that are still to be copied.
  u32 row_count_ = 0;
  u64 end_position_ = 0;
  double first_time_ = 0, last_time_ = 0;

  // The last block ends with the rows of `source_` up to `source_end_`. Those from `copied_end_` on
  // are still to be copied. `origin_` is what makes the source's row numbers positions.
  const Block* source_ = nullptr;
  u32 copied_end_ = 0, source_end_ = 0;
  u64 origin_ = 0;
};

}  // namespace replaymesh
