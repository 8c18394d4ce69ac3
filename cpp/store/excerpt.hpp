// An excerpt carries items to a reader: each one's own rows, as stored and still encoded, with
// only the blobs that the wanted columns show. The shard copies; the reader does the rest.
//
//   u64 count | ExcerptItem... | each item's rows | one heap
//
// In a table with future columns, an item's rows are followed by the row that its future step is
// shown from, whose EpisodeRest says how many steps ahead that is.
//
// This is the wide form. For the other, see narrow_excerpt.hpp.
#pragma once

#include "store/window.hpp"

namespace replaymesh {

// From this size on, an excerpt's buffer is made as large as its first items suggest.
inline constexpr size_t kLargeExcerptBytes = 128 << 10;

struct ExcerptItem {
  u64 id;
  double priority;
  double weight;
  u32 row_count;
  u32 first_step;
};

enum class ExcerptForm {
  kWide,
  // Wide, with every value of its items, whatever the columns.
  kWhole,
  // Narrow if is_worth_narrowing().
  kNarrow,
};

struct ExcerptSource {
  ExcerptItem item;
  // The whole block, in which `item.first_step` counts.
  Rows rows;
  // Its row may be beyond the count of `rows`.
  Future future = {};
};

// Nothing if it would be larger than `max_bytes`. `sources` is used as scratch space. A `whole`
// excerpt has every value of its items, whatever the columns. Spilled values are left to `holes`.
std::optional<ByteBuffer> write_excerpt(const Layout& layout, std::span<ExcerptSource> sources,
                                        std::span<const u32> columns, size_t max_bytes, bool whole,
                                        Holes* holes = nullptr);

// Hands out an excerpt's items one by one. It and the bytes must outlive what it returns.
class ExcerptReader {
 public:
  ExcerptReader(const Layout& layout, Bytes bytes);
  // For `count` items that have been checked, and then their rows.
  ExcerptReader(ByteBuffer unpacked, size_t count, u32 row_bytes, HeapView heap)
      : unpacked_(std::move(unpacked)),
        row_bytes_(row_bytes),
        items_(unpacked_.bytes().first(count * sizeof(ExcerptItem))),
        next_row_(unpacked_.data() + count * sizeof(ExcerptItem)),
        heap_(heap) {}

  size_t remaining() const { return items_.size() - taken_; }
  ExcerptSource next() {
    require_format(remaining() > 0, "a shard sent too few items");
    const ExcerptItem item = items_[taken_++];
    ExcerptSource source{item, {next_row_, row_bytes_, item.row_count, heap_}};
    next_row_ += size_t{item.row_count} * row_bytes_;
    if (has_future_) {
      source.future = {item.row_count, rest_at(source.rows, item.row_count).steps};
      next_row_ += row_bytes_;
    }
    return source;
  }

 private:
  ByteBuffer unpacked_;
  u32 row_bytes_;
  Packed<ExcerptItem> items_;
  const u8* next_row_;
  HeapView heap_;
  bool has_future_ = false;
  size_t taken_ = 0;
};

}  // namespace replaymesh
