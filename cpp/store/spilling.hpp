// A table that spills holds stubs in place of its large values, and its host keeps the values. This
// is how a write batch becomes lean, and how stubs are found again. Nothing here does any I/O.
#pragma once

#include "store/block_store.hpp"

namespace replaymesh {

// Calls visit(ref, blob) for every blob of a heap, whether or not a row refers to it.
template <class Visit>
void for_each_blob(const HeapView& heap, Visit visit) {
  for (BlobRef ref = heap.first_ref; heap.offset(ref) < heap.bytes.size();) {
    const Blob blob = heap.at(ref);
    visit(ref, blob);
    ref += static_cast<u32>(heap_units(blob.bytes.size()));
  }
}

// From the references into a plain heap to those into its lean form, or the other way round.
class OtherForm {
 public:
  explicit OtherForm(const HeapView& heap);

  // References to earlier heaps stay. Nothing for one at which no blob starts.
  std::optional<BlobRef> operator()(BlobRef ref) const;
  BlobRef end() const { return end_; }

 private:
  BlobRef first_, end_;
  std::vector<std::pair<BlobRef, BlobRef>> refs_;
};

// The large values of a plain write batch, in order, without their stubs. It checks all values.
Holes large_values(const Layout& layout, Bytes batch);
// The same batch with these values' stubs in their places.
ByteBuffer make_lean(const Layout& layout, Bytes batch, Packed<Hole> values);

// Bytes of value files, as Stub::address() counts them.
struct AddressRange {
  u64 begin;
  u64 end;
};

// The values that items need where a batch's new blocks will overlap them. Using those again saves
// room, and lets the blocks be joined, since rows count as equal only with equal stubs.
Holes values_near(const Layout& lean, const BlockStore& blocks, const WriteBatch& batch);
// In order of address, each once.
Holes values_in_file(const BlockStore& blocks, u32 file);
// The items that need a value which reaches into these ranges. They are sorted and disjoint.
std::vector<Slot> items_needing(const Layout& lean, const BlockStore& blocks,
                                std::span<const AddressRange> ranges);

}  // namespace replaymesh
