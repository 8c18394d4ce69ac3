#include "store/write_batch.hpp"

#include "codec/frame_codec.hpp"

namespace replaymesh {

bool fits(const Blob& blob, const Cell& cell) {
  if (blob.is_overwritable() != cell.is_mutable) return false;
  if (blob.encoding == Encoding::kRaw) {
    return cell.storage == Storage::kVariable ? blob.size() % cell.bytes == 0
                                              : blob.size() == cell.bytes;
  }
  // A spilled frame was checked before it left.
  return cell.storage == Storage::kCompressed && blob.encoding <= Encoding::kDelta &&
         (blob.is_spilled() || codec::is_well_formed(blob.bytes, cell.bytes));
}

Provenance Provenance::parse(Bytes bytes) {
  Provenance result;
  if (bytes.empty()) return result;
  Reader reader(bytes);
  const auto head = reader.one<ProvenanceHead>();
  result.places = reader.many<StreamPlace>(head.place_count).unpacked();
  result.starts = reader.many<RunStart>(head.start_count).unpacked();
  result.jumps = reader.many<RunJump>(head.jump_count).unpacked();
  result.arrivals = reader.many<u64>(head.arrival_count).unpacked();
  require_format(reader.rest().empty(), "a provenance is longer than it claims");
  return result;
}

ByteBuffer Provenance::packed() const {
  ByteBuffer out;
  out.reserve(sizeof(ProvenanceHead) + bytes_of(places).size() + bytes_of(starts).size());
  out.append_value(ProvenanceHead{static_cast<u32>(places.size()), static_cast<u32>(starts.size()),
                                  static_cast<u32>(jumps.size()),
                                  static_cast<u32>(arrivals.size())});
  out.append(bytes_of(places));
  out.append(bytes_of(starts));
  out.append(bytes_of(jumps));
  out.append(bytes_of(arrivals));
  return out;
}

LastBlobs Run::last_blobs(const Cell& cell, LastBlobs earlier) const {
  const BlobRef value = rows.last_ref(cell, rows.count);
  if (value == kNoBlob || value == earlier.value) return earlier;
  return value < head.first_ref ? LastBlobs{value} : rows.last_blobs(cell, rows.count);
}

WriteBatch::WriteBatch(const Layout& layout, Bytes bytes, Bytes packed_provenance)
    : provenance(Provenance::parse(packed_provenance)) {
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
    const HeapView heap{reader.take(run.heap_units, kHeapUnitBytes), run.first_ref,
                        layout.is_lean ? HeapForm::kLean : HeapForm::kPlain};
    runs.push_back({run, {rows.data(), layout.row_bytes, run.row_count, heap}});
    require_format(run.row_count && (rows[rows.size() - layout.row_bytes] & kGhost),
                   "a block does not end with a ghost row");
  }
  require_format(reader.rest().empty(), "a write batch is longer than it claims");
  check_items();
  check_provenance();
}

void WriteBatch::check_items() {
  std::vector<u32> next_rows(runs.size());
  bool rows_rise = true;
  for (size_t index = 0; index < items.size(); ++index) {
    const WrittenItem item = items[index];
    require_format(item.run < runs.size(), "an item is in no run");
    Run& run = runs[item.run];
    require_format(item.row < run.head.first_row + run.head.row_count - 1, "an item has no step");
    require_format(std::isnan(item.priority) || is_valid_priority(item.priority),
                   "a priority is out of range");
    require_format(states.size() == 0 || states[index].is_valid(), "an item's state is invalid");
    require_format(
        item.row < run.head.first_row || !(run.rows.flags(item.row - run.head.first_row) & kGhost),
        "an item starts at a ghost row");
    rows_rise &= item.row >= std::exchange(next_rows[item.run], item.row + 1);
    run.first_item = std::min(run.first_item, item.row);
    ++run.item_count;
  }
  if (rows_rise) return;
  std::vector<std::pair<u32, u32>> starts(items.size());
  for (size_t index = 0; index < items.size(); ++index) {
    starts[index] = {items[index].run, items[index].row};
  }
  std::ranges::sort(starts);
  require_format(std::ranges::adjacent_find(starts) == starts.end(), "two items start at one row");
}

