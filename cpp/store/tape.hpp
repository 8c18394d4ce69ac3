// One stream's recent steps, as rows. It grows at the back and is trimmed at the front.
#pragma once

#include "store/frame_encoder.hpp"
#include "store/step_count.hpp"

namespace replaymesh {

class Tape {
 public:
  explicit Tape(const Layout& layout) : layout_(&layout), frames_(layout.heap_cells.size()) {}

  // Appends a step, given as each written column's bytes. Returns its row in rows().
  u32 append(std::span<const Bytes> values, u8 flags, double priority, ByteBuffer& scratch);
  // Brings into the cache what the next append compares and extends.
  void touch_end() const {
    if (count_ == 0) return;
    const size_t bytes = layout_->row_bytes;
    touch_bytes(rows_.data() + rows_.size() - bytes, bytes);
    touch(&priorities_.back());
    prefetch_bytes(rows_.data() + rows_.size(),
                   std::min(bytes, rows_.capacity() - rows_.size() + 1));
  }
  // Whether the last step's value in EndRules::continuous_cell was the `next_` one before it.
  bool followed_on() const { return followed_on_; }
  void mark_terminated() { *mutable_row(count_ - 2) |= kTerminated; }
  void mark_cut() { *mutable_row(count_ - 1) |= kAfterCut; }
  // For a layout with future columns, once the episode that began at this row has ended.
  void note_episode_rests(u32 first);
  // Allows the rows before `row` of rows() to be dropped, and keeps up to `spare_bytes` allocated.
  void trim(u32 row, size_t spare_bytes);

  Rows rows() const {
    return {rows_.data(), layout_->row_bytes, count_, {heap_.bytes(), first_ref_}};
  }
  // How many rows have been dropped.
  u64 base() const { return base_; }
  StepCounter& counter() { return counter_; }
  double priority(u32 row) const { return priorities_[row]; }
  size_t bytes() const { return rows_.size() + heap_.size(); }

 private:
  struct Frames {
    FrameEncoder encoder;
    // The closing ghost's value before it was encoded, to compare the next step with.
    ByteBuffer latest;
    // The ghost's blob, if the step in hand has the same value.
    BlobRef held = kNoBlob;
  };

  u8* mutable_row(u32 row) { return rows_.data() + size_t{row} * layout_->row_bytes; }
  bool ghost_holds(const Cell& cell, size_t heap_index, Bytes value) const;
  bool continues_ghost(std::span<const Bytes> values);
  BlobRef write_blob(const Cell& cell, size_t heap_index, Bytes value, ByteBuffer& scratch);

  const Layout* layout_;
  ByteBuffer rows_;
  ByteBuffer heap_;
  std::vector<double> priorities_;
  std::vector<Frames> frames_;
  u32 count_ = 0;
  bool followed_on_ = false;
  u64 base_ = 0;
  StepCounter counter_{{0, 0}};
  BlobRef first_ref_ = 0;
};

}  // namespace replaymesh
