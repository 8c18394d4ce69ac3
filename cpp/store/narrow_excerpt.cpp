#include "store/narrow_excerpt.hpp"

#include "store/short_numbers.hpp"

namespace replaymesh {

namespace {

// How many items ahead memory is asked for, and at most how many rows and stretches of each.
constexpr size_t kLookAhead = 12, kFetchedRows = 6, kFetchedStretches = 4;

const ExcerptSource& ahead(std::span<const ExcerptSource> sources, size_t index, size_t distance) {
  return sources[std::min(index + distance, sources.size() - 1)];
}

void prefetch_flags(const Rows& rows, u32 first) {
  const size_t end = std::min<size_t>(rows.count, first + kFetchedRows);
  for (u32 row = first; row < end; ++row) prefetch(rows.row(row));
}

// `guess` is what another item shows.
void prefetch_values(const Rows& rows, const Shown& guess) {
  const size_t count = std::min(guess.stretches.size(), kFetchedStretches);
  for (const auto& [piece, begin, end] : std::span(guess.stretches).first(count)) {
    if (begin < rows.count) prefetch_bytes(rows.row(begin) + piece.offset, piece.bytes);
  }
}

void prefetch_blobs(const Rows& rows, const Shown& guess) {
  for (const auto& [piece, begin, end] : guess.stretches) {
    if (!piece.in_heap) continue;
    for (u32 row = begin; row < std::min<size_t>({end, rows.count, begin + kFetchedRows}); ++row) {
      const auto ref = load<BlobRef>(rows.row(row) + piece.offset);
      if (ref != kNoBlob) prefetch(rows.heap.address(ref));
    }
  }
}

// Narrows each source from its block to the rows that it needs, and returns how many those are.
size_t cut_to_extents(const Narrowing& narrowing, std::span<ExcerptSource> sources) {
  const bool walks = narrowing.walks();
  size_t row_count = 0;
  for (size_t index = 0; index < sources.size(); ++index) {
    if (walks) {
      const ExcerptSource& coming = ahead(sources, index, kLookAhead);
      prefetch_flags(coming.rows, coming.item.first_step);
    }
    auto& [item, rows, _] = sources[index];
    const Extent extent = narrowing.extent(rows, item.first_step);
    rows.data = rows.row(extent.begin);
    item.row_count = rows.count = extent.end - extent.begin;
    item.first_step -= extent.begin;
    row_count += rows.count;
  }
  return row_count;
}

void write_items(std::span<const ExcerptSource> sources, ByteBuffer& out) {
  const auto write = [&](auto number_of) {
    write_short_numbers(out, sources.size(),
                        [&](size_t index) -> u64 { return number_of(sources[index].item); });
  };
  write([](const ExcerptItem& item) { return item.id; });
  write([](const ExcerptItem& item) { return std::bit_cast<u64>(item.priority); });
  write([](const ExcerptItem& item) { return std::bit_cast<u64>(item.weight); });
  write([](const ExcerptItem& item) { return item.row_count; });
  write([](const ExcerptItem& item) { return item.first_step; });
}

// `to` must not be in the buffer that `heap` appends to.
void copy_values(const Rows rows, const Shown& shown, u8* to, HeapWriter& heap) {
  BlobCopier copier;
  u32 copier_offset = 0;
  for (const auto [piece, begin, end] : shown.stretches) {
    if (piece.in_heap && std::exchange(copier_offset, piece.offset) != piece.offset) copier = {};
    for (u32 row = begin; row < end; ++row, to += piece.bytes) {
      const u8* from = rows.row(row) + piece.offset;
      if (piece.in_heap) {
        store(to, copier.copy(rows.heap, load<BlobRef>(from), heap));
      } else {
        copy_few_bytes(to, from, piece.bytes);
      }
    }
  }
}

ExcerptReader read_wide(const Narrowing& narrowing, Bytes excerpt) {
  ExcerptReader wide(narrowing.layout(), excerpt);
  const size_t count = wide.remaining();
  const u32 row_bytes = narrowing.row_bytes();
  ByteBuffer out;
  out.extend(count * sizeof(ExcerptItem));
  HeapView heap;
  for (size_t index = 0; index < count; ++index) {
    const auto [item, rows, _] = wide.next();
    heap = rows.heap;
    store(out.data() + index * sizeof item, item);
    u8* to = out.extend(size_t{rows.count} * row_bytes);
    for (u32 row = 0; row < rows.count; ++row, to += row_bytes) {
      *to = rows.flags(row);
      for (const Narrowing::Piece& piece : narrowing.pieces()) {
        copy_few_bytes(to + piece.narrow_offset, rows.row(row) + piece.offset, piece.bytes);
      }
    }
  }
  return {std::move(out), count, row_bytes, heap};
}

ExcerptReader read_narrow(const Narrowing& narrowing, Bytes excerpt) {
  Reader reader(excerpt);
  const u64 count = reader.one<u64>() - kNarrowMark;
  require_format(count <= excerpt.size() / 2, "a message is shorter than it claims");
  const Bytes wanted = narrowing.column_bits();
  require_format(same_bytes(reader.take(wanted.size(), 1), wanted), "a shard sent other fields");
  const ShortNumbers ids(reader, count), priorities(reader, count), weights(reader, count);
  const ShortNumbers row_counts(reader, count), first_steps(reader, count);
  const auto heap_bytes = reader.one<u64>();

  ByteBuffer out;
  u8* const items = out.extend(count * sizeof(ExcerptItem));
  const u8* flags = reader.rest().data();
  ShownFinder finder(narrowing);
  size_t all_rows = 0, value_bytes = 0;
  for (size_t index = 0; index < count; ++index) {
    const u64 rows = row_counts[index], first = first_steps[index];
    require_format(rows >= 2 && rows <= UINT32_MAX && first <= rows - 2, "an item has no step");
    value_bytes += finder.find(reader.take(rows, 1), static_cast<u32>(first)).bytes;
    all_rows += rows;
    store(items + index * sizeof(ExcerptItem),
          ExcerptItem{ids[index], std::bit_cast<double>(priorities[index]),
                      std::bit_cast<double>(weights[index]), static_cast<u32>(rows),
                      static_cast<u32>(first)});
  }
  const HeapView heap{reader.take(heap_bytes, 1), 0};
  // Each byte of flags becomes a whole row, so the lengths must agree before rows are allocated.
  require_format(reader.rest().size() == value_bytes, "an excerpt's values do not fit its items");

  const size_t row_bytes = narrowing.row_bytes();
  u8* to = out.extend(all_rows * row_bytes);
  for (size_t index = 0; index < count; ++index) {
    const auto item = load<ExcerptItem>(out.data() + index * sizeof(ExcerptItem));
    const Shown& shown = finder.find({flags, item.row_count}, item.first_step);
    const u8* from = reader.take(shown.bytes, 1).data();
    for (u32 row = 0; row < item.row_count; ++row) to[row * row_bytes] = *flags++;
    for (const auto [piece, begin, end] : shown.stretches) {
      for (u32 row = begin; row < end; ++row, from += piece.bytes) {
        copy_few_bytes(to + row * row_bytes + piece.narrow_offset, from, piece.bytes);
      }
    }
    to += item.row_count * row_bytes;
  }
  return {std::move(out), count, static_cast<u32>(row_bytes), heap};
}

}  // namespace

std::optional<ByteBuffer> write_narrow_excerpt(const Narrowing& narrowing,
                                               std::span<ExcerptSource> sources, size_t max_bytes,
                                               Holes* holes) {
  const size_t row_count = cut_to_extents(narrowing, sources);
  ByteBuffer out;
  out.append_value(kNarrowMark + sources.size());
  out.append(narrowing.column_bits());
  write_items(sources, out);
  const size_t heap_bytes_at = out.size(), heap_at = heap_bytes_at + sizeof(u64) + row_count;
  if (heap_at > max_bytes) return std::nullopt;
  out.extend(heap_at - out.size());

  // The heap is usually the larger part, so the values are what is copied a second time.
  const bool has_blobs = narrowing.has_blobs();
  ByteBuffer held_back;
  ByteBuffer& values = has_blobs ? held_back : out;
  HeapWriter heap{out, 0, holes};
  ShownFinder finder(narrowing);
  size_t flags_at = heap_at - row_count;
  for (size_t index = 0; index < sources.size(); ++index) {
    const auto [item, rows, _] = sources[index];
    u8* flags = out.data() + flags_at;
    flags_at += rows.count;
    for (u32 row = 0; row < rows.count; ++row) flags[row] = rows.flags(row);
    const Shown& shown = finder.find({flags, rows.count}, item.first_step);
    const Rows& coming = ahead(sources, index, kLookAhead).rows;
    prefetch_flags(coming, 0);
    prefetch_values(coming, shown);
    if (has_blobs) prefetch_blobs(ahead(sources, index, 2).rows, shown);
    if (out.size() + held_back.size() + shown.bytes > max_bytes) return std::nullopt;
    copy_values(rows, shown, values.extend(shown.bytes), heap);
    if (out.size() > kLargeExcerptBytes) out.expect(heap_at, index + 1, sources.size(), max_bytes);
  }
  if (out.size() + held_back.size() > max_bytes) return std::nullopt;
  store(out.data() + heap_bytes_at, u64{has_blobs ? out.size() - heap_at : 0});
  out.reserve(out.size() + held_back.size());
  out.append(held_back.bytes());
  return out;
}

ExcerptReader read_narrowed(const Narrowing& narrowing, Bytes excerpt) {
  require_format(!narrowing.shows_future(), "a shard sent no future steps");
  require_format(narrowing.layout().stage_count == 0, "a shard sent no stages");
  return is_narrow(excerpt) ? read_narrow(narrowing, excerpt) : read_wide(narrowing, excerpt);
}

}  // namespace replaymesh
