// A writer's side of the store: it takes steps, decides what the items are, and keeps them until
// a shard has acknowledged them. Not thread-safe.
#pragma once

#include <deque>
#include <memory>

#include "store/episode_ends.hpp"
#include "store/tape.hpp"
#include "store/write_batch.hpp"

namespace replaymesh {

class WriteQueue {
 public:
  // The streams' keys follow from `seed`, which no other queue may have. With `makes_groups`, each
  // call of add() is one episode.
  WriteQueue(std::shared_ptr<const Layout> layout, u32 streams, size_t max_item_bytes, u64 seed,
             bool makes_groups = false);

  // Queues all the steps, or throws InvalidInput and queues none. It returns each kind of doubt
  // once, and has then queued nothing, except with kJump, which shows only as steps are stored.
  std::optional<Doubt> add(const StepsInput& input);
  // Truncates the open episodes of the streams in `mask`, or of all for null.
  void end_episodes(const u8* mask);
  // Makes the last step of a stream's open episode terminate it. No item may have been packed
  // since.
  void terminate_episode(u32 stream);

  // A write batch of the oldest items. It continues the blocks of the write batch
  // before it, so unless that one was stored whole and this one goes the same way, forget_blocks()
  // first.
  PackedBatch pack(size_t max_items, size_t max_bytes, BlockLimits limits);
  void forget_blocks();
  // Lets go of the oldest items.
  void acknowledge(size_t count);

  // The steps that are stored only if their episodes go on or are ended.
  size_t unfinished_steps() const;
  bool in_episode(u32 stream) const { return streams_[stream].in_episode; }
  size_t item_count() const { return items_.size(); }
  // Roughly the size of a write batch of all the items.
  size_t item_bytes() const { return item_bytes_; }

 private:
  // Rows are numbered from the stream's beginning.
  struct Start {
    u64 row;
    u64 step_number;
  };
  struct Stream {
    Stream(const Layout& layout, u64 stream_key) : key(stream_key), tape(layout) {}
    Stream(Stream&&) = default;
    u64 key;
    Tape tape;
    BlockCursor cursor;
    // The items that still lack steps.
    std::deque<Start> starts;
    u64 step_count = 0;
    // step_count when the stride last began, and when an item was last completed.
    u64 stride_origin = 0;
    u64 covered_steps = 0;
    bool in_episode = false;
    // Since the last jump within an episode: see Tape::followed_on().
    u8 steps_followed_on = 0;
    size_t unacknowledged_items = 0;
    size_t bytes_since_item = 0;
  };
  struct QueuedItem {
    u64 first_step;
    u32 rows_before;
    u32 rows_after;
    u32 stream;
    u32 bytes;
    double priority;
  };
  // Where one column's values are in the call in hand. Only variable ones have offsets.
  struct Source {
    const u8* data;
    const i64* offsets;
    size_t stride;
    size_t bytes;
  };

  void check(const StepsInput& input);
  void check_shared(const StepsInput& input);
  void find_sources(const StepsInput& input);
  size_t select_values(size_t index);
  void touch_streams(size_t first) const;
  void add_step(u32 stream_index, u8 ends, double priority);
  void finish_episode(u32 stream_index);
  void complete_item(u32 stream_index);
  void queue_item(u32 stream_index, u64 first_step);
  double mixed_priority(const Tape& tape, u32 first_step);
  void trim_to_future_items(Stream& stream);

  std::shared_ptr<const Layout> layout_;
  size_t max_item_bytes_;
  size_t spare_bytes_per_stream_;
  bool makes_groups_;
  std::vector<Stream> streams_;
  EpisodeEnds ends_;
  bool has_jumped_ = false;
  std::deque<QueuedItem> items_;
  size_t item_bytes_ = 0;

  // Scratch space. `values_` holds the step in hand.
  std::vector<Bytes> values_;
  std::vector<Source> sources_;
  std::vector<u8> zeros_;
  std::vector<u32> steps_;
  std::vector<double> advantages_;
  ByteBuffer encoded_;
};

}  // namespace replaymesh
