// Makes the arrays of batches. Touching fresh pages costs more than filling them, so the memory of
// a large array is used again once Python has let go of it. Everything here needs the GIL.
#pragma once

#include <deque>

#include "bindings/python.hpp"
#include "store/slab.hpp"

namespace replaymesh::bindings {

class ArrayPool {
 public:
  static py::array make(const py::dtype& dtype, const std::vector<py::ssize_t>& shape) {
    size_t bytes = dtype.itemsize();
    for (py::ssize_t length : shape) bytes *= length;
    if (bytes < kMinBytes) return py::array(dtype, shape);
    auto* memory = new Slab<u8>(instance().take(bytes));
    const py::capsule owner(memory, [](void* pointer) {
      const std::unique_ptr<Slab<u8>> returned(static_cast<Slab<u8>*>(pointer));
      instance().put(std::move(*returned));
    });
    return py::array(dtype, shape, &(*memory)[0], owner);
  }

  static void release_idle() {
    instance().idle_.clear();
    instance().idle_bytes_ = 0;
  }

 private:
  static constexpr size_t kMinBytes = 128 << 10;
  // The pool keeps this much, or this many arrays if they are larger: two batches of two cameras
  // with their `next_` frames, as prefetching may free one batch more than it has yet begun.
  static constexpr size_t kMaxIdleBytes = 128 << 20;
  static constexpr size_t kMinIdleArrays = 8;

  // Never destroyed: arrays may outlive the module.
  static ArrayPool& instance() {
    static auto* pool = new ArrayPool;
    return *pool;
  }

  Slab<u8> take(size_t bytes) {
    Slab<u8> memory;
    // Newest first: it is the likeliest to be in the cache.
    const auto found = std::ranges::find_if(idle_, [&](const Slab<u8>& idle) {
      return idle.size() >= bytes && idle.size() <= 2 * bytes;
    });
    if (found == idle_.end()) {
      memory.grow_to(bytes);
      return memory;
    }
    memory = std::move(*found);
    idle_.erase(found);
    idle_bytes_ -= memory.size();
    return memory;
  }

  void put(Slab<u8> memory) {
    idle_bytes_ += memory.size();
    idle_.push_front(std::move(memory));
    for (; idle_bytes_ > kMaxIdleBytes && idle_.size() > kMinIdleArrays; idle_.pop_back()) {
      idle_bytes_ -= idle_.back().size();
    }
  }

  std::deque<Slab<u8>> idle_;
  size_t idle_bytes_ = 0;
};

}  // namespace replaymesh::bindings
