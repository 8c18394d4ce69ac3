// A learner's priority updates, until they are sent.

#include <map>

#include "bindings/python.hpp"
#include "store/table.hpp"

namespace replaymesh::bindings {

namespace {

// Ids count from a clock. One that has been an int32 is smaller, and a float32 leaves a multiple.
constexpr u64 kSmallestId = u64{1} << 32, kRoundedIdStep = 1 << 24;

// Priority updates that have not been sent, by shard.
class UpdateQueue {
 public:
  // Returns the new size. Or does nothing, unless both are flat arrays of one length and a usual
  // type, and the ids look like ids or `are_checked`.
  std::optional<size_t> add(py::handle ids, py::handle priorities, bool are_checked) {
    const bool is_added =
        add_as<float>(ids, priorities, are_checked) || add_as<double>(ids, priorities, are_checked);
    return is_added ? std::optional(size_) : std::nullopt;
  }
  std::vector<PriorityUpdate> take(u32 shard) {
    auto taken = by_shard_.extract(shard);
    if (taken.empty()) return {};
    size_ -= taken.mapped().size();
    return std::move(taken.mapped());
  }
  std::vector<u32> shards() const {
    std::vector<u32> ordinals;
    for (const auto& entry : by_shard_) ordinals.push_back(entry.first);
    return ordinals;
  }
  size_t size() const { return size_; }

 private:
  template <class Priority>
  bool add_as(py::handle id_array, py::handle priority_array, bool are_checked) {
    using Ids = py::array_t<i64, py::array::c_style>;
    using Priorities = py::array_t<Priority, py::array::c_style>;
    if (!Priorities::check_(priority_array) || !Ids::check_(id_array)) return false;
    const auto ids = py::reinterpret_borrow<py::array>(id_array);
    const auto values = py::reinterpret_borrow<py::array>(priority_array);
    if (ids.ndim() != 1 || values.ndim() != 1 || ids.size() != values.size()) return false;
    const size_t count = ids.size();
    const Packed<u64> id({static_cast<const u8*>(ids.data()), count * sizeof(u64)});
    const Packed<Priority> priority(
        {static_cast<const u8*>(values.data()), count * sizeof(Priority)});

    if (!are_checked && count > 0 && (id[0] < kSmallestId || id[0] % kRoundedIdStep == 0))
      return false;
    for (size_t index = 0; index < count; ++index) {
      if (id[index] < kNoId && is_valid_priority(priority[index])) [[likely]]
        continue;
      if (id[index] >= kNoId) return false;
      const std::string where = " at position " + std::to_string(index) + " ";
      throw InvalidInput("the priority" + where + describe_bad_priority(priority[index]));
    }
    std::vector<PriorityUpdate>* queues[kNoId >> kIdCounterBits] = {};
    for (size_t index = 0; index < count; ++index) {
      const auto shard = static_cast<u32>(id[index] >> kIdCounterBits);
      if (!queues[shard]) {
        queues[shard] = &by_shard_[shard];
        if (queues[shard]->empty()) queues[shard]->reserve(std::min<size_t>(count, 1024));
      }
      queues[shard]->emplace_back() = {id[index], priority[index]};
    }
    size_ += count;
    return true;
  }

  std::map<u32, std::vector<PriorityUpdate>> by_shard_;
  size_t size_ = 0;
};

}  // namespace

void bind_updates(py::module_& module) {
  module.attr("SMALLEST_ID") = kSmallestId;
  module.attr("ROUNDED_ID_STEP") = kRoundedIdStep;
  py::class_<UpdateQueue>(module, "UpdateQueue")
      .def(py::init())
      .def("add", &UpdateQueue::add)
      .def("take", [](UpdateQueue& self, u32 shard) { return to_bytes(self.take(shard)); })
      .def("shards", &UpdateQueue::shards)
      .def("__len__", &UpdateQueue::size);
}

}  // namespace replaymesh::bindings
