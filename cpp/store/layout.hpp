// How one table's steps are stored, and how its items are read from them. Python derives it from
// the schema and the settings, so the writer, the shard and the learner each build the same one.
//
// A step is a row: one byte of flags, then a cell for each stored field. A column is what a step
// or a batch shows of a cell. `obs` and `next_obs` are two columns of one cell, a row apart.
// A stamp for each mutable cell follows the cells, and then a byte for the item's stage if the
// table has stages. With future columns, an EpisodeRest comes last.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "store/number.hpp"

namespace replaymesh {

enum RowFlag : u8 {
  // Not a step. It only holds the `next_` values of the row before it.
  kGhost = 1,
  kEpisodeStart = 2,
  kTerminated = 4,
  kTruncated = 8,
  // end_episode() was called after the row before this one. Marking it here keeps steps immutable.
  kAfterCut = 16,
};

enum class Storage {
  kFlag,        // a bit of the row's flags
  kInline,      // in the row
  kBlob,        // in the heap, with a reference in the row
  kCompressed,  // a blob that may be encoded
  kVariable,    // a blob of any multiple of `bytes`
};

struct Cell {
  Storage storage = Storage::kInline;
  u32 bytes = 0;
  NumberType number;
  // For a flag cell: the bits that make it true. `done` has both end flags.
  u8 flag = 0;
  u32 image_row_bytes = 1;
  // Only an inline cell or a plain blob, and never a paired one: see overwrites.hpp.
  bool is_mutable = false;
  // The rows of a group have one value, which they share if it is in the heap.
  bool is_shared = false;
  // It has a value once its item has finished so many stages, and until then is absent.
  u32 stage = 0;

  // Set by Layout.
  u32 offset = 0;
  u32 stamp_offset = 0;
  int column = -1;
  int next_column = -1;

  bool in_heap() const { return storage != Storage::kFlag && storage != Storage::kInline; }
  // A value in the heap has its BlobRef there.
  u32 bytes_in_row() const { return in_heap() ? 4 : storage == Storage::kInline ? bytes : 0; }
  bool is_paired() const { return next_column >= 0; }
};

// kFuture shows a paired cell's `next_` value at a later step, and kFutureSteps how much later.
enum class Role { kCopy, kSum, kDiscount, kLambdaReturn, kFuture, kFutureSteps };

struct Column {
  Role role = Role::kCopy;
  // For a column of discounts, returns or future steps: one that it is made from.
  u32 cell = 0;
  bool reads_following_row = false;
  // An n-step item shows its last step's value.
  bool from_last_step = false;
  bool first_step_only = false;
  u32 stack = 1;
  // Of a generated column's elements.
  NumberType number;

