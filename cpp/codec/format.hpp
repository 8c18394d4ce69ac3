// The encoded form of a frame. Logs and archives hold it, so it must never change.
//
// A frame is cut into words of 4 bytes, and those into groups of 16 words; the last word and the
// last group may be short. The encoding holds the words that differ from a reference:
//
//   bitmap  One bit for each group, lowest bit first, padded with zeros to a whole byte. It is set
//           if any word of the group differs.
//   masks   For each set bit, a little-endian uint16 with one bit for each word of the group,
//           lowest bit first. It is set if the word differs, and never for a word past the frame.
//   ends    For each set bit of the masks, one bit, lowest first, padded with zeros to a whole
//           byte. The words that differ form runs of equal value, whatever lies between them, and
//           the bit is set for the last word of a run.
//   values  For each run, its 4 bytes. A short word is padded with zeros.
//
// Nothing follows the values. The frame's size, its row size and the kind of encoding are not
// recorded: the caller knows them.
//
// A delta's reference is the key frame. A key frame's reference is the frame itself, `distance`
// bytes earlier, with zeros before its start. `distance` is the smallest multiple of the row size
// that is at least a group, so usually the row above, and a group never depends on itself.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace replaymesh::codec {

static_assert(std::endian::native == std::endian::little, "masks are read in the machine's order");

using Mask = std::uint16_t;

inline constexpr std::size_t kWordBytes = 4;
inline constexpr std::size_t kGroupWords = 16;
inline constexpr std::size_t kGroupBytes = kWordBytes * kGroupWords;

constexpr std::size_t divide_up(std::size_t value, std::size_t unit) {
  return value / unit + (value % unit != 0);
}

constexpr std::size_t group_count(std::size_t frame_bytes) {
  return divide_up(frame_bytes, kGroupBytes);
}

constexpr std::size_t bitmap_bytes(std::size_t frame_bytes) {
  return divide_up(group_count(frame_bytes), 8);
}

constexpr std::size_t key_distance(std::size_t row_bytes) {
  return row_bytes >= kGroupBytes ? row_bytes : divide_up(kGroupBytes, row_bytes) * row_bytes;
}

template <typename T>
T load(const std::uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
void store(std::uint8_t* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace replaymesh::codec
