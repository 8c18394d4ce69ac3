#include "store/block_builder.hpp"

namespace replaymesh {

void BlockBuilder::resume(Block&& resumed) {
  Block& block = blocks_.emplace_back(std::move(resumed));
  row_count_ = block.row_count = extent_of(layout_, block.view(layout_), block.last_item).end;
  // The closing ghost has the next position, whatever row it is made of.
  while (block.last_jump_row() + 1 >= row_count_) block.jumps.pop_back();
  block.rows.truncate(size_t{row_count_} * layout_.row_bytes);
  block.resize_slots(row_count_);
  make_ghost(layout_, block.rows.data() + block.rows.size() - layout_.row_bytes);
  end_position_ = block.end_position();
  first_time_ = block.time_of(block.first_item);
  last_time_ = block.time_of(block.last_item);
  for (u32 cell : layout_.heap_cells) {
    copiers_.emplace_back(block.view(layout_).last_blobs(layout_.cells[cell], row_count_));
  }
}

bool BlockBuilder::is_long_enough() const {
  const Block& block = blocks_.back();
  const BlockLimits limits;
  return limits_size_ &&
         (block.items >= limits.items || size_t{row_count_} * layout_.row_bytes >= limits.bytes) &&
         row_count_ >= 2 * kRowsPerRepeatedRow * layout_.repeated_rows;
}

u32 BlockBuilder::add(const SourceItem& item) {
  const auto [context, first, end] = item.extent;
  const u32 begin = first - static_cast<u32>(std::min<u64>(first - context, item.position));
  // A cut within an episode would repeat the rest of it.
  const bool may_cut = !layout_.has_future || item.position + (end - first) > end_position_;
  const bool is_in_order = !blocks_.empty() && blocks_.back().place.key == item.block->place.key &&
                           blocks_.back().position_of(blocks_.back().last_item) < item.position &&
                           !(may_cut && is_long_enough());
  add_rows(*item.block, begin, end, item.position - first, !is_in_order);

  Block& block = blocks_.back();
  const auto row = static_cast<u32>(row_count_ - (end_position_ - item.position));
  last_time_ = item.block->time_of(first);
  if (block.items == 0) first_time_ = last_time_;
  block.add_item(row, item.slot);
  return row;
}

void BlockBuilder::add_tail(const Block& source, u32 begin, bool in_own_block) {
  const u64 end_position = source.end_position();
  add_rows(source, begin, source.row_count, end_position - source.row_count,
           in_own_block || blocks_.empty() || end_position < end_position_);
  if (blocks_.back().items == 0) blocks_.back().created_at = source.time_of(begin);
}

size_t BlockBuilder::bytes_for(const SourceItem& item, bool as_lean) const {
  const auto [begin, first, end] = item.extent;
  const Rows rows = item.block->view(layout_);
  if (item.block == source_ && begin < source_end_ && item.position - first == origin_) {
    // The ghost becomes a step, which adds its values that are not paired.
    const u32 ghost = std::min(source_end_, end) - 1;
    return packed_bytes(layout_, rows, ghost + !layout_.has_variable_cells, end, false, as_lean);
  }
  return packed_bytes(layout_, rows, begin, end, true, as_lean) + sizeof(RunHead);
}

// Whether the rows that the last block has at these rows' positions are the same.
bool BlockBuilder::can_follow(const Block& source, u32 begin, u32 end, u64 origin) const {
  const Block& block = blocks_.back();
  if (origin + begin >= end_position_) return true;
  const u64 overlap = end_position_ - (origin + begin);
  if (overlap > row_count_ - block.last_jump_row()) return false;
  const Rows mine = block.view(layout_), theirs = source.view(layout_);
  for (u32 row = row_count_ - static_cast<u32>(overlap); row < row_count_ && begin < end;) {
    const bool one_closes = row + 1 == row_count_ || begin + 1 == end;
    if (!same_row(layout_, mine, row++, theirs, begin++, one_closes)) return false;
  }
  return true;
}

void BlockBuilder::add_rows(const Block& source, u32 begin, u32 end, u64 origin,
                            bool in_new_block) {
  const bool goes_on = !in_new_block && &source == source_ && origin == origin_ &&
                       begin < source_end_ && end >= source_end_;
  if (goes_on) {
    row_count_ += end - source_end_;
  } else {
    flush();
    const auto steps_before = [&] { return in_sources_.before(layout_, source, begin); };
    if (in_new_block || !can_follow(source, begin, end, origin)) {
      begin_block({source.place.key, origin + begin}, steps_before());
    }
    if (origin + end < end_position_) return;
    Block& block = blocks_.back();
    if (origin + begin < end_position_) {
      // The source's row replaces the closing ghost.
      begin = static_cast<u32>(end_position_ - 1 - origin);
      --row_count_;
    } else if (row_count_ > 0) {
      row_count_ -= layout_.rows_stand_alone;
      const StepCount before = steps_before();
      // With no position left out, the closing ghost may still have been made of a step.
      if (origin + begin > end_position_ - layout_.rows_stand_alone ||
          before != in_last_block_.before(layout_, block, row_count_)) {
        block.jumps.push_back({row_count_, before, origin + begin});
        in_last_block_ = {};
      }
    }
    if (&source != source_) {
      for (ValueCopier& copier : copiers_) copier.change_source();
    }
    block.row_count = row_count_;
    row_count_ += end - begin;
    source_ = &source;
    copied_end_ = begin;
    origin_ = origin;
  }
  source_end_ = end;
  end_position_ = origin + end;
  blocks_.back().resize_slots(row_count_);
}

void BlockBuilder::flush() {
  if (copied_end_ == source_end_) return;
  Block& block = blocks_.back();
  const size_t start = size_t{block.row_count} * layout_.row_bytes;
  // One copy of a ghost may have been made before end_episode() was called, and one after.
  const bool replaces_ghost = start < block.rows.size() && !layout_.rows_stand_alone;
  const u8 cut = replaces_ghost ? block.rows.data()[start] & kAfterCut : 0;
  block.rows.truncate(start);
  const Rows rows = source_->view(layout_);
  copy_rows(layout_, rows, copied_end_, source_end_, block.rows, [&](size_t cell, BlobRef ref) {
    return copiers_[cell].copy(rows.heap, source_, ref, block);
  });
  block.rows.data()[start] |= cut;
  block.row_count = row_count_;
  copied_end_ = source_end_ = 0;
}

void BlockBuilder::begin_block(StreamPlace place, StepCount before) {
  end_block();
  blocks_.emplace_back().place = place;
  blocks_.back().before = before;
  in_last_block_ = {};
  copiers_.assign(layout_.heap_cells.size(), ValueCopier());
  row_count_ = 0;
  end_position_ = place.position;
}

void BlockBuilder::end_block() {
  if (!blocks_.empty() && blocks_.back().items > 0) {
    blocks_.back().set_times(first_time_, last_time_);
  }
}

std::vector<Block> BlockBuilder::finish() {
  flush();
  end_block();
  return std::move(blocks_);
}

}  // namespace replaymesh
