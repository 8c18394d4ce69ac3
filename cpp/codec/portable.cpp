// The kernels in plain C++: for any processor, and the model that the others are tested against.
#include "kernels.hpp"

namespace replaymesh::codec {
namespace {

std::size_t count_bits(const std::uint8_t* bytes, std::size_t size) {
  std::size_t count = 0;
  for (; size >= 8; bytes += 8, size -= 8) count += std::popcount(load<std::uint64_t>(bytes));
  for (; size > 0; ++bytes, --size) count += std::popcount(*bytes);
  return count;
}

void find_changes(const std::uint8_t* frame, const std::uint8_t* reference, std::size_t groups,
                  Sink& sink) {
  for (; groups > 0; --groups, frame += kGroupBytes, reference += kGroupBytes) {
    Mask mask = 0;
    if (std::memcmp(frame, reference, kGroupBytes) != 0) {
      std::uint8_t* words = sink.words;
      for (std::size_t i = 0; i < kGroupWords; ++i) {
        const auto word = load<std::uint32_t>(frame + i * kWordBytes);
        const bool differs = word != load<std::uint32_t>(reference + i * kWordBytes);
        store(words, word);
        words += differs * kWordBytes;
        mask |= static_cast<Mask>(differs << i);
      }
    }
    sink.finish_group(mask);
  }
}

std::size_t find_runs(std::uint8_t* words, std::size_t count, std::uint8_t* ends) {
  std::fill_n(ends, divide_up(count, 8), 0);
  std::size_t runs = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const auto word = load<std::uint32_t>(words + i * kWordBytes);
    const bool last = word != load<std::uint32_t>(words + (i + 1) * kWordBytes);
    ends[i / 8] |= static_cast<std::uint8_t>(last << (i % 8));
    store(words + runs * kWordBytes, word);
    runs += last;
  }
  return runs;
}

void expand_runs(const std::uint8_t* ends, Input values, std::size_t count, std::uint8_t* words) {
  const std::uint8_t* value = values.data();
  for (std::size_t i = 0; i < count; ++i) {
    std::memcpy(words + i * kWordBytes, value, kWordBytes);
    value += (ends[i / 8] >> (i % 8) & 1) * kWordBytes;
  }
}

void decode_rows(Source& source, std::size_t distance, std::size_t groups, std::uint8_t* frame) {
  Source at = source;  // A copy can stay in registers while bytes are written.
  for (; groups > 0; --groups, frame += kGroupBytes) {
    std::memcpy(frame, frame - distance, kGroupBytes);
    at.apply(at.next_mask(), frame);
  }
  source = at;
}

void patch(Source& source, const std::uint8_t* /*reference*/, std::size_t groups,
           std::uint8_t* frame) {
  Source at = source;
  for (std::size_t first = 0; first < groups; first += 64) {
    for (auto changed = at.changed_groups(first, groups); changed != 0; changed &= changed - 1) {
      const std::size_t offset = (first + std::countr_zero(changed)) * kGroupBytes;
      at.apply(at.next_changed_mask(), frame + offset);
    }
  }
  at.group = groups;
  source = at;
}

}  // namespace

const Kernels kPortable{"portable",  count_bits,  find_changes, find_runs,
                        expand_runs, decode_rows, patch};

}  // namespace replaymesh::codec
