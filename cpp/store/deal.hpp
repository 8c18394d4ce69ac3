// Splitting batches over shards, so that each row's chance is exactly known.
#pragma once

#include <vector>

#include "store/random.hpp"

namespace replaymesh {

// Which of the replies each row of a batch comes from.
using Owner = u8;

struct Deal {
  // For each row of each batch.
  std::vector<Owner> owners;
  // For each share: its rows in all the batches.
  std::vector<size_t> counts;
};

// Systematic rounding: in every batch a share gets its expected number of rows, rounded up or
// down at random so that the expectation is exact. Shares must be positive.
inline Deal deal_rows(std::span<const double> shares, size_t batch_size, size_t batches, u64 seed) {
  double total = 0;
  for (double share : shares) total += share;
  Random random(seed);
  Deal deal{std::vector<Owner>(batch_size * batches), std::vector<size_t>(shares.size())};
  for (size_t batch = 0; batch < batches; ++batch) {
    const std::span<Owner> rows(deal.owners.data() + batch * batch_size, batch_size);
    const double offset = random.uniform();
    double reached = 0;
    size_t dealt = 0;
    for (size_t owner = 0; owner < shares.size(); ++owner) {
      reached += shares[owner];
      const double place = reached / total * static_cast<double>(batch_size) + offset;
      const size_t end = std::min(static_cast<size_t>(place), batch_size);
      std::fill(rows.begin() + dealt, rows.begin() + end, static_cast<Owner>(owner));
      deal.counts[owner] += end - dealt;
      dealt = end;
    }
    random.shuffle(rows);
  }
  return deal;
}

}  // namespace replaymesh
