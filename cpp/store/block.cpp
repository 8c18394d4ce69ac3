#include "store/block.hpp"

namespace replaymesh {

namespace {

// The allocator's header and rounding, and for a shared value its reference counts.
constexpr size_t kBytesPerAllocation = 16, kBytesPerSharedValue = 40;

bool holds(const Block& block, BlobRef ref, const HeapView& source, const Blob& blob) {
  if (ref == kNoBlob || blob.is_overwritable()) return false;
  const HeapForm form = source.is_lean() ? HeapForm::kLeanWithShared : HeapForm::kWithShared;
  const Blob held = HeapView{block.heap.bytes(), 0, form}.at(ref);
  return held.encoding == blob.encoding && held.key == blob.key &&
         same_bytes(held.bytes, blob.bytes);
}

// `blob` is at `ref` in its owner, if it has one.
BlobRef write(const Blob& blob, const Block* owner, BlobRef ref, Block& to) {
  HeapWriter heap{to.heap, static_cast<BlobRef>(to.heap.size() / kHeapUnitBytes)};
  const size_t size = blob.bytes.size();
  to.outside_bytes += blob.spilled_bytes;
  if (size < kSharedValueBytes) return heap.write(blob);
  if (owner) {
    const u8* head = owner->heap.data() + size_t{ref} * kHeapUnitBytes;
    to.shared_values.push_back(
        owner->shared_values[load<SharedBlob>(head + sizeof(BlobHead)).index]);
  } else {
    auto value = std::make_shared_for_overwrite<u8[]>(size);
    std::memcpy(value.get(), blob.bytes.data(), size);
    to.shared_values.push_back(std::move(value));
  }
  to.outside_bytes += size + kBytesPerSharedValue;
  const SharedBlob shared{to.shared_values.back().get(),
                          static_cast<u32>(blob.encoding) << 30 | static_cast<u32>(size),
                          static_cast<u32>(to.shared_values.size() - 1)};
  return heap.write(
      {Encoding::kShared, blob.key, {reinterpret_cast<const u8*>(&shared), sizeof shared}});
}

// Other blobs' keys mean nothing.
Blob read(const HeapView& heap, BlobRef ref) {
  Blob blob = heap.at(ref);
  if (blob.encoding != Encoding::kDelta && !blob.is_overwritable()) blob.key = kNoBlob;
  return blob;
}

}  // namespace

u8* Block::room_to_overwrite(BlobRef ref) {
  u8* value = heap.data() + size_t{ref} * kHeapUnitBytes + sizeof(BlobHead);
  const Encoding encoding{load<BlobHead>(value - sizeof(BlobHead)).encoding_and_size >> 30};
  if (encoding != Encoding::kShared) return value;
  auto shared = load<SharedBlob>(value);
  std::shared_ptr<u8[]>& owned = shared_values[shared.index];
  if (owned.use_count() > 1) {
    owned = std::make_shared_for_overwrite<u8[]>(shared.encoding_and_size & kMaxBlobBytes);
    shared.data = owned.get();
    store(value, shared);
  }
  return owned.get();
}

void Block::resize_slots(u32 count) {
  const size_t bytes = size_t{count} * sizeof(Slot);
  if (bytes <= slots.size()) return slots.truncate(bytes);
  const size_t added = bytes - slots.size();
  constexpr size_t kFirstBytes = 16 * sizeof(Slot);  // spares a short block several reallocations
  slots.reserve(kFirstBytes);
  std::memset(slots.extend(added), 0xFF, added);
}

u64 Block::position_of(u32 row) const {
  const auto after = std::ranges::upper_bound(jumps, row, {}, &Jump::row);
  return after == jumps.begin() ? place.position + row : after[-1].position + (row - after[-1].row);
}

u32 Block::row_at(u64 position) const {
  const auto after = std::ranges::upper_bound(jumps, position, {}, &Jump::position);
  const Jump from = after == jumps.begin() ? Jump{0, before, place.position} : after[-1];
  const u32 end = after == jumps.end() ? row_count : after->row;
  const u64 distance = position - std::min(position, from.position);
  return from.row + static_cast<u32>(std::min<u64>(distance, end - from.row));
}

void Block::set_times(double of_first_item, double of_last_item) {
  seconds_per_row = (of_last_item - of_first_item) / std::max(1u, last_item - first_item);
  created_at = of_first_item - double{seconds_per_row} * first_item;
}

size_t Block::spare_bytes() const {
  return rows.capacity() + heap.capacity() + slots.capacity() + outside_bytes - used_bytes();
}

size_t Block::allocated_bytes() const {
  return used_bytes() + spare_bytes() + jumps.capacity() * sizeof(Jump) +
         shared_values.capacity() * sizeof(shared_values[0]) + 3 * kBytesPerAllocation;
}

void Block::release_spare(double kept_share) {
  for (ByteBuffer* buffer : {&rows, &heap, &slots}) {
    buffer->release_spare(static_cast<size_t>(kept_share * static_cast<double>(buffer->size())));
  }
  if (kept_share > 0) return;
  jumps.shrink_to_fit();
  shared_values.shrink_to_fit();
}

StepCount BlockCounter::before(const Layout& layout, const Block& block, u32 row) {
  const auto after = std::ranges::upper_bound(block.jumps, row, {}, &Jump::row);
  const Jump from = after == block.jumps.begin() ? Jump{0, block.before, 0} : after[-1];
  if (block_ != &block || row_ < from.row || row_ > row) {
    block_ = &block;
    row_ = from.row;
    count_ = from.before;
  }
  return count_ = count_.after(block.view(layout), std::exchange(row_, row), row);
}

BlobRef ValueCopier::copy(const HeapView& from, const Block* owner, BlobRef ref, Block& to) {
  if (ref == last_.from) return last_.to;
  if (ref < from.first_ref) return earlier(ref);
  Blob blob = read(from, ref);
  if (blob.encoding == Encoding::kDelta) blob.key = copy_key(from, owner, blob.key, to);
  const bool is_present = last_.from == kNoBlob && holds(to, last_.to, from, blob);
  // A mutable value belongs to one row, even where a row is copied twice.
  last_.from = blob.is_overwritable() ? kNoBlob : ref;
  if (!is_present) last_.to = write(blob, owner, ref, to);
  return last_.to;
}

BlobRef ValueCopier::copy_key(const HeapView& from, const Block* owner, BlobRef ref, Block& to) {
  if (ref < from.first_ref) return earlier(ref);
  if (ref == last_.from) key_ = last_;
  if (ref == key_.from) return key_.to;
  const Blob key = read(from, ref);
  if (holds(to, last_.to, from, key)) {
    key_.to = last_.to;
  } else if (!holds(to, key_.to, from, key)) {
    key_.to = write(key, owner, ref, to);
  }
  key_.from = ref;
  return key_.to;
}

}  // namespace replaymesh
