// Fills a batch's columns of large values from each of its parts as that arrives. The part is then
// still in the cache, and so is its memory when a later part is received into it.
#pragma once

#include "store/assembly.hpp"

namespace replaymesh {

class EarlyFill {
 public:
  // For a batch of `count` items with these columns. The layout must outlive it.
  EarlyFill(const Layout& layout, std::span<const u32> columns, size_t count)
      : layout_(layout), ids_(count), is_filled_(count) {
    for (u32 column : columns) {
      // An episode's place in a column depends on the lengths of all those before it.
      const bool is_early = layout.rules.kind != ItemKind::kEpisode && shows_blobs(layout, column);
      (is_early ? columns_ : other_columns_).push_back(column);
      if (is_early) item_bytes_ += bytes_per_item(layout, column);
    }
  }

  // Those that it fills, and one item's bytes in all of them.
  std::span<const u32> columns() const { return columns_; }
  size_t item_bytes() const { return item_bytes_; }
  size_t count() const { return ids_.size(); }
  size_t filled_count() const { return std::ranges::count(is_filled_, true); }

  // Takes a wide excerpt, each of its items' rising places in the batch, and the memory of
  // columns(). Returns the excerpt without the values that it has filled in, unless that is larger.
  std::optional<ByteBuffer> take(Bytes excerpt, Packed<u32> places,
                                 std::span<const ColumnOutput> outputs) {
    ExcerptReader reader(layout_, excerpt);
    require_format(reader.remaining() == places.size(), "a shard sent another number of items");
    std::vector<ExcerptSource> items;
    for (size_t item = 0; item < places.size(); ++item) {
      if (places[item] < item || is_filled_.at(places[item])) {
        throw std::logic_error("two items have one place in a batch");
      }
      items.push_back(reader.next());
    }
    Assembly(layout_, items).fill_among(outputs, places, count());
    auto rest = write_excerpt(layout_, items, other_columns_, excerpt.size(), /*whole=*/false);
    // Last, so that an exception leaves the items to be filled like any others.
    for (size_t item = 0; item < places.size(); ++item) {
      ids_[places[item]] = items[item].item.id;
      is_filled_[places[item]] = true;
    }
    return rest;
  }

  // Which of the whole batch's items it has filled in.
  const std::vector<bool>& filled_among(std::span<const ExcerptSource> items) const {
    bool agree = items.size() == count();
    for (size_t place = 0; agree && place < count(); ++place) {
      agree = !is_filled_[place] || ids_[place] == items[place].item.id;
    }
    if (!agree) throw std::logic_error("a batch's parts were filled in at other places");
    return is_filled_;
  }

 private:
  const Layout& layout_;
  std::vector<u32> columns_, other_columns_;
  size_t item_bytes_ = 0;
  // By place.
  std::vector<u64> ids_;
  std::vector<bool> is_filled_;
};

}  // namespace replaymesh
