// A table's slots in order of arrival, at little more than four bytes each: a sorted list, in
// chunks. It does not store arrivals, so callers pass in a function from slot to arrival.
#pragma once

#include <map>

#include "store/slab.hpp"

namespace replaymesh {

using Slot = u32;
inline constexpr Slot kNoSlot = UINT32_MAX;

class AgeOrder {
 public:
  // Noting each slot's chunk costs memory, and spares a search when slots leave out of order.
  explicit AgeOrder(bool notes_chunks) : notes_chunks_(notes_chunks) {}
  AgeOrder(const AgeOrder&) = delete;

  // Returns the arrival that the slot must be given: this one, or the next that is free.
  template <class ArrivalOf>
  u64 insert(Slot slot, u64 arrival, ArrivalOf arrival_of) {
    if (notes_chunks_) chunk_of_.grow_to(size_t{slot} + 1);
    if (arrival <= newest_ && !chunks_.empty()) [[unlikely]] {
      while (!insert_within(slot, arrival, arrival_of)) ++arrival;
      newest_ = std::max(newest_, arrival);
      return arrival;
    }
    if (chunks_.empty() || last_->second.end == kChunkSlots) {
      last_ = chunks_.try_emplace(chunks_.end(), arrival);
    }
    last_->second.slots[last_->second.end++] = slot;
    note_chunk(slot, last_);
    return newest_ = arrival;
  }

  Slot oldest() const { return *chunks_.begin()->second.first(); }

  bool erase_if_oldest(Slot slot) {
    Chunk& chunk = chunks_.begin()->second;
    if (*chunk.first() != slot) return false;
    if (++chunk.begin == chunk.end) drop(chunks_.begin());
    return true;
  }

  void prefetch_chunk(Slot slot) const {
    if (!notes_chunks_) return;
    prefetch_bytes(reinterpret_cast<const u8*>(&chunk_of_[slot]->second), sizeof(Chunk));
  }
  template <class ArrivalOf>
  void erase(Slot slot, ArrivalOf arrival_of) {
    const auto at = notes_chunks_ ? chunk_of_[slot] : chunk_at(arrival_of(slot));
    Chunk& chunk = at->second;
    Slot* const end = chunk.slots + chunk.end--;
    Slot* const found = std::find(chunk.slots + chunk.begin, end, slot);
    std::copy(found + 1, end, found);
    if (chunk.size() == 0) return drop(at);
    // Only now and then, as the neighbours are seldom in the cache.
    if (chunk.size() % 8 != 0) return;
    if (at != last_) merge_if_sparse(at);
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
  size_t bytes_per_slot() const { return notes_chunks_ * sizeof(Chunks::iterator); }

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
  };
  // A chunk's key is at most its first arrival, and above every arrival in the chunk before.
  using Chunks = std::map<u64, Chunk>;

  Chunks::iterator chunk_at(u64 arrival) { return std::prev(chunks_.upper_bound(arrival)); }
  void note_chunk(Slot slot, Chunks::iterator chunk) {
    if (notes_chunks_) chunk_of_[slot] = chunk;
  }
  // Moves a chunk's slots from `place` on to the end of another.
  void give(Chunk& from, u32 place, Chunks::iterator to) {
    for (Slot slot : std::span(from.slots + place, from.slots + from.end)) {
      to->second.slots[to->second.end++] = slot;
      note_chunk(slot, to);
    }
    from.end = place;
  }

  template <class ArrivalOf>
  bool insert_within(Slot slot, u64 arrival, ArrivalOf arrival_of) {
    if (arrival < chunks_.begin()->first) {
      const auto first = chunks_.begin();
      give(first->second, first->second.begin, chunks_.try_emplace(first, 0));
      drop(first);
    }
    auto at = chunk_at(arrival);
    Chunk* chunk = &at->second;
    if (chunk->begin > 0) chunk->move_to_front();
    u32 place = chunk->place_of(arrival, arrival_of);
    if (place < chunk->end && arrival_of(chunk->slots[place]) == arrival) return false;
    if (chunk->end == kChunkSlots) {
      // Items often come in rising order, and then an even split would leave chunks half empty.
      const u32 kept = std::max(place, kChunkSlots / 2);
      const bool goes_later = kept == kChunkSlots;
      const u64 key = goes_later ? arrival : arrival_of(chunk->slots[kept]);
      const auto later = chunks_.try_emplace(std::next(at), key);
      give(*chunk, kept, later);
      if (goes_later) at = later, chunk = &later->second, place = 0;
      last_ = std::prev(chunks_.end());
    }
    std::copy_backward(chunk->slots + place, chunk->slots + chunk->end,
                       chunk->slots + chunk->end + 1);
    chunk->slots[place] = slot;
    ++chunk->end;
    note_chunk(slot, at);
    return true;
  }

  void merge_if_sparse(Chunks::iterator earlier) {
    Chunk& later = std::next(earlier)->second;
    if (earlier->second.size() + later.size() > kChunkSlots * 3 / 4) return;
    earlier->second.move_to_front();
    give(later, later.begin, earlier);
    drop(std::next(earlier));
  }

  void drop(Chunks::iterator chunk) {
    chunks_.erase(chunk);
    if (!chunks_.empty()) last_ = std::prev(chunks_.end());
  }

  bool notes_chunks_;
  Chunks chunks_;
  // Unless there is none.
  Chunks::iterator last_;
  Slab<Chunks::iterator> chunk_of_;
  // No arrival in the list is later.
  u64 newest_ = 0;
};

}  // namespace replaymesh
