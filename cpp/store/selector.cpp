#include "store/selector.hpp"

#include "store/sum_tree.hpp"

namespace replaymesh {

namespace {

// Places in a list or a heap count from 1.
constexpr u32 kAbsent = 0;

class RandomSelector final : public Selector {
 public:
  explicit RandomSelector(bool is_uniform) : is_uniform_(is_uniform) {}

  void put(Slot slot, double mass) override { tree_.set(slot, is_uniform_ ? 1 : mass); }
  void erase(Slot slot) override { tree_.set(slot, 0); }
  void pick(Random& random, std::span<Slot> slots) override { tree_.draw(random, slots); }
  size_t candidates() const override { return tree_.positive_count(); }
  double weight(Slot slot) const override { return tree_.mass(slot); }
  double total_weight() override { return tree_.total(); }
  void prefetch_entry(Slot slot) const override { tree_.prefetch_leaf(slot); }
  size_t bytes_per_slot() const override { return 10; }

 private:
  bool is_uniform_;
  SumTree tree_;
};

// Picks uniformly from a list with no gaps. For one pick after each change, which is how a table
// evicts, that takes a fraction of a sum tree's time.
class ListSelector final : public Selector {
 public:
  void put(Slot slot, double) override {
    places_.grow_to(size_t{slot} + 1);
    if (places_[slot] != kAbsent) return;
    list_.grow_to(size_t{size_} + 2);
    list_[places_[slot] = ++size_] = slot;
  }
  void erase(Slot slot) override {
    if (slot >= places_.size() || places_[slot] == kAbsent) return;
    const Slot last = list_[size_--];
    list_[places_[last] = places_[slot]] = last;
    places_[slot] = kAbsent;
  }
  void pick(Random& random, std::span<Slot> slots) override {
    for (Slot& slot : slots) slot = list_[1 + random.below(size_)];
  }
  size_t candidates() const override { return size_; }
  size_t bytes_per_slot() const override { return sizeof(Slot) + sizeof(u32); }

 private:
  Slab<Slot> list_;
  Slab<u32> places_;
  u32 size_ = 0;
};

// A binary heap. Between equal priorities, the older item comes first.
class OrderedSelector final : public Selector {
 public:
  OrderedSelector(Selection order, const ItemIndex& index) : order_(order), index_(index) {}

  void put(Slot slot, double) override {
    places_.grow_to(size_t{slot} + 1);
    if (places_[slot] == kAbsent) {
      heap_.grow_to(++size_ + 1);
      places_[slot] = size_;
    }
    const double priority = index_[slot].priority;
    const double rank = order_ == Selection::kLowest    ? priority
                        : order_ == Selection::kHighest ? -priority
                                                        : 0;
    const u64 arrival = index_.arrival_of(slot);
    sift(places_[slot], {rank, order_ == Selection::kLifo ? ~arrival : arrival, slot});
  }
  void erase(Slot slot) override {
    if (slot >= places_.size() || places_[slot] == kAbsent) return;
    const u32 place = std::exchange(places_[slot], kAbsent);
    const Entry last = heap_[size_--];
    if (last.slot != slot) sift(place, last);
  }
  void pick(Random&, std::span<Slot> slots) override { std::ranges::fill(slots, heap_[1].slot); }
  size_t candidates() const override { return size_; }
  size_t bytes_per_slot() const override { return sizeof(Entry) + sizeof(u32); }

 private:
  struct Entry {
    double rank;
    u64 age_rank;
    Slot slot;

    bool precedes(const Entry& other) const {
      return rank != other.rank ? rank < other.rank : age_rank < other.age_rank;
    }
  };

  void sift(size_t place, Entry entry) {
    for (; place > 1 && entry.precedes(heap_[place / 2]); place /= 2) move(place, heap_[place / 2]);
    for (size_t child = 2 * place; child <= size_; place = child, child *= 2) {
      child += child < size_ && heap_[child + 1].precedes(heap_[child]);
      if (!heap_[child].precedes(entry)) break;
      move(place, heap_[child]);
    }
    move(place, entry);
  }
  void move(size_t place, const Entry& entry) {
    heap_[place] = entry;
    places_[entry.slot] = static_cast<u32>(place);
  }

  Selection order_;
  const ItemIndex& index_;
  Slab<Entry> heap_;
  Slab<u32> places_;
  u32 size_ = 0;
};

// The index already knows which item is oldest.
class OldestSelector final : public Selector {
 public:
  explicit OldestSelector(ItemIndex& index) : index_(index) {}

  void put(Slot, double) override {}
  void erase(Slot) override {}
  void pick(Random&, std::span<Slot> slots) override { std::ranges::fill(slots, index_.oldest()); }
  size_t candidates() const override { return index_.size(); }
  size_t bytes_per_slot() const override { return 0; }

 private:
  ItemIndex& index_;
};

}  // namespace

std::unique_ptr<Selector> make_sampler(Selection selection, ItemIndex& index) {
  if (!is_random(selection)) return std::make_unique<OrderedSelector>(selection, index);
  return std::make_unique<RandomSelector>(selection == Selection::kUniform);
}

std::unique_ptr<Selector> make_remover(Selection selection, ItemIndex& index) {
  if (selection == Selection::kFifo) return std::make_unique<OldestSelector>(index);
  if (selection == Selection::kUniform) return std::make_unique<ListSelector>();
  return make_sampler(selection, index);
}

}  // namespace replaymesh
