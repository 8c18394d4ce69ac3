// One shard's part of one table: its blocks, its items, and who is drawn or evicted next.
// It has no clock, does no I/O, and is not thread-safe.
#pragma once

#include "store/export.hpp"
#include "store/give_back.hpp"
#include "store/lazy_max.hpp"
#include "store/overwrites.hpp"
#include "store/parts.hpp"
#include "store/selector.hpp"
#include "store/spilling.hpp"
#include "store/stages.hpp"

namespace replaymesh {

struct FixedSettings {
  Selection sampler = Selection::kPrioritized;
  Selection remover = Selection::kFifo;
  // 0 for no limit.
  u32 max_times_sampled = 0;
  // It takes only lean write batches, and what it gives out has holes: see spilling.hpp.
  bool spills = false;
};

struct LiveSettings {
  size_t capacity = SIZE_MAX;
  MassRule mass;
  double priority_decay = 1;
  // An item stays while its oldest policy_version is within these.
  i64 lowest_version = INT64_MIN;
  i64 highest_version = INT64_MAX;
};

struct Counters {
  u64 evicted_for_capacity = 0;
  u64 evicted_for_memory = 0;
  u64 evicted_for_policy_lag = 0;
  u64 evicted_for_volume = 0;
};

struct PriorityUpdate {
  u64 id;
  double priority;
};

// Consecutive ids. A run that starts at kNoId counts items that were dropped on arrival.
struct IdRun {
  u64 first;
  u64 count;
};
inline constexpr u64 kNoId = u64{1} << 63;

// What the log needs, besides a write batch, to repeat what the table did with it.
struct Changes {
  std::vector<IdRun> added;
  std::vector<IdRun> removed;
  double default_priority = NAN;
};

// Which of a write batch's items to take, and how.
struct Insertion {
  Lane lane = 0;
  size_t skip = 0;
  size_t max_items = SIZE_MAX;
  // Whether the writer will not continue its blocks.
  bool closes = false;
  // On the clock of note_drawn, and as Unix time.
  double now = 0;
  double clock = 0;
  Bytes provenance = {};
};

// Any stage from the table's count of them on stands for its finished items.
inline constexpr u32 kFinished = UINT32_MAX;

struct LeaseRequest {
  // Where the items must be. With none, it is for whatever leases they have, whoever holds them.
  std::optional<u32> stage;
  u64 holder;
  // 0 to end them.
  double until;
  // Whether the items have just been drawn.
  bool is_new;
};

struct Advance {
  std::vector<u64> ids;
  // Items that have not reached the stage.
  size_t too_early = 0;
};

class Table {
 public:
  Table(std::shared_ptr<const Layout> layout, FixedSettings fixed, std::shared_ptr<IdCounter> ids,
        u64 seed);
  Table(const Table&) = delete;

  void configure(const LiveSettings& live);

  // Returns how many items were taken, or nothing if a block that the write batch continues is
  // gone.
  std::optional<size_t> insert(Bytes batch, const Insertion& insertion);
  // Returns how many name no item.
  size_t update(Packed<PriorityUpdate> updates);
  size_t erase(Packed<u64> ids);
  // Frees memory until bytes() is at most `max_bytes`, if it can. For 0, no waste is too little.
  void shrink_to(size_t max_bytes, bool may_evict, size_t max_spilled_bytes = SIZE_MAX);
  bool exceeds(size_t max_bytes, size_t max_spilled_bytes) const {
    return bytes() > max_bytes || blocks_.spilled_bytes() > max_spilled_bytes;
  }
  // The lane's writer, or every writer, will not continue its blocks.
  void close_lane(Lane lane);
  void close_blocks();

  // A use-limited table leases what it draws: the items are hidden until they are committed, which
  // counts a delivery, or released. There must be enough candidates.
  std::vector<Slot> pick(size_t count, u64 seed);
  // The same, but only as many of the first as keep(slots) says. A table that draws distinct items
  // passes over those in `excluded`, for which there must be candidates too.
  std::vector<Slot> pick_part(size_t count, u64 seed, Packed<u64> excluded,
                              const std::function<size_t(std::span<const Slot>)>& keep,
                              u32 stage = kFinished);
  // Returns the sum of their ages, in seconds.
  double note_drawn(std::span<const Slot> slots, double now);
  void end_lease(Packed<u64> ids, bool delivered);

