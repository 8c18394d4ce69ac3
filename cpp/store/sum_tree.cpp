#include "store/sum_tree.hpp"

#include "store/vector_width.hpp"

namespace replaymesh {

namespace {

double sum_of(const double* children) {
  return ((children[0] + children[1]) + (children[2] + children[3])) +
         ((children[4] + children[5]) + (children[6] + children[7]));
}

// Two, as every processor has vectors of that width. Wider ones are slow where they are emulated.
constexpr size_t kLanes = 2;
using Lanes = double __attribute__((vector_size(kLanes * sizeof(double)), aligned(8), may_alias));

// Takes each draw one level down: to the child that its target falls in, with the target made
// relative to that child. It is a binary search of two draws side by side, with no branches,
// since its outcomes cannot be predicted. `count` is a multiple of kLanes.
FOR_EACH_VECTOR_WIDTH void descend(const double* sums, const double* below, u32* nodes,
                                   double* targets, size_t count) {
  for (size_t start = 0; start < count; start += kLanes) {
    Lanes mass[8];
    const double* first = sums + size_t{nodes[start]} * 8;
    const double* second = sums + size_t{nodes[start + 1]} * 8;
    for (int child = 0; child < 8; ++child) mass[child] = Lanes{first[child], second[child]};
    Lanes& target = *reinterpret_cast<Lanes*>(targets + start);

    // Each step moves the half that holds the target to the front of `mass`. Rounding can carry
    // a target past the last child that has any mass, so an empty half is never entered.
    const Lanes none{};
    const Lanes four = (mass[0] + mass[1]) + (mass[2] + mass[3]);
    const auto past_four = (target >= four) & ((mass[4] + mass[5]) + (mass[6] + mass[7]) > none);
    target -= past_four ? four : none;
    for (int child = 0; child < 4; ++child) mass[child] = past_four ? mass[child + 4] : mass[child];
    const Lanes two = mass[0] + mass[1];
    const auto past_two = (target >= two) & (mass[2] + mass[3] > none);
    target -= past_two ? two : none;
    for (int child = 0; child < 2; ++child) mass[child] = past_two ? mass[child + 2] : mass[child];
    const auto past_one = (target >= mass[0]) & (mass[1] > none);
    target -= past_one ? mass[0] : none;

    const auto children = (past_four & 4) | (past_two & 2) | (past_one & 1);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      u32& node = nodes[start + lane];
      node = node * 8 + static_cast<u32>(children[lane]);
      if (below) prefetch(below + size_t{node} * 8);
    }
  }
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
  u32 nodes[kTogether];
  for (size_t start = 0; start < leaves.size(); start += kTogether) {
    const size_t count = std::min(kTogether, leaves.size() - start);
    const size_t padded = (count + kLanes - 1) / kLanes * kLanes;
    for (size_t index = 0; index < padded; ++index) {
      nodes[index] = 0;
      targets[index] = index < count ? random.uniform() * total_ : targets[0];
    }
    for (size_t level = levels_.size(); level-- > 0;) {
      const double* below = level > 0 ? &levels_[level - 1][0] : nullptr;
      descend(&levels_[level][0], below, nodes, targets, padded);
    }
    std::copy_n(nodes, count, &leaves[start]);
  }
}

}  // namespace replaymesh
