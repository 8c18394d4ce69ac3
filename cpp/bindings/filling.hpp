// Fills a batch's arrays, a large one's on several threads. The thread that wants the batch works
// too, so helpers are never needed. They end with their batch, which leaves no pool to shut down.
#pragma once

#include <unistd.h>

#include <atomic>
#include <future>

#include "store/assembly.hpp"

namespace replaymesh::bindings {

class Filling {
 public:
  // For the whole process, and counting the thread that wants the batch.
  static inline std::atomic<size_t> threads = 1;
  // Above this, a batch is worth a thread of its own.
  static constexpr size_t kBackgroundBytes = 1 << 20;

  // `bytes` are those of all the outputs.
  Filling(const Assembly& assembly, std::span<const ColumnOutput> outputs, size_t bytes)
      : assembly_(assembly),
        pieces_(assembly.split(outputs, bytes / kPieceBytes + 1)),
        most_helpers_(std::min({threads - 1, bytes / kBytesPerHelper, pieces_.size()})) {}
  Filling(const Filling&) = delete;
  ~Filling() {
    next_ = pieces_.size();
    // A child of fork() has the futures but not their threads, and would wait for ever.
    if (getpid() != process_) static_cast<void>(helpers_.release());
  }

  // Has helpers begin, while this thread does something else.
  void start() { add_helpers(std::max<size_t>(most_helpers_, 1)); }
  bool is_ready() const {
    return next_ >= pieces_.size() && std::ranges::all_of(*helpers_, [](const auto& helper) {
             return helper.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
           });
  }
  void finish() {
    add_helpers(most_helpers_);
    work();
    for (const auto& helper : *helpers_) helper.get();
  }

 private:
  static constexpr size_t kPieceBytes = 512 << 10, kBytesPerHelper = 2 << 20;

  void add_helpers(size_t wanted) {
    try {
      while (helpers_->size() < wanted) {
        helpers_->push_back(std::async(std::launch::async, [this] { work(); }));
      }
    } catch (const std::system_error&) {
      // The process is out of threads.
    }
  }
  void work() {
    for (size_t piece; (piece = next_++) < pieces_.size();) assembly_.fill(pieces_[piece]);
  }

  const Assembly& assembly_;
  const std::vector<Assembly::Piece> pieces_;
  const size_t most_helpers_;
  std::atomic<size_t> next_ = 0;
  const pid_t process_ = getpid();
  // Last, so that they are waited for before anything that they use is destroyed.
  std::unique_ptr<std::vector<std::shared_future<void>>> helpers_ =
      std::make_unique<std::vector<std::shared_future<void>>>();
};

}  // namespace replaymesh::bindings
