// A table's slots in order of arrival, at little more than four bytes each: a sorted list, in
// chunks. It does not store arrivals, so callers pass in a function from slot to arrival.
#pragma once

#include <map>

#include "store/bytes.hpp"

namespace replaymesh {

using Slot = u32;
inline constexpr Slot kNoSlot = UINT32_MAX;

class AgeOrder {
 public:
  AgeOrder() = default;
  AgeOrder(const AgeOrder&) = delete;

  // Returns the arrival that the slot must be given: this one, or the next that is free.
  template <class ArrivalOf>
  u64 insert(Slot slot, u64 arrival, ArrivalOf arrival_of) {
    if (arrival <= newest_ && !chunks_.empty()) [[unlikely]] {
      while (!insert_within(slot, arrival, arrival_of)) ++arrival;
      newest_ = std::max(newest_, arrival);
      return arrival;
    }
    if (!last_ || last_->end == kChunkSlots) last_ = &chunks_[arrival];
    last_->slots[last_->end++] = slot;
    return newest_ = arrival;
  }

  Slot oldest() const { return *chunks_.begin()->second.first(); }

  bool erase_if_oldest(Slot slot) {
    Chunk& chunk = chunks_.begin()->second;
    if (*chunk.first() != slot) return false;
    if (++chunk.begin == chunk.end) drop(chunks_.begin());
    return true;
  }

  void erase(Slot slot, u64 arrival) {
    const auto at = std::prev(chunks_.upper_bound(arrival));
    Chunk& chunk = at->second;
    Slot* const end = chunk.slots + chunk.end--;
    Slot* const found = std::find(chunk.slots + chunk.begin, end, slot);
    std::copy(found + 1, end, found);
    if (chunk.size() == 0) return drop(at);
    if (std::next(at) != chunks_.end()) merge_if_sparse(at);
    if (at != chunks_.begin()) merge_if_sparse(std::prev(at));
  }

  template <class ArrivalOf, class Visit>
  void for_each(u64 begin, ArrivalOf arrival_of, Visit visit) const {
    auto at = chunks_.upper_bound(begin);
    if (at != chunks_.begin()) --at;
    for (; at != chunks_.end(); ++at) {
      const Chunk& chunk = at->second;
      for (u32 place = chunk.place_of(begin, arrival_of); place < chunk.end; ++place) {
        if (!visit(chunk.slots[place])) return;
      }
    }
  }

  template <class ArrivalOf>
  size_t count_older(u64 arrival, ArrivalOf arrival_of) const {
    const auto end = chunks_.upper_bound(arrival);
    if (end == chunks_.begin()) return 0;
    size_t count = 0;
    for (auto at = chunks_.begin(); at != end; ++at) count += at->second.size();
    const Chunk& last = std::prev(end)->second;
    return count - (last.end - last.place_of(arrival, arrival_of));
  }

  size_t bytes() const { return chunks_.size() * (sizeof(Chunk) + kBytesPerNode); }

 private:
  static constexpr u32 kChunkSlots = 126;
  static constexpr size_t kBytesPerNode = 56;

  struct Chunk {
    u32 begin = 0;
    u32 end = 0;
    Slot slots[kChunkSlots];

    u32 size() const { return end - begin; }
    const Slot* first() const { return slots + begin; }
    // Of the first slot that is not older.
    template <class ArrivalOf>
    u32 place_of(u64 arrival, ArrivalOf arrival_of) const {
      const auto is_older = [&](Slot slot) { return arrival_of(slot) < arrival; };
      return static_cast<u32>(std::partition_point(first(), slots + end, is_older) - slots);
    }
    void move_to_front() {
      std::memmove(slots, first(), size() * sizeof(Slot));
      end -= std::exchange(begin, 0);
    }
    // Moves its slots from `place` on to the end of another.
    void give(u32 place, Chunk& to) {
      std::copy(slots + place, slots + end, to.slots + to.end);
      to.end += std::exchange(end, place) - place;
    }
  };
  // A chunk's key is at most its first arrival, and above every arrival in the chunk before.
  using Chunks = std::map<u64, Chunk>;

  template <class ArrivalOf>
  bool insert_within(Slot slot, u64 arrival, ArrivalOf arrival_of) {
    if (arrival < chunks_.begin()->first) {
      auto node = chunks_.extract(chunks_.begin());
      node.key() = 0;
      chunks_.insert(std::move(node));
    }
    Chunk* chunk = &std::prev(chunks_.upper_bound(arrival))->second;
    if (chunk->begin > 0) chunk->move_to_front();
    u32 place = chunk->place_of(arrival, arrival_of);
    if (place < chunk->end && arrival_of(chunk->slots[place]) == arrival) return false;
    if (chunk->end == kChunkSlots) {
      // Items often come in rising order, and then an even split would leave chunks half empty.
      const u32 kept = std::max(place, kChunkSlots / 2);
      const bool goes_later = kept == kChunkSlots;
      Chunk& later = chunks_[goes_later ? arrival : arrival_of(chunk->slots[kept])];
      chunk->give(kept, later);
      if (goes_later) chunk = &later, place = 0;
      last_ = &chunks_.rbegin()->second;
    }
    std::copy_backward(chunk->slots + place, chunk->slots + chunk->end,
                       chunk->slots + chunk->end + 1);
    chunk->slots[place] = slot;
    ++chunk->end;
    return true;
  }

  void merge_if_sparse(Chunks::iterator earlier) {
    Chunk& later = std::next(earlier)->second;
    if (earlier->second.size() + later.size() > kChunkSlots * 3 / 4) return;
    earlier->second.move_to_front();
    later.give(later.begin, earlier->second);
    drop(std::next(earlier));
  }

  void drop(Chunks::iterator chunk) {
    chunks_.erase(chunk);
    last_ = chunks_.empty() ? nullptr : &chunks_.rbegin()->second;
  }

  Chunks chunks_;
  Chunk* last_ = nullptr;
  // No arrival in the list is later.
  u64 newest_ = 0;
};

}  // namespace replaymesh
