// A block holds rows of one stream, in order, and knows which item starts at each. Every item has
// all the rows that it needs in its block, so neighbouring blocks repeat some.
#pragma once

#include <memory>

#include "store/age_order.hpp"
#include "store/write_batch.hpp"

namespace replaymesh {

// A value of this size has an allocation of its own, so that rebuilding a block does not copy it.
// Smaller ones are written and drawn faster from one stretch of memory.
inline constexpr size_t kSharedValueBytes = 16 << 10;
inline constexpr u32 kNoRow = UINT32_MAX;

// From this row on, positions and steps count from others.
struct Jump {
  u32 row;
  StepCount before;
  u64 position;
};

struct alignas(kLineBytes) Block {
  // What a draw reads fills the first cache line.
  ByteBuffer rows;
  ByteBuffer heap;
  u32 row_count = 0;
  float seconds_per_row = 0;
  double created_at = 0;

  // Of row 0.
  StreamPlace place{};
  StepCount before;
  std::vector<Jump> jumps;
  std::vector<std::shared_ptr<u8[]>> shared_values;
  // Of the values outside its heap: shared ones, or spilled ones.
  size_t outside_bytes = 0;

  // What each item's coming and going changes is last, next to StoredBlock's accounts of it.
  // A Slot for each row, or kNoSlot.
  ByteBuffer slots;
  u32 items = 0;
  // The rows of its first and last items.
  u32 first_item = kNoRow;
  u32 last_item = 0;

  Rows view(const Layout& layout) const {
    const HeapForm form = layout.is_lean ? HeapForm::kLeanWithShared : HeapForm::kWithShared;
    return {rows.data(), layout.row_bytes, row_count, {heap.bytes(), 0, form}};
  }
  // Where a mutable cell's value is, which no other block shares. Its bytes may be undefined.
  u8* room_to_overwrite(BlobRef ref);
  Slot slot(u32 row) const { return load<Slot>(slots.data() + size_t{row} * sizeof(Slot)); }
  void set_slot(u32 row, Slot slot) { store(slots.data() + size_t{row} * sizeof(Slot), slot); }
  void resize_slots(u32 count);
  void add_item(u32 row, Slot slot) {
    set_slot(row, slot);
    ++items;
    first_item = std::min(first_item, row);
    last_item = std::max(last_item, row);
  }

  u64 position_of(u32 row) const;
  // The first row that is not before this position, or row_count.
  u32 row_at(u64 position) const;
  u64 end_position() const { return position_of(row_count - 1) + 1; }
  // No row is left out from this one on.
  u32 last_jump_row() const { return jumps.empty() ? 0 : jumps.back().row; }

  double time_of(u32 row) const { return created_at + double{seconds_per_row} * row; }
  void set_times(double of_first_item, double of_last_item);

  size_t used_bytes() const { return rows.size() + heap.size() + slots.size() + outside_bytes; }
  size_t spare_bytes() const;
  size_t allocated_bytes() const;
  // Keeps room to grow by this share.
  void release_spare(double kept_share);
};

// Counts the steps before blocks' rows. Asked in rising order, it reads each row once.
class BlockCounter {
 public:
  StepCount before(const Layout& layout, const Block& block, u32 row);

 private:
  const Block* block_ = nullptr;
  u32 row_ = 0;
  StepCount count_;
};

// Copies one cell's blobs into a block, as BlobCopier does, and shares the large ones.
class ValueCopier {
 public:
  // `present` are the block's last blobs, which blobs with equal bytes need not repeat.
  explicit ValueCopier(LastBlobs present = {})
      : last_{kNoBlob, present.value}, key_{kNoBlob, present.key} {}

  // The next blobs are from another heap.
  void change_source() { last_.from = key_.from = kNoBlob; }
  // The source continues a heap whose last blobs had these references there.
  void continue_source(LastBlobs earlier) {
    earlier_[0] = {earlier.value, last_.to};
    earlier_[1] = {earlier.key, key_.to};
    last_.to = key_.to = kNoBlob;
  }
  // `owner` is the block that `from` belongs to, if any.
  BlobRef copy(const HeapView& from, const Block* owner, BlobRef ref, Block& to);

 private:
  struct Copied {
    BlobRef from = kNoBlob;
    BlobRef to = kNoBlob;
  };
  BlobRef earlier(BlobRef ref) const { return earlier_[ref != earlier_[0].from].to; }
  BlobRef copy_key(const HeapView& from, const Block* owner, BlobRef ref, Block& to);

  Copied last_, key_, earlier_[2];
};

}  // namespace replaymesh
