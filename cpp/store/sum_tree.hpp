// Draws leaves in proportion to their masses. A node's eight children fill one cache line, and a
// sum is always recomputed from its children, so rounding errors cannot build up.
#pragma once

#include <vector>

#include "store/random.hpp"
#include "store/slab.hpp"

namespace replaymesh {

class SumTree {
 public:
  SumTree() { grow_to(kWidth); }

  // The sums above it are brought up to date when they are next needed, together with others.
  void set(u32 leaf, double mass) {
    if (leaf >= leaf_count_) grow_to(std::bit_ceil(size_t{leaf} + 1));
    double& old = levels_[0][leaf];
    positive_count_ += size_t{mass > 0} - size_t{old > 0};
    old = mass;
    if (!ends_with(stale_, leaf / kWidth)) stale_.push_back(leaf / kWidth);
    if (stale_.size() >= kMaxStale) refresh();
  }
  double mass(u32 leaf) const { return leaf < leaf_count_ ? levels_[0][leaf] : 0; }
  void prefetch_leaf(u32 leaf) const {
    if (leaf < leaf_count_) prefetch(&levels_[0][leaf]);
  }
  size_t positive_count() const { return positive_count_; }
  double total() {
    refresh();
    return total_;
  }

  // Independent draws. The total must be positive.
  void draw(Random& random, std::span<u32> leaves);

 private:
  static constexpr u32 kWidth = 8;
  static constexpr size_t kMaxStale = 4096;

  // Whether it is one of the last two: a full table takes items at one place, and evicts at
  // another.
  static bool ends_with(std::span<const u32> nodes, u32 node) {
    const size_t count = nodes.size();
    return (count > 0 && nodes[count - 1] == node) || (count > 1 && nodes[count - 2] == node);
  }
  void grow_to(size_t leaf_count);
  void refresh();

  // From the leaves up. The last level has one node's children.
  std::vector<Slab<double>> levels_;
  size_t leaf_count_ = 0;
  size_t positive_count_ = 0;
  double total_ = 0;
  // Nodes of level 1 whose children have changed.
  std::vector<u32> stale_;
};

}  // namespace replaymesh
