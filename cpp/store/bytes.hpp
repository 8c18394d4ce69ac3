// Raw memory: reading it without trusting its alignment or length, and growing it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <span>
#include <utility>
#include <vector>

#include "store/errors.hpp"

namespace replaymesh {

static_assert(std::endian::native == std::endian::little, "all formats are little-endian");

using u8 = std::uint8_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i64 = std::int64_t;
using std::size_t;
using Bytes = std::span<const u8>;

template <class T>
T load(const u8* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(u8* to, const T& value) {
  std::memcpy(to, &value, sizeof value);
}

// memcpy, but defined for the null pointer of an empty array.
inline void copy_bytes(u8* to, const u8* from, size_t count) {
  if (count) std::memcpy(to, from, count);
}

inline bool same_bytes(Bytes left, Bytes right) {
  return left.size() == right.size() && (left.empty() || left.data() == right.data() ||
                                         std::memcmp(left.data(), right.data(), left.size()) == 0);
}

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const u8*>(values.data()), values.size() * sizeof(T)};
}

// For a few dozen bytes, a call to memcpy costs more than the copy. The ends may be copied twice.
inline void copy_few_bytes(u8* to, const u8* from, size_t count) {
  constexpr size_t kPiece = 16, kMaxBytes = 128;
  if (count > kMaxBytes) {
    std::memcpy(to, from, count);
  } else if (count >= kPiece) {
    for (size_t at = 0; at + kPiece < count; at += kPiece) {
      std::memcpy(to + at, from + at, kPiece);
      asm("");  // or the compiler turns the loop back into that call
    }
    std::memcpy(to + count - kPiece, from + count - kPiece, kPiece);
  } else if (count >= 8) {
    std::memcpy(to, from, 8);
    std::memcpy(to + count - 8, from + count - 8, 8);
  } else if (count >= 4) {
    std::memcpy(to, from, 4);
    std::memcpy(to + count - 4, from + count - 4, 4);
  } else {
    copy_bytes(to, from, count);
  }
}

inline void prefetch(const void* address) { __builtin_prefetch(address); }

inline constexpr size_t kLineBytes = 64;
// The processor follows a longer stretch by itself.
inline constexpr size_t kMaxFetchedBytes = 512;

inline void prefetch_bytes(const u8* from, size_t count) {
  count = std::min(count, kMaxFetchedBytes);
  for (size_t offset = 0; offset < count; offset += kLineBytes) prefetch(from + offset);
  prefetch(from + count - 1);
}

// Brings bytes into the cache by reading them. A loop that does nothing else has as many misses
// under way as the processor allows, whereas it would drop prefetches that came this fast.
inline void touch(const void* address) {
  static_cast<void>(static_cast<const volatile u8*>(address)[0]);
}

inline void touch_bytes(const u8* from, size_t count) {
  count = std::min(count, kMaxFetchedBytes);
  for (size_t offset = 0; offset < count; offset += kLineBytes) touch(from + offset);
  touch(from + count - 1);
}

// An array of T inside a message, at any alignment.
template <class T>
class Packed {
 public:
  Packed() = default;
  explicit Packed(Bytes bytes) : bytes_(bytes) {
    require_format(bytes.size() % sizeof(T) == 0, "an array ends in the middle of an entry");
  }
  size_t size() const { return bytes_.size() / sizeof(T); }
  T operator[](size_t index) const { return load<T>(bytes_.data() + index * sizeof(T)); }
  std::vector<T> unpacked() const {
    std::vector<T> values(size());
    copy_bytes(reinterpret_cast<u8*>(values.data()), bytes_.data(), bytes_.size());
    return values;
  }

 private:
  Bytes bytes_;
};

// Takes pieces off the front of a message. A length is checked before anything is sized by it.
class Reader {
 public:
  explicit Reader(Bytes bytes) : rest_(bytes) {}

  Bytes take(u64 count, size_t bytes_each) {
    require_format(count <= rest_.size() / bytes_each, "a message is shorter than it claims");
    Bytes taken = rest_.first(count * bytes_each);
    rest_ = rest_.subspan(taken.size());
    return taken;
  }
  template <class T>
  T one() {
    return load<T>(take(1, sizeof(T)).data());
  }
  template <class T>
  Packed<T> many(u64 count) {
    return Packed<T>(take(count, sizeof(T)));
  }
  Bytes rest() const { return rest_; }

 private:
  Bytes rest_;
};

// Unlike std::vector, it grows without zeroing and resizes in place where the allocator can.
class ByteBuffer {
 public:
  ByteBuffer() = default;
  ByteBuffer(ByteBuffer&& other) noexcept { *this = std::move(other); }
  ByteBuffer& operator=(ByteBuffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
    return *this;
  }
  ~ByteBuffer() { std::free(data_); }

  u8* data() { return data_; }
  const u8* data() const { return data_; }
  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }
  Bytes bytes() const { return {data_, size_}; }

  // Adds `count` uninitialised bytes and returns the first. Earlier pointers become invalid.
  u8* extend(size_t count) {
    make_room(count);
    size_ += count;
    return data_ + size_ - count;
  }
  void make_room(size_t count) {
    if (size_ + count > capacity_) set_capacity(std::max(size_ + count, capacity_ + capacity_ / 2));
  }
  void append(Bytes bytes) { copy_bytes(extend(bytes.size()), bytes.data(), bytes.size()); }
  template <class T>
  void append_value(const T& value) {
    store(extend(sizeof value), value);
  }
  void truncate(size_t size) { size_ = size; }
  void drop_front(size_t count) {
    if (count) std::memmove(data_, data_ + count, size_ -= count);
  }
  void reserve(size_t capacity) {
    if (capacity > capacity_) set_capacity(capacity);
  }
  // After `done` of `count` like additions since the size was `start`: makes room for the rest at
  // once if it is running out, since growing by steps copies everything twice more.
  void expect(size_t start, size_t done, size_t count, size_t max_bytes) {
    constexpr size_t kMostBytes = 64 << 20;
    const size_t each = (size_ - start) / done;
    if (done == count || size_ + 2 * each <= capacity_) return;
    reserve(std::min({size_ + (each + each / 4) * (count - done), max_bytes, kMostBytes}));
  }
  void release_spare(size_t kept_bytes = 0) {
    if (capacity_ > size_ + kept_bytes) set_capacity(std::max<size_t>(size_ + kept_bytes, 1));
  }

 private:
  void set_capacity(size_t capacity) {
    void* moved = std::realloc(data_, capacity);
    if (!moved) throw std::bad_alloc();
    data_ = static_cast<u8*>(moved);
    capacity_ = capacity;
  }

  u8* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace replaymesh
