// The codec's inner loops, once for each instruction set. They see whole groups only, and only
// well-formed input: frame_codec.cpp checks it and deals with a frame's two ends.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "format.hpp"
#include "frame_codec.hpp"

namespace replaymesh::codec {

// The place reached in each section of an encoding that is being written. The bitmap starts as
// zeros, and there is room for a mask and all the words of every group.
struct Sink {
  std::uint8_t* bitmap;
  std::uint8_t* masks;
  std::uint8_t* words;
  std::size_t group = 0;

  // Ends a group, whose words are already at `words`. Changes are too irregular to branch on.
  void finish_group(Mask mask) {
    const bool changed = mask != 0;
    bitmap[group / 8] |= static_cast<std::uint8_t>(changed << (group % 8));
    store(masks, mask);
    masks += changed * sizeof(Mask);
    words += std::popcount(mask) * kWordBytes;
    ++group;
  }
};

// The same for an encoding that is being read, with its runs expanded: `words` has every word that
// differs, and a group's worth of room after them. There is at least one such word, so 7 bytes or
// more follow the bitmap and the wide loads here stay inside the encoding.
struct Source {
  const std::uint8_t* bitmap;
  const std::uint8_t* masks;
  const std::uint8_t* words;
  std::size_t group = 0;

  // Begins a group: zero if it is unchanged. Changes are too irregular to branch on.
  Mask next_mask() {
    const unsigned changed = bitmap[group / 8] >> (group % 8) & 1;
    const Mask mask = load<Mask>(masks) & -changed;
    ++group;
    masks += changed * sizeof(Mask);
    return mask;
  }

  // Begins a group that is known to have changed.
  Mask next_changed_mask() {
    masks += sizeof(Mask);
    return load<Mask>(masks - sizeof(Mask));
  }

  // The bitmap's bits for the groups from `first`, a multiple of 64, to at most `groups`.
  std::uint64_t changed_groups(std::size_t first, std::size_t groups) const {
    const auto bits = load<std::uint64_t>(bitmap + first / 8);
    return groups - first >= 64 ? bits : bits & ((std::uint64_t{1} << (groups - first)) - 1);
  }

  // Writes the words of `mask` into a group, of any length, that holds its reference.
  void apply(unsigned mask, std::uint8_t* to, std::size_t size = kGroupBytes) {
    for (; mask != 0; mask &= mask - 1) {
      const std::size_t offset = std::countr_zero(mask) * kWordBytes;
      if (size >= kGroupBytes || offset + kWordBytes <= size) {
        std::memcpy(to + offset, words, kWordBytes);
      } else {
        std::memcpy(to + offset, words, size - offset);
      }
      words += kWordBytes;
    }
  }
};

struct Kernels {
  const char* name;
  std::size_t (*count_bits)(const std::uint8_t* bytes, std::size_t size);
  void (*find_changes)(const std::uint8_t* frame, const std::uint8_t* reference, std::size_t groups,
                       Sink& sink);
  // Writes `ends`, moves each run's value to the front of `words`, and returns how many there are.
  // The word after the last must differ from it. Works in whole groups, and may use their room.
  std::size_t (*find_runs)(std::uint8_t* words, std::size_t count, std::uint8_t* ends);
  // The reverse. `words` has room for whole groups; nothing is read beyond `ends` and `values`,
  // which follows it.
  void (*expand_runs)(const std::uint8_t* ends, Input values, std::size_t count,
                      std::uint8_t* words);
  // Decodes the next groups of a key frame to `frame`, which `distance` decoded bytes precede.
  void (*decode_rows)(Source& source, std::size_t distance, std::size_t groups,
                      std::uint8_t* frame);
  // Puts the changes into a copy of the reference, visiting only the changed groups among the first
  // `groups`. Loading from `reference` spares a wait for the copy to be stored.
  void (*patch)(Source& source, const std::uint8_t* reference, std::size_t groups,
                std::uint8_t* frame);
};

extern const Kernels kPortable;

#if defined(__x86_64__) && defined(__GNUC__)
#define REPLAYMESH_CODEC_X86
extern const Kernels kAvx2;
extern const Kernels kAvx512;
#endif

// Those that this processor can run, the portable ones first and the fastest last.
std::vector<const Kernels*> supported_kernels();

// The functions of frame_codec.hpp with the kernels named, so that tests can reach all of them.
std::size_t encode_key(const Kernels& kernels, Input frame, std::size_t row_bytes, Output out);
std::size_t encode_delta(const Kernels& kernels, Input frame, Input key_frame, Output out);
bool is_well_formed(const Kernels& kernels, Input encoded, std::size_t frame_bytes);
bool decode_key(const Kernels& kernels, Input encoded, std::size_t row_bytes, Output frame);
bool decode_delta(const Kernels& kernels, Input encoded, Input key_frame, Output frame);

}  // namespace replaymesh::codec
