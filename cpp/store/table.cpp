// The part of Table that takes items in, keeps their priorities, and evicts them.

#include "store/table.hpp"

namespace replaymesh {

namespace {

// A page is freed with its last item, so each has one slot where items don't leave in order.
int page_bits(const FixedSettings& fixed) {
  const bool leaves_in_order = fixed.remover == Selection::kFifo &&
                               (fixed.max_times_sampled == 0 || fixed.sampler == Selection::kFifo);
  return leaves_in_order ? 8 : 0;
}

// When memory is short, trimming comes before eviction while one part in so many is wasted.
constexpr size_t kShortWasteShare = 32;

bool ranks_by_sign(Selection selection) {
  return selection == Selection::kHighest || selection == Selection::kLowest;
}

void extend_runs(std::vector<IdRun>& runs, u64 id) {
  const bool adjoins = !runs.empty() && (id == kNoId ? runs.back().first == kNoId
                                                     : runs.back().first + runs.back().count == id);
  if (!adjoins) runs.push_back({id, 0});
  ++runs.back().count;
}

template <class T>
void set_lazily(std::vector<T>& values, Slot slot, T value, T usual) {
  if (slot >= values.size() && value == usual) return;
  if (slot >= values.size()) values.resize(size_t{slot} + 1, usual);
  values[slot] = value;
}

std::shared_ptr<const Layout> lean_copy(const Layout& layout) {
  auto lean = std::make_shared<Layout>(layout);
  lean->is_lean = true;
  return lean;
}

}  // namespace

Table::Table(std::shared_ptr<const Layout> layout, FixedSettings fixed,
             std::shared_ptr<IdCounter> ids, u64 seed)
    : layout_(fixed.spills ? lean_copy(*layout) : std::move(layout)),
      fixed_(fixed),
      eviction_random_(seed),
      future_random_(~seed),
      index_(std::move(ids), page_bits(fixed)),
      blocks_(*layout_, index_),
      overwrites_(*layout_, blocks_, index_),
      sampler_(make_sampler(fixed.sampler, index_)),
      remover_(make_remover(fixed.remover, index_)),
      stages_(layout_->stage_count, index_) {}

size_t Table::bytes() const {
  const size_t bytes_per_slot = sampler_->bytes_per_slot() + remover_->bytes_per_slot() +
                                stages_.bytes_per_slot() + (decay_.empty() ? 0 : sizeof(double)) +
                                (times_sampled_.empty() ? 0 : sizeof(u32));
  return blocks_.bytes() + overwrites_.bytes() + stages_.bytes() + index_.bytes() +
         index_.slots_in_use() * bytes_per_slot;
}

void Table::configure(const LiveSettings& live) {
  const bool masses_change = live.mass != live_.mass;
  live_ = live;
  last_priority_ = NAN;
  for (u32 block : blocks_.blocks_outside(allowed_versions())) evict_stale(block);
  for (Slot slot = 0; masses_change && slot < index_.slot_count(); ++slot) {
    if (index_.is_live(slot)) reselect(slot);
  }
  evict_to_capacity();
  blocks_.tidy();
}

// --- One item's state ---

ItemState Table::state_of(Slot slot) const {
  return {index_.id_of(slot), index_[slot].priority, slot < decay_.size() ? decay_[slot] : 1,
          slot < times_sampled_.size() ? times_sampled_[slot] : 0, index_[slot].is_explicit};
}

void Table::set_state(Slot slot, const ItemState& state) {
  Item& item = index_[slot];
  item.priority = state.priority;
  item.is_explicit = state.is_explicit != 0;
  set_lazily(decay_, slot, state.decay, 1.0);
  set_lazily(times_sampled_, slot, state.times_sampled, 0u);
  if (item.is_explicit) highest_explicit_.raise(slot, rank_for_default(item.priority));
  reselect(slot);
}

void Table::reselect(Slot slot) {
  const Item& item = index_[slot];
  if (item.priority != last_priority_) {
    last_priority_ = item.priority;
    last_mass_ = live_.mass(item.priority);
  }
  select(slot, slot < decay_.size() ? last_mass_ * decay_[slot] : last_mass_);
}

void Table::select(Slot slot, double mass) {
  if (mass > 0 && mass < kLeastMass) mass = kLeastMass;
  if (!index_[slot].is_leased) selector_at(stages_.stage_of(slot)).put(slot, mass);
  remover_->put(slot, mass);
}

void Table::fill(Slot slot, u32 block, u32 row, const ItemState& state) {
  index_[slot].block = block;
  index_[slot].row = row;
  blocks_.add_item(block, row, slot);
  if (layout_->stage_count > 0) enter_stage(slot);
  set_state(slot, state);
}

void Table::remove(Slot slot) {
  if (records_changes_) extend_runs(changes_.removed, index_.id_of(slot));
  sampler_->erase(slot);
  remover_->erase(slot);
  stages_.leave(slot);
  blocks_.remove_item(index_[slot].block, index_[slot].row);
  index_.erase(slot);
}

// TD errors come with either sign, and only their size matters, unless the table orders by them.
double Table::rank_for_default(double priority) const {
  return ranks_by_sign(fixed_.sampler) || ranks_by_sign(fixed_.remover) ? priority
                                                                        : std::abs(priority);
}

double Table::default_priority() {
  const double highest = highest_explicit_.highest([&](size_t index) {
    const auto slot = static_cast<Slot>(index);
    const bool counts = index < index_.slot_count() && index_[slot].is_explicit;
    return counts ? rank_for_default(index_[slot].priority) : LazyMax::kNone;
  });
  return highest == LazyMax::kNone ? 1 : highest;
}

// --- Policy lag ---

i64 Table::oldest_version(u32 block, u32 row) const {
  const Rows rows = blocks_.rows(block);
  i64 oldest = policy_version_at(*layout_, rows, row);
  if (blocks_[block].versions_rise) return oldest;
  for_each_step(*layout_, rows, row, [&](u32 step) {
    oldest = std::min(oldest, policy_version_at(*layout_, rows, step));
  });
  return oldest;
}

bool Table::is_stale(u32 block, u32 row) const {
  if (!layout_->rules.policy_version) return false;
  if (blocks_[block].versions.is_within(allowed_versions())) return false;
  return !allowed_versions().contains(oldest_version(block, row));
}

// Also narrows the block's range of versions, so that it is not looked at again without cause.
void Table::evict_stale(u32 index) {
  const StoredBlock& block = blocks_[index];
  VersionRange kept;
  for (u32 row = block.first_item; block.items > 0 && row <= block.last_item; ++row) {
    if (block.slot(row) == kNoSlot) continue;
    const i64 version = oldest_version(index, row);
    if (!allowed_versions().contains(version)) {
      remove(block.slot(row));
      ++counters.evicted_for_policy_lag;
      continue;
    }
    kept.include(version);
    if (block.versions_rise && block.versions.highest <= live_.highest_version) {
      kept.highest = block.versions.highest;
      break;
    }
  }
  blocks_.set_versions(index, kept);
}

// --- Coming and going ---

std::optional<size_t> Table::insert(Bytes bytes, const Insertion& insertion) {
  const WriteBatch batch(*layout_, bytes, insertion.provenance);
  u64 arrival = first_arrival_ = index_.ids().next_arrival(insertion.clock);
  return unpack(batch, insertion, arrival, [&](size_t index, u32 block, u32 row) {
    if (is_stale(block, row)) {
      ++counters.evicted_for_policy_lag;
      if (records_changes_) extend_runs(changes_.added, kNoId);
      return kNoId;
    }
    ItemState state = batch.state_of(index);
    const bool takes_default = std::isnan(state.priority);
    if (takes_default) state.priority = default_priority();
    const Slot slot = index_.add(batch.arrival_of(index, arrival));
    arrival += kArrivalStep;
    fill(slot, block, row, state);
    const u64 id = index_.id_of(slot);
    if (records_changes_) {
      extend_runs(changes_.added, id);
      if (takes_default && std::isnan(changes_.default_priority)) {
        changes_.default_priority = state.priority;
      }
      index_[slot].is_unsaved = takes_default && state.priority != changes_.default_priority;
    }
    evict_to_capacity();
    return id;
  });
}

void Table::reconcile(const WriteBatch& batch, std::span<const RunTarget> targets) {
  for (size_t index = 0; index < targets.size(); ++index) {
    const Run& run = batch.runs[index];
    const u32 first_row = std::min(run.first_item, run.head.first_row) + targets[index].shift;
    const u32 needed = context_start(*layout_, blocks_.rows(targets[index].block), first_row);
    overwrites_.reconcile(targets[index].block, needed, run.head.continues);
  }
}

// For the batch's next items, and those that they will evict.
void Table::touch_blocks(const WriteBatch& batch, std::span<const RunTarget> targets,
                         size_t first) const {
  std::pair<u32, u32> places[2 * kTouchedItems];
  size_t count = 0;
  for (; count < std::min(kTouchedItems, batch.items.size() - first); ++count) {
    const WrittenItem item = batch.items[first + count];
    places[count] = {targets[item.run].block, item.row + targets[item.run].shift};
  }
  if (fixed_.remover == Selection::kFifo && size() >= live_.capacity) {
    index_.for_each_by_age(0, [&, end = count + kTouchedItems](Slot slot) {
      places[count] = {index_[slot].block, u32{index_[slot].row}};
      return ++count < end;
    });
  }
  for (const auto& [block, row] : std::span(places, count)) blocks_.touch_accounts(block);
  for (const auto& [block, row] : std::span(places, count)) blocks_.touch_slot(block, row);
}

Slot Table::next_to_evict() {
  // A prioritized remover has no candidate when every mass is 0.
  if (remover_->candidates() == 0) return index_.oldest();
  Slot slot = kNoSlot;
  remover_->pick(eviction_random_, {&slot, 1});
  if (fixed_.remover == Selection::kFifo) return slot;
  // It may lie anywhere, so its cache misses are begun together.
  prefetch(&index_[slot]);
  sampler_->prefetch_entry(slot);
  index_.prefetch_erasure(slot);
  blocks_.touch_accounts(index_[slot].block);
  return slot;
}

void Table::evict_to_capacity() {
  for (; size() > live_.capacity; ++counters.evicted_for_capacity) remove(next_to_evict());
}

void Table::shrink_to(size_t max_bytes, bool may_evict, size_t max_spilled_bytes) {
  if (exceeds(max_bytes, max_spilled_bytes)) blocks_.close_all(/*only_if_empty=*/true);
  while (exceeds(max_bytes, max_spilled_bytes)) {
    if (blocks_.trim_worst(max_bytes > 0 ? kShortWasteShare : SIZE_MAX)) {
      blocks_.tidy();
      continue;
    }
    if (!may_evict || size() == 0) break;
    const Slot slot = next_to_evict();
    const u32 block = index_[slot].block;
    const bool is_last = blocks_[block].items == 1;
    ++(bytes() > max_bytes ? counters.evicted_for_memory : counters.evicted_for_volume);
    remove(slot);
    if (is_last) blocks_.close(block);
  }
  index_.release_free_pages();
}

void Table::close_lane(Lane lane) {
  blocks_.close_lane(lane);
  blocks_.tidy();
}

void Table::close_blocks() {
  blocks_.close_all(/*only_if_empty=*/false);
  blocks_.tidy();
}

size_t Table::erase(Packed<u64> ids) {
  const size_t before = size();
  for (size_t index = 0; index < ids.size(); ++index) {
    if (const Slot slot = index_.find(ids[index]); slot != kNoSlot) remove(slot);
  }
  blocks_.tidy();
  return before - size();
}

size_t Table::update(Packed<PriorityUpdate> updates) {
  for (size_t index = 0; index < updates.size(); ++index) {
    require_format(is_valid_priority(updates[index].priority), "a priority is out of range");
  }
  // In groups, so that the items of one are on their way from memory before the first is touched.
  constexpr size_t kGroup = 128;
  size_t stale = 0;
  Slot slots[kGroup];
  double masses[kGroup];
  for (size_t start = 0; start < updates.size(); start += kGroup) {
    const size_t count = std::min(kGroup, updates.size() - start);
    for (size_t index = 0; index < count; ++index) {
      index_.prefetch_slot_of(updates[start + index].id);
      masses[index] = updates[start + index].priority;
    }
    for (size_t index = 0; index < count; ++index) {
      const Slot slot = slots[index] = index_.slot_of(updates[start + index].id);
      if (slot == kNoSlot) continue;
      prefetch(&index_[slot]);
      sampler_->prefetch_entry(slot);
      highest_explicit_.prefetch_bound(slot);
    }
    live_.mass.turn_into_masses({masses, count});
    for (size_t index = 0; index < count; ++index) {
      const Slot slot = slots[index];
      if (!index_.is_live(slot)) {
        ++stale;
        continue;
      }
      Item& item = index_[slot];
      item.priority = updates[start + index].priority;
      item.is_explicit = item.is_unsaved = true;
      if (slot < decay_.size()) decay_[slot] = 1;
      highest_explicit_.raise(slot, rank_for_default(item.priority));
      select(slot, masses[index]);
    }
  }
  return stale;
}

}  // namespace replaymesh
