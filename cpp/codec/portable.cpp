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

void encode(const std::uint8_t* frame, const std::uint8_t* reference, std::size_t groups,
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

void decode(Source& source, const std::uint8_t* reference, std::size_t groups,
            std::uint8_t* frame) {
  Source at = source;  // A copy can stay in registers while bytes are written.
  for (; groups > 0; --groups, frame += kGroupBytes, reference += kGroupBytes) {
    std::memcpy(frame, reference, kGroupBytes);
    for (unsigned mask = at.next_mask(); mask != 0; mask &= mask - 1) {
      std::memcpy(frame + std::countr_zero(mask) * kWordBytes, at.words, kWordBytes);
      at.words += kWordBytes;
    }
  }
  source = at;
}

}  // namespace

const Kernels kPortable{"portable", count_bits, encode, decode};

std::vector<const Kernels*> supported_kernels() { return {&kPortable}; }

}  // namespace replaymesh::codec
