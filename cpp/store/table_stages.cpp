// The part of Table that leases items to users, and moves them from stage to stage.

#include "store/table.hpp"

namespace replaymesh {

namespace {

std::vector<u32> steps_of(const Layout& layout, const Rows& rows, u32 first) {
  std::vector<u32> steps;
  for_each_step(layout, rows, first, [&](u32 row) { steps.push_back(row); });
  return steps;
}

// Builds an item's block anew, with the values of one more stage. Its large values are not copied.
class Merger {
 public:
  Merger(const Layout& layout, const Layout& of_stage, u32 stage)
      : layout_(layout), stage_(stage), given_cells_(layout.cells.size()) {
    size_t next = 0;
    for (size_t index = 0; index < layout.cells.size(); ++index) {
      const Cell& cell = layout.cells[index];
      if (cell.stage != stage + 1) continue;
      const Cell& given = of_stage.cells.at(next++);
      require_format(given.storage == cell.storage && given.bytes == cell.bytes,
                     "a stage's layout is not that of its table");
      given_cells_[index] = &given;
    }
  }

  Block merged(const Block& block, Steps steps, const Rows& given, Steps given_steps) const {
    const Rows held = block.view(layout_);
    const size_t row_bytes = layout_.row_bytes;
    Block result;
    // It keeps its place, so an export that is under way has it exactly once.
    result.place = {block.place.key, block.position_of(steps[0])};
    result.before = BlockCounter().before(layout_, block, steps[0]);
    result.row_count = static_cast<u32>(steps.size() + 1);
    result.resize_slots(result.row_count);
    result.rows.reserve(result.row_count * row_bytes);

    std::vector<ValueCopier> copiers(layout_.cells.size());
    for (size_t position = 0; position < steps.size(); ++position) {
      u8* to = result.rows.extend(row_bytes);
      copy_bytes(to, held.row(steps[position]), row_bytes);
      to[layout_.stage_offset] = static_cast<u8>(stage_ + 1);
      for (size_t index = 0; index < layout_.cells.size(); ++index) {
        const Cell& cell = layout_.cells[index];
        const bool is_given = given_cells_[index] != nullptr;
        const Cell& source = is_given ? *given_cells_[index] : cell;
        const Rows& rows = is_given ? given : held;
        const u32 row = (is_given ? given_steps : steps)[position];
        if (cell.in_heap()) {
          const Block* owner = is_given ? nullptr : &block;
          store(to + cell.offset,
                copiers[index].copy(rows.heap, owner, rows.ref(row, source), result));
        } else if (is_given) {
          copy_bytes(to + cell.offset, rows.row(row) + source.offset, cell.bytes);
        }
      }
    }
    u8* ghost = result.rows.extend(row_bytes);
    std::memset(ghost, 0, row_bytes);
    *ghost = kAfterCut;
    make_ghost(layout_, ghost);
    result.release_spare(0);
    return result;
  }

