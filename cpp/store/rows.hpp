// A run of rows and the heap of their large values. A writer's tape, a shard's block and a drawn
// item all have this form, and the last row of each is a ghost.
#pragma once

#include "store/layout.hpp"

namespace replaymesh {

// Where a blob is in a heap, in units of 8 bytes. It may wrap round in a long-lived tape.
using BlobRef = u32;
inline constexpr BlobRef kNoBlob = UINT32_MAX;
// As the key of a raw blob: it is a mutable cell's, so it belongs to one row and is never spilled.
inline constexpr BlobRef kOverwritable = kNoBlob - 1;
inline constexpr size_t kHeapUnitBytes = 8;
inline constexpr size_t kMaxBlobBytes = (1 << 30) - 1;

// kShared occurs only in the heap of a table's block, where the blob is a SharedBlob.
enum class Encoding : u32 { kRaw, kKeyFrame, kDelta, kShared };

struct BlobHead {
  u32 encoding_and_size;
  // For a delta: the raw blob or key frame that it is read against.
  BlobRef key;
};

// In a lean heap, a larger value's head is followed by a Stub, and not by its bytes.
inline constexpr size_t kMaxKeptBytes = 256;

// Where a spilled value is.
struct Stub {
  u32 file;
  u32 offset;
  u64 checksum;

  u64 address() const { return u64{file} << 32 | offset; }
};

// A place in a message where a spilled value belongs.
struct Hole {
  u64 at;
  u64 size;
  Stub stub;
};
using Holes = std::vector<Hole>;

struct Blob {
  Encoding encoding;
  BlobRef key;
  Bytes bytes;
  // If `bytes` are a stub: the size of the value.
  u32 spilled_bytes = 0;

  bool is_overwritable() const { return encoding == Encoding::kRaw && key == kOverwritable; }
  // Whether a lean heap has a stub for it.
  bool is_spillable() const { return size() > kMaxKeptBytes && !is_overwritable(); }
  bool is_spilled() const { return spilled_bytes > 0; }
  size_t size() const { return is_spilled() ? spilled_bytes : bytes.size(); }
  Stub stub() const { return load<Stub>(bytes.data()); }
};

// Stands for a large value that has an allocation of its own.
struct SharedBlob {
  const u8* data;
  u32 encoding_and_size;
  // In its block's `shared_values`.
  u32 index;
};

inline size_t heap_units(size_t blob_bytes) {
  return (sizeof(BlobHead) + blob_bytes + kHeapUnitBytes - 1) / kHeapUnitBytes;
}

// Bytes from a peer are always plain, so they can name no address and no file.
enum class HeapForm : u8 { kPlain, kWithShared, kLean, kLeanWithShared };

struct HeapView {
  Bytes bytes;
  BlobRef first_ref = 0;
  HeapForm form = HeapForm::kPlain;

  const u8* address(BlobRef ref) const { return bytes.data() + offset(ref); }
  size_t offset(BlobRef ref) const { return size_t{ref - first_ref} * kHeapUnitBytes; }

  bool is_lean() const { return form == HeapForm::kLean || form == HeapForm::kLeanWithShared; }
  bool has_shared() const {
    return form == HeapForm::kWithShared || form == HeapForm::kLeanWithShared;
  }

  Blob at(BlobRef ref) const {
    require_format(ref != kNoBlob && offset(ref) <= bytes.size(), "a value is outside its heap");
    Reader reader(bytes.subspan(offset(ref)));
    const auto head = reader.one<BlobHead>();
    const Encoding encoding{head.encoding_and_size >> 30};
    const u32 size = head.encoding_and_size & kMaxBlobBytes;
    if (is_lean() && size > kMaxKeptBytes && !Blob{encoding, head.key, {}}.is_overwritable()) {
      return {encoding, head.key, reader.take(sizeof(Stub), 1), size};
    }
    if (has_shared() && encoding == Encoding::kShared) {
      const auto shared = reader.one<SharedBlob>();
      return {Encoding{shared.encoding_and_size >> 30},
              head.key,
              {shared.data, shared.encoding_and_size & kMaxBlobBytes}};
    }
    return {encoding, head.key, reader.take(size, 1)};
  }
};

// Appends blobs to the end of a buffer.
struct HeapWriter {
  ByteBuffer& out;
  BlobRef next_ref;
  // If set, a spilled value gets room for its bytes, which is listed here. Otherwise, its stub.
  Holes* holes = nullptr;

