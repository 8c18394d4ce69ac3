// SplitMix64. Unlike the standard distributions, it gives the same draws on every platform.
#pragma once

#include "store/bytes.hpp"

namespace replaymesh {

class Random {
 public:
  // Scrambled, so that neighbouring seeds give unrelated sequences.
  explicit Random(u64 seed) : state_(seed) { state_ = next(); }

  u64 next() {
    u64 bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }
  // In [0, 1).
  double uniform() { return static_cast<double>(static_cast<i64>(next() >> 11)) * 0x1p-53; }

  // In [0, count). No outcome is likelier than another by more than one part in 2^32.
  u32 below(u32 count) { return static_cast<u32>(__uint128_t{next()} * count >> 64); }

  template <class T>
  void shuffle(std::span<T> values) {
    for (size_t left = values.size(); left > 1; --left) {
      std::swap(values[left - 1], values[((next() >> 32) * left) >> 32]);
    }
  }

 private:
  u64 state_;
};

// A key that is unrelated to the key of any other pair.
inline u64 mixed(u64 seed, u64 number) { return Random(Random(seed).next() + number).next(); }

}  // namespace replaymesh
