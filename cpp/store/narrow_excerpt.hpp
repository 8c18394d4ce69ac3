// The form of an excerpt for some of the columns. Of each item it has the rows' flags, and only the
// values that those columns show. The reader puts them back into rows, of the narrow layout.
//
//   u64 kNarrowMark + count | column bits | ids | priorities | weights | row counts | first steps |
//   u64 bytes of the heap | each row's flags | one heap | each item's values
#pragma once

#include "store/excerpt.hpp"
#include "store/narrowing.hpp"

namespace replaymesh {

// No count of the wide form has this bit, as its items would not fit into any message.
inline constexpr u64 kNarrowMark = u64{1} << 63;

inline bool is_narrow(Bytes excerpt) { return Reader(excerpt).one<u64>() & kNarrowMark; }

// Nothing if it would be larger than `max_bytes`. `sources` is used as scratch space.
std::optional<ByteBuffer> write_narrow_excerpt(const Narrowing& narrowing,
                                               std::span<ExcerptSource> sources, size_t max_bytes,
                                               Holes* holes = nullptr);

// Reads either form, so that one batch can have items of both. The rows are those of
// `narrowing.narrow_layout()`, and the values that its columns do not show are undefined.
ExcerptReader read_narrowed(const Narrowing& narrowing, Bytes excerpt);

}  // namespace replaymesh
