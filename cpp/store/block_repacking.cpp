// The part of BlockStore that rebuilds blocks: it joins neighbours, and trims dead rows.
//
// None of it closes a block or changes an item's content, so a log can be replayed whatever was
// joined or trimmed when it was written.

#include "store/block_store.hpp"
#include "store/random.hpp"

namespace replaymesh {

namespace {

// Blocks are trimmed while more than one part in so many is dead.
constexpr size_t kUsualWasteShare = 16;
constexpr u32 kFewItems = 8;

}  // namespace

void BlockStore::tidy() {
  do {
    // Every block is listed first, since each must see all its neighbours.
    for (u32 index : pending_) list(index);
    for (size_t next = 0; next < pending_.size(); ++next) {
      if (std::exchange(blocks_[pending_[next]].is_pending, false)) arrange(pending_[next]);
    }
    pending_.clear();
  } while (dead_bytes_ > kNegligibleBytes && trim_worst(kUsualWasteShare));
}

bool BlockStore::trim_worst(size_t share) {
  if (dead_bytes_ <= (bytes_ + index_.bytes()) / share) return false;
  for (const std::vector<u32>& blocks : by_waste_) {
    if (blocks.empty()) continue;
    trim(blocks.back());
    return true;
  }
  return false;
}

void BlockStore::list(u32 index) {
  StoredBlock& block = blocks_[index];
  if (block.items == 0 || (block.listed && block.listed_row <= block.first_item)) return;
  unlist(block);
  const StreamPlace place{block.place.key, block.position_of(block.first_item)};
  const auto& hint = blocks_[block.follows].listed;
  const auto at = by_place_.emplace_hint(hint ? std::next(*hint) : by_place_.end(), place, index);
  block.listed = at;
  block.listed_row = block.first_item;
  block.has_successor = std::next(at) != by_place_.end() && std::next(at)->first.key == place.key;
  if (at != by_place_.begin() && std::prev(at)->first.key == place.key) {
    blocks_[std::prev(at)->second].has_successor = true;
    block.may_overlap = true;
  }
}

void BlockStore::arrange(u32 index) {
  StoredBlock& block = blocks_[index];
  if (block.items == 0) {
    if (!block.open) free(index);
    return;
  }
  const bool may_overlap = std::exchange(block.may_overlap, false) || block.has_successor;
  if (may_overlap && merge_interleaved(index)) return;
  if (!std::exchange(block.may_join, false)) return;
  const auto at = *block.listed;
  if (at != by_place_.begin() && is_worth_joining(blocks_[std::prev(at)->second], block)) {
    join(std::prev(at)->second, index);
  } else if (block.has_successor && std::next(at) != by_place_.end() &&
             is_worth_joining(block, blocks_[std::next(at)->second])) {
    join(index, std::next(at)->second);
  }
}

// Returns whether the block's items lay among another's.
bool BlockStore::merge_interleaved(u32 index) {
  const auto last_place = [&](u32 number) {
    const StoredBlock& block = blocks_[number];
    return StreamPlace{block.place.key, block.position_of(block.last_item)};
  };
  auto at = *blocks_[index].listed;
  if (at != by_place_.begin() && std::prev(at)->first.key == at->first.key &&
      last_place(std::prev(at)->second) >= at->first) {
    --at;
  }
  StreamPlace last = last_place(at->second);
  if (std::next(at) == by_place_.end() || std::next(at)->first > last) return false;
  std::vector<u32> group;
  for (; at != by_place_.end() && at->first <= last; ++at) {
    group.push_back(at->second);
    last = std::max(last, last_place(at->second));
  }

  std::vector<SourceItem> items;
  for (u32 number : group) {
    for_each_item(layout_, blocks_[number], 0, [&](const SourceItem& item) {
      items.push_back(item);
      return true;
    });
  }
  std::ranges::sort(items, {}, &SourceItem::position);
  const auto twin = std::ranges::adjacent_find(items, {}, &SourceItem::position);
  if (twin == items.end()) {
    BlockBuilder builder(layout_, /*limits_size=*/true);
    for (const SourceItem& item : items) builder.add(item);
    replace(group, builder, 0);
    return true;
  }
  // An item has come twice. The later copy's block becomes a stream of its own, with a higher key,
  // so that an export that is under way cannot miss it.
  const Slot copy = std::max(twin[0].slot, twin[1].slot, [&](Slot left, Slot right) {
    return index_.id_of(left) < index_.id_of(right);
  });
  StoredBlock& block = blocks_[index_[copy].block];
  block.place.key += 1 + (mixed(index_.id_of(copy), 0) >> 32);
  unlist(block);
  list(index_[copy].block);
  for (u32 number : group) {
    blocks_[number].may_overlap = true;
    make_pending(number, /*may_join=*/false);
  }
  return true;
}

bool BlockStore::is_worth_joining(const StoredBlock& earlier, const StoredBlock& later) const {
  if (earlier.open || earlier.place.key != later.place.key ||
      earlier.position_of(earlier.last_item) >= (*later.listed)->first.position) {
    return false;
  }
  size_t saved = 0;
  if (const u64 end = earlier.end_position(); end > later.place.position) {
    // The closing ghost holds values only if some are paired.
    const u32 rows = later.row_at(end) - layout_.paired_cells.empty() + layout_.key_frame_rows;
    saved += rows * later.bytes_per_row;
  }
  // A writer with many streams keeps blocks short, so that they can be freed without trimming.
  if (saved < kNegligibleRepeatBytes && later.is_as_written && earlier.items >= kFewItems)
    return false;
  saved += kBytesPerBlock + layout_.row_bytes;
  const size_t bytes = std::max(earlier.used_bytes(), later.used_bytes());
  constexpr size_t kMaxCopiedBytes = size_t{1} << 27;
  return saved * kRowsPerRepeatedRow > bytes &&
         earlier.rows.size() + earlier.heap.size() + later.rows.size() + later.heap.size() <
             kMaxCopiedBytes;
}

void BlockStore::join(u32 earlier, u32 later) {
  BlockBuilder builder(layout_, /*limits_size=*/false);
  // Running out of memory is harmless only before the block is taken apart.
  Block &first = blocks_[earlier], &second = blocks_[later];
  first.rows.reserve(first.rows.size() + second.rows.size());
  first.heap.reserve(first.heap.size() + second.heap.size());
  first.slots.reserve(first.slots.size() + second.slots.size());
  builder.resume(std::move(first));
  for_each_item(layout_, blocks_[later], 0, [&](const SourceItem& item) {
    builder.add(item);
    return true;
  });
  replace({&later, 1}, builder, earlier);
}

void BlockStore::trim(u32 index) {
  BlockBuilder builder(layout_, /*limits_size=*/true);
  for_each_item(layout_, blocks_[index], 0, [&](const SourceItem& item) {
    builder.add(item);
    return true;
  });
  replace({&index, 1}, builder, 0);
}

// Puts what has been built in the place of its sources. The first block is `resumed`, unless 0.
void BlockStore::replace(std::span<const u32> sources, BlockBuilder& builder, u32 resumed) {
  IdRange ids = kNoIds;
  std::vector<std::pair<size_t, std::unique_ptr<OpenEnd>>> open_ends;
  for (u32 index : sources) {
    StoredBlock& source = blocks_[index];
    ids.include(source.ids);
    if (!source.open) continue;
    const u32 tail = tail_start(layout_, rows(index), source.row_count - 1);
    builder.add_tail(source, std::max(tail, source.last_jump_row()), !open_ends.empty());
    open_ends.emplace_back(builder.block_count() - 1, std::move(source.open));
  }
  std::vector<Block> built = builder.finish();
  for (u32 index : sources) free(index);

  std::vector<u32> numbers;
  for (Block& each : built) {
    const bool is_resumed = resumed != 0 && numbers.empty();
    const u32 index = numbers.emplace_back(is_resumed ? resumed : allocate());
    StoredBlock& block = blocks_[index];
    // A move leaves the numbers of a block as they were.
    const u32 first_new = is_resumed ? block.last_item + 1 : 0;
    static_cast<Block&>(block) = std::move(each);
    for (u32 row = first_new; row <= block.last_item; ++row) {
      if (block.slot(row) == kNoSlot) continue;
      index_[block.slot(row)].block = index;
      index_[block.slot(row)].row = row;
    }
    block.ids.include(ids);
    block.is_as_written = false;
    block.may_overlap = true;
    block.release_spare(0);
    recount(index);
    widen_versions(index, first_new);
    list(index);
    // Several blocks are apart for a reason, and trying again would never end.
    make_pending(index, /*may_join=*/built.size() == 1);
  }
  for (auto& [number, end] : open_ends) {
    open_by_stream_[end->lane][end->stream] = numbers[number];
    blocks_[numbers[number]].open = std::move(end);
  }
}

}  // namespace replaymesh
