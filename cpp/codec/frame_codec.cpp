// Checks the input, and hands a frame to the kernels as runs of whole groups. A group at either end
// that is short, or whose reference starts before the frame, goes through a padded copy.
#include "frame_codec.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>

#include "format.hpp"
#include "kernels.hpp"

namespace replaymesh::codec {
namespace {

using Group = std::array<std::uint8_t, kGroupBytes>;

const Kernels& fastest() {
  static const Kernels& kernels = *supported_kernels().back();
  return kernels;
}

// Byte `i` of a frame is compared with `bytes[i - distance]`, or with zero if there is none.
struct Reference {
  const std::uint8_t* bytes;
  std::size_t distance;

  Group padded(std::size_t offset, std::size_t size) const {
    Group group{};
    const std::size_t first = std::max(offset, distance);
    if (first < offset + size) {
      std::memcpy(&group[first - offset], bytes + (first - distance), offset + size - first);
    }
    return group;
  }
};

// Calls `run(offset, groups)` for the groups that can be used where they lie, and
// `edge(offset, size)` for each of the others, in the frame's order.
template <typename Run, typename Edge>
void walk(std::size_t frame_bytes, std::size_t distance, Run run, Edge edge) {
  const std::size_t whole_bytes = frame_bytes - frame_bytes % kGroupBytes;
  std::size_t offset = 0;
  for (; offset < std::min(distance, whole_bytes); offset += kGroupBytes) edge(offset, kGroupBytes);
  if (offset < whole_bytes) run(offset, (whole_bytes - offset) / kGroupBytes);
  if (whole_bytes < frame_bytes) edge(whole_bytes, frame_bytes - whole_bytes);
}

std::size_t encode(const Kernels& kernels, Input frame, Reference reference, Output out) {
  if (out.size() < encoded_bound(frame.size())) {
    throw std::invalid_argument("the output is smaller than encoded_bound");
  }
  if (frame.empty()) return 0;
  // The words wait behind room for every mask, and move up once the masks are counted.
  std::uint8_t* const masks = out.data() + bitmap_bytes(frame.size());
  std::uint8_t* const words = masks + group_count(frame.size()) * sizeof(Mask);
  std::fill(out.data(), masks, 0);
  Sink sink{out.data(), masks, words};
  walk(
      frame.size(), reference.distance,
      [&](std::size_t offset, std::size_t groups) {
        kernels.encode(&frame[offset], reference.bytes + (offset - reference.distance), groups,
                       sink);
      },
      [&](std::size_t offset, std::size_t size) {
        Group group{};
        std::memcpy(group.data(), &frame[offset], size);
        kernels.encode(group.data(), reference.padded(offset, size).data(), 1, sink);
      });
  const std::size_t word_bytes = sink.words - words;
  std::memmove(sink.masks, words, word_bytes);
  return sink.masks + word_bytes - out.data();
}

std::optional<Source> parse(const Kernels& kernels, Input encoded, std::size_t frame_bytes) {
  const std::size_t bitmap_size = bitmap_bytes(frame_bytes);
  if (encoded.size() < bitmap_size) return std::nullopt;
  const std::uint8_t* const bitmap = encoded.data();
  const std::uint8_t* const masks = bitmap + bitmap_size;
  const std::size_t masks_size = kernels.count_bits(bitmap, bitmap_size) * sizeof(Mask);
  if (encoded.size() - bitmap_size < masks_size) return std::nullopt;
  const std::uint8_t* const words = masks + masks_size;
  const std::size_t words_size = kernels.count_bits(masks, masks_size) * kWordBytes;
  if (encoded.size() - bitmap_size - masks_size != words_size) return std::nullopt;
  if (frame_bytes > 0) {
    const std::size_t last = group_count(frame_bytes) - 1;
    const unsigned last_bit_onward = bitmap[last / 8] >> (last % 8);
    const std::size_t last_words = divide_up(frame_bytes - last * kGroupBytes, kWordBytes);
    if (last_bit_onward > 1) return std::nullopt;
    if (last_bit_onward && load<Mask>(words - sizeof(Mask)) >> last_words) return std::nullopt;
  }
  return Source{bitmap, masks, words, words + words_size};
}

bool decode(const Kernels& kernels, Input encoded, Reference reference, Output frame) {
  std::optional<Source> source = parse(kernels, encoded, frame.size());
  if (!source) return false;
  walk(
      frame.size(), reference.distance,
      [&](std::size_t offset, std::size_t groups) {
        kernels.decode(*source, reference.bytes + (offset - reference.distance), groups,
                       &frame[offset]);
      },
      [&](std::size_t offset, std::size_t size) {
        Group group;
        kernels.decode(*source, reference.padded(offset, size).data(), 1, group.data());
        std::memcpy(&frame[offset], group.data(), size);
      });
  return true;
}

}  // namespace

std::size_t encoded_bound(std::size_t frame_bytes) {
  return bitmap_bytes(frame_bytes) + group_count(frame_bytes) * (sizeof(Mask) + kGroupBytes);
}

std::size_t encode_key(const Kernels& kernels, Input frame, std::size_t row_bytes, Output out) {
  if (row_bytes == 0) throw std::invalid_argument("a row needs at least one byte");
  return encode(kernels, frame, {frame.data(), key_distance(row_bytes)}, out);
}

std::size_t encode_delta(const Kernels& kernels, Input frame, Input key_frame, Output out) {
  if (key_frame.size() != frame.size()) {
    throw std::invalid_argument("a frame and its key frame differ in size");
  }
  return encode(kernels, frame, {key_frame.data(), 0}, out);
}

bool is_well_formed(const Kernels& kernels, Input encoded, std::size_t frame_bytes) {
  return parse(kernels, encoded, frame_bytes).has_value();
}

bool decode_key(const Kernels& kernels, Input encoded, std::size_t row_bytes, Output frame) {
  return row_bytes > 0 && decode(kernels, encoded, {frame.data(), key_distance(row_bytes)}, frame);
}

bool decode_delta(const Kernels& kernels, Input encoded, Input key_frame, Output frame) {
  return key_frame.size() == frame.size() && decode(kernels, encoded, {key_frame.data(), 0}, frame);
}

std::size_t encode_key(Input frame, std::size_t row_bytes, Output out) {
  return encode_key(fastest(), frame, row_bytes, out);
}

std::size_t encode_delta(Input frame, Input key_frame, Output out) {
  return encode_delta(fastest(), frame, key_frame, out);
}

bool is_well_formed(Input encoded, std::size_t frame_bytes) {
  return is_well_formed(fastest(), encoded, frame_bytes);
}

bool decode_key(Input encoded, std::size_t row_bytes, Output frame) {
  return decode_key(fastest(), encoded, row_bytes, frame);
}

bool decode_delta(Input encoded, Input key_frame, Output frame) {
  return decode_delta(fastest(), encoded, key_frame, frame);
}

}  // namespace replaymesh::codec
