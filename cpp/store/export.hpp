// Takes copies of a table's items, as write batches that stand alone, with states and provenance.
// Archives, hand-overs and the log's compaction are all made of these pieces.
#pragma once

#include <functional>

#include "store/block_store.hpp"

namespace replaymesh {

// The items whose first steps are at the places [begin, end). Such a range stays valid however the
// table changes, so it serves as a cursor.
struct StreamRange {
  StreamPlace begin;
  StreamPlace end;
};
inline constexpr StreamRange kAllStreams{{0, 0}, {UINT64_MAX, UINT64_MAX}};

struct ArrivalRange {
  u64 begin = 0;
  u64 end = UINT64_MAX;
};

struct ItemFilter {
  IdRange ids = {};
  ArrivalRange arrivals = {};
  bool skips_leased = false;
};

// A piece has at least one item. It grows past `wanted_bytes` only to be several times as large as
// the rows that the next piece will repeat.
struct PieceLimits {
  size_t max_items = SIZE_MAX;
  size_t wanted_bytes = SIZE_MAX;
  size_t max_bytes = SIZE_MAX;
};

struct Export {
  ByteBuffer batch;
  ByteBuffer provenance;
  std::vector<u64> ids;
  // What is left of the ranges that were asked for.
  std::vector<StreamRange> rest;
};

// It must not outlive a change to its table.
struct Exporter {
  // The first items in the ranges, stream by stream.
  Export streams(Packed<StreamRange> ranges, const ItemFilter& filter, PieceLimits limits) const;
  // As many of the first of these as fit, in this order.
  Export items(std::span<const Slot> slots, size_t max_bytes) const;
  // Ranges that cover every item, each of `rows` positions from a multiple of that. Their order is
  // unrelated to age, and the same on every shard, so repeated resizes cut at the same places.
  // Where items have future steps, a range goes on to the end of its last episode.
  std::vector<StreamRange> stripes(u64 rows) const;

  const Layout& layout;
  const BlockStore& blocks;
  const ItemIndex& index;
  std::function<ItemState(Slot)> state_of;
  // For a table that spills: where its values belong in the batch. With none, the batch is lean.
  Holes* holes;

  bool is_lean() const { return layout.is_lean && !holes; }
};

}  // namespace replaymesh
