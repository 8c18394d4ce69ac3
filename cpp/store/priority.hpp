// What a priority may be, and the mass that follows from it.
#pragma once

#include <cmath>
#include <string>

#include "store/power.hpp"

namespace replaymesh {

// Any finite float32 fits, and no sum of masses can overflow.
inline constexpr double kMaxPriority = 3.5e38;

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
