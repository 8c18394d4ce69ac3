// Which parts of an item's rows some of the columns show. It depends only on the rows' flags, so a
// shard and a learner work it out alike, and an excerpt need not say where each value belongs.
#pragma once

#include "store/window.hpp"

namespace replaymesh {

class Narrowing {
 public:
  // Throws Malformed if the layout lacks a column. The layout must outlive this.
  Narrowing(const Layout& layout, std::span<const u32> columns);

  // One cell in the heap, or neighbouring inline cells that are read in the same ways.
  struct Piece {
    u32 offset;
    u32 narrow_offset;
    u32 bytes;
    bool in_heap;
  };
  // A piece in the rows [begin, end).
  struct Stretch {
    Piece piece;
    u32 begin;
    u32 end;
  };

  const Layout& layout() const { return layout_; }
  // A bit for each column of the layout.
  Bytes column_bits() const { return column_bits_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  bool has_blobs() const { return std::ranges::any_of(pieces_, &Piece::in_heap); }
  // For reading the columns from rows that have only the flags and the pieces.
  Layout narrow_layout() const;
  // Of such a row.
  u32 row_bytes() const {
    return pieces_.empty() ? 1 : pieces_.back().narrow_offset + pieces_.back().bytes;
  }

  // A narrow excerpt has no row for a future step.
  bool shows_future() const { return shows_future_; }
  // Whether `extent` looks at any flags.
  bool walks() const { return context_steps_ > 0 || needs_all_steps_; }
  // As window_of, without the rows that only other columns need.
  Extent extent(const Rows& rows, u32 first) const {
    u32 begin = first;
    for (u32 back = 0; back < context_steps_; ++back) begin = previous_step(rows, begin);
    const u32 last = needs_all_steps_ ? for_each_step(layout_, rows, first, [](u32) {}) : first;
    return {begin, first, last + 2};
  }

 private:
  friend class ShownFinder;

  // A way in which a column reads a cell.
  struct Reading {
    enum Which { kFirstStep, kLastStep, kEveryStep } which;
    bool reads_following_row;
    u32 stack;
    auto operator<=>(const Reading&) const = default;
  };
  using CellReading = std::pair<u32, Reading>;

  void add_column(const Column& column, std::vector<CellReading>& readings);
  void add_cell(u32 index, const std::vector<Reading>& readings);

  const Layout& layout_;
  std::vector<u8> column_bits_;
  std::vector<u32> cells_;
  std::vector<Piece> pieces_;
  // For each piece.
  std::vector<std::vector<Reading>> readings_;
  u32 context_steps_ = 0;
  bool needs_all_steps_ = false;
  bool shows_future_ = false;
};

// Rows are copied and read fastest as they are, so all columns make no narrow excerpt. Nor has one
// room for an item's stage.
inline bool is_worth_narrowing(const Layout& layout, std::span<const u32> columns) {
  return columns.size() < layout.columns.size() && layout.stage_count == 0 &&
         !(layout.has_future && Narrowing(layout, columns).shows_future());
}

// What the columns show of one item.
struct Shown {
  // Piece by piece, and each piece's in row order.
  std::vector<Narrowing::Stretch> stretches;
  size_t bytes = 0;
};

// Most items have one of a few patterns of flags, so it remembers its answers.
class ShownFinder {
 public:
  explicit ShownFinder(const Narrowing& narrowing) : narrowing_(narrowing) {}

  // There must be a row after `first_step`. The result holds until the next call.
  const Shown& find(Bytes flags, u32 first_step) {
    // An item of one step with no stack shows the same whatever its flags.
    if (flags.size() == 2 && entries_[0].flags.size() == 2) return entries_[0].shown;
    return look_up(flags, first_step);
  }

 private:
  struct Entry {
    std::vector<u8> flags;
    u32 first_step = 0;
    Shown shown;
  };

  const Shown& look_up(Bytes flags, u32 first_step);
  void work_out(Entry& entry);
  void mark(const Rows& rows, const Narrowing::Reading& reading);

  const Narrowing& narrowing_;
  std::array<Entry, 32> entries_;
  std::vector<u32> steps_;
  std::vector<u8> is_shown_;
};

}  // namespace replaymesh
