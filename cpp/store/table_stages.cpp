// The part of Table that leases items to users, and moves them from stage to stage.

#include "store/table.hpp"

namespace replaymesh {

namespace {

// No writer has it: their lanes are below 2^63.
constexpr Lane kOwnLane = UINT64_MAX;

std::vector<u32> steps_of(const Layout& layout, const Rows& rows, u32 first) {
  std::vector<u32> steps;
  for_each_step(layout, rows, first, [&](u32 row) { steps.push_back(row); });
  return steps;
}

// Builds a write batch of items with the values of one more stage, each in a run of its own.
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

  // Returns the bytes of the whole item.
  size_t add(const Block& block, Steps steps, const Rows& given, Steps given_steps) {
    const Rows held = block.view(layout_);
    const size_t rows_at = data_.size(), row_bytes = layout_.row_bytes;
    for (u32 step : steps) data_.append({held.row(step), row_bytes});
    u8* ghost = data_.extend(row_bytes);
    std::memset(ghost, 0, row_bytes);
    *ghost = kAfterCut;
    make_ghost(layout_, ghost);

    HeapWriter heap{data_, 0};
    std::vector<BlobCopier> copiers(layout_.cells.size());
    for (size_t position = 0; position < steps.size(); ++position) {
      const size_t row_at = rows_at + position * row_bytes;
      data_.data()[row_at + layout_.stage_offset] = static_cast<u8>(stage_ + 1);
      for (size_t index = 0; index < layout_.cells.size(); ++index) {
        const Cell& cell = layout_.cells[index];
        const bool is_given = given_cells_[index] != nullptr;
        const Cell& source = is_given ? *given_cells_[index] : cell;
        const Rows& rows = is_given ? given : held;
        const u32 row = (is_given ? given_steps : steps)[position];
        if (cell.in_heap()) {
          const BlobRef ref = copiers[index].copy(rows.heap, rows.ref(row, source), heap);
          store(data_.data() + row_at + cell.offset, ref);
        } else if (is_given) {
          copy_bytes(data_.data() + row_at + cell.offset, rows.row(row) + source.offset,
                     cell.bytes);
        }
      }
    }
    const auto run = static_cast<u32>(heads_.size());
    heads_.push_back({run, 0, 0, static_cast<u32>(steps.size() + 1), 0, heap.next_ref});
    items_.push_back({run, 0, NAN});
    // It keeps its place, so an export that is under way has it exactly once.
    provenance_.places.push_back({block.place.key, block.position_of(steps[0])});
    provenance_.starts.push_back({run, BlockCounter().before(layout_, block, steps[0])});
    return data_.size() - rows_at;
  }

  PackedBatch finish() const {
    const auto count = static_cast<u32>(items_.size());
    PackedBatch packed{{}, provenance_.packed(), count};
    packed.batch.append_value(WriteBatchHead{count, count, 0});
    packed.batch.append(bytes_of(heads_));
    packed.batch.append(bytes_of(items_));
    packed.batch.append(data_.bytes());
    return packed;
  }

 private:
  const Layout& layout_;
  u32 stage_;
  // By cell of the table: the stage's own, or null.
  std::vector<const Cell*> given_cells_;
  std::vector<RunHead> heads_;
  std::vector<WrittenItem> items_;
  ByteBuffer data_;
  Provenance provenance_;
};

}  // namespace

void Table::enter_stage(Slot slot) {
  constexpr size_t kBytesPerBlock = 512;
  const StoredBlock& block = blocks_[index_[slot].block];
  stages_.enter(slot, stage_at(*layout_, block.view(*layout_), index_[slot].row),
                block.used_bytes() + kBytesPerBlock);
}

void Table::hide(Slot slot) {
  index_[slot].is_leased = true;
  selector_at(stages_.stage_of(slot)).erase(slot);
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
  Merger merger(*layout_, of_stage, stage);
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
    require_format(!run.head.continues, "an update does not stand alone");
    const std::vector<u32> steps = steps_of(*layout_, block.view(*layout_), index_[slot].row);
    const std::vector<u32> given_steps = steps_of(of_stage, run.rows, given.items[number].row);
    if (steps.size() != given_steps.size()) {
      throw InvalidInput("a group of " + std::to_string(steps.size()) + " rows was given " +
                         std::to_string(given_steps.size()));
    }
    const size_t bytes = merger.add(block, steps, run.rows, given_steps);
    if (bytes > max_item_bytes) {
      throw InvalidInput("the update makes an item of about " + std::to_string(bytes) +
                         " bytes; the limit, which follows from a shard's memory, is " +
                         std::to_string(max_item_bytes));
    }
    slots.push_back(slot);
  }

  const PackedBatch packed = merger.finish();
  const WriteBatch merged(*layout_, packed.batch.bytes(), packed.provenance.bytes());
  const std::vector<RunTarget> targets = blocks_.append(merged, kOwnLane, now, 0).value();
  for (size_t number = 0; number < slots.size(); ++number) {
    const Slot slot = slots[number];
    const u32 block = targets[number].block;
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
  close_lane(kOwnLane);
  return result;
}

}  // namespace replaymesh
