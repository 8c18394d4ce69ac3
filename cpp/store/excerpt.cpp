#include "store/excerpt.hpp"

namespace replaymesh {

namespace {

// How many items ahead memory is asked for.
constexpr size_t kLookAhead = 12;

void prefetch_blobs(const Layout& layout, const Rows& rows) {
  constexpr u32 kMaxRows = 8;
  for (u32 cell : layout.heap_cells) {
    for (u32 row = 0; row < std::min(rows.count, kMaxRows); ++row) {
      const BlobRef ref = rows.ref(row, layout.cells[cell]);
      if (ref != kNoBlob) prefetch(rows.heap.address(ref));
    }
  }
}

// Copies the blobs that `columns` show, and points the copied rows at them.
class BlobPicker {
 public:
  BlobPicker(const Layout& layout, std::span<const u32> columns, bool whole, HeapWriter heap)
      : layout_(layout), columns_(columns), whole_(whole), heap_(heap) {}

  void copy(const ExcerptSource& source, size_t rows_offset) {
    const Rows& rows = source.rows;
    steps_.clear();
    for_each_step(layout_, rows, source.item.first_step, [&](u32 row) { steps_.push_back(row); });
    for (u32 index : layout_.heap_cells) {
      const Cell& cell = layout_.cells[index];
      mark_shown(rows, index);
      BlobCopier copier;
      for (u32 row = 0; row < rows.count; ++row) {
        const BlobRef ref =
            shown_[row] ? copier.copy(rows.heap, rows.ref(row, cell), heap_) : kNoBlob;
        store(heap_.out.data() + rows_offset + size_t{row} * rows.row_bytes + cell.offset, ref);
      }
    }
  }
  // `row` of the source has been copied to `row_offset`.
  void copy_future(const Rows& rows, u32 row, size_t row_offset) {
    for (u32 index : layout_.heap_cells) {
      const Cell& cell = layout_.cells[index];
      const bool is_shown = std::ranges::any_of(columns_, [&](u32 number) {
        return layout_.columns[number].role == Role::kFuture &&
               layout_.columns[number].cell == index;
      });
      const BlobRef ref =
          is_shown ? BlobCopier().copy(rows.heap, rows.ref(row, cell), heap_) : kNoBlob;
      store(heap_.out.data() + row_offset + cell.offset, ref);
    }
  }

 private:
  void mark_shown(const Rows& rows, u32 cell) {
    shown_.assign(rows.count, false);
    for (u32 row = 0; whole_ && row < rows.count; ++row) {
      const bool is_ghost = (rows.flags(row) & kGhost) || row + 1 == rows.count;
      shown_[row] = !is_ghost || layout_.cells[cell].is_paired();
    }
    for (u32 index : columns_) {
      const Column& column = layout_.columns[index];
      if (column.cell != cell || column.role != Role::kCopy) continue;
      const auto [begin, end] = shown_positions(layout_, column, steps_.size());
      for (size_t position = begin; position < end; ++position) {
        for_each_frame(rows, column, steps_[position], [&](u32, u32 row) { shown_[row] = true; });
      }
    }
  }

  const Layout& layout_;
  std::span<const u32> columns_;
  bool whole_;
  HeapWriter heap_;
  std::vector<u32> steps_;
  std::vector<u8> shown_;
};

}  // namespace

std::optional<ByteBuffer> write_excerpt(const Layout& layout, std::span<ExcerptSource> sources,
                                        std::span<const u32> columns, size_t max_bytes, bool whole,
                                        Holes* holes) {
  const size_t count = sources.size(), row_bytes = layout.row_bytes;
  const auto ahead = [&](size_t index, size_t distance) -> const ExcerptSource& {
    return sources[std::min(index + distance, count - 1)];
  };

  // Narrow each source from its block to its own rows.
  const bool reads_flags = layout.rules.span > 1 || layout.context_steps > 0;
  size_t row_count = 0;
  for (size_t index = 0; index < count; ++index) {
    const ExcerptSource& coming = ahead(index, kLookAhead);
    if (reads_flags) prefetch_bytes(coming.rows.row(coming.item.first_step), 2 * row_bytes);
    auto& [item, rows, future] = sources[index];
    const Extent extent = window_of(layout, rows, item.first_step);
    future.row -= extent.begin;
    rows.data = rows.row(extent.begin);
    item.row_count = rows.count = extent.end - extent.begin;
    item.first_step -= extent.begin;
    row_count += rows.count + layout.has_future;
  }
  size_t offset = sizeof(u64) + count * sizeof(ExcerptItem);
  if (offset + row_count * row_bytes > max_bytes) return std::nullopt;

  ByteBuffer out;
  store(out.extend(offset + row_count * row_bytes), u64{count});
  BlobPicker blobs(layout, columns, whole, {out, 0, holes});
  const size_t heap_at = out.size();
  for (size_t index = 0; index < count; ++index) {
    const Rows& coming = ahead(index, kLookAhead).rows;
    prefetch_bytes(coming.data, coming.count * row_bytes);
    const auto& [item, rows, future] = sources[index];
    store(out.data() + sizeof(u64) + index * sizeof item, item);
    std::memcpy(out.data() + offset, rows.data, rows.count * row_bytes);
    if (!layout.heap_cells.empty()) {
      prefetch_blobs(layout, ahead(index, 2).rows);
      blobs.copy(sources[index], offset);
    }
    offset += rows.count * row_bytes;
    if (layout.has_future) {
      const ExcerptSource& later = ahead(index, kLookAhead);
      prefetch_bytes(later.rows.row(later.future.row), row_bytes);
      std::memcpy(out.data() + offset, rows.row(future.row), row_bytes);
      blobs.copy_future(rows, future.row, offset);
      offset += row_bytes;
      store(out.data() + offset - sizeof(EpisodeRest), EpisodeRest{future.steps_ahead, 0});
    }
    if (out.size() > max_bytes) return std::nullopt;
    if (out.size() > kLargeExcerptBytes) out.expect(heap_at, index + 1, count, max_bytes);
  }
  return out;
}

ExcerptReader::ExcerptReader(const Layout& layout, Bytes bytes)
    : row_bytes_(layout.row_bytes), has_future_(layout.has_future) {
  Reader reader(bytes);
  items_ = reader.many<ExcerptItem>(reader.one<u64>());
  u64 row_count = 0;
  for (size_t index = 0; index < items_.size(); ++index) {
    const ExcerptItem item = items_[index];
    require_format(u64{item.first_step} + 2 <= item.row_count, "an item has no step");
    row_count += u64{item.row_count} + has_future_;
  }
  next_row_ = reader.take(row_count, row_bytes_).data();
  heap_ = {reader.rest(), 0};
}

}  // namespace replaymesh
