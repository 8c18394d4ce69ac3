#pragma once

#include <stdexcept>

namespace replaymesh {

// The caller's mistake. Thrown before anything has changed.
struct InvalidInput : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Bytes from a peer or a file that break their format. Thrown before anything has changed.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require_format(bool holds, const char* otherwise) {
  if (!holds) [[unlikely]]
    throw Malformed(otherwise);
}

}  // namespace replaymesh
