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
  const u8* data = input.columns[element.column].data;
  return data ? data + index * cell.bytes + element.index * cell.number.bytes : nullptr;
}

// Nothing if the table or this step lacks the flag.
std::optional<bool> EpisodeEnds::is_true(const StepsInput& input, size_t index,
                                         const std::optional<Element>& element) const {
  const u8* value = element ? address(input, index, *element) : nullptr;
  if (!value) return std::nullopt;
  const NumberType type = layout_->cell_of(element->column).number;
  return type.bytes == 1 ? *value != 0 : read_number(type, value) != 0;
}

// An agent that has ended stays so, since environments leave it out of later steps.
u8 EpisodeEnds::agents_flags(const StepsInput& input, size_t index, std::span<u8> agents) const {
  const EndRules& rules = layout_->rules.ends;
  bool have_all_ended = true;
  u8 kinds = 0;
  for (size_t number = 0; number < agents.size(); ++number) {
    u8& state = agents[number];
    if (!(state & kEnded)) {
      const AgentFlags& agent = rules.agents[number];
      const auto terminated = is_true(input, index, agent.terminated);
      const auto truncated = is_true(input, index, agent.truncated);
      const auto done = is_true(input, index, agent.done);
      const auto& shared = agent.is_shared;
      if ((terminated && !shared[0]) || (truncated && !shared[1]) || (done && !shared[2])) {
        state = kSeen;
      }
      if (terminated.value_or(false)) {
        state |= kTerminated;
      } else if (truncated.value_or(false)) {
        state |= kTruncated;
      } else if (done.value_or(false) && (rules.done_ends_all || !terminated || !truncated)) {
        state |= terminated.has_value() ? kTruncated : kTerminated;
      }
    }
    have_all_ended &= state != kSeen;
    kinds |= state & kEnded;
  }
  if (!have_all_ended || !kinds) return 0;
  // While any agent could have gone on, there is a value to bootstrap from.
  return kinds & kTruncated ? kTruncated : kTerminated;
}

// Of the mark's elements that the step has, if it has any.
bool EpisodeEnds::all_equal(const StepsInput& input, size_t index, const EndMark& mark,
                            double value) const {
  bool has_any = false;
  for (Element element : mark.elements) {
    const u8* from = address(input, index, element);
    if (!from) continue;
    if (read_number(layout_->cell_of(element.column).number, from) != value) return false;
    has_any = true;
  }
  return has_any;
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
    } else if (!all_equal(input, index, mark, mark.value)) {
      continue;
    } else if (mark.kind == EndMark::kFirstStep) {
      if (stream.in_episode) doubt(Doubt::kUnseenEnd, number);
    } else if (!flags) {
      stream.unseen_mark = std::min(stream.unseen_mark, number);
    } else if (mark.kind == EndMark::kTimeLimit && flags == kTerminated) {
      doubt(Doubt::kTimeLimitAsTermination, number);
    } else if (mark.kind == EndMark::kMask) {
      doubt(Doubt::kStaleMask, number);
    }
  }
  return first;
}

std::optional<Doubt> EpisodeEnds::read(const StepsInput& input) {
  if (is_plain_) return std::nullopt;
  const size_t stream_count = now_.streams.size(), agent_count = layout_->rules.ends.agents.size();
  next_ = now_;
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
