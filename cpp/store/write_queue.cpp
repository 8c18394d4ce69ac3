#include "store/write_queue.hpp"

#include <string>

#include "store/random.hpp"

namespace replaymesh {

namespace {

// Keeps a tape well inside what its 32-bit rows and references can address.
constexpr size_t kMaxStreamBytesPerCall = size_t{16} << 30;
constexpr size_t kMaxStreamStepsPerCall = size_t{1} << 30;
constexpr size_t kSpareBytes = 16 << 20;
// What an item takes beside its rows, in a write batch that has its state and arrival.
constexpr size_t kBytesPerMovedItem = 64;
constexpr size_t kTouchedStreams = 32;
// A field that has followed on less often may have done so by chance, as a small integer can.
constexpr u8 kStepsBeforeJump = 8;

}  // namespace

WriteQueue::WriteQueue(std::shared_ptr<const Layout> layout, u32 streams, size_t max_item_bytes,
                       u64 seed, bool makes_groups)
    : layout_(std::move(layout)),
      max_item_bytes_(std::min(max_item_bytes, kMaxBlobBytes)),
      spare_bytes_per_stream_(kSpareBytes / streams),
      makes_groups_(makes_groups),
      ends_(*layout_, streams) {
  streams_.reserve(streams);
  for (u32 index = 0; index < streams; ++index) {
    streams_.emplace_back(*layout_, mixed(seed, index));
  }
}

void WriteQueue::find_sources(const StepsInput& input) {
  values_.resize(input.columns.size());
  for (u32 column = 0; column < values_.size(); ++column) {
    const size_t bytes = layout_->cell_of(column).bytes;
    if (!input.columns[column].data && bytes > zeros_.size()) zeros_.resize(bytes);
  }
  sources_.resize(values_.size());
  for (u32 column = 0; column < values_.size(); ++column) {
    const auto [data, offsets, _] = input.columns[column];
    const Cell& cell = layout_->cell_of(column);
    if (cell.storage == Storage::kVariable) {
      sources_[column] = {data, data ? offsets : nullptr, 0, 0};
    } else {
      sources_[column] = {data ? data : zeros_.data(), nullptr, data ? cell.bytes : 0, cell.bytes};
    }
  }
}

// Points `values_` at one step, and returns its size.
size_t WriteQueue::select_values(size_t index) {
  size_t total = 1;
  Bytes* value = values_.data();
  for (const auto& [data, offsets, stride, bytes] : sources_) {
    *value = offsets ? Bytes{data + offsets[index], data + offsets[index + 1]}
                     : Bytes{data + index * stride, bytes};
    total += value++->size();
  }
  return total;
}

void WriteQueue::check(const StepsInput& input) {
  const ItemRules& rules = layout_->rules;
  const size_t stream_count = streams_.size();
  // Whether a write batch must hold a whole episode.
  const bool is_episode = rules.kind == ItemKind::kEpisode || layout_->has_future;
  const size_t bytes_beside = layout_->has_future ? kBytesPerMovedItem : 0;
  const bool has_position = input.times * stream_count > 1;
  // Otherwise every step is as large as the first, and only its priority can be wrong.
  const bool reads_values = layout_->has_variable_cells || is_episode || rules.advantage_priority;
  size_t step_bytes = input.times ? select_values(0) : 0;
  for (size_t stream = 0; stream < stream_count; ++stream) {
    size_t call_bytes = 0, episode_bytes = streams_[stream].bytes_since_item +
                                           streams_[stream].starts.size() * bytes_beside;
    for (size_t index = stream; index < input.times * stream_count; index += stream_count) {
      if (input.mask && !input.mask[index]) continue;
      const auto refuse = [&](const std::string& what, const std::string& why) {
        const std::string where = has_position ? " at position " + std::to_string(index) : "";
        throw InvalidInput(what + where + " " + why);
      };
      if (input.priorities && !is_valid_priority(input.priorities[index])) {
        refuse("the priority", describe_bad_priority(input.priorities[index]));
      }
      if (reads_values) step_bytes = select_values(index);
      call_bytes += step_bytes;
      episode_bytes += step_bytes + bytes_beside;
      const size_t item_bytes =
          is_episode ? episode_bytes : step_bytes * (size_t{rules.span} + layout_->context_steps);
      if (item_bytes > max_item_bytes_) {
        const std::string whole = layout_->has_future ? "an episode" : "an item";
        refuse("the step", "makes " + whole + " of about " + std::to_string(item_bytes) +
                               " bytes; the limit, which follows from a shard's memory, is " +
                               std::to_string(max_item_bytes_));
      }
      if (is_episode && ends_.flags(input, index)) episode_bytes = 0;
      if (input.group_ends && input.ends_group(index / stream_count)) episode_bytes = 0;
      if (!rules.advantage_priority) continue;
      for (const auto column : {rules.reward, rules.value, rules.next_value}) {
        if (!column) continue;
        const NumberType type = layout_->cell_of(*column).number;
        for (size_t offset = 0; offset < values_[*column].size(); offset += type.bytes) {
          if (!is_valid_priority(read_number(type, values_[*column].data() + offset))) {
            refuse("a reward or value", "is NaN or infinite, so its advantage is no priority");
          }
        }
      }
    }
    if (call_bytes > kMaxStreamBytesPerCall || input.times > kMaxStreamStepsPerCall) {
      throw InvalidInput("one call takes at most 16 GiB and 2**30 steps for each environment");
    }
  }
}

// For the rows of a file. A writer repeats its group's value itself, and so cannot get this wrong.
void WriteQueue::check_shared(const StepsInput& input) {
  if (makes_groups_ || std::ranges::none_of(layout_->cells, &Cell::is_shared)) return;
  for (size_t index = streams_.size(); index < input.times * streams_.size(); ++index) {
    select_values(index - streams_.size());
    const std::vector<Bytes> before = values_;
    select_values(index);
    for (const Cell& cell : layout_->cells) {
      if (cell.is_shared && !same_bytes(before[cell.column], values_[cell.column])) {
        throw InvalidInput("a shared field differs between the rows of a group");
      }
    }
  }
}

std::optional<Doubt> WriteQueue::add(const StepsInput& input) {
  find_sources(input);
  if (const auto doubt = ends_.read(input)) return doubt;
  check(input);
  check_shared(input);
  ends_.commit();
  const bool had_jumped = has_jumped_;
  size_t index = 0;
  for (size_t time = 0; time < input.times; ++time) {
    for (u32 stream = 0; stream < streams_.size(); ++stream, ++index) {
      if (streams_.size() >= kManyStreams && stream % kTouchedStreams == 0) touch_streams(stream);
      if (input.mask && !input.mask[index]) continue;
      select_values(index);
      ends_.restore_flags(index, values_);
      add_step(stream, ends_.flags(input, index), input.priorities ? input.priorities[index] : NAN);
    }
    const bool stands_alone = layout_->stage_count > 0 && layout_->rules.kind == ItemKind::kStep;
    if (stands_alone || input.ends_group(time)) end_episodes(nullptr);
  }
  if (makes_groups_) end_episodes(nullptr);
  return has_jumped_ == had_jumped ? std::nullopt : std::optional(Doubt{Doubt::kJump});
}

void WriteQueue::touch_streams(size_t first) const {
  const auto group =
      std::span(streams_).subspan(first, std::min(kTouchedStreams, streams_.size() - first));
  for (const Stream& stream : group) stream.tape.touch_end();
}

void WriteQueue::add_step(u32 stream_index, u8 ends, double priority) {
  const ItemRules& rules = layout_->rules;
  Stream& stream = streams_[stream_index];
  const size_t bytes_before = stream.tape.bytes();
  const u32 row = stream.tape.append(values_, ends | (stream.in_episode ? 0 : kEpisodeStart),
                                     priority, encoded_);
  stream.bytes_since_item += stream.tape.bytes() - bytes_before;
  if (stream.tape.followed_on()) {
    stream.steps_followed_on += stream.steps_followed_on < kStepsBeforeJump;
  } else {
    has_jumped_ |= stream.in_episode && stream.steps_followed_on == kStepsBeforeJump;
    if (stream.in_episode) stream.steps_followed_on = 0;
  }

  const bool starts_item =
      rules.kind == ItemKind::kEpisode
          ? !stream.in_episode
          : rules.stride == 1 || (stream.step_count - stream.stride_origin) % rules.stride == 0;
  const Start start{stream.tape.base() + row, stream.step_count++};
  stream.in_episode = true;
  const bool awaits_end = layout_->has_future;
  if (starts_item && rules.span == 1 && !awaits_end) {
    queue_item(stream_index, start.row);
  } else if (starts_item) {
    stream.starts.emplace_back() = start;
  }
  if (!stream.starts.empty() && !awaits_end &&
      stream.step_count - stream.starts.front().step_number == rules.span) {
    complete_item(stream_index);
  }
  if (ends) finish_episode(stream_index);
  if (stream.starts.empty()) stream.bytes_since_item = 0;
  if (stream.unacknowledged_items == 0) trim_to_future_items(stream);
}

void WriteQueue::finish_episode(u32 stream_index) {
  const ItemRules& rules = layout_->rules;
  Stream& stream = streams_[stream_index];
  stream.in_episode = false;
  if (layout_->has_future) {
    stream.tape.note_episode_rests(
        static_cast<u32>(stream.starts.front().row - stream.tape.base()));
  }
  if (rules.kind != ItemKind::kSequence || rules.boundary == Boundary::kOverhang) {
    while (!stream.starts.empty()) complete_item(stream_index);
    stream.stride_origin = stream.step_count;
  } else if (rules.boundary != Boundary::kCross) {
    const bool has_steps_in_no_item =
        !stream.starts.empty() && stream.covered_steps < stream.step_count;
    if (rules.boundary == Boundary::kPad && has_steps_in_no_item) complete_item(stream_index);
    stream.starts.clear();
    stream.stride_origin = stream.step_count;
  }
}

void WriteQueue::end_episodes(const u8* mask) {
  for (u32 index = 0; index < streams_.size(); ++index) {
    if (!streams_[index].in_episode || (mask && !mask[index])) continue;
    streams_[index].tape.mark_cut();
    ends_.cut(index);
    finish_episode(index);
  }
}

void WriteQueue::terminate_episode(u32 stream) {
  if (!streams_[stream].in_episode) return;
  streams_[stream].tape.mark_terminated();
  ends_.cut(stream);
  finish_episode(stream);
}

size_t WriteQueue::unfinished_steps() const {
  const ItemRules& rules = layout_->rules;
  // Without padding, a tail that is too short for a sequence is no item however it ends.
  if (rules.boundary == Boundary::kDrop || rules.boundary == Boundary::kCross) return 0;
  size_t count = 0;
  for (const Stream& stream : streams_) {
    if (stream.starts.empty()) continue;
    const u64 covered = rules.boundary == Boundary::kOverhang ? 0 : stream.covered_steps;
    const u64 first = std::max(covered, stream.starts.front().step_number);
    count += rules.kind == ItemKind::kStep ? stream.starts.size() : stream.step_count - first;
  }
  return count;
}

// The oldest incomplete item has just been given its last step.
void WriteQueue::complete_item(u32 stream_index) {
  std::deque<Start>& starts = streams_[stream_index].starts;
  queue_item(stream_index, starts.front().row);
  starts.pop_front();
}

void WriteQueue::queue_item(u32 stream_index, u64 first_step) {
  Stream& stream = streams_[stream_index];
  const Rows rows = stream.tape.rows();
  const auto first = static_cast<u32>(first_step - stream.tape.base());
  const double priority = layout_->rules.kind == ItemKind::kStep
                              ? stream.tape.priority(first)
                              : mixed_priority(stream.tape, first);
  const auto bytes =
      static_cast<u32>(std::min(stream.bytes_since_item, kMaxBlobBytes) + sizeof(WrittenItem));
  const u32 rows_before = first - context_start(*layout_, rows, first);
  // In place: copying a struct that has just been put together stalls the processor.
  items_.emplace_back() = {first_step,   rows_before, rows.count - first,
                           stream_index, bytes,       priority};
  item_bytes_ += bytes;
  stream.bytes_since_item = 0;
  stream.covered_steps = stream.step_count;
  ++stream.unacknowledged_items;
}

// Of the priorities given with the item's steps, or else of their advantages, or else NaN.
double WriteQueue::mixed_priority(const Tape& tape, u32 first_step) {
  const Rows rows = tape.rows();
  double highest = 0, sum = 0, count = 0;
  const auto include = [&](double priority) {
    if (std::isnan(priority)) return;
    highest = std::max(highest, std::abs(priority));
    sum += std::abs(priority);
    ++count;
  };
  for (u32 row = first_step; row < rows.count; ++row) include(tape.priority(row));

  if (count == 0 && layout_->rules.advantage_priority) {
    steps_.clear();
    for_each_step(*layout_, rows, first_step, [&](u32 row) { steps_.push_back(row); });
    advantages_.assign(steps_.size(), 0);
    const u32 elements = element_count(*layout_, *layout_->rules.reward);
    for (u32 element = 0; element < elements; ++element) {
      for_each_lambda_return(*layout_, rows, steps_, element,
                             [&](size_t position, double lambda_return, double value) {
                               advantages_[position] += std::abs(lambda_return - value) / elements;
                             });
    }
    for (double advantage : advantages_) include(advantage);
  }
  return count == 0 ? NAN : std::min(0.9 * highest + 0.1 * sum / count, kMaxPriority);
}

void WriteQueue::trim_to_future_items(Stream& stream) {
  const Rows rows = stream.tape.rows();
  // With no item begun, the last step stands in for the next one.
  const u32 first = stream.starts.empty()
                        ? rows.count - 2
                        : static_cast<u32>(stream.starts.front().row - stream.tape.base());
  // The row before may be the ghost at which the open block continues.
  const u32 needed = context_start(*layout_, rows, first);
  stream.tape.trim(needed - (needed > 0), spare_bytes_per_stream_);
}

PackedBatch WriteQueue::pack(size_t max_items, size_t max_bytes, BlockLimits limits) {
  WriteBatchBuilder builder(*layout_, limits, max_bytes);
  const size_t most = std::min({items_.size(), max_items, max_bytes / sizeof(WrittenItem)});
  builder.expect(most, std::min(most, streams_.size()));
  for (const QueuedItem& item : items_) {
    Stream& stream = streams_[item.stream];
    const auto first = static_cast<u32>(item.first_step - stream.tape.base());
    const Extent extent{first - item.rows_before, first, first + item.rows_after};
    // An item that passes through stages is a stream of its own, whose block each one replaces.
    const bool stands_alone = layout_->stage_count > 0;
    const u64 key = stands_alone ? mixed(stream.key, item.first_step) : stream.key;
    if (stands_alone) stream.cursor.is_open = false;
    const RowSource source{item.stream,        key,           stream.tape.rows(),
                           stream.tape.base(), stream.cursor, stream.tape.counter()};
    if (builder.item_count() >= max_items && !builder.must_follow(source, extent)) break;
    if (!builder.add(source, extent, item.priority)) break;
  }
  return builder.finish();
}

void WriteQueue::forget_blocks() {
  for (Stream& stream : streams_) stream.cursor.is_open = false;
}

void WriteQueue::acknowledge(size_t count) {
  for (count = std::min(count, items_.size()); count > 0; --count) {
    const QueuedItem item = items_.front();
    items_.pop_front();
    item_bytes_ -= item.bytes;
    Stream& stream = streams_[item.stream];
    if (--stream.unacknowledged_items == 0) {
      trim_to_future_items(stream);
    } else if (count == 1 || items_.front().stream != item.stream) {
      // Only after a stream's run of items, or rows that are about to go would be moved first.
      const u64 needed = item.first_step - item.rows_before - stream.tape.base();
      stream.tape.trim(static_cast<u32>(needed), spare_bytes_per_stream_);
    }
  }
}

}  // namespace replaymesh
