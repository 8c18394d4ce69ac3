// Copies to memory past the caches. For a batch much larger than they are this is twice as fast as
// memcpy, which first reads every line that it is about to overwrite.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace replaymesh::codec {

// Call finish_streaming() after the last copy, before another thread reads any of them.
inline void stream_copy(std::uint8_t* to, const std::uint8_t* from, std::size_t size) {
  std::size_t done = 0;
#ifdef __SSE2__
  constexpr std::size_t kUnit = sizeof(__m128i);
  done = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % kUnit);
  std::copy_n(from, done, to);
#pragma GCC unroll 4
  for (; done + kUnit <= size; done += kUnit) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
#endif
  std::copy_n(from + done, size - done, to + done);
}

inline void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace replaymesh::codec
