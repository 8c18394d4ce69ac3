#include "store/power.hpp"

#include <cmath>
#include <numbers>

#include "store/bytes.hpp"

// The compiler makes a version for each vector width, and the loader picks one.
#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_VECTOR_WIDTH
#endif

namespace replaymesh {

namespace {

// Adding this to a small double leaves its nearest integer in the low bits.
constexpr double kRounder = 0x1.8p52;

// exp(exponent * log(value)) by two short series, with no branch or table, so that it vectorises.
// Values and results must be normal doubles.
FOR_EACH_VECTOR_WIDTH void raise_ordinary(double* values, size_t count, double exponent) {
  for (size_t index = 0; index < count; ++index) {
    // value = 2 ** twos * rest, with rest between sqrt(1/2) and sqrt(2).
    const u64 bits = std::bit_cast<u64>(values[index]);
    const u64 biased =
        (bits + std::bit_cast<u64>(1.0) - std::bit_cast<u64>(0x1.6a09e667f3bcdp-1)) >> 52;
    const double twos =
        std::bit_cast<double>(biased + std::bit_cast<u64>(kRounder)) - kRounder - 1023;
    const double rest = std::bit_cast<double>(bits - ((biased - 1023) << 52));

    const double ratio = (rest - 1) / (rest + 1), square = ratio * ratio;
    double series = 0;
#pragma GCC unroll 16
    for (int odd = 19; odd > 0; odd -= 2) series = series * square + 1.0 / odd;
    const double log2_result = exponent * (twos + 2 * std::numbers::log2e * ratio * series);

    const double rounded = log2_result + kRounder;
    const double fraction = (log2_result - (rounded - kRounder)) * std::numbers::ln2;
    double result = 1;
#pragma GCC unroll 16
    for (int term = 12; term > 0; --term) result = 1 + result * (fraction * (1.0 / term));
    values[index] =
        std::bit_cast<double>(std::bit_cast<u64>(result) + (std::bit_cast<u64>(rounded) << 52));
  }
}

}  // namespace

void raise_all(std::span<double> values, double exponent) {
  if (exponent == 1) return;
  // (1e-50) ** 6 is still a normal double, as is (1e50) ** 6.
  bool all_are_ordinary = exponent <= 6;
  for (double value : values) all_are_ordinary &= (value >= 1e-50) & (value <= 1e50);
  if (all_are_ordinary) return raise_ordinary(values.data(), values.size(), exponent);
  for (double& value : values) {
    if (exponent <= 6 && value >= 1e-50 && value <= 1e50) {
      raise_ordinary(&value, 1, exponent);
    } else {
      value = std::pow(value, exponent);
    }
  }
}

}  // namespace replaymesh
