// The arrays that an EarlyFill fills, which the batch later takes over. It all needs the GIL.
#pragma once

#include "bindings/array_pool.hpp"
#include "bindings/projection.hpp"
#include "store/early_fill.hpp"
#include "store/narrow_excerpt.hpp"

namespace replaymesh::bindings {

class EarlyArrays {
 public:
  EarlyArrays(std::shared_ptr<Projection> projection, size_t count)
      : projection_(std::move(projection)),
        fill_(*projection_->layout, projection_->numbers(), count) {}

  // Whether parts like this one are mostly values that need only be copied. Frames that must be
  // decoded are better left to several threads.
  bool suits(py::handle excerpt) const {
    const Borrowed memory(excerpt);
    if (is_narrow(memory.bytes())) return false;
    const size_t filled = Reader(memory.bytes()).one<u64>() * fill_.item_bytes();
    return 2 * filled >= memory.bytes().size() && filled <= 2 * memory.bytes().size();
  }

  // Returns what stands for the excerpt in Replies.
  py::object take(const py::object& excerpt, py::handle places) {
    const Borrowed memory(excerpt), place_memory(places);
    if (arrays_.empty()) allocate();
    std::optional<ByteBuffer> rest;
    try {
      // A usual part takes far less time than getting the GIL back may.
      const ReleaseGilFor copying(memory.bytes().size() / 32);
      rest = fill_.take(memory.bytes(), place_memory.as<u32>(), outputs_);
    } catch (const Malformed&) {
      // The batch meets it again. That is where the caller expects a batch to fail.
    }
    return rest ? to_memoryview(std::move(*rest)) : excerpt;
  }

  const EarlyFill& fill() const { return fill_; }
  std::optional<py::array> hand_over(u32 column) {
    auto node = arrays_.extract(column);
    return node ? std::optional(std::move(node.mapped())) : std::nullopt;
  }

 private:
  void allocate() {
    const Layout& layout = *projection_->layout;
    std::map<u32, py::array> arrays;
    std::vector<ColumnOutput> outputs;
    for (const auto& [column, dtype, row_shape] : projection_->columns) {
      if (std::ranges::count(fill_.columns(), column) == 0) continue;
      const auto rows = static_cast<py::ssize_t>(fill_.count() * rows_per_item(layout, column));
      py::array values = ArrayPool::make(dtype, projection_->shape_of(column, rows, row_shape));
      outputs.push_back({column, static_cast<u8*>(values.mutable_data()), nullptr});
      arrays.emplace(column, std::move(values));
    }
    arrays_ = std::move(arrays);
    outputs_ = std::move(outputs);
  }

  std::shared_ptr<Projection> projection_;
  EarlyFill fill_;
  std::map<u32, py::array> arrays_;
  std::vector<ColumnOutput> outputs_;
};

}  // namespace replaymesh::bindings
