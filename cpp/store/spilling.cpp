#include "store/spilling.hpp"

namespace replaymesh {

namespace {

// Calls visit(blob) for the spilled values that a row needs. A closing ghost needs the paired ones.
template <class Visit>
void for_each_spilled(const Layout& layout, const Rows& rows, u32 row, bool closes, Visit visit) {
  for (u32 index : layout.heap_cells) {
    const BlobRef ref = rows.ref(row, layout.cells[index]);
    if (ref == kNoBlob || (closes && !layout.cells[index].is_paired())) continue;
    const Blob blob = rows.heap.at(ref);
    if (blob.is_spilled()) visit(blob);
    if (blob.encoding != Encoding::kDelta) continue;
    if (const Blob key = rows.heap.at(blob.key); key.is_spilled()) visit(key);
  }
}

void check_values(const Layout& layout, const Run& run) {
  const OtherForm lean(run.rows.heap);
  const auto check = [&](BlobRef ref, const Cell& cell) {
    require_format(lean(ref).has_value(), "a value starts within another");
    const Blob blob = run.rows.heap.at(ref);
    require_format(fits(blob, cell), "a value does not fit its field");
    return blob;
  };
  for (u32 index : layout.heap_cells) {
    const Cell& cell = layout.cells[index];
    BlobRef last = kNoBlob, key = kNoBlob;
    for (u32 row = 0; row < run.rows.count; ++row) {
      const BlobRef ref = run.rows.ref(row, cell);
      if (ref == kNoBlob || ref < run.head.first_ref || std::exchange(last, ref) == ref) continue;
      const Blob blob = check(ref, cell);
      if (blob.encoding != Encoding::kDelta || blob.key < run.head.first_ref) continue;
      if (std::exchange(key, blob.key) != blob.key) check(key, cell);
    }
  }
}

Hole hole_for(const Blob& spilled) { return {0, spilled.size(), spilled.stub()}; }

}  // namespace

OtherForm::OtherForm(const HeapView& heap) : first_(heap.first_ref), end_(heap.first_ref) {
  for_each_blob(heap, [&](BlobRef ref, const Blob& blob) {
    refs_.emplace_back(ref, end_);
    const bool becomes_stub = blob.is_spillable() && !blob.is_spilled();
    end_ += static_cast<u32>(heap_units(becomes_stub ? sizeof(Stub) : blob.size()));
  });
}

std::optional<BlobRef> OtherForm::operator()(BlobRef ref) const {
  if (ref == kNoBlob || ref < first_) return ref;
  const auto found = std::ranges::lower_bound(refs_, std::pair(ref, BlobRef{0}));
  if (found == refs_.end() || found->first != ref) return std::nullopt;
  return found->second;
}

Holes large_values(const Layout& layout, Bytes bytes) {
  const WriteBatch batch(layout, bytes);
  Holes values;
  for (const Run& run : batch.runs) {
    check_values(layout, run);
    for_each_blob(run.rows.heap, [&](BlobRef, const Blob& blob) {
      if (!blob.is_spillable()) return;
      values.push_back({static_cast<u64>(blob.bytes.data() - bytes.data()), blob.size(), {}});
    });
  }
  return values;
}

ByteBuffer make_lean(const Layout& layout, Bytes bytes, Packed<Hole> values) {
  const WriteBatch batch(layout, bytes);
  ByteBuffer out;
  out.append(batch.runs.empty() ? bytes : Bytes{bytes.data(), batch.runs[0].rows.data});
  size_t taken = 0;
  for (size_t number = 0; number < batch.runs.size(); ++number) {
    const Run& run = batch.runs[number];
    const OtherForm lean(run.rows.heap);
    const auto translate = [&](BlobRef ref) { return lean(ref).value_or(kNoBlob); };
    const size_t start = out.size(), row_bytes = layout.row_bytes;
    out.append({run.rows.data, run.rows.count * row_bytes});
    for (size_t row = start; row < out.size(); row += row_bytes) {
      for (u32 cell : layout.heap_cells) {
        u8* ref = out.data() + row + layout.cells[cell].offset;
        store(ref, translate(load<BlobRef>(ref)));
      }
    }
    HeapWriter heap{out, run.head.first_ref};
    for_each_blob(run.rows.heap, [&](BlobRef, Blob blob) {
      if (blob.encoding == Encoding::kDelta) blob.key = translate(blob.key);
      Stub stub;
      if (blob.is_spillable()) {
        require_format(taken < values.size(), "a large value lacks its stub");
        stub = values[taken++].stub;
        blob = {blob.encoding,
                blob.key,
                {reinterpret_cast<const u8*>(&stub), sizeof stub},
                static_cast<u32>(blob.size())};
      }
      heap.write(blob);
    });
    RunHead head = run.head;
    head.heap_units = heap.next_ref - head.first_ref;
    store(out.data() + sizeof(WriteBatchHead) + number * sizeof head, head);
  }
  return out;
}

Holes values_near(const Layout& lean, const BlockStore& blocks, const WriteBatch& batch) {
  Holes values;
  const StreamOrder& order = blocks.in_stream_order();
  for (size_t number = 0; number < batch.provenance.places.size(); ++number) {
    const Run& run = batch.runs[number];
    if (run.head.continues) continue;
    const auto [key, begin] = batch.provenance.places[number];
    const RunJump last = run.jumps.empty() ? RunJump{0, 0, begin} : run.jumps.back();
    const u64 end = last.position + (run.rows.count - last.row);
    auto at = order.upper_bound({{key, begin}, UINT32_MAX});
    if (at != order.begin() && std::prev(at)->first.key == key) --at;
    for (; at != order.end() && at->first.key == key; ++at) {
      const StoredBlock& block = blocks[at->second];
      const u32 end_row = block.row_at(end);
      if (end_row == 0) break;
      // The value of a row that no item needs may be gone from its file, or damaged.
      u32 row = block.row_at(begin);
      for_each_item(lean, block, 0, [&](const SourceItem& item) {
        const Extent& extent = item.extent;
        for (u32 each = std::max(row, extent.begin); each < std::min(extent.end, end_row); ++each) {
          for_each_spilled(lean, block.view(lean), row = each, each + 1 == extent.end,
                           [&](const Blob& blob) { values.push_back(hole_for(blob)); });
        }
        return extent.begin < end_row;
      });
    }
  }
  return values;
}

Holes values_in_file(const BlockStore& blocks, u32 file) {
  Holes values;
  blocks.for_each_block_in_files(file, file, [&](const Block& block) {
    for_each_blob({block.heap.bytes(), 0, HeapForm::kLean}, [&](BlobRef, const Blob& blob) {
      if (blob.is_spilled() && blob.stub().file == file) values.push_back(hole_for(blob));
    });
  });
  const auto offset = [](const Hole& value) { return value.stub.offset; };
  std::ranges::sort(values, {}, offset);
  // Clang 14 cannot compile the subrange that std::ranges::unique returns.
  const auto are_same = [&](const Hole& a, const Hole& b) { return offset(a) == offset(b); };
  values.erase(std::unique(values.begin(), values.end(), are_same), values.end());
  return values;
}

std::vector<Slot> items_needing(const Layout& lean, const BlockStore& blocks,
                                std::span<const AddressRange> ranges) {
  std::vector<Slot> slots;
  if (ranges.empty()) return slots;
  const auto file_at = [](u64 address) { return static_cast<u32>(address >> 32); };
  const auto visit = [&](const Block& block) {
    const auto is_hit = [&](u32 row, bool closes) {
      bool found = false;
      for_each_spilled(lean, block.view(lean), row, closes, [&](const Blob& blob) {
        const u64 address = blob.stub().address();
        const auto range = std::ranges::upper_bound(ranges, address, {}, &AddressRange::end);
        found |= range != ranges.end() && range->begin < address + blob.size();
      });
      return found;
    };
    std::vector<u32> hits_before(block.row_count + 1);
    for (u32 row = 0; row < block.row_count; ++row) {
      hits_before[row + 1] = hits_before[row] + is_hit(row, false);
    }
    if (hits_before.back() == 0) return;
    for_each_item(lean, block, 0, [&](const SourceItem& item) {
      const u32 ghost = item.extent.end - 1;
      if (hits_before[ghost] > hits_before[item.extent.begin] || is_hit(ghost, true)) {
        slots.push_back(item.slot);
      }
      return true;
    });
  };
  blocks.for_each_block_in_files(file_at(ranges.front().begin), file_at(ranges.back().end - 1),
                                 visit);
  return slots;
}

}  // namespace replaymesh
