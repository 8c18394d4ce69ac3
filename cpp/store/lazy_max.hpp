// The highest of many values that change often and are asked about seldom. The tree holds upper
// bounds: raising a value raises them, lowering one costs nothing, and a query tightens only the
// bounds that are in its way.
#pragma once

#include <cmath>
#include <vector>

#include "store/bytes.hpp"

namespace replaymesh {

class LazyMax {
 public:
  static constexpr double kNone = -INFINITY;

  void raise(size_t index, double value) {
    index /= kWidth;
    if (index >= levels_[0].size()) grow_to(index + 1);
    for (std::vector<double>& bounds : levels_) {
      if (bounds[index] >= value) return;
      bounds[index] = value;
      index /= kWidth;
    }
  }

  void prefetch_bound(size_t index) const {
    if (index / kWidth < levels_[0].size()) prefetch(&levels_[0][index / kWidth]);
  }

  // value_at(index) gives the present value, or kNone, for any index.
  template <class ValueAt>
  double highest(ValueAt value_at) {
    while (top() != kNone && value_at(witness_) != top()) {
      size_t node = 0;
      for (size_t level = levels_.size() - 1; level-- > 0;) node = highest_child(level, node);
      double exact = kNone;
      for (size_t index = node * kWidth; index < (node + 1) * kWidth; ++index) {
        if (value_at(index) > exact) exact = value_at(witness_ = index);
      }
      levels_[0][node] = exact;
      for (size_t level = 1; level < levels_.size(); ++level) {
        node /= kWidth;
        levels_[level][node] = levels_[level - 1][highest_child(level - 1, node)];
      }
    }
    return top();
  }

 private:
  static constexpr size_t kWidth = 64;

  double top() const { return levels_.back()[0]; }

  size_t highest_child(size_t level, size_t parent) const {
    const std::vector<double>& bounds = levels_[level];
    const auto end = bounds.begin() + std::min(bounds.size(), (parent + 1) * kWidth);
    return std::max_element(bounds.begin() + parent * kWidth, end) - bounds.begin();
  }

  void grow_to(size_t count) {
    const double old_top = top();
    for (size_t level = 0;; ++level, count = (count + kWidth - 1) / kWidth) {
      if (level == levels_.size()) levels_.push_back({old_top});
      levels_[level].resize(count, kNone);
      if (count == 1) return;
    }
  }

  std::vector<std::vector<double>> levels_{{kNone}};
  // Where the highest value was last found.
  size_t witness_ = 0;
};

}  // namespace replaymesh
