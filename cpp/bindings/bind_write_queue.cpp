#include <mutex>

#include "bindings/step_reader.hpp"

namespace replaymesh::bindings {

namespace {

using namespace py::literals;

enum Outcome { kQueued, kQueuedAndDue, kNoRoom, kInDoubt };

// The data of an optional array that Python has already given the right type and length.
template <class T>
const T* per_step(py::handle values, size_t count) {
  if (values.is_none()) return nullptr;
  if (!py::array_t<T, py::array::c_style>::check_(values)) throw py::type_error("wrong array type");
  const auto array = py::reinterpret_borrow<py::array>(values);
  if (static_cast<size_t>(array.size()) != count) throw py::value_error("wrong array length");
  return static_cast<const T*>(array.data());
}

// A WriteQueue that an actor's thread fills while another thread sends. Whoever holds the mutex
// never waits for the GIL, so waiting for the mutex with the GIL cannot deadlock.
class SharedWriteQueue {
 public:
  SharedWriteQueue(std::shared_ptr<Layout> layout, StepReader reader, std::optional<u32> num_envs,
                   size_t max_item_bytes, u64 seed, py::list doubts, bool makes_groups)
      : reader_(std::move(reader)),
        doubts_(std::move(doubts)),
        num_envs_(num_envs),
        queue_(std::move(layout), num_envs.value_or(1), max_item_bytes, seed, makes_groups) {}

  // `times` is the length of the time axis, or negative if there is none.
  int add(py::handle step, py::handle priorities, py::handle mask, py::ssize_t times) {
    return add_steps(step, priorities, mask, times, nullptr);
  }
  int add_groups(py::handle rows, const py::array& ends) {
    return add_steps(rows, py::none(), py::none(), ends.size(), per_step<bool>(ends, ends.size()));
  }

  int add_steps(py::handle step, py::handle priorities, py::handle mask, py::ssize_t times,
                const bool* group_ends) {
    LeadingAxes leading;
    if (times >= 0) leading.lengths[leading.count++] = times;
    if (num_envs_) leading.lengths[leading.count++] = *num_envs_;
    CallMemory memory;
    const ReadStep read = reader_.read(step, leading, mask, memory);
    if (watches_context_) note_change_of_context();
    if (!doubts_.empty()) return kInDoubt;

    StepsInput input{read.columns, times < 0 ? 1 : static_cast<size_t>(times)};
    const size_t count = input.times * num_envs_.value_or(1);
    const bool is_one_float = count == 1 && PyFloat_Check(priorities.ptr());
    const double one = is_one_float ? PyFloat_AS_DOUBLE(priorities.ptr()) : 0;
    input.priorities = is_one_float ? &one : per_step<double>(priorities, count);
    input.mask = reinterpret_cast<const u8*>(per_step<bool>(mask, count));
    input.group_ends = reinterpret_cast<const u8*>(group_ends);

    std::optional<Doubt> doubt;
    {
      const ReleaseGilFor copying(read.bytes);
      const std::lock_guard lock(mutex_);
      if (is_full()) return kNoRoom;
      doubt = queue_.add(input);
      if (!doubt) return queue_.item_bytes() >= due_at_bytes_ ? kQueuedAndDue : kQueued;
    }
    constexpr const char* kKinds[] = {"unseen_end", "other_end", "stale_mask", "jump"};
    doubts_.append(py::make_tuple(kKinds[doubt->kind], doubt->mark));
    return doubt->kind == Doubt::kJump ? kQueuedAndDue : kInDoubt;
  }

  void allow_rounding() { reader_.allow_rounding(); }
  void watch_context(bool watches, bool each_entry) {
    watches_context_ = watches;
    watches_entries_ = each_entry;
  }
  bool in_episode() {
    const std::lock_guard lock(mutex_);
    return queue_.in_episode(0);
  }

  void end_episodes(py::handle mask) {
    const bool* chosen = per_step<bool>(mask, num_envs_.value_or(1));
    const std::lock_guard lock(mutex_);
    queue_.end_episodes(reinterpret_cast<const u8*>(chosen));
  }

  void terminate_episode() {
    const std::lock_guard lock(mutex_);
    queue_.terminate_episode(0);
  }

