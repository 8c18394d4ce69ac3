// Checks the input, and hands a frame to the kernels as runs of whole groups. A group at either end
// that is short, or whose reference starts before the frame, is dealt with here.
#include "frame_codec.hpp"

#include <algorithm>
#include <array>
#include <memory>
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
  // Each section starts behind the most room that the last could need, and moves up at the end.
  const std::size_t bit_per_word_bytes = group_count(frame.size()) * sizeof(Mask);
  std::uint8_t* const masks = out.data() + bitmap_bytes(frame.size());
  std::uint8_t* const ends = masks + bit_per_word_bytes;
  std::uint8_t* const words = ends + bit_per_word_bytes;
  std::fill(out.data(), masks, 0);
  Sink sink{out.data(), masks, words};
  walk(
      frame.size(), reference.distance,
      [&](std::size_t offset, std::size_t groups) {
        kernels.find_changes(&frame[offset], reference.bytes + (offset - reference.distance),
                             groups, sink);
      },
      [&](std::size_t offset, std::size_t size) {
        Group group{};
        std::memcpy(group.data(), &frame[offset], size);
        kernels.find_changes(group.data(), reference.padded(offset, size).data(), 1, sink);
      });
  const std::size_t count = (sink.words - words) / kWordBytes;
  if (count == 0) return masks - out.data();
  store(sink.words, ~load<std::uint32_t>(sink.words - kWordBytes));  // Ends the last run.
  const std::size_t values_size = kernels.find_runs(words, count, ends) * kWordBytes;
  std::uint8_t* const values = sink.masks + divide_up(count, 8);
  std::memmove(sink.masks, ends, divide_up(count, 8));
  std::memmove(values, words, values_size);
  return values + values_size - out.data();
}

// Of a bitmap's last byte: its last bit, with the padding above it.
unsigned last_bit_and_padding(const std::uint8_t* bitmap, std::size_t bits) {
  return bitmap[(bits - 1) / 8] >> ((bits - 1) % 8);
}

struct Sections {
  const std::uint8_t* bitmap;
  const std::uint8_t* masks;
  const std::uint8_t* ends;
  Input values;
  std::size_t words;
};

std::optional<Sections> parse(const Kernels& kernels, Input encoded, std::size_t frame_bytes) {
  // The set bits of each section give the size of the next.
  const std::uint8_t* const bitmap = encoded.data();
  const std::uint8_t* const limit = bitmap + encoded.size();
  const auto fits = [&](const std::uint8_t* at, std::size_t size) {
    return size <= static_cast<std::size_t>(limit - at);
  };
  const std::size_t bitmap_size = bitmap_bytes(frame_bytes);
  if (!fits(bitmap, bitmap_size)) return std::nullopt;
  const std::uint8_t* const masks = bitmap + bitmap_size;
  const std::size_t masks_size = kernels.count_bits(bitmap, bitmap_size) * sizeof(Mask);
  if (!fits(masks, masks_size)) return std::nullopt;
  const std::uint8_t* const ends = masks + masks_size;
  const std::size_t words = kernels.count_bits(masks, masks_size);
  if (!fits(ends, divide_up(words, 8))) return std::nullopt;
  const std::uint8_t* const values = ends + divide_up(words, 8);
  const std::size_t runs = kernels.count_bits(ends, divide_up(words, 8));
  if (runs * kWordBytes != static_cast<std::size_t>(limit - values)) return std::nullopt;

  if (words > 0 && last_bit_and_padding(ends, words) != 1) return std::nullopt;
  if (frame_bytes > 0) {
    const std::size_t groups = group_count(frame_bytes);
    const unsigned last_group = last_bit_and_padding(bitmap, groups);
    const std::size_t last_words = divide_up(frame_bytes - (groups - 1) * kGroupBytes, kWordBytes);
    if (last_group > 1) return std::nullopt;
    if (last_group == 1 && load<Mask>(ends - sizeof(Mask)) >> last_words != 0) return std::nullopt;
  }
  return Sections{bitmap, masks, ends, {values, limit}, words};
}

// Holds the words of an encoding that has any. Expanding its runs first, and not group by group,
// leaves a third of the work for each group.
class Expanded {
 public:
  Expanded(const Kernels& kernels, const Sections& sections) {
    const std::size_t room = (sections.words + kGroupWords) * kWordBytes;
    if (room > sizeof few_) many_.reset(new std::uint8_t[room]);
    std::uint8_t* const words = many_ ? many_.get() : few_;
    kernels.expand_runs(sections.ends, sections.values, sections.words, words);
    source = {sections.bitmap, sections.masks, words};
  }

  Source source;

 private:
  alignas(kGroupBytes) std::uint8_t few_[8192];
  std::unique_ptr<std::uint8_t[]> many_;
};

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> all{&kPortable};
#ifdef REPLAYMESH_CODEC_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
    all.push_back(&kAvx2);
    if (__builtin_cpu_supports("avx512f")) all.push_back(&kAvx512);
  }
#endif
  return all;
}

std::size_t encoded_bound(std::size_t frame_bytes) {
  return bitmap_bytes(frame_bytes) + group_count(frame_bytes) * (2 * sizeof(Mask) + kGroupBytes) +
         kWordBytes;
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
  const std::optional<Sections> sections = parse(kernels, encoded, frame.size());
  if (!sections || row_bytes == 0) return false;
  if (sections->words == 0) {
    std::fill_n(frame.data(), frame.size(), 0);
    return true;
  }
  Expanded expanded(kernels, *sections);
  Source& source = expanded.source;
  const Reference reference{frame.data(), key_distance(row_bytes)};
  walk(
      frame.size(), reference.distance,
      [&](std::size_t offset, std::size_t groups) {
        kernels.decode_rows(source, reference.distance, groups, &frame[offset]);
      },
      [&](std::size_t offset, std::size_t size) {
        std::memcpy(&frame[offset], reference.padded(offset, size).data(), size);
        source.apply(source.next_mask(), &frame[offset], size);
      });
  return true;
}

bool decode_delta(const Kernels& kernels, Input encoded, Input key_frame, Output frame) {
  const std::optional<Sections> sections = parse(kernels, encoded, frame.size());
  if (!sections || key_frame.size() != frame.size()) return false;
  if (sections->words == 0) {
    std::copy_n(key_frame.data(), frame.size(), frame.data());
    return true;
  }
  Expanded expanded(kernels, *sections);
  Source& source = expanded.source;
  std::memcpy(frame.data(), key_frame.data(), frame.size());
  kernels.patch(source, key_frame.data(), frame.size() / kGroupBytes, frame.data());
  if (const std::size_t rest = frame.size() % kGroupBytes) {
    source.apply(source.next_mask(), &frame[frame.size() - rest], rest);
  }
  return true;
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
