// Reading and writing the few fields that the store computes with, such as rewards.
#pragma once

#include <cmath>

#include "store/bytes.hpp"

namespace replaymesh {

enum class NumberKind { kOpaque, kSigned, kUnsigned, kFloat, kBrainFloat };

struct NumberType {
  NumberKind kind = NumberKind::kOpaque;
  u32 bytes = 1;
};

inline i64 read_integer(NumberType type, const u8* from) {
  u64 bits = 0;
  std::memcpy(&bits, from, type.bytes);
  const u32 unused_bits = type.kind == NumberKind::kSigned ? 64 - 8 * type.bytes : 0;
  return static_cast<i64>(bits << unused_bits) >> unused_bits;
}

// The two 16-bit floats differ only in how many bits their fraction has.
inline int fraction_bits(NumberType type) { return type.kind == NumberKind::kBrainFloat ? 7 : 10; }

inline double read_short_float(std::uint16_t bits, int fraction_bits) {
  const int highest = 0x7fff >> fraction_bits, exponent = (bits & 0x7fff) >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  double size = fraction ? NAN : INFINITY;
  if (exponent != highest) {
    size = std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                      std::max(exponent, 1) - highest / 2 - fraction_bits);
  }
  return bits & 0x8000 ? -size : size;
}

inline std::uint16_t to_short_float(double value, int fraction_bits) {
  const int highest = 0x7fff >> fraction_bits, infinity = highest << fraction_bits;
  int bits = std::isnan(value) ? 0x7fff : value == 0 ? 0 : infinity;
  if (std::isfinite(value) && value != 0) {
    const int exponent = std::max(std::ilogb(value) + highest / 2, 1);
    const double units = std::ldexp(std::abs(value), fraction_bits + highest / 2 - exponent);
    // The leading one carries into the exponent, as does rounding up to the next power of two.
    bits = ((exponent - 1) << fraction_bits) + static_cast<int>(std::nearbyint(units));
    bits = std::min(bits, infinity);
  }
  return static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

inline double read_number(NumberType type, const u8* from) {
  if (type.kind != NumberKind::kFloat && type.kind != NumberKind::kBrainFloat) {
    return static_cast<double>(read_integer(type, from));
  }
  if (type.bytes == 4) return load<float>(from);
  if (type.bytes == 8) return load<double>(from);
  return read_short_float(load<std::uint16_t>(from), fraction_bits(type));
}

inline void write_float(NumberType type, u8* to, double value) {
  if (type.bytes == 4) return store(to, static_cast<float>(value));
  if (type.bytes == 8) return store(to, value);
  store(to, to_short_float(value, fraction_bits(type)));
}

}  // namespace replaymesh