  // Drawing an unfinished item hides it too. A user's lease then takes over.
  Selector& selector_at(u32 stage) const {
    return stage < layout_->stage_count ? stages_.queue(stage) : *sampler_;
  }
  const Stages& stages() const { return stages_; }
  // Of the first items that a fifo sampler or a stage would give.
  std::vector<u64> oldest_arrivals(u32 stage, size_t count);
  std::vector<Lease> grantable(Packed<u64> ids, const LeaseRequest& request) const;
  // An unfinished item counts its attempts at its stage as its times sampled.
  void grant(Packed<Lease> leases, bool are_attempts);
  std::vector<Lease> leases_of(Packed<u64> ids) const;
  // Returns the ids of those that have had all their attempts.
  std::vector<u64> expire_leases(double clock, u32 max_attempts);
  // Counts a delivery of finished items, and returns the ids for which it did.
  std::vector<u64> acknowledge(Packed<u64> ids);
  // The states of those that have been acknowledged since they were last leased.
  std::vector<ItemState> acknowledged_among(Packed<u64> ids) const;
  void replay_acknowledgement(Packed<ItemState> states);
  // Gives the items that are at `stage` its values, which are a write batch in its own layout.
  Advance advance(const Layout& of_stage, u32 stage, Packed<u64> ids, Bytes values,
                  size_t max_item_bytes, double now, double clock);

  // kNoSlot for an id that is not here.
  std::vector<Slot> find(Packed<u64> ids) const;
  // Oldest first.
  std::vector<Slot> by_age(ArrivalRange range, size_t max_items = SIZE_MAX) const;
  // In order of id. It looks at every block.
  std::vector<Slot> by_id(IdRange range) const;
  bool has_any(IdRange range);
  std::vector<u64> ids_of(std::span<const Slot> slots) const;
  // 0 for an id that is not here.
  std::vector<u32> step_counts(Packed<u64> ids) const;
  // The items where they lie, which holds until the table next changes. Each call draws their
  // future steps anew.
  std::vector<ExcerptSource> sources_of(std::span<const Slot> slots) const;
  std::optional<ByteBuffer> excerpt(std::span<const Slot> slots, std::span<const u32> columns,
                                    size_t max_bytes, ExcerptForm form = ExcerptForm::kWide,
                                    Holes* holes = nullptr) const;
  // What batch_from_excerpt needs besides a whole excerpt.
  std::vector<DrawnItem> describe(std::span<const Slot> slots) const;
  Exporter exporter(Holes* holes = nullptr) const;

  // For the log. Nothing is recorded until record_changes().
  void record_changes() {
    records_changes_ = true;
    overwrites_.record();
  }
  Changes take_changes() { return std::exchange(changes_, {}); }
  // What the last insert gave its first item, unless that had an arrival. The others follow on.
  u64 first_arrival() const { return first_arrival_; }
  // The states that have changed among the next `slot_count` slots, and whether a sweep has ended.
  std::pair<std::vector<ItemState>, bool> take_unsaved(size_t slot_count);
  std::vector<ItemState> states_of(Packed<u64> ids) const;
  // These repeat logged changes, with the logged ids, and evict and record nothing. Where the log
  // has no arrivals (`first_arrival` is 0, or there is no provenance) they follow from the ids.
  void replay_insert(Bytes batch, const Insertion& insertion, Packed<IdRun> ids,
                     double default_priority, u64 first_arrival);
  void replay_export(Bytes batch, Bytes provenance, double now, double clock);
  void replay_states(Packed<ItemState> states);
  void replay_removal(Packed<IdRun> ids);

  u64 next_id() const { return index_.next_id(); }
  size_t size() const { return index_.size(); }
  size_t candidates() const { return sampler_->candidates(); }
  double total_weight() { return sampler_->total_weight(); }
  size_t bytes() const;
  bool leases() const { return fixed_.max_times_sampled > 0; }
  bool draws_distinct() const { return leases() || !is_random(fixed_.sampler); }
  const Layout& layout() const { return *layout_; }
  const BlockStore& blocks() const { return blocks_; }
  const ItemIndex& index() const { return index_; }
  Overwrites& overwrites() { return overwrites_; }
  Counters counters;

