// Where a table's items are, by id and in order of age.
//
// Items live in slots, which are handed out in pages of consecutive ids. So an item stores neither
// its id nor, as a rule, its arrival, and finding one costs a look-up among pages, not among items.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "store/age_order.hpp"
#include "store/arrivals.hpp"
#include "store/page_map.hpp"
#include "store/slab.hpp"

namespace replaymesh {

// An id's top byte but one bit is its shard's ordinal; the rest is a counter.
inline constexpr int kIdCounterBits = 55;

// The next unused id. A shard's tables share one, so that no id means an item in two of them.
struct IdCounter {
  u64 next = 0;
  // No item of this shard has had a later arrival.
  u64 last_arrival = 0;

  // The arrival of an item that comes at this Unix time.
  u64 next_arrival(double clock) const {
    const u64 after_last = (last_arrival / kArrivalStep + 1) * kArrivalStep;
    return std::max(arrival_at(clock), after_last) + (next >> kIdCounterBits);
  }
};

struct Item {
  double priority;
  // Blocks count from 1: an empty slot has 0.
  u32 block;
  u32 row : 29;
  u32 is_explicit : 1;
  u32 is_leased : 1;
  // Its state has changed since it was last logged.
  u32 is_unsaved : 1;
};

class ItemIndex {
 public:
  // `page_bits` is at most 8.
  ItemIndex(std::shared_ptr<IdCounter> ids, int page_bits)
      : ids_(std::move(ids)),
        page_bits_(page_bits),
        page_size_(1u << page_bits),
        by_age_(/*notes_chunks=*/page_bits == 0) {}

  // Both return an empty slot, which the caller must fill with a block at once. An arrival that
  // another item has is replaced by the next free one.
  Slot add(u64 arrival) {
    if (next_slot_ == kNoSlot) {
      next_slot_ = open_page((ids_->next + page_size_ - 1) >> page_bits_) << page_bits_;
    }
    const Slot slot = next_slot_++;
    if (place(next_slot_) == 0) next_slot_ = kNoSlot;
    return occupy(slot, arrival);
  }
  Slot add_with_id(u64 id, u64 arrival) {
    next_slot_ = kNoSlot;
    u32 page = by_number_.find(id >> page_bits_);
    if (page == PageMap::kAbsent) page = open_page(id >> page_bits_);
    return occupy(page << page_bits_ | place(id), arrival);
  }

  // Whether this shard can have given out the id. Any other would lead its counter astray.
  bool is_own(u64 id) const {
    const u64 shard = ids_->next >> kIdCounterBits;
    return id >> kIdCounterBits == shard && (id + page_size_) >> kIdCounterBits == shard;
  }

  // Asks memory for what `erase` will change.
  void prefetch_erasure(Slot slot) const {
    by_number_.prefetch_entry(numbers_[slot >> page_bits_]);
    by_age_.prefetch_chunk(slot);
  }
  void erase(Slot slot) {
    if (!by_age_.erase_if_oldest(slot)) by_age_.erase(slot, ArrivalOf{this});
    items_[slot] = {};
    --size_;
    const u32 index = slot >> page_bits_;
    if (page_bits_ > 0) {
      if (--pages_[index].live > 0) return;
      arrival_bytes_ -= pages_[index].arrivals.bytes();
      pages_[index] = {};
    }
    by_number_.erase(numbers_[index]);
    free_pages_.push_back(index);
    if (next_slot_ >> page_bits_ == index) next_slot_ = kNoSlot;
  }

  // The slot that an id would have, without touching it: the caller checks that it is live.
  Slot slot_of(u64 id) const {
    const u32 page = by_number_.find(id >> page_bits_);
    return page == PageMap::kAbsent ? kNoSlot : page << page_bits_ | place(id);
  }
  void prefetch_slot_of(u64 id) const { by_number_.prefetch_entry(id >> page_bits_); }
  Slot find(u64 id) const {
    const Slot slot = slot_of(id);
    return is_live(slot) ? slot : kNoSlot;
  }
  u64 id_of(Slot slot) const { return numbers_[slot >> page_bits_] << page_bits_ | place(slot); }
  u64 arrival_of(Slot slot) const {
    return page_bits_ > 0 ? pages_[slot >> page_bits_].arrivals.at(place(slot)) : arrivals_[slot];
  }
  bool is_live(Slot slot) const { return slot != kNoSlot && items_[slot].block != 0; }
  Item& operator[](Slot slot) { return items_[slot]; }
  const Item& operator[](Slot slot) const { return items_[slot]; }

