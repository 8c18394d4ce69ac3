// A list of u64 that leaves out what they have in common: each is `base + (stored << shift)`.
// Ids that are near each other, equal numbers, and the bits of doubles that were floats get short.
//
//   u64 base | u8 shift | u8 width | `width` bytes for each number
#pragma once

#include "store/bytes.hpp"

namespace replaymesh {

// Appends number_at(0), ..., number_at(count - 1).
template <class NumberAt>
void write_short_numbers(ByteBuffer& out, size_t count, NumberAt number_at) {
  const u64 first = count ? number_at(0) : 0;
  u64 base = first, highest = first, differing = 0;
  for (size_t index = 1; index < count; ++index) {
    const u64 number = number_at(index);
    base = std::min(base, number);
    highest = std::max(highest, number);
    differing |= number ^ first;
  }
  const auto shift = static_cast<u8>(differing ? std::countr_zero(differing) : 0);
  const auto width = static_cast<u8>((std::bit_width((highest - base) >> shift) + 7) / 8);
  out.append_value(base);
  out.append_value(shift);
  out.append_value(width);
  if (width == 0) return;
  // Each is stored as 8 bytes, and the next one overwrites the excess.
  u8* to = out.extend(count * width + sizeof(u64));
  for (size_t index = 0; index < count; ++index) {
    store(to + index * width, (number_at(index) - base) >> shift);
  }
  out.truncate(out.size() - sizeof(u64));
}

class ShortNumbers {
 public:
  ShortNumbers(Reader& reader, u64 count)
      : base_(reader.one<u64>()), shift_(reader.one<u8>()), width_(reader.one<u8>()) {
    require_format(shift_ < 64 && width_ <= sizeof(u64), "a number has more than 64 bits");
    if (width_ == 0) return;
    stored_ = reader.take(count, width_);
    mask_ = UINT64_MAX >> (64 - 8 * width_);
  }

  u64 operator[](size_t index) const {
    if (width_ == 0) return base_;
    const size_t at = index * width_;
    u64 stored = 0;
    if (at + sizeof stored <= stored_.size()) [[likely]] {
      stored = load<u64>(stored_.data() + at) & mask_;
    } else {
      for (size_t byte = width_; byte-- > 0;) stored = stored << 8 | stored_[at + byte];
    }
    return base_ + (stored << shift_);
  }

 private:
  u64 base_;
  u8 shift_;
  u8 width_;
  u64 mask_ = 0;
  Bytes stored_;
};

}  // namespace replaymesh
