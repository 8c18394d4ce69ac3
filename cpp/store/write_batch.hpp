// A write batch carries items, with the rows that they need, to a table. It is the payload of a
// write, of a log record, of a hand-over and of an archive's chunk.
//
//   WriteBatchHead | RunHead... | WrittenItem... | ItemState... | each run's rows and heap
//
// Its provenance travels beside it, and may be empty. It says where in which stream each row
// belongs, so that a table can join runs up and steps know their episodes, and when the items first
// reached a table.
//
//   ProvenanceHead | StreamPlace for each run | RunStart... | RunJump... | u64 arrivals
#pragma once

#include "store/priority.hpp"
#include "store/step_count.hpp"
#include "store/window.hpp"

namespace replaymesh {

inline constexpr u32 kMaxBlockRows = 1 << 29;
// With this many streams taking turns, a stream's last rows have left the cache by its next step.
inline constexpr size_t kManyStreams = 256;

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

struct ProvenanceHead {
  // Either 0 or the number of runs.
  u32 place_count;
  u32 start_count;
  u32 jump_count;
  // Either 0 or the number of items.
  u32 arrival_count;
};

// A stream is the steps of one environment of one writer. Positions count its rows, ghosts too.
struct StreamPlace {
  u64 key;
  u64 position;

  auto operator<=>(const StreamPlace&) const = default;
};

// For a run that begins a block.
struct RunStart {
  u32 run;
  StepCount before;
};

// Rows that no item needs are left out before this one, or a ghost stands for such a step.
struct RunJump {
  u32 run;
  u32 row;
  u64 position;
  StepCount before = {};
  u32 unused = 0;
};

// Provenance with a higher position or arrival counts as absent, so that no sum can overflow.
inline constexpr u64 kMaxPosition = u64{1} << 62;
inline constexpr u64 kMaxArrival = u64{1} << 62;

struct Provenance {
  std::vector<StreamPlace> places;
  std::vector<RunStart> starts;
  std::vector<RunJump> jumps;
  std::vector<u64> arrivals;

  static Provenance parse(Bytes bytes);
  ByteBuffer packed() const;
};

struct PackedBatch {
  ByteBuffer batch;
  ByteBuffer provenance;
  size_t item_count = 0;
};

struct Run {
  RunHead head;
  Rows rows;
  std::span<const RunJump> jumps = {};
  StepCount before = {};
  u32 item_count = 0;
  // The lowest row at which one of its items starts.
  u32 first_item = UINT32_MAX;

  // What a run that continues this one may refer to, given what this one could.
  LastBlobs last_blobs(const Cell& cell, LastBlobs earlier) const;
};

// A view of a write batch's bytes, whose lengths and priorities have been checked.
struct WriteBatch {
  WriteBatch(const Layout& layout, Bytes bytes, Bytes packed_provenance = {});
  WriteBatch(const WriteBatch&) = delete;

  std::vector<Run> runs;
  Packed<WrittenItem> items;
  Packed<ItemState> states;
  Provenance provenance;

  // Its priority is NaN if it takes the table's default.
  ItemState state_of(size_t item) const {
    if (states.size() > 0) return states[item];
    const double priority = items[item].priority;
    return {0, priority, 1, 0, !std::isnan(priority)};
  }
  u64 arrival_of(size_t item, u64 otherwise) const {
    return provenance.arrivals.empty() ? otherwise : provenance.arrivals[item];
  }

 private:
  void check_items();
  void check_provenance();
};

// Whether a value has a size and an encoding that its field allows.
bool fits(const Blob& blob, const Cell& cell);

// A block is made this many times as long as the rows that the next one repeats.
inline constexpr u64 kRowsPerRepeatedRow = 48;
// Unless they are smaller than this, and so cost less than a block itself does.
inline constexpr size_t kNegligibleRepeatBytes = 256;

// When to begin a new block. A small one is freed sooner, without being rebuilt first.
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
  u64 key;
  Rows rows;
  u64 base;
  BlockCursor& cursor;
  StepCounter& counter;
};

// The sources' rows must stay in place until finish(), which must be called.
class WriteBatchBuilder {
 public:
  WriteBatchBuilder(const Layout& layout, BlockLimits limits, size_t max_bytes)
      : layout_(layout), limits_(limits), max_bytes_(max_bytes) {}

  // Whether the item is of the episode that this batch has just taken whole, for its future steps.
  // A cut before it would repeat the rest of that episode, so it passes every limit.
  bool must_follow(const RowSource& source, const Extent& extent) const {
    const BlockCursor& cursor = source.cursor;
    return layout_.has_future && cursor.run && source.base + extent.end == cursor.ghost_row + 1;
  }
  // Adds an item, unless that would pass `max_bytes`. The first one is always added.
  bool add(const RowSource& source, const Extent& extent, double priority);
  void expect(size_t items, size_t runs) {
    items_.reserve(items);
    runs_.reserve(runs);
    provenance_.places.reserve(runs);
  }
  size_t item_count() const { return items_.size(); }
  PackedBatch finish();

 private:
  struct PlannedRun {
    RunHead head;
    Rows rows;
    u32 begin;
    BlockCursor* cursor;
  };

  bool can_continue(const RowSource& source, const Extent& extent) const;
  void copy_run(PlannedRun& run, ByteBuffer& out) const;

  const Layout& layout_;
  BlockLimits limits_;
  size_t max_bytes_;
  size_t bytes_ = sizeof(WriteBatchHead);
  std::vector<PlannedRun> runs_;
  std::vector<WrittenItem> items_;
  Provenance provenance_;
};

}  // namespace replaymesh
