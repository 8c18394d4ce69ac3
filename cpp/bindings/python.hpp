// What the binding files share: passing memory to and from Python, and the GIL.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "store/bytes.hpp"

namespace replaymesh::bindings {

namespace py = pybind11;

void bind_layout(py::module_& module);
void bind_write_queue(py::module_& module);
void bind_table(py::module_& module);
void bind_batches(py::module_& module);
void bind_updates(py::module_& module);
void bind_write_batches(py::module_& module);
void bind_spilling(py::module_& module);
void bind_steps(py::module_& module);
void bind_overwrites(py::module_& module);
void bind_stages(py::module_& module);

// A Python object's contiguous bytes. It must be destroyed with the GIL held.
class Borrowed {
 public:
  explicit Borrowed(py::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_SIMPLE) != 0) throw py::error_already_set();
  }
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() { PyBuffer_Release(&view_); }

  Bytes bytes() const {
    return {static_cast<const u8*>(view_.buf), static_cast<size_t>(view_.len)};
  }
  template <class T>
  Packed<T> as() const {
    return Packed<T>(bytes());
  }

 private:
  Py_buffer view_;
};

// Getting the GIL back can take milliseconds if another thread is busy, so it is let go only for
// work of at least that order.
class ReleaseGilFor {
 public:
  explicit ReleaseGilFor(size_t bytes) {
    if (bytes >= kWorthwhileBytes) release_.emplace();
  }

 private:
  static constexpr size_t kWorthwhileBytes = 512 << 10;
  std::optional<py::gil_scoped_release> release_;
};

// Without a copy.
inline py::object to_memoryview(ByteBuffer&& buffer) {
  auto* owned = new ByteBuffer(std::move(buffer));
  const py::capsule owner(owned, [](void* pointer) { delete static_cast<ByteBuffer*>(pointer); });
  return py::memoryview(py::array_t<u8>(owned->size(), owned->data(), owner));
}

inline py::bytes to_bytes(Bytes bytes) {
  return py::bytes(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

inline py::bytes to_bytes(const ByteBuffer& buffer) { return to_bytes(buffer.bytes()); }

template <class T>
py::bytes to_bytes(const std::vector<T>& values) {
  return py::bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
}

// The enumerator whose place in `names` has this name.
template <class Enum>
Enum enum_named(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw py::value_error("unknown name " + name);
  return static_cast<Enum>(found - names.begin());
}

}  // namespace replaymesh::bindings
