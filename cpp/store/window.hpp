// The meaning of an item: which steps it covers, given its first, and what each column shows of
// them. Every walk stops at the ends of the rows, so that no content can lead outside them.
#pragma once

#include "store/future.hpp"

namespace replaymesh {

// Row numbers, in order.
using Steps = std::span<const u32>;

// Calls visit(row) for each step of the item that starts at row `first`, and returns the last.
template <class Visit>
u32 for_each_step(const Layout& layout, const Rows& rows, u32 first, Visit visit) {
  const bool crosses = layout.rules.boundary == Boundary::kCross;
  u32 last = first;
  visit(first);
  for (u32 taken = 1; taken < layout.rules.span; ++taken) {
    if (!crosses && rows.ends_episode(last)) break;
    u32 row = last + 1;
    while (row + 1 < rows.count && (rows.flags(row) & kGhost)) ++row;
    if (row + 1 >= rows.count) break;
    visit(last = row);
  }
  return last;
}

// The step before `step` in its episode, or `step` itself if there is none.
inline u32 previous_step(const Rows& rows, u32 step) {
  if (rows.flags(step) & kEpisodeStart) return step;
  for (u32 row = step; row > 0; --row) {
    if (!(rows.flags(row - 1) & kGhost)) return row - 1;
  }
  return step;
}

inline u32 context_start(const Layout& layout, const Rows& rows, u32 first) {
  for (u32 back = 0; back < layout.context_steps; ++back) first = previous_step(rows, first);
  return first;
}

// The rows that an item needs are [begin, end).
struct Extent {
  u32 begin;
  u32 first_step;
  u32 end;
};

// Without the rest of its episode, from which a future step is drawn.
inline Extent window_of(const Layout& layout, const Rows& rows, u32 first) {
  return {context_start(layout, rows, first), first,
          for_each_step(layout, rows, first, [](u32) {}) + 2};
}

inline Extent extent_of(const Layout& layout, const Rows& rows, u32 first) {
  if (!layout.has_future) return window_of(layout, rows, first);
  return {context_start(layout, rows, first), first, last_of_episode(rows, first) + 2};
}

// extent_of for items in rising order, at a constant cost for each row however long items are.
class ExtentWalker {
 public:
  ExtentWalker(const Layout& layout, const Rows& rows) : layout_(layout), rows_(rows) {}

  Extent at(u32 first) {
    if (layout_.has_future) return extent_of(layout_, rows_, first);
    if (steps_ == 0 || first > last_) {
      first_ = last_ = first;
      steps_ = 1;
    }
    for (; first_ < first; ++first_) steps_ -= !(rows_.flags(first_) & kGhost);
    const bool crosses = layout_.rules.boundary == Boundary::kCross;
    for (; steps_ < layout_.rules.span && (crosses || !rows_.ends_episode(last_)); ++steps_) {
      u32 row = last_ + 1;
      while (row + 1 < rows_.count && (rows_.flags(row) & kGhost)) ++row;
      if (row + 1 >= rows_.count) break;
      last_ = row;
    }
    return {context_start(layout_, rows_, first), first, last_ + 2};
  }

 private:
  const Layout& layout_;
  Rows rows_;
  u32 first_ = 0, last_ = 0, steps_ = 0;
};

// The first row that an item may need if it ends at the row `ghost`, or later.
inline u32 tail_start(const Layout& layout, const Rows& rows, u32 ghost) {
  const bool is_episode = layout.rules.kind == ItemKind::kEpisode;
  u32 row = ghost;
  for (u32 steps = is_episode ? 1 : layout.rules.span + layout.context_steps; steps && row > 0;) {
    steps -= !(rows.flags(--row) & kGhost);
  }
  return row;
}

// The positions [begin, end) within an item's steps that a copied column shows.
inline std::pair<size_t, size_t> shown_positions(const Layout& layout, const Column& column,
                                                 size_t step_count) {
  if (column.from_last_step) return {step_count - 1, step_count};
  const bool shows_one = layout.rules.kind == ItemKind::kStep || column.first_step_only;
  return {0, shows_one ? 1 : step_count};
}

// Calls visit(place, row) for each frame of a column's stack at `step`; place 0 is the oldest.
template <class Visit>
void for_each_frame(const Rows& rows, const Column& column, u32 step, Visit visit) {
  u32 place = column.stack;
  if (column.reads_following_row) visit(--place, step + 1);
  while (place > 0) {
    visit(--place, step);
    if (place > 0) step = previous_step(rows, step);
  }
}

// An item that was complete before end_episode() was called keeps its flags.
inline u8 flags_shown(const Layout& layout, const Rows& rows, Steps steps, size_t position) {
  const u32 step = steps[position];
  const bool was_open = position + 1 < layout.rules.span || layout.has_future;
  const bool is_cut = was_open && (rows.flags(step + 1) & kAfterCut);
  return rows.flags(step) | (is_cut ? kTruncated : 0);
}

// How many stages the step's item has finished.
inline u32 stage_at(const Layout& layout, const Rows& rows, u32 step) {
  return std::min<u32>(rows.row(step)[layout.stage_offset], layout.stage_count);
}

inline const u8* inline_value(const Layout& layout, const Rows& rows, u32 column, u32 step) {
  return rows.row(step + layout.columns[column].reads_following_row) +
         layout.cell_of(column).offset;
}

inline double number_at(const Layout& layout, const Rows& rows, u32 column, u32 step, u32 element) {
  const NumberType type = layout.cell_of(column).number;
  return read_number(type, inline_value(layout, rows, column, step) + element * type.bytes);
}

inline i64 policy_version_at(const Layout& layout, const Rows& rows, u32 step) {
  const u32 column = *layout.rules.policy_version;
  return read_integer(layout.cell_of(column).number, inline_value(layout, rows, column, step));
}

inline u32 element_count(const Layout& layout, u32 column) {
  const Cell& cell = layout.cell_of(column);
  return cell.bytes / cell.number.bytes;
}

inline double discounted_sum(const Layout& layout, const Rows& rows, Steps steps, u32 column,
                             u32 element) {
  double sum = number_at(layout, rows, column, steps[0], element), weight = 1;
  for (u32 step : steps.subspan(1)) {
    weight *= layout.rules.gamma;
    sum += weight * number_at(layout, rows, column, step, element);
  }
  return sum;
}

// Calls visit(position, lambda_return, value) for one element of the reward, last step first.
template <class Visit>
void for_each_lambda_return(const Layout& layout, const Rows& rows, Steps steps, u32 element,
                            Visit visit) {
  const ItemRules& rules = layout.rules;
  double later_return = 0, later_value = 0;
  for (size_t position = steps.size(); position-- > 0;) {
    const u32 step = steps[position];
    const auto read = [&](u32 column) { return number_at(layout, rows, column, step, element); };
    const double reward = read(*rules.reward), value = read(*rules.value);
    if (rows.flags(step) & kTerminated) {
      later_return = reward;
    } else if (position + 1 == steps.size() || rows.ends_episode(step)) {
      later_return = rules.next_value ? reward + rules.gamma * read(*rules.next_value) : value;
    } else {
      later_return = reward + rules.gamma * (rules.td_lambda * later_return +
                                             (1 - rules.td_lambda) * later_value);
    }
    later_value = value;
    visit(position, later_return, value);
  }
}

}  // namespace replaymesh
