// The few calls of libzmq that a message needs. They are found in the copy that pyzmq has loaded,
// so the build needs neither its headers nor the library.
#pragma once

#include <dlfcn.h>

#include <cerrno>
#include <cstddef>

namespace replaymesh::sockets {

// From zmq.h. They are the same in every release since 4.2.
inline constexpr int kDontWait = 1, kSendMore = 2, kReadable = 1, kWritable = 2;
inline constexpr int kEventsOption = 15, kSourceDescriptorProperty = 2;

struct RawFrame {
  alignas(void*) unsigned char opaque[64];
};

struct Libzmq {
  int (*msg_init)(RawFrame*);
  int (*msg_init_size)(RawFrame*, size_t);
  int (*msg_init_data)(RawFrame*, void*, size_t, void (*)(void*, void*), void*);
  int (*msg_move)(RawFrame*, RawFrame*);
  int (*msg_close)(RawFrame*);
  void* (*msg_data)(RawFrame*);
  size_t (*msg_size)(const RawFrame*);
  int (*msg_more)(const RawFrame*);
  int (*msg_get)(const RawFrame*, int);
  int (*msg_send)(RawFrame*, void*, int);
  int (*msg_recv)(RawFrame*, void*, int);
  int (*getsockopt)(void*, int, void*, size_t*);

  // `path` is that of a loaded library which links to libzmq. Returns what is missing, or null.
  const char* load(const char* path) {
    void* library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    const char* missing = library ? nullptr : path;
    const auto find = [&]<class Function>(Function& function, const char* name) {
      if (!missing && !(function = reinterpret_cast<Function>(dlsym(library, name))))
        missing = name;
    };
    find(msg_init, "zmq_msg_init");
    find(msg_init_size, "zmq_msg_init_size");
    find(msg_init_data, "zmq_msg_init_data");
    find(msg_move, "zmq_msg_move");
    find(msg_close, "zmq_msg_close");
    find(msg_data, "zmq_msg_data");
    find(msg_size, "zmq_msg_size");
    find(msg_more, "zmq_msg_more");
    find(msg_get, "zmq_msg_get");
    find(msg_send, "zmq_msg_send");
    find(msg_recv, "zmq_msg_recv");
    find(getsockopt, "zmq_getsockopt");
    return missing;
  }

  // kReadable and kWritable. Like any call on a socket, it takes its descriptor's signal away.
  int events(void* socket) const {
    int value = 0;
    size_t size = sizeof value;
    while (getsockopt(socket, kEventsOption, &value, &size) != 0 && errno == EINTR) continue;
    return value;
  }
};

inline Libzmq zmq;

// One part of a ZeroMQ message. No call on it waits.
class Frame {
 public:
  Frame() { zmq.msg_init(&raw_); }
  Frame(Frame&& other) noexcept : Frame() { zmq.msg_move(&raw_, &other.raw_); }
  ~Frame() { zmq.msg_close(&raw_); }

  // Both are for an empty frame, and return false if memory is short. ZeroMQ calls
  // give_back(data, hint) on any thread.
  bool allocate(size_t size) { return is_made(zmq.msg_init_size(&raw_, size)); }
  bool borrow(void* data, size_t size, void (*give_back)(void*, void*), void* hint) {
    return is_made(zmq.msg_init_data(&raw_, data, size, give_back, hint));
  }

  char* data() { return static_cast<char*>(zmq.msg_data(&raw_)); }
  size_t size() const { return zmq.msg_size(&raw_); }
  bool has_more() const { return zmq.msg_more(&raw_); }
  int tcp_descriptor() const { return zmq.msg_get(&raw_, kSourceDescriptorProperty); }

  bool send(void* socket, bool has_more) {
    return succeeds([&] { return zmq.msg_send(&raw_, socket, kDontWait | kSendMore * has_more); });
  }
  bool receive(void* socket) {
    return succeeds([&] { return zmq.msg_recv(&raw_, socket, kDontWait); });
  }

 private:
  bool is_made(int result) {
    if (result != 0) zmq.msg_init(&raw_);
    return result == 0;
  }
  template <class Call>
  static bool succeeds(Call call) {
    while (call() < 0) {
      if (errno != EINTR) return false;
    }
    return true;
  }

  RawFrame raw_;
};

}  // namespace replaymesh::sockets
