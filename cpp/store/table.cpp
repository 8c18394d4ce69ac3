#include "store/table.hpp"

namespace replaymesh {

namespace {

// A page is freed with its last item, so pages are small where items don't leave in order.
int page_bits(const FixedSettings& fixed) {
  const bool leaves_in_order = fixed.remover == Selection::kFifo &&
                               (fixed.max_times_sampled == 0 || fixed.sampler == Selection::kFifo);
  return leaves_in_order ? 8 : 3;
}

bool ranks_by_sign(Selection selection) {
  return selection == Selection::kHighest || selection == Selection::kLowest;
}

void extend_runs(std::vector<IdRun>& runs, u64 id) {
  const bool adjoins = !runs.empty() && (id == kNoId ? runs.back().first == kNoId
                                                     : runs.back().first + runs.back().count == id);
  if (!adjoins) runs.push_back({id, 0});
  ++runs.back().count;
}

ItemState arriving_state(const WriteBatch& batch, size_t index) {
  if (batch.states.size() > 0) return batch.states[index];
  const double priority = batch.items[index].priority;
  return {0, priority, 1, 0, !std::isnan(priority)};
}

template <class T>
void set_lazily(std::vector<T>& values, Slot slot, T value, T usual) {
  if (slot >= values.size() && value == usual) return;
  if (slot >= values.size()) values.resize(size_t{slot} + 1, usual);
  values[slot] = value;
}

}  // namespace

Table::Table(std::shared_ptr<const Layout> layout, FixedSettings fixed,
             std::shared_ptr<IdCounter> ids, u64 seed)
    : layout_(std::move(layout)),
      fixed_(fixed),
      eviction_random_(seed),
      blocks_(*layout_),
      index_(std::move(ids), page_bits(fixed)),
      sampler_(make_sampler(fixed.sampler, index_)),
      remover_(make_remover(fixed.remover, index_)) {}

size_t Table::bytes() const {
  const size_t bytes_per_slot = sampler_->bytes_per_slot() + remover_->bytes_per_slot() +
                                (decay_.empty() ? 0 : sizeof(double)) +
                                (times_sampled_.empty() ? 0 : sizeof(u32));
  return blocks_.bytes() + index_.bytes() + index_.slots_in_use() * bytes_per_slot;
}

void Table::configure(const LiveSettings& live) {
  const bool masses_change = live.mass != live_.mass;
  const bool versions_narrow =
      live.lowest_version > live_.lowest_version || live.highest_version < live_.highest_version;
  live_ = live;
  last_priority_ = NAN;
  for (Slot slot = 0; (masses_change || versions_narrow) && slot < index_.slot_count(); ++slot) {
    if (!index_.is_live(slot)) continue;
    if (versions_narrow && is_stale(index_[slot].block, index_[slot].row)) {
      remove(slot);
      ++counters.evicted_for_policy_lag;
    } else if (masses_change) {
      reselect(slot);
    }
  }
  evict_to_capacity();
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
  if (!index_[slot].is_leased) sampler_->put(slot, mass);
  remover_->put(slot, mass);
}

void Table::fill(Slot slot, u32 block, u32 row, const ItemState& state) {
  index_[slot].block = block;
  index_[slot].row = row;
  blocks_.retain(block);
  set_state(slot, state);
}

void Table::remove(Slot slot) {
  if (records_changes_) extend_runs(changes_.removed, index_.id_of(slot));
  sampler_->erase(slot);
  remover_->erase(slot);
  blocks_.release(index_[slot].block);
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

bool Table::is_stale(u32 block, u32 row) const {
  if (blocks_[block].lowest_version >= live_.lowest_version &&
      blocks_[block].highest_version <= live_.highest_version) {
    return false;
  }
  const Rows rows = blocks_.rows(block);
  i64 oldest = INT64_MAX;
  for_each_step(*layout_, rows, row, [&](u32 step) {
    oldest = std::min(oldest, policy_version_at(*layout_, rows, step));
  });
  return oldest < live_.lowest_version || oldest > live_.highest_version;
}

// --- Coming and going ---

// Stores the write batch's rows, and calls place(index, block, row) for each item to be taken.
template <class PlaceItem>
std::optional<size_t> Table::unpack(const WriteBatch& batch, const Insertion& insertion,
                                    PlaceItem place) {
  require_format(insertion.skip <= batch.items.size(), "a write skips more items than it has");
  const auto targets = blocks_.append(batch, insertion.lane, insertion.now);
  if (!targets) return std::nullopt;
  const size_t count = std::min(insertion.max_items, batch.items.size() - insertion.skip);
  for (size_t index = insertion.skip; index < insertion.skip + count; ++index) {
    const WrittenItem item = batch.items[index];
    place(index, (*targets)[item.run], item.row);
  }
  for (u32 block : *targets) blocks_.release(block);
  if (insertion.closes || count < batch.items.size()) blocks_.close_lane(insertion.lane);
  return count;
}

std::optional<size_t> Table::insert(Bytes bytes, const Insertion& insertion) {
  const WriteBatch batch(*layout_, bytes);
  return unpack(batch, insertion, [&](size_t index, u32 block, u32 row) {
    if (is_stale(block, row)) {
      ++counters.evicted_for_policy_lag;
      if (records_changes_) extend_runs(changes_.added, kNoId);
      return;
    }
    ItemState state = arriving_state(batch, index);
    const bool takes_default = std::isnan(state.priority);
    if (takes_default) state.priority = default_priority();
    const Slot slot = index_.add();
    fill(slot, block, row, state);
    if (records_changes_) {
      extend_runs(changes_.added, index_.id_of(slot));
      if (takes_default && std::isnan(changes_.default_priority)) {
        changes_.default_priority = state.priority;
      }
      index_[slot].is_unsaved = takes_default && state.priority != changes_.default_priority;
    }
    evict_to_capacity();
  });
}

Slot Table::next_to_evict() {
  // A prioritized remover has no candidate when every mass is 0.
  if (remover_->candidates() == 0) return index_.oldest();
  Slot slot = kNoSlot;
  remover_->pick(eviction_random_, {&slot, 1});
  return slot;
}

void Table::evict_to_capacity() {
  for (; size() > live_.capacity; ++counters.evicted_for_capacity) remove(next_to_evict());
}

void Table::shrink_to(size_t max_bytes, bool may_evict) {
  if (bytes() > max_bytes) blocks_.close_all(/*only_if_empty=*/true);
  for (; may_evict && bytes() > max_bytes && size() > 0; ++counters.evicted_for_memory) {
    const Slot slot = next_to_evict();
    if (blocks_[index_[slot].block].items == 1) blocks_.close(index_[slot].block);
    remove(slot);
  }
  index_.release_free_pages();
}

size_t Table::erase(Packed<u64> ids) {
  const size_t before = size();
  for (size_t index = 0; index < ids.size(); ++index) {
    if (const Slot slot = index_.find(ids[index]); slot != kNoSlot) remove(slot);
  }
  return before - size();
}

void Table::update(Packed<PriorityUpdate> updates) {
  for (size_t index = 0; index < updates.size(); ++index) {
    require_format(is_valid_priority(updates[index].priority), "a priority is out of range");
  }
  // In groups, so that the items of one are on their way from memory before the first is touched.
  constexpr size_t kGroup = 128;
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
        ++counters.stale_updates;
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
}

// --- Reading ---

std::vector<Slot> Table::pick(size_t count, u64 seed) {
  if (candidates() < (draws_distinct() ? count : std::min<size_t>(count, 1))) {
    throw InvalidInput("the table has too few items to draw from");
  }
  Random random(seed);
  std::vector<Slot> slots(count);
  if (!draws_distinct()) {
    sampler_->pick(random, slots);
    return slots;
  }
  for (Slot& slot : slots) {
    sampler_->pick(random, {&slot, 1});
    sampler_->erase(slot);
  }
  for (Slot slot : slots) reselect(slot);
  // Heavy items tend to be picked first.
  if (is_random(fixed_.sampler)) random.shuffle(std::span(slots));
  return slots;
}

void Table::note_drawn(std::span<const Slot> slots, double now) {
  double age_seconds = 0;
  for (Slot slot : slots) {
    const Block& block = blocks_[index_[slot].block];
    age_seconds += now - block.created_at - block.seconds_per_row * index_[slot].row;
  }
  counters.drawn += slots.size();
  counters.drawn_age_seconds += age_seconds;
  if (!leases() && live_.priority_decay == 1) return;
  for (Slot slot : slots) {
    Item& item = index_[slot];
    if (leases()) {
      item.is_leased = true;
      sampler_->erase(slot);
    } else {
      ItemState state = state_of(slot);
      state.decay = decayed(state.decay, live_.priority_decay);
      set_state(slot, state);
      item.is_unsaved = true;
    }
  }
}

void Table::end_lease(Packed<u64> ids, bool delivered) {
  for (Slot slot : find(ids)) {
    if (!index_.is_live(slot) || !index_[slot].is_leased) continue;
    index_[slot].is_leased = false;
    ItemState state = state_of(slot);
    if (delivered) state.decay = decayed(state.decay, live_.priority_decay);
    if (delivered && ++state.times_sampled >= fixed_.max_times_sampled) {
      remove(slot);
    } else {
      set_state(slot, state);
    }
  }
}

std::vector<Slot> Table::find(Packed<u64> ids) const {
  std::vector<Slot> slots(ids.size());
  for (size_t index = 0; index < ids.size(); ++index) slots[index] = index_.find(ids[index]);
  return slots;
}

std::vector<Slot> Table::in_order(IdRange range) const {
  std::vector<Slot> slots;
  index_.for_each_in_order(range.begin, range.end, [&](Slot slot) {
    if (slots.size() == range.max_items) return false;
    slots.push_back(slot);
    return true;
  });
  return slots;
}

std::vector<u64> Table::ids_of(std::span<const Slot> slots) const {
  std::vector<u64> ids(slots.size());
  std::ranges::transform(slots, ids.begin(), [&](Slot slot) { return index_.id_of(slot); });
  return ids;
}

std::vector<ExcerptSource> Table::sources_of(std::span<const Slot> slots) const {
  constexpr size_t kLookAhead = 32;
  for (Slot slot : slots.first(std::min(kLookAhead, slots.size()))) prefetch(&index_[slot]);
  std::vector<ExcerptSource> sources(slots.size());
  for (size_t index = 0; index < slots.size(); ++index) {
    if (index + kLookAhead < slots.size()) prefetch(&index_[slots[index + kLookAhead]]);
    const Slot slot = slots[index];
    const Item& item = index_[slot];
    sources[index] = {{index_.id_of(slot), item.priority, sampler_->weight(slot), 0, item.row},
                      blocks_.rows(item.block)};
  }
  return sources;
}

std::optional<ByteBuffer> Table::excerpt(std::span<const Slot> slots, std::span<const u32> columns,
                                         size_t max_bytes) const {
  for (u32 column : columns) require_format(column < layout_->columns.size(), "no such column");
  std::vector<ExcerptSource> sources = sources_of(slots);
  return write_excerpt(*layout_, sources, columns, max_bytes);
}

Export Table::export_items(IdRange range, size_t max_bytes, BlockLimits limits,
                           bool skip_leased) const {
  WriteBatchBuilder builder(*layout_, limits, max_bytes);
  std::unordered_map<u32, BlockCursor> cursors;
  Export result;
  index_.for_each_in_order(range.begin, range.end, [&](Slot slot) {
    const Item& item = index_[slot];
    if (result.ids.size() == range.max_items) return false;
    if (skip_leased && item.is_leased) return true;
    const Rows rows = blocks_.rows(item.block);
    const RowSource source{item.block, rows, 0, cursors[item.block]};
    if (!builder.add(source, extent_of(*layout_, rows, item.row), item.priority)) return false;
    builder.add_state(state_of(slot));
    result.ids.push_back(index_.id_of(slot));
    return true;
  });
  result.batch = builder.finish();
  return result;
}

// --- The log ---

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
                          double default_priority) {
  const WriteBatch batch(*layout_, bytes);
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

  IdRun run{};
  size_t next_run = 0;
  const auto taken = unpack(batch, insertion, [&](size_t index, u32 block, u32 row) {
    if (run.count == 0) run = ids[next_run++];
    --run.count;
    if (run.first == kNoId) return;
    ItemState state = arriving_state(batch, index);
    if (std::isnan(state.priority)) state.priority = default_priority;
    if (const Slot old = index_.find(run.first); old != kNoSlot) remove(old);
    fill(index_.add_with_id(run.first++), block, row, state);
  });
  require_format(taken.has_value(), "a logged write continues a block that the log lacks");
}

void Table::replay_export(Bytes bytes, double now) {
  const WriteBatch batch(*layout_, bytes);
  require_format(batch.states.size() == batch.items.size(), "logged items lack their ids");
  for (size_t index = 0; index < batch.states.size(); ++index) {
    require_format(index_.is_own(batch.states[index].id), "a logged item is another shard's");
  }
  const auto taken =
      unpack(batch, {.closes = true, .now = now}, [&](size_t index, u32 block, u32 row) {
        const ItemState state = batch.states[index];
        if (const Slot old = index_.find(state.id); old != kNoSlot) remove(old);
        fill(index_.add_with_id(state.id), block, row, state);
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
  for (size_t index = 0; index < ids.size(); ++index) {
    const auto [first, count] = ids[index];
    for (Slot slot : in_order({first, first + count})) remove(slot);
  }
}

}  // namespace replaymesh