  BlobRef write(const Blob& blob) {
    if (next_ref == kNoBlob) {
      out.append_value(u64{0});
      ++next_ref;
    }
    const bool is_hole = holes && blob.is_spilled();
    const size_t size = blob.size(), units = heap_units(is_hole ? size : blob.bytes.size());
    u8* to = out.extend(units * kHeapUnitBytes);
    store(to + (units - 1) * kHeapUnitBytes, u64{0});  // padding must not leak old memory
    store(to, BlobHead{static_cast<u32>(blob.encoding) << 30 | static_cast<u32>(size), blob.key});
    to += sizeof(BlobHead);
    if (is_hole) {
      holes->push_back({static_cast<u64>(to - out.data()), size, blob.stub()});
    } else {
      copy_bytes(to, blob.bytes.data(), blob.bytes.size());
    }
    return std::exchange(next_ref, next_ref + static_cast<u32>(units));
  }
};

// The only blobs of a cell that rows still to come may share with the rows so far.
struct LastBlobs {
  BlobRef value = kNoBlob;
  // Its key frame, if it is a delta.
  BlobRef key = kNoBlob;
};

// Copies one cell's blobs from heap to heap. Given them in row order, it copies a blob that
// neighbouring rows share, and a key frame that many deltas share, only once.
class BlobCopier {
 public:
  BlobCopier() = default;
  // Goes on after rows that the destination already has.
  BlobCopier(LastBlobs from, LastBlobs to) : last_{from.value, to.value}, key_{from.key, to.key} {}

  BlobRef copy(const HeapView& from, BlobRef ref, HeapWriter& to) {
    if (ref == last_.from) return last_.to;
    Blob blob = from.at(ref);
    if (blob.encoding == Encoding::kDelta) {
      if (blob.key == last_.from) key_ = last_;
      if (blob.key != key_.from) key_ = {blob.key, to.write(from.at(blob.key))};
      blob.key = key_.to;
    }
    last_ = {ref, to.write(blob)};
    return last_.to;
  }

 private:
  struct Copied {
    BlobRef from = kNoBlob;
    BlobRef to = kNoBlob;
  };
  Copied last_, key_;
};

struct Rows {
  const u8* data = nullptr;
  u32 row_bytes = 1;
  u32 count = 0;
  HeapView heap;