  // The index must not be empty.
  Slot oldest() const { return by_age_.oldest(); }
  // Calls visit(slot) from the arrival `begin` on, oldest first, while it returns true.
  template <class Visit>
  void for_each_by_age(u64 begin, Visit visit) const {
    by_age_.for_each(begin, ArrivalOf{this}, visit);
  }
  size_t count_older(u64 arrival) const { return by_age_.count_older(arrival, ArrivalOf{this}); }
  const IdCounter& ids() const { return *ids_; }

  // Above every id so far, and at most that of the next item.
  u64 next_id() const { return next_slot_ == kNoSlot ? ids_->next : id_of(next_slot_); }
  size_t size() const { return size_; }
  size_t slot_count() const { return numbers_.size() << page_bits_; }
  // Free pages do not count: a table that must shrink could otherwise never get small enough.
  size_t slots_in_use() const { return pages_in_use() << page_bits_; }
  size_t bytes() const {
    const size_t page_bytes = kBytesPerPageNumber + (page_bits_ > 0 ? sizeof(Page) : sizeof(u64));
    return slots_in_use() * (sizeof(Item) + by_age_.bytes_per_slot()) +
           pages_in_use() * page_bytes + arrival_bytes_ + by_age_.bytes();
  }

  void release_free_pages() {
    // The last few are about to be used again.
    for (; released_count_ + kSparePages < free_pages_.size(); ++released_count_) {
      items_.release(size_t{free_pages_[released_count_]} << page_bits_, page_size_);
    }
  }

 private:
  struct Page {
    u32 live = 0;
    PageArrivals arrivals;
  };
  struct ArrivalOf {
    const ItemIndex* index;
    u64 operator()(Slot slot) const { return index->arrival_of(slot); }
  };
  // The number, and its entry in a map that is a third full on average.
  static constexpr size_t kBytesPerPageNumber = 56;
  static constexpr size_t kSparePages = 256;

  size_t pages_in_use() const { return numbers_.size() - free_pages_.size(); }
  u32 place(u64 id_or_slot) const { return static_cast<u32>(id_or_slot) & (page_size_ - 1); }

  u32 open_page(u64 number) {
    if (free_pages_.empty()) {
      if (slot_count() + page_size_ >= kNoSlot) throw std::bad_alloc();
      items_.grow_to(slot_count() + page_size_);
      free_pages_.push_back(static_cast<u32>(numbers_.size()));
      numbers_.emplace_back();
      if (page_bits_ > 0) pages_.emplace_back();
      if (page_bits_ == 0) arrivals_.grow_to(numbers_.size());
    }
    const u32 index = free_pages_.back();
    free_pages_.pop_back();
    released_count_ = std::min(released_count_, free_pages_.size());
    numbers_[index] = number;
    by_number_.insert(number, index);
    ids_->next = std::max(ids_->next, (number + 1) << page_bits_);
    return index;
  }

  Slot occupy(Slot slot, u64 arrival) {
    arrival = by_age_.insert(slot, arrival, ArrivalOf{this});
    ids_->last_arrival = std::max(ids_->last_arrival, arrival);
    if (page_bits_ > 0) {
      Page& page = pages_[slot >> page_bits_];
      ++page.live;
      arrival_bytes_ += page.arrivals.set(place(slot), arrival);
    } else {
      arrivals_[slot] = arrival;
    }
    ++size_;
    return slot;
  }

  std::shared_ptr<IdCounter> ids_;
  int page_bits_;
  u32 page_size_;
  Slab<Item> items_;
  // By page. Pages of one slot have an entry in `arrivals_`, and larger ones in `pages_`.
  std::vector<u64> numbers_;
  std::vector<Page> pages_;
  Slab<u64> arrivals_;
  size_t arrival_bytes_ = 0;
  std::vector<u32> free_pages_;
  // How many of them, from the front, have been given back to the system.
  size_t released_count_ = 0;
  PageMap by_number_;
  AgeOrder by_age_;
  Slot next_slot_ = kNoSlot;
  size_t size_ = 0;
};

}  // namespace replaymesh
