// Which stage each of a table's items is at, and who has it on lease.
//
// An item is at stage n once it has finished n stages, so one at the table's count of stages is
// finished. Only those are in the table's sampler. Each earlier stage has a queue of its own.
#pragma once

#include <set>
#include <unordered_map>
#include <unordered_set>

#include "store/selector.hpp"

namespace replaymesh {

// A lease that a user has asked for. It is the log's form too.
struct Lease {
  u64 id;
  u64 holder;
  // In Unix time, so that it outlasts a restart.
  double until;
};

struct StageCount {
  size_t items = 0;
  size_t leased = 0;
  size_t bytes = 0;
};

class Stages {
 public:
  Stages(u32 count, ItemIndex& index) : counts_(count + 1) {
    while (queues_.size() < count) queues_.push_back(make_sampler(Selection::kFifo, index));
  }

  u32 stage_of(Slot slot) const { return queues_.empty() ? 0 : places_[slot].stage; }
  bool is_finished(Slot slot) const { return stage_of(slot) == queues_.size(); }
  Selector& queue(u32 stage) const { return *queues_[stage]; }
  const std::vector<StageCount>& counts() const { return counts_; }

  // Only for a table that has stages.
  void enter(Slot slot, u32 stage, size_t bytes) {
    if (slot >= places_.size()) places_.resize(size_t{slot} + 1);
    places_[slot] = {static_cast<u32>(std::min<size_t>(bytes, UINT32_MAX)), stage};
    ++counts_[stage].items;
    counts_[stage].bytes += places_[slot].bytes;
  }
  void leave(Slot slot) {
    end_lease(slot);
    if (!acknowledged_.empty()) acknowledged_.erase(slot);
    if (queues_.empty()) return;
    const auto [bytes, stage] = places_[slot];
    if (stage < queues_.size()) queues_[stage]->erase(slot);
    --counts_[stage].items;
    counts_[stage].bytes -= bytes;
  }

  const Lease* lease_of(Slot slot) const {
    if (leases_.empty()) return nullptr;
    const auto at = leases_.find(slot);
    return at == leases_.end() ? nullptr : &at->second;
  }
  void set_lease(Slot slot, const Lease& lease) {
    end_lease(slot);
    leases_.emplace(slot, lease);
    by_end_.emplace(lease.until, slot);
    ++counts_[stage_of(slot)].leased;
    acknowledged_.erase(slot);
  }
  void end_lease(Slot slot) {
    const Lease* lease = lease_of(slot);
    if (!lease) return;
    by_end_.erase({lease->until, slot});
    leases_.erase(slot);
    --counts_[stage_of(slot)].leased;
  }
  // The lease that ends first: when, and whose.
  std::pair<double, Slot> first_to_end() const {
    return by_end_.empty() ? std::pair<double, Slot>{INFINITY, kNoSlot} : *by_end_.begin();
  }

  // Returns whether this is the item's first acknowledgement since it was last leased.
  bool acknowledge(Slot slot) { return acknowledged_.insert(slot).second; }
  bool is_acknowledged(Slot slot) const { return acknowledged_.contains(slot); }

  size_t bytes_per_slot() const {
    return queues_.empty() ? 0 : sizeof(Place) + queues_.size() * queues_[0]->bytes_per_slot();
  }
  size_t bytes() const { return kBytesPerLease * (leases_.size() + acknowledged_.size()); }

 private:
  struct Place {
    u32 bytes;
    u32 stage;
  };
  static constexpr size_t kBytesPerLease = 112;

  std::vector<std::unique_ptr<Selector>> queues_;
  std::vector<StageCount> counts_;
  std::vector<Place> places_;
  std::unordered_map<Slot, Lease> leases_;
  std::set<std::pair<double, Slot>> by_end_;
  std::unordered_set<Slot> acknowledged_;
};

}  // namespace replaymesh
