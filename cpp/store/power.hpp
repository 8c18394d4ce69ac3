#pragma once

#include <span>

namespace replaymesh {

// Raises each value, which must be finite and not negative, to `exponent`. Within 2e-13 of
// std::pow and several times faster, since it works on many values at once.
void raise_all(std::span<double> values, double exponent);

}  // namespace replaymesh
