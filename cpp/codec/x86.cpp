// The kernels for AVX2 and AVX-512. Each function names its own instructions, so the file needs no
// compiler flags and one binary runs on any x86-64.
#include "kernels.hpp"

#ifdef REPLAYMESH_CODEC_X86

#include <immintrin.h>

#include <array>

#define AVX2 __attribute__((target("avx2,bmi2,popcnt")))
#define AVX512 __attribute__((target("avx512f,avx2,bmi2,popcnt")))

namespace replaymesh::codec {
namespace {

// Shuffles of 8 words, by 8 bits, one byte for each word.
struct Shuffles {
  std::array<std::uint64_t, 256> bits_below{};  // Word i takes the number of set bits below bit i.
  std::array<std::uint64_t, 256> set_bits{};    // Word i takes the position of the i-th set bit.
};

constexpr Shuffles kShuffles = [] {
  Shuffles shuffles;
  for (unsigned bits = 0; bits < 256; ++bits) {
    for (std::uint64_t i = 0, below = 0; i < 8; ++i) {
      shuffles.bits_below[bits] |= below << (8 * i);
      if (bits >> i & 1) shuffles.set_bits[bits] |= i << (8 * below++);
    }
  }
  return shuffles;
}();

AVX2 std::size_t count_bits(const std::uint8_t* bytes, std::size_t size) {
  std::size_t count = 0;
  if (size < 8) {
    for (; size > 0; ++bytes, --size) count += _mm_popcnt_u32(*bytes);
    return count;
  }
  for (; size > 8; bytes += 8, size -= 8) count += _mm_popcnt_u64(load<std::uint64_t>(bytes));
  // One overlapping load for the rest: a loop of varying length would be mispredicted.
  return count + _mm_popcnt_u64(load<std::uint64_t>(bytes + size - 8) >> (64 - 8 * size));
}

// Of the 16 words that start at `first`, those before `count`.
constexpr unsigned words_before(std::size_t count, std::size_t first) {
  return (1u << std::min(count - first, kGroupWords)) - 1;
}

// How many of the values can be loaded at once, up to a group's.
constexpr unsigned within_reach(Input values) {
  return static_cast<unsigned>(std::min(values.size(), kGroupBytes) / kWordBytes);
}

namespace avx2 {

constexpr std::size_t kHalfBytes = kGroupBytes / 2;

AVX2 __m256i load_half(const std::uint8_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

AVX2 void store_half(std::uint8_t* to, __m256i words) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), words);
}

AVX2 __m256i shuffle(__m256i words, std::uint64_t order) {
  return _mm256_permutevar8x32_epi32(words, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(order)));
}

AVX2 unsigned differing(__m256i a, __m256i b) {
  return 255 ^ _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(a, b)));
}

// Packs at `to` those of a group's words that are `allowed` and differ from `other`.
AVX2 inline Mask pack_differing(const std::uint8_t* group, const std::uint8_t* other,
                                unsigned allowed, std::uint8_t* to) {
  const __m256i low = load_half(group);
  const __m256i high = load_half(group + kHalfBytes);
  const unsigned mask = allowed & (differing(low, load_half(other)) |
                                   differing(high, load_half(other + kHalfBytes)) << 8);
  store_half(to, shuffle(low, kShuffles.set_bits[mask & 255]));
  store_half(to + _mm_popcnt_u32(mask & 255) * kWordBytes,
             shuffle(high, kShuffles.set_bits[mask >> 8]));
  return static_cast<Mask>(mask);
}

AVX2 void find_changes(const std::uint8_t* frame, const std::uint8_t* reference, std::size_t groups,
                       Sink& sink) {
  Sink at = sink;
  for (; groups > 0; --groups, frame += kGroupBytes, reference += kGroupBytes) {
    at.finish_group(pack_differing(frame, reference, 0xFFFF, at.words));
  }
  sink = at;
}