  const u8* row(u32 index) const { return data + size_t{index} * row_bytes; }
  u8 flags(u32 index) const { return *row(index); }
  BlobRef ref(u32 index, const Cell& cell) const { return load<BlobRef>(row(index) + cell.offset); }
  u64 stamp(u32 index, const Cell& cell) const { return load<u64>(row(index) + cell.stamp_offset); }
  bool ends_episode(u32 step) const {
    return (flags(step) & (kTerminated | kTruncated)) || (flags(step + 1) & kAfterCut);
  }
  // Among the rows before `end`. The value must be in this heap.
  LastBlobs last_blobs(const Cell& cell, u32 end) const {
    const BlobRef value = last_ref(cell, end);
    if (value == kNoBlob) return {};
    const Blob blob = heap.at(value);
    return {value, blob.encoding == Encoding::kDelta ? blob.key : kNoBlob};
  }
  BlobRef last_ref(const Cell& cell, u32 end) const {
    while (end > 0 && ref(end - 1, cell) == kNoBlob) --end;
    return end > 0 ? ref(end - 1, cell) : kNoBlob;
  }
};

// Turns a copied row into a closing ghost. In its source it may be a step that no item here needs.
inline void make_ghost(const Layout& layout, u8* row) {
  *row = kGhost | (*row & kAfterCut);
  for (u32 index : layout.mutable_cells) store(row + layout.cells[index].stamp_offset, u64{0});
  for (u32 index : layout.heap_cells) {
    if (!layout.cells[index].is_paired()) store(row + layout.cells[index].offset, kNoBlob);
  }
}

// Appends the rows [begin, end), the last as a ghost, and gives their heap cells the references
// that copy(heap cell's number, reference) returns. That may append to `out` too.
template <class Copy>
void copy_rows(const Layout& layout, const Rows& rows, u32 begin, u32 end, ByteBuffer& out,
               Copy copy) {
  const size_t start = out.size(), row_bytes = layout.row_bytes;
  out.append({rows.row(begin), (end - begin) * row_bytes});
  make_ghost(layout, out.data() + out.size() - row_bytes);
  for (size_t row = 0; row < end - begin && !layout.heap_cells.empty(); ++row) {
    for (size_t index = 0; index < layout.heap_cells.size(); ++index) {
      const size_t at = start + row * row_bytes + layout.cells[layout.heap_cells[index]].offset;
      const auto ref = load<BlobRef>(out.data() + at);
      if (ref == kNoBlob) continue;
      const BlobRef copied = copy(index, ref);
      store(out.data() + at, copied);
    }
  }
}

// About what the rows [begin, end) take in a write batch, `with_keys` if they begin a run.
inline size_t packed_bytes(const Layout& layout, const Rows& rows, u32 begin, u32 end,
                           bool with_keys, bool as_lean = false) {
  size_t units = 0;
  const auto add = [&](const Blob& blob) {
    units += heap_units(as_lean ? blob.bytes.size() : blob.size());
  };
  for (u32 cell : layout.heap_cells) {
    bool lacks_key = with_keys;
    BlobRef last = kNoBlob;
    for (u32 row = begin; row < end; ++row) {
      const BlobRef ref = rows.ref(row, layout.cells[cell]);
      if (ref == kNoBlob || std::exchange(last, ref) == ref) continue;
      const Blob blob = rows.heap.at(ref);
      add(blob);
      if (std::exchange(lacks_key, false) && blob.encoding == Encoding::kDelta) {
        add(rows.heap.at(blob.key));
      }
    }
  }
  return size_t{end - begin} * layout.row_bytes + units * kHeapUnitBytes;
}

// Whether two copies of a row agree. If one only closes its run, just the paired cells must.
inline bool same_row(const Layout& layout, const Rows& left, u32 left_row, const Rows& right,
                     u32 right_row, bool one_closes) {
  if (!one_closes && left.flags(left_row) != right.flags(right_row)) return false;
  const bool only_paired = one_closes || (left.flags(left_row) & kGhost);
  return std::ranges::all_of(layout.cells, [&](const Cell& cell) {
    if (cell.storage == Storage::kFlag || (only_paired && !cell.is_paired())) return true;
    if (cell.is_mutable && left.stamp(left_row, cell) != right.stamp(right_row, cell)) return false;
    if (!cell.in_heap()) {
      return same_bytes({left.row(left_row) + cell.offset, cell.bytes},
                        {right.row(right_row) + cell.offset, cell.bytes});
    }
    const Blob one = left.heap.at(left.ref(left_row, cell));
    const Blob other = right.heap.at(right.ref(right_row, cell));
    return one.encoding == other.encoding && same_bytes(one.bytes, other.bytes) &&
           (one.encoding != Encoding::kDelta ||
            same_bytes(left.heap.at(one.key).bytes, right.heap.at(other.key).bytes));
  });
}

}  // namespace replaymesh
