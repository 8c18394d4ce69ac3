// A shard's socket, which pyzmq opens and closes. One thread uses it.
#pragma once

#include <array>
#include <list>
#include <string>
#include <vector>

#include "sockets/messages.hpp"

namespace replaymesh::sockets {

class Router {
 public:
  static constexpr size_t kArguments = 5;
  // Takes what a Wire does, and the socket's address and descriptor.
  explicit Router(Arguments given) : wire_(given), socket_(PyLong_AsVoidPtr(given[3])) {
    if (!socket_) throw PythonError();
    watch(given.subspan(4));
  }

  // Takes an addressee whose requests need no further check, and whether it is the operator's.
  Object admit(Arguments given) {
    const auto bytes = bytes_in(given[0]);
    require_arguments(bytes.size(), kAddresseeBytes);
    admitted_.emplace_back().is_admin = given[1] == Py_True;
    std::ranges::copy(bytes, admitted_.back().addressee.begin());
    return none();
  }
  // Takes a descriptor that ends `wait`.
  Object watch(Arguments given) {
    watched_.push_back({static_cast<int>(checked(PyLong_AsLong(given[0]))), POLLIN, 0});
    return none();
  }

  // Takes the seconds. Returns a bit for each watched descriptor that is readable, in their order.
  Object wait(Arguments given) {
    const double seconds = checked(PyFloat_AsDouble(given[0]));
    Loan::collect();
    for (pollfd& each : watched_) each.revents = 0;
    poll_for(watched_, zmq.events(socket_) & kReadable ? 0 : seconds);
    long ready = 0;
    for (size_t place = 1; place < watched_.size(); ++place) {
      ready |= long{watched_[place].revents != 0} << (place - 1);
    }
    return integer(ready);
  }

  // Returns None, or the client, the call's number, the request, its payload, whether it is the
  // operator's, and the connection's descriptor. For a message that needs Python, the request is
  // None and the payload is its frames.
  Object receive(Arguments) {
    Frame identity;
    Incoming message;
    if (!identity.receive(socket_) || !message.receive(socket_)) return none();
    const Object client(PyBytes_FromStringAndSize(identity.data(), identity.size()));
    const Object descriptor = integer(message.tcp_descriptor());
    const Admitted* sender =
        message.open(wire_, kAddresseeBytes) ? find(message.addressee()) : nullptr;
    const Object request = sender ? message.body(wire_) : Object();
    if (!request) {
      return tuple_of(client, integer(0), Py_None, message.take_frames(), Py_False, descriptor);
    }
    return tuple_of(client, Object(PyLong_FromUnsignedLongLong(message.call())), request,
                    message.take_payload(), boolean(sender->is_admin), descriptor);
  }

  // Takes the client, the call's number, the reply, its payload, and whether a large payload counts
  // as unsent.
  Object send(Arguments given) {
    Loan::collect();
    const auto client = bytes_in(given[0]);
    Frame identity;
    if (!identity.allocate(client.size())) throw std::bad_alloc();
    std::ranges::copy(client, identity.data());
    const bool is_due = untracked_bytes_ >= kTrackedEveryBytes;
    Outgoing reply(wire_, given[1], {}, call(wire_.encode, given[2]), given[3], is_due);
    if (!reply.loan || given[4] == Py_True) untracked_bytes_ += reply.size;
    if (reply.loan && untracked_bytes_ > 0) track(*reply.loan, given[0]);
    if (is_holding_ && !reply.loan && held_.size() < kMostHeld) {
      held_.emplace_back(std::move(identity), std::move(reply));
      return none();
    }
    send_held();
    if (identity.send(socket_, true)) reply.send(socket_);
    return none();
  }
  // Takes whether small replies are held, to leave together. ZeroMQ's thread then wakes once.
  Object hold(Arguments given) {
    if (!(is_holding_ = given[0] == Py_True)) send_held();
    return none();
  }

  Object unsent_bytes(Arguments) {
    Loan::collect();
    return integer(static_cast<long long>(unsent_->bytes));
  }
  // Returns each tracked reply's client and bytes.
  Object unsent(Arguments) {
    Loan::collect();
    Object list(PyList_New(0));
    for (const auto& [client, bytes] : unsent_->replies) {
      checked(PyList_Append(list, tuple_of(client, integer(static_cast<long long>(bytes)))));
    }
    return list;
  }

 private:
  static constexpr size_t kAddresseeBytes = 26;
  // One small reply is tracked for all those since the last that was.
  static constexpr size_t kTrackedEveryBytes = 512 << 10;
  static constexpr size_t kMostHeld = 64;

  struct Admitted {
    std::array<char, kAddresseeBytes> addressee;
    bool is_admin;
  };
  struct Unsent {
    std::list<std::pair<Object, size_t>> replies;
    size_t bytes = 0;
  };

  // In constant time, as the addressee holds the token's digest.
  const Admitted* find(const char* addressee) const {
    for (const Admitted& each : admitted_) {
      volatile char difference = 0;
      for (size_t at = 0; at < kAddresseeBytes; ++at) {
        difference = difference | (each.addressee[at] ^ addressee[at]);
      }
      if (difference == 0) return &each;
    }
    return nullptr;
  }

  void send_held() {
    for (auto& [identity, reply] : held_) {
      if (identity.send(socket_, true)) reply.send(socket_);
    }
    held_.clear();
  }

  void track(Loan& loan, PyObject* client) {
    const size_t bytes = std::exchange(untracked_bytes_, 0);
    const auto entry =
        unsent_->replies.emplace(unsent_->replies.end(), Object::share(client), bytes);
    unsent_->bytes += bytes;
    loan.receipt = std::shared_ptr<void>(nullptr, [unsent = unsent_, entry](void*) {
      unsent->bytes -= entry->second;
      unsent->replies.erase(entry);
    });
  }

  Wire wire_;
  void* socket_;
  // The socket's own comes first.
  std::vector<pollfd> watched_;
  std::vector<Admitted> admitted_;
  // Shared, since a loan may come back after the router has gone.
  std::shared_ptr<Unsent> unsent_ = std::make_shared<Unsent>();
  size_t untracked_bytes_ = 0;
  bool is_holding_ = false;
  // Each with its client.
  std::vector<std::pair<Frame, Outgoing>> held_;
};

}  // namespace replaymesh::sockets
