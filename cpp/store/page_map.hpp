// From a page's number to its place. Every priority update looks one up, and a flat table does
// that with one cache miss where std::unordered_map has three.
#pragma once

#include <vector>

#include "store/bytes.hpp"

namespace replaymesh {

class PageMap {
 public:
  static constexpr u32 kAbsent = UINT32_MAX;

  u32 find(u64 number) const { return entries_[position_of(number)].page; }
  void prefetch_entry(u64 number) const { prefetch(&entries_[home_of(number)]); }

  // The number must not be here yet.
  void insert(u64 number, u32 page) {
    if (2 * ++size_ > entries_.size()) {
      const std::vector<Entry> old =
          std::exchange(entries_, std::vector<Entry>(2 * entries_.size()));
      --shift_;
      for (const Entry& entry : old) {
        if (entry.page != kAbsent) entries_[position_of(entry.number)] = entry;
      }
    }
    entries_[position_of(number)] = {number, page};
  }

  // The number must be here. Later entries move up, so that no search stops at the gap.
  void erase(u64 number) {
    const size_t mask = entries_.size() - 1;
    size_t gap = position_of(number);
    for (size_t next = (gap + 1) & mask; entries_[next].page != kAbsent; next = (next + 1) & mask) {
      if (((next - home_of(entries_[next].number)) & mask) >= ((next - gap) & mask)) {
        entries_[std::exchange(gap, next)] = entries_[next];
      }
    }
    entries_[gap] = {};
    --size_;
  }

 private:
  struct Entry {
    u64 number = 0;
    u32 page = kAbsent;
  };

  // Multiplying by the golden ratio spreads consecutive numbers evenly, with next to no collisions.
  size_t home_of(u64 number) const { return (number * 0x9e3779b97f4a7c15) >> shift_; }

  size_t position_of(u64 number) const {
    size_t position = home_of(number);
    while (entries_[position].page != kAbsent && entries_[position].number != number) {
      position = (position + 1) & (entries_.size() - 1);
    }
    return position;
  }

  std::vector<Entry> entries_{8};
  int shift_ = 61;
  size_t size_ = 0;
};

}  // namespace replaymesh
