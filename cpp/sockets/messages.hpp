// Messages of docs/formats.md as ZeroMQ frames. Only a well-formed one is read here: anything else
// goes to `protocol/wire.py`, which says what is wrong with it. Everything needs the GIL.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>

#include "sockets/libzmq.hpp"
#include "sockets/python.hpp"

namespace replaymesh::sockets {

struct Header {
  char magic[2] = {'R', 'M'};
  std::uint16_t version = 0;
  std::uint32_t body_bytes = 0;
  std::uint64_t call = 0;
};
static_assert(sizeof(Header) == 16);

inline constexpr size_t kMaxBodyBytes = 16 << 20, kSeparatePayloadBytes = 32 << 10;

// What `protocol/wire.py` says of messages.
struct Wire {
  // Takes the version, what encodes a message that leaves, and what decodes one that arrives.
  explicit Wire(Arguments given)
      : encode(Object::share(given[1])), decode(Object::share(given[2])) {
    header.version = static_cast<std::uint16_t>(checked(PyLong_AsLong(given[0])));
  }

  Header header;
  Object encode, decode;
};

// A Python object's bytes while ZeroMQ sends them. They are never changed once they are packed.
class Loan {
 public:
  explicit Loan(PyObject* object) {
    if (PyObject_GetBuffer(object, &view_, PyBUF_SIMPLE) != 0) throw PythonError();
  }
  Loan(const Loan&) = delete;
  ~Loan() { PyBuffer_Release(&view_); }

  std::span<const char> bytes() const {
    return {static_cast<const char*>(view_.buf), static_cast<size_t>(view_.len)};
  }

  static void lend(std::unique_ptr<Loan> loan, Frame& to) {
    if (!to.borrow(loan->view_.buf, loan->view_.len, give_back, loan.get())) throw std::bad_alloc();
    loan.release();
  }
  // Ends the loans that have come back.
  static void collect() {
    if (!returned_.load(std::memory_order_relaxed)) return;
    for (Loan* loan = returned_.exchange(nullptr); loan;) delete std::exchange(loan, loan->next_);
  }

  // Lives as long as the loan.
  std::shared_ptr<void> receipt;

 private:
  // On ZeroMQ's thread, which must never wait for the GIL.
  static void give_back(void*, void* hint) {
    auto* loan = static_cast<Loan*>(hint);
    loan->next_ = returned_.load();
    while (!returned_.compare_exchange_weak(loan->next_, loan)) continue;
  }

  static inline std::atomic<Loan*> returned_;
  Py_buffer view_;
  Loan* next_ = nullptr;
};

// Whatever can fail is done before the first frame is sent, or the next message would be glued to
// it.
class Outgoing {
 public:
  // The payload gets a frame of its own if it is large, or `is_lent`.
  Outgoing(const Wire& wire, PyObject* call, std::span<const char> addressee, PyObject* body,
           PyObject* payload, bool is_lent = false) {
    const auto body_bytes = bytes_in(body);
    Header header = wire.header;
    header.body_bytes = static_cast<std::uint32_t>(body_bytes.size());
    header.call = checked(PyLong_AsUnsignedLongLong(call));
    auto lent = std::make_unique<Loan>(payload);
    size = sizeof header + addressee.size() + body_bytes.size() + lent->bytes().size();
    is_lent |= lent->bytes().size() >= kSeparatePayloadBytes;
    if (!first_.allocate(size - is_lent * lent->bytes().size())) throw std::bad_alloc();
    char* to = std::copy_n(reinterpret_cast<const char*>(&header), sizeof header, first_.data());
    to = std::ranges::copy(body_bytes, std::ranges::copy(addressee, to).out).out;
    if (is_lent) {
      loan = lent.get();
      Loan::lend(std::move(lent), second_.emplace());
    } else {
      std::ranges::copy(lent->bytes(), to);
    }
  }

  enum Outcome { kSent, kRefused, kCut };
  Outcome send(void* socket) {
    if (!first_.send(socket, second_.has_value())) return kRefused;
    return !second_ || second_->send(socket, false) ? kSent : kCut;
  }

  size_t size;
  // Of a payload that has a frame of its own. It lasts until the next Loan::collect().
  Loan* loan = nullptr;

 private:
  Frame first_;
  std::optional<Frame> second_;
};

// A received frame from some offset on, as a Python buffer.
struct FrameTail {
  Frame frame;
  size_t offset;

  static inline PyTypeObject* type;

  static Object view(Frame&& frame, size_t offset) {
    if (offset == frame.size()) return Object(PyBytes_FromStringAndSize(nullptr, 0));
    return Object(
        PyMemoryView_FromObject(Instance<FrameTail>::make(type, {std::move(frame), offset})));
  }
  static int get_buffer(PyObject* self, Py_buffer* view, int flags) {
    auto& [frame, offset] = Instance<FrameTail>::of(self);
    return PyBuffer_FillInfo(view, self, frame.data() + offset, frame.size() - offset, 0, flags);
  }
};

class Incoming {
 public:
  // False if no message is there.
  bool receive(void* socket) {
    if (!frames_[0].receive(socket)) return false;
    // A third frame is enough to tell that there are too many.
    for (count_ = 1; frames_[count_ - 1].has_more();) {
      count_ = std::min<size_t>(count_ + 1, std::size(frames_));
      if (!frames_[count_ - 1].receive(socket)) break;
    }
    return true;
  }

  // Whether it is well-formed, with so many bytes of an addressee. The calls below need that.
  bool open(const Wire& wire, size_t addressee_bytes) {
    const size_t size = frames_[0].size();
    if (size < sizeof header_) return false;
    std::memcpy(&header_, frames_[0].data(), sizeof header_);
    body_at_ = sizeof header_ + addressee_bytes;
    const size_t end = body_at_ + header_.body_bytes;
    return std::memcmp(&header_, &wire.header, offsetof(Header, body_bytes)) == 0 &&
           header_.body_bytes <= kMaxBodyBytes &&
           (count_ == 1 ? end <= size : count_ == 2 && end == size);
  }
  std::uint64_t call() const { return header_.call; }
  const char* addressee() { return frames_[0].data() + sizeof header_; }
  // Null if it cannot be read.
  Object body(const Wire& wire) {
    const Object bytes(PyBytes_FromStringAndSize(frames_[0].data() + body_at_, header_.body_bytes));
    if (PyObject* body = PyObject_CallOneArg(wire.decode, bytes)) return Object(body);
    PyErr_Clear();
    return {};
  }
  Object take_payload() {
    return count_ == 2 ? FrameTail::view(std::move(frames_[1]), 0)
                       : FrameTail::view(std::move(frames_[0]), body_at_ + header_.body_bytes);
  }

  int tcp_descriptor() const { return frames_[0].tcp_descriptor(); }
  Object take_frames() {
    Object list(PyList_New(0));
    for (Frame& frame : std::span(frames_, count_)) {
      checked(PyList_Append(list, FrameTail::view(std::move(frame), 0)));
    }
    return list;
  }

 private:
  Frame frames_[3];
  size_t count_ = 0;
  Header header_;
  size_t body_at_ = 0;
};

}  // namespace replaymesh::sockets
