#include "store/export.hpp"

#include "store/random.hpp"

namespace replaymesh {

namespace {

constexpr size_t kBytesPerItem = sizeof(WrittenItem) + sizeof(ItemState);
// Keeps a piece's provenance well within the body of a message.
constexpr size_t kMaxPieceItems = 1 << 17;
constexpr size_t kPieceRowsPerRepeatedRow = 8;

// Where an item is among the blocks that have been built.
struct Placed {
  Slot slot;
  u32 run;
  u32 row;
};

Placed place(BlockBuilder& builder, const SourceItem& item) {
  const u32 row = builder.add(item);
  return {item.slot, static_cast<u32>(builder.block_count() - 1), row};
}

size_t packed_size(const Exporter& from, const std::vector<Block>& runs, size_t item_count) {
  size_t bytes = sizeof(WriteBatchHead) + item_count * kBytesPerItem;
  for (const Block& run : runs) {
    bytes += sizeof(RunHead) + run.rows.size() + run.heap.size();
    if (!from.is_lean()) bytes += run.outside_bytes;
  }
  return bytes;
}

Export pack(const Exporter& from, const std::vector<Block>& runs, std::span<const Placed> items) {
  Export result;
  Provenance provenance;
  ByteBuffer& out = result.batch;
  const auto count = static_cast<u32>(items.size());
  out.reserve(packed_size(from, runs, count));
  out.append_value(WriteBatchHead{static_cast<u32>(runs.size()), count, count});
  out.extend(runs.size() * sizeof(RunHead));
  for (const auto& [slot, run, row] : items) {
    out.append_value(WrittenItem{run, row, from.index[slot].priority});
    result.ids.push_back(from.index.id_of(slot));
    provenance.arrivals.push_back(from.index.arrival_of(slot));
  }
  for (const Placed& item : items) out.append_value(from.state_of(item.slot));
  for (u32 number = 0; number < runs.size(); ++number) {
    const Block& run = runs[number];
    const Rows rows = run.view(from.layout);
    std::vector<BlobCopier> copiers(from.layout.heap_cells.size());
    HeapWriter heap{out, 0, from.holes};
    copy_rows(from.layout, rows, 0, rows.count, out,
              [&](size_t cell, BlobRef ref) { return copiers[cell].copy(rows.heap, ref, heap); });
    store(out.data() + sizeof(WriteBatchHead) + number * sizeof(RunHead),
          RunHead{0, false, 0, rows.count, 0, heap.next_ref});
    provenance.places.push_back(run.place);
    provenance.starts.push_back({number, run.before});
    for (const Jump& jump : run.jumps)
      provenance.jumps.push_back({number, jump.row, jump.position, jump.before});
  }
  result.provenance = provenance.packed();
  return result;
}

// Calls visit(item) for the items in a range, in order, while it returns true.
template <class Visit>
void for_each_in(const Exporter& from, const StreamRange& range, IdRange ids, Visit visit) {
  const StreamOrder& order = from.blocks.in_stream_order();
  auto at = order.upper_bound({range.begin, UINT32_MAX});
  if (at != order.begin() && std::prev(at)->first.key == range.begin.key) --at;
  for (; at != order.end() && at->first < range.end; ++at) {
    const StoredBlock& block = from.blocks[at->second];
    if (!block.ids.overlaps(ids)) continue;
    const u64 key = block.place.key;
    const u32 begin = key == range.begin.key ? block.row_at(range.begin.position) : 0;
    const bool goes_on = for_each_item(from.layout, block, begin, [&](const SourceItem& item) {
      return StreamPlace{key, item.position} < range.end && visit(item);
    });
    if (!goes_on) return;
  }
}

// The row after the episodes that have items from `row` on and before the position `limit`.
u32 end_of_episodes(const Layout& layout, const Block& block, u32 row, u64 limit) {
  while (row <= block.last_item && block.position_of(row) < limit) {
    row = (block.slot(row) == kNoSlot ? row : last_of_episode(block.view(layout), row)) + 1;
  }
  return std::min(row, block.last_item + 1);
}

}  // namespace

Export Exporter::streams(Packed<StreamRange> ranges, const ItemFilter& filter,
                         PieceLimits limits) const {
  BlockBuilder builder(layout, /*limits_size=*/false);
  std::vector<Placed> placed;
  std::vector<StreamRange> rest;
  size_t bytes = sizeof(WriteBatchHead), rows = 0;
  StreamPlace last_end{};
  const auto take = [&](const SourceItem& item) {
    const size_t added = builder.bytes_for(item, is_lean()) + kBytesPerItem;
    const bool is_long = rows >= kPieceRowsPerRepeatedRow * layout.repeated_rows;
    const bool is_large =
        bytes + added > limits.max_bytes || (bytes + added > limits.wanted_bytes && is_long);
    // A cut within an episode would repeat the rest of it, where items have future steps.
    const StreamPlace end{item.block->place.key,
                          item.position + (item.extent.end - item.extent.first_step)};
    const bool may_cut = std::exchange(last_end, end) != end || !layout.has_future;
    const bool is_full =
        placed.size() >= std::min(limits.max_items, kMaxPieceItems) || (is_large && may_cut);
    if (is_full && !placed.empty()) return false;
    bytes += added;
    const Placed now = place(builder, item);
    const bool follows = !placed.empty() && placed.back().run == now.run;
    rows += follows ? now.row - placed.back().row : item.extent.end - item.extent.begin;
    placed.push_back(now);
    return true;
  };
  for (size_t number = 0; number < ranges.size(); ++number) {
    const StreamRange range = ranges[number];
    if (!rest.empty()) {
      rest.push_back(range);
      continue;
    }
    for_each_in(*this, range, filter.ids, [&](const SourceItem& item) {
      const u64 arrival = index.arrival_of(item.slot);
      const bool is_wanted = filter.ids.contains(index.id_of(item.slot)) &&
                             arrival >= filter.arrivals.begin && arrival < filter.arrivals.end &&
                             !(filter.skips_leased && index[item.slot].is_leased);
      if (!is_wanted || take(item)) return true;
      rest.push_back({{item.block->place.key, item.position}, range.end});
      return false;
    });
  }
  Export result = pack(*this, builder.finish(), placed);
  result.rest = std::move(rest);
  return result;
}

Export Exporter::items(std::span<const Slot> slots, size_t max_bytes) const {
  const size_t held_bytes = blocks.bytes() + (is_lean() ? 0 : blocks.spilled_bytes());
  // A first guess, so that far more items than can fit are not put in order for nothing.
  const size_t bytes_each = kBytesPerItem + held_bytes / std::max<size_t>(index.size(), 1) / 2;
  size_t count = std::min({slots.size(), max_bytes / bytes_each + 1, kMaxPieceItems});
  while (true) {
    std::vector<std::pair<StreamPlace, size_t>> order(count);
    for (size_t number = 0; number < count; ++number) {
      const Item& item = index[slots[number]];
      const Block& block = blocks[item.block];
      order[number] = {{block.place.key, block.position_of(item.row)}, number};
    }
    std::ranges::sort(order);
    BlockBuilder builder(layout, /*limits_size=*/false);
    std::vector<Placed> placed(count);
    for (const auto& [where, number] : order) {
      const Item& item = index[slots[number]];
      const Extent extent = extent_of(layout, blocks.rows(item.block), item.row);
      placed[number] = place(builder, {&blocks[item.block], extent, where.position, slots[number]});
    }
    const std::vector<Block> runs = builder.finish();
    const size_t bytes = packed_size(*this, runs, count);
    if (bytes <= max_bytes || count <= 1) return pack(*this, runs, placed);
    const double share = 0.95 * static_cast<double>(max_bytes) / static_cast<double>(bytes);
    count = std::max<size_t>(1, static_cast<size_t>(share * static_cast<double>(count)));
  }
}

std::vector<StreamRange> Exporter::stripes(u64 rows) const {
  rows = std::clamp<u64>(rows, 1, kMaxPosition);
  std::vector<std::tuple<u64, StreamPlace, u64>> ranked;
  for (const auto& entry : blocks.in_stream_order()) {
    const Block& block = blocks[entry.second];
    for (u32 row = block.first_item; row <= block.last_item;) {
      const StreamPlace start{block.place.key, block.position_of(row) / rows * rows};
      const u64 rank = mixed(start.key, start.position);
      if (layout.has_future) {
        const StreamPlace first{start.key, block.position_of(row)};
        row = end_of_episodes(layout, block, row, start.position + rows);
        ranked.emplace_back(rank, first, block.position_of(row - 1) + 1);
        continue;
      }
      if (ranked.empty() || std::get<StreamPlace>(ranked.back()) != start) {
        ranked.emplace_back(rank, start, start.position + rows);
      }
      row = block.row_at(start.position + rows);
    }
  }
  std::ranges::sort(ranked);
  std::vector<StreamRange> ranges;
  for (const auto& [rank, start, end] : ranked) ranges.push_back({start, {start.key, end}});
  return ranges;
}

}  // namespace replaymesh
