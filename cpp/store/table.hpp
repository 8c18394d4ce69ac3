// One shard's part of one table: its blocks, its items, and who is drawn or evicted next.
// It has no clock, does no I/O, and is not thread-safe.
#pragma once

#include "store/block_store.hpp"
#include "store/excerpt.hpp"
#include "store/lazy_max.hpp"
#include "store/selector.hpp"

namespace replaymesh {

struct FixedSettings {
  Selection sampler = Selection::kPrioritized;
  Selection remover = Selection::kFifo;
  // 0 for no limit.
  u32 max_times_sampled = 0;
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
  u64 stale_updates = 0;
  u64 drawn = 0;
  double drawn_age_seconds = 0;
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
  double now = 0;
};

// Items with ids in [begin, end), oldest first.
struct IdRange {
  u64 begin = 0;
  u64 end = kNoId;
  size_t max_items = SIZE_MAX;
};

struct Export {
  ByteBuffer batch;
  std::vector<u64> ids;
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
  void update(Packed<PriorityUpdate> updates);
  size_t erase(Packed<u64> ids);
  // Frees memory until bytes() is at most `max_bytes`, if it can.
  void shrink_to(size_t max_bytes, bool may_evict);

  // A use-limited table leases what it draws: the items are hidden until they are committed, which
  // counts a delivery, or released. There must be enough candidates.
  std::vector<Slot> pick(size_t count, u64 seed);
  void note_drawn(std::span<const Slot> slots, double now);
  void end_lease(Packed<u64> ids, bool delivered);

  // kNoSlot for an id that is not here.
  std::vector<Slot> find(Packed<u64> ids) const;
  std::vector<Slot> in_order(IdRange range) const;
  std::vector<u64> ids_of(std::span<const Slot> slots) const;
  // The items where they lie, which holds until the table next changes.
  std::vector<ExcerptSource> sources_of(std::span<const Slot> slots) const;
  std::optional<ByteBuffer> excerpt(std::span<const Slot> slots, std::span<const u32> columns,
                                    size_t max_bytes) const;
  // A write batch that stands alone, with the items' states.
  Export export_items(IdRange range, size_t max_bytes, BlockLimits limits, bool skip_leased) const;

  // For the log. Nothing is recorded until record_changes().
  void record_changes() { records_changes_ = true; }
  Changes take_changes() { return std::exchange(changes_, {}); }
  // The states that have changed among the next `slot_count` slots, and whether a sweep has ended.
  std::pair<std::vector<ItemState>, bool> take_unsaved(size_t slot_count);
  std::vector<ItemState> states_of(Packed<u64> ids) const;
  // These repeat logged changes, with the logged ids, and evict nothing.
  void replay_insert(Bytes batch, const Insertion& insertion, Packed<IdRun> ids,
                     double default_priority);
  void replay_export(Bytes batch, double now);
  void replay_states(Packed<ItemState> states);
  void replay_removal(Packed<IdRun> ids);

  u64 next_id() const { return index_.next_id(); }
  size_t size() const { return index_.size(); }
  size_t candidates() const { return sampler_->candidates(); }
  double total_weight() { return sampler_->total_weight(); }
  size_t bytes() const;
  bool leases() const { return fixed_.max_times_sampled > 0; }
  bool draws_distinct() const { return leases() || !is_random(fixed_.sampler); }
  BlockStore& blocks() { return blocks_; }
  Counters counters;

 private:
  template <class PlaceItem>
  std::optional<size_t> unpack(const WriteBatch& batch, const Insertion& insertion,
                               PlaceItem place);
  void fill(Slot slot, u32 block, u32 row, const ItemState& state);
  void set_state(Slot slot, const ItemState& state);
  ItemState state_of(Slot slot) const;
  // Both tell the sampler and the remover of an item's mass.
  void reselect(Slot slot);
  void select(Slot slot, double mass);
  void remove(Slot slot);
  Slot next_to_evict();
  void evict_to_capacity();
  double rank_for_default(double priority) const;
  double default_priority();
  bool is_stale(u32 block, u32 row) const;

  std::shared_ptr<const Layout> layout_;
  FixedSettings fixed_;
  LiveSettings live_;
  Random eviction_random_;
  BlockStore blocks_;
  ItemIndex index_;
  std::unique_ptr<Selector> sampler_;
  std::unique_ptr<Selector> remover_;
  LazyMax highest_explicit_;
  // By slot, and empty until they are needed.
  std::vector<double> decay_;
  std::vector<u32> times_sampled_;
  // The last mass that was worked out. Most new items share it, with the default priority.
  double last_priority_ = NAN;
  double last_mass_ = 0;

  bool records_changes_ = false;
  Changes changes_;
  size_t sweep_slot_ = 0;
};

}  // namespace replaymesh
