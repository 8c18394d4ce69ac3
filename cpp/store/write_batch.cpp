#include "store/write_batch.hpp"

namespace replaymesh {

// A new block repeats the rows that its first item shares with earlier items. A block is kept open
// until it is this many times as long as they are, whatever the limits say.
constexpr u64 kRowsPerRepeatedRow = 4;

WriteBatch::WriteBatch(const Layout& layout, Bytes bytes) {
  Reader reader(bytes);
  const auto head = reader.one<WriteBatchHead>();
  const auto heads = reader.many<RunHead>(head.run_count);
  items = reader.many<WrittenItem>(head.item_count);
  states = reader.many<ItemState>(head.state_count);
  require_format(states.size() == 0 || states.size() == items.size(), "items lack their states");

  runs.reserve(heads.size());
  for (size_t index = 0; index < heads.size(); ++index) {
    const RunHead run = heads[index];
    require_format(run.continues || (run.first_row == 0 && run.first_ref == 0),
                   "a new block does not start at its beginning");
    require_format(u64{run.first_row} + run.row_count <= kMaxBlockRows &&
                       u64{run.first_ref} + run.heap_units < kNoBlob,
                   "a block is too long");
    const Bytes rows = reader.take(run.row_count, layout.row_bytes);
    const HeapView heap{reader.take(run.heap_units, kHeapUnitBytes), run.first_ref};
    runs.push_back({run, {rows.data(), layout.row_bytes, run.row_count, heap}});
    require_format(run.row_count && (rows[rows.size() - layout.row_bytes] & kGhost),
                   "a block does not end with a ghost row");
  }
  require_format(reader.rest().empty(), "a write batch is longer than it claims");

  for (size_t index = 0; index < items.size(); ++index) {
    const WrittenItem item = items[index];
    require_format(item.run < runs.size(), "an item is in no run");
    const RunHead& run = runs[item.run].head;
    require_format(item.row < run.first_row + run.row_count - 1, "an item has no step");
    require_format(std::isnan(item.priority) || is_valid_priority(item.priority),
                   "a priority is out of range");
    require_format(states.size() == 0 || states[index].is_valid(), "an item's state is invalid");
  }
}

bool WriteBatchBuilder::can_continue(const RowSource& source, const Extent& extent) const {
  const BlockCursor& cursor = source.cursor;
  const u64 begin = source.base + extent.begin;
  const bool adjoins = cursor.is_open && begin >= cursor.first_row &&
                       begin <= cursor.ghost_row + 1 && cursor.ghost_row >= source.base;
  if (!adjoins) return false;
  if (cursor.items < limits_.items && cursor.bytes < limits_.bytes) return true;
  const u64 repeated = cursor.ghost_row - std::min(begin, cursor.ghost_row);
  return cursor.ghost_row - cursor.first_row < kRowsPerRepeatedRow * repeated;
}

size_t WriteBatchBuilder::bytes_of(const Rows& rows, u32 begin, u32 end, bool with_keys) const {
  size_t units = 0;
  for (u32 cell : layout_.heap_cells) {
    bool lacks_key = with_keys;
    for (u32 row = begin; row < end; ++row) {
      const BlobRef ref = rows.ref(row, layout_.cells[cell]);
      if (ref == kNoBlob) continue;
      const Blob blob = rows.heap.at(ref);
      units += heap_units(blob.bytes.size());
      if (std::exchange(lacks_key, false) && blob.encoding == Encoding::kDelta) {
        units += heap_units(rows.heap.at(blob.key).bytes.size());
      }
    }
  }
  return size_t{end - begin} * layout_.row_bytes + units * kHeapUnitBytes;
}

bool WriteBatchBuilder::add(const RowSource& source, const Extent& extent, double priority) {
  BlockCursor& cursor = source.cursor;
  const bool continues = can_continue(source, extent);
  const bool needs_run = !continues || !cursor.run;
  const u32 ghost = continues ? static_cast<u32>(cursor.ghost_row - source.base) : extent.begin;
  const u32 end = std::max(extent.end, ghost + 1);
  const size_t row_bytes = bytes_of(source.rows, ghost + !needs_run, end, !continues);
  const size_t added = row_bytes + sizeof(WrittenItem) + (needs_run ? sizeof(RunHead) : 0);
  if (!items_.empty() && bytes_ + added > max_bytes_) return false;
  bytes_ += added;

  if (!continues) {
    cursor.is_open = true;
    cursor.first_row = source.base + extent.begin;
    cursor.items = 0;
    cursor.bytes = 0;
  }
  const u64 origin = cursor.first_row - source.base;  // may wrap; the differences below do not
  if (needs_run) {
    cursor.run = runs_.size();
    const RunHead head{source.stream, continues, static_cast<u32>(ghost - origin), 0, 0, 0};
    runs_.push_back({head, source.rows, ghost, &cursor});
  }
  PlannedRun& run = runs_[*cursor.run];
  run.head.row_count = end - run.begin;
  cursor.ghost_row = source.base + end - 1;
  cursor.items += 1;
  cursor.bytes += row_bytes;
  items_.emplace_back() = {*cursor.run, static_cast<u32>(extent.first_step - origin), priority};
  return true;
}

void WriteBatchBuilder::copy_run(PlannedRun& run, ByteBuffer& out) const {
  BlockCursor& cursor = *run.cursor;
  if (!run.head.continues) {
    cursor.next_ref = 0;
    cursor.copiers.assign(layout_.heap_cells.size(), {});
  }
  const u32 count = run.head.row_count, row_bytes = layout_.row_bytes;
  const size_t start = out.size();
  out.append({run.rows.row(run.begin), size_t{count} * row_bytes});
  const auto copied_row = [&](u32 row) { return out.data() + start + size_t{row} * row_bytes; };
  // In the source, the closing row may have become a step, which no item here needs yet.
  *copied_row(count - 1) = kGhost | (*copied_row(count - 1) & kAfterCut);

  HeapWriter heap{out, cursor.next_ref};
  for (u32 row = 0; row < count && !layout_.heap_cells.empty(); ++row) {
    for (size_t index = 0; index < layout_.heap_cells.size(); ++index) {
      const Cell& cell = layout_.cells[layout_.heap_cells[index]];
      BlobRef ref = kNoBlob;
      if (cell.is_paired() || !(*copied_row(row) & kGhost)) {
        const BlobRef source_ref = run.rows.ref(run.begin + row, cell);
        ref = cursor.copiers[index].copy(run.rows.heap, source_ref, heap);
      }
      store(copied_row(row) + cell.offset, ref);
    }
  }
  run.head.first_ref = cursor.next_ref;
  run.head.heap_units = heap.next_ref - cursor.next_ref;
  cursor.next_ref = heap.next_ref;
  cursor.run.reset();
}

ByteBuffer WriteBatchBuilder::finish() {
  ByteBuffer out;
  out.reserve(bytes_ + states_.size() * sizeof(ItemState));
  out.append_value(WriteBatchHead{static_cast<u32>(runs_.size()), static_cast<u32>(items_.size()),
                                  static_cast<u32>(states_.size())});
  out.extend(runs_.size() * sizeof(RunHead));
  out.append({reinterpret_cast<const u8*>(items_.data()), items_.size() * sizeof(WrittenItem)});
  out.append({reinterpret_cast<const u8*>(states_.data()), states_.size() * sizeof(ItemState)});
  for (size_t index = 0; index < runs_.size(); ++index) {
    copy_run(runs_[index], out);
    store(out.data() + sizeof(WriteBatchHead) + index * sizeof(RunHead), runs_[index].head);
  }
  return out;
}

}  // namespace replaymesh
