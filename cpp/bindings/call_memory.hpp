// Memory that lasts for one call, on the stack as far as that goes. It is std::pmr's monotonic
// resource, which macOS has only from release 14 on.
#pragma once

#include <cstddef>
#include <vector>

namespace replaymesh::bindings {

class CallMemory {
 public:
  CallMemory() {}  // not defaulted, so that `few_` is never zeroed
  CallMemory(const CallMemory&) = delete;

  template <class T>
  T* take(std::size_t count) {
    static_assert(alignof(T) == kAlignment);
    const std::size_t bytes = count * sizeof(T);
    if (bytes > sizeof few_ - used_) {
      return reinterpret_cast<T*>(many_.emplace_back(bytes).data());
    }
    used_ += bytes;
    return reinterpret_cast<T*>(few_ + used_ - bytes);
  }

 private:
  static constexpr std::size_t kAlignment = 8;

  // Enough for a step of 40 fields, which spares each step three allocations.
  alignas(kAlignment) std::byte few_[2048];
  std::size_t used_ = 0;
  std::vector<std::vector<std::byte>> many_;
};

template <class T>
struct CallAllocator {
  using value_type = T;

  CallAllocator(CallMemory& from) : memory(&from) {}
  template <class Other>
  CallAllocator(const CallAllocator<Other>& other) : memory(other.memory) {}

  T* allocate(std::size_t count) { return memory->take<T>(count); }
  void deallocate(T*, std::size_t) {}
  bool operator==(const CallAllocator&) const = default;

  CallMemory* memory;
};

template <class T>
using CallVector = std::vector<T, CallAllocator<T>>;

}  // namespace replaymesh::bindings
