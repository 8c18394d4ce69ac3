// In a table with future fields, each step knows how far its episode goes on, and an item keeps
// the rest of its episode. So a later step is drawn in constant time, however long episodes are.
#pragma once

#include "store/random.hpp"
#include "store/rows.hpp"

namespace replaymesh {

inline EpisodeRest rest_at(const Rows& rows, u32 step) {
  return load<EpisodeRest>(rows.row(step + 1) - sizeof(EpisodeRest));
}

// It is within the rows, whatever they claim.
inline u32 last_of_episode(const Rows& rows, u32 step) {
  return step + std::min(rest_at(rows, step).rows, rows.count - 2 - step);
}

struct Future {
  // The row that holds the drawn step's `next_` values.
  u32 row = 0;
  u32 steps_ahead = 0;
};

// Uniform from `step` to the last of its episode.
inline Future draw_future(const Rows& rows, u32 step, Random& random) {
  const EpisodeRest rest = rest_at(rows, step);
  const u64 choices = last_of_episode(rows, step) - step + 1;
  // At most every other row is a ghost, so only rows that no writer makes run out of tries.
  for (int tries = 0; tries < 64; ++tries) {
    const u32 row = step + static_cast<u32>(random.uniform() * static_cast<double>(choices));
    if (rest.rows == rest.steps) return {row + 1, row - step};
    if (!(rows.flags(row) & kGhost)) return {row + 1, rest.steps - rest_at(rows, row).steps};
  }
  return {step + 1, 0};
}

}  // namespace replaymesh
