// Turns the pieces that shards export into a table's steps, each once.
//
// Every shard gives its items in order of stream and position. Merging those orders puts each
// stream together again, and puts the copies of a step that is held twice next to each other.
#pragma once

#include <deque>
#include <memory>

#include "store/excerpt.hpp"
#include "store/write_batch.hpp"

namespace replaymesh {

// The same rows, read as single steps: with no stack, sum or generated column. One more column says
// whether the writer took the step for a termination.
Layout as_written(const Layout& layout);

// An excerpt for as_written(), in which each item is one step, and for each its episode and its
// place in that.
struct MergedSteps {
  ByteBuffer excerpt;
  std::vector<i64> episodes;
  std::vector<i64> indices;
};

class StepMerge {
 public:
  StepMerge(std::shared_ptr<const Layout> layout, size_t source_count)
      : layout_(std::move(layout)), as_written_(as_written(*layout_)), sources_(source_count) {}

  // Gathers steps until there are `count`, they or their pieces take `max_bytes`, or all sources
  // have ended. If it first needs a source's next piece it returns that source, and can then go on.
  std::optional<size_t> gather(size_t count, size_t max_bytes);
  // A write batch that stands alone, for the source that gather() returned.
  void feed(size_t source, Bytes batch, Bytes provenance);
  void end(size_t source) { sources_.at(source).has_ended = true; }
  // What has been gathered, with the values that these columns show.
  MergedSteps take(std::span<const u32> columns);

  // Whether some step's episode or index was not recorded, and could not be worked out for certain.
  bool has_guessed() const { return has_guessed_; }

 private:
  struct Step {
    u32 run;
    u32 row;
    StreamPlace place;
    // With this step counted.
    StepCount count;
  };
  struct Piece {
    ByteBuffer bytes;
    std::vector<Rows> runs;
  };
  struct Source {
    std::shared_ptr<Piece> piece;
    bool is_piece_held = false;
    std::deque<Step> steps;
    bool has_ended = false;
  };

  std::pair<u32, u32> rows_to_show(const Run& run, const Extent& extent) const;
  Source& newest_copy(Source& first);
  void add(Source& source);
  void guess_place(const Rows& rows, const Step& step);

  std::shared_ptr<const Layout> layout_;
  Layout as_written_;
  std::vector<Source> sources_;
  // A run without provenance is a stream of its own.
  u64 unplaced_runs_ = 0;
  bool has_guessed_ = false;

  // Of the last step that was gathered.
  std::optional<StreamPlace> last_place_;
  u64 episode_ = 0, index_ = 0;

  std::vector<ExcerptSource> gathered_;
  MergedSteps merged_;
  std::vector<std::shared_ptr<Piece>> held_;
  // Steps with equal values can take more than their pieces, in which they share them.
  size_t held_bytes_ = 0, gathered_bytes_ = 0;
};

}  // namespace replaymesh
