#include "store/sum_tree.hpp"

namespace replaymesh {

namespace {

double sum_of(const double* children) {
  return ((children[0] + children[1]) + (children[2] + children[3])) +
         ((children[4] + children[5]) + (children[6] + children[7]));
}

// Picks the child that `target` falls in, and makes `target` relative to it. A binary search with
// no branches, since its outcomes cannot be predicted.
u32 descend(const double* children, double& target) {
  u32 child = 0;
  const auto pass = [&](double mass, u32 width) {
    const bool is_past = target >= mass;
    target -= std::bit_cast<double>(std::bit_cast<u64>(mass) & -u64{is_past});
    child += width * is_past;
  };
  pass((children[0] + children[1]) + (children[2] + children[3]), 4);
  pass(children[child] + children[child + 1], 2);
  pass(children[child], 1);
  // Rounding can carry the target past the last child that has any mass.
  while (children[child] == 0) [[unlikely]] {
    --child;
    target = children[child];
  }
  return child;
}

}  // namespace

void SumTree::grow_to(size_t leaf_count) {
  refresh();
  leaf_count_ = leaf_count;
  size_t level = 0;
  for (size_t count = leaf_count;; count /= kWidth, ++level) {
    if (level == levels_.size()) {
      levels_.emplace_back().grow_to(kWidth);
      if (level > 0) levels_[level][0] = total_;
    }
    levels_[level].grow_to(count);
    if (count <= kWidth) break;
  }
}

void SumTree::refresh() {
  if (stale_.empty()) return;
  for (size_t level = 1; level < levels_.size(); ++level) {
    const double* children = &levels_[level - 1][0];
    double* sums = &levels_[level][0];
    const size_t node_count = leaf_count_ >> (3 * level);
    if (node_count <= stale_.size()) {
      for (size_t node = 0; node < node_count; ++node)
        sums[node] = sum_of(children + node * kWidth);
      continue;
    }
    for (u32& node : stale_) {
      sums[node] = sum_of(children + size_t{node} * kWidth);
      node /= kWidth;
    }
  }
  stale_.clear();
  total_ = sum_of(&levels_.back()[0]);
}

void SumTree::draw(Random& random, std::span<u32> leaves) {
  refresh();
  // Many draws go down together, so that each one's next node is fetched while the others work.
  constexpr size_t kTogether = 128;
  double targets[kTogether];
  for (size_t start = 0; start < leaves.size(); start += kTogether) {
    const std::span<u32> nodes = leaves.subspan(start, std::min(kTogether, leaves.size() - start));
    for (size_t index = 0; index < nodes.size(); ++index) {
      nodes[index] = 0;
      targets[index] = random.uniform() * total_;
    }
    for (size_t level = levels_.size(); level-- > 0;) {
      const double* sums = &levels_[level][0];
      const double* below = level > 0 ? &levels_[level - 1][0] : nullptr;
      for (size_t index = 0; index < nodes.size(); ++index) {
        const u32 first = nodes[index] * kWidth;
        nodes[index] = first + descend(sums + first, targets[index]);
        if (below) prefetch(below + size_t{nodes[index]} * kWidth);
      }
    }
  }
}

}  // namespace replaymesh
