#include "store/table.hpp"

#include "store/narrow_excerpt.hpp"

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
  const i64 oldest = oldest_version(block, row);
  return oldest < live_.lowest_version || oldest > live_.highest_version;
}

// Also narrows the block's range of versions, so that it is not looked at again without cause.
void Table::evict_stale(u32 index) {
  const StoredBlock& block = blocks_[index];
  VersionRange kept;
  for (u32 row = block.first_item; block.items > 0 && row <= block.last_item; ++row) {
    if (block.slot(row) == kNoSlot) continue;
    const i64 version = oldest_version(index, row);
    if (version < live_.lowest_version || version > live_.highest_version) {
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

// --- Reading ---

std::vector<Slot> Table::pick(size_t count, u64 seed) {
  return pick_part(count, seed, {}, nullptr);
}

std::vector<Slot> Table::pick_part(size_t count, u64 seed, Packed<u64> excluded,
                                   const std::function<size_t(std::span<const Slot>)>& keep,
                                   u32 stage) {
  Selector& selector = selector_at(stage);
  const bool is_distinct = draws_distinct() || stage < layout_->stage_count;
  if (selector.candidates() <
      (is_distinct ? count + excluded.size() : std::min<size_t>(count, 1))) {
    throw InvalidInput("the table has too few items to draw from");
  }
  Random random(seed);
  future_random_ = Random(~seed);
  std::vector<Slot> slots(count);
  if (!is_distinct) {
    selector.pick(random, slots);
    if (keep) slots.resize(keep(slots));
    return slots;
  }
  std::vector<Slot> hidden = find(excluded);
  std::erase(hidden, kNoSlot);
  for (Slot slot : hidden) selector.erase(slot);
  for (Slot& slot : slots) {
    selector.pick(random, {&slot, 1});
    selector.erase(slot);
  }
  for (Slot slot : slots) reselect(slot);
  for (Slot slot : hidden) reselect(slot);
  if (keep) slots.resize(keep(slots));
  // Heavy items tend to be picked first.
  if (is_random(fixed_.sampler) && &selector == sampler_.get()) random.shuffle(std::span(slots));
  return slots;
}

double Table::note_drawn(std::span<const Slot> slots, double now) {
  double age_seconds = 0;
  for (Slot slot : slots) {
    age_seconds += now - blocks_[index_[slot].block].time_of(index_[slot].row);
  }
  if (!leases() && live_.priority_decay == 1 && layout_->stage_count == 0) return age_seconds;
  for (Slot slot : slots) {
    Item& item = index_[slot];
    if (leases() || !stages_.is_finished(slot)) {
      hide(slot);
    } else if (live_.priority_decay != 1) {
      ItemState state = state_of(slot);
      state.decay = decayed(state.decay, live_.priority_decay);
      set_state(slot, state);
      item.is_unsaved = true;
    }
  }
  return age_seconds;
}

void Table::end_lease(Packed<u64> ids, bool delivered) {
  for (Slot slot : find(ids)) {
    if (index_.is_live(slot) && index_[slot].is_leased) end_draw(slot, delivered);
  }
  blocks_.tidy();
}

void Table::end_draw(Slot slot, bool delivered) {
  index_[slot].is_leased = false;
  ItemState state = state_of(slot);
  if (delivered) state.decay = decayed(state.decay, live_.priority_decay);
  if (delivered && ++state.times_sampled >= fixed_.max_times_sampled) return remove(slot);
  set_state(slot, state);
}

std::vector<Slot> Table::find(Packed<u64> ids) const {
  std::vector<Slot> slots(ids.size());
  for (size_t index = 0; index < ids.size(); ++index) slots[index] = index_.find(ids[index]);
  return slots;
}

std::vector<Slot> Table::by_age(ArrivalRange range, size_t max_items) const {
  std::vector<Slot> slots;
  index_.for_each_by_age(range.begin, [&](Slot slot) {
    if (slots.size() == max_items || index_.arrival_of(slot) >= range.end) return false;
    slots.push_back(slot);
    return true;
  });
  return slots;
}

template <class Visit>
void Table::for_each_in(IdRange range, Visit visit) const {
  for (const auto& [place, index] : blocks_.in_stream_order()) {
    const StoredBlock& block = blocks_[index];
    if (!block.ids.overlaps(range)) continue;
    for (u32 row = block.first_item; row <= block.last_item; ++row) {
      const Slot slot = block.slot(row);
      if (slot != kNoSlot && range.contains(index_.id_of(slot)) && !visit(slot)) return;
    }
  }
}

std::vector<Slot> Table::by_id(IdRange range) const {
  std::vector<Slot> slots;
  for_each_in(range, [&](Slot slot) {
    slots.push_back(slot);
    return true;
  });
  std::ranges::sort(slots, {}, [&](Slot slot) { return index_.id_of(slot); });
  return slots;
}

bool Table::has_any(IdRange range) {
  if (range.contains(last_found_id_) && index_.find(last_found_id_) != kNoSlot) return true;
  if (size() > 0 && range.contains(index_.id_of(index_.oldest()))) return true;
  last_found_id_ = kNoId;
  for_each_in(range, [&](Slot slot) {
    last_found_id_ = index_.id_of(slot);
    return false;
  });
  return last_found_id_ != kNoId;
}

std::vector<u64> Table::ids_of(std::span<const Slot> slots) const {
  std::vector<u64> ids(slots.size());
  std::ranges::transform(slots, ids.begin(), [&](Slot slot) { return index_.id_of(slot); });
  return ids;
}

std::vector<u32> Table::step_counts(Packed<u64> ids) const {
  std::vector<u32> counts;
  for (Slot slot : find(ids)) {
    u32& count = counts.emplace_back();
    if (slot == kNoSlot) continue;
    for_each_step(*layout_, blocks_.rows(index_[slot].block), index_[slot].row,
                  [&](u32) { ++count; });
  }
  return counts;
}

std::vector<ExcerptSource> Table::sources_of(std::span<const Slot> slots) const {
  // Items are asked of memory two groups ahead, and their blocks and masses one.
  constexpr size_t kLookAhead = 16;
  for (Slot slot : slots.first(std::min(2 * kLookAhead, slots.size()))) prefetch(&index_[slot]);
  std::vector<ExcerptSource> sources(slots.size());
  for (size_t index = 0; index < slots.size(); ++index) {
    if (index + 2 * kLookAhead < slots.size()) prefetch(&index_[slots[index + 2 * kLookAhead]]);
    if (index + kLookAhead < slots.size()) {
      prefetch(&blocks_[index_[slots[index + kLookAhead]].block]);
      sampler_->prefetch_entry(slots[index + kLookAhead]);
    }
    const Slot slot = slots[index];
    const Item& item = index_[slot];
    sources[index] = {{index_.id_of(slot), item.priority, sampler_->weight(slot), 0, item.row},
                      blocks_.rows(item.block)};
  }
  if (!layout_->has_future) return sources;
  for (const auto& [item, rows, _] : sources) touch(rows.row(item.first_step + 1) - 1);
  for (auto& [item, rows, future] : sources) {
    future = draw_future(rows, item.first_step, future_random_);
  }
  return sources;
}

std::optional<ByteBuffer> Table::excerpt(std::span<const Slot> slots, std::span<const u32> columns,
                                         size_t max_bytes, ExcerptForm form, Holes* holes) const {
  if (fixed_.spills && !holes) throw std::logic_error("nobody would fill in the spilled values");
  for (u32 column : columns) require_format(column < layout_->columns.size(), "no such column");
  std::vector<ExcerptSource> sources = sources_of(slots);
  if (form == ExcerptForm::kNarrow && is_worth_narrowing(*layout_, columns)) {
    return write_narrow_excerpt(Narrowing(*layout_, columns), sources, max_bytes, holes);
  }
  return write_excerpt(*layout_, sources, columns, max_bytes, form == ExcerptForm::kWhole, holes);
}

std::vector<DrawnItem> Table::describe(std::span<const Slot> slots) const {
  std::vector<DrawnItem> items;
  // Block by block and row by row, so that no row is counted twice.
  std::vector<std::tuple<u32, u32, size_t>> used_up;
  for (Slot slot : slots) {
    const Item& item = index_[slot];
    const Block& block = blocks_[item.block];
    const ItemState state = state_of(slot);
    if (u64{state.times_sampled} + 1 >= fixed_.max_times_sampled) {
      used_up.emplace_back(u32{item.block}, u32{item.row}, items.size());
    }
    const StreamPlace place{block.place.key, block.position_of(item.row)};
    items.push_back({place, index_.arrival_of(slot), state, {}});
  }
  if (!std::ranges::is_sorted(used_up)) std::ranges::sort(used_up);
  BlockCounter counter;
  for (const auto& [block, row, number] : used_up) {
    const u32 begin = context_start(*layout_, blocks_.rows(block), row);
    items[number].before = counter.before(*layout_, blocks_[block], begin);
  }
  return items;
}

Exporter Table::exporter(Holes* holes) const {
  return {*layout_, blocks_, index_, [this](Slot slot) { return state_of(slot); }, holes};
}

}  // namespace replaymesh
