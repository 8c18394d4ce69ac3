// The part of BlockStore that checks a write batch's rows, and takes them in.

#include "store/block_store.hpp"
#include "store/random.hpp"
#include "store/spilling.hpp"

namespace replaymesh {

u32 BlockStore::find_open(Lane lane, const Run& run) const {
  const auto streams = open_by_stream_.find(lane);
  if (streams == open_by_stream_.end()) return 0;
  const auto found = streams->second.find(run.head.stream);
  if (found == streams->second.end()) return 0;
  const StoredBlock& block = blocks_[found->second];
  const RunHead& head = run.head;
  const u32 rows_back = head.first_row - std::min(head.first_row, run.first_item);
  const bool adjoins = head.first_row == block.open->ghost_row &&
                       head.first_ref == block.open->next_ref &&
                       rows_back < block.row_count - block.last_jump_row();
  const bool has_room = block.row_count + head.row_count <= kMaxBlockRows &&
                        block.heap.size() / kHeapUnitBytes + head.heap_units < kNoBlob;
  return adjoins && has_room ? found->second : 0;
}

// Draws rely on these checks. Returns the bytes that the run will add to its block's heap.
size_t BlockStore::check_values(const Run& run, u32 block) const {
  size_t sent_units = 0, kept_units = 0;
  if (layout_.is_lean) {
    for_each_blob(run.rows.heap, [](BlobRef, const Blob& blob) {
      // So that this file's addresses, and those of the files after it, fit 64 bits.
      require_format(!blob.is_spilled() || blob.stub().file <= INT32_MAX, "a stub names no file");
    });
  }
  for (size_t index = 0; index < layout_.heap_cells.size(); ++index) {
    const Cell& cell = layout_.cells[layout_.heap_cells[index]];
    const auto check_earlier = [&](BlobRef ref, bool is_key) {
      const LastBlobs theirs = blocks_[block].open->last_blobs[index];
      const LastBlobs mine = rows(block).last_blobs(cell, blocks_[block].row_count);
      const Blob blob = rows(block).heap.at(ref == theirs.value ? mine.value
                                            : ref == theirs.key ? mine.key
                                                                : kNoBlob);
      require_format(!is_key || blob.encoding != Encoding::kDelta, "a key frame is invalid");
    };
    const auto check_new = [&](BlobRef ref) {
      const Blob blob = run.rows.heap.at(ref);
      const size_t size = blob.bytes.size();
      sent_units += heap_units(size);
      kept_units += heap_units(size < kSharedValueBytes ? size : sizeof(SharedBlob));
      // Each use of a value but by neighbouring rows makes a copy, which must not multiply it.
      require_format(sent_units <= run.head.heap_units, "rows that are apart share a value");
      require_format(fits(blob, cell), "a value does not fit its field");
      return blob;
    };
    BlobRef last = kNoBlob, key = kNoBlob;
    for (u32 row = 0; row < run.rows.count; ++row) {
      const BlobRef ref = run.rows.ref(row, cell);
      if ((run.rows.flags(row) & kGhost) && !cell.is_paired()) {
        require_format(ref == kNoBlob, "a ghost row holds a value that is no next_ field's");
      } else if (cell.is_mutable) {
        require_format(ref >= run.head.first_ref && std::exchange(last, ref) != ref,
                       "two rows share a mutable value");
        check_new(ref);
      } else if (ref < run.head.first_ref) {
        check_earlier(ref, false);
      } else if (ref != last || ref == kNoBlob) {
        const Blob blob = check_new(ref);
        if (blob.encoding == Encoding::kDelta && blob.key < run.head.first_ref) {
          check_earlier(blob.key, true);
        } else if (blob.encoding == Encoding::kDelta && (blob.key != key || key == kNoBlob)) {
          key = blob.key;
          const Blob key_blob = key == last ? run.rows.heap.at(key) : check_new(key);
          require_format(key_blob.encoding != Encoding::kDelta, "a key frame is invalid");
        }
        last = ref;
      }
    }
  }
  return kept_units * kHeapUnitBytes;
}

std::optional<std::vector<RunTarget>> BlockStore::append(const WriteBatch& batch, Lane lane,
                                                         double now, u64 seed) {
  std::vector<RunTarget> targets(batch.runs.size());
  std::vector<size_t> heap_bytes(layout_.heap_cells.empty() ? 0 : targets.size());
  std::vector<u32> continued;
  bool reaches_back = false;
  for (size_t index = 0; index < targets.size(); ++index) {
    const Run& run = batch.runs[index];
    if (run.head.continues) {
      const u32 found = find_open(lane, run);
      if (found == 0) return std::nullopt;
      const StoredBlock& block = blocks_[found];
      targets[index] = {found, block.row_count - 1 - run.head.first_row};
      if (targets.size() > 1) continued.push_back(found);
      reaches_back |= run.first_item < run.head.first_row;
      require_format(
          run.jumps.empty() || run.jumps[0].position + 1 >=
                                   block.end_position() + (run.jumps[0].row - run.head.first_row),
          "a jump does not lead forward");
    }
    if (!heap_bytes.empty()) heap_bytes[index] = check_values(run, targets[index].block);
  }
  std::ranges::sort(continued);
  require_format(std::ranges::adjacent_find(continued) == continued.end(),
                 "a write batch continues one block twice");
  for (size_t index = 0; reaches_back && index < batch.items.size(); ++index) {
    const WrittenItem item = batch.items[index];
    if (item.row >= batch.runs[item.run].head.first_row) continue;
    const auto [block, shift] = targets[item.run];
    require_format(!(rows(block).flags(item.row + shift) & kGhost),
                   "an item starts at a ghost row");
    require_format(blocks_[block].slot(item.row + shift) == kNoSlot, "two items start at one row");
  }

  // Continued blocks go first, since a stream's new block closes its old one.
  const std::vector<StreamPlace>& places = batch.provenance.places;
  for (const bool continues : {true, false}) {
    for (size_t index = 0; index < targets.size(); ++index) {
      const Run& run = batch.runs[index];
      if ((run.head.continues != 0) != continues) continue;
      if (!continues) targets[index].block = open(lane, run.head.stream);
      StoredBlock& block = blocks_[targets[index].block];
      if (!continues) {
        block.place = places.empty() ? StreamPlace{mixed(seed, index), 0} : places[index];
        block.before = run.before;
        block.created_at = now;
        block.is_as_written = batch.states.size() == 0;
      }
      extend(targets[index].block, run, heap_bytes.empty() ? 0 : heap_bytes[index]);
      block.seconds_per_row = (now - block.created_at) / block.row_count;
    }
  }
  return targets;
}

u32 BlockStore::adopt(Block&& block) {
  const u32 index = allocate();
  static_cast<Block&>(blocks_[index]) = std::move(block);
  blocks_[index].is_as_written = true;
  make_pending(index, /*may_join=*/true);
  recount(index);
  widen_versions(index, 0);
  return index;
}

void BlockStore::check_alone(const WriteBatch& batch) const {
  for (const Run& run : batch.runs) {
    require_format(!run.head.continues, "an update does not stand alone");
    check_values(run, 0);
  }
}

u32 BlockStore::allocate() {
  if (free_blocks_.empty()) {
    blocks_.emplace_back();
    return static_cast<u32>(blocks_.size() - 1);
  }
  const u32 index = free_blocks_.back();
  free_blocks_.pop_back();
  return index;
}

u32 BlockStore::open(Lane lane, u32 stream) {
  const u32 index = allocate();
  StoredBlock& block = blocks_[index];
  const u32 old = std::exchange(open_by_stream_[lane][stream], index);
  if (old == 0) {
    block.open = std::make_unique<OpenEnd>(OpenEnd{lane, stream, 0, 0, {}});
    ++open_count_;
  } else {
    // A stream's blocks tend to be alike, and growing one step by step copies it several times.
    StoredBlock& last = blocks_[old];
    const size_t bytes = last.used_bytes() - last.outside_bytes;
    if (last.is_as_written && spare_bytes_ + bytes <= allowed_spare_bytes()) {
      block.rows.reserve(last.rows.size());
      block.heap.reserve(last.heap.size());
      block.slots.reserve(last.slots.size());
    }
    block.open = std::move(last.open);
    block.follows = old;
    note_closed(old);
  }
  block.open->last_blobs.assign(layout_.heap_cells.size(), {});
  return index;
}

void BlockStore::extend(u32 index, const Run& run, size_t heap_bytes) {
  StoredBlock& block = blocks_[index];
  OpenEnd& end = *block.open;
  make_pending(index, /*may_join=*/block.row_count == 0);
  copiers_.clear();
  for (size_t number = 0; number < layout_.heap_cells.size(); ++number) {
    const Cell& cell = layout_.cells[layout_.heap_cells[number]];
    copiers_.emplace_back(rows(index).last_blobs(cell, block.row_count))
        .continue_source(end.last_blobs[number]);
    end.last_blobs[number] = run.last_blobs(cell, end.last_blobs[number]);
  }
  block.heap.make_room(heap_bytes);

  const u32 start = block.row_count - (block.row_count > 0), shift = start - run.head.first_row;
  const size_t kept_bytes = size_t{start} * layout_.row_bytes;
  ghost_.assign(block.rows.data() + kept_bytes, block.rows.data() + block.rows.size());
  try {
    block.resize_slots(start + run.rows.count);
    block.rows.truncate(kept_bytes);
    copy_rows(layout_, run.rows, 0, run.rows.count, block.rows, [&](size_t cell, BlobRef ref) {
      return copiers_[cell].copy(run.rows.heap, nullptr, ref, block);
    });
  } catch (const std::bad_alloc&) {
    // The block's items still need its closing ghost.
    block.rows.truncate(kept_bytes);
    block.rows.append(ghost_);
    close(index);
    throw;
  }
  block.row_count = start + run.rows.count;
  for (const RunJump& jump : run.jumps) {
    block.jumps.push_back({jump.row + shift, jump.before, jump.position});
  }
  end.ghost_row = run.head.first_row + run.rows.count - 1;
  end.next_ref = run.head.first_ref + run.head.heap_units;
  if (layout_.is_lean) {
    // The writer goes on from the plain batch that it sent.
    const OtherForm as_sent(run.rows.heap);
    end.next_ref = as_sent.end();
    for (auto& [value, key] : end.last_blobs) {
      value = as_sent(value).value_or(kNoBlob);
      key = as_sent(key).value_or(kNoBlob);
    }
  }

  if (spare_bytes_ - block.counted_spare_bytes + block.spare_bytes() > allowed_spare_bytes()) {
    block.release_spare(1.0 / 16);
  }
  recount(index);
  widen_versions(index, std::min(run.first_item, run.head.first_row) + shift);
}

// Takes note of the steps from `first_row` on.
void BlockStore::widen_versions(u32 index, u32 first_row) {
  if (!layout_.rules.policy_version) return;
  const Rows all = rows(index);
  // With stages a block has one item, which may have no version yet.
  if (stage_at(layout_, all, 0) < layout_.cell_of(*layout_.rules.policy_version).stage) return;
  VersionRange versions = blocks_[index].versions;
  u32 before = first_row;
  while (before > 0 && (all.flags(before - 1) & kGhost)) --before;
  i64 previous = before > 0 ? policy_version_at(layout_, all, before - 1) : INT64_MIN;
  bool rise = true;
  for (u32 row = first_row; row < all.count; ++row) {
    if (all.flags(row) & kGhost) continue;
    const i64 version = policy_version_at(layout_, all, row);
    rise &= version >= std::exchange(previous, version);
    versions.include(version);
  }
  blocks_[index].versions_rise &= rise;
  set_versions(index, versions);
}

void BlockStore::finish_run(u32 index, IdRange ids, u32 passed_over) {
  StoredBlock& block = blocks_[index];
  block.ids.include(ids);
  if (passed_over == 0) return;
  add_dead(index, block.used_bytes() / (size_t{block.items} + passed_over) * passed_over);
}

void BlockStore::backdate(u32 index, double now, double clock) {
  StoredBlock& block = blocks_[index];
  if (block.items == 0) return;
  const auto time_at = [&](u32 row) {
    return now - std::max(0.0, clock - unix_seconds_of(index_.arrival_of(block.slot(row))));
  };
  block.set_times(time_at(block.first_item), time_at(block.last_item));
}

}  // namespace replaymesh
