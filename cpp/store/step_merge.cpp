#include "store/step_merge.hpp"

#include "store/random.hpp"

namespace replaymesh {

Layout as_written(const Layout& layout) {
  std::vector<Column> columns;
  for (Column column : layout.columns) {
    if (!column.is_written()) continue;
    column.role = Role::kCopy;
    column.from_last_step = column.first_step_only = false;
    column.stack = 1;
    columns.push_back(column);
  }
  std::vector<Cell> cells = layout.cells;
  columns.emplace_back().cell = static_cast<u32>(cells.size());
  cells.push_back({.storage = Storage::kFlag, .bytes = 1, .number = {}, .flag = kTerminated});
  Layout written(std::move(cells), std::move(columns), {});
  written.row_bytes = layout.row_bytes;
  return written;
}

// Steps that came from release 0.1.0 cannot be matched with their copies in other blocks. So there
// an item shows only its steps before the next item's first, or all if it is its episode's last.
std::pair<u32, u32> StepMerge::rows_to_show(const Run& run, const Extent& extent) const {
  const ItemRules& rules = layout_->rules;
  const u32 last = extent.end - 2;
  if (run.before.is_known() || rules.kind == ItemKind::kEpisode) return {extent.begin, last + 1};
  if (rules.kind == ItemKind::kStep) return {extent.first_step, extent.first_step + 1};
  if (rules.boundary != Boundary::kCross && run.rows.ends_episode(last)) {
    return {extent.first_step, last + 1};
  }
  u32 end = extent.first_step;
  for (u32 steps = 0; steps < rules.stride && end <= last; ++end) {
    steps += !(run.rows.flags(end) & kGhost);
  }
  return {extent.first_step, end};
}

void StepMerge::feed(size_t number, Bytes bytes, Bytes provenance) {
  Source& source = sources_.at(number);
  const auto piece = std::make_shared<Piece>();
  piece->bytes.append(bytes);
  const WriteBatch batch(*layout_, piece->bytes.bytes(), provenance);
  std::vector<std::pair<u32, u32>> items(batch.items.size());
  for (size_t index = 0; index < items.size(); ++index) {
    items[index] = {batch.items[index].run, batch.items[index].row};
  }
  std::ranges::sort(items);

  std::deque<Step> steps;
  auto item = items.begin();
  for (u32 index = 0; index < batch.runs.size(); ++index) {
    const Run& run = batch.runs[index];
    require_format(!run.head.continues, "an exported piece does not stand alone");
    piece->runs.push_back(run.rows);
    const auto& places = batch.provenance.places;
    Step at{index, 0, places.empty() ? StreamPlace{++unplaced_runs_, 0} : places[index],
            run.before};
    auto jump = run.jumps.begin();
    ExtentWalker extents(*layout_, run.rows);
    for (; item != items.end() && item->first == index; ++item) {
      const auto [begin, end] = rows_to_show(run, extents.at(item->second));
      for (; at.row < end; ++at.row, ++at.place.position) {
        if (jump != run.jumps.end() && jump->row == at.row) {
          at.place.position = jump->position;
          at.count = jump++->before;
        }
        at.count = at.count.after(run.rows, at.row, at.row + 1);
        if (at.row >= begin && !(run.rows.flags(at.row) & kGhost)) steps.push_back(at);
      }
    }
  }
  source = {piece, false, std::move(steps), false};
}

std::optional<size_t> StepMerge::gather(size_t count, size_t max_bytes) {
  while (gathered_.size() < count) {
    Source *first = nullptr, *second = nullptr;
    const auto is_before = [](const Source& source, const Source* other) {
      return !other || source.steps.front().place < other->steps.front().place;
    };
    for (Source& source : sources_) {
      if (source.steps.empty()) {
        if (source.has_ended) continue;
        if (std::max(held_bytes_, gathered_bytes_) >= max_bytes) return std::nullopt;
        return &source - sources_.data();
      }
      if (is_before(source, first)) {
        second = std::exchange(first, &source);
      } else if (is_before(source, second)) {
        second = &source;
      }
    }
    if (!first) break;
    do {
      const Step& step = first->steps.front();
      if (!last_place_ || step.place > *last_place_) add(newest_copy(*first));
      first->steps.pop_front();
    } while (gathered_.size() < count && !first->steps.empty() && is_before(*first, second));
  }
  return std::nullopt;
}

// Of the sources whose next step is this one's. Shards' copies of a mutable value may differ.
StepMerge::Source& StepMerge::newest_copy(Source& first) {
  if (layout_->mutable_cells.empty()) return first;
  const auto stamp_of = [&](const Source& source) {
    const Step& step = source.steps.front();
    u64 stamp = 0;
    for (u32 cell : layout_->mutable_cells) {
      stamp = std::max(stamp, source.piece->runs[step.run].stamp(step.row, layout_->cells[cell]));
    }
    return stamp;
  };
  Source* newest = &first;
  for (Source& other : sources_) {
    if (other.steps.empty() || other.steps.front().place != first.steps.front().place) continue;
    if (stamp_of(other) > stamp_of(*newest)) newest = &other;
  }
  return *newest;
}

void StepMerge::add(Source& source) {
  const Step& step = source.steps.front();
  const Rows& rows = source.piece->runs[step.run];
  if (step.count.is_known()) {
    episode_ = mixed(step.place.key, 0) + step.count.episodes;
    index_ = step.count.steps - 1;
  } else {
    guess_place(rows, step);
  }
  last_place_ = step.place;
  gathered_bytes_ += packed_bytes(*layout_, rows, step.row, step.row + 1, false);
  gathered_.push_back({{0, 0, 0, 0, step.row}, rows});
  merged_.episodes.push_back(static_cast<i64>(episode_ & INT64_MAX));
  merged_.indices.push_back(static_cast<i64>(index_));
  if (std::exchange(source.is_piece_held, true)) return;
  held_.push_back(source.piece);
  held_bytes_ += source.piece->bytes.size();
}

// Each stretch of consecutive steps counts as an episode.
void StepMerge::guess_place(const Rows& rows, const Step& step) {
  has_guessed_ |= layout_->rules.kind != ItemKind::kEpisode;
  const bool skips_ghost =
      !layout_->paired_cells.empty() && step.row > 0 && (rows.flags(step.row - 1) & kGhost);
  const StreamPlace before{step.place.key, step.place.position - 1 - skips_ghost};
  if (last_place_ == before && !(rows.flags(step.row) & kEpisodeStart)) {
    ++index_;
  } else {
    episode_ = mixed(step.place.key, step.place.position + 1);
    index_ = 0;
  }
}

MergedSteps StepMerge::take(std::span<const u32> columns) {
  for (u32 column : columns) require_format(column < as_written_.columns.size(), "no such column");
  const auto pieces = std::exchange(held_, {});
  auto steps = std::exchange(gathered_, {});
  MergedSteps merged = std::exchange(merged_, {});
  held_bytes_ = gathered_bytes_ = 0;
  for (Source& source : sources_) source.is_piece_held = false;
  merged.excerpt = *write_excerpt(as_written_, steps, columns, SIZE_MAX, /*whole=*/false);
  return merged;
}

}  // namespace replaymesh
