// The part of Table that tells a log what has changed, and repeats what a log says.

#include "store/table.hpp"

namespace replaymesh {

namespace {

// For logs that have no arrivals. Ids count 32 million a second from the start of 2026.
u64 arrival_from_id(u64 id) {
  constexpr double kIdOriginSeconds = 1767225600;
  constexpr u64 kArrivalsPerId = 32;
  return arrival_at(kIdOriginSeconds) + (id & ((u64{1} << kIdCounterBits) - 1)) * kArrivalsPerId;
}

// Turns a flag off for as long as it lives.
class Paused {
 public:
  explicit Paused(bool& flag) : flag_(flag), was_on_(std::exchange(flag, false)) {}
  ~Paused() { flag_ = was_on_; }

 private:
  bool& flag_;
  bool was_on_;
};

}  // namespace

std::pair<std::vector<ItemState>, bool> Table::take_unsaved(size_t slot_count) {
  std::vector<ItemState> states;
  const size_t end = std::min(sweep_slot_ + slot_count, index_.slot_count());
  for (auto slot = static_cast<Slot>(sweep_slot_); slot < end; ++slot) {
    if (!index_[slot].is_unsaved) continue;
    index_[slot].is_unsaved = false;
    states.push_back(state_of(slot));
  }
  sweep_slot_ = end == index_.slot_count() ? 0 : end;
  return {std::move(states), sweep_slot_ == 0};
}

std::vector<ItemState> Table::states_of(Packed<u64> ids) const {
  std::vector<ItemState> states;
  for (Slot slot : find(ids)) {
    if (slot != kNoSlot) states.push_back(state_of(slot));
  }
  return states;
}

void Table::replay_insert(Bytes bytes, const Insertion& insertion, Packed<IdRun> ids,
                          double default_priority, u64 first_arrival) {
  const WriteBatch batch(*layout_, bytes, insertion.provenance);
  require_format(first_arrival <= kMaxArrival + kMaxArrival / 2, "a logged arrival is too late");
  u64 id_count = 0;
  for (size_t index = 0; index < ids.size(); ++index) {
    const auto [first, count] = ids[index];
    require_format(
        count > 0 && count <= batch.items.size() &&
            (first == kNoId || (index_.is_own(first) && index_.is_own(first + count - 1))),
        "a logged write has invalid ids");
    id_count += count;
  }
  require_format(id_count == insertion.max_items, "a logged write has too few or too many ids");
  if (!is_valid_priority(default_priority)) default_priority = 1;

  const Paused recording(records_changes_);
  IdRun run{};
  size_t next_run = 0;
  u64 arrival = first_arrival;
  const u64 key_seed = first_arrival || ids.size() == 0 ? first_arrival : ids[0].first;
  const auto taken = unpack(batch, insertion, key_seed, [&](size_t index, u32 block, u32 row) {
    if (run.count == 0) run = ids[next_run++];
    --run.count;
    if (run.first == kNoId) return kNoId;
    const u64 id = run.first++;
    ItemState state = batch.state_of(index);
    if (std::isnan(state.priority)) state.priority = default_priority;
    if (const Slot old = index_.find(id); old != kNoSlot) remove(old);
    const u64 given = first_arrival ? arrival : arrival_from_id(id);
    fill(index_.add_with_id(id, batch.arrival_of(index, given)), block, row, state);
    arrival += kArrivalStep;
    return id;
  });
  require_format(taken.has_value(), "a logged write continues a block that the log lacks");
}

void Table::replay_export(Bytes bytes, Bytes provenance, double now, double clock) {
  const WriteBatch batch(*layout_, bytes, provenance);
  require_format(batch.states.size() == batch.items.size(), "logged items lack their ids");
  for (size_t index = 0; index < batch.states.size(); ++index) {
    require_format(index_.is_own(batch.states[index].id), "a logged item is another shard's");
  }
  const u64 key_seed = batch.states.size() > 0 ? ~batch.states[0].id : 0;
  const Paused recording(records_changes_);
  const Insertion whole{.closes = true, .now = now, .clock = clock};
  const auto taken = unpack(batch, whole, key_seed, [&](size_t index, u32 block, u32 row) {
    const ItemState state = batch.states[index];
    // An item that is here already keeps its steps, unless the log has lost one of its stages.
    if (const Slot held = index_.find(state.id); held != kNoSlot) {
      if (stages_.stage_of(held) >= stage_at(*layout_, blocks_.rows(block), row)) {
        set_state(held, state);
        return kNoId;
      }
      remove(held);
    }
    const u64 arrival = batch.arrival_of(index, arrival_from_id(state.id));
    fill(index_.add_with_id(state.id, arrival), block, row, state);
    return state.id;
  });
  require_format(taken.has_value(), "logged items do not stand alone");
}

void Table::replay_states(Packed<ItemState> states) {
  for (size_t index = 0; index < states.size(); ++index) {
    const ItemState state = states[index];
    require_format(state.is_valid(), "an item's state is invalid");
    if (const Slot slot = index_.find(state.id); slot != kNoSlot) set_state(slot, state);
  }
}

void Table::replay_removal(Packed<IdRun> ids) {
  const Paused recording(records_changes_);
  for (size_t index = 0; index < ids.size(); ++index) {
    const auto [first, count] = ids[index];
    // Where older entries are gone, a run can be far longer than the table.
    if (count > index_.slot_count()) {
      for (Slot slot : by_id({first, first + count})) remove(slot);
      continue;
    }
    for (u64 offset = 0; offset < count; ++offset) {
      if (const Slot slot = index_.find(first + offset); slot != kNoSlot) remove(slot);
    }
  }
  blocks_.tidy();
}

}  // namespace replaymesh