AVX2 std::size_t find_runs(std::uint8_t* words, std::size_t count, std::uint8_t* ends) {
  std::size_t runs = 0;
  for (std::size_t i = 0; i < count; i += kGroupWords) {
    const std::uint8_t* const group = words + i * kWordBytes;
    const Mask last = pack_differing(group, group + kWordBytes, words_before(count, i),
                                     words + runs * kWordBytes);
    store(ends + i / 8, last);
    runs += _mm_popcnt_u32(last);
  }
  return runs;
}

AVX2 void expand_runs(const std::uint8_t* ends, Input values, std::size_t count,
                      std::uint8_t* words) {
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  for (std::size_t i = 0; i < count; i += 8, ++ends) {
    const __m256i reach = _mm256_cmpgt_epi32(_mm256_set1_epi32(within_reach(values)), lanes);
    const __m256i next = _mm256_maskload_epi32(reinterpret_cast<const int*>(values.data()), reach);
    store_half(words + i * kWordBytes, shuffle(next, kShuffles.bits_below[*ends]));
    values = values.subspan(_mm_popcnt_u32(*ends) * kWordBytes);
  }
}

// Replaces the words of `mask` with the source's next ones.
AVX2 inline __m256i patch_half(Source& at, unsigned mask, __m256i words) {
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  const __m256i changes = shuffle(load_half(at.words), kShuffles.bits_below[mask]);
  at.words += _mm_popcnt_u32(mask) * kWordBytes;
  const __m256i in_sign_bits =
      _mm256_sllv_epi32(_mm256_set1_epi32(mask), _mm256_sub_epi32(_mm256_set1_epi32(31), lanes));
  return _mm256_castps_si256(_mm256_blendv_ps(
      _mm256_castsi256_ps(words), _mm256_castsi256_ps(changes), _mm256_castsi256_ps(in_sign_bits)));
}

AVX2 inline void patch_group(Source& at, unsigned mask, const std::uint8_t* reference,
                             std::uint8_t* to) {
  store_half(to, patch_half(at, mask & 255, load_half(reference)));
  store_half(to + kHalfBytes, patch_half(at, mask >> 8, load_half(reference + kHalfBytes)));
}

AVX2 void decode_rows(Source& source, std::size_t distance, std::size_t groups,
                      std::uint8_t* frame) {
  Source at = source;
  for (; groups > 0; --groups, frame += kGroupBytes) {
    if (const Mask mask = at.next_mask()) {
      patch_group(at, mask, frame - distance, frame);
    } else {
      std::memcpy(frame, frame - distance, kGroupBytes);
    }
  }
  source = at;
}

AVX2 void patch(Source& source, const std::uint8_t* reference, std::size_t groups,
                std::uint8_t* frame) {
  Source at = source;
  for (std::size_t first = 0; first < groups; first += 64) {
    for (auto changed = at.changed_groups(first, groups); changed != 0; changed &= changed - 1) {
      const std::size_t offset = (first + std::countr_zero(changed)) * kGroupBytes;
      patch_group(at, at.next_changed_mask(), reference + offset, frame + offset);
    }
  }
  at.group = groups;
  source = at;
}

}  // namespace avx2

