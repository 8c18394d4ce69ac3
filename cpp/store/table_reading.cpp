// The part of Table that draws items, looks them up, and gives them out.

#include "store/narrow_excerpt.hpp"
#include "store/table.hpp"

namespace replaymesh {

// --- Drawing ---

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

void Table::hide(Slot slot) {
  index_[slot].is_leased = true;
  selector_at(stages_.stage_of(slot)).erase(slot);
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

// --- Looking items up ---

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

// --- Giving items out ---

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