  py::tuple pack(size_t max_items, size_t max_bytes, u32 block_items, size_t block_bytes) {
    PackedBatch packed;
    {
      const std::lock_guard lock(mutex_);
      packed = queue_.pack(max_items, max_bytes, {block_items, block_bytes});
    }
    return py::make_tuple(to_memoryview(std::move(packed.batch)), packed.item_count,
                          to_bytes(packed.provenance));
  }
  void forget_blocks() {
    const std::lock_guard lock(mutex_);
    queue_.forget_blocks();
  }
  void acknowledge(size_t count) {
    const std::lock_guard lock(mutex_);
    queue_.acknowledge(count);
  }

  std::tuple<size_t, size_t, bool> held() {
    const std::lock_guard lock(mutex_);
    return {queue_.item_count(), queue_.item_bytes(), is_full()};
  }
  size_t unfinished_steps() {
    const std::lock_guard lock(mutex_);
    return queue_.unfinished_steps();
  }
  void limit(size_t max_items, size_t max_bytes) {
    const std::lock_guard lock(mutex_);
    max_items_ = max_items;
    max_bytes_ = max_bytes;
  }
  // In one step with the check, so that an item queued meanwhile cannot go unnoticed.
  bool remind_after(size_t more_bytes) {
    const std::lock_guard lock(mutex_);
    const bool holds_items = queue_.item_count() > 0;
    due_at_bytes_ = holds_items ? queue_.item_bytes() + more_bytes : 1;
    return holds_items;
  }

 private:
  // Each asyncio task has a context of its own, and this is far cheaper than asking asyncio.
  void note_change_of_context() {
    const PyThreadState* thread = PyThreadState_Get();
    if (context_ == thread->context && !(watches_entries_ && entries_ != thread->context_ver))
      return;
    context_ = thread->context;
    entries_ = thread->context_ver;
    doubts_.append(py::make_tuple("context", 0));
  }
  bool is_full() const {
    return queue_.item_count() >= max_items_ || queue_.item_bytes() >= max_bytes_;
  }

  StepReader reader_;
  // The reader's Python functions add to it too. The caller empties it.
  py::list doubts_;
  bool watches_context_ = false;
  // A context that has been freed may leave its address to the next one.
  bool watches_entries_ = false;
  u64 entries_ = 0;
  // Only compared. It starts as no context, not even the null one.
  const void* context_ = this;
  std::optional<u32> num_envs_;
  std::mutex mutex_;
  WriteQueue queue_;
  size_t max_items_ = SIZE_MAX;
  size_t max_bytes_ = SIZE_MAX;
  size_t due_at_bytes_ = 1;
};

}  // namespace

void bind_write_queue(py::module_& module) {
  module.attr("NO_ROOM") = int{kNoRoom};
  module.attr("IN_DOUBT") = int{kInDoubt};
  py::class_<StepReader>(module, "StepReader")
      .def(py::init<py::handle, py::list, py::object, py::object, std::vector<u32>, py::object>());
  py::class_<SharedWriteQueue>(module, "WriteQueue")
      .def(py::init<std::shared_ptr<Layout>, StepReader, std::optional<u32>, size_t, u64, py::list,
                    bool>())
      .def("add", &SharedWriteQueue::add)
      .def("add_groups", &SharedWriteQueue::add_groups)
      .def("allow_rounding", &SharedWriteQueue::allow_rounding)
      .def("watch_context", &SharedWriteQueue::watch_context)
      .def("in_episode", &SharedWriteQueue::in_episode)
      .def("end_episodes", &SharedWriteQueue::end_episodes)
      .def("terminate_episode", &SharedWriteQueue::terminate_episode)
      .def("pack", &SharedWriteQueue::pack)
      .def("forget_blocks", &SharedWriteQueue::forget_blocks)
      .def("acknowledge", &SharedWriteQueue::acknowledge)
      .def("held", &SharedWriteQueue::held)
      .def("unfinished_steps", &SharedWriteQueue::unfinished_steps)
      .def("limit", &SharedWriteQueue::limit)
      .def("remind_after", &SharedWriteQueue::remind_after);
}

}  // namespace replaymesh::bindings
