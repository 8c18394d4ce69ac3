// The codec's inner loops, once for each instruction set. They see whole groups only, and only
// well-formed input: frame_codec.cpp checks it and deals with a frame's two ends.
#pragma once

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

// The same for an encoding that is being read.
struct Source {
  const std::uint8_t* bitmap;
  const std::uint8_t* masks;
  const std::uint8_t* words;
  const std::uint8_t* end;
  std::size_t group = 0;

  // Begins a group. The caller moves `words` on.
  Mask next_mask() {
    const bool changed = bitmap[group / 8] >> (group % 8) & 1;
    ++group;
    if (!changed) return 0;
    masks += sizeof(Mask);
    return load<Mask>(masks - sizeof(Mask));
  }
};

struct Kernels {
  const char* name;
  std::size_t (*count_bits)(const std::uint8_t* bytes, std::size_t size);
  void (*encode)(const std::uint8_t* frame, const std::uint8_t* reference, std::size_t groups,
                 Sink& sink);
  // Goes group by group, so `reference` may trail `frame` by a group or more.
  void (*decode)(Source& source, const std::uint8_t* reference, std::size_t groups,
                 std::uint8_t* frame);
};

extern const Kernels kPortable;

// Those that this processor can run, the portable ones first and the fastest last.
std::vector<const Kernels*> supported_kernels();

// The functions of frame_codec.hpp with the kernels named, so that tests can reach all of them.
std::size_t encode_key(const Kernels& kernels, Input frame, std::size_t row_bytes, Output out);
std::size_t encode_delta(const Kernels& kernels, Input frame, Input key_frame, Output out);
bool is_well_formed(const Kernels& kernels, Input encoded, std::size_t frame_bytes);
bool decode_key(const Kernels& kernels, Input encoded, std::size_t row_bytes, Output frame);
bool decode_delta(const Kernels& kernels, Input encoded, Input key_frame, Output frame);

}  // namespace replaymesh::codec