 private:
  // Stores the rows, and calls place(index, block, row) for each item to be taken, which returns
  // the item's id, or kNoId if it adds none.
  template <class PlaceItem>
  std::optional<size_t> unpack(const WriteBatch& batch, const Insertion& insertion, u64 key_seed,
                               PlaceItem place);
  // Calls visit(slot) for the items with these ids, in any order, while it returns true.
  template <class Visit>
  void for_each_in(IdRange range, Visit visit) const;
  void reconcile(const WriteBatch& batch, std::span<const RunTarget> targets);
  void fill(Slot slot, u32 block, u32 row, const ItemState& state);
  void set_state(Slot slot, const ItemState& state);
  ItemState state_of(Slot slot) const;
  // Both tell the sampler and the remover of an item's mass.
  void reselect(Slot slot);
  void select(Slot slot, double mass);
  void remove(Slot slot);
  void enter_stage(Slot slot);
  void hide(Slot slot);
  void end_draw(Slot slot, bool delivered);
  void touch_blocks(const WriteBatch& batch, std::span<const RunTarget> targets,
                    size_t first) const;
  Slot next_to_evict();
  void evict_to_capacity();
  double rank_for_default(double priority) const;
  double default_priority();
  VersionRange allowed_versions() const { return {live_.lowest_version, live_.highest_version}; }
  i64 oldest_version(u32 block, u32 row) const;
  bool is_stale(u32 block, u32 row) const;
  void evict_stale(u32 block);

  static constexpr size_t kTouchedItems = 64;

  std::shared_ptr<const Layout> layout_;
  FixedSettings fixed_;
  LiveSettings live_;
  Random eviction_random_;
  mutable Random future_random_;
  ItemIndex index_;
  BlockStore blocks_;
  Overwrites overwrites_;
  std::unique_ptr<Selector> sampler_;
  std::unique_ptr<Selector> remover_;
  Stages stages_;
  LazyMax highest_explicit_;
  // By slot, and empty until they are needed.
  std::vector<double> decay_;
  std::vector<u32> times_sampled_;
  // The last mass that was worked out. Most new items share it, with the default priority.
  double last_priority_ = NAN;
  double last_mass_ = 0;
  // The id that has_any last found, which usually answers the next call too.
  u64 last_found_id_ = kNoId;

  bool records_changes_ = false;
  Changes changes_;
  u64 first_arrival_ = 0;
  size_t sweep_slot_ = 0;
};

template <class PlaceItem>
std::optional<size_t> Table::unpack(const WriteBatch& batch, const Insertion& insertion,
                                    u64 key_seed, PlaceItem place) {
  require_format(insertion.skip <= batch.items.size(), "a write skips more items than it has");
  const auto targets = blocks_.append(batch, insertion.lane, insertion.now, key_seed);
  if (!targets) return std::nullopt;
  if (!layout_->mutable_cells.empty()) reconcile(batch, *targets);
  const size_t count = std::min(insertion.max_items, batch.items.size() - insertion.skip);
  std::vector<u32> added(targets->size());
  IdRange ids = kNoIds;
  const bool is_wide = targets->size() >= kManyStreams;
  for (size_t index = insertion.skip; index < insertion.skip + count; ++index) {
    if (is_wide && index % kTouchedItems == 0) touch_blocks(batch, *targets, index);
    const WrittenItem item = batch.items[index];
    const auto [block, shift] = (*targets)[item.run];
    const u64 id = place(index, block, item.row + shift);
    if (id == kNoId) continue;
    ids.include({id, id + 1});
    ++added[item.run];
  }
  for (size_t run = 0; run < targets->size(); ++run) {
    const u32 block = (*targets)[run].block;
    blocks_.finish_run(block, ids, batch.runs[run].item_count - added[run]);
    if (!batch.provenance.arrivals.empty()) blocks_.backdate(block, insertion.now, insertion.clock);
  }
  if (insertion.closes || count < batch.items.size()) blocks_.close_lane(insertion.lane);
  blocks_.tidy();
  return count;
}

}  // namespace replaymesh
