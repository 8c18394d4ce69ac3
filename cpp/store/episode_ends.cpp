#include "store/episode_ends.hpp"

namespace replaymesh {

namespace {

constexpr u8 kEnded = kTerminated | kTruncated;

}  // namespace

EpisodeEnds::EpisodeEnds(const Layout& layout, u32 streams)
    : layout_(&layout),
      is_plain_(layout.rules.ends.agents.empty() && layout.rules.ends.marks.empty()) {
  for (const Cell& cell : layout.cells) {
    if (cell.storage != Storage::kFlag) continue;
    if (cell.flag == kTerminated) terminated_ = cell.column;
    if (cell.flag == kTruncated) truncated_ = cell.column;
  }
  if (is_plain_) return;
  now_.streams.resize(streams);
  now_.agents.resize(streams * layout.rules.ends.agents.size());
}

const u8* EpisodeEnds::address(const StepsInput& input, size_t index, Element element) const {
  const Cell& cell = layout_->cell_of(element.column);
  const ColumnInput& column = input.columns[element.column];
  if (!column.data || (column.present && !column.present[index])) return nullptr;
  return column.data + index * cell.bytes + element.index * cell.number.bytes;
}

// Nothing if the table or this step lacks the flag.
std::optional<bool> EpisodeEnds::is_true(const StepsInput& input, size_t index,
                                         const std::optional<Element>& element) const {
  const u8* value = element ? address(input, index, *element) : nullptr;
  if (!value) return std::nullopt;
  const NumberType type = layout_->cell_of(element->column).number;
  return type.bytes == 1 ? *value != 0 : read_number(type, value) != 0;
}

// What this step alone says of an agent.
u8 EpisodeEnds::state_of(const StepsInput& input, size_t index, const AgentFlags& agent) const {
  const auto terminated = is_true(input, index, agent.terminated);
  const auto truncated = is_true(input, index, agent.truncated);
  const auto done = is_true(input, index, agent.done);
  const auto& shared = agent.is_shared;
  const bool is_seen =
      (terminated && !shared[0]) || (truncated && !shared[1]) || (done && !shared[2]);
  const u8 state = is_seen ? kSeen : 0;
  if (terminated.value_or(false)) return state | kTerminated;
  if (truncated.value_or(false)) return state | kTruncated;
  const bool reads_done = layout_->rules.ends.done_ends_all || !terminated || !truncated;
  if (!reads_done || !done.value_or(false)) return state;
  return state | (terminated.has_value() ? kTruncated : kTerminated);
}

u8 EpisodeEnds::agents_flags(const StepsInput& input, size_t index, std::span<u8> agents) {
  const EndRules& rules = layout_->rules.ends;
  bool have_all_ended = true;
  u8 kinds = 0;
  for (size_t number = 0; number < agents.size(); ++number) {
    u8& state = agents[number];
    const u8 now = state_of(input, index, rules.agents[number]);
    if (state & kEnded) note_absent_flags(input, index, rules.agents[number], state);
    // An agent that has ended stays so, since environments leave it out of later steps.
    if (now && (!(state & kEnded) || (rules.whole && (now & kSeen)))) state = now;
    have_all_ended &= state != kSeen;
    kinds |= state & kEnded;
  }
  if (rules.whole) {
    if (const u8 flags = state_of(input, index, *rules.whole) & kEnded) return flags;
    // Neither flag of the whole is true when some agents terminate and the others are truncated.
    if (kinds != kEnded) return 0;
  }
  if (!have_all_ended || !kinds) return 0;
  // While any agent could have gone on, there is a value to bootstrap from.
  return kinds & kTruncated ? kTruncated : kTerminated;
}

void EpisodeEnds::note_absent_flags(const StepsInput& input, size_t index, const AgentFlags& agent,
                                    u8 state) {
  const auto note = [&](const std::optional<Element>& flag, bool is_shared) {
    if (flag && !is_shared && !address(input, index, *flag))
      absent_flags_.emplace_back(index, *flag);
  };
  if (state & kTerminated) note(agent.terminated, agent.is_shared[0]);
  if (state & kTruncated) note(agent.truncated, agent.is_shared[1]);
  note(agent.done, agent.is_shared[2]);
}

void EpisodeEnds::restore_absent_flags(size_t index, std::span<Bytes> values) {
  restored_values_.resize(values.size());
  for (; restored_ < absent_flags_.size() && absent_flags_[restored_].first == index; ++restored_) {
    const auto [column, place] = absent_flags_[restored_].second;
    const Cell& cell = layout_->cell_of(column);
    std::vector<u8>& value = restored_values_[column];
    if (values[column].data() != value.data()) value.assign(cell.bytes, 0);
    values[column] = value;
    u8* to = value.data() + place * cell.number.bytes;
    if (cell.number.kind == NumberKind::kFloat || cell.number.kind == NumberKind::kBrainFloat) {
      write_float(cell.number, to, 1);
    } else {
      *to = 1;
    }
  }
}

// Nothing if the step has none of the mark's elements.
std::optional<bool> EpisodeEnds::is_set(const StepsInput& input, size_t index,
                                        const EndMark& mark) const {
  std::optional<bool> result;
  for (Element element : mark.elements) {
    const auto flag = is_true(input, index, element);
    if (flag == mark.is_inverted) return false;
    if (flag.has_value()) result = true;
  }
  return result;
}

std::optional<Doubt> EpisodeEnds::compare_marks(const StepsInput& input, size_t index, u8 flags,
                                                Stream& stream) const {
  std::optional<Doubt> first;
  const auto doubt = [&](Doubt::Kind kind, u32 mark) {
    if (!first && !(raised_ >> kind & 1)) first = {kind, mark};
  };
  // Only now, since the program may have been about to call end_episode().
  if (stream.unseen_mark != kNoMark) doubt(Doubt::kUnseenEnd, stream.unseen_mark);
  stream.unseen_mark = kNoMark;

  const std::vector<EndMark>& marks = layout_->rules.ends.marks;
  for (u32 number = 0; number < marks.size(); ++number) {
    const EndMark& mark = marks[number];
    if (mark.kind == EndMark::kEpisodeId) {
      const Element element = mark.elements[0];
      const u8* from = address(input, index, element);
      if (!from) continue;
      const i64 id = read_integer(layout_->cell_of(element.column).number, from);
      if (stream.episode_id.value_or(id) != id) doubt(Doubt::kUnseenEnd, number);
      stream.episode_id = id;
      continue;
    }
    const auto set = is_set(input, index, mark);
    if (!set.has_value()) continue;
    if (mark.kind == EndMark::kFirstStep) {
      if (*set && stream.in_episode) doubt(Doubt::kUnseenEnd, number);
    } else if (!flags) {
      if (*set) stream.unseen_mark = std::min(stream.unseen_mark, number);
    } else {
      const bool doubts_termination =
          *set ? mark.doubts_set_if_terminated : mark.doubts_unset_if_terminated;
      if (flags == kTerminated && doubts_termination) doubt(Doubt::kOtherEnd, number);
      if (flags == kTruncated && *set && mark.doubts_set_if_truncated)
        doubt(Doubt::kOtherEnd, number);
      if (*set && mark.is_stale_if_set) doubt(Doubt::kStaleMask, number);
    }
  }
  return first;
}

std::optional<Doubt> EpisodeEnds::read(const StepsInput& input) {
  if (is_plain_) return std::nullopt;
  const size_t stream_count = now_.streams.size(), agent_count = layout_->rules.ends.agents.size();
  next_ = now_;
  absent_flags_.clear();
  restored_ = 0;
  flags_.resize(input.times * stream_count);
  for (size_t time = 0, index = 0; time < input.times; ++time) {
    for (size_t number = 0; number < stream_count; ++number, ++index) {
      if (input.mask && !input.mask[index]) continue;
      Stream& stream = next_.streams[number];
      const auto agents = std::span(next_.agents).subspan(number * agent_count, agent_count);
      const u8 flags = flags_[index] = own_flags(input, index) | agents_flags(input, index, agents);
      if (const auto doubt = compare_marks(input, index, flags, stream)) {
        raised_ |= 1 << doubt->kind;
        return doubt;
      }
      stream.in_episode = true;
      if (!flags) continue;
      stream = {};
      std::ranges::fill(agents, 0);
    }
  }
  return std::nullopt;
}

void EpisodeEnds::cut(u32 stream) {
  if (is_plain_) return;
  const size_t agent_count = layout_->rules.ends.agents.size();
  now_.streams[stream] = {};
  std::fill_n(now_.agents.begin() + stream * agent_count, agent_count, 0);
}

}  // namespace replaymesh