 private:
  const Layout& layout_;
  u32 stage_;
  // By cell of the table: the stage's own, or null.
  std::vector<const Cell*> given_cells_;
};

}  // namespace

void Table::enter_stage(Slot slot) {
  constexpr size_t kBytesBesideRows = 512;
  const StoredBlock& block = blocks_[index_[slot].block];
  stages_.enter(slot, stage_at(*layout_, block.view(*layout_), index_[slot].row),
                block.used_bytes() + kBytesBesideRows);
}

std::vector<u64> Table::oldest_arrivals(u32 stage, size_t count) {
  std::vector<u64> arrivals;
  count = std::min(count, selector_at(stage).candidates());
  for (Slot slot : pick_part(count, 0, {}, nullptr, stage)) {
    arrivals.push_back(index_.arrival_of(slot));
  }
  return arrivals;
}

// --- Leases ---

std::vector<Lease> Table::grantable(Packed<u64> ids, const LeaseRequest& request) const {
  std::vector<Lease> leases;
  std::unordered_set<Slot> seen;
  for (Slot slot : find(ids)) {
    if (slot == kNoSlot || !seen.insert(slot).second) continue;
    const Lease* held = stages_.lease_of(slot);
    if (!request.stage) {
      if (held) leases.push_back({held->id, held->holder, request.until});
      continue;
    }
    if (stages_.stage_of(slot) != *request.stage) continue;
    // An item that is hidden with no lease is on its way to a client.
    const bool is_allowed = request.is_new ? !held
                            : held         ? held->holder == request.holder
                                           : request.until > 0 && !index_[slot].is_leased;
    if (is_allowed) leases.push_back({index_.id_of(slot), request.holder, request.until});
  }
  return leases;
}

void Table::grant(Packed<Lease> leases, bool are_attempts) {
  for (size_t index = 0; index < leases.size(); ++index) {
    require_format(!std::isnan(leases[index].until), "a lease has no end");
  }
  for (size_t index = 0; index < leases.size(); ++index) {
    const Slot slot = index_.find(leases[index].id);
    if (slot == kNoSlot) continue;
    hide(slot);
    stages_.set_lease(slot, leases[index]);
    if (!are_attempts || stages_.is_finished(slot)) continue;
    ItemState state = state_of(slot);
    state.times_sampled += state.times_sampled < UINT32_MAX;
    set_state(slot, state);
  }
}

std::vector<Lease> Table::leases_of(Packed<u64> ids) const {
  std::vector<Lease> leases;
  for (Slot slot : find(ids)) {
    if (const Lease* lease = stages_.lease_of(slot)) leases.push_back(*lease);
  }
  return leases;
}

std::vector<u64> Table::expire_leases(double clock, u32 max_attempts) {
  std::vector<u64> exhausted;
  while (stages_.first_to_end().first <= clock) {
    const Slot slot = stages_.first_to_end().second;
    stages_.end_lease(slot);
    index_[slot].is_leased = false;
    reselect(slot);
    if (!stages_.is_finished(slot) && state_of(slot).times_sampled >= max_attempts) {
      exhausted.push_back(index_.id_of(slot));
    }
  }
  return exhausted;
}

std::vector<u64> Table::acknowledge(Packed<u64> ids) {
  std::vector<u64> counted;
  for (Slot slot : find(ids)) {
    if (!index_.is_live(slot) || !stages_.is_finished(slot) || !stages_.acknowledge(slot)) continue;
    counted.push_back(index_.id_of(slot));
    stages_.end_lease(slot);
    end_draw(slot, /*delivered=*/true);
  }
  blocks_.tidy();
  return counted;
}

std::vector<ItemState> Table::acknowledged_among(Packed<u64> ids) const {
  std::vector<ItemState> states;
  for (Slot slot : find(ids)) {
    if (stages_.is_acknowledged(slot)) states.push_back(state_of(slot));
  }
  return states;
}

void Table::replay_acknowledgement(Packed<ItemState> states) {
  replay_states(states);
  for (size_t index = 0; index < states.size(); ++index) {
    const Slot slot = index_.find(states[index].id);
    if (slot == kNoSlot) continue;
    stages_.end_lease(slot);
    stages_.acknowledge(slot);
    end_draw(slot, /*delivered=*/false);
  }
}

// --- Finishing a stage ---

Advance Table::advance(const Layout& of_stage, u32 stage, Packed<u64> ids, Bytes values,
                       size_t max_item_bytes, double now, double clock) {
  require_format(stage < layout_->stage_count, "the table has no such stage");
  const WriteBatch given(of_stage, values);
  require_format(given.items.size() == ids.size(), "an update lacks the ids of its items");
  const Merger merger(*layout_, of_stage, stage);
  BlockStore(of_stage, index_).check_alone(given);
  std::vector<Block> merged;
  Advance result;
  std::vector<Slot> slots;
  std::unordered_set<Slot> seen;
  for (size_t number = 0; number < ids.size(); ++number) {
    const Slot slot = index_.find(ids[number]);
    if (slot == kNoSlot || stages_.stage_of(slot) > stage || !seen.insert(slot).second) continue;
    if (stages_.stage_of(slot) < stage) {
      ++result.too_early;
      continue;
    }
    const Block& block = blocks_[index_[slot].block];
    const Run& run = given.runs[given.items[number].run];
    const std::vector<u32> steps = steps_of(*layout_, block.view(*layout_), index_[slot].row);
    const std::vector<u32> given_steps = steps_of(of_stage, run.rows, given.items[number].row);
    if (steps.size() != given_steps.size()) {
      throw InvalidInput("a group of " + std::to_string(steps.size()) + " rows was given " +
                         std::to_string(given_steps.size()));
    }
    merged.push_back(merger.merged(block, steps, run.rows, given_steps));
    const size_t bytes = merged.back().used_bytes();
    if (bytes > max_item_bytes) {
      throw InvalidInput("the update makes an item of about " + std::to_string(bytes) +
                         " bytes; the limit, which follows from a shard's memory, is " +
                         std::to_string(max_item_bytes));
    }
    slots.push_back(slot);
  }

  for (size_t number = 0; number < slots.size(); ++number) {
    const Slot slot = slots[number];
    const u32 block = blocks_.adopt(std::move(merged[number]));
    ItemState state = state_of(slot);
    state.times_sampled = 0;
    stages_.leave(slot);
    blocks_.close(index_[slot].block);
    blocks_.remove_item(index_[slot].block, index_[slot].row);
    index_[slot].is_leased = false;
    fill(slot, block, 0, state);
    blocks_.finish_run(block, {state.id, state.id + 1}, 0);
    blocks_.backdate(block, now, clock);
    result.ids.push_back(state.id);
    if (!is_stale(block, 0)) continue;
    remove(slot);
    ++counters.evicted_for_policy_lag;
  }
  blocks_.tidy();
  return result;
}

}  // namespace replaymesh