  bool is_written() const { return role == Role::kCopy || role == Role::kSum; }
};

// What follows a step in its episode.
struct EpisodeRest {
  u32 steps;
  // With ghosts.
  u32 rows;
};

enum class ItemKind { kStep, kSequence, kEpisode };
enum class Boundary { kPad, kDrop, kCross, kOverhang };

// One number in a written column.
struct Element {
  u32 column;
  u32 index;
};

// A step's flags for one agent.
struct AgentFlags {
  std::optional<Element> terminated, truncated, done;
  // In that order: whether the flag is the same for all agents, and so no sign of this one.
  std::array<bool, 3> is_shared;
};

// Fields that look as if they mark episodes, and that end none. They only raise a Doubt.
struct EndMark {
  // kEpisodeId is one integer that changes between episodes.
  enum Kind { kLastStep, kFirstStep, kEpisodeId } kind;
  // It is set where all its elements are true, or all are 0 if it is inverted.
  bool is_inverted = false;
  // Where the flags do end the episode, a last step's mark is in doubt in these cases.
  bool doubts_set_if_terminated = false;
  bool doubts_unset_if_terminated = false;
  bool doubts_set_if_truncated = false;
  bool is_stale_if_set = false;
  std::vector<Element> elements;
};

// How a writer finds the ends of episodes: see episode_ends.hpp.
struct EndRules {
  // Empty if the flag cells `terminated` and `truncated` say everything.
  std::vector<AgentFlags> agents;
  // Flags for all agents at once. Then an agent may come back after it has ended.
  std::optional<AgentFlags> whole;
  // Whether `done` counts even beside both other flags: it is the episode's, and they are agents'.
  bool done_ends_all = false;
  std::vector<EndMark> marks;
  // A paired cell that should not jump within an episode.
  std::optional<u32> continuous_cell;
};

struct ItemRules {
  ItemKind kind = ItemKind::kStep;
  // nStep, or a sequence's length.
  u32 span = 1;
  u32 stride = 1;
  Boundary boundary = Boundary::kPad;
  double gamma = 1;
  double td_lambda = 1;
  bool advantage_priority = false;
  // The columns of the reserved fields that the store reads. Their cells are inline.
  std::optional<u32> reward, value, next_value, policy_version;
  EndRules ends;
};

// A key frame takes about as much as this many frames that are read against it.
inline constexpr u32 kRowsPerKeyFrame = 3;

struct Layout {
  Layout(std::vector<Cell> all_cells, std::vector<Column> all_columns, ItemRules item_rules)
      : cells(std::move(all_cells)), columns(std::move(all_columns)), rules(std::move(item_rules)) {
    if (rules.kind == ItemKind::kEpisode) rules.span = UINT32_MAX;
    for (u32 index = 0; index < columns.size(); ++index) {
      const Column& column = columns[index];
      has_future |= column.role == Role::kFuture;
      if (!column.is_written()) continue;
      Cell& cell = cells.at(column.cell);
      (column.reads_following_row ? cell.next_column : cell.column) = static_cast<int>(index);
      context_steps = std::max(context_steps, column.stack - 1);
    }
    for (u32 index = 0; index < cells.size(); ++index) {
      Cell& cell = cells[index];
      cell.offset = row_bytes;
      if (cell.in_heap()) heap_cells.push_back(index);
      if (cell.is_paired()) paired_cells.push_back(index);
      row_bytes += cell.bytes_in_row();
      has_variable_cells |= cell.storage == Storage::kVariable;
      has_unpaired_blobs |= cell.in_heap() && !cell.is_paired();
      if (cell.storage == Storage::kCompressed) key_frame_rows = kRowsPerKeyFrame;
    }
    for (u32 index = 0; index < cells.size(); ++index) {
      if (!cells[index].is_mutable) continue;
      mutable_cells.push_back(index);
      cells[index].stamp_offset = std::exchange(row_bytes, row_bytes + sizeof(u64));
    }
    for (const Cell& cell : cells) stage_count = std::max(stage_count, cell.stage);
    if (stage_count > 0) stage_offset = row_bytes++;
    if (has_future) row_bytes += sizeof(EpisodeRest);
    rows_stand_alone = rules.span == 1 && context_steps == 0 && paired_cells.empty();
    repeated_rows = key_frame_rows + !paired_cells.empty();
    if (rules.kind != ItemKind::kEpisode) {
      const u32 reach = rules.span + context_steps;
      repeated_rows += reach - std::min(reach, rules.stride);
    }
  }

  const Cell& cell_of(u32 column) const { return cells[columns[column].cell]; }

  std::vector<Cell> cells;
  std::vector<Column> columns;
  ItemRules rules;
  std::vector<u32> heap_cells;
  std::vector<u32> paired_cells;
  std::vector<u32> mutable_cells;
  u32 row_bytes = 1;
  // How many steps before its first an item needs, for its stacks.
  u32 context_steps = 0;
  u32 stage_count = 0;
  u32 stage_offset = 0;
  bool has_future = false;
  bool has_variable_cells = false;
  bool has_unpaired_blobs = false;
  // Whether an item reads nothing but its own row, so that any row may follow it.
  bool rows_stand_alone = false;
  // About how many rows are held twice where a stream is cut, and how many of those stand for its
  // key frames.
  u32 repeated_rows = 0;
  u32 key_frame_rows = 0;
  // Whether heaps have stubs in place of large values. Only a table that spills sets it.
  bool is_lean = false;
};

}  // namespace replaymesh
