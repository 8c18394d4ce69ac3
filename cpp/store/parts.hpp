// Where to cut a draw whose excerpt would be too large for one message.
#pragma once

#include "store/excerpt.hpp"

namespace replaymesh {

// A part ends with the item that brings it to `part_bytes`. Leaving that one out would make large
// items rarer. A draw of up to `uncut_bytes` stays whole.
struct PartLimits {
  size_t part_bytes = SIZE_MAX;
  size_t uncut_bytes = 0;
};

// How many of the first of these items make a part.
size_t items_in_part(const Layout& layout, std::span<const ExcerptSource> sources,
                     std::span<const u32> columns, ExcerptForm form, PartLimits limits);

}  // namespace replaymesh
