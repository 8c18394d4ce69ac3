// A write batch carries items, with the rows that they need, to a table. It is the payload of a
// write, of a log record, of a hand-over and of an archive's chunk.
//
//   WriteBatchHead | RunHead... | WrittenItem... | ItemState... | each run's rows and heap
#pragma once

#include "store/priority.hpp"
#include "store/window.hpp"

namespace replaymesh {

inline constexpr u32 kMaxBlockRows = 1 << 29;

struct WriteBatchHead {
  u32 run_count;
  u32 item_count;
  // Either 0 or item_count: only items that have been in a table have a state.
  u32 state_count;
};

// Rows for one block. They begin a new block, or continue the stream's open one by replacing its
// closing ghost.
struct RunHead {
  u32 stream;
  u32 continues;
  u32 first_row;
  u32 row_count;
  BlobRef first_ref;
  u32 heap_units;
};

struct WrittenItem {
  u32 run;
  // Its first step's row, in the block.
  u32 row;
  // NaN asks for the table's default.
  double priority;
};

// What can change about an item after it is written.
struct ItemState {
  u64 id;
  double priority;
  double decay;
  u32 times_sampled;
  u32 is_explicit;

  bool is_valid() const {
    return id >> 63 == 0 && is_valid_priority(priority) && decay >= 0 && decay <= 1;
  }
};

struct Run {
  RunHead head;
  Rows rows;
};

// A view of a write batch's bytes, whose lengths and priorities have been checked.
struct WriteBatch {
  WriteBatch(const Layout& layout, Bytes bytes);

  std::vector<Run> runs;
  Packed<WrittenItem> items;
  Packed<ItemState> states;
};

// When to begin a new block. Blocks are freed whole, so smaller ones pin fewer bytes.
struct BlockLimits {
  u32 items = 1024;
  size_t bytes = 1 << 20;
};

// What the receiver already holds of one source of rows. Rows are numbered as in the source.
struct BlockCursor {
  bool is_open = false;
  u64 first_row = 0;
  u64 ghost_row = 0;
  u32 items = 0;
  size_t bytes = 0;
  BlobRef next_ref = 0;
  std::vector<BlobCopier> copiers;
  // Which run of the write batch being built extends the block, if any.
  std::optional<u32> run;
};

// Rows that items are taken from. `rows` starts at row number `base`.
struct RowSource {
  u32 stream;
  Rows rows;
  u64 base;
  BlockCursor& cursor;
};

// The sources' rows must stay in place until finish(), which must be called.
class WriteBatchBuilder {
 public:
  WriteBatchBuilder(const Layout& layout, BlockLimits limits, size_t max_bytes)
      : layout_(layout), limits_(limits), max_bytes_(max_bytes) {}

  // Adds an item, unless that would pass `max_bytes`. The first one is always added.
  bool add(const RowSource& source, const Extent& extent, double priority);
  void expect(size_t items) { items_.reserve(items); }
  void add_state(const ItemState& state) { states_.push_back(state); }
  size_t item_count() const { return items_.size(); }
  ByteBuffer finish();

 private:
  struct PlannedRun {
    RunHead head;
    Rows rows;
    u32 begin;
    BlockCursor* cursor;
  };

  bool can_continue(const RowSource& source, const Extent& extent) const;
  size_t bytes_of(const Rows& rows, u32 begin, u32 end, bool with_keys) const;
  void copy_run(PlannedRun& run, ByteBuffer& out) const;

  const Layout& layout_;
  BlockLimits limits_;
  size_t max_bytes_;
  size_t bytes_ = sizeof(WriteBatchHead);
  std::vector<PlannedRun> runs_;
  std::vector<WrittenItem> items_;
  std::vector<ItemState> states_;
};

}  // namespace replaymesh