namespace avx512 {

// Compresses in a register: straight to memory, the instruction is very slow on some processors.
AVX512 inline Mask pack_differing(const std::uint8_t* group, const std::uint8_t* other,
                                  unsigned allowed, std::uint8_t* to) {
  const __m512i words = _mm512_loadu_si512(group);
  const Mask mask = _mm512_mask_cmpneq_epi32_mask(allowed, words, _mm512_loadu_si512(other));
  _mm512_storeu_si512(to, _mm512_mask_compress_epi32(words, mask, words));
  return mask;
}

AVX512 void find_changes(const std::uint8_t* frame, const std::uint8_t* reference,
                         std::size_t groups, Sink& sink) {
  Sink at = sink;
  for (; groups > 0; --groups, frame += kGroupBytes, reference += kGroupBytes) {
    at.finish_group(pack_differing(frame, reference, 0xFFFF, at.words));
  }
  sink = at;
}

AVX512 std::size_t find_runs(std::uint8_t* words, std::size_t count, std::uint8_t* ends) {
  std::size_t runs = 0;
  for (std::size_t i = 0; i < count; i += kGroupWords) {
    const std::uint8_t* const group = words + i * kWordBytes;
    const Mask last = pack_differing(group, group + kWordBytes, words_before(count, i),
                                     words + runs * kWordBytes);
    store(ends + i / 8, last);
    runs += _mm_popcnt_u32(last);
  }
  return runs;
}

AVX512 void expand_runs(const std::uint8_t* ends, Input values, std::size_t count,
                        std::uint8_t* words) {
  for (std::size_t i = 0; i < count; i += kGroupWords) {
    const __m512i next = _mm512_maskz_loadu_epi32((1u << within_reach(values)) - 1, values.data());
    const unsigned last = load<Mask>(ends + i / 8) & words_before(count, i);
    const std::uint64_t low_runs = _mm_popcnt_u32(last & 255) * 0x0101010101010101ull;
    const __m128i run_of_word = _mm_set_epi64x(kShuffles.bits_below[last >> 8] + low_runs,
                                               kShuffles.bits_below[last & 255]);
    // The masked forms, because GCC 12 warns about the unmasked ones' own definitions.
    const __m512i order = _mm512_maskz_cvtepu8_epi32(0xFFFF, run_of_word);
    _mm512_storeu_si512(words + i * kWordBytes,
                        _mm512_maskz_permutexvar_epi32(0xFFFF, order, next));
    values = values.subspan(_mm_popcnt_u32(last) * kWordBytes);
  }
}

// Replaces the words of `mask` with the source's next ones.
AVX512 inline __m512i patch_group(Source& at, Mask mask, __m512i words) {
  const __m512i changes = _mm512_loadu_si512(at.words);
  at.words += _mm_popcnt_u32(mask) * kWordBytes;
  return _mm512_mask_expand_epi32(words, mask, changes);
}

AVX512 void decode_rows(Source& source, std::size_t distance, std::size_t groups,
                        std::uint8_t* frame) {
  Source at = source;
  // A load across two recent stores waits for both, so a near row is kept in two registers instead.
  if (distance <= 2 * kGroupBytes && distance % kWordBytes == 0) {
    const int skipped = static_cast<int>(2 * kGroupWords - distance / kWordBytes);
    const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    const __m512i above = _mm512_add_epi32(lanes, _mm512_set1_epi32(skipped));
    __m512i older =
        _mm512_maskz_expand_epi32(0xFFFF << skipped, _mm512_loadu_si512(frame - distance));
    __m512i newer = _mm512_loadu_si512(frame - kGroupBytes);
    for (; groups > 0; --groups, frame += kGroupBytes) {
      const __m512i reference = _mm512_permutex2var_epi32(older, above, newer);
      older = newer;
      newer = patch_group(at, at.next_mask(), reference);
      _mm512_storeu_si512(frame, newer);
    }
  }
  for (; groups > 0; --groups, frame += kGroupBytes) {
    _mm512_storeu_si512(frame,
                        patch_group(at, at.next_mask(), _mm512_loadu_si512(frame - distance)));
  }
  source = at;
}

AVX512 void patch(Source& source, const std::uint8_t* reference, std::size_t groups,
                  std::uint8_t* frame) {
  Source at = source;
  for (std::size_t first = 0; first < groups; first += 64) {
    for (auto changed = at.changed_groups(first, groups); changed != 0; changed &= changed - 1) {
      const std::size_t offset = (first + std::countr_zero(changed)) * kGroupBytes;
      const __m512i words = _mm512_loadu_si512(reference + offset);
      _mm512_storeu_si512(frame + offset, patch_group(at, at.next_changed_mask(), words));
    }
  }
  at.group = groups;
  source = at;
}

}  // namespace avx512
}  // namespace

const Kernels kAvx2{"avx2",          count_bits,        avx2::find_changes,
                    avx2::find_runs, avx2::expand_runs, avx2::decode_rows,
                    avx2::patch};
const Kernels kAvx512{"avx512",          count_bits,          avx512::find_changes,
                      avx512::find_runs, avx512::expand_runs, avx512::decode_rows,
                      avx512::patch};

}  // namespace replaymesh::codec

#endif
