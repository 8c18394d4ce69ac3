// A client's sockets, one for each shard. pyzmq opens and closes them, and the GIL guards them.
#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "sockets/messages.hpp"

namespace replaymesh::sockets {

class Dealers {
 public:
  static constexpr size_t kArguments = 4;
  // Takes what a Wire does, and the descriptor that wakes `block`.
  explicit Dealers(Arguments given)
      : wire_(given), wakeups_(static_cast<int>(checked(PyLong_AsLong(given[3])))) {}

  // Takes the shard, its socket's address and descriptor, and the addressee of its requests.
  Object add(Arguments given) {
    const auto addressee = bytes_in(given[3]);
    void* socket = PyLong_AsVoidPtr(given[1]);
    if (!socket) throw PythonError();
    dealers_.push_back({checked(PyLong_AsLong(given[0])), socket,
                        static_cast<int>(checked(PyLong_AsLong(given[2]))),
                        std::string(addressee.begin(), addressee.end())});
    return none();
  }
  Object remove(Arguments given) {
    if (const Dealer* dealer = find(given[0])) {
      dealers_.erase(dealers_.begin() + (dealer - dealers_.data()));
    }
    Loan::collect();
    return none();
  }

  // Takes the shard, the call's number, the request, its payload, and whether it may be the first
  // on its connection. Returns whether it was sent.
  Object send(Arguments given) {
    const Object body = call(wire_.encode, given[2]);
    Dealer* dealer = find(given[0]);
    if (!dealer || dealer->is_cut || !(dealer->has_sent || given[4] == Py_True)) {
      return boolean(false);
    }
    const auto outcome =
        Outgoing(wire_, given[1], dealer->addressee, body, given[3]).send(dealer->socket);
    dealer->has_sent |= outcome != Outgoing::kRefused;
    dealer->is_cut = outcome == Outgoing::kCut;
    const int events = zmq.events(dealer->socket);
    dealer->has_news = dealer->is_cut || events != (dealer->has_sent ? kWritable : 0);
    return boolean(outcome != Outgoing::kRefused);
  }

  // Returns the arrivals, and None or a list of what needs Python: each has the shard, the frames
  // of its message or None if its connection has ended, and the connection's descriptor.
  Object receive(Arguments) {
    Loan::collect();
    // Asking a socket costs as much as asking the system about all of them.
    if (dealers_.size() > 1 && !std::exchange(has_just_polled_, false)) note_signals(0, false);
    Object arrivals(PyList_New(0)), others = none();
    for (size_t place = 0; place < dealers_.size(); ++place) {
      if (dealers_[place].has_news || dealers_.size() == 1) drain(place, arrivals, others);
    }
    return tuple_of(arrivals, others);
  }

  // Takes the seconds. Another thread may use the sockets meanwhile, and must wake it after `add`.
  Object block(Arguments given) {
    const double seconds = checked(PyFloat_AsDouble(given[0]));
    if (!has_news()) {
      note_signals(seconds, true);
      has_just_polled_ = has_news();
    }
    return none();
  }
  Object may_sleep(Arguments) { return boolean(!has_news()); }

  // The number of a connection's first call, whose answer reveals its descriptor.
  static constexpr std::uint64_t kGreeting = UINT64_MAX;

 private:
  struct Dealer {
    long shard;
    void* socket;
    int descriptor;
    std::string addressee;
    bool has_sent = false;
    // A message has left only in part.
    bool is_cut = false;
    // Its descriptor signals only changes, and using the socket takes the signal away.
    bool has_news = false;
  };

  Dealer* find(PyObject* shard) {
    const auto found = std::ranges::find(dealers_, checked(PyLong_AsLong(shard)), &Dealer::shard);
    return found == dealers_.end() ? nullptr : &*found;
  }
  bool has_news() const { return std::ranges::any_of(dealers_, &Dealer::has_news); }

  void note_signals(double seconds, bool takes_wakeups) {
    std::vector<pollfd> watched;
    watched.reserve(dealers_.size() + 1);
    for (const Dealer& dealer : dealers_) watched.push_back({dealer.descriptor, POLLIN, 0});
    if (takes_wakeups) watched.push_back({wakeups_, POLLIN, 0});
    poll_for(watched, seconds);
    for (const pollfd& each : watched) {
      if (!each.revents) continue;
      char bytes[4096];
      if (each.fd == wakeups_) static_cast<void>(recv(wakeups_, bytes, sizeof bytes, MSG_DONTWAIT));
      const auto found = std::ranges::find(dealers_, each.fd, &Dealer::descriptor);
      if (found != dealers_.end()) found->has_news = true;
    }
  }

  // The caller's lock keeps `add` and `remove` out, even if a collection lets other threads run.
  void drain(size_t place, Object& arrivals, Object& others) {
    Dealer& dealer = dealers_[place];
    const Object shard = integer(dealer.shard);
    const auto hand_over = [&](const Object& frames, int descriptor) {
      if (others == Py_None) others = Object(PyList_New(0));
      checked(PyList_Append(others, tuple_of(shard, frames, integer(descriptor))));
    };
    int events = zmq.events(dealer.socket);
    for (; events & kReadable; events = zmq.events(dealer.socket)) {
      Incoming message;
      if (!message.receive(dealer.socket)) break;
      const bool is_usual = message.open(wire_, 0) && message.call() != kGreeting;
      if (const Object reply = is_usual ? message.body(wire_) : Object()) {
        const Object number(PyLong_FromUnsignedLongLong(message.call()));
        checked(PyList_Append(arrivals, tuple_of(shard, number, reply, message.take_payload())));
      } else {
        const int descriptor = message.tcp_descriptor();
        hand_over(message.take_frames(), descriptor);
      }
    }
    dealer.has_news = false;
    if (dealer.is_cut || (dealer.has_sent && !(events & kWritable))) hand_over(none(), -1);
  }

  Wire wire_;
  int wakeups_;
  std::vector<Dealer> dealers_;
  bool has_just_polled_ = false;
};

}  // namespace replaymesh::sockets
