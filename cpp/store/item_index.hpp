// Where a table's items are, by id and in order of age.
//
// Items live in slots, which are handed out in pages of consecutive ids. So an item stores neither
// its id nor its place in any order, and finding one costs a look-up among pages, not among items.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "store/page_map.hpp"
#include "store/slab.hpp"

namespace replaymesh {

using Slot = u32;
inline constexpr Slot kNoSlot = UINT32_MAX;

// An id's top byte but one bit is its shard's ordinal; the rest is a counter.
inline constexpr int kIdCounterBits = 55;

// The next unused id. A shard's tables share one, so that no id means an item in two of them.
struct IdCounter {
  u64 next = 0;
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
  ItemIndex(std::shared_ptr<IdCounter> ids, int page_bits)
      : ids_(std::move(ids)), page_bits_(page_bits), page_size_(1u << page_bits) {}

  // Both return an empty slot, which the caller must fill with a block at once.
  Slot add() {
    if (next_slot_ == kNoSlot) {
      next_slot_ = open_page((ids_->next + page_size_ - 1) >> page_bits_) << page_bits_;
    }
    const Slot slot = next_slot_++;
    if (place(next_slot_) == 0) next_slot_ = kNoSlot;
    return occupy(slot);
  }
  Slot add_with_id(u64 id) {
    next_slot_ = kNoSlot;
    u32 page = by_number_.find(id >> page_bits_);
    if (page == PageMap::kAbsent) page = open_page(id >> page_bits_);
    return occupy(page << page_bits_ | place(id));
  }

  // Whether this shard can have given out the id. Any other would lead its counter astray.
  bool is_own(u64 id) const {
    const u64 shard = ids_->next >> kIdCounterBits;
    return id >> kIdCounterBits == shard && (id + page_size_) >> kIdCounterBits == shard;
  }

  void erase(Slot slot) {
    items_[slot] = {};
    --size_;
    const u32 index = slot >> page_bits_;
    Page& page = pages_[index];
    if (--page.live > 0) return;
    by_number_.erase(page.number);
    in_order_.erase(page.number);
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
  u64 id_of(Slot slot) const {
    return pages_[slot >> page_bits_].number << page_bits_ | place(slot);
  }
  bool is_live(Slot slot) const { return slot != kNoSlot && items_[slot].block != 0; }
  Item& operator[](Slot slot) { return items_[slot]; }
  const Item& operator[](Slot slot) const { return items_[slot]; }

  // The index must not be empty.
  Slot oldest() {
    const u32 index = in_order_.begin()->second;
    u32& first = pages_[index].empty_below;
    while (!is_live(index << page_bits_ | first)) ++first;
    return index << page_bits_ | first;
  }

  // Calls visit(slot) for the items with ids in [begin, end), oldest first, while it returns true.
  template <class Visit>
  void for_each_in_order(u64 begin, u64 end, Visit visit) const {
    for (auto page = in_order_.lower_bound(begin >> page_bits_); page != in_order_.end(); ++page) {
      for (u32 offset = 0; offset < page_size_; ++offset) {
        const u64 id = page->first << page_bits_ | offset;
        const Slot slot = page->second << page_bits_ | offset;
        if (id >= end || (id >= begin && is_live(slot) && !visit(slot))) return;
      }
    }
  }

  // Above every id so far, and at most that of the next item.
  u64 next_id() const { return next_slot_ == kNoSlot ? ids_->next : id_of(next_slot_); }
  size_t size() const { return size_; }
  size_t slot_count() const { return pages_.size() << page_bits_; }
  // Free pages do not count: a table that must shrink could otherwise never get small enough.
  size_t slots_in_use() const { return in_order_.size() << page_bits_; }
  size_t bytes() const { return slots_in_use() * sizeof(Item) + in_order_.size() * kBytesPerPage; }

  void release_free_pages() {
    // The last few are about to be used again.
    for (; released_count_ + kSparePages < free_pages_.size(); ++released_count_) {
      items_.release(size_t{free_pages_[released_count_]} << page_bits_, page_size_);
    }
  }

 private:
  struct Page {
    u64 number;
    u32 live;
    u32 empty_below;
  };
  // The page and its entries in the two maps.
  static constexpr size_t kBytesPerPage = 144;
  static constexpr size_t kSparePages = 256;

  u32 place(u64 id_or_slot) const { return static_cast<u32>(id_or_slot) & (page_size_ - 1); }

  u32 open_page(u64 number) {
    if (free_pages_.empty()) {
      if (slot_count() + page_size_ >= kNoSlot) throw std::bad_alloc();
      items_.grow_to(slot_count() + page_size_);
      free_pages_.push_back(static_cast<u32>(pages_.size()));
      pages_.emplace_back();
    }
    const u32 index = free_pages_.back();
    free_pages_.pop_back();
    released_count_ = std::min(released_count_, free_pages_.size());
    pages_[index] = {number, 0, 0};
    by_number_.insert(number, index);
    in_order_.emplace_hint(in_order_.end(), number, index);
    ids_->next = std::max(ids_->next, (number + 1) << page_bits_);
    return index;
  }

  Slot occupy(Slot slot) {
    Page& page = pages_[slot >> page_bits_];
    ++page.live;
    page.empty_below = std::min(page.empty_below, place(slot));
    ++size_;
    return slot;
  }

  std::shared_ptr<IdCounter> ids_;
  int page_bits_;
  u32 page_size_;
  Slab<Item> items_;
  std::vector<Page> pages_;
  std::vector<u32> free_pages_;
  // How many of them, from the front, have been given back to the system.
  size_t released_count_ = 0;
  PageMap by_number_;
  std::map<u64, u32> in_order_;
  Slot next_slot_ = kNoSlot;
  size_t size_ = 0;
};

}  // namespace replaymesh
