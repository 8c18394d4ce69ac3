// The `replaymesh.transport._sockets` extension. `_sockets.pyi` describes it.

#include "sockets/dealers.hpp"
#include "sockets/router.hpp"

namespace replaymesh::sockets {

namespace {

template <class T>
Object new_type(const char* name, unsigned flags, PyType_Slot first, PyType_Slot second = {}) {
  PyType_Slot slots[] = {
      {Py_tp_dealloc, reinterpret_cast<void*>(Instance<T>::destroy)}, first, second, {}};
  PyType_Spec spec{name, sizeof(Instance<T>), 0, flags, slots};
  return Object(PyType_FromSpec(&spec));
}

template <class T>
Object new_class(const char* name, PyMethodDef* methods) {
  return new_type<T>(name, Py_TPFLAGS_DEFAULT, {Py_tp_methods, methods},
                     {Py_tp_new, reinterpret_cast<void*>(Instance<T>::construct)});
}

using D = Instance<Dealers>;
PyMethodDef dealer_methods[] = {
    D::method<&Dealers::add, 4>("add"),
    D::method<&Dealers::remove, 1>("remove"),
    D::method<&Dealers::send, 5>("send"),
    D::method<&Dealers::receive, 0>("receive"),
    D::method<&Dealers::block, 1>("block"),
    D::method<&Dealers::may_sleep, 0>("may_sleep"),
    {},
};

using R = Instance<Router>;
PyMethodDef router_methods[] = {
    R::method<&Router::admit, 2>("admit"),
    R::method<&Router::watch, 1>("watch"),
    R::method<&Router::wait, 1>("wait"),
    R::method<&Router::receive, 0>("receive"),
    R::method<&Router::send, 5>("send"),
    R::method<&Router::hold, 1>("hold"),
    R::method<&Router::unsent_bytes, 0>("unsent_bytes"),
    R::method<&Router::unsent, 0>("unsent"),
    {},
};

void load_libzmq() {
  const Object backend(PyImport_ImportModule("zmq.backend.cython._zmq"));
  const Object path(PyUnicode_EncodeFSDefault(Object(PyModule_GetFilenameObject(backend))));
  if (const char* missing = zmq.load(PyBytes_AsString(path))) {
    PyErr_Format(PyExc_ImportError, "this build of pyzmq does not offer %s: install its wheel",
                 missing);
    throw PythonError();
  }
}

Object new_module() {
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "_sockets", {}, -1, {}, {}, {}, {}, {}};
  load_libzmq();
  Object module(PyModule_Create(&definition));
  Object tail =
      new_type<FrameTail>("_sockets.FrameTail", Py_TPFLAGS_DISALLOW_INSTANTIATION,
                          {Py_bf_getbuffer, reinterpret_cast<void*>(FrameTail::get_buffer)});
  FrameTail::type = reinterpret_cast<PyTypeObject*>(tail.release());
  const auto add = [&](const char* name, const Object& value) {
    checked(PyModule_AddObjectRef(module, name, value));
  };
  add("Dealers", new_class<Dealers>("_sockets.Dealers", dealer_methods));
  add("Router", new_class<Router>("_sockets.Router", router_methods));
  add("GREETING", Object(PyLong_FromUnsignedLongLong(Dealers::kGreeting)));
  return module;
}

}  // namespace

}  // namespace replaymesh::sockets

PyMODINIT_FUNC PyInit__sockets() {
  return replaymesh::sockets::guarded(replaymesh::sockets::new_module);
}
