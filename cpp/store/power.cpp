#include "store/power.hpp"

#include <array>
#include <cmath>
#include <numbers>

#include "store/bytes.hpp"
#include "store/vector_width.hpp"

namespace replaymesh {

namespace {

// Adding this to a small double leaves its nearest integer in the low bits.
constexpr double kRounder = 0x1.8p52;

// The series of atanh(x) / x in x ** 2, and of exp(x).
constexpr std::array<double, 10> kLogTerms = {1.0,      1.0 / 3,  1.0 / 5,  1.0 / 7,  1.0 / 9,
                                              1.0 / 11, 1.0 / 13, 1.0 / 15, 1.0 / 17, 1.0 / 19};
constexpr auto kExpTerms = [] {
  std::array<double, 13> terms{1};
  for (size_t power = 1; power < terms.size(); ++power) terms[power] = terms[power - 1] / power;
  return terms;
}();

// Estrin's scheme: unlike Horner's, few of its operations wait for each other.
template <size_t kCount>
[[gnu::always_inline]] inline double polynomial(const std::array<double, kCount>& terms, double x) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
    std::array<double, (kCount + 1) / 2> pairs;
    pairs.back() = terms.back();
#pragma GCC unroll 8
    for (size_t pair = 0; pair < kCount / 2; ++pair) {
      pairs[pair] = terms[2 * pair] + terms[2 * pair + 1] * x;
    }
    return polynomial(pairs, x * x);
  }
}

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
    const double series = polynomial(kLogTerms, square);
    const double log2_result = exponent * (twos + 2 * std::numbers::log2e * ratio * series);

    const double rounded = log2_result + kRounder;
    const double fraction = (log2_result - (rounded - kRounder)) * std::numbers::ln2;
    const double result = polynomial(kExpTerms, fraction);
    values[index] =
        std::bit_cast<double>(std::bit_cast<u64>(result) + (std::bit_cast<u64>(rounded) << 52));
  }
}

// (1e-50) ** 6 is still a normal double, as is (1e50) ** 6.
bool are_ordinary(std::span<const double> values) {
  // Positive doubles are ordered as their bits are, and integers vectorise everywhere.
  constexpr u64 kLeast = std::bit_cast<u64>(1e-50), kMost = std::bit_cast<u64>(1e50);
  u64 signs = 0;
  for (double value : values) {
    signs |= (std::bit_cast<u64>(value) - kLeast) | (kMost - std::bit_cast<u64>(value));
  }
  return signs >> 63 == 0;
}

}  // namespace

void raise_all(std::span<double> values, double exponent) {
  if (exponent == 1) return;
  if (exponent <= 6 && are_ordinary(values))
    return raise_ordinary(values.data(), values.size(), exponent);
  for (double& value : values) {
    if (exponent <= 6 && are_ordinary({&value, 1})) {
      raise_ordinary(&value, 1, exponent);
    } else {
      value = std::pow(value, exponent);
    }
  }
}

}  // namespace replaymesh
