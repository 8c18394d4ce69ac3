#include "store/parts.hpp"

#include "store/narrowing.hpp"

namespace replaymesh {

namespace {

// Of the values that an excerpt copies for one item. `rows` are the item's own.
size_t shown_heap_bytes(const Rows& rows, const Shown& shown) {
  size_t units = 0;
  LastBlobs last;
  for (const auto& [piece, begin, end] : shown.stretches) {
    for (u32 row = begin; piece.in_heap && row < end; ++row) {
      const auto ref = load<BlobRef>(rows.row(row) + piece.offset);
      if (ref == last.value) continue;
      const Blob blob = rows.heap.at(ref);
      units += heap_units(blob.size());
      if (blob.encoding == Encoding::kDelta && blob.key != last.key && blob.key != last.value) {
        units += heap_units(rows.heap.at(blob.key).size());
      }
      last = {ref, blob.encoding == Encoding::kDelta ? blob.key : last.key};
    }
  }
  return units * kHeapUnitBytes;
}

}  // namespace

size_t items_in_part(const Layout& layout, std::span<const ExcerptSource> sources,
                     std::span<const u32> columns, ExcerptForm form, PartLimits limits) {
  const Narrowing narrowing(layout, columns);
  const bool is_narrow = form == ExcerptForm::kNarrow && is_worth_narrowing(layout, columns);
  ShownFinder finder(narrowing);
  std::vector<u8> flags;
  const auto bytes_of_item = [&](ExcerptSource source) {
    auto& [item, rows, future] = source;
    const size_t future_bytes =
        narrowing.shows_future() ? packed_bytes(layout, rows, future.row, future.row + 1, true) : 0;
    const Extent extent = is_narrow ? narrowing.extent(rows, item.first_step)
                                    : window_of(layout, rows, item.first_step);
    if (form == ExcerptForm::kWhole) {
      return sizeof item + packed_bytes(layout, rows, extent.begin, extent.end, true);
    }
    rows.data = rows.row(extent.begin);
    flags.resize(extent.end - extent.begin);
    for (u32 row = 0; row < flags.size(); ++row) flags[row] = rows.flags(row);
    const Shown& shown = finder.find(flags, item.first_step - extent.begin);
    return shown_heap_bytes(rows, shown) + future_bytes +
           (is_narrow ? flags.size() + shown.bytes : sizeof item + flags.size() * rows.row_bytes);
  };
  size_t bytes = 0, in_part = 0;
  for (const ExcerptSource& source : sources) {
    in_part += bytes < limits.part_bytes;
    bytes += bytes_of_item(source);
    if (bytes >= limits.part_bytes && bytes > limits.uncut_bytes) break;
  }
  return bytes > limits.uncut_bytes ? in_part : sources.size();
}

}  // namespace replaymesh
