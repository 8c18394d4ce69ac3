// A run of rows and the heap of their large values. A writer's tape, a shard's block and a drawn
// item all have this form, and the last row of each is a ghost.
#pragma once

#include "store/layout.hpp"

namespace replaymesh {

// Where a blob is in a heap, in units of 8 bytes. It may wrap round in a long-lived tape.
using BlobRef = u32;
inline constexpr BlobRef kNoBlob = UINT32_MAX;
inline constexpr size_t kHeapUnitBytes = 8;
inline constexpr size_t kMaxBlobBytes = (1 << 30) - 1;

enum class Encoding : u32 { kRaw, kKeyFrame, kDelta };

struct BlobHead {
  u32 encoding_and_size;
  // For a delta: the raw blob or key frame that it is read against.
  BlobRef key;
};

struct Blob {
  Encoding encoding;
  BlobRef key;
  Bytes bytes;
};

inline size_t heap_units(size_t blob_bytes) {
  return (sizeof(BlobHead) + blob_bytes + kHeapUnitBytes - 1) / kHeapUnitBytes;
}

struct HeapView {
  Bytes bytes;
  BlobRef first_ref = 0;

  const u8* address(BlobRef ref) const { return bytes.data() + offset(ref); }
  size_t offset(BlobRef ref) const { return size_t{ref - first_ref} * kHeapUnitBytes; }

  Blob at(BlobRef ref) const {
    require_format(ref != kNoBlob && offset(ref) <= bytes.size(), "a value is outside its heap");
    Reader reader(bytes.subspan(offset(ref)));
    const auto head = reader.one<BlobHead>();
    return {Encoding{head.encoding_and_size >> 30}, head.key,
            reader.take(head.encoding_and_size & kMaxBlobBytes, 1)};
  }
};

// Appends blobs to the end of a buffer.
struct HeapWriter {
  ByteBuffer& out;
  BlobRef next_ref;

  BlobRef write(const Blob& blob) {
    if (next_ref == kNoBlob) {
      out.append_value(u64{0});
      ++next_ref;
    }
    const size_t size = blob.bytes.size(), units = heap_units(size);
    u8* to = out.extend(units * kHeapUnitBytes);
    store(to + (units - 1) * kHeapUnitBytes, u64{0});  // padding must not leak old memory
    store(to, BlobHead{static_cast<u32>(blob.encoding) << 30 | static_cast<u32>(size), blob.key});
    copy_bytes(to + sizeof(BlobHead), blob.bytes.data(), size);
    return std::exchange(next_ref, next_ref + static_cast<u32>(units));
  }
};

// Copies one cell's blobs from heap to heap. Given them in row order, it copies a blob that
// neighbouring rows share, and a key frame that many deltas share, only once.
class BlobCopier {
 public:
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
  bool ends_episode(u32 step) const {
    return (flags(step) & (kTerminated | kTruncated)) || (flags(step + 1) & kAfterCut);
  }
};

}  // namespace replaymesh
