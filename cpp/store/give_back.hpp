// Turns drawn items that nobody has seen into a write batch, which returns them to their table.
#pragma once

#include "store/excerpt.hpp"
#include "store/write_batch.hpp"

namespace replaymesh {

// What an excerpt does not say of an item, as it was before the draw.
struct DrawnItem {
  StreamPlace place;
  u64 arrival;
  ItemState state;
  // Of the first row that it needs.
  StepCount before;
  u32 unused = 0;
};

struct GivenBack {
  // The items that their delivery removed from the table, with their states and arrivals.
  PackedBatch used_up;
  std::vector<u64> other_ids;
};

// For the items of a whole excerpt after the first `skip`.
GivenBack batch_from_excerpt(const Layout& layout, Bytes excerpt, Packed<DrawnItem> drawn,
                             size_t skip, u32 max_times_sampled);

}  // namespace replaymesh
