// Chooses among a table's items. The same interface decides who is drawn and who is evicted.
#pragma once

#include "store/item_index.hpp"
#include "store/random.hpp"

namespace replaymesh {

enum class Selection { kPrioritized, kUniform, kFifo, kLifo, kHighest, kLowest };

inline bool is_random(Selection selection) {
  return selection == Selection::kPrioritized || selection == Selection::kUniform;
}

class Selector {
 public:
  virtual ~Selector() = default;

  // Adds an item, or takes note of its new priority and mass.
  virtual void put(Slot slot, double mass) = 0;
  // Does nothing for an item that it doesn't hold.
  virtual void erase(Slot slot) = 0;
  // Fills `slots` with independent choices. There must be a candidate.
  virtual void pick(Random& random, std::span<Slot> slots) = 0;

  // How many items could be picked.
  virtual size_t candidates() const = 0;
  // An item's chance is its weight over the total. Where picks are ordered, every weight is 1.
  virtual double weight(Slot) const { return 1; }
  virtual double total_weight() { return static_cast<double>(candidates()); }
  virtual void prefetch_entry(Slot) const {}
  virtual size_t bytes_per_slot() const = 0;
};

// A sampler must be able to leave items out. A remover holds them all, which makes `fifo` free.
std::unique_ptr<Selector> make_sampler(Selection selection, ItemIndex& index);
std::unique_ptr<Selector> make_remover(Selection selection, ItemIndex& index);

}  // namespace replaymesh
