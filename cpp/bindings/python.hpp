// What the binding files share: passing memory to and from Python, and the GIL.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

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

// Runs a call of Python's C API that may wait for the GIL. At its exit, Python before 3.14 ends a
// daemon thread there by unwinding it. That aborts the process in a destructor, and elsewhere frees
// objects without the GIL. So the thread sleeps instead, as it does in later releases.
template <class Call>
auto or_sleep_at_exit(Call call) {
  try {
    return call();
  } catch (...) {
    while (true) pause();
  }
}

template <class... Arguments>
py::object call_python(py::handle function, Arguments&&... given) {
  const py::tuple arguments = py::make_tuple(std::forward<Arguments>(given)...);
  PyObject* result =
      or_sleep_at_exit([&] { return PyObject_Call(function.ptr(), arguments.ptr(), nullptr); });
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Getting the GIL back can take milliseconds if another thread is busy, so it is let go only for
// work of at least that order.
class ReleaseGilFor {
 public:
  static constexpr size_t kAnyWait = SIZE_MAX;

  explicit ReleaseGilFor(size_t bytes)
      : thread_(bytes >= kWorthwhileBytes ? PyEval_SaveThread() : nullptr) {}
  ReleaseGilFor(const ReleaseGilFor&) = delete;
  ~ReleaseGilFor() {
    if (thread_) or_sleep_at_exit([&] { PyEval_RestoreThread(thread_); });
  }

 private:
  static constexpr size_t kWorthwhileBytes = 512 << 10;
  PyThreadState* thread_;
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
