// A large array that is read at random: page-aligned, zeroed, on huge pages where the system has
// them, and grown without a second copy. Memory is resident only once it is written.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "store/bytes.hpp"

namespace replaymesh {

inline constexpr size_t kHugePageBytes = 2 << 20;

template <class T>
class Slab {
 public:
  Slab() = default;
  Slab(Slab&& other) noexcept { *this = std::move(other); }
  Slab& operator=(Slab&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Slab() {
    if (data_) munmap(data_, bytes_);
  }

  size_t size() const { return bytes_ / sizeof(T); }
  T& operator[](size_t index) { return data_[index]; }
  const T& operator[](size_t index) const { return data_[index]; }

  void grow_to(size_t count) {
    if (count <= size()) return;
    size_t bytes = std::max(count * sizeof(T), 2 * bytes_);
    const size_t unit = bytes > kHugePageBytes ? kHugePageBytes : 4096;
    bytes = (bytes + unit - 1) / unit * unit;
    void* grown = remap(bytes);
    if (grown == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<T*>(grown);
    bytes_ = bytes;
#ifdef MADV_HUGEPAGE
    if (unit == kHugePageBytes) madvise(data_, bytes_, MADV_HUGEPAGE);
#endif
  }

  // Gives the system back the pages within these entries, which must be all zeros.
  void release(size_t first, size_t count) {
    static const auto page_bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    const size_t begin = (first * sizeof(T) + page_bytes - 1) / page_bytes * page_bytes;
    const size_t end = (first + count) * sizeof(T) / page_bytes * page_bytes;
    if (begin < end) madvise(reinterpret_cast<u8*>(data_) + begin, end - begin, MADV_DONTNEED);
  }

 private:
  void* remap(size_t bytes) {
#ifdef MREMAP_MAYMOVE
    if (data_) return mremap(data_, bytes_, bytes, MREMAP_MAYMOVE);
#endif
    void* fresh = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (fresh != MAP_FAILED && data_) {
      std::memcpy(fresh, data_, bytes_);
      munmap(data_, bytes_);
    }
    return fresh;
  }

  T* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace replaymesh
