// Just enough of Python's C API. pybind11's dispatch would cost as much as these calls do, and it
// cannot be unwound when the interpreter ends a daemon thread that sleeps in one.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <poll.h>

#include <cmath>
#include <new>
#include <span>
#include <utility>

namespace replaymesh::sockets {

// Python's error indicator has been set.
struct PythonError {};

using Arguments = std::span<PyObject* const>;

// An owned reference.
class Object {
 public:
  Object() = default;
  // Of what a call of the API has returned.
  explicit Object(PyObject* result) : object_(result) {
    if (!result) throw PythonError();
  }
  static Object share(PyObject* object) { return Object(Py_NewRef(object)); }
  Object(Object&& other) noexcept : object_(other.release()) {}
  Object& operator=(Object&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Object() { Py_XDECREF(object_); }

  operator PyObject*() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

inline Object none() { return Object::share(Py_None); }
inline Object boolean(bool value) { return Object::share(value ? Py_True : Py_False); }
inline Object integer(long long value) { return Object(PyLong_FromLongLong(value)); }

template <class T>
T checked(T value) {
  if (value == static_cast<T>(-1) && PyErr_Occurred()) throw PythonError();
  return value;
}

template <class... Objects>
Object tuple_of(const Objects&... objects) {
  return Object(PyTuple_Pack(sizeof...(objects), static_cast<PyObject*>(objects)...));
}

template <class... Objects>
Object call(PyObject* function, const Objects&... objects) {
  PyObject* const arguments[] = {objects...};
  return Object(PyObject_Vectorcall(function, arguments, sizeof...(objects), nullptr));
}

inline std::span<const char> bytes_in(PyObject* bytes) {
  const auto size = static_cast<size_t>(checked(PyBytes_Size(bytes)));
  return {PyBytes_AS_STRING(bytes), size};
}

// Without the GIL. A signal ends it early.
inline void poll_for(std::span<pollfd> descriptors, double seconds) {
  const int milliseconds = static_cast<int>(std::ceil(1e3 * std::fmin(std::fmax(seconds, 0), 1e6)));
  if (milliseconds == 0) return static_cast<void>(poll(descriptors.data(), descriptors.size(), 0));
  PyThreadState* thread = PyEval_SaveThread();
  poll(descriptors.data(), descriptors.size(), milliseconds);
  PyEval_RestoreThread(thread);
}

template <class Function>
PyObject* guarded(Function function) {
  try {
    return function().release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

inline void require_arguments(size_t given, size_t wanted) {
  if (given == wanted) return;
  PyErr_Format(PyExc_TypeError, "expected %zu arguments, got %zu", wanted, given);
  throw PythonError();
}

// A Python type whose instances hold a T.
template <class T>
struct Instance {
  PyObject_HEAD T value;

  static T& of(PyObject* self) { return reinterpret_cast<Instance*>(self)->value; }

  static Object make(PyTypeObject* type, T&& value) {
    Object self(type->tp_alloc(type, 0));
    new (&of(self)) T(std::move(value));
    return self;
  }
  static PyObject* construct(PyTypeObject* type, PyObject* tuple, PyObject*) {
    return guarded([&] {
      require_arguments(PyTuple_GET_SIZE(tuple), T::kArguments);
      return make(type, T(Arguments(&PyTuple_GET_ITEM(tuple, 0), T::kArguments)));
    });
  }
  static void destroy(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    of(self).~T();
    type->tp_free(self);
    Py_DECREF(type);
  }

  template <Object (T::*kMethod)(Arguments), size_t kCount>
  static PyMethodDef method(const char* name) {
    const auto function = +[](PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
      return guarded([&] {
        require_arguments(count, kCount);
        return (of(self).*kMethod)(Arguments(arguments, kCount));
      });
    };
    return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL,
            nullptr};
  }
};

}  // namespace replaymesh::sockets
