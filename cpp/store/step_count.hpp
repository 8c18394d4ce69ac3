// Where a stream stands in its episodes. Rows' flags say how that changes from row to row, so it is
// recorded only where a block begins and where rows are left out.
#pragma once

#include "store/rows.hpp"

namespace replaymesh {

// Of the rows before a given one.
struct [[gnu::packed, gnu::aligned(4)]] StepCount {
  // For rows that came from release 0.1.0.
  static constexpr u64 kUnknown = UINT64_MAX;

  // The episodes that have begun. It may wrap round.
  u32 episodes = 0;
  // The steps of the last of those.
  u64 steps = kUnknown;

  bool is_known() const { return steps != kUnknown; }
  bool operator==(const StepCount& other) const {
    return episodes == other.episodes && steps == other.steps;
  }

  // With the rows [begin, end) counted too.
  StepCount after(const Rows& rows, u32 begin, u32 end) const {
    if (!is_known()) return *this;
    u32 episode_count = episodes;
    u64 step_count = steps;
    for (u32 row = begin; row < end; ++row) {
      const u8 flags = rows.flags(row);
      const bool starts = flags & kEpisodeStart;
      episode_count += starts;
      step_count = (starts ? 0 : step_count) + !(flags & kGhost);
    }
    return {episode_count, step_count};
  }
};
static_assert(sizeof(StepCount) == 12);

// Counts the steps before the rows of a tape. Asked in rising order, it reads each row once.
class StepCounter {
 public:
  explicit StepCounter(StepCount first) : first_(first), count_(first) {}

  StepCount before(const Rows& rows, u32 row) {
    if (row < row_) *this = StepCounter(first_);
    return count_ = count_.after(rows, std::exchange(row_, row), row);
  }
  // Call before the rows in front of `row` are dropped.
  void drop_front(const Rows& rows, u32 row) { *this = StepCounter(before(rows, row)); }

 private:
  StepCount first_, count_;
  u32 row_ = 0;
};

}  // namespace replaymesh
