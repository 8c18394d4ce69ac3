// An item's arrival says when it first reached a table, and stays with it from shard to shard. It
// counts quarters of a microsecond of Unix time, and has the first shard's ordinal as its low byte.
#pragma once

#include <array>
#include <vector>

#include "store/bytes.hpp"

namespace replaymesh {

// Between one item and the next of a write.
inline constexpr u64 kArrivalStep = 256;
inline constexpr double kArrivalStepsPerSecond = 4e6;

inline u64 arrival_at(double unix_seconds) {
  constexpr double kLatestSeconds = 4e9;
  const double seconds = unix_seconds > 0 ? std::min(unix_seconds, kLatestSeconds) : 0;
  return static_cast<u64>(seconds * kArrivalStepsPerSecond) * kArrivalStep;
}

inline double unix_seconds_of(u64 arrival) {
  return static_cast<double>(arrival / kArrivalStep) / kArrivalStepsPerSecond;
}

// The arrivals of up to 256 neighbouring slots. Only the first of each write takes any room.
class PageArrivals {
 public:
  u64 at(u32 place) const { return offsets_[rank(place) - 1] + place * kArrivalStep; }

  // Returns by how much bytes() has grown.
  size_t set(u32 place, u64 arrival) {
    const u64 offset = arrival - place * kArrivalStep;
    if (place >= end_ && end_ > 0 && offsets_.back() == offset) [[likely]] {
      end_ = place + 1;
      return 0;
    }
    const size_t before = bytes();
    const bool has_later = place + 1 < end_;
    if (has_later && rank(place + 1) > 0) start_at(place + 1, offsets_[rank(place + 1) - 1]);
    start_at(place, offset);
    if (has_later) drop_if_repeated(place + 1);
    drop_if_repeated(place);
    end_ = std::max(end_, place + 1);
    return bytes() - before;
  }

  size_t bytes() const { return offsets_.capacity() * sizeof(u64); }

 private:
  bool starts(u32 place) const { return starts_[place / 64] >> place % 64 & 1; }
  // How many offsets start at this place or before.
  size_t rank(u32 place) const {
    size_t count = std::popcount(starts_[place / 64] << (63 - place % 64));
    for (u32 word = 0; word < place / 64; ++word) count += std::popcount(starts_[word]);
    return count;
  }
  void start_at(u32 place, u64 offset) {
    if (!starts(place)) offsets_.insert(offsets_.begin() + rank(place), offset);
    starts_[place / 64] |= u64{1} << place % 64;
    offsets_[rank(place) - 1] = offset;
  }
  void drop_if_repeated(u32 place) {
    const size_t count = rank(place);
    if (!starts(place) || count < 2 || offsets_[count - 1] != offsets_[count - 2]) return;
    offsets_.erase(offsets_.begin() + (count - 1));
    starts_[place / 64] ^= u64{1} << place % 64;
  }

  // Above every place that has been set.
  u32 end_ = 0;
  // A bit for each place from which another offset holds.
  std::array<u64, 4> starts_{};
  std::vector<u64> offsets_;
};

}  // namespace replaymesh
