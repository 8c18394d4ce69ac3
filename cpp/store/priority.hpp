// What a priority may be, and the mass that follows from it.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>

#include "store/power.hpp"

namespace replaymesh {

// Any finite float32 fits, and no sum of masses can overflow.
inline constexpr double kMaxPriority = 3.5e38;

// A smaller mass, unless it is 0, counts as this: a probability divides by a sum of masses.
inline constexpr double kLeastMass = 1e-290;

// However often an item is drawn, only a factor of 0 takes all of its mass.
inline double decayed(double decay, double factor) {
  return decay == 0 || factor == 0 ? 0 : std::max(decay * factor, 1e-200);
}

inline bool is_valid_priority(double priority) { return std::abs(priority) <= kMaxPriority; }

inline std::string describe_bad_priority(double priority) {
  if (std::isnan(priority)) return "is NaN";
  return std::isinf(priority) ? "is infinite" : "is beyond the limit of 3.5e38";
}

struct MassRule {
  double alpha = 1;
  double epsilon = 0;

  void turn_into_masses(std::span<double> priorities) const {
    for (double& priority : priorities) priority = std::abs(priority) + epsilon;
    raise_all(priorities, alpha);
  }
  double operator()(double priority) const {
    turn_into_masses({&priority, 1});
    return priority;
  }
  bool operator==(const MassRule&) const = default;
};

}  // namespace replaymesh
