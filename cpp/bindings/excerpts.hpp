#pragma once

#include "bindings/python.hpp"
#include "store/table.hpp"

namespace replaymesh::bindings {

// Python passes one to a call that may leave holes, and reads them from it afterwards.
struct HoleList {
  Holes holes;
};

inline std::vector<u32> columns_in(py::handle packed) {
  return Borrowed(packed).as<u32>().unpacked();
}

// A memoryview, or None if it would be larger than `max_bytes`.
inline py::object excerpt_of(const Table& table, std::span<const Slot> slots,
                             std::span<const u32> columns, size_t max_bytes, ExcerptForm form,
                             Holes* holes = nullptr) {
  // Turns a count of items into work comparable with copying bytes.
  constexpr size_t kBytesPerItemOfWork = 512;
  std::optional<ByteBuffer> excerpt;
  {
    const ReleaseGilFor copying(slots.size() * kBytesPerItemOfWork);
    excerpt = table.excerpt(slots, columns, max_bytes, form, holes);
  }
  if (!excerpt && holes) holes->clear();
  return excerpt ? to_memoryview(std::move(*excerpt)) : py::none();
}

}  // namespace replaymesh::bindings