void WriteBatch::check_provenance() {
  auto& [places, starts, jumps, arrivals] = provenance;
  require_format(
      (places.empty() ? starts.empty() && jumps.empty() : places.size() == runs.size()) &&
          (arrivals.empty() || arrivals.size() == items.size()),
      "a provenance is not that of its write batch");
  if (std::ranges::any_of(arrivals, [](u64 arrival) { return arrival > kMaxArrival; })) {
    arrivals.clear();
  }
  const auto is_too_far = [](const auto& each) { return each.position > kMaxPosition; };
  if (std::ranges::any_of(places, is_too_far) || std::ranges::any_of(jumps, is_too_far)) {
    places.clear();
    starts.clear();
    jumps.clear();
  }
  for (const RunStart& start : starts) {
    require_format(start.run < runs.size(), "a count of steps is of no run");
    runs[start.run].before = start.before;
  }
  for (size_t index = 0; index < jumps.size(); ++index) {
    const RunJump& jump = jumps[index];
    require_format(jump.run < runs.size() && (index == 0 || jump.run >= jumps[index - 1].run),
                   "a jump is in no run");
    Run& run = runs[jump.run];
    const RunJump before = run.jumps.empty()
                               ? RunJump{jump.run, run.head.first_row, places[jump.run].position}
                               : run.jumps.back();
    require_format(jump.row > before.row && jump.row < run.head.first_row + run.head.row_count &&
                       jump.position >= before.position + (jump.row - before.row),
                   "a jump does not lead forward");
    run.jumps = {&jump - run.jumps.size(), run.jumps.size() + 1};
  }
}

bool WriteBatchBuilder::can_continue(const RowSource& source, const Extent& extent) const {
  const BlockCursor& cursor = source.cursor;
  const u64 begin = source.base + extent.begin;
  const bool adjoins = cursor.is_open && begin >= cursor.first_row &&
                       begin <= cursor.ghost_row + 1 && cursor.ghost_row >= source.base;
  if (!adjoins) return false;
  if (cursor.items < limits_.items && cursor.bytes < limits_.bytes) return true;
  constexpr size_t kMaxBytes = size_t{8} << 30;  // well within what a BlobRef can address
  const u64 rows = cursor.ghost_row - cursor.first_row;
  const u64 wanted_rows = kRowsPerRepeatedRow * layout_.repeated_rows;
  return rows < std::min<u64>(wanted_rows, kMaxBlockRows / 4) && cursor.bytes < kMaxBytes &&
         cursor.bytes * layout_.repeated_rows >= kNegligibleRepeatBytes * rows;
}

bool WriteBatchBuilder::add(const RowSource& source, const Extent& extent, double priority) {
  BlockCursor& cursor = source.cursor;
  const bool continues = must_follow(source, extent) || can_continue(source, extent);
  const bool needs_run = !continues || !cursor.run;
  const u32 ghost = continues ? static_cast<u32>(cursor.ghost_row - source.base) : extent.begin;
  const u32 end = std::max(extent.end, ghost + 1);
  const size_t row_bytes = packed_bytes(layout_, source.rows, ghost + !needs_run, end, !continues);
  const size_t added = row_bytes + sizeof(WrittenItem) + (needs_run ? sizeof(RunHead) : 0);
  if (!items_.empty() && bytes_ + added > max_bytes_ && !must_follow(source, extent)) return false;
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
    provenance_.places.push_back({source.key, source.base + ghost});
    if (!continues) {
      provenance_.starts.push_back({*cursor.run, source.counter.before(source.rows, ghost)});
    }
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
  HeapWriter heap{out, cursor.next_ref};
  copy_rows(layout_, run.rows, run.begin, run.begin + run.head.row_count, out,
            [&](size_t cell, BlobRef ref) {
              return cursor.copiers[cell].copy(run.rows.heap, ref, heap);
            });
  run.head.first_ref = cursor.next_ref;
  run.head.heap_units = heap.next_ref - cursor.next_ref;
  cursor.next_ref = heap.next_ref;
  cursor.run.reset();
}

PackedBatch WriteBatchBuilder::finish() {
  ByteBuffer out;
  out.reserve(bytes_);
  out.append_value(
      WriteBatchHead{static_cast<u32>(runs_.size()), static_cast<u32>(items_.size()), 0});
  out.extend(runs_.size() * sizeof(RunHead));
  out.append(bytes_of(items_));
  for (size_t index = 0; index < runs_.size(); ++index) {
    copy_run(runs_[index], out);
    store(out.data() + sizeof(WriteBatchHead) + index * sizeof(RunHead), runs_[index].head);
  }
  return {std::move(out), provenance_.packed(), items_.size()};
}

}  // namespace replaymesh
